"""What `runtime_env`'s `pip` ships."""

import json
import re
from pathlib import Path

import pytest

import trialyard as ty
from support.wheels import make_project, make_wheel
from trialyard.client.requirements import package_entries
from trialyard.model.runtime_env import checked_runtime_env


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def shipped(pip, **env):
    entries = package_entries(checked_runtime_env({"pip": pip, **env}), Path("results"))
    return {name.partition("/")[2]: content for name, content in entries.items()}


def lines(pip, **env):
    return shipped(pip, **env)["requirements.txt"].decode().splitlines()


def summary(pip, **env):
    return json.loads(shipped(pip, **env)["summary.json"])


def test_no_packages_ship_nothing():
    assert shipped(None) == shipped([]) == shipped({"packages": []}) == {}


@pytest.mark.parametrize(
    "pip",
    [
        ["a==1", "b"],
        "my list.txt",
        Path("my list.txt"),
        ["my list.txt"],
        ["-r", "my list.txt"],
        ["--requirement='my list.txt'"],
        {"packages": ["a==1", "b"], "pip_check": False},
    ],
)
def test_every_form_gives_the_same_requirements(pip):
    Path("my list.txt").write_text("# Models \\\na==1  # Not 2.\n\nb\n")
    assert lines(pip) == ["a==1", "b"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_from_windows_are_read_as_any_other(encoding):
    Path("r.txt").write_bytes("a==1 \\\r\n  --hash=sha256:00\r\nb # é\r\n".encode(encoding))
    Path("pyproject.toml").write_bytes('[project]\r\ndependencies = ["Sci-Kit.x>=1", "c"]'.encode(encoding))
    assert lines("r.txt") == ["a==1   --hash=sha256:00", "b"]
    assert lines("pyproject.toml") == ["Sci-Kit.x>=1", "c"]
    assert summary("pyproject.toml")["pinned"] == ["sci_kit_x"]


def test_what_the_lines_name_is_shipped_and_they_lead_to_the_copies():
    wheel = make_wheel("job/deps/wheels", "a", "1").name
    make_project("job/lib", "b", "1")
    Path("job/lib/.git").mkdir()
    Path("job/lib/.git/HEAD").touch()
    Path("job/deps/wheels/notes.md").touch()
    Path("job/deps/pins.txt").write_text("c<2")
    Path("job/deps/more.txt").write_text("--no-index -f wheels\n-c pins.txt\n-e ./lib[gpu]")
    pip = ["-r deps/more.txt", f"a @ deps/wheels/{wheel}; os_name == 'posix'", "d @ https://host/d.whl"]
    assert lines(pip, working_dir="job") == [
        "--no-index",
        "--find-links ./local/0",
        "--constraint constraints-1.txt",
        "./local/1[gpu]",
        f"a @ ./local/2/{wheel} ; os_name == 'posix'",
        "d @ https://host/d.whl",
    ]
    assert sorted(name for name in shipped(pip, working_dir="job") if name.startswith("local")) == [
        f"local/0/{wheel}",
        "local/1/b-1-py3-none-any.whl",
        "local/1/backend.py",
        "local/1/pyproject.toml",
        f"local/2/{wheel}",
    ]


def test_the_digest_follows_the_content_and_not_the_place():
    for folder, source in [("one", ""), ("two", ""), ("changed", "x = 1")]:
        make_wheel(f"{folder}/wheels", "a", "1", source)
        Path(folder, "train.py").write_text(folder)
    one, two, changed = (summary(["-f wheels", "a"], working_dir=n) for n in ("one", "two", "changed"))
    assert one["digest"] == two["digest"] != changed["digest"]


def test_an_absolute_path_is_left_to_the_nodes_only_if_it_cannot_be_shipped(tmp_path, monkeypatch):
    make_wheel("wheels", "a", "1")
    pip = [f"-f {tmp_path}/wheels", f"-f {tmp_path}/missing"]
    assert lines(pip) == ["--find-links ./local/0", f"--find-links {tmp_path}/missing"]
    monkeypatch.setattr("trialyard.model.limits.SHIPPED_BYTES", 10)
    assert summary(pip)["on_nodes"] == [f"{tmp_path}/wheels", f"{tmp_path}/missing"]
    with pytest.raises(ty.InvalidRequestError, match=r"wheels, which is too large.*absolute path"):
        shipped(["-f wheels"])


@pytest.mark.parametrize(
    ("pip", "content", "message"),
    [
        (3, b"", "must be a list such as"),
        ([3], b"", "takes requirements such as"),
        ({"packages": [], "pip_version": "==1"}, b"", "takes only 'packages', but it has 'pip_version'"),
        ("numpy", b"", "or a list such as"),
        (["wheels/a.whl"], b"", "names wheels/a.whl, but there is nothing at"),
        (["--find-links"], b"", "needs a value"),
        (
            ["-i https://me:hunter2@host --upgrade"],
            b"",
            "'-i https://****@host --upgrade', but --upgrade is no",
        ),
        ("r.txt", b"-r r.txt", "leads back to it"),
        ("r.txt", b"# caf\xe9", "is not UTF-8"),
        ("pyproject.toml", b"[project", "is not a valid pyproject.toml"),
        ("pyproject.toml", b"[tool.poetry.dependencies]", "no list of dependencies under [project]"),
        (
            "pyproject.toml",
            b"project.dependencies = ['a']\ntool.uv.sources.a.path = '..'",
            "takes a from a path",
        ),
    ],
)
def test_a_mistake_is_named(pip, content, message):
    if content:
        Path(pip).write_bytes(content)
    with pytest.raises(ty.InvalidRequestError, match=re.escape(message)):
        shipped(pip)
