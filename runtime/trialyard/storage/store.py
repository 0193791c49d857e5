"""An experiment's SQLite file: `Reader` for anyone, and `Store` for its one driver."""

import json
import sqlite3
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from trialyard.database import DamageError, checked_rows, put_rows
from trialyard.model.errors import InvalidRequestError, TrialyardError
from trialyard.model.metrics import last_number
from trialyard.storage import checkpoints, folder
from trialyard.storage.constants import Packer, Unpacker
from trialyard.storage.formats import EXPERIMENT
from trialyard.storage.records import (
    CUT_SHORT,
    FAILED,
    PENDING,
    AttemptOutcome,
    AttemptRow,
    Batch,
    ReportRow,
    SweepRow,
    TrialRow,
)

FORMAT = EXPERIMENT.version


def needs_migration(path: Path) -> bool:
    return EXPERIMENT.is_outdated(path / folder.DATABASE)


class StoredTrial(NamedTuple):
    row: TrialRow
    sampled: str | bytes
    patch: str
    """Its configuration, which `Reader.configs` unpacks."""
    attempts: list[AttemptRow]
    reports: list[ReportRow]


class Reader:
    """It sees the experiment as it was at one moment, and checks every record that it reads."""

    def __init__(
        self, path: Path, connect: Callable[[Path], sqlite3.Connection] = EXPERIMENT.open_for_reading
    ):
        self.path, self._file = path, path / folder.DATABASE
        self._db = connect(self._file)
        with ExitStack() as on_error, EXPERIMENT.reading(self._file):
            on_error.callback(self._db.close)
            self._meta = {key: json.loads(value) for key, value in checked_rows(self._db, "meta")}
            self._constants: dict[str, str] = dict(checked_rows(self._db, "constants"))
            self._counts: dict[str, int] = self._meta.get("counts", {})
            if "epoch" not in self._meta or self._counts.get("constants") != len(self._constants):
                raise DamageError("records are missing")
            on_error.pop_all()
        self.configs = Unpacker(self._constants)

    @property
    def is_migrated_copy(self) -> bool:
        """Making one takes long. Unlike the file itself, it can be kept open without holding up a driver."""
        return not self._db.in_transaction

    def meta(self, key: str) -> Any:
        if key not in self._meta:
            raise InvalidRequestError(
                f"{self._file} holds no sweep: its driver ended before it had stored one, or it is damaged."
            )
        return self._meta[key]

    @property
    def sweep(self) -> SweepRow:
        row = SweepRow(**self._meta.get("sweep", {}))
        return row._replace(cancelled=tuple(row.cancelled))

    @property
    def advice(self) -> list[str]:
        """What smaller requests would have gained, as its last driver found."""
        return list(self._meta.get("advice", ()))

    @property
    def arguments(self) -> dict[str, str]:
        """Those that are not in `settings`, described for people. Older formats have none."""
        return dict(self._meta.get("arguments", {}))

    def trials(self) -> Iterator[StoredTrial]:
        """In order. A trial's row says how many attempts and reports it has, so a lost record shows too."""
        with EXPERIMENT.reading(self._file):
            configs = checked_rows(self._db, "configs", "ORDER BY 1")
            attempts = map(AttemptRow._make, checked_rows(self._db, "attempts", "ORDER BY 1, 2"))
            reports = map(ReportRow._make, checked_rows(self._db, "reports", "ORDER BY 1, 2"))
            count, metric = 0, self._meta.get("settings", {}).get("metric")
            for values in checked_rows(self._db, "trials", "ORDER BY 1"):
                # Interned, or each of a million trials would hold its own copy of "completed".
                row = TrialRow(values[0], sys.intern(values[1]), *values[2:])
                number, sampled, patch = next(configs, (None, "", ""))
                if not row.number == number == count:
                    raise DamageError(f"trial {count} is missing")
                count += 1
                own = _take(reports, number, row.reports)
                if metric and (row.score is None or (row.covered and row.covered_score is None)):
                    row = rescored(row, [each.metrics for each in own], metric)
                yield StoredTrial(row, sampled, patch, _take(attempts, number, row.attempts), own)
            if count != self._counts["trials"]:
                raise DamageError("trials are missing")

    # For those who need only a few of a large experiment's records.

    def rows(self) -> list[TrialRow]:
        return self._rows(0, self._counts["trials"] - 1)

    def row_of(self, trial: int) -> TrialRow | None:
        return self._rows(trial, trial)[0] if trial < self._counts["trials"] else None

    def with_last_reports(self, rows: Sequence[TrialRow], most: int) -> list[StoredTrial]:
        """Each has only its `most` last reports. They come in the order of their numbers."""
        rows, is_listed = sorted(rows), "trial IN (SELECT value FROM json_each(?))"
        numbers = [json.dumps([row.number for row in rows])]
        configs = self._select("configs", is_listed, numbers, len(rows))
        attempts = iter(self._select("attempts", is_listed, numbers, sum(row.attempts for row in rows)))
        steps = [(row.number, row.reports - back) for row in rows for back in range(min(most, row.reports))]
        pairs = "SELECT json_extract(value, '$[0]'), json_extract(value, '$[1]') FROM json_each(?)"
        reports = iter(
            self._select("reports", f"(trial, step) IN ({pairs})", [json.dumps(steps)], len(steps))
        )
        return [
            StoredTrial(
                row,
                sampled,
                patch,
                list(map(AttemptRow._make, islice(attempts, row.attempts))),
                list(map(ReportRow._make, islice(reports, min(most, row.reports)))),
            )
            for row, (_, sampled, patch) in zip(rows, configs, strict=True)
        ]

    def reports_of(self, trial: int, first: int, last: int) -> list[ReportRow]:
        found = self._select(
            "reports", "trial = ? AND step BETWEEN ? AND ?", [trial, first, last], last - first + 1
        )
        return list(map(ReportRow._make, found))

    def _rows(self, first: int, last: int) -> list[TrialRow]:
        found = self._select("trials", "number BETWEEN ? AND ?", [first, last], last - first + 1)
        rows, metric = list(map(TrialRow._make, found)), self.meta("settings")["metric"]
        for index, row in enumerate(rows):
            # Only format 1 stored reports without attempts.
            if metric and row.score is None and row.reports and not row.attempts:
                reports = self.reports_of(row.number, 1, row.reports)
                rows[index] = rescored(row, [each.metrics for each in reports], metric)
        return rows

    def _select(self, table: str, condition: str, values: Sequence[object], count: int) -> list[Any]:
        with EXPERIMENT.reading(self._file):
            found = list(checked_rows(self._db, table, f"WHERE {condition} ORDER BY 1, 2", values))
            if len(found) != count:
                raise DamageError(f"records in the table {table} are missing")
        return found

    def close(self) -> None:
        self._db.close()


def rescored(row: TrialRow, reports: Sequence[str], metric: str) -> TrialRow:
    """Format 1 stored no score if a trial's last report lacked the metric, though an earlier one had it.

    The reports' own scores cannot tell that from a last NaN, which SQLite stores as NULL too, so this reads
    their text.
    """
    if row.score is None:
        row = row._replace(score=last_number(reports, metric))
    if row.covered_score is None:
        row = row._replace(covered_score=last_number(reports[: row.covered], metric))
    return row


def _take(rows: Iterator[Any], trial: int, count: int) -> list[Any]:
    """The next `count` rows, which must be this trial's, numbered from 1."""
    taken = list(islice(rows, count))
    # They are sorted and unique, so if the first and the last are right, all are.
    if count and (len(taken) < count or taken[0][:2] != (trial, 1) or taken[-1][:2] != (trial, count)):
        raise DamageError(f"records of trial {trial} are missing")
    return taken


class Store(Reader):
    """The `Storage` of a real driver. Opening it migrates an older format, and begins a new epoch."""

    def __init__(self, path: Path) -> None:
        with ExitStack() as cleanup:
            with folder.writing(path):
                cleanup.callback(folder.lock(path).release)
            super().__init__(path, EXPERIMENT.open_for_writing)
            cleanup.callback(self._close_database)
            self._failure: TrialyardError | None = None
            self._packer, self._constant_keys = Packer.continuing(self._constants), set(self._constants)
            self.finished, self.failed = self._take_over()
            """How many trials had ended, and how many of those had failed, before the first commit."""
            cleanup.callback(self._discard_incoming)
            # Removing a large checkpoint takes seconds, and no trial should wait for that.
            self._remover = cleanup.enter_context(ThreadPoolExecutor(1, "trialyard-remover"))
            self._cleanup = cleanup.pop_all()

    def set_meta(self, **values: object) -> None:
        with self._transaction():
            self._put_meta(**values)

    def commit(self, batch: Batch) -> None:
        with self._transaction() as db:
            for arrived, name in batch.kept_checkpoints:
                checkpoints.keep(self.path, arrived, name)
            if batch.configs or batch.changed_configs:
                self._put_configs(batch)
            put_rows(db, "trials", batch.trials, replace=True)
            put_rows(db, "attempts", batch.attempts, replace=True)
            db.executemany("DELETE FROM reports WHERE trial = ? AND step > ?", batch.rewinds)
            put_rows(db, "reports", batch.reports)
            if batch.dropped_from is not None:
                self._drop_trials(batch.dropped_from)
            if batch.settings or batch.options:
                self._put_settings(batch.settings, batch.options)
            if batch.sweep:
                self._put_meta(sweep=batch.sweep._asdict())
        if batch.outdated_checkpoints:
            self.discard_checkpoints(batch.outdated_checkpoints)

    def discard_checkpoints(self, names: list[str]) -> None:
        """From any thread. Once the store is closed it leaves them to the next driver."""
        with suppress(RuntimeError):
            self._remover.submit(checkpoints.discard, self.path, names)

    def has_work(self, total: int) -> bool:
        """Before any commit: whether a driver would find anything to do in a sweep of `total` trials."""
        return self.finished < (self._counts["trials"] if self.sweep.ended_by else total)

    def reopen(self, total: int, *, retry_failed: bool = False, add_samples: int = 0) -> None:
        """Before any commit: gives a sweep of so far `total` trials more to do, in one transaction.

        If it had ended, its bounds start afresh, and the trials that a bound kept from starting are due
        again. With no sample to add and no trial to retry, nothing changes.
        """
        retried = self.failed if retry_failed else 0
        if not (retried or add_samples):
            return
        sweep, due, cancelled = self.sweep, list[TrialRow](), set(self.sweep.cancelled)
        for row in (each.row for each in self.trials()):
            never_started = row.pruned == CUT_SHORT and not row.attempts and row.number not in cancelled
            if never_started or (retry_failed and row.status == FAILED):
                due.append(row._replace(status=PENDING, error=None, failures=0, pruned=0))
        if sweep.ended_by or not self.has_work(total):
            sweep = SweepRow(sweep.cancelled, failed_before=self.failed)
        if retry_failed:
            sweep = sweep._replace(failed_before=0)
        with self._transaction() as db:
            put_rows(db, "trials", due, replace=True)
            self._put_settings({"num_samples": self.meta("settings")["num_samples"] + add_samples}, {})
            self._put_meta(sweep=sweep._asdict())
        self.finished, self.failed = self.finished - len(due), self.failed - retried

    def close(self) -> None:
        """Waits until the outdated checkpoints are gone."""
        self._cleanup.close()

    def _take_over(self) -> tuple[int, int]:
        """Checks every record, and then clears away what a driver that was killed has left half done."""
        finished, failed, named, cut_short = 0, 0, set[str | None](), list[AttemptRow]()
        for trial in self.trials():
            finished += trial.row.is_finished
            failed += trial.row.status == FAILED
            if not trial.row.is_finished and trial.row.checkpoint:
                checkpoints.check_not_superseded(self.path, trial.row.checkpoint)
            named |= {trial.row.checkpoint, trial.row.best_checkpoint}
            cut_short += [each for each in trial.attempts[-1:] if each.outcome == AttemptOutcome.RUNNING]
        with self._transaction() as db:
            self._put_meta(epoch=self._meta["epoch"] + 1)
            put_rows(db, "attempts", [each.as_seen(has_driver=False) for each in cut_short], replace=True)
        self.cut_short = cut_short
        """The attempts that were running when an earlier driver was killed."""
        checkpoints.discard_unnamed(self.path, named)
        return finished, failed

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        """Later batches build on one that failed, so after a failure none is stored."""
        if self._failure:
            raise self._failure
        try:
            with folder.writing(self.path), self._db:
                self._db.execute("BEGIN IMMEDIATE")
                if not self._is_in_own_epoch():
                    raise TrialyardError(f"Another driver has taken over {self.path}, so this one ends.")
                yield self._db
        except TrialyardError as error:
            self._failure = error
            raise

    def _put_meta(self, **values: object) -> None:
        put_rows(self._db, "meta", [(key, json.dumps(value)) for key, value in values.items()], replace=True)
        self._meta |= values

    def _put_settings(self, changed: dict[str, Any], options: dict[str, Any]) -> None:
        stored = self.meta("settings")
        self._put_meta(settings=stored | changed | {"options": stored["options"] | options})

    def _drop_trials(self, first: int) -> None:
        self._db.execute("DELETE FROM configs WHERE trial >= ?", [first])
        self._db.execute("DELETE FROM trials WHERE number >= ?", [first])
        self._counts = self._counts | {"trials": first}
        self._put_meta(counts=self._counts)

    def _put_configs(self, batch: Batch) -> None:
        constants: dict[str, str] = {}
        for rows, replace in ((batch.configs, False), (batch.changed_configs, True)):
            packed = [(row.trial, row.sampled, self._packer.pack(row.config, constants)) for row in rows]
            put_rows(self._db, "configs", packed, replace=replace)
        put_rows(
            self._db, "constants", [each for each in constants.items() if each[0] not in self._constant_keys]
        )
        self._constant_keys.update(constants)
        trials = self._counts["trials"] + len(batch.configs)
        self._counts = {"trials": trials, "constants": len(self._constant_keys)}
        self._put_meta(counts=self._counts)

    def _discard_incoming(self) -> None:
        """Unless a later driver has taken over, whose checkpoints now arrive there."""
        with suppress(sqlite3.Error):
            if self._is_in_own_epoch():
                checkpoints.discard_incoming(self.path)

    def _is_in_own_epoch(self) -> bool:
        """The lock normally keeps a second driver out, but it may have been removed by hand."""
        stored = self._db.execute("SELECT value FROM meta WHERE key = 'epoch'").fetchall()
        return stored == [(str(self._meta["epoch"]),)]

    def _close_database(self) -> None:
        # Without its write-ahead log the file can be copied alone, and read from a read-only disk.
        with suppress(sqlite3.Error):
            self._db.executescript("PRAGMA busy_timeout = 0; PRAGMA journal_mode = DELETE;")
        self._db.close()
