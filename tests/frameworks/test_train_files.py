"""The filesystem of a worker whose node lacks the trainer's `storage_path`."""

import os
import pickle

import pytest

import trialyard as ty

pytestmark = pytest.mark.slow


class Controller:
    def serve_file(self, *call):
        from trialyard.interop import train_files

        return train_files.serve(*call)


def test_a_checkpoint_travels_through_the_controller_and_is_local_where_its_folder_is(cluster, tmp_path):
    from ray.train import Checkpoint
    from ray.train.v2._internal.execution.context import is_managed_checkpoint
    from ray.train.v2._internal.execution.storage import StorageContext

    from trialyard.interop import train_files

    content, marker = {"empty": b"", "inner/large": os.urandom(17 * 2**20)}, tmp_path / "marker"
    (tmp_path / "saved" / "inner").mkdir(parents=True)
    for name, data in content.items():
        (tmp_path / "saved" / name).write_bytes(data)
    with ty.reserve() as lease:
        served = train_files.filesystem(lease.start(Controller), str(marker))
        assert served.type_name != "local"
        storage = StorageContext(tmp_path / "storage", "run", served)
        stored = storage.persist_current_checkpoint(Checkpoint.from_directory(tmp_path / "saved"), "first")
        again = pickle.loads(pickle.dumps(stored))
        assert is_managed_checkpoint(storage, again)
        again.to_directory(tmp_path / "fetched")
        with pytest.raises(FileNotFoundError):
            served.open_input_stream(str(tmp_path / "missing"))
        marker.touch()
        assert pickle.loads(pickle.dumps(stored)).filesystem.type_name == "local"

    for folder in (tmp_path / "storage" / "run" / "first", tmp_path / "fetched"):
        assert {name: (folder / name).read_bytes() for name in content} == content


def test_a_run_removes_the_markers_of_killed_runs_only(tmp_path):
    from trialyard.interop.train_run import claim_marker

    living, killed, new = (tmp_path / f".trialyard-{digit * 32}" for digit in "012")
    (users := tmp_path / ".trialyard-notes").touch()
    with claim_marker(living):
        claim_marker(killed).close()
        with claim_marker(new):
            assert set(tmp_path.iterdir()) == {living, new, users}
