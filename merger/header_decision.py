"""Decide whether the line that begins each result is a header. This module does no I/O."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, IntEnum, auto

from gpushard.merger.options import MergeOptions

#: A line that begins every result is probably a header if the probability of that happening by
#: chance is below this limit.
_MAX_CHANCE = 1e-4


class Evidence(IntEnum):
    """Why a result's first line is thought to be a header, from the weakest to the strongest."""

    REPEATED = auto()  # Every result begins with the line, and nothing more is known.
    GUESSED = auto()  # The input has a header, and the results were not counted.
    EVIDENT = auto()  # In every result, the line's fields are names, with numbers below them.
    COUNTED = auto()  # Without the line, there is exactly one line for each record.
    DECLARED = auto()  # The user gave --output-header.


class Verdict(Enum):
    """What the first line of each result is."""

    HEADER = auto()
    PROBABLY_HEADER = auto()  # The line is written once, with a warning.
    DATA = auto()
    UNKNOWN = auto()  # The user has to decide.


@dataclass(frozen=True)
class FirstLines:
    """What is known about the first lines of the results."""

    evidence: Evidence
    #: For each result, the number of lines below the first line.
    lines_below: Sequence[int]
    #: Whether all results begin with the same line.
    are_alike: bool
    #: Whether the line contains the name of one of the input's columns.
    has_input_name: bool
    #: Whether the line's fields are names, with numbers below them, in the rows that were examined.
    is_above_numbers: bool
    #: Whether so few numeric columns have a name that the line could also be data.
    has_few_names: bool
    #: Returns whether the line also occurs further down. This reads all results.
    recurs: Callable[[], bool]


def decide(lines: FirstLines, options: MergeOptions) -> Verdict:
    """Return the verdict on the first lines. The most certain rules are tried first."""
    if lines.evidence >= Evidence.COUNTED or options.first_header:
        return Verdict.HEADER
    if options.keep_first_lines:
        return Verdict.DATA
    is_single_result = len(lines.lines_below) == 1
    if is_single_result or lines.has_input_name:
        return Verdict.HEADER
    if lines.evidence is Evidence.EVIDENT or (lines.are_alike and lines.is_above_numbers):
        is_doubtful = lines.has_few_names and lines.are_alike
        return Verdict.PROBABLY_HEADER if is_doubtful else Verdict.HEADER
    if not lines.are_alike or lines.recurs():
        return Verdict.DATA
    # This is the log of the probability that a data line, which occurs once in each result, comes
    # first in all of them.
    log_chance = -sum(math.log(count + 1) for count in lines.lines_below)
    if lines.evidence is Evidence.GUESSED and log_chance < math.log(_MAX_CHANCE):
        return Verdict.PROBABLY_HEADER
    return Verdict.UNKNOWN
