"""Options that several commands take."""

import click

address_option = click.option(
    "--address",
    metavar="HOST:PORT",
    help="The cluster's manager.  [default: TRIALYARD_ADDRESS, or this machine's]",
)
