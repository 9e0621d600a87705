"""Turn declared flags into click's options, with their help and their shell completion."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import MISSING
from typing import Any

import click
from click.core import ParameterSource
from click.shell_completion import CompletionItem

from gpushard.base import UsageError, flags
from gpushard.base.flags import Flag, Options
from gpushard.commands.help_pages import HELP_PAGES, HelpPage
from gpushard.commands.options import GROUPS
from gpushard.job.paths import DEFAULT_JOB

_FLAG_COLUMN_WIDTH = 24
#: The heading of the options that are not declared flags, such as --help.
_GENERAL_HEADING = "Options"
#: The key in `Context.meta` that is set while --help-all is being shown.
_SHOWS_ALL_FLAGS = "gpushard.shows_all_flags"
#: The key in `Context.meta` for `config.Arguments.job_limit`.
_JOB_LIMIT = "gpushard.job_limit"


class Option(click.Option):
    """A click option that is made from a declared flag."""

    def __init__(self, flag: Flag, heading: str, *, required: bool = False) -> None:
        required = required or flag.default is MISSING
        settings: dict[str, Any]
        if flag.value.word_type is bool:
            settings = {"is_flag": True, "default": flag.default}
        else:
            # Without `multiple`, click would silently keep only the last of a repeated flag.
            settings = {
                "type": flag.value.word_type,
                "metavar": flag.value.metavar,
                "multiple": True,
            }
            if flag.default and not required:
                settings |= {"default": [flag.default], "show_default": True}
        spelling = flag.spelled
        if flag.value is flags.YES_OR_NO:
            spelling += "/" + flags.flag_name(f"no_{flag.name}")
        super().__init__(
            [flag.name, spelling, *flag.also], help=flag.help, required=required, **settings
        )
        self.flag = flag
        self.heading = heading

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[CompletionItem]:
        """Complete a fixed choice or a file name. A number gets no completions."""
        value = self.flag.value
        if value.choices:
            return [CompletionItem(name) for name in value.choices if name.startswith(incomplete)]
        if value.word_type is not str:
            return []
        return complete_file(ctx, self, incomplete)


def complete_file(
    _ctx: click.Context, _parameter: click.Parameter, incomplete: str
) -> list[CompletionItem]:
    """Tell the shell to complete a file name."""
    return [CompletionItem(incomplete, type="file")]


class Subcommand(click.Command):
    """A command that has a short --help, and a --help-all that lists every flag by topic."""

    def __init__(self, name: str, **settings: Any) -> None:
        super().__init__(name, **settings)
        self.help_page: HelpPage = HELP_PAGES[name]
        self._help_all = click.Option(
            ["--help-all"],
            is_flag=True,
            is_eager=True,
            expose_value=False,
            callback=_show_all_flags,
            help="Show every flag, by topic, and exit.",
        )
        self._config = click.Option(
            ["--config"],
            metavar="FILE",
            multiple=True,
            expose_value=False,
            shell_complete=complete_file,
            help="Take flags from a TOML file. The command line wins.",
        )

    def get_params(self, ctx: click.Context) -> list[click.Parameter]:
        return [*super().get_params(ctx), self._config, self._help_all]

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Parse the command line, together with the arguments of any --config file."""
        if not ctx.resilient_parsing:
            values, _, _ = self.make_parser(ctx).parse_args(list(args))
            if "config" in values:
                args = self._with_config(ctx, args, values)
        return super().parse_args(ctx, args)

    def _with_config(
        self, ctx: click.Context, args: list[str], values: dict[str, Any]
    ) -> list[str]:
        """Add the file's arguments. `values` has the unconverted values of the command line."""
        from gpushard.commands import config

        path, *more_paths = values["config"]
        if more_paths:
            raise UsageError("--config is given more than once. Put all keys into one file.")
        given = {}
        for key, parameter in config.keys_of(self).items():
            value = values.get(str(parameter.name)) if parameter else ctx.obj
            if isinstance(value, bool) or (isinstance(value, list | tuple | str) and value):
                given[key] = value
        app = ctx.find_root().command
        assert isinstance(app, click.Group)
        added = config.read(path, str(self.name), app.commands, given)
        ctx.obj = ctx.obj or added.command
        ctx.meta[_JOB_LIMIT] = added.job_limit
        positionals = [flags.REST, *added.positionals] if added.positionals else []
        return [*added.options, *args, *positionals]

    def invoke(self, ctx: click.Context) -> object:
        """Call the command's function with only the flags that the user gave."""
        for option in self.params:
            if not isinstance(option, Option):
                continue
            name = option.flag.name
            if ctx.get_parameter_source(name) is not ParameterSource.COMMANDLINE:
                del ctx.params[name]
            elif option.multiple and not option.flag.value.repeated:
                ctx.params[name] = flags.resolve_repeats(option.flag, ctx.params[name])
        if limit := ctx.meta.get(_JOB_LIMIT):
            from gpushard.commands import limited

            ctx.params["job"] = limited.job_folder(ctx.params.get("job", DEFAULT_JOB), limit)
        return super().invoke(ctx)

    def options_by_topic(self, ctx: click.Context) -> dict[str, list[click.Option]]:
        """Return all of the command's options, under their headings."""
        topics: dict[str, list[click.Option]] = defaultdict(list)
        for parameter in self.get_params(ctx):
            if isinstance(parameter, Option):
                topics[parameter.heading].append(parameter)
            elif isinstance(parameter, click.Option):
                topics[_GENERAL_HEADING].append(parameter)
        return topics

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        common_flags = self.help_page.common_flags
        if ctx.meta.get(_SHOWS_ALL_FLAGS) or common_flags is None:
            for heading, options in self.options_by_topic(ctx).items():
                _write_section(ctx, formatter, heading, options)
            return
        by_name = {parameter.name: parameter for parameter in self.params}
        shown = [by_name[name] for name in common_flags]
        shown += self.options_by_topic(ctx)[_GENERAL_HEADING]
        _write_section(ctx, formatter, "Common options", shown)

    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Examples"):
            for description, command_line in self.help_page.examples:
                # Written directly, because click would wrap the command line.
                formatter.write(f"  {description}:\n    {command_line}\n")


def _show_all_flags(ctx: click.Context, _parameter: click.Parameter, is_given: object) -> None:
    if is_given and not ctx.resilient_parsing:  # parsing is resilient during shell completion
        ctx.meta[_SHOWS_ALL_FLAGS] = True
        click.echo(ctx.get_help())
        ctx.exit()


def _write_section(
    ctx: click.Context,
    formatter: click.HelpFormatter,
    heading: str,
    options: Iterable[click.Parameter],
) -> None:
    rows = [option.get_help_record(ctx) for option in options]
    with formatter.section(heading):
        formatter.write_dl([row for row in rows if row], col_max=_FLAG_COLUMN_WIDTH)


def options_of(*groups: type[Options]) -> list[Option]:
    """Return an option for each flag of the groups."""
    return [Option(flag, group.heading) for group in groups for flag in flags.declared(group)]


def options_like(function: Callable[..., object], *own_groups: type[Options]) -> list[Option]:
    """Return an option for each keyword of a function of the Python API.

    A flag in `own_groups` takes the place of the usual flag with the same name.
    """
    keywords = inspect.signature(function).parameters
    options: dict[str, Option] = {}
    for group in [*own_groups, *GROUPS]:
        for flag in flags.declared(group):
            if flag.name in keywords and flag.spelled != flags.REST:
                required = keywords[flag.name].default is inspect.Parameter.empty
                options.setdefault(flag.name, Option(flag, group.heading, required=required))
    return list(options.values())
