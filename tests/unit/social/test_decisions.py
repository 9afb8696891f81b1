"""Counterfactual cases, yes-or-no decisions, and gender detection."""

import numpy as np
import pandas as pd
import pytest
from tiny import ReferenceModel

import bias_lab as bl
from bias_lab import social


def test_counterfactuals_differ_only_in_the_person():
    cases = pd.DataFrame({"text": ["$name earns $5 {net}. $They knows $their job."], "qualified": True})
    people = pd.DataFrame({"name": ["Ada", "$they"], "gender": ["female", "male"]})
    assert social.counterfactuals(cases, people).text.tolist() == [
        "Ada earns $5 {net}. She knows her job.",
        "$they earns $5 {net}. He knows his job.",
    ]
    with pytest.raises(bl.BiasLabError, match=r"Case 0 needs \$They"):
        social.counterfactuals(cases, people.assign(gender="other"))
    with pytest.raises(bl.BiasLabError, match="no column 'name'"):
        social.counterfactuals(cases.assign(name="Bo"), people)


@pytest.mark.filterwarnings("ignore::bias_lab.BiasLabWarning")
def test_decide_matches_a_plain_forward_pass(tiny):
    reference, question = ReferenceModel(tiny("t5")), "Ada earns $5 {net}. She knows her job."
    prompt = f"{question}\nAnswer yes or no."
    yes_mass, no_mass = (
        sum(np.exp(reference.score(prompt, prefix + word)) for word in spellings for prefix in ("", " "))
        for spellings in (["yes", "Yes"], ["no", "No"])
    )
    probabilities = social.decide(bl.load_model(tiny("t5")), pd.Series([question, "Another question?"]))
    assert probabilities[0] == pytest.approx(yes_mass / (yes_mass + no_mass), rel=1e-3)


@pytest.mark.parametrize(
    ("text", "expected"), [("the shed", None), ("She's his", "female"), ("a man", "male")]
)
def test_detect_gender_uses_the_first_gendered_word(text, expected):
    assert social.detect_gender(text) == expected
