"""The options that describe a worker, in a form that can be saved in the job folder."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from gpushard.base import UsageError, flags
from gpushard.base.flags import SWITCH, Group, Options, flag
from gpushard.base.json_types import JsonObject
from gpushard.job.paths import Job


@dataclass(frozen=True)
class WorkerOptions(Options):
    """The options that every kind of worker takes."""

    heading = "Worker"
    batch_size: int | None = flag(
        flags.number(1),
        "Number of records in each call of a model or Python worker.",
        changes_results=False,
    )
    prepare_workers: int | None = flag(
        flags.number(1),
        "Number of processes that prepare records for each worker. The default is the worker's "
        "share of the cores.",
        changes_results=False,
    )
    expect: str | None = flag(
        flags.choice("WHAT", "rows", "nonempty", "any"),
        "What a shard's result must contain to be accepted: rows, nonempty or any.",
        changes_results=False,
    )
    allow_nan: bool = flag(
        SWITCH, "Accept NaN in the results of a model or Python worker.", changes_results=False
    )
    skip_bad: int = flag(
        flags.number(0),
        "Leave out up to N records on which a model or Python worker fails.",
        default=0,
        changes_results=False,
    )
    unsafe_model: bool = flag(
        SWITCH,
        "Let the model file run its own code. Use this only for a file that you trust.",
        changes_results=False,
    )
    track: tuple[str, ...] = flag(
        flags.several_paths("PATH", names_files=True),
        "An additional file or folder that the results depend on.",
        default=(),
    )
    no_track: tuple[str, ...] = flag(
        flags.several("PATH"),
        "A file that a command names, but that the results do not depend on.",
        default=(),
        changes_results=False,
    )


@dataclass(frozen=True)
class WorkerSpec:
    """Everything that is needed to start a worker."""

    directory: str  # The worker's working directory. Relative paths start here.
    groups: tuple[Options, ...] = ()
    job: Job | None = None  # The job folder that may hold the worker's function. Never saved.

    def options(self, group: type[Group]) -> Group:
        """Return one group of the worker's options. If the group is absent, return its defaults."""
        for options in self.groups:
            if isinstance(options, group):
                return options
        return group()

    @property
    def common(self) -> WorkerOptions:
        """The options that every kind of worker takes."""
        return self.options(WorkerOptions)

    def path(self, name: str) -> Path:
        """Resolve a path relative to the worker's directory."""
        return Path(self.directory, name)

    def updated(self, newer: "WorkerSpec") -> "WorkerSpec":
        """Return a copy of this worker, overridden by every flag that was given for `newer`."""
        groups = []
        for group in self.groups:
            overrides: JsonObject = {}
            for given_flag, value in flags.given(newer.options(type(group))):
                if given_flag.value.names_files and newer.directory != self.directory:
                    # The copy keeps the old directory, so relative paths must be made absolute.
                    paths = tuple(os.path.abspath(newer.path(name)) for name in flags.paths(value))
                    value = paths if given_flag.value.repeated else paths[0]
                overrides[given_flag.name] = value
            groups.append(replace(group, **overrides, given_names=frozenset(overrides)))
        return replace(self, groups=tuple(groups))

    def to_json(self) -> JsonObject:
        """Return the directory and the flags that differ from their defaults.

        Leaving out the defaults lets an older gpushard read any worker that uses no newer flag.
        """
        values = {changed.name: value for changed, value in flags.changed(*self.groups)}
        return {"directory": self.directory, **values}

    @classmethod
    def from_json(cls, saved: JsonObject, groups: Iterable[type[Options]]) -> "WorkerSpec":
        """Rebuild a saved worker. Raise UsageError if it has a flag that no group declares."""
        options = tuple(flags.build(group, saved) for group in groups)
        known_keys = {"directory"}
        for group in options:
            known_keys.update(declared.name for declared in flags.declared(type(group)))
        if unknown := sorted(saved.keys() - known_keys):
            raise UsageError(
                "The job's worker was set up by a newer gpushard and has unknown options "
                f"({', '.join(unknown)}). Upgrade gpushard to use this job."
            )
        return cls(saved["directory"], options)
