"""The base class of every input kind."""

from gpushard.interfaces.sampling import Sampler
from gpushard.interfaces.staging import Stager
from gpushard.job import inputs


class Source(Stager, Sampler):
    """Reads, stages and samples the shards of one plan, and notices when its inputs change.

    A model never asks for its class. It calls `as_columns`, or asks which protocol of
    `record_kinds` the source meets.
    """

    default_expect = "rows"

    def dataset_of(self, index: int) -> tuple["Source", int]:
        """The source that reads a shard, and the number that its first shard has in this one."""
        return self, 0

    def new_files(self) -> list[str]:
        """The files that have come into an input folder since the split."""
        return []

    def check_listed_files(self) -> None:
        """Refuse the files of an input folder that were edited since the split."""
        return

    def is_outdated(self) -> bool:
        """Whether something has changed that the inputs' fingerprints do not show."""
        return False

    def check_untouched(self, index: int) -> None:
        inputs.check_untouched(self.job, self.plan.inputs[self.plan.shards[index].input])
