"""Which jobs `trialyard why` looks at."""

from contextlib import nullcontext
from types import SimpleNamespace

from click.testing import CliRunner

from trialyard.cli.jobs import why
from trialyard.rpc import manager_pb2 as pb


def test_a_script_waits_for_what_its_trainer_waits_for(monkeypatch):
    begun = pb.JobSpec(name="run", script="job-1")
    jobs = [
        pb.Job(id="job-1", state="running"),
        pb.Job(id="job-2", spec=begun, state="finished"),
        pb.Job(id="job-3", spec=begun, state="waiting", waiting_reason="run: 1 trial waiting."),
        pb.Job(id="job-4", state="waiting", waiting_reason="other: 1 trial waiting."),
    ]
    client = SimpleNamespace(job={each.id: each for each in jobs}.get, status=lambda: pb.Status(jobs=jobs))
    monkeypatch.setattr("trialyard.client.finding.require_client", lambda _: nullcontext(client))
    assert CliRunner().invoke(why, ["job-1"]).output == "run: 1 trial waiting.\n"
