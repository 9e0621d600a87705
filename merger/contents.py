"""Digests of everything that an output is made from. They show whether an output is up to date."""

from collections.abc import Sequence
from dataclasses import asdict

from gpushard.base import storage
from gpushard.job import Generation, Identity, Job, Receipt, generations
from gpushard.merger.options import MergeOptions

#: Increase this whenever merging is corrected, so that existing outputs are made again.
_RULES_VERSION = 3


def digest(
    job: Job, generation: Generation, receipts: Sequence[Receipt], options: MergeOptions
) -> str:
    """Return the digest of the output that this release would make from these results.

    The digest covers the results' kinds and details, because equal bytes can stand for different
    types. It also covers the worker's identity, because some outputs record that identity.
    """
    return _digest(job, receipts, options, _RULES_VERSION, generation.identity)


def possible_digests(job: Job, receipts: Sequence[Receipt], options: MergeOptions) -> set[str]:
    """Return each digest that these results may have had, under any release or generation."""
    digests = {
        _digest(job, receipts, options, version, None) for version in range(1, _RULES_VERSION)
    }
    for identity in generations.identities(job):
        digests.add(_digest(job, receipts, options, _RULES_VERSION, identity))
    return digests


def _digest(
    job: Job,
    receipts: Sequence[Receipt],
    options: MergeOptions,
    rules_version: int,
    identity: Identity | None,
) -> str:
    """Compute a digest. Parts are added only where they apply, so that old digests stay valid."""
    parts: list[object] = [(receipt.checksum, receipt.header_bytes) for receipt in receipts]
    parts += options.output_settings
    for receipt in receipts:
        parts += [(receipt.shard, position) for position, *_ in receipt.skipped]
    if rules_version > 1:
        parts.append(rules_version)
    if job.plan_version > 0:
        parts.append(["edition", job.plan_version])
    if identity:
        parts.append(asdict(identity))
        parts += [(receipt.kind, receipt.details.to_json()) for receipt in receipts]
    return storage.digest(parts)
