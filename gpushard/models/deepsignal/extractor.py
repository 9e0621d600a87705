"""The engine of `extract`, which turns fast5 files into deepsignal's feature rows."""

from gpushard.base import UsageError
from gpushard.interfaces.batch import Batch
from gpushard.interfaces.engine import Engine, EngineFactory, TextResults
from gpushard.interfaces.record_kinds import Files
from gpushard.interfaces.source import Source
from gpushard.job import WorkerSpec
from gpushard.models.deepsignal import feature_text, rows, settings
from gpushard.models.deepsignal.options import ReadOptions
from gpushard.models.deepsignal.read_feed import ReadFeed
from gpushard.models.deepsignal.rows import SiteArrays
from gpushard.models.deepsignal.site_engine import SiteEngine


def load(worker: WorkerSpec) -> EngineFactory:
    """Read the files that the worker's flags name, and return a maker of engines."""
    shape = rows.requested_shape(worker.options(ReadOptions), rows.DEFAULT_SHAPE)
    read_settings = settings.for_extracting(worker, shape)

    def make_engine(source: Source) -> Engine:
        if not isinstance(source, Files):
            raise UsageError(
                f"`extract` needs fast5 files or folders of them, and {source.plan.paths[0]} is "
                "not a re-squiggled read."
            )
        extractor = Extractor(ReadFeed(source, read_settings, feature_text.to_rows))
        if read_settings.label is None:
            extractor.note = "Each site gets its label from --positions."
        else:
            extractor.note = f"Every site gets the label {read_settings.label}."
        return extractor

    return make_engine


class Extractor(SiteEngine):
    """An engine whose feed does all of the work."""

    default_batch_size = 1024

    def compute(self, batch: Batch[SiteArrays], size: int) -> TextResults:
        return TextResults(b"".join(batch.data["row"]), batch.count)
