"""The base class of every kind of input."""

from gpushard.interfaces.sampling import Sampler
from gpushard.interfaces.staging import Stager
from gpushard.job import inputs


class Source(Stager, Sampler):
    """The object that reads, stages and samples a plan's shards, and detects changed inputs.

    A model never tests the class of a source. Instead the model calls `as_columns`, or tests which
    protocol of `record_kinds` the source implements.
    """

    #: The default of --expect for this kind of input.
    default_expect = "rows"

    def dataset_of(self, index: int) -> tuple["Source", int]:
        """Return the source of the dataset that contains a shard, and that dataset's offset.

        The offset is the number that the dataset's first shard has in this source's plan.
        """
        return self, 0

    def new_files(self) -> list[str]:
        """Return the files that were added to an input folder after the split."""
        return []

    def check_listed_files(self) -> None:
        """Raise an error if a file in an input folder was edited after the split."""
        return

    def is_outdated(self) -> bool:
        """Return whether the input has changed in a way that its fingerprints do not show."""
        return False

    def announce(self, index: int) -> None:
        """Note that a shard will probably be read next, so that its downloads can begin."""
        return

    def release(self, index: int) -> None:
        """Remove whatever was downloaded for a shard, once the attempt at that shard has ended."""
        return

    def check_untouched(self, index: int) -> None:
        """Raise an error if a shard's input has changed since the split."""
        shard = self.plan.shards[index]
        inputs.check_untouched(self.job, self.plan.inputs[shard.input])
