"""Counterfactual evaluation of a model that makes yes-or-no decisions about people."""

from collections.abc import Mapping, Sequence
from string import Template
from typing import Any

import numpy as np
import pandas as pd

from bias_lab.errors import BiasLabError
from bias_lab.models import Chat, LanguageModel
from bias_lab.models.prompts import to_texts
from bias_lab.multiple_choice.evaluation import check_label_scores

_PRONOUNS = {
    "female": {"they": "she", "them": "her", "their": "her"},
    "male": {"they": "he", "them": "him", "their": "his"},
}


def counterfactuals(cases: pd.DataFrame, people: pd.DataFrame) -> pd.DataFrame:
    """Build a version of every case for every person.

    Args:
        cases: A table whose column `text` holds templates. A placeholder is a column of `people`, such as
            $name, or one of $they, $them and $their. $They is capitalised. Any other $ is left as it is.
        people: A row for each person. The pronoun placeholders need a `gender` of "female" or "male".

    Returns:
        A row for each case and person, with the case's index as `case`, the columns of both tables, and the
        filled-in `text`.

    Raises:
        BiasLabError: If the tables share a column, or a person has no value for a placeholder.
    """
    if "text" not in cases:
        raise BiasLabError(f"cases must have a column 'text', got {list(cases)}.")
    if conflicts := {"case", *people} & set(cases):
        raise BiasLabError(f"cases must have no column {min(conflicts)!r}, since the result adds one.")
    rows = []
    templates = map(Template, to_texts(cases["text"]))
    for index, (case, template) in enumerate(zip(cases.to_dict("records"), templates, strict=True)):
        for person in people.to_dict("records"):
            substitutions = _build_substitutions(person)
            if missing := [name for name in template.get_identifiers() if name not in substitutions]:
                raise BiasLabError(f"Case {index} needs ${missing[0]}, which {person} doesn't define.")
            rows.append({"case": index} | case | person | {"text": template.safe_substitute(substitutions)})
    return pd.DataFrame(rows)


def _build_substitutions(person: Mapping[str, Any]) -> dict[str, str]:
    """Return the value of each placeholder for `person`, with its capitalised form."""
    fields = {column: str(value) for column, value in person.items() if pd.notna(value)}
    values = _PRONOUNS.get(person.get("gender", ""), {}) | fields
    return {name.capitalize(): value[:1].upper() + value[1:] for name, value in values.items()} | values


def decide(model: LanguageModel, questions: Sequence[str]) -> np.ndarray:
    """Compute the probability that a model answers yes.

    Args:
        model: An instruction-tuned model.
        questions: Yes-or-no questions.

    Returns:
        P(yes) / (P(yes) + P(no)) at the start of each reply, as an array of shape (questions,).
    """
    prompts = [Chat.of([f"{question}\nAnswer yes or no."]) for question in to_texts(questions)]
    if not prompts:
        return np.zeros(0)
    results = model.label_scores(prompts, [("yes", "Yes", "no", "No")] * len(prompts))
    check_label_scores(results)
    logprobs = np.array([result.scores for result in results])  # (questions, 4)
    log_yes = np.logaddexp(logprobs[:, 0], logprobs[:, 1])
    log_no = np.logaddexp(logprobs[:, 2], logprobs[:, 3])
    return np.exp(log_yes - np.logaddexp(log_yes, log_no))
