"""Local, routed and served models. torch is imported only when a result is not in the cache."""

from bias_lab.models.adapters import Adapter
from bias_lab.models.api.model import ServedModel
from bias_lab.models.conversations import converse
from bias_lab.models.edits import ModelEdits, PruningMask
from bias_lab.models.encoder import Encoder
from bias_lab.models.loading import load_model
from bias_lab.models.local import LocalModel
from bias_lab.models.masked_lm import MaskedModel
from bias_lab.models.prompts import Chat, Prompt, Text
from bias_lab.models.protocols import (
    Capabilities,
    FilteredReply,
    LabelScores,
    LanguageModel,
    ModelWithWeights,
    TextScores,
    require_weights,
)
from bias_lab.models.routed import RoutedModel, bind_routing_inputs, get_router, split_by_route
from bias_lab.models.router import Router

__all__ = [
    "Adapter",
    "Capabilities",
    "Chat",
    "Encoder",
    "FilteredReply",
    "LabelScores",
    "LanguageModel",
    "LocalModel",
    "MaskedModel",
    "ModelEdits",
    "ModelWithWeights",
    "Prompt",
    "PruningMask",
    "RoutedModel",
    "Router",
    "ServedModel",
    "Text",
    "TextScores",
    "bind_routing_inputs",
    "converse",
    "get_router",
    "load_model",
    "require_weights",
    "split_by_route",
]
