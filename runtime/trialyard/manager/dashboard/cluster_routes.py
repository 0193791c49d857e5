"""The routes about the whole cluster: its state, its past jobs, its usage and its metrics."""

import math
import time

from aiohttp import web

from trialyard.manager import past_jobs
from trialyard.manager.dashboard import metrics
from trialyard.manager.dashboard.answers import SharedAnswers, number_in
from trialyard.manager.dashboard.view import Record, cluster_view, job_summary
from trialyard.manager.history import read_usage_report
from trialyard.manager.loop import Manager
from trialyard.model import limits
from trialyard.rpc.records import usage_record

PAST_JOBS, MOST_PAST_JOBS, USAGE_ROWS = 20, 1000, 50


class ClusterRoutes:
    def __init__(self, manager: Manager) -> None:
        self._manager, self._shared = manager, SharedAnswers()

    async def state(self, _: web.Request) -> web.Response:
        async def build() -> Record:
            return cluster_view(self._manager, self._manager.history)

        return await self._shared.json("state", build)

    async def metrics(self, _: web.Request) -> web.Response:
        async def build() -> bytes:
            return self._manager.metrics.text()

        body = await self._shared.get("metrics", build)
        return web.Response(body=body, headers={"Content-Type": metrics.CONTENT_TYPE})

    async def past_jobs(self, request: web.Request) -> web.Response:
        manager, search = self._manager, request.query.get("search", "")[: limits.NAME_LENGTH]
        count = min(number_in(request, "count", PAST_JOBS), MOST_PAST_JOBS)

        async def build() -> Record:
            held = [
                job
                for job in manager.core.ledger.jobs.values()
                if job.outcome and past_jobs.matches(search, job.spec.name, job.number, job.user)
            ]
            stored, total = await manager.read_store(lambda db: past_jobs.latest_ended(db, search, count))
            jobs = sorted(held + stored, key=lambda job: (job.ended_unix, job.number), reverse=True)[:count]
            left_out = total + len(held) - len(jobs)
            return {"jobs": list(map(job_summary, jobs)), "left_out": left_out, "most": MOST_PAST_JOBS}

        return await self._shared.json(("past", search, count), build)

    async def usage(self, request: web.Request) -> web.Response:
        by, days = request.query.get("by", "user"), number_in(request, "days")

        async def build() -> Record:
            since = time.time() - days * 24 * 3600 if days else -math.inf
            report = await read_usage_report(self._manager, by, since, math.inf)
            return {
                "entries": list(map(usage_record, report.entries[:USAGE_ROWS])),
                "left_out": len(report.entries[USAGE_ROWS:]),
                "is_estimate": report.is_estimate,
                "damaged": report.damaged,
            }

        return await self._shared.json(("usage", by, days), build)
