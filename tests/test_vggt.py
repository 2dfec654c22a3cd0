"""Our aggregator against outputs recorded from VGGT's public implementation, on weights made by a fixed rule."""

import pytest
import torch
from safetensors.torch import load_file, save_file

import tiny
from helpers import ROOT
from topofuse.common.errors import UserError
from topofuse.common.weights import read_indexed
from topofuse.vggt import Sizes, Vggt, load_vggt

FULL = dict(width=1024, head=64, mlp=4096, stem=24, depth=24, side=37)


def images(tag, frames, height, width):
    return torch.from_numpy(tiny.seeded(tag).random_sample((frames, 3, height, width))).float()


def error(actual, expected):
    assert actual.shape == expected.shape
    return ((actual.float() - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize("dtype, tolerance", [(torch.float32, 2e-6), (torch.bfloat16, 1e-2)], ids=str)
@pytest.mark.parametrize("tag, shape", [("wide", (3, 42, 84)), ("native", (1, 70, 70))])
def test_the_tiny_model_matches_the_recorded_outputs(vggt, tag, shape, dtype, tolerance):
    recorded = load_file(ROOT / "tests/data/vggt_tiny.safetensors")
    third, first = load_vggt(vggt, dtype=dtype)(images(tag, *shape), layers=[3, 1])
    assert first.dtype == dtype
    assert error(first, recorded[f"{tag}/layer1"]) < tolerance and error(third, recorded[f"{tag}/layer3"]) < tolerance


@pytest.mark.fullsize
def test_the_full_size_model_matches_the_recorded_outputs(tmp_path):
    recorded = load_file(ROOT / "tests/data/vggt_1b.safetensors")
    outputs = load_vggt(tiny.save_vggt(tmp_path, **FULL))(images("full", 2, 56, 84))
    (tmp_path / "model.safetensors").unlink()
    errors = [error(out[..., ::16], recorded[f"full/layer{i}"]) for i, out in zip((11, 17, 23), outputs, strict=True)]
    print("relative errors:", errors)
    assert max(errors) < 1e-4


def test_the_full_size_model_has_the_published_tensors_and_never_reads_a_value():
    with torch.device("meta"):  # a meta tensor has no values, so any wait for the device would raise
        model = Vggt(Sizes())
        outputs = model(torch.empty(2, 3, 392, 518))
    assert [out.shape for out in outputs] == [(2, 5 + 28 * 37, 2048)] * 3
    shapes = {f"aggregator.{name}": tuple(value.shape) for name, value in model.state_dict().items()}
    assert shapes | {"aggregator.patch_embed.mask_token": (1, 1024)} == tiny.vggt_shapes(**FULL)
    assert sum(parameter.numel() for parameter in model.parameters()) + 1024 == 909_112_320


def test_only_what_is_needed_is_read_and_run(vggt, monkeypatch):
    read = []
    monkeypatch.setattr("topofuse.vggt.read_indexed", lambda stored: read.extend(stored) or read_indexed(stored))
    short = load_vggt(vggt / "model.safetensors", last_layer=1)
    assert read and not any(word in key for key in read for word in ("_blocks.2", "_blocks.3", "head", "mask_token"))

    model, frames = load_vggt(str(vggt)), images("any", 2, 28, 42)
    model.frame_blocks[2].register_forward_pre_hook(lambda *_: pytest.fail("ran past the last requested layer"))
    assert torch.equal(model(frames, [1])[0], short(frames, [1])[0])
    for bad_frames, layers in ((frames, [2]), (frames[..., :40], [1]), (frames.byte(), [1]), (frames[None], [1])):
        with pytest.raises(ValueError):
            short(bad_frames, layers)


def test_a_missing_or_unexpected_tensor_is_named(vggt, tmp_path):
    tensors = load_file(vggt / "model.safetensors")
    tensors["aggregator.extra"] = tensors.pop("aggregator.global_blocks.2.ls1.gamma")
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(UserError, match=r"missing tensors aggregator.global_blocks.2.ls1.gamma; unexpected.*\.extra"):
        load_vggt(tmp_path)
