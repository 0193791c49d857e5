"""Results as TensorBoard's event files: a run for each trial, with its curves and its hyperparameters."""

import math
import os
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from trialyard.model.errors import InvalidRequestError, TrialyardError
from trialyard.model.metrics import as_number, flattened
from trialyard.storage.configs import config_from, config_text
from trialyard.storage.folder import folder_name
from trialyard.storage.records import FAILED, PENDING, RUNNING
from trialyard.storage.results import Results, Trial

_FILE = "events.out.tfevents.trialyard"
"""TensorBoard reads any file with `tfevents` in its name. A fixed one makes an export replace the last."""
_LARGEST_EXACT = 2**53


def write_tensorboard(results: Results, folder: str | os.PathLike[str]) -> Path:
    """Returns the sweep's own folder in `folder`. Trials that have yet to start get no run."""
    try:
        from tensorboardX import RecordWriter
    except ImportError:
        raise TrialyardError(
            "Writing TensorBoard's files needs tensorboardX. Install it with "
            "`pip install 'trialyard[tensorboard]'`."
        ) from None
    # Absolute, since tensorboardX takes a path such as `s3:x` for a bucket.
    sweep = Path(folder).expanduser().absolute() / folder_name(results._name)
    try:
        sweep.mkdir(parents=True, exist_ok=True)
        for trial in results:
            if trial.status != PENDING or trial.attempts or trial.metrics:
                (sweep / trial.id).mkdir(exist_ok=True)
                # Written in place, so that a TensorBoard that has the file open reads on from where it was.
                with closing(RecordWriter(str(sweep / trial.id / _FILE))) as writer:
                    for event in _events(trial):
                        writer.write(event.SerializeToString())
    except OSError as error:
        raise InvalidRequestError(
            f"TensorBoard's files cannot be written to {error.filename or sweep}: {error.strerror}."
        ) from None
    return sweep


def _events(trial: Trial) -> Iterator[Any]:
    """There is no summary of the experiment. TensorBoard would take its columns from the first that it finds,
    whereas without one it gathers them from all runs, also those of other sweeps.
    """
    from tensorboardX.proto import api_pb2
    from tensorboardX.proto import plugin_hparams_pb2 as hparams
    from tensorboardX.proto.event_pb2 import Event
    from tensorboardX.proto.summary_pb2 import Summary

    def about_session(tag: str, time: float, info: object) -> Any:
        content = hparams.HParamsPluginData(**{tag: info}).SerializeToString()
        metadata = {"plugin_data": {"plugin_name": "hparams", "content": content}}
        return Event(
            wall_time=time, summary=Summary(value=[{"tag": f"_hparams_/{tag}", "metadata": metadata}])
        )

    # Experiments of format 1 stored no times.
    time = trial.attempts[0].started if trial.attempts else 0.0
    yield Event(wall_time=time, file_version="brain.Event:2")
    # As it is stored, so that an object has the same short description whichever way the results came.
    values = {
        _text(name): _hparam(value)
        for name, value in flattened(config_from(config_text(trial._shown_config))).items()
    }
    yield about_session(
        "session_start_info", time, hparams.SessionStartInfo(hparams=values, start_time_secs=time)
    )
    for step, (report, reported_at) in enumerate(zip(trial.history, trial.report_times, strict=True), 1):
        time = reported_at or time
        scalars = [{"tag": _text(name), "simple_value": value} for name, value in _numbers(report)]
        yield Event(wall_time=time, step=step, summary=Summary(value=scalars))
    if trial.status not in (PENDING, RUNNING):
        status = api_pb2.STATUS_FAILURE if trial.status == FAILED else api_pb2.STATUS_SUCCESS
        yield about_session(
            "session_end_info", time, hparams.SessionEndInfo(status=status, end_time_secs=time)
        )


def _numbers(report: dict[str, Any]) -> Iterator[tuple[str, float]]:
    for name, value in flattened(report).items():
        if (number := as_number(value)) is not None:
            # Through text, so that an integer too large for a float becomes infinite and does not raise.
            yield name, float(str(number)) if type(number) is int else float(number)


def _hparam(value: object) -> dict[str, object]:
    """What a double cannot hold exactly, such as a 64-bit seed, is text."""
    if isinstance(value, bool):
        return {"bool_value": value}
    if (isinstance(value, int) and abs(value) <= _LARGEST_EXACT) or (
        isinstance(value, float) and math.isfinite(value)
    ):
        return {"number_value": value}
    return {"string_value": _text(str(value))}


def _text(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
