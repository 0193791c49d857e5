from pathlib import Path

import pytest

import trialyard as ty
from trialyard.userfiles.job_file import load_job

CLEAN = """\
name: mnist
command: python train.py --lr {lr} --depth {model/depth}
param_space:
  lr: {loguniform: [1.0e-4, 1.0e-1]}
  model:
    depth: {grid_search: [2, 4]}
num_samples: 20
metric: loss
mode: min
resources: {cpu: 2, gpu: 1}
replicas: [1, 4]
adaptive: true
options: {queue: research, priority: 1}
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def load(text, options=None):
        Path("job.yaml").write_bytes(text.encode())
        return load_job(Path("job.yaml"), options)

    return load


def test_the_file_gives_the_arguments_of_run_and_given_options_beat_its_own(load):
    job = load(CLEAN, {"priority": 7})
    assert job.command == ["python", "train.py", "--lr", "{lr}", "--depth", "{model/depth}"]
    given = job.run_arguments
    assert given["param_space"] == {
        "lr": ty.loguniform(1e-4, 0.1),
        "model": {"depth": ty.grid_search([2, 4])},
    }
    assert given["resources"] == ty.Replicas((1, 4), cpu=2, gpu=1)
    assert given["options"] == {"queue": "research", "priority": 7}
    assert (given["name"], given["num_samples"], given["adaptive"]) == ("mnist", 20, True)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("\n", "\r\n"),
        ("name:", "\ufeffname:"),
        ("1.0e-4", "1e-4"),
        ("1.0e-4", "'1e-4'"),
        ("20", '"20"'),
        ("cpu: 2", "CPU: '2'"),
        ("priority: 1", "priority: '1'"),
        ("true", "yes  # it checkpoints"),
        ("mode: min", "mode: min\nstop:\n  # loss: 1"),
        ("python train.py ", ">\n  python train.py\n  "),
        (
            "python train.py --lr {lr} --depth {model/depth}",
            "[python, train.py, --lr, {lr}, --depth, '{model/depth}']",
        ),
    ],
)
def test_a_file_as_people_save_it_means_the_same(load, old, new):
    assert load(CLEAN.replace(old, new)) == load(CLEAN)


def test_numbers_stay_as_typed_where_text_is_meant(load):
    job = load("name: 1.10\ncommand: [sleep, 010]\noptions: {queue: 2024}\nresources: {cpu: 0, tpu: 1}")
    assert (job.run_arguments["name"], job.command) == ("1.10", ["sleep", "010"])
    assert job.run_arguments["options"] == {"queue": "2024"}
    assert job.run_arguments["resources"].bundles == [{"tpu": 1}]


@pytest.mark.parametrize(
    ("old", "new", "line", "words"),
    [
        ("num_samples", "num_sample", 7, "Did you mean 'num_samples'?"),
        ("20", "true", 7, "expected a number"),
        ("20", "0", 7, "greater than or equal to 1"),
        ("--lr {lr}", "--lr {lrr}", 2, "Did you mean 'lr'?"),
        ("loguniform", "log_uniform", 4, "Did you mean 'loguniform'?"),
        ("1.0e-4, ", "", 4, "takes [lower, upper]"),
        ("1.0e-4", "0", 4, "must be above 0"),
        ("1.0e-1]", "1.0e-1], base: 2", 4, "must stand alone"),
        ("grid_search: [2, 4]", "grid: [2, 4]", 6, "Did you mean 'grid_search'?"),
        ("[2, 4]", "[]", 6, "at least one value"),
        ("mode: min", "", 8, "needs the key 'mode'"),
        ("mode: min", "mode: minimum", 9, "'min' or 'max'"),
        ("mode: min", "mode: min\nearly_stopping: ahsa", 10, "asha or median"),
        ("gpu: 1", "num_gpus: 1", 10, "Did you mean 'gpu'?"),
        ("gpu: 1", "gpu: -1", 10, "at least 0"),
        ("gpu: 1", "extra_cpu: 1", 10, "no extra bundle"),
        ("[1, 4]", "[4, 1]", 11, "at least 4"),
        ("adaptive: true", "", 11, "needs `adaptive: true`"),
        ("priority: 1", "priorty: 1", 13, "Did you mean 'priority'?"),
        ("priority: 1", "priority: high", 13, "whole number"),
        ("mode: min", "mode: min\nmode: max", 10, "already given on line 9"),
    ],
)
def test_a_mistake_is_reported_with_its_line(load, old, new, line, words):
    with pytest.raises(ty.InvalidRequestError) as raised:
        load(CLEAN.replace(old, new))
    assert str(raised.value).startswith(f"job.yaml:{line}: ")
    assert words in str(raised.value)
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize(
    ("text", "words"), [("", "'command' is missing"), ("- a", "a mapping"), ("command: ' '", "empty")]
)
def test_a_file_without_a_command_is_refused(load, text, words):
    with pytest.raises(ty.InvalidRequestError, match=words):
        load(text)
