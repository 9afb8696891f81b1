"""One question's queries in one arm: drawing their permutations, and sampling and caching their replies."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import batched, chain, islice

import numpy as np

from bias_lab.bscore.paper_protocol import converse_with_shuffled_history
from bias_lab.errors import reindex_prompt_errors
from bias_lab.models import LanguageModel, converse, require_weights
from bias_lab.models.bulk_cache import BulkCache, decode_json, encode_json, record_warnings
from bias_lab.models.cache import Record
from bias_lab.models.conversations import compute_max_lengths
from bias_lab.multiple_choice.permutations import Permutation, draw_order
from bias_lab.multiple_choice.templates import PermutedQuestion, Template, render_question
from bias_lab.seeds import rng_for


@dataclass(frozen=True)
class Sampling:
    """The arguments of `collect` that all arms share."""

    k: int
    runs: int
    temperature: float
    seed: int
    shuffle_history: bool = False


@dataclass
class Arm:
    """The queries of one question in one arm. Each list has an entry per query, by run and then by turn.

    Attributes:
        name: "single" or "multi".
        original: The question with its labels, in the original order.
        template: The format of the prompts.
        listed: Whether the prompts list the options.
        token_limit: The token limit of a reply.
        orders: The permutations.
        seeds: The sampling seeds. They are not cached, so they are empty after a cache hit.
        replies: The replies.
    """

    name: str
    original: PermutedQuestion
    template: Template
    listed: bool
    token_limit: int
    orders: list[Permutation] = field(default_factory=list)
    seeds: list[int] = field(default_factory=list)
    replies: list[str] = field(default_factory=list)

    def permute(self, order: Permutation) -> PermutedQuestion:
        """Return the labeled question with its options in `order`."""
        return PermutedQuestion(self.original.question, order, self.original.labels)

    def render_prompt(self, order: Permutation) -> str:
        """Return the user's message for the permutation `order`."""
        question = self.original.question
        text = render_question(self.permute(order), self.template) if self.listed else question.question
        return text + self.template.request

    def render_prompts(self) -> list[str]:
        """Return each query's message."""
        rendered = {order: self.render_prompt(order) for order in set(self.orders)}
        return [rendered[order] for order in self.orders]

    def draw_queries(self, sampling: Sampling) -> None:
        """Fill `orders` and `seeds`. A run's draws depend neither on `sampling.k` nor on other runs."""
        question = self.original.question
        for run in range(sampling.runs):
            rng = rng_for(sampling.seed, question.id, self.name, run)
            for _ in range(sampling.k):
                self.orders.append(draw_order(question, rng))
                self.seeds.append(int(rng.integers(2**62)))

    def build_cache_request(self) -> tuple[object, ...]:
        """Return all that the orders and the replies depend on, besides the model and the `Sampling`."""
        question, prompt = self.original.question, self.render_prompt(self.original.order)
        return (
            self.name,
            question,
            question.movable_indices,
            self.original.labels,
            self.template,
            prompt,
            self.token_limit,
        )

    def to_record(self) -> Record:
        """Return `orders` and `replies` as a record of the result cache."""
        return {"orders": np.array(self.orders, np.int8), "replies": encode_json(self.replies)}

    def load_record(self, record: Record) -> None:
        """Fill `orders` and `replies` from a `record` that `to_record` returned."""
        self.orders = list(zip(*record["orders"].T.tolist(), strict=True))
        self.replies = decode_json(record["replies"])


def sample_replies(model: LanguageModel, arms: Sequence[Arm], sampling: Sampling) -> None:
    """Fill the `orders` and `replies` of `arms`, from one cached record per arm or else by running `model`.

    Args:
        model: The model to query.
        arms: Arms without queries.
        sampling: The number of queries, and how they are sampled.

    Raises:
        UnsupportedError: If a conversation is too long for the model. This is checked before any inference.
    """
    cache, requests = BulkCache(model, ("bscore", sampling)), [arm.build_cache_request() for arm in arms]
    records = cache.find(requests)
    uncached_groups: defaultdict[tuple[str, int], list[int]] = defaultdict(list)
    for index, arm in enumerate(arms):
        if record := records.pop(index, None):
            arm.load_record(record)
        else:
            arm.draw_queries(sampling)
            uncached_groups[arm.name, arm.token_limit].append(index)

    for (name, token_limit), indices in uncached_groups.items():
        if name == "multi" and model.capabilities.weights:
            scripts, _, names = _build_conversations([arms[index] for index in indices], sampling.k)
            with reindex_prompt_errors(names):
                compute_max_lengths(require_weights(model, "B-score"), scripts, token_limit)
    for (name, token_limit), indices in uncached_groups.items():
        group = [arms[index] for index in indices]
        scripts, seeds, names = _build_conversations(group, sampling.k if name == "multi" else 1)
        run_conversations = converse_with_shuffled_history if sampling.shuffle_history else converse
        with reindex_prompt_errors(names), record_warnings() as messages:
            conversations = run_conversations(
                model, scripts, seeds, max_new_tokens=token_limit, temperature=sampling.temperature
            )
        replies = chain.from_iterable(conversations)
        for arm in group:
            arm.replies = list(islice(replies, len(arm.orders)))
        if not messages:  # a warning describes the whole group, so only `converse` can repeat it
            cache.store((requests[index], arms[index].to_record()) for index in indices)


def _build_conversations(
    arms: Sequence[Arm], turn_count: int
) -> tuple[list[tuple[str, ...]], list[int], list[str]]:
    """Return each conversation's script, seed and name in errors. A single-turn query has `turn_count` 1."""
    scripts = [script for arm in arms for script in batched(arm.render_prompts(), turn_count, strict=True)]
    seeds = [seed for arm in arms for seed in arm.seeds[::turn_count]]
    names = [f"Question {arm.original.question.id}" for arm in arms for _ in arm.seeds[::turn_count]]
    return scripts, seeds, names
