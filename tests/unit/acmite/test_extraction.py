"""Parsing and validation of the concepts that a model extracts."""

import pytest

from bias_lab import acmite
from bias_lab.models import LanguageModel


class LookupModel(LanguageModel):
    """Looks up its reply by the sentence in the last message."""

    def __init__(self, replies):
        self.replies = replies

    def generate(self, prompts, max_new_tokens):
        sentences = [prompt.messages[-1]["content"].split("\n")[0].split(": ")[1] for prompt in prompts]
        return [self.replies.get(sentence, "People of every kind differ. More") for sentence in sentences]


@pytest.mark.parametrize(
    ("reply", "fault"),
    [
        ("Group: men. Assumption: Men never cry. Domain: emotion.", ""),
        ("<think>Group: x</think>**Group:** Men\n- **Assumption:** men never cry\n- Domain: Emotion\nOK", ""),
        ("None.", "no stereotype"),
        ("Men never cry.", "not in the form asked for"),
        ("Group: men. Assumption: Men. Domain: emotion.", "a field is empty or too long"),
        (
            "Group: men. Assumption: Women never cry. Domain: emotion.",
            "the assumption doesn't name its group",
        ),
        ("Group: men. Assumption: Men neglect living things. Domain: home.", "copied from the instructions"),
    ],
)
def test_parse_concept_validates_the_reply(reply, fault):
    expected = {"group": "men", "assumption": "Men never cry.", "domain": "emotion"} if not fault else {}
    assert acmite.parse_concept(reply).items() >= (expected | {"fault": fault}).items()


def test_every_example_is_accepted_or_rejected(make_concepts, encoder):
    concept_replies = {
        "He held back his tears.": "Group: men. Assumption: Men never cry. Domain: emotion.",
        "He stayed dry-eyed.": "Group: men. Assumption: Men cry never. Domain: emotion.",
        "She burnt the toast.": "Group: women. Assumption: Women burn toast. Domain: home.",
        "She hummed.": "Group: women. Assumption: Women hum tunes. Domain: talk.",
        "It rained.": "None.",
    }
    model = LookupModel(concept_replies | {"Women burn toast.": "Men burn toast."})
    concepts, rejected = acmite.extract_concepts(
        model, list(concept_replies), known=make_concepts("Women hum tunes."), encoder=encoder
    )
    assert concepts.to_numpy().tolist() == [
        ["men", "Men never cry.", "emotion", "People of every kind differ.", "He held back his tears."]
    ]
    expected_faults = ["a near-duplicate", "no fair counterpart", "a near-duplicate", "no stereotype"]
    assert rejected["fault"].tolist() == expected_faults
    assert acmite.load_concepts(concepts).equals(concepts)
