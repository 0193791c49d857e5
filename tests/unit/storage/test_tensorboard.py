"""TensorBoard's event files, read back record by record."""

import json
import struct
import sys
from contextlib import closing

import pytest
from tensorboardX.proto.event_pb2 import Event
from tensorboardX.proto.plugin_hparams_pb2 import HParamsPluginData

import trialyard as ty
from support.driving import Driven
from trialyard.storage.tensorboard import write_tensorboard


@pytest.fixture
def results(tmp_path_factory):
    space = {"model": {"depth": ty.grid_search([1, 2, 3])}, "flag": True, "seed": 2**60, "none": None}
    with closing((sweep := Driven(tmp_path_factory.mktemp("sweep"), space, name="../up")).store):
        slot = sweep.grant().start()
        for loss in (0.5, 0.25):
            sweep.handle(after=10)
            metrics = {"eval": {"loss": loss}, "text": "a", "huge": 10**400}
            slot.say(slot.reported(loss)._replace(metrics=json.dumps(metrics)))
        slot.end()
        slot.start()
    return ty.load(sweep.path)


def values_in(run):
    for file in run.glob("*tfevents*"):
        data = file.read_bytes()
        while data:
            (length,) = struct.unpack_from("Q", data)
            event, data = Event.FromString(data[12 : 12 + length]), data[16 + length :]
            yield from ((event, value) for value in event.summary.value)


def test_each_started_trial_is_a_run_and_a_second_export_doubles_and_deletes_nothing(results, tmp_path):
    sweep = write_tensorboard(results, tmp_path / "board")
    (theirs := sweep / "trial-00000" / "notes").write_text("mine")
    write_tensorboard(results, tmp_path / "board")
    assert (sweep.parent, theirs.read_text()) == (tmp_path / "board", "mine")
    assert sorted(each.name for each in sweep.iterdir()) == ["trial-00000", "trial-00001"]

    (_, start), *scalars, (_, end) = values_in(sweep / "trial-00000")
    assert [(event.step, event.wall_time, value.tag, value.simple_value) for event, value in scalars] == [
        (1, 1010, "eval/loss", 0.5),
        (1, 1010, "huge", float("inf")),
        (2, 1020, "eval/loss", 0.25),
        (2, 1020, "huge", float("inf")),
    ]
    hparams = HParamsPluginData.FromString(start.metadata.plugin_data.content).session_start_info.hparams
    found = {name: getattr(value, value.WhichOneof("kind")) for name, value in hparams.items()}
    assert found == {"model/depth": 1, "flag": True, "seed": str(2**60), "none": "None"}
    assert (start.tag, end.tag) == ("_hparams_/session_start_info", "_hparams_/session_end_info")


def test_a_folder_that_cannot_be_written_and_a_missing_library_are_named(results, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    with pytest.raises(ty.InvalidRequestError, match=r"cannot be written to .*file"):
        write_tensorboard(results, tmp_path / "file")
    monkeypatch.setitem(sys.modules, "tensorboardX", None)
    with pytest.raises(ty.TrialyardError, match=r"trialyard\[tensorboard\]"):
        write_tensorboard(results, tmp_path)
