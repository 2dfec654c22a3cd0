"""The part of the lmms-eval plug-in that needs no lmms-eval. test_lmms_eval.py runs the real package."""

import math

import pytest
import torch.nn.functional as F

from helpers import fuse, load, logits, noise, write_video
from topofuse.common.errors import UserError
from topofuse.data.answers import NO_REPLY
from topofuse.media import load_frames
from topofuse.model import decoding
from topofuse.model.api import Model
from topofuse.model.inputs import about_clip, conversation
from topofuse.plugins.chats import Answerer, Request, read_chat


def user(*parts):
    content = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
    return {"role": "user", "content": content}


def image(source):
    return {"type": "image", "url": source}


def asking(*messages, **options):
    return Request(lambda: list(messages), 4, **options)


@pytest.mark.parametrize("family, fused", [("smolvlm", True), ("qwen35", False)])
def test_replies_equal_those_of_ask_and_each_scene_is_encoded_once(models, dinov2, tmp_path, family, fused):
    model = fuse(load(models[family]), dinov2) if fused else load(models[family])
    video = str(write_video(tmp_path / "v.mp4", 9))
    scenes = [[video], noise(2), noise(1, seed=1), noise(1, (64, 96), seed=2)]
    asked = [(0, "Where?"), (1, "Where?"), (2, "Why?"), (0, "How many chairs?"), (3, "Why?"), (1, "<image>\nWhy?")]
    requests = []
    for scene, question in asked:
        parts = [image(entry.copy()) if scene else {"type": "video", "url": entry} for entry in scenes[scene]]
        requests.append(asking(user(*parts, question)))

    encoded = []
    encode = model.backbone.encode
    model.backbone.encode = lambda stock, frames, layout: encoded.append(len(frames)) or encode(stock, frames, layout)
    replies = Answerer(model, frames=4, batch_size=2).generate(requests)
    assert sum(encoded) == 4 + 2 + 1 + 1
    del model.backbone.encode
    assert replies == [Model(model).ask(scenes[n], question.removeprefix("<image>\n"), 4, 4) for n, question in asked]
    assert len(set(replies)) > 1


def test_turns_spans_stops_and_losses(smolvlm, tmp_path):
    model = load(smolvlm)
    answerer = Answerer(model, frames=2, batch_size=2)
    a, b = noise(2)
    talk = [user("This:", image(a), "Where?"), {"role": "assistant", "content": "left"}, user(image(b), "And this?")]
    turns = [("This:<image>Where?", "left"), ("<image>And this?", None)]
    (expected,) = decoding.generate(model, [conversation(model.backbone, turns, [a, b])], 4)
    cut = expected[len(expected) // 2 :]
    assert answerer.generate([asking(*talk), asking(*talk, until=(cut,))]) == [expected, expected.partition(cut)[0]]

    video = write_video(tmp_path / "v.mp4", 9)
    span = {"type": "video", "url": str(video), "start_time": 1, "end_time": 2}
    ((loss, is_greedy),) = answerer.losses([asking(user(span, "Where?"), {"role": "assistant", "content": "left"})])
    sample = about_clip(model.backbone, load_frames(video, None)[3:6:2], "Where?", "left")
    assert loss == pytest.approx(F.cross_entropy(logits(model, sample), sample.ids[sample.answer]).item(), rel=1e-5)
    assert not is_greedy

    for part, cause in (({"type": "audio", "url": "a.wav"}, "holds audio"), (image("https://a.invalid/a.png"), "web")):
        with pytest.raises(UserError, match=cause):
            answerer.generate([asking(user(part, "What?"))])


@pytest.mark.parametrize(
    "text, keeps_order, expected",
    [
        ("<image>\nWhich?\nA: <image>\nB: <image>", True, "<image>Which?\nA: <image>\nB: <image>"),
        ("<image>\nWhich? A: <image> B: <image>", False, "<image><image><image>Which? A: [image 2] B: [image 3]"),
        ("A: <image> B: <image>", True, "<image><image><image>A: [image] B: [image]"),
    ],
)
def test_options_that_are_images_are_kept(text, keeps_order, expected):
    assert read_chat([user(*map(image, noise(3)), text)], keeps_order).turns == [(expected, None)]


def test_an_unreadable_item_is_skipped_and_counted(smolvlm, tmp_path, capsys):
    answerer = Answerer(load(smolvlm), frames=2, batch_size=2)
    good = user(image(*noise(1)), "Where?")
    gone = user(image(tmp_path / "gone.png"), "Where?")
    unopened = Request((tmp_path / "gone.json").read_text)
    (alone,) = answerer.generate([asking(good)])
    assert answerer.generate([asking(gone, name="task 7"), asking(good), unopened]) == [NO_REPLY, alone, NO_REPLY]
    said = capsys.readouterr().err
    assert "skipped task 7" in said and "2 of 3 requests" in said

    answer = {"role": "assistant", "content": "left"}
    lost, kept = answerer.losses([asking(gone, answer), asking(good, answer)])
    assert lost == (math.inf, False) and math.isfinite(kept[0])
