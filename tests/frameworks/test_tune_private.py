"""Each private name of Ray Tune that we use. A failure here after an upgrade points at
interop/tune_private.py.
"""

import ast
import inspect
import json
import pickle
import re
import socket
import subprocess
import sys
from pathlib import Path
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
    assert private.unwrap(tune.trainable.wrap_function(one)) == (inner, {"data": [1]}, factory)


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
    assert instance.logdir == str(tmp_path)
    private.restore(instance, tune.Checkpoint.from_directory(tmp_path), {"training_iteration": 4})
    assert (instance.loaded, instance.iteration) == (str(tmp_path), 4)


def test_a_registered_env_is_found(tune, private):
    tune.register_env("ours", len)
    assert (private.registered_env("ours"), private.registered_env("CartPole-v1")) == (len, None)


@pytest.fixture
def registry(tune, monkeypatch):
    """Tune's, kept in this process whether or not another test has attached it to a cluster."""
    monkeypatch.setattr(tune.registry, "_internal_kv_initialized", lambda: False)
    monkeypatch.setattr(tune.registry, "_global_registry", tune.registry._Registry())
    return tune.registry._global_registry


@pytest.fixture
def trial(tune, registry, tmp_path, monkeypatch):
    """One of a Tune script that keeps one checkpoint."""
    from ray.train._internal import storage

    monkeypatch.setattr(storage, "_get_ray_train_session_dir", lambda: str(tmp_path / "staging"))
    tune.register_trainable("kind", tune.Trainable)
    made = tune.experiment.Trial(
        "kind",
        storage=storage.StorageContext(str(tmp_path), "run"),
        checkpoint_config=tune.CheckpointConfig(num_to_keep=1),
    )
    made.create_placement_group_factory()
    made.init_local_path()
    return made


def test_tune_run_builds_and_reads_its_controller_as_our_stand_in_expects(
    tune, private, registry, monkeypatch
):
    from trialyard.executor.tune_run import TuneRun
    from trialyard.search.script_policy import ScriptPolicy

    source = inspect.getsource(tune.tune)
    instance_has = {"search_alg", "scheduler_alg", "experiment_path", "resumed"}
    assert set(re.findall(r"\brunner\.(\w+)", source)) <= {*dir(TuneRun), *instance_has}
    assigned = (each for each in ast.walk(ast.parse(source)) if isinstance(each, ast.Assign))
    call = next(each.value for each in assigned if ast.unparse(each.targets[0]) == "runner_kwargs")
    taken = {*inspect.getfullargspec(TuneRun).kwonlyargs, *inspect.getfullargspec(ScriptPolicy).kwonlyargs}
    assert {each.arg for each in call.keywords} == taken
    assert "runner = TuneController(**runner_kwargs)" in source

    monkeypatch.setattr(tune.tune, "TuneController", None)
    private.replace_controller(len)
    tune.register_trainable("kind", kind := type("Kind", (tune.Trainable,), {}))
    registry._to_flush[tune.registry.TRAINABLE_CLASS, "kind"] = b"not the way to it"
    assert (tune.tune.TuneController, tune.registry.get_trainable_cls("kind")) == (len, kind)


def test_tunes_schedulers_use_nothing_of_the_controller_that_our_view_lacks(tune, private):
    policy = SimpleNamespace(search_alg=None, pause_trial=None, stop_trial=None)
    sources = "".join(each.read_text() for each in Path(tune.schedulers.__file__).parent.glob("*.py"))
    used = set(re.findall(r"(?<![.\w])tune_controller\.(\w+)", sources))
    assert "_schedule_trial_save" in used and used <= set(dir(private.ControllerView(policy, False)))
    assert private.ControllerView(policy, False)._resource_updater.get_num_cpus


def test_registrations_for_workers_are_told_from_trainables(tune, private, registry):
    registry._registered.add((tune.registry.TRAINABLE_CLASS, "kind"))
    assert not private.has_registered_for_workers()
    registry._registered.add((tune.registry.ENV_CREATOR, "env"))
    assert private.has_registered_for_workers()


def test_the_settings_of_searchers_and_schedulers_are_found(tune, private, monkeypatch):
    monkeypatch.setattr("ray.cluster_resources", dict)
    limited = tune.search.SearchGenerator(tune.search.ConcurrencyLimiter(tune.search.Searcher(), 7))
    assert (private.max_pending(tune.search.BasicVariantGenerator()), private.max_pending(limited)) == (
        200,
        7,
    )
    settings = private.settings_of_random_search(tune.search.BasicVariantGenerator([{"a": 1}], 3, True, 5))
    assert [bool(value) for value in settings.values()] == [True] * 4
    assert set(private.settings_of_random_search(tune.search.BasicVariantGenerator()).values()) == {None}
    hyperband = tune.schedulers.HyperBandScheduler(metric="m", mode="max")
    assert (private.mode_of(hyperband), private.needs_mode(tune.schedulers.FIFOScheduler())) == ("max", False)
    assert private.is_hyperband(tune.schedulers.ResourceChangingScheduler(hyperband))
    with pytest.raises(ValueError, match="did not include the specified metric"):
        private.check_metrics({"a": 1, "b": 2}, None, hyperband, limited)


def test_median_stopping_is_taught_without_being_asked(tune, private, tmp_path):
    rule = tune.schedulers.MedianStoppingRule("step", "m", "max", grace_period=0, min_samples_required=1)
    earlier, later = (private.stub_trial(name, {}, tmp_path) for name in "ab")
    private.replay_results(rule, None, earlier, [{"step": 1, "m": 5}])
    assert rule.on_trial_result(None, later, {"step": 1, "m": 1}) == rule.STOP


def test_the_objects_that_tune_takes_out_of_a_space_are_found(tune, private):
    from ray.tune.impl import placeholder

    resolvers, drawn = placeholder.create_resolvers_map(), tune.sample_from(lambda: 1)
    placeholder.inject_placeholders({"a": tune.choice([len, 1]), "b": drawn}, resolvers)
    assert private.placeholder_objects(resolvers) == [len, drawn]


def test_a_trials_checkpoints_are_numbered_kept_and_restored_by_tune(private, trial):
    deleted = []
    for step in (1, 2):
        checkpoint = private.next_checkpoint(trial.storage, {})
        private.register_checkpoint(
            trial, private.training_result(checkpoint, {"step": step}), deleted.append
        )
    assert (deleted, checkpoint.path) == (
        [f"{trial.path}/checkpoint_000000"],
        f"{trial.path}/checkpoint_000001",
    )
    private.set_default_result(trial, {"step": 0})
    assert trial.last_result["step"] == 0
    private.note_restore(trial)
    assert (trial.checkpoint, trial.last_result["step"]) == (checkpoint, 2)
    private.set_latest_checkpoint(trial, private.training_result("another's", {}))
    private.set_future_save(trial, lambda: "saved")
    assert (trial.checkpoint, trial.is_saving, private.future_save_of(trial).resolve()) == (
        "another's",
        True,
        "saved",
    )


def test_an_error_is_both_rays_and_the_trials_own(private, trial):
    trial.handle_error(error := private.task_error("kind", "Traceback\nKeyError: 1", KeyError(1)))
    assert isinstance(error, KeyError) and "KeyError: 1" in Path(trial.error_file).read_text()
    assert trial.pickled_error_file


def test_a_snapshot_is_one_that_tune_reads(tune, private, trial):
    trial.set_status("ERROR")
    text = private.snapshot_text([private.state_of(trial)], tune.stopper.NoopStopper(), 5, "now", 1.0)
    Path(trial.storage.experiment_fs_path, private.snapshot_name("now")).write_text(text)
    assert [each.path for each in tune.ExperimentAnalysis(trial.storage.experiment_fs_path).trials] == [
        trial.path
    ]
    restoring = tune.execution.tune_controller.TuneController.__new__(
        tune.execution.tune_controller.TuneController
    )
    restoring._create_checkpoint_manager = dict
    restoring.__setstate__(json.loads(text)["runner_data"])
    assert restoring._iteration == 5

    trials, stopper, iteration = private.read_snapshot(trial.storage)
    assert (type(stopper), iteration) == (tune.stopper.NoopStopper, 5)
    private.move_to(trials[0], trial.storage)
    again = tune.ResumeConfig(errored=tune.ResumeConfig.ResumeType.RESUME)
    assert [(each.path, each.status) for each in private.to_resume(trials, again)] == [
        (trial.path, "PENDING")
    ]


def test_tune_run_is_spared_the_imports_that_it_has_no_use_for():
    source = """
import inspect, re, sys
from trialyard.interop import tune_private
from ray import tune

tune_private.spare_imports()
assert "air_usage.tag_callbacks(callbacks)" in inspect.getsource(tune.tune)
tune.tune.air_usage.tag_callbacks([tune.logger.TBXLoggerCallback()])
print([name in sys.modules for name in ("tensorboardX", "torch", "ray.air.integrations.mlflow")])
writer = inspect.getsource(sys.modules["tensorboardX.writer"])
print([line for line in writer.splitlines() if re.search(r"(isinstance|type)\\(.*numpy_compatible", line)])
"""
    assert subprocess.check_output([sys.executable, "-c", source], text=True) == "[True, False, False]\n[]\n"
