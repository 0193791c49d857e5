"""What a trial's page shows of it, apart from its curves, its log and its files."""

import json

from trialyard.storage.records import AttemptRow, TrialRow
from trialyard.storage.store import Reader
from trialyard.summary.errors import shown_error
from trialyard.summary.values import Record, as_code, cell
from trialyard.text import printable

ATTEMPTS = 200


def trial_record(reader: Reader, row: TrialRow, has_driver: bool, with_output: bool) -> Record:
    (stored,) = reader.with_last_reports([row], 0)
    return {
        "number": row.number,
        "status": row.as_seen(has_driver).status,
        "metric": reader.meta("settings")["metric"],
        "score": None if row.score is None else cell(row.score),
        "config": as_code(reader.configs.config(stored.patch)),
        "error": row.error and shown_error(row.error, with_output),
        "attempts": [_attempt(each.as_seen(has_driver)) for each in stored.attempts[-ATTEMPTS:]],
    }


def _attempt(attempt: AttemptRow) -> Record:
    return attempt._asdict() | {
        "node_name": printable(attempt.node_name),
        "resources": json.loads(attempt.resources or "[]"),
    }
