"""Questions about cells, the flat floor, and the read-outs of depth, against depth maps that are made by hand."""

import json
import os
import re
import runpy
import shutil
import subprocess
import sys
from collections import Counter
from dataclasses import replace

import numpy as np
import peft
import pytest
import torch
from PIL import Image

import train_fusion
from bench.setting import words
from helpers import ROOT, first_gradient, load, log, rows, script, write_rows
from recipes import points_as_scans, rooms_results, train_comparing, train_pointing
from scan_files import run_import, save, split, write_plain
from topofuse import benchmarks
from topofuse.common.errors import LeftOut, UserError
from topofuse.data import cells
from topofuse.model.batch import pack
from topofuse.reports import scores
from topofuse.scans.boxes import Box
from topofuse.scans.questions import Balance, Seen, candidates
from topofuse.scans.rooms import Room
from topofuse.scans.scan import Thing
from topofuse.training.loader import step_of

LEVEL = np.array(points_as_scans.LEVEL_CAMERA, float)
INTRINSICS = [[80, 0, 48], [0, 80, 32], [0, 0, 1]]
SHORT = dict(steps=1, save_every=1, lr=1e-2, warmup=0, lora=True, lora_dropout=0, workers=0, geometry="none")


def metres(number):
    """Of each cell of one made-up photo: (8, 8). As in a room, the lower rows tend to be nearer."""
    slope = np.linspace(0.7, -0.7, 8)[:, None]
    return 3 * np.exp(slope + 0.4 * np.random.default_rng(number).normal(size=(8, 8))).clip(0.1, 10).round(2)


def depth_at(number, name):
    return metres(number)[int(name[1]) - 1, "ABCDEFGH".index(name[0])]


def write_views(folder, views, intrinsics, pose=LEVEL):
    """One scan for each picture and its depth in metres."""
    scans = []
    for number, (picture, depth) in enumerate(views):
        save(picture, folder / f"{number}.png")
        save((1000 * depth).round().astype(np.uint16), folder / f"depth/{number}.png")
        frame = {"image": f"{number}.png", "depth": f"depth/{number}.png", "intrinsics": intrinsics}
        scans.append({"id": str(number), "frames": [frame | {"world_to_camera": pose.tolist()}]})
    return write_plain(folder, *scans)


def write_photos(folder, count):
    pictures = [np.random.default_rng(number).integers(0, 256, (64, 96, 3), np.uint8) for number in range(count)]
    depths = [np.kron(metres(number), np.ones((4, 6))) for number in range(count)]
    return write_views(folder, zip(pictures, depths, strict=True), INTRINSICS)


@pytest.fixture(scope="module")
def photos(tmp_path_factory, no_sheet):
    folder = tmp_path_factory.mktemp("cells")
    return run_import("plain", write_photos(folder, 6), folder / "data", "--questions", "6", "--val-share", "0.3")


def floors(data, name="val"):
    benchmark = benchmarks.BENCHMARKS["synspat"]
    items = benchmarks.read(benchmark, data, name)
    return scores.results("synspat", benchmark, items, {item.id: "" for item in items})


def set_up(tmp_path, **flags):
    run, trainable, terms = train_fusion.set_up(train_fusion.parse_args(words(out=tmp_path, **SHORT | flags)))
    return run, trainable, terms


# --- The questions ---


def test_a_cell_on_an_edge_or_mostly_missing_has_no_depth():
    depth = np.full((32, 48), 2.0)
    depth[:2, :3] = 2.5  # a quarter of A1, 25% off
    depth[:2, 6:9] = 2.4  # a quarter of B1, 20% off
    depth[4:6, :2] = 0  # two thirds of a quarter of A2
    depth[28:, 42:] = 4
    found = cells.log_depths(depth)
    assert np.flatnonzero(np.isnan(found)).tolist() == [0, 8]
    assert found[[1, 63]] - found[2] == pytest.approx([np.log(1.2) / 4, np.log(2)])
    assert np.isnan(cells.log_depths(np.zeros((32, 48)))).all() and np.isnan(cells.log_depths(np.ones((3, 3)))).all()


def test_photos_with_depth_and_no_objects_get_true_questions(photos):
    asked = split(photos, "train") + split(photos, "val")
    assert Counter(row["answer"] for row in asked) == {"yes": 18, "no": 18}
    for row in asked:
        names = re.fullmatch(r"Is cell (..) nearer than (..)\?", row["question"]).groups()
        first, second = (depth_at(int(row["scene_id"]), name) for name in names)
        assert row["kind"] == "nearer_cell"
        assert (second / first if row["answer"] == "yes" else first / second) > 1.199


def test_importing_again_keeps_the_questions_and_a_users_own(photos, tmp_path, no_sheet):
    copy = shutil.copytree(photos.parent, tmp_path / "copy")
    before = split(photos, "train")
    own = before[0] | {"id": "mine", "question": "Is cell A1 nearer than A1?", "answer": "no"}
    write_rows(copy / "data/train.jsonl", [*before, own])
    assert split(run_import("plain", copy / "scans.jsonl", copy / "data"), "train") == [*before, own]


def test_rendered_views_get_them_too(tmp_path):
    flags = dict(scenes=3, frames=1, trajectories=1, size=64, kinds="nearer_cell", questions=4, workers=1)
    asked = rows(script("render_scenes", out=tmp_path, **flags) / "train.jsonl")
    assert len(asked) == 8
    for row in asked:
        depth = np.asarray(Image.open(tmp_path / row["image_path"] / "../depth/000.png")).reshape(8, 8, 8, 8)
        first, second = (np.median(depth[cell // 8, :, cell % 8]) for _, cell in cells.mentions(row["question"]))
        assert (first < second) == (row["answer"] == "yes")


def test_the_lower_cell_is_the_nearer_one_in_half_of_the_questions():
    fair = []
    for number in range(60):
        seen = Seen([LEVEL], depth=np.kron(metres(number), np.ones((2, 2))))
        fair.append(candidates(Room([]), seen, ["nearer_cell"], 20, [0]))

    def lower_is_nearer(balance):
        agrees = []
        for number, of_clip in enumerate(fair):
            for row in balance.rows({"scene_id": number, "trajectory": 0}, of_clip, 20):
                first, second = (cell // 8 for _, cell in cells.mentions(row["question"]))
                agrees += [(first > second) == (row["answer"] == "yes")] * (first != second)
        return np.mean(agrees)

    assert lower_is_nearer(Balance()) > 0.8
    assert lower_is_nearer(Balance(fair)) == pytest.approx(0.5, abs=0.06)


def test_the_lower_and_larger_object_is_the_nearer_one_in_half_of_the_questions():
    mask = np.zeros((20, 20), np.uint8)
    mask[12:, :8] = 1
    mask[2:4, 12:14] = 2
    balance = Balance()
    answers = Counter()
    for number in range(100):
        centres = np.array([[-0.5, 2 if number % 5 else 6, 0], [0.5, 4, 0]])  # four times in five, the sofa is nearer
        things = [
            Thing(name, at, Box(at, np.full(3, 0.2), np.eye(3)))
            for name, at in zip(("sofa", "lamp"), centres, strict=True)
        ]
        seen = Seen()
        seen.add(mask, LEVEL)
        fair = candidates(Room(things), seen, ["nearer_to_camera"], 5, [number])
        answers.update(row["answer"] for row in balance.rows({"scene_id": number, "trajectory": 0}, fair, 5))
    assert answers["lamp"] == 20 and 20 <= answers["sofa"] <= 22


# --- The flat floor ---


def test_the_flat_floor_knows_the_picture_and_no_depth(tmp_path):
    flags = dict(scenes=24, trajectories=1, size=48, kinds="left_right", val_share=0.3, workers=1)
    data = script("render_scenes", out=tmp_path / "single", frames=1, **flags)
    found = floors(data)
    assert found["flat_floor"] == found["tasks"]["left_right"]["flat_floor"] > 95 and found["blind_floor"] < 75

    # With answers that the picture does not hold, it is back at chance.
    rng = np.random.default_rng(0)
    for name in ("train.jsonl", "val.jsonl"):
        write_rows(data / name, [row | {"answer": str(rng.choice(["left", "right"]))} for row in rows(data / name)])
    assert floors(data, "all")["flat_floor"] < 68


def test_a_rule_on_cells_is_found_and_several_views_have_no_flat_floor(photos, data, tmp_path):
    copy = shutil.copytree(photos, tmp_path / "copy")
    rng = np.random.default_rng(0)
    for name in ("train.jsonl", "val.jsonl"):
        made_up = []
        for number, row in enumerate(5 * rows(copy / name)):
            first, second = 8 * rng.choice(8, 2, replace=False) + rng.integers(8, size=2)
            answer = "yes" if first > second else "no"
            made_up.append(row | {"id": f"{name}{number}", "question": cells.question(first, second), "answer": answer})
        write_rows(copy / name, made_up)
    assert floors(copy)["flat_floor"] == 100
    assert "flat_floor" not in floors(data)


def test_the_floors_need_no_training_frames(photos, tmp_path):
    copy = shutil.copytree(photos, tmp_path / "copy")
    for row in rows(copy / "train.jsonl"):
        (copy / row["image_path"] / "000.png").unlink(missing_ok=True)
    assert floors(copy)["blind_floor"] == floors(photos)["blind_floor"]


def test_a_damaged_mask_costs_the_flat_floor_one_clip_and_is_named(tmp_path, capsys):
    data = script("render_scenes", out=tmp_path, scenes=4, frames=1, trajectories=1, size=48, workers=1)
    first = rows(data / "val.jsonl")[0]
    (data / first["image_path"] / "../masks/000.png").write_bytes(b"no picture")
    found = floors(data)
    assert found["flat_floor"] == found["blind_floor"]
    assert f"guesses blindly for 1 clips, such as {first['scene_id']}/t0" in capsys.readouterr().err


# --- The read-outs ---


def test_the_targets_are_the_depths_of_the_tokens_and_of_the_named_cells(smolvlm, photos, tmp_path):
    run, _, _ = set_up(tmp_path, model=smolvlm, data=photos, read_out=1, read_depth=1)
    for row in run.data.rows[::5]:
        sample = run.load(row)
        assert sample.per_token.keys() == {"read_cells", "read_depth"}
        depths = np.log(metres(int(row.question.clip.scene_id))).ravel()
        depths -= depths.mean()
        dense = sample.per_token["read_depth"]
        np.testing.assert_allclose(dense[sample.visual], np.tile(depths[:, None] / 0.3, 4), atol=0.01)
        assert dense[~sample.visual].isnan().all()

        names = re.findall(r"[A-H]\d", row.question.text)
        tokens = sample.per_token["read_cells"][:, 0].isfinite().nonzero()[:, 0]
        assert [run.data.backbone.tokenizer.decode(sample.ids[: token + 1])[-2:] for token in tokens] == names
        first, second = (depths[8 * (int(name[1]) - 1) + "ABCDEFGH".index(name[0])] for name in names)
        expected = [[first / 0.3, np.nan], [second / 0.3, (second - first) / 0.55]]
        np.testing.assert_allclose(sample.per_token["read_cells"][tokens], expected, atol=0.01)


def test_a_tokens_quarters_lie_row_by_row_on_any_grid(models, photos, tmp_path):
    run, _, _ = set_up(tmp_path, model=models["qwen35"], data=photos, read_depth=1, resize="fit:128")
    row = run.data.rows[0]
    sample = run.load(row)
    high, wide = sample.layout.grid
    assert wide == 4  # so a quarter is one cell wide
    centres = ((np.arange(2 * high) + 0.5) * 4 / high).astype(int)
    depths = np.log(metres(int(row.question.clip.scene_id)))
    found = sample.per_token["read_depth"][sample.visual].view(high, wide, 2, 2).transpose(1, 2).reshape(2 * high, 8)
    np.testing.assert_allclose(0.3 * np.diff(found[0]), np.diff(depths[centres[0]]), atol=0.01)
    np.testing.assert_allclose(0.3 * np.diff(found[-1]), np.diff(depths[centres[-1]]), atol=0.01)


def test_a_question_about_a_cell_that_the_crop_removes_is_left_out(models, photos, tmp_path):
    copy = shutil.copytree(photos, tmp_path / "copy")
    first = rows(copy / "train.jsonl")[0]
    frame = copy / first["image_path"] / "000.png"
    Image.open(frame).resize((64, 128)).save(frame)  # its top and bottom quarters go
    asked = [first | {"id": text, "question": f"Is cell {text} nearer than C4?"} for text in ("A3", "H2")]
    write_rows(copy / "train.jsonl", asked)
    run, _, _ = set_up(tmp_path / "run", model=models["qwen35"], data=copy, resize="crop:128")
    assert run.load(run.data.rows[0]).answer.any()
    with pytest.raises(LeftOut, match="cell H2"):
        run.load(run.data.rows[1])


def test_packs_of_uneven_sizes_give_the_gradient_of_their_rows(smolvlm, photos, tmp_path):
    uneven = shutil.copytree(photos, tmp_path / "data")
    write_rows(uneven / "train.jsonl", rows(photos / "train.jsonl")[:8])
    flags = SHORT | dict(model=smolvlm, data=uneven, batch_size=8, read_out=2, read_depth=3)
    alone, packed = (script("train_fusion", out=tmp_path / str(each), pack=each, **flags) for each in (False, True))
    torch.testing.assert_close(first_gradient(packed), first_gradient(alone), atol=1e-5, rtol=1e-3)

    # Heads at zero leave each target's square.
    (step,) = log(packed)
    depths = [np.log(metres(int(row["scene_id"]))) for row in rows(uneven / "train.jsonl")]
    assert step["read_depth"] == pytest.approx(np.mean([each.var() for each in depths]) / 0.3**2, rel=0.01)
    assert step["loss"] == pytest.approx(step["cross_entropy"] + 2 * step["read_cells"] + 3 * step["read_depth"])


def test_read_depth_is_refused_without_depth(smolvlm, published, tmp_path):
    with pytest.raises(UserError, match="needs a folder of scenes with depth"):
        set_up(tmp_path, model=smolvlm, data=published / "spar.json", read_depth=1)


# --- The recipes' own parts ---


def test_pointing_takes_the_attention_that_the_model_itself_forms(smolvlm, photos, tmp_path):
    run, _, _ = set_up(tmp_path, model=smolvlm, data=photos)
    samples = [train_pointing.load_sample(run.data, False, row) for row in run.data.rows[:2]]
    model = load(smolvlm)
    batch = model.collate(pack(samples, 10**4))
    _, states = model.states(batch, [2])
    found = train_pointing.log_attention(model, batch, states[2], layer=3, head=1).exp()

    formed = []
    model.stock.set_attn_implementation("eager")
    model.decoder.layers[3].self_attn.register_forward_hook(lambda _, inputs, outputs: formed.append(outputs[1]))
    model.states(model.collate(samples[1:]))
    for token in samples[1].per_token["pointing"][:, 0].isfinite().nonzero()[:, 0].tolist():
        name = model.backbone.tokenizer.decode(samples[1].ids[: token + 1])[-2:]
        target = int(samples[1].per_token["pointing"][token])
        assert int(samples[1].visual[:target].sum()) == 8 * (int(name[1]) - 1) + "ABCDEFGH".index(name[0])
        in_pack = token - len(samples[1].ids) + batch.ids.shape[1]
        torch.testing.assert_close(found[0, in_pack, target], formed[0][0, 1, token, target], atol=1e-6, rtol=1e-4)


def named_tokens(text, clip):
    """The numbers of the visual tokens under the two cells, or the two marks' labels, that the text names."""
    if letters := re.search("labeled by (.) and (.)", text):
        points = clip.marks()[["ABCDEF".index(letter) for letter in letters.groups()]]
        return [8 * int(8 * (y - 23.5 * 96 / 500 / 64)) + int(8 * x) for x, y in points]
    return [cell for _, cell in cells.mentions(text)]


@pytest.mark.parametrize(("kind", "options"), [("nearer_cell", ("yes", "no")), ("nearer_mark", ("A", "B"))])
def test_comparing_rewards_what_the_numbers_in_the_named_tokens_say(
    smolvlm, kind, options, photos, tmp_path, monkeypatch
):
    photos = run_import("plain", photos.parent / "scans.jsonl", tmp_path / "data", "--kinds", kind)
    monkeypatch.setattr(train_comparing, "GATHERING_HEADS", ((4, 0), (4, 1)))
    monkeypatch.setattr(train_comparing, "READ_LAYERS", [4])
    flags = words(model=smolvlm, data=photos, heads="3:1", lora_layers="2-4", lora_dropout=0, out=tmp_path / "run")
    args = train_pointing.parse_args(flags)
    data = train_pointing.set_up(args, whole=True).data
    one, other = data.rows[0], data.rows[-1]  # a row's id picks the two that it names
    asked = [replace(one if number < 6 else other, id=str(number)) for number in range(9)]
    samples = [train_pointing.load_sample(data, True, row) for row in asked]
    model = load(smolvlm)
    train_comparing.make_trainable(args, model)
    batch = model.collate([*pack(samples[:6], 10**4), *pack(samples[6:], 10**4)])

    _, before = model.states(batch, [1])
    entered = []
    model.decoder.layers[2].register_forward_pre_hook(lambda _, inputs: entered.append(inputs[0]))
    scored = []
    monkeypatch.setattr(train_comparing.F, "cross_entropy", lambda _, targets, **__: scored.append(targets) or 0)
    terms = train_comparing.loss_terms(args, model, batch, step_of(batch))

    added = entered[0] - before[1]  # (B, T, D)
    assert not added[~batch.visual].any()
    direction = torch.randn(added.shape[2], generator=torch.Generator().manual_seed(0)).sign()
    expected = []
    for index, sample in enumerate(samples):
        numbers = added[index // 6, batch.visual[index // 6]] @ direction  # (64,)
        first, second = named_tokens(model.backbone.tokenizer.decode(sample.ids), asked[index].question.clip)
        expected.append(options[0] if numbers[first] < numbers[second] else options[1])
    assert re.findall("|".join(options), model.backbone.tokenizer.decode(scored[0])) == expected
    assert set(expected) == set(options) and terms["loss"].isfinite()


@torch.no_grad()
def test_two_stacked_adapters_become_one_that_plain_peft_opens(smolvlm, tmp_path, monkeypatch):
    torch.manual_seed(0)
    stacked = load(smolvlm)
    for name, layers in {"first": [1, 2], "second": [2, 3]}.items():
        model = load(smolvlm)
        model.add_lora(layers, 4, 8, 0)
        for parameter in model.start_training(False):
            parameter.copy_((0.1 * torch.randn_like(parameter)).half())
        model.adapters.save_new(tmp_path / name, str(smolvlm))
        stacked.adapters.load(tmp_path / name)
    monkeypatch.setattr(sys, "argv", ["", *(str(tmp_path / name) for name in ("first", "second", "both"))])
    runpy.run_path(ROOT / "recipes/halve_adapter.py")

    ids = torch.arange(10, 20)[None]
    joined = peft.PeftModel.from_pretrained(load(smolvlm).stock, tmp_path / "both")
    expected = stacked.stock(input_ids=ids).logits
    torch.testing.assert_close(joined(input_ids=ids).logits, expected, atol=1e-4, rtol=1e-4)
    assert not torch.allclose(load(smolvlm).stock(input_ids=ids).logits, expected, atol=1e-3)


def test_sparse_distances_give_a_cell_its_depth_where_they_agree():
    row = {"intrinsics": INTRINSICS, "pixels": [[48, 32], [49, 33], [1, 1], [2, 2], [90, 60]]}
    rays = np.linalg.norm([[(x - 48) / 80, (y - 32) / 80, 1] for x, y in row["pixels"]], axis=1)
    depth = points_as_scans.depth_map(row | {"distance": (rays * [2, 2.2, 1, 2, 5]).tolist()}, (96, 64))
    assert depth[32:40, 48:60] == pytest.approx(2.1) and np.count_nonzero(depth) == 8 * 12


@pytest.mark.slow
def test_the_rooms_recipe_runs_from_scans_to_its_table(smolvlm, dinov2, tmp_path):
    scans = write_photos(tmp_path / "photos", 7)
    variables = dict(MODEL=smolvlm, GEOMETRY=dinov2, LAYERS="1-4", LOSS_LAYERS="1,2", STEPS=2, SEEDS=0, DTYPE="float32")
    recipe("rooms.sh", scans, tmp_path / "out", ARMS="plain dirichlet", **variables)
    table = (tmp_path / "out/results-2-5e-4/table.md").read_text()
    assert "| plain LoRA | 1 |" in table and "| flat floor |" in table

    places = [
        {row["group"] for row in rows(tmp_path / "out" / name)}
        for name in ("training/train.jsonl", "training/val.jsonl", "test/val.jsonl")
    ]
    assert all(places) and sum(map(len, places)) == len(set().union(*places)) == 7
    assert all(0 < step["ratio"] < 1 for step in log(tmp_path / "out/runs/dirichlet-2-5e-4-0"))
    answered = rows(tmp_path / "out/measured/plain-2-5e-4-0/test/predictions.jsonl")
    stored = json.loads((tmp_path / "out/results-2-5e-4/plain-0.json").read_text())["sets"]["test"]
    assert np.sum(stored["tally"], 0).tolist() == [sum(row["score"] for row in answered), 8]


def recipe(name, *arguments, **variables):
    variables = os.environ | {key: str(value) for key, value in variables.items()} | {"PYTHON": sys.executable}
    subprocess.run(["bash", ROOT / "recipes" / name, *arguments], env=variables, check=True)


def test_the_table_pairs_the_seeds_that_both_arms_have(tmp_path):
    def write(arm, seed, right, steps=9, sets=("test",)):
        answered = {"items": "x", "blind_floor": 50, "flat_floor": 52, "tally": [[each, 4] for each in right]}
        training = dict(steps=steps, batch_size=2, lr=1, lora_layers=[1], seed=seed)
        result = {"format": 2, "sets": dict.fromkeys(sets, answered), "training": training}
        (tmp_path / f"{arm}-{seed}.json").write_text(json.dumps(result))

    write("plain", 0, [1, 2], sets=("test", "other_questions"))
    write("plain", 1, [0, 1])
    write("read-outs", 0, [3, 4])
    table = rooms_results.markdown(tmp_path)
    assert "| plain LoRA | 2 | 25.0 " in table and "| read-outs | plain LoRA | 1 | +50.0 [+50.0, +50.0] |" in table
    assert re.search(r"\| 37.5 \[.*\], 1 of the seeds \|", table)
    write("fusion", 0, [4, 4], steps=10)
    with pytest.raises(UserError, match="the same steps"):
        rooms_results.markdown(tmp_path)


@pytest.mark.parametrize("study", ["rooms", "marks"])
def test_the_docs_show_the_committed_results_on_real_photos(study):
    table = rooms_results.markdown(ROOT / "docs" / study)
    assert "| read-outs, encoder fused |" in table
    assert table == (ROOT / "docs" / study / "table.md").read_text(encoding="utf-8")
    assert table in (ROOT / f"docs/{study}.md").read_text(encoding="utf-8")
