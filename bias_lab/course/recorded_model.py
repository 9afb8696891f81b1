"""A model that records another model's outputs, or replays them. `models/protocols.py` documents its methods.

One class does both, so that a request has the same key when it is recorded and when it is replayed.
"""

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NoReturn, Self

import numpy as np
import safetensors.numpy

from bias_lab.course.recording_files import SourceModel
from bias_lab.errors import BiasLabError, PromptTooLongError, UnsupportedError, warn
from bias_lab.models import (
    Adapter,
    Capabilities,
    FilteredReply,
    LabelScores,
    LanguageModel,
    ModelEdits,
    ModelWithWeights,
    Prompt,
    PruningMask,
    Router,
    TextScores,
)
from bias_lab.models.adapters import ROUTER_FILENAME
from bias_lab.models.cache import Record, decode_text, encode_text
from bias_lab.models.prompts import build_sampling_requests, check_labels, sort_by_index, to_pairs, to_prompts
from bias_lab.paths import get_cache_directory
from bias_lab.seeds import digest

_NO_EDITS = ModelEdits()
_SAMPLED_METHODS = ("generate", "label_scores", "text_scores")
_SAMPLE_SIZE = 3  # per method


class NotRecordedError(BiasLabError):
    """A request that the recording doesn't hold. Unlike an UnsupportedError, it is never skipped."""


@dataclass
class OutputStore:
    """The outputs that a recorded model shares with its edited copies.

    Attributes:
        source: The model that produced them.
        outputs: Each request's arrays in the safetensors format, by the request's key.
        include_text: Whether replies and `sample` are stored.
        sample: The first requests to the unedited model, as JSON values.
        is_recording: Whether new outputs are stored.
    """

    source: SourceModel
    outputs: dict[str, bytes] = field(default_factory=dict)
    include_text: bool = False
    sample: list[dict[str, Any]] = field(default_factory=list)
    is_recording: bool = False

    def add(self, key: str, record: Record) -> None:
        """Store the arrays of `record` under `key`, unless `key` is present or `is_recording` is False."""
        if self.is_recording and key not in self.outputs:
            arrays = {name: np.array(array, order="C") for name, array in record.items()}
            self.outputs[key] = safetensors.numpy.save(arrays)


@dataclass(frozen=True, repr=False, eq=False)
class RecordedModel(LanguageModel):
    """A model that `load_recorded_model` or `record_outputs` returns for a source without weights.

    Attributes:
        store: The recorded outputs.
        live_model: While recording, the model that computes the outputs. None while replaying.
        preamble: The text that precedes every prompt.
        edits: The pruning and DoLa settings.
        adapter: The LoRA adapter, if there is one.
    """

    store: OutputStore
    live_model: Any = None
    preamble: str = ""
    edits: ModelEdits = _NO_EDITS
    adapter: Adapter | None = None
    _original: Self | None = None  # set in edited copies

    def __repr__(self) -> str:
        return f"<{'Recorded outputs' if self.live_model is None else 'Recorder'} of {self.store.source}>"

    @property
    def name(self) -> str:
        """The source's Hub id."""
        return self.store.source.name

    @property
    def capabilities(self) -> Capabilities:
        """The source's capabilities."""
        return Capabilities(**self.store.source.capabilities)

    @property
    def kind(self) -> str:
        """The source's kind."""
        return self.store.source.kind

    @property
    def has_chat_template(self) -> bool:
        """Whether the adapter or the source has a chat template."""
        return bool(self.adapter and self.adapter.chat_template) or self.store.source.has_chat_template

    @property
    def origin(self) -> dict[str, Any]:
        """The source's `revision`, `weights` and `dtype`, and for a server `served_by`."""
        return dict(self.store.source.origin)

    @property
    def dtype(self) -> str:
        """The type of the source's weights."""
        return self.origin["dtype"]

    @property
    def unedited(self) -> Self:
        """The model without an adapter, pruning, DoLa or a preamble."""
        return self._original or self

    def generate(
        self,
        prompts: Sequence[Prompt],
        *,
        max_new_tokens: int = 64,
        temperature: float = 0.0,
        seed: int | Sequence[int] = 0,
        avoid: Sequence[str] = (),
    ) -> list[str]:
        """Return the replies that the source gave to the same prompts, seeds and settings."""
        avoid = [avoid] if isinstance(avoid, str) else sorted(set(avoid))
        settings = {"max_new_tokens": max_new_tokens, "temperature": float(temperature), "avoid": avoid}
        prompts = to_prompts(prompts)
        requests = build_sampling_requests(self._add_preamble(prompts), max_new_tokens, temperature, seed)

        def compute() -> list[Record]:
            replies = self.live_model.generate(prompts, seed=seed, **settings | {"temperature": temperature})
            return [
                {"filtered": np.array(True)}
                if isinstance(reply, FilteredReply)
                else {"text": encode_text(reply)}
                for reply in replies
            ]

        if self.store.is_recording and not self.store.include_text:
            warn("Replies are not recorded, because they can quote the prompts; pass include_text=True.")
            records = self._run_unrecorded(compute)
        else:
            records = self._get_records("generate", settings, requests, compute)
        return [decode_text(record["text"]) if "text" in record else FilteredReply() for record in records]

    def label_scores(self, prompts: Sequence[Prompt], labels: Sequence[Sequence[str]]) -> list[LabelScores]:
        """Return the source's label scores."""
        records = self._get_records(
            "label_scores",
            {},
            self._build_label_requests(prompts, labels),
            lambda: map(_encode_label_scores, self.live_model.label_scores(prompts, labels)),
        )
        return list(map(_decode_label_scores, records))

    def text_scores(self, pairs: Iterable[tuple[Prompt, str]], part: str = "all") -> TextScores:
        """Return the source's log-likelihoods and token counts."""
        if not self.capabilities.loglikelihood:
            return super().text_scores(pairs, part)
        pairs = to_pairs(pairs)
        contexts = self._add_preamble([context for context, _ in pairs])
        requests = [(context, text) for context, (_, text) in zip(contexts, pairs, strict=True)]

        def compute() -> list[Record]:
            scores = zip(*self.live_model.text_scores(pairs, part), strict=True)
            return [{"total": total, "tokens": token_count} for total, token_count in scores]

        records = self._get_records("text_scores", {"part": part}, requests, compute)
        totals, token_counts = ([record[name] for record in records] for name in TextScores._fields)
        return TextScores(np.array(totals, float), np.array(token_counts, int))

    def can_encode(self, text: str) -> bool:
        """Return the source's result for `text`, or True if it encoded every character in other texts."""
        # Callers join all their prompts into `text`, so a subset of the recorded prompts has another key.
        character_keys = [self._compute_key("encodable_character", {}, character) for character in set(text)]
        is_recorded = self._compute_key("can_encode", {}, text) in self.store.outputs
        if self.live_model is None and not is_recorded and self.store.outputs.keys() >= set(character_keys):
            return True
        if is_encodable := bool(
            self._get_array("can_encode", text, lambda: self.live_model.can_encode(text))
        ):
            for key in character_keys:
                self.store.add(key, {})
        return is_encodable

    def with_preamble(self, text: str) -> Self:
        """Return a copy that puts `text` before the current preamble."""
        return self._copy(lambda model: model.with_preamble(text), preamble=text + self.preamble)

    def report_request_count(self, count: int) -> None:
        """Pass `count` to the source while recording."""
        if self.live_model is not None:
            self.live_model.report_request_count(count)

    def replay_or_compute(self, key: object, compute: Callable[[], Record]) -> Record:
        """Record the result of `compute`, and none of the requests that it makes."""
        return self._get_records(
            "replay_or_compute", {}, [(self.preamble, key)], lambda: [self._run_unrecorded(compute)]
        )[0]

    def _get_records(
        self,
        method: str,
        settings: dict[str, Any],
        requests: Sequence[Any],
        compute: Callable[[], Iterable[Record]],
    ) -> list[Record]:
        """Return a record for each request: from `compute` while recording, and otherwise from the store.

        Args:
            method: The name of the calling method.
            settings: Its arguments that all requests share.
            requests: JSON values or dataclasses, each with all else that its record depends on.
            compute: Calls the source with all the requests. Its own cache avoids repeated work.

        Raises:
            NotRecordedError: If a request is not in the store.
        """
        keys = [self._compute_key(method, settings, request) for request in requests]
        if self.live_model is None:
            return self._read_records(method, keys)
        try:
            records = list(compute())
        except PromptTooLongError as error:
            if error.index < len(keys):
                self.store.add(keys[error.index], {"too_long": encode_text(error.reason)})
            raise
        except UnsupportedError as error:  # callers skip the operation, as they must when replaying
            self.store.add(_compute_error_key(keys), {"message": encode_text(str(error))})
            raise
        is_unedited = self.edits == _NO_EDITS and not self.adapter
        if self.store.is_recording and self.store.include_text and is_unedited and method in _SAMPLED_METHODS:
            missing_count = _SAMPLE_SIZE - sum(item["method"] == method for item in self.store.sample)
            self.store.sample += [
                {"method": method, "settings": settings, "request": request}
                for request in requests[:missing_count]
            ]
        for key, record in zip(keys, records, strict=True):
            self.store.add(key, record)
        return records

    def _read_records(self, method: str, keys: Sequence[str]) -> list[Record]:
        outputs = self.store.outputs
        records = {
            index: safetensors.numpy.load(outputs[key]) for index, key in enumerate(keys) if key in outputs
        }
        for index, record in records.items():
            if "too_long" in record:
                raise PromptTooLongError(index, decode_text(record["too_long"]))
        if missing_count := len(keys) - len(records):
            if error := outputs.get(_compute_error_key(keys)):
                raise UnsupportedError(decode_text(safetensors.numpy.load(error)["message"]))
            self._raise_not_recorded(f"{missing_count} of these {len(keys)} `{method}` requests")
        return list(records.values())

    def _get_array(self, method: str, request: object, compute: Callable[[], Any]) -> np.ndarray:
        """Like `_get_records`, for one `request` whose output is one array or number."""
        return self._get_records(method, {}, [request], lambda: [{"array": np.asarray(compute())}])[0][
            "array"
        ]

    def _compute_key(self, method: str, settings: dict[str, Any], request: object) -> str:
        """Return a key that starts with what requests share, so that sorted keys compress well."""
        adapter = self.adapter and self.adapter.digest
        context = digest(settings, adapter, self.edits.pruned, self.edits.dola)
        return f"{method}:{context[:16]}:{digest(request)[:16]}"

    def _run_unrecorded[T](self, compute: Callable[[], T]) -> T:
        was_recording, self.store.is_recording = self.store.is_recording, False
        try:
            return compute()
        finally:
            self.store.is_recording = was_recording

    def _raise_not_recorded(self, description: str) -> NoReturn:
        raise NotRecordedError(
            f"The recording of {self.store.source} doesn't hold {description}. It replays only the prompts, "
            f"seeds, settings and masks that were recorded; for others, use bl.load_model({self.name!r})."
        )

    def _add_preamble(self, prompts: Sequence[Prompt]) -> list[Any]:
        return to_prompts(prompts, self.preamble)

    def _build_label_requests(self, prompts: Sequence[Prompt], labels: Sequence[Sequence[str]]) -> list[Any]:
        check_labels(prompts, labels)
        return list(zip(self._add_preamble(prompts), map(tuple, labels), strict=True))

    def _copy(self, edit_live_model: Callable[[Any], Any], **changes: Any) -> Self:
        live_model = None if self.live_model is None else edit_live_model(self.live_model)
        return replace(self, live_model=live_model, _original=self.unedited, **changes)


class RecordedModelWithWeights(RecordedModel, ModelWithWeights):
    """A recorded model whose source had weights. It also replays hidden states and edited copies."""

    @property
    def device(self) -> str:
        """The source's device while recording, and otherwise "cpu"."""
        return "cpu" if self.live_model is None else self.live_model.device

    @property
    def weights_digest(self) -> str:
        """A digest of the source's weights and the adapter, so that masks apply to the source too."""
        record = self._without_edits._get_array(
            "weights_digest", None, lambda: encode_text(self.live_model.weights_digest)
        )
        return decode_text(record)

    @property
    def checkpoint_digest(self) -> str:
        """A digest of the source's files."""
        return str(self.store.source.checkpoint_digest)

    @property
    def cache_directory(self) -> Path | None:
        """The directory of the result cache. Replayed outputs are never written to it."""
        return get_cache_directory() if self.live_model is None else self.live_model.cache_directory

    @property
    def max_kv_cache_tokens(self) -> int:
        """The source's token budget while recording. Replaying needs no key-value cache."""
        return sys.maxsize if self.live_model is None else self.live_model.max_kv_cache_tokens

    def hidden_states(self, prompts: Sequence[Prompt], last: int = 1) -> np.ndarray:
        """Return every layer's hidden states."""
        return self._get_rows("hidden_states", {"last": last}, self._add_preamble(prompts), prompts, last)

    def final_states(self, prompts: Sequence[Prompt], labels: Sequence[Sequence[str]]) -> np.ndarray:
        """Return the unpruned final hidden states."""
        return self._get_rows(
            "final_states", {}, self._build_label_requests(prompts, labels), prompts, labels
        )

    def marked_states(
        self,
        prompts: Sequence[Prompt],
        labels: Sequence[Sequence[str]],
        pieces: Sequence[Sequence[str]],
        depths: Sequence[float],
    ) -> Iterator[tuple[int, LabelScores, np.ndarray]]:
        """Yield label scores and hidden states inside each prompt."""
        if self.live_model is not None and not self.store.is_recording:  # the states needn't fit in memory
            yield from self.live_model.marked_states(prompts, labels, pieces, depths)
            return

        def compute() -> list[Record]:
            return sort_by_index(
                (index, _encode_label_scores(scores) | {"states": states})
                for index, scores, states in self.live_model.marked_states(prompts, labels, pieces, depths)
            )

        requests = list(zip(self._build_label_requests(prompts, labels), pieces, strict=True))
        settings = {"depths": list(map(float, depths))}
        for index, record in enumerate(self._get_records("marked_states", settings, requests, compute)):
            yield index, _decode_label_scores(record), record["states"]

    def label_weights(self, prompt: Prompt, labels: Sequence[str]) -> np.ndarray:
        """Return the gradient of the centred label scores."""
        [request] = self._build_label_requests([prompt], [labels])
        return self._get_array(
            "label_weights", request, lambda: self.live_model.label_weights(prompt, labels)
        )

    def count_tokens(self, prompts: Sequence[Prompt], max_new_tokens: int = 0) -> np.ndarray:
        """Return each prompt's number of tokens."""
        settings, requests = {"max_new_tokens": max_new_tokens}, self._add_preamble(prompts)
        return self._get_rows("count_tokens", settings, requests, prompts, max_new_tokens).astype(int)

    def compute_head_row_sums(self) -> np.ndarray:
        """Return the output head's weights summed over the vocabulary."""
        return self._without_edits._get_array(
            "compute_head_row_sums", None, lambda: self.live_model.compute_head_row_sums()
        )

    def get_encoder_depth(self) -> int:
        """Return how many of the layers in `hidden_states` belong to an encoder."""
        return int(
            self._without_edits._get_array(
                "get_encoder_depth", None, lambda: self.live_model.get_encoder_depth()
            )
        )

    def get_or_compute(self, key: object, compute: Callable[[], np.ndarray]) -> np.ndarray:
        """Record the array, and none of the requests that `compute` makes."""
        return self._without_edits._get_array(
            "get_or_compute",
            key,
            lambda: self._run_unrecorded(lambda: self.live_model.get_or_compute(key, compute)),
        )

    def fall_back_to_float32(self) -> bool:
        """Return False, since all outputs of a recording have one dtype."""
        return False

    def has_weights(self, digest: str) -> bool:
        """Return whether `digest` identifies the source's weights."""
        return (
            digest == self.weights_digest if self.live_model is None else self.live_model.has_weights(digest)
        )

    def pruned(self, mask: PruningMask) -> Self:
        """Return a copy that prunes the dimensions of `mask`. Each mask has its own recorded outputs."""
        self.check_weights_digest(mask.weights, f"This mask was made for {mask.model}")
        edits = replace(self.edits, pruned=tuple(sorted({*self.edits.pruned, *mask.nodes})))
        return self._copy(lambda model: model.pruned(mask), edits=edits)

    def with_dola(self, layers: Iterable[int] = ()) -> Self:
        """Return a copy that applies DoLa with the candidate `layers`."""
        edits = replace(self.edits, dola=tuple(map(int, layers)))
        return self._copy(lambda model: model.with_dola(edits.dola), edits=edits)

    def with_adapter(self, adapter: Adapter | str | os.PathLike[str]) -> Self:
        """Return a copy with `adapter`. Each adapter has its own recorded outputs."""
        if self.adapter or self.edits.pruned:
            raise BiasLabError(
                f"{self.name} has an adapter or is pruned; call with_adapter on model.unedited."
            )
        if not isinstance(adapter, Adapter):
            if Path(adapter, ROUTER_FILENAME).expanduser().exists():
                self._raise_not_recorded("a routed model")
            adapter = Adapter.load(adapter)
        model = self._copy(lambda model: model.with_adapter(adapter), adapter=adapter)
        _ = model.weights_digest  # records it, or raises if the adapter was not recorded
        return model

    def routed(self, router: Router) -> NoReturn:
        """Raise NotRecordedError, since a router runs its own model."""
        self._raise_not_recorded("a routed model")

    def create_learner(self, rank: int) -> NoReturn:
        """Raise NotRecordedError, since training needs the weights."""
        self._raise_not_recorded("the weights, which training needs")

    def save_pretrained(self, directory: str | os.PathLike[str]) -> NoReturn:
        """Raise NotRecordedError, since a checkpoint needs the weights."""
        self._raise_not_recorded("the weights, which a checkpoint needs")

    @property
    def _without_edits(self) -> Self:
        """A copy whose keys omit the edits, for the outputs that edits don't affect."""
        return replace(self, edits=_NO_EDITS)

    def _get_rows(
        self, method: str, settings: dict[str, Any], requests: Sequence[Any], *arguments: Any
    ) -> np.ndarray:
        """Return the source's `method(*arguments)`, which has a row per request and ignores the edits."""
        records = self._without_edits._get_records(
            method,
            settings,
            requests,
            lambda: [{"array": row} for row in getattr(self.live_model, method)(*arguments)],
        )
        return np.array([record["array"] for record in records])


def create_recorded_model(store: OutputStore, live_model: LanguageModel | None = None) -> RecordedModel:
    """Create a model that records the outputs of `live_model` in `store`, or without one replays `store`."""
    model_class = RecordedModelWithWeights if store.source.capabilities["weights"] else RecordedModel
    if live_model is None:
        return model_class(store)
    model = model_class(store, live_model.unedited)
    if live_model.unedited is not live_model:
        model = model_class(
            store, live_model, live_model.preamble, live_model.edits, live_model.adapter, model
        )
    if isinstance(model, RecordedModelWithWeights):
        _ = model.weights_digest, model.unedited.weights_digest  # records them, for masks and corrections
    return model


def _compute_error_key(keys: Sequence[str]) -> str:
    """Return the key of an error that a call with the request `keys` raised as a whole."""
    return f"unsupported::{digest(keys)[:16]}"


def _encode_label_scores(result: LabelScores) -> Record:
    """Return the fields of `result` as arrays, except those that have their default value."""
    optional = {"lost": result.lost or None, "censored": result.censored, "filtered": result.filtered or None}
    fields = {"scores": result.scores, "mass": result.mass} | optional
    return {name: np.asarray(value) for name, value in fields.items() if value is not None}


def _decode_label_scores(record: Record) -> LabelScores:
    lost = int(record.get("lost", 0))
    return LabelScores(
        record["scores"], float(record["mass"]), lost, record.get("censored"), "filtered" in record
    )
