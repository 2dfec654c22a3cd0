"""Both trainers, run as scripts on tiny random weights."""

import argparse
import importlib.util
import itertools
import json
import math
import shutil

import peft
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file

import tiny
import train_fusion
from bench.setting import words
from helpers import (
    ROOT,
    arguments,
    conversation,
    example,
    first_gradient,
    in_new_process,
    load,
    log,
    logits,
    python,
    rows,
    script,
    subset,
    tensors,
    write_rows,
)
from topofuse.common.errors import UserError
from topofuse.training import loader, optimizer
from topofuse.training.checkpoints import Checkpoints


def needs_deepspeed(test):
    absent = not importlib.util.find_spec("deepspeed")
    return pytest.mark.slow(pytest.mark.skipif(absent, reason="needs DeepSpeed")(test))


def test_the_defaults_are_the_papers():
    import train_dirichlet
    import train_fusion

    common = ["--model", "m", "--data", "d", "--out", "o"]
    h, b = train_dirichlet.parse_args([*common, "--probe", "p"]), train_fusion.parse_args([*common, "--geometry", "g"])
    assert (h.steps, h.batch_size, h.weight_decay, h.lambda_dir) == (500, 4, 0, 1)
    assert (h.lora_rank, h.lora_alpha, h.lora_dropout) == (16, 32, 0.05)
    assert [optimizer.learning_rate(step, h) for step in (1, 25, 50, 500)] == pytest.approx([2e-6, 5e-5, 1e-4, 1e-4])
    assert (b.batch_size, b.weight_decay, b.save_every, b.max_tokens) == (64, 0.01, 1000, 12800)
    b = argparse.Namespace(**vars(b) | {"steps": 200})
    expected = [1e-5 / 6, 1e-5, 5e-6, 5e-6 * (1 + math.cos(math.pi * 193 / 194))]
    assert [optimizer.learning_rate(step, b) for step in (1, 6, 104, 200)] == pytest.approx(expected)


@pytest.mark.draws
@pytest.mark.slow
def test_a_trainer_overfits_and_its_output_gives_the_same_logits_in_a_new_process(trainer, data, tmp_path, monkeypatch):
    name, flags = trainer
    trained, finish = [], Checkpoints.finish
    monkeypatch.setattr(
        Checkpoints, "finish", lambda run, model, *more: trained.append(model) or finish(run, model, *more)
    )
    few = subset(data, tmp_path / "few", 4)
    run = script(name, **flags | dict(data=few, out=tmp_path / "run", steps=100, lr=3e-3, micro_batch=4, frames=1))
    assert log(run)[-1].get("cross_entropy", log(run)[-1]["loss"]) < 0.1 < 3 < log(run)[0]["loss"]

    script("evaluate run", model=run, benchmark="synspat", data=few, split="train", frames=1, out=tmp_path / "eval")
    assert [row["prediction"] for row in rows(tmp_path / "eval/predictions.jsonl")] == [
        row["answer"] for row in rows(few / "train.jsonl")
    ]
    python(
        "-c",
        "import sys, torch, helpers as h; torch.save(h.logits(h.load(sys.argv[1])), sys.argv[2])",
        run,
        tmp_path / "l",
    )
    assert torch.equal(torch.load(tmp_path / "l"), logits(trained[0]))
    assert Image.open(run / "curves.png").width > 500


@pytest.mark.parametrize("lora", [False, True])
def test_fusion_trains_what_it_should_and_then_needs_its_geometry(smolvlm, dinov2, data, tmp_path, lora):
    flags = dict(geometry=dinov2, merger_width=16, lora=lora, steps=3, batch_size=2, lr=1e-2)
    model, base = load(script("train_fusion", model=smolvlm, data=data, out=tmp_path, **flags)), load(smolvlm)
    assert model.fusion.pairs == [(1, 0), (2, 1), (3, 2)]
    tuned = {name.replace(".base_layer", ""): value for name, value in model.stock.state_dict().items()}
    for name, value in base.stock.state_dict().items():
        assert torch.equal(value, tuned[name]) == (lora or "vision_model" in name or "connector" in name), name
    batch = model.collate([example(model)])
    seeing = model(batch)[0]
    for (patches,) in batch.geometry.values():
        patches.tokens = torch.zeros_like(patches.tokens)
    assert (model(batch)[0] - seeing).abs().max() > 1e-3


@pytest.mark.slow
def test_the_dirichlet_term_lowers_the_ratio_and_the_output_opens_with_plain_peft(smolvlm, data, probed, tmp_path):
    flags = dict(model=smolvlm, data=subset(data, tmp_path / "few", 8), probe=probed, steps=12, batch_size=8)
    flags |= dict(micro_batch=8, lr=5e-3, warmup=0, workers=0, eval_every=0)
    plain, shaped = (log(script("train_dirichlet", out=tmp_path / str(w), lambda_dir=w, **flags)) for w in (0, 300))
    assert plain[0]["ratio"] == shaped[0]["ratio"] and shaped[-1]["ratio"] < 0.7 * plain[-1]["ratio"]
    assert all(row["loss"] == pytest.approx(row["cross_entropy"] + 300 * row["ratio"]) for row in shaped)

    ours = load(tmp_path / "300")
    stock = transformers.AutoModelForImageTextToText.from_pretrained(smolvlm)
    sample = example(ours, frames=0)
    theirs = peft.PeftModel.from_pretrained(stock, tmp_path / "300/final")
    torch.testing.assert_close(
        theirs(input_ids=sample.ids[None]).logits[0, :-1][sample.answer[1:]], logits(ours, sample)
    )
    assert not torch.allclose(logits(ours), logits(load(smolvlm)))


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.slow
def test_runs_chain_and_carry_what_they_inherit(smolvlm, dinov2, data, probed, tmp_path, lora, monkeypatch):
    flags = dict(data=data, steps=2, batch_size=2, warmup=0, workers=0, dtype="bfloat16")
    shaped = script("train_dirichlet", model=smolvlm, probe=probed, out=tmp_path / "a", lr=1e-2, **flags)
    fused = script(
        "train_fusion", model=shaped, geometry=dinov2, merger_width=16, lora=lora, out=tmp_path / "b", lr=1e-2, **flags
    )
    expected = logits(load(fused, dtype="bfloat16"))
    both = script("train_dirichlet", model=fused, probe=probed, out=tmp_path / "c", lr=0, **flags)
    final = shutil.move(both / "final", tmp_path / "elsewhere")
    for run in (shaped, fused, both):
        shutil.rmtree(run)
    monkeypatch.setenv("TOPOFUSE_WEIGHTS", f"{smolvlm}:{dinov2}")
    assert torch.equal(logits(load(final, dtype="bfloat16")), expected)
    script("evaluate run", model=final, benchmark="synspat", data=data, limit=1, out=tmp_path / "eval")


@pytest.fixture(scope="module")
def uneven(data, tmp_path_factory):
    """Eight questions from eight scenes: answers of 1 and 9 words, and a scene whose masks are empty."""
    out = shutil.copytree(data, tmp_path_factory.mktemp("uneven") / "data")
    chosen = rows(data / "train.jsonl")[::4][:8]
    write_rows(
        out / "train.jsonl", [row | {"answer": " ".join(["no"] * (1 + i % 2 * 8))} for i, row in enumerate(chosen)]
    )
    for path in (out / chosen[0]["image_path"]).parent.glob("masks/*"):
        Image.new("L", (112, 112)).save(path)
    return out


def test_one_batch_and_micro_batches_give_the_same_gradient(trainer, uneven, tmp_path):
    name, flags = trainer
    flags |= dict(data=uneven, steps=1, save_every=1, batch_size=8, lora_dropout=0 if "probe" in flags else None)
    whole, *split = (script(name, out=tmp_path / str(size), micro_batch=size, **flags) for size in (8, 3, 1))
    for run in split:
        torch.testing.assert_close(first_gradient(run), first_gradient(whole), atol=1e-5, rtol=1e-3)
        for key in {"loss", "ratio", "grad_norm"} & log(whole)[0].keys():
            assert log(run)[0][key] == pytest.approx(log(whole)[0][key], rel=1e-5)


def interrupt(run, step):
    """Leave the folder as a kill shortly after `step` would."""
    shutil.rmtree(run / "final")
    for later in sorted(run.glob("checkpoints/*")):
        if int(later.name[5:]) > step:
            later.rename(later.with_name(".partial-" + later.name))
    lines = (run / "metrics.jsonl").read_text().splitlines(keepends=True)
    (run / "metrics.jsonl").write_text("".join(lines[: step + 1]) + '{"step": 9, "lo')
    return run


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.slow
def test_a_run_stopped_in_its_second_epoch_ends_where_an_unbroken_one_does(trainer, uneven, tmp_path, dtype):
    name, flags = trainer
    flags |= dict(data=uneven, steps=6, save_every=3, dtype=dtype)
    whole = script(name, out=tmp_path / "whole", **flags)
    resumed = interrupt(shutil.copytree(whole, tmp_path / "resumed"), 3)
    with pytest.raises(UserError, match=r"not finished.*step-0000003"):
        load(resumed)
    script(name, out=resumed, **flags | {"workers": 1})
    torch.testing.assert_close(tensors(resumed), tensors(whole), atol=0, rtol=0)
    assert log(resumed) == log(whole)
    assert sorted(log(whole)[2]["samples"] + log(whole)[3]["samples"]) == sorted(
        r["id"] for r in rows(uneven / "train.jsonl")
    )
    with pytest.raises(UserError, match=r"different run.*--lr"):
        script(name, out=whole, **flags | {"lr": 0.5})


def test_bf16_updates_smaller_than_its_precision_add_up():
    weight = torch.nn.Parameter(torch.ones(2, 2, dtype=torch.bfloat16))
    adam = optimizer.Optimizer([weight], 0.0)
    for _ in range(250):
        adam.backward(weight.sum(), True)
        adam.step(1e-3)
    assert weight.tolist() == [[0.75, 0.75]] * 2


def test_a_mid_run_checkpoint_remembers_its_resize_and_old_ones_are_pruned(trainer, tmp_path):
    name, flags = trainer
    script(name, out=tmp_path, resize="crop:84", save_every=1, **flags)
    assert [path.name for path in sorted(tmp_path.glob("checkpoints/*"))] == ["step-0000003", "step-0000004"]
    loaded, trained = example(load(tmp_path / "checkpoints/step-0000003")), example(load(flags["model"], "crop:84"))
    assert loaded.frames == trained.frames and loaded.frames[0].width == 84 and torch.equal(loaded.ids, trained.ids)


def test_an_unreadable_sample_is_skipped_by_id_and_too_many_stop_the_run(trainer, uneven, tmp_path, capsys):
    name, flags = trainer
    data = shutil.copytree(uneven, tmp_path / "data")
    bad = rows(data / "train.jsonl")[3]
    (data / bad["image_path"] / "001.png").write_bytes(b"not an image")
    run = script(name, **flags | dict(data=data, out=tmp_path / "run", steps=2))
    assert [name for row in log(run) for name in row["skipped"]] == [bad["id"]]
    assert f"skipped {bad['id']}: cannot read the image" in capsys.readouterr().err
    with pytest.raises(UserError, match="over --max-skipped"):
        script(name, **flags | dict(out=tmp_path / "short", max_tokens=20))


def test_a_loss_that_is_not_finite_stops_the_run_and_names_the_samples(trainer, tmp_path):
    name, flags = trainer
    with pytest.raises(UserError, match=r"not finite, on s_\w+"):
        script(name, **flags | dict(out=tmp_path, lr=1e30, save_every=1))
    assert all(value.isfinite().all() for path in tmp_path.rglob("*.safetensors") for value in load_file(path).values())


def test_wrong_layers_and_probes_are_refused_before_anything_is_written(smolvlm, data, uneven, probed, tmp_path):
    flags = dict(model=smolvlm, data=data, probe=probed, steps=1, out=tmp_path / "run")
    unmasked = subset(uneven, tmp_path / "unmasked", 1)
    for change, message in (
        ({"lora_layers": "2-9"}, "--lora-layers names layer 9"),
        ({"lora_layers": "4-5", "loss_layers": "1"}, "below the first LoRA layer"),
        ({"model": tiny.save_vlm("smolvlm", tmp_path / "other", seed=1)}, "made for another model"),
        ({"probe": data}, "no report.json"),
        ({"pool": "names"}, "made with --pool mask"),
        ({"data": unmasked}, "0 of the first 1 clips"),
    ):
        with pytest.raises(UserError, match=message):
            script("train_dirichlet", **flags | change)
    assert not (tmp_path / "run").exists()


# --- ZeRO-2 ---


@pytest.fixture(scope="module")
def two_ranks(models, smolvlm, dinov2, vggt, published, probed, data, uneven, tmp_path_factory):
    """Each case run twice: by one plain process, and by two ranks that accumulate over two micro-batches or more."""
    root = tmp_path_factory.mktemp("zero2")
    shared = dict(model=smolvlm, data=uneven, steps=4, batch_size=4, lr=1e-3, warmup=1, workers=0, save_every=2)
    cases = {
        "dirichlet": ("train_dirichlet", shared | dict(probe=probed, lambda_dir=3, eval_every=2, eval_scenes=3)),
        "fusion": ("train_fusion", shared | dict(geometry=dinov2, merger_width=16, activation_checkpointing=True)),
    }
    for case, (name, flags) in list(cases.items()):
        cases[case + "-gradient"] = name, flags | dict(steps=1, save_every=1, batch_size=8)
        cases[case + "-bf16"] = name, flags | dict(dtype="bfloat16")
    summed = dict(data=data, dtype="bfloat16", steps=1, save_every=1, batch_size=2, eval_every=0)
    cases["dirichlet-summed"] = "train_dirichlet", cases["dirichlet"][1] | summed
    # One sample per rank and step, so a rank meets a text-only sample, and a skipped one, while the other has images.
    broken = write_rows(root / "broken.jsonl", [conversation("Hi", "no"), conversation("<image>", "no")])
    mixed = dict(
        model=models["qwen35"], geometry=vggt, resize="crop:96", batch_size=2, steps=4, seed=4, max_skipped=0.5
    )
    mixed["lr"] = 1e-4  # at ten times that, this model magnifies rounding about fivefold with every step
    mixed["data"] = [published / "spar.json", published / "hound.json", published / "own.jsonl", broken]
    cases["mixed"] = "train_fusion", cases["fusion"][1] | mixed
    # Rows of many lengths, dealt by cost into micro-batches that are filled to the budget.
    cases["dealt"] = "train_fusion", cases["mixed"][1] | dict(batch_size=12, steps=1, save_every=1)
    # A step has two packs, or one and nothing for the other rank.
    cases["packed"] = (
        "train_dirichlet",
        cases["dirichlet"][1]
        | dict(
            data=subset(data, root / "few", 7), pack=True, lora_layers="2-4", cache_dir=root / "cache", eval_every=0
        ),
    )
    cases["probe"] = "probe layers", dict(model=smolvlm, data=uneven, threshold=0.1, show=[])
    cases["evaluate"] = (
        "evaluate run",
        dict(model=smolvlm, data=uneven.parent / "all", benchmark="synspat", split="all"),
    )
    shutil.copytree(uneven, uneven.parent / "all")
    for case, (name, flags) in cases.items():
        script(name, out=root / "plain" / case, **flags)
    in_new_process([(name, flags | {"out": root / "zero" / case}) for case, (name, flags) in cases.items()], ranks=2)
    return root, cases


@needs_deepspeed
@pytest.mark.parametrize("case", ["dirichlet", "fusion"])
def test_two_zero2_ranks_end_on_the_weights_of_one_process(two_ranks, case):
    plain, zero = (two_ranks[0] / how / case for how in ("plain", "zero"))
    assert len(list(zero.glob("checkpoints/step-0000004/optimizer/zero2-*"))) == 2
    torch.testing.assert_close(tensors(zero), tensors(plain), atol=2e-5, rtol=0)  # 2% of one Adam step
    for ours, theirs in zip(log(zero), log(plain), strict=True):
        assert ours["samples"] == theirs["samples"]
        assert [ours["loss"], ours["grad_norm"]] == pytest.approx([theirs["loss"], theirs["grad_norm"]], rel=1e-4)

    plain, zero = (first_gradient(two_ranks[0] / how / f"{case}-gradient") for how in ("plain", "zero"))
    torch.testing.assert_close(zero[zero != 0].sort().values, plain[plain != 0].sort().values, atol=1e-6, rtol=1e-3)
    plain, zero = (log(two_ranks[0] / how / f"{case}-bf16") for how in ("plain", "zero"))
    assert [row["grad_norm"] for row in zero] == pytest.approx([row["grad_norm"] for row in plain], rel=0.03)


def assert_same_up_to_rounding(run, plain, steps=4, lr=1e-4):
    """Every weight must agree to 2% of one Adam step, plus what rounding alone can do to it.

    Adam divides a gradient by its own size. The order of a sum moves an element of the gradient, whose norm is clipped
    to 1, by up to 1e-8. That matters only where the element is itself tiny, as those of `A_log` are, at 4e-7.
    """
    state = torch.load(plain / f"checkpoints/step-{steps:07}/optimizer/plain.pt")
    found = tensors(run)
    assert found.keys() == tensors(plain).keys()
    for name, expected in tensors(plain).items():
        allowed = torch.full_like(expected, 0.02 * lr)
        for number, master in enumerate(state["masters"]):
            if number in state["adam"]["state"] and torch.equal(master, expected):
                size = (state["adam"]["state"][number]["exp_avg_sq"] / (1 - 0.999**steps)).sqrt()
                noise = (1e-8 / size).clamp(max=1)
                allowed += steps * lr * noise * (size > 0)
                break
        assert ((found[name] - expected).abs() <= allowed).all(), name


@needs_deepspeed
@pytest.mark.parametrize("fault", ["one step has the wrong sign", "one small tensor is 30% off in one step"])
def test_that_comparison_catches_a_wrong_gradient(two_ranks, tmp_path, monkeypatch, fault):
    root, cases = two_ranks
    step = optimizer.Optimizer.step
    calls = itertools.count(1)

    def faulty(self, lr):
        if next(calls) == 2:
            reached = [parameter for parameter in self.parameters if parameter.grad is not None]
            for parameter in [min(reached, key=torch.numel)] if "small" in fault else reached:
                parameter.grad *= 0.7 if "small" in fault else -1
        return step(self, lr)

    monkeypatch.setattr(optimizer.Optimizer, "step", faulty)
    script(cases["mixed"][0], out=tmp_path, **cases["mixed"][1])
    with pytest.raises(AssertionError, match="safetensors/"):
        assert_same_up_to_rounding(tmp_path, root / "plain/mixed")


@needs_deepspeed
def test_a_rank_with_a_text_only_or_skipped_sample_neither_hangs_nor_drifts(two_ranks):
    plain, zero = (two_ranks[0] / how / "mixed" for how in ("plain", "zero"))
    for lone in ("own.jsonl:1", "broken.jsonl:2"):
        assert any(
            lone in row["samples"] and any(n[:4] in ("spar", "houn") or n == "own.jsonl:2" for n in row["samples"])
            for row in log(zero)
        )
    assert_same_up_to_rounding(zero, plain)
    assert [row["grad_norm"] for row in log(zero)] == pytest.approx([row["grad_norm"] for row in log(plain)], rel=1e-4)
    assert [row["skipped"] for row in log(zero)] == [row["skipped"] for row in log(plain)]


@needs_deepspeed
def test_dealing_by_cost_gives_two_ranks_the_gradient_of_one_row_at_a_time(two_ranks, tmp_path):
    root, cases = two_ranks
    name, flags = cases["dealt"]
    args = train_fusion.parse_args(words(out=tmp_path, **flags))
    run, _, _ = train_fusion.set_up(args)
    dealer = loader.Dealer(run.data.rows, run.load, run.batching)
    assert any(len(micro_batch) > 1 for rank in (0, 1) for micro_batch in dealer.deal(dealer.drawn(1), rank, 2))

    plain = script(name, out=tmp_path, **flags, micro_batch=1)
    ours, theirs = first_gradient(root / "zero/dealt"), first_gradient(plain)
    torch.testing.assert_close(ours[ours != 0].sort().values, theirs[theirs != 0].sort().values, atol=1e-6, rtol=1e-3)
    assert log(root / "zero/dealt")[0]["grad_norm"] == pytest.approx(log(plain)[0]["grad_norm"], rel=1e-4)


@needs_deepspeed
def test_ranks_sum_their_bf16_gradients_in_float32(two_ranks):
    """A sum in bf16 would have no bits below bf16's, and Adam's first moment is a multiple of that sum."""
    gradient = first_gradient(two_ranks[0] / "zero/dirichlet-summed")
    gradient = gradient[gradient != 0]
    assert ((gradient - gradient.bfloat16().float()).abs() > 1e-4 * gradient.abs()).float().mean() > 0.3


@needs_deepspeed
def test_packs_give_the_same_steps_on_two_ranks(two_ranks):
    plain, zero = (log(two_ranks[0] / how / "packed") for how in ("plain", "zero"))
    assert [row["grad_norm"] for row in zero] == pytest.approx([row["grad_norm"] for row in plain], rel=1e-4)


@needs_deepspeed
def test_one_rank_failing_ends_the_job(smolvlm, data, tmp_path):
    _, words = arguments(
        "train_fusion", dict(model=smolvlm, geometry="none", data=data, out=tmp_path / "run", batch_size=2)
    )
    (tmp_path / "failing.py").write_text(
        "import train_fusion\nfrom topofuse.common import ranks\nfrom topofuse.model import vlm\n"
        "if ranks.RANK == 1:\n    vlm.Vlm.forward = lambda *_: 1 / 0\ntrain_fusion.main()\n"
    )
    done = python(tmp_path / "failing.py", *words, ranks=2, check=False)
    assert done.returncode != 0 and "ZeroDivisionError" in done.stderr and not (tmp_path / "run/final").exists()


@pytest.mark.parametrize("under_torchrun", [False, True])
def test_a_rank_gives_gloos_threads_time_before_python_shuts_down(under_torchrun, monkeypatch):
    if under_torchrun:
        for name, value in dict(RANK="0", LOCAL_RANK="0", WORLD_SIZE="2").items():
            monkeypatch.setenv(name, value)
    program = "import time; time.sleep = lambda _: print('waits'); import topofuse.common.ranks; print('done')"
    assert python("-c", program).stdout.split() == (["done", "waits"] if under_torchrun else ["done"])


@needs_deepspeed
def test_probing_and_evaluation_do_not_depend_on_the_number_of_ranks(two_ranks):
    plain, zero = two_ranks[0] / "plain", two_ranks[0] / "zero"
    assert rows(zero / "evaluate/predictions.jsonl") == rows(plain / "evaluate/predictions.jsonl")
    ours, theirs = (
        json.loads((how / "probe/report.json").read_text())["metrics"]["all"]["spatial"] for how in (zero, plain)
    )
    assert [x["value"] for x in ours["ratio"]] == pytest.approx([x["value"] for x in theirs["ratio"]], abs=1e-4)
    ours, theirs = ([row["ratio"] for row in rows(how / "dirichlet/validation.jsonl")] for how in (zero, plain))
    assert len(ours) == 3 and ours == pytest.approx(theirs, abs=1e-3)


@needs_deepspeed
def test_zero2_resumes_exactly_and_refuses_another_launch(two_ranks, tmp_path):
    root, cases = two_ranks
    chosen = ["dirichlet", "fusion-bf16"]
    commands = [
        (cases[case][0], cases[case][1] | {"out": interrupt(shutil.copytree(root / "zero" / case, tmp_path / case), 2)})
        for case in chosen
    ]
    with pytest.raises(UserError, match="under torchrun with 2 ranks"):
        script(commands[0][0], **commands[0][1])
    in_new_process(commands, ranks=2)
    for case in chosen:
        torch.testing.assert_close(tensors(tmp_path / case), tensors(root / "zero" / case), atol=0, rtol=0)
        assert log(tmp_path / case) == log(root / "zero" / case)


@pytest.mark.slow
def test_ranks_that_do_not_divide_the_batch_are_refused(smolvlm, data, probed, tmp_path):
    name, words = arguments("train_dirichlet", dict(model=smolvlm, data=data, probe=probed, out=tmp_path, batch_size=5))
    done = python(ROOT / f"{name}.py", *words, ranks=2, check=False)
    assert done.returncode != 0 and "use 4 or 6" in done.stderr
