import itertools
import random
from collections import Counter

import pytest

from trialyard.model.labels import mismatch
from trialyard.model.quantities import STEP, make_bundle, parse_amounts
from trialyard.model.request import PACK, SPREAD, STRATEGIES, STRICT_PACK, STRICT_SPREAD, Request
from trialyard.model.specs import NodeSpec
from trialyard.scheduler.free_resources import FreeResources
from trialyard.scheduler.placement import pieces_on, place
from trialyard.scheduler.policy import POLICIES, BestFit, LeastWaste
from trialyard.scheduler.pool import Pool


def bundle(**amounts):
    return make_bundle(parse_amounts(amounts, "bundle"))


def free(labels=None, **amounts):
    return FreeResources.of(NodeSpec("", "", dict(bundle(**amounts)), labels or {}))


def pool_of(policy=None, **free_by_node):
    pool = Pool(policy or LeastWaste())
    for name, each in free_by_node.items():
        pool.set(name, each)
    return pool


def taught(*bundles, selector=()):
    policy = LeastWaste()
    for each in bundles * 50:
        policy.observe(each, selector)
    return policy


def nodes_for(pool, *bundles, **settings):
    placement = place(pool, Request(bundles, **settings))
    return placement and [piece.node for piece in placement]


class Counting(BestFit):
    scored = 0

    def scores(self, free_by_node, bundle):
        self.scored += len(free_by_node)
        return super().scores(free_by_node, bundle)


def test_a_fraction_never_spans_devices():
    left = free(GPU=2).take(bundle(GPU=0.6)).take(bundle(GPU=0.6))
    assert left.amount("GPU") == 0.8 * STEP
    assert left.short(bundle(GPU=0.5)) == "GPU"
    assert left.copies(bundle(GPU=0.3)) == 2


def test_a_fraction_takes_the_tightest_device_and_whole_gpus_the_lowest_unused():
    left = FreeResources({}, (STEP, 7000, STEP, 4000, STEP), {})
    assert left.pick_devices(bundle(GPU=0.3)) == (3,)
    assert left.pick_devices(bundle(GPU=0.5)) == (1,)
    assert left.pick_devices(bundle(GPU=0.8)) == (0,)
    assert left.pick_devices(bundle(GPU=2)) == (0, 2)
    assert left.pick_devices(bundle(GPU=0)) == ()


def test_equal_scores_go_to_nodes_in_the_order_of_joining_whatever_their_group():
    pool, whole = Pool(BestFit()), bundle(CPU=4)
    for name, zone in zip("abcd", "xyyx", strict=True):
        pool.set(name, FreeResources.of(NodeSpec(name, name, dict(whole), {"zone": zone})))
    taken = []
    while name := pool.best(whole, ()):
        pool.set(name, pool.free_by_node[name].take(whole))
        taken.append(name)
    assert taken == list("abcd")


def test_best_fit_counts_a_gpu_as_sixteen_cpus():
    assert nodes_for(pool_of(BestFit(), a=free(CPU=20), b=free(CPU=5, GPU=1)), bundle(CPU=1)) == ["a"]
    assert nodes_for(pool_of(BestFit(), a=free(CPU=22), b=free(CPU=5, GPU=1)), bundle(CPU=1)) == ["b"]


@pytest.mark.parametrize("special", [{"GPU": 1}, {"licence": 1}])
def test_plain_work_spares_nodes_with_something_special(special):
    assert nodes_for(pool_of(special=free(CPU=2, **special), plain=free(CPU=64)), bundle(CPU=1)) == ["plain"]


@pytest.mark.parametrize("parts", [1, 2])
def test_cpu_work_does_not_strand_a_gpu_where_best_fit_would(parts):
    free_by_node = {"tight": free(CPU=8, GPU=1), "roomy": free(CPU=32, GPU=1)}
    work = [bundle(CPU=8 / parts)] * parts
    assert nodes_for(pool_of(BestFit(), **free_by_node), *work) == ["tight"] * parts
    assert nodes_for(pool_of(taught(bundle(CPU=8, GPU=1)), **free_by_node), *work) == ["roomy"] * parts


def test_a_fraction_goes_where_it_leaves_no_sliver():
    free_by_node = {"sliver": FreeResources({}, (5000,), {}), "usable": FreeResources({}, (8000,), {})}
    assert nodes_for(pool_of(taught(bundle(GPU=0.5)), **free_by_node), bundle(GPU=0.3)) == ["usable"]


def test_work_that_runs_anywhere_spares_the_model_that_others_insist_on():
    policy = taught(bundle(GPU=1), selector=(("model", "t4"),))
    pool = pool_of(policy, t4=free({"model": "t4"}, GPU=1), other=free({"model": "p100"}, GPU=4))
    assert nodes_for(pool, bundle(GPU=1)) == ["other"]


def test_the_policy_follows_a_change_of_mix():
    policy = taught(bundle(GPU=0.5))
    pool = pool_of(policy, a=FreeResources({}, (5000,), {}), b=FreeResources({}, (8000,), {}))
    assert nodes_for(pool, bundle(GPU=0.3)) == ["b"]
    for _ in range(10_000):
        policy.observe(bundle(GPU=0.8), ())
    assert nodes_for(pool, bundle(GPU=0.3)) == ["a"]


def test_a_steady_mix_stops_costing_new_scores():
    chance, policy = random.Random(0), LeastWaste()
    shapes = [bundle(CPU=cpu, GPU=gpu) for cpu in (1, 4, 16) for gpu in (0, 0.25, 0.5, 1)]
    epochs = []
    for _ in range(10_000):
        policy.observe(chance.choice(shapes), ())
        epochs.append(policy.epoch)
    assert 0 < epochs[2000] == epochs[-1]


def test_only_nodes_that_changed_are_scored_again():
    policy = Counting()
    pool = pool_of(policy, **{f"n{i}": free(CPU=10 + i % 100) for i in range(1000)})
    pool.best(bundle(CPU=1), ())
    assert policy.scored == 100
    pool.set("n7", free(CPU=1))
    assert pool.best(bundle(CPU=1), ()) == "n7"
    assert policy.scored == 101


def test_a_gang_costs_no_more_scores_on_ten_times_the_nodes():
    def scored(nodes):
        policy = Counting()
        pool = pool_of(policy, **{f"n{i}": free(CPU=10 + i, GPU=4) for i in range(nodes)})
        gang = [bundle(CPU=1, GPU=1)] * 10
        nodes_for(pool, *gang, gang=10)
        policy.scored = 0
        assert sorted(Counter(nodes_for(pool, *gang, gang=10)).values()) == [2, 4, 4]
        return policy.scored

    assert scored(1000) == scored(100)


def test_a_gang_finds_the_few_large_nodes_among_many_small_ones():
    small = {f"n{i}": free(CPU=10 + i, GPU=1) for i in range(200)}
    pool = pool_of(**small, five=free(CPU=500, GPU=5), seven=free(CPU=500, GPU=7))
    assert nodes_for(pool, *[bundle(CPU=1, GPU=1)] * 12, gang=12) == ["seven"] * 7 + ["five"] * 5


def test_a_colocated_gang_waits_for_one_node_though_its_driver_may_sit_elsewhere():
    work = bundle(CPU=4), *[bundle(GPU=1)] * 3
    pool = pool_of(a=free(GPU=2), b=free(GPU=2), c=free(CPU=4))
    assert nodes_for(pool, *work, gang=3, colocate=True) is None
    pool.set("b", free(GPU=3))
    assert nodes_for(pool, *work, gang=3, colocate=True) == ["c", "b", "b", "b"]


@pytest.mark.parametrize(
    ("strategy", "counts"), [(PACK, [3]), (STRICT_PACK, [3]), (SPREAD, [1, 2]), (STRICT_SPREAD, [])]
)
def test_each_strategy_lays_three_bundles_on_two_nodes_its_own_way(strategy, counts):
    nodes = nodes_for(pool_of(a=free(CPU=4), b=free(CPU=4)), *[bundle(CPU=1)] * 3, strategy=strategy)
    assert sorted(Counter(nodes).values()) == counts


def random_bundle(chance):
    return bundle(CPU=chance.randint(1, 4), GPU=chance.choice([0, 0, 0.3, 0.5, 0.7, 1, 2]))


@pytest.mark.parametrize("policy", POLICIES)
def test_the_index_agrees_with_scoring_every_node(policy):
    chance, pool = random.Random(1), Pool(POLICIES[policy]())
    held = []
    for step in range(1500):
        if step < 20 or chance.random() < 0.02:
            name = f"n{chance.randrange(20)}"
            held = [each for each in held if each.node != name]
            fresh = free({"zone": chance.choice("ab")}, CPU=chance.choice([8, 16]), GPU=chance.randint(0, 4))
            pool.set(name, fresh if chance.random() < 0.9 else None)
        if held and chance.random() < 0.5:
            node, asked, devices = held.pop(chance.randrange(len(held)))
            pool.set(node, pool.free_by_node[node].give(asked, devices))
        asked, selector = random_bundle(chance), chance.choice([(), (("zone", "a"),)])
        pool.policy.observe(asked, selector)
        able = {
            n: r for n, r in pool.free_by_node.items() if not (r.short(asked) or mismatch(selector, r.labels))
        }
        scores = dict(zip(able, pool.policy.scores(list(able.values()), asked), strict=True))
        ranked = [name for kind in pool.ranked(asked, selector) for name in kind.nodes]
        assert sorted(ranked) == sorted(able)
        assert [scores[name] for name in ranked] == sorted(scores.values())
        assert pool.best(asked, selector) == (ranked[0] if ranked else None)
        for piece in place(pool, Request((asked,), selector=selector)) or ():
            held.append(piece)
            pool.set(piece.node, pool.free_by_node[piece.node].take(asked, piece.devices))


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_request_is_placed_exactly_when_some_choice_of_nodes_would_do(strategy):
    chance, outcomes = random.Random(2), Counter()
    for _ in range(300):
        pool = pool_of(**{name: free(CPU=chance.randint(1, 8), GPU=chance.randint(0, 3)) for name in "abcd"})
        bundles = tuple(random_bundle(chance) for _ in range(chance.randint(2, 4)))
        sizes = {STRICT_PACK: [1], STRICT_SPREAD: [len(bundles)]}.get(strategy, range(1, 5))
        ways = [
            list(nodes)
            for nodes in itertools.product("abcd", repeat=len(bundles))
            if len(set(nodes)) in sizes and pieces_on(pool.free_by_node, bundles, nodes)
        ]
        nodes = nodes_for(pool, *bundles, strategy=strategy)
        assert nodes in ways if ways else nodes is None
        outcomes[bool(ways)] += 1
    assert min(outcomes[True], outcomes[False]) > 10
