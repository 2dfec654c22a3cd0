"""Both Qwens built from their published settings, templates and vocabularies, with small random weights.

Those files are other people's, so these tests run only where they lie beside the project.
"""

import json
import shutil

import pytest
import torch
import transformers as hf
from tokenizers import pre_tokenizers

import tiny
import topofuse
from helpers import ROOT, load, noise
from test_backbones import check_against_stock
from topofuse.common.errors import UserError
from topofuse.model import checkpoint, inputs

SHARED = ROOT.parent / "shared"
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not SHARED.is_dir(), reason="the published files are not beside the project"),
]


def shrunk(family, source, folder):
    """The published folder, with the sizes of the tests' tiny model."""
    shutil.copytree(source, folder, copy_function=shutil.copyfile, ignore=shutil.ignore_patterns("*.index.json"))
    folder.chmod(0o755)
    published = hf.AutoConfig.from_pretrained(folder)
    config = tiny.FAMILIES[family]()[0]
    for name in ("vocab_size", "eos_token_id", "bos_token_id"):
        setattr(config.text_config, name, getattr(published.text_config, name))
    for name in ("image_token_id", "video_token_id", "vision_start_token_id", "vision_end_token_id"):
        setattr(config, name, getattr(published, name))
    torch.manual_seed(0)
    hf.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def qwen25(tmp_path_factory):
    """It has vocab.json, and no tokenizer.json."""
    return shrunk("qwen25", SHARED / "real/models/qwen2.5-vl-7b", tmp_path_factory.mktemp("published") / "qwen25")


@pytest.fixture(scope="module")
def qwen35(tmp_path_factory):
    """Its vocabulary is the byte alphabet, then the merges in order, and then padding."""
    folder = shrunk("qwen35", SHARED / "real/models/qwen3.5", tmp_path_factory.mktemp("published") / "qwen35")
    lines = (folder / "merges.txt").read_text(encoding="utf-8").split("\n")
    merges = [tuple(line.split(" ")) for line in lines if line and not line.startswith("#version")]
    words = list(dict.fromkeys([*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]))
    words += [f"[PAD{number}]" for number in range(len(words), 248_044)]
    (folder / "vocab.json").write_text(json.dumps({word: number for number, word in enumerate(words)}))
    hf.Qwen2Tokenizer.from_pretrained(folder).backend_tokenizer.save(str(folder / "tokenizer.json"))
    return folder


@pytest.mark.parametrize("clips_as", ["images", "video"])
@pytest.mark.parametrize("family", ["qwen25", "qwen35", "qwen35 that thinks"])
def test_ids_positions_logits_and_replies_equal_the_stock_path(request, tmp_path, family, clips_as):
    folder = request.getfixturevalue(family[:6])
    if "thinks" in family:
        folder = shutil.copytree(folder, tmp_path / "model")
        shutil.copyfile(SHARED / "real/models/templates/qwen3_5_think.jinja", folder / "chat_template.jinja")
    check_against_stock(load(folder, clips_as=clips_as), noise(3, (96, 65)), tiny.TRAITS[family[:6]])


def test_a_system_turn_and_reasoning_are_written_as_the_published_template_does(qwen35):
    said = {"system": "Be brief.", "user": "Is it near?", "assistant": "<think>\nIt is.\n</think>\n\nyes"}
    backbone = checkpoint.find(qwen35).backbone
    ours = inputs.tokenize(backbone, [(said["user"], said["assistant"])], inputs.NO_FRAMES, said["system"])
    theirs = backbone.processor.apply_chat_template([{"role": role, "content": text} for role, text in said.items()])
    assert backbone.tokenizer.decode(ours.ids) == theirs


def test_qwen35_without_its_tokenizer_json_is_refused_by_that_name(qwen35, tmp_path):
    folder = shutil.copytree(qwen35, tmp_path / "model", ignore=shutil.ignore_patterns("tokenizer.json"))
    with pytest.raises(UserError, match=r"copy tokenizer\.json"):
        load(folder)


def test_a_checkpoint_of_spatialstack_s_own_code_gives_its_recorded_logits():
    folder = SHARED / "conformance/released"
    model = topofuse.load(folder / "checkpoint", device="cpu")
    assert model.vlm.fusion.settings["norm"] == "layer"
    recorded = [json.loads(line) for line in (folder / "expected.jsonl").read_text().splitlines()]
    assert len(recorded) == 2
    for row in recorded:
        found = model.logits([folder / name for name in row["images"]], row["question"])
        torch.testing.assert_close(found, torch.tensor(row["first_token_logits"]), atol=1e-4, rtol=0)
