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

PLACES, RELATIONS, DISTANCES = 4, 8, 2  # questions per scene, beside the two lists


def exchanges(clip: Clip, rng: np.random.Generator) -> list[tuple[str, str]]:
    shown = clip.shown(clip.masks(None))
    names, (_, camera) = [clip.names[i] for i in shown], clip.first_camera()
    floor = floor_axes(np.array(clip.coords)[shown], camera)  # (n, 2): right of the camera, and ahead of it
    said = [
        (f"List the objects from {way}.", ", ".join(names[i] for i in floor[:, axis].argsort()))
        for axis, way in enumerate(("left to right", "front to back"))
    ]
    cells = (floor - floor_axes(np.zeros((1, 3)), camera) + 5).astype(int).clip(0, 9)
    for i in np.resize(rng.permutation(len(names)), PLACES):
        said.append((f"Where is the {names[i]}?", f"{cells[i, 0]}{cells[i, 1]}"))
    for a, b in np.resize(rng.permutation([*itertools.permutations(range(len(names)), 2)]), (RELATIONS, 2)):
        relation = rng.choice(list(answers.RELATIONS), p=np.array([3, 1, 3, 1]) / 8)
        axis, sign = answers.RELATIONS[relation]
        answer = "yes" if sign * (floor[a, axis] - floor[b, axis]) > 0 else "no"
        said.append((f"Is the {names[a]} {relation} the {names[b]}?", answer))
    for _ in range(DISTANCES):
        origin, a, b = rng.permutation(len(names))[:3]
        closer = min((a, b), key=np.linalg.norm(floor - floor[origin], axis=1).__getitem__)
        question = f"Which is closer to the {names[origin]}, the {names[a]} or the {names[b]}?"
        said.append((question, f"the {names[closer]}"))
    return said


def main(data: Path, path: Path) -> None:
    rng = np.random.default_rng(0)
    rows = [
        {
            "video": files.relative(clip.folder, path.parent),
            "conversations": [{"from": "human", "value": question}, {"from": "gpt", "value": answer}],
        }
        for clip in by_clip(read_questions(data, "train"))
        for question, answer in exchanges(clip, rng)
    ]
    files.write_rows(path, rows)
    print(f"{path}: {len(rows)} questions, {2 + PLACES + RELATIONS + DISTANCES} a scene")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
