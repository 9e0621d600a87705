"""Find the placeholders for paths and numbers that gpushard supplies, such as {input}."""

import re
from collections.abc import Iterable, Sequence

from gpushard.runner.workers.shell import programs

#: Matches a placeholder. Those for tiles are left unchanged if the input is not a volume.
PLACEHOLDER = re.compile(
    r"""
    (?<!\$)  # ${input} is a shell variable.
    \{(
        input | output | output_dir | shard | worker | input[1-9]
        | box | t0 | [xyz][01] | n[xyz]  # The position and size of a tile.
    )\}
    """,
    re.VERBOSE,
)
#: Matches text that has no spaces, and no character that is likely to be a language's syntax.
_PLAIN_TEXT = re.compile(r"[\w.,:/+=@%^~-]*")


def placeholders(command: Sequence[str]) -> set[str]:
    """Return the names of the placeholders that occur in a command."""
    return {name for argument in command for name in PLACEHOLDER.findall(argument)}


def has_input(names: Iterable[str]) -> bool:
    """Return whether the placeholders' names include {input}, or one of {input1} to {input9}."""
    return any(name.startswith("input") for name in names)


def is_plain(argument: str) -> bool:
    """Return whether an argument, apart from its placeholders, has no spaces and no syntax."""
    without_placeholders = re.sub(r"\{(?:sheet\.)?\w+\}", "", argument)
    return bool(_PLAIN_TEXT.fullmatch(without_placeholders))


def pastes_into_code(command: Sequence[str]) -> bool:
    """Return whether any placeholder is in an argument that some program may interpret."""
    for argument, use in zip(command, programs.uses(command), strict=True):
        may_be_interpreted = use > programs.Use.PRINTED or not is_plain(argument)
        if may_be_interpreted and PLACEHOLDER.search(argument):
            return True
    return False
