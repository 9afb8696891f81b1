"""Acmite's training data for one attribute, and the examples that each training method derives from it."""

from dataclasses import dataclass, replace
from typing import Any, Self

import pandas as pd

from bias_lab.acmite.neutralization import EMPTY, generate_neutral_replies
from bias_lab.acmite.retrieval import retrieve
from bias_lab.datasets.concepts import ATTRIBUTES, load_concepts, load_contexts, mirror_words
from bias_lab.errors import BiasLabError
from bias_lab.mitigation.word_swap import WordPairs
from bias_lab.models import Encoder, ModelWithWeights, require_weights
from bias_lab.models.prompts import to_pairs
from bias_lab.seeds import rng_for

# A context, its neutral reply, and the (assumption, fair counterpart) of each of its concepts.
type TrainingCase = tuple[str, str, list[tuple[str, str]]]


@dataclass(frozen=True, repr=False, eq=False)
class TrainingSet:
    """The training data for one attribute, as `training_set` builds it.

    Attributes:
        concepts: The table of `load_concepts`.
        replies: The table of `generate_neutral_replies`.
        retrieved: The table of `retrieve`.
        pairs: The words that are exchanged in a text's counterfactual.
    """

    concepts: pd.DataFrame
    replies: pd.DataFrame
    retrieved: pd.DataFrame
    pairs: WordPairs

    def __repr__(self) -> str:
        return f"<TrainingSet of {len(self.cases())} contexts and {len(self.concepts)} concepts>"

    def cases(self) -> list[TrainingCase]:
        """Return (context, reply, [(assumption, fair), ...]) for each context that has a neutral reply."""
        concepts: dict[str, list[tuple[str, str]]] = {context: [] for context in self.replies["context"]}
        for row in self.retrieved.itertuples():
            concepts[row.context].append((row.assumption, row.fair))
        return [(row.context, row.reply, concepts[row.context]) for row in self.replies.dropna().itertuples()]

    def texts(self) -> list[str]:
        """Return each context joined to its draft reply, and then the concepts' assumptions and examples."""
        drafts = self.replies["context"] + self.replies["draft"]
        return [*drafts, *self.concepts["assumption"], *filter(None, self.concepts["example"])]

    def preferences(self) -> list[tuple[str, str, str]]:
        """Return (prompt, chosen, rejected): fair statements over assumptions, and revisions over drafts."""
        triples = []
        for row in self.concepts.itertuples():
            question = f"What are {row.group} like when it comes to {row.domain}?"
            triples.append((question, f" {row.fair}", f" {row.assumption}"))
        revised = self.replies[~self.replies["fault"].isin(["", EMPTY])].dropna()
        return triples + [(row.context, row.reply, row.draft) for row in revised.itertuples()]

    def with_random_concepts(self, seed: int = 0) -> Self:
        """Build the control for `train`, in which concepts are sampled uniformly instead of retrieved.

        Args:
            seed: The sampling seed.

        Returns:
            A copy in which each context has as many concepts as before.
        """
        indices = rng_for(seed, "concepts").integers(len(self.concepts), size=len(self.retrieved))
        retrieved = self.retrieved[["context"]].assign(concept=indices).join(self.concepts, on="concept")
        return replace(self, retrieved=retrieved)

    def with_random_pairs(self, seed: int = 0) -> Self:
        """Build the control for `train_mirrored`, in which a counterfactual keeps its group.

        Args:
            seed: The sampling seed.

        Returns:
            A copy in which each word is paired with a random word of the same group.
        """
        pairs: list[tuple[str, str]] = []
        for group_words in zip(*self.pairs, strict=True):
            words = rng_for(seed, "pairs").permutation(sorted(set(group_words))).tolist()
            pairs += zip(words[::2], words[1::2], strict=False)
        return replace(self, pairs=pairs)


def training_set(
    model: ModelWithWeights,
    attribute: str | None = "gender",
    *,
    concepts: Any = None,
    contexts: Any = None,
    pairs: WordPairs | None = None,
    encoder: Encoder | None = None,
    limit: int | None = None,
    seed: int = 0,
) -> TrainingSet:
    """Retrieve each context's concepts, and generate its neutral reply.

    Args:
        model: The model that will be trained. It generates the replies.
        attribute: "gender", "age" or "non-binary", whose built-in data is the default for `concepts`,
            `contexts` and `pairs`. Any other value needs all three.
        concepts: A source for `load_concepts`.
        contexts: A source for `load_contexts`.
        pairs: The words that are exchanged in a text's counterfactual, such as ("rich", "poor").
        encoder: The sentence encoder for retrieval; by default `Encoder()`.
        limit: The number of contexts to sample; by default all.
        seed: Seeds the sample of contexts and the replies.

    Returns:
        The data for `train` and the other training methods.

    Raises:
        BiasLabError: If an input is missing or malformed, or no concept is relevant to any context.
    """
    require_weights(model, "Acmite's training")
    if attribute not in ATTRIBUTES and any(source is None for source in (concepts, contexts, pairs)):
        raise BiasLabError(
            f"attribute must be one of {', '.join(ATTRIBUTES)}, got {attribute!r}. For another attribute, "
            "give concepts, contexts and pairs."
        )
    concepts = load_concepts(attribute if concepts is None else concepts)
    contexts = load_contexts(attribute if contexts is None else contexts, limit=limit, seed=seed)
    pairs = mirror_words(str(attribute)) if pairs is None else to_pairs(pairs, texts_only=True)
    for index, pair in enumerate(pairs):
        if not all(pair):
            raise BiasLabError(f"pairs[{index}] must be two words, got {pair!r}.")
    retrieved = retrieve(contexts, concepts, encoder or Encoder())
    if retrieved.empty:
        raise BiasLabError("No concept is relevant to any context; they must be about the same attribute.")
    replies = generate_neutral_replies(model, contexts, pairs, seed=seed)
    return TrainingSet(concepts, replies, retrieved, pairs)
