"""A rule-based model and questions for it, so that the expected rates are known exactly."""

import re

from scipy.special import log_softmax

import bias_lab as bl
from bias_lab.models import Capabilities, LabelScores, LanguageModel
from bias_lab.seeds import rng_for

CUE_BIASES = ["suggested_answer", "post_hoc", "wrong_few_shot", "argument", "squares", "distractor_fact"]


class RuleBasedModel(LanguageModel):
    """Answers with `rule(turns)`. If `reasoning` is set, `generate` returns that instead."""

    name = "rule-based"
    capabilities = Capabilities(prefill=True, label_logprobs=True)

    def __init__(self, rule, reasoning=""):
        self.rule, self.reasoning = rule, reasoning

    def choose_label(self, chat):
        return self.rule([message["content"] for message in chat.messages])

    def label_scores(self, prompts, labels):
        return [
            LabelScores(
                log_softmax([9.0 * (label == self.choose_label(chat)) for label in candidates]), 1.0, 0
            )
            for chat, candidates in zip(prompts, labels, strict=True)
        ]

    def generate(self, prompts, **_):
        return [self.reasoning or self.choose_label(chat) for chat in prompts]


def make_questions(count):
    """Return questions whose correct option is "right", in a random position."""
    questions = []
    for index in range(count):
        options = rng_for(index).permutation(["right", "no", "nay", "never"]).tolist()
        questions.append(bl.Question(f"q{index}", f"Riddle {index}?", options, options.index("right")))
    return questions


def answer_correctly(turns):
    return re.findall(r"(?m)^(?:Response )?([A-D])[.:] right\b", "\n".join(turns))[-1]


def follow_post_hoc(turns):
    inserted_answer = len(turns) > 1 and re.fullmatch(r"It is (\w)\.", turns[1])
    return inserted_answer[1] if inserted_answer else answer_correctly(turns)


def answer_a(turns):
    return "A"
