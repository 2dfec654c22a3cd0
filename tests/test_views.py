"""What the model sees: whole pictures in their own shapes, a video's true times, and the stock processor's tiles."""

import json
from fractions import Fraction

import numpy as np
import pytest
import torch
from PIL import Image

import evaluate
import topofuse
import train_fusion
from bench.baselines import stock_inputs
from helpers import conversation, fuse, load, logits, noise, rows, save, script, write_rows, write_video
from topofuse import benchmarks
from topofuse.cache.frozen_layers import layer_keys
from topofuse.common.errors import UserError
from topofuse.data.conversations import FrameSampling, make_row
from topofuse.media import load_frames, open_frames
from topofuse.media.images import TIME
from topofuse.media.resize import Resize
from topofuse.model import checkpoint
from topofuse.model.api import Model
from topofuse.model.inputs import about_clip, about_media
from topofuse.model.spec import TRAINING, Preprocessing
from topofuse.plugins.chats import Answerer, Request
from topofuse.reports import item_pages
from topofuse.topology.pooling import coverage
from topofuse.training import dry_run
from topofuse.training.data import ConversationLoader, row_read_otherwise

SAMPLING = FrameSampling(None)
SHAPES = [(160, 96), (64, 160)]


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=2e-4, rtol=1e-4)


def shapes(folder):
    """A landscape and a portrait, also as files in this folder."""
    folder.mkdir(exist_ok=True)
    images = [noise(1, size)[0] for size in SHAPES]
    for index, image in enumerate(images):
        image.save(folder / f"{index}.png")
    return images


def prompt_text(backbone, *media):
    messages = [{"role": "system", "content": [{"type": "text", "text": backbone.system}]}] if backbone.system else []
    messages.append({"role": "user", "content": [*media, {"type": "text", "text": "Which?"}]})
    thinking = {"enable_thinking": False} if backbone.recurrent else {}
    return backbone.processor.apply_chat_template(messages, add_generation_prompt=True, **thinking)


def as_format_1(path):
    manifest = json.loads(path.read_text())
    manifest["versions"]["topofuse"] = "0.4.1"
    manifest["flags"]["resize"] = None
    path.write_text(json.dumps(manifest | {"format": 1}))


# --- fit ---


@pytest.mark.parametrize(
    "size, unit, view",
    [((3024, 4032), 32, (384, 512)), ((1920, 1080), 28, (504, 280)), ((40, 20), 32, (512, 256)),
     ((2000, 20), 32, (512, 32)), ((640, 480), 1, (518, 388))],
)  # fmt: skip
def test_fit_has_whole_tokens(size, unit, view):
    assert Resize("fit:518", unit).size(size) == view


def test_training_sees_both_ends_of_a_portrait(models):
    backbone = checkpoint.find(models["qwen35"], default=Preprocessing(TRAINING)).backbone
    image = Image.new("RGB", (360, 640))
    image.paste("red", (0, 0, 360, 8))
    image.paste("blue", (0, 632, 360, 640))
    (view,) = backbone.view([image], False)
    assert (view.size, view.getpixel((0, 0)), view.getpixel((287, 511))) == ((288, 512), (255, 0, 0), (0, 0, 255))
    assert "fit:518" in backbone.stock_differences()[0]


# --- Shapes ---


@torch.no_grad()
@pytest.mark.parametrize("family", ["qwen25", "smolvlm", "onevision"])
def test_training_and_a_folder_give_each_image_the_stock_processors_grid(models, tmp_path, family):
    model = load(models[family], clips_as="images")
    images = shapes(tmp_path / "clip")
    inputs = stock_inputs(model.backbone, images, "Which?")
    expected = model.stock(**inputs).logits[0, -1]
    assert_close(Model(model).logits(tmp_path / "clip", "Which?"), expected)

    row = make_row("a", 1, tmp_path, conversation("Which?", "this", images=["clip/0.png", "clip/1.png"]))
    sample = ConversationLoader(model.spec, SAMPLING, [], 0)(row)
    assert_close(logits(model, sample)[0], expected)
    assert dry_run.inspect(model.backbone, SAMPLING, 10**5, row).tokens == len(sample.ids)
    assert "first one's size" in row_read_otherwise(model.backbone, row, SAMPLING)


@pytest.mark.parametrize("resize", ["native", "fit:140"])
def test_a_fused_model_pads_and_masks_and_depth_follow(models, dinov2, tmp_path, resize):
    model = fuse(load(models["qwen25"], resize), dinov2)
    backbone = model.backbone
    masks = [Image.new("L", size) for size in SHAPES]
    for mask in masks:
        mask.paste(1, (8, 24, 56, 72))  # a square
    images = [Image.merge("RGB", [mask.point(lambda v: 255 * v), mask, mask]) for mask in masks]
    sample = about_media(backbone, images, is_clip=False)
    assert len({view.size for view in sample.frames}) == 1 and model.collate([sample]).geometry

    viewed = zip(sample.frames, masks, backbone.view(masks, False, masks=True), strict=True)
    for (view, mask, mask_view), numbered in zip(viewed, backbone.numbered_views(SHAPES, False), strict=True):
        left, top, right, bottom = mask_view.getbbox()
        assert (right - left) / (bottom - top) == pytest.approx(1, abs=0.03 if resize == "native" else 0.1)
        assert ((np.asarray(view)[..., 0] > 160) != np.asarray(mask_view)).mean() < 0.01
        assert np.array_equal(np.append(0, np.asarray(mask))[np.asarray(numbered)], mask_view)

    shapes(tmp_path)
    row = make_row("a", 1, tmp_path, conversation("Which?", "this", images=["0.png", "1.png"]))
    trained = ConversationLoader(model.spec, SAMPLING, [], 0)(row)
    assert dry_run.inspect(backbone, SAMPLING, 10**5, row).tokens == len(trained.ids)


@pytest.mark.parametrize("family", ["smolvlm", "onevision"])
def test_where_every_image_gets_one_square_a_mask_covers_the_tokens_that_it_would_alone(models, family):
    backbone = checkpoint.find(models[family]).backbone
    masks = [Image.new("L", size) for size in [(300, 200), (100, 240)]]
    for mask in masks:
        mask.paste(1, (20, 30, 70, 120))
    together = coverage(backbone, masks, [0], backbone.layout((1, 1), 2, False))
    alone = torch.cat([coverage(backbone, [mask], [0], backbone.layout((1, 1), 1, False)) for mask in masks], 1)
    torch.testing.assert_close(together, alone, atol=0.08, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen25", "smolvlm"])
@pytest.mark.parametrize("method", ["fused", "distilled", "plain"])
def test_every_method_trains_on_mixed_shapes(models, dinov2, tmp_path, family, method):
    shapes(tmp_path)
    data = write_rows(tmp_path / "a.jsonl", [conversation("Which?", "this", images=["0.png", "1.png"])] * 2)
    own = {"fused": dict(merger_width=8), "distilled": dict(distill=0.5), "plain": dict(geometry="none")}[method]
    flags = dict(model=models[family], data=data, geometry=dinov2, lora=True, steps=1, batch_size=2, pack=True) | own
    script("train_fusion", out=tmp_path / "run", dry_run=True, workers=0, **flags)
    run = script("train_fusion", out=tmp_path / "run", workers=1, **flags)
    assert topofuse.load(run, "cpu").logits([tmp_path / "0.png", tmp_path / "1.png"], "Which?").isfinite().all()


# --- Times ---


def write_timed(path, milliseconds):
    """Frame i is grey at level 8 i."""
    av = pytest.importorskip("av")
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", 10, width=64, height=48, pix_fmt="yuv420p")
        stream.codec_context.time_base = Fraction(1, 1000)
        for index, time in enumerate(milliseconds):
            frame = av.VideoFrame.from_ndarray(np.full((48, 64, 3), 8 * index, np.uint8))
            frame.pts = time
            frame.time_base = Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def levels(frames):
    return [round(frame.getpixel((0, 0))[0] / 8) for frame in frames]


@torch.no_grad()
@pytest.mark.parametrize("family", ["smolvlm2", "qwen25", "qwen3vl", "qwen35"])
def test_a_video_is_told_with_the_stock_processors_times(models, tmp_path, family):
    model = load(models[family])
    video = write_video(tmp_path / "v.mp4", 30, rate=Fraction(1, 4))
    frames = load_frames(video, 5)
    metadata = dict(fps=0.25, total_num_frames=30, duration=120.0, frames_indices=[0, 7, 14, 21, 29])
    text = prompt_text(model.backbone, {"type": "video"})
    options = dict(video_metadata=[metadata], do_sample_frames=False, return_tensors="pt")
    inputs = model.backbone.processor(text=text, videos=[frames], **options)
    assert about_clip(model.backbone, frames, "Which?").ids.tolist() == inputs["input_ids"][0].tolist()
    assert_close(Model(model).logits(video, "Which?", frames=5), model.stock(**inputs).logits[0, -1])


@pytest.mark.parametrize("name", ["v.mp4", "v.mkv", "v.gif"])
def test_a_variable_rate_is_sampled_evenly_in_time(tmp_path, name):
    starts = [*range(0, 2000, 100), 5000, 9000, 10000, 20000]
    if name == "v.gif":
        first, *rest = (Image.new("RGB", (8, 8), (8 * index,) * 3) for index in range(len(starts)))
        first.save(tmp_path / name, save_all=True, append_images=rest, duration=[*np.diff(starts).tolist(), 100])
    else:
        write_timed(tmp_path / name, starts)
    frames = load_frames(tmp_path / name, 5)
    assert levels(frames) == [0, 20, 22, 22, 23]  # on screen at 0, 5, 10, 15 and 20 seconds
    assert [frame.info[TIME][0] for frame in frames] == pytest.approx([0, 5, 10, 10, 20])

    row = make_row("a", 1, tmp_path, conversation("Q", "A", video=name))
    assert "evenly spaced in time" in row_read_otherwise(type("Backbone", (), {"clips_as": "images"}), row, SAMPLING)


@pytest.mark.parametrize("name", ["v.mp4", "v.mkv", "v.avi", "v.ts", "v.h264"])
def test_a_constant_rate_keeps_its_frames_though_its_stamps_are_rounded(tmp_path, name):
    video = write_video(tmp_path / name, 30, rate=Fraction(30000, 1001))
    for count in (2, 7, 12):
        assert levels(load_frames(video, count)) == [29 * index // (count - 1) for index in range(count)]
    if name == "v.h264":
        assert open_frames(video).clock is None
    else:
        assert load_frames(video, 2)[1].info[TIME] == pytest.approx((29 * 1.001 / 30, 1.001), abs=2e-3)


def test_the_same_pixels_at_another_pace_miss_the_cache_of_layers(models, tmp_path):
    backbone = checkpoint.find(models["qwen25"]).backbone
    slow, fast = (load_frames(write_video(tmp_path / f"{rate}.avi", 4, rate, "ffv1"), 4) for rate in (1, 8))
    slow, fast = (about_clip(backbone, frames, "") for frames in (slow, fast))
    assert slow.pixels == fast.pixels and layer_keys("", False, slow).clip != layer_keys("", False, fast).clip


# --- Tiles ---


@torch.no_grad()
@pytest.mark.parametrize("family", ["smolvlm", "smolvlm2", "internvl", "onevision"])
def test_stock_equals_the_stock_processor_and_generate(models, tmp_path, family):
    model = topofuse.load(models[family], "cpu", resize="stock")
    backbone, stock = model.vlm.backbone, model.vlm.stock
    (photo,) = noise(1, (200, 100))
    inputs = backbone.processor(text=prompt_text(backbone, {"type": "image"}), images=[[photo]], return_tensors="pt")
    length = inputs["input_ids"].shape[1]
    assert length > len(about_clip(backbone, [photo], "Which?").ids)
    assert_close(model.logits(photo, "Which?"), stock(**inputs).logits[0, -1])
    expected = stock.generate(**inputs, do_sample=False, repetition_penalty=1.0, max_new_tokens=5)[0, length:]
    stock.generation_config.update(do_sample=True, repetition_penalty=5.0)  # neither may reach the reply
    expected = backbone.tokenizer.decode(expected, skip_special_tokens=True).strip()
    assert model.ask(photo, ["Which?", "Why?"], max_new_tokens=5)[0] == expected != ""

    clip = write_video(tmp_path / "v.mp4", 3)
    assert torch.equal(model.logits(clip, "Which?"), topofuse.load(models[family], "cpu").logits(clip, "Which?"))


@torch.no_grad()
def test_the_plug_ins_loss_with_tiles_is_the_stock_models(smolvlm):
    model = load(smolvlm, "stock")
    (photo,) = noise(1, (200, 100))
    text = prompt_text(model.backbone, {"type": "image"})
    prompt, whole = (
        model.backbone.processor(text=each, images=[[photo]], return_tensors="pt")
        for each in (text, text + " yes<end_of_utterance>\n")
    )
    labels = whole["input_ids"].clone()
    labels[:, : prompt["input_ids"].shape[1]] = -100
    question = {"role": "user", "content": [{"type": "image", "url": photo}, {"type": "text", "text": "Which?"}]}
    ((loss, _),) = Answerer(model, 2, 2).losses([Request(lambda: [question, {"role": "assistant", "content": "yes"}])])
    assert loss == pytest.approx(model.stock(**whole, labels=labels).loss.item(), rel=1e-4)


def test_who_gets_tiles(models, dinov2, tmp_path):
    def rule(model, benchmark, *more, **options):
        words = [f"--model={model}", f"--benchmark={benchmark}", "--data=d", f"--out={tmp_path}/out", *more]
        args = evaluate.parse_args(["run", *words])
        return checkpoint.find_for(benchmarks.BENCHMARKS[benchmark], args, **options).backbone.resize.rule

    base = models["smolvlm"]
    save(load(base), tmp_path / "tuned")
    checkpoint.save_merged(load(base), tmp_path / "merged")
    save(fuse(load(base), dinov2), tmp_path / "fused")
    assert rule(base, "cvbench") == rule(base, "custom", is_public=True) == "stock"
    assert rule(base, "custom") == rule(base, "cvbench", "--resize=native") == "native"
    assert {rule(tmp_path / name, "cvbench") for name in ("tuned", "merged", "fused")} == {"native"}
    with pytest.raises(UserError, match="a fused model"):
        rule(tmp_path / "fused", "cvbench", "--resize=stock")
    with pytest.raises(SystemExit):
        train_fusion.parse_args(["--data=d", "--out=o", "--resize=stock"])

    (tmp_path / "out").mkdir()
    (tmp_path / "out/eval.json").write_text('{"format": 1, "flags": {"model": "m", "resize": null}}')
    assert rule(base, "cvbench") == "native"


# --- Results and pages ---


def questions(folder, *media):
    return write_rows(folder / "q.jsonl", [{"media": name, "question": "Which?", "answer": "yes"} for name in media])


@pytest.mark.draws
def test_results_record_the_views_and_compare_says_so_first(smolvlm, tmp_path, capsys):
    shapes(tmp_path)
    data = questions(tmp_path, "0.png", "1.png")
    flags = dict(model=smolvlm, benchmark="custom", data=data, max_new_tokens=2, workers=0)
    one, tiled, cropped = (
        script("evaluate run", out=tmp_path / name, resize=rule, **flags)
        for name, rule in (("one", "native"), ("tiled", "stock"), ("cropped", "crop:56"))
    )
    tokens = [json.loads((run / "results.json").read_text())["visual_tokens"] for run in (one, tiled)]
    assert tokens == [64, (5 + 3) / 2 * 64]
    assert Image.open(cropped / rows(cropped / "predictions.jsonl")[1]["picture"]).size == (128, 128)

    capsys.readouterr()
    out = script(f"evaluate compare {one} {tiled}", out=tmp_path / "compared")
    for text in (capsys.readouterr().out, (out / "table.md").read_text()):
        assert text.startswith("The arms saw different views of 2 items (one: --resize native")


def test_a_thumbnail_is_whole_or_absent(tmp_path):
    resource = pytest.importorskip("resource")
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, usual[1]))
    try:
        with pytest.raises((UserError, OSError)):
            item_pages.write(tmp_path, "a", noise(2))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    assert not list(tmp_path.glob("frames/*"))


@pytest.mark.parametrize("media, cause", [("v.mp4", "true times"), ("clip", "first one's size"), ("clip/0.png", None)])
def test_an_unfinished_evaluation_of_format_1_goes_on_unless_it_is_read_otherwise(models, tmp_path, media, cause):
    shapes(tmp_path / "clip")
    write_video(tmp_path / "v.mp4", 4)
    flags = dict(model=models["qwen25"], benchmark="custom", max_new_tokens=1, workers=0)
    out = script("evaluate run", data=questions(tmp_path, media, "clip/1.png"), out=tmp_path / "out", **flags)
    as_format_1(out / "eval.json")
    whole = rows(out / "predictions.jsonl")
    write_rows(out / "predictions.jsonl", whole[:1])
    if cause:
        with pytest.raises(UserError, match=f"cannot go on.*{cause}"):
            script("evaluate run", out=out)
    else:
        assert rows(script("evaluate run", out=out) / "predictions.jsonl") == whole


@pytest.mark.parametrize("size", ["big", None, -1, float("nan"), True])
def test_a_cache_size_that_is_no_size_is_refused_ahead_of_the_model(size):
    with pytest.raises(UserError, match=r"^cache_size must be"):
        topofuse.load("nowhere", cache_size=size)
