import itertools
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from simulation.faults import Simulation, main
from simulation.reloads import RELOADS
from simulation.steering import CHANGES
from trialyard.executor.controller import Controller
from trialyard.executor.slots import SlotTable
from trialyard.executor.states import SlotState, TrialState
from trialyard.executor.trials import Trials
from trialyard.model.slots import Ending
from trialyard.scheduler import planner, recalls, records
from trialyard.scheduler.hosting import HostedJobs
from trialyard.scheduler.job_table import JobTable
from trialyard.scheduler.lease_table import LeaseTable
from trialyard.scheduler.ledger import Ledger
from trialyard.scheduler.node_table import NodeTable
from trialyard.scheduler.pending import PendingQueue
from trialyard.scheduler.rights import Basis, PreemptionRight
from trialyard.scheduler.state import Ask, Lease, Use
from trialyard.scheduler.time_limits import TimeLimits


@pytest.mark.parametrize("seed", [1311, 2927, 5375])
def test_the_invariants_hold_in_rare_cases_that_later_seeds_reach(seed):
    """In turn: a lease stops being idle just before another job comes to wait; a trial moves to a queue that
    gets a time limit only later; the manager is away for long, with a half-life set.
    """
    assert Simulation(seed).run()


@pytest.mark.parametrize("seeds", [range(75), pytest.param(range(75, 600), marks=pytest.mark.slow)], ids=str)
def test_the_invariants_hold_through_every_fault_and_all_feasible_work_ends(seeds, capsys):
    assert main([str(len(seeds)), "--seed", str(seeds.start)]) == 0
    seen = capsys.readouterr().out
    assert "manager restarts" in seen
    assert all(f"submitted {what}" in seen for what in ("drivers", "restarts", "dismissals", "resumes"))
    assert all(f"steered {what}" in seen for what in CHANGES)
    assert all(f"reloaded {what}" in seen for what in RELOADS)
    assert all(
        what in seen for what in ("reloads refused", "nodes left", "cluster stops", "trials timed out")
    )
    assert "a user who is owed a slot" in seen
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


def shares_between_jobs_and_not_users(patch):
    basis = PreemptionRight._basis

    def by_job(right, holder, held=None):
        found = basis(right, holder, held)
        is_job_larger = right._job_share < holder.share
        return Basis.NONE if found == Basis.FAIR_SHARE and not is_job_larger else found

    patch.setattr(PreemptionRight, "_basis", by_job)


def ignores_past_use(patch):
    patch.setattr(PendingQueue, "past_share", lambda *_: 0.0)


def ignores_the_user_limit(patch):
    patch.setattr(Use, "of", lambda *_: {})


def starts_trials_above_a_lowered_limit(patch):
    patch.setattr(recalls.Recalls, "_recall_beyond_limits", lambda _: None)


def refuses_what_a_reload_has_squeezed_out(patch):
    patch.setattr(Ask, "has_fitted", False)


def never_times_a_trial_out(patch):
    patch.setattr(TimeLimits, "expire", lambda *_: False)


def times_the_lease_and_not_the_attempt(patch):
    patch.setattr(LeaseTable, "_note_trial_began", lambda *_: None)


def holds_a_running_trial_to_a_new_time_limit(patch):
    patch.setattr(Lease, "time_limit", property(lambda lease: lease.job.queue.config.max_trial_time))


def keeps_a_node_that_has_left(patch):
    patch.setattr(NodeTable, "remove", NodeTable._lose)


@pytest.mark.parametrize(
    ("bug", "says", "first_seed"),
    [
        (frees_room_before_it_is_cleaned, "processes", 0),
        (forgets_its_counters, "a restart changed what was stored", 1),
        pytest.param(never_ends_an_abandoned_job, "work is left", 4, marks=pytest.mark.slow),
        pytest.param(ignores_limits, "a queue is over its limit", 9, marks=pytest.mark.slow),
        (keeps_the_reports_after_a_checkpoint, "a history has a gap or a repeat", 3),
        pytest.param(
            never_stops_waiting_for_the_cause_of_a_crash, "work is left", 23, marks=pytest.mark.slow
        ),
        (blames_the_trial_for_its_node, "a retry was spent on a fault", 17),
        pytest.param(never_starts_a_crashed_driver_again, "never started again", 1, marks=pytest.mark.slow),
        (feeds_only_every_other_tick, "a slot idles while its trials wait", 0),
        (shares_between_jobs_and_not_users, "a user stays below a fair share", 14),
        (ignores_past_use, "a user stays below a fair share", 14),
        (ignores_the_user_limit, "a user is over the user_limit", 7),
        (starts_trials_above_a_lowered_limit, "a slot may start a trial above a lowered limit", 6),
        (refuses_what_a_reload_has_squeezed_out, "a request that once fitted is refused", 77),
        (never_times_a_trial_out, "a trial outlasts its time limit", 7),
        (times_the_lease_and_not_the_attempt, "a trial is stopped within its time limit", 2),
        (holds_a_running_trial_to_a_new_time_limit, "a trial is stopped within its time limit", 9),
        (keeps_a_node_that_has_left, "a node that has left is on the list", 29),
    ],
)
def test_a_bug_in_the_scheduler_or_the_controller_is_caught_with_the_seed_that_replays_it(
    bug, says, first_seed, monkeypatch, capsys
):
    """`first_seed` saves the time of the seeds that do not show the bug."""
    bug(monkeypatch)
    assert main(["200", "--seed", str(first_seed)]) == 1
    printed = capsys.readouterr().err
    assert says in printed
    seed = int(printed.split("Replay: scripts/simulate-faults --seed ")[1].split()[0])
    with pytest.raises(AssertionError, match=says):
        Simulation(seed).run()
