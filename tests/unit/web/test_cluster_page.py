"""The cluster's page in a browser, against a real manager whose agents and drivers are stand-ins."""

import time

import pytest

from support.browser import chromium, cut_off, element, emulate, shows, texts
from support.cluster import wait_until
from support.manager import LiveManager
from trialyard.rpc import manager_pb2 as pb
from trialyard.scheduler import job_table

pytestmark = pytest.mark.slow


def finish(live, driver, name, **progress):
    driver.send(outcome="finished", progress=pb.Progress(**progress))
    wait_until(lambda: live.client.job(name).state == "finished", f"{name} to end")


def test_a_node_shows_its_custom_resources_with_their_holders_and_its_devices(live, browser):
    agent = live.node("a", cpu=4, gpu=2, memory="300MiB", license=2, model="Tesla T4")
    agent.stream.send(pb.AgentReport(findings=pb.Findings(gpu_problems={"1": "has fallen off the bus"})))
    live.job("solver", {"cpu": 1, "license": 1, "memory": "100MiB"})
    browser.get(live.url)
    (card,) = shows(browser, ".node", "held by solver (1)")
    assert "license1 / 2" in card and "RAM100 / 300 MiB" in card and "Tesla T4 (15 GiB)" in card
    shows(browser, ".node .problem", "GPU 1 has fallen off the bus")
    shows(browser, "#totals section", "1 / 2 license reserved")
    element(browser, "#filter").send_keys("h100")
    browser.refresh()
    shows(browser, "#nodes", "No node to show")


def test_the_bare_address_opens_after_the_browser_is_started_again(live, tmp_path):
    with chromium(tmp_path / "profile") as first:
        first.get(live.root)
        shows(first, "main", "This page needs a key")
        first.get(live.url)
        shows(first, "#link", "live")
        assert "token" not in first.current_url
    with chromium(tmp_path / "profile") as second:
        second.get(live.root)
        shows(second, "#session", "read-only")


def test_a_queue_with_no_guarantee_has_borrowed_all_that_it_holds(live, browser):
    live.node("a", cpu=8, gpu=4)
    live.job("guest", {"cpu": 1, "gpu": 1})
    live.job("owner", {"cpu": 1, "gpu": 1}, trials=3, queue="research")
    browser.get(live.url)
    shows(browser, ".queue", "defaultCPU1 borrowed1GPU1 borrowed1")
    shows(browser, ".queue", "CPU3GPU2 borrowed · guarantee 1")


def test_ended_jobs_are_in_the_order_of_their_ends_with_their_counts_also_after_a_restart(
    tmp_path, browser, monkeypatch
):
    monkeypatch.setattr(job_table, "HISTORY", 11)
    newest_first = ["long", *(f"short {n}" for n in range(12, 0, -1))]
    with LiveManager(tmp_path) as first:
        first.node("a", cpu=4)
        long = first.job("long")
        for name in reversed(newest_first[1:]):
            finish(first, first.job(name), name, total=3, done=3, failed=3)
        finish(first, long, "long", total=9, done=9, failed=2, metric="loss", best=0.25)
        browser.get(first.url)
        assert shows(browser, "#jobs .job b") == newest_first[:10]
    shows(browser, "#link", "The manager does not answer. This is how things stood at")

    with LiveManager(tmp_path, dashboard_port=int(first.root.split(":")[2][:-1])):
        shows(browser, "#link", "live")
        browser.refresh()
        assert shows(browser, "#jobs .job b") == newest_first[:10]
        rows = texts(browser, "#jobs .job", "textContent")
        assert "finished, with failures" in rows[0] and "9 / 9 · 2 failed0.25 loss" in rows[0]
        assert "all trials failed" in rows[1]
        element(browser, "#past")
        assert shows(browser, "#past-jobs .job b") == newest_first
        assert "3 / 3 · 3 failed" in texts(browser, "#past-jobs .job", "textContent")[-1]
        element(browser, "#past input").send_keys("SHORT 1")
        wait_until(
            lambda: texts(browser, "#past-jobs .job b") == ["short 12", "short 11", "short 10", "short 1"],
            "the search",
        )
        element(browser, "#usage select").send_keys("by job")
        shows(browser, "#usage-table a", "long")


def test_a_frozen_manager_is_not_called_live_while_its_answer_is_awaited(live, browser):
    browser.get(live.url)
    shows(browser, "#link", "live")
    with live.frozen():
        began = time.monotonic()
        shows(browser, "#link", "does not answer")
        # No measure of speed: the request itself is given up only after 30 s.
        assert time.monotonic() - began < 15
    shows(browser, "#link", "live")


def test_a_long_name_hides_no_id_and_the_page_fits_a_phone_in_the_dark(live, browser):
    assert not live.node("n" * 60, cpu=2, gpu=2, labels={"zone": "z" * 60}).error
    live.job("w" * 128, {"gpu": 1}, trials=2).send(
        progress=pb.Progress(total=2, metric="m" * 60, best=0.5, best_is_unfinished=True)
    )
    browser.get(live.url)
    shows(browser, ".job .best", "still running")
    is_visible = """
        const id = document.querySelector(".job .name small"), box = id.getBoundingClientRect();
        return document.elementFromPoint(box.right - 2, box.top + box.height / 2) === id;
    """
    for width in (1280, 390):
        emulate(browser, width, 900, "dark")
        element(browser, ".job .name small", "job-1")
        assert browser.execute_script(is_visible) and cut_off(browser, width) == []
    assert browser.execute_script(
        "const box = document.querySelector('#job-list'); return box.scrollWidth <= box.clientWidth"
    )
    assert browser.execute_script("return getComputedStyle(document.body).color") == "rgb(228, 232, 238)"
    loaded = browser.execute_script(
        "return performance.getEntriesByType('resource').map((each) => each.name)"
    )
    assert loaded and all(name.startswith(live.root) for name in loaded)
