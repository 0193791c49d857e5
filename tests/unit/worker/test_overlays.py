"""A job's own packages on a node, built by the real uv from wheels that the tests make."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path

import pytest

from support.cluster import wait_until
from support.wheels import OFFLINE, make_project, make_wheel
from trialyard.client.requirements import package_entries
from trialyard.libraries import installed_versions
from trialyard.model.runtime_env import checked_runtime_env
from trialyard.worker import overlay_cache
from trialyard.worker.installer_settings import installer_settings
from trialyard.worker.overlay import InstallError, hold_overlay
from trialyard.worker.overlay_cache import OverlayCache


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("UV_OFFLINE", "1")


def build(pip, **env_vars):
    for name, content in package_entries(checked_runtime_env({"pip": pip}), Path("results")).items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content.read_bytes() if isinstance(content, Path) else content)
    return hold_overlay(Path("job-packages"), Path("cache"), "n1", os.environ | env_vars, env_vars)


def run(overlay, program, *arguments):
    return subprocess.check_output([Path(overlay.python).with_name(program), *arguments], text=True).strip()


def test_only_what_the_node_lacks_is_installed_and_the_jobs_version_wins():
    make_wheel("wheels", "tinylib", "1", requires=["numpy>=1", "ray", "pluggy<0.2"])
    make_wheel("wheels", "numpy", "99")
    make_wheel("wheels", "pluggy", "0.1")
    overlay = build([*OFFLINE, "tinylib", f"click=={metadata.version('click')}"])
    assert installed_versions([overlay.site_packages]) == {"tinylib": "1", "pluggy": "0.1"}
    assert overlay.chosen == ["click", "pluggy", "tinylib"]
    shown = run(overlay, "python", "-c", "import click, pluggy; print(pluggy.__version__)")
    assert (shown, run(overlay, "tinylib-version")) == ("0.1", "1")
    assert any(each.startswith("pytest") and each.endswith("the job has 0.1") for each in overlay.conflicts)
    # The node's own programs run over the overlay too, so its pytest meets this pluggy.
    assert f"{overlay.site_packages}/pluggy" in subprocess.getoutput(
        f"{Path(overlay.python).parent}/pytest -V"
    )


def test_an_overlay_is_built_again_only_when_a_wheel_has_changed():
    pip = ["--no-index", str(make_wheel("wheels", "tinylib", "1", "x = 1"))]
    first = build(pip)
    Path(first.site_packages, "kept").touch()
    assert Path(build(pip).site_packages, "kept").exists()
    make_wheel("wheels", "tinylib", "1", "x = 2")
    both = [run(each, "python", "-c", "import tinylib; print(tinylib.x)") for each in (first, build(pip))]
    assert both == ["1", "2"]


@pytest.mark.slow
def test_a_pyproject_installs_from_the_index_of_pip_conf_and_beats_the_nodes_pythonpath(
    tmp_path, monkeypatch
):
    wheel = make_wheel("index/tinylib", "tinylib", "2")
    Path("index/tinylib/index.html").write_text(f'<a href="{wheel.name}">{wheel.name}</a>')
    Path("pip.conf").write_text(f"[global]\nindex-url = {(tmp_path / 'index').as_uri()}\n")
    Path("pyproject.toml").write_text(
        "[project]\nname = 'p'\ndynamic = ['version']\ndependencies = ['tinylib>1']\n"
        "[tool.uv]\npackage = false"
    )
    Path("site/tinylib-1.dist-info").mkdir(parents=True)
    Path("site/tinylib.py").write_text("def main(): print(1)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=os.pathsep)
    monkeypatch.setenv("PIP_CONFIG_FILE", str(tmp_path / "pip.conf"))
    assert run(build("pyproject.toml"), "tinylib-version") == "2"


@pytest.mark.parametrize("requirement", ["ray==1.0", "wheels/trialyard-{}-py3-none-any.whl"])
def test_ray_and_trialyard_are_never_replaced(requirement):
    make_wheel("wheels", "ray", "1.0")
    make_wheel("wheels", "trialyard", version := metadata.version("trialyard"))
    with pytest.raises(InstallError, match=r"on n1: they would replace the node's (ray|trialyard) \d"):
        build([*OFFLINE, requirement.format(version)])


@pytest.mark.slow
def test_a_version_that_ray_cannot_import_fails_the_build():
    make_wheel("wheels", "msgpack", "0.1", "raise ImportError('too old')")
    with pytest.raises(InstallError, match=r"(?s)that Ray or trialyard needs.*msgpack.*too old"):
        build([*OFFLINE, "msgpack==0.1"])


def test_the_installers_message_shows_no_secret():
    fails = "raise SystemExit(f'no compiler for {os.environ[\"LICENCE\"]} at https://me:hunter3@host/x')"
    make_project("lib", "tinylib", "1", fails)
    with pytest.raises(InstallError) as raised:
        build(["--no-index", "./lib"], LICENCE="hunter2")
    assert "no compiler for ${LICENCE} at https://****@host/x" in str(raised.value)
    assert "hunter" not in str(raised.value) and not os.listdir("cache/built")


@pytest.mark.parametrize(
    ("password", "sent"), [("p@ss/w#rd?", "p%40ss%2Fw%23rd%3F"), ("p%40ss", "p%40ss"), ("a b", "a%20b")]
)
def test_a_password_from_a_variable_cannot_end_the_host_of_its_url(password, sent):
    given = {"PASSWORD": password, "PLACE": "host/simple"}
    _, variables = installer_settings(["--index-url https://me:${PASSWORD}@${PLACE}"], given)
    assert variables["UV_DEFAULT_INDEX"] == f"https://me:{sent}@host/simple"


def test_a_variable_before_a_git_ref_is_no_password():
    given = {"REPO": "host/org/x.git", "TOKEN": "a/b"}
    lines, _ = installer_settings(["x @ git+https://${REPO}@v1", "git+https://me:${TOKEN}@${REPO}@v1"], given)
    assert lines[:2] == ["x @ git+https://host/org/x.git@v1", "git+https://me:a%2Fb@host/org/x.git@v1"]


@pytest.mark.parametrize("credentials", ["me:${SECRET}", "${SECRET}"])
@pytest.mark.parametrize(
    "pip", [["-r more.txt"], ["-c more.txt", "tinylib"]], ids=["required", "constraints"]
)
def test_no_part_of_a_password_that_would_break_its_url_is_shown(pip, credentials):
    Path("more.txt").write_text(f"tinylib @ https://{credentials}@index.invalid/tinylib-1-py3-none-any.whl")
    with pytest.raises(InstallError, match="uv said") as raised:
        build(pip, SECRET="p@HunterA/hunterB")
    assert "hunter" not in str(raised.value).lower()


def test_a_variable_that_the_job_lacks_is_named_when_its_build_fails():
    with pytest.raises(InstallError, match=r"use \$\{ONLY_IN_A_SHELL\}, which the job does not have"):
        build(["--index-url https://me:${ONLY_IN_A_SHELL}@index.invalid", "tinylib"])


def test_the_jobs_options_beat_the_nodes_and_pips_variables_beat_its_file():
    Path("pip.conf").write_text(
        "[global]\nindex_url = https://file\nextra-index-url =\n https://more\n file:///missing\n"
        "[install]\ntrusted-host = more\ntimeout = 7.5"
    )
    node = {"PIP_CONFIG_FILE": "pip.conf", "PIP_INDEX_URL": "https://variable", "UV_SYSTEM_PYTHON": "1"}
    lines, variables = installer_settings(["a"], node)
    assert lines[:3] == ["a", "--index-url https://variable", "--extra-index-url https://more"]
    assert (variables["UV_INSECURE_HOST"], variables["UV_HTTP_TIMEOUT"]) == ("more", "7")
    assert "missing" not in str(lines) and "UV_SYSTEM_PYTHON" not in variables
    node |= {"UV_INDEX_URL": "https://uv", "KEY": "k"}
    lines, variables = installer_settings(["--index-url https://${KEY}@job"], node)
    assert variables["UV_DEFAULT_INDEX"] == "https://k@job" and "UV_INDEX_URL" not in variables
    assert "https://variable" not in str(lines)
    assert "https" not in str(installer_settings(["--no-index"], node).lines)


def hold_in_another_process(key, building="{}"):
    source = f"""
import time
from pathlib import Path
from trialyard.worker.overlay_cache import OverlayCache
OverlayCache(Path("cache")).hold({key!r}, lambda site: {building})
"""
    return subprocess.Popen([sys.executable, "-c", source])


def test_slots_that_start_together_build_once():
    builds = []

    def slow_build(site):
        builds.append(site)
        assert hold_in_another_process("other").wait() == 0
        return {"number": len(builds)}

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: OverlayCache(Path("cache")).hold("key", slow_build), range(4)))
    assert results == [{"number": 1}] * 4


def test_a_build_that_was_killed_is_done_again_from_nothing():
    killed = hold_in_another_process("key", "(site.folder / 'half').touch() or time.sleep(300)")
    wait_until(Path("cache/built/key/overlay/half").exists, "the build to begin")
    killed.kill()
    killed.wait()
    found = OverlayCache(Path("cache")).hold("key", lambda site: {"files": os.listdir(site.folder)})
    assert found == {"files": []}


@pytest.mark.parametrize(("bound", "value"), [("UNUSED_OVERLAYS", 1), ("UNUSED_BYTES", 15)])
def test_the_least_recently_used_overlays_go_but_never_one_in_use(monkeypatch, bound, value):
    def fill(site):
        site.downloads.mkdir(exist_ok=True)
        return {"bytes": (site.downloads / "wheel").write_bytes(bytes(10))}

    OverlayCache(Path("cache")).hold("in-use", fill)
    for key in ("used-again", "old", "used-again"):
        assert hold_in_another_process(key, "{'': (site.folder / 'f').write_bytes(bytes(10))}").wait() == 0
    assert Path("cache/uv/wheel").exists()
    monkeypatch.setattr(overlay_cache, bound, value)
    monkeypatch.setattr(overlay_cache, "UNUSED_DOWNLOAD_BYTES", 5)
    OverlayCache(Path("cache")).hold("new", fill)
    assert sorted(os.listdir("cache/built")) == ["in-use", "new", "used-again"]
    assert not Path("cache/uv").exists()
