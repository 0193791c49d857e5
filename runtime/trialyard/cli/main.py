"""The `trialyard` command.

Command modules import only click at their top and the rest inside each command, so that `--help` is quick.
The first line of a command's docstring is its summary in the list of commands.
"""

import click

from trialyard.cli.cluster import drain, reload, start, status, stop
from trialyard.cli.exec import exec_command
from trialyard.cli.experiments import pull, results, resume
from trialyard.cli.group import SectionedGroup
from trialyard.cli.jobs import jobs, list_options, logs, wait, why
from trialyard.cli.release import release
from trialyard.cli.run import run
from trialyard.cli.simulate import simulate
from trialyard.cli.steering import cancel, delete, pause, update
from trialyard.cli.submit import submit
from trialyard.cli.tune import tune
from trialyard.cli.usage import usage
from trialyard.cli.users import login, logout, user

_SECTIONS = {
    "For researchers, to run work": [run, submit, exec_command, list_options, login, logout],
    "For researchers, to follow it": [status, jobs, why, logs, wait, results, pull],
    "For researchers, to steer it": [pause, resume, update, cancel, delete],
    "For people with Ray Tune or Ray Train scripts": [tune],
    "For admins": [start, stop, drain, reload, user, usage],
    "For people who test clusters and schedulers": [release, simulate],
}


@click.group(
    cls=SectionedGroup,
    sections=_SECTIONS,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog="`trialyard COMMAND --help` has a command's flags and examples.",
)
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
