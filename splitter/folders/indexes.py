"""The index files that tools expect to find beside a data file."""

import os

#: For each suffix of a data file, those that its index may add.
_ADDED = {
    ".bam": (".bai", ".csi"),
    ".cram": (".crai",),
    ".bcf": (".csi",),
    **dict.fromkeys((".gz", ".bgz"), (".tbi", ".csi", ".fai", ".gzi")),
    **dict.fromkeys((".fa", ".fasta", ".fna", ".faa", ".fas", ".fq", ".fastq"), (".fai",)),
}
_INSTEAD = {".bam": ".bai", ".cram": ".crai"}  # as Picard names them


def of(name: str) -> list[str]:
    """The names that a file's indexes would have."""
    stem, suffix = os.path.splitext(name)
    added = [name + index for index in _ADDED.get(suffix.lower(), ())]
    return added + ([stem + _INSTEAD[suffix.lower()]] if suffix.lower() in _INSTEAD else [])


def belong_together(earlier: str, later: str) -> bool:
    """Whether one is the index of the other, or both are of one file."""
    owner = os.path.splitext(later)[0]
    return earlier in of(later) or (later in (own := of(owner)) and earlier in (owner, *own))
