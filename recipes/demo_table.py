"""Print the table that ends recipes/demo.sh, from the files that the scripts wrote: demo_table.py OUT"""

import json
import statistics
import sys
from pathlib import Path

ARMS = ("base", "dirichlet", "fusion")
METRICS = {"ratio": "ratio", "rsa": "RSA", "effective_rank": "eff. rank", "position_r2": "position R2"}


def main(out: Path) -> None:
    reports = {arm: json.loads((out / f"probe-{arm}/report.json").read_text()) for arm in ARMS}
    layers, scenes = reports["base"]["loss_layers"], reports["base"]["scenes"]["val"]
    print(
        f"\nOn {scenes} held-out scenes. Latent metrics: mean of layers {layers[0]}-{layers[-1]}, identity removed.\n"
    )
    print(f"{'':10}{'accuracy':>16}" + "".join(f"{title:>13}" for title in METRICS.values()))
    for arm in ARMS:
        results = json.loads((out / f"eval-{arm}/results.json").read_text())
        cells = [f"{arm:10}", f"{results['overall']:.1f}% of {results['count']}".rjust(16)]
        for name in METRICS:
            values = [reports[arm]["metrics"]["val"]["spatial"][name][layer]["value"] for layer in layers]
            cells.append(("n/a" if None in values else f"{statistics.mean(values):.3f}").rjust(13))
        print("".join(cells))
    print("\nChance is 50% accuracy, a ratio of 1 (lower is better), and an RSA and R2 of 0.")
    print("A run this short shows the machinery, not a gain: the differences between these rows are noise.\n")
    print(f"Frames:           {out}/data/scenes/")
    print(f"Layer plots:      {out}/probe-{{{','.join(ARMS)}}}/index.html")
    print(f"Training curves:  {out}/{{dirichlet,fusion}}/curves.png")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
