import math

from support.cluster import wait_until
from support.manager import LiveManager, StandInDriver, scrape
from trialyard.manager.dashboard import view
from trialyard.rpc import manager_pb2 as pb

GIB = 2**30


def jobs(state):
    return {job["name"]: job for job in state["jobs"]}


def test_each_gpu_shows_its_holders_beside_its_measured_use(live):
    live.node("a", cpu=8, gpu=3, memory="16GiB").measure(25, 4 * GIB, gpus=[80, 0, None])
    live.job("whole", {"cpu": 2, "gpu": 1, "memory": "1GiB"})
    live.job("halves", {"cpu": 1, "gpu": 0.25}, trials=2)
    state = live.until(lambda s: s["totals"][0]["reserved"] == 1.5 and s["totals"][0]["used"], "the figures")

    (node,) = state["nodes"]
    assert [(gpu["holders"], gpu["used"]) for gpu in node["gpus"]] == [
        ([[1, 1]], 80),
        ([[2, 0.5]], 0),
        ([], None),
    ]
    assert node["CPU"] == {"total": 8, "holders": [[1, 2], [2, 2]], "used": 25}
    assert node["memory"] == {"total": 16 * GIB, "holders": [[1, GIB]], "used": 25}
    assert (state["names"]["1"], state["names"]["2"]) == ("whole", "halves")
    assert [(t["name"], t["capacity"], t["reserved"], t["used"]) for t in state["totals"]] == [
        ("GPU", 3, 1.5, 0.8),
        ("CPU", 8, 4, 2),
        ("memory", 16 * GIB, GIB, 4 * GIB),
    ]


def test_a_sweep_that_waits_only_for_its_own_trials_has_no_reason_anywhere(live, monkeypatch):
    report = StandInDriver._report

    def with_more_trials_than_slots(*arguments, **fields):
        (made := report(*arguments, **fields)).pending = 3
        return made

    monkeypatch.setattr(StandInDriver, "_report", with_more_trials_than_slots)
    live.node("a", cpu=4)
    live.job("capped")
    state = live.until(lambda s: s["jobs"] and s["jobs"][0]["running"] == 1, "its trial to run")
    (listed,) = live.client.status().jobs
    assert listed.pending == 3
    assert not (
        state["jobs"][0].get("reason") or listed.waiting_reason or live.client.job("capped").waiting_reason
    )


def test_only_a_gpu_that_is_reserved_measured_and_quiet_is_idle(live, monkeypatch):
    monkeypatch.setattr(view, "IDLE_SECONDS", 1)
    agent = live.node("a", cpu=4, gpu=4)
    agent.measure(gpus=[90, 1, None, 0])
    live.job("sweep", {"gpu": 1}, trials=3)

    def idle(state):
        return [gpu["id"] for gpu in state["nodes"][0]["gpus"] if gpu.get("idle")]

    assert idle(live.until(idle, "an idle GPU")) == ["1"]
    agent.measure(gpus=[90, 60, None, 0])
    live.until(lambda state: not idle(state), "it to be busy")


def test_a_preemption_shows_in_the_jobs_the_timeline_the_queues_and_the_metrics(live):
    live.node("a", cpu=4, gpu=2)
    live.job("low", {"gpu": 1}, trials=2, adaptive=True)
    wait_until(lambda: live.client.job("low").running == 2, "its trials to run")
    live.job("high", {"gpu": 1}, queue="research", priority=5)
    state = live.until(lambda s: s["job_states"] == {"running": 2}, "both to run")

    assert [(each["name"], each["node"], each["ending"]) for each in state["interruptions"]] == [
        ("low", "a", "preempted")
    ]
    assert [held for _, held in jobs(state)["low"]["leases"]] == [2, 1]
    assert "held by low (this job), high (queue research, priority 5" in jobs(state)["low"]["reason"]
    default, research = state["queues"]
    assert (default["waiting"], research["waiting"]) == (1, 0)
    assert research["resources"][1] == {
        "name": "GPU",
        "capacity": 2,
        "used": 1,
        "borrowed": 0,
        "guarantee": 1,
        "limit": 3,
    }

    value = scrape(live.url)
    assert (value("capacity", resource="GPU"), value("reserved", resource="CPU")) == (2, 2)
    assert (value("used", resource="CPU"), value("used", resource="GPU")) == (0, None)
    assert value("queue_limit", queue="research", resource="GPU") == 3
    assert [value("preemptions_total", queue=name) for name in ("default", "research")] == [1, 0]
    assert value("leases_granted_total", queue="default") == 2
    assert value("leases_ended_total", queue="default", reason="preempted") == 1
    assert [value("wait_seconds_count", queue=name) for name in ("default", "research")] == [1, 1]
    assert value("wait_seconds_sum", queue="research") > 0 == value("wait_seconds_sum", queue="default")
    assert value("tick_seconds_count") > 0


def test_a_job_that_holds_nothing_counts_as_waiting_until_it_ends(live):
    live.node("a")
    live.job("first")
    live.job("second")
    wait_until(lambda: scrape(live.url)("longest_wait_seconds", queue="default"), "a wait")
    assert scrape(live.url)("jobs", queue="default", state="waiting") == 1
    live.client.cancel("second")
    wait_until(lambda: scrape(live.url)("longest_wait_seconds", queue="default") == 0, "no wait")
    state = live.until(lambda state: jobs(state)["second"]["ended"], "its end")
    assert jobs(state)["second"]["reason"] == "Someone ran `trialyard cancel`."


def test_the_best_value_is_kept_over_time_and_values_that_json_lacks_are_not(live):
    live.node("a", gpu=1).measure(math.nan, gpus=[math.inf])
    driver = live.job("sweep")
    for done, best in enumerate([3.0, math.nan, 2.0, -math.inf], 1):
        driver.send(progress=pb.Progress(total=9, done=done, metric="loss", best=best))
    state = live.until(lambda s: s["jobs"][0]["done"] == 4 and s["totals"][0]["used"], "the last report")
    assert [value for _, value in state["jobs"][0]["best"]] == [3, 2]
    assert [total["used"] for total in state["totals"]] == [1, 0]


def test_long_lists_of_jobs_are_cut_and_say_so(live, monkeypatch):
    monkeypatch.setattr(view, "WAITING_JOBS", 2)
    live.node("a")
    for number, priority in enumerate([9, 0, 0, 0, 5]):
        live.job(f"job {number}", priority=priority)
    state = live.until(lambda state: state["job_states"].get("waiting") == 4, "all of them")
    assert (list(jobs(state)), state["jobs_left_out"]) == (["job 0", "job 4", "job 1"], 2)


def test_after_a_restart_the_timeline_starts_from_the_leases_that_are_held(tmp_path):
    with LiveManager(tmp_path) as first:
        first.node("a", cpu=2)
        driver = first.job("sweep", trials=2)
        wait_until(lambda: len(driver.leases) == 2, "its leases")
    with LiveManager(tmp_path) as second:
        assert [held for _, held in second.state()["jobs"][0]["leases"]] == [2]
        assert scrape(second.url)("leases_granted_total", queue="default") == 0
