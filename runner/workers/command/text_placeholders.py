"""Fill in {record}, {name} and {sheet.COLUMN}: arbitrary text that must never be executed.

Any text may be put into a plain argument. Any text may also be passed by a variable into a shell
script that is fully understood. In all other places, the text may contain only harmless characters.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from functools import cache
from typing import TYPE_CHECKING

from gpushard.base import UsageError, console
from gpushard.job import sheet_rows
from gpushard.runner.workers.command import path_placeholders
from gpushard.runner.workers.shell import programs, shell_flow, shell_syntax
from gpushard.runner.workers.shell.programs import Use
from gpushard.runner.workers.shell.shell_syntax import TEXT_PLACEHOLDER, Script, Word

if TYPE_CHECKING:
    from gpushard.runner.workers.command.options import CommandOptions


class Limit(Enum):
    """A restriction on the text for a placeholder. Each value matches the allowed texts."""

    ANY = re.compile(r".*", re.DOTALL)
    #: The text must not look like an option, a pipe or a redirection. It may be empty.
    OPERAND = re.compile(r"(?!\s*[-+|<>]).*[^|\s]\s*|", re.DOTALL)
    #: The text must have no backslash or newline. It must not begin with @/ either, because gawk
    #: reads @/.../ as a regular expression.
    NO_ESCAPES = re.compile(r"(?!@/)[^\\\n]*")
    HARMLESS = re.compile(r"[\w.,:/+=-]+")


#: The description of each limit in an error message.
_LIMIT_DESCRIPTIONS = {
    Limit.OPERAND: "must not begin with - + | < or >, and must not end with |",
    Limit.NO_ESCAPES: "must not contain a backslash",
    Limit.HARMLESS: "may contain only letters, digits and . , : / + = _ -",
}
#: How many characters of a rejected text an error message shows.
_EXCERPT_LENGTH = 200


@dataclass(frozen=True)
class _Occurrence:
    """One occurrence of {record} or {name} in an argument of the command."""

    #: "record", "name", or "sheet." and a column.
    name: str
    #: `start` and `end` are the offsets of the placeholder, with its braces, in the argument.
    start: int
    end: int
    #: The limits that the text must meet. Empty if the braces are the program's own syntax, in
    #: which case they are not filled in.
    limits: frozenset[Limit]
    #: None if the text itself is inserted. Otherwise a shell script gets the text through a
    #: variable, and this is the quotation mark around the placeholder ("" if it is not quoted).
    quote: str | None = None


def uses_placeholder(options: CommandOptions, name: str) -> bool:
    """Return whether the placeholder {`name`} is filled in anywhere in the command."""
    return any(occurrence.limits for occurrence in _occurrences_of(options, name))


def warn_if_left_unfilled(options: CommandOptions, names: Iterable[str]) -> None:
    """Warn about each of these placeholders that is treated as the program's own syntax."""
    for name in names:
        if any(not occurrence.limits for occurrence in _occurrences_of(options, name)):
            console.warn(
                f"{{{name}}} is left as it is, because it seems to be the program's own syntax. If "
                "so, add --keep-braces to silence this warning. If not, "
                f"{_safe_usage_advice(name)}."
            )


def sheet_texts(options: CommandOptions, row: sheet_rows.Row | None) -> dict[str, str]:
    """Return the cell for each {sheet.COLUMN} in the command. Without a sheet, return none."""
    if row is None:
        return {}
    texts = {}
    for in_argument in _find_occurrences(options.command, keep_braces=options.keep_braces):
        for occurrence in in_argument:
            if occurrence.limits and occurrence.name.startswith(sheet_rows.PREFIX):
                column = occurrence.name.removeprefix(sheet_rows.PREFIX)
                texts[occurrence.name] = sheet_rows.cell(row, column)
    return texts


def check(options: CommandOptions, name: str, texts: Iterable[str]) -> None:
    """Raise UsageError if the command might execute or alter one of the texts for {`name`}."""
    required: set[Limit] = set()
    for occurrence in _occurrences_of(options, name):
        required |= occurrence.limits
    limits = [limit for limit in Limit if limit in required]  # A fixed order, for the message.
    for text in texts:
        for limit in limits:
            if not limit.value.fullmatch(text):
                raise UsageError(
                    f"The {name} {console.excerpt(text, _EXCERPT_LENGTH)} cannot be put into the "
                    "command, because it could be executed or altered. In this part of the "
                    f"command, {{{name}}} {_LIMIT_DESCRIPTIONS[limit]}. To pass any text, "
                    f"{_safe_usage_advice(name)}."
                )


def fill_command(
    command: Sequence[str],
    options: CommandOptions,
    values: Mapping[str, str],
    texts: Mapping[str, str],
) -> list[str]:
    """Return the command with all of its placeholders filled in.

    `values` has the values of the path placeholders, and `texts` has those of {record} and {name}.
    Braces inside an inserted value or text are never treated as another placeholder.
    """
    for name, text in texts.items():
        check(options, name, [text])
    occurrences = _find_occurrences(tuple(command), keep_braces=options.keep_braces)
    return [
        _fill_argument(argument, in_argument, values, texts)
        for argument, in_argument in zip(command, occurrences, strict=True)
    ]


def environment_variables(texts: Mapping[str, str]) -> dict[str, str]:
    """Return the environment variables that hold the texts, such as GPUSHARD_RECORD."""
    return {_variable_name(name): text for name, text in texts.items()}


def _variable_name(name: str) -> str:
    return f"GPUSHARD_{name.upper().replace('.', '_')}"


def _safe_usage_advice(name: str) -> str:
    return (
        f"give {{{name}}} as a separate argument, as in sh -c 'tool \"$1\"' sh {{{name}}}, or "
        f"have the program read the environment variable {_variable_name(name)}"
    )


def _fill_argument(
    argument: str,
    occurrences: Sequence[_Occurrence],
    values: Mapping[str, str],
    texts: Mapping[str, str],
) -> str:
    """Fill in one argument's text placeholders, and the path placeholders between them."""
    to_fill = [
        occurrence for occurrence in occurrences if occurrence.limits and occurrence.name in texts
    ]
    parts = _leading_assignments(to_fill, texts)
    position = 0
    for occurrence in to_fill:
        parts.append(_fill_paths(argument[position : occurrence.start], values))
        parts.append(_replacement(occurrence, texts[occurrence.name]))
        position = occurrence.end
    parts.append(_fill_paths(argument[position:], values))
    return "".join(parts)


def _fill_paths(text: str, values: Mapping[str, str]) -> str:
    """Fill in the path placeholders that have a value, and leave the others unchanged."""
    return path_placeholders.PLACEHOLDER.sub(lambda match: values.get(match[1], match[0]), text)


def _leading_assignments(occurrences: Sequence[_Occurrence], texts: Mapping[str, str]) -> list[str]:
    """Return assignments such as "GPUSHARD_NAME=a; " to put at the start of a shell script.

    The script needs these assignments under `docker run` or `env -i`, which drop environment
    variables. Only a harmless text can be assigned in this way.
    """
    names = dict.fromkeys(
        occurrence.name for occurrence in occurrences if occurrence.quote is not None
    )
    return [
        f"{_variable_name(name)}={texts[name]}; "
        for name in names
        if Limit.HARMLESS.value.fullmatch(texts[name])
    ]


def _replacement(occurrence: _Occurrence, text: str) -> str:
    """Return the text itself or, for a shell script, a double-quoted reference to its variable."""
    if occurrence.quote is None:
        return text
    # With the question mark, the shell fails if the variable was not passed on.
    reference = "${" + _variable_name(occurrence.name) + "?}"
    if occurrence.quote == '"':
        return reference
    if occurrence.quote == "'":
        return f"'\"{reference}\"'"  # Close the single quotes, and reopen them afterwards.
    return f'"{reference}"'


def _occurrences_of(options: CommandOptions, name: str) -> list[_Occurrence]:
    """Return all occurrences of one placeholder in the command."""
    matching = []
    for in_argument in _find_occurrences(options.command, keep_braces=options.keep_braces):
        matching += [occurrence for occurrence in in_argument if occurrence.name == name]
    return matching


@cache
def _find_occurrences(command: tuple[str, ...], *, keep_braces: bool) -> list[list[_Occurrence]]:
    """Return a list of occurrences for each argument of the command."""
    if keep_braces:
        return [[] for _ in command]
    has_input = path_placeholders.has_input(path_placeholders.placeholders(command))
    per_argument = []
    for index, (argument, use) in enumerate(zip(command, programs.uses(command), strict=True)):
        script = shell_syntax.parse(argument) if use is Use.SHELL_SCRIPT else None
        if script and not shell_flow.runs_text(script):
            is_bash = any(os.path.basename(earlier) == "bash" for earlier in command[:index])
            occurrences = _occurrences_in_script(script, is_bash=is_bash)
        else:
            occurrences = _occurrences_in_argument(argument, use, is_program=index == 0)
        # A command with {input} is not run for each record, so {record} in code is not filled in.
        if has_input and not path_placeholders.is_plain(argument):
            occurrences = [_unfilled_if_record(occurrence) for occurrence in occurrences]
        per_argument.append(occurrences)
    return per_argument


def _unfilled_if_record(occurrence: _Occurrence) -> _Occurrence:
    if occurrence.name == "record":
        return replace(occurrence, limits=frozenset(), quote=None)
    return occurrence


def _occurrences_in_argument(argument: str, use: Use, *, is_program: bool) -> list[_Occurrence]:
    """Return the occurrences in an argument into which the text itself is inserted."""
    occurrences = []
    for match in TEXT_PLACEHOLDER.finditer(argument):
        name = match[1]
        if is_program:
            limits = [Limit.HARMLESS]
        elif _is_own_syntax(argument, name, match.start(), use):
            limits = []
        else:
            limits = [_limit_for(use, is_plain=path_placeholders.is_plain(argument))]
        occurrences.append(_Occurrence(name, match.start(), match.end(), frozenset(limits)))
    return occurrences


def _occurrences_in_script(script: Script, *, is_bash: bool) -> list[_Occurrence]:
    """Return the occurrences in a parsed shell script, in order.

    The text must meet the limit of the placeholder's word, and of every word that it may later
    reach.
    """
    occurrences = []
    for word, use in shell_flow.word_uses(script, is_bash=is_bash):
        for slot in word.slots:
            limit = _limit_in_script(word, use)
            limits = set()
            if limit is Limit.ANY or not _is_own_syntax(word.text, slot.name, slot.offset, use):
                limits.add(limit)
                later_uses = shell_flow.later_uses(script, slot.name, is_bash=is_bash)
                for later_word, later_use in later_uses:
                    limits.add(_limit_in_script(later_word, later_use))
            occurrences.append(
                _Occurrence(slot.name, slot.start, slot.end, frozenset(limits), slot.quote)
            )
    return sorted(occurrences, key=lambda occurrence: occurrence.start)


def _is_own_syntax(argument: str, name: str, offset: int, use: Use) -> bool:
    """Return whether the braces at `offset` are the program's syntax, and not a placeholder."""
    if name.startswith(sheet_rows.PREFIX):
        return False
    if use is Use.JQ_FILTER:
        is_outside_string = argument.count('"', 0, offset) % 2 == 0
        if is_outside_string:
            return True  # In jq, {record} builds an object.
    if use is Use.PRINTED or path_placeholders.is_plain(argument):
        return False
    return _defines_name(argument, name, use)


def _defines_name(code: str, name: str, use: Use) -> bool:
    """Return whether the code has a variable or a key of its own that is called `name`."""
    patterns = [
        rf"\bfor\b[\w, (]* {name}\b[\w, )]* in\b",  # for number, record in ...
        rf"\b{name} += ",  # record = ...
    ]
    if use is not Use.SHELL_SCRIPT:
        patterns += [
            rf"""\bf(["'])[^"']*\{{{name}\}}""",  # f"... {record}" in Python
            rf"\.format\(.*\b{name}=",  # .format(record=...) in Python
        ]
    if use is Use.CODE:
        patterns.append(rf"(?:\$\w+|->)\{{{name}\}}")  # $hash{record} or ->{record} in Perl
    return any(re.search(pattern, code) for pattern in patterns)


def _limit_for(use: Use, *, is_plain: bool) -> Limit:
    """Return the limit for text in an argument that a program uses in this way."""
    if use is Use.ESCAPED:
        return Limit.NO_ESCAPES
    if use is Use.OPERAND and is_plain:
        return Limit.OPERAND
    if use is Use.PRINTED or (use is Use.ARGUMENT and is_plain):
        return Limit.ANY
    return Limit.HARMLESS


def _limit_in_script(word: Word, use: Use) -> Limit:
    """Return the limit for text in a word of a shell script."""
    # The shell replaces variables and wildcards before the program sees the word. So a word that
    # has them can still be plain.
    without_expansions = re.sub(r"\$\{[^{}]*\}|[$*?]", "", word.text)
    return _limit_for(use, is_plain=path_placeholders.is_plain(without_expansions))
