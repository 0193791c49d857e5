from support.manager import demand
from trialyard.model.specs import JobSpec
from trialyard.rpc import convert
from trialyard.rpc import manager_pb2 as pb


def pinned(stepped, name, is_exec):
    spec = convert.job_spec_to(JobSpec(name, name, pinned=True, is_exec=is_exec))
    first = pb.JobReport(spec=spec, revision=1, demands=demand(1), heartbeats=True)
    stream = stepped._open(stepped.service.RunJob, first)
    stepped.step()
    return stream


def test_only_a_running_command_is_ended_for_the_silence_of_its_client(stepped):
    agent = stepped.agent("a", cpu=3, head=True)
    pinned(stepped, "silent", is_exec=True)
    talking = pinned(stepped, "talking", is_exec=True)
    pinned(stepped, "reservation", is_exec=False)
    pinned(stepped, "in-line", is_exec=True)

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
