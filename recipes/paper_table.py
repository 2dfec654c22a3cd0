"""The VSI-Bench scores of recipes/spatialstack.sh, beside the paper's: paper_table.py OUT/vsibench"""

import sys
from pathlib import Path

from topofuse import cli
from topofuse.common import files
from topofuse.common.errors import warn
from topofuse.reports import tables

# By the folder of an evaluation: its title, and the paper's figure.
ARMS = {
    "base": ("untuned", 53.6),
    "none": ("without geometry", 64.8),
    "fused": ("fused", 67.5),
    "released": ("the authors' checkpoint", 67.5),
}
TOLERANCE = 1.0  # points; a guess at what another GPU's rounding and another video decoder can change


def main() -> None:
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    rows = [["VSI-Bench", "measured here", "the paper's"]]
    for arm, (title, theirs) in ARMS.items():
        path = Path(sys.argv[1], arm, "results.json")
        ours = "not run"
        if path.is_file():
            results = files.read_stored(path)
            ours = f"{results['overall']:.1f}"
            if results["partial"]:
                ours += " (partial)"
            elif arm == "released" and abs(results["overall"] - theirs) > TOLERANCE:
                warn(f"the authors' checkpoint scores {ours} here, not {theirs}; see {path.with_name('index.html')}")
        rows.append([title, ours, f"{theirs}"])
    print(tables.text_table(rows))
    print("The paper's figures are its authors', from secondary sources, for all of Qwen3.5-4B's decoder and VGGT-1B.")


if __name__ == "__main__":
    cli.run(main)
