import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from trialyard.scheduler import planner, records
from trialyard.scheduler.docket import Docket
from trialyard.scheduler.ledger import Ledger
from trialyard.scheduler.state import Ending
from trialyard.simulator.faults import Simulation, main


@pytest.mark.parametrize(
    "seeds", [range(150), pytest.param(range(150, 600), marks=pytest.mark.slow)], ids=str
)
def test_the_invariants_hold_through_every_fault_and_all_feasible_work_ends(seeds, capsys):
    assert main([str(len(seeds)), "--seed", str(seeds.start)]) == 0
    seen = capsys.readouterr().out
    assert "manager restarts" in seen
    assert all(f"leases {ending}" in seen for ending in set(Ending) - {Ending.REBOOKED})


def test_a_seed_replays_the_same_in_another_process():
    def trace(hash_seed):
        script = Path(__file__).parents[3] / "scripts" / "simulate-faults"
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
    patch.setattr("trialyard.simulator.fault_manager.rows_for", lambda *given: records.rows_for(*given)[:-1])


def never_ends_an_abandoned_job(patch):
    patch.setattr(Docket, "note_absent", lambda *_: None)


def ignores_limits(patch):
    patch.setattr(planner.Outlook, "allows", lambda *_: True)


@pytest.mark.parametrize(
    ("bug", "says"),
    [
        (frees_room_before_it_is_cleaned, "processes"),
        (forgets_its_counters, "a restart changed what was stored"),
        (never_ends_an_abandoned_job, "work is left"),
        (ignores_limits, "a queue is over its limit"),
    ],
)
def test_a_bug_in_the_core_is_caught_with_the_seed_that_replays_it(bug, says, monkeypatch, capsys):
    bug(monkeypatch)
    assert main(["200"]) == 1
    printed = capsys.readouterr().err
    assert says in printed
    seed = int(printed.split("Replay: scripts/simulate-faults --seed ")[1].split()[0])
    with pytest.raises(AssertionError, match=says):
        Simulation(seed).run()
