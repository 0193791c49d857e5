from support.core import FakeCluster, node
from trialyard.model.resources import Learners, Replicas
from trialyard.model.slots import Ending, Order
from trialyard.scheduler.events import NodeJoined
from trialyard.scheduler.growth import COOLDOWN_SECONDS, STABLE_SECONDS

LEARNERS = Learners((2, 4), gpus_per_learner=1)


def elastic(cluster, name="elastic", resources=LEARNERS, **settings):
    return cluster.run(name, resources, adaptive=True, **settings)


def gpus(sweep):
    return sweep.amounts.get("GPU", 0)


def test_it_starts_with_what_is_free_between_its_minimum_and_its_maximum():
    def size_beside(taken):
        cluster = FakeCluster(node("a", 16, 6))
        cluster.run("other", {"gpu": 1}, trials=taken, priority=1)
        return gpus(elastic(cluster))

    assert [size_beside(taken) for taken in range(1, 6)] == [4, 4, 3, 2, 0]


def test_it_goes_from_four_learners_to_two_and_back_with_one_restart_each_way():
    cluster = FakeCluster(node("a", 8, 2), node("b", 8, 2))
    sweep = elastic(cluster)
    assert gpus(sweep) == 4
    urgent = cluster.run("urgent", {"gpu": 1}, trials=2, priority=10)
    cluster.pass_time(30)
    assert (gpus(sweep), urgent.held) == (2, 2)
    urgent.finish()
    cluster.pass_time(1)
    urgent.finish()
    cluster.pass_time(60)
    assert (gpus(sweep), sweep.endings) == (4, [Ending.RESIZED] * 2)


def test_it_shrinks_before_anyone_is_evicted():
    cluster = FakeCluster(node("a", 8, 5))
    sweep, other = elastic(cluster, priority=1), cluster.run("other", {"gpu": 1}, adaptive=True)
    cluster.run("urgent", {"gpu": 1}, priority=10)
    assert (gpus(sweep), other.endings) == (3, [])


def test_it_is_evicted_whole_rather_than_shrunk_below_its_minimum():
    cluster = FakeCluster(node("a", 8, 4))
    sweep = elastic(cluster)
    urgent = cluster.run("urgent", {"gpu": 3}, priority=10)
    assert (sweep.held, sweep.endings, urgent.held) == (0, [Ending.PREEMPTED], 1)


def test_a_shrinking_trial_keeps_its_place_against_those_who_wait():
    cluster = FakeCluster(node("a", 8, 4))
    waiting = cluster.submit("waiting", {"gpu": 2}, trials=0, priority=-1)
    sweep = elastic(cluster)
    waiting.trials = 1
    waiting.update()
    cluster.run("urgent", {"gpu": 2}, priority=10)
    assert (gpus(sweep), waiting.held) == (2, 0)


def test_it_is_not_restarted_for_resources_that_are_free_only_for_a_moment():
    cluster = FakeCluster(node("a", 8, 3))
    blip = cluster.run("blip", {"gpu": 1})
    sweep = elastic(cluster)
    for _ in range(5):
        cluster.pass_time(COOLDOWN_SECONDS)
        blip.finish()
        cluster.pass_time(STABLE_SECONDS / 2)
        blip = cluster.run("blip", {"gpu": 1})
    assert (gpus(sweep), sweep.endings) == (2, [])


def test_it_grows_onto_a_new_node_and_is_never_killed_for_that():
    cluster = FakeCluster(node("a", 8, 2))
    sweep = elastic(cluster, grace_period=1)
    sweep.frozen = True
    cluster.send(NodeJoined(node("b", 8, 2)))
    cluster.pass_time(60)
    assert (sweep.orders, sweep.endings) == ([Order.EVICT], [])
    sweep.frozen = False
    cluster.settle()
    assert gpus(sweep) == 4


def test_colocated_learners_do_not_grow_onto_another_node():
    cluster = FakeCluster(node("a", 8, 3), node("b", 8, 2))
    sweep = elastic(cluster, resources=Learners((2, 4), gpus_per_learner=1, colocate=True))
    cluster.pass_time(60)
    assert (gpus(sweep), sweep.endings) == (3, [])


def test_it_grows_no_further_than_its_queues_limit():
    cluster = FakeCluster(node("a", 8, 8), queues={"q": {"limit": {"GPU": 3}}})
    sweep = elastic(cluster, queue="q")
    cluster.pass_time(60)
    assert (gpus(sweep), sweep.endings) == (3, [])


def test_two_equal_elastic_jobs_settle_on_half_each():
    cluster = FakeCluster(node("a", 8))
    first, second = (elastic(cluster, name, Replicas((1, 8))) for name in ("first", "second"))
    cluster.pass_time(30)
    assert first.amounts == second.amounts == {"CPU": 4}
    restarts = len(cluster.freed)
    cluster.pass_time(60)
    assert len(cluster.freed) == restarts <= 3


def test_a_shrink_that_outlasts_the_grace_period_still_comes_back_smaller():
    cluster = FakeCluster(node("a", 8, 4))
    sweep = elastic(cluster, grace_period=2)
    sweep.frozen = True
    urgent = cluster.run("urgent", {"gpu": 1}, priority=10)
    cluster.pass_time(2)
    assert (gpus(sweep), sweep.endings, urgent.held) == (3, [Ending.KILLED], 1)


def test_a_trial_that_restarts_to_grow_does_not_lose_the_room_to_an_older_one_of_its_size():
    cluster = FakeCluster(node("a", cpu=4))
    sweep = cluster.run("sweep", Replicas((1, 3)), trials=2, adaptive=True)
    cluster.join(node("b", cpu=1))
    cluster.pass_time(30)
    assert (sorted(map(len, sweep.nodes)), len(sweep.endings)) == ([2, 3], 1)


def test_a_trial_that_shrinks_for_one_with_smaller_bundles_does_not_take_the_room_back():
    cluster = FakeCluster(node("a", 64, 4))
    large, small = (elastic(cluster, str(gpu), Replicas((1, 8), cpu=0.1, gpu=gpu)) for gpu in (1, 0.5))
    cluster.pass_time(60)
    assert small.sizes[0] > 1 and gpus(large) < 3 and len(cluster.freed) <= 6
