import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # must be set before Triton is imported
pytest.register_assert_rewrite("helpers")

import tiny  # noqa: E402
from helpers import script  # noqa: E402


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    return {family: tiny.save_vlm(family, root / family) for family in tiny.FAMILIES}


@pytest.fixture(scope="session")
def smolvlm(models):
    return models["smolvlm"]


@pytest.fixture(params=tiny.FAMILIES)
def vlm(request, models):
    """The folder of each family's tiny model in turn."""
    return models[request.param]


@pytest.fixture(scope="session")
def dinov2(tmp_path_factory):
    return tiny.save_dinov2(tmp_path_factory.mktemp("dinov2"))


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    out = tmp_path_factory.mktemp("scenes with spaces é") / "data"
    script("render_scenes", out=out, scenes=16, frames=2, size=112, trajectories=1, questions=4, workers=1)
    return out


@pytest.fixture(scope="session")
def probed(tmp_path_factory, smolvlm, data):
    out = tmp_path_factory.mktemp("probe")
    script("probe layers", model=smolvlm, data=data, out=out, threshold=0.1, basis_rank=4)
    return out


@pytest.fixture(params=["train_dirichlet", "train_fusion"])
def trainer(request, smolvlm, data, probed, dinov2):
    """Each trainer in turn, with the flags of a short run."""
    own = {"train_dirichlet": dict(probe=probed), "train_fusion": dict(geometry=dinov2, merger_width=16)}[request.param]
    return request.param, dict(model=smolvlm, data=data, steps=4, batch_size=4, lr=1e-3, warmup=1, workers=0, **own)
