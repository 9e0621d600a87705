"""The engine that applies a deepsignal checkpoint to a job's feature rows or fast5 reads."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from gpushard.base import UsageError, flags
from gpushard.formats import call_tables
from gpushard.interfaces.batch import Batch
from gpushard.interfaces.engine import (
    BatchResults,
    Engine,
    EngineFactory,
    TableResults,
    check_no_nan,
)
from gpushard.interfaces.record_kinds import Files, Rows, first_rows
from gpushard.interfaces.source import Source
from gpushard.job import WorkerSpec
from gpushard.job.result_details import TableForm
from gpushard.models.deepsignal import folded, rows, shapes
from gpushard.models.deepsignal.feature_feed import FeatureFeed
from gpushard.models.deepsignal.network import CompiledNetwork, Pending
from gpushard.models.deepsignal.options import ReadOptions
from gpushard.models.deepsignal.rows import Shape, SiteArrays
from gpushard.models.deepsignal.site_engine import SiteEngine, SiteFeed
from gpushard.models.files import ModelFiles
from gpushard.models.options import ColumnOptions, ModelOptions, RuntimeOptions
from gpushard.models.runtimes import has_gpu, runtime_table
from gpushard.models.runtimes.runtime_table import Runtime

if TYPE_CHECKING:
    from gpushard.models.deepsignal.extraction import Settings

#: The ways to name the label with --keep-columns. It is the twelfth column of a feature row.
_LABEL_NAMES = {"label", "12"}
_GPU_BATCH_SIZE = 1024
_CPU_BATCH_SIZE = 256


def load(model: ModelFiles, worker: WorkerSpec) -> EngineFactory:
    """Load a deepsignal checkpoint, or a folded model."""
    return _LoadedModel(model, worker).make_engine


class _LoadedModel:
    """The weights, and the state that the engines of all datasets share.

    The runtime is started only after the first feed has been made, so that an unsuitable input is
    reported without that delay.
    """

    def __init__(self, model: ModelFiles, worker: WorkerSpec) -> None:
        self._model = model
        self._worker = worker
        self._keeps_label = _keeps_label(worker.options(ColumnOptions))
        self._folding_note = ""
        is_folded = model.files == [model.path]  # A checkpoint has several files.
        if is_folded:
            self._weights = folded.load(model.path)
        else:
            assert worker.job
            self._weights, folded_path = folded.load_or_fold(model.path, worker.job)
            self._folding_note = f" The folded model is {folded_path}."
        self._read_settings: Settings | None = None
        self._runtime: Runtime | None = None
        self._networks: dict[Shape, CompiledNetwork] = {}

    def make_engine(self, source: Source) -> Engine:
        """Return an engine for one dataset."""
        if isinstance(source, Files):
            feed, shape = self._feed_from_reads(source)
        elif isinstance(source, Rows):
            feed, shape = self._feed_from_features(source)
        else:
            raise UsageError(
                "A deepsignal checkpoint needs a feature file, or a folder of fast5 files."
            )
        runtime_name = self._worker.options(RuntimeOptions).runtime
        precision = self._worker.options(ModelOptions).precision or "float32"
        if self._runtime is None:
            self._runtime = runtime_table.choose(runtime_name, precision)
        if shape not in self._networks:
            self._networks[shape] = CompiledNetwork(self._weights, shape, self._runtime, precision)
        caller = Caller(
            self._networks[shape],
            feed,
            allow_nan=self._worker.common.allow_nan,
            keeps_label=self._keeps_label,
        )
        caller.note = f"Computing with {self._runtime.title}, in {precision}.{self._folding_note}"
        if not runtime_name and not has_gpu() and not runtime_table.ONNX.is_installed():
            caller.note += " On the CPU, gpushard's `onnx` extra would be faster."
        return caller

    def _feed_from_reads(self, source: Files) -> tuple[SiteFeed, Shape]:
        # These modules import h5py, which a job on a feature file does not need.
        from gpushard.models.deepsignal import extraction, read_feed, settings
        from gpushard.models.deepsignal.positions import LabelUse

        options = self._worker.options(ReadOptions)
        if self._keeps_label and not options.positions:
            raise UsageError(
                "Reads have no labels, so --keep-columns needs a --positions file that has a label "
                "as the fourth field of each line."
            )
        default = shapes.from_name(self._weights.checkpoint) or rows.DEFAULT_SHAPE
        shape = rows.requested_shape(options, default)
        if self._read_settings is None:
            label_use = LabelUse.REQUIRED if self._keeps_label else LabelUse.IGNORED
            self._read_settings = settings.build_settings(self._worker, shape, label_use)
        feed = read_feed.ReadFeed(source, self._read_settings, extraction.to_arrays)
        shapes.check(
            self._model,
            self._weights.variant,
            self._weights.checkpoint,
            shape,
            "--kmer-len and --cent-signals-len",
        )
        return feed, shape

    def _feed_from_features(self, source: Rows) -> tuple[SiteFeed, Shape]:
        read_flags = [flag.spelled for flag, _ in flags.changed(self._worker.options(ReadOptions))]
        if read_flags:
            raise UsageError(f"{', '.join(read_flags)} applies to fast5 files, not to features.")
        _, first_batch = first_rows(source, 1)
        place = first_batch.locate(0)
        shape = rows.detect_shape(first_batch.data[0], place)
        feed = FeatureFeed(
            source, shape, allow_nan=self._worker.common.allow_nan, with_labels=self._keeps_label
        )
        shapes.check(self._model, self._weights.variant, self._weights.checkpoint, shape, place)
        return feed, shape


class Caller(SiteEngine):
    """The engine that turns sites into methylation calls."""

    def __init__(
        self,
        network: Callable[..., Pending],
        feed: SiteFeed,
        *,
        allow_nan: bool,
        keeps_label: bool = False,
    ) -> None:
        """`network` is called in the same way as a `CompiledNetwork`."""
        super().__init__(feed)
        self._network = network
        self._allow_nan = allow_nan
        self._keeps_label = keeps_label
        self.default_batch_size = _GPU_BATCH_SIZE if has_gpu() else _CPU_BATCH_SIZE

    def names_records(self, batch: Batch[SiteArrays], results: BatchResults) -> bool:
        return True  # Every call names its site and its read.

    def compute(self, batch: Batch[SiteArrays], size: int) -> Pending:
        data = batch.data
        wait = self._network(data["bases"], data["events"], data["signals"], size)
        if batch.progress >= 1:
            # Normally the next batch's call waits for this batch. The shard's last batch has no
            # next batch, so wait here. Otherwise its time would not be counted as computing.
            wait()
        return wait

    def finish(self, batch: Batch[SiteArrays], computed: Pending) -> TableResults:
        probabilities = computed()
        if not self._allow_nan:
            check_no_nan(probabilities, batch)
        true_labels = batch.data["label"] if self._keeps_label else None
        table = call_tables.from_probabilities(
            batch.data["site"], batch.data["kmer"], probabilities, true_labels
        )
        return TableResults(table, TableForm.CALLS)


def _keeps_label(options: ColumnOptions) -> bool:
    """Return whether --keep-columns asks for the label. Reject any other choice of columns."""
    if options.columns:
        raise UsageError("A deepsignal model takes whole feature rows, so leave out --columns.")
    if not options.keep_columns:
        return False
    if not _LABEL_NAMES.issuperset(name.strip() for name in options.keep_columns.split(",")):
        raise UsageError(
            "With a deepsignal model, --keep-columns takes only label, not "
            f"{options.keep_columns}. Every call has the site, the read and the k-mer already."
        )
    return True
