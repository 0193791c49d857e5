"""The gRPC methods that read the history: past jobs, and usage."""

import math

from trialyard.manager import views
from trialyard.manager.loop import Manager
from trialyard.manager.permissions import Caller
from trialyard.manager.service import Context
from trialyard.manager.usage_reports import usage_report
from trialyard.model.errors import InvalidRequestError
from trialyard.rpc import manager_pb2 as pb


class HistoryService:
    def __init__(self, manager: Manager) -> None:
        self._manager = manager

    async def ListPastJobs(
        self, message: pb.PastJobsRequest, caller: Caller, context: Context
    ) -> pb.PastJobs:
        jobs = self._manager.store.past_jobs.page(message.before)
        return pb.PastJobs(jobs=(views.job_view(self._manager, job) for job in jobs))

    async def GetUsage(self, message: pb.UsageRequest, caller: Caller, context: Context) -> pb.UsageReport:
        since = message.since if message.HasField("since") else -math.inf
        until = message.until if message.HasField("until") else math.inf
        if not since < until:
            raise InvalidRequestError(
                "--until must be later than --since. A date means the start of that day."
            )
        return await read_usage_report(self._manager, message.by, since, until)


async def read_usage_report(manager: Manager, by: str, since: float, until: float) -> pb.UsageReport:
    damaged: list[None] = []
    report = await manager.read_usage(
        lambda spans: usage_report(spans, by, since, until), lambda: damaged.append(None)
    )
    report.damaged = len(damaged)
    return report
