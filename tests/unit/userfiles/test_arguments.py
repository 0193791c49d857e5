import argparse

import pytest

from trialyard.model.errors import InvalidRequestError
from trialyard.userfiles.arguments import check_names, filled, split

VARIABLES = {"TRIALYARD_CHECKPOINT_DIR": "/a b/state"}


@pytest.mark.parametrize(
    ("line", "value", "arguments"),
    [
        ("run --x {x}", "two words; $(touch y) 'q'", ["run", "--x", "two words; $(touch y) 'q'"]),
        ("run --x={x}", 1e-05, ["run", "--x=1e-05"]),
        ("run {x}", "", ["run", ""]),
        ("run {x}", "{x} $TRIALYARD_CHECKPOINT_DIR", ["run", "{x} $TRIALYARD_CHECKPOINT_DIR"]),
        ("run {x}", [True, None, "é"], ["run", '[true, null, "é"]']),
        ("run {x/depth}", {"depth": 3}, ["run", "3"]),
        ("run {{x}} '${x}' '{\"a\": {\"b\": {x}}}'", 1, ["run", "{x}", "${x}", '{"a": {"b": 1}}']),
        ("run \\\n  ${TRIALYARD_CHECKPOINT_DIR}/{x} $HOME", 1, ["run", "/a b/state/1", "$HOME"]),
        (
            "sh -c 'ls $TRIALYARD_CHECKPOINT_DIR && echo {x}'",
            2,
            ["sh", "-c", "ls $TRIALYARD_CHECKPOINT_DIR && echo 2"],
        ),
        ("sh -c 'echo \"$1\"' sh {x}", "a; b", ["sh", "-c", 'echo "$1"', "sh", "a; b"]),
        ("sh train.sh -c {x}", "a; b", ["sh", "train.sh", "-c", "a; b"]),
    ],
)
def test_a_parameter_fills_one_argument_and_stays_text(line, value, arguments):
    assert filled(split(line), {"x": value}, VARIABLES, "trial-00007") == arguments


@pytest.mark.parametrize("shell", ["sh -c", "/bin/bash -ec", "env A=1 bash -o pipefail -c"])
def test_a_value_that_a_shell_would_run_is_refused(shell):
    with pytest.raises(InvalidRequestError, match="the shell would read as code"):
        filled(split(f"{shell} 'echo {{x}}'"), {"x": "a; touch b"}, {}, "trial-00007")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("python\xa0train.py", "no-break space"),
        ("python train.py --lr\xa0{lr}", "no-break space"),
        ("cd src && python train.py", "'&&' needs a shell"),
        ("python train.py | tee log", r"'\|' needs a shell"),
        ("python train.py >log", "'>log' needs a shell"),
        ("make; ./train", "';' needs a shell"),
        ("SEED=1 python train.py", "`env SEED=1`"),
        ("python 'train.py", "no closing quotation"),
    ],
)
def test_what_only_a_shell_could_do_is_refused(line, message):
    with pytest.raises(InvalidRequestError, match=message):
        split(line)


def test_a_line_continuation_that_yaml_has_folded_is_no_part_of_an_argument():
    assert split(r"run \ --lr 1 \ 'a \ b' c\ d") == ["run", "--lr", "1", r"a \ b", "c d"]


def fill(line, **config):
    return filled(split(line), config, {}, "trial-00007")


@pytest.mark.parametrize(
    ("config", "arguments"),
    [
        (
            {"lr": 1e-05, "batch_size": 0, "tag": "a b"},
            ["--lr", "1e-05", "--batch_size", "0", "--tag", "a b"],
        ),
        ({"on": True, "off": False, "none": None, "empty": ""}, ["--on", "--empty", ""]),
        ({"sizes": [1, "a b", [2], True], "none": []}, ["--sizes", "1", "a b", "[2]", "true", "--none"]),
        ({"model": {"depth": 3, "head": {"bias": True}}}, ["--model.depth", "3", "--model.head.bias"]),
        ({"tag": "{trial_id} {args}"}, ["--tag", "{trial_id} {args}"]),
        ({}, []),
    ],
)
def test_args_is_every_parameter_as_an_option(config, arguments):
    assert fill("run {args} last", **config) == ["run", *arguments, "last"]


def test_argparse_reads_values_that_start_with_a_dash_as_values():
    parser = argparse.ArgumentParser()
    parser.add_argument("--n", type=int)
    parser.add_argument("--x", type=float)
    parser.add_argument("--xs", type=float, nargs="+")
    parser.add_argument("--flags")
    config = {"n": -3, "x": -1.5e-07, "xs": [-1e-05, -2e20, -0.5], "flags": "-O2"}
    assert vars(parser.parse_args(fill("{args}", **config))) == config


def test_the_trials_id_fills_in_anywhere_and_a_parameter_of_either_name_wins():
    assert fill("run out/{trial_id} {{trial_id}} {{args}}") == [
        "run",
        "out/trial-00007",
        "{trial_id}",
        "{args}",
    ]
    assert fill("run {trial_id} {args} x{args}", trial_id=1, args="a b") == ["run", "1", "a b", "xa b"]
    check_names(["x{args}"], {"args"})


def test_args_in_a_shells_script_takes_only_values_that_are_not_code():
    assert fill("sh -c 'run {args} | cat'", lr=0.1, fast=True) == ["sh", "-c", "run --lr 0.1 --fast | cat"]
    with pytest.raises(InvalidRequestError, match=r"\"\$@\"' sh {args}"):
        fill("sh -c 'run {args}'", tag="$(touch x)")
    assert fill("sh -c 'run \"$@\"' sh {args}", tag="$(touch x)")[-2:] == ["--tag", "$(touch x)"]


def test_args_cannot_be_a_part_of_an_argument():
    check_names(split("sh -c 'run {args}' sh {args} {trial_id}"), set())
    with pytest.raises(InvalidRequestError, match=r"cannot be a part of '--all={args}'"):
        check_names(split("run --all={args}"), set())
