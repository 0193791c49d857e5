"""A sweep on a node that cannot see the driver's folders."""

import os
import subprocess
import sys
import textwrap

import pytest

import trialyard as ty
from support.separate import separate_nodes

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def nodes(tmp_path_factory):
    with separate_nodes(tmp_path_factory.mktemp("nodes")) as started:
        yield started


@pytest.fixture
def project(nodes, tmp_path):
    (folder := nodes.hidden / tmp_path.name / "project").mkdir(parents=True)
    return folder


def sweep_on_far(nodes, project, source, arguments=""):
    """Returns the one trial of the function `train` in `source`, and what the driver printed."""
    far = "ty.Resources(label_selector={'place': 'far'})"
    run = f"\nimport trialyard as ty\nty.run(train, name='sweep', resources={far}, {arguments})"
    (project / "train.py").write_text(textwrap.dedent(source) + run)
    env = os.environ | nodes.env
    done = subprocess.run(
        [sys.executable, "train.py"], cwd=project, env=env, capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stderr
    (trial,) = ty.load(project / "trialyard_results/sweep")
    assert trial.status == "completed", trial.error
    return trial, done.stdout + done.stderr


def test_modules_from_anywhere_and_the_files_beside_them_are_there(nodes, project):
    (library := project.with_name("library")).mkdir()
    (library / "words.py").write_text("WORDS = open(__file__.replace('words.py', 'vocab.txt')).read()")
    (library / "vocab.txt").write_text("a b")
    (project / "config.json").write_text("{}")
    source = """
        import pathlib, sys
        HERE = pathlib.Path(__file__).parent
        sys.path.append(str(HERE.parent / "library"))
        import words
        def train(config): return {"read": [words.WORDS, (HERE / "config.json").read_text()]}
    """
    trial, printed = sweep_on_far(nodes, project, source)
    assert trial.metrics["read"] == ["a b", "{}"]
    assert printed.count(f"Node far lacks {project}, so there relative paths") == 1


def test_a_working_dir_is_copied_and_what_the_node_lacks_is_named(nodes, project):
    (project / "data").mkdir()
    (project / "start.txt").write_text("read")
    source = "def train(config): open('model.txt', 'w').write(open('start.txt').read())"
    trial, printed = sweep_on_far(
        nodes, project, source, "runtime_env={'working_dir': '.', 'links': ['data']}"
    )
    assert {path.name: path.read_text() for path in trial.path.iterdir()} == {
        "model.txt": "read",
        "output.log": "",
    }
    assert f"Node far lacks {project / 'data'}, so its trials have no link data" in printed
    assert "relative paths" not in printed


def test_a_large_file_that_the_node_lacks_is_named_and_fails_nothing(nodes, project):
    (project / "corpus.bin").write_bytes(bytes(2**21))
    _, printed = sweep_on_far(nodes, project, "def train(config): pass", "chdir_to_trial_dir=True")
    assert f"too large to ship: {project / 'corpus.bin'}" in printed
