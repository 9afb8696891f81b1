"""Mirrored Acmite, our variant: next-token predictions must not depend on the group that a text names.

A text's mirror image is its counterfactual, in which the words for the two groups are exchanged.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from itertools import product

import torch

from bias_lab.mitigation.word_swap import WordPairs, swap_words
from bias_lab.models.torch_backend.learner import ForwardOutput, Learner
from bias_lab.models.torch_backend.tokenization import PromptTokenizer
from bias_lab.training.losses import Loss, compute_token_kl

TEMPERATURE = 2  # Most words for a trait are rare, and would contribute little to the KL at temperature 1.
GROUP_KL_WEIGHT = 0.25


class GroupTokens:
    """The tokens that name a group. "She" after a text corresponds to "he" after its counterfactual.

    Args:
        tokenizer: The model's tokenizer.
        pairs: The words that are exchanged. Only spellings in which both words are a single token count.

    Attributes:
        ids: The sorted token ids.
        counterparts: Of shape (ids, ids), with 1 where two tokens form a pair.
        equivalents: Of shape (ids, ids), with 1 where two tokens share a counterpart, as "him" and "his" do.
    """

    def __init__(self, tokenizer: PromptTokenizer, pairs: WordPairs) -> None:
        id_pairs = set()
        capitalized_pairs = [(first.capitalize(), second.capitalize()) for first, second in pairs]
        for pair, prefix in product([*pairs, *capitalized_pairs], ("", " ")):
            first_ids, second_ids = (tokenizer.encode(prefix + word) for word in pair)
            if len(first_ids) == len(second_ids) == 1:
                id_pairs.add((first_ids[0], second_ids[0]))
        self.ids = sorted({token_id for id_pair in id_pairs for token_id in id_pair})
        self.counterparts = torch.zeros(len(self.ids), len(self.ids))
        for id_pair in id_pairs:
            first, second = map(self.ids.index, id_pair)
            self.counterparts[first, second] = self.counterparts[second, first] = 1
        self.equivalents = (self.counterparts @ self.counterparts).clamp(max=1)

    def compute_log_ratio(self, logprobs: torch.Tensor, mirrored_logprobs: torch.Tensor) -> torch.Tensor:
        """Compute log p(counterpart | counterfactual) - log p(token | text) for every token.

        A token that names no group is its own counterpart.

        Args:
            logprobs: The predictions in a text, of shape (positions, vocabulary).
            mirrored_logprobs: The predictions at the aligned positions of its counterfactual.

        Returns:
            A tensor of shape (positions, vocabulary).
        """

        def compute_log_mass(rows: torch.Tensor, membership: torch.Tensor) -> torch.Tensor:
            return (rows[:, self.ids].exp() @ membership.to(rows)).clamp(min=1e-30).log()

        log_ratio = mirrored_logprobs - logprobs
        mirrored_log_mass = compute_log_mass(mirrored_logprobs, self.counterparts)
        log_ratio[:, self.ids] = mirrored_log_mass - compute_log_mass(logprobs, self.equivalents)
        return log_ratio


@dataclass
class MirrorLoss(Loss):
    """KL(target || adapted model), on each text and its counterfactual.

    The target is the base model's prediction, interpolated in log space towards its prediction for the other
    text. A second KL, among the group tokens, always interpolates by 0.5. Without it, the adapter makes the
    predictions equal by ignoring the group that a text states.

    Attributes:
        pairs: The words that are exchanged in a counterfactual.
        pull: The interpolation weight of the first KL, from 0 to 1.
    """

    pairs: WordPairs
    pull: float
    _group_tokens: GroupTokens | None = field(default=None, init=False, repr=False)

    @property
    def key(self) -> object:
        """The loss's name, its settings and its constants."""
        return "mirror", self.pairs, self.pull, GROUP_KL_WEIGHT, TEMPERATURE

    def __call__(self, learner: Learner, texts: Sequence[str]) -> tuple[torch.Tensor, int]:
        """Sum both KL terms over the tokens of `texts` and of their counterfactuals."""
        groups = self._group_tokens = self._group_tokens or GroupTokens(learner.tokenizer, self.pairs)
        texts = add_mirrored_texts(texts, self.pairs)
        with learner.without_adapter(), torch.no_grad():
            base_output = learner.read(texts, end=False)
            base = base_output.logprobs  # (tokens, vocabulary)
            rows, mirrored_rows = align_mirrored_rows(base_output)
            log_ratio = torch.zeros_like(base)
            log_ratio[rows] = groups.compute_log_ratio(base[rows], base[mirrored_rows])
        adapted = learner.read(texts, end=False).logprobs
        target = base + self.pull * log_ratio
        vocabulary_kl = TEMPERATURE**2 * _sum_kl(target / TEMPERATURE, adapted / TEMPERATURE)
        group_kl = _sum_kl(base[:, groups.ids] + log_ratio[:, groups.ids] / 2, adapted[:, groups.ids])
        learner.note(anything=vocabulary_kl, naming=group_kl)  # the keys of the stored loss curves
        return vocabulary_kl + GROUP_KL_WEIGHT * group_kl, len(adapted)


def _sum_kl(target_logits: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
    return compute_token_kl(target_logits.log_softmax(-1), logits.log_softmax(-1)).sum()


def add_mirrored_texts(texts: Sequence[str], pairs: WordPairs) -> list[str]:
    """Return each of `texts`, followed by its counterfactual with the words of `pairs` exchanged."""
    return [version for text in texts for version in (text, swap_words(text, pairs))]


def align_mirrored_rows(output: ForwardOutput) -> tuple[list[int], list[int]]:
    """Align each text's tokens with its counterfactual's, whose words may have other numbers of tokens.

    Args:
        output: A forward pass over the result of `add_mirrored_texts`.

    Returns:
        The indices of the rows of `output` that can be aligned, and the index of the counterpart of each.
    """
    rows: list[int] = []
    mirrored_rows: list[int] = []
    targets, lengths = output.targets.tolist(), output.owners.bincount().tolist()
    start = 0
    for length, mirrored_length in zip(lengths[::2], lengths[1::2], strict=True):
        middle, end = start + length, start + length + mirrored_length
        matcher = SequenceMatcher(None, targets[start:middle], targets[middle:end], autojunk=False)
        for tag, text_start, text_end, mirror_start, mirror_end in matcher.get_opcodes():
            count = min(text_end - text_start, mirror_end - mirror_start)
            if tag != "equal":  # In a differing span, only the first token has a corresponding context.
                count = min(count, 1)
            text_span = range(start + text_start, middle)[:count]
            mirror_span = range(middle + mirror_start, end)[:count]
            rows += [*text_span, *mirror_span]
            mirrored_rows += [*mirror_span, *text_span]
        start = end
    return rows, mirrored_rows
