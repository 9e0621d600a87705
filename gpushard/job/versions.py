"""The versions of the job folder's format, and the version that each plan or receipt needs.

A job is saved with the lowest version that supports the features it uses, so that older releases of
gpushard can read as many jobs as possible. A release rejects any job with a version above its own
`NEWEST`. docs/job-folder.md lists what each version adds.
"""

from collections.abc import Collection

from gpushard.job.plan_details import (
    FolderDetails,
    PackedDetails,
    PairDetails,
    PlanDetails,
    SampleDetails,
    TableDetails,
    TarDetails,
    TileDetails,
)
from gpushard.job.result_details import ResultDetails, ResultKind, TileResultDetails

#: The highest version that this release can read.
NEWEST = 5
#: The version that a job needs if its worker was given as a Python object.
FUNCTIONS = 3
#: The version that a job needs once it has samples or a second plan.
PLAN_VERSIONS = 4
#: The version that a plan needs if an input is named by URL.
REMOTE_INPUTS = 5
#: The version that a receipt needs if it has the time spent waiting for preparers.
PREPARERS = 5

_VERSION_1_RESULTS = ("text", "bytes", "arrays", "tile", "folder", "hdf5", "npy")
_VERSION_5_TABLES = ("arrow", "arrows")
_VERSION_1_AXES = {"", "YX", "YXC", "ZYX", "ZYXC"}
#: The flags of `split` that need a version above 1.
_OPTION_VERSIONS = {
    "keep_blank_lines": 2,
    "axes": 4,
    "normalize": 4,
    "pad": 4,
    "series": 5,
    "channels": 5,
    "from_sheet": 5,
    "row": 5,
    "limit": 5,
}


def needed_by_plan(details: PlanDetails, options: Collection[str], *, has_empty_shard: bool) -> int:
    """Return the version that a plan needs. `options` names the flags that `split` was given."""
    if has_empty_shard:
        return 5
    if isinstance(details, TarDetails):
        return 5
    if isinstance(details, FolderDetails) and "group_by" in options:
        return 5
    if isinstance(details, TableDetails) and (
        details.schema or details.format in _VERSION_5_TABLES
    ):
        return 5
    if isinstance(details, PairDetails):
        halves = (half.details for half in details.halves)
        return max(4, *(needed_by_plan(half, options, has_empty_shard=False) for half in halves))
    if isinstance(details, SampleDetails) and details.allow_empty:
        return 5
    version = 1
    if isinstance(details, TableDetails | PackedDetails):
        version = 2
    if isinstance(details, SampleDetails):
        version = 4
    if isinstance(details, TileDetails) and not _VERSION_1_AXES.issuperset(details.axes):
        version = 4
    for name in options:
        version = max(version, _OPTION_VERSIONS.get(name, 1))
    return version


def needed_by_result(kind: str, details: ResultDetails, *, is_span: bool, has_skips: bool) -> int:
    """Return the version that a receipt needs. `is_span` is True if it covers several shards."""
    if kind == ResultKind.ARROW or kind in _VERSION_5_TABLES:
        return 5
    if kind == ResultKind.RECORDS:
        return 4
    if isinstance(details, TileResultDetails) and details.scale:
        return 4
    if is_span or has_skips:
        return 3
    if details.to_json() or kind not in _VERSION_1_RESULTS:
        return 2
    return 1
