import itertools
import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from scipy.spatial.distance import pdist
from scipy.stats import spearmanr

import probe
import tiny
from helpers import load, script
from topofuse import synspat, topology
from topofuse.errors import UserError


def test_pooling_averages_over_the_frames_in_which_an_object_passes():
    first, second = np.zeros((2, 20, 20), np.uint8)
    first[:10, :15], first[10:12, :10], first[10:, 10:] = 1, 2, 3  # object 2 covers a fifth of one cell
    second[10:, :10] = 1
    covered = topology.coverage([Image.fromarray(first), Image.fromarray(second)], 3, (2, 2))
    weights, valid = topology.mask_pooling(covered, 0.3)
    expected = [[1 / 3, 1 / 6, 0, 0, 0, 0, 1 / 2, 0], [0] * 8, [0, 0, 0, 1, 0, 0, 0, 0]]
    torch.testing.assert_close(weights, torch.tensor(expected))
    assert valid.tolist() == [True, False, True]


@pytest.mark.parametrize("n", [3, 4, 6])
def test_metrics_equal_their_definitions(n):
    torch.manual_seed(n)
    pooled, coords, basis = torch.randn(1, 7, 10) + 2, torch.randn(1, 7, 3), torch.linalg.qr(torch.randn(10, 2)).Q
    valid = torch.randperm(7)[None] < n
    metrics = topology.map_metrics(pooled, coords, valid, basis)

    z = (pooled[valid].double() @ (torch.eye(10) - basis @ basis.T).double()).numpy()
    distance = pdist(coords[valid])
    graph = np.exp(-(distance**2) / (2 * (np.median(distance) / 2) ** 2))
    energies = [graph @ pdist(z[list(order)], "sqeuclidean") for order in itertools.permutations(range(n))]
    assert metrics["ratio"].item() == pytest.approx(energies[0] / np.mean(energies), rel=1e-5)
    assert metrics["rsa"].item() == pytest.approx(spearmanr(1 - pdist(z, "cosine"), graph).statistic, abs=1e-6)
    share = np.linalg.svd(z - z.mean(0), compute_uv=False)[: n - 1]
    share /= share.sum()
    assert metrics["effective_rank"].item() == pytest.approx(np.exp(-share @ np.log(share)), rel=1e-4)


def planted(shuffled, scenes=150):
    """Loud identity + a linear code of position + noise."""
    torch.manual_seed(0)
    identity, coords = torch.rand(scenes, 12).argsort()[:, :6], torch.rand(scenes, 6, 3) * torch.tensor([8, 8, 0]) - 4
    code = torch.linalg.qr(torch.randn(64, 2)).Q.T
    pooled = 5 * torch.randn(12, 64)[identity] + coords[..., :2] @ code + 0.05 * torch.randn(scenes, 6, 64)
    if shuffled:
        coords = coords.roll(1, 0)
    fold = torch.arange(scenes) % 6 - 1
    truth = probe.Truth(torch.ones(scenes, 6, dtype=torch.bool), identity, coords, coords[..., :2].double(), fold)
    return pooled, truth


def test_removing_identity_uncovers_a_planted_map_and_invents_none():
    everything = torch.ones(150, dtype=torch.bool)
    pooled, truth = planted(shuffled=False)
    raw, spatial = (probe.summarise(s, truth, everything) for s in probe.score_layer(pooled, truth, None).values())
    assert raw["ratio"] > 0.95 and spatial["ratio"] < 0.4
    assert raw["rsa"] < 0.15 and spatial["rsa"] > 0.7
    assert spatial["position_r2"] > 0.97  # a prototype averages about 60 objects, so 1/60 of position goes with it

    pooled, truth = planted(shuffled=True)
    spatial = probe.summarise(probe.score_layer(pooled, truth, None)["spatial"], truth, everything)
    assert abs(spatial["ratio"] - 1) < 0.06 and abs(spatial["rsa"]) < 0.06 and spatial["position_r2"] < 0.02


def test_validation_scenes_shape_no_basis_or_probe():
    pooled, truth = planted(shuffled=False)
    before = probe.score_layer(pooled, truth, None)["spatial"]
    pooled[truth.fold < 0] = 100 * torch.randn_like(pooled[truth.fold < 0])
    for name, values in probe.score_layer(pooled, truth, None)["spatial"].items():
        assert torch.equal(values[truth.fold >= 0], before[name][truth.fold >= 0])


def test_the_band_is_centred_on_the_lowest_ratio_and_stays_inside_the_model():
    assert probe.propose_band([abs(layer - 17) for layer in range(28)]) == ([*range(13, 22)], [*range(15, 20)])
    assert probe.propose_band([float(layer) for layer in range(28)]) == ([*range(9)], [*range(2, 7)])
    assert probe.propose_band([1.0, None, 0.5]) == ([0, 1, 2], [0, 1, 2])


def test_the_script_pools_every_layer_and_writes_its_files(probed, smolvlm, data):
    report, bases = json.loads((probed / "report.json").read_text()), load_file(probed / "basis.safetensors")
    assert report["format"] == 1 and report["metrics"]["all"]["scenes"] == 16 and len(bases) == tiny.LAYERS
    assert all(
        len(values) == tiny.LAYERS and None not in values for values in report["metrics"]["all"]["spatial"].values()
    )
    for basis in bases.values():
        torch.testing.assert_close(basis.T @ basis, torch.eye(4))
    assert Image.open(probed / "layers.png").width > 500 and "layers.png" in (probed / "index.html").read_text()

    model, question = load(smolvlm), synspat.read(data, "val")[0]
    sample = topology.scene_sample(model.backbone, question.clip, None, 0.1, question.text, question.answer)
    _, states = model(model.collate([sample]), [4])
    stored = load_file(probe.vectors_file(probed, question.clip))["pooled"]
    torch.testing.assert_close(stored[4], sample.objects.weights @ states[4][0])


def test_the_probe_resumes_in_a_moved_folder(probed, smolvlm, data, tmp_path):
    out = shutil.copytree(probed, tmp_path / "moved")
    next((out / "activations").iterdir()).unlink()
    (out / "report.json").unlink()
    script("probe layers", model=smolvlm, data=data, out=out, threshold=0.1, basis_rank=4)
    assert (out / "report.json").read_text() == (probed / "report.json").read_text()
    with pytest.raises(UserError, match=r"--threshold was 0\.1, now 0\.3"):
        script("probe layers", model=smolvlm, data=data, out=out, basis_rank=4)


def test_too_few_valid_objects_give_nulls_and_warnings(smolvlm, data, tmp_path, capsys):
    script("probe layers", model=smolvlm, data=data, out=tmp_path, threshold=1.0)
    assert (
        json.loads((tmp_path / "report.json").read_text())["metrics"]["val"]["spatial"]["ratio"] == [None] * tiny.LAYERS
    )
    warnings = capsys.readouterr().err
    assert "lower --threshold" in warnings and "reported as null" in warnings
