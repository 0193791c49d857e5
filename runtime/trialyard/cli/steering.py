"""Commands that change a job on a cluster: `pause`, `update`, `cancel` and `delete`."""

from typing import TYPE_CHECKING, Any

import click

from trialyard.cli import flags

if TYPE_CHECKING:
    from trialyard.model.job_updates import Change
    from trialyard.rpc.client import Client


def _steer(client: "Client", job: str, change: "Change", done: str) -> None:
    """`done` says what has become of the job, after its name."""
    from trialyard.client.following import title_of
    from trialyard.model.messages import trial_id

    answer = client.steer(job, change)
    title = title_of(answer.job)
    if answer.trial_had_ended and change.stop_trial is not None:
        click.echo(f"{title}: {trial_id(change.stop_trial)} had ended already.")
    elif answer.applied:
        click.echo(f"{title}{done}.")
    else:
        click.echo(
            f"{title}: the change is stored, and its driver has yet to act on it. See `trialyard why`."
        )


@click.command(epilog=flags.JOB_HELP)
@flags.address_option
@flags.job_argument
def pause(address: str | None, job: str) -> None:
    """Start no further trial of a job until `resume`.

    Adaptive trials checkpoint and stop, and the others finish.

    \b
    Example:
      trialyard pause job-7
    """
    from trialyard.client.finding import require_client
    from trialyard.model.job_updates import Change

    with require_client(address) as client:
        _steer(client, job, Change(paused=True), " is paused")


@click.command(epilog=flags.JOB_HELP)
@flags.address_option
@flags.job_argument
@flags.cfg_option
@click.option(
    "--max-concurrent-trials", "cap", type=flags.COUNT, metavar="N", help="The most trials that run at once."
)
@click.option("--no-max-concurrent-trials", "lifts_cap", is_flag=True, help="Lift that limit.")
@flags.add_samples_option
def update(
    address: str | None,
    job: str,
    options: dict[str, Any],
    cap: int | None,
    lifts_cap: bool,
    add_samples: int | None,
) -> None:
    """Change a job's priority, queue or size while it waits or runs.

    \b
    Examples:
      trialyard update job-7 -cfg priority=5,queue=research
      trialyard update job-7 --max-concurrent-trials 2 --add-samples 20
    """
    from trialyard.client.finding import require_client
    from trialyard.model.job_updates import Change

    if lifts_cap and cap:
        raise click.UsageError("Give --max-concurrent-trials or --no-max-concurrent-trials, not both.")
    change = Change(None, options, 0 if lifts_cap else cap, add_samples or 0)
    if change == Change():
        raise click.UsageError("Say what to change: -cfg, --max-concurrent-trials or --add-samples.")
    with require_client(address) as client:
        _steer(client, job, change, " is updated")


@click.command(epilog=flags.JOB_HELP)
@flags.address_option
@flags.job_argument
@flags.trial_option
def cancel(address: str | None, job: str, trial: int | None) -> None:
    """End a job, or one of its trials.

    What it has stored stays, and can be resumed. With --trial the other trials go on.

    \b
    Examples:
      trialyard cancel job-7
      trialyard cancel job-7 --trial trial-00003
    """
    from trialyard.client.finding import require_client
    from trialyard.client.following import title_of
    from trialyard.model.job_updates import Change
    from trialyard.model.messages import trial_id

    with require_client(address) as client:
        if trial is not None:
            return _steer(client, job, Change(stop_trial=trial), f": {trial_id(trial)} is stopped")
        found = client.cancel(job)
    ending = "is cancelled" if found.state == "cancelled" else f"had ended already: {found.state}"
    click.echo(f"{title_of(found)} {ending}.")


@click.command(epilog=flags.JOB_HELP)
@flags.address_option
@flags.job_argument
def delete(address: str | None, job: str) -> None:
    """Remove an ended job from the head, with its results and files.

    This cannot be undone, so `pull` them first.

    \b
    Example:
      trialyard delete job-7
    """
    from trialyard.client.finding import require_client
    from trialyard.client.following import title_of
    from trialyard.rpc.records import ATTACHED
    from trialyard.text import printable

    with require_client(address) as client:
        found = client.delete(job)
    stays = f" It was not submitted, so {printable(found.spec.path)} stays."
    click.echo(f"{title_of(found)} is deleted.{stays * bool(found.kind == ATTACHED and found.spec.path)}")
