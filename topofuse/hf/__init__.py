"""A fused model as a transformers model. Importing this registers its classes with transformers' Auto classes.

Each class is a stock one with a mixin ahead of it, so no model file is forked:

    processing.py   chats and images become the tokens and the views that training would make
    modeling.py     the views go through the library's own tower, encoder and operator
    folder.py       `export`, and what a folder holds beside the stock files
"""

from typing import Any

import transformers
from transformers.models.auto import modeling_auto, processing_auto

from topofuse.backbones import BACKBONES
from topofuse.backbones.settings import FUSED_CLASS, FUSED_TYPE
from topofuse.hf.folder import Imported, export
from topofuse.hf.modeling import FusedInner, FusedModel
from topofuse.hf.processing import FusedProcessor

__all__ = ["export"]


def _subclass(mixin: type, stock: type, **members: Any) -> Any:
    """It is a member of this module, from where a folder's code imports it and pickle finds it."""
    name = FUSED_CLASS + stock.__name__
    if name not in globals():  # two families may share a processor
        globals()[name] = type(name, (mixin, stock), {"__module__": __name__, "stock_class": stock, **members})
    return globals()[name]


def _fused_inner(stock: type) -> Any:
    return _subclass(FusedInner, stock)


def _register(family: str) -> None:
    stock_config = transformers.CONFIG_MAPPING[family]
    stock_model = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[stock_config]
    stock_processor = getattr(transformers, processing_auto.PROCESSOR_MAPPING_NAMES[family])

    config = _subclass(Imported, stock_config, model_type=FUSED_TYPE + family)
    model = _subclass(FusedModel, stock_model, config_class=config, fused_inner=staticmethod(_fused_inner))
    processor = _subclass(FusedProcessor, stock_processor)

    transformers.AutoConfig.register(config.model_type, config)
    transformers.AutoModelForImageTextToText.register(config, model)
    transformers.AutoModelForMultimodalLM.register(config, model)
    transformers.AutoProcessor.register(config, processor)
    # `transformers serve` and `pipeline` look in these tables of names, which `register` does not fill.
    modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES[config.model_type] = model.__name__
    modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES[config.model_type] = model.__name__


for _family in BACKBONES:
    _register(_family)
