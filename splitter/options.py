"""How the user asked for the input to be cut."""

import math
import re
from dataclasses import dataclass

from gpushard.base.errors import UsageError

MAX_SHARDS = 1_000_000
_UNITS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}


@dataclass(frozen=True)
class SplitOptions:
    shards: int | None = None
    shard_size: int | None = None
    group_by: str | None = None
    header: bool | None = None
    format: str | None = None
    dataset: tuple[str, ...] | None = None
    glob: tuple[str, ...] | None = None
    tile: tuple[int, ...] | None = None
    halo: tuple[int, ...] | None = None
    align: tuple[int, ...] | None = None
    inner: tuple[str | None, ...] | None = None  # for each input, the /path of file.h5:/path
    exclude: tuple[str, ...] = ()  # from a folder's scan; it does not make a split different

    def __post_init__(self) -> None:
        if self.shards and self.shard_size:
            raise UsageError("Give --shards or --shard-size, not both.")
        if (self.halo or self.align) and not self.tile:
            raise UsageError("--halo and --align apply to tiles, so they need --tile.")

    def given(self) -> dict[str, object]:
        return {
            name: list(value) if isinstance(value, tuple) else value
            for name, value in vars(self).items()
            if value is not None and name != "exclude"
        }

    def allow_only(self, what: str, *names: str) -> None:
        for name in self.given().keys() - {"shards", "shard_size", *names}:
            raise UsageError(f"--{name.replace('_', '-')} does not apply to {what}.")

    def shard_count(self, total_bytes: int) -> int:
        """By default 16, then one for each 64 MB up to 400, then one for each 4 GB."""
        if self.shards:
            wanted = self.shards
        elif self.shard_size:
            wanted = math.ceil(total_bytes / self.shard_size)
        else:
            wanted = max(16, min(400, total_bytes // 64_000_000), total_bytes // 4_000_000_000)
        if wanted > MAX_SHARDS:
            raise UsageError(
                f"That makes {wanted:,} shards, and the limit is {MAX_SHARDS:,}. "
                "Lower --shards or raise --shard-size."
            )
        return max(1, wanted)


def parse_size(text: str | int) -> int:
    """Bytes in a size such as 512MB (powers of 1000) or 2GiB (powers of 1024)."""
    found = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?))?b?\s*", str(text).lower())
    size = 0
    if found:
        size = int(float(found[1]) * (1024 if found[3] else 1000) ** _UNITS[found[2] or ""])
    if size < 1:
        raise UsageError(f"--shard-size takes a size such as 512MB or 2GiB, not {text!r}.")
    return size


def parse_lengths(name: str, text: str | None, least: int) -> tuple[int, ...] | None:
    if text is None:
        return None
    words = re.split(r"\s*[,x]\s*", text.strip())
    if not all(re.fullmatch(r"[0-9]{1,9}", word) and int(word) >= least for word in words):
        raise UsageError(
            f"--{name} takes one whole number from {least}, or one for each axis as in 64,256,256; "
            f"not {text!r}."
        )
    return tuple(map(int, words))


def apportion(total: int, weights: list[int]) -> list[int]:
    """Share `total` shards among inputs by weight, giving each at least one."""
    spare, whole = max(0, total - len(weights)), sum(weights) or 1
    counts, passed = [], 0
    for weight in weights:
        counts.append(1 + spare * (passed + weight) // whole - spare * passed // whole)
        passed += weight
    return counts
