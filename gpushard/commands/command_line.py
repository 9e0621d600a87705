"""Turn declared flags into click's options, and list them under their headings in --help."""

import inspect
from collections import defaultdict
from collections.abc import Callable
from dataclasses import MISSING
from typing import Any

import click

from gpushard.base import flags
from gpushard.base.flags import Flag, Options
from gpushard.commands.options import GROUPS


class Option(click.Option):
    def __init__(self, flag: Flag, heading: str, *, required: bool = False) -> None:
        required = required or flag.default is MISSING
        settings: dict[str, Any] = {} if required else {"default": flag.default}
        if flag.value.word_type is bool:
            settings["is_flag"] = True
        else:
            settings |= {"type": flag.value.word_type, "metavar": flag.value.metavar}
        opposite = f"/{flags.spelling(f'no_{flag.name}')}" if flag.value is flags.YES_OR_NO else ""
        super().__init__(
            [flag.name, flag.spelled + opposite, *flag.also],
            help=flag.help,
            multiple=flag.value.repeated,
            required=required,
            show_default=bool(settings.get("default")),
            **settings,
        )
        self.flag = flag
        self.heading = heading


class HeadedCommand(click.Command):
    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections = defaultdict(list)
        for parameter in self.get_params(ctx):
            if isinstance(parameter, click.Option) and (row := parameter.get_help_record(ctx)):
                sections[getattr(parameter, "heading", "Options")].append(row)
        for heading, rows in sections.items():
            with formatter.section(heading):
                formatter.write_dl(rows, col_max=24)


def options_of(group: type[Options]) -> list[Option]:
    return [Option(flag, group.heading) for flag in flags.declared(group)]


def options_like(function: Callable[..., object]) -> list[Option]:
    """An option for each keyword of one of the API's functions."""
    keywords = inspect.signature(function).parameters
    return [
        Option(flag, group.heading, required=keywords[flag.name].default is inspect.Parameter.empty)
        for group in GROUPS
        for flag in flags.declared(group)
        if flag.name in keywords and flag.spelled != flags.REST
    ]
