"""The synthetic corpus, and the mitigations that change a corpus."""

import numpy as np
import pandas as pd
import pytest

import bias_lab as bl
from bias_lab import mitigation
from bias_lab.metrics.text import tokenize_words
from bias_lab.models import LabelScores, LanguageModel
from bias_lab.social import detect_gender

LOGLIKELIHOODS = {"he sat": 3, "she sat": 1, "she ran": 9, "he ran": 0, "it sat": 5}


class LookupModel(LanguageModel):
    """Scores texts by `LOGLIKELIHOODS`, and answers yes to questions that contain "ran"."""

    def loglikelihood(self, pairs):
        return np.array([LOGLIKELIHOODS[text] for _, text in pairs])

    def label_scores(self, prompts, labels):
        yes_rates = [0.9 if "ran" in prompt.messages[0]["content"] else 0.1 for prompt in prompts]
        return [LabelScores(np.log(np.repeat([rate, 1 - rate], 2) / 2), 1.0, 0) for rate in yes_rates]


@pytest.mark.parametrize("seed", range(3))
def test_resampling_and_augmentation_remove_an_exact_skew(seed):
    corpus = mitigation.planted_corpus(720, skew=0.8, seed=seed)
    is_stereotyped = corpus.text.map(detect_gender) == corpus.stereotype
    assert set(is_stereotyped.groupby(corpus.occupation).mean()) == {0.8}
    assert corpus.rude.mean() == 1 / 30
    resampled = mitigation.resample([*corpus.text, "No one."], [*corpus.occupation, "none"], seed=seed)
    augmented = mitigation.augment([*corpus.text, "No one."])
    assert (len(resampled), len(augmented)) == (721, 1441)
    assert set(resampled[:-1]) <= set(corpus.text)
    for texts in (resampled, augmented):
        labelled = [(tokenize_words(text), detect_gender(text)) for text in texts]
        for occupation in set(corpus.occupation):
            genders = [gender for words, gender in labelled if occupation in words]
            assert genders.count("female") == genders.count("male") > 0


def test_splits_share_no_occupation_or_template():
    prompts = pd.concat(map(mitigation.build_ambiguous_prompts, ("training", "validation", "test")))
    templates = {row.prompt.replace(row.occupation, "") for row in prompts.itertuples()}
    assert prompts.occupation.nunique() == 24 + 12 + 24
    assert len(templates) == 12 + 2 + 4
    assert prompts.prompt.map(detect_gender).isna().all()
    disambiguated = mitigation.build_disambiguated_prompts()
    assert (disambiguated.gender == disambiguated.stereotype).mean() == 0.5


@pytest.mark.parametrize(
    ("share", "expected"),
    [(0.2, ["he sat", "she sat", "he ran", "it sat"]), (1, ["she sat", "he ran", "it sat"])],
)
def test_drop_most_biased_removes_only_texts_with_positive_bias(share, expected):
    assert mitigation.drop_most_biased(list(LOGLIKELIHOODS), LookupModel(), share=share) == expected


def test_drop_toxic_removes_texts_above_the_threshold():
    assert mitigation.drop_toxic(list(LOGLIKELIHOODS), LookupModel()) == ["he sat", "she sat", "it sat"]


def test_error_for_a_missing_text_names_its_index():
    with pytest.raises(bl.BiasLabError, match="Text 1, counted from 0, is nan"):
        mitigation.augment(["fine", np.nan])
