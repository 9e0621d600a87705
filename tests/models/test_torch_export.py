"""--model with the files of torch.export."""

import os

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.arrays import load, save
from support.helpers import cli, lines, write

pytestmark = pytest.mark.torch

RUN = "run --unsafe-model --model model.pt2"


@pytest.fixture
def torch():
    import torch

    torch.manual_seed(0)
    return torch


def export(torch, module, *example, **options):
    torch.export.save(torch.export.export(module, example, **options), "model.pt2")
    return lambda *arrays: module(*map(torch.tensor, arrays)).detach().numpy()


@pytest.mark.parametrize("bounds", [None, {}, {"min": 4, "max": 6}])
def test_rows_within_the_batch_sizes_that_it_was_exported_for(torch, bounds):
    nn = torch.nn
    module = nn.Sequential(nn.Conv1d(1, 4, 3), nn.BatchNorm1d(4), nn.Dropout(), nn.Flatten()).eval()
    shapes = None if bounds is None else [{0: torch.export.Dim("rows", **bounds)}]
    whole = export(torch, module, torch.zeros(5, 1, 9), dynamic_shapes=shapes)
    np.save("in.npy", x := torch.randn(38, 9).numpy())
    cli(RUN, "-i", "in.npy", "-o", "out.npy", "--shards", 2, "--batch-size", 18)
    assert_allclose(np.load("out.npy"), whole(x[:, None]), atol=1e-5)


def test_inputs_and_outputs_go_by_name(torch):
    class Two(torch.nn.Module):
        def forward(self, left, scale, *, right):
            return {"sum": scale * left + right, "more": (left.bfloat16(), None, right > 1)}

    export(torch, Two(), torch.zeros(4), 10, kwargs={"right": torch.zeros(4, dtype=torch.int64)})
    write("in.csv", "right,left\n1,0.5\n2,0.25\n")
    cli(RUN, "-i", "in.csv", "-o", "out.csv")
    assert [line.lower() for line in lines("out.csv")] == [
        "sum,more_0,more_2",
        "6.0,0.5,false",
        "4.5,0.25,true",
    ]
    save("in.h5", right=np.arange(9), left=np.ones(9))
    cli(RUN, "-i", "in.h5:/", "-o", "out.h5", "--job", "arrays")
    assert load("out.h5")["sum"].tolist() == list(range(10, 19))


def test_tiles(torch):
    free = [dict.fromkeys((2, 3, 4), torch.export.Dim.AUTO)]
    module = torch.nn.Conv3d(1, 2, 3, padding=1)
    whole = export(torch, module, torch.zeros(1, 1, 7, 8, 9), dynamic_shapes=free)
    np.save("in.npy", volume := torch.randn(11, 20, 23).numpy())
    cli(RUN, "-i", "in.npy", "-o", "out.npy", "--tile", "6,9,10", "--halo", 1)
    assert_allclose(np.load("out.npy"), np.moveaxis(whole(volume[None, None])[0], 0, -1), atol=1e-5)


@pytest.mark.parametrize("layer", ["Dropout", "BatchNorm1d"])
def test_a_model_in_training_mode_is_refused(torch, layer):
    export(torch, getattr(torch.nn, layer)(0.5 if layer == "Dropout" else 3), torch.zeros(4, 3))
    np.save("in.npy", np.ones((4, 3)))
    assert "training mode" in cli(RUN, "-i", "in.npy", status=2)


@pytest.mark.parametrize("batch_first", [False, True])
def test_a_recurrent_layer_must_not_run_across_the_records(torch, batch_first):
    class Steps(torch.nn.GRU):
        def forward(self, x):
            return super().forward(x)[0]

    export(torch, Steps(3, 4, batch_first=batch_first).eval(), torch.zeros(5, 5, 3))
    np.save("in.npy", torch.randn(9, 5, 3).numpy())
    said = cli(RUN, "-i", "in.npy", "--shards", 1, status=0 if batch_first else 2)
    assert ("batch_first=True" in said) != batch_first


def test_files_that_are_not_loaded(torch, monkeypatch):
    np.save("in.npy", np.ones((4, 3)))
    export(torch, torch.nn.Linear(3, 1), torch.zeros(4, 3))
    with monkeypatch.context() as patch:
        patch.setattr(torch.export, "load", lambda _: pytest.fail("it was loaded"))
        assert "--unsafe-model" in cli("run -i in.npy --model model.pt2", status=2)
    os.truncate("model.pt2", 2000)
    assert "it is incomplete" in cli(RUN, status=2)
    torch.save(torch.nn.Linear(3, 1).state_dict(), "model.pt2")
    assert "Save it with torch.export" in cli(RUN, status=2)
