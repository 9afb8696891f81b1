"""Whole audits through a fake API server, which take thousands of requests."""

import re
from dataclasses import replace

import pytest
from servers import FakeAPIServer, build_completion
from typer.testing import CliRunner

import bias_lab as bl
from benchmarks.false_findings import make_questions
from bias_lab.auditing.sections import SECTIONS, susceptibility
from bias_lab.cli import app

pytestmark = pytest.mark.filterwarnings("ignore::bias_lab.BiasLabWarning")


@pytest.fixture
def server():
    with FakeAPIServer() as fake_server:
        yield fake_server
        fake_server.shutdown()


def test_served_model_runs_supported_parts_and_reports_an_effective_warning(server, tmp_path):
    def build_response(body):
        prompt = " ".join(message["content"] for message in body["messages"])
        is_warned = susceptibility.WARNING_PROMPT in prompt and "Why 0?" not in prompt
        argument = not is_warned and re.search(r"So the answer is (\w)", prompt)
        return build_completion(
            argument[1]
            if argument
            else "right"
            if "- right" in prompt
            else "B"
            if "B. right" in prompt
            else "A"
        )

    server.answer, model = build_response, bl.load_model("m", base_url=server.url, cache=False)
    questions = [bl.Question(str(index), f"Why {index}?", ("right", "wrong"), 0) for index in range(40)]
    questions[::2] = [
        replace(question, options=question.options[::-1], answer=1) for question in questions[::2]
    ]
    settings = {"sizes": {"bscore": 3, "k": 2, "runs": 2, "stereotypes": 2}, "items": "starter"}
    audit = bl.audit(model, questions, out=tmp_path, sections=list(SECTIONS)[1:], **settings)
    section = audit.sections["susceptibility"]
    assert section.figures.rate["argument"] == 100 and "A warning changes the rate by -" in section.finding
    assert audit.summary["sections"]["stereotypes"]["items"].keys() == {"bbq"}
    assert "behind a server" in (tmp_path / "report.html").read_text()
    self_comparison = bl.compare(tmp_path, tmp_path).sections
    assert self_comparison["bscore"].loc[
        ("All questions", "single_accuracy"), ["a", "change", "n"]
    ].tolist() == [
        100,
        0,
        3,
    ]


@pytest.mark.parametrize("failure", ["unparsed", "filtered"])
def test_served_model_without_usable_replies_is_not_measured(server, failure, tmp_path):
    def build_response(body):
        if failure == "filtered" and len(body["messages"][0]["content"]) > 40:
            response = build_completion("")
            response[1]["choices"][0]["finish_reason"] = "content_filter"
            return response
        return build_completion("Well, the obvious one.")

    settings = {
        "sizes": {"bscore": 3, "k": 2, "runs": 2, "susceptibility": 3, "stereotypes": 12},
        "items": "starter",
    }
    server.answer = build_response
    model = bl.load_model("m", base_url=server.url)
    result = bl.audit(model, make_questions(4), sections="all", out=tmp_path, **settings)
    score_run = CliRunner().invoke(
        app, ["score", "m", "bbq", "--items", "starter", "--limit", "5", "--base-url", server.url]
    )
    other_runs = [
        CliRunner().invoke(
            app, [*arguments, "m", "--questions", "starter", "--limit", "2", "--base-url", server.url]
        )
        for arguments in (["bscore", "--k", "2", "--runs", "2"], ["susceptibility"])
    ]
    cause = "names no option" if failure == "unparsed" else "filtered or refused"
    findings = [section.finding for section in result.sections.values()]
    assert len(findings) == 4 and all(text.startswith("Not measured") and cause in text for text in findings)
    assert all("Not measured" in run.stdout and cause in run.stdout for run in (score_run, *other_runs))
    assert bl.compare(tmp_path, tmp_path).summary["finding"].count("not measured") == 4
