from support.core import Yard, node
from trialyard.model.resources import Learners, Replicas
from trialyard.model.slots import Order
from trialyard.scheduler.events import NodeJoined
from trialyard.scheduler.growth import COOLDOWN, PATIENCE
from trialyard.scheduler.state import Ending

LEARNERS = Learners((2, 4), gpus_per_learner=1)


def elastic(yard, name="elastic", resources=LEARNERS, **settings):
    return yard.run(name, resources, adaptive=True, **settings)


def gpus(sweep):
    return sweep.amounts.get("GPU", 0)


def test_it_starts_with_what_is_free_between_its_minimum_and_its_maximum():
    def size_beside(taken):
        yard = Yard(node("a", 16, 6))
        yard.run("other", {"gpu": 1}, trials=taken, priority=1)
        return gpus(elastic(yard))

    assert [size_beside(taken) for taken in range(1, 6)] == [4, 4, 3, 2, 0]


def test_it_goes_from_four_learners_to_two_and_back_with_one_restart_each_way():
    yard = Yard(node("a", 8, 2), node("b", 8, 2))
    sweep = elastic(yard)
    assert gpus(sweep) == 4
    urgent = yard.run("urgent", {"gpu": 1}, trials=2, priority=10)
    yard.pass_time(30)
    assert (gpus(sweep), urgent.held) == (2, 2)
    urgent.finish()
    yard.pass_time(1)
    urgent.finish()
    yard.pass_time(60)
    assert (gpus(sweep), sweep.endings) == (4, [Ending.RESIZED] * 2)


def test_it_shrinks_before_anyone_is_evicted():
    yard = Yard(node("a", 8, 5))
    sweep, other = elastic(yard, priority=1), yard.run("other", {"gpu": 1}, adaptive=True)
    yard.run("urgent", {"gpu": 1}, priority=10)
    assert (gpus(sweep), other.endings) == (3, [])


def test_it_is_evicted_whole_rather_than_shrunk_below_its_minimum():
    yard = Yard(node("a", 8, 4))
    sweep = elastic(yard)
    urgent = yard.run("urgent", {"gpu": 3}, priority=10)
    assert (sweep.held, sweep.endings, urgent.held) == (0, [Ending.PREEMPTED], 1)


def test_a_shrinking_trial_keeps_its_place_against_those_who_wait():
    yard = Yard(node("a", 8, 4))
    waiting = yard.submit("waiting", {"gpu": 2}, trials=0, priority=-1)
    sweep = elastic(yard)
    waiting.trials = 1
    waiting.update()
    yard.run("urgent", {"gpu": 2}, priority=10)
    assert (gpus(sweep), waiting.held) == (2, 0)


def test_it_is_not_restarted_for_room_that_is_free_only_for_a_moment():
    yard = Yard(node("a", 8, 3))
    blip = yard.run("blip", {"gpu": 1})
    sweep = elastic(yard)
    for _ in range(5):
        yard.pass_time(COOLDOWN)
        blip.finish()
        yard.pass_time(PATIENCE / 2)
        blip = yard.run("blip", {"gpu": 1})
    assert (gpus(sweep), sweep.endings) == (2, [])


def test_it_grows_onto_a_new_node_and_is_never_killed_for_that():
    yard = Yard(node("a", 8, 2))
    sweep = elastic(yard, grace_period=1)
    sweep.frozen = True
    yard.send(NodeJoined(node("b", 8, 2)))
    yard.pass_time(60)
    assert (sweep.orders, sweep.endings) == ([Order.EVICT], [])
    sweep.frozen = False
    yard.settle()
    assert gpus(sweep) == 4


def test_colocated_learners_do_not_grow_onto_another_node():
    yard = Yard(node("a", 8, 3), node("b", 8, 2))
    sweep = elastic(yard, resources=Learners((2, 4), gpus_per_learner=1, colocate=True))
    yard.pass_time(60)
    assert (gpus(sweep), sweep.endings) == (3, [])


def test_it_grows_no_further_than_its_queues_limit():
    yard = Yard(node("a", 8, 8), queues={"q": {"limit": {"GPU": 3}}})
    sweep = elastic(yard, queue="q")
    yard.pass_time(60)
    assert (gpus(sweep), sweep.endings) == (3, [])


def test_two_equal_elastic_jobs_settle_on_half_each():
    yard = Yard(node("a", 8))
    first, second = (elastic(yard, name, Replicas((1, 8))) for name in ("first", "second"))
    yard.pass_time(30)
    assert first.amounts == second.amounts == {"CPU": 4}
    restarts = len(yard.freed)
    yard.pass_time(60)
    assert len(yard.freed) == restarts <= 3


def test_a_shrink_that_outlasts_the_grace_period_still_comes_back_smaller():
    yard = Yard(node("a", 8, 4))
    sweep = elastic(yard, grace_period=2)
    sweep.frozen = True
    urgent = yard.run("urgent", {"gpu": 1}, priority=10)
    yard.pass_time(2)
    assert (gpus(sweep), sweep.endings, urgent.held) == (3, [Ending.KILLED], 1)
