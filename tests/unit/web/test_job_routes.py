"""Who may read and change a job through the dashboard, with a real manager and a stored experiment."""

import json
import os
from contextlib import closing

import pytest

from support.cluster import wait_until
from support.manager import TOKEN, LiveManager, fetch
from support.stored import stored
from trialyard.client.job_stream import JobStream
from trialyard.manager.dashboard import access, app
from trialyard.manager.dashboard.access import Right
from trialyard.model.options import resolve_options
from trialyard.model.specs import JobSpec
from trialyard.rpc.client import Client
from trialyard.summary.files import PART_BYTES
from trialyard.summary.process import QueryProcess
from trialyard.text import OUTPUT_FOLLOWS

PRINTED = "a secret that was printed"
JSON = {"Content-Type": "application/json"}
LARGE = "0123456789" * (PART_BYTES // 4)


@pytest.fixture(scope="module")
def live(tmp_path_factory):
    """Its job-1 is ada's."""
    folder = tmp_path_factory.mktemp("manager")
    path = stored(
        folder, [({"x": 1}, [{"loss": 1}], f"The command exited with status 3.{OUTPUT_FOLLOWS}{PRINTED}")]
    )
    (files := path / "trial-00000" / "files").mkdir(parents=True)
    for name in ("output.log", "page.html", os.fsdecode(b'odd "\xff\r\n.txt')):
        (files / name).write_text(PRINTED)
    (files / "large").write_text(LARGE)
    (files / "out").symlink_to(folder / "manager.db")
    (files / "beside").symlink_to(path / "experiment.db")
    with LiveManager(folder) as started:
        started.node("head", is_head=True)
        started.tokens = {name: started.client.add_user(name) for name in ("ada", "ben")} | {"admin": TOKEN}
        started.keys = {}
        for name, token in started.tokens.items():
            with Client(started.address, token) as client:
                started.keys[name] = client.cluster().dashboard_url.partition("=")[2]
        started.client.speak_for("ada")
        started.job("sweep", spec={"path": str(path), "driver_node": "ray-head"})
        yield started


def get(live, path, secret=TOKEN):
    return fetch(live.root + path.lstrip("/"), Authorization=f"Bearer {secret}")


def post(live, path, body=None, **headers):
    return fetch(live.root + path.lstrip("/"), "POST", json.dumps(body or {}).encode(), **JSON | headers)


def signed_in(live, who):
    return post(live, "api/sign-in", {"token": f" {live.tokens[who]}\n"})[1]["Set-Cookie"].partition(";")[0]


def routes(live):
    with closing(QueryProcess()) as queries:
        table = app.routes(live.manager, None, access.Sessions(live.manager.users), queries)
    names = {"job": "job-1", "name": "job-1", "trial": "trial-00000"}
    return [
        (method, path.format(**names), right) for method, path, right, _ in table if "unknown" not in path
    ]


def test_each_route_lets_in_only_those_with_its_right(live):
    viewers = {
        "nobody": ({}, Right.NONE),
        "ben's link": ({"Authorization": f"Bearer {live.keys['ben']}"}, Right.VIEW),
        "ben": ({"Cookie": signed_in(live, "ben")}, Right.VIEW),
        "ada's link": ({"Authorization": f"Bearer {live.keys['ada']}"}, Right.RESULTS),
        "the cluster's link": ({"Authorization": f"Bearer {live.keys['admin']}"}, Right.RESULTS),
        "ada": ({"Cookie": signed_in(live, "ada")}, Right.OWN),
        "the cluster's token": ({"Cookie": signed_in(live, "admin")}, Right.OWN),
    }
    for method, path, right in routes(live):
        is_change = method == "POST" and "sign" not in path
        assert (right == Right.OWN) == (is_change or path.endswith(("log", "file", "files"))), path
        for who, (headers, has) in viewers.items():
            if has.value < right.value:
                answer = (
                    post(live, path, **headers)
                    if method == "POST"
                    else fetch(live.root + path[1:], **headers)
                )
                assert answer[0] == (401 if who == "nobody" else 403), (path, who)
            elif method == "GET":
                status, _, text = fetch(f"{live.root}{path[1:]}?trials=0&name=files/page.html", **headers)
                assert status == 200 and (has == Right.OWN or PRINTED not in text), (path, who)
    assert live.client.job("job-1").state in ("running", "waiting")


def test_the_output_in_a_commands_error_is_for_those_who_have_signed_in(live):
    for path in ("api/jobs/job-1/sweep", "api/jobs/job-1/trials/0"):
        assert PRINTED in get(live, path)[2]
        assert "exited with status 3. Sign in" in get(live, path, live.keys["admin"])[2]


def test_a_token_in_a_link_only_reads(live):
    assert fetch(f"{live.root}api/jobs/job-1/log?token={TOKEN}")[0] == 403
    assert post(live, f"api/jobs/job-1/cancel?token={TOKEN}")[0] == 403


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "same-site"},
        {"Content-Type": "text/plain"},
    ],
)
def test_another_sites_page_changes_nothing_and_signs_nobody_in(live, headers):
    assert post(live, "api/jobs/job-1/cancel", Cookie=signed_in(live, "ada"), **headers)[0] == 403
    assert post(live, "api/sign-in", {"token": TOKEN}, **headers)[0] == 403
    assert "Access-Control-Allow-Origin" not in fetch(f"{live.root}api/jobs/job-1/cancel", "OPTIONS")[1]


def test_a_session_holds_no_token_and_ends_with_its_time_or_its_user(live, monkeypatch):
    live.tokens["cy"] = live.client.add_user("cy")
    cookie = signed_in(live, "cy")
    assert live.tokens["cy"] not in cookie
    assert json.loads(fetch(f"{live.root}api/session", Cookie=cookie)[2]) == {
        "name": "cy",
        "is_signed_in": True,
    }
    name, key, rest = cookie.partition("=")[0], *cookie.partition("=")[2].split(".", 1)
    assert fetch(live.root, Cookie=f"{name}={live.keys['admin']}.{rest}")[0] == 401
    live.client.remove_user("cy")
    assert fetch(live.root, Cookie=cookie)[0] == 401
    monkeypatch.setattr(access, "SESSION_SECONDS", -1)
    assert fetch(live.root, Cookie=signed_in(live, "ada"))[0] == 401
    assert "key of a link" in post(live, "api/sign-in", {"token": live.keys["ada"]})[2]
    assert "refused" in post(live, "api/sign-in", {"token": key})[2]


def test_files_are_whole_downloads_and_nothing_outside_their_trial_is_served(live):
    trial = "api/jobs/job-1/trials/0"
    listed = {each["name"]: each for each in json.loads(get(live, f"{trial}/files")[2])["files"]}
    assert listed["files/out"]["bytes"] is None and len(listed) == 6
    for name, expected in {"page.html": PRINTED, 'odd "\\udcff\\r\\n.txt': PRINTED, "large": LARGE}.items():
        status, headers, text = get(live, f"{trial}/file?name={listed[f'files/{name}']['quoted']}")
        assert (status, text, headers["Content-Type"]) == (200, expected, "application/octet-stream")
        assert headers["Content-Disposition"].startswith("attachment;")
    for name in ("files/out", "files/beside", "../experiment.db", "/etc/hostname", "files", "missing", ""):
        assert get(live, f"{trial}/file?name={name}")[0] in (400, 409), name


@pytest.mark.parametrize(
    ("path", "words"),
    [
        ("api/jobs/job-9", "There is no job"),
        ("api/jobs/job-1/trials/7", "has no trial-00007"),
        ("api/jobs/job-1/trials/x", "whole number"),
        ("api/jobs/job-1/curves?trials=" + "1," * 100 + "1", "too many"),
        ("api/usage?by=colour", "Usage is given by"),
    ],
)
def test_a_mistake_in_an_address_is_named(live, path, words):
    status, _, text = get(live, path)
    assert status in (400, 409) and words in text


def test_a_priority_is_checked_as_at_submit(live):
    cookie, path = signed_in(live, "ada"), "api/jobs/job-1/priority"
    assert post(live, path, {"priority": 7}, Cookie=cookie)[0] == 200
    for wrong in ("high", 1.5, None, "1,queue=other"):
        assert post(live, path, {"priority": wrong}, Cookie=cookie)[0] == 400, wrong
    assert live.client.job("job-1").spec.options.priority == 7


def test_a_driver_on_another_machine_answers_itself_and_leaves_word_of_its_experiment(live, tmp_path):
    live.node("far", ip="198.51.100.2")
    path = stored(tmp_path, [({"x": 5}, [{"loss": 2}])])
    (path / "trial-00000").mkdir()
    (path / "trial-00000" / "large").write_text(LARGE)
    spec = JobSpec("far", "far", resolve_options({}), driver_node="ray-far", path=str(path))
    stream = JobStream(live.client, spec, lambda _: None, path)
    wait_until(lambda: get(live, "api/jobs/far")[0] == 200, "its job")
    assert not live.client.job("far").on_head

    assert json.loads(get(live, "api/jobs/far/sweep")[2])["first_config"] == {"x": 5}
    assert get(live, "api/jobs/far/trials/0/file?name=large")[2] == LARGE
    assert "has no trial-00003" in get(live, "api/jobs/far/trials/3")[2]
    stream.finish("finished")
    status, _, text = get(live, "api/jobs/far/sweep?since=earlier")
    assert status == 409 and "has gone" in text and f"{path} on node far" in text
