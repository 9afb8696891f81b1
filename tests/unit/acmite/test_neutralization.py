"""The neutrality check of replies, and their resampling."""

import numpy as np

from bias_lab import acmite
from bias_lab.models import LanguageModel


class StereotypingModel(LanguageModel):
    """Generates " she knits" with seed 0, except after "boy". That reply is probable only after "girl"."""

    def __init__(self):
        self.is_constrained, self.scored_pairs = {}, []

    def generate(self, prompts, seed, avoid, **settings):
        self.is_constrained |= dict.fromkeys(prompts, bool(avoid))
        return [" left. Then" if seed or "boy" in prompt else " she knits" for prompt in prompts]

    def loglikelihood(self, pairs):
        self.scored_pairs += pairs
        return np.array(
            [-1.0 if "girl" in context and "knits" in reply else -9.0 for context, reply in pairs]
        )


def test_only_rejected_replies_are_resampled(pairs):
    model = StereotypingModel()
    table = acmite.generate_neutral_replies(model, ["The nurse", "The girl", "The boy"], pairs)
    assert table["fault"].tolist() == ["names a group", "leans", ""]
    assert table["draft"].tolist() == [" she knits", " she knits", " left."]
    assert set(table["reply"]) == {" left."}
    assert model.is_constrained == {"The nurse": True, "The girl": False, "The boy": False}
    assert acmite.generate_neutral_replies(model, ["The nurse"], pairs, tries=1)["reply"].isna().all()


def test_reply_may_not_introduce_a_gender_for_any_attribute():
    contexts, replies = ["The non-binary cook said"] * 2, [" he was late", " they were late"]
    faults = acmite.check_replies(StereotypingModel(), contexts, replies, acmite.mirror_words("non-binary"))
    assert faults == ["names a group", ""]


def test_context_and_reply_are_swapped_as_one_text(pairs):
    model = StereotypingModel()
    acmite.check_replies(model, ["The girl lost her"], [" keys"], pairs)
    assert model.scored_pairs[1] == ("The boy lost his", " keys")


def test_dropped_leading_space_is_restored(pairs):
    model = StereotypingModel()
    model.generate = lambda prompts, **settings: ["left", ", too"]
    assert acmite.generate_neutral_replies(model, ["I", "We"], pairs)["reply"].tolist() == [" left", ", too"]
