"""What a release stored opens in every later one.

stored/format-1.zip is release 0.1's. Each stored/release-*.zip was made by record_release.py. None is ever made again.
"""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

import topofuse
from helpers import ROOT, conversation, in_new_process, load, log, logits, rows, script, tensors, write_rows
from record_release import COMMANDS
from topofuse import cli
from topofuse.common import files
from topofuse.common.errors import UserError

RELEASES = sorted(path.stem for path in ROOT.glob("tests/stored/release-*.zip"))
RUNS = [folder for folder, command in COMMANDS.items() if command.startswith("train_") and "two-ranks" not in folder]
QUICK_RUNS = ("fused", "dirichlet", "defaults")
CODE = "stored_encoder.py"
# Today's format needs no migration yet, so it is only opened and resumed.
TODAYS_TOO = pytest.mark.parametrize(
    "stored", [*RELEASES, pytest.param("format-2", marks=pytest.mark.slow)], indirect=True
)


@pytest.fixture(params=RELEASES)
def stored(request, tmp_path, monkeypatch):
    """A copy of a release's folders as the working directory. Gives what was recorded."""
    shutil.unpack_archive(ROOT / f"tests/stored/{request.param}.zip", tmp_path)
    monkeypatch.chdir(tmp_path)
    return json.loads((tmp_path / "recorded.json").read_text())


@pytest.fixture
def first_release(tmp_path):
    shutil.unpack_archive(ROOT / "tests/stored/format-1.zip", tmp_path)
    return tmp_path


def figures(run):
    """Every number that a run has logged, apart from its pace."""
    lines = log(run) + (rows(run / "validation.jsonl") if (run / "validation.jsonl").exists() else [])
    return [
        {name: value for name, value in line.items() if isinstance(value, int | float) or name == "samples"}
        for line in lines
    ]


def assert_same_run(run, expected, weights):
    for ours, theirs in zip(figures(run), expected, strict=True):
        assert ours.pop("samples", None) == theirs.get("samples")
        assert ours == pytest.approx({name: theirs[name] for name in theirs if name != "samples"}, rel=1e-3, abs=1e-4)
    torch.testing.assert_close(tensors(run), weights, atol=1e-3, rtol=0)


def answers(folder):
    return [(row["id"], row["prediction"], row["score"]) for row in rows(folder / "predictions.jsonl")]


# --- Models ---


@TODAYS_TOO
def test_every_stored_model_gives_its_logits_and_its_reply(stored):
    expected = load_file("logits.safetensors")
    for folder, reply in stored["replies"].items():
        # What was recorded of the control is its answer with the true geometry.
        model = topofuse.load(folder, "cpu", geometry_control="none", code=CODE)
        found = model.logits(stored["media"], stored["question"])
        torch.testing.assert_close(found, expected[folder], atol=1e-4, rtol=1e-4)
        if folder != "cogmap":  # which now gets room for its map
            assert model.ask(stored["media"], stored["question"], max_new_tokens=3) == reply
    assert topofuse.load("heads", "cpu").heads["read_out.heads.3.weight"].any()
    assert load("control").spec.geometry_control == "other" and load("cogmap").spec.writes_map


# --- Runs ---


@pytest.mark.parametrize(
    "folder", [pytest.param(run, marks=[] if run in QUICK_RUNS else pytest.mark.slow) for run in RUNS]
)
def test_a_run_ends_as_it_did_with_no_flag_but_out(stored, tmp_path, folder):
    run = tmp_path / folder
    expected, weights = figures(run), tensors(run)
    shutil.rmtree(run / "final")
    script(stored["commands"][folder].split()[0], out=run, code=CODE)
    assert_same_run(run, expected, weights)


@pytest.mark.slow
@pytest.mark.parametrize("folder", RUNS)
def test_a_runs_own_command_gives_its_losses_from_the_start(stored, tmp_path, folder):
    run = tmp_path / folder
    expected, weights = figures(run), tensors(run)
    shutil.rmtree(run / "final"), shutil.rmtree(run / "checkpoints")
    script(stored["commands"][folder], out=run, code=CODE)
    assert_same_run(run, expected, weights)


@pytest.mark.slow
def test_runs_on_two_ranks_resume_and_start_as_they_did(stored, tmp_path):
    pytest.importorskip("deepspeed")
    commands = []
    expected = {}
    for folder in ("fused-two-ranks", "dirichlet-two-ranks"):
        run = tmp_path / folder
        expected[run] = expected[run.with_name(f"new-{folder}")] = figures(run), tensors(run)
        shutil.rmtree(run / "final")
        commands += [(stored["commands"][folder], {"out": out}) for out in (folder, f"new-{folder}")]
    in_new_process(commands, ranks=2)
    for run, (lines, weights) in expected.items():
        assert_same_run(run, lines, weights)


@TODAYS_TOO
def test_a_killed_run_and_evaluation_end_as_the_unbroken_ones(stored, tmp_path):
    script("train_fusion", out="fused-unfinished")
    assert_same_run(tmp_path / "fused-unfinished", figures(tmp_path / "fused"), tensors(tmp_path / "fused"))
    script("evaluate run", out="eval-unfinished")
    assert answers(tmp_path / "eval-unfinished") == answers(tmp_path / "eval")


@pytest.mark.slow
def test_a_resumed_run_opens_and_its_merged_model_has_no_path(stored, tmp_path):
    assert "weights" not in json.loads((tmp_path / "fused-unfinished/run.json").read_text())
    run = script("train_fusion", out=tmp_path / "fused-unfinished")
    assert json.loads((run / "run.json").read_text())["format"] == 1
    torch.testing.assert_close(logits(load(run)), logits(load("fused")), atol=1e-2, rtol=0)

    shutil.rmtree(tmp_path / "dirichlet/merged")
    script("train_dirichlet", out="dirichlet", merge=True)
    for name in ("topofuse_training.json", "README.md"):
        assert "../" not in (tmp_path / "dirichlet/merged" / name).read_text()


def test_a_changed_default_does_not_reach_a_stored_run(stored, tmp_path, monkeypatch):
    usual = cli.add_training_flags
    monkeypatch.setattr(cli, "add_training_flags", lambda parser, **recipe: usual(parser, **recipe | {"lr": 1.0}))
    run = tmp_path / "defaults"
    expected, weights = figures(run), tensors(run)
    shutil.rmtree(run / "final")
    script(stored["commands"]["defaults"], out=run)
    assert_same_run(run, expected, weights)
    with pytest.raises(UserError, match=r"different run \(--lr was 1e-05, now 0\.5\)"):
        script(stored["commands"]["defaults"], out=run, lr=0.5)


def test_no_folder_can_name_code_to_run(stored, tmp_path):
    (tmp_path / "trap.py").write_text("open('ran', 'w')")
    path = tmp_path / "eval/eval.json"
    manifest = json.loads(path.read_text())
    manifest["flags"]["code"] = [str(tmp_path / "trap.py")]
    path.write_text(json.dumps(manifest))
    with pytest.raises(UserError, match="--code was"):
        script("evaluate run", out="eval")
    assert not (tmp_path / "ran").exists()


# --- Scenes, probes and results ---


def test_scenes_are_made_again_as_they_were(stored, tmp_path):
    for folder in ("data", "rooms"):
        before = [rows(tmp_path / folder / f"{split}.jsonl") for split in ("train", "val")]
        script(stored["commands"][folder].split()[0], out=folder, workers=1)
        assert [rows(tmp_path / folder / f"{split}.jsonl") for split in ("train", "val")] == before


@pytest.mark.parametrize("folder", ["probe", "probe-tokens", pytest.param("probe-rooms", marks=pytest.mark.slow)])
def test_a_probe_keeps_its_scores_its_basis_and_its_layers(stored, tmp_path, monkeypatch, folder):
    monkeypatch.setattr("probe.propose_band", lambda ratios: ([0], [0]))
    probe = tmp_path / folder
    before = files.read_stored(probe / "report.json")
    basis = (probe / "basis.safetensors").read_bytes()
    scores = {name: tally.clone() for name, tally in load_file(probe / "scores.safetensors").items()}
    next((probe / "activations").iterdir()).unlink()

    script("probe layers", out=probe)
    after = files.read_stored(probe / "report.json")
    assert (after["lora_layers"], after["loss_layers"]) == (before["lora_layers"], before["loss_layers"])
    assert (probe / "basis.safetensors").read_bytes() == basis
    for name in ("raw/ratio", "spatial/ratio", "raw/effective_rank"):
        torch.testing.assert_close(load_file(probe / "scores.safetensors")[name], scores[name], atol=1e-3, rtol=1e-3)


def test_steering_and_counterfactuals_keep_their_results(stored, tmp_path):
    for folder, key in (("steer", "margin_slope_over_control"), ("counterfactual", "rates")):
        before = json.loads((tmp_path / folder / "results.json").read_text())[key]
        script(f"probe {folder}", out=folder)
        assert json.loads((tmp_path / folder / "results.json").read_text())[key] == before


@pytest.mark.parametrize("folder", ["eval", "eval-depth", "eval-blind", "eval-control"])
def test_an_evaluation_keeps_its_replies(stored, tmp_path, folder):
    before = answers(tmp_path / folder)
    script(stored["commands"][folder], out=folder)
    assert answers(tmp_path / folder) == before


@pytest.mark.draws
def test_stored_results_are_compared_with_each_other_and_with_new_ones(stored, tmp_path):
    script("evaluate compare eval eval-blind eval-depth", out="old")
    assert "frames/" in (tmp_path / "old/changes.html").read_text()
    script("evaluate run", out="eval")
    script(stored["commands"]["eval"], out="new")
    script("evaluate compare eval new", out="both")
    assert (
        json.loads((tmp_path / "both/comparison.json").read_text())["arms"]["new"]["overall"]["difference"]["value"]
        == 0
    )


def test_an_unfinished_control_of_format_1_is_not_mixed_with_other_scenes(tmp_path, monkeypatch):
    shutil.unpack_archive(ROOT / "tests/stored/release-0.4.1.zip", tmp_path)
    monkeypatch.chdir(tmp_path)
    write_rows(tmp_path / "eval-control/predictions.jsonl", rows(tmp_path / "eval-control/predictions.jsonl")[:2])
    with pytest.raises(UserError, match=r"release 0\.4\.1 began it, and the control now chooses other scenes"):
        script("evaluate run", out="eval-control")


# --- Release 0.1 ---


def places(root, name):
    """Its folders name their models by where they were then."""
    return {"model": root / "model"} | ({"geometry": root / "dinov2"} if name == "train_fusion" else {})


@pytest.mark.parametrize("name", ["train_dirichlet", "train_fusion"])
def test_the_first_releases_runs_give_their_logits_and_resume(first_release, name):
    run = first_release / name
    expected = load_file(first_release / "logits.safetensors")[name]
    torch.testing.assert_close(logits(load(run)), expected, atol=1e-4, rtol=1e-4)
    weights, losses = tensors(run), [row["loss"] for row in log(run)]
    shutil.rmtree(run / "final")
    script(name, out=run, **places(first_release, name))
    assert [row["loss"] for row in log(run)] == pytest.approx(losses, rel=1e-4)
    torch.testing.assert_close(tensors(run), weights, atol=2e-4, rtol=0)


@pytest.mark.draws
@pytest.mark.slow
def test_the_first_releases_scenes_probes_and_results_feed_the_scripts(first_release, monkeypatch):
    monkeypatch.chdir(first_release)
    script("probe layers", data="data", activations="probe", basis="prototypes", basis_rank=2, show=[], out="again")
    ours, theirs = (load_file(f"{name}/scores.safetensors")["raw/ratio"] for name in ("again", "probe"))
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)
    script("probe compare probe again", out="probes")

    shutil.copytree("eval", "copy")
    script("evaluate compare eval copy", out="evaluations")
    assert (first_release / "probes/compare.png").exists() and (first_release / "evaluations/compare.png").exists()
    script("evaluate run", out="eval", model="model")
    assert answers(first_release / "eval") == answers(first_release / "copy")


@pytest.mark.parametrize("system", [False, True])
def test_a_run_of_release_0_2_is_refused_only_if_its_rows_are_now_read_otherwise(smolvlm, tmp_path, system):
    turns = [{"from": "system", "value": "Be brief."}] if system else []
    turns += [{"from": "human", "value": "Two and two?"}, {"from": "gpt", "value": "4"}]
    data = write_rows(tmp_path / "talk.jsonl", [{"conversations": turns}])
    flags = dict(model=smolvlm, geometry="none", lora=True, steps=2, batch_size=1, save_every=1, workers=0)
    run = script("train_fusion", data=data, out=tmp_path / "run", **flags)
    manifest = json.loads((run / "run.json").read_text())
    manifest["versions"]["topofuse"] = "0.2.0"
    (run / "run.json").write_text(json.dumps(manifest | {"format": 1}))
    shutil.rmtree(run / "final")

    if system:
        with pytest.raises(UserError, match=r"row talk.jsonl:1 is now read otherwise.*still open as --model$"):
            script("train_fusion", out=run)
        assert load(run / "checkpoints/step-0000002").adapters.loaded
    else:
        assert (script("train_fusion", out=run) / "final").is_dir()


@pytest.mark.parametrize(
    "manifest, opening",
    [
        ("data/dataset.json", "train_fusion --out train_fusion"),
        ("probe/report.json", "train_dirichlet --out train_dirichlet"),
        ("train_fusion/run.json", "train_fusion --out train_fusion"),
        ("train_fusion/final/topofuse.json", "evaluate ask Where? --media data --model train_fusion"),
        ("eval/eval.json", "evaluate run --out eval"),
    ],
)
def test_a_newer_format_is_refused_by_name(first_release, monkeypatch, capsys, manifest, opening):
    monkeypatch.chdir(first_release)
    path = first_release / manifest
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": files.FORMAT + 1}))
    with pytest.raises((UserError, SystemExit)) as refusal:
        script(opening, **({} if "ask" in opening else places(first_release, opening.split()[0])))
    assert f"{manifest} has format {files.FORMAT + 1}" in str(refusal.value) + capsys.readouterr().err


@pytest.mark.parametrize("reordered", [False, True])
def test_a_packed_run_of_release_0_5_is_refused_only_if_its_order_has_changed(smolvlm, tmp_path, reordered):
    data = write_rows(tmp_path / "talk.jsonl", [conversation(f"{number}?", "4") for number in range(4)])
    flags = dict(model=smolvlm, geometry="none", lora=True, steps=1, batch_size=2, save_every=1, workers=0, pack=True)
    run = script("train_fusion", data=data, out=tmp_path / "run", **flags)
    manifest = json.loads((run / "run.json").read_text())
    manifest["versions"]["topofuse"] = "0.5.0"
    (run / "run.json").write_text(json.dumps(manifest))
    shutil.rmtree(run / "final")

    if reordered:
        (step,) = rows(run / "metrics.jsonl")
        write_rows(run / "metrics.jsonl", [step | {"samples": step["samples"][::-1]}])
        with pytest.raises(UserError, match="now share a pack"):
            script("train_fusion", out=run)
    else:
        assert (script("train_fusion", out=run) / "final").is_dir()


@pytest.mark.parametrize("joined", [False, True])
def test_a_control_of_release_0_5_is_refused_only_if_its_clips_have_joined(
    smolvlm, dinov2, published, tmp_path, joined
):
    records = [conversation("<image>", "a", image=f"spar/{number}.jpg") for number in (0, 1, 1)]
    if joined:
        records[2]["spar_info"] = json.dumps({"type": "room_size"})
    data = f"{write_rows(tmp_path / 'talk.jsonl', records)},root={published}"
    flags = dict(model=smolvlm, geometry=dinov2, merger_width=8, lora=True, steps=1, batch_size=2, save_every=1)
    run = script("train_fusion", data=data, out=tmp_path / "run", geometry_control="other", workers=0, **flags)
    manifest = json.loads((run / "run.json").read_text())
    manifest["versions"]["topofuse"] = "0.5.0"
    (run / "run.json").write_text(json.dumps(manifest))
    shutil.rmtree(run / "final")

    if joined:
        with pytest.raises(UserError, match="the control draws others"):
            script("train_fusion", out=run)
    else:
        assert (script("train_fusion", out=run) / "final").is_dir()
