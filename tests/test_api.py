"""`topofuse.load`, against the stock model and against evaluate.py."""

import pytest
import torch
from PIL import Image

import topofuse
from bench.baselines import stock_inputs
from helpers import fuse, load, noise, python, save, script


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pictures")
    for number, image in enumerate(noise(3)):
        image.save(folder / f"{number}.png")
    return sorted(folder.iterdir())


@pytest.fixture(scope="module")
def model(smolvlm):
    return topofuse.load(smolvlm, device="cpu")


@torch.no_grad()
def test_logits_and_states_equal_the_stock_models(vlm, pictures):
    model = topofuse.load(str(vlm), device="cpu", clips_as="images")
    inputs = stock_inputs(model.vlm.backbone, noise(2), "How many?")
    stock = model.vlm.stock(**inputs, output_hidden_states=True)
    torch.testing.assert_close(model.logits(pictures[:2], "How many?"), stock.logits[0, -1], atol=2e-4, rtol=1e-4)

    states = model.visual_states(pictures[:2], layers=[0, 3])
    assert list(states) == [0, 3] and states[3].ndim == 4 and len(states[3]) == 2
    if vlm.name != "onevision":  # whose image token also stands for a learnt newline
        visual = inputs["input_ids"] == model.vlm.backbone.config.image_token_id
        torch.testing.assert_close(states[3].flatten(0, 2), stock.hidden_states[4][visual], atol=2e-4, rtol=1e-4)


def test_every_form_of_media_gives_the_same(model, pictures):
    expected = model.logits(pictures, "Where?")
    for media in ([str(path) for path in pictures], noise(3), [pictures[0], *noise(3)[1:]], pictures[0].parent):
        torch.testing.assert_close(model.logits(media, "Where?"), expected)
    torch.testing.assert_close(model.logits(Image.open(pictures[0]), "Where?"), model.logits(pictures[0], "Where?"))
    assert len(model.visual_states(pictures[0].parent, [1], frames=2)[1]) == 2


def test_ask_gives_the_scripts_replies_one_by_one_or_together(model, smolvlm, pictures, capsys):
    replies = model.ask(pictures[0], ["Where?", "Why?"], max_new_tokens=4)
    assert replies == [model.ask(pictures[0], text, max_new_tokens=4) for text in ("Where?", "Why?")] and all(replies)
    script("evaluate ask Where? Why?", model=smolvlm, media=pictures[0], max_new_tokens=4)
    assert capsys.readouterr().out == f"Q: Where?\nA: {replies[0]}\n\nQ: Why?\nA: {replies[1]}\n"


def test_two_models_are_open_at_once_and_give_float32(model, smolvlm, dinov2, pictures, tmp_path):
    save(fuse(load(smolvlm), dinov2), tmp_path / "fused")
    before = model.logits(pictures, "Where?")
    state = torch.get_rng_state()
    fused = topofuse.load(tmp_path / "fused", device="cpu", dtype="bfloat16")
    assert torch.equal(torch.get_rng_state(), state)
    theirs = fused.logits(pictures, "Where?")
    assert theirs.dtype == fused.visual_states(pictures, [2])[2].dtype == torch.float32
    assert (theirs - before).abs().max() > 0.5 and torch.equal(model.logits(pictures, "Where?"), before)


def test_long_work_shows_progress(model, capsys):
    model.ask(noise(32, (8, 8)), "Where?", max_new_tokens=1)
    assert "reading 32 frames" in capsys.readouterr().err


def test_mistakes_name_arguments_and_not_flags(model, smolvlm, pictures, tmp_path):
    for call, message in (
        (lambda: topofuse.load(tmp_path), "^model .* holds neither a model"),
        (lambda: topofuse.load(smolvlm, resize="big"), "^resize "),
        (lambda: topofuse.load(smolvlm, dtype="int8"), "^dtype "),
        (lambda: topofuse.load(smolvlm, device="abacus"), "^device "),
        (lambda: topofuse.load(smolvlm, clips_as="video"), "^clips_as "),
        (lambda: model.ask(tmp_path / "gone.png", "Where?"), "gone.png"),
        (lambda: model.ask([], "Where?"), "^media "),
        (lambda: model.ask(pictures, None), "^question "),
        (lambda: model.ask(pictures, "Where?", frames=0), "^frames "),
        (lambda: model.visual_states(pictures, [6]), "^layers .* from 0 to 5"),
    ):
        with pytest.raises(topofuse.UserError, match=message) as caught:
            call()
        assert "--" not in str(caught.value)


def test_importing_the_package_does_not_import_torch():
    assert python("-c", "import sys, topofuse; print('torch' in sys.modules)").stdout == "False\n"
