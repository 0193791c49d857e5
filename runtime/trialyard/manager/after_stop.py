"""What `trialyard stop` does with the manager's store, once the head has ended."""

import logging
import sqlite3
import time
from contextlib import closing, suppress
from pathlib import Path

from trialyard.database import DamagedFileError
from trialyard.manager.store import STOPPED, Store
from trialyard.model.errors import InvalidRequestError

_COPIED = "copied"
"""The kind of the record which says that the copy beside a store was made from that store."""

log = logging.getLogger(__name__)


def note_stopped(path: Path) -> None:
    """For a cluster that was stopped on purpose. Its next manager starts with no nodes or ended jobs.

    It leaves a copy too, under a name that the `stop` of the first version does not delete with the store.
    """
    copy = path.with_name(f"last-stop-{path.name}")
    try:
        with closing(Store(path)) as store:
            store.records()
            if store.record(_COPIED) is None and copy.exists():
                _keep_copy_of_lost_store(path, copy)
            store.commit([(STOPPED, "", store.record(STOPPED) or {"at": time.time()}), (_COPIED, "", {})])
            store.copy_to(copy)
    except DamagedFileError:
        _set_aside(path, copy)
    except InvalidRequestError:
        # It is of a newer format. The next manager then starts as it does after a crash.
        return
    except (sqlite3.Error, OSError) as error:
        log.warning("%s could not be updated and copied to %s: %s.", path, copy.name, error)


def _keep_copy_of_lost_store(path: Path, copy: Path) -> None:
    """A head has to be stopped before a copy can be restored, and that stop must not overwrite the copy."""
    earlier = copy.replace(path.with_name(f"earlier-{path.name}"))
    log.warning(
        "%s was begun anew. To have the users, usage and jobs from before that, copy %s over it.",
        path,
        earlier.name,
    )


def _set_aside(path: Path, copy: Path) -> None:
    damaged = path.with_name(f"damaged-{path.name}")
    for ending in ("", "-wal", "-shm"):
        Path(f"{damaged}{ending}").unlink(missing_ok=True)
        with suppress(FileNotFoundError):
            Path(f"{path}{ending}").replace(f"{damaged}{ending}")
    advice = f" To have those of the stop before, copy {copy.name} to {path.name} first."
    log.warning(
        "%s is damaged, and is now %s. The next head starts with no users, usage or jobs.%s",
        path,
        damaged.name,
        advice if copy.exists() else "",
    )
