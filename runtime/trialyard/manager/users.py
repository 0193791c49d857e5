"""Users and their tokens: who a caller is.

There are three kinds of token. The cluster's own is an admin's, and speaks for whichever Unix user it names.
A user's is random, and only its hash is stored. A job's is for the processes that the head starts for that
job, speaks for its owner, and is derived from the cluster's, so it needs no storing.
"""

import asyncio
import hashlib
import hmac
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from trialyard.manager.permissions import Caller
from trialyard.manager.store import Store
from trialyard.model import limits
from trialyard.model.errors import InvalidRequestError, did_you_mean
from trialyard.model.specs import Owner
from trialyard.rpc.access import RevokedError, same_secret, unix_user
from trialyard.rpc.tokens import job_number_in, new_secret, parse_token
from trialyard.scheduler.ledger import Ledger
from trialyard.scheduler.records import Record
from trialyard.scheduler.state import Job

RECORD = "user"


class User(NamedTuple):
    name: str
    is_admin: bool
    added: float
    token_hash: str


class Users:
    def __init__(self, store: Store, ledger: Ledger, token: str, stored: Iterable[Record]) -> None:
        self._store, self._ledger, self._token = store, ledger, parse_token(token)
        self._by_name: dict[str, User] = {}
        self._by_hash: dict[str, User] = {}
        self._by_dashboard_key: dict[str, User | None] = {self._dashboard_key(None): None}
        self._calls: dict[asyncio.Task[Any], str] = {}
        """The open calls that were made with users' tokens, and whose they are."""
        self._revoked: set[asyncio.Task[Any]] = set()
        for record in stored:
            self._enter(User(**record))
        if user := self._by_hash.get(_hash(self._token.secret)):
            raise InvalidRequestError(
                f"The head was given the token of the user {user.name}, which would become the cluster's "
                "own. Unset TRIALYARD_TOKEN, and start it again."
            )

    def listed(self) -> list[User]:
        return sorted(self._by_name.values())

    def add(self, name: str, is_admin: bool) -> str:
        """Returns the new token."""
        folded = limits.check_user_name(name).casefold()
        if namesake := next((each for each in self._by_name if each.casefold() == folded), None):
            raise InvalidRequestError(
                f"There is a user {namesake} already. For a new token, remove the user and add them again; "
                "their jobs stay theirs."
            )
        limits.check_count(len(self._by_name) + 1, limits.USERS, "users")
        token = self._token._replace(secret=new_secret())
        user = User(name, is_admin, self._ledger.unix_time, _hash(token.secret))
        self._store.commit_or_refuse([(RECORD, name, user._asdict())])
        self._enter(user)
        return str(token)

    def remove(self, name: str) -> User:
        if not (user := self._by_name.get(name)):
            raise InvalidRequestError(f"There is no user {name!r:.200}.{did_you_mean(name, self._by_name)}")
        self._store.commit_or_refuse([(RECORD, name, None)])
        del self._by_name[name], self._by_hash[user.token_hash]
        del self._by_dashboard_key[self._dashboard_key(user)]
        for call, whose in self._calls.items():
            # Admins who remove themselves should still get the answer.
            if whose == name and call is not asyncio.current_task():
                self._revoked.add(call)
                call.cancel()
        return user

    def token_of(self, job: Job) -> str:
        return str(self._token._replace(secret=f"{job.id}.{self._signed(f'job {job.spec.key}')}"))

    def caller(self, secret: str, claimed_user: str = "") -> Caller | None:
        """None if the token is not valid. `claimed_user` counts only with the cluster's own."""
        if same_secret(secret, self._token.secret):
            return Caller(Owner(claimed_user or unix_user(), True), is_admin=True)
        if user := self._by_hash.get(_hash(secret)):
            return Caller(Owner(user.name, False), user.is_admin)
        job = self._ledger.jobs.get(job_number_in(secret) or 0)
        if job and not job.is_over and same_secret(self._token.prefix + secret, self.token_of(job)):
            if job.owner.has_cluster_token:
                return Caller(job.owner, True, job)
            user = self._by_name.get(job.user)
            return Caller(job.owner, bool(user and user.is_admin), job, is_removed=not user)
        return None

    @contextmanager
    def until_revoked(self, caller: Caller) -> Iterator[None]:
        """Around a call. If its user is removed meanwhile, it is interrupted and raises `RevokedError`."""
        call = asyncio.current_task()
        assert call
        if not (caller.job or caller.owner.has_cluster_token):
            self._calls[call] = caller.user
        try:
            yield
        except asyncio.CancelledError:
            if call not in self._revoked:
                raise
            call.uncancel()
            raise RevokedError("An admin has removed this token's user.") from None
        finally:
            self._calls.pop(call, None)
            self._revoked.discard(call)

    def dashboard_key_of(self, caller: Caller) -> str:
        """It opens the dashboard and nothing else. Each user has their own, which goes with their token."""
        if caller.owner.has_cluster_token:
            return self._dashboard_key(None)
        return self._dashboard_key(user) if (user := self._by_name.get(caller.user)) else ""

    def caller_with_whole_token(self, token: str) -> Caller | None:
        return self.caller(token.removeprefix(self._token.prefix))

    def holder_of(self, dashboard_key: str) -> Caller | None:
        if dashboard_key not in self._by_dashboard_key:
            return None
        user = self._by_dashboard_key[dashboard_key]
        return Caller(Owner(user.name, False), user.is_admin) if user else self.caller(self._token.secret)

    def session_for(self, caller: Caller, until: int) -> str:
        """What a browser keeps after signing in, in place of the token, which could run code.

        It needs no storing, so it outlives the manager. It ends with its user's key.
        """
        claim = f"{self.dashboard_key_of(caller)}.{until}"
        return f"{claim}.{self._signed(f'session {claim}')}"

    def caller_in(self, session: str, now: float) -> Caller | None:
        claim, _, signature = session.rpartition(".")
        if not (claim.isascii() and same_secret(signature, self._signed(f"session {claim}"))):
            return None
        key, _, until = claim.partition(".")
        return self.holder_of(key) if now < int(until) else None

    @property
    def cookie_name(self) -> str:
        """Browsers share cookies between the ports of a host, so each cluster's have a name of their own."""
        return f"trialyard-{_hash(self._dashboard_key(None))[:8]}"

    def _enter(self, user: User) -> None:
        self._by_name[user.name] = self._by_hash[user.token_hash] = user
        self._by_dashboard_key[self._dashboard_key(user)] = user

    def _dashboard_key(self, user: User | None) -> str:
        return self._signed(f"trialyard dashboard{user.token_hash if user else ''}")[:32]

    def _signed(self, text: str) -> str:
        """The cluster's token cannot be had from it."""
        return hmac.new(self._token.secret.encode(), text.encode(), hashlib.sha256).hexdigest()


def _hash(secret: str) -> str:
    """A secret has 256 random bits, so a salt or a slow hash would add nothing."""
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()
