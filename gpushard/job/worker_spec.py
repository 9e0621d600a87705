"""What a worker is to run, as plain data that a job folder can hold."""

import os
import re
import shlex
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from gpushard.base.errors import UsageError

# ${input} is a shell's. Those after `worker` are for tiles, and pass through for other inputs.
PLACEHOLDER = re.compile(
    r"(?<!\$)\{(input|output|output_dir|shard|worker|input[1-9]|box|[xyz][01]|n[xyz])\}"
)
PRECISIONS = ("float32", "tf32", "float16", "bfloat16")
#: The flags for calling fast5 files with a deepsignal checkpoint.
EXTRACTION = (
    "corrected_group",
    "basecall_subgroup",
    "motifs",
    "mod_loc",
    "normalize_method",
    "reference",
    "positions",
    "kmer_len",
    "cent_signals_len",
)
EXPECTATIONS = ("rows", "nonempty", "any")


@dataclass(frozen=True)
class WorkerSpec:
    directory: str  # where relative paths start, and where the worker runs
    model: str | None = None
    python: str | None = None
    command: tuple[str, ...] = ()
    track: tuple[str, ...] = ()
    output_suffix: str | None = None
    output_header: int | None = None
    signature: str | None = None
    columns: str | None = None
    keep_columns: str | None = None
    precision: str | None = None
    corrected_group: str | None = None
    basecall_subgroup: str | None = None
    motifs: str | None = None
    mod_loc: int | None = None
    normalize_method: str | None = None
    reference: str | None = None
    positions: str | None = None
    kmer_len: int | None = None
    cent_signals_len: int | None = None
    # The rest say how results are made and checked, not what they are, so they may change freely.
    expect: str | None = None
    allow_nan: bool = False
    unsafe_model: bool = False
    batch_size: int | None = None

    def __post_init__(self) -> None:
        if [bool(self.model), bool(self.python), bool(self.command)].count(True) != 1:
            raise UsageError(
                "Name exactly one worker: --model PATH, --python FILE.py:NAME, or -- COMMAND."
            )
        if self.python and not all(self.python.rpartition(":")):
            raise UsageError(f"--python takes FILE.py:NAME or MODULE:NAME, not {self.python!r}.")
        if self.expect not in (None, *EXPECTATIONS):
            raise UsageError(f"--expect takes {', '.join(EXPECTATIONS)}, not {self.expect!r}.")
        if self.output_suffix and os.sep in self.output_suffix:
            raise UsageError(f"--output-suffix is like .tsv, not {self.output_suffix!r}.")
        if not self.command and (self.output_suffix or self.output_header):
            raise UsageError("--output-suffix and --output-header apply only to a command.")
        if not self.model and (self.signature or self.columns or self.keep_columns):
            raise UsageError("--signature, --columns and --keep-columns apply only to --model.")
        if self.precision not in (None, *PRECISIONS):
            raise UsageError(f"--precision takes {', '.join(PRECISIONS)}, not {self.precision!r}.")
        if self.normalize_method not in (None, "mad", "zscore"):
            raise UsageError(
                f"--normalize-method takes mad or zscore, not {self.normalize_method!r}."
            )
        if not self.model and (self.precision or self.extraction):
            raise UsageError("--precision and the flags for fast5 files apply only to --model.")
        if {"output", "output_dir"} <= self.placeholders:
            raise UsageError("A command can have {output} or {output_dir}, not both.")

    @property
    def extraction(self) -> dict[str, Any]:
        """Those of its flags that were given."""
        values = {f"--{name.replace('_', '-')}": getattr(self, name) for name in EXTRACTION}
        return {flag: value for flag, value in values.items() if value is not None}

    @property
    def placeholders(self) -> set[str]:
        return {name for word in self.command for name in PLACEHOLDER.findall(word)}

    @property
    def looked_up(self) -> str | None:
        """The part of its identity that is found through PATH or Python's path, if any is."""
        target = (self.python or "").rpartition(":")[0]
        if self.python:
            return None if names_file(target) else "the script"
        return self.command[0] if self.command and os.sep not in self.command[0] else None

    @property
    def gathers(self) -> bool:
        """Whether the output is a folder."""
        return "output_dir" in self.placeholders

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "WorkerSpec":
        known = {field.name for field in fields(cls)}
        if unknown := sorted(saved.keys() - known):
            raise UsageError(
                f"The job's worker was set up by a newer gpushard ({', '.join(unknown)}). Upgrade."
            )
        values: dict[str, Any] = {
            key: tuple(value) if isinstance(value, list) else value for key, value in saved.items()
        }
        return cls(**values)

    def path(self, name: str) -> Path:
        return Path(self.directory, name)

    @property
    def flags(self) -> dict[str, Any]:
        """As arguments of `run`, with the command last."""
        flags = {name: value for name, value in vars(self).items() if name != "directory"}
        flags["command"] = flags.pop("command")
        return flags

    def __str__(self) -> str:
        if self.model:
            return shlex.join(["--model", self.model])
        if self.python:
            return shlex.join(["--python", self.python])
        return shlex.join(["--", *self.command])


def names_file(target: str) -> bool:
    """Whether --python's FILE.py or MODULE is the former."""
    return target.endswith(".py") or os.sep in target
