"""Which devices the agent gives to Ray's workers."""

import pytest

from trialyard.model.quantities import STEP
from trialyard.node.gpu_table import GpuTable
from trialyard.rpc import manager_pb2 as pb


def lease(number, ids, amount=STEP):
    return pb.NodeLease(id=number, gpus={0: pb.NodeLease.Gpus(ids=ids, amount=amount)})


def claim(table, holder, gpus):
    """It gives no device in place of waiting."""
    return table.claim(holder, int(gpus * STEP), is_wanted=lambda: False)


@pytest.fixture
def table():
    return GpuTable(list("abcd"), lambda: None)


def test_the_workers_of_a_bundle_divide_its_devices_among_them(table):
    table.add(lease(1, "db"))
    with claim(table, (1, 0), 0.5) as first, claim(table, (1, 0), 1) as second:
        with claim(table, (1, 0), 0.5) as third, claim(table, (1, 0), 0.1) as fourth:
            assert (first, second, third, fourth) == (["d"], ["b"], ["d"], [])
        assert table.outside() == {}
    with claim(table, (1, 0), 2) as both, claim(table, (2, 0), 1) as unknown:
        assert (both, unknown) == (["d", "b"], [])


def test_a_worker_outside_gets_what_no_lease_holds_and_no_device_with_a_problem(table):
    table.add(lease(1, "a"))
    table.add(lease(2, "c", STEP // 2))
    table.set_unusable({"b"})
    with claim(table, None, 0.25) as part, claim(table, None, 2) as too_many, claim(table, None, 1) as whole:
        assert (part, too_many, whole) == (["c"], [], ["d"])
        assert table.outside() == {"c": STEP // 4, "d": STEP}
    table.remove(1)
    with claim(table, None, 2) as two:
        assert two == ["a", "d"]
    assert table.outside() == {}


def test_a_lease_whose_device_a_worker_outside_took_first_gets_none(table):
    with claim(table, None, 0.5):
        assert not table.add(lease(1, "ab"))
        assert table.add(lease(2, "a", STEP // 2))
        with claim(table, (1, 0), 1) as ids:
            assert ids == []
