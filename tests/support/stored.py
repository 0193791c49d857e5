"""Writes experiments straight into a store."""

import json
from contextlib import closing

from trialyard.model.metrics import number_at
from trialyard.storage.configs import config_text
from trialyard.storage.records import (
    COMPLETED,
    FAILED,
    AttemptRow,
    Batch,
    ConfigRow,
    ReportRow,
    TrialRow,
)
from trialyard.storage.store import Store


def batch_of(trials, metric="loss", first=0):
    """From (config, reports) or (config, reports, error)."""
    batch = Batch()
    for number, (config, reports, *error) in enumerate(trials, first):
        scores = [number_at(each, metric) for each in reports]
        status, last = FAILED if error else COMPLETED, scores[-1] if scores else None
        batch.configs.append(ConfigRow(number, "{}", config_text(config)))
        batch.trials.append(TrialRow(number, status, *error, attempts=1, reports=len(reports), score=last))
        batch.attempts.append(AttemptRow(number, 1, "a", 1.5, 2.5, status))
        for step, (report, score) in enumerate(zip(reports, scores, strict=True), 1):
            batch.reports.append(ReportRow(number, step, 2.0, score, json.dumps(report)))
    return batch


def stored(folder, trials, name="sweep", metric="loss", mode="min"):
    path = folder / "experiment"
    path.mkdir()
    with closing(Store(path)) as store:
        store.set_meta(settings={"name": name, "metric": metric, "mode": metric and mode})
        store.commit(batch_of(trials, metric))
    return path
