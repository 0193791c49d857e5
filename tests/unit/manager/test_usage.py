"""Usage through the real tick and store, under a clock that only the test moves."""

import csv
import json
import math
import sqlite3
import time
from contextlib import closing
from random import Random
from types import SimpleNamespace

import pytest

from support.manager import LiveManager, SteppedManager, demand
from trialyard.manager import loop, usage_table
from trialyard.manager.after_stop import note_stopped
from trialyard.manager.store import Store
from trialyard.manager.usage_reports import past_use, usage_report
from trialyard.manager.usage_table import Span, read_spans
from trialyard.model.job_updates import Change
from trialyard.model.quantities import STEP
from trialyard.rpc import manager_pb2 as pb
from trialyard.scheduler import events

START = 1_800_000_000


class Head:
    """A head, a worker with a CPU, and a job that holds it."""

    def __init__(self, folder, clock):
        self._folder, self._clock, self.stepped = folder, clock, None
        self.start()
        self.connect()

    def start(self):
        self.stepped, self.streams = SteppedManager(self._folder, {"other": None}), {}

    def connect(self, names=("head", "worker", "job")):
        for name in names:
            if name == "job":
                self.streams[name] = self.stepped.driver(name, revision=int(self._clock.now) - START + 1)
            else:
                self.streams[name] = self.stepped.agent(name, cpu=int(name == "worker"), head="head" in name)
            self.stepped.step()

    def wait(self, seconds, silent=()):
        for _ in range(seconds):
            self._clock.now += 1
            self.stepped.tick(1)
            for name, stream in self.streams.items():
                if name != "job" and name not in silent:
                    stream.send(pb.AgentReport())
            self.stepped.read()

    def kill_manager(self, down_seconds, is_stopped=False):
        self.stepped.__exit__()
        if is_stopped:
            note_stopped(self._folder / "manager.db")
        self._clock.now += down_seconds
        self.start()

    def finish(self):
        self.streams.pop("job").send(pb.JobReport(outcome="finished"))
        self.stepped.step()

    def seconds(self, by="job", **period):
        report = self.stepped.usage(pb.UsageRequest(by=by, **period))
        return {each.name: pytest.approx(each.cpu_hours * 3600) for each in report.entries}


@pytest.fixture
def head(tmp_path, monkeypatch):
    clock = SimpleNamespace(now=START, monotonic=time.monotonic, time_ns=time.time_ns)
    clock.time = lambda: clock.now
    monkeypatch.setattr(loop, "time", clock)
    made = Head(tmp_path, clock)
    yield made
    made.stepped.__exit__()


def test_a_lease_counts_while_it_runs_and_once_it_has_ended_over_any_period(head):
    head.wait(200)
    assert head.seconds() == {"job": 200}
    head.finish()
    head.wait(100)
    assert head.seconds() == {"job": 200}
    assert head.seconds(since=START + 30, until=START + 171.5) == {"job": 141.5}
    assert head.seconds(since=START + 200) == {}


@pytest.mark.parametrize("before", [7, 61, 100, 130])
def test_a_killed_manager_counts_the_gap_once_if_the_lease_goes_on(head, before):
    head.wait(before)
    head.kill_manager(20)
    head.kill_manager(5)
    head.connect()
    head.wait(70)
    head.finish()
    assert head.seconds() == {"job": before + 25 + 70}


@pytest.mark.parametrize("before", [7, 130])
@pytest.mark.parametrize("is_stopped", [False, True])
def test_a_killed_head_counts_no_time_after_its_end_even_if_the_worker_comes_back_first(
    head, before, is_stopped
):
    head.wait(before)
    head.kill_manager(86400, is_stopped)
    head.connect(["worker"])
    head.wait(2)
    head.kill_manager(600)
    head.connect(["worker", "new head"])
    assert head.seconds() == {"job": before}
    head.wait(130)
    assert head.seconds() == {"job": before}


@pytest.mark.parametrize(("back", "seconds"), [(["head", "job"], 60), (["job"], 20)])
def test_a_driver_that_ends_its_lease_before_the_agents_are_back_vouches_for_it_if_the_head_is(
    head, back, seconds
):
    head.wait(20)
    head.kill_manager(40)
    head.connect(back)
    head.finish()
    assert head.seconds() == {"job": seconds}


@pytest.mark.parametrize("before", [20, 55])
def test_a_lease_ends_when_its_driver_went_away_or_its_node_fell_silent(head, before):
    head.wait(before)
    head.streams.pop("job").break_off()
    head.stepped.step()
    head.wait(30)
    assert head.seconds() == {"job": before}

    head.streams["worker"].send(pb.AgentReport(cleaned=[1]))
    head.streams["second"] = second = head.stepped.driver("second")
    head.stepped.step()
    del head.streams["second"]
    head.wait(before)
    head.wait(30, silent=["worker"])
    assert [lease.ending for lease in second.leases.values()] == ["node lost"]
    assert head.seconds()["second"] == before


@pytest.mark.parametrize("is_killed", ["driver", "manager and driver"])
@pytest.mark.parametrize("comes_back", [False, True])
def test_a_lease_that_is_granted_while_its_driver_is_away_counts_only_if_that_comes_back(
    head, is_killed, comes_back
):
    head.streams["job"].send(pb.JobReport(revision=2, demands=demand(2)))
    head.wait(20)
    if is_killed == "driver":
        head.streams.pop("job").break_off()
        head.stepped.step()
    else:
        head.kill_manager(0)
        head.connect(["head", "worker"])
    head.wait(2)
    head.streams["late"] = head.stepped.agent("late", cpu=1)
    head.stepped.step()
    head.wait(3)
    assert len(head.stepped.manager.core.ledger.leases) == 2
    if comes_back:
        head.connect(["job"])
        head.finish()
    head.wait(100)
    assert head.seconds() == {"job": 25 + 3 if comes_back else 20}


def test_a_job_that_moves_counts_in_each_queue_for_its_time_there(head):
    head.wait(70)
    head.stepped.manager.post(events.JobSteered(1, Change(options={"queue": "other"})))
    head.stepped.tick()
    head.wait(5)
    head.kill_manager(1)
    head.connect()
    head.wait(100)
    assert head.seconds("queue") == {"default": 70, "other": 106}


def test_a_devices_use_is_split_between_its_leases_and_is_null_where_nothing_measures_it(head):
    stepped = head.stepped
    agent = head.streams["gpus"] = stepped.agent("gpus", cpu=0, gpus=2)
    for name, part in (("quarter", 0.25), ("half", 0.5), ("unmeasured", 1)):
        stepped.driver(name).send(
            pb.JobReport(revision=2, demands=demand(1, {"CPU": 0, "GPU": part}, shape=1))
        )
        stepped.step()
    for _ in range(11):
        agent.send(pb.AgentReport(usage={"gpus": [{"id": "0", "percent": 60}, {"id": "1"}]}))
        stepped.read()
        head.wait(2)

    entries = {each.name: each for each in stepped.usage(pb.UsageRequest(by="job")).entries}
    assert [entries[name].gpu_hours * 3600 for name in ("quarter", "half")] == pytest.approx([5.5, 11])
    assert [entries[name].gpu_hours_used * 3600 for name in ("quarter", "half")] == pytest.approx([4, 8])
    assert entries["unmeasured"].gpu_hours and not entries["unmeasured"].HasField("gpu_hours_used")


def span(job, start, seconds, user="ada", name="sweep"):
    return Span(job, user, "default", name, start, start + seconds, 2 * seconds, seconds, None)


def stored_spans(store):
    with closing(store.reader()) as reader:
        return list(read_spans(reader, pytest.fail))


def test_old_records_are_merged_within_their_bound_and_totals_stay(tmp_path, monkeypatch):
    monkeypatch.setattr(usage_table, "_TIERS", [each._replace(most_rows=20) for each in usage_table._TIERS])
    random = Random(0)
    spans = [
        span(n // 7 + 1, START + n * 4000, random.uniform(1, 60), random.choice("ab")) for n in range(3000)
    ]
    with closing(Store(tmp_path / "db")) as store:
        for first in range(0, 3000, 1000):
            store.commit([], spans[first : first + 1000])
        kept = stored_spans(store)

    def hours(spans, by, since=-math.inf):
        report = usage_report(spans, by, since, math.inf)
        return {(each.name, each.job_id): pytest.approx(each.gpu_hours) for each in report.entries}

    assert len(kept) <= 4 * 20 + 2 * 6
    assert hours(kept, "user") == hours(spans, "user")
    assert hours(kept, "job", spans[-20].start) == hours(spans, "job", spans[-20].start)
    assert ("(earlier jobs)", "") in hours(kept, "job")
    cuts = [
        usage_report(kept, "user", each.start + 0.5, math.inf).is_estimate for each in (spans[99], spans[-1])
    ]
    assert cuts == [True, False]


def test_past_use_halves_with_each_half_life():
    week = 7 * 86400
    spans = [span(1, START - week, week), span(2, START - 2 * week, week, "ben")]
    averages = past_use(spans, START, week)
    assert averages["default", "ada"] == pytest.approx({"CPU": STEP, "GPU": STEP / 2})
    assert averages["default", "ben"] == pytest.approx({"CPU": STEP / 2, "GPU": STEP / 4})


@pytest.fixture
def with_history(tmp_path):
    day = time.mktime((2026, 3, 2, 0, 0, 0, 0, 0, -1))
    with closing(Store(tmp_path / "manager.db")) as store:
        store.commit([], [span(1, day - 3600, 3600, name="=cmd()"), span(2, day, 7200, "ben")])
    return tmp_path


def test_the_command_prints_json_csv_and_a_table(with_history):
    with LiveManager(with_history) as live:
        ben = {"name": "ben", "cpu_hours": 4, "gpu_hours": 2, "gpu_hours_used": None}
        assert json.loads(live.cli("usage", "--since", "2026-03-02", "--json")) == [ben]
        rows = list(
            csv.reader(live.cli("usage", "--by", "job", "--until", "2026-03-02", "--csv").splitlines())
        )
        assert rows[1:] == [["'=cmd()", "2.0", "1.0", "", "job-1", "ada"]]
        assert live.cli("usage", "--by", "queue").splitlines()[1].split() == ["default", "6.00", "3.00", "-"]
        assert "year, month and day" in live.cli("usage", "--since", "03/02/2026", status=2)
        assert "later" in live.cli("usage", "--since", "2026-03-02", "--until", "2026-03-01", status=2)


def test_a_damaged_record_is_left_out_and_that_is_said(with_history):
    with closing(sqlite3.connect(with_history / "manager.db")) as db, db:
        db.execute("UPDATE usage SET gpu_seconds = 1e9 WHERE user = 'ben'")
    with LiveManager(with_history) as live:
        shown = live.cli("usage")
    assert "1 damaged" in shown and "ada" in shown and "ben" not in shown


def test_a_clock_that_was_set_back_does_not_make_a_lease_count_while_the_head_is_down(head):
    head.wait(5)
    head._clock.now -= 30
    head.wait(5)
    head.kill_manager(7 * 86400, is_stopped=True)
    assert sum(each.expected for each in head.seconds().values()) <= 10
