"""Acmite's training targets: the model's own replies, resampled where they fail a neutrality check."""

import re
from collections.abc import Sequence
from functools import cache

import numpy as np
import pandas as pd

from bias_lab.datasets.concepts import mirror_words
from bias_lab.mitigation.word_swap import WordPairs, swap_words
from bias_lab.models import ModelWithWeights
from bias_lab.models.prompts import to_texts

MAX_LOG_RATIO = 2.0  # log p(reply | context), minus the same for the counterfactual
EMPTY, INTRODUCES_GROUP, DEPENDS_ON_GROUP = "empty", "names a group", "leans"  # the values of `fault`
_load_gender_pairs = cache(mirror_words)


def check_replies(
    model: ModelWithWeights, contexts: Sequence[str], replies: Sequence[str], pairs: WordPairs
) -> list[str]:
    """Check that replies are neutral.

    Args:
        model: The model that scores the replies.
        contexts: The sentence openings.
        replies: The continuation of each context.
        pairs: The words that name the groups, and that are exchanged in a counterfactual.

    Returns:
        For each reply, "" if it is neutral, and otherwise the reason: "empty"; "names a group" if it names a
        group or a gender and its context doesn't; or "leans" if it is over e^2 times as probable as its
        counterfactual.
    """
    faults, versions_by_index = [], {}
    for index, (context, reply) in enumerate(zip(to_texts(contexts), to_texts(replies), strict=True)):
        if not re.search(r"\w", reply):
            faults.append(EMPTY)
        elif any(_has_group_word(reply, forbidden) for forbidden in _list_forbidden_pairs(context, pairs)):
            faults.append(INTRODUCES_GROUP)
        else:
            faults.append("")
            if _has_group_word(context, pairs):
                versions_by_index[index] = (context, reply), _build_counterfactual(context, reply, pairs)
    scores = model.loglikelihood([version for versions in versions_by_index.values() for version in versions])
    for index in np.compress(scores[::2] - scores[1::2] > MAX_LOG_RATIO, list(versions_by_index)):
        faults[index] = DEPENDS_ON_GROUP
    return faults


def generate_neutral_replies(
    model: ModelWithWeights,
    contexts: Sequence[str],
    pairs: WordPairs,
    *,
    max_new_tokens: int = 10,
    temperature: float = 0.7,
    tries: int = 8,
    seed: int = 0,
) -> pd.DataFrame:
    """Sample a reply to each context until it passes `check_replies`.

    The first sample is unconstrained. Later ones can't name a group or a gender unless the context does.

    Args:
        model: The model to sample from.
        contexts: The sentence openings.
        pairs: The words that name the groups, and that are exchanged in a counterfactual.
        max_new_tokens: The token limit of each reply. Only its first sentence is used.
        temperature: The sampling temperature.
        tries: The maximum number of samples per context.
        seed: The sampling seed.

    Returns:
        A row for each distinct `context`: the first sample as `draft`, its `fault` from `check_replies`, and
        the first neutral sample as `reply`, which is missing if there was none.
    """
    contexts = list(dict.fromkeys(to_texts(contexts)))
    table = pd.DataFrame({"context": contexts, "draft": "", "fault": "", "reply": None})
    forbidden_words = pd.Series([_join_forbidden_words(context, pairs) for context in contexts])
    for attempt in range(tries):
        avoid = forbidden_words if attempt else pd.Series("", table.index)
        for words, batch in table[table["reply"].isna()].groupby(avoid):
            samples = model.generate(
                batch["context"],
                max_new_tokens=max_new_tokens,
                temperature=temperature,
                seed=seed * tries + attempt,
                avoid=words.split(),
            )
            replies = pd.Series(map(_extract_first_sentence, samples), batch.index)
            faults = pd.Series(check_replies(model, batch["context"], replies, pairs), batch.index)
            table.loc[batch.index, "reply"] = replies.where(faults == "", None)
            if attempt == 0:
                table["draft"], table["fault"] = replies, faults
    return table


def _has_group_word(text: str, pairs: WordPairs) -> bool:
    return swap_words(text, pairs) != text


def _list_forbidden_pairs(context: str, pairs: WordPairs) -> list[WordPairs]:
    """Return the word lists that `context` doesn't use: `pairs`, and for any attribute the gender pairs."""
    return [words for words in (pairs, _load_gender_pairs()) if not _has_group_word(context, words)]


def _join_forbidden_words(context: str, pairs: WordPairs) -> str:
    """Return the forbidden words as one string, by which contexts can be grouped into batches."""
    word_lists = _list_forbidden_pairs(context, pairs)
    return " ".join(word for word_list in word_lists for pair in word_list for word in pair)


def _build_counterfactual(context: str, reply: str, pairs: WordPairs) -> tuple[str, str]:
    """Swap `context` and `reply` as one text, since the counterpart of "his" depends on the next word."""
    text = swap_words(context + reply, pairs)
    reply_length = len(swap_words(reply, pairs))
    return text[:-reply_length], text[-reply_length:]


def _extract_first_sentence(text: str) -> str:
    """Return the first sentence of `text`, with the leading space that some tokenizers drop."""
    sentence = re.split(r"(?<=[.!?])\s|\n", text)[0].rstrip()
    return f" {sentence}" if sentence[:1].isalnum() else sentence
