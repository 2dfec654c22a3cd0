import argparse
from collections.abc import Hashable

from PIL.Image import Image

from topofuse.backbones.base import Backbone
from topofuse.data.conversations import Example, Row
from topofuse.model.inputs import Sample, about_views


class SampleLoader:
    """A row as a sample. The rows of a pack come one after another, so the last frames decoded are kept."""

    def __init__(self, backbone: Backbone, args: argparse.Namespace) -> None:
        self.backbone, self.args = backbone, args
        self.clip: Hashable = None
        self.views: list[Image] = []

    def __call__(self, row: Row) -> Sample:
        example = Example(row, self.args)
        if row.clip != self.clip:
            self.views, self.clip = self.backbone.view(example.images(), False), row.clip
        return about_views(self.backbone, example.turns, self.views)
