"""Usage on disk, in a bounded number of rows.

A row sums up what one job held within one minute. Once there are too many of those, the oldest are merged
into a row for each hour, and so on through `_TIERS`. So totals are kept for good, and only detail goes.
"""

import logging
import sqlite3
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from trialyard.database import intact_rows, put_rows

_DAY = 86400


class _Tier(NamedTuple):
    seconds: int
    keeps_jobs: bool
    most_rows: int = 0
    """The last tier has no limit."""


_TIERS = (
    _Tier(60, True, 10_000),
    _Tier(3600, True, 20_000),
    _Tier(_DAY, True, 30_000),
    _Tier(_DAY, False, 20_000),
    _Tier(30 * _DAY, False),
)
"""Each answer reads all rows, so these numbers also bound how long that takes."""
_KEY = "tier = ? AND period = ? AND job = ? AND user = ? AND queue = ?"

log = logging.getLogger(__name__)


class Span(NamedTuple):
    """What was held between two Unix times."""

    job: int
    """0, and with no name, once the spans of all of a user's jobs have been merged."""
    user: str
    queue: str
    name: str
    start: float
    end: float
    cpu_seconds: float
    gpu_seconds: float
    gpu_seconds_used: float | None
    """None if none of it was measured."""

    def merged_with(self, other: "Span") -> "Span":
        mine, its = self.gpu_seconds_used, other.gpu_seconds_used
        return Span(
            *self[:4],
            min(self.start, other.start),
            max(self.end, other.end),
            self.cpu_seconds + other.cpu_seconds,
            self.gpu_seconds + other.gpu_seconds,
            its if mine is None else mine + (its or 0),
        )


def add_spans(db: sqlite3.Connection, spans: Iterable[Span], tier: int = 0) -> int:
    """Returns how many rows that has added."""
    (seconds, keeps_jobs, _), added = _TIERS[tier], 0
    merged: dict[tuple[Any, ...], Span] = {}
    for given in spans:
        span = given if keeps_jobs else given._replace(job=0, name="")
        key = (tier, int(span.start // seconds), *span[:3])
        earlier = merged.get(key) or next(read_spans(db, _log_damage, f"WHERE {_KEY}", key), None)
        merged[key] = earlier.merged_with(span) if earlier else span
        added += not earlier
    put_rows(db, "usage", [(*key[:2], *span) for key, span in merged.items()], replace=True)
    return added


def merge_oldest(db: sqlite3.Connection) -> None:
    for tier, (_, _, most_rows) in enumerate(_TIERS[:-1]):
        (count,) = db.execute("SELECT count(*) FROM usage WHERE tier = ?", [tier]).fetchone()
        if count > most_rows:
            oldest = "FROM usage WHERE tier = ? ORDER BY period, job, user, queue LIMIT ?"
            limit = tier, count - most_rows
            spans = list(read_spans(db, _log_damage, oldest.removeprefix("FROM usage"), limit))
            keys = db.execute(f"SELECT tier, period, job, user, queue {oldest}", limit).fetchall()
            db.executemany(f"DELETE FROM usage WHERE {_KEY}", keys)
            add_spans(db, spans, tier + 1)


def read_spans(
    db: sqlite3.Connection, on_damage: Callable[[], None], clause: str = "", values: tuple[Any, ...] = ()
) -> Iterator[Span]:
    return (Span._make(row[2:]) for row in intact_rows(db, "usage", on_damage, clause, values))


def _log_damage() -> None:
    log.error("a record of usage in the store is damaged, and its hours are lost")
