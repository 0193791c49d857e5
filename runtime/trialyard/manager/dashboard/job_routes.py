"""The routes that show and change what the manager itself knows of a job."""

import time

from aiohttp import web

from trialyard.manager.dashboard.access import JOB, VIEWER, Right, body_of
from trialyard.manager.dashboard.answers import SharedAnswers, trial_in
from trialyard.manager.dashboard.view import Record, job_summary
from trialyard.manager.loop import Manager
from trialyard.manager.service import Service
from trialyard.manager.trial_sizes import trial_sizes
from trialyard.manager.views import kind_of
from trialyard.model.job_updates import Change
from trialyard.model.options import resolve_options
from trialyard.rpc.records import size_record
from trialyard.rpc.waits import wait_text

SWEEPS = 200


class JobRoutes:
    def __init__(self, manager: Manager, service: Service) -> None:
        self._manager, self._service, self._shared = manager, service, SharedAnswers()

    async def job(self, request: web.Request) -> web.Response:
        job, manager = request[JOB], self._manager
        rights = {right.name.lower(): request[VIEWER].may(right, job) for right in (Right.RESULTS, Right.OWN)}

        async def build() -> Record:
            sweeps = manager.jobs.sweeps_of(job)
            wait = "" if job.outcome else wait_text(job.spec, manager.core.explainer().explain(job, True))
            sizes, sizes_left_out = trial_sizes(job)
            return job_summary(job) | {
                "now": time.time(),
                "reason": job.outcome_reason or wait.removeprefix(f"{job.spec.name}: "),
                "kind": kind_of(job),
                "path": job.spec.path,
                "has_experiment": bool(job.spec.path) and not job.is_script,
                "can_pause": bool(job.trials or job.is_script),
                "script": job.spec.script,
                "sweeps": list(map(job_summary, sweeps[-SWEEPS:])),
                "sweeps_left_out": len(sweeps[:-SWEEPS]),
                "progress_metric": job.spec.progress_metric,
                "sizes": list(map(size_record, sizes)),
                "sizes_left_out": sizes_left_out,
                "rights": rights,
            }

        # With the revision, whoever has just changed the job does not get an answer from before.
        key = job.number, job.state, job.controls.revision, *rights.values()
        return await self._shared.json(key, build)

    async def pause(self, request: web.Request) -> web.Response:
        return await self._steer(request, Change(paused=True))

    async def resume(self, request: web.Request) -> web.Response:
        return await self._steer(request, Change(paused=False))

    async def priority(self, request: web.Request) -> web.Response:
        given = resolve_options({"priority": (await body_of(request)).get("priority")})
        return await self._steer(request, Change(options={"priority": given.priority}))

    async def stop_trial(self, request: web.Request) -> web.Response:
        return await self._steer(request, Change(stop_trial=trial_in(request)))

    async def cancel(self, request: web.Request) -> web.Response:
        job = request[JOB]
        note = f"It had ended already: {job.outcome}." if job.outcome else ""
        await self._service.cancel(job, request[VIEWER].caller, "cancelled it in the dashboard")
        return web.json_response({"note": note})

    async def _steer(self, request: web.Request, change: Change) -> web.Response:
        steered = await self._service.steer(request[JOB], change, request[VIEWER].caller)
        late = "" if steered.applied else "The change is stored, and the job's driver has yet to act on it."
        return web.json_response(
            {"note": "The trial had ended already." if steered.trial_had_ended else late}
        )
