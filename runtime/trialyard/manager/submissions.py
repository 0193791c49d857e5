"""The gRPC methods that make, resume and delete submitted jobs, each together with its files."""

import asyncio
from collections.abc import AsyncIterator, Collection
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from trialyard.manager import views
from trialyard.manager.job_folders import Draft, JobFolders
from trialyard.manager.loop import Manager
from trialyard.manager.permissions import Caller
from trialyard.manager.service import Context, checked_dry_run
from trialyard.model.errors import InvalidRequestError, TrialyardError
from trialyard.model.job_updates import Change
from trialyard.model.specs import Submission, job_number
from trialyard.rpc import convert
from trialyard.rpc import manager_pb2 as pb
from trialyard.scheduler import events
from trialyard.scheduler.state import Job
from trialyard.storage import job_folder
from trialyard.trial.scratch import remove_tree

_SILENCE_SECONDS = 60
_ENDING_SECONDS = 10
"""How long `Delete` waits for the processes of a job that has only just ended."""


class Submissions:
    def __init__(self, manager: Manager, folders: JobFolders) -> None:
        self._manager, self._core, self._folders = manager, manager.core, folders
        self._storing = asyncio.Lock()
        """A client that retries may have two uploads of one job under way."""
        folders.clear_leftovers(lambda path: self._job_in(path) is not None)

    async def Submit(self, uploads: AsyncIterator[pb.Upload], caller: Caller, context: Context) -> pb.Job:
        caller.check_not_removed()
        first = await anext(uploads, pb.Upload())
        handle = self._resume if first.header.HasField("resume") else self._submit
        return views.full_job_view(self._manager, await handle(first, uploads, caller))

    async def Delete(self, message: pb.JobName, caller: Caller, context: Context) -> pb.Job:
        job = await self._manager.unarchive(self._manager.jobs.find(message.job, caller))
        together = [job, *self._core.sweeps_of(job)]
        if all(each.outcome for each in together):
            await self._manager.until(
                lambda: all(each.is_over and not each.leases for each in together), _ENDING_SECONDS
            )
        view = views.job_view(self._manager, job)
        await asyncio.shield(self._delete(together))
        return view

    async def _submit(self, first: pb.Upload, uploads: AsyncIterator[pb.Upload], caller: Caller) -> Job:
        header, spec = first.header, convert.job_spec_from(first.header.spec)
        path = self._folders.path_for(spec)
        if known := self._core.by_key.get(spec.key) or self._manager.store.past_jobs.with_folder(str(path)):
            caller.check_owns(known)
            return known
        request = convert.request_from(header.request) if header.HasField("request") else None
        if header.is_script == bool(spec.trials) or (header.is_script and request):
            raise InvalidRequestError(
                "A submitted job is either a script, or a sweep with at least one trial."
            )
        checked_dry_run(self._core, caller, request, spec.adaptive, spec.options)
        names = (job_folder.WORK, job_folder.SCRIPT) if header.is_script else (job_folder.EXPERIMENT,)
        spec = replace(
            spec, path=str(path / names[0]), pinned=False, is_exec=False, driver_node="", script="", driver=0
        )
        event = events.JobSubmitted(spec, Submission(str(path), header.is_script, request), caller.owner)
        # Shielded, so that a client which goes away now leaves a whole job or none.
        return await asyncio.shield(
            self._store(await self._receive(first, uploads, names, path.parent), event)
        )

    async def _store(self, draft: Draft, event: events.JobSubmitted) -> Job:
        path, by_key, is_ending = Path(event.submission.folder), self._core.by_key, False
        async with self._storing:
            try:
                if event.spec.key not in by_key:
                    await asyncio.to_thread(self._folders.doubt, path)
                    await asyncio.to_thread(draft.move_to, path)
                    await self._manager.apply(event)
            except asyncio.CancelledError:
                # The manager is ending, perhaps because it could not store this job. What it holds in memory
                # proves nothing then, so the folder stays in doubt for the next manager.
                is_ending = True
                raise
            finally:
                await asyncio.to_thread(draft.discard)
                if not is_ending:
                    await asyncio.to_thread(self._folders.settle, path, event.spec.key in by_key)
        return by_key[event.spec.key]

    async def _resume(self, first: pb.Upload, uploads: AsyncIterator[pb.Upload], caller: Caller) -> Job:
        job = self._manager.jobs.find(first.header.resume.job, caller)
        change = convert.change_from(first.header.resume)
        caller.check_owns(job)
        caller.check_may_use(self._core.ledger, change.options.get("queue", job.queue.name))
        job = await self._manager.unarchive(job)
        # `storage_path` may have changed since, and a draft cannot be renamed onto another disk.
        root = self._folders_to_resume_in(job)[0].parent
        draft = await self._receive(first, uploads, (job_folder.RETRY_FAILED, job_folder.NEW_CODE), root)
        await asyncio.shield(self._reopen(job, draft, change))
        return job

    async def _reopen(self, job: Job, draft: Draft, change: Change) -> None:
        async with self._storing:
            place = None
            try:
                _, own = self._folders_to_resume_in(job)
                # It has the name that an earlier try would have left, if the manager died before its commit.
                place = own / job_folder.RESUMES / f"{job.controls.revision + 1:010d}"
                await asyncio.to_thread(remove_tree, place)
                await asyncio.to_thread(draft.move_to, place)
                await self._manager.apply(
                    events.JobReopened(job.number, str(own), change.add_samples, change.options)
                )
                place = None
            finally:
                if place:
                    await asyncio.to_thread(remove_tree, place)
                await asyncio.to_thread(draft.discard)

    def _job_in(self, path: Path) -> Job | None:
        jobs = self._core.ledger.jobs.values()
        here = (job for job in jobs if job.hosting and job.hosting.submission.folder == str(path))
        return next(here, None) or self._manager.store.past_jobs.with_folder(str(path))

    def _folders_to_resume_in(self, job: Job) -> tuple[Path, Path]:
        """The folder that was submitted, and the sweep's own. For a script's sweep they differ."""
        self._core.check_resumable(job)
        submitted = self._core.existing_job(job_number(job.spec.script) or job.number)
        assert submitted.hosting
        if not job.spec.path:
            raise InvalidRequestError(
                f"{job.title} is a trainer of Ray Train. To go on, submit its script again."
            )
        if not Path(job.spec.path).is_dir():
            raise TrialyardError(f"The head no longer has {job.spec.path}, where {job.title} was kept.")
        top = Path(submitted.hosting.submission.folder)
        return top, top if submitted is job else top / job.id

    async def _receive(
        self, first: pb.Upload, rest: AsyncIterator[pb.Upload], names: Collection[str], root: Path
    ) -> Draft:
        draft, message = await asyncio.to_thread(self._folders.new_draft, root, names), first
        writing = None
        try:
            while True:
                writing = asyncio.ensure_future(asyncio.to_thread(draft.write, message.pieces))
                await asyncio.shield(writing)
                if message.last:
                    await asyncio.to_thread(draft.sync)
                    return draft
                message = await asyncio.wait_for(anext(rest), _SILENCE_SECONDS)
        except BaseException as error:
            # A write that is still under way would make the folder again.
            await asyncio.gather(*filter(None, [writing]), return_exceptions=True)
            await asyncio.shield(asyncio.to_thread(draft.discard))
            if isinstance(error, StopAsyncIteration | TimeoutError):
                raise InvalidRequestError("The upload was cut short, so nothing was stored.") from None
            raise

    async def _delete(self, together: list[Job]) -> None:
        job = together[0]
        if not job.hosting:
            return await self._manager.apply(events.JobDeleted(job.number))
        path = Path(job.hosting.submission.folder)
        # A full disk may have no room for the note, and deleting is how it is emptied.
        with suppress(TrialyardError):
            await asyncio.to_thread(self._folders.doubt, path)
        try:
            await self._manager.apply(events.JobDeleted(job.number))
        finally:
            await asyncio.to_thread(self._folders.settle, path, self._job_in(path) is not None)
