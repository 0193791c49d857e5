"""What several commands do alike."""

import os
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from trialyard.storage.results import Results
    from trialyard.userfiles.job_file import Job


def warn(text: str) -> None:
    from trialyard.text import printable

    click.echo(printable(f"Warning: {text}"), err=True)


def echo_json(value: object) -> None:
    import json

    click.echo(json.dumps(value, indent=2))


def follow_hint(job_id: str) -> str:
    return f"To follow it: trialyard logs {job_id} --follow"


def read_job_file(file: Path, options: dict[str, Any]) -> "Job":
    """It prints the file's warnings."""
    from trialyard.userfiles.job_file import load_job

    job = load_job(file, options)
    for warning in job.warnings:
        warn(warning)
    return job


def exit_if_trials_failed(results: "Results") -> None:
    if failed := sum(trial.status == "failed" for trial in results.trials):
        raise click.ClickException(
            f"{failed:,} of {len(results):,} trials failed. See `trialyard results {results.path}`."
        )


def refuse_inside_users_job(command: str) -> None:
    """For a command that acts on TRIALYARD_HOME without asking the head. A job's processes have their node's
    home, so a slip in one user's shell would otherwise stop the node, or log its admin out.
    """
    from trialyard.model.errors import InvalidRequestError, TrialyardError
    from trialyard.rpc.tokens import job_number_in

    # The token is not parsed, since `stop` must work even if it is damaged.
    secret = os.environ.get("TRIALYARD_TOKEN", "").strip().rpartition("~")[2]
    if not (number := job_number_in(secret)):
        return
    from trialyard.client.finding import require_client  # It loads gRPC, which is slow.

    with suppress(TrialyardError), require_client() as client:
        if client.cluster().caller.admin:
            return
    raise InvalidRequestError(
        f"This runs inside job-{number}, where `trialyard {command}` would act on the node itself, which is "
        f"for an admin. To end the job, exit its shell or run `trialyard cancel job-{number}`."
    )
