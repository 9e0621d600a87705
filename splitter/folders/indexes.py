"""The index files that tools expect to find beside a data file, such as a.bam.bai for a.bam."""

import os

#: For each suffix of a data file, the suffixes that an index appends to the file's name.
_APPENDED_SUFFIXES = {
    ".bam": (".bai", ".csi"),
    ".cram": (".crai",),
    ".bcf": (".csi",),
    **dict.fromkeys((".gz", ".bgz"), (".tbi", ".csi", ".fai", ".gzi")),
    **dict.fromkeys((".fa", ".fasta", ".fna", ".faa", ".fas", ".fq", ".fastq"), (".fai",)),
}
#: Picard replaces the suffix instead, so that the index of a.bam is a.bai.
_REPLACING_SUFFIXES = {".bam": ".bai", ".cram": ".crai"}


def index_names(name: str) -> list[str]:
    """Return the names that a data file's indexes could have. `name` may also be a path."""
    stem, suffix = os.path.splitext(name)
    suffix = suffix.lower()
    names = [name + index_suffix for index_suffix in _APPENDED_SUFFIXES.get(suffix, ())]
    if suffix in _REPLACING_SUFFIXES:
        names.append(stem + _REPLACING_SUFFIXES[suffix])
    return names


def belong_together(earlier: str, later: str) -> bool:
    """Return whether two files are a data file and its index, or two indexes of one data file."""
    if earlier in index_names(later):
        return True
    data_file, _ = os.path.splitext(later)
    indexes = index_names(data_file)
    return later in indexes and (earlier == data_file or earlier in indexes)
