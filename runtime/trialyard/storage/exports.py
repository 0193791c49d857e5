"""Results as CSV, JSON and a table for the terminal."""

import csv
import json
import math
from typing import Any, TextIO

from trialyard.model.metrics import flattened
from trialyard.storage.results import FIELDS, Results, Trial
from trialyard.text import brief, error_line, pairs, printable, spreadsheet_text, table_lines

_SHOWN_TRIALS = 40


def write_csv(results: Results, file: TextIO) -> None:
    records, columns = results._table()
    writer = csv.writer(file)
    writer.writerow(map(_cell, columns or ["id", "status"]))
    writer.writerows([_cell(record.get(name)) for name in columns] for record in records)


def write_json(results: Results, file: TextIO) -> None:
    """NaN and the infinities become null, since JSON has no words for them."""
    lines = (json.dumps(_strict(_json_record(trial)), default=str) for trial in results)
    file.write("[\n" + ",\n".join(lines) + "\n]\n" if results.trials else "[]\n")


def summary(results: Results) -> str:
    """The best trials first."""
    ranked = results._ranked()
    best = set(ranked)
    ordered = ranked + [trial for trial in results.trials if trial not in best]
    rows = [["TRIAL", "STATUS", "REPORTS", results._metric or "LAST REPORT", "CONFIG"]]
    for trial in ordered[:_SHOWN_TRIALS]:
        score = "-" if trial.score is None else brief(trial.score)
        shown = score if results._metric else pairs(flattened(trial.metrics), 2)
        config = pairs(flattened(trial._shown_config))
        rows.append([trial.id, trial.status, str(trial._row.reports), shown, config])
    lines = [printable(f"{results._name}: {results._tally()}"), "", *table_lines(rows)]
    if len(ordered) > _SHOWN_TRIALS:
        lines.append(f"... and {len(ordered) - _SHOWN_TRIALS:,} more, which --csv and --json list.")
    if remark := results._remark(ranked):
        lines.append(remark)
    lines += map(printable, results._advice)
    for trial in [each for each in results.trials if each.error][:3]:
        lines.append(printable(f"{trial.id} failed: {error_line(str(trial.error))}"))
    return "\n".join(lines)


def _json_record(trial: Trial) -> dict[str, Any]:
    record = {name: getattr(trial, name) for name in FIELDS}
    return record | {
        "attempts": [each._asdict() for each in trial.attempts],
        "report_times": trial.report_times,
        "score": trial.score,
    }


def _cell(value: object) -> object:
    if value is None or isinstance(value, int | float):
        return value
    text = value if isinstance(value, str) else json.dumps(_strict(value), ensure_ascii=False)
    return spreadsheet_text(text.encode(errors="backslashreplace").decode())


def _strict(value: Any) -> Any:
    if isinstance(value, dict):
        return {key if isinstance(key, str) else str(key): _strict(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(each) for each in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
