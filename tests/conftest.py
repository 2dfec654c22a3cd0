import gc
import json
import os

import pytest
import torch
from PIL import Image

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # must be set before Triton is imported
else:  # The tests compare a GPU with the CPU in float32, and one run with another bit for bit.
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.backends.cudnn.allow_tf32 = False
    if "TOPOFUSE_TEST_DEVICE" in os.environ:
        torch.use_deterministic_algorithms(True, warn_only=True)
if "PYTEST_XDIST_WORKER" in os.environ:  # the workers share the cores, and so do the processes that they start
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
pytest.register_assert_rewrite("helpers")

import tiny  # noqa: E402
from helpers import conversation, noise, script, write_rows, write_video  # noqa: E402
from scan_files import film  # noqa: E402
from topofuse.reports import plots, probe_pages  # noqa: E402
from topofuse.scans import sheets  # noqa: E402

QUICK_FAMILIES = {"smolvlm", "qwen35"}  # outside test_backbones.py, the others are left to `make test-all`


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        family = item.callspec.params.get("vlm") if hasattr(item, "callspec") else None
        if family and family not in QUICK_FAMILIES and item.path.name != "test_backbones.py":
            item.add_marker(pytest.mark.slow)
    gc.freeze()  # everything has been imported by now, and need not be looked at again


@pytest.fixture(autouse=True)
def no_curves(request, monkeypatch):
    """Drawing curves takes as long as a tiny run does, so only the tests that are marked `draws` do it."""

    def blank(lines, names, chance, path, *_, **__):
        Image.new("L", (1, 1)).save(path)
        return path

    if not request.node.get_closest_marker("draws"):
        monkeypatch.setattr(plots, "training_curves", lambda panels, path: None)
        monkeypatch.setattr(probe_pages, "curves", blank)


@pytest.fixture(scope="module")
def no_sheet():
    """Drawing takes longer than a small import, so only the tests of the sheet turn it on."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sheets, "draw", lambda entries, path: None)
        yield


@pytest.fixture(scope="module")
def filmed():
    return film()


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
def vggt(tmp_path_factory):
    return tiny.save_vggt(tmp_path_factory.mktemp("vggt"))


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
    own = {"train_dirichlet": dict(probe=probed, eval_every=0), "train_fusion": dict(geometry=dinov2, merger_width=16)}[
        request.param
    ]
    return request.param, dict(model=smolvlm, data=data, steps=4, batch_size=4, lr=1e-3, warmup=1, workers=0, **own)


@pytest.fixture(scope="session")
def published(tmp_path_factory):
    """A made-up miniature of the public training mix in its own layouts, and a user's file."""
    root = tmp_path_factory.mktemp("published")
    for folder in ("spar", "hound/4410021"):
        (root / folder).mkdir(parents=True)
    for index in range(2):
        Image.new("RGB", (1296, 968), (150, 150 + 20 * index, 150)).save(root / f"spar/{index}.jpg")
    for index, frame in enumerate(noise(9)):
        frame.save(root / f"hound/4410021/c01_{index + 1:04}.jpeg")
    write_video(root / "scannet/videos/room.mp4", 30)
    dot = {"type": "distance_prediction_oc_mv", "red_point": [[500, 250]], "point_img_idx": [[1]]}
    box = {"type": "spatial_volume_infer", "red_bbox": [[100, 200, 300, 400]]}
    files = {
        "spar.json": [
            conversation("<image>\n<image>\nHow far?", "1.8", images=["spar/0.jpg", "spar/1.jpg"],
                         spar_info=json.dumps(dot), id="a"),
            conversation("<image>\nHow big?", "2", images=["spar/0.jpg"], spar_info=json.dumps(box), id="a"),
        ],
        "hound.json": [conversation("<video>\nWhat is it?", "A bag.", video="hound/4410021")],
        "vlm3r.json": [conversation("<image>\nHow many?", "3", video="videos/room.mp4")],
    }  # fmt: skip
    for name, records in files.items():
        (root / name).write_text(json.dumps(records))
    turns = conversation("<image>Costs $5 or $6?", "yes", "Why?", "no", image="hound/4410021/c01_0001.jpeg")
    write_rows(root / "own.jsonl", [conversation("Two and two?", 4), turns])
    return root
