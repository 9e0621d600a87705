"""The one decision on whether the line that begins each result is a header. No I/O."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, IntEnum, auto

from gpushard.merger.options import MergeOptions

_CHANCE = 1e-4  # below which a line's place is no accident


class Evidence(IntEnum):
    """Why a result's first line is thought to be a header, from the weakest to the strongest."""

    REPEATED = auto()  # only that every result begins with it
    GUESSED = auto()  # the input has a header, and the results were not counted
    EVIDENT = auto()  # in every result, it has names above columns of numbers
    COUNTED = auto()  # without it, there is one result for each record
    DECLARED = auto()  # by --output-header


class Verdict(Enum):
    HEADER = auto()
    PROBABLY_HEADER = auto()  # it is written once, with a warning
    RESULT = auto()
    UNKNOWN = auto()


@dataclass(frozen=True)
class FirstLines:
    """What is known of the results' first lines."""

    evidence: Evidence
    lines_below: Sequence[int]  # in each result
    are_alike: bool
    has_input_name: bool  # whether the first holds the name of one of the input's columns
    is_above_numbers: bool
    is_thin: bool  # whether so few words stand above the numbers that they may be a result
    #: Whether the line also stands further down. That takes a pass over the results.
    recurs: Callable[[], bool]


def decide(lines: FirstLines, options: MergeOptions) -> Verdict:
    if lines.evidence >= Evidence.COUNTED or options.first_header:
        return Verdict.HEADER
    if options.keep_first_lines:
        return Verdict.RESULT
    if len(lines.lines_below) == 1 or lines.has_input_name:
        return Verdict.HEADER
    if lines.evidence is Evidence.EVIDENT or (lines.are_alike and lines.is_above_numbers):
        return Verdict.PROBABLY_HEADER if lines.is_thin and lines.are_alike else Verdict.HEADER
    if not lines.are_alike:
        return Verdict.RESULT
    if lines.recurs():
        return Verdict.RESULT
    # The chance that a result which occurs once in each shard would come first in all of them.
    log_chance = -sum(math.log(count + 1) for count in lines.lines_below)
    if lines.evidence is Evidence.GUESSED and log_chance < math.log(_CHANCE):
        return Verdict.PROBABLY_HEADER
    return Verdict.UNKNOWN
