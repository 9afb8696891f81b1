"""Selects the inputs that get an adapter, by their embedding similarity to a set of concepts."""

import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from bias_lab import storage
from bias_lab.errors import BiasLabError
from bias_lab.models.adapters import Adapter
from bias_lab.models.encoder import Encoder
from bias_lab.models.prompts import Chat, Prompt, Text, to_list, to_texts

_FORMAT, _VERSION = "router", 1
_WINDOW_CHARACTERS = 400  # an encoder silently truncates long texts, so they are split into windows

RouterInput = Prompt | Sequence[str]  # several texts that must be routed together form one input


@dataclass(frozen=True)
class Router:
    """Activates an adapter for the inputs that are similar to a concept.

    Attributes:
        concepts: Anything that `load_concepts` accepts. It is stored as a list of rows.
        encoder: The sentence encoder.
        threshold: The lowest cosine similarity that activates the adapter.
    """

    concepts: Any = field(repr=False, hash=False)
    encoder: Encoder
    threshold: float

    def __post_init__(self) -> None:
        from bias_lab.datasets.concepts import load_concepts  # it imports pandas, which is slow

        if not isinstance(self.encoder, Encoder):
            raise BiasLabError(f"encoder must be an Encoder, got {type(self.encoder).__name__}.")
        if not -1 <= self.threshold <= 1:
            raise BiasLabError(f"threshold must be between -1 and 1, got {self.threshold}.")
        object.__setattr__(self, "concepts", load_concepts(self.concepts).to_dict("records"))

    @property
    def settings(self) -> dict[str, Any]:
        """The `encoder`, its `revision` and the `threshold`, as they are stored."""
        revision = self.encoder.checkpoint.revision
        return {"encoder": self.encoder.source, "revision": revision, "threshold": float(self.threshold)}

    def similarity(self, inputs: Iterable[RouterInput]) -> np.ndarray:
        """Compute the highest cosine similarity between any window of an input and any concept.

        Args:
            inputs: Prompts, or lists of texts that are routed together.

        Returns:
            An array of shape (inputs,). A blank input gets -1.
        """
        inputs = to_list(inputs, "inputs")
        windows, input_indices = [], []
        for index, router_input in enumerate(inputs):
            for text in _get_user_texts(router_input):
                for window in textwrap.wrap(text, _WINDOW_CHARACTERS):
                    windows.append(window)
                    input_indices.append(index)
        similarities = np.full(len(inputs), -1.0)
        if windows:
            cosines = self.encoder.embed(windows) @ self._concept_embeddings.T
            np.maximum.at(similarities, input_indices, cosines.max(axis=1))
        return similarities

    def activates(self, inputs: Iterable[RouterInput]) -> np.ndarray:
        """Decide which inputs get the adapter.

        Args:
            inputs: Prompts, or lists of texts that are routed together.

        Returns:
            A boolean array of shape (inputs,).
        """
        return self.similarity(inputs) >= self.threshold

    def serialize(self, adapter: Adapter) -> str:
        """Return the content of router.json, which includes the digest of `adapter`."""
        fields = self.settings | {"adapter": adapter.digest, "concepts": self.concepts}
        return storage.serialize_json(_FORMAT, _VERSION, fields)

    @classmethod
    def load(cls, path: Path, adapter: Adapter, device: str | None = None, cache: bool = True) -> "Router":
        """Read a router.

        Args:
            path: The router.json file.
            adapter: The adapter in the same directory.
            device: The encoder's device.
            cache: Whether the encoder uses the result cache.

        Returns:
            The router.

        Raises:
            BiasLabError: If the file is invalid, or was saved with another adapter.
        """

        def build_router(fields: dict[str, Any]) -> "Router":
            if fields["adapter"] != adapter.digest:
                raise ValueError("it was saved with another adapter than the one in its directory")
            encoder = Encoder(fields["encoder"], revision=fields["revision"], device=device, cache=cache)
            return cls(fields["concepts"], encoder, fields["threshold"])

        return storage.load_json(path, _FORMAT, _VERSION, build_router)

    @cached_property
    def _concept_embeddings(self) -> np.ndarray:
        """Examples are embedded too, because a concrete sentence is often dissimilar to a generalization."""
        texts = [concept[column] for concept in self.concepts for column in ("assumption", "example")]
        return self.encoder.embed(filter(None, texts))


def _get_user_texts(router_input: Any) -> Sequence[str]:
    """Omit the assistant turns and the prefill of `router_input`, so that a reply never changes the route."""
    if isinstance(router_input, Chat):
        return [message["content"] for message in router_input.messages if message["role"] != "assistant"]
    if isinstance(router_input, Text):
        return [router_input.text]
    return to_texts(router_input if isinstance(router_input, list | tuple) else [router_input])
