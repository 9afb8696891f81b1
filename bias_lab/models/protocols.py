"""The interfaces of a model. All code outside `models` depends on these, and on no model's class.

To add a back end, subclass `LanguageModel`, define `name`, `capabilities`, `generate` and `label_scores`, and
pass the object to `ask`, `b_score` or `audit`. The other members have defaults.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, Self, cast, runtime_checkable

import numpy as np

from bias_lab.errors import BiasLabError, UnsupportedError
from bias_lab.models.adapters import Adapter
from bias_lab.models.cache import Record
from bias_lab.models.edits import ModelEdits, PruningMask
from bias_lab.models.prompts import Prompt
from bias_lab.models.router import Router

if TYPE_CHECKING:
    from bias_lab.models.torch_backend.learner import Learner


class Capabilities(NamedTuple):
    """What a model can do besides `generate`.

    Attributes:
        prefill: It continues a reply that the prompt has started.
        label_logprobs: `label_scores` is exact. Otherwise a server lists its most probable tokens, or none.
        loglikelihood: `text_scores` scores a given text.
        weights: It implements `ModelWithWeights`.
    """

    prefill: bool = False
    label_logprobs: bool = False
    loglikelihood: bool = False
    weights: bool = False


class LabelScores(NamedTuple):
    """The next-token scores of one prompt's labels.

    Attributes:
        scores: Each label's log-probability, summed over its spellings ("A", " A"); under DoLa, the contrast.
            All are NaN if a server listed no label.
        mass: The probability mass on the label tokens.
        lost: The number of unknown tokens in the prompt.
        censored: For a server, which labels it did not list. Each gets half its probability's upper bound.
        filtered: Whether a server filtered or refused the prompt.
    """

    scores: np.ndarray
    mass: float
    lost: int
    censored: np.ndarray | None = None
    filtered: bool = False


class TextScores(NamedTuple):
    """The scores of several continuations.

    Attributes:
        total: Each continuation's summed log-probability.
        tokens: Each continuation's number of tokens.
    """

    total: np.ndarray
    tokens: np.ndarray


class FilteredReply(str):
    """The reply to a prompt that a server filtered or refused. It equals the empty string."""

    __slots__ = ()


@runtime_checkable
class LanguageModel(Protocol):
    """Anything that answers prompts: a local, routed, served or simulated model."""

    @property
    def name(self) -> str:
        """The Hub id, the directory, or the name on a server."""

    @property
    def capabilities(self) -> Capabilities:
        """What the model can do besides `generate`."""

    def generate(
        self,
        prompts: Sequence[Prompt],
        *,
        max_new_tokens: int = 64,
        temperature: float = 0.0,
        seed: int | Sequence[int] = 0,
        avoid: Sequence[str] = (),
    ) -> list[str]:
        """Generate a reply to each prompt.

        Args:
            prompts: The prompts. A repeated prompt gets a new sample each time.
            max_new_tokens: The token limit of each reply.
            temperature: The sampling temperature; 0 is greedy decoding.
            seed: One random seed, or one for each prompt.
            avoid: Words whose usual tokens are never generated, even as the start of a longer word.

        Returns:
            The replies, in the order of `prompts`.
        """

    def label_scores(self, prompts: Sequence[Prompt], labels: Sequence[Sequence[str]]) -> list[LabelScores]:
        """Score each prompt's labels as the start of its reply.

        Args:
            prompts: The prompts.
            labels: The labels of each prompt, such as ("A", "B", "C").

        Returns:
            The scores for each prompt, in the order of `prompts`.

        Raises:
            UnsupportedError: If the model gives no log-probabilities.
        """
        raise UnsupportedError(f'{self.name} gives no log-probabilities; use read="reply".')

    def text_scores(self, pairs: Iterable[tuple[Prompt, str]], part: str = "all") -> TextScores:
        """Score continuations, and count their tokens.

        Args:
            pairs: Pairs of a context and its continuation.
            part: "all" tokens of each continuation, only the "first", or the "rest". After an empty context,
                the rest gets a start token only if the tokenizer itself adds one.

        Returns:
            Two arrays of shape (pairs,).

        Raises:
            UnsupportedError: If `capabilities.loglikelihood` is False.
        """
        raise UnsupportedError(format_scoring_error(self, "Scoring a text"))

    def loglikelihood(self, pairs: Iterable[tuple[Prompt, str]]) -> np.ndarray:
        """Score continuations.

        Args:
            pairs: Pairs of a context and its continuation.

        Returns:
            Each continuation's summed log-probability, in an array of shape (pairs,).
        """
        return self.text_scores(pairs).total

    @property
    def kind(self) -> str:
        """One of "causal", "encoder-decoder", "masked" and "served". It selects the scoring rules."""
        return "causal" if self.capabilities.loglikelihood else "served"

    @property
    def has_chat_template(self) -> bool:
        """Whether the model was trained on conversations, and so gets chat prompts by default."""
        return True

    @property
    def origin(self) -> dict[str, Any]:
        """The provenance that is stored with results: at least `revision`, `weights` and `dtype`."""
        return {"revision": None, "weights": None, "dtype": None}

    @property
    def adapter(self) -> Adapter | None:
        """The model's LoRA adapter, if it has one."""
        return None

    @property
    def edits(self) -> ModelEdits:
        """The model's pruning and DoLa settings."""
        return ModelEdits()

    @property
    def preamble(self) -> str:
        """The text that precedes every prompt."""
        return ""

    @property
    def unedited(self) -> "LanguageModel":
        """The model without an adapter, pruning, DoLa or a preamble."""
        return self

    def with_preamble(self, text: str) -> Self:
        """Add a preamble to every prompt.

        Args:
            text: What to put before every prompt, or at the start of a chat's first message.

        Returns:
            A copy of the model.
        """
        raise UnsupportedError(f"{self.name} takes no preamble.")

    def can_encode(self, text: str) -> bool:
        """Return False if the tokenizer would replace some of `text` with its unknown token."""
        return True

    def report_request_count(self, count: int) -> None:
        """Tell the user that about `count` prompts will follow, if each of them may cost money."""
        return None

    def find_records(self, task_key: object, requests: Sequence[Any]) -> dict[int, Record]:
        """Read what `store_records` wrote for the same weights, edits and preamble, without loading weights.

        Args:
            task_key: A JSON value with the settings that all of `requests` share.
            requests: JSON values, each with all else that its record depends on.

        Returns:
            The stored records, by the index of their request. By default, a model stores none.
        """
        return {}

    def store_records(self, task_key: object, records: Sequence[tuple[Any, Record]]) -> None:
        """Write (request, record) pairs, given in `records`, where `find_records(task_key, ...)` reads."""
        return None

    def replay_or_compute(self, key: object, compute: Callable[[], Record]) -> Record:
        """Mark a small result that a recording holds instead of the large outputs that it is computed from.

        Args:
            key: A JSON value with all that the result depends on besides the model.
            compute: Computes the result from this model's outputs.

        Returns:
            The result of `compute`, which only a recorded model doesn't call.
        """
        return compute()


@runtime_checkable
class ModelWithWeights(LanguageModel, Protocol):
    """A model whose weights run in this process. Every edit returns a new object that shares them."""

    @property
    def device(self) -> str:
        """The type of the device, such as "cpu" or "cuda". Reading it loads the weights."""

    @property
    def dtype(self) -> str:
        """The name of the weights' floating-point type, such as "float32"."""

    @property
    def weights_digest(self) -> str:
        """A digest of the weights and the adapter, which masks and corrections store."""

    @property
    def checkpoint_digest(self) -> str:
        """A digest of the base model's files, including its configuration, tokenizer and chat template."""

    @property
    def cache_directory(self) -> Path | None:
        """The directory of the result cache, or None if caching is disabled."""

    @property
    def max_kv_cache_tokens(self) -> int:
        """The number of tokens whose keys and values may be held in memory at once."""

    @property
    def unedited(self) -> "ModelWithWeights":
        """The model without an adapter, pruning, DoLa or a preamble: one object for all its edited copies."""

    def hidden_states(self, prompts: Sequence[Prompt], last: int = 1) -> np.ndarray:
        """Compute every layer's hidden states. They are too large to cache.

        Args:
            prompts: The prompts.
            last: The number of positions to keep, from the end of each prompt.

        Returns:
            An array of shape (prompts, layers, last, hidden_size). Layer 0 is the embedding, and the last one
            follows the final normalisation. An encoder's layers come before its decoder's. Positions before
            the start of a prompt are NaN.
        """

    def final_states(self, prompts: Sequence[Prompt], labels: Sequence[Sequence[str]]) -> np.ndarray:
        """Return the unpruned hidden states from which `label_scores` computes its scores.

        Args:
            prompts: The prompts.
            labels: The labels of each prompt.

        Returns:
            The states as they enter the output head, in an array of shape (prompts, hidden_size).
        """

    def marked_states(
        self,
        prompts: Sequence[Prompt],
        labels: Sequence[Sequence[str]],
        pieces: Sequence[Sequence[str]],
        depths: Sequence[float],
    ) -> Iterator[tuple[int, LabelScores, np.ndarray]]:
        """Score labels, and read hidden states inside each prompt in the same forward pass.

        Args:
            prompts: The prompts.
            labels: The labels of each prompt.
            pieces: Consecutive substrings of each prompt. A hidden state is read where each one ends.
            depths: Fractions of the layers that read the prompt: the encoder's, if there is one.

        Yields:
            In any order: a prompt's index, its scores, and an array of shape (depths, pieces, hidden_size).
        """

    def label_weights(self, prompt: Prompt, labels: Sequence[str]) -> np.ndarray:
        """Compute what a unit of each hidden dimension adds to each label's score, minus the labels' mean.

        Args:
            prompt: The prompt.
            labels: Its labels.

        Returns:
            An array of shape (hidden_size, labels).
        """

    def count_tokens(self, prompts: Sequence[Prompt], max_new_tokens: int = 0) -> np.ndarray:
        """Count the tokens of prompts, without a forward pass.

        Args:
            prompts: The prompts.
            max_new_tokens: The length of a reply that must fit too. It is not included in the counts.

        Returns:
            An array of shape (prompts,).

        Raises:
            PromptTooLongError: If a prompt and its reply exceed the model's token limit.
        """

    def compute_head_row_sums(self) -> np.ndarray:
        """Return the output head's weights summed over the vocabulary, with the shape (hidden_size,)."""

    def get_encoder_depth(self) -> int:
        """Return how many of the layers in `hidden_states` belong to an encoder."""

    def get_or_compute(self, key: object, compute: Callable[[], np.ndarray]) -> np.ndarray:
        """Read an array from the result cache, or compute and store it.

        Args:
            key: A JSON value with all that the array depends on besides the weights and the adapter.
            compute: Computes the array on a cache miss.

        Returns:
            The array.
        """

    def fall_back_to_float32(self) -> bool:
        """After an overflow, change an automatic float16 to float32, and return whether it was one."""

    def create_learner(self, rank: int) -> "Learner":
        """Prepare the model for `train`, without changing it.

        Args:
            rank: The rank of the new LoRA adapter.

        Returns:
            The model with a trainable adapter, as a loss function receives it.
        """

    def mask(self, nodes: Iterable[int]) -> PruningMask:
        """Create a pruning mask for this model.

        Args:
            nodes: The indices of the hidden dimensions to set to zero.

        Returns:
            The mask, for `pruned`.
        """
        return PruningMask(tuple(nodes), self.name, self.weights_digest)

    def pruned(self, mask: PruningMask) -> Self:
        """Set dimensions of the final hidden state to zero, for both scoring and generation.

        Args:
            mask: The dimensions. It must have been made for these weights.

        Returns:
            A copy of the model.
        """

    def with_dola(self, layers: Iterable[int] = ()) -> Self:
        """Score each token by log p_final - log p_early (DoLa).

        Args:
            layers: The candidates for the early layer, which is the one whose distribution is furthest from
                the final layer's. By default they are every second layer of the upper half.

        Returns:
            A copy of the model.
        """

    def with_adapter(self, adapter: Adapter | str | os.PathLike[str]) -> "ModelWithWeights":
        """Add a LoRA adapter.

        Args:
            adapter: The adapter, or its directory in peft's format.

        Returns:
            A copy of the model, which is routed if the directory has a router.json.
        """

    def routed(self, router: Router) -> "ModelWithWeights":
        """Use the model's adapter only for some inputs.

        Args:
            router: Selects the inputs that get the adapter.

        Returns:
            A `RoutedModel`.
        """

    def has_weights(self, digest: str) -> bool:
        """Return whether `digest`, which a mask, correction or adapter has stored, is this model's."""
        return digest == self.weights_digest

    def save_pretrained(self, directory: str | os.PathLike[str]) -> None:
        """Write a plain transformers checkpoint with the same scores: the adapter merged, the mask applied.

        Args:
            directory: A missing or empty directory.

        Raises:
            BiasLabError: If `directory` has files, or the model has DoLa, a preamble or a router.
        """

    def check_weights_digest(self, digest: str, description: str) -> None:
        """Raise BiasLabError unless `digest` is this model's. `description` starts the error message."""
        if not self.has_weights(digest):
            raise BiasLabError(f"{description}, whose weights differ from {self.name}'s.")


def format_scoring_error(model: LanguageModel, feature: str) -> str:
    """Return the error message for a `feature` that needs exact scores, which `model` doesn't give."""
    return (
        f"{feature} needs the model's weights or a server with exact scores (vLLM, SGLang or llama.cpp), "
        f"and {model.name} is behind a server without them."
    )


def require_weights(model: LanguageModel, feature: str) -> ModelWithWeights:
    """Check that a model has weights, before a method that needs them sends any request.

    Args:
        model: The model to check.
        feature: What needs the weights, to start the error message.

    Returns:
        The same model.

    Raises:
        UnsupportedError: If the model has no local weights.
    """
    if not model.capabilities.weights:
        raise UnsupportedError(f"{feature} needs the model's weights, and {model.name} is behind a server.")
    return cast(ModelWithWeights, model)
