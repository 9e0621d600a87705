"""--model with the folders of CSBDeep, cryoCARE and Noise2Void, which those tools wrote."""

import json
import os
import shutil
import tarfile
from pathlib import Path

import h5py
import numpy as np
import pytest
import tifffile
from support.helpers import JOB, call, cli, job_status, read, write
from support.places import DATA
from support.volumes import load, noise, save

from gpushard.formats.volumes.geometry import TileRequirements
from gpushard.runner.gpus import tile_memory
from gpushard.runner.gpus.devices import DeviceOptions

pytestmark = pytest.mark.tensorflow
RUN = "run -i model/image.npy -o out.npy --model model"


def copy(name, **changes):
    shutil.copytree(DATA / "care" / name, "model")
    write("model/config.json", json.dumps(json.loads(read("model/config.json")) | changes))


def assert_predicted(found, expected=None):
    expected = load("model/prediction.npy") if expected is None else expected
    assert found.shape == expected.shape
    assert np.abs(found - expected).max() < 1e-3 * expected.std()


@pytest.mark.parametrize("name", ["care-2d", "care-3d", "n2v-2d", "n2v-3d"])
def test_tiles_give_the_tools_own_prediction(name):
    copy(name)
    said = cli(f"{RUN} --tile 21 --blend --axes {json.loads(read('model/axes.json'))}")
    assert_predicted(load("out.npy"))
    assert job_status()["shards"]["total"] > 2
    assert ("only the last channel" in said) == (name == "n2v-3d")


def test_no_flag_is_needed_and_a_trial_agrees():
    copy("care-2d")
    shutil.copy(DATA / "keras_1.13.h5", "model/weights_last.h5")  # newer, but not the best
    cli(RUN)
    assert_predicted(load("out.npy"))
    assert "Nothing to run" in cli(f"{RUN}/weights_best.h5")
    assert "agree" in call("trial -i model/image.npy --model model --tile 48").stdout


def test_a_plan_from_split_must_have_the_halo():
    copy("care-2d")
    assert "needs a halo of 42" in cli(f"{RUN} --tile 32 --halo 16", status=2)
    for halo, status in ((16, 2), (43, 0)):
        cli(f"split model/image.npy --job {halo} --tile 30 --halo {halo}")
        cli(f"run --job {halo} -o out.npy --model model", status=status)
    assert_predicted(load("out.npy"))


def test_time_points_and_samples():
    copy("n2v-2d")
    image = load("model/image.npy")
    os.mkdir("in"), save("in/one.tif", image)
    tifffile.imwrite(
        "in/film.tif", np.stack([0 * image, image]), imagej=True, metadata={"axes": "TYX"}
    )
    save("in/stack.npy", np.stack([image] * 2))
    assert "write T instead of Z" in cli("run --each -i in -o {name}.tif --model model", status=2)
    assert_predicted(load("one.tif")), assert_predicted(load("film.tif")[1])


def as_cryocare(*extra):
    """Noise2Void normalises as cryoCARE does, so its prediction can stand for that of one half."""
    copy("n2v-2d")
    config = json.loads(read("model/config.json"))
    norm = {"mean": float(config.pop("means")[0]), "std": float(config.pop("stds")[0])}
    shutil.copytree("model", "packed")
    write("packed/config.json", json.dumps(config)), write("packed/norm.json", json.dumps(norm))
    write("packed/history.dat", b"cos\nmkdir\n(S'unpickled'\ntR.")
    with tarfile.open("denoiser.tar.gz", "w:gz") as archive:
        archive.add("packed")
        for name in extra:
            archive.add("packed/norm.json", name)
    shutil.rmtree("packed")


def test_cryocares_archive_averages_the_halves():
    as_cryocare("../escaped.json")
    halves = {"even": noise(72, 88) * 900, "odd": noise(72, 88, seed=1) * 900}
    for name, half in halves.items():
        save(f"{name}.mrc", half)
        cli(f"run -i {name}.mrc --job {name} --model model -o {name}.npy")
    cli("run -i even.mrc -i odd.mrc --model denoiser.tar.gz -o denoised.mrc")
    assert_predicted(load("denoised.mrc"), (load("even.npy") + load("odd.npy")) / 2)
    assert not [
        *Path().rglob("unpickled"),
        *Path().rglob("norm.json"),
        *Path("..").glob("escaped*"),
    ]
    assert "--each" in cli("run -i even.mrc -i odd.mrc --model model --job both", status=2)


def test_archives_that_are_damaged_or_too_large():
    as_cryocare(*map(str, range(1000)))
    assert "over the limit" in cli(f"{RUN[:-5]} denoiser.tar.gz", status=2)
    write("cut.tar.gz", Path("denoiser.tar.gz").read_bytes()[:5000])
    assert "not a complete" in cli(f"{RUN[:-5]} cut.tar.gz", status=2)
    assert not JOB.exists()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"n_rays": 32}, "docs/recipes.md"),
        ({"unet_n_depth": 3}, "depth 3"),
        ({"unet_kern_size": 3}, "kernels"),
        ({"n_channel_out": 2}, "its output channels"),
        ({"unet_last_activation": "__class__"}, "not known"),
    ],
)
def test_folders_that_cannot_be_run(changes, message):
    copy("care-2d", **changes)
    assert message in cli(RUN, status=2)


def test_weights_that_are_missing_or_anothers_and_ffn():
    copy("care-2d")
    with h5py.File("model/weights_best.h5", "w"):
        pass
    assert "weights cannot be used" in cli(RUN, status=2)
    os.remove("model/weights_best.h5")
    assert "no weights" in cli(RUN, status=2)
    write("ffn/m.index", b"seed_update/conv0_a" + bytes.fromhex("57fb808b247547db"))
    assert "--ffn" in cli(f"{RUN[:-5]} ffn", status=2)


def test_tiles_fit_the_memory_and_keep_the_workers_busy(monkeypatch):
    needs = TileRequirements("ZYX", 1, 46, 8, 640)
    monkeypatch.setattr(tile_memory, "_host_bytes", lambda: 8e9)
    fitted = tile_memory.fit_to_devices(needs, DeviceOptions(cpu=2), elsewhere=False)
    tile = fitted.choose_tile((300, 2000, 2000), 1)
    assert 1.6e9 < np.prod([side + 96 for side in tile]) * 640 <= 3.2e9
    assert fitted.choose_tile((40, 40, 200), 1) == [40, 40, 104]
    assert fitted.choose_tile((40, 40, 200), 5) == [40, 40, 200]
