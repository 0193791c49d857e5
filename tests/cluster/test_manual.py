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
        for page in ("README.md", "docs/jobs.md", "docs/requests.md")
        for number, source in enumerate(snippets(page, "python"))
    ],
)
def test_a_python_snippet_runs(cluster, drivers, source):
    assert "failed" not in drivers.start(cluster.env, source).finish()


def output_of(commands, home):
    env = {"TRIALYARD_HOME": str(home), "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    # The default ports may be in use on this machine, so they are taken in a namespace.
    script = f"ip link set lo up; trap 'trialyard stop' EXIT\n{commands}"
    command = ["unshare", "--net", "--map-root-user", "bash", "-ec", script]
    return subprocess.check_output(command, env=os.environ | env, cwd=home, text=True)


@pytest.mark.slow
def test_the_readmes_commands_run(tmp_path):
    (commands,) = [each for each in snippets("README.md", "sh") if "trialyard start" in each]
    shown = output_of(commands, tmp_path)
    assert "Dashboard:" in shown and "No jobs." in shown and "Stopped head." in shown


HOSTS = """
set -o pipefail
for ip in 10.0.0.5 10.0.0.6; do ip address add $ip/32 dev lo; done
top=$PWD
on() { export TRIALYARD_HOME=$top/homes/$1; unset TRIALYARD_TOKEN; }
trap 'for host in worker head; do on $host; trialyard stop || true; done' EXIT
"""
"""A head, a worker and a laptop, which are each a `TRIALYARD_HOME`. `on HOST` goes to one."""
ADMINS_CLUSTER = """
on head
trialyard start --head --node-ip-address 10.0.0.5 --num-cpus 2
trialyard user add ada >user-token
"""


def followed(page, folder, before=""):
    """Writes the files of a path, runs its commands on the hosts that they name, and returns their output."""
    for text in snippets(page, "(?:python|yaml)"):
        (folder / text.split()[1]).write_text(text)
    steps = [HOSTS, before]
    for text in snippets(page, "sh"):
        hosts = {"# On the head": "head", "# On each other host": "worker"}
        host = next((name for start, name in hosts.items() if text.startswith(start)), "laptop")
        text = re.sub(r"(user add \w+) +#", r"\1 >user-token #", text)
        # What the reader would paste comes from standard input.
        pasted = "homes/head/token" if host == "worker" else "user-token" if "paste" in text else os.devnull
        steps.append(f"on {host}\n{{\n{text}}} < <(cat {pasted}; echo)")
    (folder / ".trialyardignore").write_text("homes/\nuser-token\n")
    return output_of("\n".join(steps), folder)


@pytest.mark.slow
def test_the_admins_path_leads_to_a_cluster_that_a_user_can_run_on(tmp_path):
    shown = followed("docs/for-admins.md", tmp_path)
    assert re.search(r"(?m)^worker-1 +alive", shown) and "\nit works\n" in shown
    assert re.search(r"(?m)^ada +\d", shown), "the user's hours"


@pytest.mark.slow
def test_the_researchers_path_leads_to_the_best_checkpoint_of_a_submitted_sweep(tmp_path):
    shown = followed("docs/for-researchers.md", tmp_path, ADMINS_CLUSTER)
    assert shown.count("6 completed") >= 2 and (tmp_path / "report.html").exists()
    assert Path(re.search(r"(?m)^/.*/best-run/trial-.*", shown)[0], "epoch").read_text() == "5"


@pytest.mark.slow
def test_the_path_for_tune_users_leads_to_tunes_folder_from_the_head(tmp_path):
    shown = followed("docs/for-tune-users.md", tmp_path, ADMINS_CLUSTER)
    assert "4 completed" in shown
    assert len(list(tmp_path.glob("fetched/script/results/*/*/result.json"))) == 4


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


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"\]\((docs/[\w-]+\.md)\)", PAGES[0].read_text().partition("## The manual")[2]))
    assert listed == {str(page.relative_to(ROOT)) for page in PAGES[1:]}


def test_the_source_files_that_the_architecture_names_exist():
    named = re.findall(r"`(\w+/[\w/]+\.py)`", (ROOT / "docs/architecture.md").read_text())
    tops = [ROOT, ROOT / "runtime/trialyard"]
    assert [name for name in named if not any((top / name).exists() for top in tops)] == []
