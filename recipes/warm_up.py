"""Write the conversations for the study's warm-up, from the training scenes of a folder: warm_up.py DATA FILE

Balanced yes-or-no questions give a model at chance almost nothing to follow: whatever speaks for "left of" speaks
against "right of". So each scene also gets questions that name its objects in order and give their places, and three
relation questions in four ask "to the left of" or "in front of".
"""

import itertools
import sys
from pathlib import Path

import numpy as np

from topofuse.common import files
from topofuse.data import answers
from topofuse.data.cameras import floor_axes
from topofuse.data.scenes import Clip, by_clip, read_questions

# Questions of each kind per scene, beside the two lists.
PLACES = 4
RELATIONS = 8
DISTANCES = 2


def exchanges(clip: Clip, rng: np.random.Generator) -> list[tuple[str, str]]:
    shown = clip.shown(clip.masks(None))
    names = [clip.names[i] for i in shown]
    _, camera = clip.first_camera()
    floor = floor_axes(np.array(clip.coords)[shown], camera)  # (n, 2): right of the camera, and ahead of it

    # The objects in order along each axis.
    said = []
    for axis, way in enumerate(("left to right", "front to back")):
        in_order = [names[i] for i in floor[:, axis].argsort()]
        said.append((f"List the objects from {way}.", ", ".join(in_order)))

    # Their cells in a grid of ten by ten around the world's origin.
    cells = (floor - floor_axes(np.zeros((1, 3)), camera) + 5).astype(int).clip(0, 9)
    for i in np.resize(rng.permutation(len(names)), PLACES):
        said.append((f"Where is the {names[i]}?", f"{cells[i, 0]}{cells[i, 1]}"))

    # Relations between two of them, and which of two is closer to a third.
    pairs = list(itertools.permutations(range(len(names)), 2))
    for a, b in np.resize(rng.permutation(pairs), (RELATIONS, 2)):
        relation = rng.choice(list(answers.RELATIONS), p=np.array([3, 1, 3, 1]) / 8)
        axis, sign = answers.RELATIONS[relation]
        answer = "yes" if sign * (floor[a, axis] - floor[b, axis]) > 0 else "no"
        said.append((f"Is the {names[a]} {relation} the {names[b]}?", answer))
    for _ in range(DISTANCES):
        origin, a, b = rng.permutation(len(names))[:3]
        distances = np.linalg.norm(floor - floor[origin], axis=1)
        closer = a if distances[a] <= distances[b] else b
        question = f"Which is closer to the {names[origin]}, the {names[a]} or the {names[b]}?"
        said.append((question, f"the {names[closer]}"))
    return said


def main(data: Path, path: Path) -> None:
    rng = np.random.default_rng(0)
    rows = []
    for clip in by_clip(read_questions(data, "train")):
        for question, answer in exchanges(clip, rng):
            turns = [{"from": "human", "value": question}, {"from": "gpt", "value": answer}]
            rows.append({"video": files.relative(clip.folder, path.parent), "conversations": turns})
    files.write_rows(path, rows)
    print(f"{path}: {len(rows)} questions, {2 + PLACES + RELATIONS + DISTANCES} a scene")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
