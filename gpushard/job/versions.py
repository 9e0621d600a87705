"""The versions of the job folder's format, and which of them a plan or receipt needs.

A job has the lowest version that can express it, so that an older gpushard can still read it. An
older gpushard refuses a job whose version is higher than its own. docs/job-folder.md has the table.
"""

from collections.abc import Collection

from gpushard.job.plan_details import (
    PackedDetails,
    PairDetails,
    PlanDetails,
    SampleDetails,
    TableDetails,
    TileDetails,
)
from gpushard.job.result_details import ResultDetails, ResultKind, TileResultDetails

NEWEST = 5
#: The version that a worker needs if it was given as an object.
FUNCTIONS = 3
#: The version that a job needs once it has a second plan, or samples.
PLAN_VERSIONS = 4

_VERSION_1_RESULTS = ("text", "bytes", "arrays", "tile", "folder", "hdf5", "npy")
_VERSION_1_AXES = {"", "YX", "YXC", "ZYX", "ZYXC"}
_OPTION_VERSIONS = {
    "keep_blank_lines": 2,
    "axes": 4,
    "normalize": 4,
    "pad": 4,
    "series": 5,
    "channels": 5,
}


def of_plan(details: PlanDetails, options: Collection[str], *, has_empty_shard: bool) -> int:
    """Return the version that a plan needs. `options` has the names of the flags of its split."""
    if has_empty_shard:
        return 5
    if isinstance(details, TableDetails) and details.schema:
        return 5
    if isinstance(details, SampleDetails) and details.allow_empty:
        return 5
    version = 1
    if isinstance(details, TableDetails | PackedDetails):
        version = 2
    if isinstance(details, PairDetails | SampleDetails):
        version = 4
    if isinstance(details, TileDetails) and not _VERSION_1_AXES.issuperset(details.axes):
        version = 4
    return max([version, *(_OPTION_VERSIONS.get(name, 1) for name in options)])


def of_result(kind: str, details: ResultDetails, *, is_span: bool, has_skips: bool) -> int:
    """Return the version that a receipt needs."""
    if kind == ResultKind.ARROW:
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
