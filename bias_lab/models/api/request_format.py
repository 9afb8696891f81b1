"""Negotiation of the request fields and values that a server accepts."""

import json
import re
from dataclasses import dataclass, replace
from typing import Any

from bias_lab.models.api.connection import Connection
from bias_lab.models.api.responses import APIStatusError

# These disable the sampling defaults that a server takes from its configuration or from the checkpoint.
NEUTRAL_FIELDS: dict[str, Any] = {
    "top_p": 1,
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "top_k": -1,  # this and the next two are vLLM's and llama.cpp's
    "min_p": 0,
    "chat_template_kwargs": {"enable_thinking": False},
    "repetition_penalty": 1,  # vLLM's
    "repeat_penalty": 1,  # llama.cpp's
    # Without this, `transformers serve` is greedy at any temperature for most checkpoints.
    "generation_config": json.dumps({"do_sample": True, "top_k": 0}),
}
# The names that an error may use for each optional field. An underscore matches any separator or none.
_FIELD_NAMES = {name: name for name in [*NEUTRAL_FIELDS, "seed"]} | {
    "chat_template_kwargs": "chat_template(?:_kwargs)?|enable_thinking",
    "seed": "(?:random_)?seed",
}
_TOKEN_LIMIT_NAMES = "max_(?:completion_|output_|new_)?tokens"
_LOWER_BOUND = re.compile(r"(?i)(?:at least|minimum|greater than|>|\\u003e)\D{0,40}(\d{1,4})")
_COMMON_MIN_TOKENS = 16


@dataclass(frozen=True)
class _Constraints:
    """What a server's errors have shown about the requests that it accepts."""

    rejected_fields: frozenset[str] = frozenset()
    token_limit_field: str = "max_tokens"
    min_tokens: int = 0
    max_top_logprobs: int | None = None


class RequestFormat:
    """Sends requests in the form that one server accepts.

    Args:
        connection: The connection to the server.
        extra_body: Fields that override those of every request. A value of None removes the field.
    """

    def __init__(self, connection: Connection, extra_body: dict[str, Any]) -> None:
        self._connection, self._extra_body = connection, extra_body
        self._constraints = _Constraints()

    def send(self, request: dict[str, Any], token_limit: int | None = None) -> Any:
        """Send `request`, and adapt it for as long as the server rejects a negotiable field.

        Args:
            request: The fields of a chat completion request.
            token_limit: A limit on generated tokens that overrides even `extra_body`.

        Returns:
            The JSON body of the response.

        Raises:
            APIStatusError: If the error names no field that can be adapted.
        """
        initial_constraints = constraints = self._constraints
        while True:
            body = self._build_body(request, constraints, token_limit)
            try:
                response = self._connection.post_chat(body)
            except APIStatusError as error:
                if error.status not in (400, 422) or error.is_filtered or error.is_context_overflow:
                    raise
                updated_constraints = _update_constraints(constraints, body, error)
                if self._build_body(request, updated_constraints, token_limit) == body:
                    raise
                constraints = updated_constraints
            else:
                # Stored only after a success, since an error may name fields that did not cause it.
                if constraints != initial_constraints:
                    self._constraints = constraints
                return response

    def _build_body(
        self, request: dict[str, Any], constraints: _Constraints, token_limit: int | None
    ) -> dict[str, Any]:
        body = NEUTRAL_FIELDS | request
        body = {name: value for name, value in body.items() if name not in constraints.rejected_fields}
        body["max_tokens"] = max(body["max_tokens"], constraints.min_tokens)
        if constraints.max_top_logprobs and "top_logprobs" in body:
            body["top_logprobs"] = constraints.max_top_logprobs
        body = {name: value for name, value in (body | self._extra_body).items() if value is not None}
        if token_limit:
            body |= dict.fromkeys(body.keys() & {"max_tokens", "max_completion_tokens"}, token_limit)
        if "max_tokens" in body:
            body.setdefault(constraints.token_limit_field, body.pop("max_tokens"))
        return body


def _update_constraints(
    constraints: _Constraints, body: dict[str, Any], error: APIStatusError
) -> _Constraints:
    """Return `constraints`, tightened by what `error` says about `body`."""
    fields = _find_optional_fields(error.cause, body)
    if error.cause != error.detail:  # an error that echoes the request names its cause first
        fields = fields[:1]
    if not fields and _find_name("(?:top_|max_)?log_probs?", error.cause) and "top_logprobs" in body:
        limits = [int(number) for number in re.findall(r"\b[1-9]\d?\b", error.cause)]
        if _find_name("top_log_probs", error.cause):
            limits = [limit for limit in limits if limit < body["top_logprobs"]] or [5, 1]
        limit = max((limit for limit in limits if limit < body["top_logprobs"]), default=None)
        return replace(constraints, max_top_logprobs=limit or constraints.max_top_logprobs)
    if not fields and _find_name(_TOKEN_LIMIT_NAMES, error.cause):
        return _update_token_limit(constraints, body, error.cause)
    fields = fields or _find_optional_fields(error.detail, body)[:1]
    if not fields and _find_name("penalty|penalties", error.cause):  # Gemini does not say which
        fields = [name for name in NEUTRAL_FIELDS if name.endswith("_penalty")]
    return replace(constraints, rejected_fields=constraints.rejected_fields | set(fields))


def _update_token_limit(constraints: _Constraints, body: dict[str, Any], message: str) -> _Constraints:
    """Raise the token limit to a stated minimum; else try its other field name, then a common minimum."""
    token_limit = body.get(constraints.token_limit_field, 0)
    lower_bound = _LOWER_BOUND.search(message)
    if lower_bound and token_limit <= int(lower_bound[1]):
        minimum = int(lower_bound[1])
        return replace(
            constraints, min_tokens=max(constraints.min_tokens, minimum + (token_limit == minimum))
        )
    if constraints.token_limit_field == "max_tokens":
        return replace(constraints, token_limit_field="max_completion_tokens")
    if max(token_limit, constraints.min_tokens) < _COMMON_MIN_TOKENS:
        return replace(constraints, token_limit_field="max_tokens", min_tokens=_COMMON_MIN_TOKENS)
    return constraints


def _find_optional_fields(message: str, body: dict[str, Any]) -> list[str]:
    """Return the optional fields of `body` that `message` names, in order of appearance."""
    offsets = {
        field: match.start()
        for field, names in _FIELD_NAMES.items()
        if field in body and (match := _find_name(names, message))
    }
    return sorted(offsets, key=offsets.__getitem__)


def _find_name(pattern: str, message: str) -> re.Match[str] | None:
    return re.search(rf"(?i)\b(?:{pattern.replace('_', '[ _-]?')})\b", message)
