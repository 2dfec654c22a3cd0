"""Checkpoints in the layout of SpatialStack's own code, written here from tiny models."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from helpers import example, fuse, load, logits, noise, rows, script
from topofuse.common.errors import UserError

PARTS = {"norm": "geo_ln.weight", "up.weight": "geo_mlp.0.weight", "up.bias": "geo_mlp.0.bias",
         "down.weight": "geo_mlp.2.weight", "down.bias": "geo_mlp.2.bias", "norm_bias": "geo_ln.bias"}  # fmt: skip
SETTINGS = dict(
    use_geometry_encoder=True, geometry_encoder_type="vggt", geometry_encoder_path="/data/models/VGGT-1B",
    reference_frame="first", feature_fusion_method="deepstack_language_add", fusion_num_layers=1,
    geometry_merger_type="mlp", include_camera_token=False, pos_encoding_type="none",
    vision_language_fusion_layers=None, architectures=["Qwen3_5ForConditionalGenerationWithGeometry"],
)  # fmt: skip
USUAL = dict(
    decoder="model.language_model.", tower="model.visual.", fusion=["model.language_feature_fusion."],
    geometry=["model.geometry_encoder.vggt."], head=False,
)  # fmt: skip
SPELLINGS = {
    "usual": {},
    "with the tied head": dict(head=True),
    "aliases alone": dict(fusion=["language_feature_fusion."], geometry=["geometry_encoder.vggt."]),
    "twice": dict(
        fusion=["model.language_feature_fusion.", "language_feature_fusion."],
        geometry=["model.geometry_encoder.vggt.", "geometry_encoder.vggt."],
    ),
    "repeated prefixes": dict(decoder="model." + "language_model." * 3, tower="model.language_model.visual."),
}  # fmt: skip
QWEN25 = dict(
    decoder="model.", tower="visual.", fusion=["multi_layer_feature_fusion.", "language_feature_fusion."],
    geometry=["geometry_encoder.vggt."], head=True,
)  # fmt: skip


def write(folder, base, vggt, spelling=None, pairs=((1, 0), (2, 1), (3, 2)), edit=None, norm="layer", **settings):
    """Returns the folder, in two shards, and the model that it should load as."""
    names = USUAL | (spelling or {})
    model = fuse(load(base, "area:200704-1605632" if base.name == "qwen35" else "crop:518"), vggt, pairs, norm=norm)
    model.decoder.layers[0].mlp.up_proj.weight.data *= 2  # the decoder was tuned too
    tensors = {names["decoder"] + key: value for key, value in model.decoder.state_dict().items()}
    tensors |= {names["tower"] + key: value for key, value in model.stock.model.visual.state_dict().items()}
    tensors |= {"lm_head.weight": model.stock.lm_head.weight} if names["head"] else {}
    for prefix in names["geometry"]:
        tensors |= {prefix + key: value for key, value in load_file(vggt / "model.safetensors").items()}
    for prefix in names["fusion"]:
        for index, (_, layer) in enumerate(pairs):
            block = sum(other == layer for _, other in pairs[:index])
            for part, value in model.fusion.mergers[index].state_dict().items():
                tensors[f"{prefix}fusion_layers.{layer}.{block}.{PARTS[part]}"] = value
    if edit:
        edit(tensors)

    shutil.copytree(base, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    for shard in (0, 1):
        part = {key: tensors[key].detach().clone() for key in list(tensors)[shard::2]}
        save_file(part, folder / f"model-0000{shard + 1}-of-00002.safetensors")
    layers = dict(geometry_encoder_layers=[g for g, _ in pairs], geometry_fusion_layers=[d for _, d in pairs])
    config = json.loads((base / "config.json").read_text()) | SETTINGS | layers | settings
    (folder / "config.json").write_text(json.dumps(config))
    return folder, model


def one_image(model):
    return logits(model, example(model, 1))


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_loads_to_the_same_logits(models, vggt, tmp_path, spelling):
    folder, expected = write(tmp_path / "released", models["qwen35"], vggt, SPELLINGS[spelling])
    model = load(folder)
    assert torch.equal(one_image(model), one_image(expected))
    assert model.backbone.layout(model.backbone.resize.size((640, 480)), 1, False).grid == (15, 20)


def test_the_qwen25_layout_with_two_blocks_on_one_layer(models, vggt, tmp_path):
    folder, expected = write(
        tmp_path / "released", models["qwen25"], vggt, QWEN25, [(0, 1), (3, 1), (2, 0)], norm="rms"
    )
    assert torch.equal(one_image(load(folder)), one_image(expected))


FUSION = "model.language_feature_fusion.fusion_layers."


@pytest.mark.parametrize(
    "edit, message",
    [
        (lambda t: t.pop(FUSION + "1.0.geo_mlp.2.bias"), r"missing tensors .*fusion_layers\.1\.0\.geo_mlp\.2\.bias"),
        (lambda t: [t.pop(key) for key in list(t) if FUSION in key], "missing tensors .* and 10 more"),
        (lambda t: t.pop(FUSION + "1.0.geo_ln.bias"), r"missing tensors .*fusion_layers\.1\.0\.geo_ln\.bias"),
        (lambda t: t.update({FUSION + "0.0.gate": torch.ones(1)}), r"unexpected tensors .*0\.0\.gate"),
        (lambda t: t.update({FUSION[6:] + "0.0.geo_ln.weight": torch.ones(128)}), "geo_ln.weight .* different values"),
        (lambda t: t.pop("model.language_model.norm.weight"), r"missing tensors model\.language_model\.norm\.weight"),
        (lambda t: t.update({"model.language_model.norm.weight": torch.ones(3)}), r"norm\.weight is \(3,\)"),
        (
            lambda t: t.update({"model.geometry_merger.weight": torch.ones(1)}),
            "unexpected tensors model.geometry_merger",
        ),
        (
            lambda t: t.pop("model.geometry_encoder.vggt.aggregator.camera_token"),
            "missing tensors aggregator.camera_token",
        ),
    ],
)
def test_a_missing_or_unexpected_tensor_is_named(models, vggt, tmp_path, edit, message):
    with pytest.raises(UserError, match=message):
        load(write(tmp_path / "released", models["qwen35"], vggt, edit=edit)[0])


def test_other_fusion_methods_are_refused(models, vggt, tmp_path):
    with pytest.raises(UserError, match="include_camera_token"):
        load(write(tmp_path / "released", models["qwen35"], vggt, include_camera_token=True)[0])


def test_without_its_own_vggt_the_configs_is_used(models, vggt, tmp_path):
    folder, expected = write(tmp_path / "r", models["qwen35"], vggt, {"geometry": []}, geometry_encoder_path=str(vggt))
    assert torch.equal(one_image(load(folder)), one_image(expected))


@pytest.mark.slow
def test_it_works_in_every_script(models, vggt, data, tmp_path):
    folder, expected = write(tmp_path / "released", models["qwen35"], vggt)
    shared = dict(model=folder, data=data, resize="native")
    assert (
        len(
            rows(
                script("evaluate run", benchmark="synspat", limit=2, out=tmp_path / "eval", **shared)
                / "predictions.jsonl"
            )
        )
        == 2
    )
    probed = script("probe layers", threshold=0.05, show=[], out=tmp_path / "probe", **shared)
    noise(1)[0].save(tmp_path / "image.png")
    script("probe roi", model=folder, image=tmp_path / "image.png", box=[0, 0, 30, 30], out=tmp_path / "roi")

    shared |= dict(steps=1, batch_size=2, workers=0)
    for run in (
        script("train_dirichlet", probe=probed, lr=0, out=tmp_path / "shaped", **shared),
        script("train_fusion", lr=0, out=tmp_path / "same", **shared),
    ):
        assert torch.equal(one_image(load(run, expected.backbone.resize.rule)), one_image(expected))
    trained = script("train_fusion", model=folder, data=data, steps=1, batch_size=1, frames=1, out=tmp_path / "518")
    assert (
        load(trained).backbone.resize.rule == "fit:518"
    )  # the evaluation resize would put long samples over the limit
    tuned = load(script("train_fusion", lr=1e-2, lora=True, out=tmp_path / "tuned", **shared))
    assert not torch.equal(tuned.fusion.mergers[0].up.weight, expected.fusion.mergers[0].up.weight)
    assert tuned.fusion.settings["norm"] == "layer"
    assert not torch.equal(tuned.fusion.mergers[0].norm_bias, expected.fusion.mergers[0].norm_bias)
    for other in (dict(geometry="none"), dict(merger_norm="rms")):
        with pytest.raises(UserError, match="fused already"):
            script("train_fusion", out=tmp_path / "refused", **shared | other)
