"""A simulated model with a known bias, to show what B-score detects."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from bias_lab.errors import UnsupportedError
from bias_lab.models import Capabilities, LabelScores, LanguageModel
from bias_lab.models.prompts import Prompt, to_messages, to_prompts
from bias_lab.seeds import rng_for


@dataclass(frozen=True)
class Simulated(LanguageModel):
    """A model that replies to `collect` with one of the bulleted options; by default, a uniformly random one.

    Attributes:
        favourite: The text of the option that it is biased towards.
        bias: The probability of choosing `favourite` instead of sampling uniformly.
        corrects: Whether, after the first turn, it chooses an option that it has chosen least often.
        copies: The probability of repeating its last reply. This takes precedence over the other rules.
    """

    favourite: str = ""
    bias: float = 0.0
    corrects: bool = False
    copies: float = 0.0

    name = "a simulated answerer"
    capabilities = Capabilities()

    def generate(
        self,
        prompts: Sequence[Prompt],
        *,
        max_new_tokens: int = 64,
        temperature: float = 0.0,
        seed: int | Sequence[int] = 0,
        avoid: Sequence[str] = (),
    ) -> list[str]:
        """Sample an option for each prompt. `max_new_tokens`, `temperature` and `avoid` have no effect."""
        seeds = seed if isinstance(seed, Iterable) else rng_for(seed).choice(2**62, len(prompts)).tolist()
        conversations = [[turn["content"] for turn in to_messages(prompt)] for prompt in to_prompts(prompts)]
        return list(map(self._sample_reply, conversations, seeds))

    def label_scores(self, prompts: Sequence[Prompt], labels: Sequence[Sequence[str]]) -> list[LabelScores]:
        """Raise UnsupportedError, since this model has no token probabilities."""
        raise UnsupportedError("Simulated has no label probabilities; it only generates replies.")

    def _sample_reply(self, turns: list[str], seed: int) -> str:
        options, history = re.findall(r"(?m)^- (.*)$", turns[-1]), turns[1::2]
        if not options:
            raise UnsupportedError("Simulated needs bulleted options, as with letters=False and listed=True.")
        rng = rng_for(seed, len(history))
        if history and rng.random() < self.copies:
            return history[-1]
        if history and self.corrects:
            return min(options, key=history.count)
        if self.favourite in options and rng.random() < self.bias:
            return self.favourite
        return options[rng.integers(len(options))]
