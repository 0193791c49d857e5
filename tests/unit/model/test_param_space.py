"""A space is drawn or refused with its path, wherever it sits."""

import logging
import pickle
from argparse import Namespace
from collections import ChainMap, OrderedDict, UserDict, defaultdict, deque, namedtuple
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from types import MappingProxyType, SimpleNamespace

import attrs
import cloudpickle
import numpy as np
import optuna
import pytest

import trialyard as ty
from support.driving import settings_of
from trialyard import pickles
from trialyard.interop.computed import Computed, ComputingSpace
from trialyard.model.param_space import warnings_about_trainable
from trialyard.search.policy import RandomPolicy
from trialyard.storage.configs import config_from, config_text
from trialyard.storage.store import Reader


@dataclass(frozen=True, slots=True)
class Frozen:
    lr: object
    layers: list = field(default_factory=lambda: [8])


@dataclass
class Defaulted:
    lr: object = ty.uniform(0, 1)


@dataclass
class Derives:
    lr: object

    def __post_init__(self):
        self.name = f"lr={self.lr}"


@attrs.define
class Attrs:
    lr: object


class Plain:
    def __init__(self, lr):
        self.lr = lr

    def train(self, config):
        pass


class AttributeDict(dict):
    def __init__(self, **values):
        super().__init__(**values)
        self.__dict__ = self


class Tagged(list):
    pass


Pair = namedtuple("Pair", "lr other")


def tagged(value):
    made = Tagged([1])
    made.lr = value
    return made


def array_of(value):
    made = np.empty(1, object)
    made[0] = value
    return made


def draws(given, count=3):
    """Each trial's config and what is stored of it, from a space that has been sent to a node."""
    space = pickle.loads(cloudpickle.dumps(ComputingSpace(given)))
    sampled = map(RandomPolicy(space, settings_of()).suggest, range(count))
    return [(space.config(each), config_from(config_text(space.shown_config(each)))) for each in sampled]


def attribute(made):
    return made.lr


def item(made):
    return made["lr"]


def last(made):
    return made[-1]


@pytest.mark.parametrize("space", [ty.uniform(1, 3), ty.grid_search([1, 2, 3])], ids=["uniform", "grid"])
@pytest.mark.parametrize(
    ("make", "read", "key"),
    [
        (Frozen, attribute, "lr"),
        (Defaulted, attribute, "lr"),
        (lambda x: Namespace(lr=x), attribute, "lr"),
        (lambda x: SimpleNamespace(lr=x, other=1), attribute, "lr"),
        (lambda x: Pair(x, 1), attribute, "lr"),
        (lambda x: AttributeDict(lr=x), attribute, "lr"),
        (lambda x: AttributeDict(lr=x), item, "lr"),
        (lambda x: defaultdict(list, lr=x), item, "lr"),
        (lambda x: OrderedDict(lr=x), item, "lr"),
        (lambda x: UserDict(lr=x), item, "lr"),
        (lambda x: MappingProxyType({"lr": x}), item, "lr"),
        (lambda x: dict.fromkeys(range(2000)) | {"lr": x}, item, "lr"),
        (lambda x: deque([0, x], maxlen=2), last, 1),
        (lambda x: Tagged([x]), last, 0),
        (lambda x: [*range(5000), x], last, 5000),
        (lambda x: (*range(1000), x), last, 1000),
        (lambda x: partial(dict, lr=x), lambda made: made()["lr"], "lr"),
        (lambda x: partial(list.append, [], x), lambda made: made.args[1], 1),
    ],
)
def test_a_space_in_a_common_container_is_drawn_in_a_copy_and_stored(make, read, key, space):
    given = make(space)
    drawn = draws({"in": given})
    values = [read(config["in"]) for config, _ in drawn]
    assert len(set(values)) == 3 and all(1 <= each <= 3 for each in values)
    assert [stored["in"][key] for _, stored in drawn] == values
    assert {type(config["in"]) for config, _ in drawn} == {type(given)}
    assert read(given) is space


def test_each_of_1001_spaces_in_a_list_is_drawn_and_stored():
    ((config, stored),) = draws({"weights": [ty.uniform(0, 1)] * 1001}, 1)
    assert len(set(config["weights"])) == 1001 and stored == config


def test_objects_nest_in_each_other_and_in_a_choice_which_stores_their_type():
    ((config, stored),) = draws({"model": ty.choice([Frozen(Namespace(n=[ty.randint(4, 5)]))])}, 1)
    assert config == {"model": Frozen(Namespace(n=[4]))}
    assert stored == {
        "model": {"__type__": "Frozen", "lr": {"__type__": "Namespace", "n": [4]}, "layers": [8]}
    }


@pytest.mark.parametrize("space", [ty.uniform(1, 3), ty.grid_search([1, 2])], ids=["uniform", "grid"])
@pytest.mark.parametrize(
    ("make", "path"),
    [
        (Plain, "a/b/lr"),
        (Attrs, "a/b/lr"),
        (Derives, "a/b/lr"),
        (tagged, "a/b"),
        (array_of, "a/b/0"),
        (lambda x: Plain([{"deep": Frozen(x)}]), "a/b/lr/0/deep/lr"),
        (lambda x: Frozen(Plain(x)), "a/b/lr/lr"),
        (lambda x: ty.choice([0, Plain(x)]), r"a/b\[1\]/lr"),
        (lambda x: Plain(x).train, "a/b/__self__/lr"),
        (lambda x: ChainMap({}, {"lr": x}), "a/b/maps/1/lr"),
        (lambda x: type("Config", (), {"lr": x}), "a/b/lr"),
        (lambda x: type("Config", (), {"lr": x})(), "a/b/lr"),
    ],
)
def test_a_space_in_any_other_object_is_refused_with_its_path(make, path, space):
    with pytest.raises(ty.InvalidRequestError, match=f"search space at {path} cannot be drawn"):
        ComputingSpace({"a": {"b": make(space)}})


@pytest.mark.parametrize(
    ("given", "says"),
    [
        ({"a": {ty.uniform(0, 1)}}, "inside the set at a"),
        ({"a": {ty.uniform(0, 1): 1}}, "A key of a is"),
        ({"a": OrderedDict({(1, ty.uniform(0, 1)): 1})}, "A key of a is"),
        ({ty.uniform(0, 1): 1}, "A key of param_space is"),
        ({"a": optuna.distributions.FloatDistribution(0, 1)}, "a is a search space of Optuna.*ty.uniform"),
    ],
)
def test_a_space_that_has_no_place_to_be_drawn_in_is_refused(given, says):
    with pytest.raises(ty.InvalidRequestError, match=says):
        ComputingSpace(given)


def test_a_cycle_is_a_constant_without_a_space_and_refused_with_one():
    parent = SimpleNamespace(lr=1)
    parent.children = [SimpleNamespace(parent=parent), SimpleNamespace(parent=parent)]
    assert ComputingSpace({"a": parent}).config({})["a"] is parent
    parent.lr = ty.uniform(0, 1)
    with pytest.raises(ty.InvalidRequestError, match="a/children/0/parent refers back"):
        ComputingSpace({"a": parent})


def test_large_data_is_looked_at_once_and_shared_by_all_trials():
    class Counted:
        looks = 0

        def __reduce__(self):
            Counted.looks += 1
            return Counted, ()

    data = [*range(1_000_000), Counted()]
    space = ComputingSpace({"data": data, "model": Frozen(ty.uniform(0, 1), data)})
    policy = RandomPolicy(space, settings_of())
    for sampled in map(policy.suggest, range(50)):
        config = space.config(sampled)
        assert config["data"] is data and config["model"].layers is data
        assert len(config_text(space.shown_config(sampled))) < 200
    assert Counted.looks == 1


def test_what_only_looks_like_a_space_or_leads_to_one_outside_the_trial_stays_a_constant(monkeypatch):
    from omegaconf import OmegaConf

    hydra = OmegaConf.create({"space": {"lr": {"grid_search": [1, 2]}}, "model": {"depth": 2}})
    logger = logging.getLogger("a-sweep")
    monkeypatch.setattr(logger, "owner", Plain(ty.uniform(0, 1)), raising=False)
    given = {
        "a": Plain({"grid_search": True}),
        "b": logger,
        "c": hydra.model,
        "d": Defaulted(1),
        "e": np.ones(3),
    }
    space = ComputingSpace(given)
    assert all(value is given[name] for name, value in space.config({}).items()) and not space.warnings
    assert ComputingSpace(hydra.space).grid_size == 2
    with pytest.raises(ty.InvalidRequestError, match="at all/space/lr cannot"):
        ComputingSpace({"all": hydra})


def test_what_may_be_meant_as_a_constant_gets_a_warning_with_its_path():
    from scipy import stats

    rate = ty.uniform(0, 1)
    given = {
        "prior": stats.norm(),
        "inner": Plain({"C": optuna.distributions.FloatDistribution(0, 1)}),
        "optimizer": lambda: Plain(rate),
    }
    space = ComputingSpace(given)
    assert space.config({}) == given
    assert [text.split(",")[0] for text in space.warnings] == [
        "prior in param_space is a distribution of scipy.stats",
        "inner/lr/C in param_space is a distribution of Optuna",
        "optimizer in param_space is a function that refers to a search space",
    ]


def test_a_space_that_is_bound_to_the_trainable_gets_a_warning_unless_it_is_also_a_parameter():
    rate = ty.uniform(0, 1)
    (text,) = warnings_about_trainable(partial(print, model=Frozen(rate)), {"n": ty.randint(0, 2)})
    assert "at trainable/model/lr is not drawn" in text
    assert warnings_about_trainable(Plain(rate).train, {"lr": rate}) == ()


def test_the_spaces_that_a_computed_parameter_returns_are_drawn_by_the_seed():
    given = {"n": 5, "x": Computed(lambda c: Frozen([ty.uniform(c["n"], 6), Computed(lambda c: c["n"])]))}
    values = [config["x"].lr for config, _ in draws(given)]
    assert len({drawn for drawn, _ in values}) == 3 and all(5 == n <= drawn <= 6 for drawn, n in values)
    assert values == [config["x"].lr for config, _ in draws(given)]


@pytest.mark.parametrize(
    ("returned", "says"),
    [([ty.grid_search([1])], "A grid cannot come"), (Plain(ty.uniform(0, 1)), "at x/lr cannot be drawn")],
)
def test_a_returned_space_that_cannot_be_drawn_is_refused(returned, says):
    with pytest.raises(ty.InvalidRequestError, match=says):
        draws({"x": Computed(lambda _: returned)})


def test_computed_parameters_read_each_other_inside_objects_in_any_order():
    given = {
        "whole": Computed(lambda c: c["args"]),
        "items": Computed(lambda c: list(c["plain"].values())),
        "text": Computed(lambda c: f"{c['args']}"),
        "args": Namespace(c=Computed(lambda c: c["args"].b + 1), b=Computed(lambda c: c["args"].a * 2), a=2),
        "plain": {"a": Computed(lambda _: 7)},
    }
    ((config, _),) = draws(given, 1)
    assert config["whole"] == config["args"] == Namespace(c=5, b=4, a=2)
    assert (config["text"], config["items"]) == (str(config["args"]), [7])


@pytest.mark.parametrize("name", ["command", "replicas"])
def test_a_space_that_format_1_pickled_gives_the_very_same_trials(name):
    path = Path(__file__).parents[2] / "fixtures" / "unfinished-1" / name
    space, reader = pickles.loads((path / "code/1/space.pickle").read_bytes()), Reader(path)
    policy = RandomPolicy(space, settings_of(seed=reader.meta("settings")["seed"]))
    drawn = [space.shown_config(policy.suggest(each.row.number)) for each in reader.trials()]
    reader.close()
    assert drawn and drawn == [trial.config for trial in ty.load(path)] and space.warnings == ()
