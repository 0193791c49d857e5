"""What is gathered from a script and its folders, with no cluster."""

import json
import os
import subprocess
import sys
import textwrap

import pytest

import trialyard as ty
from trialyard.client import folders
from trialyard.model import limits
from trialyard.model.runtime_env import RuntimeEnv, checked_runtime_env

_PACK = """
import io, json, pathlib, sys, zipfile
from trialyard.executor import code, packing
from trialyard.model import limits, param_space, runtime_env, script
setattr(limits, "SHIPPED_BYTES", limits.SHIPPED_BYTES // 20)
found = packing.pack(
    train, train, param_space.ParamSpace({}), code.Plan(None, None, None),
    runtime_env.checked_runtime_env(globals().get("ENV")), script.Folders(),
    pathlib.Path("results").absolute(),
)
print(json.dumps({
    "files": zipfile.ZipFile(io.BytesIO(found.modules)).namelist(), "libraries": found.script.libraries,
    "warnings": found.warnings, "provenance": found.provenance,
}))
"""


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with (folder / name).open("w") as file:
            file.truncate(content) if isinstance(content, int) else file.write(content)


def packed(folder, source, files=None):
    write(folder, {"project/sweep.py": textwrap.dedent(source) + _PACK, **(files or {})})
    found = json.loads(subprocess.check_output([sys.executable, "sweep.py", "--x"], cwd=folder / "project"))
    own = (name.removeprefix(f"own-files{folder}/") for name in found["files"] if str(folder) in name)
    return found | {"files": sorted(own), "entries": found["files"]}


def test_small_files_beside_modules_are_shipped_and_data_secrets_and_excluded_ones_are_not(tmp_path):
    files = {
        "project/vocab.txt": "a",
        "project/configs/a.yaml": "a",
        "project/weights.bin": 2**21,
        "project/.env": "KEY=1",
        "project/notes.md": "a",
        "project/run.log": "a",
        "project/.trialyardignore": "\ufeff# saved on Windows\r\n*.log\r\n",
        "project/venv/pyvenv.cfg": "",
        "lib/shared/__init__.py": "import decimal",
        "lib/shared/words.txt": "a",
        **{f"project/images/{number}.png": "a" for number in range(300)},
    }
    source = """
        import sys; sys.path.append("../lib")
        import shared, sqlite3
        ENV = {"excludes": ["notes.md"]}
        def train(config): return shared
        sqlite3.connect
    """
    found = packed(tmp_path, source, files)
    assert found["files"] == [
        "lib/shared/__init__.py",
        "lib/shared/words.txt",
        "project/configs/a.yaml",
        "project/sweep.py",
        "project/vocab.txt",
    ]
    assert ("decimal" in found["libraries"], "sqlite3" in found["libraries"]) == (True, False)
    assert found["warnings"] == []


def test_code_from_elsewhere_that_passes_the_limit_only_warns(tmp_path):
    files = {"lib/huge/__init__.py": "", **{f"lib/huge/{n}.bin": 2**20 for n in range(6)}}
    source = "import sys; sys.path.append('../lib')\nimport huge\ndef train(config): return huge"
    found = packed(tmp_path, source, files)
    assert not any("huge" in name for name in found["files"]) and "huge" in found["libraries"]
    assert "lib/huge is not sent" in found["warnings"][0]


def test_what_the_top_level_does_in_vain_is_said_with_its_line(tmp_path):
    source = """import os, random, numpy as np, helper
rng, other = np.random.default_rng(), np.random.default_rng()
random.seed(0)
helper.RATE = 2
os.environ["CUDA_VISIBLE_DEVICES"] = "3"
def train(config):
    np.random.seed(1)
    return rng.random()
"""
    generator, top_level, devices = packed(tmp_path, source, {"project/helper.py": ""})["warnings"]
    assert "the random generator rng," in generator and "CUDA_VISIBLE_DEVICES" in devices
    assert "line 3, random.seed; line 4, helper.RATE" in top_level and "np.random.seed" not in top_level


def test_a_seed_in_the_function_that_starts_the_sweep_is_named_too(tmp_path):
    main = f"def main():\n    random.seed(0){textwrap.indent(_PACK, '    ')}"
    write(tmp_path, {"sweep.py": f"import random\ntrain = dict\n{main}main()\nrandom.after = 1"})
    printed = subprocess.check_output([sys.executable, "sweep.py"], cwd=tmp_path, text=True)
    assert "line 4, random.seed." in printed and "after" not in printed


_SETTINGS = """
import random
VALUES, REGISTRY, LEVEL = {}, [], 0
class Defaults: rate = 1
def load(values): VALUES.update(values)
def register(function): REGISTRY.append(function); return function
def start():
    global LEVEL
    LEVEL = 1
def fix(seed):
    import numpy as np
    np.random.seed(seed)
"""


@pytest.mark.parametrize(
    ("setup", "body", "named"),
    [
        ("settings.load({'a': 1})", "pass", "VALUES.update in settings"),
        ("@settings.register\ndef net(): pass", "pass", "REGISTRY.append in settings"),
        ("settings.start()", "pass", "LEVEL in settings"),
        ("settings.fix(0)", "pass", "np.random.seed in settings"),
        ("settings.Defaults.rate = 2", "pass", "settings.Defaults.rate"),
        ("VALUES['a'] = 1", "pass", "VALUES['a']"),
        ("warnings.simplefilter('error')", "pass", "warnings.simplefilter"),
        ("VALUES['a'] = 1", "return VALUES", None),
        ("settings.fix(0)", "settings.fix(config)", None),
        ("warnings.simplefilter('ignore'); VALUES.get('a')", "pass", None),
        ("def unused(): settings.fix(0)", "pass", None),
    ],
)
def test_what_the_script_sets_up_through_other_code_is_named_if_trials_lack_it(tmp_path, setup, body, named):
    source = f"import settings, warnings\nfrom settings import VALUES\n{setup}\ndef train(config): {body}\n"
    warnings = packed(tmp_path, source, {"project/settings.py": _SETTINGS})["warnings"]
    assert [f", {named}. " in each for each in warnings] == ([True] if named else [])


@pytest.mark.parametrize(("body", "is_needed"), [("config.eval()", False), ("eval(config)", True)])
def test_other_functions_of_the_script_go_only_with_a_trainable_that_may_look_them_up(
    tmp_path, body, is_needed
):
    source = f"import decimal\ndef plot(): pass\ndef train(config): {body}"
    assert ("script-definitions/plot" in packed(tmp_path, source)["entries"]) == is_needed


def test_a_script_that_runs_under_pdb_is_packed(tmp_path):
    write(tmp_path, {"helper.py": "RATE = 1", "sweep.py": f"from helper import RATE\ntrain = dict{_PACK}"})
    command = [sys.executable, "-m", "pdb", "-c", "continue", "-c", "quit", "sweep.py"]
    assert "helper.py" in subprocess.check_output(command, cwd=tmp_path, stdin=subprocess.DEVNULL, text=True)


def test_the_versions_the_command_line_and_the_commit_are_recorded(tmp_path):
    def git(*arguments):
        identity = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
        return subprocess.check_output(["git", *identity, *arguments], cwd=tmp_path, text=True).strip()

    assert packed(tmp_path, "train = dict")["provenance"]["git"] is None
    git("init", "-q", "-b", "main")
    git("add", ".")
    git("commit", "-qm", "First")
    record = packed(tmp_path, "train = list")["provenance"]
    assert record["git"] == {"commit": git("rev-parse", "HEAD"), "branch": "main", "dirty": True}
    assert (record["command"][1:], record["libraries"]["pytest"]) == (["sweep.py", "--x"], pytest.__version__)


def test_a_folder_that_is_too_large_is_refused_with_the_ways_out_and_each_works(tmp_path):
    write(tmp_path, {"train.py": "", "old/model.bin": 150 * 2**20})
    with pytest.raises(ty.InvalidRequestError, match=r"old/model.bin \(150 MiB\).*`excludes`.*`links`"):
        folders.working_dir(RuntimeEnv(str(tmp_path)), tmp_path / "results")
    excluded = folders.working_dir(RuntimeEnv(str(tmp_path), excludes=["*.bin"]), tmp_path / "results")
    linked = folders.working_dir(RuntimeEnv(str(tmp_path), links=["old/", "old/x"]), tmp_path / "results")
    assert list(excluded.files) == list(linked.files) == ["train.py"]
    assert (excluded.links, linked.links) == ({}, {"old": str(tmp_path / "old")})


def test_a_link_to_a_folder_stays_a_link_and_one_inside_the_copy_stays_inside(tmp_path):
    write(
        tmp_path, {"job/v2/a": "", "job/.env": "", "job/.hidden": "", "store/big": limits.SHIPPED_BYTES + 1}
    )
    os.symlink(tmp_path / "store", tmp_path / "job/data")
    os.symlink(tmp_path / "job/v2", tmp_path / "job/latest")
    found = folders.working_dir(RuntimeEnv(str(tmp_path / "job"), excludes=["!.env"]), tmp_path / "results")
    assert (sorted(found.files), found.links) == (
        [".env", "v2/a"],
        {"data": str(tmp_path / "store"), "latest": "v2"},
    )


def test_a_folder_with_nothing_to_ship_is_made_and_no_link_is_made_inside_another(tmp_path):
    write(tmp_path, {"job/out/.gitkeep": "", "job/logs/a/.gitkeep": "", "job/src/a.py": "", "store/big": ""})
    os.symlink(tmp_path / "store", tmp_path / "job/data")
    found = folders.working_dir(RuntimeEnv(str(tmp_path / "job"), links=["data/big"]), tmp_path / "results")
    assert (found.empty, found.links) == (["logs/a", "out"], {"data": str(tmp_path / "store")})


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"exclude": []}, "Did you mean 'excludes'"),
        ({"conda": "x"}, "ty.init"),
        ({"links": "data"}, "must be a list"),
        ({"working_dir": "s3://bucket/x.zip"}, "paths of this machine"),
        ({"env_vars": {"A": 1}}, "must be text"),
        ({"env_vars": {"CUDA_VISIBLE_DEVICES": "0"}}, "Ask for GPUs"),
    ],
)
def test_a_mistake_in_runtime_env_is_named(given, message):
    with pytest.raises(ty.InvalidRequestError, match=message):
        checked_runtime_env(given)
