import json
import time

import pytest
from click.testing import CliRunner

from support.cluster import wait_until
from support.manager import TOKEN, LiveManager, fetch
from trialyard.cli.main import main
from trialyard.client.finding import require_client
from trialyard.manager.after_stop import note_stopped
from trialyard.model.errors import InvalidRequestError
from trialyard.model.job_updates import Change
from trialyard.model.options import Options
from trialyard.model.specs import JobSpec
from trialyard.node.home import Home
from trialyard.rpc import convert
from trialyard.rpc import manager_pb2 as pb
from trialyard.rpc.access import AccessError, ForbiddenError, unix_user
from trialyard.rpc.client import Client
from trialyard.rpc.records import job_record


def user(live, name, is_admin=False):
    return Client(live.address, live.client.add_user(name, is_admin))


def submit(client, name, queue="default"):
    spec = convert.job_spec_to(JobSpec(f"{name} {time.time_ns()}", name, Options(queue)))
    return client.submit(iter([pb.Upload(header={"spec": spec, "is_script": True}, last=True)]))


def test_a_token_is_printed_alone_is_stored_only_as_a_hash_and_outlives_a_stop(tmp_path):
    with LiveManager(tmp_path) as live:
        (token,) = live.cli("user", "add", "ada").splitlines()
        live.cli("user", "add", "zoë", "--admin")
        assert "ada already" in live.cli("user", "add", "Ada", status=2)
    assert not any(token.encode() in each.read_bytes() for each in tmp_path.glob("manager.db*"))

    note_stopped(tmp_path / "manager.db")
    with LiveManager(tmp_path) as live, Client(live.address, token) as ada:
        assert ada.cluster().caller == pb.User(name="ada")
        listed = json.loads(live.cli("user", "list", "--json"))
    assert [(each["name"], each["admin"]) for each in listed] == [("ada", False), ("zoë", True)]


@pytest.mark.parametrize("name", ["", "a b", "a,b", "=1+1", "a\n", "x" * 65, "../up", "\udcff"])
def test_an_odd_name_is_refused(live, name):
    assert "A user's name is" in live.cli("user", "add", name, status=2)


def test_removing_a_user_breaks_off_their_streams_and_their_link_and_spares_their_jobs(live):
    ada, ben = user(live, "ada"), user(live, "ben")
    job, link = submit(ada, "hers"), ada.cluster().dashboard_url
    drivers = [live.job(f"of {n}", client=each, node_wait_timeout=99) for n, each in enumerate((ada, ben))]
    (live.jobs / job.spec.path).with_name("terminal.log").write_text("so far")
    log = ada.read_log(pb.LogRequest(job=job.id, follow=True))
    assert next(log).data == b"so far"
    assert fetch(link)[0] == 200 and link not in (live.url, ben.cluster().dashboard_url)

    shell = ada.run_job(
        pb.JobReport(spec=convert.job_spec_to(JobSpec("k", "shell", pinned=True, is_exec=True)))
    )
    next(news := iter(shell))

    assert job.id in live.cli("user", "remove", "ada")

    assert wait_until(lambda: live.client.job("shell").reason, "its end") == "Its user was removed."
    news.close()

    with pytest.raises(AccessError, match="revoked"):
        next(log)
    assert isinstance(wait_until(lambda: drivers[0].error, "her stream to end"), AccessError)
    assert (fetch(link)[0], drivers[1].error, live.client.job(job.id).state) == (401, None, "waiting")
    with Client(live.address, live.manager.users.token_of(live.manager.core.job_with_id(job.id))) as script:
        assert script.job(job.id).user == "ada"
        with pytest.raises(ForbiddenError, match="can submit no more"):
            submit(script, "again")
    assert user(live, "ada").cancel(job.id).state == "cancelled"
    with pytest.raises(AccessError, match="revoked"):
        ada.status()


def test_admins_may_remove_themselves(live):
    admin = user(live, "root2", is_admin=True)
    admin.remove_user("root2")
    assert live.client.users() == []


def test_a_record_has_its_owner_and_its_times(live):
    before = time.time()
    hers, ours = job_record(submit(user(live, "ada"), "hers")), job_record(submit(live.client, "ours"))
    assert (hers["user"], ours["user"], hers["ended"]) == ("ada", unix_user(), None)
    ended = live.client.cancel("hers")
    assert before <= hers["submitted"] <= ended.ended <= time.time()
    assert ended.reason == f"{unix_user()} ran `trialyard cancel`."


def test_a_name_means_the_users_own_job_but_is_ambiguous_to_an_admin(live):
    ada, ben = user(live, "ada"), user(live, "ben")
    hers, his = submit(ada, "train"), submit(ben, "train")
    assert "Several jobs" in live.cli("cancel", "train", status=2)
    assert (ada.cancel("train").id, ada.job("train").id, ben.job("train").id) == (hers.id, hers.id, his.id)


def test_a_queue_that_names_its_users_takes_them_and_admins_alone(tmp_path):
    with LiveManager(tmp_path, {"lab": {"users": ["ada"]}}) as live:
        ada, ben = user(live, "ada"), user(live, "ben")
        assert [submit(each, "a", "lab").state for each in (ada, live.client)] == ["waiting"] * 2
        his, move = submit(ben, "his"), Change(options={"queue": "lab"})
        for attempt in (
            lambda: submit(ben, "b", "lab"),
            lambda: ben.validate(None, False, Options("lab")),
            lambda: ben.steer(his.id, move),
            lambda: list(
                ben.run_job(pb.JobReport(spec=convert.job_spec_to(JobSpec("k", "n", Options("lab")))))
            ),
        ):
            with pytest.raises(
                InvalidRequestError, match=r"'lab' is only for .* not ben. Use one of these: default"
            ):
                attempt()

        live.client.steer(his.id, move)
        ben.steer(his.id, Change(options={"priority": -1}))
        with Client(
            live.address, live.manager.users.token_of(live.manager.core.job_with_id(his.id))
        ) as script:
            assert submit(script, "begun inside", "lab").user == "ben"


@pytest.fixture
def laptop(tmp_path, monkeypatch):
    monkeypatch.setenv("TRIALYARD_HOME", str(tmp_path / "laptop"))
    return lambda *arguments, text="": CliRunner().invoke(main, arguments, text)


@pytest.mark.parametrize("form", ["{}", "{}\n", "\ufeff{}\r\n", "  {} \n\n"])
def test_login_keeps_the_address_and_the_token_for_its_owner_alone(live, laptop, form):
    token = live.client.add_user("ada")
    assert "as ada." in laptop("login", live.address, text=form.format(token)).output
    with require_client() as client:
        assert client.cluster().caller.name == "ada"
    assert Home().login_file.stat().st_mode & 0o77 == 0
    assert Home().token_for("127.0.0.1:1") == ""
    laptop("logout")
    assert "No cluster is running" in laptop("status").output


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("wrong", "refused"),
        ("", "No token"),
        ("a\nb", "one short line"),
        ("a\nb", "join its lines"),
        (f'"{TOKEN}"', "no quotes"),
        (f"TRIALYARD_TOKEN={TOKEN}", "the token alone"),
    ],
)
def test_a_failed_login_keeps_the_one_before(live, laptop, text, words):
    laptop("login", live.address, text=TOKEN)
    failed = laptop("login", live.address, text=text)
    assert failed.exit_code and words in failed.output
    assert Home().login().token == TOKEN


def test_a_users_shell_cannot_stop_its_node_or_change_who_is_logged_in_there(live, laptop, monkeypatch):
    def enter(job):
        monkeypatch.setenv(
            "TRIALYARD_TOKEN", live.manager.users.token_of(live.manager.core.job_with_id(job.id))
        )

    laptop("login", live.address, text=TOKEN)
    monkeypatch.setenv("TRIALYARD_ADDRESS", live.address)
    with Client(live.address, token := live.client.add_user("ada")) as ada:
        enter(submit(ada, "hers"))
    for command in (["stop"], ["logout"], ["login", live.address]):
        refused = laptop(*command, text=token)
        assert refused.exit_code and "inside job-1" in refused.output
    assert Home().login().token == TOKEN

    enter(submit(live.client, "of someone who works alone"))
    assert "No node is running" in laptop("stop").output
