"""Each adapter against its stock processor and model, and its map from pixels to tokens."""

import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

import train_dirichlet
from bench.baselines import stock_inputs
from helpers import fuse, load, logits, noise, reply, script
from tiny import TRAITS
from topofuse import vggt as vggt_module
from topofuse.common.errors import UserError
from topofuse.data.scenes import Clip, read_questions
from topofuse.kernels.window_merge import window_merge
from topofuse.model import checkpoint
from topofuse.model.inputs import about_clip, about_media, ask_again
from topofuse.model.stock import stop_tokens
from topofuse.topology import pooling
from topofuse.topology.pooling import Pooling
from topofuse.vggt import load_vggt

assert_close = torch.testing.assert_close


@torch.no_grad()
def check_against_stock(model, images, traits):
    inputs, tokenizer = stock_inputs(model.backbone, images, "Which is closer?"), model.backbone.tokenizer
    prompt = about_clip(model.backbone, images, "Which is closer?")
    taught = about_clip(model.backbone, images, "Which is closer?", "the red cube")
    assert prompt.ids.tolist() == taught.ids[~taught.answer].tolist() == inputs["input_ids"][0].tolist()
    assert tokenizer.decode(taught.ids[taught.answer]) == f"{traits.before_answer}the red cube{traits.end_of_turn}"

    given = []
    with model.decoder.rotary_emb.register_forward_pre_hook(lambda _, inputs: given.append(inputs)):
        assert_close(logits(model, taught)[0], model.stock(**inputs).logits[0, -1], atol=2e-4, rtol=1e-4)
    if given[0][1:]:  # Some decoders pass their positions by keyword, and those only count.
        assert torch.equal(given[0][1][..., : len(prompt.ids)], given[1][1])

    stock = model.stock.generate(**inputs, do_sample=False, repetition_penalty=1.0, max_new_tokens=6)
    expected = tokenizer.decode(stock[0, len(prompt.ids) :], skip_special_tokens=True)
    model.stock.generation_config.update(do_sample=True, repetition_penalty=5.0)  # neither may reach our decoding
    assert reply(model, prompt, 6) == expected.strip() != ""


@pytest.mark.parametrize("clips_as", ["images", None])
def test_ids_logits_and_replies_equal_the_stock_path(vlm, clips_as):
    model = load(vlm, clips_as=clips_as)
    assert model.backbone.clips_as == (clips_as or ("video" if TRAITS[vlm.name].takes_video else "images"))
    check_against_stock(model, noise(5, (96, 65), seed=1), TRAITS[vlm.name])


@torch.no_grad()
def test_images_of_their_own_sizes_equal_the_stock_path(vlm):
    model, images = load(vlm, clips_as="images"), noise(1, (96, 64)) + noise(1, (64, 160))
    sample = ask_again(model.backbone, about_media(model.backbone, images, is_clip=False), "Which?")
    ours = model.stock.lm_head(model.states(model.collate([sample]))[0])
    assert_close(ours, model.stock(**stock_inputs(model.backbone, images, "Which?")).logits, atol=2e-4, rtol=1e-4)


@pytest.mark.pretrained
def test_the_real_smolvlm_equals_its_stock_path():
    check_against_stock(load("HuggingFaceTB/SmolVLM-256M-Instruct"), noise(1), TRAITS["smolvlm"])


@pytest.mark.pretrained
@pytest.mark.parametrize("clips_as, frames", [("images", 1), pytest.param("video", 3, marks=pytest.mark.long)])
def test_the_real_smolvlm2_equals_its_stock_path(clips_as, frames):
    model = load("HuggingFaceTB/SmolVLM2-256M-Video-Instruct", clips_as=clips_as)
    check_against_stock(model, noise(frames), TRAITS["smolvlm2"])


@pytest.mark.parametrize("family", ["qwen25", "qwen3vl", "qwen35"])
def test_a_video_under_the_processors_cap_on_pixels_equals_the_stock_path(models, tmp_path, family):
    folder = shutil.copytree(models[family], tmp_path / "model")
    settings = json.loads((folder / "processor_config.json").read_text())
    settings["video_processor"] |= {"cap_pixels_per_frame": True, "max_video_tokens": 40}
    (folder / "processor_config.json").write_text(json.dumps(settings))
    model = load(folder)
    assert model.backbone.layout((1280, 720), 3, video=True).cells <= 40
    check_against_stock(model, noise(3, (1280, 720)), TRAITS[family])


def test_a_reply_does_not_end_at_a_space_that_the_template_puts_after_answers(smolvlm):
    model = load(smolvlm)
    processor = model.backbone.processor
    processor.chat_template = processor.chat_template.replace("<end_of_utterance>", " <end_of_utterance>")
    assert stop_tokens(model.backbone, model.stock) == [processor.tokenizer.eos_token_id]


def test_special_tokens_in_text_are_refused(vlm):
    backbone = load(vlm).backbone
    for question, answer in (
        (f"a {backbone.tokenizer.pad_token} b", "yes"),
        ("half \ud83d", "yes"),
        ("what?", backbone.tokenizer.eos_token),
        ("<image> again", "yes"),
    ):
        with pytest.raises(UserError, match=r"special token|placeholders|half of"):
            about_clip(backbone, noise(1), question, answer)


# --- Alignment ---


def make_local(*encoders):
    """Silence attention and positions, so that a token depends on its own pixels alone."""
    for encoder in encoders:
        for name, parameter in encoder.named_parameters():
            if any(word in name for word in ("attn", "attention", "pos_embed", "position_emb")):
                parameter.data.zero_()
    return encoder


@pytest.mark.parametrize("resize", ["native", "crop:518"])
@pytest.mark.parametrize(
    "sizes", [[(518, 392)], [(640, 480)], [(480, 640)], [(20, 20)], [(640, 480), (320, 240)]], ids=str
)
def test_a_lit_cell_reaches_the_same_token_everywhere(vlm, vggt, dinov2, sizes, resize):
    if sizes == [(20, 20)] and resize != "native":
        resize = "crop:140"  # at 518 a cell would be a single pixel of this image, too small to light alone
    model = fuse(load(vlm, resize), vggt if resize == "native" else dinov2)
    make_local(*model.backbone.towers(model.stock), model.geometry.model)
    backbone = model.backbone
    dark = about_clip(backbone, [Image.new("RGB", size) for size in sizes], "?")
    (gh, gw), (width, height) = dark.layout.grid, sizes[-1]

    # Where the view lies in the last image, as shares of its sides, by SpatialStack's rule.
    left, top, across, down = 0, 0, 1, 1
    if resize != "native":
        side = int(resize.removeprefix("crop:"))
        tall = round(sizes[0][1] * side / sizes[0][0] / 14) * 14
        view = backbone.resize.size(sizes[0])
        top, across, down = max(tall - side, 0) / 2 / tall, view[0] / side, view[1] / tall
    traits = TRAITS[vlm.name]
    row, column = 0 if gh < 4 else 1, gw - 1
    if traits.square_by:
        view = backbone.resize.size(sizes[0])
        square = max(view) if traits.square_by == "padding" else min(view)
        left, top = left - across * (square / view[0] - 1) / 2, top - down * (square / view[1] - 1) / 2
        across, down = across * square / view[0], down * square / view[1]
        row, column = gh // 2 - 1, gw - 2  # clear of the padding
    across, down = across * traits.seen, down * traits.seen
    x0, x1 = (round((left + across * (column + side) / gw) * width) for side in (0.1, 0.9))
    y0, y1 = (round((top + down * (row + side) / gh) * height) for side in (0.1, 0.9))
    masks = [Image.new("L", size) for size in sizes]
    masks[-1].paste(1, (x0, y0, x1, y1))
    lit = about_clip(backbone, [mask.point(lambda v: 255 * v).convert("RGB") for mask in masks], "?")
    expected = (len(sizes) - 1) * gh * gw + row * gw + column

    before, after = model.collate([dark]), model.collate([lit])
    assert (after.vision - before.vision).norm(dim=1).argmax() == expected
    windows = [
        window_merge(patches.tokens, torch.ones(model.geometry.width), patches.grid, skip=patches.skip)
        for (patches,) in (before.geometry[1], after.geometry[1])
    ]
    assert len(windows[0]) == len(after.vision) == lit.visual.sum()
    assert (windows[1] - windows[0]).norm(dim=1).argmax() == expected
    covered = pooling.coverage(backbone, masks, [0], lit.layout)
    assert pooling.mask_weights(covered, 0.3)[0].nonzero().tolist() == [[expected]]


@pytest.mark.parametrize("clips_as", ["images", None])
@pytest.mark.parametrize("frame, corner", [(0, (59, 3)), (1, (3, 87)), (2, (87, 87))])
def test_an_object_gets_weight_at_exactly_the_tokens_that_its_pixels_feed(vlm, clips_as, frame, corner, tmp_path):
    """Seen from outside: which of the decoder's inputs change when a small object appears in one frame of three."""
    model = load(vlm, clips_as=clips_as)
    make_local(*model.backbone.towers(model.stock))
    # Frames at the size that the tower takes, so that no resampling smears the object into a neighbouring cell.
    side = TRAITS[vlm.name].side
    x, y = (value * side // 112 for value in corner)
    margin = 3 if TRAITS[vlm.name].always_resamples else 0
    box = (x // 8 * 8 + margin, y // 8 * 8 + margin) if margin else (x, y)
    box += (box[0] + (2 if margin else 20), box[1] + (2 if margin else 20))

    def inputs(lit):
        folder = tmp_path / str(lit)
        for kind in ("frames", "masks"):
            (folder / kind).mkdir(parents=True)
            for index in range(3):
                image = Image.new("L", (side, side))
                image.paste((255 if kind == "frames" else 1) * lit * (index == frame), box)
                image.save(folder / kind / f"{index}.png")
        clip = Clip("scene", 0, "train", folder / "frames", ("red cube",), ((0.0, 0.0, 0.0),))
        sample, seen = pooling.scene_sample(model.backbone, clip, Pooling("mask", 0.0, None), "Where?"), []
        with model.decoder.layers[0].register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0])):
            model.states(model.collate([sample]))
        return seen[0], sample.objects.weights[0]

    (dark, _), (lit, weights) = inputs(False), inputs(True)
    change = (lit - dark).norm(dim=1)
    assert (
        torch.equal(weights > 1e-6, change > (0.2 if margin else 1e-4) * change.max()) and 0 < (weights > 0).sum() < 10
    )
    assert weights.sum().item() == pytest.approx(1)


def test_names_are_pooled_at_their_last_tokens(vlm, data):
    backbone, orders = checkpoint.find(vlm).backbone, set()
    for question in read_questions(data, "train")[:12:4]:
        clip = question.clip
        sample = pooling.scene_sample(backbone, clip, Pooling("names", 0.3, None), question.text, question.answer)
        assert sample.objects.valid.nonzero()[:, 0].tolist() == clip.shown(clip.masks(None))
        assert backbone.tokenizer.decode(sample.ids).count(f".\n{question.text}") == 1
        places = sample.objects.weights.nonzero().tolist()
        for index, token in places:
            before = backbone.tokenizer.decode(sample.ids[sample.visual.nonzero().max() + 1 : token + 1])
            assert before.endswith(clip.names[index]) and "The scene contains:" in before and "." not in before
        orders.add(places == sorted(places, key=lambda place: place[1]))
    assert False in orders


@pytest.mark.parametrize("family, centre", [("qwen25", 17), ("internvl", 18), ("onevision", 21), ("qwen35", None)])
def test_the_papers_bands_are_the_defaults_for_its_models(models, family, centre, tmp_path):
    folder = shutil.copytree(models[family], tmp_path / "big")
    config = json.loads((folder / "config.json").read_text())
    config["text_config"] |= dict(hidden_size=3584, num_hidden_layers=28, layer_types=["full_attention"] * 28)
    (folder / "config.json").write_text(json.dumps(config))
    args = train_dirichlet.parse_args(["--model", str(folder), "--data", "d", "--out", "o", "--no-basis"])
    assert checkpoint.find(models[family]).backbone.paper_layer is None
    if centre is None:
        with pytest.raises(UserError, match="give --lora-layers"):
            train_dirichlet.follow_probe(args)
    else:
        train_dirichlet.follow_probe(args)
        assert args.lora_layers == [*range(centre - 4, centre + 5)] and args.loss_layers == [
            *range(centre - 2, centre + 3)
        ]


def test_the_remote_code_internvl_is_pointed_to_its_hf_checkpoint(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "internvl_chat", "auto_map": {"AutoConfig": "x.Y"}}')
    with pytest.raises(UserError, match="InternVL3-8B-hf"):
        checkpoint.find(tmp_path)


@pytest.mark.slow
def test_roi_maps_are_brightest_where_the_image_looks_like_the_box(vlm, vggt, tmp_path, monkeypatch):
    build = checkpoint.load

    def local_vlm(*arguments):
        model = build(*arguments)
        make_local(*model.backbone.towers(model.stock))
        return model

    monkeypatch.setattr(checkpoint, "load", local_vlm)
    monkeypatch.setattr(vggt_module, "load_vggt", lambda *args, **options: make_local(load_vggt(*args, **options)))
    image = Image.new("RGB", (896, 448), "blue")  # two red squares, and the box is on one of them
    image.paste("red", (224, 0, 448, 224))
    image.paste("red", (672, 224, 896, 448))
    image.save(tmp_path / "image.png")
    flags = dict(model=vlm, geometry=vggt, image=tmp_path / "image.png", out=tmp_path / "roi")
    maps = load_file(script("probe roi", box=[260, 40, 400, 180], **flags) / "similarity.safetensors")
    assert {"geometry_1", "geometry_2", "geometry_3", "vision_1"} <= maps.keys()
    backbone = checkpoint.find(vlm).backbone
    (view,) = backbone.view([image], False)
    view = view.crop((0, 0, view.width * backbone.seen, view.height * backbone.seen))
    for values in maps.values():
        red = np.asarray(view.resize(values.shape[::-1], Image.Resampling.BOX))[..., 0]  # cells on an edge are neither
        assert values[red > 250].min() > values[red < 5].max()
    with pytest.raises(UserError, match="X2 <= 896"):
        script("probe roi", box=[0, 0, 900, 10], **flags)
