"""Commands for the cluster and its nodes: `start`, `stop`, `status` and `drain`."""

from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import click

from trialyard.cli.shared import address_option, refuse_inside_users_job

_PORT = click.IntRange(0, 65535)
_FILE = click.Path(exists=True, dir_okay=False, resolve_path=True)
_HEAD_ONLY = ("port", "ray_port", "dashboard_port", "dashboard_host", "config")


@click.command()
@click.option("--head", is_flag=True, help="Start a new cluster, with this machine as its head.")
@click.option("--address", metavar="HOST:PORT", help="Join the cluster whose manager is there.")
@click.option("--port", type=_PORT, help="The manager's port; 0 picks free ports.  [default: 7400]")
@click.option("--ray-port", type=_PORT, help="The port of Ray's head.  [default: the manager's + 1]")
@click.option("--dashboard-port", type=_PORT, help="The dashboard's port.  [default: the manager's + 2]")
@click.option("--dashboard-host", metavar="IP", help="Where the dashboard listens.  [default: 127.0.0.1]")
@click.option(
    "--config",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="The cluster's YAML file: queues and storage.",
)
@click.option("--num-cpus", type=float, metavar="N", help="CPUs to offer.  [default: detected]")
@click.option("--num-gpus", type=float, metavar="N", help="GPUs to offer.  [default: detected]")
@click.option("--memory", metavar="SIZE", help="Memory to offer, such as 64GiB.  [default: detected]")
@click.option("--resources", default="", metavar="a=1,b=2", help="Custom resources; JSON works too.")
@click.option("--labels", default="", metavar="k=v,...", help="Labels that requests can select.")
@click.option("--node-name", "name", metavar="NAME", help="[default: head, or this machine's name]")
@click.option(
    "--node-ip-address", "ip", default="127.0.0.1", show_default=True, help="Where others reach it."
)
@click.option("--object-store-memory", metavar="SIZE", help="The size of Ray's object store.")
@click.option(
    "--temp-dir", type=click.Path(resolve_path=True), metavar="DIR", help="For Ray's files and ours."
)
@click.option(
    "--tls/--no-tls",
    default=None,
    help="Encrypt every connection.  [default: as the head last started; at first, no]",
)
@click.option(
    "--tls-cert", type=_FILE, metavar="FILE", help="This node's certificate, if you bring your own."
)
@click.option("--tls-key", type=_FILE, metavar="FILE", help="Its private key.")
@click.option("--tls-ca", type=_FILE, metavar="FILE", help="The certificate of the authority that signed it.")
@click.option("--block", is_flag=True, help="Stay in the foreground; the node ends with this command.")
def start(head: bool, block: bool, resources: str, labels: str, **flags: Any) -> None:
    """Start a cluster's head, or a node that joins one.

    \b
    Examples:
      trialyard start --head
      trialyard start --head --node-ip-address 10.0.0.5 --tls --config cluster.yaml
      trialyard start --address 10.0.0.5:7400 --node-ip-address 10.0.0.6
    """
    from trialyard.node import starting
    from trialyard.node.home import Home
    from trialyard.node.settings import DEFAULT_PORT, NodeSettings, parse_address

    given = {name: value for name, value in flags.items() if value is not None}
    if head == ("address" in given):
        raise click.UsageError("Give either --head, to start a cluster, or --address, to join one.")
    if not head and (misplaced := [name for name in _HEAD_ONLY if name in given]):
        raise click.UsageError(f"--{misplaced[0].replace('_', '-')} is for the head alone.")
    if head:
        port = given.setdefault("port", DEFAULT_PORT)
        for offset, name in enumerate(("ray_port", "dashboard_port"), 1):
            given.setdefault(name, port + offset if 0 < port < 2**16 - 2 else 0)
    if config := given.pop("config", None):
        from trialyard.userfiles.cluster_file import read_config

        given |= read_config(config) | {"config_path": str(config.absolute())}
    node = NodeSettings(
        resources=starting.read_pairs(resources, "--resources", numbers=True),
        labels=starting.read_pairs(labels, "--labels", numbers=False),
        **given,
    )
    home = Home()
    earlier_token = home.kept_token() if head else ""
    with ExitStack() as stack:
        if not head:
            node.address = parse_address(node.address)
            node.name = given.get("name") or stack.enter_context(starting.worker_name(node.address, home))
        started, address = starting.start_node(node, home, tied=block)
    message = _welcome(address, home) if head else f"Node {node.name} has joined the cluster at {address}."
    if started.driver_problem:
        click.echo(f"Warning: this node gets no GPU work: {started.driver_problem}.", err=True)
    if head:
        _warn_of_new_token(earlier_token, home.kept_token())
        if (earlier_config := home.replace_config_path(node.config_path)) and not config:
            click.echo(
                f"Warning: the last start had --config {earlier_config}, and this one has none, so those "
                "queues and limits do not hold. `trialyard reload --config FILE` brings them back.",
                err=True,
            )
        _warn_of_missing_queues(address, home, node.queues or {})
    if block:
        _stay(started, home, node.name, message)
    else:
        click.echo(message)


def _welcome(address: str, home: Any) -> str:
    from trialyard.node.settings import is_loopback
    from trialyard.rpc.client import Client

    with Client(address, home.kept_token(), patient=True) as client:
        dashboard = client.cluster().dashboard_url
    if is_loopback(address):
        join = [
            f"  Add a node:  trialyard start --address {address}",
            "               Other machines can join only a head started with --node-ip-address.",
        ]
    else:
        join = [
            f"  Add a node:  trialyard start --address {address} --node-ip-address ITS_IP",
            f"               with TRIALYARD_TOKEN set to the text in {home.token_file}",
        ]
    return "\n".join(
        [
            f"The cluster is up at {address}." + " It uses TLS." * dashboard.startswith("https"),
            *[f"  Dashboard:   {dashboard}"] * bool(dashboard),
            *join,
            f'  Run work:    scripts on this machine find it by themselves, or call ty.init("{address}")',
            "  Add a user:  trialyard user add NAME",
            "  Look, end:   trialyard status, trialyard stop",
        ]
    )


def _warn_of_new_token(earlier: str, present: str) -> None:
    from trialyard.rpc.tokens import parse_token

    if earlier and parse_token(earlier).prefix != parse_token(present).prefix:
        click.echo("Warning: TLS has changed, and so has the token. Nodes and users need new ones.", err=True)
    elif earlier and earlier != present:
        click.echo(
            "Warning: TRIALYARD_TOKEN has replaced the cluster's token. Nodes need that one.", err=True
        )


def _warn_of_missing_queues(address: str, home: Any, queues: dict[str, Any]) -> None:
    from trialyard.model.options import DEFAULT_QUEUE
    from trialyard.rpc.client import Client
    from trialyard.rpc.records import ACTIVE
    from trialyard.text import printable

    with Client(address, home.kept_token(), patient=True) as client:
        in_use = {job.spec.options.queue for job in client.status().jobs if job.state in ACTIVE}
    for name in sorted(in_use - {DEFAULT_QUEUE, *queues}):
        click.echo(
            f"Warning: queue {printable(name)} has active jobs, but is not configured now, so they go on "
            "with no limits. `trialyard reload --config FILE` brings it back.",
            err=True,
        )


def _stay(started: Any, home: Any, name: str, message: str) -> None:
    import signal

    from trialyard.model.errors import InvalidRequestError, TrialyardError
    from trialyard.node.lifecycle import stop_nodes

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        # Whoever reads this may signal at once.
        click.echo(message)
        status = started.daemon.process.wait()
    except KeyboardInterrupt:
        status = 0
        # A service manager signals the daemon too, which may then have cleared itself away already.
        with suppress(InvalidRequestError):
            stop_nodes(home, name)
    if status:
        raise TrialyardError(f"Node {name} ended with status {status}. Its logs are in {home.logs}.")


@click.command()
@click.option("--node-name", metavar="NAME", help="Stop this node alone.")
def stop(node_name: str | None) -> None:
    """Stop the nodes that were started on this machine, and all that runs on them.

    \b
    Example:
      trialyard stop --node-name gpu-1
    """
    from trialyard.node.home import Home
    from trialyard.node.lifecycle import place_of, stop_nodes

    refuse_inside_users_job("stop")
    home = Home()
    active = _active_jobs(home)
    names = stop_nodes(home, node_name)
    click.echo(f"Stopped {', '.join(names)}." if names else "No node is running on this machine.")
    for record in home.records() if node_name is None else ():
        click.echo(f"Node {record.name} was started on {place_of(record)}, so it is left alone.")
    if active and not any(record.head for record in home.records()):
        if ended := [name for name, outlives_head in active if not outlives_head]:
            click.echo(f"That ended {', '.join(ended)}. `trialyard resume` carries a sweep on.")
        if kept := len(active) - len(ended):
            click.echo(
                f"When the head is started again, {kept:,} submitted job{'s' * (kept != 1)} will go on."
            )


def _active_jobs(home: Any) -> list[tuple[str, bool]]:
    """Those of a head on this machine: the name of each, and whether it outlives that head.

    `stop` must work even if the head does not answer.
    """
    from contextlib import suppress

    from trialyard.model.errors import TrialyardError
    from trialyard.rpc.client import Client
    from trialyard.rpc.records import ACTIVE, SCRIPT, SWEEP
    from trialyard.text import brief

    if (address := home.address()) and any(
        each.head and home.is_running(each.name) and home.is_here(each) for each in home.records()
    ):
        with suppress(TrialyardError), Client(address, home.token(), timeout=2) as client:
            return [
                (brief(job.spec.name), job.kind == SWEEP or (job.kind == SCRIPT and job.state != "running"))
                for job in client.status().jobs
                if job.state in ACTIVE
            ]
    return []


@click.command()
@address_option
@click.option("--json", "as_json", is_flag=True, help="Print JSON; with --watch, one line a second.")
@click.option("--watch", is_flag=True, help="Refresh every second, until Ctrl-C.")
def status(address: str | None, as_json: bool, watch: bool) -> None:
    """Show the nodes, queues and jobs, and why any job waits.

    \b
    Example:
      trialyard status --watch
    """
    import json
    import time

    from trialyard.cli.status_text import status_text
    from trialyard.client.finding import require_client
    from trialyard.rpc.records import status_record

    with require_client(address) as client:
        try:
            while True:
                record = status_record(client.address, client.status())
                if watch and not as_json:
                    click.clear()
                click.echo(
                    json.dumps(record, indent=None if watch else 2) if as_json else status_text(record)
                )
                if not watch:
                    return
                client.patient = True
                time.sleep(1)
        except KeyboardInterrupt:
            return


@click.command()
@address_option
@click.argument("node")
@click.option("--undo", is_flag=True, help="Let the node take work again.")
def drain(address: str | None, node: str, undo: bool) -> None:
    """Empty NODE: it gets no new trial, adaptive ones move, and the others finish.

    \b
    Example:
      trialyard drain gpu-1
    """
    from trialyard.client.finding import require_client
    from trialyard.model.quantities import describe

    with require_client(address) as client:
        found = client.drain(node, undo)
    held = (
        f"Trials still hold {describe(found.reserved)}." if any(found.reserved.values()) else "It is empty."
    )
    click.echo(f"Node {node} takes work again." if undo else f"Node {node} is draining. {held}")


COMMANDS = (start, stop, status, drain)
