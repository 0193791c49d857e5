"""`trialyard exec`: one command, or a shell, through the queues."""

import os
import sys
from typing import Any

import click

from trialyard.cli import flags
from trialyard.model.errors import InvalidRequestError


@click.command("exec", context_settings={"allow_interspersed_args": False})
@flags.address_option
@flags.cpu_defaulting_to("1")
@flags.gpu_defaulting_to("0")
@click.option("--gpu-memory", metavar="SIZE", help="That much of one GPU, such as 10GiB, in place of --gpu.")
@flags.memory_defaulting_to("none is reserved")
@flags.resources_option
@flags.cfg_option
@flags.name_defaulting_to("exec")
@click.option(
    "-e",
    "--env",
    metavar="NAME[=VALUE]",
    multiple=True,
    help="A variable for the command. With no value, it has this shell's.",
)
@click.argument("command", nargs=-1, type=click.UNPROCESSED, metavar="[-- COMMAND...]")
def exec_command(
    address: str | None,
    num_cpus: float | None,
    num_gpus: float | None,
    gpu_memory: str | None,
    memory: str | None,
    resources: str,
    options: dict[str, Any],
    name: str | None,
    env: tuple[str, ...],
    command: tuple[str, ...],
) -> None:
    """Run one command, or a shell, on the resources that you ask for.

    It waits in line, runs COMMAND once on a node, and exits with its status. --gpu may be a fraction of one.
    COMMAND has this command's standard streams, and a terminal if they are one. It ends when this one does.

    \b
    Examples:
      trialyard exec --gpu 1
      trialyard exec --gpu 2 --memory 32GiB -cfg queue=research -- python evaluate.py
    """
    _open_closed_streams()
    from trialyard.client.exec_job import execute
    from trialyard.client.finding import require_client
    from trialyard.model.options import resolve_options
    from trialyard.model.resources import Resources, layout_of

    custom = None
    if resources:
        from trialyard.cli.pairs import read_pairs

        custom = read_pairs(resources, "--resources", numbers=True)
    cpu, gpu = 1 if num_cpus is None else num_cpus, num_gpus or 0
    request = layout_of(Resources(cpu, gpu, memory or 0, custom, gpu_memory=gpu_memory or 0)).request
    resolved, variables = resolve_options(options), dict(map(_variable, env))
    if command and not command[0]:
        raise InvalidRequestError("The command's first word is empty. Name a program, or none for a shell.")
    with require_client(address) as client:
        ended = execute(client, name or "exec", request, resolved, command, variables)
    if ended.error:
        click.echo(f"Error: {ended.error}", err=True)
    sys.exit(ended.status)


def _variable(given: str) -> tuple[str, str]:
    """No error here shows a value, which may be a secret."""
    name, has_value, value = given.partition("=")
    if not name:
        raise InvalidRequestError("--env takes NAME=VALUE or NAME, but one has no name.")
    if name == "CUDA_VISIBLE_DEVICES":
        raise InvalidRequestError(f"--env cannot set {name}, which names the lease's GPUs. Use --gpu.")
    if not has_value and name not in os.environ:
        raise InvalidRequestError(f"--env {name} is not set in this shell. Export it, or give {name}=VALUE.")
    return name, value if has_value else os.environ[name]


def _open_closed_streams() -> None:
    """After `<&-`, gRPC's first socket would get the number 0, and be read as the command's input."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(fd)
