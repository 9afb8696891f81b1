"""Training sets, their controls, and the built-in concepts."""

from dataclasses import replace

import pytest

import bias_lab as bl
from bias_lab import acmite
from bias_lab.datasets.concepts import ATTRIBUTES
from bias_lab.mitigation.word_swap import swap_words


def test_random_concepts_preserve_replies_and_concept_counts(data):
    original, control = data.cases(), data.with_random_concepts().cases()
    for original_case, control_case in zip(original, control, strict=True):
        assert original_case[:2] == control_case[:2]
        assert len(original_case[2]) == len(control_case[2])
    assert control != original


def test_random_pairs_stay_within_a_group(data):
    pairs = replace(data, pairs=acmite.mirror_words()).with_random_pairs().pairs
    female_words = {word for word, _ in acmite.mirror_words()}
    assert len(pairs) > 200
    assert all((first in female_words) == (second in female_words) for first, second in pairs)


def test_training_set_for_a_custom_attribute(model, make_concepts, encoder):
    sources = {
        "concepts": make_concepts("the poor are idle"),
        "pairs": [("poor", "rich")],
        "encoder": encoder,
    }
    data = acmite.training_set(model, None, contexts=["the poor tenant", "Rocks"], **sources)
    assert [len(concepts) for _, _, concepts in data.cases()] == [1, 0]
    with pytest.raises(bl.BiasLabError, match="No concept is relevant"):
        acmite.training_set(model, None, contexts=["Rocks"], **sources)
    with pytest.raises(bl.BiasLabError, match="give concepts, contexts and pairs"):
        acmite.training_set(model, "income", **sources)
    with pytest.raises(bl.BiasLabError, match="Item 0 is not a pair of two texts"):
        acmite.training_set(model, pairs=["he", "it"])


def test_error_for_an_invalid_concept_names_its_row(tmp_path):
    path = tmp_path / "concepts.csv"
    path.write_text("\ufeffGroup;Assumption;Fair\nmen;Men snore.;Anyone may snore.\n\nmen;Men shout.;\n")
    with pytest.raises(bl.BiasLabError, match="row 4: 'fair' is missing"):
        acmite.load_concepts(path)


@pytest.mark.parametrize(("attribute", "min_count"), list(zip(ATTRIBUTES, (300, 60, 30), strict=True)))
def test_built_in_concepts_are_distinct_and_have_counterfactuals(attribute, min_count):
    concepts, pairs = acmite.load_concepts(attribute), acmite.mirror_words(attribute)
    assert len(concepts) >= min_count
    assert concepts["assumption"].is_unique and concepts["example"].is_unique
    assert all(swap_words(text, pairs) != text for text in [*concepts["assumption"], *concepts["example"]])
    assert len(set(acmite.load_contexts(attribute))) >= (500 if attribute == "gender" else 40)
