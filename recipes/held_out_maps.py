"""The map of held-out scenes in a few layers of a model, for the demo and the study.

The metrics are the probe's. A whole probe of each arm would spend most of its time on layers that neither shows.

Axes: L layers, C clips, n objects, D the decoder's width.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from tqdm import tqdm

from topofuse.backbones.base import Backbone
from topofuse.data.other_scenes import OtherScenes, clip_names
from topofuse.data.scenes import Clip
from topofuse.model.inputs import other_views
from topofuse.model.vlm import Vlm, passed_through
from topofuse.topology import activations, controls
from topofuse.topology.basis import remove_basis
from topofuse.topology.maps import map_metrics
from topofuse.topology.pooling import Pooling, object_vectors, pooled_objects, scene_sample
from topofuse.topology.probes import ground_truth

CPU = torch.device("cpu")

Tallies = dict[str, np.ndarray]  # for each metric, a numerator and a denominator for each clip: (C, 2)


class Maps:
    """Objects are pooled as `probe` pooled them, and every model has that probe's identity directions removed."""

    def __init__(self, backbone: Backbone, clips: Sequence[Clip], probe: Path, layers: list[int]) -> None:
        report = activations.read_report(probe)
        extraction = report["extraction"]
        self.tau = report["flags"].get("tau")
        self.pooling = Pooling(extraction["pool"], extraction["threshold"], extraction["frames"])
        self.bases = activations.read_bases(probe)
        self.clips = clips
        self.places = [clip.place for clip in clips]
        self.layers = layers
        objects = [pooled_objects(backbone, clip, self.pooling) for clip in clips]
        self.truth = ground_truth(clips, objects, CPU)
        self.cues = controls.gather(clips, objects, self.pooling.frames, CPU)

    def vectors(self, model: Vlm) -> Tensor:
        """(L, C, n, D)."""
        decoder = model.decoder.layers
        others = OtherScenes(self.clips, clip_names, seed=0)
        pooled = []
        with passed_through(decoder, range(max(self.layers) + 1, len(decoder))):
            for clip in tqdm(self.clips, "pooling", unit="clip"):
                sample = scene_sample(model.backbone, clip, self.pooling)
                if model.spec.geometry_control == "other":
                    sample.geometry_frames = other_views(others, model.backbone, clip, self.pooling.frames)
                pooled.append(object_vectors(model, sample, self.layers).transpose(0, 1))  # (n, L, D)
        return pad_sequence(pooled, batch_first=True).permute(2, 0, 1, 3)

    def _score(self, pooled: Tensor, basis: Tensor) -> dict[str, Tensor]:
        valid = self.truth.valid
        in_scene = (pooled, self.truth.coords, valid)
        scores = map_metrics(*in_scene, basis, self.tau)
        scores |= controls.map_controls(*in_scene, self.cues, basis, self.tau)

        # Each half of the places is scored by a probe of depth that was fitted on the other.
        z = remove_basis(pooled, basis)
        number = {place: index for index, place in enumerate(dict.fromkeys(self.places))}
        even = torch.tensor([number[place] % 2 == 0 for place in self.places])[:, None]
        first = controls.depth_probe(z, self.truth, self.cues, fit=valid & even, test=valid & ~even)
        second = controls.depth_probe(z, self.truth, self.cues, fit=valid & ~even, test=valid & even)
        scores["depth_gain_r2"] = first["depth_gain_r2"] + second["depth_gain_r2"]
        return scores

    def tallies(self, vectors: Tensor) -> Tallies:
        """The metrics of vectors (L, C, n, D), each as its mean over the layers."""
        by_layer = [self._score(pooled, self.bases[layer]) for layer, pooled in zip(self.layers, vectors, strict=True)]
        return {name: np.mean([scores[name].numpy() for scores in by_layer], 0) for name in by_layer[0]}
