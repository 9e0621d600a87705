"""Follow a placeholder's text through a shell script, to every word that it may reach.

The text spreads when it is stored in a variable, or printed inside a $(...). The analysis ignores
the order of the script's commands. So it may report too many words, but never too few.
"""

import os
import re
from collections.abc import Iterator, Sequence

from gpushard.runner.workers.shell import programs, shell_syntax
from gpushard.runner.workers.shell.programs import Use
from gpushard.runner.workers.shell.shell_syntax import Expansion, Script, Word

#: The keywords that can come before a command's program.
_KEYWORDS = {"if", "then", "else", "elif", "do", "while", "until", "!", "{", "time"}
#: Matches the start of NAME=VALUE, and captures the name.
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=")
#: Commands that declare variables.
_DECLARING_COMMANDS = {"export", "local", "readonly"}
#: Commands that execute text. In a script that has one, any text might be executed.
_EVALUATING_COMMANDS = {"eval", "trap", "alias", "xargs", "coproc", "ssh"}
#: Commands that split their standard input into words, and interpret its backslashes.
_READING_COMMANDS = {"read", "mapfile", "readarray"}
#: Commands that read their arguments as arithmetic, or as names of variables.
_NAME_READING_COMMANDS = {"[[", "let", "declare", "typeset", "unset", "wait", *_READING_COMMANDS}
#: Commands that only run the command that follows them.
_PREFIX_COMMANDS = ("command", "builtin")
#: Operands that mean standard input or a pipe. The parser gives <(...) an empty text.
_PIPE_OPERANDS = ("", "/dev/stdin", "/dev/fd/0")
#: Variables whose values the shell evaluates, for example as arithmetic or as a prompt.
_EVALUATED_VARIABLES = {"RANDOM", "SRANDOM", "SECONDS", "OPTIND", "HISTCMD", "PS4", "BASH_ENV"}
#: The names of $1 to $9, $@ and $*.
_POSITIONAL_PARAMETERS = set("123456789@*")


def word_uses(script: Script, *, is_bash: bool) -> list[tuple[Word, Use]]:
    """Return each word of the script, with the way in which it is used."""
    uses: list[tuple[Word, Use]] = []
    for command in script.commands:
        uses += _uses_in_command(command, is_bash=is_bash)
    for operator, target in script.redirections:
        # After >& or <&, the shell interprets the word, for example as a file descriptor.
        is_interpreted = operator.endswith("&")
        uses.append((target, Use.CODE if is_interpreted else Use.PRINTED))
    return uses


def later_uses(script: Script, name: str, *, is_bash: bool) -> Iterator[tuple[Word, Use]]:
    """Yield each word that the text of {`name`} reaches indirectly, with the text's use there."""
    flow = _Flow(script, name)
    yield from _uses_through_expansions(script, flow, is_bash=is_bash)
    for word in _words_that_the_shell_interprets(script, flow):
        yield word, Use.CODE


def runs_text(script: Script) -> bool:
    """Return whether the script may execute text that it has printed or stored.

    Examples are `eval "$x"` and `echo ... | sh`.
    """
    return any(_may_run_text(_texts(_without_prefix(command))) for command in script.commands)


class _Flow:
    """The set of a script's variables that may hold the text of one placeholder."""

    def __init__(self, script: Script, placeholder: str) -> None:
        self._placeholder = placeholder
        self.variables = {"_"}  # $_ holds the last argument of the previous command.
        if script.has_functions:
            self.variables |= _POSITIONAL_PARAMETERS
        stores = [store for command in script.commands for store in _stores(command)]
        # One variable may be copied to another, so repeat until no further variable is reached.
        while True:
            reached = {variable for variable, word in stores if self.reaches(word)}
            if reached <= self.variables:
                break
            self.variables |= reached

    def reaches(self, word: Word) -> bool:
        """Return whether a word may contain the text, directly or through an expansion."""
        has_placeholder = any(slot.name == self._placeholder for slot in word.slots)
        return has_placeholder or any(map(self.reaches_expansion, word.expansions))

    def reaches_expansion(self, expansion: Expansion) -> bool:
        """Return whether the value of a variable or of a $(...) may contain the text."""
        if self.variables & expansion.variables:
            return True
        return any(map(self.reaches, expansion.inner_words))


def _uses_through_expansions(
    script: Script, flow: _Flow, *, is_bash: bool
) -> Iterator[tuple[Word, Use]]:
    """Yield each word with an expansion that may contain the text, and the text's use there."""
    assignment_ids = {
        id(word) for command in script.commands for _, word in _leading_assignments(command)
    }
    for word, use in word_uses(script, is_bash=is_bash):
        for expansion in filter(flow.reaches_expansion, word.expansions):
            # The shell splits an unquoted expansion into words, except in an assignment.
            is_split = not expansion.is_quoted and id(word) not in assignment_ids
            if is_split or expansion.is_evaluated:
                yield word, Use.CODE
            else:
                yield word, use


def _words_that_the_shell_interprets(script: Script, flow: _Flow) -> Iterator[Word]:
    """Yield the words through which the shell itself may evaluate or split the text."""
    for command in script.commands:
        for variable, word in _stores(command):
            if variable in _EVALUATED_VARIABLES and flow.reaches(word):
                yield word
    commands = [words for words in map(_without_prefix, script.commands) if words]
    for words in commands:
        if _reads_names(_texts(words)):
            for argument in words[1:]:
                if flow.variables & shell_syntax.names_in(argument.text):
                    yield argument
    yield from filter(flow.reaches, _possible_input_of_read(script, commands))


def _possible_input_of_read(script: Script, commands: Sequence[Sequence[Word]]) -> list[Word]:
    """Return the words that may reach the standard input of `read` or a similar command.

    Each of `commands` must begin with its program.
    """
    if not any(program.text in _READING_COMMANDS for program, *_ in commands):
        return []
    words = [word for operator, word in script.redirections if operator == "<<<"]
    if script.has_pipes:
        for program, *arguments in commands:
            if program.text in ("echo", "printf"):
                words += arguments
    return words


def _stores(command: Sequence[Word]) -> Iterator[tuple[str, Word]]:
    """Yield each variable that a command sets, with a word that the value may come from."""
    yield from _leading_assignments(command)
    words = _without_prefix(command)
    if not words:
        return
    program, *arguments = words
    if program.text in ("for", "select") and arguments:
        loop_variable, *items = arguments
        for item in items:
            yield loop_variable.text, item
    elif program.text == "set":
        for parameter in _POSITIONAL_PARAMETERS:
            for argument in arguments:
                yield parameter, argument
    else:
        yield from _assignments_among(arguments)  # As in `export A=1` or `env A=1 tool`.


def _leading_assignments(command: Sequence[Word]) -> Iterator[tuple[str, Word]]:
    """Yield the variable and the word of each assignment before a command's program."""
    return _assignments_among(command[: _program_index(command)])


def _assignments_among(words: Sequence[Word]) -> Iterator[tuple[str, Word]]:
    for word in words:
        if assignment := _ASSIGNMENT.match(word.text):
            yield assignment[1], word


def _uses_in_command(command: Sequence[Word], *, is_bash: bool) -> Iterator[tuple[Word, Use]]:
    """Yield each word of one command in a script, with the way in which it is used."""
    for word in command[: _program_index(command)]:
        yield word, Use.PRINTED  # An assignment stores its value unchanged.
    words = _without_prefix(command)
    if not words:
        return
    texts = _texts(words)
    program = texts[0]
    uses = programs.uses(texts)
    uses[0] = Use.CODE  # The first word decides which program runs.
    # A command such as `$TOOL -c ...` may start any interpreter.
    may_be_interpreter = "$" in program and any(re.fullmatch(r"-\w*[ce]", text) for text in texts)
    is_all_code = may_be_interpreter or _reads_names(texts)
    for word, use in zip(words, uses, strict=True):
        if is_all_code:
            yield word, Use.CODE
        elif program == "echo" and not is_bash:  # In other shells, echo interprets backslashes.
            yield word, max(use, Use.ESCAPED)
        elif program in _DECLARING_COMMANDS and not _ASSIGNMENT.match(word.text):
            yield word, Use.CODE
        else:
            yield word, use


def _reads_names(command: Sequence[str]) -> bool:
    """Return whether a command reads its arguments as arithmetic, or as names of variables."""
    program, *arguments = command
    if program in _PREFIX_COMMANDS and arguments:
        return _reads_names(arguments)
    if program in _DECLARING_COMMANDS:
        # These commands do so only with an option, such as -i for integers or -a for arrays.
        return any(argument.startswith("-") and argument != "-r" for argument in arguments)
    if program in ("[", "test"):
        return "-v" in arguments
    return program in _NAME_READING_COMMANDS


def _may_run_text(command: Sequence[str]) -> bool:
    """Return whether one command may execute text from a variable or a pipe."""
    if not command:
        return False
    program, *arguments = command
    if program in _EVALUATING_COMMANDS:
        return True
    if program in _PREFIX_COMMANDS and _may_run_text(arguments):
        return True
    if program in ("source", "."):  # A file that is sourced by name is the user's own code.
        return not arguments or arguments[0] in _PIPE_OPERANDS
    if program == "[[" and "]]" not in command:
        return True  # The parser has mistaken an && or || inside [[ ]] for the command's end.
    return any(_runs_standard_input(command[start:]) for start in range(len(command)))


def _runs_standard_input(command: Sequence[str]) -> bool:
    """Return whether a command is an interpreter that takes its code from a pipe."""
    program, *arguments = command
    if not re.fullmatch(programs.READS_CODE, os.path.basename(program)):
        return False
    operands = [argument for argument in arguments if not argument.startswith("-")]
    return not operands or operands[0] in _PIPE_OPERANDS or arguments[0] == "-s"


def _program_index(command: Sequence[Word]) -> int:
    """Return the number of keywords and assignments that come before a command's program."""
    for index, word in enumerate(command):
        if word.text not in _KEYWORDS and not _ASSIGNMENT.match(word.text):
            return index
    return len(command)


def _without_prefix(command: Sequence[Word]) -> Sequence[Word]:
    """Return a command's program and arguments, without leading keywords and assignments."""
    return command[_program_index(command) :]


def _texts(words: Sequence[Word]) -> list[str]:
    return [word.text for word in words]
