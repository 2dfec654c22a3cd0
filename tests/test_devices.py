"""Every script and family away from the host: on CUDA where there is one, and elsewhere on a pretend GPU.

Each run must give the results of the same run on the CPU.
"""

import contextlib
import importlib.util
import json
import warnings
from collections import Counter

import pytest
import torch
from safetensors.torch import load_file

import pretend_gpu
import tiny
import topofuse
from helpers import in_new_process, load, log, noise, rows, script, tensors
from topofuse.common import devices, ranks
from topofuse.common.errors import UserError
from topofuse.model import api, batch, checkpoint
from topofuse.training.log import TrainingLog

CUDA = torch.cuda.is_available()
MOST_WAITS = 12  # in a step of two micro-batches whose features are cached
only_cuda = pytest.mark.skipif(not CUDA, reason="needs CUDA")
only_pretend = pytest.mark.skipif(CUDA, reason="tests the pretend GPU")
FAMILIES = [name if name == "qwen35" else pytest.param(name, marks=pytest.mark.slow) for name in tiny.FAMILIES]


class Cuda:
    """A real GPU raises its own faults, and PyTorch can warn of each wait."""

    def __init__(self, caught):
        self.caught = caught
        self.faults = {}

    @property
    def waits(self):
        return Counter(f"{w.filename}:{w.lineno}" for w in self.caught if "synchroniz" in str(w.message))


@contextlib.contextmanager
def on_the_device():
    """Whatever is given --device cuda in this block runs there. Yields its faults and waits."""
    if CUDA:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                yield Cuda(caught)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        return

    gpu = pretend_gpu.PretendGpu()
    load_stock = checkpoint.load_stock

    def loaded_there(weights, device, dtype):  # transformers loads in threads, which a mode does not reach
        model = load_stock(weights, pretend_gpu.HOST, dtype)
        gpu.place([*model.parameters(), *model.buffers()])
        return model

    def placing(load_encoder):
        def loaded(encoder, device, dtype, last_layer):
            load_encoder(encoder, pretend_gpu.HOST, dtype, last_layer)
            gpu.place([*encoder.model.parameters(), *encoder.model.buffers()])
            encoder.device = device

        return loaded

    with pytest.MonkeyPatch.context() as patch, gpu:
        for module in (devices, api):
            patch.setattr(module, "pick_device", lambda name: pretend_gpu.DEVICE)
        patch.setattr(checkpoint, "load_stock", loaded_there)
        patch.setattr(topofuse.geometry.Encoder, "load", placing(topofuse.geometry.Encoder.load))
        yield gpu


def both_ways(command, out, **flags):
    """The output folders of a command on the CPU and on the device."""
    plain = script(command, out=out / "cpu", device="cpu", **flags)
    with on_the_device() as device:
        there = script(command, out=out / "device", device="cuda", dtype="float32", **flags)
    assert not device.faults
    return plain, there


@pytest.fixture(scope="module")
def few(tmp_path_factory):
    flags = dict(
        scenes=5, frames=2, size=112, trajectories=1, questions=2, objects=[5, 6], counterfactuals=1, depth=True
    )
    return script("render_scenes", out=tmp_path_factory.mktemp("few"), workers=1, **flags)


@pytest.mark.slow
@pytest.mark.parametrize(
    "family",
    [name if name in ("qwen35", "smolvlm") else pytest.param(name, marks=pytest.mark.long) for name in tiny.FAMILIES],
)
def test_every_script_gives_the_cpus_results(models, vggt, few, tmp_path, family):
    shared = dict(model=models[family], data=few, resize="native")
    probes = both_ways("probe layers", tmp_path / "probe", threshold=0.02, show=[], rank_sweep=[1], **shared)
    torch.testing.assert_close(*(load_file(p / "scores.safetensors")["raw/ratio"] for p in probes), atol=2e-3, rtol=0)

    # Adapters start from the device's own random numbers, so a run is compared where they still add nothing.
    training = dict(steps=2, batch_size=2, lr=0, workers=0, save_every=1, activation_checkpointing=True, **shared)
    shaping = dict(probe=probes[0], lora_layers="3-4", pack=True, cache_dir=tmp_path / "cache")
    for name, own in (
        ("train_dirichlet", shaping | dict(eval_scenes=2)),
        ("train_fusion", dict(geometry=vggt, merger_width=8, merger_norm="layer", micro_batch=2)),
    ):
        runs = both_ways(name, tmp_path / name, **training | own)
        plain, there = ([row["loss"] for row in log(run)] for run in runs)
        assert there == pytest.approx(plain, rel=2e-3)

    asking = shared | dict(model=runs[1], benchmark="synspat", split="all", limit=4, max_new_tokens=2, workers=0)
    for name, flags in (("shared", asking), ("blind", asking | dict(blind=True))):
        plain, there = both_ways("evaluate run", tmp_path / name, **flags)
        assert rows(there / "predictions.jsonl") == rows(plain / "predictions.jsonl")


@pytest.mark.slow
@pytest.mark.long
def test_the_other_commands_give_the_cpus_results(smolvlm, dinov2, few, tmp_path):
    shared = dict(model=smolvlm, data=few)
    both_ways("probe layers", tmp_path / "tokens", pool="tokens", **shared)
    probed, _ = both_ways("probe layers", tmp_path / "names", pool="names", basis="adjusted", **shared)
    both_ways("probe layers", tmp_path / "again", pool="names", basis="logistic", probe=probed, **shared)
    pushed = both_ways("probe steer", tmp_path / "steer", probe=probed, scenes=1, objects=1, layer=2, **shared)
    torch.testing.assert_close(*(rows(out / "trials.jsonl")[0]["readout"] for out in pushed), atol=5e-3, rtol=0.02)
    swapped = both_ways("probe counterfactual", tmp_path / "swaps", **shared)
    assert len({json.dumps(json.loads((out / "results.json").read_text())["rates"]) for out in swapped}) == 1
    image = next(few.glob("scenes/*/t0/frames/*"))
    maps = both_ways("probe roi", tmp_path / "roi", model=smolvlm, geometry=dinov2, image=image, box=[9, 9, 50, 50])
    torch.testing.assert_close(*(load_file(out / "similarity.safetensors") for out in maps), atol=2e-3, rtol=0)

    def answers(device):
        model = topofuse.load(smolvlm, device, "float32")
        return model.logits(noise(2), "Where?").numpy(), model.visual_states(noise(2), [2])[2].numpy()

    with on_the_device() as device:
        there = answers("cuda")
    assert not device.faults
    torch.testing.assert_close(there, answers("cpu"), atol=2e-3, rtol=2e-3)


@only_cuda
@pytest.mark.slow
def test_zero2_over_nccl_ends_on_the_weights_of_plain_python(models, vggt, few, tmp_path):
    pytest.importorskip("deepspeed")
    shared = dict(model=models["qwen35"], data=few, resize="native", device="cuda", steps=3, batch_size=2, lr=1e-4)
    shared |= dict(warmup=1, save_every=3)
    trainers = {
        "train_dirichlet": dict(no_basis=True, lora_layers="3-4", threshold=0.02, eval_scenes=2),
        "train_fusion": dict(geometry=vggt, merger_width=8),
    }
    cases = {
        f"{name}-{dtype}": (name, shared | own | dict(dtype=dtype))
        for name, own in trainers.items()
        for dtype in ("float32", "bfloat16")
    }
    in_new_process(
        [(name, flags | {"out": tmp_path / "zero" / case}) for case, (name, flags) in cases.items()], ranks=1
    )

    for case, (name, flags) in cases.items():
        plain = script(name, out=tmp_path / "plain" / case, **flags)
        zero = tmp_path / "zero" / case
        assert list(zero.glob("checkpoints/*/optimizer/zero2-rank0-of-1.pt"))
        exact = flags["dtype"] == "float32"
        for key in ("loss", "grad_norm"):
            found, expected = ([row[key] for row in log(run)] for run in (zero, plain))
            assert found == pytest.approx(expected, rel=2e-3 if exact else 0.03)
        if exact:
            ours, theirs = (torch.cat([x.flatten() for x in tensors(run).values()]) for run in (zero, plain))
            assert (ours - theirs).abs().mean() < 0.02 * flags["lr"]  # 2% of one Adam step


def waits_of_a_warm_step(name, flags, monkeypatch):
    """The second epoch's, by line of code."""
    totals = []
    end_step = TrainingLog.end_step

    def counted(*args, **counts):
        end_step(*args, **counts)
        totals.append(Counter(device.waits))

    monkeypatch.setattr(TrainingLog, "end_step", counted)
    with on_the_device() as device:
        script(name, device="cuda", steps=6, batch_size=2, workers=0, resize="native", **flags)
    assert not device.faults
    return totals[-1] - totals[-2]


@pytest.mark.parametrize("name", ["train_dirichlet", "train_fusion"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_step_seldom_makes_the_host_wait(models, vggt, few, tmp_path, monkeypatch, family, name):
    shaping = dict(no_basis=True, lora_layers="3-4", threshold=0.02, eval_every=0)
    own = shaping if name == "train_dirichlet" else dict(geometry=vggt, merger_width=8)
    waits = waits_of_a_warm_step(name, own | dict(model=models[family], data=few, out=tmp_path), monkeypatch)
    assert 0 < waits.total() <= MOST_WAITS, waits


@only_pretend
def test_a_planted_fault_and_a_planted_wait_are_caught(smolvlm, few, tmp_path, monkeypatch):
    flags = dict(model=smolvlm, data=few, geometry="none")
    pad = batch.pad

    def forgetful(*args):
        padded = pad(*args)
        padded.targets = padded.targets.cpu()
        return padded

    def curious(*args):
        padded = pad(*args)
        assert all(token >= 0 for token in padded.ids[0, :9])
        return padded

    monkeypatch.setattr(topofuse.model.vlm, "pad", curious)
    assert waits_of_a_warm_step("train_fusion", flags | dict(out=tmp_path / "a"), monkeypatch).total() > MOST_WAITS
    monkeypatch.undo()
    monkeypatch.setattr(topofuse.model.vlm, "pad", forgetful)
    with pytest.raises(AssertionError, match=r"train_fusion\.py:\d+: cross_entropy mixes devices"):
        both_ways("train_fusion", tmp_path / "b", steps=1, batch_size=1, workers=0, **flags)


# --- Which device is picked ---


@pytest.fixture
def no_cuda(monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))


@pytest.mark.parametrize("sign", ["driver is too old", "device count", "nvidia-smi"])
def test_a_gpu_that_cannot_be_used_is_an_error(no_cuda, monkeypatch, tmp_path, sign):
    assert devices.pick_device("auto").type == "cpu"
    if sign == "nvidia-smi":
        (tmp_path / sign).write_text("#!/bin/sh\necho 'GPU 0: NVIDIA A100'\n")
        (tmp_path / sign).chmod(0o755)
    elif sign == "device count":
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    else:
        monkeypatch.setattr(torch.cuda, "is_available", lambda: warnings.warn(f"The {sign}", stacklevel=1))
    with pytest.raises(UserError, match=r"there is a GPU.*driver.*--device cpu"):
        devices.pick_device("auto")
    assert devices.pick_device("cpu").type == "cpu"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert devices.pick_device("auto").type == "cpu"


def test_a_gpu_is_checked_before_any_weights_load(no_cuda, monkeypatch):
    ones = torch.ones
    switched = []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch, "ones", lambda size, device: ones(size))
    monkeypatch.setattr(devices, "triton_runs_on", lambda device: True)
    monkeypatch.setattr(torch.backends.cuda, "enable_cudnn_sdp", switched.append)
    monkeypatch.delenv("CC", raising=False)
    with pytest.raises(UserError, match="start fewer ranks"):
        devices.pick_device("cuda:1")
    with pytest.raises(UserError, match="needs a C compiler"):
        devices.pick_device("auto")
    monkeypatch.setenv("CC", "cc")
    assert devices.pick_device("auto") == torch.device("cuda:0") and switched == [False]


@pytest.mark.parametrize("capability, dtype", [((7, 5), "float32"), ((8, 0), "bfloat16")])
def test_the_dtype_follows_the_gpus_generation(monkeypatch, capability, dtype):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert devices.pick_dtype("auto", torch.device("cuda:0")) == dtype


def test_a_missing_package_is_named_before_any_weights_load(smolvlm, data, tmp_path, monkeypatch):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda n, *a: None if n == "deepspeed" else find_spec(n, *a))
    monkeypatch.setattr(ranks, "UNDER_TORCHRUN", True)
    monkeypatch.setattr(ranks, "joined", lambda name: contextlib.nullcontext(torch.device("cpu")))
    with pytest.raises(UserError, match="pip install deepspeed"):
        script("train_fusion", model=smolvlm, data=data, geometry="none", out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_run_says_where_it_runs_and_with_which_attention(models, capsys):
    load(models["qwen35"])
    said = capsys.readouterr().err
    assert "running on cpu" in said and "in float32" in said and "SDPA, and linear attention in PyTorch" in said
