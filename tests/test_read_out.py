"""--read-out, against scene.json's own numbers and float64 maths."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import train_fusion
from helpers import conversation, in_new_process, load, log, noise, script, tensors, write_rows
from topofuse.common.errors import UserError
from topofuse.data import conversations
from topofuse.model.batch import pack
from topofuse.model.inputs import about_clip

SHORT = dict(
    geometry="none", read_out=1, steps=2, batch_size=4, lr=1e-2, warmup=0, lora=True, lora_dropout=0, workers=0
)


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    out = tmp_path_factory.mktemp("read-out") / "data"
    small = dict(scenes=6, frames=1, size=112, trajectories=1, questions=4, depth=True, workers=1)
    return script("render_scenes", out=out, **small)


@pytest.fixture
def loaded(smolvlm, scenes):
    words = ["--model", smolvlm, "--data", scenes, "--geometry", "none", "--read-out", 1, "--out", "unused"]
    run, _, _ = train_fusion.set_up(train_fusion.parse_args(list(map(str, words))))
    mean, spread = train_fusion.place_scale([row.question for row in run.data.rows])
    targets = SimpleNamespace(backbone=run.data.backbone, mean=mean, spread=spread)
    return run.data.rows, targets, [run.load(row) for row in run.data.rows]


@pytest.mark.parametrize(
    "text, found",
    [
        ("Is the lamp left of the chair?", ["lamp", "chair"]),
        ("Is the Office Chair near the chair?", ["office chair", "chair"]),
        ("Is the armchair near the lamps?", []),
        ("Is the box near the tv (old)?", ["tv (old)"]),  # there are two boxes
        ("Seen from the camera, is the lamp near?", ["lamp"]),
        ("", []),
    ],
)
def test_a_name_counts_whole_and_only_where_it_means_one_object(text, found):
    names = ["chair", "office chair", "lamp", "box", "Box", "tv (old)", "camera", ""]
    mentions = conversations.mentions(text, names)
    assert [names[index] for _, index in mentions] == found
    assert all(text[: end + 1].lower().endswith(names[index]) for end, index in mentions)


@pytest.mark.parametrize(
    "depth, trained, read",
    [(30, None, [17, 19, 21]), (28, [*range(17, 26)], [17, 18, 19]), (36, [*range(14, 23)], [21, 22])],
)
def test_the_default_layers_stay_among_those_that_train(depth, trained, read):
    args = SimpleNamespace(lora_layers=trained, distill=None, read_out=1, read_out_layers=None, read_depth=None)
    backbone = SimpleNamespace(depth=depth, check_layers=lambda *_, **__: None)
    train_fusion.choose_layers(args, SimpleNamespace(backbone=backbone))
    assert args.read_out_layers == read


def test_targets_of_ones_own_are_packed_and_padded_by_name(loaded, smolvlm):
    first, second = loaded[2][:2]
    for sample in (first, second):
        sample.per_token["cells"] = torch.where(sample.visual, 1.0, torch.nan)[:, None]
    (packed,) = pack([first, second], 10**4)
    batch = load(smolvlm).collate([loaded[2][5], packed])
    assert torch.equal(batch.per_token["cells"][1, :, 0].isfinite(), batch.visual[1])
    assert batch.per_token["cells"][0].isnan().all() and batch.per_token["unknown"].shape == (*batch.ids.shape, 1)

    second.per_token["cells"] = 2 * second.per_token["cells"]  # then the frames cannot be shared
    assert len(pack([first, second], 10**4)) == 2


def test_the_targets_are_the_named_objects_places_at_the_ends_of_their_names(loaded):
    rows, targets, samples = loaded
    for row, sample in zip(rows, samples, strict=True):
        question = row.content
        clip = question.clip
        named = sorted((name for name in clip.names if name in question.text), key=question.text.index)
        tokens = sample.per_token["read_out"][:, 0].isfinite().nonzero()[:, 0].tolist()
        for name, token in zip(named, tokens, strict=True):
            assert targets.backbone.tokenizer.decode(sample.ids[: token + 1]).endswith(name)

        pose = np.array(json.loads(clip.scene_file.read_text())["trajectories"][0]["world_to_camera"][0])
        eye = np.linalg.inv(pose)[:3, 3]
        ahead = np.append(pose[2, :2], 0) / np.linalg.norm(pose[2, :2])
        right = np.cross(ahead, [0, 0, 1])
        world = np.array([clip.coords[clip.names.index(name)] for name in named])
        metres = sample.per_token["read_out"][tokens].numpy() * targets.spread + targets.mean
        np.testing.assert_allclose(metres[:, :2], (world - eye) @ np.stack([right, ahead], 1), atol=1e-4)
        np.testing.assert_allclose(metres[1:, 2:4], metres[1:, :2] - metres[0, :2], atol=1e-4)
        np.testing.assert_allclose(metres[1:, 4], np.linalg.norm((world[1:] - world[0])[:, :2], axis=1), atol=1e-4)
        assert np.isnan(metres[0, 2:]).all()

    every = torch.cat([sample.per_token["read_out"] for sample in samples]).numpy()
    np.testing.assert_allclose([np.nanmean(every, 0), np.nanstd(every, 0)], [[0] * 5, [1] * 5], atol=1e-4)


def test_the_term_is_a_weighted_squared_error_in_float64(loaded, smolvlm):
    samples = loaded[2][:3]
    torch.manual_seed(0)
    heads = train_fusion.ReadOut([1, 3], 8, train_fusion.PLACE_WEIGHTS)
    for parameter in heads.parameters():
        torch.nn.init.normal_(parameter)
    states = {layer: torch.randn(3, max(len(sample.ids) for sample in samples), 8) for layer in (1, 3)}
    expected = 0
    for layer, state in states.items():
        weight, bias = (x.detach().double().numpy() for x in heads.heads[str(layer)].parameters())
        for sample, hidden in zip(samples, state.double().numpy(), strict=True):
            hidden = hidden[: len(sample.ids)]
            normal = (hidden - hidden.mean(1, keepdims=True)) / hidden.std(1, keepdims=True)
            squared = (normal @ weight.T + bias - sample.per_token["read_out"].numpy()) ** 2
            expected += np.nansum(squared * [0.5, 0.5, 1, 1, 1]) / 2
    assert heads(states, load(smolvlm).collate(samples).per_token["read_out"]).sum().item() == pytest.approx(
        expected, rel=1e-3
    )


def test_a_pack_keeps_a_name_that_its_questions_share_once_for_each(loaded):
    sample = loaded[2][0]
    (packed,) = pack([sample, sample], 10**4)
    assert packed.per_token["read_out"].isfinite().sum() == 2 * sample.per_token["read_out"].isfinite().sum() > 0


@pytest.mark.slow
def test_it_trains_the_decoder_and_leaves_a_stock_model(smolvlm, scenes, tmp_path):
    flags = SHORT | dict(model=smolvlm, data=scenes, steps=8, batch_size=20)
    run = script("train_fusion", out=tmp_path / "run", merge=True, **flags | {"read_out": 2})
    first, *_, last = log(run)
    assert first["loss"] == pytest.approx(first["cross_entropy"] + 2 * first["read_out"])
    # Heads at zero leave each target its variance of 1. Ten questions name two objects, and ten name three.
    assert first["read_out"] == pytest.approx((0.5 * 2 * 50 + 3 * 30) / (2 * 50 + 3 * 30), abs=1e-4)
    assert last["read_out"] < first["read_out"] - 0.005

    plain = tensors(script("train_fusion", out=tmp_path / "plain", **flags | {"read_out": 0}))
    assert any((tensors(run)[name] - plain[name]).abs().max() > 1e-3 for name in plain if "lora_B" in name)
    model = load(run / "merged")
    assert model(model.collate([about_clip(model.backbone, noise(1), "Q", "A")]))[0].isfinite().all()


@pytest.fixture
def mixed(smolvlm, scenes, tmp_path):
    """Scenes and rows of text alone, with mergers that add inside the LoRA band."""
    text = write_rows(tmp_path / "text.jsonl", [conversation("Two and two?", 4)] * 4)
    flags = dict(model=smolvlm, data=[scenes, text], geometry="depth", pairs=["11:2", "23:3"], merger_width=16)
    return SHORT | flags | dict(lora_layers="2-4", steps=3, batch_size=24, lr=1e-3)


def figures(run):
    return [row[name] for row in log(run) for name in ("cross_entropy", "read_out", "grad_norm")]


@pytest.mark.slow
def test_the_run_does_not_depend_on_packs_or_the_cache(mixed, tmp_path, capsys):
    plain = script("train_fusion", out=tmp_path / "plain", no_frozen_cache=True, **mixed)
    fast = script("train_fusion", out=tmp_path / "fast", **mixed | dict(pack=True, micro_batch=3, workers=1))
    assert "caching the state that enters layer 2" in capsys.readouterr().out
    assert figures(fast) == pytest.approx(figures(plain), rel=1e-4)


@pytest.mark.slow
@pytest.mark.long
def test_nor_on_the_ranks(mixed, tmp_path):
    in_new_process([("train_fusion", mixed | {"out": tmp_path / "two"})], ranks=2)
    plain = script("train_fusion", out=tmp_path / "plain", **mixed)
    assert figures(tmp_path / "two") == pytest.approx(figures(plain), rel=1e-3)


def test_the_dry_run_plans_for_the_heads(mixed, tmp_path, capsys):
    script("train_fusion", out=tmp_path / "run", dry_run=True, **mixed)
    assert "Estimated peak memory" in capsys.readouterr().out


def test_a_read_out_that_could_do_nothing_is_refused(mixed, tmp_path):
    flags = mixed | dict(geometry="none", out=tmp_path / "run")
    del flags["pairs"], flags["merger_width"]
    with pytest.raises(UserError, match="questions name their objects"):
        script("train_fusion", **flags | {"data": mixed["data"][1]})
    with pytest.raises(UserError, match="below the first LoRA layer"):
        script("train_fusion", read_out_layers="1,3", **flags)
    assert not (tmp_path / "run/run.json").exists()
