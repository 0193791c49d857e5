import hmac
import re
import socket

import pytest

from support.cluster import wait_until
from support.manager import TOKEN, LiveManager, fetch
from trialyard.manager.dashboard import access, app
from trialyard.rpc.access import AccessError
from trialyard.rpc.client import Client

KEY = hmac.new(TOKEN.encode(), b"trialyard dashboard", "sha256").hexdigest()[:32]
"""Links that people have saved hold it, so how it is made must not change."""
PATHS = ["", "state", "metrics"]


@pytest.fixture(scope="module")
def live(tmp_path_factory):
    with LiveManager(tmp_path_factory.mktemp("manager")) as started:
        started.node("secret-node")
        yield started


def test_the_link_holds_a_key_that_cannot_run_code(live):
    assert live.url == f"{live.root}?token={KEY}"
    assert TOKEN not in live.url
    with Client(live.address, KEY) as client, pytest.raises(AccessError):
        client.status()


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("secret", [KEY, TOKEN])
def test_the_key_and_the_token_both_open_it_in_a_link_or_a_header(live, path, secret):
    assert fetch(f"{live.root}{path}?token={secret}")[0] == 200
    assert fetch(f"{live.root}{path}", Authorization=f"Bearer {secret}")[0] == 200


@pytest.mark.parametrize("path", [*PATHS, "nothing-here"])
@pytest.mark.parametrize("query", ["", "?token=", "?token=wrong", f"?token={KEY[:-1]}", "?token=%ff%C3%A9"])
def test_without_them_it_shows_nothing(live, path, query):
    status, headers, text = fetch(f"{live.root}{path}{query}")
    assert (status, headers["Set-Cookie"]) == (401, None)
    assert text == access.REFUSAL


def test_the_cookie_holds_the_key_even_if_the_link_held_the_token(live):
    cookie, *flags = fetch(f"{live.root}?token={TOKEN}")[1]["Set-Cookie"].split("; ")
    assert cookie.endswith(f"={KEY}") and "HttpOnly" in flags
    status, _, text = fetch(f"{live.root}state", Cookie=f'odd[name]={{"a": 1}}; {cookie}')
    assert status == 200 and "secret-node" in text
    assert fetch(f"{live.root}state", Cookie=f"{cookie}0")[0] == 401
    assert fetch(f"{live.root}state?token=wrong", Cookie=cookie)[0] == 401


@pytest.mark.parametrize("method", ["POST", "PUT", "DELETE"])
def test_the_link_only_reads(live, method):
    assert fetch(live.url, method)[0] == 405


def test_it_serves_no_files(live):
    assert fetch(f"{live.root}../manager.db?token={KEY}")[0] == 404


def test_the_page_may_load_nothing_from_outside(live):
    policy = re.search(r'"Content-Security-Policy" content="(.*?)"', fetch(live.url)[2])[1]
    assert policy.startswith("default-src &#39;none&#39;") and "http" not in policy and "*" not in policy


def test_connections_beyond_the_limit_are_closed_and_places_come_back(live, monkeypatch):
    monkeypatch.setattr(app, "CONNECTIONS", 20)
    address = ("127.0.0.1", int(live.root.split(":")[2].strip("/")))
    silent = [socket.create_connection(address) for _ in range(app.CONNECTIONS)]
    with pytest.raises(OSError):
        fetch(live.url)
    assert live.client.status().nodes
    for each in silent:
        each.close()

    def answers():
        try:
            return fetch(live.url)[0] == 200
        except OSError:
            return False

    wait_until(answers, "the dashboard to answer again")
