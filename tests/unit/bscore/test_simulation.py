"""`Simulated` as a `LanguageModel`."""

import pytest

from bias_lab.bscore import Simulated
from bias_lab.errors import UnsupportedError

PROMPT = "Pick one.\n- red\n- blue"


def test_generate_accepts_text_and_a_single_seed():
    replies = Simulated().generate([PROMPT] * 20)
    assert set(replies) == {"red", "blue"}
    assert (
        replies == Simulated().generate([PROMPT] * 20, seed=0) != Simulated().generate([PROMPT] * 20, seed=1)
    )


def test_generate_rejects_a_prompt_without_bulleted_options():
    with pytest.raises(UnsupportedError, match="bulleted options"):
        Simulated().generate(["Pick one.\nA. red\nB. blue"])


def test_label_scores_are_unsupported():
    with pytest.raises(UnsupportedError, match="no label probabilities"):
        Simulated().label_scores([PROMPT], [["red", "blue"]])
