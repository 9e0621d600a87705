"""Find the program, scripts, models and other files that a command's words name."""

import os
import re
import shutil
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from gpushard.base import InputError, UsageError
from gpushard.job import WorkerSpec
from gpushard.job.dependencies import Dependency, Role
from gpushard.models import model_table
from gpushard.runner.workers.discovery import scripts
from gpushard.runner.workers.discovery.words import Discovered, bare_tokens, parts, quoted, tokens
from gpushard.runner.workers.shell import programs, shell_syntax

_IDENTITY_SHELLS = {"sh", "bash", "dash", "zsh", "ksh"}


def find(worker: WorkerSpec, command: Sequence[str], *, look_up: bool) -> Discovered:
    """Scripts and models belong to the identity. All other words are watched."""
    files: list[Dependency] = []
    can_find_program = look_up or os.sep in command[0]
    if can_find_program and scripts.is_script(path := _program(worker, command[0])):
        files += [
            Dependency.of(command[0], [path]),
            *scripts.called_by(path, worker, look_up=look_up),
        ]
    words = _possible_paths(command)
    identifying = set(_identifying_words(command))
    for word in dict.fromkeys([*identifying, *words]):
        if not word or "\n" in word:
            continue
        role = Role.IDENTITY if word in identifying else Role.CODE
        with suppress(OSError, InputError):  # most words are not paths at all
            path = worker.path(word)
            if word in identifying and (model := model_table.recognise(path)):
                files.append(Dependency.of(word, model.files))
            elif scripts.is_script(path):
                files += [
                    Dependency.of(word, [path], role),
                    *scripts.called_by(path, worker, look_up=look_up),
                ]
    files += scripts.reached_by_name(command, worker, look_up=look_up)
    return Discovered(files, words)


def _identifying_words(command: Sequence[str]) -> list[str]:
    """Return the words whose scripts and models are part of the identity.

    Saved jobs hold that identity, so this rule cannot grow. What it misses is watched instead.
    """
    words = list(command[1:])
    for at in range(1, len(command) - 1):
        follows_shell = any(Path(word).name in _IDENTITY_SHELLS for word in command[:at])
        if follows_shell and re.fullmatch(r"-[a-z]*c", command[at]):
            words += tokens(command[at + 1])
    return [*words, *(word.partition("=")[2] for word in words)]


def _possible_paths(command: Sequence[str]) -> list[str]:
    words = list(command[1:])
    if os.sep in command[0] and not os.path.isabs(command[0]):  # the user's own build
        words.append(command[0])
    for word, use in zip(command[1:], programs.uses(command)[1:], strict=True):
        if use is programs.Use.SHELL_SCRIPT:
            words += _words_of_script(word)
        elif re.search(r"""[\s"']""", word):  # a program in some language, perhaps
            words += quoted(word) + [token for token in tokens(word) if re.search("[./]", token)]
    return [part for word in words for part in parts(word)]


def _words_of_script(script: str) -> list[str]:
    """Return a shell script's words, but for files that it names only in order to write them."""
    words = tokens(script)
    if parsed := shell_syntax.parse(script):
        words += [word.text for word in parsed.words]
    unread = _only_written(script)
    return [word for word in words if word not in unread]


def only_written(command: Sequence[str]) -> set[str]:
    """Return the files that the command's shell scripts name only after > or tee."""
    uses = zip(command, programs.uses(command), strict=True)
    texts = (word for word, use in uses if use is programs.Use.SHELL_SCRIPT)
    return {name for script in texts for name in _only_written(script)}


def _only_written(script: str) -> set[str]:
    if (parsed := shell_syntax.parse(script)) is None:
        return set()
    written = Counter(word.text for word in parsed.written)
    mentions = Counter(part for token in bare_tokens(script) for part in set(parts(token)))
    mentions |= Counter(word.text for word in parsed.words)  # for a name with spaces
    return {name for name, count in written.items() if mentions[name] <= count}


def _program(worker: WorkerSpec, name: str) -> Path:
    found = shutil.which(worker.path(name) if os.sep in name else name)
    if found:
        return Path(found)
    if not worker.path(name).is_file():
        advice = " Give each word apart; for a pipeline, use sh -c." if " " in name else ""
        raise UsageError(f"The command {name!r} was not found.{advice}")
    advice = "" if os.sep in name else f"write ./{name} and "
    raise UsageError(f"{name} cannot be run as it is: {advice}make it executable with chmod +x.")
