"""Read a shell script, if it keeps to a closed part of the POSIX grammar.

It has words, quotes, variables, $(...), redirections, pipelines, lists and compound commands.
Here-documents, backticks and anything else make the whole script one that is not understood.
"""

import re
from dataclasses import dataclass, field

#: {record} or {name}. ${name} is a shell's own.
TEXT_PLACEHOLDER = re.compile(r"(?<!\$)\{(record|name)\}")

_BLANKS = re.compile(r"(?:[ \t]|\\\n)+|#[^\n]*")
_NOT_UNDERSTOOD = re.compile(r"\d*<<(?!<)|\(\(")
_REDIRECTION = re.compile(r"\d*(<<<|&>>|&>|>>|>&|>\||<&|<>|[<>](?!\())")
_SEPARATOR = re.compile(r"[;&|\n]")
_WORD_END = re.compile(r"[ \t\n;&|()]|[<>](?!\()|\Z")
_SUBSTITUTION = re.compile(r"\$\((?!\()")
_PROCESS_SUBSTITUTION = re.compile(r"[<>]\(")
#: Variables and arithmetic that hold no quotes, commands or placeholders.
_EXPANSION = re.compile(
    r"""\$\{[^{}'"`\\()]*\}"""
    r"|\$\(\([\w\s$+*/%<>=!&|^-]*\)\)|\$[A-Za-z_]\w*|\$[\d@*#?$!-]"
)
#: A variable whose value is inserted, perhaps trimmed. Other forms may evaluate it as code.
_INSERTION = re.compile(r"\$[^{(]*|\$\{#?(?:\w+|[@*])(?:(?:[%#/^,]|:?[-+?])[^[]*)?\}")
_FUNCTION = re.compile(r"\(\s*\)")
_ESCAPED_QUOTE = re.compile(r"\$'(?:[^'\\{]|\\[^'])*'")
_WRITING = (">", ">>", ">|", "&>", "&>>")


@dataclass(frozen=True)
class TextSlot:
    """A {record} or {name} in a script."""

    name: str
    start: int
    end: int
    quote: str  # the quotation mark that it stands within, if any
    offset: int  # where it stands in its word's text


@dataclass(frozen=True)
class Expansion:
    """A variable, an arithmetic expression or a $(...) within a word."""

    is_quoted: bool
    variables: frozenset[str] = frozenset()
    is_evaluated: bool = False  # whether the variables are read as arithmetic or as names
    inner: tuple["Word", ...] = ()  # what the commands of a $(...) are given


@dataclass
class Word:
    text: str = ""  # without its quotes. Variables stay as they are, and a $(...) becomes $.
    slots: list[TextSlot] = field(default_factory=list)
    expansions: list[Expansion] = field(default_factory=list)


@dataclass
class Script:
    commands: list[list[Word]] = field(default_factory=list)  # at any depth, with their keywords
    redirections: list[tuple[str, Word]] = field(default_factory=list)
    has_functions: bool = False
    has_pipes: bool = False  # a process substitution counts as one

    @property
    def words(self) -> list[Word]:
        arguments = [word for command in self.commands for word in command]
        return arguments + [word for _, word in self.redirections]

    @property
    def written(self) -> list[Word]:
        """The files that it writes by a redirection or by tee."""
        words = [word for operator, word in self.redirections if operator in _WRITING]
        for program, *arguments in self.commands:
            if program.text == "tee":
                words += arguments
        return words


class _NotUnderstoodError(Exception):
    pass


def parse(script: str) -> Script | None:
    """None if the script is not fully understood."""
    parser = _Parser(script)
    try:
        parser.read_commands(is_nested=False)
    except (_NotUnderstoodError, RecursionError):
        return None
    return parser.script


def names_in(text: str) -> frozenset[str]:
    """Return whatever in a text could be the name of a variable or of a positional parameter."""
    return frozenset(re.findall(r"\w+|[@*]", text))


def _after_dollar(quote: str) -> tuple[str, ...]:
    """Return the characters after which a $ is more than itself."""
    return ("{", "(", "[") if quote else ("{", "(", "[", "'", '"')


class _Parser:
    def __init__(self, source: str) -> None:
        self.script = Script()
        self._source = source
        self._at = 0

    def read_commands(self, *, is_nested: bool) -> None:
        """Read to the end of the script, or if `is_nested` to the bracket that ends a $(...)."""
        command: list[Word] = []
        brackets = 0
        while self._at < len(self._source):
            if self._take(_BLANKS):
                continue
            if self._take(_NOT_UNDERSTOOD):
                raise _NotUnderstoodError
            if redirection := self._take(_REDIRECTION):
                self._take(_BLANKS)
                self.script.redirections.append((redirection[1], self._word()))
            elif separator := self._take(_SEPARATOR):
                command = []
                self.script.has_pipes |= separator[0] == "|"
            elif self._take(_FUNCTION):
                command = []
                self.script.has_functions = True
            elif self._take_text("("):
                command, brackets = [], brackets + 1
            elif self._take_text(")"):
                if is_nested and not brackets:
                    return
                command, brackets = [], max(0, brackets - 1)
            else:
                word = self._word()
                if is_nested and word.text == "case":  # whose patterns end in brackets too
                    raise _NotUnderstoodError
                if word.text == "function":
                    raise _NotUnderstoodError
                if not command:
                    self.script.commands.append(command)
                command.append(word)
        if is_nested:
            raise _NotUnderstoodError

    def _word(self) -> Word:
        word = Word()
        while not _WORD_END.match(self._source, self._at):
            if self._take_text("'"):
                self._read_quoted(word, "'")
            elif self._take_text('"'):
                self._read_quoted(word, '"')
            elif self._take(_PROCESS_SUBSTITUTION):
                self.read_commands(is_nested=True)
                self.script.has_pipes = True
            elif escaped := self._take(_ESCAPED_QUOTE):
                word.text += escaped[0]
            else:
                self._read_piece(word, "")
        return word

    def _read_quoted(self, word: Word, quote: str) -> None:
        while not self._take_text(quote):
            self._read_piece(word, quote)

    def _read_piece(self, word: Word, quote: str) -> None:
        """Read one character, placeholder or expansion."""
        character = self._source[self._at : self._at + 1]
        following = self._source[self._at + 1 : self._at + 2]
        if not character:
            raise _NotUnderstoodError  # a quote is left open
        if found := self._take(TEXT_PLACEHOLDER):
            word.slots.append(TextSlot(found[1], found.start(), found.end(), quote, len(word.text)))
            word.text += found[0]
        elif quote == "'" or character not in "\\`$":
            word.text += character
            self._at += 1
        elif character == "\\" and not TEXT_PLACEHOLDER.match(self._source, self._at + 1):
            is_escape = not quote or following in '$`"\\'
            word.text += following if is_escape else character + following
            self._at += 2
        elif self._take(_SUBSTITUTION):
            word.expansions.append(Expansion(bool(quote), inner=self._read_substitution()))
            word.text += "$"
        elif expansion := self._take(_EXPANSION):
            is_evaluated = not _INSERTION.fullmatch(expansion[0])
            word.expansions.append(Expansion(bool(quote), names_in(expansion[0]), is_evaluated))
            word.text += expansion[0]
        elif character == "$" and following not in _after_dollar(quote):
            word.text += character
            self._at += 1
        else:
            raise _NotUnderstoodError

    def _read_substitution(self) -> tuple[Word, ...]:
        """Read the commands of a $(...), and return their words and here-strings."""
        first_command = len(self.script.commands)
        first_redirection = len(self.script.redirections)
        self.read_commands(is_nested=True)
        words = [word for command in self.script.commands[first_command:] for word in command]
        redirections = self.script.redirections[first_redirection:]
        return (*words, *(word for operator, word in redirections if operator == "<<<"))

    def _take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if found := pattern.match(self._source, self._at):
            self._at = found.end()
        return found

    def _take_text(self, text: str) -> bool:
        if is_there := self._source.startswith(text, self._at):
            self._at += len(text)
        return is_there
