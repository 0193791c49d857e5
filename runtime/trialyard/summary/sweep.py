"""A sweep's table of trials, kept up to date so that a page which has it needs only the changes."""

import json
import math
import secrets
import time
from collections import Counter
from typing import NamedTuple

from trialyard.model.metrics import flattened
from trialyard.model.settings import LAST
from trialyard.storage.records import FAILED, PRUNED, RUNNING, STOPPED, TUNE_FOLDER, TrialRow
from trialyard.storage.results import best_first, remark_on_best
from trialyard.storage.store import Reader, StoredTrial
from trialyard.summary import errors
from trialyard.summary.values import Record, cell, cells
from trialyard.text import printable, printable_lines

TRIALS = 20_000
_SETTINGS_OF_A_TUNE_SCRIPT = ("name", "metric", "mode", "adaptive", "options")
"""Tune decides the rest, whatever is stored for them."""
_FIRST_TRIALS, _REPORTS_AT_ONCE = 500, 200
_REPORTS_OF_ONE_TRIAL, _REPORTS_OF_ALL_TRIALS = 100, 15_000
"""A metric need not be in a trial's last report, so the table looks for its latest value in these many."""


class _Entry(NamedTuple):
    version: int
    row: TrialRow | None
    """None once the trial has left the table."""
    record: Record


class SweepTable:
    """It grows by a part at a time, the best trials first, so that no single answer takes long."""

    def __init__(self) -> None:
        self._name, self._version = secrets.token_hex(4), 0
        """A page's version counts only if it has this name, since the table may have been built anew."""
        self._entries: dict[int, _Entry] = {}
        self._shown: dict[int, TrialRow] = {}
        self._first_config: Record | None = None
        self._facts: Record = {}
        self._error_groups: list[list[TrialRow]] = []
        self.unread = 0

    @property
    def version(self) -> str:
        return f"{self._name}-{self._version}"

    @property
    def numbers(self) -> list[int]:
        """The best first."""
        return list(self._shown)

    def read(self, reader: Reader, has_driver: bool, seconds: float = math.inf) -> None:
        settings, rows = reader.meta("settings"), [each.as_seen(has_driver) for each in reader.rows()]
        ranked = best_first(rows, settings["mode"])
        shown, deadline = _shown(rows, ranked), time.monotonic() + seconds
        facts, removed = _facts(reader, rows, ranked, len(shown)), self._shown.keys() - shown.keys()
        changed = [row for n, row in shown.items() if n not in self._entries or self._entries[n].row != row]
        if not (changed or removed or facts != self._facts):
            return
        self._version += 1
        self._shown, self._facts, self._error_groups = shown, facts, errors.error_groups(rows)
        self._entries |= dict.fromkeys(removed, _Entry(self._version, None, {}))
        # The first answer is a quick one, so that a page soon has something to show.
        due = changed[:_FIRST_TRIALS] if self._version == 1 and seconds < math.inf else changed
        self.unread = len(changed)
        at_once = max(1, _REPORTS_AT_ONCE // facts["reports_read"])
        for start in range(0, len(due), at_once):
            if time.monotonic() >= deadline:
                break
            for stored in reader.with_last_reports(due[start : start + at_once], facts["reports_read"]):
                record = self._trial_record(stored, reader.configs.config(stored.patch))
                self._entries[stored.row.number] = _Entry(self._version, stored.row, record)
                self.unread -= 1

    def changes_since(self, version: str, with_output: bool) -> Record:
        """All of it, unless `version` is one of this table's."""
        if version == self.version:
            return {}
        name, _, number = version.partition("-")
        known = int(number) if name == self._name and number.isdecimal() else 0
        changed = {number: entry for number, entry in self._entries.items() if entry.version > known}
        groups = self._error_groups
        return self._facts | {
            "version": self.version,
            "is_whole": not known,
            "unread": self.unread,
            "first_config": self._first_config or {},
            "trials": [entry.record for entry in changed.values() if entry.row],
            "removed": [number for number, entry in changed.items() if not entry.row],
            "errors": [errors.group_record(each, with_output) for each in groups[: errors.GROUPS]],
            "errors_left_out": sum(map(len, groups[errors.GROUPS :])),
        }

    def _trial_record(self, stored: StoredTrial, whole_config: Record) -> Record:
        row, attempts, last, config = stored.row, stored.attempts, stored.reports, cells(whole_config)
        first = self._first_config = config if self._first_config is None else self._first_config
        seconds = sum(each.ended - each.started for each in attempts if each.ended)
        # An attempt that runs, or whose driver has died, has no end. It has lasted until its last report.
        if attempts and last and not attempts[-1].ended:
            seconds += max(0, (last[-1].time or 0) - attempts[-1].started)
        metrics: Record = {}
        for report in last:
            metrics |= flattened(json.loads(report.metrics))
        return {
            "number": row.number,
            "status": row.status,
            "is_pruned": row.status == STOPPED and row.pruned == PRUNED,
            "score": None if row.score is None else cell(row.score),
            # Most of a large configuration is the same for all trials, so only the difference is sent.
            "config": {
                name: config.get(name) for name in first | config if config.get(name) != first.get(name)
            },
            "metrics": cells(metrics),
            "reports": row.reports,
            "attempts": row.attempts,
            "preemptions": row.preemptions,
            "seconds": round(seconds, 2),
            "error": row.error and errors.cause_of(row.error).key,
        }


def _shown(rows: list[TrialRow], ranked: list[TrialRow]) -> dict[int, TrialRow]:
    """Of too many: those that run, the best, the first failures, and an even sample of all."""
    if len(rows) > TRIALS:
        failed = [row for row in rows if row.status == FAILED]
        running = [row for row in rows if row.status == RUNNING]
        part = TRIALS // 10
        # A power of two, so that the sample seldom changes as the sweep grows.
        sample = rows[:: 2 ** math.ceil(math.log2(len(rows) / (TRIALS - 3 * part)))]
        ranked, rows = ranked[:part], running[:part] + failed[:part] + sample
    return {row.number: row for row in (*ranked, *rows)}


def _facts(reader: Reader, rows: list[TrialRow], ranked: list[TrialRow], shown: int) -> Record:
    settings, best = reader.meta("settings"), ranked[0] if ranked else None
    return {
        "name": printable(settings["name"]),
        "metric": settings["metric"],
        "mode": settings["mode"],
        "rank_by": settings.get("rank_by", LAST),
        "settings": _settings(reader),
        "remark": printable(remark_on_best(best, settings.get("rank_by"), reader.sweep.ended_by)),
        "advice": list(map(printable, reader.advice)),
        "counts": Counter(row.status for row in rows),
        "best": best.number if best else None,
        "left_out": len(rows) - shown,
        "reports_read": max(1, min(_REPORTS_OF_ONE_TRIAL, _REPORTS_OF_ALL_TRIALS // max(1, shown))),
    }


def _settings(reader: Reader) -> dict[str, str]:
    stored = {name: repr(value) for name, value in reader.meta("settings").items()}
    if TUNE_FOLDER in reader.arguments:
        stored = {name: stored[name] for name in _SETTINGS_OF_A_TUNE_SCRIPT}
    return {name: printable_lines(text) for name, text in (reader.arguments | stored).items()}
