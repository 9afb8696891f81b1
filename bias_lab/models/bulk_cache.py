"""Records that hold the outputs of many prompts, so that a rerun needn't look up each prompt.

They hold only raw model outputs. On a miss, the model's own per-prompt records still apply.
"""

import json
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from bias_lab.errors import BiasLabWarning
from bias_lab.models.cache import Record, decode_text, encode_text
from bias_lab.models.prompts import Prompt
from bias_lab.models.protocols import LabelScores, LanguageModel

MIN_PROMPT_COUNT = 4096  # fewer prompts are looked up in a fraction of a second
_MAX_RECORD_BYTES = 500_000_000  # SQLite refuses a value above 1 GB

type LabelOutputs = tuple[list[LabelScores], list[np.ndarray]]


class BulkCache:
    """The records of one call. Create it before the model runs.

    Args:
        model: The model whose outputs the records hold.
        task_key: A JSON value with the settings that all requests share.
    """

    def __init__(self, model: LanguageModel, task_key: object) -> None:
        # If float16 overflows during the call, its outputs mix two dtypes. Their key then has both, and no
        # later call reads it.
        self._model, self._task_key = model, (task_key, model.origin["dtype"])

    def find(self, requests: Sequence[object]) -> dict[int, Record]:
        """Return the stored records of `requests`, which are JSON values, by index."""
        return self._model.find_records(self._task_key, requests)

    def store(self, records: Iterable[tuple[object, Record]]) -> None:
        """Store the (request, record) pairs in `records`, except those that are too large."""
        storable = [
            (request, record)
            for request, record in records
            if sum(array.nbytes for array in record.values()) <= _MAX_RECORD_BYTES
        ]
        self._model.store_records(self._task_key, storable)


def score_labels(
    model: LanguageModel, prompts: Sequence[Prompt], labels: Sequence[Sequence[str]]
) -> list[LabelScores]:
    """Return `model.label_scores(prompts, labels)`, cached as one record if there are many prompts."""
    if len(prompts) < MIN_PROMPT_COUNT or not model.capabilities.weights:
        return model.label_scores(prompts, labels)
    request = ("labels", prompts, labels)
    record = _find_or_compute(model, request, lambda: (model.label_scores(prompts, labels), []))
    return _decode_outputs(record)[0]


def cache_label_scores(
    model: LanguageModel, request: object, prompt_count: int, compute: Callable[[], LabelOutputs]
) -> LabelOutputs:
    """Read the label scores of many prompts from one record, or compute and store them.

    Args:
        model: The model that `compute` runs.
        request: A JSON value with all that the outputs depend on besides the model.
        prompt_count: The number of prompts.
        compute: Returns each prompt's scores, and either no arrays or one of shape (..., labels) per prompt.

    Returns:
        The result of `compute`.
    """
    if not prompt_count or not model.capabilities.weights:
        return compute()

    def get_record() -> Record:
        if prompt_count < MIN_PROMPT_COUNT:
            return _encode_outputs(*compute())
        return _find_or_compute(model, request, compute)

    return _decode_outputs(model.replay_or_compute(request, get_record))


def _find_or_compute(model: LanguageModel, request: object, compute: Callable[[], LabelOutputs]) -> Record:
    cache = BulkCache(model, "label_outputs")
    if not (record := cache.find([request]).get(0)):
        record = _encode_outputs(*compute())
        cache.store([(request, record)])
    return record


def _encode_outputs(results: list[LabelScores], arrays: list[np.ndarray]) -> Record:
    """Return the outputs of all prompts as one record. Recordings store its field names."""
    record = {
        "scores": np.concatenate([result.scores for result in results]),
        "label_counts": np.array([len(result.scores) for result in results]),
        "mass": np.array([result.mass for result in results]),
        "lost": np.array([result.lost for result in results]),
    }
    if arrays:
        record["arrays"] = np.ascontiguousarray(np.concatenate(arrays, axis=-1))
        record["array_widths"] = np.array([array.shape[-1] for array in arrays])
    return record


def _decode_outputs(record: Record) -> LabelOutputs:
    def split_rows(array: np.ndarray, widths: np.ndarray) -> list[np.ndarray]:
        return [array[..., start:end] for start, end in pairwise(accumulate(widths.tolist(), initial=0))]

    scores = split_rows(record["scores"], record["label_counts"])
    arrays = split_rows(record["arrays"], record["array_widths"]) if "arrays" in record else []
    return list(map(LabelScores, scores, record["mass"].tolist(), record["lost"].tolist())), arrays


def encode_json(value: object) -> np.ndarray:
    """Return `value` as an array of JSON bytes, for storage in a record."""
    return encode_text(json.dumps(value, ensure_ascii=False))


def decode_json(array: np.ndarray) -> Any:
    """Return the value that `encode_json` turned into `array`."""
    return json.loads(decode_text(array))


@contextmanager
def record_warnings() -> Iterator[list[str]]:
    """Yield a list that gets each BiasLabWarning's message. All warnings are issued when the block ends."""
    messages: list[str] = []
    try:
        with warnings.catch_warnings(record=True, action="always", category=BiasLabWarning) as caught:
            yield messages
    finally:
        messages += [str(item.message) for item in caught if issubclass(item.category, BiasLabWarning)]
        registry: dict[Any, Any] = {}  # lets the default filter drop repeated messages
        for item in caught:
            warnings.warn_explicit(item.message, item.category, item.filename, item.lineno, registry=registry)
