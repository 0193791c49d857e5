"""Commands for the cluster and its nodes: `start`, `stop`, `status`, `drain` and `reload`."""

from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from trialyard.cli import flags
from trialyard.cli.pairs import read_pairs
from trialyard.cli.shared import refuse_inside_users_job, warn

if TYPE_CHECKING:
    from trialyard.node.home import Home

_PORT = click.IntRange(0, 65535)
_FILE = click.Path(exists=True, dir_okay=False, resolve_path=True)
_HEAD_ONLY = ("port", "ray_port", "dashboard_port", "dashboard_host", "config")


@click.command()
@click.option("--head", is_flag=True, help="Start a new cluster, with this machine as its head.")
@flags.address_defaulting_to("none; give this or --head")
@click.option(
    "--port", type=_PORT, metavar="PORT", help="The manager's port; 0 picks free ports.  [default: 7400]"
)
@click.option(
    "--ray-port", type=_PORT, metavar="PORT", help="The port of Ray's head.  [default: the manager's + 1]"
)
@click.option(
    "--dashboard-port", type=_PORT, metavar="PORT", help="The dashboard's port.  [default: the manager's + 2]"
)
@click.option("--dashboard-host", metavar="IP", help="Where the dashboard listens.  [default: 127.0.0.1]")
@flags.config_defaulting_to("none")
@flags.cpu_defaulting_to("detected")
@flags.gpu_defaulting_to("detected")
@flags.memory_defaulting_to("detected")
@flags.resources_option
@click.option("--labels", default="", metavar="K=V,K2=V2", help="Labels that requests can select.")
@flags.node_name_defaulting_to("head, or this machine's name")
@click.option(
    "--node-ip-address",
    "ip",
    default="127.0.0.1",
    show_default=True,
    metavar="IP",
    help="Where others reach this node.",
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
def start(
    head: bool, block: bool, node_name: str | None, resources: str, labels: str, **settings: Any
) -> None:
    """Start a cluster's head, or a node that joins one.

    With --address the node joins the cluster there. It offers the CPUs, GPUs, memory and custom resources
    that the flags give.

    \b
    Examples:
      trialyard start --head
      trialyard start --head --node-ip-address 10.0.0.5 --tls --config cluster.yaml
      trialyard start --address 10.0.0.5:7400 --node-ip-address 10.0.0.6
    """
    from trialyard.node import starting
    from trialyard.node.home import Home
    from trialyard.node.settings import DEFAULT_PORT, NodeSettings, parse_address

    settings["name"] = node_name
    given = {name: value for name, value in settings.items() if value is not None}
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
        resources=read_pairs(resources, "--resources", numbers=True),
        labels=read_pairs(labels, "--labels", numbers=False),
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
        warn(f"this node gets no GPU work: {started.driver_problem}.")
    if head:
        _warn_of_new_token(earlier_token, home.kept_token())
        if (earlier_config := home.replace_config_path(node.config_path)) and not config:
            warn(
                f"the last start had --config {earlier_config}, and this one has none, so those "
                "queues and limits do not hold. `trialyard reload --config FILE` brings them back."
            )
        _warn_of_missing_queues(address, home, node.queues or {})
    if block:
        _stay_in_foreground(started, home, node.name, message)
    else:
        click.echo(message)


def _welcome(address: str, home: "Home") -> str:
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
        warn("TLS has changed, and so has the token. Nodes and users need new ones.")
    elif earlier and earlier != present:
        warn("TRIALYARD_TOKEN has replaced the cluster's token. Nodes need that one.")


def _warn_of_missing_queues(address: str, home: "Home", queues: dict[str, Any]) -> None:
    from trialyard.model.options import DEFAULT_QUEUE
    from trialyard.rpc.client import Client
    from trialyard.rpc.records import ACTIVE

    with Client(address, home.kept_token(), patient=True) as client:
        in_use = {job.spec.options.queue for job in client.status().jobs if job.state in ACTIVE}
    for name in sorted(in_use - {DEFAULT_QUEUE, *queues}):
        warn(
            f"queue {name} has active jobs, but is not configured now, so they go on "
            "with no limits. `trialyard reload --config FILE` brings it back."
        )


def _stay_in_foreground(started: Any, home: "Home", name: str, message: str) -> None:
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
@flags.node_name_defaulting_to("every node that was started here")
def stop(node_name: str | None) -> None:
    """Stop this machine's nodes, and all that runs on them.

    \b
    Example:
      trialyard stop --node-name gpu-1
    """
    from trialyard.node.home import Home
    from trialyard.node.lifecycle import place_of, stop_nodes
    from trialyard.text import counted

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
            click.echo(f"When the head is started again, {counted(kept, 'submitted job')} will go on.")


def _active_jobs(home: "Home") -> list[tuple[str, bool]]:
    """Those of a head on this machine: the name of each, and whether it outlives that head.

    `stop` must work even if the head does not answer.
    """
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
@flags.address_option
@flags.json_option
@click.option(
    "--watch", is_flag=True, help="Refresh every second until Ctrl-C; JSON then has a line for each."
)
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
@flags.address_option
@click.argument("node")
@click.option("--undo", is_flag=True, help="Let the node take work again.")
def drain(address: str | None, node: str, undo: bool) -> None:
    """Empty a node for maintenance, or let it take work again.

    NODE, by its name, gets no new trial. Adaptive ones move, and the others finish.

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


@click.command()
@flags.address_option
@flags.config_defaulting_to("the head reads its own again")
def reload(address: str | None, config: Path | None) -> None:
    """Have the head take its configuration afresh.

    No job is harmed, and a bad file changes nothing.

    \b
    Examples:
      trialyard reload
      trialyard reload --config cluster.yaml
    """
    import json

    from trialyard.client.finding import require_client
    from trialyard.text import printable
    from trialyard.userfiles.cluster_file import read_config

    path = str(config.absolute()) if config else ""
    sent = json.dumps(read_config(config)) if config else None
    with require_client(address) as client:
        answer = client.reload(sent, path)
    for line in (f"Reloaded {path or answer.path}.", *(answer.changes or ["Nothing has changed."])):
        click.echo(printable(line))
    warnings = list(answer.warnings)
    if path and answer.path != path:
        place = answer.path or "the head"
        warnings.append(
            f"The head does not have this file, so its next start forgets it. Copy it to {place}."
        )
    for warning in warnings:
        warn(warning)
