"""Train CSBDeep's U-Net to denoise volumes.

The method is Noise2Noise if each volume comes as two noisy halves, and otherwise Noise2Void.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path

import h5py
import keras
import numpy as np

from gpushard.base import InputError, storage
from gpushard.formats import hdf5, npy
from gpushard.models.care import folder as care
from gpushard.models.runtimes.tensorflow import tf
from gpushard.runner.workers.feeding import pipeline
from gpushard.training import patches, precision
from gpushard.training.folder import TrainingRun
from gpushard.training.options import TrainerSettings
from gpushard.training.patches import PatchSampler, Region
from gpushard.training.task import Arrays, DevicePart, Evaluation

_KERNEL_SIZE = 3
_DEFAULT_DEPTH = 2
_DEFAULT_PATCH_SIDE = 64
# These two defaults depend on the number of spatial axes.
_DEFAULT_FILTERS_2D = 32
_DEFAULT_FILTERS_3D = 16
_DEFAULT_BATCH_SIZE_2D = 64
_DEFAULT_BATCH_SIZE_3D = 16
_LEARNING_RATE = 4e-4
#: The number of patches from which the mean and the standard deviation are estimated.
_STATISTICS_PATCHES = 200
#: Validation uses about this many voxels, subject to the limits on the number of patches below.
_VALIDATION_VOXELS = 1 << 21
_MIN_VALIDATION_PATCHES = 16
_MAX_VALIDATION_PATCHES = 256
# Each purpose has a stream of random numbers of its own. The stream's number is part of the seed.
_TRAINING_STREAM = 0
_VALIDATION_STREAM = 1
_PREVIEW_STREAM = 2
_STATISTICS_STREAM = 3


class Denoising:
    """The `Task` for --denoise."""

    steps_per_epoch = 100
    default_epochs = 100
    warnings: Sequence[str] = ()

    def __init__(self, training_run: TrainingRun, settings: TrainerSettings) -> None:
        options = settings.denoising
        training = settings.training
        assert not isinstance(training.validation, str)
        self._training_run = training_run
        self._seed = training.seed
        self._depth = options.depth or _DEFAULT_DEPTH
        self._sampler = PatchSampler(
            training_run.data,
            side=options.patch or _DEFAULT_PATCH_SIDE,
            multiple=2**self._depth,  # Each level of the U-Net halves the patch.
            held_out_fraction=training.validation,
        )
        if self._sampler.ndim == 2:
            self._filters = options.filters or _DEFAULT_FILTERS_2D
            self._batch_size = training.batch_size or _DEFAULT_BATCH_SIZE_2D
        else:
            self._filters = options.filters or _DEFAULT_FILTERS_3D
            self._batch_size = training.batch_size or _DEFAULT_BATCH_SIZE_3D
        self._mean, self._deviation = self._channel_statistics()
        self.model = self._build_network()
        precision.lower(self.model, training.precision)
        rate = training.learning_rate or _LEARNING_RATE
        self.optimizer = {"class_name": "Adam", "config": {"learning_rate": rate}}
        method = "Noise2Noise" if self._sampler.has_pairs else "Noise2Void"
        patch_shape = " x ".join(map(str, self._sampler.shape))
        self.note = (
            f"Training by {method}, in batches of {self._batch_size} patches of {patch_shape}."
        )

    def batches(self, first_step: int) -> Iterator[Arrays]:
        """Return the endless training batches, which a background thread draws ahead."""
        regions = self._sampler.training_regions
        batches = (
            self._draw_batch(regions, self._batch_size, self._rng(_TRAINING_STREAM, step))
            for step in count(first_step)
        )
        return pipeline.prefetch(batches, ThreadPoolExecutor(1))

    def validation_batches(self) -> Iterator[Arrays]:
        """Yield patches from the held-out regions. Every call yields the same patches."""
        regions = self._sampler.held_out_regions
        if not regions:
            return
        ideal_total = _VALIDATION_VOXELS // np.prod(self._sampler.shape)
        total = int(np.clip(ideal_total, _MIN_VALIDATION_PATCHES, _MAX_VALIDATION_PATCHES))
        for start in range(0, total, self._batch_size):
            size = min(self._batch_size, total - start)
            yield self._draw_batch(regions, size, self._rng(_VALIDATION_STREAM, start))

    def evaluate(self, part: DevicePart, *, training: bool) -> Evaluation:
        """Return each patch's mean squared error. For Noise2Void, only masked voxels count."""
        noisy, target = part.arrays[:2]
        squared_errors = tf.square(self.model(noisy, training=training) - target)
        patch_axes = list(range(1, squared_errors.shape.rank))
        if self._sampler.has_pairs:
            return Evaluation(tf.reduce_mean(squared_errors, patch_axes))
        mask = part.arrays[2]
        masked_sums = tf.reduce_sum(squared_errors * mask, patch_axes)
        return Evaluation(masked_sums / tf.reduce_sum(mask, patch_axes))

    def check_untouched(self) -> None:
        """Raise if a volume has changed since it was planned."""
        for source in self._sampler.sources:
            source.check_untouched(0)

    def export(self, path: Path) -> None:
        """Write the model as a folder in cryoCARE's layout, and save a patch for the preview."""
        path.mkdir()
        ndim = self._sampler.ndim
        config = {
            "n_dim": ndim,
            "axes": "ZYX"[-ndim:] + "C",
            "n_channel_in": self._sampler.channels,
            "n_channel_out": self._sampler.channels,
            "probabilistic": False,
            "unet_residual": self._sampler.has_pairs,
            "unet_n_depth": self._depth,
            "unet_kern_size": _KERNEL_SIZE,
            "unet_n_first": self._filters,
            "unet_last_activation": "linear",
            "train_loss": "mse",
        }
        (path / care.CONFIG).write_text(json.dumps(config))
        norm = {"mean": self._mean.squeeze().tolist(), "std": self._deviation.squeeze().tolist()}
        (path / care.NORM).write_text(json.dumps(norm))
        with hdf5.create(path / "weights_best.h5") as file:
            self._write_weights(file)
        self._save_preview_patch()

    def _save_preview_patch(self) -> None:
        """Save one patch before and after denoising. Prefer a patch that was not trained on."""
        regions = self._sampler.held_out_regions or self._sampler.training_regions
        batch = self._draw_batch(regions, 1, self._rng(_PREVIEW_STREAM, 0))
        noisy = batch[1]  # The target is used, because Noise2Void alters the input.
        storage.remove(self._training_run.patch)
        npy.save(self._training_run.patch, np.concatenate([noisy, self.model(noisy)]))

    def _rng(self, stream: int, index: int) -> np.random.Generator:
        return np.random.default_rng([self._seed, stream, index])

    def _draw_batch(self, regions: list[Region], size: int, rng: np.random.Generator) -> Arrays:
        """Return normalised inputs and targets, followed by the mask for Noise2Void."""
        drawn = (self._sampler.draw(regions, size, rng) - self._mean) / self._deviation
        first_halves = drawn[:, 0]
        if self._sampler.has_pairs:
            second_halves = drawn[:, 1]
            return [first_halves, second_halves]
        altered, mask = patches.mask_voxels(first_halves, rng)
        return [altered, first_halves, mask]

    def _channel_statistics(self) -> tuple[np.ndarray, np.ndarray]:
        """Estimate the mean and the standard deviation of each channel."""
        rng = self._rng(_STATISTICS_STREAM, 0)
        moments = []
        for _ in range(_STATISTICS_PATCHES):
            patch = self._sampler.draw(self._sampler.training_regions, 1, rng)
            voxels = patch.reshape(-1, self._sampler.channels)
            moments.append([voxels.mean(0, np.float64), voxels.var(0, np.float64)])
        means, variances = np.array(moments).swapaxes(0, 1)
        # The total variance is the variance within patches plus the variance between them.
        deviation = np.sqrt(variances.mean(0) + means.var(0))
        if not deviation.all():
            raise InputError(
                "A channel has the same value throughout, so there is nothing to learn."
            )
        return means.mean(0).astype(np.float32), deviation.astype(np.float32)

    def _build_network(self) -> keras.Model:
        """Build the U-Net, with the layer names that CSBDeep uses.

        The network for Noise2Void is not residual, because a residual connection would copy each
        voxel's noise to the output.
        """
        ndim = self._sampler.ndim
        conv_layer = getattr(keras.layers, f"Conv{ndim}D")
        pooling_layer = getattr(keras.layers, f"MaxPooling{ndim}D")
        upsampling_layer = getattr(keras.layers, f"UpSampling{ndim}D")

        def convolve(features: keras.KerasTensor, name: str, level: int) -> keras.KerasTensor:
            filters = self._filters * 2 ** max(0, level)
            layer = conv_layer(filters, _KERNEL_SIZE, padding="same", activation="relu", name=name)
            return layer(features)

        image = keras.Input((None,) * ndim + (self._sampler.channels,))
        features = image
        skip_connections = []
        for level in range(self._depth):
            features = convolve(features, f"down_level_{level}_no_0", level)
            features = convolve(features, f"down_level_{level}_no_1", level)
            skip_connections.append(features)
            features = pooling_layer(2)(features)
        features = convolve(features, "middle_0", self._depth)
        features = convolve(features, "middle_2", self._depth - 1)
        for level in reversed(range(self._depth)):
            upsampled = upsampling_layer(2)(features)
            features = keras.layers.Concatenate()([upsampled, skip_connections[level]])
            features = convolve(features, f"up_level_{level}_no_0", level)
            features = convolve(features, f"up_level_{level}_no_2", level - 1)
        output = conv_layer(self._sampler.channels, 1, name="head")(features)
        if self._sampler.has_pairs:
            output = output + image
        return keras.Model(image, output)

    def _write_weights(self, file: h5py.File) -> None:
        """Write the weights in the old HDF5 layout of Keras, which is what CSBDeep reads."""
        layers = [layer for layer in self.model.layers if layer.weights]
        file.attrs.update({"backend": "tensorflow", "keras_version": keras.__version__})
        file.attrs["layer_names"] = [layer.name for layer in layers]
        for layer in layers:
            group = file.create_group(layer.name)
            names = [f"{layer.name}/kernel", f"{layer.name}/bias"]
            group.attrs["weight_names"] = names
            for name, weights in zip(names, layer.get_weights(), strict=True):
                group[name] = weights
