"""The arguments of `ty.run` that are checked before a cluster is sought."""

import pytest

import trialyard as ty
from support.driving import settings_of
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
