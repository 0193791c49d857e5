import itertools
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from simulation.faults import Simulation, main
from simulation.steering import CHANGES
from trialyard.executor.controller import Controller
from trialyard.executor.slots import SlotTable
from trialyard.executor.states import SlotState, TrialState
from trialyard.executor.trials import Trials
from trialyard.model.slots import Ending
from trialyard.scheduler import planner, records
from trialyard.scheduler.hosting import HostedJobs
from trialyard.scheduler.job_table import JobTable
from trialyard.scheduler.ledger import Ledger


@pytest.mark.parametrize("seeds", [range(75), pytest.param(range(75, 600), marks=pytest.mark.slow)], ids=str)
def test_the_invariants_hold_through_every_fault_and_all_feasible_work_ends(seeds, capsys):
    assert main([str(len(seeds)), "--seed", str(seeds.start)]) == 0
    seen = capsys.readouterr().out
    assert "manager restarts" in seen
    assert all(f"submitted {what}" in seen for what in ("drivers", "restarts", "dismissals", "resumes"))
    assert all(f"steered {what}" in seen for what in CHANGES)
    assert all(f"leases {ending}" in seen for ending in set(Ending) - {Ending.REBOOKED})
    assert all(f"{type(state).__name__} {state}" in seen for state in (*TrialState, *SlotState))


def test_a_seed_replays_the_same_in_another_process():
    def trace(hash_seed):
        script = Path(__file__).parents[2] / "scripts" / "simulate-faults"
        env = os.environ | {"PYTHON": sys.executable, "PYTHONHASHSEED": hash_seed}
        printed = subprocess.check_output([script, "12", "--trace"], env=env, text=True)
        return [line for line in printed.splitlines() if "seeds passed" not in line]

    first = trace("1")
    assert Counter("stored lease" in line for line in first)[True] > 50
    assert first == trace("2")


def frees_room_before_it_is_cleaned(patch):
    end = Ledger.end

    def hasty(ledger, lease, why):
        end(ledger, lease, why)
        if why == Ending.RETURNED and lease.id in ledger.leases:
            lease.uncleaned = set()
            ledger.free(lease)

    patch.setattr(Ledger, "end", hasty)


def forgets_its_counters(patch):
    patch.setattr("simulation.manager.rows_for", lambda *given: records.rows_for(*given)[:-1])


def never_ends_an_abandoned_job(patch):
    patch.setattr(JobTable, "note_absent", lambda *_: None)


def ignores_limits(patch):
    patch.setattr(planner.ProjectedState, "allows", lambda *_: True)


def keeps_the_reports_after_a_checkpoint(patch):
    patch.setattr(Trials, "start", Trials.open_attempt)


def never_stops_waiting_for_the_cause_of_a_crash(patch):
    patch.setattr(SlotTable, "expire", lambda *_: None)


def blames_the_trial_for_its_node(patch):
    patch.setattr(
        Trials, "lose", lambda trials, trial, *given: trials.fail(trial, "lost", given[-1], given[-1])
    )


def never_starts_a_crashed_driver_again(patch):
    patch.setattr(HostedJobs, "exited", lambda *_: None)


def feeds_only_every_other_tick(patch):
    feed, ticks = Controller._feed, itertools.count()
    patch.setattr(Controller, "_feed", lambda *given: next(ticks) % 2 and feed(*given))


@pytest.mark.parametrize(
    ("bug", "says"),
    [
        (frees_room_before_it_is_cleaned, "processes"),
        (forgets_its_counters, "a restart changed what was stored"),
        pytest.param(never_ends_an_abandoned_job, "work is left", marks=pytest.mark.slow),
        pytest.param(ignores_limits, "a queue is over its limit", marks=pytest.mark.slow),
        (keeps_the_reports_after_a_checkpoint, "a history has a gap or a repeat"),
        pytest.param(never_stops_waiting_for_the_cause_of_a_crash, "work is left", marks=pytest.mark.slow),
        (blames_the_trial_for_its_node, "a retry was spent on a fault"),
        pytest.param(never_starts_a_crashed_driver_again, "never started again", marks=pytest.mark.slow),
        (feeds_only_every_other_tick, "a slot idles while its trials wait"),
    ],
)
def test_a_bug_in_the_scheduler_or_the_controller_is_caught_with_the_seed_that_replays_it(
    bug, says, monkeypatch, capsys
):
    bug(monkeypatch)
    assert main(["200"]) == 1
    printed = capsys.readouterr().err
    assert says in printed
    seed = int(printed.split("Replay: scripts/simulate-faults --seed ")[1].split()[0])
    with pytest.raises(AssertionError, match=says):
        Simulation(seed).run()
