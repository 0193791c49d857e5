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
"""A past job is dropped once this many later ones have been made. Its usage stays."""
_PAGE = 500

log = logging.getLogger(__name__)


class PastJobs:
    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db

    def add(self, jobs: Iterable[Job]) -> None:
        """Inside the transaction that removes their records."""
        if rows := [(job.number, job.spec.name, job.user, json.dumps(job_to_record(job))) for job in jobs]:
            put_rows(self._db, "past_jobs", rows, replace=True)
            self._db.execute("DELETE FROM past_jobs WHERE number <= ?", [max(rows)[0] - KEPT])

    def remove(self, job: Job) -> None:
        with self._db:
            self._db.execute("DELETE FROM past_jobs WHERE number = ?", [job.number])

    def page(self, before: int) -> list[Job]:
        return self._read("WHERE number < ? ORDER BY number DESC LIMIT ?", min(before, 2**62) or 2**62, _PAGE)

    def find(self, id_or_name: str, user: str | None) -> Job | None:
        """By name, the newest of those of `user`, or else of all."""
        digits = id_or_name.removeprefix("job-")
        by_id = self._read("WHERE number = ?", int(digits)) if digits.isdecimal() and len(digits) < 18 else []
        by_name = "WHERE name = ? ORDER BY user IS ? DESC, number DESC LIMIT 1"
        found = [job for job in by_id if job.id == id_or_name] or self._read(by_name, id_or_name, user)
        return found[0] if found else None

    def _read(self, clause: str, *values: Any) -> list[Job]:
        rows = intact_rows(self._db, "past_jobs", lambda: log.error("a past job is damaged"), clause, values)
        return [job_from_record(json.loads(row[-1]), {}) for row in rows]
