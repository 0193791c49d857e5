"""The token and the limits, against a real manager process that has no Ray behind it."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import grpc
import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from support.cluster import wait_until
from trialyard import processes
from trialyard.model import limits
from trialyard.model.errors import InvalidRequestError
from trialyard.model.options import Options
from trialyard.model.quantities import STEP
from trialyard.node.supervision import SupervisedManager
from trialyard.rpc import convert
from trialyard.rpc import manager_pb2 as pb
from trialyard.rpc.access import AccessError
from trialyard.rpc.client import Client

TOKEN = "the-token-of-this-test"
SERVICE = pb.DESCRIPTOR.services_by_name["ResourceManager"]
OURS = [f"/{SERVICE.full_name}/{method.name}" for method in SERVICE.methods]
REFLECTION = "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"
OPTIONS = convert.options_to(Options())
ONE_CPU = pb.Bundle(amounts={"CPU": STEP})


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manager")
    settings = {"family": processes.new_family(), "token": TOKEN, "queues": None}
    ports = {"host": "127.0.0.1", "port": 0, "dashboard_host": "127.0.0.1", "dashboard_port": 0}
    manager = SupervisedManager(settings | ports | {"store": str(folder / "db"), "log": str(folder / "log")})
    try:
        with Client(f"127.0.0.1:{manager.ready()}", TOKEN, patient=True) as client:
            yield client
    finally:
        manager.close()


@pytest.fixture
def call(client):
    """Sends bytes to a method, and returns the status. The manager must be the same process afterwards."""
    pid = client.status().manager_pid
    with grpc.insecure_channel(client.address, [("grpc.enable_http_proxy", 0)]) as channel:

        def call(method, data, metadata=client.metadata):
            answers = channel.stream_stream(method)(iter([data]), metadata=metadata, timeout=60)
            return answers.code() if not list_or_nothing(answers) else grpc.StatusCode.OK, answers.details()

        call.channel = channel
        yield call
    assert client.status().manager_pid == pid


def list_or_nothing(answers):
    try:
        return list(answers)
    except grpc.RpcError:
        return []


@pytest.mark.parametrize("given", [None, "", "Bearer ", TOKEN, f"Bearer {TOKEN[:-1]}", f"Bearer {TOKEN}x"])
def test_every_call_but_the_health_check_needs_the_token(call, given):
    metadata = () if given is None else (("authorization", given),)
    for method in [*OURS, REFLECTION]:
        assert call(method, b"", metadata)[0] == grpc.StatusCode.UNAUTHENTICATED, method
    health = health_pb2_grpc.HealthStub(call.channel).Check(
        health_pb2.HealthCheckRequest(), metadata=metadata
    )
    assert health.status == health_pb2.HealthCheckResponse.SERVING


def test_a_wrong_token_is_told_where_the_right_one_is(client):
    with Client(client.address, "wrong") as stranger, pytest.raises(AccessError, match="TRIALYARD_TOKEN"):
        stranger.status()


@pytest.mark.parametrize("method", OURS)
def test_a_malformed_or_oversized_message_is_refused(call, method):
    assert call(method, b"\xff\xff\xff")[0] == grpc.StatusCode.INVALID_ARGUMENT
    assert call(method, bytes(limits.MESSAGE_BYTES + 1))[0] == grpc.StatusCode.RESOURCE_EXHAUSTED


def validating(**request):
    return "Validate", pb.ValidateRequest(request=pb.Request(**request), options=OPTIONS)


@pytest.mark.parametrize(
    ("method", "message", "cause"),
    [
        (*validating(bundles=[ONE_CPU] * (limits.BUNDLES_PER_REQUEST + 1)), "the limit is 1,024"),
        (*validating(bundles=[pb.Bundle(amounts={f"r{n}": 1 for n in range(65)})]), "the limit is 64"),
        (*validating(bundles=[pb.Bundle(amounts={"CPU": -STEP})]), "has the amount -1"),
        (*validating(bundles=[pb.Bundle(amounts={"é" * 100_000: 1})]), "the limit is 128"),
        (*validating(bundles=[ONE_CPU], strategy="SCATTER"), "SCATTER"),
        ("GetJob", pb.JobName(job="x" * 129), "the limit is 128"),
        ("Cancel", pb.JobName(job="a\x1b[2J"), "control character"),
        ("RunJob", pb.JobReport(), "A job's key"),
        (
            "RunJob",
            pb.JobReport(spec=pb.JobSpec(key="k", name="n", options=OPTIONS, path="p" * 5000)),
            "4,096",
        ),
        (
            "RunAgent",
            pb.AgentReport(node=pb.NodeSpec(name="n", total={"GPU": 257 * STEP})),
            "the limit is 256",
        ),
    ],
)
def test_a_message_past_a_limit_is_refused_with_the_cause(call, method, message, cause):
    code, details = call(f"/{SERVICE.full_name}/{method}", message.SerializeToString())
    assert code == grpc.StatusCode.INVALID_ARGUMENT
    assert cause in details


def submit(client, name, wanted):
    demand = pb.Demand(request=pb.Request(bundles=[ONE_CPU]), wanted=wanted)
    spec = pb.JobSpec(key=name, name=name, options=OPTIONS)
    return client.run_job(pb.JobReport(spec=spec, revision=1, demands=[demand]))


def test_a_job_with_too_many_shapes_is_refused(client):
    stream = submit(client, "shapes", 0)
    demands = [pb.Demand(shape=n, request=pb.Request(bundles=[ONE_CPU])) for n in range(257)]
    stream.send(pb.JobReport(revision=2, demands=demands))
    with pytest.raises(InvalidRequestError, match="the limit is 256"):
        list(stream)


def test_a_client_that_floods_and_never_reads_neither_stalls_the_manager_nor_grows_it(client):
    manager, count = psutil.Process(client.status().manager_pid), 400
    deaf = submit(client, "deaf", 0)
    before = manager.memory_info().rss
    # 160 MB in all, as a field that the manager does not know.
    padding = b"\xfa\x07\x80\x80\x19" + bytes(25 * 2**14)
    for number in range(1, count + 1):
        deaf.send(
            pb.JobReport.FromString(
                pb.JobReport(revision=1 + number, pending=number).SerializeToString() + padding
            )
        )
    sizes = []

    def has_heard_all():
        sizes.append(manager.memory_info().rss)
        return [job.pending for job in client.status().jobs if job.spec.name == "deaf"] == [count]

    wait_until(has_heard_all, "the last message")
    deaf.close()
    assert max(sizes) - before < 60 * 2**20


def test_a_restarted_manager_keeps_its_leases_and_grants_none_twice(client):
    node = pb.NodeSpec(name="n", ray_id="n1", head_id="n1", total={"CPU": 2 * STEP})

    def leases(stream, count):
        found = set()
        for news in stream:
            if len(found := found | {lease.id for lease in news.leases}) >= count:
                return found

    agent = client.run_agent(pb.AgentReport(node=node))
    wait_until(lambda: client.cluster().head_id, "the node")
    (first,) = leases(submit(client, "first", 1), 1)
    killed = client.status().manager_pid
    os.kill(killed, signal.SIGKILL)
    wait_until(lambda: not processes.is_running(killed), "its end")
    agent.close()

    assert client.status().manager_pid != killed
    with ThreadPoolExecutor() as pool:
        asked = pool.submit(client.headed_cluster)
        assert not client.cluster().head_id
        agent = client.run_agent(pb.AgentReport(node=node))
        assert asked.result().head_id == "n1"
    assert leases(submit(client, "first", 1), 1) == {first}
    (second,) = leases(submit(client, "second", 2), 1)
    assert second > first
    assert client.status().nodes[0].reserved["CPU"] == 2 * STEP
