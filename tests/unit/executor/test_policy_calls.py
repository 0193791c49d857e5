import queue

from trialyard.executor.policy_calls import in_turn
from trialyard.search.questions import Judge, Suggest


def test_a_report_is_judged_between_two_draws_and_draws_go_on_between_reports():
    questions, judge = queue.SimpleQueue(), Judge(0, 1, 1, 0.5)
    questions.put(Suggest(range(1000)))
    questions.put(judge)
    turns = in_turn(questions)

    assert [next(turns), next(turns)] == [Suggest(range(1)), judge]
    questions.put(judge)
    assert [next(turns), next(turns)] == [Suggest(range(1, 2)), judge]
    questions.put(None)
    assert list(turns) == [Suggest(range(2, 3))]


def test_a_constant_object_is_described_once_for_all_trials(drive):
    class Data:
        described = 0

        def __repr__(self):
            Data.described += 1
            return "Data()"

    sweep = drive(param_space={"data": Data()}, num_samples=3)
    assert ([trial.config for trial in sweep.trials], Data.described) == ([{"data": "Data()"}] * 3, 1)
