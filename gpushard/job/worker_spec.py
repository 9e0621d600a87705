"""What a worker is to run: its options, in a form that a job folder can hold."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from gpushard.base import UsageError, flags
from gpushard.base.flags import SWITCH, Group, Options, flag
from gpushard.job.paths import Job

#: The JSON of a `WorkerSpec`. Only the runner, which knows every group, can read it back.
Saved = dict[str, Any]


@dataclass(frozen=True)
class WorkerOptions(Options):
    """The options that every kind of worker takes."""

    heading = "Worker"
    batch_size: int | None = flag(
        flags.number(1), "Records in each call of a model or Python worker.", changes_results=False
    )
    expect: str | None = flag(
        flags.choice("WHAT", "rows", "nonempty", "any"),
        "What a shard's output must hold to count: rows, nonempty or any.",
        changes_results=False,
    )
    allow_nan: bool = flag(
        SWITCH, "Accept NaN from a model or Python worker.", changes_results=False
    )
    skip_bad: int = flag(
        flags.number(0),
        "Leave out up to N records on which a model or Python worker fails.",
        default=0,
        changes_results=False,
    )
    unsafe_model: bool = flag(
        SWITCH, "Let a model file that you trust run its own code.", changes_results=False
    )
    track: tuple[str, ...] = flag(
        flags.several_paths("PATH", names_files=True),
        "A further file or folder that results depend on.",
        default=(),
    )
    no_track: tuple[str, ...] = flag(
        flags.several("PATH"),
        "A file that a command names, but that results do not depend on.",
        default=(),
        changes_results=False,
    )


@dataclass(frozen=True)
class WorkerSpec:
    directory: str  # where relative paths start, and where the worker runs
    groups: tuple[Options, ...] = ()
    job: Job | None = None  # whose folder may hold the worker's function. It is not saved.

    def options(self, group: type[Group]) -> Group:
        return next((found for found in self.groups if isinstance(found, group)), None) or group()

    @property
    def common(self) -> WorkerOptions:
        return self.options(WorkerOptions)

    def path(self, name: str) -> Path:
        return Path(self.directory, name)

    def updated(self, newer: "WorkerSpec") -> "WorkerSpec":
        """This worker, with the flags that were given for `newer` in place of its own."""
        groups = []
        for group in self.groups:
            changes: dict[str, Any] = {}
            for one, value in flags.given(newer.options(type(group))):
                if one.value.names_files and newer.directory != self.directory:
                    found = tuple(os.path.abspath(newer.path(n)) for n in flags.paths(value))
                    value = found if one.value.repeated else found[0]
                changes[one.name] = value
            groups.append(replace(group, **changes, given_names=frozenset(changes)))
        return replace(self, groups=tuple(groups))

    def to_json(self) -> Saved:
        """Only flags that are set are written, so an older gpushard can read what it knows."""
        given = {one.name: value for one, value in flags.changed(*self.groups)}
        return {"directory": self.directory, **given}

    @classmethod
    def from_json(cls, saved: Saved, groups: Iterable[type[Options]]) -> "WorkerSpec":
        built = tuple(flags.build(group, saved) for group in groups)
        known = {one.name for group in built for one in flags.declared(type(group))}
        if unknown := sorted(saved.keys() - known - {"directory"}):
            raise UsageError(
                f"The job's worker was set up by a newer gpushard ({', '.join(unknown)}). Upgrade."
            )
        return cls(saved["directory"], built)
