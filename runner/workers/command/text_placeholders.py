"""{record} and {name}: the placeholders that stand for a user's text, which must stay text.

Any text may be put into a plain word, or go by a variable into a shell script that is fully
understood. Anywhere else, only a text of harmless characters is filled in.
"""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import cache
from typing import TYPE_CHECKING

from gpushard.base import UsageError, console
from gpushard.runner.workers.command import path_placeholders
from gpushard.runner.workers.shell import programs, shell_flow, shell_syntax
from gpushard.runner.workers.shell.programs import Use
from gpushard.runner.workers.shell.shell_syntax import TEXT_PLACEHOLDER, Script, Word

if TYPE_CHECKING:
    from gpushard.runner.workers.command.options import CommandOptions


class Limit(Enum):
    """The texts that may stand in some place."""

    ANY = re.compile(r".*", re.DOTALL)
    OPERAND = re.compile(r"(?!\s*[-+|<>]).*[^|\s]\s*|", re.DOTALL)
    NO_ESCAPES = re.compile(r"(?!@/)[^\\\n]*")  # gawk reads @/.../ as a regular expression
    HARMLESS = re.compile(r"[\w.,:/+=-]+")


#: What each limit allows, as a clause for a message.
_ALLOWED = {
    Limit.OPERAND: "may not begin with - + | < or >, nor end with |",
    Limit.NO_ESCAPES: "may hold no backslash",
    Limit.HARMLESS: "may hold only letters, digits and . , : / + = _ -",
}


@dataclass(frozen=True)
class _TextPlace:
    """Where a placeholder stands in one of the command's words, and what may go there."""

    name: str
    start: int
    end: int
    limits: frozenset[Limit]  # empty if the braces are the program's own syntax
    quote: str | None = None  # in a script that takes the text by a variable, the quote around it


def takes(options: "CommandOptions", name: str) -> bool:
    return any(place.limits for place in _all_places(options) if place.name == name)


def warn_of_own(options: "CommandOptions", names: Iterable[str]) -> None:
    for name in names:
        if any(not place.limits for place in _all_places(options) if place.name == name):
            console.warn(
                f"{{{name}}} is left as it is, as it seems to be the program's own syntax. If so, "
                f"--keep-braces ends this warning. If not, {_safe_spelling(name)}."
            )


def check(options: "CommandOptions", name: str, texts: Iterable[str]) -> None:
    """Refuse a text that the command might execute or alter."""
    places = [place for place in _all_places(options) if place.name == name]
    limits = [limit for limit in Limit if any(limit in place.limits for place in places)]
    for text in texts:
        for limit in limits:
            if limit.value.fullmatch(text):
                continue
            raise UsageError(
                f"The {name} {console.excerpt(text, 200)} is not put into the command, where it "
                f"could be executed or altered. At that place, {{{name}}} {_ALLOWED[limit]}. To "
                f"pass any text, {_safe_spelling(name)}."
            )


def filled(
    command: Sequence[str],
    options: "CommandOptions",
    values: Mapping[str, str],
    texts: Mapping[str, str],
) -> list[str]:
    """Fill in gpushard's own `values` and the user's `texts`, neither of which is read again."""

    def with_values(part: str) -> str:
        return path_placeholders.PLACEHOLDER.sub(lambda found: values.get(found[1], found[0]), part)

    for name, text in texts.items():
        check(options, name, [text])
    words = []
    for word, places in zip(command, _places(tuple(command), options.keep_braces), strict=True):
        due = [place for place in places if place.limits and place.name in texts]
        parts, at = _assignments(due, texts), 0
        for place in due:
            parts += [with_values(word[at : place.start]), _spelled(place, texts[place.name])]
            at = place.end
        words.append("".join([*parts, with_values(word[at:])]))
    return words


def variables(texts: Mapping[str, str]) -> dict[str, str]:
    return {_variable(name): text for name, text in texts.items()}


def _variable(name: str) -> str:
    return f"GPUSHARD_{name.upper()}"


def _safe_spelling(name: str) -> str:
    return (
        f"give it as a word of its own, as in sh -c 'tool \"$1\"' sh {{{name}}}, or have the "
        f"program read the environment variable {_variable(name)}"
    )


def _assignments(places: Sequence[_TextPlace], texts: Mapping[str, str]) -> list[str]:
    """A script sets a harmless text itself, as `docker run` and `env -i` pass no variables on."""
    names = dict.fromkeys(place.name for place in places if place.quote is not None)
    harmless = (name for name in names if Limit.HARMLESS.value.fullmatch(texts[name]))
    return [f"{_variable(name)}={texts[name]}; " for name in harmless]


def _spelled(place: _TextPlace, text: str) -> str:
    if place.quote is None:
        return text
    reference = f"${{{_variable(place.name)}?}}"  # which fails if the variable was not passed on
    return {"": f'"{reference}"', '"': reference, "'": f"'\"{reference}\"'"}[place.quote]


def _all_places(options: "CommandOptions") -> Iterator[_TextPlace]:
    return (place for word in _places(options.command, options.keep_braces) for place in word)


@cache
def _places(command: tuple[str, ...], keeps_braces: bool) -> list[list[_TextPlace]]:
    """Return the places in each word."""
    if keeps_braces:
        return [[] for _ in command]
    has_input = any(name.startswith("input") for name in path_placeholders.placeholders(command))
    found = []
    for at, (word, use) in enumerate(zip(command, programs.uses(command), strict=True)):
        script = shell_syntax.parse(word) if use is Use.SHELL_SCRIPT else None
        places = []
        if script and not shell_flow.runs_text(script):
            is_bash = any(os.path.basename(before) == "bash" for before in command[:at])
            places = _places_in_script(script, is_bash=is_bash)
        else:
            for match in TEXT_PLACEHOLDER.finditer(word):
                limit = _limit(word, match[1], match.start(), use) if at else Limit.HARMLESS
                limits = frozenset([limit] if limit else [])
                places.append(_TextPlace(match[1], *match.span(), limits))
        if has_input and not path_placeholders.is_plain(word):  # so it is not run for each record
            places = [_own(place) if place.name == "record" else place for place in places]
        found.append(places)
    return found


def _own(place: _TextPlace) -> _TextPlace:
    return _TextPlace(place.name, place.start, place.end, frozenset())


def _limit(word: str, name: str, offset: int, use: Use) -> Limit | None:
    """Return what may stand at one placeholder in a word. None if it is the program's own."""
    is_plain = path_placeholders.is_plain(word)
    if use is Use.JQ_FILTER and word.count('"', 0, offset) % 2 == 0:
        return None  # {record} builds an object
    if use is not Use.PRINTED and not is_plain and _binds(word, name, use):
        return None
    return _limit_for(use, is_plain=is_plain)


def _limit_for(use: Use, *, is_plain: bool) -> Limit:
    if use is Use.ESCAPED:
        return Limit.NO_ESCAPES
    if use is Use.OPERAND and is_plain:
        return Limit.OPERAND
    if use is Use.PRINTED or (use is Use.ARGUMENT and is_plain):
        return Limit.ANY
    return Limit.HARMLESS


def _binds(code: str, name: str, use: Use) -> bool:
    """Whether a program has a variable or key of this name, so that the braces are its own."""
    patterns = [rf"\bfor\b[\w, (]* {name}\b[\w, )]* in\b", rf"\b{name} += "]
    if use is not Use.SHELL_SCRIPT:
        patterns += [
            rf"""\bf(["'])[^"']*\{{{name}\}}""",  # one of Python's f-strings
            rf"\.format\(.*\b{name}=",
        ]
    if use is Use.CODE:
        patterns.append(rf"(?:\$\w+|->)\{{{name}\}}")  # a key in Perl
    return any(re.search(pattern, code) for pattern in patterns)


def _places_in_script(script: Script, *, is_bash: bool) -> list[_TextPlace]:
    places = []
    for word, use in shell_flow.word_uses(script, is_bash=is_bash):
        for slot in word.slots:
            limit = _limit_in_script(word, use)
            if limit is not Limit.ANY and not _limit(word.text, slot.name, slot.offset, use):
                places.append(_TextPlace(slot.name, slot.start, slot.end, frozenset(), slot.quote))
                continue
            later = shell_flow.later_uses(script, slot.name, is_bash=is_bash)
            limits = frozenset([limit, *(_limit_in_script(*pair) for pair in later)])
            places.append(_TextPlace(slot.name, slot.start, slot.end, limits, slot.quote))
    return sorted(places, key=lambda place: place.start)


def _limit_in_script(word: Word, use: Use) -> Limit:
    # A variable's value is not syntax, so it does not keep a word from being plain.
    without_variables = re.sub(r"\$\{[^{}]*\}|[$*?]", "", word.text)
    return _limit_for(use, is_plain=path_placeholders.is_plain(without_variables))
