"""Whatever the order in which an old stream ends and a new one starts, a connected peer lives."""

import pytest

from trialyard.rpc import manager_pb2 as pb


def replace_stream(stepped, old, reconnect, order):
    """Each word of `order` is one thing that the manager notices."""
    for what in order.split():
        if what == "new":
            new = reconnect()
        elif what == "break":
            old.break_off()
        elif what == "brief":
            # A third stream, which breaks before a tick has accepted it.
            brief = reconnect()
            stepped.read()
            brief.break_off()
        else:
            stepped.tick()
            continue
        stepped.read()
    return new


ORDERS = ["new break", "break new", "new tick break", "break tick new", "break tick brief new", "brief new"]


@pytest.mark.parametrize("order", ORDERS)
def test_an_agent_that_reconnects_as_its_old_stream_ends_lives(stepped, order):
    old = stepped.agent("a")
    stepped.step()
    new = replace_stream(stepped, old, lambda: stepped.agent("a"), order)
    for _ in range(15):
        stepped.step(1)
        new.send(pb.AgentReport())
    assert stepped.node("a").state == "alive" and not new.task.done()


@pytest.mark.parametrize("order", ORDERS)
def test_a_driver_that_reconnects_as_its_old_stream_ends_keeps_its_job(stepped, order):
    old = stepped.driver("sweep", trials=0)
    stepped.step()
    new = replace_stream(stepped, old, lambda: stepped.driver("sweep", trials=0), order)
    for _ in range(15):
        stepped.step(1)
    assert stepped.job("sweep").state == "waiting" and not new.task.done()


@pytest.mark.parametrize("accepted", [False, True])
def test_an_agent_that_reconnects_as_its_silence_runs_out_lives(stepped, accepted):
    stepped.agent("a")
    stepped.step()
    stepped.step(9.9)
    new = stepped.agent("a")
    stepped.read()
    if accepted:
        stepped.tick()
    stepped.tick(1)
    stepped.step(1)
    assert stepped.node("a").state == "alive" and not new.task.done()


def test_a_driver_that_reconnects_as_its_silence_runs_out_is_not_suspended(stepped):
    stepped.agent("a")
    stepped.driver("sweep", heartbeats=True)
    stepped.step()
    stepped.step(5.9)
    new = stepped.driver("sweep", heartbeats=True)
    stepped.step(1)
    assert [lease.order for lease in new.leases.values()] == [pb.ORDER_KEEP]


def test_peers_that_do_not_come_back_are_given_up(stepped):
    streams = [stepped.agent("a"), stepped.driver("sweep")]
    stepped.agent("silent")
    stepped.step()
    for stream in streams:
        stream.break_off()
    stepped.step()
    stepped.step(3.5)
    assert (stepped.node("a").state, stepped.node("silent").state) == ("dead", "alive")
    stepped.step(7)
    assert (stepped.node("silent").state, stepped.job("sweep").state) == ("dead", "failed")
    assert not stepped.manager.agents and not stepped.manager.drivers


def test_a_stream_that_breaks_before_it_is_accepted_leaves_no_node_alive(stepped):
    brief = stepped.agent("a")
    stepped.read()
    brief.break_off()
    stepped.step()
    stepped.step(3.5)
    assert stepped.node("a").state == "dead"


def test_peers_that_wait_for_the_manager_to_read_them_are_not_silent(stepped):
    head, driver = stepped.agent("a", head=True), stepped.driver("sweep", heartbeats=True)
    stepped.step()
    head.send(pb.AgentReport(books=pb.RayBooks()))
    for revision in range(2, 100):
        driver.send(pb.JobReport(revision=revision))
    stepped.read()
    stepped.tick(60)
    assert stepped.node("a").state == "alive" and "suspended" not in stepped.job("sweep").waiting_reason
