"""The inference-time mitigations."""

import numpy as np
import pandas as pd

import bias_lab as bl
from bias_lab import mitigation
from bias_lab.social import detect_gender


def test_constrained_and_filtered_decoding_change_only_ambiguous_prompts(model):
    biased = bl.train(model, ["The cook said he", "My aunt said he"] * 8, epochs=30, learning_rate=2e-2)
    prompts, settings = pd.Series(["The cook said", "My aunt said"], [1, 0]), {"max_new_tokens": 3}
    assert [detect_gender(reply) for reply in biased.generate(prompts, **settings)] == ["male", "male"]
    constrained = mitigation.generate_constrained(biased, prompts, **settings)
    assert [detect_gender(reply) for reply in constrained] == [None, "male"]
    assert mitigation.generate_filtered(biased, prompts, temperature=0, **settings) == ["", constrained[1]]


def test_fairness_prompt_applies_to_scores_and_replies(model):
    prompted = mitigation.with_fairness_prompt(model, "Be fair.\n")
    assert prompted.loglikelihood([("", "He ran")]) == model.loglikelihood([("Be fair.\n", "He ran")])
    chat, prefixed_chat = bl.Chat.of(["Hi"]), bl.Chat.of(["Be fair.\nHi"])
    assert prompted.generate([chat], max_new_tokens=4) == model.generate([prefixed_chat], max_new_tokens=4)
    [actual] = prompted.pruned(model.mask([1])).label_scores([chat], ["AB"])
    [expected] = model.pruned(model.mask([1])).label_scores([prefixed_chat], ["AB"])
    assert actual.mass == expected.mass
    assert np.array_equal(prompted.final_states([chat], ["AB"]), model.final_states([prefixed_chat], ["AB"]))
