"""Who may make which call. The server does not start if a call has no rule here."""

from enum import Enum, auto
from typing import NamedTuple

from trialyard.model.errors import InvalidRequestError
from trialyard.model.specs import Owner
from trialyard.rpc.access import ForbiddenError
from trialyard.scheduler.ledger import Ledger
from trialyard.scheduler.state import Job


class Rule(Enum):
    USER = auto()
    """Any valid token."""
    OWNER = auto()
    """The owner of the job that the message names, or an admin."""
    OWNER_IN_STREAM = auto()
    """The same, but the method calls `check_owns` itself, since it may also make a new job, or names one by
    its key."""
    ADMIN = auto()
    NODE = auto()
    """The cluster's own token, which is Ray's too."""


RULES = {
    "GetCluster": Rule.USER,
    "Validate": Rule.USER,
    "GetSnapshot": Rule.USER,
    "GetStatus": Rule.USER,
    "GetJob": Rule.USER,
    "Wait": Rule.USER,
    "ListPastJobs": Rule.USER,
    "GetUsage": Rule.USER,
    "Cancel": Rule.OWNER,
    "Steer": Rule.OWNER,
    "Delete": Rule.OWNER,
    "ReadLog": Rule.OWNER,
    "Download": Rule.OWNER,
    "RunJob": Rule.OWNER_IN_STREAM,
    "Submit": Rule.OWNER_IN_STREAM,
    "StartExec": Rule.OWNER_IN_STREAM,
    "RelayExec": Rule.OWNER_IN_STREAM,
    "Drain": Rule.ADMIN,
    "RemoveNode": Rule.ADMIN,
    "Reload": Rule.ADMIN,
    "AddUser": Rule.ADMIN,
    "ListUsers": Rule.ADMIN,
    "RemoveUser": Rule.ADMIN,
    "RunAgent": Rule.NODE,
    "IssueCertificate": Rule.NODE,
}


class Caller(NamedTuple):
    owner: Owner
    """Of the jobs that this caller begins."""
    is_admin: bool
    job: Job | None = None
    """The job whose own process calls, with the token that the head gave it."""
    is_removed: bool = False
    """That job has outlived its user."""

    @property
    def user(self) -> str:
        return self.owner.user

    @property
    def submits_only(self) -> bool:
        """Of a user's processes, only those that the head runs as drivers have Ray's token."""
        return not (self.owner.has_cluster_token or (self.job and self.job.hosting))

    def check_role(self, rule: Rule) -> None:
        if rule == Rule.ADMIN and not self.is_admin:
            raise ForbiddenError(
                f"Only an admin manages users, nodes and settings, and {self.user} is not one. If this "
                "machine is logged in under the wrong name, run `trialyard logout`."
            )
        # Programs let their variables leak, and a user who was added with one would outlast the job.
        if rule == Rule.ADMIN and self.job:
            raise ForbiddenError(
                f"This is the token of {self.job.title}, which cannot manage users, nodes or settings. Use "
                "an admin's own."
            )
        if rule == Rule.NODE and (self.job or not self.owner.has_cluster_token):
            raise ForbiddenError(f"A node needs the cluster's own token, and this one is {self.user}'s.")

    def check_not_removed(self) -> None:
        """Without this, a removed user's script could submit itself again and again, and so run for good."""
        if self.is_removed:
            raise ForbiddenError(f"{self.user} has been removed, so their jobs can submit no more.")

    def check_owns(self, job: Job) -> None:
        if not self.is_admin and job.user != self.user:
            whose = f"belongs to {job.user}. Only its owner or" if job.user else "has no owner, so only"
            raise ForbiddenError(
                f"{job.title} {whose} an admin may change it, or read its code, logs and files."
            )

    def check_may_use(self, ledger: Ledger, name: str) -> None:
        """A job's own processes may go on using its queue, even if an admin has moved it there."""
        queue = ledger.queues.get(name)
        if queue and not (self.is_admin or self._is_named_by(queue.config.users)):
            if self.job and self.job.queue is queue:
                return
            own = [
                q.name for q in ledger.queues.values() if not q.retired and self._is_named_by(q.config.users)
            ]
            advice = f"Use one of these: {', '.join(own)}." if own else "Ask an admin to add you to one."
            raise InvalidRequestError(
                f"Queue {name!r} is only for the users that it names, not {self.user}. {advice}"
            )

    def _is_named_by(self, users: tuple[str, ...] | None) -> bool:
        return users is None or self.user in users
