"""The routes that read a job's experiment. The manager only passes on what `summary/queries.py` answers."""

import asyncio
import os
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, quote

from aiohttp import web

from trialyard.manager.dashboard.access import JOB, VIEWER
from trialyard.manager.dashboard.answers import SharedAnswers, gzipped, number_in, trial_in, whole_number
from trialyard.manager.downloads import experiment_of
from trialyard.manager.loop import Manager
from trialyard.model import limits
from trialyard.model.errors import TrialyardError
from trialyard.model.messages import trial_id
from trialyard.rpc.files import inner_path
from trialyard.scheduler.state import Job
from trialyard.storage import folder, job_folder
from trialyard.storage.output_log import log_path
from trialyard.summary.curves import POINTS, POINTS_ON_A_TRIALS_PAGE
from trialyard.summary.files import PART_BYTES
from trialyard.summary.process import QueryProcess
from trialyard.summary.queries import READING_SECONDS

CURVE_TRIALS = 100
_SHARED_SECONDS = 1


class ExperimentRoutes:
    def __init__(self, manager: Manager, queries: QueryProcess) -> None:
        self._manager, self._queries = manager, queries
        # A slow answer may have left something unread, which its viewer asks for at once.
        self._shared = SharedAnswers(lambda seconds: _SHARED_SECONDS if seconds < READING_SECONDS else 0)

    async def sweep(self, request: web.Request) -> web.Response:
        since = request.query.get("since", "")[: limits.NAME_LENGTH]
        return await self._json(request, kind="sweep", since=since, with_output=request[VIEWER].is_signed_in)

    async def curves(self, request: web.Request) -> web.Response:
        trials = [
            whole_number(each, "A trial's number") for each in request.query.get("trials", "").split(",")
        ]
        limits.check_count(len(trials), CURVE_TRIALS, "trials in one request")
        points = POINTS_ON_A_TRIALS_PAGE if "fine" in request.query and len(trials) == 1 else POINTS
        return await self._json(request, kind="curves", trials=trials, points=points)

    async def trial(self, request: web.Request) -> web.Response:
        with_output = request[VIEWER].is_signed_in
        return await self._json(request, kind="trial", trial=trial_in(request), with_output=with_output)

    async def files(self, request: web.Request) -> web.Response:
        return await self._json(request, kind="files", inside=trial_id(trial_in(request)))

    async def file(self, request: web.Request) -> web.StreamResponse:
        # The name of a file need not be UTF-8.
        given = parse_qs(request.rel_url.raw_query_string, errors="surrogateescape").get("name", [""])[0]
        return await self._download(request, trial_id(trial_in(request)), inner_path(given))

    async def log(self, request: web.Request) -> web.StreamResponse:
        name = job_folder.TERMINAL if request[JOB].is_script else folder.OUTPUT
        inside = str(log_path(Path(), trial_in(request)).parent) if "trial" in request.match_info else ""
        if "download" in request.query:
            return await self._download(request, inside, name)
        return await self._json(
            request, kind="log", inside=inside, name=name, offset=number_in(request, "offset")
        )

    async def _json(self, request: web.Request, **query: Any) -> web.Response:
        job = request[JOB]
        answer = await self._shared.get((job.number, repr(query)), lambda: self._ask(job, **query))
        return await gzipped(request, answer, "application/json")

    async def _download(self, request: web.Request, inside: str, name: str) -> web.StreamResponse:
        """Never as its own type: a trial's HTML would run with the rights of whoever opened it."""

        async def part(offset: int) -> bytes:
            return await self._ask(request[JOB], kind="file", inside=inside, name=name, offset=offset)

        offset, data = 0, await part(0)
        saved_as = quote(os.fsencode(Path(name).name), safe="")
        response = web.StreamResponse(
            headers={
                "Content-Type": "application/octet-stream",
                "Content-Disposition": f"attachment; filename*=UTF-8''{saved_as}",
                "Content-Security-Policy": "sandbox",
            }
        )
        await response.prepare(request)
        try:
            await response.write(data)
            while len(data) == PART_BYTES:
                await response.write(data := await part(offset := offset + len(data)))
        except TrialyardError:
            # The status has been sent. Only a broken connection tells the browser that the file is not whole.
            request.protocol.force_close()
        return response

    async def _ask(self, job: Job, **query: Any) -> bytes:
        if job.is_script:
            assert job.hosting
            return await asyncio.wrap_future(self._queries.ask(Path(job.hosting.submission.folder), query))
        try:
            path = await experiment_of(job)
        except TrialyardError as error:
            if job.is_kept or not job.spec.path or isinstance(error, folder.ReplacedError):
                raise
            return await self._ask_driver(job, query)
        return await asyncio.wrap_future(self._queries.ask(path, query))

    async def _ask_driver(self, job: Job, query: dict[str, Any]) -> bytes:
        driver = self._manager.drivers.get(job)
        if driver and driver.queries and not (driver.suspended or job.outcome):
            return await driver.queries.ask(query)
        if driver and not driver.queries:
            why = "runs an older trialyard"
        else:
            why = "is suspended" if job.suspended else "has gone"
        machine = f"node {job.driver_node_name}" if job.driver_node_name else "its driver's machine"
        raise TrialyardError(
            f"The driver of this job {why}, and the head cannot read its experiment. That was stored in "
            f"{job.spec.path} on {machine}. There, `trialyard results PATH --html FILE` writes this page."
        )
