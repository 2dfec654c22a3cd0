import argparse
import itertools
import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from scipy.linalg import subspace_angles
from scipy.sparse.csgraph import laplacian
from scipy.spatial.distance import pdist, squareform
from scipy.stats import spearmanr
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import probe
import tiny
from helpers import load, rows, script, write_rows
from topofuse.backbones.base import Layout
from topofuse.common.errors import UserError
from topofuse.data.scenes import by_clip, read_questions
from topofuse.model import checkpoint
from topofuse.reports import probe_stats, stats
from topofuse.topology import activations, pooling, steering
from topofuse.topology.basis import fit_basis, remove_basis
from topofuse.topology.maps import map_metrics, recovered_map
from topofuse.topology.pooling import Pooling
from topofuse.topology.probes import PENALTIES, GroundTruth, ridge


def test_pooling_averages_over_the_frames_in_which_an_object_passes(smolvlm):
    first, second = np.zeros((2, 20, 20), np.uint8)
    first[:10, :15], first[10:12, :10], first[10:, 10:] = 1, 2, 3  # object 2 covers a fifth of one cell
    second[10:, :10] = 1
    masks, backbone = [Image.fromarray(first), Image.fromarray(second)], checkpoint.find(smolvlm).backbone
    weights = pooling.mask_weights(pooling.coverage(backbone, masks, range(3), Layout(2, (2, 2))), 0.3)
    expected = [[1 / 3, 1 / 6, 0, 0, 0, 0, 1 / 2, 0], [0] * 8, [0, 0, 0, 1, 0, 0, 0, 0]]
    torch.testing.assert_close(weights, torch.tensor(expected))


@pytest.mark.parametrize("n", [3, 4, 6])
def test_metrics_equal_their_definitions(n):
    torch.manual_seed(n)
    pooled, coords, basis = torch.randn(1, 7, 10) + 2, torch.randn(1, 7, 3), torch.linalg.qr(torch.randn(10, 2)).Q
    valid = torch.randperm(7)[None] < n
    metrics = {name: tally[0, 0] / tally[0, 1] for name, tally in map_metrics(pooled, coords, valid, basis).items()}

    z = (pooled[valid].double() @ (torch.eye(10) - basis @ basis.T).double()).numpy()
    distance = pdist(coords[valid])
    graph = np.exp(-(distance**2) / (2 * (np.median(distance) / 2) ** 2))
    energies = [graph @ pdist(z[list(order)], "sqeuclidean") for order in itertools.permutations(range(n))]
    assert metrics["ratio"].item() == pytest.approx(energies[0] / np.mean(energies), rel=1e-5)
    assert metrics["rsa"].item() == pytest.approx(spearmanr(1 - pdist(z, "cosine"), graph).statistic, abs=1e-6)
    share = np.linalg.svd(z - z.mean(0), compute_uv=False)[: n - 1] ** 2
    share /= share.sum()
    assert metrics["effective_rank"].item() == pytest.approx(np.exp(-share @ np.log(share)), rel=1e-4)

    eigenmap = np.linalg.eigh(laplacian(squareform(graph)))[1][:, 1:3]
    shared = np.mean(np.cos(subspace_angles(PCA(2).fit_transform(z), eigenmap)) ** 2)
    expected = (shared - 2 / (n - 1)) / (1 - 2 / (n - 1)) if n > 3 else np.nan
    assert metrics["eigenmap"].item() == pytest.approx(expected, abs=1e-4, nan_ok=True)


@pytest.mark.parametrize("count", [20, 90])
def test_ridge_equals_scikit_learns(count):
    torch.manual_seed(count)
    x = (torch.randn(count, 40) * torch.rand(40) * 50 + 200).double()
    y = torch.stack([x[:, 0] - x[:, 1] + torch.randn(count), torch.randn(count)], 1)
    weights, bias = ridge(x, y)
    theirs = make_pipeline(StandardScaler(), RidgeCV(PENALTIES, alpha_per_target=True)).fit(x.numpy(), y.numpy())
    assert np.allclose((x + 3) @ weights + bias, theirs.predict(x.numpy() + 3), atol=1e-6)


def planted(shuffled, scenes=150):
    """Loud colour and shape + a linear code of position + noise."""
    torch.manual_seed(0)
    identity, coords = torch.rand(scenes, 24).argsort()[:, :6], torch.rand(scenes, 6, 3) * torch.tensor([8, 8, 0.1]) - 4
    color, shape, code = identity // 3, identity % 3, torch.linalg.qr(torch.randn(64, 2)).Q.T
    pooled = 4 * torch.randn(8, 64)[color] + 2 * torch.randn(3, 64)[shape] + coords[..., :2] @ code
    coords = coords.roll(1, 0) if shuffled else coords
    valid, trajectory = torch.ones(scenes, 6, dtype=torch.bool), torch.arange(scenes) // 75
    truth = GroundTruth(valid, {"color": color, "shape": shape}, coords, coords[..., :2], coords[..., 2:], trajectory)
    return pooled + 0.05 * torch.randn(scenes, 6, 64), truth


FOLD = torch.arange(150) % 6 - 1


def scored(pooled, truth, method="prototypes", rank=9):
    def bases(fit):
        return {
            "raw": None,
            "spatial": fit_basis(pooled[fit], truth.identity(fit), truth.position[fit], method, rank),
        }

    return probe.score_layer(pooled, truth, FOLD, bases)


def test_removing_identity_uncovers_a_planted_map_and_invents_none():
    raw, spatial = (
        {k: stats.estimate(v.numpy())["value"] for k, v in view.items()} for view in scored(*planted(False)).values()
    )
    assert raw["ratio"] > 0.95 and raw["rsa"] < 0.15 and raw["color_knn"] == raw["shape_knn"] == 1
    # The position subspace has a third direction, for size, which here picks up some of the shapes' variance.
    assert (
        raw["color_variance"] > 0.7 > raw["shape_variance"] > raw["position_variance"] > 0.005 and raw["size_r2"] < 0.02
    )
    assert spatial["ratio"] < 0.4 and spatial["rsa"] > 0.7 and spatial["eigenmap"] > 0.5 and spatial["color_knn"] < 0.25
    assert min(spatial["position_r2"], spatial["world_r2"], spatial["world_r2_t1"]) > 0.97

    spatial = {name: stats.estimate(tally.numpy()) for name, tally in scored(*planted(True))["spatial"].items()}
    for name, chance in (("ratio", 1), ("rsa", 0), ("eigenmap", 0), ("position_r2", 0)):
        assert spatial[name]["low"] <= chance <= spatial[name]["high"] < spatial[name]["low"] + 0.15


def test_the_two_bases():
    pooled, truth = planted(False)
    arguments = pooled.flatten(0, 1), truth.identity(truth.valid), truth.position[truth.valid]
    prototypes, logistic = (fit_basis(*arguments, method, None) for method in ("prototypes", "logistic"))
    assert prototypes.shape == (64, 23) and logistic.shape == (64, 9)
    torch.testing.assert_close(logistic.T @ logistic, torch.eye(9))
    x = arguments[0].double().numpy()
    for labels in arguments[1]:  # without its directions, a classifier's scores no longer depend on the vector
        classifier = make_pipeline(StandardScaler(), LogisticRegression(C=0.1, max_iter=2000)).fit(x, labels)
        after = classifier.decision_function(remove_basis(arguments[0], logistic).double().numpy())
        assert after.std(0).max() < 0.01 * classifier.decision_function(x).std(0).min()


def test_the_default_basis_leaves_a_planted_position_subspace_alone():
    torch.manual_seed(0)
    color, shape, position = torch.randint(8, (250,)), torch.randint(3, (250,)), torch.randn(250, 3)
    code = torch.linalg.qr(torch.randn(576, 2)).Q.T
    identity = 0.3 * torch.randn(8, 576)[color] + 0.4 * torch.randn(3, 576)[shape]
    vectors = identity + position[:, :2] @ code + 0.05 * torch.randn(250, 576)

    def left(method):
        return remove_basis(code, fit_basis(vectors, [color, shape], position, method, None)).square().sum() / 2

    default = probe.parse_args(["layers", "--data", "data", "--out", "no/such/folder"]).basis
    assert left(default) > 0.94 and left("prototypes") < 0.2


def test_validation_scenes_shape_no_basis_or_probe():
    pooled, truth = planted(shuffled=False)
    before = scored(pooled, truth)["spatial"]
    pooled[FOLD < 0] = 100 * torch.randn_like(pooled[FOLD < 0])
    for name, tally in scored(pooled, truth)["spatial"].items():
        assert torch.equal(tally[FOLD >= 0], before[name][FOLD >= 0])


def test_a_recovered_map_undoes_rotation_mirror_and_scale():
    torch.manual_seed(0)
    true = torch.randn(6, 2)
    assert np.allclose(
        recovered_map(7 * true @ torch.linalg.qr(torch.randn(20, 2)).Q.T + 50, true.numpy()), true, atol=1e-4
    )


def test_the_band_is_centred_on_the_lowest_ratio_and_stays_inside_the_model():
    assert probe.propose_band(abs(np.arange(28.0) - 17)) == ([*range(13, 22)], [*range(15, 20)])
    assert probe.propose_band(np.arange(28.0)) == ([*range(9)], [*range(2, 7)])
    assert probe.propose_band(np.array([1.0, np.nan, 0.5])) == ([0, 1, 2], [0, 1, 2])


@pytest.mark.parametrize("partial_rsa, first", [(0.3, 0), (0.0, 10)])
def test_a_map_that_a_flat_picture_explains_proposes_the_middle_layers(partial_rsa, first):
    def tally(by_layer):
        values = np.broadcast_to(by_layer, 30)[:, None] + np.linspace(-0.05, 0.05, 8)
        return np.stack([values, np.ones_like(values)], 2)

    tallies = {"ratio": tally(np.linspace(0.5, 0.9, 30)), "rsa": tally(0.5), "partial_rsa": tally(partial_rsa)}
    band = probe.choose_band(
        argparse.Namespace(split="all"), tallies, dict.fromkeys(["train", "all"], np.ones(8, bool))
    )
    assert band["lora_layers"] == [*range(first, first + 9)] and band["proposes_middle"] == bool(first)


def test_a_difference_counts_only_the_places_that_have_the_metric(tmp_path):
    """Of 40 places, three have a value, each in two scenes."""
    for name, values in {"a": [0.0, 0.0, 0.0], "b": [0.1, 0.2, 0.3]}.items():
        tally = torch.zeros(1, 80, 2)
        tally[0, :6] = torch.tensor([[value, 1.0] for value in values]).repeat_interleave(2, 0)
        (tmp_path / name).mkdir()
        save_file({"raw/rsa": tally}, tmp_path / name / "scores.safetensors")
    arms = {name: [tmp_path / name] for name in "ab"}
    arm = probe_stats.compare_arms(arms, "raw", ["rsa"], [0], np.ones(80, bool), np.arange(80) // 2)["b"]
    assert arm["summary"]["rsa"]["low"] < 0
    assert arm["difference"]["rsa"] == pytest.approx(arm["summary"]["rsa"] | {"two_se": None})


def test_intervals_resample_scenes_not_items():
    values = np.random.default_rng(0).normal(size=400)
    once, tenfold = (stats.estimate(stats.tally(np.arange(400).repeat(k), values.repeat(k))) for k in (1, 10))
    assert once == pytest.approx(tenfold) and once["value"] == pytest.approx(values.mean())
    assert once["high"] - once["low"] == pytest.approx(2 * 1.96 * values.std() / 20, rel=0.1)
    assert stats.estimate(stats.tally(["a", "a"], np.array([0, 1]))) == {"value": 0.5, "low": None, "high": None}


@pytest.mark.parametrize("scenes", [2, 5, 20])
def test_intervals_keep_their_level_with_few_scenes(scenes):
    noise = np.random.default_rng(scenes).normal(size=(2000, scenes))
    results = [stats.estimate(stats.tally(np.arange(scenes), values)) for values in noise]
    assert 0.01 < np.mean([result["low"] * result["high"] > 0 for result in results]) < 0.08


# --- The script ---


def read(folder, name="report.json"):
    return json.loads((folder / name).read_text())


def test_the_script_pools_every_layer_and_writes_its_files(probed, smolvlm, data):
    report, bases = read(probed), load_file(probed / "basis.safetensors")
    assert (
        report["format"] == 2 and report["scenes"] == {"train": 15, "val": 1, "all": 16} and len(bases) == tiny.LAYERS
    )
    for series in report["metrics"]["all"]["spatial"].values():
        assert len(series) == tiny.LAYERS and all(point["low"] <= point["value"] <= point["high"] for point in series)
    sweep = report["rank_sweep"]
    assert sweep["metrics"]["rsa"][sweep["ranks"].index(4)] == pytest.approx(
        report["metrics"]["all"]["spatial"]["rsa"][sweep["layer"]]
    )
    for basis in bases.values():
        torch.testing.assert_close(basis.T @ basis, torch.eye(4))
    page = (probed / "index.html").read_text()
    assert page.count('src="data:image/png') == page.count("src=") == 5 and "What was found" in page

    model, question = load(smolvlm), read_questions(data, "val")[0]
    sample = pooling.scene_sample(
        model.backbone, question.clip, Pooling("mask", 0.1, None), question.text, question.answer
    )
    _, states = model(model.collate([sample]), [4])
    torch.testing.assert_close(activations.read_layer(probed, [question.clip], 4), sample.objects.weights @ states[4])


def test_the_probe_resumes_in_a_moved_folder_and_notices_changed_frames(probed, smolvlm, data, tmp_path):
    out = shutil.copytree(probed, tmp_path / "moved")
    next((out / "activations").iterdir()).unlink()
    (out / "report.json").unlink()
    flags = dict(
        model=smolvlm, data=shutil.copytree(data, tmp_path / "data"), out=out, threshold=0.1, basis_rank=4, show=[]
    )
    resumed, whole = read(script("probe layers", **flags)), read(probed)
    assert resumed.pop("flags") == whole.pop("flags") | {"show": []} and resumed == whole
    with pytest.raises(UserError, match=r"--threshold was 0\.1, now 0\.3"):
        script("probe layers", **flags | {"threshold": 0.3})
    Image.new("RGB", (112, 112)).save(tmp_path / "data" / rows(data / "val.jsonl")[0]["image_path"] / "001.png")
    with pytest.raises(UserError, match="--data holds other content"):
        script("probe layers", **flags)


def test_too_few_valid_objects_give_nulls_and_warnings(smolvlm, data, tmp_path, capsys):
    report = read(script("probe layers", model=smolvlm, data=data, out=tmp_path, threshold=1.0, rank_sweep=[]))
    assert [point["value"] for point in report["metrics"]["val"]["spatial"]["ratio"]] == [None] * tiny.LAYERS
    warnings = capsys.readouterr().err
    assert "lower --threshold" in warnings and "reported as null" in warnings


@pytest.mark.draws
@pytest.mark.slow
def test_analysing_again_needs_no_model_and_probes_compare(probed, data, tmp_path):
    flags = dict(model="/no/such/model", data=data, show=[], rank_sweep=[])
    again = script("probe layers", activations=probed, basis="logistic", probe=probed, out=tmp_path / "<b>$x$", **flags)
    ours, theirs = read(again)["metrics"]["all"], read(probed)["metrics"]["all"]
    assert ours["raw"] == theirs["raw"] and ours["other"] == theirs["spatial"] != ours["spatial"]
    with pytest.raises(UserError, match="made with pool mask, not names"):
        script("probe layers", activations=again, pool="names", out=tmp_path / "no", **flags)

    with pytest.raises(UserError, match="not seeds of one arm"):
        probe.main(["compare", str(probed), f"seeds={probed},{again}"])
    twin = shutil.copytree(probed, tmp_path / "twin")  # a second seed, which has the other scores
    shutil.copy(again / "scores.safetensors", twin)
    probe.main(["compare", str(probed), str(again), f"seeds={probed},{twin}", "--split=all", f"--out={tmp_path / 'c'}"])
    _, single, seeds = read(tmp_path / "c", "results.json")["arms"].values()
    layers = read(probed)["loss_layers"]
    before, after = (
        np.mean([read(f)["metrics"]["all"]["spatial"]["rsa"][i]["value"] for i in layers]) for f in (probed, again)
    )
    change = single["difference"]["rsa"]
    assert change["value"] == pytest.approx(after - before) and change["low"] < change["value"] < change["high"]
    assert seeds["difference"]["rsa"]["value"] == pytest.approx((after - before) / 2)
    assert seeds["difference"]["rsa"]["two_se"] == pytest.approx(abs(after - before))
    assert "in having basis logistic" in (tmp_path / "c/index.html").read_text()
    assert "<b>" not in (tmp_path / "c/index.html").read_text()


def test_steering_moves_the_readout_by_the_push_when_the_layers_pass_it_on(smolvlm, data, tmp_path):
    """With every layer an identity, the readout moves by exactly the push, and the control and answer not at all."""
    folder = shutil.copytree(smolvlm, tmp_path / "model")
    weights = load_file(smolvlm / "model.safetensors")
    save_file(
        {k: v * ("o_proj" not in k and "down_proj" not in k) for k, v in weights.items()}, folder / "model.safetensors"
    )
    flags = dict(model=folder, data=data)
    script("probe layers", threshold=0.1, show=[], rank_sweep=[], out=tmp_path / "probe", **flags)
    flags |= dict(probe=tmp_path / "probe", scenes=3, objects=2, layer=2, out=tmp_path / "steer")
    report = read(script("probe steer", **flags), "results.json")
    assert "Steering model" in (tmp_path / "steer/index.html").read_text()
    assert (report["trials"], report["scenes"], report["layers"]) == (6, 3, [2, 3, 4, 5])
    for direction, expected in (("axis", 1), ("null", 0)):
        effects = report["effects"][direction]
        assert [point["value"] for point in effects["slope_by_layer"]] == pytest.approx([expected] * 4, abs=1e-3)
        assert effects["off_axis_slope"]["value"] == pytest.approx(0, abs=1e-3)
        # Equal rows of one matrix product may round differently. Through real layers this slope is over 1e-3.
        assert effects["margin_slope"]["value"] == pytest.approx(0, abs=1e-5)
    with pytest.raises(UserError, match="another model"):
        script("probe steer", **flags | {"model": smolvlm})


def test_a_displacement_is_what_moving_an_object_does_to_its_vector(data):
    """Position is written along a loud direction, which noise fills, and a quiet one, which a probe prefers."""
    clips = list(by_clip(read_questions(data, "all")))
    objects = [
        pooling.PooledObjects(torch.ones(len(c.names), dtype=torch.bool), torch.arange(len(c.names))) for c in clips
    ]
    generator = torch.Generator().manual_seed(0)
    vectors = torch.zeros(len(clips), 8, 5)
    for number, clip in enumerate(clips):
        coords = torch.tensor(clip.coords)
        x, y, z = (coords / (coords.amax(0) - coords.amin(0)).max()).T
        loud = 20 * x + torch.randn(len(x), generator=generator)
        vectors[number, : len(x)] = torch.stack([loud, x, y, z, torch.full_like(x, number)], 1)
    along = steering.displacement(clips, objects, vectors, range(14, 16), "x")
    assert along[0] == pytest.approx(20, abs=1.5) and along[1:].tolist() == pytest.approx([1, 0, 0, 0], abs=1e-4)


def test_steering_by_displacement_pushes_with_that_of_the_entering_vectors(
    probed, smolvlm, data, tmp_path, monkeypatch
):
    given = []
    pushed_pass = steering.pushed_pass
    monkeypatch.setattr(steering, "pushed_pass", lambda *args: given.append(args[3]) or pushed_pass(*args))
    flags = dict(model=smolvlm, data=data, probe=probed, scenes=2, objects=2, axis="right", layer=1, alphas=[-9, 9])
    results = read(script("probe steer", direction="displacement", out=tmp_path, **flags), "results.json")

    clips = list(by_clip(read_questions(data, "all")))
    objects = [activations.read_objects(probed, clip) for clip in clips]
    along = steering.displacement(clips, objects, activations.read_layer(probed, clips, 0), range(14, 16), "right")
    _, back, forth, _, control = given[0].double()
    torch.testing.assert_close(
        [back, forth, control.norm()], [-9 * along, 9 * along, 9 * along.norm()], atol=1e-4, rtol=1e-4
    )
    says_yes = np.array(
        [np.add(row["margin"][0], row["unpushed_margin"]) > 0 for row in rows(tmp_path / "trials.jsonl")]
    )
    assert results["effects"]["axis"]["answer_swing"]["value"] == says_yes[:, 1].mean() - says_yes[:, 0].mean()


def test_steering_reaches_the_answer_through_real_layers(probed, smolvlm, data, tmp_path):
    script(
        "probe steer", model=smolvlm, data=data, probe=probed, scenes=2, objects=1, axis="right", layer=1, out=tmp_path
    )
    assert all("to the right of" in row["question"] for row in rows(tmp_path / "trials.jsonl"))
    assert abs(read(tmp_path, "results.json")["effects"]["axis"]["margin_slope"]["value"]) > 1e-3
    clip = read_questions(data, "val")[0].clip  # trajectory 0 starts on the +x axis and looks back along it
    assert "in front of" in steering.steering_question(clip, "x", 0, 1) and "right of" in steering.steering_question(
        clip, "y", 0, 1
    )


def test_counterfactual_rates(smolvlm, tmp_path, monkeypatch):
    data = script(
        "render_scenes", out=tmp_path / "d", scenes=8, frames=1, size=64, trajectories=1, counterfactuals=4, workers=1
    )
    flags, facts = dict(model=smolvlm, data=data, out=tmp_path / "out"), rows(data / "counterfactuals.jsonl")
    script("probe counterfactual", **flags)
    assert f"scenes for {smolvlm.name}" in (tmp_path / "out/index.html").read_text()
    assert [row["id"] for row in rows(tmp_path / "out/replies.jsonl")] == [fact["id"] for fact in facts]

    def option(fact):  # of a model that is always right
        return (
            None
            if fact["answer"] == "none"
            else int(fact["answer"] != "yes" and f", {fact['answer']} or" not in fact["question"])
        )

    write_rows(
        tmp_path / "out/replies.jsonl", [{"id": fact["id"], "reply": "", "choice": option(fact)} for fact in facts]
    )
    rates = {
        key: rate["value"]
        for key, rate in read(script("probe counterfactual", **flags), "results.json")["rates"]["all"].items()
    }
    assert rates["accuracy"] == 1 and rates["color_flip_remapped"] == rates["unparsed"] == 0
    assert rates["position_flip"] == rates["position_true_flip"] > 0
    assert (
        rates["color_flip"]
        >= rates["missing_object"]
        == 4 * sum(fact["answer"] == "none" for fact in facts) / len(facts)
        > 0
    )
