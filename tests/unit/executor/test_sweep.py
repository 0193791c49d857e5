"""The executor's bookkeeping against a real store, with no cluster."""

import json
from contextlib import closing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import trialyard as ty
from trialyard.executor.configs import config_from, config_text
from trialyard.executor.folder import make_folder
from trialyard.executor.search import Search
from trialyard.executor.settings import checked_settings
from trialyard.executor.store import Store
from trialyard.executor.sweep import LOOKAHEAD, Sweep
from trialyard.model.param_space import ParamSpace
from trialyard.model.resources import layout_of
from trialyard.trial.messages import Outcome, Reported


def open_sweep(path, **changes):
    chosen = checked_settings(
        ty.run.__kwdefaults__ | {"name": "s", "metric": "m", "mode": "min", "seed": 1} | changes
    )
    store = Store(path)
    store.set_meta(settings=chosen.as_dict())
    search = Search(ParamSpace({"x": ty.uniform(0, 1)}), chosen)
    sweep = Sweep(store, chosen, search, layout_of(None), lambda row: None)
    sweep.recall()
    sweep.draw(0)
    return sweep


def begin(sweep):
    number = sweep.take(sweep.only_shape).row.number
    sweep.start(number)
    return number


def test_an_interrupted_trial_keeps_its_place_and_spends_no_retry(tmp_path):
    sweep = open_sweep(tmp_path, num_samples=3)
    with closing(sweep.store):
        sweep.end(begin(sweep), Outcome.PAUSED, preempted=True)
        assert begin(sweep) == 0
        assert (sweep.live[0].row.preemptions, sweep.live[0].row.failures) == (1, 0)


def test_a_trial_is_given_up_after_three_losses_in_a_row(tmp_path):
    sweep = open_sweep(tmp_path)
    with closing(sweep.store):
        for made_progress in (False, False, True, False):
            sweep.lose(begin(sweep), "", made_progress)
        assert sweep.done == 0
        sweep.lose(begin(sweep), "", False)
        sweep.store.commit()
    assert "given up" in ty.load(tmp_path).trials[0].error


def test_a_huge_sweep_is_drawn_a_little_at_a_time(tmp_path):
    sweep = open_sweep(tmp_path, num_samples=10**9)
    with closing(sweep.store):
        assert sweep.drawn == LOOKAHEAD


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.lists(st.sampled_from(["report", "report", "checkpoint", "pause", "commit", "crash"]), max_size=25))
def test_history_has_no_gap_and_no_repeat_whatever_interrupts_it(tmp_path_factory, steps):
    path = tmp_path_factory.mktemp("sweep")
    sweep = open_sweep(path)

    def restart():
        row = sweep.live[begin(sweep)].row
        return int((path / row.checkpoint / "step").read_text()) if row.checkpoint else 0

    done = restart()
    for action in steps:
        if action in ("report", "checkpoint"):
            done, folder = done + 1, None
            if action == "checkpoint":
                folder = tmp_path_factory.mktemp("arrived")
                (folder / "step").write_text(str(done))
            sweep.report(Reported(0, json.dumps({"step": done}), done % 3, folder and str(folder)))
        elif action == "commit":
            sweep.store.commit()
        elif action == "pause":
            sweep.end(0, Outcome.PAUSED)
            done = restart()
        else:
            sweep.store.close()
            sweep = open_sweep(path)
            done = restart()
    sweep.store.commit()
    sweep.store.close()
    assert [each["step"] for each in ty.load(path).trials[0].history] == list(range(1, done + 1))
    assert len(list(path.glob("trial-*/checkpoint_*"))) <= 2


def test_a_stored_config_keeps_tuples_and_odd_keys():
    config = {"a": (1, [2, (3,)]), "weights": {0: 0.5, (1, 2): None}, "$tuple": "text"}
    assert config_from(config_text(config)) == config


@pytest.mark.parametrize("name", ["..", "../up", "/abs", "<script>x</script>"])
def test_a_name_never_leads_out_of_the_storage_folder(tmp_path, name):
    assert make_folder(tmp_path, name, numbered=False).resolve().parent == tmp_path


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"metric": "loss"}, "needs mode"),
        ({"metric": "loss", "mode": "minimize"}, "'min' or 'max'"),
        ({"num_samples": 0}, "num_samples"),
        ({"num_samples": 10**10}, "too many"),
        ({"max_concurrent_trials": 0}, "max_concurrent_trials"),
        ({"stop": len}, "stop must be a dict"),
        ({"trial_timeout": float("nan")}, "trial_timeout"),
        ({"adaptive": "no"}, "True or False"),
        ({"options": {"priorty": 1}}, "priority"),
        ({"resources": {"cpu": -1}}, "cpu"),
        ({"storage_path": "s3://bucket"}, "folder of this machine"),
        ({"storage_path": "/dev/null/below"}, "cannot be written"),
        ({"trainable": lambda: 1}, "one argument"),
        ({"param_space": {"x": (each for each in ())}}, "cannot be sent"),
    ],
)
def test_bad_arguments_are_refused_before_a_cluster_is_sought(arguments, words, monkeypatch):
    monkeypatch.delattr("trialyard.cluster.connection.current")
    with pytest.raises(ty.InvalidRequestError, match=words):
        ty.run(**{"trainable": abs} | arguments)
