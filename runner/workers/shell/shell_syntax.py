"""Parse a shell script that keeps to a fixed subset of the POSIX grammar.

The subset has words, quotes, variables, $(...), redirections, pipelines, lists and compound
commands. A script with anything else, such as a here-document or backticks, is not parsed at all.
"""

import re
from dataclasses import dataclass, field

#: Matches {record}, {name} or {sheet.COLUMN}, but not the shell variable ${name}.
TEXT_PLACEHOLDER = re.compile(r"(?<!\$)\{(record|name|sheet\.\w+)\}")

#: Matches spaces, tabs and line continuations, or a comment.
_BLANKS = re.compile(r"(?:[ \t]|\\\n)+|#[^\n]*")
#: Matches the start of a here-document, or of an arithmetic command.
_UNSUPPORTED = re.compile(r"\d*<<(?!<)|\(\(")
#: Matches a redirection such as 2>>, and captures the operator without the file descriptor.
_REDIRECTION = re.compile(r"\d*(<<<|&>>|&>|>>|>&|>\||<&|<>|[<>](?!\())")
_SEPARATOR = re.compile(r"[;&|\n]")
#: Matches a blank, an operator or the script's end. A <(...) is part of a word.
_WORD_END = re.compile(r"[ \t\n;&|()]|[<>](?!\()|\Z")
#: Matches the start of $(...), but not of $((...)).
_COMMAND_SUBSTITUTION = re.compile(r"\$\((?!\()")
#: Matches the start of <(...) or >(...).
_PROCESS_SUBSTITUTION = re.compile(r"[<>]\(")
#: Matches a variable or arithmetic that contains no quotes, commands or placeholders.
_EXPANSION = re.compile(
    r"""\$\{[^{}'"`\\()]*\}"""  # ${name%.txt}
    r"|\$\(\([\w\s$+*/%<>=!&|^-]*\)\)"  # $((n + 1))
    r"|\$[A-Za-z_]\w*"  # $name
    r"|\$[\d@*#?$!-]"  # $1, $@ and the other special parameters
)
#: Matches an expansion that only inserts a variable's value, perhaps trimmed. The other forms, such
#: as ${name:offset} and ${!name}, may evaluate a value as code.
_INSERTION = re.compile(
    r"\$[^{(]*"  # $name
    r"|\$\{#?(?:\w+|[@*])"  # ${name or ${#name
    r"(?:(?:[%#/^,]|:?[-+?])[^[]*)?\}"  # ... and an optional operator, as in %.txt} or :-default}
)
#: Matches the brackets after the name in a function's definition.
_FUNCTION_BRACKETS = re.compile(r"\(\s*\)")
#: Matches a string such as $'\t' that contains no placeholder.
_DOLLAR_QUOTED = re.compile(r"\$'(?:[^'\\{]|\\[^'])*'")
_WRITING_OPERATORS = (">", ">>", ">|", "&>", "&>>")
#: The characters that a backslash escapes inside double quotes.
_ESCAPABLE_IN_QUOTES = '$`"\\'


@dataclass(frozen=True)
class TextSlot:
    """An occurrence of {record} or {name} in a script."""

    name: str
    #: `start` and `end` are the offsets of the placeholder, with its braces, in the script.
    start: int
    end: int
    #: The quotation mark that encloses the placeholder, or "" if it is not quoted.
    quote: str
    #: The offset of the placeholder in `Word.text`.
    offset: int


@dataclass(frozen=True)
class Expansion:
    """A variable, an arithmetic expression or a $(...) within a word."""

    is_quoted: bool
    #: The names of the variables that the expansion may read.
    variables: frozenset[str] = frozenset()
    #: Whether the shell may read the variables' values as arithmetic, or as names.
    is_evaluated: bool = False
    #: For a $(...), the words and here-strings of the commands inside.
    inner_words: tuple["Word", ...] = ()


@dataclass
class Word:
    """One shell word."""

    #: The word without its quotes. Variables are not expanded, and each $(...) is shortened to $.
    text: str = ""
    slots: list[TextSlot] = field(default_factory=list)
    expansions: list[Expansion] = field(default_factory=list)


@dataclass
class Script:
    """A parsed script, as flat lists without any nesting."""

    #: The words of every command at any depth. Keywords such as `if` count as a command's words.
    commands: list[list[Word]] = field(default_factory=list)
    #: The operator and the target of every redirection.
    redirections: list[tuple[str, Word]] = field(default_factory=list)
    has_functions: bool = False
    #: Whether the script has a pipe or a process substitution.
    has_pipes: bool = False

    @property
    def words(self) -> list[Word]:
        """All words of the commands and redirections."""
        command_words = [word for command in self.commands for word in command]
        return command_words + [target for _, target in self.redirections]

    @property
    def written_files(self) -> list[Word]:
        """The words that name a file that is written by a redirection or by tee."""
        files = [target for operator, target in self.redirections if operator in _WRITING_OPERATORS]
        for program, *arguments in self.commands:
            if program.text == "tee":
                files += arguments
        return files


class _NotUnderstoodError(Exception):
    """The parser's signal that a script is outside the supported grammar."""


def parse(script: str) -> Script | None:
    """Parse a script. Return None if any part of it is not understood."""
    parser = _Parser(script)
    try:
        parser.read_commands(is_nested=False)
    except (_NotUnderstoodError, RecursionError):
        return None
    return parser.script


def names_in(text: str) -> frozenset[str]:
    """Return each part of a text that could name a variable or a positional parameter."""
    return frozenset(re.findall(r"\w+|[@*]", text))


def _is_literal_dollar(next_character: str, quote: str) -> bool:
    """Return whether a $ that starts no supported expansion is just a dollar sign."""
    if next_character in ("{", "(", "["):
        return False
    starts_special_string = not quote and next_character in ("'", '"')  # $'...' or $"..."
    return not starts_special_string


class _Parser:
    """A recursive-descent parser, which adds what it reads to `script`."""

    def __init__(self, source: str) -> None:
        self.script = Script()
        self._source = source
        self._position = 0

    def read_commands(self, *, is_nested: bool) -> None:
        """Read to the end of the script or, if `is_nested`, to the bracket that ends a $(...)."""
        command: list[Word] = []
        open_brackets = 0
        while self._position < len(self._source):
            if self._consume(_BLANKS):
                continue
            if self._consume(_UNSUPPORTED):
                raise _NotUnderstoodError
            if redirection := self._consume(_REDIRECTION):
                self._consume(_BLANKS)
                self.script.redirections.append((redirection[1], self._read_word()))
            elif separator := self._consume(_SEPARATOR):
                command = []
                if separator[0] == "|":
                    self.script.has_pipes = True
            elif self._consume(_FUNCTION_BRACKETS):
                command = []
                self.script.has_functions = True
            elif self._consume_text("("):
                command = []
                open_brackets += 1
            elif self._consume_text(")"):
                if is_nested and open_brackets == 0:
                    return
                command = []
                open_brackets = max(0, open_brackets - 1)  # A pattern of `case` has no "(".
            else:
                self._extend_command(command, is_nested=is_nested)
        if is_nested:
            raise _NotUnderstoodError  # The closing bracket is missing.

    def _extend_command(self, command: list[Word], *, is_nested: bool) -> None:
        """Read a word into `command`. With its first word, the command is added to the script."""
        word = self._read_word()
        # The bracket after a pattern of `case` would look like the end of the $(...).
        if is_nested and word.text == "case":
            raise _NotUnderstoodError
        if word.text == "function":
            raise _NotUnderstoodError
        if not command:
            self.script.commands.append(command)
        command.append(word)

    def _read_word(self) -> Word:
        word = Word()
        while not _WORD_END.match(self._source, self._position):
            if self._consume_text("'"):
                self._read_quoted(word, "'")
            elif self._consume_text('"'):
                self._read_quoted(word, '"')
            elif self._consume(_PROCESS_SUBSTITUTION):
                self.read_commands(is_nested=True)
                self.script.has_pipes = True
            elif dollar_quoted := self._consume(_DOLLAR_QUOTED):
                word.text += dollar_quoted[0]
            else:
                self._read_piece(word, quote="")
        return word

    def _read_quoted(self, word: Word, quote: str) -> None:
        """Add everything up to the closing `quote` to the word."""
        while not self._consume_text(quote):
            self._read_piece(word, quote)

    def _read_piece(self, word: Word, quote: str) -> None:
        """Add one character, placeholder or expansion to the word.

        `quote` is the quotation mark that is currently open, or "" if there is none.
        """
        character = self._source[self._position : self._position + 1]
        next_character = self._source[self._position + 1 : self._position + 2]
        if not character:
            raise _NotUnderstoodError  # A quote was left open.
        if match := self._consume(TEXT_PLACEHOLDER):
            word.slots.append(TextSlot(match[1], match.start(), match.end(), quote, len(word.text)))
            word.text += match[0]
        elif quote == "'" or character not in "\\`$":
            word.text += character
            self._position += 1
        elif character == "\\" and not TEXT_PLACEHOLDER.match(self._source, self._position + 1):
            is_escape = not quote or next_character in _ESCAPABLE_IN_QUOTES
            if not is_escape:
                word.text += character
            word.text += next_character
            self._position += 2
        elif self._consume(_COMMAND_SUBSTITUTION):
            inner_words = self._read_substitution()
            word.expansions.append(Expansion(is_quoted=bool(quote), inner_words=inner_words))
            word.text += "$"
        elif match := self._consume(_EXPANSION):
            expansion = Expansion(
                is_quoted=bool(quote),
                variables=names_in(match[0]),
                is_evaluated=not _INSERTION.fullmatch(match[0]),
            )
            word.expansions.append(expansion)
            word.text += match[0]
        elif character == "$" and _is_literal_dollar(next_character, quote):
            word.text += character
            self._position += 1
        else:
            raise _NotUnderstoodError

    def _read_substitution(self) -> tuple[Word, ...]:
        """Read the commands of a $(...), and return their words and here-strings."""
        first_command = len(self.script.commands)
        first_redirection = len(self.script.redirections)
        self.read_commands(is_nested=True)
        words = [word for command in self.script.commands[first_command:] for word in command]
        redirections = self.script.redirections[first_redirection:]
        here_strings = [target for operator, target in redirections if operator == "<<<"]
        return (*words, *here_strings)

    def _consume(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        """Match a pattern at the current position, and move past the match if there is one."""
        match = pattern.match(self._source, self._position)
        if match:
            self._position = match.end()
        return match

    def _consume_text(self, text: str) -> bool:
        """Move past `text` if it comes next, and return whether it did."""
        if not self._source.startswith(text, self._position):
            return False
        self._position += len(text)
        return True
