import logging

from support.cluster import wait_until
from support.manager import demand
from trialyard.cli.status_text import status_text
from trialyard.rpc import manager_pb2 as pb
from trialyard.rpc.records import node_record, status_record


def test_a_problem_shows_in_the_snapshot_the_status_the_dashboard_and_the_log(live, caplog):
    def in_snapshot():
        return node_record(live.client.snapshot().nodes[0])["problem"]

    caplog.set_level(logging.INFO)
    agent = live.node("a")
    assert in_snapshot() == ""
    agent.stream.send(pb.AgentReport(problem="its disk is full"))
    assert wait_until(in_snapshot, "the problem") == "its disk is full"
    status = status_record("head", live.client.status())
    assert (status["nodes"][0]["state"], status["nodes"][0]["problem"]) == ("alive", "its disk is full")
    assert "Node a gets no work: its disk is full" in status_text(status)
    live.until(lambda state: state["nodes"][0]["problem"] == "its disk is full", "the dashboard")
    assert "node a is alive, but gets no work: its disk is full" in caplog.text

    agent.stream.send(pb.AgentReport(problem=""))
    wait_until(lambda: in_snapshot() == "", "the problem to clear")
    assert "gets no work" not in status_text(status_record("head", live.client.status()))


def test_a_node_that_joins_with_a_problem_is_granted_nothing_until_its_agent_clears_it(stepped):
    stepped.agent("a")
    driver = stepped.driver("sweep", trials=2)
    stepped.step()
    agent = stepped.agent("b", problem="its raylet does not answer")
    stepped.step()
    agent.send(pb.AgentReport(usage=pb.Usage(cpu_percent=1)))
    stepped.step()
    assert len(driver.leases) == 1
    agent.send(pb.AgentReport(problem=""))
    stepped.step()
    assert len(driver.leases) == 2


def test_a_slot_handed_back_with_a_fault_is_not_replaced_on_that_node_for_a_while(stepped):
    agent, driver = stepped.agent("a", cpu=2), stepped.driver("sweep")
    stepped.step()
    faults = [pb.NodeFault(ray_id="ray-a", problem="a slot could not start"), pb.NodeFault(ray_id="unknown")]
    driver.send(pb.JobReport(revision=2, demands=demand(1), returned=[1], faults=faults))
    stepped.step()
    agent.send(pb.AgentReport(cleaned=[1]))
    stepped.step(4)
    job = stepped.job("sweep")
    assert "1 of 1 nodes: has a problem: a slot could not start" in job.waiting_reason
    assert list(job.wait_causes) == [pb.WaitCause(kind=pb.WaitCause.KIND_NODE_PROBLEM, nodes=1)]
    stepped.step(1)
    assert list(stepped.node("a").leases) == [2]
