"""A Python worker that is slow enough to be killed in the middle of a shard."""

import time


def slow_upper(lines):
    time.sleep(0.02)
    return [line.upper() for line in lines]


def upper(line):
    return line.upper()


def slow_copy(lines):
    time.sleep(0.02)
    return lines
