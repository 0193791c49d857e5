import pickle
import subprocess
import sys

from trialyard.engine import driver


def test_loading_a_plain_trainable_does_not_import_ray():
    data, holds_references = driver.pickled(lambda config: config["x"] + 1, "The trainable")
    source = "import pickle, sys; print(pickle.load(sys.stdin.buffer)({'x': 1}), 'ray' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", source], input=data) == b"2 False\n"
    assert not holds_references


def test_a_shipped_function_keeps_its_file_for_tracebacks():
    assert pickle.loads(driver.pickled(lambda: 1, "The trainable")[0]).__code__.co_filename == __file__
