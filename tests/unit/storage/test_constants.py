"""What configurations share is stored once, and each still reads back exactly."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import trialyard as ty
from support.stored import stored
from trialyard.storage.configs import config_from, config_text
from trialyard.storage.constants import Packer, Unpacker

LONG, OTHER = [n / 7 for n in range(1000)], [n / 9 for n in range(1000)]
LEAVES = st.sampled_from([0, 0.0, -0.0, 1, True, None, float("nan"), "", "x" * 200, "y" * 200, "first"])
VALUES = st.recursive(
    LEAVES,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("ab0"), inner),
    max_leaves=8,
)


@pytest.mark.parametrize(
    "config",
    [
        lambda n: {"n": n, "data": LONG},
        lambda n: {"model": {"n": n, "data": tuple(LONG)}},
        lambda n: {"n": n, "data": [LONG, OTHER][n % 2]},
        lambda n: {"n": n} | {f"setting_{key}": key for key in range(500)},
        lambda n: {"data": [n, *LONG[1:]]},
        lambda n: {"n": n, "prompt": "words " * 2000},
    ],
    ids=["list", "nested", "grid of lists", "many keys", "one item differs", "text"],
)
def test_what_trials_share_takes_room_once(tmp_path, config):
    configs = [config(n) for n in range(60)]
    path = stored(tmp_path, [(each, []) for each in configs])
    assert [trial.config for trial in ty.load(path)] == configs
    assert (path / "experiment.db").stat().st_size < sum(len(config_text(each)) for each in configs) / 5


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(st.fixed_dictionaries({"a": VALUES, "b": VALUES}), max_size=5))
def test_any_configs_read_back_to_the_letter_also_when_another_driver_goes_on(configs):
    constants, texts = {}, list(map(json.dumps, configs))
    patches = [Packer.continuing(constants).pack(text, constants) for text in texts]
    assert list(map(Unpacker(constants).unpack, patches)) == texts


def test_changing_a_config_that_was_read_changes_no_other(tmp_path):
    first, second = ty.load(stored(tmp_path, [({"n": n, "data": [LONG]}, []) for n in range(2)]))
    first.config["data"][0].clear()
    assert first.config["data"] == second.config["data"] == [LONG]


def test_a_stored_config_keeps_tuples_and_odd_keys():
    config = {"a": (1, [2, (3,)]), "weights": {0: 0.5, (1, 2): None}, "$tuple": "text"}
    assert config_from(config_text(config)) == config
