import os
import shutil
import signal
import socket
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from selenium.webdriver import ActionChains, Keys

import trialyard as ty
from support.browser import (
    HOSTILE,
    chart,
    chromium,
    click,
    complaints,
    cut_off,
    element,
    emulate,
    shows,
    sign_in,
    texts,
)
from support.cluster import cli, job, status, wait_until
from support.hosts import Host
from support.manager import fetch, scrape
from support.sharing import GatedSweep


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


@pytest.fixture
def browser():
    with chromium() as started:
        yield started
        assert [each for each in complaints(started) if "Failed to load resource" not in each] == []


@pytest.mark.slow
def test_a_browser_follows_a_real_preemption_and_its_owner_steers_the_job(cluster, drivers, browser):
    name = HOSTILE.replace("</script>", "")
    browser.get(status(cluster.env)["dashboard_url"])
    assert shows(browser, ".node .name", "worker") == ["worker zone=west"]
    low = GatedSweep(cluster, drivers, name, "Resources(gpu=1)", trials=2, adaptive=True).until_saved(2)
    shows(browser, "#totals section", "2 / 2 GPU reserved")
    assert len(shows(browser, ".gpus .gauge", f"{name}: 1", "title")) == 2

    urgent = GatedSweep(cluster, drivers, "urgent-one", "Resources(gpu=1)", priority=10).until_started(1)
    by, victim = f"urgent-one ({urgent.job['id']})", next(each.id for each in low.trials if each.preemptions)
    shows(browser, "#interruptions div", f"{name}: {victim} on worker was preempted by {by}")
    assert len(chart(browser, "Leases that each job held over time")["series"][-1]["data"]) >= 1
    shows(browser, ".reason", "urgent-one (priority 10, not adaptive)")
    shows(browser, ".queue", "1 job in line")
    assert browser.title == "trialyard" and not texts(browser, "img")
    click(browser, "#interruptions a")
    assert "Asked for 1 CPU + 1 GPU" in shows(browser, ".attempt", f"1. preempted: it gave way to {by}")[0]
    shows(browser, ".attempt", "Peak memory")
    assert not shows(browser, "#trial-heading", victim)[0].endswith("Stop trial")

    sign_in(browser, cluster.env["TRIALYARD_TOKEN"])
    click(browser, "#trial-heading button", "Stop trial")
    click(browser, "#confirmed")
    shows(browser, "#trial-heading .stopped")
    click(browser, "#trail a")
    assert shows(browser, "#job h1") == [name]
    shows(browser, "#statuses", "1 stopped")
    shows(browser, "#settings", "{'number': grid_search([0, 1])}")

    # With the keyboard, whose focus must outlast the updates of the page.
    element(browser, "#job button", "Pause").send_keys(Keys.ENTER)
    shows(browser, "#job button", "Resume")
    assert low.job["state"] == "paused"
    ActionChains(browser).send_keys(Keys.ENTER).perform()
    shows(browser, "#job button", "Pause")
    ActionChains(browser).send_keys(Keys.TAB, "3", Keys.ENTER).perform()
    low.until(lambda: low.job["priority"] == 3, "to get its priority")
    click(browser, "#job button", "Cancel job")
    ActionChains(browser).send_keys(Keys.ESCAPE).perform()
    assert low.job["state"] in ("running", "waiting")
    click(browser, "#job button", "Cancel job")
    click(browser, "#confirmed")
    shows(browser, "#job .why", "cancelled it in the dashboard")
    low.driver.finish(1)
    urgent.finish()


@pytest.mark.slow
def test_from_the_front_page_a_failed_trials_log_is_two_clicks_away(cluster, browser, tmp_path):
    gate = tmp_path / "gate"

    def train(config):
        import time

        print(f"{HOSTILE} \x1b[31mof {config['x']}\x1b[0m")
        (ty.get_context().trial_dir / "<img src=x>.html").write_text(HOSTILE)
        if config["x"]:
            raise ValueError(f"x is {config['x']}")
        ty.report({"loss": 0.125})
        while not gate.exists():
            time.sleep(0.1)
        print("through the gate")

    space, token = {"x": ty.grid_search([0, 1, 2])}, cluster.env["TRIALYARD_TOKEN"]
    flawed = ty.submit(train, param_space=space, metric="loss", mode="min", name="flawed")
    browser.get(status(cluster.env)["dashboard_url"])
    shows(browser, f"#jobs [data-key={flawed.id}]", "2 failed")
    shows(browser, f"#jobs [data-key={flawed.id}] .best", "0.125 loss · still running")
    click(browser, f"#jobs [data-key={flawed.id}] a", "2 failed")
    shows(browser, ".error-group summary", "2 trials: ValueError: x is 1")
    shows(browser, "#best", "still running")
    click(browser, ".error-group a", "trial-00002")
    shows(browser, "#trial-error", "ValueError: x is 2")
    shows(browser, "#trial-log", "once they have signed in")
    sign_in(browser, token)
    assert shows(browser, ".log", "of 2")[0].startswith(f"{HOSTILE} of 2\n")

    browser.execute_cdp_cmd(
        "Browser.setDownloadBehavior", {"behavior": "allow", "downloadPath": str(tmp_path / "got")}
    )
    click(browser, "#files a", "<img src=x>.html")
    assert wait_until(lambda: list(tmp_path.glob("got/*.html")), "the download")[0].read_text() == HOSTILE
    assert browser.title == "trial-00002 · flawed · trialyard" and not texts(browser, "img")
    emulate(browser, 390, 800, "dark")
    assert cut_off(browser, 390) == []

    job_page = browser.current_url.partition("/trials")[0]
    browser.get(job_page)
    shows(browser, "#best-config")
    assert cut_off(browser, 390) == []
    visit_another_site(browser, job_page.replace("/jobs", "/api/jobs"), tmp_path)
    assert flawed.state == "running"

    browser.get(f"{job_page}/trials/trial-00000")
    shows(browser, ".log", "of 0")
    gate.touch()
    shows(browser, ".log", "through the gate")
    shows(browser, "#trial-heading", "completed")
    flawed.wait()


def visit_another_site(browser, api, folder):
    """It is on the same host, so the browser gives it every cookie that it would give the dashboard."""
    (folder / "index.html").write_text(
        f'<form method="post" enctype="text/plain" action="{api}/cancel"></form>'
    )
    script = """
        const [api, done] = arguments, json = { "Content-Type": "application/json" };
        const post = { method: "POST", credentials: "include", body: "{}" };
        const send = (more) => fetch(`${api}/cancel`, { ...post, ...more });
        const log = fetch(`${api}/log`, { credentials: "include" }).then((answer) => answer.text());
        Promise.allSettled([log, send({ headers: json }), send({ headers: json, mode: "no-cors" })])
            .then(([read]) => done(read.status));
    """
    with ThreadingHTTPServer(("127.0.0.1", 0), SimpleHTTPRequestHandler) as site:
        threading.Thread(target=site.serve_forever, daemon=True).start()
        browser.get(f"http://127.0.0.1:{site.server_port}/")
        assert browser.execute_async_script(script, api) == "rejected"
        browser.execute_script("document.forms[0].submit()")
        shows(browser, "body", "must come from the dashboard's own pages")
        site.shutdown()
    complaints(browser)


@pytest.mark.slow
def test_a_jobs_page_outlives_the_manager_and_the_cluster(tmp_path, browser):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/job.yaml").write_text(
        "name: broken\ncommand: sh -c 'echo no data; exit 3'\nnum_samples: 2\n"
    )
    with Host(tmp_path / "host") as host:
        host.start_head("--port", 0, "--num-cpus", 1)
        host.cli("submit", tmp_path / "code/job.yaml")
        host.cli("wait", "broken", status=1)
        before = host.status()
        browser.get(before["dashboard_url"].replace("/?", "/jobs/broken?"))
        sign_in(browser, host.home.token())
        shows(browser, ".error-group summary", "2 trials: The command exited with status 3. no data")

        os.kill(before["manager_pid"], signal.SIGSTOP)
        shows(browser, "#link", "does not answer")
        os.kill(before["manager_pid"], signal.SIGKILL)
        shows(browser, "#link", "live")
        browser.refresh()
        assert "2 / 2 · 2 failed" in shows(browser, "#job", "all trials failed")[0]

        host.cli("stop")
        shows(browser, "#link", "does not answer")
        host.start_head("--port", 0, "--num-cpus", 1)
        browser.get(host.status()["dashboard_url"])
        click(browser, "#past-jobs a", "2 failed")
        click(browser, ".error-group a", "trial-00001")
        shows(browser, ".log", "no data")


def test_a_job_whose_folder_now_holds_another_sweep_says_so(cluster):
    def run():
        results = ty.run(lambda config: {"loss": 1}, name="again", verbose=0)
        return results.path, job(cluster, "again")["id"]

    path, earlier = run()
    shutil.rmtree(path)
    later, url = run()[1], status(cluster.env)["dashboard_url"]
    assert fetch(url.replace("/?", f"/api/jobs/{later}/sweep?"))[0] == 200
    assert "holds another now" in fetch(url.replace("/?", f"/api/jobs/{earlier}/sweep?"))[2]
    assert "holds another now" in cli(cluster.env, "results", earlier, check=False).stderr
