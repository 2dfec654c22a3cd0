"""A merged fused model in the real TRL and the real `transformers serve`. `make test-ecosystem` installs them."""

import re
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

import topofuse
import topofuse.hf
from helpers import ROOT, load, noise
from test_hf import CLOSE, encoder_calls, exports, first_logits, open_auto  # noqa: F401
from topofuse.model.inputs import conversation

pytestmark = pytest.mark.ecosystem
FAMILIES = ["smolvlm", "qwen35", "onevision"]  # plain positions, M-RoPE, and a newline among the image's tokens
QUIET = dict(max_steps=1, bf16=False, report_to=[], use_cpu=True, logging_steps=1, learning_rate=1e-2)
IMAGES = [noise(1, (120, 80)), [*noise(1, (96, 64), seed=1), *noise(1, (50, 90), seed=2)]]


def example_with(words):
    """The block of docs/tools.md that has these words."""
    blocks = re.findall(r"(?ms)^```py\n(.*?)^```", (ROOT / "docs/tools.md").read_text(encoding="utf-8"))
    (block,) = [block for block in blocks if words in block]
    return block


def mergers(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.model.fusion.parameters()])


@pytest.mark.parametrize("family", FAMILIES)
def test_sft_starts_from_the_trainers_loss_and_its_checkpoint_opens(models, exports, family, tmp_path):  # noqa: F811
    import datasets
    import trl

    ours, folder = exports(models[family])
    answers = ["yes", "the red cube"]
    rows = [
        {
            "prompt": [{"role": "user", "content": "Which?"}],
            "completion": [{"role": "assistant", "content": answer}],
            "images": images,
        }
        for images, answer in zip(IMAGES, answers, strict=True)
    ]
    model, processor = open_auto(folder)
    before = mergers(model)
    settings = trl.SFTConfig(tmp_path, per_device_train_batch_size=2, max_length=None, **QUIET)
    trainer = trl.SFTTrainer(
        model, settings, train_dataset=datasets.Dataset.from_list(rows), processing_class=processor
    )
    loss = trainer.train().training_loss

    turns = [[("<image>" * len(images) + "Which?", answer)] for images, answer in zip(IMAGES, answers, strict=True)]
    batch = ours.vlm.collate([conversation(ours.vlm.backbone, *each) for each in zip(turns, IMAGES, strict=True)])
    assert loss == pytest.approx(float(torch.nn.functional.cross_entropy(ours.vlm(batch)[0], batch.targets)), abs=1e-4)
    assert not torch.equal(mergers(model), before)
    found = topofuse.load(tmp_path / "checkpoint-1", "cpu").logits(IMAGES[1], "Which?")
    torch.testing.assert_close(found, first_logits(model.eval(), processor, *IMAGES[1], "Which?"), **CLOSE)


@pytest.mark.parametrize("family", FAMILIES)
def test_grpo_trains_the_mergers_and_encodes_each_prompt_once(models, exports, encoder_calls, family, tmp_path):  # noqa: F811
    import datasets
    import trl

    model, processor = open_auto(exports(models[family])[1])
    before = mergers(model)
    rows = [{"prompt": [{"role": "user", "content": "Which?"}], "images": images} for images in IMAGES]
    settings = trl.GRPOConfig(
        tmp_path, num_generations=4, per_device_train_batch_size=4, gradient_accumulation_steps=2,
        max_completion_length=4, generation_kwargs={"suppress_tokens": [model.config.image_token_id]}, **QUIET,
    )  # fmt: skip

    def reward(completion_ids, **_):
        return [float(sum(ids) % 7) for ids in completion_ids]

    encoder_calls.clear()
    trl.GRPOTrainer(model, reward, settings, datasets.Dataset.from_list(rows), processing_class=processor).train()
    assert len(encoder_calls) == len(rows)
    assert not torch.equal(mergers(model), before)


def test_the_grpo_example_runs(smolvlm, exports, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.chdir(tmp_path)
    noise(1)[0].save("photo.jpg")
    model, processor = open_auto(exports(smolvlm)[1])
    exec(example_with("GRPOTrainer"), {"model": model, "processor": processor})
    assert load("out/grpo/merged").fusion


def test_the_server_answers_the_example_as_ask_does(models, exports, tmp_path, monkeypatch):  # noqa: F811
    ours, folder = exports(models["qwen25"])
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    noise(1)[0].save("photo.jpg")
    Path("out").mkdir()
    Path("out/merged").symlink_to(folder)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    command = f"serve out/merged --trust-remote-code --device cpu --host 127.0.0.1 --port {port}"
    with subprocess.Popen([sys.executable, "-m", "transformers.cli.transformers", *command.split()]) as server:
        try:
            for _ in range(300):
                assert server.poll() is None
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(1)
            names = {}
            exec(example_with("OpenAI").replace("8000", str(port)), names)
        finally:
            server.terminate()
    reply = names["reply"].choices[0].message.content
    assert reply.strip() == ours.ask("photo.jpg", "Where is the sofa?", max_new_tokens=16) != ""
