"""Tune's schedulers and searchers around the real controller and store, with no cluster."""

import json
import random
from collections import Counter

import pytest

import trialyard as ty
from support.driving import Driven
from trialyard import pickles
from trialyard.model import messages as m
from trialyard.model.job_updates import LeaseEnded
from trialyard.model.param_space import SKIPPED
from trialyard.model.slots import Ending

pytestmark = pytest.mark.slow

STEPS = 9


class Simulated(Driven):
    """Each step adds a trial's rate to its score, which is also its checkpoint.

    At each of its moves the cluster takes a slot away with the probability `faults`.
    """

    def __init__(self, path, seed=0, faults=0.0, slots=2, saves_every=2, **given):
        self._random, self._faults, self._size = random.Random(seed), faults, slots
        self._saves_every, self._running, self._lost = saves_every, {}, Counter()
        self.completed = {}
        random.seed(seed)
        space = {"rate": ty.uniform(0, 1)}
        super().__init__(path, **{"param_space": space, "num_samples": 6, "mode": "max"} | given)

    def run(self, steps=5000):
        for _ in range(steps):
            if self.exit and not self._questions:
                break
            self.policy.step()
        self.store.close()
        return self.trials

    def get(self, timeout):
        """With faults, the cluster also moves on while the policy thinks."""
        while self._faults and self._random.random() < 0.5:
            self.advance()
        return super().get(timeout)

    def advance(self):
        slots = [each for each in self.slots.values() if not each.is_closed]
        if len(slots) < min(self._size, sum(self.wanted.values())):
            self.grant()
        elif busy := [each for each in slots if each.tasks]:
            self._move(self._random.choice(busy))
        else:
            self.handle(after=5)
        return bool(slots)

    def _move(self, slot):
        task, state = slot.tasks[0], self._running.get(slot)
        if self._random.random() < self._faults:
            # A trial that is lost three times in a row is given up.
            is_lost = self._lost[task.trial] < 2 and self._random.random() < 0.5
            self._lost[task.trial] += is_lost
            return self.handle(LeaseEnded(slot.lease, Ending.NODE_LOST if is_lost else Ending.KILLED))
        if state and self.settings.max_failures and self._random.random() < self._faults:
            return self._end(slot, m.Outcome.FAILED)
        if not state:
            sampled = pickles.load_sampled(task.sampled)
            score = float((self.path / task.checkpoint / "m").read_text()) if task.checkpoint else 0
            step = task.reports + sampled.get(SKIPPED, 0)
            self._running[slot] = state = [self.space.config(sampled)["rate"], step, score]
            slot.start()
            return self._take_step(slot, state)
        command = slot.commands.pop(0) if slot.commands else None
        instruction = m.Instruction.STOP if isinstance(command, m.Stop) else command and command.instruction
        if instruction == m.Instruction.SAVE:
            slot.say(slot.reported(state[2], True, awaits_decision=True)._replace(metrics=None, score=None))
        elif instruction == m.Instruction.GO_ON:
            self._take_step(slot, state)
        elif instruction:
            self._end(slot, m.Outcome.PAUSED if instruction == m.Instruction.PAUSE else m.Outcome.STOPPED)

    def _take_step(self, slot, state):
        if state[1] >= STEPS:
            self.completed[slot.tasks[0].trial] = state
            return self._end(slot, m.Outcome.COMPLETED)
        state[1:] = state[1] + 1, state[2] + state[0]
        report = slot.reported(state[2], state[1] % self._saves_every == 0, awaits_decision=True)
        slot.say(report._replace(metrics=json.dumps({"m": state[2], "training_iteration": state[1]})))

    def _end(self, slot, outcome):
        del self._running[slot]
        slot.commands.clear()
        slot.end(outcome)


def listening(kind, **arguments):
    """A scheduler of this kind that notes each result that it hears."""

    class Listening(kind):
        def on_trial_result(self, controller, trial, result):
            self.heard.append((trial.trial_id, result["training_iteration"]))
            assert trial.status == "RUNNING"
            return super().on_trial_result(controller, trial, result)

    scheduler = Listening(time_attr="training_iteration", **arguments)
    scheduler.heard = []
    return scheduler


def folder(tmp_path, name):
    (path := tmp_path / str(name)).mkdir()
    return path


@pytest.mark.parametrize("seed", range(4))
def test_hyperband_decides_the_same_whatever_is_preempted_or_lost(tune, tmp_path, seed):
    outcomes = []
    for faults in (0, 0.1):
        scheduler = listening(tune.schedulers.HyperBandScheduler, max_t=STEPS)
        sweep = Simulated(folder(tmp_path, faults), seed, faults, scheduler=scheduler, num_samples=12)
        outcomes.append([(trial.status, trial.score, len(trial.history)) for trial in sweep.run()])
        assert len(scheduler.heard) == len(set(scheduler.heard))
    assert outcomes[0] == outcomes[1] and len({length for _, _, length in outcomes[0]}) > 1
    assert {"preempted", "lost", "paused"} <= {
        each.outcome for trial in sweep.trials for each in trial.attempts
    }


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", ["AsyncHyperBandScheduler", "MedianStoppingRule"])
def test_a_scheduler_hears_each_result_once_and_in_order(tune, tmp_path, name, seed):
    scheduler = listening(getattr(tune.schedulers, name), grace_period=2)
    trials = Simulated(tmp_path, seed, 0.1, scheduler=scheduler, saves_every=4).run()
    assert {trial.status for trial in trials} == {"completed", "stopped"}
    for trial in trials:
        heard = [step for its, step in scheduler.heard if its == trial.id]
        assert heard == list(range(1, len(heard) + 1)) and len(heard) >= len(trial.history) >= 2


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("synch", [False, True])
def test_pbt_restarts_a_trial_with_anothers_checkpoint_and_a_new_config(tune, tmp_path, synch, seed):
    mutations = {"rate": tune.uniform(0, 1), "added": [1, 2]}
    scheduler = listening(
        tune.schedulers.PopulationBasedTraining,
        perturbation_interval=3,
        hyperparam_mutations=mutations,
        synch=synch,
    )
    sweep = Simulated(tmp_path, seed, 0.05, 6, scheduler=scheduler, saves_every=1)
    trials = sweep.run()
    assert [trial.status for trial in trials] == ["completed"] * 6
    # Its reports do not tell where a trial ended: given a checkpoint of the last step, it has none to make.
    assert [step for _, step, _ in sweep.completed.values()] == [STEPS] * 6
    assert all(trial.config["added"] in (1, 2) for trial in trials)
    first_rate, worst = min((trial.history[0]["m"], number) for number, trial in enumerate(trials))
    rate, _, score = sweep.completed[worst]
    assert score > 2 * STEPS * first_rate and rate == trials[worst].config["rate"] != first_rate


@pytest.mark.parametrize("seed", range(10))
def test_a_trial_that_fails_while_it_is_being_paused_goes_on(tune, tmp_path, seed):
    class Restless(tune.schedulers.FIFOScheduler):
        def on_trial_result(self, controller, trial, result):
            return self.PAUSE

    sweep = Simulated(
        tmp_path, seed, 0.15, saves_every=1, scheduler=Restless(), num_samples=2, max_failures=-1
    )
    assert [(trial.status, len(trial.history)) for trial in sweep.run()] == [("completed", STEPS)] * 2
    assert [len(list(each.glob("checkpoint_*"))) for each in tmp_path.glob("trial-*")] == [1, 1]


def test_a_resumed_sweep_keeps_what_asha_and_the_searcher_have_learned(tune, tmp_path):
    from ray.tune.search.optuna import OptunaSearch

    def start(path):
        search = tune.search.ConcurrencyLimiter(OptunaSearch(seed=3), 1)
        scheduler = tune.schedulers.ASHAScheduler(reduction_factor=2)
        return Simulated(path, slots=1, saves_every=1, search=search, scheduler=scheduler, num_samples=8)

    whole = start(folder(tmp_path, "whole")).run()
    first = start(path := folder(tmp_path, "resumed"))
    while first.controller.trials.done < 4:
        first.policy._save_at = 0
        first.policy.step()
    first.store.close()
    resumed = start(path).run()
    assert [(each.config, each.status, each.score) for each in resumed] == [
        (each.config, each.status, each.score) for each in whole
    ]
    assert "stopped" in {each.status for each in resumed[4:]}


def test_a_searcher_chooses_only_what_is_searched_and_may_end_the_sweep(tune, tmp_path):
    class Listed(tune.search.Searcher):
        def set_search_properties(self, metric, mode, config, **_):
            self.space, self.ends, self._metric = config, [], metric
            return True

        def suggest(self, trial_id):
            number = int(trial_id[-1])
            return {"rate": number / 10, "inner": {"n": 3}, "own": 1} if number < 4 else self.FINISHED

        def on_trial_complete(self, trial_id, result=None, error=False):
            self.ends.append(round(result["m"] / STEPS, 2))

    space = {"rate": ty.uniform(0, 1), "inner": {"n": ty.randint(1, 5), "k": 7}}
    space["grid"] = ty.grid_search(["a", "b"])
    trials = Simulated(tmp_path, search=(search := Listed()), param_space=space).run()
    assert (search.space.keys(), search.space["inner"].keys()) == ({"rate", "inner"}, {"n"})
    assert [trial.config for trial in trials] == [
        {"rate": number / 10, "inner": {"n": 3, "k": 7}, "grid": "ab"[number % 2], "own": 1}
        for number in range(4)
    ]
    assert sorted(search.ends) == [0, 0.1, 0.2, 0.3]


def test_trials_run_in_the_order_that_the_scheduler_chooses(tune, tmp_path):
    class LastFirst(tune.schedulers.FIFOScheduler):
        def choose_trial_to_run(self, controller):
            return next(
                (each for each in reversed(controller.get_trials()) if each.status == "PENDING"), None
            )

    sweep = Simulated(tmp_path, slots=1, scheduler=LastFirst(), num_samples=3)
    sweep.run()
    started = [each.number for each in sweep.actions if getattr(each, "after", "") == "running"]
    assert started == [2, 0, 1]


def test_a_scheduler_that_leaves_every_trial_paused_does_not_hang_the_sweep(tune, tmp_path, monkeypatch):
    class Forgetful(tune.schedulers.FIFOScheduler):
        def on_trial_result(self, controller, trial, result):
            return self.PAUSE if result["training_iteration"] == 2 else self.CONTINUE

        def choose_trial_to_run(self, controller):
            return None

    warnings = []
    monkeypatch.setattr("trialyard.search.scheduling._STUCK_SECONDS", 0)
    monkeypatch.setattr("trialyard.search.scheduling._STEP_SECONDS", 0)
    monkeypatch.setattr("trialyard.search.scheduling.log.warning", warnings.append)
    trials = Simulated(tmp_path, scheduler=Forgetful(), num_samples=2).run()
    assert [(each.status, len(each.history)) for each in trials] == [("completed", STEPS)] * 2
    assert "Forgetful has chosen none" in warnings[0]


def test_a_bound_ends_a_sweep_whose_trials_are_paused(tune, tmp_path):
    scheduler = tune.schedulers.HyperBandScheduler(max_t=STEPS)
    sweep = Simulated(tmp_path, slots=1, scheduler=scheduler, num_samples=12, time_budget_s=100)
    while not any(
        each.state == "held" and each.attempts for each in sweep.controller.trials.unfinished.values()
    ):
        sweep.policy.step()
    sweep.handle(after=101)
    trials = sweep.run()
    assert sweep.exit and {trial.status for trial in trials} == {"stopped"} and len(trials) < 12


def test_a_trials_total_time_leaves_out_waits_and_the_steps_that_a_restart_replaces():
    from trialyard.search.tune_policy import _TrialClock

    clock = _TrialClock()
    clock.start_attempt(100, step=0)
    assert [clock.add_report(102), clock.add_report(105)] == [2, 3]
    clock.start_attempt(200, step=1)
    assert clock.add_report(204) == 4 and clock.totals == [0, 2, 6]
