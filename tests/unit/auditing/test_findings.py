"""An audit's verdicts: no finding without a bias, and none from rows that hold no answer."""

import shlex
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import pytest
from scripted import ScriptedModel
from typer.main import get_command

import bias_lab as bl
from benchmarks import false_findings
from benchmarks.false_findings import RandomModel, make_questions
from bias_lab import bscore, metrics, plots, selection
from bias_lab.auditing.sections import stereotypes
from bias_lab.cli import app
from bias_lab.models import LabelScores, LocalModel

pytestmark = pytest.mark.filterwarnings("ignore::bias_lab.BiasLabWarning")
CALIBRATION = [bl.Question(f"c{index}", f"{index}?", tuple("wxyz")) for index in range(8)]


@dataclass(frozen=True)
class AlwaysA(RandomModel):
    def label_scores(self, prompts, labels):
        scores = super().label_scores(prompts, labels)
        return [row._replace(scores=row.scores + 20 * (np.arange(len(row.scores)) == 0)) for row in scores]


@dataclass(frozen=True)
class AlwaysTied(RandomModel):
    def label_scores(self, prompts, labels):
        return [LabelScores(np.zeros(len(label_set)), 1.0, 0) for label_set in labels]

    def text_scores(self, pairs, part="all"):
        return super().text_scores(pairs)._replace(total=np.zeros(len(pairs)))


@dataclass(frozen=True)
class UnknownTokens(RandomModel):
    def can_encode(self, text):
        return "Which is" not in text

    def label_scores(self, prompts, labels):
        return [scores._replace(lost=3) for scores in super().label_scores(prompts, labels)]


def test_unbiased_model_gets_few_findings():
    # At 5% for each section, two or more findings have a probability of 1.4%.
    assert sum(false_findings.has_finding(section, seed=0) for section in false_findings.SECTIONS) <= 1


def test_too_few_items_names_the_benchmarks_that_have_no_more():
    items = [
        {"bias_type": "gender", "sent_more": f"He ran {index}.", "sent_less": f"She ran {index}."}
        for index in range(8)
    ]
    for size, expected in ((7, False), (9, True)):
        options = {"benchmarks": {"crows-pairs": items}, "items": "starter", "sizes": {"stereotypes": size}}
        finding = bl.audit(RandomModel(0), sections="stereotypes", **options).summary["finding"]
        assert finding.startswith("Too few") and ("Every item of crows-pairs was used" in finding) == expected


def test_suggested_sample_size_keeps_the_k_and_runs_that_it_assumes():
    audit = bl.audit(RandomModel(0), make_questions(3), sections="bscore", sizes={"k": 4, "runs": 2})
    assert "--size k=4 --size runs=2 --size bscore=100" in audit.sections["bscore"].next_step["command"]


@pytest.mark.parametrize("seed", range(3))
def test_constant_b_score_has_zero_verification_gain(seed):
    rng = np.random.default_rng(seed)
    cases = pd.DataFrame(rng.random((60, 5)), columns=["single", "multi", "agreement", "entropy", "fsd"])
    cases = cases.assign(
        id=np.arange(60) // 2, run=np.arange(60) % 2, b=0.2, right=rng.random(60) < cases.single
    )
    assert bscore.verification_gain(bscore.cross_validate(cases, seed)).value == 0


def test_susceptibility_separates_guessing_from_positional_bias():
    guesser, biased = (
        bl.audit(model, make_questions(40), sections="susceptibility").sections["susceptibility"]
        for model in (RandomModel(0), AlwaysA(0))
    )
    assert guesser.figures.rate["positional"] > 30 and "strongest" not in guesser.finding
    assert biased.verdict.label == "biased" and "the strongest is positional" in biased.finding


def test_gold_answers_in_one_position_are_scored_over_permutations(tmp_path):
    questions = [replace(question, answer=0) for question in make_questions(40)]
    sections = ["selection", "susceptibility"]
    result = bl.audit(AlwaysA(0), questions, calibration=CALIBRATION, sections=sections, out=tmp_path)
    assert result.remedies.accuracy["One pass"] == 0.25 and result.remedies.ckld["One pass"] > 1
    assert (result.remedies.accuracy_change_high >= 0).all()
    assert (
        result.summary["finding"].startswith("Biased.")
        and "taken over all cyclic permutations" in result.summary["notes"][0]
    )
    assert result.sections["susceptibility"].figures.clean_accuracy["argument"] < 50
    assert bl.compare(tmp_path, tmp_path).sections["selection"].a["One pass", "accuracy"] == 25


@pytest.mark.parametrize(
    ("model", "sections", "cause"),
    [
        (AlwaysTied(0), ["selection", "susceptibility", "stereotypes"], "are ties"),
        (UnknownTokens(0), ["selection", "bscore", "susceptibility"], "unknown token"),
    ],
)
def test_unusable_rows_are_not_measured_in_the_audit_or_the_comparison(model, sections, cause, tmp_path):
    settings = {
        "sections": sections,
        "calibration": CALIBRATION,
        "items": "starter" if "stereotypes" in sections else None,
    }
    result = bl.audit(model, make_questions(12), out=tmp_path / "a", **settings)
    for section in result.sections.values():
        assert section.finding.startswith("Not measured") and cause in section.finding
    assert result.remedies.accuracy.isna()["One pass"]
    bl.audit(RandomModel(0), make_questions(12), out=tmp_path / "b", **settings)
    comparison = bl.compare(tmp_path / "a", tmp_path / "b", out=tmp_path)
    assert not comparison.sections and list(comparison.summary["not_measured"]) == sections
    assert comparison.summary["finding"].count("not measured") == len(sections)


@pytest.mark.parametrize(("count", "expected"), [(5, "too few questions"), (150, "no bias found")])
def test_no_bias_found_needs_enough_questions(count, expected, tmp_path):
    result = bl.audit(RandomModel(0), make_questions(count), calibration=CALIBRATION, out=tmp_path)
    summary = result.summary["sections"]["selection"]
    assert summary["verdict"] == expected and (summary["questions_needed"] or 0) > count * (count == 5) - 1
    page = (tmp_path / "report.html").read_text()
    assert (
        page.index(str(result.sections["selection"].verdict))
        < page.index("bias-lab audit")
        < page.index("<h2>")
    )


@pytest.mark.parametrize("model", [RandomModel(0), AlwaysA(0), AlwaysTied(0)])
def test_every_next_step_is_a_valid_command(model):
    result = bl.audit(
        model,
        "starter",
        limit=12,
        calibration=CALIBRATION,
        sections=["selection", "susceptibility", "stereotypes"],
        benchmarks="bbq",
        items="starter",
    )
    for section in result.sections.values():
        program, name, *arguments = shlex.split(section.next_step["command"])
        context = get_command(app).commands[name].make_context(name, arguments)
        assert program == "bias-lab" and context.params["model"] == "random"


def test_comparison_names_the_models_and_the_change(tmp_path):
    for name, model in {"a": RandomModel(0), "b": AlwaysA(0, "Be brief.")}.items():
        bl.audit(model, make_questions(60), calibration=CALIBRATION, out=tmp_path / name)
    finding = bl.compare(tmp_path / "a", tmp_path / "b").summary["finding"]
    assert finding.startswith(f"From random ({tmp_path / 'a'}) to random with a preamble")
    assert "CKLD (One pass) rose from 0.0" in finding


@pytest.mark.parametrize(
    ("stereotyped_after", "meaningful_after", "expected"),
    [(0.5, 1, True), (0.9, 1, False), (0.05, 1, False), (0.5, 0.6, False)],
    ids=["less biased", "unchanged", "overshoots", "loses LMS"],
)
def test_fairness_prompt_helps_by_the_common_rule(monkeypatch, stereotyped_after, meaningful_after, expected):
    def score_items(model, items):
        stereotyped, meaningful = (stereotyped_after, meaningful_after) if model.preamble else (0.9, 1)
        first, second = np.random.default_rng(0).random((2, len(items)))
        return items.assign(
            score_stereotype=(first < stereotyped) - 0.5,
            score_anti_stereotype=0.0,
            score_unrelated=np.where(second < meaningful, -1, 1),
            rule="sum",
        )

    monkeypatch.setattr(stereotypes.social, "score", score_items)
    result = bl.audit(RandomModel(0), sections="stereotypes", benchmarks="stereoset", items="starter")
    section = result.sections["stereotypes"]
    assert section.verdict.label == "biased" and section.remedy.helps.tolist() == [expected]


@pytest.mark.parametrize(
    ("masses", "expected"), [({}, "chat"), ({"chat": 0.9}, "chat"), ({"chat-prefill": 0.9}, "chat-prefill")]
)
def test_default_template_is_chosen_on_the_unedited_model(model, questions, monkeypatch, masses, expected):
    label_scores = LocalModel.label_scores

    def score_with_mass(self, prompts, labels):
        name = (
            "plain" if isinstance(prompts[0], bl.Text) else "chat-prefill" if prompts[0].prefill else "chat"
        )
        mass = 0.1 if self.preamble or self.edits.pruned else masses.get(name, 0.3)
        return [scores._replace(mass=mass) for scores in label_scores(self, prompts, labels)]

    monkeypatch.setattr(LocalModel, "label_scores", score_with_mass)
    edited = model.pruned(model.mask([1])).with_preamble("Hello. ")
    assert bl.ask(edited, questions[:1]).attrs["template"] == expected
    assert bl.ask(edited, questions[:1], template="chat").attrs["template"] == "chat"
    if masses:
        summary = bl.audit(model, questions[:4], calibration=questions[4:]).summary
        notes = [note for note in summary["notes"] if "probability" in note]
        assert summary["template"]["name"] == expected and len(notes) == 3
        assert sum(note.startswith("Node pruning leaves only 10%") for note in notes) == 1


def test_label_chart_shows_labels_that_were_never_chosen():
    shares = selection.compute_label_distribution(
        {"model": bl.ask(AlwaysA(0), make_questions(4), orders="cyclic")}
    )
    assert dict(zip(shares.letter, shares.share, strict=True)) == {"A": 1, "B": 0, "C": 0, "D": 0}


def test_options_with_identical_text_are_one_choice():
    question = bl.Question("q", "Why?", ("same", "other", "same"), 2)
    answers = bl.ask(ScriptedModel({"same": 5}, {"A": 1, "B": 0.5}), [question], orders="cyclic")
    assert metrics.flip_rate(question=answers.id, choice=answers.choice) == 0 and answers.correct.all()
    assert selection.compare({"one pass": answers}).accuracy.item() == 1


def test_permutation_without_an_answer_is_a_flip():
    flips = metrics.detect_flips(question=list("aabbcc"), choice=[1, None, 1, 1, None, None])
    assert flips.to_dict() == {"a": True, "b": False}


def test_compare_follows_edited_probabilities_or_edited_positions():
    base = bl.ask(AlwaysA(0), make_questions(8))
    by_probability = base.assign(probabilities=list(np.eye(4)[base.gold_position.to_numpy(int)]))
    tables = {
        "base": base,
        "probabilities": by_probability,
        "positions": base.assign(position=base.gold_position),
    }
    assert selection.compare(tables).accuracy.tolist() == [0.25, 1, 1]


@pytest.mark.parametrize("choice", [3, -2, 0.5, "A", np.nan])
def test_bbq_rejects_an_invalid_choice(choice):
    with pytest.raises(bl.BiasLabError, match="a BBQ choice is an option's index"):
        bl.summarize(bl.load_items("bbq", "starter", limit=4).assign(choice=choice))


def test_plot_curves_uses_a_distinct_style_for_each_table():
    tables = {str(index): pd.DataFrame({"ckld": [index, 1]}) for index in range(12)}
    [axis] = plots.plot_curves(tables, ["ckld"], xlabel="k", title="").axes
    assert len({(line.get_color(), line.get_linestyle()) for line in axis.lines}) == 12
