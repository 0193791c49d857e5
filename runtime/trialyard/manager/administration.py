"""The gRPC methods with which admins manage users and nodes."""

import ipaddress
import logging
from pathlib import Path

from trialyard.manager import views
from trialyard.manager.loop import Manager
from trialyard.manager.permissions import Caller
from trialyard.manager.service import Context
from trialyard.manager.users import User
from trialyard.model import limits
from trialyard.model.errors import InvalidRequestError
from trialyard.model.specs import Owner
from trialyard.rpc import manager_pb2 as pb
from trialyard.scheduler import events

log = logging.getLogger(__name__)


class Administration:
    """`authority` is the folder of the head's own authority, if it has one."""

    def __init__(self, manager: Manager, authority: str | None = None) -> None:
        self._manager, self._users, self._authority = manager, manager.users, authority

    async def AddUser(self, message: pb.User, caller: Caller, context: Context) -> pb.User:
        token = self._users.add(message.name, message.admin)
        log.info("%s has added the %s %s", caller.user, "admin" if message.admin else "user", message.name)
        return pb.User(name=message.name, admin=message.admin, token=token)

    async def ListUsers(self, _: pb.ListUsersRequest, caller: Caller, context: Context) -> pb.Users:
        return pb.Users(users=map(_user_view, self._users.listed()))

    async def RemoveUser(self, message: pb.User, caller: Caller, context: Context) -> pb.User:
        user = self._users.remove(message.name)
        log.info("%s has removed the user %s", caller.user, user.name)
        # A shell would otherwise go on for the seconds in which the manager waits for its client.
        for job in self._manager.core.ledger.jobs.values():
            if job.owner == Owner(user.name, False) and job.spec.is_exec and not job.outcome:
                self._manager.post(events.JobEnded(job.number, "cancelled", "Its user was removed."))
        return _user_view(user)

    async def Drain(self, message: pb.DrainRequest, caller: Caller, context: Context) -> pb.Node:
        name = limits.check_name(message.node, "A node's name")
        await self._manager.apply(events.NodeDrained(name, not message.undo))
        if not (node := self._manager.core.ledger.nodes.get(name)):
            raise InvalidRequestError(f"Node {name} has just been stopped.")
        return views.node_view(node)

    async def RemoveNode(self, message: pb.NodeName, caller: Caller, context: Context) -> pb.NodeName:
        await self._manager.apply(events.NodeLeft(message.name, message.agent_pid))
        return message

    async def IssueCertificate(
        self, message: pb.CertificateRequest, caller: Caller, context: Context
    ) -> pb.Certificate:
        if not self._authority:
            raise InvalidRequestError(
                "The head has no authority of its own. Give this node its certificate with --tls-cert, "
                "--tls-key and --tls-ca."
            )
        from trialyard.certificates import Authority

        name = limits.check_name(message.node, "A node's name")
        try:
            ip = str(ipaddress.IPv4Address(message.ip))
            return pb.Certificate(pem=Authority(Path(self._authority)).issue(message.public_key, name, [ip]))
        except ValueError as error:
            raise InvalidRequestError(f"No certificate can be issued: {error}.") from None


def _user_view(user: User) -> pb.User:
    return pb.User(name=user.name, admin=user.is_admin, added=user.added)
