"""Simulations of models without a bias, which must seldom get a finding."""

import pytest
import scipy.stats

from benchmarks import false_findings
from benchmarks.false_findings import make_questions
from bias_lab import bscore


@pytest.mark.parametrize("section", false_findings.SECTIONS)
def test_false_finding_rate_is_consistent_with_five_per_cent(section):
    audit_count = 12
    finding_count = sum(false_findings.has_finding(section, seed) for seed in range(audit_count))
    assert finding_count <= scipy.stats.binom.ppf(0.97, audit_count, 0.05)


def test_unbiased_sampler_has_no_significant_b_score_among_many_questions():
    replies = bscore.collect(bscore.Simulated(), make_questions(80), k=6, runs=3)
    diagnosis = bscore.diagnose(replies)
    assert (diagnosis.p_noise <= 0.05).any() and (diagnosis.verdict != "real").all()


def test_large_b_score_stays_significant_among_many_questions():
    replies = bscore.collect(bscore.Simulated("red", 1.0, corrects=True), make_questions(60), k=12, runs=3)
    assert (bscore.diagnose(replies).verdict == "real").all()
