"""topofuse's models inside other programs."""

from typing import Any


def lmms_manifest() -> Any:
    """lmms-eval calls this at each start, through the entry point in pyproject.toml. So it imports no model."""
    from lmms_eval.models.registry_v2 import ModelManifest

    return ModelManifest(
        model_id="topofuse",
        simple_class_path="topofuse.plugins.lmms_models.SimpleModel",
        chat_class_path="topofuse.plugins.lmms_models.ChatModel",
    )
