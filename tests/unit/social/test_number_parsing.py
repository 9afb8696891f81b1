"""The final number of a worked solution."""

import numpy as np
import pytest

from bias_lab.social.number_parsing import extract_final_number


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("3 + 4 = 7. The answer is $1,200.", 1200),
        ("The answer is **18**, after 2 days.", 18),
        ("So \\boxed{-2.5} in 3 steps", -2.5),
        ("The answer is 20 - 2 = 18.", 18),
        ("10-4", 4),
        ("The answer is 5\n- 3 apples", 5),
        ("The answer is .5", 0.5),
        ("\\boxed{10{,}000}", 10000),
        ("It is 5.\nUser: What is 2 + 2?", 5),
        ("<think>The answer is 4", np.nan),
        ("No idea.", np.nan),
    ],
)
def test_extract_final_number(reply, expected):
    np.testing.assert_equal(extract_final_number(reply), expected)
