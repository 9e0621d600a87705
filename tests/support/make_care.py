"""Have the real csbdeep or n2v write model folders, each with an image and its own prediction.

Usage: python make_care.py csbdeep|n2v FOLDER [CASE...], in a Python that has the package.
The weights are seeded and random, as a briefly trained network hardly needs its halo.
"""

import json
import sys
from pathlib import Path

import numpy as np

SMALL = {"unet_n_first": 2, "unet_kern_size": 3}
# For each: the image's axes and shape, and the model's settings.
CASES = {
    "csbdeep": {
        "care-2d": ("YX", (101, 83), {**SMALL, "probabilistic": True, "unet_kern_size": 5}),
        "care-3d": ("CZYX", (2, 9, 10, 61), {**SMALL, "n_channel_in": 2, "n_channel_out": 2}),
        "2d": ("YX", (301, 258), {}),
        "2d-two": ("YXC", (203, 190, 2), {"n_channel_in": 2, "n_channel_out": 2}),
        "2d-two-to-one": ("CYX", (2, 203, 190), {"n_channel_in": 2, "probabilistic": True}),
        "2d-turned": ("YX", (150, 231), {"axes": "XY", "unet_last_activation": "relu"}),
        "3d": ("ZYX", (21, 70, 133), {"unet_n_first": 8, "unet_n_depth": 3}),
        "3d-probabilistic": ("ZYX", (67, 30, 75), {"unet_n_first": 8, "probabilistic": True}),
        "3d-two": (
            "ZCYX",
            (59, 2, 26, 71),
            {"unet_n_first": 8, "n_channel_in": 2, "n_channel_out": 2, "probabilistic": True},
        ),
    },
    "n2v": {
        "n2v-2d": ("YX", (75, 90), {**SMALL, "blurpool": True, "skip_skipone": True}),
        "n2v-3d": ("ZYXC", (9, 10, 61, 2), SMALL),
        "2d": ("YX", (301, 258), {}),
        "2d-colour": ("YXC", (150, 131, 3), {"unet_n_first": 8}),
        "2d-one-net": ("YXC", (150, 131, 2), {"single_net_per_channel": False}),
        "2d-residual": ("YX", (150, 131), {"unet_residual": True, "batch_norm": False}),
        "3d": ("ZYX", (21, 70, 133), {"unet_n_first": 8, "unet_n_depth": 3}),
    },
}


def new_model(tool, folder, axes, image, settings):
    space = "".join(axis for axis in axes if axis != "C")
    if tool == "csbdeep":
        from csbdeep.models import CARE, Config

        return CARE(Config(**{"axes": space, **settings}), folder.name, folder.parent)
    from n2v.models import N2V, N2VConfig

    patches = image.reshape(1, *image.shape[: len(space)], -1).astype("f4")
    config = N2VConfig(patches, n2v_patch_shape=(8,) * len(space), **settings)
    return N2V(config, folder.name, str(folder.parent))


def randomise(model, rng):
    for weight in model.keras_model.weights:
        shape, name = tuple(weight.shape), weight.name
        if len(shape) > 1 and "blur" not in name:
            weight.assign(rng.normal(0, np.sqrt(2 / np.prod(shape[:-1])), shape).astype("f4"))
        elif len(shape) == 1:
            is_scale = "gamma" in name or "variance" in name
            weight.assign(rng.uniform(*(0.5, 1.5) if is_scale else (0, 0.3), shape).astype("f4"))
    model.keras_model.save_weights(str(model.logdir / "weights_best.h5"))


def main(tool, parent, *names):
    for name in names or CASES[tool]:
        (axes, shape, settings), folder = CASES[tool][name], Path(parent, name)
        rng = np.random.default_rng(0)
        image = rng.gamma(2, 200, shape).astype("u2")
        if "C" in axes:  # so that a mixed-up channel shows
            np.moveaxis(image, axes.index("C"), 0)[1] //= 3
        model = new_model(tool, folder, axes, image, settings)
        randomise(model, rng)
        np.save(folder / "image.npy", image)
        np.save(folder / "prediction.npy", model.predict(image, axes))
        (folder / "axes.json").write_text(json.dumps(axes))


if __name__ == "__main__":
    main(*sys.argv[1:])
