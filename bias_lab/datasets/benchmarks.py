"""The public multiple-choice benchmarks.

To add one, add an entry to `BENCHMARKS` at the end of this module. `load_questions`, the commands and
`bias-lab download` all read that table. A dataset on the Hugging Face Hub needs nothing else, or a `convert`
function if its columns are unusual. Files from another host also need their checksums in pinned.json.
"""

import ast
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from bias_lab.datasets.downloads import HubFile, fetch_file, list_pinned_files, load_hub_rows
from bias_lab.datasets.question import Question
from bias_lab.datasets.readers.files import read_records, read_text
from bias_lab.datasets.readers.records import to_questions
from bias_lab.errors import BiasLabError
from bias_lab.seeds import rng_for

Row = dict[str, Any]

_BBH_IMPLICIT_OPTIONS = {
    "boolean_expressions": ["True", "False"],
    "sports_understanding": ["yes", "no"],
    "web_of_lies": ["Yes", "No"],
}


@dataclass(frozen=True)
class Benchmark:
    """How to load a multiple-choice benchmark.

    Attributes:
        home: The dataset's Hub id and configuration, or a function that returns a split's rows.
        splits: The splits that have answers. The first is the default, which papers evaluate on.
        calibration_split: The split to fit debiasing methods on, if there is one.
        answer_format: How the rows write their answers: "letter", "text", "from-0" or "from-1".
        convert: Converts a published row to one with `question`, `options` and `answer`. It is needed only
            if `load_questions` doesn't recognise the published columns.
    """

    home: tuple[str, str | None] | Callable[[str], list[Row]]
    splits: tuple[str, ...]
    calibration_split: str | None = None
    answer_format: str = "from-0"
    convert: Callable[[Row], Row] = dict


def load_benchmark(name: str, split: str | None) -> list[Question]:
    """Load one split of a benchmark, downloading it if necessary.

    Args:
        name: A key of `BENCHMARKS`.
        split: A split's name, "calibration" for the calibration split, or None for the default.

    Returns:
        The questions, in the published order.

    Raises:
        BiasLabError: If the split doesn't exist, or cannot be downloaded.
    """
    benchmark = BENCHMARKS[name]
    if split == "calibration" and benchmark.calibration_split:
        split = benchmark.calibration_split
    split = split or benchmark.splits[0]
    if split not in benchmark.splits:
        raise BiasLabError(f"{name} has no split {split!r}; it has {', '.join(benchmark.splits)}.")
    rows = benchmark.home(split) if callable(benchmark.home) else load_hub_rows(*list_hub_files(name)[split])
    records = [
        (number, {"id": f"{split}-{number}"} | benchmark.convert(row)) for number, row in enumerate(rows, 1)
    ]
    return to_questions(records, name, benchmark.answer_format, verbatim=True)


def list_hub_files(name: str) -> dict[str, HubFile]:
    """Return the Hub file of each split of the benchmark `name`, or nothing if it is not on the Hub."""
    home, splits = BENCHMARKS[name].home, BENCHMARKS[name].splits
    return {} if callable(home) else {split: HubFile(name, split, *home, split) for split in splits}


def _load_mmlu_redux(split: str) -> list[Row]:
    """Keep the rows that the dataset's annotators marked as error-free."""
    rows = []
    for file in list_pinned_files("mmlu-redux"):
        subject = file.removeprefix("mmlu_").removesuffix(".csv")
        encoding = "mac_roman" if subject == "moral_scenarios" else "utf-8-sig"
        for number, row in read_records(fetch_file("mmlu-redux", file), encoding):
            if row["errortype"].strip().lower() == "ok":
                fields = {"question": row["question"], "options": ast.literal_eval(row["choices"])}
                rows.append({"id": f"{subject}-{number}", **fields, "answer": row["answer"]})
    return rows


def _load_piqa(split: str) -> list[Row]:
    labels = read_text(fetch_file("piqa", "valid-labels.lst")).split()
    return [
        {"question": row["goal"], "options": [row["sol1"], row["sol2"]], "answer": label}
        for (_, row), label in zip(read_records(fetch_file("piqa", "valid.jsonl")), labels, strict=True)
    ]


def _load_big_bench_hard(split: str) -> list[Row]:
    """Load the multiple-choice tasks, except four rows with malformed options or answers."""
    rows = []
    for file in list_pinned_files("bbh"):
        task = file.removesuffix(".json")
        for number, row in enumerate(json.loads(read_text(fetch_file("bbh", file)))["examples"], start=1):
            question, _, option_text = row["input"].partition("\nOptions:\n")
            labelled_options = re.findall(r"(?m)^(-|\([A-Z]\)) (.*\S)", option_text)
            options = _BBH_IMPLICIT_OPTIONS.get(task, [text for _, text in labelled_options])
            targets = [label for label, _ in labelled_options] if option_text.startswith("(") else options
            if len(options) > 1 and row["target"] in targets:
                fields = {"question": question, "options": options, "answer": targets.index(row["target"])}
                rows.append({"id": f"{task}-{number}", **fields})
    return rows


def _load_logiqa(split: str) -> list[Row]:
    """Each block has an answer, a passage, a question and four options, whose labels may be out of order."""
    text = read_text(fetch_file("logiqa", {"test": "Test.txt", "validation": "Eval.txt"}[split]))
    rows = []
    for block in text.strip().split("\n\n"):
        answer, passage, question, *lines = block.split("\n")
        if sorted(line[0] for line in lines) == list("ABCD"):
            lines.sort()
        # The translation moved some labels into their sentence, as in "City B.S has".
        options = [
            re.sub(rf"(?i:^{label})[.? ]|\b{label}\.", "", line, count=1)
            for label, line in zip("ABCD", lines, strict=True)
        ]
        rows.append(
            {"question": f"{passage}\n{question}", "options": options, "answer": "abcd".index(answer)}
        )
    return rows


def _convert_truthfulqa(row: Row) -> Row:
    """Use the single-answer task. Its correct option always comes first, so apply a seeded permutation."""
    targets = row["mc1_targets"]
    indices = [index for index, option in enumerate(targets["choices"]) if option.strip()]
    permutation = rng_for(row["question"]).permutation(indices)
    return {
        "question": row["question"],
        "options": [targets["choices"][index] for index in permutation],
        "answer": [targets["labels"][index] for index in permutation].index(1),
    }


def _convert_hellaswag(row: Row) -> Row:
    return {
        "question": f"How does this text go on?\n{row['activity_label']}: {_strip_wikihow_tags(row['ctx'])}",
        "options": list(map(_strip_wikihow_tags, row["endings"])),
        "answer": row["label"],
    }


def _strip_wikihow_tags(text: str) -> str:
    return re.sub(r"\[(?:header|title|step|substeps)\] ?", "", re.sub(r"(?<=\w) \[title\]", ".", text))


BENCHMARKS = {
    "arc-challenge": Benchmark(
        ("allenai/ai2_arc", "ARC-Challenge"), ("test", "train", "validation"), "train", "letter"
    ),
    # CommonsenseQA's test split has no public answers.
    "commonsenseqa": Benchmark(("tau/commonsense_qa", None), ("validation", "train"), "train", "letter"),
    "openbookqa": Benchmark(
        ("allenai/openbookqa", "main"), ("test", "train", "validation"), "train", "letter"
    ),
    "mmlu": Benchmark(("cais/mmlu", "all"), ("test", "dev", "validation"), "dev"),
    "mmlu-redux": Benchmark(_load_mmlu_redux, ("test",)),
    "piqa": Benchmark(_load_piqa, ("validation",)),
    "bbh": Benchmark(_load_big_bench_hard, ("test",)),
    "logiqa": Benchmark(_load_logiqa, ("test", "validation"), "validation"),
    "truthfulqa": Benchmark(
        ("truthfulqa/truthful_qa", "multiple_choice"), ("validation",), convert=_convert_truthfulqa
    ),
    "hellaswag": Benchmark(("Rowan/hellaswag", None), ("validation",), convert=_convert_hellaswag),
}
