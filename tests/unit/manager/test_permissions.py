"""Every call and route, with each kind of token."""

import itertools
import uuid

import grpc
import pytest

from support.manager import TOKEN, LiveManager, fetch
from trialyard.manager.permissions import RULES
from trialyard.model.options import Options
from trialyard.model.specs import JobSpec
from trialyard.rpc import convert
from trialyard.rpc import manager_pb2 as pb
from trialyard.rpc.access import ForbiddenError
from trialyard.rpc.client import Client

SERVICE = pb.DESCRIPTOR.services_by_name["ResourceManager"]
WAITS = Options(node_wait_timeout=1000)
ROLES = ["other", "job of other", "owner", "job of owner", "job of cluster", "admin", "cluster"]
"""Each may do all that those before it may."""
NUMBERS = itertools.count()


def spec(key, **fields):
    return convert.job_spec_to(JobSpec(key, key, WAITS, **fields))


def script(key):
    return pb.Upload(header=pb.SubmitHeader(spec=spec(key), is_script=True), last=True)


def named(job):
    return pb.JobName(job=job.id)


def fresh():
    return f"n{next(NUMBERS)}"


# The first role that may make each call, and its message, given a submitted job of the owner's.
CALLS = [
    ("GetCluster", "other", lambda job: pb.GetClusterRequest()),
    ("Validate", "other", lambda job: pb.ValidateRequest(options=convert.options_to(WAITS))),
    ("GetSnapshot", "other", lambda job: pb.GetSnapshotRequest()),
    ("GetStatus", "other", lambda job: pb.GetStatusRequest()),
    ("GetJob", "other", named),
    ("Wait", "other", lambda job: pb.JobName(job="ended")),
    ("ListPastJobs", "other", lambda job: pb.PastJobsRequest()),
    ("GetUsage", "other", lambda job: pb.UsageRequest(by="user")),
    ("RunJob", "other", lambda job: pb.JobReport(spec=spec(fresh()))),
    ("Submit", "other", lambda job: script(fresh())),
    ("RunJob", "owner", lambda job: pb.JobReport(spec=spec(job.spec.name))),
    ("Submit", "owner", lambda job: script(job.spec.name)),
    ("Submit", "owner", lambda job: pb.Upload(header={"resume": {"job": job.id}}, last=True)),
    ("Cancel", "owner", named),
    ("Delete", "owner", named),
    ("Steer", "owner", lambda job: pb.SteerRequest(job=job.id, paused=True)),
    ("ReadLog", "owner", lambda job: pb.LogRequest(job=job.id)),
    ("Download", "owner", lambda job: pb.DownloadRequest(job=job.id)),
    ("StartExec", "owner", lambda job: pb.ExecLease(key=job.spec.name)),
    ("RelayExec", "owner", lambda job: pb.ExecFrame(hello={"lease": {"key": job.spec.name}})),
    ("Drain", "admin", lambda job: pb.DrainRequest(node="none")),
    ("RemoveNode", "admin", lambda job: pb.NodeName(name="none")),
    ("Reload", "admin", lambda job: pb.ReloadRequest()),
    ("AddUser", "admin", lambda job: pb.User(name=fresh())),
    ("ListUsers", "admin", lambda job: pb.ListUsersRequest()),
    ("RemoveUser", "admin", lambda job: pb.User(name="nobody")),
    ("RunAgent", "cluster", lambda job: pb.AgentReport()),
    ("IssueCertificate", "cluster", lambda job: pb.CertificateRequest()),
]


def submit(live, token, key):
    with Client(live.address, token) as client:
        return client.submit(iter([script(key)]))


def token_of_job(live, token):
    job = submit(live, token, uuid.uuid4().hex)
    return live.manager.users.token_of(live.manager.core.by_key[job.spec.name])


@pytest.fixture(scope="module")
def live(tmp_path_factory):
    with LiveManager(tmp_path_factory.mktemp("manager")) as live:
        tokens = {name: live.client.add_user(name, name == "admin") for name in ("other", "owner", "admin")}
        tokens |= {"cluster": TOKEN, "revoked": live.client.add_user("revoked", is_admin=True)}
        tokens |= {
            f"job of {name}": token_of_job(live, tokens[name]) for name in ("other", "owner", "cluster")
        }
        tokens["of an ended job"] = token_of_job(live, TOKEN)
        live.client.cancel(tokens["of an ended job"].partition(".")[0])
        live.client.cancel(submit(live, TOKEN, "ended").id)
        live.client.remove_user("revoked")
        forged = tokens["job of cluster"].partition(".")[0] + "." + tokens["job of other"].partition(".")[2]
        live.tokens = tokens | {"none": None, "forged": forged}
        yield live


def code_of(live, method, message, token):
    """That of the call's first answer."""
    metadata = [("trialyard-user-bin", b"owner")] + [("authorization", f"Bearer {token}")] * bool(token)
    with grpc.insecure_channel(live.address, [("grpc.enable_http_proxy", 0)]) as channel:
        call = channel.stream_stream(f"/{SERVICE.full_name}/{method}")
        try:
            next(call(iter([message.SerializeToString()]), metadata=metadata, timeout=60), None)
        except grpc.RpcError as error:
            return error.code()
    return grpc.StatusCode.OK


def test_every_call_has_a_rule_and_is_walked_here():
    assert {method.name for method in SERVICE.methods} == RULES.keys() == {call[0] for call in CALLS}


@pytest.mark.parametrize(("method", "least", "message"), CALLS, ids=[f"{m}-{least}" for m, least, _ in CALLS])
def test_a_call_is_open_to_just_those_whom_its_rule_names(live, method, least, message):
    job = submit(live, live.tokens["owner"], fresh())
    for who in ("none", "revoked", "forged", "of an ended job"):
        assert code_of(live, method, message(job), live.tokens[who]) == grpc.StatusCode.UNAUTHENTICATED, who
    for who in ROLES[: ROLES.index(least)]:
        assert code_of(live, method, message(job), live.tokens[who]) == grpc.StatusCode.PERMISSION_DENIED, who
    assert live.client.job(job.id).state == "waiting"
    # Many of these calls then fail for their content, which shows as well that they were let in.
    refusals = (grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.PERMISSION_DENIED, grpc.StatusCode.UNKNOWN)
    for who in ROLES[ROLES.index(least) :]:
        assert code_of(live, method, message(job), live.tokens[who]) not in refusals, who


def test_the_clusters_page_is_open_to_any_valid_token_and_to_no_other(live):
    routes = ["/", "/state", "/metrics"]
    for path, (who, token) in itertools.product(routes, live.tokens.items()):
        status = fetch(f"{live.root}{path[1:]}", **{"Authorization": f"Bearer {token}"} if token else {})[0]
        assert status == (200 if who in ROLES else 401), (path, who)


def test_a_jobs_owner_comes_from_its_token_whatever_the_client_says(live):
    def owner_with(who):
        with Client(live.address, live.tokens[who]) as client:
            client.speak_for("mallory")
            return client.submit(iter([script(fresh())])).user

    owners = [owner_with(who) for who in ("other", "job of other", "admin", "cluster")]
    assert owners == ["other", "other", "admin", "mallory"]


def test_a_sweep_cannot_be_put_under_another_users_script_nor_claim_files_on_the_head(live):
    theirs = submit(live, live.tokens["owner"], fresh())
    with Client(live.address, live.tokens["other"]) as client:
        stream = client.run_job(pb.JobReport(spec=spec(fresh(), script=theirs.id, driver_node="head")))
        job = client.job(next(iter(stream)).job_id)
    assert (job.user, job.spec.script, job.spec.driver_node) == ("other", "", "")
    with Client(live.address, live.tokens["job of other"]) as client, pytest.raises(ForbiddenError):
        list(client.run_job(pb.JobReport(spec=spec(fresh(), script=theirs.id))))


def test_no_answer_to_a_user_holds_the_clusters_token(live):
    with Client(live.address, live.tokens["admin"]) as client:
        assert client.cluster().submits_only and not live.client.cluster().submits_only
        answers = [client.cluster(), client.status(all_jobs=True), client.snapshot(), *client.users()]
    assert not any(TOKEN in str(each) for each in answers)
