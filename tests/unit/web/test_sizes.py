"""What `why` and the job's page say of an elastic trial's size, with a real manager."""

import pytest

import trialyard as ty
from support.browser import chart, shows
from support.cluster import wait_until
from trialyard.rpc import manager_pb2 as pb

METRIC = "<b>samples"


@pytest.fixture
def flat(live):
    live.node("a", cpu=8, gpu=8)
    driver = live.job("flat", ty.Replicas((1, 8), gpu=1), adaptive=True, spec={"progress_metric": METRIC})
    (lease,) = wait_until(lambda: list(driver.leases), "a lease")
    speed = pb.Speed(rates={1: 1234.5, 4: 1240}, restart_seconds=2.5)
    report = driver._report()
    report.slots[0].MergeFrom(pb.SlotReport(lease=lease, trial=3, speed=speed))
    driver.stream.send(report)
    wait_until(lambda: live.client.job("flat").sizes, "its size")


def test_why_says_that_it_has_stopped_growing_and_what_was_measured(live, flat):
    said = " ".join(live.cli("why", "flat").split())
    assert "trial-00003 has 1 replica. It gets little or no faster with more" in said
    assert f"Measured {METRIC} a second: 1,230 with 1, 1,240 with 4. A resize costs 2.5 s." in said


@pytest.mark.slow
def test_the_jobs_page_draws_the_curve(live, flat, browser):
    browser.get(live.url)
    browser.get(f"{live.root}jobs/job-1")
    shows(browser, "#sizes", f"Progress in {METRIC} a second")
    plot = chart(browser, "trial-00003 has 1 replica")
    fitted, measured = plot["series"]
    assert [point["value"] for point in measured["data"]] == [[1, 1234.5], [4, 1240]]
    assert fitted["data"][-1][0] == 8 and "stopped growing" in plot["note"]
