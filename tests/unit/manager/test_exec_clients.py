from support.manager import demand
from trialyard.model.specs import EXEC_KEY_PREFIX, JobSpec
from trialyard.rpc import convert
from trialyard.rpc import manager_pb2 as pb


def pinned(stepped, name, prefix):
    spec = convert.job_spec_to(JobSpec(prefix + name, name, pinned=True))
    first = pb.JobReport(spec=spec, revision=1, demands=demand(1), heartbeats=True)
    stream = stepped._open(stepped.service.RunJob, first)
    stepped.step()
    return stream


def test_only_a_running_command_is_ended_for_the_silence_of_its_client(stepped):
    agent = stepped.agent("a", cpu=3, head=True)
    pinned(stepped, "silent", EXEC_KEY_PREFIX)
    talking = pinned(stepped, "talking", EXEC_KEY_PREFIX)
    pinned(stepped, "reservation", "")
    pinned(stepped, "in-line", EXEC_KEY_PREFIX)

    def states_after(seconds):
        for _ in range(seconds):
            for stream, message in ((agent, pb.AgentReport()), (talking, pb.JobReport())):
                stream.send(message)
            stepped.step(1)
        return [stepped.job(name).state for name in ("silent", "talking", "reservation", "in-line")]

    assert states_after(29) == ["running", "running", "running", "waiting"]
    assert states_after(2) == ["failed", "running", "running", "waiting"]
    assert stepped.job("silent").reason == "its client was silent for 30 s"
    assert {lease for orders in agent.received for lease in orders.clean} == {1}
