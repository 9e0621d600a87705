"""Which words of a command are data, and which some program will interpret.

A program counts wherever it stands in the command, as it may follow `env`, `nice` or `docker run`.
"""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum, auto


class Use(IntEnum):
    """What becomes of a word. If two programs may read it, the higher of their uses counts."""

    ARGUMENT = auto()  # of a program that we know nothing about
    OPERAND = auto()  # of a program that would run it if it looked like an option or a pipe
    PRINTED = auto()  # as it is, whatever it holds
    ESCAPED = auto()  # as it is, but for its backslashes
    SHELL_SCRIPT = auto()
    JQ_FILTER = auto()
    CODE = auto()


#: Yields the position and use of some of a program's arguments.
Reader = Callable[[Sequence[str]], Iterator[tuple[int, Use]]]

_SCRIPT_FILE = re.compile(r".*\.(?:py|pl|rb|js|[Rr]|jl|lua|php|fish|csh)")
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")


def _shell(arguments: Sequence[str]) -> Iterator[tuple[int, Use]]:
    """With -c among its options, a shell's first operand is a script."""
    at, has_script = 0, False
    while at < len(arguments) and arguments[at].startswith(("-", "+")):
        option = arguments[at]
        at += 1
        if option in ("-", "--"):
            break
        if option in ("--rcfile", "--init-file"):
            at += 1
        elif re.fullmatch(r"[-+][A-Za-z]+", option):
            has_script = has_script or "c" in option
            at += option.count("o") + option.count("O")  # each of which takes a name
        elif not re.fullmatch(r"--[a-z-]+", option):
            yield from _all_code(arguments)
            return
    if has_script:
        yield at, Use.SHELL_SCRIPT


def _all_code(arguments: Sequence[str]) -> Iterator[tuple[int, Use]]:
    """For a program such as ssh, which joins its arguments and gives them to a shell."""
    return ((at, Use.CODE) for at in range(len(arguments)))


@dataclass(frozen=True)
class _Interpreter:
    """A program that takes code by an option, until the name of a script ends its options."""

    letters: str
    long_options: tuple[str, ...] = ()

    def __call__(self, arguments: Sequence[str]) -> Iterator[tuple[int, Use]]:
        for at, word in enumerate(arguments):
            if word in self.long_options or re.fullmatch(rf"-\w*[{self.letters}]", word):
                yield at + 1, Use.CODE
                if self.letters == "c":  # after which all words are arguments
                    return
            elif word.startswith(self.long_options) or re.match(rf"-\w*[{self.letters}]", word):
                yield at, Use.CODE
            elif word in ("-m", "--") or _SCRIPT_FILE.fullmatch(word):
                return
            elif _may_be_option(word):
                yield at, Use.OPERAND


def _may_be_option(word: str) -> bool:
    """Whether a word begins with a placeholder or a variable, either of which may bring a dash."""
    return word.startswith(("{", "$"))


def _perl(arguments: Sequence[str]) -> Iterator[tuple[int, Use]]:
    """Perl's <>, which -n and -p use too, runs a file name that ends in a pipe."""
    yield from _Interpreter("eEp")(arguments)
    if any("<>" in word or re.match(r"-[\w.]*[npaF]", word) for word in arguments):
        yield from ((at, Use.OPERAND) for at in range(len(arguments)))


@dataclass(frozen=True)
class _Filter:
    """A program such as awk, whose first operand is code unless an option has given that."""

    values: dict[str, tuple[Use, ...]]  # the options that take values, and the use of each
    code_options: tuple[str, ...]  # those that give the code, or its file
    use: Use = Use.CODE
    assigns: bool = False  # whether an operand NAME=VALUE sets a variable
    has_late_options: bool = False  # whether it reads options among its operands

    def __call__(self, arguments: Sequence[str]) -> Iterator[tuple[int, Use]]:
        has_code = any(word.startswith(self.code_options) for word in arguments)
        pending: list[Use] = []
        for at, word in enumerate(arguments):
            if pending:
                yield at, pending.pop(0)
            elif word in self.values:
                pending = list(self.values[word])
            elif word.startswith("-"):
                attached = (uses[0] for name, uses in self.values.items() if word.startswith(name))
                yield at, next(attached, Use.CODE)
            elif not has_code:
                has_code = True
                yield at, self.use
            elif self.assigns and _ASSIGNMENT.match(word):
                yield at, Use.ESCAPED
            elif self.has_late_options and "--" not in arguments[:at] and _may_be_option(word):
                yield at, Use.OPERAND


def _env(arguments: Sequence[str]) -> Iterator[tuple[int, Use]]:
    """`env -S` splits a word, and reads quotes and variables in it."""
    for at, word in enumerate(arguments):
        if re.match(r"-[iv0]*S|--s", word):
            yield from ((later, Use.CODE) for later in (at, at + 1))
        elif _ASSIGNMENT.match(word):
            yield at, Use.PRINTED
        elif not word.startswith("-") and not (at and arguments[at - 1].startswith("-")):
            return


def _flock(arguments: Sequence[str]) -> Iterator[tuple[int, Use]]:
    """Its -c follows the lock's name. The user's $SHELL reads the word after that."""
    operands = 0
    for at, word in enumerate(arguments):
        if word in ("-c", "--command"):
            yield at + 1, Use.CODE
        elif not re.fullmatch(r"-.*|[\d.]+", word):
            operands += 1
        if operands > 1:
            return


def _printf(arguments: Sequence[str]) -> Iterator[tuple[int, Use]]:
    is_simple = bool(arguments) and not arguments[0].startswith("-")
    is_plain = is_simple and not re.search(r"%[^a-zA-Z%]*b|\$", arguments[0])
    for at in range(len(arguments)):
        if at == 0 or not is_simple:
            yield at, Use.CODE
        else:
            yield at, Use.PRINTED if is_plain else Use.ESCAPED


def _echo(arguments: Sequence[str]) -> Iterator[tuple[int, Use]]:
    reads_escapes = any(re.fullmatch(r"-[neE]*e[neE]*", word) for word in arguments)
    return ((at, Use.ESCAPED if reads_escapes else Use.PRINTED) for at in range(len(arguments)))


_DATA, _ESCAPED, _CODE = (Use.ARGUMENT,), (Use.ESCAPED,), (Use.CODE,)
_AWK = _Filter(
    {"-v": _ESCAPED, "--assign": _ESCAPED, "-F": _CODE, "-f": _DATA, "--file": _DATA}
    | {"-e": _CODE, "--source": _CODE, "-i": _DATA, "-W": _CODE},
    ("-f", "--file", "-e", "--source"),
    assigns=True,
)
_SED = _Filter(
    {"-e": _CODE, "--expression": _CODE, "-f": _DATA, "--file": _DATA},
    ("-e", "--expression", "-f", "--file"),
    has_late_options=True,
)
_JQ = _Filter(
    {"--arg": (Use.CODE, Use.PRINTED), "--argjson": _DATA * 2, "--slurpfile": _DATA * 2}
    | {"--rawfile": _DATA * 2, "--indent": _DATA, "-L": _DATA},
    ("-f", "--from-file"),
    Use.JQ_FILTER,
)
SHELLS = r"(?:r?ba|da|z|m?k|a)?sh"
#: Programs that run what comes on their standard input, if they are given nothing else.
READS_CODE = rf"{SHELLS}|python[\d.]*|perl|ruby|node|R|julia|php|lua|fish|t?csh|parallel"
#: By a pattern for the program's name.
_PROGRAMS: dict[str, Reader] = {
    SHELLS: _shell,
    r"(?:python|pypy)[\d.]*|fish|t?csh": _Interpreter("c", ("--command",)),
    r"perl[\d.]*": _perl,
    r"ruby|node|Rscript|R|julia|lua|octave": _Interpreter("eEp", ("--eval", "--print")),
    r"php": _Interpreter("r"),
    r"[gmn]?awk|bioawk": _AWK,
    r"g?sed": _SED,
    r"(?:go)?jq|yq|jaq": _JQ,
    r"env": _env,
    r"flock": _flock,
    r"ssh|rsh|parallel|su|runuser|sg|tmux|sbatch|bsub|qsub": _all_code,
}
#: These names are common words too, so they count only as a command's first.
_LEADING: dict[str, Reader] = {
    "printf": _printf,
    "echo": _echo,
    "watch": _all_code,
    "script": _all_code,
    "make": _all_code,
}
_WRAPPERS = {
    "env",
    "nice",
    "nohup",
    "time",
    "timeout",
    "flock",
    "stdbuf",
    "command",
    "exec",
    "sudo",
}


def uses(command: Sequence[str]) -> list[Use]:
    """Return the use of each word."""
    found = [Use.ARGUMENT] * len(command)
    follows_wrapper = bool(command) and os.path.basename(command[0]) in _WRAPPERS
    for start, word in enumerate(command):
        name = os.path.basename(word)
        reader = next((one for key, one in _PROGRAMS.items() if re.fullmatch(key, name)), None)
        if start == 0 or follows_wrapper:
            reader = _LEADING.get(name, reader)
        if reader is None:
            continue
        for at, use in reader(command[start + 1 :]):
            if start + 1 + at < len(command):
                found[start + 1 + at] = max(found[start + 1 + at], use)
    return found
