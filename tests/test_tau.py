"""--tau fixes the width of the graph in the loss, in validation and in the probe."""

import json

import pytest
import torch

from helpers import rows, script
from topofuse.topology.maps import map_metrics


def test_the_probes_ratio_at_a_fixed_tau():
    torch.manual_seed(0)
    vectors, places = torch.randn(5, 8), 3 * torch.randn(5, 3)
    edges = torch.exp(-torch.pdist(places).square() / (2 * 2.0**2))
    apart = torch.pdist(vectors).square()
    found = map_metrics(vectors[None], places[None], torch.ones(1, 5, dtype=torch.bool), tau=2.0)["ratio"][0, 0]
    assert found.item() == pytest.approx(((edges * apart).sum() / apart.sum() / edges.mean()).item(), rel=1e-4)


@pytest.mark.slow
def test_a_run_takes_its_probes_tau_but_not_for_pixels(smolvlm, data, probed, tmp_path):
    """So wide a graph has edges of 1, and every ratio is then 1."""
    wide = script("probe layers", activations=probed, data=data, tau=1e4, basis_rank=4, out=tmp_path / "probe")
    summary = json.loads((wide / "report.json").read_text())["summary"]["all"]["spatial"]
    assert summary["ratio"]["value"] == pytest.approx(1, abs=1e-4) != summary["image_ratio"]["value"]
    compared = script(f"probe compare {probed} {wide}", out=tmp_path / "compared")
    assert "having tau 10000" in str(json.loads((compared / "results.json").read_text())["warnings"])

    flags = dict(model=smolvlm, data=data, probe=wide, steps=1, batch_size=2, eval_scenes=2, workers=0)
    run = script("train_dirichlet", **flags, out=tmp_path / "run")
    for log in ("metrics.jsonl", "validation.jsonl"):
        assert rows(run / log)[0]["ratio"] == pytest.approx(1, abs=1e-4)
    flat = script("train_dirichlet", **flags, baseline="2d", out=tmp_path / "flat")
    assert 0.01 < rows(flat / "metrics.jsonl")[0]["ratio"] < 0.9
