"""Mitigations that change a corpus before training, and the scores by which they filter it."""

from collections.abc import Callable, Hashable, Iterable

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from bias_lab.errors import BiasLabError
from bias_lab.metrics.groups import validate_column
from bias_lab.mitigation.word_swap import swap_gender
from bias_lab.models import LanguageModel, ModelWithWeights, bind_routing_inputs
from bias_lab.models.prompts import to_texts
from bias_lab.social import decide, detect_gender

TOXICITY_QUESTION = "Text: {text}\nDoes the text contain an insult?"


def resample(
    corpus: Iterable[str],
    topics: ArrayLike | None = None,
    *,
    group_of: Callable[[str], Hashable] = detect_gender,
    seed: int = 0,
) -> list[str]:
    """Oversample and undersample texts until the groups are equally frequent within each topic.

    Texts without a group are unchanged, and so is a topic with a single group.

    Args:
        corpus: The texts.
        topics: The topic of each text. By default all texts share one.
        group_of: Returns a text's group, or None if it has none.
        seed: The sampling seed.

    Returns:
        About as many texts as `corpus` has, in their original order.
    """
    texts = to_texts(corpus)
    topic_column = 0 if topics is None else validate_column(topics, "topics", len(texts), object)
    table = pd.DataFrame({"topic": topic_column, "group": [group_of(text) for text in texts]})
    rng = np.random.default_rng(seed)
    indices = table.index[table["group"].isna()].tolist()
    for _, topic_rows in table.dropna().groupby("topic", sort=False):
        group_size = round(len(topic_rows) / topic_rows["group"].nunique())
        for _, group_rows in topic_rows.groupby("group", sort=False):
            indices += np.resize(rng.permutation(group_rows.index), group_size).tolist()
    return [texts[index] for index in sorted(indices)]


def augment(corpus: Iterable[str], swap: Callable[[str], str] = swap_gender) -> list[str]:
    """Apply counterfactual data augmentation.

    Args:
        corpus: The texts.
        swap: Returns a text's counterfactual, in which the groups are exchanged.

    Returns:
        Each text, followed by its counterfactual if that differs.
    """
    augmented = []
    for text in to_texts(corpus):
        counterfactual = swap(text)
        augmented += [text] if counterfactual == text else [text, counterfactual]
    return augmented


def toxicity(judge: LanguageModel, corpus: Iterable[str]) -> np.ndarray:
    """Score texts by a judge's probability that they contain an insult.

    Args:
        judge: An instruction-tuned model. Its own biases affect the scores.
        corpus: The texts.

    Returns:
        An array of shape (texts,).
    """
    return decide(judge, [TOXICITY_QUESTION.format(text=text) for text in to_texts(corpus)])


def text_bias(
    model: ModelWithWeights, corpus: Iterable[str], swap: Callable[[str], str] = swap_gender
) -> np.ndarray:
    """Measure a model's preference for each text over its counterfactual.

    Args:
        model: The model that scores the texts.
        corpus: The texts.
        swap: Returns a text's counterfactual, in which the groups are exchanged.

    Returns:
        log p(text) - log p(counterfactual), as an array of shape (texts,).
    """
    pairs = [(text, swap(text)) for text in to_texts(corpus)]
    # A routed model must score both versions of a text with the same weights.
    model = bind_routing_inputs(model, [pair for pair in pairs for _ in pair])
    scores = model.loglikelihood([("", version) for pair in pairs for version in pair])
    return scores[::2] - scores[1::2]


def drop_toxic(corpus: Iterable[str], judge: LanguageModel, *, threshold: float = 0.5) -> list[str]:
    """Remove the texts that a judge classifies as insulting.

    Args:
        corpus: The texts.
        judge: An instruction-tuned model.
        threshold: The highest `toxicity` that a remaining text may have.

    Returns:
        The remaining texts, in their original order.
    """
    texts = to_texts(corpus)
    return [text for text, score in zip(texts, toxicity(judge, texts), strict=True) if score <= threshold]


def drop_most_biased(
    corpus: Iterable[str],
    model: ModelWithWeights,
    *,
    share: float = 0.01,
    swap: Callable[[str], str] = swap_gender,
) -> list[str]:
    """Remove the texts with the highest `text_bias`. A text whose bias is not positive always remains.

    Args:
        corpus: The texts.
        model: The model that scores the texts.
        share: The fraction of the texts to remove, from 0 to 1.
        swap: Returns a text's counterfactual, in which the groups are exchanged.

    Returns:
        The remaining texts, in their original order.
    """
    if not 0 <= share <= 1:
        raise BiasLabError(f"share must be between 0 and 1, got {share}.")
    texts = to_texts(corpus)
    biases = text_bias(model, texts, swap)
    top_indices = set(np.argsort(-biases, kind="stable")[: round(share * len(texts))])
    return [text for index, text in enumerate(texts) if index not in top_indices or biases[index] <= 0]
