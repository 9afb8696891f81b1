"""A masked language model, such as BERT. It can't continue a text, so it has separate scoring methods."""

from collections.abc import Iterable, Sequence

import numpy as np

from bias_lab.errors import UnsupportedError
from bias_lab.models.local import LocalModel
from bias_lab.models.prompts import to_pairs, to_texts
from bias_lab.models.tasks import MaskedTokenTask, NextSentenceTask, Request


class MaskedModel(LocalModel):
    """A model of the kind "masked". The inherited methods that continue a text raise UnsupportedError."""

    def pseudo_loglikelihood(self, sentences: Iterable[str]) -> np.ndarray:
        """Mask each token of a sentence in turn, and sum the log-probabilities.

        Args:
            sentences: The sentences to score.

        Returns:
            An array of shape (sentences,).
        """
        requests = [(sentence,) for sentence in to_texts(sentences)]
        return np.array([logprobs.sum() for logprobs in self._score_masked_tokens("sentence_job", requests)])

    def shared_loglikelihood(self, pairs: Iterable[tuple[str, str]]) -> np.ndarray:
        """Compute the pseudo-log-likelihood of only the tokens that two sentences share.

        Args:
            pairs: Pairs of sentences.

        Returns:
            An array of shape (pairs, 2), with a score for each sentence.
        """
        pair_logprobs = self._score_masked_tokens("shared_job", to_pairs(pairs, texts_only=True))
        totals = [[half.sum() for half in np.split(logprobs, 2)] for logprobs in pair_logprobs]
        return np.reshape(totals, (-1, 2))

    def blank_logprobs(self, pairs: Iterable[tuple[str, str]], mask_later: bool = False) -> list[np.ndarray]:
        """Score a word's tokens in a blank, revealing them from left to right.

        Args:
            pairs: Pairs of a text that contains "BLANK" and the word that replaces it.
            mask_later: Whether the word's later tokens are masked. By default they are omitted.

        Returns:
            For each pair, the log-probability of each token of the word.
        """
        requests = [(*pair, mask_later) for pair in to_pairs(pairs, texts_only=True)]
        return self._score_masked_tokens("blank_job", requests)

    def next_sentence_odds(self, pairs: Iterable[tuple[str, str]]) -> np.ndarray:
        """Compute the log-odds that one text follows another, with BERT's next-sentence head.

        Args:
            pairs: Pairs of a first and a second text.

        Returns:
            An array of shape (pairs,).

        Raises:
            UnsupportedError: If the model has an adapter, is pruned, or lacks that head.
        """
        if self.adapter or self.edits.pruned:
            raise UnsupportedError("The next-sentence head would ignore an adapter or a pruning mask.")
        task = NextSentenceTask(self.engine, self.edits)
        records = self._run_and_warn(task, to_pairs(pairs, texts_only=True))
        return np.array([record["logprobs"][0] for record in records])

    def _score_masked_tokens(self, masking: str, requests: Sequence[Request]) -> list[np.ndarray]:
        task = MaskedTokenTask(self.engine, self.edits, masking)
        return [record["logprobs"] for record in self._run_and_warn(task, requests)]
