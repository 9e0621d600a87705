"""The placeholders that stand for gpushard's own paths and numbers."""

import re
from collections.abc import Sequence

from gpushard.runner.workers.shell import programs

# ${input} is a shell's. Those after `worker` are for tiles, and pass through for other inputs.
PLACEHOLDER = re.compile(
    r"(?<!\$)\{(input|output|output_dir|shard|worker|input[1-9]|box|t0|[xyz][01]|n[xyz])\}"
)
#: A word without spaces or any language's syntax, once its placeholders are taken out.
_PLAIN = re.compile(r"[\w.,:/+=@%^~-]*")


def placeholders(command: Sequence[str]) -> set[str]:
    return {name for word in command for name in PLACEHOLDER.findall(word)}


def is_plain(word: str) -> bool:
    return bool(_PLAIN.fullmatch(re.sub(r"\{\w+\}", "", word)))


def pastes_into_code(command: Sequence[str]) -> bool:
    """Whether a placeholder stands in a word that some program may interpret."""
    return any(
        PLACEHOLDER.search(word) and (use > programs.Use.PRINTED or not is_plain(word))
        for word, use in zip(command, programs.uses(command), strict=True)
    )
