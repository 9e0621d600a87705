"""--model on the tiles of a volume."""

import mrcfile
import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.helpers import cli
from support.volumes import REAL, load, noise, save

pytestmark = pytest.mark.tensorflow


def test_a_convolutional_keras_model():
    image = load(REAL / "em_image.h5")[:21, :45, :51] if REAL.exists() else noise(21, 45, 51)
    save("in.npy", image / image.max())
    import keras

    layers = [keras.layers.Conv3D(n, 3, padding="same", activation="tanh") for n in (4, 1)]
    model = keras.Sequential([keras.Input((None, None, None, 1)), *layers])
    model.save("model.keras")
    np.save("whole.npy", model.predict(np.load("in.npy")[None, ..., None])[0, ..., 0])
    cli("run -i in.npy --tile 10,20,25 --halo 2 -o out.mrc --model model.keras")
    assert_allclose(load("out.mrc"), load("whole.npy"), atol=1e-5)
    assert mrcfile.validate("out.mrc")
