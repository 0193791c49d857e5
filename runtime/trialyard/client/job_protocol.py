"""A job's side of the protocol with the manager, with no I/O. Sweeps, reservations and the simulation use it.

Both sides state what is true now, and say everything again on a new stream. This class turns that into
updates that each come once, so that its users need not care about repeats and reconnections.
"""

from dataclasses import replace

from trialyard.model import job_updates as updates
from trialyard.model import limits
from trialyard.model.job_updates import JobState, JobUpdate, Place, SlotView
from trialyard.model.slots import Ending, Order
from trialyard.model.specs import JobSpec
from trialyard.rpc import convert
from trialyard.rpc import manager_pb2 as pb

HEARTBEAT_SECONDS = 2
"""Whoever carries the messages sends an empty one this often. Without them the manager takes the driver to
be suspended, as by Ctrl-Z, and gives its idle slots to other jobs."""

_ENDINGS = {each.value: each for each in Ending}


class JobProtocol:
    """Each method but `receive` returns the message to send. Losing one with its stream does no harm."""

    def __init__(self, spec: JobSpec) -> None:
        self.snapshot_version = -1
        """The version of the cluster's snapshot, as of the manager's last message."""
        self.is_over = False
        """The job has ended, and the cluster has its resources back."""
        self._spec, self._state, self._revision = spec, JobState(), 0
        self._job_id = self._outcome = self._reason = ""
        self._orders: dict[int, updates.LeaseOrdered] = {}
        """The latest for each lease that the job holds."""
        self._warned: set[int] = set()
        self._released: set[int] = set()
        """Named in every message until the manager has confirmed their end."""
        self._newest_lease = self._newest_controls = 0
        self._exit_status: int | None = None

    def open(self) -> pb.JobReport:
        """The first message of each stream."""
        # A submitted job has a demand before it has a driver. A driver that has not worked out its own yet
        # sends no state, since an empty one would replace that demand.
        report = self._report(JobState()) if self._revision else pb.JobReport()
        report.spec.CopyFrom(convert.job_spec_to(self._spec))
        report.heartbeats = True
        return report

    def update(self, state: JobState) -> pb.JobReport | None:
        before, self._state = self._state, state
        return None if state == before else self._report(before)

    def release(self, lease: int) -> pb.JobReport | None:
        """Call it once nothing of Ray's is left in the lease."""
        if self._orders.pop(lease, None) is None:
            return None
        self._released.add(lease)
        return self._report(self._state)

    def report_fault(self, ray_id: str, problem: str) -> pb.JobReport:
        """It is not repeated on a new stream: a node that is still at fault will show it again."""
        report = self._report(self._state)
        report.faults.add(ray_id=ray_id, problem=_bounded(problem))
        return report

    def finish(self, outcome: str, reason: str = "", exit_status: int | None = None) -> pb.JobReport:
        self._outcome, self._reason, self._exit_status = outcome, _bounded(reason), exit_status
        self._state = replace(self._state, demands={}, slots={}, running=0, pending=0)
        return self._report(self._state)

    def receive(self, news: pb.JobNews) -> list[JobUpdate]:
        found: list[JobUpdate] = []
        self.snapshot_version = news.version
        if news.job_id and not self._job_id:
            self._job_id = news.job_id
            found.append(updates.JobAccepted(news.job_id))
        if news.outcome:
            self.is_over = news.released
            return [*found, updates.JobEnded(self._job_id, news.outcome, news.reason)]
        if news.controls.revision > self._newest_controls:
            self._newest_controls = news.controls.revision
            found.append(
                updates.Steered(convert.controls_from(news.controls), convert.options_from(news.options))
            )
        for lease in sorted(news.leases, key=lambda each: each.id):
            found += self._lease_updates(lease)
        if news.complete:
            listed = {lease.id for lease in news.leases}
            self._released &= listed
            for missing in sorted(self._orders.keys() - listed):
                del self._orders[missing]
                found.append(updates.LeaseEnded(missing, None))
        return found + [updates.ShapeRefused(*each) for each in sorted(news.refusals.items())]

    def _lease_updates(self, lease: pb.Lease) -> list[JobUpdate]:
        order, found = Order(lease.order), list[JobUpdate]()
        # Lease numbers only rise, so a lower one is a lease that this job has seen before.
        is_new, self._newest_lease = lease.id > self._newest_lease, max(self._newest_lease, lease.id)
        was_warned = lease.id in self._warned
        self._warned.discard(lease.id)
        if order == Order.ENDED:
            self._released.discard(lease.id)
            was_held = self._orders.pop(lease.id, None) is not None
            ending = _ENDINGS.get(lease.ending)
            overrun = updates.Overrun(lease.runs, lease.time_limit) if ending == Ending.TIMED_OUT else None
            return [updates.LeaseEnded(lease.id, ending, overrun, lease.reason)] if was_held else []
        if is_new:
            self._orders[lease.id] = updates.LeaseOrdered(lease.id, Order.KEEP)
            places = tuple(
                Place(each.node, each.ray_id, tuple(each.gpu_ids), each.gpu_amount) for each in lease.places
            )
            trial = lease.trial if lease.HasField("trial") else None
            found.append(updates.LeaseGranted(lease.id, lease.shape, places, trial))
        if lease.reason and lease.id in self._orders:
            self._warned.add(lease.id)
            found += [updates.LeaseWarned(lease.id, lease.reason)] * (not was_warned)
        ordered = updates.LeaseOrdered(lease.id, order, lease.preempted_by)
        if self._orders.get(lease.id, ordered) != ordered:
            self._orders[lease.id] = ordered
            found.append(ordered)
        return found

    def _report(self, known: JobState) -> pb.JobReport:
        """Of the slots, it holds only those that differ from what the manager knows."""
        self._revision += 1
        state = self._state
        return pb.JobReport(
            revision=self._revision,
            demands=[
                pb.Demand(shape=shape, request=convert.request_to(request), wanted=wanted)
                for shape, (request, wanted) in state.demands.items()
            ],
            slots=[
                _slot(lease, view) for lease, view in state.slots.items() if known.slots.get(lease) != view
            ],
            returned=sorted(self._released),
            running=state.running,
            pending=state.pending,
            progress=pb.Progress(**state.progress._asdict()),
            outcome=self._outcome,
            reason=self._reason,
            exit_status=self._exit_status,
            applied=state.applied,
            ended_unstopped=state.ended_unstopped,
        )


def _slot(lease: int, view: SlotView) -> pb.SlotReport:
    state = pb.SlotState.ValueType(view.activity)
    speed = convert.speed_to(view.speed) if view.speed else None
    return pb.SlotReport(lease=lease, state=state, runs=view.runs, trial=view.trial, speed=speed)


def _bounded(text: str) -> str:
    return text.encode(errors="replace").decode()[: limits.TEXT_LENGTH]
