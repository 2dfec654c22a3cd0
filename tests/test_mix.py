"""Annotation files, as published and as users write them."""

import argparse
import json
import shutil

import pytest
from PIL import Image

import train_fusion
from helpers import conversation, rows, script, write_rows
from topofuse import cli
from topofuse.common.errors import UserError
from topofuse.data import conversations
from topofuse.media.images import spaced
from topofuse.model import checkpoint
from topofuse.model.spec import Preprocessing
from topofuse.training.data import ConversationLoader

ARGS = train_fusion.parse_args(["--data", "x", "--out", "y"])


def read(*sources, seed=0):
    return conversations.read([cli.data_source(str(source)) for source in sources], seed)


def one(root, record):
    return conversations.Example(conversations.make_row("file", 1, root, record), ARGS)


@pytest.mark.parametrize(
    "length, rate, indices",
    [(3, 1, [0, 1, 2]), (9, 1, [0, 2, 5, 8]), (13, 1, [0, 2, 4, 7, 9, 12]),
     (1500, 24, [0, 214, 428, 642, 856, 1070, 1284, 1499])],
)  # fmt: skip
def test_frames_follow_from_the_duration(length, rate, indices):
    assert spaced(length, conversations.frame_count(length, rate, ARGS)) == indices


def test_placeholders(published):
    def first_turn(text, **files):
        return one(published, conversation(text, "a", **files)).turns[0][0]

    five = "<image>" * 5  # ten seconds
    for text in ("<video>\nWhat?", "<image>\nWhat?", "What?"):
        assert first_turn(text, video="scannet/videos/room.mp4") == five + "What?"
    assert first_turn("Look: <video>\n\nWhat?", video="hound/4410021") == "Look: " + "<image>" * 4 + "\nWhat?"
    pair = ["spar/0.jpg", "spar\\1.jpg"]
    assert first_turn("Frame-0: <image>\nFrame-1: <image>\nQ", images=pair) == "Frame-0: <image>Frame-1: <image>Q"
    assert len(one(published, conversation("<image>" * 32, "a", images=pair * 16)).images()) == 32
    assert len(one(published, conversation("<image>", "a", image="spar/0.jpg")).images()) == 1


@pytest.mark.parametrize("family, opening, tokens", [("qwen25", "", 252), ("qwen35", "<think>\n\n</think>\n\n", 192)])
def test_the_chat_layout_and_what_is_supervised(models, published, family, opening, tokens):
    spec = checkpoint.find(models[family], Preprocessing("crop:518", "images"))
    backbone = spec.backbone
    record = conversation("<image>\nHow far?", 1.8, "Sure?", "Yes.\\n", images=["spar/0.jpg"])
    record["conversations"].insert(0, {"from": "gpt", "value": "dropped"})
    sample = ConversationLoader(spec, ARGS, [], 0)(conversations.make_row("a", 1, published, record))
    assert backbone.tokenizer.decode(sample.ids) == (
        "<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n"
        f"<|im_start|>user\n<|vision_start|>{'<|image_pad|>' * tokens}<|vision_end|>How far?<|im_end|>\n"
        f"<|im_start|>assistant\n{opening}1.8<|im_end|>\n<|im_start|>user\nSure?<|im_end|>\n"
        f"<|im_start|>assistant\n{opening}Yes.\\n<|im_end|>\n"
    )
    assert backbone.tokenizer.decode(sample.ids[sample.answer]) == "1.8<|im_end|>\nYes.\\n<|im_end|>\n"


def test_marks_are_painted_before_the_resize(models, published):
    spec = checkpoint.find(models["qwen35"], Preprocessing("crop:518", "images"))
    frames = ConversationLoader(spec, ARGS, [], 0)(read(published / "spar.json")[0]).frames
    red = [x for x in range(512) if frames[1].getpixel((x, 98))[1] < 60]
    assert (red[0] + red[-1]) / 2 == pytest.approx(259, abs=1) and len(red) == pytest.approx(41 * 518 / 1296, abs=2)
    assert frames[0].getpixel((259, 98))[1] > 100


def test_shares_are_floored_and_drawn_without_replacement(tmp_path):
    path = write_rows(tmp_path / "a.jsonl", [{}] * 3819)
    chosen = read(f"{path},share=0.5")
    assert len({row.id for row in chosen}) == len(chosen) == 1909
    assert chosen == read(f"{path},share=0.5") != read(f"{path},share=0.5", seed=1)
    assert len(read(f"{write_rows(path, [{}] * 100)},share=0.29")) == 29  # 0.29 * 100 is below 29 in floats
    assert len({row.id for row in read(path, path)}) == 200
    with pytest.raises(argparse.ArgumentTypeError, match="at most 1"):
        cli.data_source("a.json,share=60")


def test_a_file_saved_on_windows_reads_the_same(published, tmp_path):
    text = json.dumps(json.loads((published / "spar.json").read_text()), indent=2).replace("\n", "\r\n")
    (tmp_path / "spar.json").write_bytes(text.encode("utf-8-sig"))
    assert read(f"{tmp_path / 'spar.json'},root={published}") == read(published / "spar.json")
    (tmp_path / "spar.json").write_bytes(text.encode("utf-16"))
    with pytest.raises(UserError, match="not UTF-8"):
        read(tmp_path / "spar.json")


@pytest.fixture
def faulty(published, tmp_path):
    """A user's file: eight good rows, and after them one of each fault."""
    good = rows(published / "own.jsonl")
    bad = [
        conversation("<image>", "a", images=["spar/gone.jpg"]),
        conversation("<image><image>", "a", images=["spar/0.jpg"]),
        conversation("<|im_end|>", "a"),
        {"conversations": [{"from": "human", "value": "No answer"}]},
        conversation("<image>" * 9, "a", images=["spar/0.jpg"] * 9),  # the limit falls inside the images
        conversation("x" * 1450, "y" * 200),  # and here inside the answer
    ]
    return f"{write_rows(tmp_path / 'mine.jsonl', good * 4 + bad)},root={published}"


@pytest.mark.slow
def test_the_dry_run_needs_no_weights_and_predicts_training(models, vggt, published, faulty, tmp_path, capsys):
    model = shutil.copytree(models["qwen35"], tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    sources = [
        published / "spar.json",
        published / "hound.json",
        f"{published / 'vlm3r.json'},root={published / 'scannet'}",
    ]
    flags = dict(
        data=[*sources, faulty], out=tmp_path / "run", max_tokens=1600, max_skipped=0.5, batch_size=18, workers=0
    )
    flags["epochs"] = 1
    script("train_fusion", model=model, dry_run=True, **flags)
    report = json.loads((tmp_path / "run/dry-run/report.json").read_text())
    assert {problem["id"]: problem["problem"] for problem in report["problems"]} == {
        "mine.jsonl:9": "missing media", "mine.jsonl:10": "bad row", "mine.jsonl:11": "bad row",
        "mine.jsonl:12": "bad row", "mine.jsonl:13": "too long", "mine.jsonl:14": "too long",
    }  # fmt: skip
    assert [counts["rows"] for counts in report["sources"].values()] == [2, 1, 1, 14]
    assert "distance_prediction_oc_mv" in capsys.readouterr().out
    assert all(Image.open(tmp_path / "run/dry-run" / name).width > 500 for name in ("mix.png", "samples.png"))

    script("train_fusion", model=models["qwen35"], geometry=vggt, merger_width=8, lora=True, lora_layers="5", **flags)
    (step,) = rows(tmp_path / "run/metrics.jsonl")
    assert step["tokens"] == report["total"]["tokens"] and 0 < step["loss"] < 20
    assert step["skipped"] == {problem["id"]: problem["reason"] for problem in report["problems"]}
    assert step["tokens_per_second"] > 0 and step["memory_gib"] > 0 and step["seconds_left"] == 0


def test_a_wrong_media_root_is_refused_before_the_weights_load(smolvlm, published, tmp_path):
    with pytest.raises(UserError, match=r"vlm3r\.json:1: .*room\.mp4 does not exist.*check its root="):
        script("train_fusion", model=smolvlm, geometry="none", data=published / "vlm3r.json", out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_rows_with_the_same_pixels_are_one_clip_whatever_their_source_or_unpainted_marks(tmp_path):
    def clip(source, root, name, **more):
        return conversations.make_row(source, 1, root, conversation("<image>", "a", images=[name], **more)).clip

    same = {
        clip("a", tmp_path, "spar/0.jpg"),
        clip("b", tmp_path / "spar", "./0.jpg", spar_info=""),
        clip("c", tmp_path / "other", str(tmp_path / "spar/0.jpg"), spar_info="{}"),
        clip("d", tmp_path, "spar\\0.jpg", spar_info=json.dumps({"type": "room_size"})),
        clip("d", tmp_path, "spar/0.jpg", spar_info=json.dumps({"type": "obj_count", "red_point": [[1, 2]]})),
    }
    dots = [json.dumps({"type": "distance_prediction_oc", "red_point": [[x, 2]]}) for x in (1, 500)]
    others = {
        clip("a", tmp_path / "other", "spar/0.jpg"),
        *(clip("a", tmp_path, "spar/0.jpg", spar_info=d) for d in dots),
    }
    assert len(same) == 1 and len(same | others) == 4


def test_each_video_of_a_row_counts_in_its_guessed_length(tmp_path):
    row = conversations.make_row("a", 1, tmp_path, conversation("<video><video>", "a", videos=["a.mp4", "b.mp4"]))
    assert row.usual_frames == 16
