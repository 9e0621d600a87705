"""Plan only the start of a large compressed input, which `split` would read to its end."""

import os
from dataclasses import replace
from pathlib import Path

from gpushard.base import UsageError, reading
from gpushard.commands.options import RunRequest
from gpushard.formats import format_table
from gpushard.job import Job, Plan, Shard
from gpushard.splitter import input_names

_HEAD_BYTES = 1 << 27
_SHARDS = 16


def shortened(job: Job, request: RunRequest) -> tuple[RunRequest, int | None]:
    """The request with a plain copy of that start as its input, and the text's likely full size."""
    found = input_names.locate(request.places.input) if request.places.input else []
    if any(named.kind == "pipe" for named in found):
        raise UsageError("A trial would use the pipe up. Split it first, and name no input here.")
    kinds = [format_table.of_file(named.path) if named.kind == "file" else None for named in found]
    stored = sum(os.path.getsize(named.path) for named in found)
    is_one = not (request.splitting.each or request.splitting.paired)
    if not (is_one and all(one and one.compression for one in kinds) and stored > _HEAD_BYTES // 2):
        return request, None
    path, format = max(zip((named.path for named in found), kinds, strict=True), key=_size)
    assert format and format.compression
    format.require()
    is_named = format_table.for_name(path.name).compression
    head = job.root / "head" / (path.stem if is_named else path.name)
    head.parent.mkdir()
    with reading(path), open(path, "rb") as packed, open(head, "wb") as plain:
        for block in format.compression().decompressed(packed, 1 << 20):
            if plain.write(block) and plain.tell() >= _HEAD_BYTES:
                break
        total = stored * plain.tell() // packed.tell()
    places = replace(request.places, input=(str(head),))
    splitting = replace(request.splitting, shards=_SHARDS, shard_size=None, shard_records=None)
    return replace(request, places=places, splitting=splitting), total


def sound(plan: Plan) -> Plan:
    """The plan of such a copy without its last shard, which may end within a record."""
    return replace(plan, shards=plan.shards[:-1] or plan.shards)


def widened(plan: Plan, request: RunRequest, total: int) -> Plan:
    """As many shards as the whole text would have. They are only for a forecast."""
    number = request.splitting.shard_count(total)
    shards = (Shard(0, 0, 0, max(1, total // number)),) * number
    return replace(plan, shards=shards, options=request.splitting.given())


def _size(pair: tuple[Path, object]) -> int:
    return pair[0].stat().st_size
