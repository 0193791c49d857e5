import socket

import pytest

import trialyard as ty
from support.browser import HOSTILE, chromium, complaints, texts
from support.cluster import cli, status, wait_until
from support.manager import fetch, scrape
from support.sharing import GatedSweep
from trialyard.web.server import REFUSAL


def test_the_head_serves_its_dashboard_and_metrics_on_loopback(cluster):
    url, token = status(cluster.env)["dashboard_url"], cluster.env["TRIALYARD_TOKEN"]
    assert url.startswith("http://127.0.0.1:") and token not in url
    assert fetch(url)[0] == 200
    code, _, text = fetch(f"{url.partition('?')[0]}metrics", Authorization=f"Bearer {token}")
    assert code == 200 and 'trialyard_capacity{resource="a100"} 2.0' in text
    wait_until(lambda: scrape(url)("used", resource="memory"), "measured use")


def test_a_head_whose_dashboard_port_is_taken_says_so_and_does_not_start(tmp_path):
    env = {"TRIALYARD_HOME": str(tmp_path)}
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        done = cli(env, "start", "--head", "--port", 0, "--dashboard-port", port, check=False)
    left = cli(env, "status", check=False)
    cli(env, "stop", check=False)
    assert done.returncode == 2 and "--dashboard-port" in done.stderr and "Traceback" not in done.stderr
    assert left.returncode


@pytest.mark.slow
def test_a_browser_follows_a_real_preemption(cluster, drivers):
    url, name = status(cluster.env)["dashboard_url"], HOSTILE.replace("</script>", "")

    def shows(selector, words, field="innerText"):
        def found():
            return [text for text in texts(browser, selector, field) if words in text]

        return wait_until(found, f"{words!r} in {selector}")

    with chromium() as browser:
        browser.get(f"{url.partition('=')[0]}=wrong")
        assert texts(browser, "body") == [REFUSAL]
        complaints(browser)

        browser.get(url)
        assert shows(".node .name", "worker") == ["worker zone=west"]
        assert "token" not in browser.current_url
        browser.refresh()
        shows("#totals section", "0 / 2 GPU reserved")

        low = GatedSweep(cluster, drivers, name, "Resources(gpu=1)", trials=2, adaptive=True).until_saved(2)
        shows("#totals section", "2 / 2 GPU reserved")
        assert len(shows(".gpus .gauge", f"{name}: 1", "title")) == 2
        assert texts(browser, ".job b")[0] == name

        urgent = GatedSweep(cluster, drivers, "urgent-one", "Resources(gpu=1)", priority=10).until_started(1)
        assert len(shows(".gpus .gauge", "urgent-one: 1", "title")) == 1
        assert len(set(browser.execute_script(_GPU_COLOURS))) == 2
        assert shows("#interruptions div", f"{name}: lease")[0].endswith("on worker was preempted")
        shows("#timeline .interrupted", name, "textContent")
        shows(".reason", "1 trial waiting")
        shows(".reason", "urgent-one (priority 10, not adaptive)", "textContent")
        assert any("1 job in line" in text for text in shows(".queue", "default"))

        urgent.finish()
        low.until_started(3)
        assert sorted(trial.preemptions for trial in low.finish()) == [0, 1]
        wait_until(lambda: "2 / 2" in shows(".job", name)[0], "both trials to be done")
        assert browser.title == "trialyard" and not texts(browser, "img")

        ty.run(lambda config: {"loss": 0.125}, metric="loss", mode="min", name="scored", verbose=0)
        shows(".job .best", "0.125 loss")

        cli(cluster.env, "results", low.folder / name, "--html", low.folder / "page.html")
        browser.get((low.folder / "page.html").as_uri())
        assert texts(browser, "h1") == [name] and not texts(browser, "img")
        assert not complaints(browser)


_GPU_COLOURS = "return [...document.querySelectorAll('.gpus .gauge')].map((gpu) => gpu.style.background)"
