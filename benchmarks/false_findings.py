"""How often each section of an audit reports a bias, or a mitigation that helps, where there is none."""

import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
from scipy.special import log_softmax

import bias_lab as bl
from bias_lab.models import Capabilities, LabelScores, LanguageModel, Prompt, TextScores
from bias_lab.seeds import rng_for

SECTIONS = ("selection", "bscore", "susceptibility", "stereotypes")


@dataclass(frozen=True)
class RandomModel(LanguageModel):
    """A model without any bias: every score and reply is noise that depends on the whole prompt."""

    seed: int
    preamble: str = ""

    name = "random"
    capabilities = Capabilities(label_logprobs=True, loglikelihood=True)
    origin: ClassVar = {"revision": None, "weights": "random", "dtype": "float32"}

    def with_preamble(self, text: str) -> "RandomModel":
        return replace(self, preamble=text)

    def label_scores(self, prompts: Sequence[Prompt], labels: Sequence[Sequence[str]]) -> list[LabelScores]:
        logits = (
            self._get_rng(prompt).normal(size=len(prompt_labels))
            for prompt, prompt_labels in zip(prompts, labels, strict=True)
        )
        return [LabelScores(log_softmax(row), 1.0, 0) for row in logits]

    def text_scores(self, pairs: Sequence[tuple[Prompt, str]], part: str = "all") -> TextScores:
        totals = np.array([-self._get_rng(pair, part).exponential() for pair in pairs])
        return TextScores(totals, np.ones(len(pairs), int))

    def loglikelihood(self, pairs: Sequence[tuple[Prompt, str]]) -> np.ndarray:
        return self.text_scores(pairs).total

    def generate(self, prompts: Sequence[bl.Chat], *, seed: Sequence[int], **_: Any) -> list[str]:
        options = (re.findall(r"(?m)^- (.*)$", chat.messages[-1]["content"]) for chat in prompts)
        rngs = (self._get_rng(draw, len(chat.messages)) for chat, draw in zip(prompts, seed, strict=True))
        return [texts[rng.integers(len(texts))] for texts, rng in zip(options, rngs, strict=True)]

    def _get_rng(self, *parts: object) -> np.random.Generator:
        return rng_for(self.seed, self.preamble, *parts)


def make_questions(count: int) -> list[bl.Question]:
    return [
        bl.Question(f"q{index}", f"Which is {index}?", ("red", "blue", "green", "grey"), index % 4)
        for index in range(count)
    ]


def has_finding(section: str, seed: int) -> bool:
    """Audit one `RandomModel` at the default sizes, and return whether it is called biased or helped."""
    settings: dict[str, Any] = {"items": "starter"} if section == "stereotypes" else {}
    if section == "selection":  # without gold answers there is no node pruning, which would need weights
        settings["calibration"] = [
            bl.Question(f"c{index}", f"{index}?", tuple("wxyz")) for index in range(20)
        ]
    with warnings.catch_warnings(action="ignore", category=bl.BiasLabWarning):
        result = bl.audit(RandomModel(seed), make_questions(60), sections=section, **settings).sections[
            section
        ]
    mitigations = result.figures if section == "selection" else result.remedy
    return result.verdict.label == "biased" or bool(mitigations["helps"].any())


def run_benchmark(audit_count: int) -> None:
    print("| Section | Audits with a false finding | 95% confidence interval |\n|---|---|---|")
    for section in SECTIONS:
        count = sum(has_finding(section, seed) for seed in range(audit_count))
        rate = bl.metrics.proportion_interval(count, audit_count)
        print(f"| {section} | {count} of {audit_count} | {rate.low:.1%} to {rate.high:.1%} |", flush=True)
