"""The programs in programs/ give the result of `python train.py` as trials, also when they are preempted.

Each sweep has two trials, and the cluster two nodes with one CPU each. The node `far` cannot see the project.
Trials wait half way, at programs/gate.py, until the test has seen one on each node.
"""

import csv
import json
import os
import re
import shutil
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from importlib.metadata import version
from pathlib import Path

import pytest

import trialyard as ty
from support.cluster import wait_until
from support.separate import separate_nodes

pytestmark = pytest.mark.slow

PROGRAMS = Path(__file__).with_name("programs")
RATES = [0.01, 0.03]
EPOCHS, HELD_EPOCH = 4, 2

URGENT = """
    import pathlib, time
    import trialyard as ty

    def take(place):
        return ty.reserve(ty.Resources(label_selector={"place": place}), options={"priority": 10})

    with take("near"):
        with take("far"):
            pathlib.Path("preempted").touch()
        while not pathlib.Path("may-end").exists():
            time.sleep(0.05)
"""


class Program:
    """How to run one of programs/, and how to read the folder that a run has left."""

    name: str
    metric: str
    sweep_arguments = ("sweep.py",)
    logged_after_preemption = slice(None)
    """The epochs that the library's own log has in `trial.path`."""
    left_by_preemption = frozenset()
    """Files of the first attempt that an unbroken run would have removed."""

    def plain_arguments(self, lr):
        return "train.py", "--lr", str(lr)

    def copy_to(self, project):
        shutil.copytree(PROGRAMS / self.name, project, ignore=shutil.ignore_patterns("__pycache__"))
        shutil.copy(PROGRAMS / "gate.py", project)
        return project

    def outputs(self, folder):
        """The names of the files in it that are not the project's own."""
        return files_in(folder) - files_in(PROGRAMS / self.name) - {"gate.py"}


class LanguageModel(Program):
    name, metric = "language_model", "eval_loss"

    def losses(self, folder):
        state = json.loads((folder / "out/trainer_state.json").read_text())
        return [entry["eval_loss"] for entry in state["log_history"] if "eval_loss" in entry]

    def weights(self, folder):
        """The final ones, and those of each epoch."""
        return {path.parent.name: path.read_bytes() for path in folder.glob("out/**/model.safetensors")}


class Regressor(Program):
    name, metric = "regressor", "val_loss"
    # Each attempt starts in a new folder and so writes version_0. The later one's files are laid on top.
    logged_after_preemption = slice(HELD_EPOCH, None)
    left_by_preemption = frozenset({"lightning_logs/version_0/checkpoints/epoch=0-step=4.ckpt"})

    def losses(self, folder):
        table = (folder / "lightning_logs/version_0/metrics.csv").read_text()
        return [float(row["val_loss"]) for row in csv.DictReader(table.splitlines())]

    def weights(self, folder):
        return (folder / "weights.pt").read_bytes()


class HydraApp(Program):
    name, metric = "hydra_app", "loss"
    sweep_arguments = ("-m", "trialyard", "run", "job.yaml")

    def plain_arguments(self, lr):
        return "train.py", f"optimizer.lr={lr}"

    def losses(self, folder):
        text = "".join(log.read_text() for log in sorted(folder.glob("outputs/*/*/train.log")))
        return [float(loss) for loss in re.findall(r"loss (\S+)", text)]

    def weights(self, folder):
        (path,) = folder.glob("outputs/*/*/weights.npy")
        return path.read_bytes()

    def outputs(self, folder):
        """Hydra names its folder after the time. A trial's state is in its checkpoint instead."""
        names = {
            re.sub(r"^outputs/[\d-]+/[\d-]+/", "outputs/TIME/", each) for each in super().outputs(folder)
        }
        return names - {"outputs/TIME/state.pickle"}


def files_in(folder):
    paths = (path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {str(path.relative_to(folder)) for path in paths}


@contextmanager
def python(arguments, folder, env):
    """Runs it while the block does, and then waits for its success. Yields the process and its log."""
    log = folder.with_name(f"{folder.name}.log")
    with log.open("w") as file:
        env = os.environ | {"HF_HUB_OFFLINE": "1"} | env
        process = subprocess.Popen(
            [sys.executable, *arguments], cwd=folder, env=env, stdout=file, stderr=file
        )
    try:
        yield process, log
        assert process.wait(240) == 0, log.read_text()
    finally:
        process.kill()
        process.wait()


@pytest.fixture(scope="module")
def nodes(tmp_path_factory):
    with separate_nodes(tmp_path_factory.mktemp("nodes")) as started:
        yield started


@pytest.fixture(scope="module", params=[LanguageModel(), Regressor(), HydraApp()], ids=lambda each: each.name)
def program(request):
    if isinstance(request.param, HydraApp) and sys.version_info >= (3, 14) and version("hydra-core") < "1.4":
        pytest.skip("Hydra 1.3 fails in argparse under Python 3.14, also in a plain run.")
    return request.param


@pytest.fixture(scope="module")
def plain(program, tmp_path_factory):
    """For each learning rate, the folder in which `python train.py` has run."""
    top = tmp_path_factory.mktemp("plain")
    folders = {lr: program.copy_to(top / str(lr)) for lr in RATES}
    with ExitStack() as running:
        for lr, folder in folders.items():
            # As for a trial with one CPU. The last digits of a sum depend on the number of threads.
            running.enter_context(python(program.plain_arguments(lr), folder, {"OMP_NUM_THREADS": "1"}))
    first, second = folders.values()
    assert len({*program.losses(first), *program.losses(second)}) == 2 * EPOCHS
    assert program.weights(first) != program.weights(second)
    return folders


@pytest.fixture
def sweep(program, nodes, tmp_path):
    """Runs the program's sweep, and returns its trials and what its driver printed.

    `when_held` is called while there is a trial on each node.
    """

    def run(when_held=lambda: None):
        project, gate = program.copy_to(nodes.hidden / tmp_path.name), tmp_path / "gate"
        gate.mkdir()
        env = nodes.env | {"GATE_FOLDER": str(gate), "GATE_PROJECT": str(project)}
        with python(program.sweep_arguments, project, env) as (driver, log):

            def both_are_held():
                assert driver.poll() is None and "Traceback" not in log.read_text(), log.read_text()
                return len(list(gate.glob("*.json"))) == 2

            wait_until(both_are_held, "a trial on each node", 200)
            sees = {note.stem: json.loads(note.read_text())["sees_project"] for note in gate.glob("*.json")}
            assert sees == {"near": True, "far": False}
            when_held()
            (gate / "open").touch()
        assert all(name.startswith("trialyard_results/") for name in program.outputs(project))
        trials = ty.load(project / "trialyard_results/sweep").trials
        assert [(each.config["lr"], each.status) for each in trials] == [(lr, "completed") for lr in RATES]
        return trials, log.read_text()

    yield run
    nodes.near.await_free()


def attempts(trials):
    return sorted([(each.node_name, each.outcome) for each in trial.attempts] for trial in trials)


def test_a_trial_on_either_node_gives_the_plain_result(program, plain, sweep):
    trials, printed = sweep()

    assert attempts(trials) == [[("far", "completed")], [("near", "completed")]]
    for trial in trials:
        expected = plain[trial.config["lr"]]
        assert [report[program.metric] for report in trial.history] == program.losses(expected)
        assert program.weights(trial.path) == program.weights(expected)
        assert program.losses(trial.path) == program.losses(expected)
        assert program.outputs(trial.path) == program.outputs(expected) | {"output.log"}
    assert not [line for line in printed.splitlines() if "Warning:" in line]


def test_a_preempted_trial_gives_the_plain_result(program, plain, sweep, nodes, drivers, tmp_path):
    urgent = []

    def preempt_both():
        """The urgent job takes both nodes and gives back only `far`, so both trials must resume there."""
        held = int(time.time())
        wait_until(lambda: int(time.time()) > held, "the next second, in which Hydra names another folder")
        urgent.append(drivers.start(nodes.env, URGENT))
        wait_until((tmp_path / "preempted").exists, "the urgent job to get both nodes")

    try:
        trials, _ = sweep(preempt_both)
    finally:
        (tmp_path / "may-end").touch()
    urgent[0].finish()

    assert attempts(trials) == [[(node, "preempted"), ("far", "completed")] for node in ("far", "near")]
    for trial in trials:
        expected = plain[trial.config["lr"]]
        assert (trial.preemptions, trial.failures) == (1, 0)
        # A trial that started afresh would have the losses of its first epochs twice.
        assert [report[program.metric] for report in trial.history] == program.losses(expected)
        assert program.weights(trial.path) == program.weights(expected)
        assert program.losses(trial.path) == program.losses(expected)[program.logged_after_preemption]
        extra = {"output.log", *program.left_by_preemption}
        assert program.outputs(trial.path) == program.outputs(expected) | extra
