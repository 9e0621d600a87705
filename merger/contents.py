"""Digests of what an output is made from, by which one that is up to date is recognised."""

from collections.abc import Sequence
from dataclasses import asdict

from gpushard.base import storage
from gpushard.job import Generation, Identity, Job, Receipt, generations
from gpushard.merger.options import MergeOptions

#: It is raised whenever merging is corrected, so that an earlier output is made again.
_RULES = 3


def digest(
    job: Job, generation: Generation, receipts: Sequence[Receipt], options: MergeOptions
) -> str:
    """Equal bytes can stand for other types, and an output may record its worker. So both count."""
    return _digest(job, receipts, options, _RULES, generation.identity)


def of_any_release(job: Job, receipts: Sequence[Receipt], options: MergeOptions) -> set[str]:
    """Return the digests of every output that may have been made from these very results."""
    earlier = {_digest(job, receipts, options, rules, None) for rules in range(1, _RULES)}
    identities = generations.identities(job)
    return earlier | {_digest(job, receipts, options, _RULES, one) for one in identities}


def _digest(
    job: Job,
    receipts: Sequence[Receipt],
    options: MergeOptions,
    rules: int,
    identity: Identity | None,
) -> str:
    parts: list[object] = [(receipt.checksum, receipt.header_bytes) for receipt in receipts]
    parts += options.method
    parts += [(receipt.shard, skip[0]) for receipt in receipts for skip in receipt.skipped]
    if rules > 1:
        parts.append(rules)
    if job.plan_version > 0:
        parts.append(["edition", job.plan_version])
    if identity:
        parts.append(asdict(identity))
        parts += [(receipt.kind, receipt.details.to_json()) for receipt in receipts]
    return storage.digest(parts)
