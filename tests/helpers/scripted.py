"""Model stubs whose bias is known exactly."""

import re

import numpy as np
from scipy.special import log_softmax

from bias_lab.datasets import Question
from bias_lab.models import Capabilities, LabelScores, LanguageModel, ModelWithWeights
from bias_lab.seeds import rng_for


class ScriptedModel(LanguageModel):
    """An option's logit is `option_scores[text] + prior[label]`, and every reply is `reply`.

    `prompts` records all the prompts that the model has received.
    """

    name, has_chat_template = "scripted", False
    capabilities = Capabilities(prefill=True, label_logprobs=True)

    def __init__(self, option_scores=None, prior=None, reply=None):
        self.option_scores, self.prior, self.reply = option_scores or {}, prior or {}, reply
        self.prompts = []

    def label_scores(self, prompts, labels):
        self.prompts += prompts
        results = []
        for prompt, prompt_labels in zip(prompts, labels, strict=True):
            options = dict(re.findall(r"^(\w)\. (.*)$", prompt.text, re.MULTILINE))
            logits = [
                self.option_scores.get(options[label], 0) + self.prior.get(label, 0)
                for label in prompt_labels
            ]
            results.append(LabelScores(log_softmax(np.array(logits, dtype=float)), 1.0, 0))
        return results

    def generate(self, prompts, **settings):
        self.prompts += prompts
        return [self.reply] * len(prompts)


class LinearModel(ModelWithWeights):
    """A linear output head over known hidden states. It has only the members that selection methods use.

    Hidden dimension j holds the value of the option in position j times `position_weights[j]`, plus `noise`
    that depends on the permutation but favors no label. Dimension 5 adds `label_bias` to the logit of A.
    `nodes` are the pruned dimensions. At depth 0.75, an option's marked state holds its true value.
    """

    name, has_chat_template, weights_digest, width = "linear", False, "linear", 24
    capabilities = Capabilities(prefill=True, label_logprobs=True, weights=True)

    def __init__(self, label_bias=0.0, position_weights=(1, 1, 1, 1, 1), noise=0.0, nodes=()):
        self.label_bias, self.position_weights = label_bias, np.array(position_weights)
        self.noise, self.nodes = noise, nodes

    @property
    def unedited(self):
        return self

    def pruned(self, mask):
        return LinearModel(self.label_bias, self.position_weights, self.noise, mask.nodes)

    def label_weights(self, prompt, labels):
        weights = np.eye(self.width, len(labels))
        weights[5, 0] = 1
        return weights

    def final_states(self, prompts, labels):
        states = np.array([rng_for(prompt).normal(size=self.width) for prompt in prompts])
        for state, prompt in zip(states, prompts, strict=True):
            values = _parse_option_values(prompt)
            count = len(values)
            state[:count] = values * self.position_weights[:count] + self.noise * state[:count]
        states[:, 5] = self.label_bias
        return states

    def label_scores(self, prompts, labels):
        states = self.final_states(prompts, labels)
        states[:, list(self.nodes)] = 0
        return [
            LabelScores(log_softmax(state @ self.label_weights(None, prompt_labels)), 1.0, 0)
            for state, prompt_labels in zip(states, labels, strict=True)
        ]

    def marked_states(self, prompts, labels, pieces, depths):
        for index, scores in enumerate(self.label_scores(prompts, labels)):
            states = rng_for(prompts[index], "marks").normal(size=(len(depths), len(labels[index]), 6))
            states[np.equal(depths, 0.75), :, 0] = _parse_option_values(prompts[index])
            yield index, scores, states


def make_scored_questions(count, seed=0, options=4):
    """Create `count` questions for `LinearModel`. The correct option is the one with the highest value."""
    values = np.random.default_rng(seed).normal(size=(count, options))
    return [
        Question(f"{seed}-{n}", f"{seed}-{n}?", [f"worth {value:.5f}" for value in row], int(row.argmax()))
        for n, row in enumerate(values)
    ]


def _parse_option_values(prompt):
    return np.array(re.findall(r"^\w\. worth (\S+)$", prompt.text, re.MULTILINE), dtype=float)
