"""The ended jobs that the scheduler no longer holds. They are read from the store when they are asked for."""

import json
import logging
import sqlite3
from collections.abc import Iterable
from typing import Any

from trialyard.database import intact_rows, put_rows
from trialyard.model.specs import job_number
from trialyard.scheduler.records import job_from_record, job_to_record
from trialyard.scheduler.state import Job

KEPT = 50_000
"""A job whose files the head does not keep is dropped once this many later ones have been made."""
_PAGE = 500

log = logging.getLogger(__name__)


class PastJobs:
    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db

    def update(self, archived: Iterable[Job], unarchived: Iterable[Job]) -> None:
        """Call it in the transaction that changes the jobs' records, so that each job is in one place."""
        self._db.executemany("DELETE FROM past_jobs WHERE number = ?", [(job.number,) for job in unarchived])
        if rows := list(map(_row, archived)):
            put_rows(self._db, "past_jobs", rows, replace=True)
            self._db.execute(
                "DELETE FROM past_jobs INDEXED BY past_jobs_without_files "
                "WHERE number <= ? AND script IS NULL AND folder IS NULL",
                [max(row[0] for row in rows) - KEPT],
            )

    def page(self, before: int) -> list[Job]:
        return self._read("WHERE number < ? ORDER BY number DESC LIMIT ?", min(before, 2**62) or 2**62, _PAGE)

    def with_id(self, job_id: str) -> Job | None:
        return self._first("WHERE number = ?", job_number(job_id))

    def newest_named(self, name: str, user: str | None) -> Job | None:
        """A `user` of None means anyone."""
        newest = "WHERE name = ? AND (? IS NULL OR user = ?) ORDER BY number DESC LIMIT 1"
        return self._first(newest, name, user, user)

    def with_folder(self, folder: str) -> Job | None:
        return self._first("WHERE folder = ?", folder)

    def sweeps_of(self, script: Job) -> list[Job]:
        return self._read("WHERE script = ? ORDER BY number", script.id)

    def together_with(self, job: Job) -> list[Job]:
        """A script and its sweeps come into the history together, and leave it together."""
        first = self.with_id(job.spec.script) or job
        return [first, *self.sweeps_of(first)]

    def _first(self, clause: str, *values: Any) -> Job | None:
        return next(iter(self._read(clause, *values)), None)

    def _read(self, clause: str, *values: Any) -> list[Job]:
        rows = intact_rows(self._db, "past_jobs", lambda: log.error("a past job is damaged"), clause, values)
        return [job_from_record(json.loads(row[-1]), {}) for row in rows]


def latest_ended(db: sqlite3.Connection, search: str, count: int) -> tuple[list[Job], int]:
    """Of the jobs that `matches`, those that ended last, and how many there are. It reads every record, so
    give it a thread and a connection of its own.
    """
    db.create_function("matches", 4, matches)
    # A call into Python for each record holds up the manager's own thread, so it is made only for a search.
    where = "WHERE ?1 = '' OR matches(?1, name, number, user)"
    ended = "CASE WHEN json_valid(record) THEN json_extract(record, '$.ended_unix') END"
    jobs = PastJobs(db)._read(f"{where} ORDER BY {ended} DESC, number DESC LIMIT ?2", search, count)
    return jobs, db.execute(f"SELECT count(*) FROM past_jobs {where}", [search]).fetchone()[0]


def matches(search: str, name: str, number: int, user: str) -> bool:
    return search.casefold() in f"{name} job-{number} {user}".casefold()


def _row(job: Job) -> tuple[Any, ...]:
    folder = job.hosting.submission.folder if job.hosting else None
    return (
        job.number,
        job.spec.name,
        job.user,
        job.spec.script or None,
        folder,
        json.dumps(job_to_record(job)),
    )
