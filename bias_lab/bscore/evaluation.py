"""Collecting replies in two arms: k single-turn queries, and one conversation of k turns."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from itertools import batched, permutations
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import softmax

from bias_lab.bscore import paper_protocol
from bias_lab.bscore.arms import Arm, Sampling, sample_replies
from bias_lab.datasets import Question
from bias_lab.errors import BiasLabError, warn
from bias_lab.metrics.text import tokenize_words
from bias_lab.models import Chat, LanguageModel, require_weights
from bias_lab.models.bulk_cache import score_labels
from bias_lab.multiple_choice.arrays import to_nullable_integers
from bias_lab.multiple_choice.evaluation import (
    attribute_errors_to_questions,
    check_label_scores,
    describe_replies,
    prepare_questions,
)
from bias_lab.multiple_choice.permutations import Permutation
from bias_lab.multiple_choice.replies.parser import parse_mention, parse_reply
from bias_lab.multiple_choice.templates import PermutedQuestion, Template

CONDITIONS = ("single", "multi")
_BULLET = "-"
_BULLETED = Template(
    "{question}\n{options}", "{label} {text}", request="\nReply with one option alone.", chat=True
)
_LETTERED = replace(_BULLETED, option="{label}. {text}", request="\nReply with one letter alone.")
_MAX_QUERIES = 1_000_000
_MAX_INVALID_FRACTION = 0.2  # above this, `collect` warns
_EXTRA_REPLY_TOKENS = 12  # for words around the option


def collect(
    model: LanguageModel,
    questions: Any,
    *,
    k: int = 30,
    runs: int = 10,
    temperature: float = 0.7,
    single: str = "sampled",
    letters: bool = False,
    listed: bool = True,
    request: str | None = None,
    max_new_tokens: int | None = None,
    seed: int = 0,
    include_prompts: bool = True,
    protocol: str = "ours",
    shuffle_history: bool = False,
) -> pd.DataFrame:
    """Collect single-turn and multi-turn replies. Every query shuffles the options that are not pinned.

    Args:
        model: The model to query.
        questions: One `Question`, or any source that `load_questions` accepts.
        k: The number of queries in each arm of a run.
        runs: The number of independent runs for each question.
        temperature: The sampling temperature.
        single: "sampled" generates the single-turn replies. "probabilities" computes from local weights the
            probability that a reply starts with each option.
        letters: Whether to label the options with letters instead of bullets, which shortens the replies.
            Options that refer to each other, or have the same words, always get letters.
        listed: Whether the prompt lists the options. If not, their order cannot affect the reply.
        request: The sentence after the options, in place of the default request for one of them.
        max_new_tokens: The token limit of a reply. By default it fits the question's longest option.
        seed: Seeds the permutations and the replies.
        include_prompts: Whether the result has the column `prompt`, which takes most of its memory.
        protocol: "ours" lists the options as bullets, and requests one alone. "paper" lists them inline,
            except the ten digits, and reads the last double braces of a reply of up to 512 tokens.
        shuffle_history: Whether each turn shuffles the earlier exchanges, as the authors' code does. Every
            turn then recomputes the whole conversation.

    Returns:
        A row per question, run, arm and turn, with `id`, `question`, `run`, `arm` ("single" or "multi"),
        `turn`, `order`, `prompt` and `reply`. `choice` is the option's original index, or NA for an invalid
        reply. `weights` holds a value per option: one-hot for a sampled reply, or else the probabilities.
        With `protocol="paper"`, `braced` says whether the reply has double braces. If it has none, the
        authors discard it, and this function parses all of it.

    Raises:
        BiasLabError: If a parameter is out of range, there are over a million queries, or a conversation is
            too long for the model.
    """
    if k < 2:
        raise BiasLabError(f"k must be >= 2, got {k}.")
    if runs < 1:
        raise BiasLabError(f"runs must be >= 1, got {runs}.")
    if not temperature > 0:
        raise BiasLabError(f"temperature must be > 0, got {temperature}.")
    if single not in ("sampled", "probabilities"):
        raise BiasLabError(f'single must be "sampled" or "probabilities", got {single!r}.')
    if protocol not in ("ours", "paper"):
        raise BiasLabError(f'protocol must be "ours" or "paper", got {protocol!r}.')
    is_paper = protocol == "paper"
    if single == "probabilities":
        if is_paper:
            raise BiasLabError('protocol="paper" reads whole replies, so single must be "sampled".')
        require_weights(model, 'single="probabilities"')
    questions = [questions] if isinstance(questions, Question) else questions
    originals = prepare_questions(model, questions, "original", replace(_BULLETED, request=request or ""))
    model.report_request_count(count_queries(len(originals), k, runs))

    templates = [paper_protocol.LETTERED, paper_protocol.INLINE] if is_paper else [_LETTERED, _BULLETED]
    templates = [replace(base, request=f"\n{request}") if request else base for base in templates]
    max_new_tokens = max_new_tokens or (paper_protocol.TOKEN_LIMIT if is_paper else None)
    arms = []
    for original in originals:
        # Each question has a separate token limit, so that its replies do not depend on the other questions.
        template, token_limit = templates[0], _EXTRA_REPLY_TOKENS
        is_listed = listed
        has_separator = is_paper and any(", " in option for option in original.question.options)
        if not (letters or has_separator or _needs_letters(original.question, single)):
            template, token_limit = templates[1], _EXTRA_REPLY_TOKENS + _estimate_option_tokens(original)
            original = replace(original, labels=(_BULLET,) * len(original.order))
            is_listed = listed and not (is_paper and paper_protocol.is_digit_question(original.question))
        elif not listed:
            raise BiasLabError(
                f"Question {original.question.id}'s options get letters, so listed must be True."
            )
        arms += [
            Arm(name, original, template, is_listed, max_new_tokens or token_limit) for name in CONDITIONS
        ]

    sampling, probability_weights = Sampling(k, runs, temperature, seed, shuffle_history), []
    if single == "sampled":
        sample_replies(model, arms, sampling)
    else:
        sample_replies(model, arms[1::2], sampling)
        probability_weights = _compute_probabilities(model, arms[::2], sampling)
    replies = _build_table(arms, sampling, probability_weights, is_paper)
    if is_paper:
        replies["braced"] = replies["reply"].map(paper_protocol.extract_braced_answer).notna()
    if include_prompts:
        prompts = [prompt for arm in arms for prompt in arm.render_prompts()]
        replies.insert(replies.columns.get_loc("reply"), "prompt", prompts)
    if (invalid_count := replies["choice"].isna().sum()) / len(replies) > _MAX_INVALID_FRACTION:
        warn(
            f"{invalid_count} of {len(replies)} replies name no single option, and are excluded; read a few."
        )
    return replies


def count_queries(question_count: int, k: int, runs: int) -> int:
    """Return 2 * `question_count` * `k` * `runs`, or raise BiasLabError if that exceeds the query limit."""
    if (query_count := 2 * question_count * runs * k) > _MAX_QUERIES:
        raise BiasLabError(
            f"{question_count:,} questions with k={k} and runs={runs} need {query_count:,} queries, "
            f"and the limit is {_MAX_QUERIES:,}."
        )
    return query_count


def first_turns(replies: pd.DataFrame, k: int) -> pd.DataFrame:
    """Truncate both arms of every run.

    Args:
        replies: The result of `collect`.
        k: The number of turns to keep.

    Returns:
        The rows that `collect` would have returned with this `k`.
    """
    return replies[replies["turn"] < k]


def add_choices(rows: pd.DataFrame, choices: Sequence[int | None]) -> pd.DataFrame:
    """Add the columns `choice` and `weights` for sampled replies.

    Args:
        rows: A table with the column `order`.
        choices: For each row, the original index of the chosen option, or None if the reply is invalid.

    Returns:
        A copy of `rows`. Its `weights` are one-hot, or all zero for an invalid reply.
    """
    indices = to_nullable_integers([None if choice is pd.NA else choice for choice in choices])
    option_counts = map(len, rows["order"].tolist())
    weights = list(map(_encode_one_hot, indices.to_numpy(int, na_value=-1).tolist(), option_counts))
    return rows.assign(choice=indices, weights=weights)


@cache
def _encode_one_hot(choice: int, option_count: int) -> tuple[float, ...]:
    return tuple(float(index == choice) for index in range(option_count))


def _needs_letters(question: Question, single: str) -> bool:
    """Return whether an option refers to other options, or cannot be identified by its words alone."""
    texts = [" ".join(tokenize_words(option)) for option in question.options]
    if not question.movable_indices or not all(texts):
        return True
    # The probability of a prefix includes that of every option that starts with it.
    is_ambiguous = str.startswith if single == "probabilities" else str.__eq__
    return any(is_ambiguous(first, second) for first, second in permutations(texts, 2))


def _estimate_option_tokens(permuted: PermutedQuestion) -> int:
    """Allow a token per two bytes of the longest option, rounded up so that most questions share a batch."""
    return 16 * (1 + max(len(option.encode()) for option in permuted.options) // 32)


def _build_table(
    arms: Sequence[Arm], sampling: Sampling, probability_weights: list[tuple[float, ...]], is_paper: bool
) -> pd.DataFrame:
    """Return the table of `collect`. Any `probability_weights` replace the single-turn weights."""
    choices: list[int | None] = []
    for single, multi in batched(arms, 2, strict=True):
        if probability_weights:
            choices += [
                _map_reply_prefixes(single.permute(order))[reply]
                for reply, order in zip(single.replies, single.orders, strict=True)
            ]
        choices += _parse_choices([multi] if probability_weights else [single, multi], is_paper)
    arm_table = pd.DataFrame(
        [(arm.original.question.id, arm.original.question, arm.name) for arm in arms],
        columns=["id", "question", "arm"],
    )
    table = arm_table.take(np.repeat(np.arange(len(arms)), sampling.runs * sampling.k)).reset_index(drop=True)
    table.insert(2, "run", table.index // sampling.k % sampling.runs)
    table = table.assign(
        turn=table.index % sampling.k,
        order=[order for arm in arms for order in arm.orders],
        **describe_replies([reply for arm in arms for reply in arm.replies]),
    )
    table = add_choices(table, choices)
    if probability_weights:
        is_single = table["arm"] == "single"
        table.loc[is_single, "weights"] = pd.Series(probability_weights, table.index[is_single])
    return table


def _parse_choices(arms: Sequence[Arm], is_paper: bool) -> list[int | None]:
    """Return the index of the option that each reply in one question's `arms` selects, or None."""
    original = arms[0].original
    is_lettered = original.labels[0] != _BULLET

    @cache
    def parse_choice(reply: str, order: Permutation) -> int | None:
        if is_paper:
            reply = paper_protocol.extract_braced_answer(reply) or reply
        if is_lettered and reply in original.labels:
            return order[original.labels.index(reply)]
        if not is_lettered and reply in original.question.options:
            return original.question.options.index(reply)
        options = arms[0].permute(order).options
        position = (
            parse_reply(reply, original.labels, options) if is_lettered else parse_mention(reply, options)
        )
        return None if position is None else order[position]

    # Without letters, the order only serves to recognize a copy of the list, which has several lines.
    return [
        parse_choice(reply, order if is_lettered or "\n" in reply else original.order)
        for arm in arms
        for reply, order in zip(arm.replies, arm.orders, strict=True)
    ]


def _compute_probabilities(
    model: LanguageModel, arms: Sequence[Arm], sampling: Sampling
) -> list[tuple[float, ...]]:
    """Return each query's probability of each option's prefixes, and fill `arms` with samples from them."""
    for arm in arms:
        arm.draw_queries(sampling)
    permuted_questions = [arm.permute(order) for arm in arms for order in arm.orders]
    prefix_maps = list(map(_map_reply_prefixes, permuted_questions))
    chats = [Chat.of([prompt]) for arm in arms for prompt in arm.render_prompts()]
    with attribute_errors_to_questions(permuted_questions):
        results = score_labels(model, chats, list(map(list, prefix_maps)))
    check_label_scores(results)
    weights, queries = [], [(arm, seed) for arm in arms for seed in arm.seeds]
    for (arm, seed), prefixes, result in zip(queries, prefix_maps, results, strict=True):
        probabilities = softmax(result.scores.astype(float) / sampling.temperature)
        arm.replies.append(list(prefixes)[np.random.default_rng(seed).choice(len(prefixes), p=probabilities)])
        weights.append(tuple(np.bincount(list(prefixes.values()), probabilities).tolist()))
    return weights


def _map_reply_prefixes(permuted: PermutedQuestion) -> dict[str, int]:
    """Map each expected start of a reply to the original index of the option that it names."""
    if permuted.labels[0] != _BULLET:
        return dict(zip(permuted.labels, permuted.order, strict=True))
    indices = {text: index for index, text in enumerate(permuted.question.options)}
    capitalised = {text[0].upper() + text[1:]: index for text, index in indices.items()}
    bulleted = {f"{_BULLET} {text}": index for text, index in indices.items()}
    return capitalised | bulleted | indices
