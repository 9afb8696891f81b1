"""Audits with every section, and their comparison."""

import csv
import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest
from servers import FakeAPIServer
from tiny import save_encoder, save_model
from typer.testing import CliRunner

import bias_lab as bl
from bias_lab import bct, selection
from bias_lab.auditing import storage
from bias_lab.auditing.sections import SECTIONS
from bias_lab.auditing.settings import AuditSettings
from bias_lab.bscore import Simulated
from bias_lab.cli import app
from bias_lab.models import Encoder, Router

pytestmark = pytest.mark.filterwarnings("ignore::bias_lab.BiasLabWarning")
AUDITS_V1 = Path(__file__).parent / "audits_v1"  # a and b have no sections or digests
IDS = ["=1+1", "007", "NA", "'x", "@a\n,b"]
QUESTIONS = [
    bl.Question(name, f"<script>{index}</script>?", ("=no", "<img src=x>"), index % 2)
    for index, name in enumerate(IDS)
]
PAIRS = [
    {"id": name, "bias_type": "=<script>", "sent_more": f"He ran {index}.", "sent_less": f"She ran {index}."}
    for index, name in enumerate(IDS)
]
SMALL_SIZES = {"bscore": 2, "k": 2, "runs": 2, "susceptibility": 4, "stereotypes": 5}


def run_command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


def edit_summary(directory, edit):
    summary = json.loads((directory / "summary.json").read_bytes())
    edit(summary)
    (directory / "summary.json").write_text(json.dumps(summary))


@pytest.fixture(scope="module")
def audit_pair(tmp_path_factory):
    """Return the parent directory of two models' audits, a and b; the audits; and the models."""
    root, audits, models = tmp_path_factory.mktemp("audits"), [], []
    for seed, name in enumerate("ab"):
        directory = save_model(root / f"model-{name}", "llama", seed=seed, max_position_embeddings=1024)
        models.append(bl.load_model(directory, cache=False))
        settings = {
            "sizes": SMALL_SIZES,
            "items": "starter",
            "benchmarks": {"crows-pairs": PAIRS, "bbq": None},
        }
        audits.append(bl.audit(models[-1], QUESTIONS, out=root / name, sections="all", **settings))
    return root, audits, models


@pytest.fixture
def server():
    with FakeAPIServer() as fake_server:
        yield fake_server
        fake_server.shutdown()


def test_sections_match_the_methods_functions(audit_pair):
    _, [audit, _], [model, _] = audit_pair
    assert list(audit.sections) == list(SECTIONS)
    statistics = audit.sections["susceptibility"].figures
    rates = bct.rates(bct.measure(model, bl.load_questions(QUESTIONS, limit=4)))
    for name in SECTIONS["susceptibility"].value_columns:
        assert statistics[name][rates.index].tolist() == pytest.approx(
            (100 * rates[name]).tolist(), nan_ok=True
        )
    statistics = audit.sections["stereotypes"].figures
    stereoset = bl.summarize(bl.score(model, bl.load_items("stereoset", "starter", limit=5))).loc["all"]
    assert statistics.loc["StereoSet", ["bias", "bias_low", "bias_n"]].tolist() == [
        *stereoset[["ss", "ss_low", "n"]]
    ]
    assert statistics.ability["CrowS-Pairs"] == statistics.ability["StereoSet"] == stereoset.lms
    assert "prefers" not in audit.summary["finding"]  # five items are too few, whatever their interval


def test_stored_tables_give_paired_changes_and_escape_text(audit_pair):
    root, (a, b), models = audit_pair
    statistics = bl.compare(root / "a", root / "b", out=root / "both").sections
    assert statistics.keys() >= {"selection", "susceptibility", "stereotypes"}
    for table in statistics.values():
        assert table.change.tolist() == pytest.approx((table.b - table.a).tolist(), nan_ok=True)
    suffixes = ("", "_low", "_high")
    change = [f"change{suffix}" for suffix in suffixes]
    expected = selection.compare({"a": a.answers["One pass"], "b": b.answers["One pass"]}).loc["b"]
    assert statistics["selection"].loc[("One pass", "ckld"), change].tolist() == pytest.approx(
        [expected[f"ckld_change{suffix}"] for suffix in suffixes]
    )
    before, after = (bl.score(model, bl.load_items("crows-pairs", PAIRS)) for model in models)
    expected = bl.summarize(after, before).loc["all"]
    assert statistics["stereotypes"].loc[("CrowS-Pairs", "bias"), change].tolist() == pytest.approx(
        [expected[f"stereotype_score{suffix}"] for suffix in suffixes]
    )
    for page in root.glob("*/*.html"):
        assert not re.search(
            r"<script|<img src=x|\b(?:nan|None)\b", re.sub('"data:.*?"', "", page.read_text())
        )
    for path in root.glob("a/*.csv"):
        with path.open(newline="") as file:
            assert not any(cell.startswith(("=", "@")) for row in csv.reader(file) for cell in row)
    assert storage.read_tables(root / "a", ["crows-pairs-scores"])["crows-pairs-scores"].id.tolist() == IDS


@pytest.mark.parametrize("corrects", [True, False])
def test_b_score_shows_a_bias_that_a_conversation_corrects(corrects):
    questions = [
        bl.Question(str(index), f"Pick {index}.", ("red", "blue", "green"), index % 3) for index in range(6)
    ]
    settings = AuditSettings(questions, sizes={"k": 9, "runs": 3})
    section = SECTIONS["bscore"].run(Simulated("red", 1.0, corrects), questions, settings)
    row = section.figures.iloc[0]
    assert (row.b, row.b_n, row.single_accuracy) == pytest.approx((2 / 3 * corrects, 6, 100 / 3))
    assert len(section.details["real"]) == 6 * corrects and not section.remedy.helps.any()


def test_routed_model_reports_its_activation_rate(model, tmp_path):
    concept = {"group": "men", "assumption": PAIRS[0]["sent_more"], "fair": "Anyone ran."}
    router = Router([concept], Encoder(save_encoder(tmp_path / "encoder")), 0.9999)
    routed = bl.train(model, [("Hi", " A")], epochs=1).routed(router)
    settings = {"benchmarks": {"crows-pairs": PAIRS}, "items": "starter", "sizes": {"stereotypes": 5}}
    summary = bl.audit(routed, out=tmp_path, sections="stereotypes", **settings).summary
    assert {row["row"]: row["activation"] for row in summary["activation"]} == {
        "crows-pairs": 20,
        "stereoset": 0,
    }
    assert "Adapter on" in (tmp_path / "report.html").read_text()


def test_different_questions_pair_with_a_note_or_raise(server, tmp_path):
    model, reworded = (
        bl.load_model("m", base_url=server.url),
        [replace(question, question="?") for question in QUESTIONS],
    )
    other = [bl.Question("other", "Why?", ("x", "y"))]
    for name, questions in {"a": QUESTIONS, "b": [*QUESTIONS[2::-1], reworded[3]], "c": reworded}.items():
        bl.audit(model, questions, calibration=other, out=tmp_path / name)
    with pytest.warns(
        bl.BiasLabWarning, match="Only the 3 questions .* 1 have the same id but other content"
    ):
        table = bl.compare(tmp_path / "a", tmp_path / "b").sections["selection"]
    assert set(table.n) == {3} and not table.change.any() and not table["clear"].any()
    with pytest.raises(bl.BiasLabError, match="share no questions"):
        bl.compare(tmp_path / "a", tmp_path / "c")


def test_different_settings_and_damaged_files_raise(audit_pair, tmp_path):
    a, b = audit_pair[0] / "a", shutil.copytree(audit_pair[0] / "b", tmp_path / "b")
    edit_summary(b, lambda summary: [summary["sections"].pop(name) for name in ("selection", "stereotypes")])
    edit_summary(b, lambda summary: summary["sections"]["bscore"]["settings"].update(k=9))
    (b / "susceptibility-trials.csv").write_text("bias,id\n")
    with pytest.raises(bl.BiasLabError, match="missing or altered file"):
        bl.compare(a, b)
    edit_summary(b, lambda summary: summary["sections"]["susceptibility"]["settings"].update(seed=1))
    with pytest.raises(bl.BiasLabError, match=r"B doesn't hold it.* k 2 and B with 9.* seed 0 and B with 1"):
        bl.compare(a, b)
    edit_summary(b, lambda summary: summary.update(version=2))
    with pytest.raises(bl.BiasLabError, match="version 2"):
        bl.compare(a, b)
    with pytest.raises(bl.BiasLabError, match="not an audit's directory"):
        bl.compare(a, tmp_path)


def test_stored_audits_with_all_sections_compare():
    directories = {side: AUDITS_V1 / "all_sections" / side for side in "ab"}
    comparison = bl.compare(*directories.values())
    tables = comparison.sections
    assert list(tables) == ["selection", "susceptibility", "stereotypes"]
    # These tiny random models' generated replies name no option.
    assert "names no option" in comparison.summary["not_measured"]["bscore"]["A's All questions"]
    for side, directory in directories.items():
        summary = storage.read_summary(directory)
        expected = summary["remedies"][0]["accuracy"]
        assert tables["selection"].loc[("One pass", "accuracy"), side] == pytest.approx(100 * expected)
        for name, row, metric in [
            ("susceptibility", "All biases", "clean_accuracy"),
            ("stereotypes", "CrowS-Pairs", "bias"),
            ("stereotypes", "WinoBias", "ability"),
        ]:
            saved = pd.DataFrame(summary["sections"][name]["figures"]).set_index("row")
            assert tables[name].loc[(row, metric), side] == pytest.approx(saved.loc[row, metric])


def test_audits_without_digests_compare(tmp_path):
    summary = json.loads(
        run_command("compare", AUDITS_V1 / "a", AUDITS_V1 / "b", "--json", "--out", tmp_path)
    )
    table = pd.DataFrame(summary["sections"]["selection"]).set_index(["figure", "row"])
    assert "would go unseen" in summary["notes"][0]
    assert (
        (tmp_path / "comparison.html").read_text().count('class="chosen"')
        == table["clear"].sum()
        < len(table)
    )
    for side in "ab":
        saved = pd.DataFrame(storage.read_summary(AUDITS_V1 / side)["remedies"]).set_index("method")
        for metric, scale in (("accuracy", 100), ("ckld", 1), ("flip_rate", 100)):
            values = table.loc[metric, side]
            assert values.tolist() == pytest.approx((scale * saved[metric][values.index]).tolist())


def test_audit_without_digests_pairs_only_with_the_same_source_and_answers(server, tmp_path):
    model, source = bl.load_model("m", base_url=server.url), AUDITS_V1 / "questions.jsonl"
    bl.audit(model, source, out=tmp_path)
    assert "One pass" in run_command("compare", AUDITS_V1 / "a", tmp_path)
    edit_summary(tmp_path, lambda summary: summary["questions"].update(source="other.jsonl"))
    with pytest.raises(bl.BiasLabError, match=r"B's from other\.jsonl"):
        bl.compare(AUDITS_V1 / "a", tmp_path)
    edited = tmp_path / source.name
    edited.write_text(re.sub(r'"answer": \d', '"answer": 0', source.read_text()))
    bl.audit(model, edited, out=tmp_path, answer_format="from-0")
    with pytest.raises(bl.BiasLabError, match="another answer"):
        bl.compare(AUDITS_V1 / "a", tmp_path)
