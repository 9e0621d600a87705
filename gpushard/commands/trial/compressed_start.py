"""Let a trial plan only the start of a large compressed input.

`split` would decompress all of the input, which takes too long for a trial.
"""

import os
from dataclasses import replace

from gpushard.base import UsageError, reading
from gpushard.commands.options import RunRequest
from gpushard.formats import format_table
from gpushard.job import Job, Plan, Shard
from gpushard.splitter import input_names
from gpushard.splitter.input_names import NamedInput

_START_BYTES = 1 << 27  # of decompressed text
_BLOCK_BYTES = 1 << 20
_SHARDS = 16


def shorten(job: Job, request: RunRequest) -> tuple[RunRequest, int | None]:
    """If the inputs are large and compressed, replace them by the start of the largest input.

    Return the new request, and an estimate of the decompressed size of all inputs. Return
    `(request, None)` if the inputs are small, uncompressed or remote, or with --each or --paired.
    """
    inputs = input_names.resolve_inputs(request.paths.named) if request.paths.named else []
    if any(named.kind == "pipe" for named in inputs):
        raise UsageError(
            "A trial would consume the data in the pipe. Split it first, and then run the trial "
            "without -i."
        )
    if input_names.any_remote(inputs):
        return request, None
    are_compressed = [_is_compressed(named) for named in inputs]
    compressed_bytes = sum(os.path.getsize(named.path) for named in inputs)
    if request.splitting.each or request.splitting.paired:
        return request, None
    if not all(are_compressed) or compressed_bytes <= _START_BYTES // 2:
        return request, None

    path = max((named.path for named in inputs), key=os.path.getsize)
    format = format_table.detect_file(path)
    assert format and format.compression
    format.require()
    has_compression_suffix = format_table.for_file_name(path.name).compression is not None
    copy = job.root / "head" / (path.stem if has_compression_suffix else path.name)
    copy.parent.mkdir()
    with reading(path), open(path, "rb") as compressed, open(copy, "wb") as plain:
        for block in format.compression().decompressed(compressed, _BLOCK_BYTES):
            plain.write(block)
            if plain.tell() >= _START_BYTES:
                break
        full_size = compressed_bytes * plain.tell() // compressed.tell()
    paths = replace(request.paths, input=(str(copy),))
    splitting = replace(request.splitting, shards=_SHARDS, shard_size=None, shard_records=None)
    return replace(request, paths=paths, splitting=splitting), full_size


def without_last_shard(plan: Plan) -> Plan:
    """Drop the last shard of the copy's plan, because the copy may end within a record."""
    if len(plan.shards) == 1:
        return plan
    return replace(plan, shards=plan.shards[:-1])


def scale_up(plan: Plan, request: RunRequest, full_size: int) -> Plan:
    """Return a plan with as many shards as the whole input would have.

    The shards have weights but no content, so the plan is good only for a forecast.
    """
    count = request.splitting.shard_count(full_size)
    shard = Shard(input=0, start=0, stop=0, weight=max(1, full_size // count))
    return replace(plan, shards=(shard,) * count, options=request.splitting.to_json())


def _is_compressed(named: NamedInput) -> bool:
    if named.kind != "file":
        return False
    format = format_table.detect_file(named.path)
    return format is not None and format.compression is not None
