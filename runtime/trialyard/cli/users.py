"""Commands for people: `user`, `login` and `logout`."""

import click

from trialyard.cli import flags
from trialyard.cli.shared import echo_json, refuse_inside_users_job, warn


@click.group()
def user() -> None:
    """Add, list and remove the cluster's users.

    Only an admin may.

    \b
    Example:
      trialyard user add ada
    """


@user.command()
@flags.address_option
@click.argument("name")
@click.option("--admin", is_flag=True, help="They may change any job, and manage users, nodes and settings.")
def add(address: str | None, name: str, admin: bool) -> None:
    """Add a user, and print their token.

    It cannot be shown again.

    \b
    Example:
      trialyard user add ada
    """
    from trialyard.client.finding import require_client
    from trialyard.model.limits import check_user_name

    with require_client(address) as client:
        click.echo(client.add_user(check_user_name(name), admin))


@user.command("list")
@flags.address_option
@flags.json_option
def list_users(address: str | None, as_json: bool) -> None:
    """List the users.

    \b
    Example:
      trialyard user list
    """
    from trialyard.client.finding import require_client
    from trialyard.text import local_time, table_lines

    with require_client(address) as client:
        users = client.users()
    if as_json:
        records = [{"name": each.name, "admin": each.admin, "added": each.added} for each in users]
        return echo_json(records)
    rows = [[each.name, "admin" if each.admin else "user", local_time(each.added)] for each in users]
    table = "\n".join(table_lines([["NAME", "ROLE", "ADDED"], *rows]))
    click.echo(table if users else "No users. `trialyard user add NAME` adds one.")


@user.command()
@flags.address_option
@click.argument("name")
def remove(address: str | None, name: str) -> None:
    """Remove a user, and revoke their token at once.

    Their shells end, and their submitted jobs go on.

    \b
    Example:
      trialyard user remove ada
    """
    from trialyard.client.finding import require_client
    from trialyard.model.limits import check_user_name
    from trialyard.rpc.records import ACTIVE, SCRIPT, SWEEP

    with require_client(address) as client:
        jobs = [job for job in client.status().jobs if job.user == name and job.state in ACTIVE]
        client.remove_user(check_user_name(name))
    click.echo(f"{name} is removed, and their token is revoked.")
    if going_on := [job.id for job in jobs if job.kind in (SWEEP, SCRIPT)]:
        click.echo(f"Their submitted jobs go on, unless you cancel them: {' '.join(going_on)}")


@click.command()
@click.argument("address")
def login(address: str) -> None:
    """Keep a cluster's address and your token for later commands.

    Scripts use them too. ADDRESS is the HOST:PORT of the cluster's manager. The token is read from a prompt,
    or from standard input, and is checked first.

    \b
    Example:
      trialyard login 10.0.0.5:7400
    """
    import os
    import re
    import sys

    from trialyard.model.errors import TrialyardError
    from trialyard.node.home import Home, Login, checked_token
    from trialyard.node.settings import parse_address
    from trialyard.rpc.client import Client

    refuse_inside_users_job("login")
    address, home = parse_address(address), Home()
    if sys.stdin.isatty():
        text = click.prompt("Token", hide_input=True, err=True)
    else:
        text = sys.stdin.buffer.read(2**16).decode("utf-8-sig", "replace")
    if not (token := checked_token(text, "standard input")):
        raise click.UsageError("No token was given. Paste it at the prompt, or pipe it in.")
    with Client(address, token) as client:
        try:
            caller = client.cluster().caller
        except TrialyardError:
            if re.search(r"""[\s"'`<>]|TOKEN=""", token):
                click.echo("Note: give the token alone, with no quotes, spaces or other words.", err=True)
            raise
    home.keep_login(Login(address, token))
    click.echo(
        f"Logged in to {address}"
        + f" as {caller.name}" * bool(caller.name)
        + ", an admin" * caller.admin
        + "."
    )
    if names := [name for name in ("TRIALYARD_ADDRESS", "TRIALYARD_TOKEN") if os.environ.get(name)]:
        warn(f"unset {' and '.join(names)}, which this shell would use instead.")
    elif (running := home.address()) and running != address:
        warn(f"while a node runs here, its cluster at {running} is used instead.")


@click.command()
def logout() -> None:
    """Forget what `login` has kept.

    The token stays valid.

    \b
    Example:
      trialyard logout
    """
    from trialyard.node.home import Home

    refuse_inside_users_job("logout")
    home = Home()
    was_there = home.login_file.exists()
    home.login_file.unlink(missing_ok=True)
    click.echo("Logged out." if was_there else "Nobody was logged in.")
