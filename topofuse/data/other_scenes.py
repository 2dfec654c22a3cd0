"""The one way in which a control chooses another scene: in training, in evaluation and in the probes."""

import zlib
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Generic, TypeVar

import numpy as np

from topofuse.common.errors import UserError
from topofuse.data.scenes import Clip

Scene = TypeVar("Scene")
Loaded = TypeVar("Loaded")

ATTEMPTS = 50  # unreadable scenes in a row, after which the whole set is taken to be unreadable


def clip_names(clip: Clip) -> list[str]:
    return [clip.scene_id, clip.place]


class OtherScenes(Generic[Scene]):
    """`names` gives a scene's place, and whatever else would tie it to another: its id, its files.

    A scene always gets the same other one. It is drawn, because neighbours in a list often show one room.
    """

    def __init__(self, scenes: Sequence[Scene], names: Callable[[Scene], list[str]], seed: int) -> None:
        self.scenes = scenes
        self.names = names
        self.seed = seed

    def unrelated(self, scene: Scene) -> Iterator[Scene]:
        """The scenes that share no name with this one, the chosen one first."""
        names = self.names(scene)
        rng = np.random.default_rng([self.seed, zlib.crc32(repr(names).encode())])
        start = int(rng.integers(len(self.scenes)))
        for step in range(len(self.scenes)):
            other = self.scenes[(start + step) % len(self.scenes)]
            if set(names).isdisjoint(self.names(other)):
                yield other

    def checked(self) -> "OtherScenes[Scene]":
        """Refuse a set in which there is no other scene to give."""
        if not self.scenes or next(self.unrelated(self.scenes[0]), None) is None:
            raise UserError("--geometry-control other needs two scenes or more, of different places and media")
        return self

    def load(self, scene: Scene, load: Callable[[Scene], Loaded]) -> Loaded:
        """An unreadable scene is passed over, so that it costs the control no more than the run that it controls."""
        problem = "every other scene shares a place or a file with it"
        for other in islice(self.unrelated(scene), ATTEMPTS):
            try:
                return load(other)
            except (UserError, OSError) as error:  # it is counted when its own turn comes
                problem = str(error)
        raise UserError(f"the control finds no other scene's geometry for it; {problem}")
