"""Uploads and downloads through a real manager, whose jobs wait for ever since it has no node."""

import errno
import glob
import os
import shutil
import threading
import zipfile
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import pytest

import trialyard as ty
from support.cluster import wait_until
from support.driving import Driven
from support.manager import TOKEN, LiveManager
from trialyard.client import connection, uploading
from trialyard.client.downloading import download, rename_conflicts
from trialyard.client.following import log_of
from trialyard.client.pulling import pull
from trialyard.executor import submitting
from trialyard.manager import job_folders
from trialyard.manager.after_stop import note_stopped
from trialyard.model import limits
from trialyard.model.job_updates import Change
from trialyard.model.specs import JobSpec
from trialyard.rpc import convert
from trialyard.rpc import manager_pb2 as pb
from trialyard.rpc.access import UnreachableError
from trialyard.rpc.client import Client
from trialyard.storage.snapshot import experiment_pieces

SCRIPT = pb.SubmitHeader(spec=convert.job_spec_to(JobSpec("key", "../up")), is_script=True)
WAITS = {"options": {"node_wait_timeout": 1000}}


@pytest.fixture
def head(tmp_path, monkeypatch):
    (tmp_path / "head").mkdir()
    monkeypatch.chdir(tmp_path)
    with LiveManager(tmp_path / "head") as live:
        monkeypatch.setattr(connection, "existing", lambda: connection.Connection(live.client))
        yield live


def stored(head):
    """Unlike `Path.rglob`, `glob` does not raise if the manager removes a folder while it looks."""
    return sorted(
        set(glob.glob("**", root_dir=head.jobs, recursive=True, include_hidden=True)) - {".incoming"}
    )


def send(head, *pieces, last=True):
    return head.client.submit(iter([pb.Upload(header=SCRIPT, pieces=pieces, last=last)]))


def test_an_answer_that_is_lost_makes_no_second_job(head, monkeypatch):
    submit, answers = Client.submit, []

    def loses_the_first(client, uploads):
        answers.append(submit(client, uploads))
        if len(answers) == 1:
            raise UnreachableError
        return answers[-1]

    monkeypatch.setattr(Client, "submit", loses_the_first)
    job = uploading.upload(head.client, SCRIPT, {"work/a.py": b"a"})
    assert [each.id for each in (*answers, *head.client.status().jobs)] == [job.id] * 3
    assert Path(job.spec.path).parents[1] == head.jobs


@pytest.mark.parametrize(
    "piece",
    [
        *(
            {"path": path, "data": b"x"}
            for path in (b"../x", b"/x", b"work/../../x", b"", b"a\0", b"terminal.log")
        ),
        {"path": b"work/link", "link": b"/"},
    ],
    ids=str,
)
def test_an_upload_cannot_reach_outside_its_folder(head, piece):
    with pytest.raises(ty.InvalidRequestError):
        send(head, pb.FilePiece(path=b"work/first", data=b"x"), pb.FilePiece(**piece))
    assert (stored(head), list(head.client.status().jobs)) == ([], [])


def test_an_upload_that_is_cut_short_too_large_or_finds_the_disk_full_leaves_nothing(head, monkeypatch):
    piece = pb.FilePiece(path=b"work/a", data=b"x" * 100)
    with pytest.raises(ty.InvalidRequestError, match="cut short"):
        send(head, piece, last=False)

    done = threading.Event()

    def stalls():
        yield pb.Upload(header=SCRIPT, pieces=[piece])
        done.wait()

    with Client(head.address, TOKEN) as client:
        call = client._stub.Submit.future(stalls(), metadata=client.metadata)
        wait_until(lambda: stored(head), "the upload to begin")
        call.cancel()
        done.set()
    wait_until(lambda: not stored(head), "the draft to go")

    def is_full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with (
        monkeypatch.context() as patch,
        pytest.raises(ty.TrialyardError, match=r"No space left.*trialyard delete"),
    ):
        patch.setattr(job_folders, "check_room", is_full)
        send(head, piece)
    monkeypatch.setattr(limits, "UPLOAD_BYTES", 99)
    with pytest.raises(ty.InvalidRequestError, match="passes the limit"):
        send(head, piece)
    with pytest.raises(ty.InvalidRequestError, match=r"largest part is trainable\.pickle"):
        ty.submit(lambda config, data=b"x" * 10**7: None, **WAITS)  # More than the files of this repository.
    assert (stored(head), list(head.client.status().jobs)) == ([], [])


def test_a_folder_whose_job_was_never_stored_is_removed_at_the_next_start(tmp_path):
    folders = job_folders.JobFolders(tmp_path)
    for name in ("stored", "orphan", "the admin's"):
        (folders.root / name).mkdir(parents=True)
    for name in ("stored", "orphan"):
        folders.doubt(folders.root / name)
    folders.clear_leftovers(lambda path: path == folders.root / "stored")
    assert sorted(os.listdir(folders.root)) == ["stored", "the admin's"]


def test_a_function_for_another_python_or_an_older_head_is_refused(head, monkeypatch):
    for version, says in (("3.9", "cluster's is 3.9"), ("", "older trialyard")):
        monkeypatch.setattr(Client, "cluster", lambda _, its=version: pb.Cluster(python_version=its))
        with pytest.raises(ty.TrialyardError, match=says):
            ty.submit(lambda config: None, **WAITS)
    missing = head.client._channel.unary_unary("/trialyard.v1.ResourceManager/OfALaterVersion")
    with pytest.raises(ty.TrialyardError, match="older trialyard"):
        head.client._call(missing, b"", bytes)
    assert not stored(head)


def test_variables_are_private_on_the_head_and_in_no_pulled_copy_and_only_submitted_jobs_outlive_stop(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("SET_BY_SCRIPT", "script-" + "secret")
    with LiveManager(tmp_path) as head:
        monkeypatch.setattr(connection, "existing", lambda: connection.Connection(head.client))
        job = ty.submit(print, runtime_env={"env_vars": {"KEY": "given-" + "secret"}}, **WAITS)
        assert (job.state, job.results().trials) == ("waiting", [])
        with pytest.raises(TimeoutError, match="still waiting"):
            job.wait(0.01)
        head.job("attached", node_wait_timeout=1000)
        pull(head.client, head.client.job(job.id), tmp_path / "pulled")
    holders = [each for each in tmp_path.rglob("*") if each.is_file() and b"-secret" in each.read_bytes()]
    assert [(each.name, each.stat().st_mode & 0o77) for each in holders] == [("variables.json", 0)]
    assert holders[0].is_relative_to(head.jobs)
    assert b"script-secret" in holders[0].read_bytes()

    note_stopped(tmp_path / "manager.db")
    with LiveManager(tmp_path) as head:
        assert [each.spec.name for each in head.client.status().jobs] == [job.name]


def test_a_damaged_store_is_set_aside_by_stop(tmp_path, caplog):
    (path := tmp_path / "manager.db").write_bytes(b"not a database" * 100)
    for name in ("manager.db.bak", "last-stop-manager.db"):
        (tmp_path / name).touch()
    note_stopped(path)
    assert sorted(os.listdir(tmp_path)) == ["damaged-manager.db", "last-stop-manager.db", "manager.db.bak"]
    assert "no users, usage or jobs" in caplog.text and "copy last-stop-manager.db" in caplog.text


def test_links_that_lead_out_of_a_job_are_neither_followed_nor_made(head, tmp_path):
    job = head.client.job(ty.submit(print, **WAITS).id)
    (files := Path(job.spec.path, "trial-00000", "files")).mkdir(parents=True)
    (secret := tmp_path / "secret").write_text("x")
    (files / "model").write_text("weights")
    for name, to in {"latest": "model", "output.log": secret, "up": "../../..", "folder": tmp_path}.items():
        (files / name).symlink_to(to)
    with pytest.warns(UserWarning, match="not fetched"):
        pull(head.client, job, tmp_path / "pulled")
    assert sorted(os.listdir(tmp_path / "pulled/trial-00000/files")) == ["latest", "model"]
    with pytest.raises(ty.TrialyardError, match="leads out"):
        list(log_of(head.client, job, trial=0))
    for path in ("../terminal.log", "trial-00000/files/folder/secret"):
        with pytest.raises(ty.TrialyardError, match=r"inside its folder|behind a link"):
            download(head.client, pb.DownloadRequest(job=job.id, paths=[path]), tmp_path / "other")
    assert not (tmp_path / "other").exists()


@pytest.mark.filterwarnings("ignore:Links that lead out")
@pytest.mark.parametrize(
    "pieces",
    [
        [{"path": b"../escaped", "data": b"x"}],
        [{"path": b"a", "link": b".."}, {"path": b"a/escaped", "data": b"x"}],
        [
            {"path": b"d/a", "link": b".."},
            {"path": b"d/b", "link": b"a/.."},
            {"path": b"d/b/escaped", "link": b"x"},
        ],
    ],
    ids=["path", "through a link", "through two links"],
)
def test_nothing_from_a_head_reaches_outside_the_folder_that_is_pulled_into(tmp_path, pieces):
    client = SimpleNamespace(address="head", download=lambda _: [pb.Files(pieces=pieces)])
    with suppress(ty.TrialyardError):
        download(client, pb.DownloadRequest(), tmp_path / "outer" / "pulled")
    for path in tmp_path.rglob("*"):
        assert path == tmp_path / "outer" or path.resolve().is_relative_to(tmp_path / "outer" / "pulled")


def test_a_folder_with_other_files_is_not_pulled_into(head, tmp_path):
    job = head.client.job(ty.submit(print, **WAITS).id)
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "notes").touch()
    with pytest.raises(ty.InvalidRequestError, match="not empty"):
        pull(head.client, job, tmp_path / "mine")


def test_a_scripts_files_do_not_replace_what_was_changed_here_after_it_was_sent(tmp_path):
    def write(name, text):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
        return (tmp_path / name).stat().st_ctime

    def spare(arrived):
        spared.extend(rename_conflicts(arrived, tmp_path, sent_at, "job-3"))

    sent_at, spared = max(write("old.txt", "mine"), write("folder/notes", "mine")), []
    wait_until(lambda: write("out/edited.txt", "mine") > sent_at, "the file system's clock")
    write("same.txt", "theirs")
    names = ("old.txt", "folder", "out/edited.txt", "same.txt")
    pieces = [{"path": name.encode(), "data": b"theirs"} for name in names]
    client = SimpleNamespace(address="head", download=lambda _: [pb.Files(pieces=pieces)])

    download(client, pb.DownloadRequest(), tmp_path, spare)

    assert spared == [(tmp_path / "folder", "folder.job-3"), (tmp_path / names[2], "edited.job-3.txt")]
    found = {
        str(each.relative_to(tmp_path)): each.read_text() for each in tmp_path.rglob("*") if each.is_file()
    }
    theirs = dict.fromkeys(("old.txt", "same.txt", "folder.job-3", "out/edited.job-3.txt"), "theirs")
    assert found == theirs | {"folder/notes": "mine", "out/edited.txt": "mine"}


def test_a_download_outlasts_a_cut_and_clears_what_a_killed_one_left(tmp_path):
    def answers(_):
        tries.append(sorted(os.listdir(tmp_path)))
        yield pb.Files(pieces=[{"path": b"first", "data": b"1"}])
        if len(tries) == 1:
            # Another download into the same folder must leave this one's draft alone.
            download(SimpleNamespace(address="head", download=lambda _: []), pb.DownloadRequest(), tmp_path)
            assert os.listdir(tmp_path) == tries[0]
            raise UnreachableError
        yield pb.Files(pieces=[{"path": b"second", "data": b"2"}])

    tries = []
    (tmp_path / ".incoming-killed").mkdir()
    download(SimpleNamespace(address="head", download=answers), pb.DownloadRequest(), tmp_path)
    assert {each.name: each.read_text() for each in tmp_path.iterdir()} == {"first": "1", "second": "2"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_no_job_file_with_variables_is_shipped(head, encoding):
    Path("project").mkdir()
    files = {
        "job.yaml": "command: a\nruntime_env: {env_vars: {KEY: hush}}",
        "job.yaml~": '{"command": "a", "runtime_env": {"env_vars": {"KEY": "hush"}}}',
        "half.yaml": "command: [\nruntime_env: {env_vars: {KEY: hush}}",
        "plain.yaml": "command: a\nruntime_env: {env_vars: {}}",
        "model.yaml": "env_vars: {a: b}",
        "notes.txt": "command: env_vars: [",
    }
    for name, text in files.items():
        Path("project", name).write_text(text, encoding)
    job = ty.submit(print, runtime_env={"working_dir": "project"}, **WAITS)
    pull(head.client, head.client.job(job.id), Path("pulled"))
    with zipfile.ZipFile("pulled/code/1/modules.zip") as archive:
        shipped = {Path(name).name for name in archive.namelist()}
    assert shipped & files.keys() == {"plain.yaml", "model.yaml", "notes.txt"}


def test_a_client_from_before_pauses_sees_a_paused_job_as_one_that_waits(head):
    client, job = head.client, ty.submit(print, **WAITS)
    client.steer(job.id, Change(paused=True))
    assert [client.job(job.id).state, client.status().jobs[0].state] == ["paused"] * 2
    for seen in (
        client._call(client._stub.GetJob, pb.JobName(job=job.id), pb.Job),
        *client._call(client._stub.GetStatus, pb.GetStatusRequest(), pb.Status).jobs,
    ):
        assert (seen.state, "paused" in seen.waiting_reason) == ("waiting", True)


def test_a_job_whose_folder_has_gone_from_the_head_is_not_resumed(head):
    job = head.client.cancel(ty.submit(print, **WAITS).id)
    shutil.rmtree(job.spec.path)
    with pytest.raises(ty.TrialyardError, match="no longer has"):
        submitting.resume(head.client, job, None, False, Change())


def test_a_checkpoint_that_is_replaced_during_a_download_still_arrives_whole(tmp_path):
    sweep = Driven(tmp_path)
    slot = sweep.grant().start().report(2, saves=True)
    pieces = experiment_pieces(tmp_path, [], ())
    first = next(pieces)
    slot.report(1, saves=True)
    wait_until(lambda: not (tmp_path / first.path).exists(), "the first checkpoint to be removed")
    assert {each.path: each.data for each in pieces if "checkpoint" in each.path} == {f"{first.path}/m": b"2"}
    sweep.store.close()
