"""The manual's snippets run as they are written, and its links lead somewhere."""

import os
import re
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


@pytest.mark.slow
def test_the_readmes_commands_run(tmp_path):
    (commands,) = [each for each in snippets("README.md", "sh") if "trialyard start" in each]
    env = {"TRIALYARD_HOME": str(tmp_path), "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    # The default ports may be in use on this machine, so they are taken in a namespace.
    script = f"ip link set lo up; trap 'trialyard stop' EXIT\n{commands}"
    command = ["unshare", "--net", "--map-root-user", "sh", "-ec", script]
    shown = subprocess.run(
        command, env=os.environ | env, check=True, stdout=subprocess.PIPE, text=True
    ).stdout
    assert "Dashboard:" in shown and "No jobs." in shown and "Stopped head." in shown


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", path.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
