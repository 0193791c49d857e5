from support.manager import SteppedManager, demand
from trialyard.rpc import manager_pb2 as pb


def running(*leases):
    return [pb.SlotReport(lease=lease, state=pb.SLOT_STATE_RUNNING, runs=1) for lease in leases]


def suspended(stepped):
    return "its driver is suspended" in stepped.job("sweep").waiting_reason


def test_a_silent_driver_loses_its_slots_as_their_trials_end_and_gets_them_back_with_a_heartbeat(stepped):
    head, driver = stepped.agent("a", cpu=2, head=True), stepped.driver("sweep", trials=2, heartbeats=True)
    stepped.step()
    driver.send(pb.JobReport(revision=2, demands=demand(2), slots=running(1)))
    stepped.step()
    stepped.step(5.5)
    assert not suspended(stepped)

    stepped.step(1)
    assert suspended(stepped)
    assert [lease.ending for lease in driver.leases.values()] == ["", "unattended"]
    head.send(pb.AgentReport(books=pb.RayBooks(unattended=[1])))
    stepped.step()
    assert driver.leases[1].ending == "unattended"
    assert {lease for orders in head.received for lease in orders.remove_groups} == {1, 2}
    head.send(pb.AgentReport(cleaned=[1, 2]))
    stepped.step()
    assert not stepped.node("a").leases

    driver.send(pb.JobReport())
    stepped.step()
    assert not suspended(stepped) and list(stepped.node("a").leases) == [3, 4]


def test_heartbeats_keep_a_driver_going_cost_no_tick_and_leave_its_progress(stepped):
    driver = stepped.driver("sweep", heartbeats=True, progress=pb.Progress(total=9, done=4))
    stepped.step()
    for _ in range(10):
        driver.send(pb.JobReport())
        stepped.read()
        assert not stepped.manager._inbox
        stepped.step(2)
        assert not suspended(stepped)
    assert stepped.job("sweep").progress.done == 4


def test_a_driver_that_promised_no_heartbeats_may_be_silent(stepped):
    stepped.driver("sweep")
    stepped.step()
    stepped.step(600)
    assert not suspended(stepped)


def test_a_new_stream_ends_a_suspension_and_can_be_suspended_in_its_turn(stepped):
    for _ in range(2):
        stepped.driver("sweep", heartbeats=True)
        stepped.step()
        assert not suspended(stepped)
        stepped.step(7)
        assert suspended(stepped)


def test_a_driver_that_was_suspended_across_a_restart_gets_slots_again(tmp_path):
    with SteppedManager(tmp_path) as stepped:
        head = stepped.agent("a")
        stepped.driver("sweep", heartbeats=True)
        stepped.step()
        stepped.step(7)
        head.send(pb.AgentReport(cleaned=[1]))
        stepped.step()
        assert suspended(stepped) and not stepped.node("a").leases
    with SteppedManager(tmp_path) as again:
        again.agent("a")
        driver = again.driver("sweep", heartbeats=True)
        again.step()
        assert [lease.order for lease in driver.leases.values()] == [pb.ORDER_KEEP]
