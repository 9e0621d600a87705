"""{record} and {name}: the placeholders that stand for a user's text, which must stay text."""

import re
from collections.abc import Mapping, Sequence

from gpushard.runner.workers.command_words import PLACEHOLDER, shell_scripts

_TEXT = re.compile(r"(?<!\$)\{(record|name)\}")
_ANY = re.compile(f"{PLACEHOLDER.pattern}|{_TEXT.pattern}")
_CODE = re.compile(r"""[()"';\n]""")
_SHELL_PIECE = re.compile(r"""\\.|'[^']*'|"(?:\\.|[^"\\])*"|(?<!\S)#[^\n]*|\{\w+\}|\$\{|.""", re.S)


def takes(command: Sequence[str], name: str) -> bool:
    scripts = shell_scripts(command)
    return any(name in _taken(word, is_script=word in scripts) for word in command)


def passed_over(command: Sequence[str], name: str) -> bool:
    """Whether it is named within a program's text, where it is left as it is."""
    scripts = shell_scripts(command)
    named = (word for word in command if name in _TEXT.findall(word))
    return any(name not in _taken(word, is_script=word in scripts) for word in named)


def filled(
    command: Sequence[str], values: Mapping[str, str], texts: Mapping[str, str]
) -> list[str]:
    """The command's words with their placeholders filled. A shell gets texts by `variables`."""
    scripts = shell_scripts(command)

    def fill(word: str) -> str:
        names = _taken(word, is_script=word in scripts) & texts.keys()
        if word in scripts:
            word, names = _by_variable(word, names), set()
        known = {**values, **{name: texts[name] for name in names}}
        return _ANY.sub(lambda found: known.get(found[1] or found[2], found[0]), word)

    return list(map(fill, command))


def variables(texts: Mapping[str, str]) -> dict[str, str]:
    return {f"GPUSHARD_{name.upper()}": text for name, text in texts.items()}


def _taken(word: str, *, is_script: bool) -> set[str]:
    """Text is never pasted into a program, which may also have a variable of that name."""
    names = set(_TEXT.findall(word))
    if not is_script:
        return set() if _CODE.search(word) else names
    return {n for n in names if not re.search(rf"\bfor\b[\w, ]* {n}\b[\w, ]* in\b|\b{n} += ", word)}


def _by_variable(script: str, names: set[str]) -> str:
    def piece(found: re.Match[str]) -> str:
        def reference(text: re.Match[str]) -> str:
            (variable,) = variables({text[1]: ""})
            whole = f'${{{variable}+"${variable}"}}'  # one word, within double quotes or without
            quote = "'" * found[0].startswith("'")
            return quote + whole + quote if text[1] in names else text[0]

        return _TEXT.sub(reference, found[0])

    return _SHELL_PIECE.sub(piece, script)
