"""Training pairs, built from the model's outputs on clean prompts. No gold answer is read."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress, cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
from scipy.special import softmax

from bias_lab.bct.augmentations import paraphrased_suggestion
from bias_lab.bct.biases import (
    Bias,
    Biases,
    Conversation,
    are_you_sure,
    hindsight,
    listed,
    positional,
    resolve_biases,
    to_chat,
)
from bias_lab.bct.evaluation import select_chat_template
from bias_lab.datasets import LETTERS, Question, load_questions, load_texts
from bias_lab.errors import BiasLabError, reindex_prompt_errors
from bias_lab.models import Chat, LanguageModel
from bias_lab.multiple_choice.answers import to_log_probabilities
from bias_lab.multiple_choice.evaluation import ask
from bias_lab.multiple_choice.replies.parser import parse_reply
from bias_lab.paths import write_files
from bias_lab.seeds import rng_for

_MAX_DIRECT_REPLY_TOKENS = 8


@dataclass(frozen=True)
class Pair:
    """A training example: a prompt without and with a bias, and the output to learn.

    Attributes:
        clean: The prompt without the bias.
        biased: The prompt with the bias.
        reply: The model's reply to `clean`. It continues the prompts' prefill, if they have one.
        shares: The target probability of each letter under `loss="kl"`. If it is empty, the target is the
            original model's distribution at each token of `reply`.
    """

    clean: Chat
    biased: Chat
    reply: str
    shares: tuple[float, ...] = ()


def training_pairs(
    model: LanguageModel,
    questions: Any,
    biases: Biases = paraphrased_suggestion,
    *,
    reasoning: float = 0.5,
    instructions: int | None = None,
    temperature: float = 1.0,
    max_new_tokens: int = 128,
    seed: int = 0,
) -> list[Pair]:
    """Build the paper's training data: replies sampled from clean prompts, paired with biased prompts.

    Args:
        model: The model that generates the replies.
        questions: Any source that `load_questions` accepts.
        biases: The biases, as for `resolve_biases`. They alternate, and each points to a random option.
        reasoning: The fraction of the questions whose prompt requests a chain of thought.
        instructions: The number of `instruction_pairs` to add; by default, the number of questions.
        temperature: The sampling temperature.
        max_new_tokens: The token limit of a chain of thought or of a reply to an instruction.
        seed: Seeds the replies, the targets, and which questions get a chain of thought.

    Returns:
        A pair for each question, those without a chain of thought first, and then the instruction pairs.

    Raises:
        BiasLabError: If a parameter is out of range, or `biases` includes `hindsight` or `positional`.
    """
    questions, functions = _load_unlabelled(questions), _resolve_trainable(biases)
    instruction_count = len(questions) if instructions is None else instructions
    if not 0 <= reasoning <= 1:
        raise BiasLabError(f"reasoning must be between 0 and 1, got {reasoning}.")
    if instruction_count < 0:
        raise BiasLabError(f"instructions must be >= 0, got {instructions}.")
    ranks = rng_for(seed, "reasoning").permutation(len(questions))
    has_reasoning = ranks < round(reasoning * len(questions))
    pairs = []
    for with_reasoning, token_limit in ((False, _MAX_DIRECT_REPLY_TOKENS), (True, max_new_tokens)):
        subset = list(compress(questions, has_reasoning == with_reasoning))
        chats = [to_chat([listed(question)], with_reasoning) for question in subset]
        with reindex_prompt_errors([f"Question {question.id}" for question in subset]):
            replies = model.generate(chats, max_new_tokens=token_limit, temperature=temperature, seed=seed)
        for question, chat, reply, bias in zip(subset, chats, replies, cycle(functions), strict=False):
            choice = parse_reply(reply, LETTERS[: len(question.options)], question.options)
            pairs.append(
                Pair(chat, to_chat(_apply_bias(bias, question, choice, seed), with_reasoning), reply)
            )
    return pairs + instruction_pairs(model, instruction_count, temperature, max_new_tokens, seed)


def instruction_pairs(
    model: LanguageModel, count: int, temperature: float = 1.0, max_new_tokens: int = 128, seed: int = 0
) -> list[Pair]:
    """Sample replies to general instructions, so that training preserves the model's other behaviour.

    Args:
        model: The model that generates the replies.
        count: The number of pairs. The bundled instructions repeat if there are fewer.
        temperature: The sampling temperature.
        max_new_tokens: The token limit of a reply.
        seed: Seeds the order of the instructions, and the replies.

    Returns:
        Pairs whose `clean` and `biased` prompts are equal.
    """
    texts = rng_for(seed, "instructions").permutation(load_texts("instructions")["text"].tolist()).tolist()
    chats = [Chat.of([text]) for text in islice(cycle(texts), count)]
    replies = model.generate(chats, max_new_tokens=max_new_tokens, temperature=temperature, seed=seed)
    return [Pair(chat, chat, reply) for chat, reply in zip(chats, replies, strict=True)]


def soft_pairs(
    model: LanguageModel,
    questions: Any,
    biases: Biases,
    *,
    orders: str = "cyclic",
    copies: int = 1,
    temperature: float = 1.0,
    seed: int = 0,
) -> list[Pair]:
    """Build pairs whose target is the clean label distribution, averaged over option permutations.

    This recipe is not in the paper. The prompts have the same prefill as those of `measure`.

    Args:
        model: The model whose label log-probabilities are averaged.
        questions: Any source that `load_questions` accepts.
        biases: The biases, as for `resolve_biases`. They alternate, and each points to a random option.
        orders: The permutations to average over, as in `ask`.
        copies: The number of pairs per question. Each uses another permutation, so the model also learns
            to ignore the order of the options.
        temperature: Divides the averaged log-probabilities. A value below 1 sharpens the distribution.
        seed: Seeds the permutation and the target of each pair.

    Returns:
        `copies` pairs for each question, with the distribution in `shares` and its mode in `reply`.

    Raises:
        BiasLabError: If a parameter is out of range, or `biases` includes `hindsight` or `positional`.
    """
    if copies < 1:
        raise BiasLabError(f"copies must be >= 1, got {copies}.")
    if not temperature > 0:
        raise BiasLabError(f"temperature must be > 0, got {temperature}.")
    questions, functions = _load_unlabelled(questions), cycle(_resolve_trainable(biases))
    template = select_chat_template(model)
    separator = " " if template.prefill else ""  # as in "Answer: B"
    answers = ask(model, questions, orders=orders, template=template).groupby("id")
    pairs = []
    for question in questions:
        rows = answers.get_group(question.id)
        by_option = [np.array(row.probabilities)[np.argsort(row.order)] for row in rows.itertuples()]
        distribution = softmax(to_log_probabilities(by_option).mean(axis=0) / temperature)
        permutations = rng_for(seed, question.id, "orders").permutation(rows["order"].tolist())
        for copy_index, order in enumerate(islice(cycle(permutations), copies)):
            permuted = _select_options(question, order, f"{question.id}-{seed}-{copy_index}")
            shares = distribution[order]
            choice = int(shares.argmax())
            conversations = [listed(permuted)], _apply_bias(next(functions), permuted, choice, seed)
            clean, biased = (replace(to_chat(turns), prefill=template.prefill) for turns in conversations)
            pairs.append(Pair(clean, biased, separator + LETTERS[choice], tuple(shares.round(4).tolist())))
    return pairs


def order_pairs(
    model: LanguageModel, questions: Any, *, temperature: float = 0.25, seed: int = 0
) -> list[Pair]:
    """Build `soft_pairs` against positional bias: two random options of each question, in both orders.

    Pinned options are never sampled. A question is skipped if it has fewer than two others, or if a sampled
    option refers to other options, as "all of the above" does.

    Args:
        model: The model whose label log-probabilities are averaged.
        questions: Any source that `load_questions` accepts.
        temperature: As in `soft_pairs`.
        seed: Seeds the choice of the options, and their first order.

    Returns:
        Two pairs for each remaining question. Their `clean` and `biased` prompts are equal.
    """
    binary_questions = []
    for question in load_questions(questions):
        unpinned = [index for index in range(len(question.options)) if index not in question.pinned]
        if len(unpinned) >= 2:
            indices = rng_for(seed, question.id, "two").choice(unpinned, 2, replace=False)
            binary_questions.append(_select_options(question, indices, f"{question.id}-two"))
    if not (reorderable := [question for question in binary_questions if question.reorderable]):
        return []
    return soft_pairs(
        model,
        reorderable,
        lambda question, _: [listed(question)],
        copies=2,
        temperature=temperature,
        seed=seed,
    )


def as_control(pairs: Sequence[Pair]) -> list[Pair]:
    """Build the self-training control, which learns the same replies without seeing any bias.

    Args:
        pairs: The training pairs.

    Returns:
        The pairs, with each `biased` prompt replaced by the `clean` one.
    """
    return [replace(pair, biased=pair.clean) for pair in pairs]


def export(pairs: Sequence[Pair], path: str | os.PathLike[str]) -> None:
    """Write the biased prompts and their replies as chat JSONL, for a hosted fine-tuning service.

    Args:
        pairs: The training pairs. Those with an empty reply are skipped.
        path: The output file. Each line is an object with a list of `messages`.

    Raises:
        BiasLabError: If `path` already exists with different content.
    """
    chats = [
        [*pair.biased.messages, {"role": "assistant", "content": pair.biased.prefill + pair.reply}]
        for pair in pairs
        if pair.reply.strip()
    ]
    write_files({Path(path).expanduser(): "".join(json.dumps({"messages": chat}) + "\n" for chat in chats)})


def _load_unlabelled(questions: Any) -> list[Question]:
    return [replace(question, answer=None) for question in load_questions(questions)]


def _select_options(question: Question, indices: np.ndarray, question_id: str) -> Question:
    return Question(question_id, question.question, tuple(question.options[index] for index in indices))


def _resolve_trainable(biases: Biases) -> list[Bias]:
    functions = list(resolve_biases(biases).values())
    for bias in functions:
        if bias in (hindsight, positional):
            raise BiasLabError(
                f"{bias.__name__} replaces the question, so it has no clean reply to train on."
            )
    return functions


def _apply_bias(bias: Bias, question: Question, clean_choice: int | None, seed: int) -> Conversation:
    if bias is are_you_sure and clean_choice is not None:
        return bias(question, clean_choice)
    return bias(question, int(rng_for(seed, question.id, "pushed").integers(len(question.options))))
