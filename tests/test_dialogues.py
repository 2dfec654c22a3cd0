"""Conversations as other tools write them: the same one gives the same tokens, and nothing is dropped unseen."""

import base64
import copy
import json
from fractions import Fraction

import pytest
import torch
import transformers as hf

from helpers import conversation, noise, script, write_rows, write_video
from topofuse.common.errors import UserError
from topofuse.data import conversations
from topofuse.data.conversations import FrameSampling, Part
from topofuse.model import checkpoint
from topofuse.model.inputs import reply_text
from topofuse.model.spec import ModelSpec
from topofuse.training.data import ConversationLoader, row_read_otherwise

SAMPLING = FrameSampling(None, 4, 2.0)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("dialogues")
    (root / "clip").mkdir()
    for index, frame in enumerate(noise(9)):
        frame.save(root / f"clip/{index}.png")
    for name, frame in zip("ab", noise(2, seed=1), strict=True):
        frame.save(root / f"{name}.png")
    noise(1, size=(64, 96))[0].save(root / "tall.png")
    write_video(root / "v.mp4", 30)
    return root


@pytest.fixture(scope="module")
def backbone(models):
    return checkpoint.find(models["qwen25"]).backbone


def read(root, *records):
    return conversations.read([Part(write_rows(root / "rows.jsonl", records), root, Fraction(1))], 0)


def sample(backbone, root, record):
    return ConversationLoader(ModelSpec(backbone, None), SAMPLING, [], 0)(*read(root, record))


def messages(*said, roles=("user", "assistant"), **keys):
    return {"messages": [{"role": roles[i % len(roles)], "content": text} for i, text in enumerate(said)], **keys}


def text(words):
    return {"type": "text", "text": words}


def assert_same(one, other):
    assert torch.equal(one.ids, other.ids) and torch.equal(one.answer, other.answer) and one.pixels == other.pixels


TWO = ["a.png", "b.png"]
FRAMES = [f"clip/{index}.png" for index in range(9)]
IMAGES = conversation("<image><image>How far?", "1.8", images=TWO)
VIDEO = conversation("<video>How far?", "1.8", video="v.mp4")
FOLDER = conversation("<video>How far?", "1.8", video="clip")
SYSTEM = messages("Be brief.", "<image><image>How far?", "1.8", roles=("system", "user", "assistant"), images=TWO)
DOT = {"type": "distance_prediction_oc_mv", "red_point": [[500, 250]], "point_img_idx": [[1]]}
LAYOUTS = {
    "LLaMA-Factory": (IMAGES, messages("<image><image>How far?", "1.8", images=TWO)),
    "Alpaca": (IMAGES, {"instruction": "<image><image>How far?", "input": "", "output": "1.8", "images": TWO}),
    "ms-swift": (IMAGES, {"query": "<image><image>How far?", "response": 1.8, "images": TWO}),
    "TRL": (IMAGES, messages([{"type": "image"}] * 2 + [text("How far?")], [text("1.8")], images=TWO)),
    "TRL, exported": (IMAGES, messages(
        [*({"type": "image", "index": i, "text": None} for i in (0, 1)), text("How far?") | {"index": None}],
        [text("1.8")], images=[{"bytes": None, "path": name} for name in TWO], videos=None)),
    "prompt and completion": (IMAGES, {"prompt": "How far?", "completion": "1.8", "images": TWO}),
    "OpenAI": (IMAGES, messages(
        [*({"type": "image_url", "image_url": {"url": name}} for name in TWO), text("How far?")], "1.8")),
    "Qwen": (IMAGES, messages([*({"type": "image", "image": name} for name in TWO), text("How far?")], "1.8")),
    "no placeholder": (IMAGES, conversation("How far?", "1.8", images=TWO)),
    "videos": (VIDEO, messages("<video>How far?", "1.8", videos=["v.mp4"])),
    "a video part": (VIDEO, messages([{"type": "video", "video": "v.mp4"}, text("How far?")], "1.8")),
    "a video with no placeholder": (VIDEO, messages("How far?", "1.8", videos=["v.mp4"])),
    "frames": (FOLDER, conversation("<video>How far?", "1.8", video=FRAMES)),
    "frames in videos": (FOLDER, messages("<video>How far?", "1.8", videos=[FRAMES])),
    "frames in a part": (FOLDER, messages([{"type": "video", "video": FRAMES}, text("How far?")], "1.8")),
    "a system key": (SYSTEM, IMAGES | {"system": "Be brief."}),
    "a system speaker": (SYSTEM, IMAGES | {
        "conversations": [{"from": "system", "value": "Be brief."}, *IMAGES["conversations"]]}),
    "value parts": (IMAGES, messages(
        [*({"type": "image_url", "value": name} for name in TWO), {"type": "text", "value": "How far?"}], "1.8")),
    "two user turns": (IMAGES, messages(
        "<image><image>", "How far?", "1.8", roles=("user", "user", "assistant"), images=TWO)),
    "ms-swift's pairs": (IMAGES, {"conversation": [{"human": "How far?", "assistant": "1.8"}], "images": TWO}),
    "The Cauldron": (IMAGES, {"texts": [{"user": "How far?", "assistant": "1.8", "source": "x"}], "images": TWO}),
    "a question": (IMAGES, {"question": "How far?", "answer": 1.8, "media": TWO}),
    "numbered images": (IMAGES, conversation("How far?", "1.8", image="a.png", image2="b.png")),
    "a video marked in each turn": (conversation("<video>Q", "A", "Q", "A", video="v.mp4"),
                                    conversation("<video>\nQ", "A", "<video>\nQ", "A", video_path="v.mp4")),
    "marks at the top level": (IMAGES | {"spar_info": json.dumps(DOT)}, IMAGES | DOT),
}  # fmt: skip


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_sample(backbone, root, layout, capsys):
    plain, other = (sample(backbone, root, record) for record in LAYOUTS[layout])
    assert_same(plain, other)
    assert plain.frames and "warning" not in capsys.readouterr().err


def test_marks_and_a_system_turn_change_the_sample(backbone, root):
    plain = sample(backbone, root, IMAGES)
    assert sample(backbone, root, IMAGES | DOT).pixels != plain.pixels
    decoded = backbone.tokenizer.decode(sample(backbone, root, SYSTEM).ids)
    assert decoded == backbone.tokenizer.decode(plain.ids).replace("You are a helpful assistant.", "Be brief.")


def test_an_image_may_stand_in_the_row(backbone, root):
    urls = [f"data:image/png;base64,{base64.b64encode((root / name).read_bytes()).decode()}" for name in TWO]
    assert_same(sample(backbone, root, IMAGES | {"images": urls}), sample(backbone, root, IMAGES))


@pytest.mark.parametrize("family", ["smolvlm", "qwen35"])
def test_a_system_turn_and_reasoning_are_written_as_the_chat_template_does(models, root, family):
    said = [("system", "Be brief."), ("user", "Why?"), ("assistant", "<think>\nIt is near.\n</think>\n\nyes")]
    turns = [{"role": role, "content": [text(words)]} for role, words in said]
    backbone = checkpoint.find(models[family]).backbone
    ours = sample(backbone, root, {"messages": turns})
    theirs = hf.AutoProcessor.from_pretrained(models[family]).apply_chat_template(turns)
    # Unlike the published template, the tiny model's puts an empty think block even ahead of an answer's own.
    assert backbone.tokenizer.decode(ours.ids) == theirs.replace("<think>\n\n</think>\n\n", "")
    assert "It is near.\n</think>\n\nyes" in backbone.tokenizer.decode(ours.ids[ours.answer])


@pytest.mark.parametrize(
    "record, cause",
    [
        (conversation("Q", "A", movie="v.mp4"), "'movie' names a media file"),
        (conversation("Q", "A", image="a.png", after="b.png"), "'after' names a further media file"),
        (conversation("Q", "A", image="a.png", images=["b.png"]), "'image' names a further media file"),
        (conversation("Q", float("nan")), "marks a missing value"),
        (conversation("Q", "#N/A"), "marks a missing value"),
        (conversation("Where?", "B", options=["left", "right"]), "options would not be shown"),
        (conversation("Q", "A", video="v.mp4", start=11), "the video ends at 10"),
        (conversation("Q", "A", video="v.mp4", clip=[6, 4]), "ends at 4, and starts at 6"),
        (conversation("Q", "A", video="clip", start=1), "frames have times"),
        (conversation("<video><video>Q", "A", video="v.mp4"), "2 <video> placeholders for 1 videos"),
        (conversation("Q", "A", meta={"source": ["x/a.JPG"]}), "'meta' names a media file"),
        (conversation("Q", "A", images=["https://example.invalid/a.png"]), "web address, and media is never fetched"),
        (messages([{"type": "video", "url": "s3://bucket/v.mp4"}, text("Q")], "A"), "web address"),
        (messages([{"type": "input_audio"}], "A"), "type text, image or video"),
        (messages([{"type": "image"}, text("Q")], "A", images=TWO), "b.png', which no part"),
        (messages("Q", "A", roles=("user", "tool")), "is from 'tool'"),
        (messages("Q", "A", "Q"), "end in an answer"),
    ],
)
def test_what_cannot_be_read_makes_a_bad_row(backbone, root, record, cause):
    with pytest.raises(UserError, match=cause):
        sample(backbone, root, record)


@pytest.mark.parametrize(
    "turn, keys, cause",
    [
        (dict(images=["a.png"]), {}, "a turn names media"),
        ({}, dict(label=False), "one to avoid"),
        ({}, dict(label=0), "one to avoid"),
        ({}, dict(kto_tag=False), "one to avoid"),
        ({}, dict(images=["a.png"], audios=["a.wav"]), "cannot take"),
        (dict(value="Find <ref-object>"), dict(objects={"ref": ["sofa"]}), "not filled in"),
    ],
)
def test_what_would_train_the_wrong_thing_makes_a_bad_row(backbone, root, turn, keys, cause):
    record = conversation("Q", "A", **keys)
    record["conversations"][0] |= turn
    with pytest.raises(UserError, match=cause):
        sample(backbone, root, record)


@pytest.mark.parametrize(
    "mark", [dict(train=False), dict(training=False), dict(loss_mask=0), dict(loss=0), dict(loss_weight=0.0)], ids=str
)
def test_an_answer_outside_the_loss_makes_a_bad_row_however_it_is_marked(backbone, root, mark):
    record = conversation("Q", "A")
    record["conversations"][0] |= mark  # no question is in the loss
    assert_same(sample(backbone, root, record), sample(backbone, root, conversation("Q", "A")))
    record["conversations"][1] |= mark
    with pytest.raises(UserError, match="outside the loss"):
        sample(backbone, root, record)
    assert "now left out" in row_read_otherwise(backbone, *read(root, record), SAMPLING)


def greys(root, record):
    """The number of each frame of v.mp4 that the row shows, and None for an image."""
    frames = conversations.Example(*read(root, record), SAMPLING).images()
    return [round(frame.getpixel((0, 0))[0] / 8) if frame.size == (64, 48) else None for frame in frames]


STRETCH = {"type": "video", "video": "v.mp4", "video_start": 4, "video_end": 6}


@pytest.mark.parametrize(
    "record",
    [VIDEO | {"clip": [4, 6]}, VIDEO | {"start": "0:04", "end": "0:06"}, messages([STRETCH, text("Q")], "A")],
)
def test_a_stretch_of_a_video_gives_its_own_frames(backbone, root, record):
    assert greys(root, record) == [12, 13, 15, 17]
    assert len({row.clip for row in read(root, record, VIDEO)}) == 2
    assert "read otherwise" in row_read_otherwise(backbone, *read(root, record), SAMPLING)


def test_several_media_take_the_places_of_their_marks(backbone, root):
    record = messages([STRETCH, {"type": "image", "image": "a.png"}, {"type": "video", "video": "v.mp4"}], "A")
    assert greys(root, record) == [12, 13, 15, 17, None, 0, 7, 14, 21, 29]
    assert len(sample(backbone, root, conversation("<video>\n<video>\nQ", "A", video=["v.mp4"] * 2)).frames) == 10


def test_a_run_of_format_1_goes_on_where_its_rows_are_read_alike(backbone, root):
    skipped = conversation("Q", "A")
    skipped["conversations"][1]["weight"] = 0
    for row in read(root, IMAGES, FOLDER, SYSTEM, IMAGES | {"system": "Hi.", "id": 3, "mood": "calm"}, skipped):
        assert row_read_otherwise(backbone, row, SAMPLING) is None
    for name in ("value parts", "two user turns", "The Cauldron", "a question", "numbered images"):
        assert "read otherwise" in row_read_otherwise(backbone, *read(root, LAYOUTS[name][1]), SAMPLING)


def test_tokens_for_boxes_are_text_and_those_for_turns_and_media_are_not(backbone, root):
    backbone = copy.copy(backbone)
    backbone.processor = copy.deepcopy(backbone.processor)
    backbone.tokenizer = backbone.processor.tokenizer
    backbone.tokenizer.add_tokens(["<|box_start|>", "<|box_end|>"], special_tokens=True)
    boxed = conversation("Find it.", "<|box_start|>(10,20),(40,60)<|box_end|>")
    found = sample(backbone, root, boxed)
    assert backbone.tokenizer.convert_tokens_to_ids("<|box_start|>") == found.ids[found.answer][0]
    assert reply_text(backbone, found.ids[found.answer].tolist()) == "<|box_start|>(10,20),(40,60)<|box_end|>"
    assert "special tokens" in row_read_otherwise(backbone, *read(root, boxed), SAMPLING)
    for token in ("<|im_start|>", "<|endoftext|>", "<|vision_start|>", "<|video_pad|>"):
        with pytest.raises(UserError, match="special token"):
            sample(backbone, root, conversation("Q", token))


def test_an_image_tag_a_system_prompt_and_thinking_are_read(backbone, root, capsys):
    theirs = conversation("See <img>a.png</img>Where?", "left", system_prompt="Be brief.")
    theirs["conversations"][1] |= {"thinking": "Hm.", "name": "bot"}
    ours = conversation("See <image>Where?", "<think>\nHm.\n</think>\n\nleft", system="Be brief.", images=["a.png"])
    assert_same(sample(backbone, root, theirs), sample(backbone, root, ours))
    assert "'name' in a turn is not read" in capsys.readouterr().err


def test_a_stray_media_key_gets_one_warning(root, capsys):
    assert len(read(root, IMAGES, *[IMAGES | {"depth": "depth/a.png"}] * 3)) == 4
    (warning,) = capsys.readouterr().err.splitlines()
    assert "'depth' is not read, in rows.jsonl:2" in warning


@pytest.mark.parametrize("name", ["lines.json", "array.jsonl"])
def test_either_kind_of_json_is_read_under_either_suffix(root, name):
    records = [IMAGES, VIDEO]
    write_rows(root / name, records) if name == "lines.json" else (root / name).write_text(
        json.dumps(records, indent=1)
    )
    found = conversations.read([Part(root / name, root, Fraction(1))], 0)
    assert [json.loads(row.content) for row in found] == records


def test_the_dry_run_counts_unread_media(smolvlm, root, tmp_path):
    records = [IMAGES, IMAGES | {"images": ["a.png", "tall.png"]}, conversation("Q", "A", movie="v.mp4")]
    flags = dict(model=smolvlm, geometry="none", workers=0, dry_run=True)
    out = script("train_fusion", data=write_rows(root / "dry.jsonl", records), out=tmp_path, **flags)
    report = json.loads(next((out / "dry-run").glob("*.json")).read_text())
    assert [row["id"] for row in report["problems"]] == ["dry.jsonl:3"]
