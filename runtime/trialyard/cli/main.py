"""The `trialyard` command.

Command modules import only click at their top and the rest inside each command, so that `--help` is quick.
"""

from typing import Any

import click

from trialyard.cli import cluster, experiments, jobs, steering, users
from trialyard.cli.exec import exec_command
from trialyard.cli.release import release
from trialyard.cli.reload import reload
from trialyard.cli.run import run
from trialyard.cli.simulate import simulate
from trialyard.cli.submit import submit
from trialyard.cli.tune import tune
from trialyard.cli.usage import usage
from trialyard.model.errors import TrialyardError, exit_status_of


class _Group(click.Group):
    """Turns our errors into a message on standard error and an exit status, with no traceback."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except TrialyardError as error:
            click.echo(f"Error: {error}", err=True)
            ctx.exit(exit_status_of(error))


@click.group(cls=_Group, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="trialyard", message="trialyard %(version)s")
def main() -> None:
    """Share one Ray cluster for sweeps and training.

    \b
    Examples:
      trialyard start --head
      trialyard submit job.yaml -cfg priority=10
      trialyard status
      trialyard stop
    """


for _command in (
    *cluster.COMMANDS,
    reload,
    *jobs.COMMANDS,
    *steering.COMMANDS,
    *users.COMMANDS,
    usage,
    submit,
    *experiments.COMMANDS,
    run,
    tune,
    exec_command,
    release,
    simulate,
):
    main.add_command(_command)
