"""Follow a placeholder's text through a shell script, to every word in which it may end up.

The text may be stored in a variable, or printed within a $(...). The order of the script's commands
is ignored, so the text is taken to reach more words than it does, and never fewer.
"""

import os
import re
from collections.abc import Iterator, Sequence

from gpushard.runner.workers.shell import programs, shell_syntax
from gpushard.runner.workers.shell.programs import Use
from gpushard.runner.workers.shell.shell_syntax import Expansion, Script, Word

_KEYWORDS = {"if", "then", "else", "elif", "do", "while", "until", "!", "{", "time"}
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=")
_DECLARING = {"export", "local", "readonly"}
#: After one of these, no text in the script is sure to stay text.
_EVALUATING = {"eval", "trap", "alias", "xargs", "coproc", "ssh"}
_STANDARD_INPUT = ("", "/dev/stdin", "/dev/fd/0")  # the first is what becomes of <(...)
#: These split and unescape what comes on their standard input.
_READING = {"read", "mapfile", "readarray"}
#: These read their arguments as arithmetic, or as names of variables.
_NAMING = {"[[", "let", "declare", "typeset", "unset", "wait", *_READING}
#: The shell evaluates the values of these, as arithmetic or as a prompt.
_EVALUATED_VARIABLES = {"RANDOM", "SRANDOM", "SECONDS", "OPTIND", "HISTCMD", "PS4", "BASH_ENV"}
_POSITIONAL = {*"123456789@*"}


def word_uses(script: Script, *, is_bash: bool) -> list[tuple[Word, Use]]:
    """Return each word of the script, with what becomes of it."""
    words = [pair for command in script.commands for pair in _uses_in(command, is_bash=is_bash)]
    for operator, word in script.redirections:
        words.append((word, Use.CODE if "&" in operator[1:] else Use.PRINTED))
    return words


def later_uses(script: Script, name: str, *, is_bash: bool) -> Iterator[tuple[Word, Use]]:
    """Yield each word that the text of {name} reaches indirectly, with what becomes of it there."""
    flow = _Flow(script, name)
    stored = {id(word) for command in script.commands for _, word in _assignments(command)}
    for word, use in word_uses(script, is_bash=is_bash):
        for expansion in filter(flow.reaches_expansion, word.expansions):
            is_split = not expansion.is_quoted and id(word) not in stored
            yield word, Use.CODE if is_split or expansion.is_evaluated else use
    for command in script.commands:
        evaluated = (word for name, word in _stores(command) if name in _EVALUATED_VARIABLES)
        yield from ((word, Use.CODE) for word in evaluated if flow.reaches(word))
    commands = [words for words in map(_from_program, script.commands) if words]
    for program, *arguments in commands:
        if _reads_names([word.text for word in (program, *arguments)]):
            naming = (one for one in arguments if flow.variables & shell_syntax.names_in(one.text))
            yield from ((word, Use.CODE) for word in naming)
    if any(program.text in _READING for program, *_ in commands):
        fed = [word for operator, word in script.redirections if operator == "<<<"]
        for program, *arguments in commands:
            if script.has_pipes and program.text in ("echo", "printf"):
                fed += arguments
        yield from ((word, Use.CODE) for word in fed if flow.reaches(word))


class _Flow:
    """The variables that may hold the text of one placeholder."""

    def __init__(self, script: Script, name: str) -> None:
        self._name = name
        self.variables = {"_"}  # which holds the last argument of the previous command
        if script.has_functions:
            self.variables |= _POSITIONAL
        stores = [pair for command in script.commands for pair in _stores(command)]
        while new := {name for name, word in stores if self.reaches(word)} - self.variables:
            self.variables |= new

    def reaches(self, word: Word) -> bool:
        has_slot = any(slot.name == self._name for slot in word.slots)
        return has_slot or any(map(self.reaches_expansion, word.expansions))

    def reaches_expansion(self, expansion: Expansion) -> bool:
        return bool(self.variables & expansion.variables) or any(map(self.reaches, expansion.inner))


def _stores(command: Sequence[Word]) -> Iterator[tuple[str, Word]]:
    """Yield each variable that a command sets, with a word that its value may come from."""
    yield from _assignments(command)
    words = _from_program(command)
    if len(words) > 1 and words[0].text in ("for", "select"):
        yield from ((words[1].text, word) for word in words[2:])
    elif words and words[0].text == "set":
        yield from ((name, word) for name in _POSITIONAL for word in words[1:])
    else:
        for word in words[1:]:  # such as the arguments of export, or of env
            if assignment := _ASSIGNMENT.match(word.text):
                yield assignment[1], word


def _assignments(command: Sequence[Word]) -> Iterator[tuple[str, Word]]:
    """Yield the assignments before a command's program, whose values the shell does not split."""
    for word in command[: len(command) - len(_from_program(command))]:
        if assignment := _ASSIGNMENT.match(word.text):
            yield assignment[1], word


def _uses_in(command: Sequence[Word], *, is_bash: bool) -> Iterator[tuple[Word, Use]]:
    """Yield each word of one of a script's commands, with its use."""
    words = _from_program(command)
    for word in command[: len(command) - len(words)]:
        yield word, Use.PRINTED  # the value of a variable
    texts = [word.text for word in words]
    if not words:
        return
    uses = [Use.CODE, *programs.uses(texts)[1:]]
    is_unknown = "$" in texts[0] and any(re.fullmatch(r"-\w*[ce]", text) for text in texts)
    is_naming = _reads_names(texts)
    for word, use in zip(words, uses, strict=True):
        if is_naming or is_unknown:
            yield word, Use.CODE
        elif texts[0] == "echo" and not is_bash:  # the other shells' echo reads backslashes
            yield word, max(use, Use.ESCAPED)
        elif texts[0] in _DECLARING and not _ASSIGNMENT.match(word.text):
            yield word, Use.CODE
        else:
            yield word, use


def _reads_names(words: Sequence[str]) -> bool:
    """Whether a command reads its arguments as arithmetic, or as names of variables."""
    program, *arguments = words
    if program in ("command", "builtin") and arguments:
        return _reads_names(arguments)
    if program in _DECLARING:  # with an option, such as -i for integers or -a for arrays
        return any(word.startswith("-") and word != "-r" for word in arguments)
    return program in _NAMING or (program in ("[", "test") and "-v" in arguments)


def _from_program(command: Sequence[Word]) -> Sequence[Word]:
    """Return a command without the keywords and assignments that come before its program."""
    for at, word in enumerate(command):
        if word.text not in _KEYWORDS and not _ASSIGNMENT.match(word.text):
            return command[at:]
    return []


def runs_text(script: Script) -> bool:
    """Whether any command may run what another has printed or stored, as `eval` and `| sh` do."""
    return any(_may_run_text([word.text for word in _from_program(one)]) for one in script.commands)


def _may_run_text(words: Sequence[str]) -> bool:
    if not words:
        return False
    if words[0] in _EVALUATING or (words[0] in ("command", "builtin") and _may_run_text(words[1:])):
        return True
    if words[0] in ("source", "."):  # a file by its name is the user's own code
        return len(words) < 2 or words[1] in _STANDARD_INPUT
    if words[0] == "[[" and "]]" not in words:  # its && or || would pass for a new command
        return True
    for at, word in enumerate(words):
        operands = [later for later in words[at + 1 :] if not later.startswith("-")]
        reads_input = (
            not operands or operands[0] in _STANDARD_INPUT or "-s" in words[at + 1 : at + 2]
        )
        if reads_input and re.fullmatch(programs.READS_CODE, os.path.basename(word)):
            return True
    return False
