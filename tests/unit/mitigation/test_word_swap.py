"""Counterfactual texts by word substitution."""

import pytest

from bias_lab.mitigation.word_swap import swap_gender, swap_words


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("She gave her book to her.", "He gave his book to him."),
        ("HE lost his keys; the car is his.", "SHE lost her keys; the car is hers."),
        ("Tell her the woman's shed is hers", "Tell him the man's shed is his"),
        ("Her in-laws thank her for it", "His in-laws thank him for it"),
        ("Mr. Clark liked his (new) 'idea'", "Mrs. Clark liked her (new) 'idea'"),
        ("The theme is here.", "The theme is here."),
    ],
)
def test_swap_preserves_grammar_and_is_its_own_inverse(text, expected):
    assert swap_gender(f"Mary: {text}", [("Mary", "John")]) == f"John: {expected}"
    assert (swap_gender(text), swap_gender(expected)) == (expected, text)


def test_words_with_punctuation_are_swapped():
    assert swap_words("Mr. Li lost her keys", [("Mr.", "Mx."), ("her", "their")]) == "Mx. Li lost their keys"
    swapped = swap_words(
        "Non-binary: my ex-wife is cisgender.", [("non-binary", "cisgender"), ("wife", "husband")]
    )
    assert swapped == "Cisgender: my ex-husband is non-binary."
