"""Find the program, scripts, models and other files that a command's arguments name."""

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
from gpushard.runner.workers.discovery.words import (
    Discovered,
    bare_tokens,
    path_candidates,
    quoted_texts,
    tokens,
)
from gpushard.runner.workers.shell import programs, shell_syntax

#: The shells whose -c script is searched for files that belong to the identity.
_IDENTITY_SHELLS = {"sh", "bash", "dash", "zsh", "ksh"}


def find(worker: WorkerSpec, command: Sequence[str], *, look_up: bool) -> Discovered:
    """Return the scripts and models that a command names, and all words that could be paths.

    The scripts and models belong to the worker's identity, while the other words are only watched.
    If `look_up` is False, nothing is searched for on PATH.
    """
    files: list[Dependency] = []
    program = command[0]
    if look_up or os.sep in program:
        program_path = _find_program(worker, program)
        if scripts.is_script(program_path):
            files.append(Dependency.from_paths(program, [program_path]))
            files += scripts.called_by(program_path, worker, look_up=look_up)
    words = _possible_paths(command)
    identity_words = set(_identity_words(command))
    for word in dict.fromkeys([*identity_words, *words]):
        if not word or "\n" in word:
            continue
        role = Role.IDENTITY if word in identity_words else Role.CODE
        with suppress(OSError, InputError):  # Most words are not paths at all.
            files += _model_or_scripts(word, role, worker, look_up=look_up)
    files += scripts.found_by_search_path(command, worker, look_up=look_up)
    return Discovered(files, words)


def only_written(command: Sequence[str]) -> set[str]:
    """Return the files that the command's shell scripts mention only after > or tee."""
    names = set()
    for argument, use in zip(command, programs.uses(command), strict=True):
        if use is programs.Use.SHELL_SCRIPT:
            names |= _only_written_by_script(argument)
    return names


def _model_or_scripts(
    word: str, role: Role, worker: WorkerSpec, *, look_up: bool
) -> list[Dependency]:
    """Return the model or script that a word names. For a script, include the code it calls."""
    path = worker.path(word)
    if role is Role.IDENTITY:
        model = model_table.recognise(path)
        if model:
            return [Dependency.from_paths(word, model.files)]
    if not scripts.is_script(path):
        return []
    return [
        Dependency.from_paths(word, [path], role),
        *scripts.called_by(path, worker, look_up=look_up),
    ]


def _identity_words(command: Sequence[str]) -> list[str]:
    """Return the words that are part of the identity if they name a script or a model.

    Saved jobs hold identities that were made by this rule, so the rule must not be extended. Files
    that the rule misses are watched instead.
    """
    words = list(command[1:])
    for index in range(1, len(command) - 1):
        follows_shell = any(Path(earlier).name in _IDENTITY_SHELLS for earlier in command[:index])
        if follows_shell and re.fullmatch(r"-[a-z]*c", command[index]):
            words += tokens(command[index + 1])
    option_values = [word.partition("=")[2] for word in words]
    return words + option_values


def _possible_paths(command: Sequence[str]) -> list[str]:
    """Return every string in a command that could be the path of a file."""
    program, *arguments = command
    words = list(arguments)
    if os.sep in program and not os.path.isabs(program):  # Probably the user's own build.
        words.append(program)
    for argument, use in zip(arguments, programs.uses(command)[1:], strict=True):
        if use is programs.Use.SHELL_SCRIPT:
            words += _words_of_script(argument)
        elif re.search(r"""[\s"']""", argument):  # This may be code in some language.
            words += quoted_texts(argument)
            words += [token for token in tokens(argument) if "." in token or "/" in token]
    return [candidate for word in words for candidate in path_candidates(word)]


def _words_of_script(script: str) -> list[str]:
    """Return a shell script's words, except for the files that the script only writes."""
    words = tokens(script)
    if parsed := shell_syntax.parse(script):
        words += [word.text for word in parsed.words]
    written = _only_written_by_script(script)
    return [word for word in words if word not in written]


def _only_written_by_script(script: str) -> set[str]:
    """Return the files that a shell script writes, and mentions nowhere else."""
    parsed = shell_syntax.parse(script)
    if parsed is None:
        return set()
    writes = Counter(word.text for word in parsed.written_files)
    mentions: Counter[str] = Counter()
    for token in bare_tokens(script):
        mentions.update(set(path_candidates(token)))
    # The tokens miss a name that has spaces. The | operator keeps the higher of the two counts.
    mentions |= Counter(word.text for word in parsed.words)
    return {name for name, write_count in writes.items() if mentions[name] <= write_count}


def _find_program(worker: WorkerSpec, name: str) -> Path:
    """Return the path of the command's program. Raise UsageError if it cannot be run."""
    executable = shutil.which(worker.path(name) if os.sep in name else name)
    if executable:
        return Path(executable)
    if not worker.path(name).is_file():
        advice = ""
        if " " in name:
            advice = " Give the program and each argument separately. For a pipeline, use sh -c."
        raise UsageError(f"The command {name!r} was not found.{advice}")
    advice = "" if os.sep in name else f"write ./{name} and "
    raise UsageError(f"{name} cannot be run as it is: {advice}make it executable with chmod +x.")
