"""Finds the job that a caller names, among those that the scheduler holds and those in the history."""

from trialyard.manager.past_jobs import PastJobs
from trialyard.manager.permissions import Caller
from trialyard.model import limits
from trialyard.model.errors import InvalidRequestError, did_you_mean
from trialyard.scheduler.core import Core
from trialyard.scheduler.state import Job

_JOBS_FOR_HINT = 200


class JobLookup:
    def __init__(self, core: Core, history: PastJobs) -> None:
        self._core, self._history = core, history

    def find(self, id_or_name: str, caller: Caller) -> Job:
        """An id comes before a name. A name means one of the caller's own jobs if there is one, except to an
        admin, who could mean anyone's. Of those it means the active one, or else the newest.
        """
        if job := self._with_id(limits.check_name(id_or_name, "A job's name")):
            return job
        own = [] if caller.is_admin else self._named(id_or_name, caller.user)
        if not (found := own or self._named(id_or_name, None)):
            raise InvalidRequestError(
                f"There is no job {id_or_name!r}.{self._hint(id_or_name)} `trialyard jobs --all` lists them."
            )
        if len(active := [job for job in found if not job.outcome]) > 1:
            ids = ", ".join(job.id for job in active[:10])
            raise InvalidRequestError(f"Several jobs are named {id_or_name!r}. Give an id: {ids}.")
        return (active or found)[-1]

    def sweeps_of(self, script: Job) -> list[Job]:
        is_in_history = script.is_script and script.number not in self._core.ledger.jobs
        return (self._history if is_in_history else self._core).sweeps_of(script)

    def _hint(self, unknown: str) -> str:
        # A bare number is not taken for an id, since it could also be a name, and `delete` cannot be undone.
        if job := self._with_id(f"job-{unknown}"):
            return f" Did you mean {job.id!r}?"
        latest = list(self._core.ledger.jobs.values())[-_JOBS_FOR_HINT:]
        return did_you_mean(unknown, {job.spec.name for job in latest})

    def _with_id(self, job_id: str) -> Job | None:
        return self._core.job_with_id(job_id) or self._history.with_id(job_id)

    def _named(self, name: str, user: str | None) -> list[Job]:
        """Oldest first, and with only the newest of those in the history. A `user` of None means anyone."""
        held = (job for job in self._core.ledger.jobs.values() if job.spec.name == name)
        found = {}
        for job in [*held, self._history.newest_named(name, user)]:
            if job and user in (None, job.user):
                # A script may well give its sweep the name that it has itself, which then means the script.
                script = self._with_id(job.spec.script)
                meant = script if script and script.spec.name == name else job
                found[meant.number] = meant
        return [found[number] for number in sorted(found)]
