"""Train CSBDeep's U-Net to denoise: by Noise2Noise on two halves, or by Noise2Void on one."""

import json
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path
from typing import Any

import h5py
import keras
import numpy as np

from gpushard.base import InputError, storage
from gpushard.formats import hdf5, npy
from gpushard.models.care import folder as care
from gpushard.models.runtimes.tensorflow import tf
from gpushard.runner.workers.feeding import pipeline
from gpushard.training import patches
from gpushard.training.folder import TrainingRun
from gpushard.training.options import TrainerSettings
from gpushard.training.patches import Patches, Region
from gpushard.training.task import Arrays

_KERNEL = 3
_MEASURED = 200  # patches, from which the mean and the deviation are taken
_VALIDATED = 1 << 21  # voxels, but no fewer than 16 patches and no more than 256


class Denoising:
    steps_per_epoch = 100
    usual_epochs = 100

    def __init__(self, training_run: TrainingRun, recipe: TrainerSettings) -> None:
        options, training = recipe.denoising, recipe.training
        assert not isinstance(training.validation, str)
        self._training_run, self._seed, self._depth = (
            training_run,
            training.seed,
            options.depth or 2,
        )
        self._patches = Patches(
            training_run.data, options.patch or 64, 1 << self._depth, training.validation
        )
        is_flat = self._patches.axes == 2
        self._filters = options.filters or (32 if is_flat else 16)
        self._batch_size = training.batch_size or (64 if is_flat else 16)
        self._mean, self._deviation = self._statistics()
        self.model = self._network()
        self.optimizer = {"class_name": "Adam", "config": {"learning_rate": 4e-4}}
        self.note = (
            f"Training by {'Noise2Noise' if self._patches.are_pairs else 'Noise2Void'}, in batches "
            f"of {self._batch_size} patches of {' x '.join(map(str, self._patches.shape))}."
        )

    def batches(self, step: int) -> Iterator[Arrays]:
        drawn = (self._batch(self._patches.trained, self._batch_size, 0, at) for at in count(step))
        return pipeline.ahead(drawn, ThreadPoolExecutor(1))

    def validation(self) -> Iterator[Arrays]:
        regions, size = self._patches.held_out, self._batch_size
        total = int(np.clip(_VALIDATED // np.prod(self._patches.shape), 16, 256)) if regions else 0
        return (self._batch(regions, min(size, total - at), 1, at) for at in range(0, total, size))

    def losses(self, arrays: Arrays, *, training: bool) -> Any:
        noisy, target, *mask = arrays
        errors = tf.square(self.model(noisy, training=training) - target)
        axes = list(range(1, errors.shape.rank))
        if not mask:
            return tf.reduce_mean(errors, axes)
        return tf.reduce_sum(errors * mask[0], axes) / tf.reduce_sum(mask[0], axes)

    def check_untouched(self) -> None:
        for source in self._patches.sources:
            source.check_untouched(0)

    def export(self, path: Path) -> None:
        """A folder as cryoCARE's archive has it, and beside it a patch for the preview."""
        path.mkdir()
        channels = self._patches.channels
        config = {
            "n_dim": self._patches.axes,
            "axes": "ZYXC"[-self._patches.axes - 1 :],
            "n_channel_in": channels,
            "n_channel_out": channels,
            "probabilistic": False,
            "unet_residual": self._patches.are_pairs,
            "unet_n_depth": self._depth,
            "unet_kern_size": _KERNEL,
            "unet_n_first": self._filters,
            "unet_last_activation": "linear",
            "train_loss": "mse",
        }
        (path / care.CONFIG).write_text(json.dumps(config))
        norm = {"mean": self._mean.squeeze().tolist(), "std": self._deviation.squeeze().tolist()}
        (path / care.NORM).write_text(json.dumps(norm))
        with hdf5.create(path / "weights_best.h5") as file:
            self._write_weights(file)
        noisy = self._batch(self._patches.held_out or self._patches.trained, 1, 2, 0)[1]
        storage.remove(self._training_run.patch)
        npy.save(self._training_run.patch, np.concatenate([noisy, self.model(noisy)]))

    def _batch(self, regions: list[Region], size: int, *key: int) -> Arrays:
        rng = np.random.default_rng([self._seed, *key])
        drawn = (self._patches.drawn(regions, size, rng) - self._mean) / self._deviation
        if self._patches.are_pairs:
            return [drawn[:, 0], drawn[:, 1]]
        changed, mask = patches.masked(drawn[:, 0], rng)
        return [changed, drawn[:, 0], mask]

    def _statistics(self) -> tuple[Any, Any]:
        """Of each channel."""
        rng, found = np.random.default_rng([self._seed, 3, 0]), []
        for _ in range(_MEASURED):
            values = self._patches.drawn(self._patches.trained, 1, rng).reshape(
                -1, self._patches.channels
            )
            found.append([values.mean(0, np.float64), values.var(0, np.float64)])
        means, variances = np.array(found).swapaxes(0, 1)
        deviation = np.sqrt(variances.mean(0) + means.var(0))
        if not deviation.all():
            raise InputError(
                "A channel has the same value throughout, so there is nothing to learn."
            )
        return means.mean(0).astype(np.float32), deviation.astype(np.float32)

    def _network(self) -> Any:
        """Noise2Void's is not residual, or it would hand on the noise of each voxel."""
        kinds = ("Conv", "MaxPooling", "UpSampling")
        conv, pool, enlarge = (
            getattr(keras.layers, f"{kind}{self._patches.axes}D") for kind in kinds
        )

        def block(maps: Any, name: str, *levels: int) -> Any:
            for number, level in zip((0, 1 if name.startswith("down") else 2), levels, strict=True):
                filters = self._filters << max(0, level)
                maps = conv(
                    filters, _KERNEL, padding="same", activation="relu", name=f"{name}_{number}"
                )(maps)
            return maps

        maps = image = keras.Input((None,) * self._patches.axes + (self._patches.channels,))
        kept = []
        for level in range(self._depth):
            kept.append(block(maps, f"down_level_{level}_no", level, level))
            maps = pool(2)(kept[-1])
        maps = block(maps, "middle", self._depth, self._depth - 1)
        for level in reversed(range(self._depth)):
            maps = keras.layers.Concatenate()([enlarge(2)(maps), kept[level]])
            maps = block(maps, f"up_level_{level}_no", level, level - 1)
        maps = conv(self._patches.channels, 1, name="head")(maps)
        return keras.Model(image, maps + image if self._patches.are_pairs else maps)

    def _write_weights(self, file: h5py.File) -> None:
        """In Keras's old layout, which is the one that CSBDeep reads."""
        layers = [layer for layer in self.model.layers if layer.weights]
        file.attrs.update({"backend": "tensorflow", "keras_version": keras.__version__})
        file.attrs["layer_names"] = [layer.name for layer in layers]
        for layer in layers:
            group, names = (
                file.create_group(layer.name),
                [f"{layer.name}/{n}" for n in ("kernel", "bias")],
            )
            group.attrs["weight_names"] = names
            for name, weights in zip(names, layer.get_weights(), strict=True):
                group[name] = weights
