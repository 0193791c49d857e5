import queue

from trialyard.executor.actions import Judge, Suggest
from trialyard.executor.policy_calls import in_turn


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
