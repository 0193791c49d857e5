"""What comes back of an attempt's folder, and how its process ends, in a real slot without Ray."""

import atexit
import os
import shutil
import signal
import tempfile
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

import trialyard as ty
from support.cluster import wait_until
from trialyard.executor.trial_warnings import TrialWarnings
from trialyard.model import messages as m
from trialyard.model.messages import Outcome
from trialyard.model.script import Folders
from trialyard.storage.trial_files import TrialFiles, files_folder
from trialyard.worker.package import Package

OWN = Folders(start_in_trial_dir=True)


def names(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))


def warnings(slot):
    return [each.text for each in slot.of_kind(m.Warned)]


@pytest.mark.parametrize("end", ["returns", "raises", "crashes", "times out", "is stopped", "gives way"])
def test_files_are_kept_however_the_attempt_ends(open_slot, end):
    def train(config):
        (folder := ty.get_context().trial_dir).joinpath("model.bin").write_text("weights")
        print("trained")
        ends = {
            "returns": dict,
            "raises": lambda: 1 / 0,
            "crashes": lambda: os.kill(os.getpid(), signal.SIGKILL),
            "times out": signal.pause,
            "is stopped": lambda: ty.report({"x": 1}),
            "gives way": lambda: ty.report({}, checkpoint=folder),
        }
        ends[end]()

    slot = open_slot(train, timeout=1 if end == "times out" else None, stop={"x": 1})
    ended, _ = slot.run(after=[m.GiveWay(0, 1)])
    assert (slot.files() / "model.bin").read_text() == "weights"
    assert (slot.files() / "output.log").read_text().rstrip() == f"trained\n{ended.error}".rstrip()
    assert not list(Path(os.environ["TRIALYARD_SCRATCH"]).glob("*-trials/*"))


def test_a_later_attempt_is_laid_over_an_earlier_one_and_never_through_its_links(open_slot, tmp_path):
    def train(config):
        if not (tmp_path / "outside").exists():
            (tmp_path / "outside").mkdir()
            Path("out").symlink_to(tmp_path / "outside")
            Path("first").write_text("1")
            Path("both").write_text("1")
        else:
            assert not os.listdir()
            Path("out").mkdir()
            Path("out/file").touch()
            Path("latest").symlink_to(Path("out").absolute())
            Path("both").write_text("2")
            Path("output.log").write_text("its own")
            os.mkfifo("pipe")

    slot = open_slot(train, folders=OWN)
    assert [slot.run(attempt=number)[0].error for number in (1, 2)] == ["", ""]
    assert names(slot.files()) == ["both", "first", "latest", "out", "out/file", "output.own.log"]
    assert ((slot.files() / "both").read_text(), os.readlink(slot.files() / "latest")) == ("2", "out")
    assert not names(tmp_path / "outside")


def test_past_the_limit_the_small_files_are_kept_and_the_others_named(open_slot):
    def train(config):
        for name, size in {"a.bin": 5000, "b.csv": 10, "c.bin": 900, "d.tmp": 1, "e.bin": 950}.items():
            Path(name).write_bytes(bytes(size))

    slot = open_slot(train, folders=Folders(True, excludes=["*.tmp"], keep_bytes=1000))
    assert slot.run()[0].outcome == Outcome.COMPLETED
    assert names(slot.files()) == ["b.csv", "c.bin", "output.log"]
    (warning,) = warnings(slot)
    assert "keep_limit is 1000 B" in warning and "a.bin (4.9 KiB), e.bin (950 B)." in warning
    assert warning in (slot.files() / "output.log").read_text()


def test_files_that_the_experiments_disk_has_no_room_for_only_get_a_warning(open_slot, monkeypatch):
    def train(config):
        Path("cache.bin").write_bytes(bytes(9 * 2**20))
        Path("table.csv").write_text("row")

    def small_disk(folder):
        used = sum(path.stat().st_size for path in folder.iterdir())
        return SimpleNamespace(total=8 * 2**20, free=8 * 2**20 - used)

    monkeypatch.setattr(shutil, "disk_usage", small_disk)
    slot = open_slot(train, folders=OWN)
    assert slot.run()[0].outcome == Outcome.COMPLETED
    assert names(slot.files()) == ["output.log", "table.csv"]
    assert "cache.bin (No space left on device)" in warnings(slot)[0]


def test_a_folder_stays_on_its_node_until_a_slow_driver_has_its_files(open_slot):
    def folders():
        return list(Path(os.environ["TRIALYARD_SCRATCH"]).glob("*-trials/*"))

    supervisor = open_slot(lambda config: Path("model").touch(), folders=OWN).supervisor
    supervisor.obey([m.Task(0, 1, '{"n": 0}', 0, None, {})])
    wait_until(lambda: supervisor.is_idle, "the trial to end")
    assert m.Kept(0, 1, 0) in supervisor.outbox.take() and folders()
    supervisor.outbox.put(m.Warned("So that the next poll does not wait."))
    supervisor.outbox.take()
    wait_until(lambda: not folders(), "the folder to be removed")


def test_an_attempt_has_its_empty_folders_and_no_link_that_leads_nowhere(open_slot):
    def train(config):
        os.makedirs("outputs", exist_ok=True)
        for name in ("outputs/a", "logs/b"):
            Path(name).touch()

    slot = open_slot(train, folders=Folders(True, links={"outputs": "/not/mounted"}, empty=["logs"]))
    assert (slot.run()[0].error, names(slot.files())) == ("", ["logs", "logs/b", "outputs", "outputs/a"])


def test_data_that_appears_beside_unchanged_code_is_linked_for_the_next_sweep(tmp_path):
    package = Package(tmp_path / "package")
    (copy := Path(package.copy_of(str(tmp_path / "project")))).mkdir(parents=True)
    package.link_originals()
    (tmp_path / "project/data").mkdir(parents=True)
    package.link_originals()
    assert (copy / "data").readlink() == tmp_path / "project/data"


def test_a_scripts_folder_outlives_the_script_and_is_told_from_another_at_its_path(tmp_path):
    package, script = Package(tmp_path / "package"), tmp_path / "project/train.py"
    (copy := Path(package.copy_of(str(script.parent)))).mkdir(parents=True)
    for name in ("train.py", "config.json"):
        (copy / name).touch()
    found = [package.node_has_folder_of(str(script))]
    script.parent.mkdir()
    found.append(package.node_has_folder_of(str(script)))
    script.with_name("config.json").touch()
    assert [*found, package.node_has_folder_of(str(script))] == [False, False, True]


def test_a_folder_that_a_library_removes_at_exit_is_there_for_each_trial(open_slot):
    class Library:
        """Loading it does what some libraries do as they are imported."""

        def __reduce__(self):
            def on_import():
                atexit.register((folder := tempfile.TemporaryDirectory()).cleanup)
                Path(folder.name, "generated.py").touch()
                return lambda config: {"found": len(os.listdir(folder.name))}

            return on_import, ()

    slot = open_slot(Library(), metric="found")
    assert [slot.run(number)[1][0].score for number in range(3)] == [1, 1, 1]


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (1, 0, 2)])
def test_of_ranks_with_the_same_file_the_first_keeps_the_name_and_none_is_lost(tmp_path, order):
    files = TrialFiles(tmp_path)
    for rank in order:
        (arrived := tmp_path / f"arrived-{rank}").mkdir()
        for name in ("model", f"shard-{rank}"):
            (arrived / name).write_text(str(rank))
        files.lay_over(arrived, m.Kept(0, 1, rank), has_peers=True)
    top = files_folder(tmp_path, 0)
    assert [(top / each).read_text() for each in ("model", "rank-1/model", "rank-2/model")] == ["0", "1", "2"]
    assert len(list(top.glob("shard-*"))) == 3


def test_trials_that_overwrite_a_file_of_the_shared_folder_get_one_warning(open_slot, tmp_path):
    def train(config):
        Path(f"own-{config['n']}").write_text("x")
        Path(".cache").write_text("x")
        with open("appended.csv", "a") as file:
            file.write("x")
        if config["n"] >= 2:
            Path("out").mkdir(exist_ok=True)
            Path(f"out/{config['n']}.tmp").write_text("x")
            os.replace(f"out/{config['n']}.tmp", "out/model.bin")

    slot, driver, shown = open_slot(train), TrialWarnings(), []
    for number in range(5):
        slot.run(number)
        shown.append([text for each in slot.of_kind(m.Wrote) for text in driver.due(each)])
    assert list(map(len, shown)) == [0, 0, 0, 1, 0]
    assert "out/model.bin" in shown[3][0] and "chdir_to_trial_dir=True" in shown[3][0]


@pytest.mark.slow
def test_what_torch_saves_from_compiled_code_is_seen_too(open_slot):
    def train(config):
        import torch

        torch.save({}, "model.pt")

    (slot := open_slot(train)).run()
    assert [each.paths for each in slot.of_kind(m.Wrote)] == [["model.pt"]]


@pytest.mark.parametrize(("grace", "seconds"), [(30, 6), (2, 600)])
def test_a_stopped_trial_has_its_grace_period_and_a_kill_is_recorded(open_slot, grace, seconds):
    def train(config):
        try:
            ty.report({"x": 1})
        finally:
            time.sleep(seconds)
            Path("saved").touch()

    slot = open_slot(train, folders=OWN, stop={"x": 1}, grace_period=grace)
    assert slot.run()[0].outcome == Outcome.STOPPED
    if grace > seconds:
        assert (names(slot.files()), warnings(slot)) == (["saved"], [])
    else:
        assert "trial-00000 was killed" in (log := (slot.files() / "output.log").read_text())
        assert "grace_period" in log


def test_a_thread_that_never_ends_costs_a_warning_and_neither_the_result_nor_a_file(open_slot):
    def train(config):
        os.held = open("table.csv", "w")  # noqa: SIM115
        os.held.write("row")
        threading.Thread(target=threading.Event().wait).start()
        return {"x": 1}

    slot = open_slot(train, folders=OWN, grace_period=0, timeout=1)
    ended, reports = slot.run()
    assert (ended.outcome, len(reports), (slot.files() / "table.csv").read_text()) == ("completed", 1, "row")
    assert "threads" in warnings(slot)[0]


def test_a_thread_may_report_after_the_function_has_returned(open_slot):
    def train(config):
        threading.Timer(0.3, ty.report, [{"late": 1}]).start()

    assert len(open_slot(train).run()[1]) == 1


def test_a_stop_is_told_from_an_error_as_the_manual_shows(open_slot):
    def train(config):
        status = "FINISHED"
        try:
            ty.report({"x": 1 / config["n"]})
        except Exception:
            status = "FAILED"
            raise
        finally:
            Path(status).touch()

    slot = open_slot(train, folders=OWN, stop={"x": 1})
    assert [slot.run(n)[0].outcome for n in (0, 1)] == ["failed", "stopped"]
    assert (slot.files(0) / "FAILED").exists() and (slot.files(1) / "FINISHED").exists()


@pytest.mark.parametrize("reuse", [False, True])
def test_a_library_that_only_asks_for_ray_runs_once_and_one_that_needs_it_gets_an_actor(open_slot, reuse):
    def train(config):
        import ray

        assert ray.is_initialized() or not config["n"]

    slot = open_slot(train, reuse=reuse)
    assert [slot.run(n)[0].outcome for n in (0, 1)] == [Outcome.COMPLETED, Outcome.NEEDS_ACTOR]


def test_a_reused_process_runs_the_handlers_of_its_modules_when_its_slot_closes(open_slot, tmp_path):
    source = "import atexit, os; atexit.register(print, 'bye')\ndef train(_): return {'pid': os.getpid()}"
    (tmp_path / "helper.py").write_text(source)
    slot = open_slot(b"chelper\ntrain\n.", reuse=True, metric="pid")
    assert len({slot.run(n)[1][0].score for n in range(3)}) == 1
    assert [each.text for each in slot.supervisor.close()] == ["bye\n"]
