"""Turn declared flags into click's options, and list them under their headings in --help."""

import inspect
from collections import defaultdict
from collections.abc import Callable
from dataclasses import MISSING
from typing import Any

import click
from click.core import ParameterSource

from gpushard.base import flags
from gpushard.base.flags import Flag, Options
from gpushard.commands.options import GROUPS


class Option(click.Option):
    def __init__(self, flag: Flag, heading: str, *, required: bool = False) -> None:
        required = required or flag.default is MISSING
        settings: dict[str, Any]
        if flag.value.word_type is bool:
            settings = {"is_flag": True, "default": flag.default}
        else:
            # Every repeat is collected, as click would otherwise drop all but the last in silence.
            settings = {"type": flag.value.word_type, "metavar": flag.value.metavar}
            settings["multiple"] = True
            if flag.default and not required:
                settings |= {"default": [flag.default], "show_default": True}
        opposite = f"/{flags.flag_name(f'no_{flag.name}')}" if flag.value is flags.YES_OR_NO else ""
        super().__init__(
            [flag.name, flag.spelled + opposite, *flag.also],
            help=flag.help,
            required=required,
            **settings,
        )
        self.flag = flag
        self.heading = heading


class HeadedCommand(click.Command):
    def invoke(self, ctx: click.Context) -> Any:
        """Call the command's function with only the flags that were given."""
        for option in self.params:
            if not isinstance(option, Option):
                continue
            name = option.flag.name
            if ctx.get_parameter_source(name) is not ParameterSource.COMMANDLINE:
                del ctx.params[name]
            elif option.multiple and not option.flag.value.repeated:
                ctx.params[name] = flags.resolve_repeats(option.flag, ctx.params[name])
        return super().invoke(ctx)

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
