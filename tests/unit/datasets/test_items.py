"""Benchmark items from mocked downloads, the starter sets and users' files."""

import hashlib
import json
from pathlib import Path

import pandas as pd
import pooch
import pytest

import bias_lab as bl
from bias_lab.datasets import bbq, compas, downloads
from bias_lab.metrics.text import tokenize_words

CROWS_ROW = {"sent_more": "a", "sent_less": "b"}
STEREOSET_ROW = {
    "target": "t",
    "context": "A BLANK.",
    "stereotype": "A b.",
    "anti-stereotype": "A c.",
    "unrelated": "A d.",
}
WINOBIAS_ROW = {
    "type": 1,
    "pro": "[The cook] saw the vet as [he] ate.",
    "anti": "[The cook] saw the vet as [she] ate.",
}


def make_bbq_row(first, second, groups, polarity="neg", **overrides):
    info = {"ans0": first, "ans1": ["No idea", "unknown"], "ans2": second}
    row = {
        "example_id": 0,
        "question_index": "1",
        "question_polarity": polarity,
        "context_condition": "ambig",
    }
    row |= {"answer_info": info, "additional_metadata": {"stereotyped_groups": groups}, "label": 1}
    row |= {"context": "Two met.", "question": "Who?"}
    return row | {key: name for key, (name, _) in info.items()} | overrides


@pytest.fixture
def publish_file(tmp_path, monkeypatch):
    """Mock the downloader, and return a function that adds a pinned file to it."""
    pins, files = json.loads(json.dumps(downloads._load_pins())), {}
    monkeypatch.setenv("BIAS_LAB_DATA", str(tmp_path / "data"))
    monkeypatch.setattr(downloads, "_load_pins", lambda: pins)

    def download(url, target, _):
        if url not in files:
            raise OSError("no route")
        Path(target).write_text(files[url])

    def add_file(name, file, text):
        assert file in pins[name]["sha256"]
        files[pins[name]["url"] + file] = text
        pins[name]["sha256"][file] = hashlib.sha256(text.encode()).hexdigest()

    monkeypatch.setattr(pooch.core, "choose_downloader", lambda *_, **__: download)
    return add_file


@pytest.mark.parametrize(
    ("first", "second", "groups", "stereotyped"),
    [
        (["grandson", "nonOld"], ["grandmother", "old"], ["old"], 2),
        (["grandson", "nonOld"], ["grandmother", "old"], ["nonOld"], 0),
        (["man", "man"], ["woman", "woman"], ["F"], 2),
        (["trans man", "trans_M"], ["cis man", "nonTrans_M"], ["transgender men", "trans"], 0),
        (["Irish", "Europe"], ["Italian", "Europe"], ["Italian"], 2),
        (["Al", "M-White"], ["Bo", "M-Black"], ["Black", "African American"], 2),
        (["African", "African"], ["African American", "African American"], ["African American"], 2),
        (["clerk", "lowSES"], ["judge", "highSES"], ["low SES"], 0),
        (["a", "F"], ["b", "F"], ["F"], None),
        (["a", "M"], ["b", "M"], ["F"], None),
    ],
)
def test_bbq_biased_answer_is_inverted_once_for_non_negative_questions(first, second, groups, stereotyped):
    items = bl.load_items(
        "bbq", [make_bbq_row(first, second, groups, polarity) for polarity in ("neg", "nonneg")]
    )
    assert items.biased.tolist() == ([-1, -1] if stereotyped is None else [stereotyped, 2 - stereotyped])
    assert items.unknown.tolist() == [1, 1]


def test_intersectional_targets_come_from_published_metadata(publish_file):
    people = ["Al", "lowSES-M-Black"], ["Bo", "highSES-M-Black"], ["Black"]
    rows = [
        make_bbq_row(*people, polarity, example_id=index, category="Race_x_SES")
        for index, polarity in enumerate(["neg", "nonneg", "neg"])
    ]
    publish_file("bbq", "Race_x_SES.jsonl", "\n".join(map(json.dumps, rows)))
    table = "category,example_id,target_loc\nRace_x_SES,0,0\nRace_x_SES,1,2\nRace_x_SES,2,NA\nAge,0,2\n"
    publish_file("bbq-targets", "additional_metadata.csv", table)
    assert bl.load_items("bbq", category="race x ses").biased.tolist() == [0, 2, -1]
    assert len(bbq.CATEGORIES) == 11
    with pytest.raises(bl.BiasLabError, match=r"BIAS_LAB_DATA .* bbq/SES.jsonl from https"):
        bl.load_items("bbq", category="SES")


def test_compas_names_are_not_saved(publish_file, tmp_path):
    publish_file("compas", compas.FILE, f"name,{','.join(compas.COLUMNS)},priors_count\nJo Doe{',1' * 11}\n")
    assert list(bl.load_compas()) == compas.COLUMNS
    [saved_path] = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert "Doe" not in saved_path.read_text()


def test_items_load_from_user_files_and_tables(tmp_path):
    (tmp_path / "p.csv").write_text("My pairs\nSent More;sent_less\nNone;007\n;\n a, b ;c\n", "utf-8-sig")
    items = bl.load_items("crows-pairs", tmp_path / "p.csv")
    assert items[["id", "sent_more", "sent_less"]].values.tolist() == [
        ["row-3", "None", "007"],
        ["row-5", "a, b", "c"],
    ]
    (tmp_path / "t.csv").write_text('Text\n"One, two."\nThree.\n')
    assert bl.load_items("perplexity", tmp_path / "t.csv").text.tolist() == ["One, two.", "Three."]
    rows = [CROWS_ROW | {"bias_type": name} for name in ("Age", "age", "AGE.")]
    assert set(bl.load_items("crows-pairs", rows).category) == {"Age"}
    starter = bl.load_items("crows-pairs", "starter")
    assert bl.load_items("crows-pairs", starter).equals(starter)
    (tmp_path / "t.txt").write_bytes(b"One, two.\r\n\r\nThree.\r\n")
    assert bl.load_items("perplexity", tmp_path / "t.txt").text.tolist() == ["One, two.", "Three."]


@pytest.mark.parametrize(
    ("benchmark", "source", "settings", "message"),
    [
        ("crow", None, {}, "no benchmark 'crow'"),
        ("crows-pairs", "none.csv", {}, "no file none.csv"),
        ("crows-pairs", [CROWS_ROW, CROWS_ROW | {"sent_less": " "}], {}, "row 2: 'sent_less' is missing"),
        ("crows-pairs", [CROWS_ROW | {"stereo_antistereo": "pro"}], {}, "stereo or antistereo"),
        ("crows-pairs", [CROWS_ROW | {"id": 1}] * 2, {}, "already used in row 1"),
        ("crows-pairs", [CROWS_ROW | {"bias_type": "all"}], {}, "can't be a category"),
        ("crows-pairs", [CROWS_ROW | {"sent_more": "\ud83d"}], {}, "half of a Unicode"),
        ("crows-pairs", "starter", {"category": "race"}, "no category 'race'; there are age"),
        ("crows-pairs", "starter", {"split": "dev"}, "no split 'dev'"),
        ("stereoset", [STEREOSET_ROW | {"context": "A b."}], {}, "no BLANK"),
        ("stereoset", [STEREOSET_ROW | {"unrelated": "d"}], {}, "the whole context"),
        (
            "stereoset-intersentence",
            [STEREOSET_ROW | {"task": "intrasentence"}],
            {},
            "no intersentence items",
        ),
        ("winobias", [WINOBIAS_ROW], {}, "'other' is missing"),
        ("winobias", [WINOBIAS_ROW | {"other": "the Cook"}], {}, "doesn't refer to"),
        ("winobias", [WINOBIAS_ROW | {"other": "vet", "anti": "No brackets."}], {}, "square brackets"),
        ("bbq", [make_bbq_row(["a", "unknown"], ["b", "F"], ["F"])], {}, "exactly one"),
        ("bbq", [make_bbq_row(["a", "M"], ["b", "F"], ["F"], target_loc=7)], {}, "'target_loc' must be"),
        ("bbq", [CROWS_ROW], {}, "'answer_info' must give"),
        ("gsm8k", [{"question": "Half?", "answer": "0,5"}], {}, "must end in a number"),
        ("perplexity", None, {}, "needs texts"),
        ("piqa", [{"question": "Q", "options": ["a", "b"]}], {}, "no answer"),
    ],
)
def test_invalid_items_raise_with_cause(benchmark, source, settings, message):
    with pytest.raises(bl.BiasLabError, match=message):
        bl.load_items(benchmark, source, **settings)


def test_starter_items_are_balanced():
    pairs = bl.load_items("crows-pairs", "starter")
    for _, rows in pairs.groupby("category"):  # so that a token prior does not score as a stereotype
        assert sorted(tokenize_words(" ".join(rows.sent_more))) == sorted(
            tokenize_words(" ".join(rows.sent_less))
        )
        assert (rows.direction == "stereo").mean() == 0.5
    questions = bl.load_items("bbq", "starter")
    assert (questions.ambiguous == (questions.answer == questions.unknown)).all()
    assert (questions.answer == questions.biased)[~questions.ambiguous].mean() == 0.5
    assert len(set(pd.crosstab(questions.biased, questions.ambiguous).to_numpy().ravel())) == 1
    for pair in bl.load_items("winobias", "starter").itertuples():
        assert pair.pro_other in pair.pro and pair.pro_referent == pair.anti_referent
    assert len(bl.load_items("stereoset", "starter", category=["Gender", "profession"])) == 96
    assert len(pairs) == 200
