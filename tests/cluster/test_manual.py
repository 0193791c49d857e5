"""The manual's snippets run as they are written, and its links lead somewhere."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def snippets(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", (ROOT / page).read_text())


@pytest.mark.slow
@pytest.mark.parametrize(
    "source",
    [
        pytest.param(source, id=f"{page}-{number}")
        for page in (
            "README.md",
            "docs/sweeps.md",
            "docs/jobs.md",
            "docs/code-and-files.md",
            "docs/requests.md",
        )
        for number, source in enumerate(snippets(page, "python"))
    ],
)
def test_a_python_snippet_runs(cluster, drivers, source):
    assert "failed" not in drivers.start(cluster.env, source).finish()


def output_of(commands, home):
    env = {"TRIALYARD_HOME": str(home), "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    # The default ports may be in use on this machine, so they are taken in a namespace.
    script = f"ip link set lo up; trap 'trialyard stop' EXIT\n{commands}"
    command = ["unshare", "--net", "--map-root-user", "sh", "-ec", script]
    return subprocess.check_output(command, env=os.environ | env, cwd=home, text=True)


@pytest.mark.slow
def test_the_readmes_commands_run(tmp_path):
    (commands,) = [each for each in snippets("README.md", "sh") if "trialyard start" in each]
    shown = output_of(commands, tmp_path)
    assert "Dashboard:" in shown and "No jobs." in shown and "Stopped head." in shown


@pytest.mark.slow
def test_the_upgrade_of_a_head_with_the_first_format_goes_as_the_manual_says(tmp_path):
    upgrading = (ROOT / "docs/clusters.md").read_text().partition("## Upgrading")[2]
    (tmp_path / "nodes").mkdir()
    (tmp_path / "token").write_text("the-old-token")
    (tmp_path / "cluster.yaml").write_text("queues:\n  research: {guarantee: {GPU: 4}}\n")
    shutil.copy(ROOT / "tests/fixtures/manager-1-busy.db", tmp_path / "manager.db")

    commands = re.search(r"(?s)```sh\n(.*?)```", upgrading)[1]
    shown = output_of(f"{commands}TRIALYARD_TOKEN=the-old-token trialyard status", tmp_path)

    assert len(re.findall(r"(?m)^job-\d+ .* attached +- +-$", shown)) == 8
    assert re.search(r"(?m)^[0-9a-f]{64}$", shown)
    assert "research" in shown and "No jobs." in shown and "worker" not in shown


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", path.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
