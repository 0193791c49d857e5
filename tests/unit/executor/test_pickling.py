import pickle
import subprocess
import sys
from types import ModuleType

import cloudpickle
import pytest
import ray.cloudpickle

from trialyard import pickles
from trialyard.engine.pickling import pickled
from trialyard.model.errors import InvalidRequestError


def test_loading_a_plain_trainable_does_not_import_ray():
    found = pickled(lambda config: config["x"] + 1, "The trainable")
    source = "import pickle, sys; print(pickle.load(sys.stdin.buffer)({'x': 1}), 'ray' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", source], input=found.data) == b"2 False\n"
    assert not found.holds_references


def test_a_shipped_function_keeps_its_file_for_tracebacks():
    assert pickle.loads(pickled(lambda: 1, "The trainable").data).__code__.co_filename == __file__


def test_a_global_that_cannot_be_pickled_is_named():
    script = {"__name__": "__main__"}
    exec(
        "import threading\nguard = threading.Lock()\ndef fit(): guard\ndef train(): fit(), threading", script
    )
    with pytest.raises(InvalidRequestError, match="It uses the global guard, a lock"):
        pickled(script["train"], "The trainable")


@pytest.mark.parametrize("library", [cloudpickle, ray.cloudpickle])
def test_a_stored_function_loads_though_one_of_its_names_was_a_module_of_ours(library, monkeypatch):
    script = {"__name__": "__main__"}
    exec("import trialyard as ty\ncluster = 7\ndef train(): return ty.report, cluster", script)
    with monkeypatch.context() as released:
        released.setitem(sys.modules, "trialyard.cluster", ModuleType("trialyard.cluster"))
        data = library.dumps(script["train"])
    assert b"trialyard.cluster" in data
    assert pickles.loads(data)() == script["train"]()


def test_a_missing_module_of_the_users_is_still_an_error(monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.setitem(sys.modules, "gone", ModuleType("gone"))
        data = cloudpickle.dumps(sys.modules["gone"])
    with pytest.raises(ModuleNotFoundError, match="gone"):
        pickles.loads(data)
