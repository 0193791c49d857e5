"""A group of commands, whose help lists them under headings."""

from collections.abc import Mapping, Sequence
from typing import Any

import click

from trialyard.model.errors import TrialyardError, exit_status_of


class SectionedGroup(click.Group):
    """`sections` has the commands under each heading, in the order in which the help lists them.

    It also turns our errors into a message on standard error and an exit status, with no traceback.
    """

    def __init__(self, sections: Mapping[str, Sequence[click.Command]], **settings: Any) -> None:
        settings["commands"] = [command for commands in sections.values() for command in commands]
        super().__init__(**settings)
        self.sections = sections

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, self.commands))
        for heading, commands in self.sections.items():
            with formatter.section(heading):
                formatter.write_dl([(f"{each.name:{width}}", summary_of(each)) for each in commands])

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except TrialyardError as error:
            click.echo(f"Error: {error}", err=True)
            ctx.exit(exit_status_of(error))


def summary_of(command: click.Command) -> str:
    """The first line of its docstring. Click would cut that short on a narrow terminal, and not wrap it."""
    return (command.help or "").partition("\n")[0]
