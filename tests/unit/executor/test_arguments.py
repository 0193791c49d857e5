"""The arguments of `ty.run` that are checked before a cluster is sought."""

import pytest

import trialyard as ty
from support.driving import settings_of
from trialyard.executor.arguments import described_arguments
from trialyard.executor.code import Plan
from trialyard.model.param_space import ParamSpace
from trialyard.model.runtime_env import RuntimeEnv
from trialyard.model.script import Folders
from trialyard.storage.folder import make_folder
from trialyard.text import printable


@pytest.mark.parametrize(
    "name", ["実験" * 50, "👩\u200d🔬 lab", "🏴\U000e0067\U000e007f", "学習\u3000率", "/" * 128]
)
def test_a_name_may_be_long_in_bytes_or_hold_joined_emoji(tmp_path, name):
    assert printable(settings_of(name=name).name) == name
    folders = {make_folder(tmp_path, each, numbered=True) for each in (name, name, name[:-1] + "x")}
    assert len(folders) == 3 and {each.parent for each in folders} == {tmp_path}


@pytest.mark.parametrize("name", ["..", "../up", "/abs", "<script>x</script>"])
def test_a_name_never_leads_out_of_the_storage_folder(tmp_path, name):
    assert make_folder(tmp_path, name, numbered=False).resolve().parent == tmp_path


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"metric": "loss"}, "needs mode"),
        ({"metric": "loss", "mode": "minimize"}, "'min' or 'max'"),
        ({"metric": "m" * 129, "mode": "min"}, "the limit is 128"),
        ({"stop": {"m" * 129: 1}}, "the limit is 128"),
        ({"name": "a\u202eb"}, "control character"),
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
    monkeypatch.delattr("trialyard.client.connection.current")
    with pytest.raises(ty.InvalidRequestError, match=words):
        ty.run(**{"trainable": abs} | arguments)


def test_a_sweeps_page_gets_its_arguments_as_text_without_secrets_whatever_their_repr_does():
    class Odd:
        def __repr__(self):
            raise KeyError("repr")

    space = ParamSpace({"lr": ty.loguniform(0.01, 1), "net": {"depth": ty.grid_search([1, (2, 3)])}})
    env = RuntimeEnv(env_vars={"KEY": "secret"}, pip=["a @ https://me:secret@example.org/a.whl"])
    texts = described_arguments(Odd(), space, Plan({"cpu": 2}, None, None), env, Folders())
    assert (texts["trainable"], texts["resources"]) == ("<Odd>", "{'cpu': 2}")
    assert (
        "loguniform(0.01, 1.0)" in texts["param_space"] and "grid_search([1, (2, 3)])" in texts["param_space"]
    )
    assert "KEY" in texts["runtime_env"] and "secret" not in str(texts)
