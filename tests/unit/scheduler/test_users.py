"""Shares between the users of a queue, their limit, and their past use."""

from random import Random

import pytest

import trialyard as ty
from support.core import FakeCluster, node
from trialyard.model.slots import Order

MANY = 10_000
DAY = 86400


def cluster_of(cpus, is_sampled=False, **default):
    cluster = FakeCluster(node("a", cpus), queues={"default": default})
    if is_sampled:
        cluster.core.sampling_threshold = 0
    return cluster


def grants_during(cluster, rounds, seconds=1):
    before = cluster.ledger.next_lease
    cluster.finish_trials(rounds, seconds)
    return cluster.ledger.next_lease - before


either_search = pytest.mark.parametrize("is_sampled", [False, True], ids=["whole", "sampled"])


@either_search
def test_many_jobs_get_no_more_than_one_and_share_their_users_part(is_sampled):
    cluster = cluster_of(8, is_sampled)
    many = [cluster.run(f"ada-{n}", trials=MANY, user="ada") for n in range(4)]
    cluster.finish_trials(3)
    one = cluster.run("ben", trials=MANY, user="ben")
    cluster.finish_trials(5)
    assert (one.held, [each.held for each in many]) == (4, [1, 1, 1, 1])
    assert grants_during(cluster, 3) == 0


def test_free_room_goes_to_the_user_who_holds_less_before_an_older_job_that_holds_nothing():
    cluster = cluster_of(3)
    cluster.run("first", trials=2, user="ada")
    leaving = cluster.run("leaving", user="cy")
    older, newer = cluster.run("older", user="ada"), cluster.run("newer", user="ben")
    leaving.finish()
    assert (older.held, newer.held) == (0, 1)


@pytest.mark.parametrize("seed", range(12))
def test_shares_become_even_between_users_and_then_between_their_jobs_and_stay(seed):
    random = Random(seed)
    cpus, limit = random.randint(3, 9), random.choice([2, 3, 100])
    cluster = cluster_of(cpus, seed % 2, user_limit={"CPU": limit})
    for number in range(random.randint(3, 6)):
        user = random.choice(["ada", "ada", "ben", "cy"])
        cluster.run(f"sweep-{number}", trials=MANY, adaptive=random.random() < 0.5, user=user)
    cluster.finish_trials(6, seconds=3)
    held = cluster.held_by_user()
    assert sum(held.values()) == min(cpus, limit * len(held))
    assert max(held.values()) - min(held.values()) <= 1
    for user in held:
        own = [sweep.held for sweep in cluster.sweeps if sweep.job.user == user]
        assert max(own) - min(own) <= 1
    assert grants_during(cluster, 2, seconds=3) == 0


@either_search
def test_a_users_jobs_even_out_although_the_same_request_of_another_user_must_wait(is_sampled):
    cluster = cluster_of(7, is_sampled)
    cluster.run("ben", trials=MANY, user="ben")
    first = cluster.run("first", trials=MANY, user="ada")
    cluster.finish_trials(4)
    cluster.join(node("b", 1))
    cluster.settle()
    second = cluster.run("second", trials=MANY, user="ada")
    cluster.finish_trials(4)
    assert (first.held, second.held) == (2, 2)


def test_priorities_and_guarantees_come_before_a_users_share():
    cluster = FakeCluster(node("a", 4), queues={"own": {"guarantee": {"CPU": 1}}})
    cluster.run("ben", trials=MANY, adaptive=True, user="ben")
    urgent = cluster.run("urgent", trials=MANY, adaptive=True, priority=1, user="ada")
    assert urgent.held == 4
    cluster.run("own", trials=MANY, queue="own", user="ada")
    cluster.finish_trials(2)
    assert cluster.held_by_user() == {"ada": 4, "ben": 0}


@either_search
def test_elastic_trials_grow_and_shrink_to_even_shares_between_users(is_sampled):
    cluster = cluster_of(12, is_sampled)
    sweeps = [
        cluster.run(f"sweep-{number}", ty.Replicas((1, 12)), adaptive=True, user=user)
        for number, user in enumerate(["ada", "ada", "ada", "ben"])
    ]
    cluster.pass_time(40)
    assert [each.amounts["CPU"] for each in sweeps] == [2, 2, 2, 6]
    granted = cluster.ledger.next_lease
    cluster.pass_time(15)
    assert cluster.ledger.next_lease == granted


def test_another_users_small_trials_do_not_starve_a_gang():
    cluster = cluster_of(4)
    cluster.run("small", trials=MANY, user="ben")
    gang = cluster.run("gang", {"cpu": 4}, user="ada")
    cluster.finish_trials(2, seconds=4)
    assert gang.held or gang.finished


def test_one_more_job_that_holds_nothing_takes_nothing_from_a_user_who_holds_no_more():
    cluster = cluster_of(4)
    cluster.run("shell", {"cpu": 2}, pinned=True, user="ada")
    small = cluster.run("small", trials=MANY, user="ben")
    cluster.run("gang", {"cpu": 2}, user="ada")
    cluster.pass_time(5)
    assert small.orders == [Order.KEEP] * 2


# The user_limit


@either_search
def test_a_users_jobs_share_the_user_limit_and_others_use_the_rest(is_sampled):
    cluster = cluster_of(9, is_sampled, user_limit={"CPU": 4})
    first, second = (cluster.run(name, trials=MANY, user="ada") for name in ("first", "second"))
    other = cluster.run("other", trials=MANY, user="ben")
    assert (first.held, second.held, other.held) == (4, 0, 4)
    cluster.finish_trials(4)
    assert (first.held, second.held, other.held, other.endings) == (2, 2, 4, [])


def test_a_request_above_the_user_limit_is_refused_and_a_dry_run_counts_with_it():
    cluster = cluster_of(8, user_limit={"CPU": 2})
    assert (
        "needs 3 CPU, but queue 'default' limits each user to 2 CPU" in cluster.run("big", {"cpu": 3}).refusal
    )
    assert cluster.validate().max_concurrent == 2


def test_an_urgent_job_of_a_user_at_the_limit_evicts_only_that_users_trial():
    cluster = cluster_of(4, user_limit={"CPU": 2})
    own = cluster.run("own", trials=2, adaptive=True, user="ada")
    other = cluster.run("other", trials=2, adaptive=True, priority=-1, user="ben")
    urgent = cluster.run("urgent", priority=5, user="ada")
    assert (own.held, urgent.held, other.held, other.endings) == (1, 1, 2, [])


def test_an_elastic_trial_grows_only_up_to_the_user_limit():
    cluster = cluster_of(8, user_limit={"CPU": 3})
    single = cluster.run("single", user="ada")
    elastic = cluster.run("elastic", ty.Replicas((1, 8)), adaptive=True, user="ada")
    assert elastic.amounts == {"CPU": 2}
    single.finish()
    cluster.pass_time(10)
    assert elastic.amounts == {"CPU": 3}


# Past use


def contest(cpus, resources=None, **configured):
    cluster = cluster_of(cpus)
    cluster.configure(**configured)
    cluster.run("heavy", resources, trials=MANY, user="ada")
    cluster.run("light", trials=MANY, user="ben")
    cluster.finish_trials(4, seconds=4)
    return cluster


def test_last_weeks_heavy_user_yields_until_that_has_decayed():
    cluster = contest(4, half_life=7 * DAY, past_use={"ada": 4})
    assert cluster.held_by_user() == {"ada": 0, "ben": 4}
    cluster.finish_trials(12, seconds=4 * DAY)
    assert cluster.held_by_user() == {"ada": 2, "ben": 2}


def test_without_a_half_life_only_what_is_held_now_counts():
    assert contest(4, past_use={"ada": 4}).held_by_user() == {"ada": 2, "ben": 2}


def test_past_use_builds_up_while_slots_are_held_and_halves_in_each_half_life():
    cluster = cluster_of(4)
    cluster.configure(half_life=100)
    sweep, pending = cluster.run("sweep", trials=4, user="ada"), cluster.ledger.pending
    cluster.wait(100)
    assert pending.past_share(sweep.job.queue, "ada") == pytest.approx(0.5)
    sweep.cancel()
    cluster.wait(200)
    assert pending.past_share(sweep.job.queue, "ada") == pytest.approx(0.125)
    cluster.wait(10_000)
    assert not sweep.job.queue.past_use


def test_a_heavy_user_does_not_take_slots_back_by_asking_for_larger_ones():
    cluster = contest(4, {"cpu": 2}, half_life=7 * DAY, past_use={"ada": 4})
    assert grants_during(cluster, 6, seconds=4) == 0
    assert cluster.held_by_user() == {"ada": 0, "ben": 4}


def test_past_use_only_delays_a_gang():
    cluster = contest(4, {"cpu": 4}, half_life=DAY, past_use={"ada": 4})
    cluster.finish_trials(6, seconds=DAY / 2)
    assert cluster.sweeps[0].finished


def test_users_with_equal_past_use_do_not_pass_an_odd_slot_back_and_forth():
    cluster = contest(3, half_life=DAY, past_use={"ada": 1.5, "ben": 1.5})
    assert grants_during(cluster, 20, seconds=60) == 0


def test_with_a_half_life_users_take_turns_on_a_single_slot():
    cluster = contest(1, half_life=100)
    cluster.finish_trials(40, seconds=10)
    heavy, light = (each.finished for each in cluster.sweeps)
    assert abs(heavy - light) <= 4
