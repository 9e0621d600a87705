"""Classify the arguments of a command as data, or as something that a program interprets.

A program is recognised at any position in the command, because it may follow a wrapper such as
`env`, `nice` or `docker run`.
"""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum, auto


class Use(IntEnum):
    """The way in which a program treats an argument.

    If two programs may read the same argument, the use with the higher value applies.
    """

    #: The argument is passed to a program, and nothing more is known.
    ARGUMENT = auto()
    #: The argument is data, but the program would run it if it looked like an option or a pipe.
    OPERAND = auto()
    #: The argument is printed or stored unchanged, whatever it contains.
    PRINTED = auto()
    #: The argument is data, but the program interprets its backslashes.
    ESCAPED = auto()
    SHELL_SCRIPT = auto()
    JQ_FILTER = auto()
    #: The argument is code in some other language.
    CODE = auto()


#: Takes the arguments after a program's name. Yields (index, use) for those that are special.
Classifier = Callable[[Sequence[str]], Iterator[tuple[int, Use]]]

_SCRIPT_FILE = re.compile(r".*\.(?:py|pl|rb|js|[Rr]|jl|lua|php|fish|csh)")
#: Matches the start of NAME=VALUE.
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")


def _classify_shell(arguments: Sequence[str]) -> Iterator[tuple[int, Use]]:
    """Find a shell's script, which is the first operand if -c is among the options."""
    index = 0
    has_script = False
    while index < len(arguments) and arguments[index].startswith(("-", "+")):
        option = arguments[index]
        index += 1
        if option in ("-", "--"):
            break
        if option in ("--rcfile", "--init-file"):
            index += 1  # Skip the file's name.
        elif re.fullmatch(r"[-+][A-Za-z]+", option):
            if "c" in option:
                has_script = True
            index += option.count("o") + option.count("O")  # Each takes a name, as in -o pipefail.
        elif not re.fullmatch(r"--[a-z-]+", option):
            # The option is not understood, so any argument could be the script.
            yield from _classify_all_as_code(arguments)
            return
    if has_script:
        yield index, Use.SHELL_SCRIPT


def _classify_all_as_code(arguments: Sequence[str]) -> Iterator[tuple[int, Use]]:
    """Treat every argument as code. ssh, for example, joins its arguments into a shell script."""
    for index in range(len(arguments)):
        yield index, Use.CODE


@dataclass(frozen=True)
class _Interpreter:
    """The classifier for a program that takes code through an option, as in `python -c CODE`.

    The program's own options end at the name of a script.
    """

    #: The letters of the short options that take code.
    short_options: str
    #: The long options that take code.
    long_options: tuple[str, ...] = ()

    def __call__(self, arguments: Sequence[str]) -> Iterator[tuple[int, Use]]:
        short_option = re.compile(rf"-\w*[{self.short_options}]")  # Such as -e or -ne.
        for index, argument in enumerate(arguments):
            if argument in self.long_options or short_option.fullmatch(argument):
                yield index + 1, Use.CODE
                if self.short_options == "c":  # Everything after `-c CODE` is passed to the code.
                    return
            elif argument.startswith(self.long_options) or short_option.match(argument):
                yield index, Use.CODE  # The code is attached to the option.
            elif argument in ("-m", "--") or _SCRIPT_FILE.fullmatch(argument):
                return
            elif _may_become_option(argument):
                yield index, Use.OPERAND


def _may_become_option(argument: str) -> bool:
    """Return whether an argument begins with a placeholder or variable, which may add a dash."""
    return argument.startswith(("{", "$"))


def _classify_perl(arguments: Sequence[str]) -> Iterator[tuple[int, Use]]:
    """Find Perl's code, and the file names that Perl could run.

    The <> operator runs a file name that ends in a pipe. The options -n, -p, -a and -F use <> too.
    """
    yield from _Interpreter("eEp")(arguments)
    if any("<>" in argument or re.match(r"-[\w.]*[npaF]", argument) for argument in arguments):
        for index in range(len(arguments)):
            yield index, Use.OPERAND


@dataclass(frozen=True)
class _Filter:
    """The classifier for a program such as awk.

    The program's first operand is its code, unless an option supplies the code.
    """

    #: For each option that takes values, the use of each value.
    option_values: dict[str, tuple[Use, ...]]
    #: The options that supply the code, or a file with the code.
    code_options: tuple[str, ...]
    #: The use of an operand that is the code.
    code_use: Use = Use.CODE
    #: Whether an operand of the form NAME=VALUE sets a variable.
    has_assignments: bool = False
    #: Whether the program accepts options after its operands.
    has_late_options: bool = False

    def __call__(self, arguments: Sequence[str]) -> Iterator[tuple[int, Use]]:
        has_code = any(argument.startswith(self.code_options) for argument in arguments)
        pending_values: list[Use] = []
        for index, argument in enumerate(arguments):
            if pending_values:
                yield index, pending_values.pop(0)
            elif argument in self.option_values:
                pending_values = list(self.option_values[argument])
            elif argument.startswith("-"):
                yield index, self._use_of_option(argument)
            elif not has_code:
                has_code = True
                yield index, self.code_use
            elif self.has_assignments and _ASSIGNMENT.match(argument):
                yield index, Use.ESCAPED
            elif self._accepts_option_at(index, arguments) and _may_become_option(argument):
                yield index, Use.OPERAND

    def _accepts_option_at(self, index: int, arguments: Sequence[str]) -> bool:
        """Return whether an option would be recognised at this position among the operands."""
        return self.has_late_options and "--" not in arguments[:index]

    def _use_of_option(self, argument: str) -> Use:
        """Return the use of an option with an attached value. An unknown option counts as code."""
        for option, value_uses in self.option_values.items():
            if argument.startswith(option):
                return value_uses[0]
        return Use.CODE


def _classify_env(arguments: Sequence[str]) -> Iterator[tuple[int, Use]]:
    """Classify the arguments of `env` that come before the program that it starts."""
    for index, argument in enumerate(arguments):
        follows_option = index > 0 and arguments[index - 1].startswith("-")
        if re.match(r"-[iv0]*S|--s", argument):
            # -S or --split-string interprets quotes and variables in its value, which is either
            # attached or the next argument.
            yield index, Use.CODE
            yield index + 1, Use.CODE
        elif _ASSIGNMENT.match(argument):
            yield index, Use.PRINTED
        elif not argument.startswith("-") and not follows_option:
            return


def _classify_flock(arguments: Sequence[str]) -> Iterator[tuple[int, Use]]:
    """Find the code in `flock LOCK -c CODE`, which the user's $SHELL runs."""
    operands = 0
    for index, argument in enumerate(arguments):
        if argument in ("-c", "--command"):
            yield index + 1, Use.CODE
        elif not re.fullmatch(r"-.*|[\d.]+", argument):  # Not an option, nor an option's number.
            operands += 1
        if operands > 1:  # The second operand is a program, and any later -c belongs to it.
            return


def _classify_printf(arguments: Sequence[str]) -> Iterator[tuple[int, Use]]:
    """Classify the format of `printf` as code, and the values by what the format does to them."""
    if not arguments:
        return
    format = arguments[0]
    if format.startswith("-"):
        yield from _classify_all_as_code(arguments)
        return
    # %b interprets backslashes, and a variable in the format could contain %b.
    reads_escapes = re.search(r"%[^a-zA-Z%]*b|\$", format)
    yield 0, Use.CODE
    for index in range(1, len(arguments)):
        yield index, Use.ESCAPED if reads_escapes else Use.PRINTED


def _classify_echo(arguments: Sequence[str]) -> Iterator[tuple[int, Use]]:
    """Classify the arguments of `echo`, which interprets backslashes if it has the option -e."""
    reads_escapes = any(re.fullmatch(r"-[neE]*e[neE]*", argument) for argument in arguments)
    for index in range(len(arguments)):
        yield index, Use.ESCAPED if reads_escapes else Use.PRINTED


_AWK = _Filter(
    option_values={
        "-v": (Use.ESCAPED,),
        "--assign": (Use.ESCAPED,),
        "-F": (Use.CODE,),
        "-f": (Use.ARGUMENT,),
        "--file": (Use.ARGUMENT,),
        "-e": (Use.CODE,),
        "--source": (Use.CODE,),
        "-i": (Use.ARGUMENT,),
        "-W": (Use.CODE,),
    },
    code_options=("-f", "--file", "-e", "--source"),
    has_assignments=True,
)
_SED = _Filter(
    option_values={
        "-e": (Use.CODE,),
        "--expression": (Use.CODE,),
        "-f": (Use.ARGUMENT,),
        "--file": (Use.ARGUMENT,),
    },
    code_options=("-e", "--expression", "-f", "--file"),
    has_late_options=True,
)
_JQ = _Filter(
    option_values={
        "--arg": (Use.CODE, Use.PRINTED),
        "--argjson": (Use.ARGUMENT, Use.ARGUMENT),
        "--slurpfile": (Use.ARGUMENT, Use.ARGUMENT),
        "--rawfile": (Use.ARGUMENT, Use.ARGUMENT),
        "--indent": (Use.ARGUMENT,),
        "-L": (Use.ARGUMENT,),
    },
    code_options=("-f", "--from-file"),
    code_use=Use.JQ_FILTER,
)
#: Matches sh, bash, rbash, dash, zsh, ksh, mksh and ash.
SHELLS = r"(?:r?ba|da|z|m?k|a)?sh"
#: Matches the programs that run their standard input as code if they get no operand.
READS_CODE = rf"{SHELLS}|python[\d.]*|perl|ruby|node|R|julia|php|lua|fish|t?csh|parallel"
#: The classifier for each program. The keys are patterns for the program's name.
_CLASSIFIERS: dict[str, Classifier] = {
    SHELLS: _classify_shell,
    r"(?:python|pypy)[\d.]*|fish|t?csh": _Interpreter("c", ("--command",)),
    r"perl[\d.]*": _classify_perl,
    r"ruby|node|Rscript|R|julia|lua|octave": _Interpreter("eEp", ("--eval", "--print")),
    r"php": _Interpreter("r"),
    r"[gmn]?awk|bioawk": _AWK,
    r"g?sed": _SED,
    r"(?:go)?jq|yq|jaq": _JQ,
    r"env": _classify_env,
    r"flock": _classify_flock,
    r"ssh|rsh|parallel|su|runuser|sg|tmux|sbatch|bsub|qsub": _classify_all_as_code,
}
#: Programs whose names are also common as ordinary arguments. They are recognised only at the start
#: of a command, or in a command that begins with one of `_WRAPPERS`.
_LEADING_CLASSIFIERS: dict[str, Classifier] = {
    "printf": _classify_printf,
    "echo": _classify_echo,
    "watch": _classify_all_as_code,
    "script": _classify_all_as_code,
    "make": _classify_all_as_code,
}
#: Programs that start another program.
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
    """Return the use of each element of a command, including the program's name."""
    result = [Use.ARGUMENT] * len(command)
    has_wrapper = bool(command) and os.path.basename(command[0]) in _WRAPPERS
    for position, argument in enumerate(command):
        may_be_leading = position == 0 or has_wrapper
        classify = _find_classifier(os.path.basename(argument), may_be_leading=may_be_leading)
        if classify is None:
            continue
        first_argument = position + 1
        for offset, use in classify(command[first_argument:]):
            index = first_argument + offset
            if index < len(command):  # An option at the very end has no value.
                result[index] = max(result[index], use)
    return result


def _find_classifier(name: str, *, may_be_leading: bool) -> Classifier | None:
    """Return the classifier for a program's name, or None if the program is not known."""
    if may_be_leading and name in _LEADING_CLASSIFIERS:
        return _LEADING_CLASSIFIERS[name]
    for pattern, classifier in _CLASSIFIERS.items():
        if re.fullmatch(pattern, name):
            return classifier
    return None
