"""The head's configuration: what it was started with, until a reload replaces that."""

import asyncio
import json
import logging
import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from trialyard.manager.job_folders import JobFolders
from trialyard.manager.loop import Manager
from trialyard.manager.permissions import Caller
from trialyard.manager.service import Context
from trialyard.manager.store import Store
from trialyard.manager.usage_reports import past_use
from trialyard.model.checks import whole_number
from trialyard.model.durations import duration_seconds
from trialyard.model.errors import InvalidRequestError, did_you_mean
from trialyard.model.quantities import CPU, GPU, MEMORY, describe, to_units, total_of
from trialyard.model.queues import parse_queues
from trialyard.rpc import manager_pb2 as pb
from trialyard.scheduler import events
from trialyard.scheduler.ledger import DEFAULT_MAX_DRIVERS
from trialyard.scheduler.records import Record

_KEYS = ("queues", "storage_path", "max_drivers", "fair_share_half_life", "enforce_memory")
_RECORD = "config"

log = logging.getLogger(__name__)


def present_config(store: Store, settings: Mapping[str, Any]) -> Record:
    """The keys of the cluster's file, and `config_path`.

    If only the manager was restarted, it goes on with what was last reloaded. If the whole head was, it takes
    the settings that it is given. The two differ in `family`, the number that marks one head's processes.
    """
    stored = store.record(_RECORD)
    if stored and stored["family"] == settings["family"]:
        return dict.fromkeys(_KEYS) | dict(stored["config"])
    return {key: settings.get(key) for key in (*_KEYS, "config_path")}


def storage_folder(config: Record) -> str | None:
    """`storage_path`, which is relative to the cluster's file."""
    if not config["storage_path"]:
        return None
    folder = os.path.expanduser(config["storage_path"])
    if not (os.path.isabs(folder) or config["config_path"]):
        raise InvalidRequestError(
            f"storage_path is {folder}, and the head has no file that this could be relative to. Give the "
            "whole path."
        )
    return os.path.abspath(os.path.join(os.path.dirname(config["config_path"] or ""), folder))


def check_storage(config: Record) -> None:
    if folder := storage_folder(config):
        try:
            os.makedirs(folder, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            raise InvalidRequestError(
                f"storage_path, in the cluster's file, cannot be {folder}: {error.strerror}."
            ) from None


class Configuration:
    def __init__(self, manager: Manager, folders: JobFolders, settings: Mapping[str, Any]) -> None:
        self._manager, self._folders, self._settings = manager, folders, settings
        self._config = present_config(manager.store, settings)
        self._reloading = asyncio.Lock()

    async def start(self) -> None:
        """Call it before the first tick, which then plans with everyone's past use."""
        self._manager.post(await self._event_for(self._config))
        self._manager.enforce_memory(bool(self._config["enforce_memory"]))

    async def Reload(self, message: pb.ReloadRequest, caller: Caller, context: Context) -> pb.Reloaded:
        # Shielded, so that a caller who goes away cannot leave it applied but not stored.
        return await asyncio.shield(self._reload(message, caller))

    async def _reload(self, message: pb.ReloadRequest, caller: Caller) -> pb.Reloaded:
        async with self._reloading:
            config = await asyncio.to_thread(self._read, message)
            if _is_empty(config) and not _is_empty(self._config):
                # An editor, or a copy to a full disk, may have cut the file short.
                raise InvalidRequestError(
                    f"{message.path or config['config_path']} has no settings, so nothing was changed. To "
                    "drop all those that the head has now, write `queues: {}` in it."
                )
            event = await self._event_for(config)
            await asyncio.to_thread(check_storage, config)
            record = {"family": self._settings["family"], "config": config}
            await self._manager.apply(event, with_rows=[(_RECORD, "", record)])
            changes, self._config = list(_changes(self._config, config)), config
            self._folders.store_in(storage_folder(config))
            self._manager.enforce_memory(bool(config["enforce_memory"]))
        log.info("%s has reloaded the configuration: %s", caller.user, " ".join(changes) or "no change")
        return pb.Reloaded(path=config["config_path"], changes=changes, warnings=self._warnings(event))

    def _read(self, message: pb.ReloadRequest) -> Record:
        from trialyard.userfiles.cluster_file import read_config  # pydantic is slow to load.

        own = self._config["config_path"]
        if not message.HasField("config"):
            if not own:
                raise InvalidRequestError("The head has no file to read again. Give one with --config.")
            return read_config(Path(own)) | {"config_path": own}
        try:
            sent = {"enforce_memory": None} | json.loads(message.config)  # An older client has no such key.
            config = {key: sent[key] for key in _KEYS}
        except (ValueError, TypeError, KeyError, RecursionError):
            raise InvalidRequestError(f"A configuration is JSON with the keys {', '.join(_KEYS)}.") from None
        # If the head has the very same file, the caller is on the head or shares a disk with it.
        with suppress(InvalidRequestError):
            if os.path.isabs(message.path) and os.path.isfile(message.path):
                own = message.path if read_config(Path(message.path)) == config else own
        return config | {"config_path": own}

    async def _event_for(self, config: Record) -> events.Configured:
        queues, given = parse_queues(config["queues"]), config["fair_share_half_life"]
        if not isinstance(storage := config["storage_path"] or "", str) or "\0" in storage:
            raise InvalidRequestError("storage_path must be a folder of the head.")
        if not isinstance(config["enforce_memory"], bool | None):
            raise InvalidRequestError("enforce_memory must be true or false.")
        by_default = self._settings.get("default_max_drivers", DEFAULT_MAX_DRIVERS)
        max_drivers = whole_number(config["max_drivers"] or by_default, "max_drivers", 1)
        if given is None:
            return events.Configured(queues, max_drivers)
        half_life, now = duration_seconds(given, "fair_share_half_life"), self._manager.core.ledger.unix_time
        averages = await self._manager.read_usage(lambda spans: past_use(spans, now, half_life))
        return events.Configured(queues, max_drivers, half_life, averages)

    def _warnings(self, event: events.Configured) -> Iterator[str]:
        known = {user.name for user in self._manager.users.listed()}
        # Unlike the scheduler's capacity this includes dead nodes, since settings for those are no mistake.
        capacity = total_of(
            tuple(node.spec.total.items()) for node in self._manager.core.ledger.nodes.values()
        )
        for name, queue in event.queues.items():
            if unknown := [user for user in queue.users or () if user not in known][:10]:
                named, hint = ", ".join(unknown), did_you_mean(unknown[0].lower(), known)
                yield f"Queue {name} names {named}, whom `trialyard user list` does not have.{hint}"
            for key in ("guarantee", "limit", "user_limit"):
                amounts = getattr(queue, key)
                if absent := sorted(amounts.keys() - capacity.keys() - {CPU, GPU, MEMORY})[:10]:
                    yield f"Queue {name}: its {key} names {', '.join(absent)}, a resource that no node has."
                if 0 < amounts.get(MEMORY, 0) < to_units(MEMORY, 2**20):
                    yield f"Queue {name}: its {key} of memory is in bytes. Give a unit, as in 64GiB."
        for resource, there in capacity.items():
            if (promised := sum(each.guarantee.get(resource, 0) for each in event.queues.values())) > there:
                yield (
                    f"The guarantees add up to {describe({resource: promised})}, and the nodes have "
                    f"{describe({resource: there})}."
                )


def _is_empty(config: Record) -> bool:
    return all(config[key] is None for key in _KEYS)


def _changes(old: Record, new: Record) -> Iterator[str]:
    before, after = parse_queues(old["queues"]), parse_queues(new["queues"])
    for name in {**before, **after}:
        if name not in before or name not in after:
            yield f"Queue {name} is {'added' if name in after else 'removed'}."
            continue
        for key in (key for key, value in vars(after[name]).items() if vars(before[name])[key] != value):
            value = ((new["queues"] or {}).get(name) or {}).get(key)
            yield f"Queue {name}: {_setting(key, value)}"
    for key in _KEYS[1:]:
        if old[key] != new[key]:
            yield _setting(key, new[key])
    if old["config_path"] != new["config_path"]:
        yield f"`trialyard reload` reads {new['config_path']} from now on, until the head is started again."


def _setting(key: str, value: object) -> str:
    if value is None:
        return f"{key} is no longer set{', so everyone may use it' * (key == 'users')}."
    return f"{key} is now {json.dumps(value, ensure_ascii=False):.200}.".replace('"', "")
