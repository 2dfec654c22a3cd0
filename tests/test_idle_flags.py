"""A flag that has no effect says so, and the command goes on."""

import re

import pytest

from helpers import conversation, noise, script, write_rows, write_video
from topofuse.common import outputs


class Reached(Exception):
    """The command got as far as its output folder."""


@pytest.fixture
def warned(smolvlm, data, probed, tmp_path, monkeypatch, capsys):
    """The flags that a command warns of before it begins its work."""

    def stop(*_):
        raise Reached

    monkeypatch.setattr(outputs, "claim", stop)
    monkeypatch.chdir(tmp_path)
    noise(1)[0].save("a.png")
    write_video(tmp_path / "v.mp4", 3)
    write_rows(tmp_path / "images.jsonl", [conversation("Q", "A", images=["a.png"] * 3)])
    write_rows(tmp_path / "video.jsonl", [conversation("Q", "A", video="v.mp4")])
    write_rows(tmp_path / "items.jsonl", [{"media": "a.png", "question": "Q", "answer": "A"}])
    usual = {
        "train_fusion": dict(data="video.jsonl", geometry="none"),
        "train_dirichlet": dict(data=data, no_basis=True, lora_layers="1-3", threshold=0.1),
        "evaluate run": dict(benchmark="synspat", data=data),
        "probe layers": dict(data=data),
    }

    def run(command, flags):
        flags = {name: {"PROBE": probed, "SCENES": f"{data},root=."}.get(value, value) for name, value in flags.items()}
        capsys.readouterr()
        with pytest.raises(Reached):
            script(command, **dict(model=smolvlm, out="out") | usual[command] | flags)
        lines = re.findall(r"warning: (.*) ha(?:s|ve) no effect", capsys.readouterr().err)
        return " ".join(lines).replace(" and ", " ")

    return run


@pytest.mark.parametrize(
    "command, flags, idle",
    [
        ("train_fusion", dict(lora=True, lora_rank=4, frames=6, min_frames=2, frame_interval=1), ""),
        ("train_fusion", dict(merger_width=8, merger_norm="rms"), "--merger-width --merger-norm"),
        ("train_fusion", dict(frames=2, min_frames=3), "--min-frames"),
        ("train_fusion", dict(frames=4, frame_interval=1), "--frame-interval"),
        ("train_fusion", dict(data="images.jsonl", frames=2, min_frames=1), "--min-frames --frames"),
        ("train_fusion", dict(data="SCENES", frames=2), "root="),
        ("train_fusion", dict(cache_size=1, ranks=2, eval_every=5), "--cache-size --eval-every --ranks"),
        ("train_fusion", dict(no_frozen_cache=True, cache_dir="cache"), "--cache-dir"),
        ("train_dirichlet", dict(baseline="2d", lambda_dir=2, schedule="cosine"), ""),
        ("train_dirichlet", dict(baseline="plain", lambda_dir=2), "--lambda-dir"),
        ("train_dirichlet", dict(baseline="shuffled", lambda_dir=0), "--baseline"),
        ("train_dirichlet", dict(pool="names", eval_every=0, eval_scenes=3), "--eval-scenes --threshold"),
        ("train_dirichlet", dict(steps=10, warmup=10, schedule="cosine"), "--schedule"),
        ("evaluate run", dict(frames=1, batch_size=2), ""),
        ("evaluate run", dict(seed=1, blind=True, frames=1), "--seed --frames"),
        ("evaluate run", dict(no_prefix_reuse=True, batch_size=2), "--batch-size"),
        ("evaluate run", dict(benchmark="custom", data="items.jsonl", frames=1), "--frames"),
        ("probe layers", dict(threshold=0.1, basis_rank=2), ""),
        ("probe layers", dict(activations="PROBE", dtype="float32"), "--model --dtype"),
        ("probe layers", dict(pool="names", threshold=0.1), "--threshold"),
    ],
)
def test_a_flag_without_effect_gets_a_warning(warned, command, flags, idle):
    assert warned(command, flags) == idle
