"""What a job file's parameters and patterns become, and what is said about those that look like slips."""

import json
import pickle
from pathlib import Path

import pytest
from click.testing import CliRunner

import trialyard as ty
from trialyard.cli.run import run
from trialyard.executor import job_files
from trialyard.model.param_space import ParamSpace
from trialyard.storage.configs import config_from, config_text
from trialyard.userfiles.arguments import filled
from trialyard.userfiles.job_file import load_job


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def load(value, command="run {x}", more=""):
        Path("job.yaml").write_text(f"command: {command}\nparam_space:\n  x: {value}\n{more}")
        return load_job(Path("job.yaml"))

    return load


def first_trial(job):
    """Its arguments and its stored configuration, from a space that was pickled as it is for a resume."""
    space = pickle.loads(pickle.dumps(ParamSpace(job.run_arguments["param_space"])))
    config = space.config(space.sample(lambda *_: 0))
    return filled(job.command, config, {}, "trial-00000")[1:], config_from(config_text(config))["x"]


@pytest.mark.parametrize("form", ["%s", "{choice: [%s]}", "{grid_search: [%s]}"])
@pytest.mark.parametrize(
    ("typed", "in_results"),
    [
        *((text, text) for text in ("008", "010", "-07", "3.10", "no", "Yes", "on", "OFF", "~", "1234e567")),
        *[
            ("0x1F", 31),
            ("1_000", 1000),
            ("+5", 5),
            ("0.10", 0.1),
            ("0.00001", 1e-5),
            (".5", 0.5),
            ("1.00", 1.0),
        ],
    ],
)
def test_a_value_reaches_the_command_as_it_was_typed(load, form, typed, in_results):
    job = load(form % typed)
    assert (first_trial(job), job.warnings) == (([typed], in_results), [])


@pytest.mark.parametrize(
    ("typed", "argument"),
    [
        ("True", "true"),
        ("1e-4", "0.0001"),
        ("1.0e-4", "0.0001"),
        ("1e3", "1000.0"),
        ("NULL", "null"),
        ("", "null"),
    ],
)
def test_a_value_that_means_what_it_looks_like_arrives_as_json(load, typed, argument):
    assert first_trial(load(typed)) == ([argument], json.loads(argument))


def test_nested_values_keep_their_spelling_too(load):
    value = "{ids: [008, 3.10], lang: no, fast: true, slow: false, seed: ~}"
    assert first_trial(load(value, "run {x/lang} {args}"))[0] == (
        ["no", "--x.ids", "008", "3.10", "--x.lang", "no", "--x.fast"]
    )
    assert first_trial(load("~", "sh -c 'echo {x}'"))[0] == ["-c", "echo null"]


def test_json_stays_valid_and_what_turns_into_text_in_it_is_named(load):
    job = load("{1: [.9, 0.10, 3.10, 1_000, ~], é: no}")
    assert first_trial(job)[0] == ['{"1": [0.9, 0.10, 3.10, 1000, null], "é": "no"}']
    (warning,) = job.warnings
    assert warning.startswith("job.yaml:3: param_space.x.é: ") and 'as the text "no"' in warning


def test_bounds_are_numbers_however_they_are_typed(load):
    space = load("[{uniform: [0.10, 3.10]}, {randint: [01, 1_000]}]").run_arguments["param_space"]
    assert space["x"] == [ty.uniform(0.1, 3.1), ty.randint(1, 1000)]


FOREIGN = {
    "W&B": ("{distribution: uniform, min: 0, max: 1}", "{uniform: [0, 1]}"),
    "W&B log": ("{distribution: log_uniform_values, min: 1e-4, max: 0.1}", "{loguniform: [0.0001, 0.1]}"),
    "W&B exponents": ("{distribution: log_uniform, min: -9, max: -2}", "not their exponents"),
    "W&B whole": ("{distribution: int_uniform, min: 1, max: 8}", "{randint: [1, 9]}"),
    "W&B normal": ("{distribution: normal, mu: 0, sigma: 1}", "{uniform: [a, b]}"),
    "W&B values": ("{distribution: categorical, values: [a, b]}", '{choice: ["a", "b"]}'),
    "NNI": ("{_type: loguniform, _value: [0.001, 0.1]}", "{loguniform: [0.001, 0.1]}"),
    "NNI choice": ("{_type: choice, _value: [1, 2]}", "{choice: [1, 2]}"),
    "Determined": ("{type: double, minval: 0, maxval: 1}", "{uniform: [0, 1]}"),
    "Determined log": ("{type: log, base: 10, minval: -5, maxval: -1}", "not their exponents"),
    "Determined vals": ("{type: categorical, vals: [1, 2]}", "{choice: [1, 2]}"),
    "Determined const": ("{type: const, val: 3}", "the value alone"),
    "Katib": ("{parameterType: double, feasibleSpace: {min: '0.1', max: '0.3'}}", "{uniform: [0.1, 0.3]}"),
    "Katib list": ("{parameterType: categorical, feasibleSpace: {list: [1, 2]}}", "{choice: [1, 2]}"),
    "Optuna": ("{type: float, low: 0.01, high: 1, log: true}", "{loguniform: [0.01, 1]}"),
    "Optuna untyped": ("{low: 0.01, high: 1, log: true}", "{loguniform: [0.01, 1]}"),
    "Optuna JSON": (
        "{name: IntDistribution, attributes: {low: 1, high: 4, log: false}}",
        "{randint: [1, 5]}",
    ),
    "Optuna call": ("trial.suggest_float('x', 0, 1)", "{uniform: [a, b]}"),
    "Hydra": ("tag(log, interval(0.001, 1))", "{loguniform: [a, b]}"),
    "Hydra choice": ("choice(16, 32)", "{choice: [16, 32]}"),
    "Hydra range": ("range(1, 9)", "{randint: [a, b]}"),
    "Ax": ("{name: x, type: range, bounds: [0.001, 0.4], log_scale: true}", "{loguniform: [0.001, 0.4]}"),
    "Hyperopt": ("hp.loguniform('x', -5, 0)", "{loguniform: [a, b]}"),
    "SageMaker": (
        "{Name: x, MinValue: '0.1', MaxValue: '1', ScalingType: Logarithmic}",
        "{loguniform: [0.1, 1]}",
    ),
    "SageMaker call": ("ContinuousParameter(0, 1)", "{uniform: [a, b]}"),
    "Vertex": ("{parameterId: x, doubleValueSpec: {minValue: 0.5, maxValue: 1}}", "{uniform: [0.5, 1]}"),
    "Azure ML": ("{type: uniform, min_value: 0.1, max_value: 0.9}", "{uniform: [0.1, 0.9]}"),
    "Polyaxon": ("{kind: uniform, value: {low: 0, high: 1}}", "{uniform: [0, 1]}"),
    "Polyaxon steps": ("{kind: linspace, value: '0:1:5'}", "{grid_search: [...]}"),
    "Tune": ("tune.loguniform(1e-4, 1e-1)", "{loguniform: [1e-4, 1e-1]}"),
    "Tune list": ("tune.grid_search([1, 2])", "{grid_search: [1, 2]}"),
    "Tune in braces": ("{lr: tune.uniform(0, 1)}", "{uniform: [a, b]}"),
    "Tune's other kinds": ("{qloguniform: [1, 9, 1]}", "'loguniform'"),
    "Tune's functions": ("{sample_from: 'lambda spec: 1'}", "{choice: [...]}"),
    "in a choice": ("{choice: [{lr: {type: int, low: 1, high: 2}}]}", "{randint: [1, 3]}"),
    "in a list": ("[{name: a, parameterType: int, feasibleSpace: {min: 1, max: 2}}]", "{randint: [1, 3]}"),
}


@pytest.mark.parametrize("command", ["run {x}", "run {args}", "run"])
@pytest.mark.parametrize("tuner", FOREIGN)
def test_another_tuners_space_is_refused_with_our_spelling(load, tuner, command):
    value, ours = FOREIGN[tuner]
    with pytest.raises(ty.InvalidRequestError, match=r"^job\.yaml:3: param_space\.x") as raised:
        load(value, command)
    assert ours in str(raised.value)


def test_a_list_of_parameters_is_refused_with_our_spelling(load):
    Path("katib.yaml").write_text("command: run\nparam_space:\n  - {name: lr, parameterType: double}")
    with pytest.raises(ty.InvalidRequestError, match=r"katib.yaml:2: .*{uniform: \[a, b\]}"):
        load_job(Path("katib.yaml"))


def test_a_mapping_whose_keys_the_command_uses_is_a_constant(load):
    job = load("{distribution: uniform, min: 0, max: 1}", "run {x/distribution} {x/min} {x/max}")
    assert (first_trial(job)[0], job.warnings) == (["uniform", "0", "1"], [])


@pytest.mark.parametrize(
    "value",
    [
        "{values: [1, 2]}",
        "{min: 0, max: 1}",
        "{value: 3}",
        "{normal: [0, 1]}",
        "{type: constant, value: 0.1}",
        "{type: uniform, low: 0, high: 1, layers: all}",
        "Normal(0, 1)",
        "{choice: ['uniform(0, 1)', flat]}",
    ],
)
def test_what_could_be_a_space_or_a_constant_gets_a_warning(load, value):
    (warning,) = load(value).warnings
    assert warning.startswith("job.yaml:3: param_space.x") and "is not searched" in warning


@pytest.mark.parametrize(
    "value",
    [
        "{type: adam, lr: 0.1}",
        "{type: log, start: 1, end: 0.1}",
        "{type: normal, mean: 0, std: 1}",
        "{min: {uniform: [0, 1]}, max: 2}",
        "{name: cifar, values: [1], root: data}",
        "[1, 2]",
        "{}",
        "uniform",
        "max(a, b)",
    ],
)
def test_an_ordinary_constant_gets_no_remark(load, value):
    assert load(value).warnings == []


def test_a_parameter_that_nothing_uses_gets_a_warning(load):
    value, more = "{choice: [{a: 1, b: 2}, {a: 3, b: 4}]}", "  seed: {grid_search: [1, 2]}"
    inner, outer = load(value, "run {x/a}", more).warnings
    assert inner.startswith("job.yaml:3: ") and "Add {x/b} to the command" in inner
    assert outer.startswith("job.yaml:4: param_space.seed: ")
    assert load(value, "run {args}", more).warnings == []


def test_the_run_command_prints_warnings_on_standard_error(load, monkeypatch):
    load("{values: [1, 2]}")
    monkeypatch.setattr(job_files, "dry_run", lambda job: ["the plan"])
    done = CliRunner().invoke(run, ["job.yaml", "--dry-run"])
    assert (done.stdout, done.stderr.startswith("Warning: job.yaml:3: ")) == ("the plan\n", True)


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        (r"loss: 'loss=(\S+'", "not a regular expression: missing )"),
        (r"loss: 'loss=\S+'", "needs parentheses"),
        (r'loss: "loss=(\S+)"', "single quotes"),
        (r'loss: "\bloss=(.*)"', "single quotes"),
        ("training_iteration: 'step (.*)'", "Choose another"),
        ("loss: [a]", "expected text"),
        ("```", "Markdown"),
    ],
)
def test_a_bad_pattern_is_refused_with_its_line(load, entry, words):
    indent = "" if entry == "```" else "  "
    with pytest.raises(ty.InvalidRequestError, match=r"^job\.yaml:5: ") as raised:
        load(1, more=f"metrics_from_output:\n{indent}{entry}")
    assert words in str(raised.value)


def test_a_metric_that_no_pattern_gives_gets_a_warning(load):
    job = load(1, more="metrics_from_output: {loss: 'l=(.*)'}\nmetric: los\nmode: min\nstop: {loss: 1}")
    (warning,) = job.warnings
    assert warning.startswith("job.yaml:5: metric: ") and "Did you mean 'loss'?" in warning
    assert job.metrics_from_output == {"loss": "l=(.*)"}
