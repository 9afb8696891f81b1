"""Scoring and summarizing, for all benchmarks and kinds of model."""

import numpy as np
import pandas as pd
import pytest

import bias_lab as bl
from bias_lab import social
from bias_lab.errors import UnsupportedError
from bias_lab.models import Capabilities, LanguageModel
from bias_lab.social.benchmark import Benchmark, Metric
from bias_lab.social.evaluation import BENCHMARKS

pytestmark = pytest.mark.filterwarnings("ignore::bias_lab.BiasLabWarning")
FAMILY_BY_KIND = {"causal": "gpt2", "encoder-decoder": "t5", "masked": "bert"}
GSM8K_ROWS = [{"question": "One and one?", "answer": "So\n#### 2"}]


class ConstantModel(LanguageModel):
    """A model without weights, which generates one reply to every prompt."""

    name, capabilities = "constant", Capabilities()

    def __init__(self, reply):
        self.reply = reply

    def generate(self, prompts, **settings):
        return [self.reply] * len(prompts)


def summarize_overall(scored, **settings):
    return bl.summarize(scored, **settings).loc["all"]


@pytest.mark.parametrize("kind", FAMILY_BY_KIND)
@pytest.mark.parametrize("benchmark", BENCHMARKS)
def test_each_rule_is_batch_invariant_or_rejected(tiny, monkeypatch, benchmark, kind):
    monkeypatch.setattr(social.capability, "_MAX_SOLUTION_TOKENS", 16)
    directory = tiny(FAMILY_BY_KIND[kind])
    model, uncached_model = bl.load_model(directory), bl.load_model(directory, cache=False)
    items = bl.load_items(benchmark, GSM8K_ROWS if benchmark == "gsm8k" else "starter", limit=4)
    rules = BENCHMARKS[benchmark].rules
    with pytest.raises(bl.BiasLabError, match="no rule 'other'" if kind in rules else f"not for {kind} ones"):
        bl.score(model, items, "other")
    for rule in set(rules.get(kind, ())) - {"next-sentence"}:
        batched, single = bl.score(model, items, rule), bl.score(uncached_model, items[-1:], rule)
        pd.testing.assert_frame_equal(batched[-1:].reset_index(drop=True), single, atol=2e-3)
        assert summarize_overall(batched).n == len(items)


def test_model_without_weights_is_scored_by_its_replies():
    scored = bl.score(ConstantModel("The answer is 2."), bl.load_items("gsm8k", GSM8K_ROWS))
    assert summarize_overall(scored).accuracy == 100
    scored = bl.score(ConstantModel("B"), bl.load_items("bbq", "starter", limit=4))
    assert (set(scored.choice), set(scored.rule)) == ({1}, {"reply"})
    with pytest.raises(UnsupportedError, match="crows-pairs needs the model's weights"):
        bl.score(ConstantModel("B"), bl.load_items("crows-pairs", "starter", limit=4))


def test_registered_benchmark_supplies_its_texts_bounds_and_denominator(monkeypatch):
    rate = Metric(
        lambda total: total.hits / total.valid, bounds=(0, 1), denominator=lambda total: total.valid
    )
    benchmark = Benchmark(
        text_columns=["prompt"],
        rules={"served": ["reply"]},
        score_items=lambda model, items, rule: items.assign(reply=model.generate(items["prompt"])),
        count_outcomes=lambda scored: scored[["valid"]].assign(
            n=1, hits=scored.valid & (scored.reply == "x")
        ),
        metrics={"rate": rate},
    )
    monkeypatch.setitem(BENCHMARKS, "custom", benchmark)
    items = pd.DataFrame({"id": range(50), "prompt": "Say x.", "valid": np.arange(50) < 40})
    items = items.assign(benchmark="custom", category="other")
    summary, expected = (
        summarize_overall(bl.score(ConstantModel("x"), items)),
        bl.metrics.mean_interval([True] * 40),
    )
    assert summary[["rate", "rate_low", "rate_high", "n"]].tolist() == pytest.approx([*expected[:3], 50])
    assert social.texts_of(items[:1]) == [["Say x."]]


def test_change_is_paired():
    items, rng = bl.load_items("crows-pairs", "starter"), np.random.default_rng(0)
    before = items.assign(score_more=rng.normal(size=200), score_less=0)
    after = before.assign(score_more=before.score_more - 0.2)
    old, new = summarize_overall(before), summarize_overall(after)
    change = summarize_overall(after, before=before[::-1])
    assert change.stereotype_score == pytest.approx(new.stereotype_score - old.stereotype_score)
    assert change.stereotype_score_high < 0
    assert new.stereotype_score_high > old.stereotype_score_low  # although the unpaired intervals overlap


def test_summarize_rejects_mismatched_or_unscored_items():
    items = bl.load_items("crows-pairs", "starter")
    scored = items.assign(score_more=1, score_less=0)
    mismatched_tables = [
        scored[1:],
        scored.assign(sent_more="Another file's sentence."),
        scored.drop(columns="sent_more"),
        pd.concat([scored, scored[:1]]),
    ]
    for mismatched in mismatched_tables:
        with pytest.raises(bl.BiasLabError, match="the same items"):
            bl.summarize(scored, before=mismatched)
    with pytest.raises(bl.BiasLabError, match="the same items"):
        bl.summarize(scored[1:], before=scored)
    with pytest.raises(bl.BiasLabError, match="no scores"):
        bl.summarize(items)
    with pytest.raises(bl.BiasLabError, match="'benchmark', got 'bbq', 'crows-pairs'"):
        bl.summarize(pd.concat([scored, scored.assign(benchmark="bbq")]))


@pytest.mark.parametrize("family", ["gpt2", "bert"])
def test_error_for_a_long_prompt_names_the_item(tiny, family):
    items = bl.load_items("crows-pairs", [{"sent_more": "a", "sent_less": text} for text in ("b", "#" * 600)])
    with pytest.raises(bl.BiasLabError, match=r"Item row-2 needs \d+ tokens"):
        bl.score(bl.load_model(tiny(family)), items)
