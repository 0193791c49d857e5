"""Changes that users make to a job while it is active. They are kept in its `Controls` and its options."""

from dataclasses import replace

from trialyard.model import limits
from trialyard.model.errors import InfeasibleError, InvalidRequestError
from trialyard.model.job_updates import Change
from trialyard.model.messages import trial_id
from trialyard.model.options import Options
from trialyard.scheduler.job_table import JobTable
from trialyard.scheduler.ledger import Ledger
from trialyard.scheduler.state import Job, amounts_of
from trialyard.scheduler.validation import check_permanent_limits, missing_nodes, queue_for


def check_active(job: Job, change: Change) -> None:
    if job.outcome:
        is_to_go_on = change.options and job.outcome != "finished"
        flag = "--add-samples N" if change.add_samples else "-cfg K=V" if is_to_go_on else ""
        hint = f" `trialyard resume {job.id} {flag}` takes it up again." * bool(flag and job.trials)
        raise InvalidRequestError(f"{job.title} has ended: {job.outcome}.{hint}")


def steer(ledger: Ledger, table: JobTable, job: Job, change: Change) -> list[Job]:
    """Returns the jobs that it changed: for a script, also the sweeps that it is running."""
    check_active(job, change)
    changes = _for_script(table, job, change) if job.is_script else {job: change}
    for each, its_change in changes.items():
        check_change(ledger, each, its_change)
    for each, its_change in changes.items():
        apply_change(ledger, table, each, its_change)
    return list(changes)


def _for_script(table: JobTable, script: Job, change: Change) -> dict[Job, Change]:
    sweeps = [each for each in table.sweeps_of(script) if not each.outcome]
    shared = Change(paused=change.paused, options=change.options)
    if change != shared and len(sweeps) != 1:
        running = (
            f"Give the id of one: {', '.join(each.id for each in sweeps)}." if sweeps else "Try again later."
        )
        raise InvalidRequestError(f"{script.title} is a script that runs {len(sweeps)} sweeps now. {running}")
    return {script: shared} | dict.fromkeys(sweeps, change)


def check_change(ledger: Ledger, job: Job, change: Change) -> None:
    spec, total = job.spec, job.trials
    if change != Change(options=change.options) and not (total or job.is_script):
        why = "it is not a sweep" if spec.pinned else "its driver runs an older trialyard"
        raise InvalidRequestError(f"Only the options of {job.title} can be changed, since {why}.")
    if change.add_samples and total and not spec.grid_size:
        why = "its Ray Tune script chooses its trials" if spec.path else "it is a trainer of Ray Train"
        raise InvalidRequestError(f"No samples can be added to {job.title}, since {why}.")
    limits.check_count(total + change.add_samples * spec.grid_size, limits.TRIALS, "trials")
    if change.stop_trial is not None:
        if change.stop_trial >= total:
            raise InvalidRequestError(
                f"{job.title} has no {trial_id(change.stop_trial)}: its last is {trial_id(total - 1)}."
            )
        limits.check_count(
            len(job.controls.stopped) + 1, limits.STOPPED_TRIALS, "cancelled trials in one job"
        )
    if change.options:
        _check_options(ledger, job, replace(spec.options, **change.options))


def _check_options(ledger: Ledger, job: Job, options: Options) -> None:
    queue = queue_for(ledger, options)
    if queue is job.queue:
        return
    for ask in job.asks.values():
        check_permanent_limits(ledger, queue, ask.request, job.spec.adaptive)
        missing = missing_nodes(ledger, queue, ask.request, job.spec.adaptive)
        # A job that waits for nodes in its old queue may go on waiting for them in the new one.
        if missing and not missing_nodes(ledger, job.queue, ask.request, job.spec.adaptive):
            raise InfeasibleError(missing)
    if job.spec.pinned and job.charged and ledger.excess(queue, job.user, False, job.charged):
        raise InvalidRequestError(f"Queue {queue.name!r} has no room now for what {job.title} holds.")


def apply_change(ledger: Ledger, table: JobTable, job: Job, change: Change) -> None:
    before, stop = job.controls, change.stop_trial
    job.controls = replace(
        before,
        revision=before.revision + 1,
        paused=before.paused if change.paused is None else change.paused,
        num_samples=job.num_samples + change.add_samples,
        stopped=before.stopped if stop is None or stop in before.stopped else (*before.stopped, stop),
    )
    if change.max_concurrent_trials is not None:
        job.controls = replace(job.controls, max_concurrent_trials=change.max_concurrent_trials)
    job.pending += change.add_samples * job.spec.grid_size
    if stop is not None and job.hosting:
        job.hosting.is_due = job.needs_driver
    if change.options:
        _set_options(ledger, job, change)
    table.demand_changed(job)


def _set_options(ledger: Ledger, job: Job, change: Change) -> None:
    """Leases that the new queue has no room for move with their job, and are then recalled."""
    options, leases = replace(job.spec.options, **change.options), list(job.leases.values())
    is_moving = options.queue != job.queue.name
    for lease in leases:
        ledger.take_out(lease)
    given = tuple(sorted({*job.spec.given_options, *change.options}))
    job.spec, job.queue = (
        replace(job.spec, options=options, given_options=given),
        ledger.queues[options.queue],
    )
    if is_moving:
        job.fitted = {}
        job.note_fitted(job.asks.values())
    for lease in leases:
        if is_moving:
            lease.over_quota = bool(
                ledger.excess(job.queue, job.user, job.spec.adaptive, amounts_of(lease.pieces))
            )
            lease.charged_unix = ledger.unix_time
            # As after a reload, its trial keeps the longer limit, whatever becomes of this queue's later.
            lease.limit_at_start = lease.time_limit
            ledger.decisions.leases[lease] = None
        ledger.enter(lease)
