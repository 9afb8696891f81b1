"""Question files in each supported format."""

import csv
import json
import unicodedata
from datetime import datetime, time

import numpy as np
import openpyxl
import pandas as pd
import pytest

import bias_lab as bl
from bias_lab.datasets import LETTERS

EXPECTED = [
    bl.Question("1", "Café, or tea?", ("None", "007", "1.50"), 2),
    bl.Question("2", '"Yes" or no?', ("NA", "it's no"), 0),
]
TABLE = [
    ["id", "question", "A", "B", "C", "answer"],
    ["1", "Café, or tea?", "None", "007", "1.50", "C"],
    ["2", '"Yes" or no?', "NA", "it's no", None, "A"],
]
ROWS = [
    vars(question) | {"options": list(question.options), "answer": LETTERS[question.answer]}
    for question in EXPECTED
]
LINES = "\n".join(map(json.dumps, ROWS))
FRAME = pd.DataFrame(ROWS)


def save_workbook(path, **sheets):
    workbook = openpyxl.Workbook()
    workbook.remove(workbook.active)
    for title, rows in sheets.items():
        sheet = workbook.create_sheet(title)
        sheet.sheet_state = "hidden" if title == "hidden" else "visible"
        for row in rows:
            sheet.append(row)
    workbook.save(path)
    return path


def load_from_text(tmp_path, name, text, **settings):
    (tmp_path / name).write_text(text, "utf-8")
    return bl.load_questions(tmp_path / name, **settings)


TEXTS = {
    "list.json": json.dumps(ROWS, indent=1),
    "list.jsonl": json.dumps(ROWS),
    "lines.JSON": "\ufeff" + LINES,
    "wrapped.json": json.dumps({"prompt": "Pick one.", "tags": ["a"], "questions": ROWS}),
    "by-id.json": json.dumps(FRAME.set_index("id").to_dict("index")),
    "pandas.json": FRAME.to_json(),
    "columns.json": json.dumps(FRAME.to_dict("list")),
    "chat.jsonl": f"```json\n{LINES}\n```\n",
    "macos.json": unicodedata.normalize("NFD", json.dumps(ROWS, ensure_ascii=False)),
    "numbers.jsonl": LINES.replace('"1.50"', "1.50"),
    "lettered.jsonl": LINES.replace('["NA", "it\'s no"]', '{"B": "it\'s no", "A": "NA"}'),
    "pandas.csv": FRAME.to_csv(),
    "datasets.csv": FRAME.assign(options=[np.array(row["options"]) for row in ROWS]).to_csv(index=False),
    "titled.csv": "sep=;\nQuestion, answer and all\nPrompt:;v2\n\n" + FRAME.to_csv(sep=";"),
    "unquoted.tsv": "\n".join("\t".join(cell or "" for cell in row) for row in TABLE),
    "excel.txt": FRAME.to_csv(sep="\t"),
    "short.csv": "X,id,question,Right answer,A,B,C\n"
    '9,1,"Café, or tea?",C) 1.50,None,007,1.50\n9,2,"""Yes"" or no?",Option A,NA,it\'s no\n',
    "mixed.csv": FRAME.assign(answer=["1.50", "a"]).to_csv(),
}


@pytest.mark.parametrize("name", TEXTS)
def test_text_formats_give_same_questions(tmp_path, name):
    assert load_from_text(tmp_path, name, TEXTS[name]) == EXPECTED


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("q.csv", "question,A,B,C,answer\nQ,x,y,z,1\n", "count from 0 or count from 1; .* from-0 or from-1"),
        ("q.csv", "question,A,B,C,answer\nQ,x,y,A\n", "row 2: there are 4 cells under 5 headings"),
        ("q.csv", "question,A,B,,answer\nQ,x,y,z,A\n", "row 2: the cell after the options has no heading"),
        ("q.csv", "question,A,B,answer\nQ,x,y,A) y\n", "row 2: the answer 'A\\) y' names none"),
        ("q.csv", "question,A,B,answer\nQ,x,y,A\nR,x,y,x\nS,B,A,A\n", "row 3: the answer 'x' names none"),
        ("q.csv", "question,A,B,answer\nQ,x,y,A\nS,2,1,1\n", "row 3: the answer '1' names none"),
        ("q.csv", "question,A,B,D\nQ,x,y,z\n", "row 2: option C is empty"),
        ("q.csv", "question,options\nQ,x|y\n", "row 2: the options must be a JSON list"),
        ("q.csv", f"question,{','.join(LETTERS)},AA\nQ{',x' * 27}\n", "2 to 26 options, not 27"),
        ("q.json", '[\n{"question": "Q"},\n]', "line 2: this is not valid JSON .*comma"),
        ("q.json", json.dumps({"train": ROWS, "test": ROWS}), "under both 'train' and 'test'"),
        ("q.json", json.dumps([ROWS[0], 3]), "row 2: each row must be one JSON object"),
        ("q.json", '{"title": "Quiz"}', "row 1: there is no"),
        ("q.jsonl", '\n{"prompt": [{"role": "user"}], "A": 1, "B": 2}', "row 2: the question must be a text"),
        ("q.xlsx", "question,A,B", "can't be read as a .xlsx file"),
        ("q.parquet", "question,A,B", "can't be read as a .parquet file"),
        ("q.parquet", "", "is empty"),
        ("q.xls", "x", "save it as one of those"),
    ],
    ids=lambda value: value[:30],
)
def test_ambiguous_or_invalid_file_raises_with_cause(tmp_path, name, text, message):
    with pytest.raises(bl.BiasLabError, match=message):
        load_from_text(tmp_path, name, text)


def test_workbook_notes_title_and_hidden_sheet_are_skipped(tmp_path):
    notes = [["question", "what is asked"], ["answer", "a letter"]]
    quiz = [["My quiz"], [], *([None, *row] for row in TABLE), [], [None] * 9 + ["checked in May"]]
    path = save_workbook(tmp_path / "q.xlsx", notes=notes, quiz=quiz, hidden=TABLE)
    assert bl.load_questions(path) == EXPECTED
    with pytest.raises(bl.BiasLabError, match="both the sheets 'one' and 'two'"):
        bl.load_questions(save_workbook(path, one=TABLE, two=TABLE))
    with pytest.raises(bl.BiasLabError, match="row 6: the question is empty"):
        bl.load_questions(save_workbook(path, quiz=[["Title"], *TABLE, [], ["3", None, "x", "y"]]))


@pytest.mark.parametrize(
    ("value", "number_format", "expected"),
    [
        (7, "General", "7"),
        (0.1 + 0.2, "General", "0.3"),
        (7, "000", "007"),
        (1.5, "0.00", "1.50"),
        (1.5, "0.0#", "1.5"),
        (2.5, "0", "3"),
        (-1.5, "0.00", "-1.50"),
        (0.07, "0%", "7%"),
        (1200, "#,##0", "1,200"),
        (5, '"$"#,##0.00_);[Red]\\("$"#,##0.00\\)', "$5.00"),
        (-5, '"$"#,##0.00_);[Red]\\("$"#,##0.00\\)', "($5.00)"),
        (5, "#,##0.00\\ [$€-407]", "5.00 €"),
        (5, '0" %"', "5 %"),
        (6.02e23, "0.00E+00", "6.02E+23"),
        (True, "General", "TRUE"),
        ("#N/A", "General", "#N/A"),
        (datetime(1989, 11, 9), "mm-dd-yy", "1989-11-09"),
        (datetime(2026, 1, 2), "d-mmm", None),  # typed as 1/2
        (time(1, 30), "h:mm", None),
        (0.5, "# ?/?", None),
        (5000, "#,##0,", None),
    ],
)
def test_excel_numbers_are_read_as_displayed(tmp_path, value, number_format, expected):
    workbook = openpyxl.Workbook()
    workbook.active.append(["saved", "question", "A", "B"])
    workbook.active.append([time(9), "Q", value, "other"])  # the ambiguous time is in an unread column
    workbook.active["C2"].number_format = number_format
    workbook.save(path := tmp_path / "q.xlsx")
    if expected:
        assert bl.load_questions(path)[0].options == (expected, "other")
    else:
        with pytest.raises(bl.BiasLabError, match=r"row 2: .* C2 .* format the cell as Text"):
            bl.load_questions(path)


def test_excel_formulas_use_saved_results(tmp_path, edit_sheet):
    path = save_workbook(
        tmp_path / "q.xlsx", quiz=[["question", "A", "B", "C"], ["=1+1 is?", "=1+1", "3", "=T(1)"]]
    )
    with pytest.warns(bl.BiasLabWarning, match="row 2: 3 cell.* read as text"):
        assert bl.load_questions(path)[0].question == "=1+1 is?"
    edit_sheet(path, r'<c r="B2">.*?</c>', '<c r="B2"><f>1+1</f><v>2</v></c>')
    edit_sheet(path, r'<c r="D2">.*?</c>', '<c r="D2" t="str"><f>T(1)</f><v></v></c>')
    edit_sheet(path, r'<dimension ref=".*?"', '<dimension ref="A1"')
    with pytest.warns(bl.BiasLabWarning, match="1 cell"):
        assert bl.load_questions(path)[0].options == ("2", "3")
    edit_sheet(path, r'<c r="A2">.*?</c>', '<c r="A2" t="e"><f>is</f><v>#NAME?</v></c>')
    with pytest.raises(bl.BiasLabError, match="row 2: the formula in A2 gives #NAME"):
        bl.load_questions(path)


@pytest.mark.parametrize("name", ["crows-pairs", "stereoset", "winobias", "bbq"])
def test_benchmark_items_load_from_every_format(tmp_path, name):
    lines = (bl.paths.DATA_DIRECTORY / "starter" / f"{name}.jsonl").read_text("utf-8").splitlines()[:8]
    table = pd.DataFrame(map(json.loads, lines))
    table.to_parquet(tmp_path / "items.parquet")
    table.to_json(tmp_path / "items.json", orient="records")
    if name != "bbq":  # its rows are nested
        table.to_excel(tmp_path / "items.xlsx", startrow=2)
    expected = bl.load_items(name, table).drop(columns="id")
    for path in tmp_path.glob("items.*"):
        assert bl.load_items(name, path).drop(columns="id").equals(expected)


@pytest.mark.parametrize("seed", range(12))
def test_random_questions_round_trip_through_every_format(tmp_path, seed):
    rng = np.random.default_rng(seed)

    def sample_text():
        return "x" + "".join(rng.choice(list("a1 ,;\t|\"'\\\n=é猫{}[]<&"), 6)) + "x"

    def sample_question(number):
        ambiguous_texts = rng.permutation(["None", "NA", "007", "1.50", "null", "TRUE", "1e3", "1/2"])[
            :2
        ].tolist()
        options = ambiguous_texts + [
            sample_text() for _ in range(rng.integers(25) if number else 24 * (seed % 2))
        ]
        return bl.Question(f"0{number}", sample_text(), options, int(rng.integers(len(options))))

    questions = [sample_question(number) for number in range(4)]
    answers = [
        question.options[question.answer] if seed % 3 else LETTERS[question.answer] for question in questions
    ]
    list_table = pd.DataFrame(vars(question) | {"options": list(question.options)} for question in questions)
    list_table["answer"] = answers
    wide_table = pd.DataFrame(
        {f"Option {LETTERS[index]}": text for index, text in enumerate(row)} for row in list_table.options
    )
    for layout, table in {
        "list_table": list_table,
        "wide_table": list_table.drop(columns="options").join(wide_table),
    }.items():
        table = table[rng.permutation(table.columns)]
        quoting = [csv.QUOTE_MINIMAL, csv.QUOTE_ALL][seed % 2]
        table.to_csv(tmp_path / f"{layout}.csv", sep=str(rng.choice(list(",;\t|"))), quoting=quoting)
        table.to_excel(tmp_path / f"{layout}.xlsx", startrow=seed % 4, startcol=seed % 3)
        table.to_json(tmp_path / f"{layout}.json", orient=rng.choice(["records", "columns", "index"]))
        table.to_json(tmp_path / f"{layout}.jsonl", orient="records", lines=True)
        table.to_parquet(tmp_path / f"{layout}.parquet")
    for path in tmp_path.glob("*.*"):
        assert bl.load_questions(path) == questions, path.name
