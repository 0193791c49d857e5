"""The answers that a stored report carries with it, in place of a head to ask."""

import math
import time
from contextlib import closing
from pathlib import Path

from trialyard.storage.store import Reader
from trialyard.summary.curves import POINTS, TrialCurves
from trialyard.summary.sweep import SweepTable
from trialyard.summary.trial import trial_record
from trialyard.summary.values import Record

TRIALS_IN_FULL = 1000
_CHARACTERS = 20_000_000
"""Of the trials that are in full, roughly."""


def report_data(path: Path, has_driver: bool) -> Record:
    """The table has all trials. The best, and one for each kind of error, have their curves and page too."""
    table, trials, curves, size = SweepTable(), {}, {}, 0
    with closing(Reader(path)) as reader:
        table.read(reader, has_driver)
        sweep = table.changes_since("", with_output=True)
        numbers = table.numbers
        wanted = dict.fromkeys([*numbers[:1], *(each["example"] for each in sweep["errors"]), *numbers])
        for row in filter(None, map(reader.row_of, list(wanted)[:TRIALS_IN_FULL])):
            (read := TrialCurves()).read(reader, row, math.inf)
            curves[row.number] = read.record(row, POINTS)
            trials[row.number] = trial_record(reader, row, has_driver, with_output=True)
            if (size := size + len(repr((curves[row.number], trials[row.number])))) > _CHARACTERS:
                break
    return {"written": time.time(), "sweep": sweep, "trials": trials, "curves": curves}
