"""The ended jobs that the scheduler no longer holds. They are read from the store when they are asked for."""

import json
import logging
import sqlite3
from collections.abc import Iterable
from typing import Any

from trialyard.database import intact_rows, put_rows
from trialyard.scheduler.records import job_from_record, job_to_record
from trialyard.scheduler.state import Job

KEPT = 50_000
"""A job whose files the head does not keep is dropped once this many later ones have been made."""
_PAGE = 500

log = logging.getLogger(__name__)


class PastJobs:
    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db

    def update(self, archived: Iterable[Job], recalled: Iterable[Job]) -> None:
        """Inside the transaction that removes the records of the former, and writes those of the latter."""
        self._db.executemany("DELETE FROM past_jobs WHERE number = ?", [(job.number,) for job in recalled])
        if rows := list(map(_row, archived)):
            put_rows(self._db, "past_jobs", rows, replace=True)
            self._db.execute(
                "DELETE FROM past_jobs INDEXED BY past_jobs_without_files "
                "WHERE number <= ? AND script IS NULL AND folder IS NULL",
                [max(row[0] for row in rows) - KEPT],
            )

    def page(self, before: int) -> list[Job]:
        return self._read("WHERE number < ? ORDER BY number DESC LIMIT ?", min(before, 2**62) or 2**62, _PAGE)

    def find(self, id_or_name: str, user: str | None) -> Job | None:
        """By name, the newest of those of `user`, or else of all."""
        if job := self._with_id(id_or_name):
            return job
        newest = "WHERE name = ? ORDER BY user IS ? DESC, number DESC LIMIT 1"
        job = next(iter(self._read(newest, id_or_name, user)), None)
        # A script may well give its sweep the name that it has itself.
        script = job and self._with_id(job.spec.script)
        return script if script and script.spec.name == id_or_name else job

    def with_folder(self, folder: str) -> Job | None:
        return next(iter(self._read("WHERE folder = ?", folder)), None)

    def sweeps_of(self, script: Job) -> list[Job]:
        return self._read("WHERE script = ? ORDER BY number", script.id)

    def together_with(self, job: Job) -> list[Job]:
        """A script and its sweeps come into the history together, and leave it together."""
        first = self._with_id(job.spec.script) or job
        return [first, *self.sweeps_of(first)]

    def _with_id(self, job_id: str) -> Job | None:
        digits = job_id.removeprefix("job-")
        found = self._read("WHERE number = ?", int(digits)) if digits.isdecimal() and len(digits) < 18 else []
        return next((job for job in found if job.id == job_id), None)

    def _read(self, clause: str, *values: Any) -> list[Job]:
        rows = intact_rows(self._db, "past_jobs", lambda: log.error("a past job is damaged"), clause, values)
        return [job_from_record(json.loads(row[-1]), {}) for row in rows]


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
