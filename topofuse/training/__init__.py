"""What a trainer needs around its method, its loss and its loop."""

from topofuse.training.data import Conversations, Scenes
from topofuse.training.loader import Step
from topofuse.training.run import LossTerms, Run

__all__ = ["Conversations", "LossTerms", "Run", "Scenes", "Step"]
