"""Geometry encoders behind their one interface, on tiny random weights."""

import json

import numpy as np
import pytest
import torch
import transformers

import tiny
from helpers import fuse, load, logits, noise, save, script
from topofuse import geometry
from topofuse.common.errors import UserError
from topofuse.common.weights import Weights


@pytest.fixture(scope="module")
def depth_anything(tmp_path_factory):
    folder = tiny.save_depth_anything(tmp_path_factory.mktemp("anything"))
    (folder / "preprocessor_config.json").write_text(json.dumps({"image_mean": [0.2] * 3, "image_std": [0.4] * 3}))
    return folder


@torch.no_grad()
def test_depth_anything_gives_its_blocks_outputs_under_its_own_normalisation(depth_anything):
    encoder = geometry.open_encoder(Weights.find(depth_anything))
    encoder.load(torch.device("cpu"), torch.float32, last_layer=3)
    assert encoder.model.config._attn_implementation == "sdpa"
    (frame,) = noise(1, (84, 56))

    stock = transformers.AutoModelForDepthEstimation.from_pretrained(depth_anything)
    outputs = []
    for block in stock.backbone.encoder.layer:
        block.register_forward_hook(lambda _, inputs, output: outputs.append(output))
    stock(torch.tensor((np.asarray(frame) / 255 - 0.2) / 0.4).permute(2, 0, 1)[None].float())
    torch.testing.assert_close(encoder([frame], (4, 6), [1, 3]), [outputs[1], outputs[3]], atol=1e-5, rtol=1e-4)


def test_a_model_fused_with_depth_anything_opens_again(smolvlm, depth_anything, data, tmp_path):
    flags = dict(data=data, merger_width=8, lora=True, steps=2, batch_size=1, lr=1e-2, warmup=0, workers=0)
    model = load(script("train_fusion", model=smolvlm, geometry=depth_anything, out=tmp_path, **flags))
    assert type(model.geometry) is geometry.DepthAnything and model.fusion.mergers[0].down.weight.any()


def test_a_users_encoder_is_never_replaced_by_the_built_in_one_for_its_weights(smolvlm, dinov2, tmp_path):
    class Mirrored(geometry.Dinov2):
        @classmethod
        def recognises(cls, weights):
            return weights.folder == wanted

        def encode(self, images, layers):
            return super().encode(images.flip(3), layers)

    wanted = dinov2
    model = fuse(load(smolvlm), dinov2)
    wanted = None  # The class outlives this test.
    save(model, tmp_path / "run")
    assert torch.equal(logits(load(tmp_path / "run")), logits(model))
    assert (logits(model) - logits(fuse(load(smolvlm), dinov2))).abs().max() > 1e-3

    Mirrored.__name__ = "Another"
    with pytest.raises(UserError, match="encoder Mirrored; give --code"):
        load(tmp_path / "run")


def test_an_encoder_that_breaks_its_own_promise_is_named(smolvlm, dinov2):
    model = fuse(load(smolvlm), dinov2)
    model.geometry.skip = 0
    with pytest.raises(UserError, match=r"Dinov2\.encode gave"):
        logits(model)
