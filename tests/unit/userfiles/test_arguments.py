import pytest

from trialyard.model.errors import InvalidRequestError
from trialyard.userfiles.arguments import filled, split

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
    assert filled(split(line), {"x": value}, VARIABLES) == arguments


@pytest.mark.parametrize("shell", ["sh -c", "/bin/bash -ec", "env A=1 bash -o pipefail -c"])
def test_a_value_that_a_shell_would_run_is_refused(shell):
    with pytest.raises(InvalidRequestError, match="the shell would read as code"):
        filled(split(f"{shell} 'echo {{x}}'"), {"x": "a; touch b"}, {})


@pytest.mark.parametrize(
    ("line", "message"),
    [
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
