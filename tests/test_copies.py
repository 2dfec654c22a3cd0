"""Users' copies of the scripts: an edit never gives a wrong result in silence."""

import json
import shutil
import sys

import pytest
import torch
from safetensors.torch import load_file

import train_fusion
from helpers import ROOT, contents, copy_of, example, fuse, load, log, rows, script, tensors, write_rows
from topofuse import cli, geometry
from topofuse.cache import frozen_layers
from topofuse.common.errors import UserError
from topofuse.reports import plots

ADD_LORA = "    model.add_lora(args.lora_layers, args.lora_rank, args.lora_alpha, args.lora_dropout)\n"
LOSS = '    loss = terms["cross_entropy"] + args.lambda_dir * terms["ratio"]\n'
FLAG = '    add("--no-basis",'


@pytest.fixture
def edited(smolvlm, data, probed, tmp_path, monkeypatch):
    """Runs train_dirichlet.py with some of its text replaced."""

    def run(edits, **flags):
        source = (ROOT / "train_dirichlet.py").read_text()
        for old, new in edits.items():
            assert source.count(old) == 1
            source = source.replace(old, new)
        copy_of(source, tmp_path / "my_copy.py", monkeypatch)
        usual = dict(model=smolvlm, data=data, probe=probed, lora_layers="3-4", steps=4, batch_size=2, lr=1e-2)
        usual |= dict(warmup=0, save_every=2, eval_every=0, workers=0, out=tmp_path / "run")
        return script("my_copy", **usual | flags)

    return run


def test_a_layer_below_the_adapters_is_read_as_itself(smolvlm):
    model = load(smolvlm)
    model.add_lora([4], 2, 2, 0.0)
    cached = frozen_layers.collator(model, 10**4)([example(model)])
    assert cached.start[0] == 4
    for layer in (1, 3, 5):
        torch.testing.assert_close(model(cached, [layer])[1], model(model.collate([example(model)]), [layer])[1])


@pytest.mark.parametrize("part", ["vision_model", "connector", "text_model.norm"])
@pytest.mark.parametrize(
    "place", [ADD_LORA, "        model, optimizer = run.start(trainable)\n"], ids=["early", "late"]
)
def test_unfreezing_what_would_not_train_or_be_saved_is_an_error(edited, part, place):
    with pytest.raises(UserError, match=r"cannot train|is unfrozen"):
        edited({place: f"{place[:-1]}; model.stock.model.{part}.requires_grad_(True)\n"})


def test_a_head_is_saved_and_resumed_and_its_term_logged_and_plotted(edited, tmp_path, monkeypatch):
    panels = []
    monkeypatch.setattr(plots, "training_curves", lambda given, path: panels.append(list(given)))
    head = "torch.nn.Sequential(torch.nn.BatchNorm1d(32), torch.nn.Linear(32, 1))"
    term = '    terms["mine"] = model.head(states[4][0]).square().mean()\n'
    edits = {
        ADD_LORA: f"{ADD_LORA}    model.head = {head}\n",
        LOSS: term + LOSS + '    loss += terms["mine"]\n',
    }
    whole = edited(edits)
    assert all(row["mine"] > 0 for row in log(whole)) and "mine" in panels[-1]
    earlier = load_file(whole / "checkpoints/step-0000002/heads.safetensors")
    assert not torch.equal(earlier["head.1.weight"], tensors(whole)["heads.safetensors/head.1.weight"])

    resumed = shutil.copytree(whole, tmp_path / "resumed", ignore=shutil.ignore_patterns("final", "step-0000004"))
    torch.testing.assert_close(tensors(edited(edits, out=resumed)), tensors(whole), atol=0, rtol=0)
    later = edited({}, model=whole, out=tmp_path / "later")
    assert torch.equal(load(later).stored_heads["head.1.weight"], tensors(whole)["heads.safetensors/head.1.weight"])


def test_a_flag_that_a_run_did_not_record_counts_as_its_default(edited):
    shutil.rmtree(edited({}) / "final")
    new_flag = {FLAG: f'    add("--margin", type=float, default=0.5)\n{FLAG}'}
    with pytest.raises(UserError, match=r"--margin was at its default, now 0\.7"):
        edited(new_flag, margin=0.7)
    assert (edited(new_flag, margin=0.5) / "final").is_dir()


CHANGES = {
    "encode": (geometry.Dinov2, "encode", lambda self, images, layers: [self.model(images)[0] for _ in layers]),
    "mean": (geometry.Dinov2, "mean", (0.5, 0.5, 0.5)),
    "merger": (
        train_fusion.Merger,
        "forward",
        lambda self, batch, usual=train_fusion.Merger.forward: -usual(self, batch),
    ),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.slow
def test_changed_code_misses_the_cache(smolvlm, dinov2, tmp_path, monkeypatch, change):
    def entering_layer_4(cache_dir):
        model = fuse(load(smolvlm, cache_dir=cache_dir), dinov2).requires_grad_(False)
        model.add_lora([4], 2, 2, 0.0)
        return frozen_layers.collator(model, 10**4)([example(model)]).start[1]

    before = entering_layer_4(tmp_path)
    entries = len(list(tmp_path.rglob("*.safetensors")))
    assert torch.equal(entering_layer_4(tmp_path), before) and len(list(tmp_path.rglob("*.safetensors"))) == entries
    monkeypatch.setattr(*CHANGES[change])
    torch.testing.assert_close(entering_layer_4(tmp_path), entering_layer_4(None))
    assert (entering_layer_4(None) - before).abs().max() > 1e-3


@pytest.mark.parametrize("what", ["object_names", "camera"])
def test_other_names_or_cameras_make_another_probe(smolvlm, data, probed, tmp_path, what):
    out = shutil.copytree(probed, tmp_path / "probe")
    changed = shutil.copytree(data, tmp_path / "data")
    held_out = rows(data / "val.jsonl")
    if what == "object_names":
        write_rows(changed / "val.jsonl", [row | {what: row[what][::-1]} for row in held_out])
    else:
        path = changed / "scenes" / held_out[0]["scene_id"] / "scene.json"
        scene = json.loads(path.read_text())
        scene["trajectories"][0]["world_to_camera"].reverse()
        path.write_text(json.dumps(scene))
    with pytest.raises(UserError, match=r"different run.*--data holds other content"):
        script("probe layers", model=smolvlm, data=changed, out=out, threshold=0.1, basis_rank=4)
    assert contents(out) == contents(probed)


def test_an_oserror_in_ones_own_code_has_a_way_to_its_traceback(monkeypatch, capsys):
    def my_loss():
        (ROOT / "no such file").read_text()

    monkeypatch.setattr(sys, "stdout", sys.__stdout__)
    with pytest.raises(SystemExit, match=r"no such file.*TOPOFUSE_TRACEBACK=1"):
        cli.run(my_loss)
    assert "Traceback" not in capsys.readouterr().err
    monkeypatch.setenv("TOPOFUSE_TRACEBACK", "1")
    with pytest.raises(SystemExit):
        cli.run(my_loss)
    assert "in my_loss" in capsys.readouterr().err
