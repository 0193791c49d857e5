"""Each private name of Ray Tune that we use. A failure here after an upgrade points at
interop/tune_private.py.
"""

import pickle
import socket
from types import SimpleNamespace

import pytest
from ray import cloudpickle

pytestmark = pytest.mark.slow


@pytest.fixture
def private(tune, monkeypatch):
    from trialyard.interop import tune_private

    # So that what `set_session` changes is put back.
    monkeypatch.setattr("ray.train._internal.session._session", None)
    monkeypatch.setattr(tune.registry._ParameterRegistry, "get", tune.registry._ParameterRegistry.get)
    return tune_private


def test_wrappers_come_off_functions_and_classes_in_either_order(tune, private):
    class Kind(tune.Trainable):
        pass

    factory = tune.PlacementGroupFactory([{"CPU": 2}])
    for inner in (Kind, lambda config, data: None):
        one = tune.with_resources(tune.with_parameters(inner, data=[1]), factory)
        other = tune.with_parameters(tune.with_resources(inner, factory), data=[1])
        assert private.unwrap(one) == private.unwrap(other) == (inner, {"data": [1]}, factory)


def test_tunes_calls_reach_our_session(tune, private):
    reports = {}
    private.set_session(
        SimpleNamespace(
            report=lambda metrics, checkpoint: reports.update(metrics), loaded_checkpoint=7, trial_id="t"
        )
    )
    tune.report({"loss": 1})
    assert (reports, tune.get_checkpoint(), tune.get_context().get_trial_id()) == ({"loss": 1}, 7, "t")


def test_parameters_that_were_never_put_in_ray_are_found(tune, private, monkeypatch):
    monkeypatch.setattr("ray.is_initialized", lambda: False)
    wrapped = pickle.loads(cloudpickle.dumps(tune.with_parameters(lambda config, data: data, data=5)))
    monkeypatch.setattr("ray.is_initialized", lambda: True)
    private.set_session(None)
    assert wrapped({}) == 5


def test_a_class_is_built_in_our_folder_and_restored_with_its_counters(tune, private, tmp_path, monkeypatch):
    class Kind(tune.Trainable):
        def setup(self, config, data):
            self.given = (config, data)

        def load_checkpoint(self, folder):
            self.loaded = folder

    with socket.create_server(("127.0.0.1", 0)) as head:
        monkeypatch.setenv("RAY_ADDRESS", f"127.0.0.1:{head.getsockname()[1]}")
        instance = private.build(Kind, {"a": 1}, {"data": 2}, SimpleNamespace(trial_id="t"), tmp_path)
    assert (instance.given, instance.trial_id) == (({"a": 1}, 2), "t")
    assert instance.logdir.startswith(str(tmp_path))
    private.restore(instance, tune.Checkpoint.from_directory(tmp_path), {"training_iteration": 4})
    assert (instance.loaded, instance.iteration) == (str(tmp_path), 4)


def test_a_registered_env_is_found(tune, private):
    tune.register_env("ours", len)
    assert (private.registered_env("ours"), private.registered_env("CartPole-v1")) == (len, None)
