"""The formats of `experiment.db`, each as a migration from the one before."""

import json
import sqlite3

from trialyard.database import Format, checked_rows, put_rows
from trialyard.storage.constants import Packer


def _format_1(db: sqlite3.Connection) -> None:
    db.execute("CREATE TABLE meta (key TEXT PRIMARY KEY, value TEXT NOT NULL)")
    db.execute("""CREATE TABLE trials (
        number INTEGER PRIMARY KEY, picks NOT NULL, config TEXT NOT NULL, status TEXT NOT NULL, error TEXT,
        failures INTEGER NOT NULL, preemptions INTEGER NOT NULL, pruned INTEGER NOT NULL,
        reports INTEGER NOT NULL, score REAL, covered INTEGER NOT NULL, covered_score REAL,
        checkpoints INTEGER NOT NULL, checkpoint TEXT, best_checkpoint TEXT, best_score REAL
    )""")
    db.execute("""CREATE TABLE reports (
        trial INTEGER, step INTEGER, score REAL, metrics TEXT NOT NULL, PRIMARY KEY (trial, step)
    ) WITHOUT ROWID""")


_TABLES_2 = """
CREATE TABLE meta (key TEXT PRIMARY KEY, value TEXT, checksum INTEGER) WITHOUT ROWID;
CREATE TABLE constants (key TEXT PRIMARY KEY, value TEXT, checksum INTEGER) WITHOUT ROWID;
CREATE TABLE configs (trial INTEGER PRIMARY KEY, sampled, patch TEXT, checksum INTEGER);
CREATE TABLE trials (
    number INTEGER PRIMARY KEY, status TEXT, error TEXT, failures INTEGER, preemptions INTEGER,
    pruned INTEGER, attempts INTEGER, reports INTEGER, score, covered INTEGER, covered_score,
    checkpoints INTEGER, checkpoint TEXT, best_checkpoint TEXT, best_score, checksum INTEGER
);
CREATE TABLE attempts (
    trial INTEGER, number INTEGER, node_name TEXT, started, ended, outcome TEXT, checksum INTEGER,
    PRIMARY KEY (trial, number)
) WITHOUT ROWID;
CREATE TABLE reports (
    trial INTEGER, step INTEGER, time, score, metrics TEXT, checksum INTEGER,
    PRIMARY KEY (trial, step)
) WITHOUT ROWID
"""


def _format_2(db: sqlite3.Connection) -> None:
    """Adds attempts, report times and checksums, and stores what configurations share only once."""
    old_tables = ("meta", "trials", "reports")
    for table in old_tables:
        db.execute(f"ALTER TABLE {table} RENAME TO old_{table}")
    for statement in _TABLES_2.split(";"):
        db.execute(statement)
    put_rows(db, "meta", db.execute("SELECT key, value FROM old_meta"))
    # Format 1 stored the numpy booleans of some pruners as bytes.
    state = """number, status, error, failures, preemptions, pruned IN (1, x'01'), 0, reports, score,
        covered, covered_score, checkpoints, checkpoint, best_checkpoint, best_score"""
    put_rows(db, "trials", db.execute(f"SELECT {state} FROM old_trials"))
    put_rows(db, "reports", db.execute("SELECT trial, step, NULL, score, metrics FROM old_reports"))
    packer, constants = Packer(), dict[str, str]()
    configs = db.execute("SELECT number, picks, config FROM old_trials ORDER BY number")
    put_rows(db, "configs", ((n, sampled, packer.pack(config, constants)) for n, sampled, config in configs))
    put_rows(db, "constants", constants.items())
    (trials,) = db.execute("SELECT count(*) FROM trials").fetchone()
    counts = {"trials": trials, "constants": len(constants)}
    put_rows(db, "meta", [("epoch", "0"), ("counts", json.dumps(counts))])
    for table in old_tables:
        db.execute(f"DROP TABLE old_{table}")


def _format_3(db: sqlite3.Connection) -> None:
    """Adds what each attempt has used."""
    db.execute("ALTER TABLE attempts RENAME TO old_attempts")
    db.execute("""CREATE TABLE attempts (
        trial INTEGER, number INTEGER, node_name TEXT, started, ended, outcome TEXT,
        peak_memory_bytes INTEGER, cpu_seconds, gpu_percent, peak_gpu_memory_bytes INTEGER, checksum INTEGER,
        PRIMARY KEY (trial, number)
    ) WITHOUT ROWID""")
    put_rows(db, "attempts", ((*row, None, None, None, None) for row in checked_rows(db, "old_attempts")))
    db.execute("DROP TABLE old_attempts")


def _format_4(db: sqlite3.Connection) -> None:
    """Adds what each attempt was given, and why it ended."""
    db.execute("ALTER TABLE attempts RENAME TO old_attempts")
    db.execute("""CREATE TABLE attempts (
        trial INTEGER, number INTEGER, node_name TEXT, started, ended, outcome TEXT,
        peak_memory_bytes INTEGER, cpu_seconds, gpu_percent, peak_gpu_memory_bytes INTEGER,
        resources TEXT, cause TEXT, checksum INTEGER,
        PRIMARY KEY (trial, number)
    ) WITHOUT ROWID""")
    put_rows(db, "attempts", ((*row, None, None) for row in checked_rows(db, "old_attempts")))
    db.execute("DROP TABLE old_attempts")


EXPERIMENT = Format(
    [_format_1, _format_2, _format_3, _format_4],
    "Restore it from a copy. Without one, the trials' checkpoints and output.log are still in its folder, "
    "and the `.recover` command of sqlite3 may save most of the rest.",
)
