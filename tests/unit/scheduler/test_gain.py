"""Elastic trials whose jobs name a progress metric."""

import pytest

from support.core import FakeCluster, node
from trialyard.manager.trial_sizes import trial_sizes
from trialyard.model.job_updates import Speed
from trialyard.model.resources import Learners, Replicas
from trialyard.model.slots import Ending, Order
from trialyard.rpc.records import measured_rates
from trialyard.scheduler.events import JobSuspended, NodeDrained, SlotReport
from trialyard.scheduler.speedup import Curve

UP_TO_16 = Replicas((1, 16), cpu=1, gpu=1)


def linear(size):
    return 10.0 * size


def flat(size):
    return 10.0


def gpus(count, **more):
    return FakeCluster(node("a", 64, count), **more)


def start(cluster, rate, resources=UP_TO_16, **settings):
    return cluster.run(f"job-{len(cluster.sweeps)}", resources, adaptive=True, rate=rate, **settings)


def reason(sweep):
    ((size,), _) = trial_sizes(sweep.job)
    return size.reason


def test_a_curve_passes_through_what_was_measured_and_hopes_for_no_more_than_that_shows():
    curve = Curve(((1, 10.0), (4, 40.0), (8, 30.0)), 1, 64)
    assert [curve.rate(size) for size in (1, 2, 4, 8, 16)] == pytest.approx([10, 20, 40, 30, 30])
    assert max(curve.values) == 32 and max(curve.values, key=curve.value) == 4
    assert 10 < Curve(((1, 10.0),), 1, 64).rate(4) < 40


def test_it_starts_at_its_minimum_and_grows_only_once_it_is_measured():
    cluster = gpus(16)
    sweep = start(cluster, linear)
    sweep.measure()
    cluster.pass_time(30)
    assert sweep.sizes == [1] and "yet to be measured" in reason(sweep)
    cluster.train(90)
    assert (sweep.sizes, len(sweep.endings)) == ([16], 2) and "the most" in reason(sweep)


@pytest.mark.parametrize("rates", [(linear, flat), (flat, linear)])
@pytest.mark.parametrize("lead_seconds", [0, 120])
def test_the_one_that_scales_gets_the_gpus(rates, lead_seconds):
    cluster, sweeps = gpus(8), {}
    for rate in rates:
        sweeps[rate] = start(cluster, rate)
        cluster.train(lead_seconds)
    cluster.train(200)
    assert (sweeps[linear].sizes, sweeps[flat].sizes) == ([7], [1])
    assert all(len(each.endings) <= 5 and set(each.endings) == {Ending.RESIZED} for each in sweeps.values())
    assert "stopped growing" in reason(sweeps[flat]) and "may gain" in reason(sweeps[linear])


@pytest.mark.parametrize(
    ("rate", "size"), [(flat, 1), (lambda size: min(size, 4), 4), (lambda size: 1 / size, 1)]
)
def test_it_gives_back_what_it_cannot_use_although_nobody_waits(rate, size):
    cluster = gpus(16)
    sweep = start(cluster, rate)
    cluster.train(200)
    assert sweep.sizes == [size] and "given the rest back" in reason(sweep)


def test_the_unit_of_a_metric_does_not_matter():
    cluster = gpus(8)
    sweeps = [start(cluster, lambda size, unit=unit: size * unit) for unit in (1e-6, 1e9)]
    cluster.train(200)
    assert [each.sizes for each in sweeps] == [[4], [4]]


@pytest.mark.parametrize(("restart_seconds", "size"), [(1, 4), (120, 3)])
def test_a_small_gain_is_taken_only_if_a_resize_is_cheap(restart_seconds, size):
    cluster = gpus(4)
    sweep = start(cluster, linear, Replicas((3, 4), gpu=1))
    sweep.restart_seconds = restart_seconds
    cluster.train(100)
    assert sweep.sizes == [size]


def test_a_trial_is_never_killed_for_anothers_gain():
    cluster = gpus(8)
    first = start(cluster, lambda size: size**0.5, grace_period=1)
    cluster.train(100)
    second = start(cluster, linear)
    first.frozen = True
    cluster.train(100)
    assert (first.orders, second.sizes) == ([Order.EVICT], [1]) and "job-2" in reason(first)
    first.frozen = False
    cluster.train(100)
    assert second.sizes > first.sizes and Ending.KILLED not in first.endings


def test_a_trial_that_waits_long_for_an_equals_checkpoint_takes_what_is_free_meanwhile():
    cluster = gpus(11)
    first = start(cluster, lambda size: size**0.5, Replicas((1, 8), gpu=1))
    cluster.train(200)
    first.frozen = True
    second = start(cluster, linear)
    cluster.train(50)
    assert second.sizes == [1] and "trials that shrink for it" in reason(second)
    cluster.train(100)
    assert (first.orders, second.sizes, len(second.endings)) == ([Order.EVICT], [3], 1)
    first.frozen = False
    cluster.train(100)
    assert second.sizes > first.sizes


def test_why_tells_a_trial_that_is_about_to_grow_from_one_that_has_no_room():
    cluster = gpus(4)
    sweep = start(cluster, linear)
    measured(sweep, {1: 10}, attempt_seconds=3)
    assert "only a few seconds" in reason(sweep)
    cluster.pass_time(5.5)
    assert reason(sweep) == "It is about to grow."
    cluster.pass_time(5)
    measured(sweep, {1: 10, 4: 40}, attempt_seconds=30)
    assert sweep.sizes == [4] and "The rest is" in reason(sweep)


def test_a_deadline_stays_in_the_name_of_the_job_that_set_it():
    cluster = gpus(9)
    holder = start(cluster, lambda size: size**0.5, Replicas((1, 8), gpu=1), grace_period=600)
    cluster.train(100)
    start(cluster, linear)
    holder.frozen = True
    cluster.train(30)
    urgent = cluster.run("urgent", {"gpu": 1}, priority=1)
    (lease,) = holder.leases
    assert len(lease.keep) < 7 and lease.deadline and lease.preempted_by == urgent.job.title


def test_a_higher_priority_goes_first_however_little_it_gains():
    cluster = gpus(8)
    keen = start(cluster, linear)
    cluster.train(100)
    urgent = start(cluster, lambda size: size**0.6, priority=1, resources=Replicas((1, 6), gpu=1))
    cluster.train(200)
    assert (urgent.sizes, keen.sizes) == ([6], [2])


def test_queues_keep_their_weights_and_limits():
    cluster = gpus(16, queues={"a": {"weight": 3}, "b": {}, "c": {"limit": {"GPU": 4}, "weight": 9}})
    rates = {"a": lambda size: size**0.7, "b": linear, "c": linear}
    sweeps = [start(cluster, rate, queue=queue) for queue, rate in rates.items()]
    cluster.train(300)
    assert [each.sizes for each in sweeps] in ([[9], [3], [4]], [[8], [4], [4]])


def test_a_user_with_many_jobs_weighs_as_much_as_one_with_one():
    cluster = gpus(16)
    many, one = [start(cluster, linear, user="ada") for _ in range(4)], start(cluster, linear, user="ben")
    cluster.train(300)
    assert 6 <= one.sizes[0] <= 10 and sum(each.sizes[0] for each in (*many, one)) == 16


def test_gain_decides_between_users_too():
    cluster = gpus(16)
    weak, strong = start(cluster, lambda size: size**0.4, user="ada"), start(cluster, linear, user="ben")
    cluster.train(300)
    assert strong.sizes[0] >= 2 * weak.sizes[0] > 2


def test_a_job_that_names_no_metric_gets_its_even_share_and_what_others_cannot_use():
    cluster = gpus(13)
    plain, scales, stuck = start(cluster, None), start(cluster, linear), start(cluster, flat)
    cluster.train(300)
    assert (plain.sizes, scales.sizes, stuck.sizes) == ([6], [6], [1])


def test_learners_are_counted_without_their_main_process():
    cluster = gpus(8)
    sweep = start(cluster, lambda size: min(size, 2), Learners((1, 8), gpus_per_learner=1))
    cluster.train(200)
    ((size,), _) = trial_sizes(sweep.job)
    assert (size.size, size.unit, size.measured.rates[1]) == (sweep.amounts["GPU"], "learner", 1)
    assert size.size == 2


def test_a_trial_that_begins_in_a_grown_slot_is_measured_at_its_minimum_too():
    cluster = gpus(8)
    sweep = start(cluster, linear)
    cluster.train(100)
    sweep.rate, sweep.trials = flat, 2
    sweep.finish()
    cluster.train(15)
    assert sweep.sizes == [8]
    cluster.train(200)
    assert sweep.sizes == [1]


def test_a_trial_that_scales_only_later_is_tried_again():
    cluster = gpus(8)
    sweep = start(cluster, flat)
    cluster.train(300)
    sweep.rate = linear
    cluster.train(900)
    assert sweep.sizes == [8]


def test_sizes_outlast_a_restart_of_the_manager():
    cluster = gpus(8)
    sweeps = start(cluster, linear), start(cluster, flat)
    cluster.train(200)
    granted = cluster.ledger.next_lease
    cluster.restart()
    cluster.train(100)
    assert [each.sizes for each in sweeps] == [[7], [1]] and cluster.ledger.next_lease == granted


def test_a_lease_that_a_drain_takes_is_not_shrunk_instead():
    cluster = FakeCluster(node("a", 64, 4), node("b", 64, 4))
    weak = start(cluster, lambda size: size**0.5)
    cluster.train(100)
    start(cluster, linear)
    weak.frozen = True
    cluster.send(NodeDrained(weak.nodes[0][0]))
    cluster.train(20)
    assert [(lease.order, lease.keep) for lease in weak.leases] == [(Order.EVICT, ())]


def measured(sweep, rates, **more):
    """In place of its meter."""
    (lease,) = sweep.leases
    speed = Speed(tuple(rates.items()), **more)
    sweep.rate = None
    sweep.update([SlotReport(lease.id, lease.slot, lease.runs, 0, speed)])


def eight_held_and_one_new():
    cluster = gpus(9)
    holder = start(cluster, linear, Replicas((1, 8), gpu=1))
    cluster.train(100)
    return cluster, holder, start(cluster, linear, Replicas((1, 2), gpu=1))


@pytest.mark.parametrize(("restart_seconds", "sizes"), [(0, [7, 2]), (120, [8, 1])])
def test_the_losers_restart_counts_against_the_gain(restart_seconds, sizes):
    cluster, holder, taker = eight_held_and_one_new()
    measured(holder, {1: 1, 4: 4, 8: 8}, restart_seconds=restart_seconds)
    measured(taker, {1: 1, 2: 1.6})
    cluster.pass_time(20)
    assert holder.sizes + taker.sizes == sizes


def test_a_trial_that_has_had_much_gets_less_than_a_new_one():
    cluster = gpus(16)
    old = start(cluster, linear)
    cluster.train(100)
    cluster.train(24 * 3600, step=3600)
    new = start(cluster, linear)
    cluster.train(200)
    assert new.sizes[0] >= 3 * old.sizes[0]


@pytest.mark.parametrize("hindrance", ["suspended", "has idled"])
def test_nothing_is_taken_from_a_suspended_job_or_by_one_that_lost_idle_gpus(hindrance):
    cluster, holder, taker = eight_held_and_one_new()
    if hindrance == "suspended":
        cluster.send(JobSuspended(holder.number))
    taker.job.just_lost_idle_gpus = hindrance != "suspended"
    cluster.train(60)
    assert (holder.sizes, holder.orders) == ([8], [Order.KEEP])


def test_one_that_has_given_way_to_an_equal_keeps_its_fair_share_against_other_jobs():
    cluster = gpus(4)
    ada = start(cluster, linear, Replicas((1, 32), gpu=1), user="ada")
    cluster.train(100)
    ben = start(cluster, linear, Replicas((1, 2), gpu=1), user="ben")
    cluster.train(100)
    plain = start(cluster, None, Replicas((1, 32), gpu=1), user="cy")
    cluster.join(node("b", 64, 28))
    cluster.train(300)
    assert ben.sizes == [2] and abs(ada.sizes[0] - plain.sizes[0]) <= 2


def test_rates_of_sizes_that_it_can_no_longer_have_do_no_harm():
    cluster = gpus(17)
    holder = start(cluster, linear, Replicas((8, 16), gpu=1))
    cluster.train(100)
    measured(holder, {1: 1})
    taker = start(cluster, linear)
    cluster.train(100)
    assert holder.sizes[0] >= 8 and taker.sizes[0] > 1


def test_a_size_that_may_be_tried_again_stays_on_its_curve_meanwhile():
    cluster = gpus(4)
    sweep = start(cluster, flat)
    cluster.train(100)
    cluster.run("urgent", {"gpu": 3}, priority=1)
    cluster.train(900)
    ((size,), _) = trial_sizes(sweep.job)
    assert measured_rates(size) == [(1, 10), (4, 10)] and "stopped growing. It may try again" in size.reason


def test_a_trial_that_levels_off_between_two_measured_sizes_is_found_out_on_a_full_cluster():
    cluster = gpus(8)
    sweeps = start(cluster, lambda size: min(size, 2)), start(cluster, linear)
    cluster.train(200)
    assert [each.sizes for each in sweeps] == [[2], [6]]
