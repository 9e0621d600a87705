"""Patterns for inputs, which gpushard expands itself if the shell has not, and natural order."""

import glob
import os
import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from itertools import islice
from pathlib import PurePosixPath

from gpushard.base import UsageError, storage
from gpushard.base.remote import urls
from gpushard.job.paths import MARKER

_MAX_EXPANSIONS = 1_000_000
_WILDCARD = re.compile(r"[*?\[]")
_DIGITS = re.compile(r"[0-9]+")
#: Numbers are padded to this many digits for sorting.
_SORTED_DIGITS = 20


def natural_key(name: str) -> str:
    """Return a sort key that puts 2 before 10. The name itself breaks ties, such as 1 and 01."""
    padded = _DIGITS.sub(lambda digits: digits[0].zfill(_SORTED_DIGITS), name)
    return padded + "\0" + name


def has_wildcards(name: str) -> bool:
    """Return whether a name has *, ? or [."""
    return _WILDCARD.search(name) is not None


def expand_braces(name: str) -> list[str]:
    """Return the names that `train-{000..099}.tar` or `{a,b}.csv` stands for."""
    if "{" not in name:
        return [name]
    import braceexpand

    try:
        names = list(islice(braceexpand.braceexpand(name, escape=False), _MAX_EXPANSIONS + 1))
    except braceexpand.UnbalancedBracesError:
        return [name]
    if len(names) > _MAX_EXPANSIONS:
        raise UsageError(f"{name} stands for more than {_MAX_EXPANSIONS:,} inputs.")
    return names


def match_locally(base: str, pattern: str) -> set[str]:
    """Return the paths that match a pattern. A relative pattern begins at the folder `base`."""
    parts = PurePosixPath(pattern).parts
    if "**" in parts:
        above = os.path.join(*parts[: parts.index("**")] or ".")
        for folder in glob.glob(above, root_dir=base or None):
            _check_no_loop(pattern, os.path.join(base, folder))
    matches = glob.glob(pattern, root_dir=base or None, recursive=True)
    return {os.path.join(base, match) for match in matches}


def _check_no_loop(pattern: str, folder: str, above: frozenset[str] = frozenset()) -> None:
    """Reject a link that leads back to a folder above it, where ** would go round and round."""
    real_path = os.path.realpath(folder)
    if real_path in above:
        raise UsageError(
            f"{pattern} leads through {folder}, which links back to a folder above it. Name the "
            "folder instead, and choose its files with --glob."
        )
    _, subfolders, _ = next(os.walk(folder), ("", [], []))
    for name in subfolders:
        if not name.startswith("."):
            _check_no_loop(pattern, os.path.join(folder, name), above | {real_path})


def would_match(pattern: str, name: str) -> bool:
    """Return whether a pattern would match a file or folder, or anything within that folder."""
    wanted, parts = pattern.rstrip("/").split("/"), name.rstrip("/").split("/")
    if "**" in wanted:
        fixed = wanted[: wanted.index("**")]
        is_below = len(parts) > len(fixed) and all(map(fnmatchcase, parts, fixed))
        return is_below and (name.endswith("/") or fnmatchcase(parts[-1], wanted[-1]))
    has_room = len(parts) == len(wanted) or (name.endswith("/") and len(parts) < len(wanted))
    return has_room and all(map(fnmatchcase, parts, wanted))


def in_order(pattern: str, matches: Iterable[str]) -> list[str]:
    """Sort a pattern's matches naturally. Leave out hidden files, marks and job folders."""
    wanted_hidden = _hidden_count(pattern)
    kept = {
        match.rstrip("/")
        for match in matches
        if _hidden_count(match) <= wanted_hidden
        and storage.TEMPORARY not in match
        and (os.path.basename(match) != storage.SUCCESS or pattern.endswith(storage.SUCCESS))
        and not _is_in_job_folder(pattern, match)
    }
    ordered = sorted(kept, key=lambda match: list(map(natural_key, match.split("/"))))
    for match in ordered:
        if (folder := match.rpartition("/")[0]) in kept:
            raise UsageError(
                f"{pattern} matches both {folder} and what is in it, which would repeat records. "
                "Name the folder, or end the pattern with the files' suffix."
            )
    return ordered


def _hidden_count(name: str) -> int:
    return sum(part.startswith(".") for part in name.split("/"))


def _is_in_job_folder(pattern: str, match: str) -> bool:
    """Return whether a wildcard has led into a job folder."""
    if urls.is_url(match):
        return False
    path = PurePosixPath(match)
    folders = (folder for folder in (path, *path.parents) if not pattern.startswith(f"{folder}/"))
    return any(folder.name and os.path.exists(folder / MARKER) for folder in folders)
