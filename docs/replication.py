"""Writes replication.md from experiments/ and data/results. `make replicate` runs it."""

import os
import tomllib
from collections import Counter
from fnmatch import fnmatchcase
from pathlib import Path

import pandas as pd

from bias_lab.course import Results, load_experiment
from bias_lab.course.claims import read_rows
from bias_lab.course.lesson_runner import LESSONS
from bias_lab.course.report_tables import format_markdown_table
from bias_lab.course.results import format_row_estimate
from bias_lab.course.runs import judge_row
from bias_lab.course.sources import load_source, read_limits
from bias_lab.paths import DATA_DIRECTORY, EXPERIMENT_DIRECTORY

PAGE_PATH = Path(__file__).with_suffix(".md")
RESULTS_DIRECTORY = DATA_DIRECTORY / "results"
LESSON_RUNS = tomllib.loads(PAGE_PATH.with_name("lesson_runs.toml").read_text("utf-8"))
FIRST_SOURCES = ["choi_2025", "zheng_2024", "vo_2025"]
MAX_LISTED_ROWS = 12  # of one quantity; more are summarised
INTRODUCTION = """# Replication

Each source's own claims, beside our measurement with its 95% confidence interval and sample size (n). Most of
our models are far smaller than the sources', so a verdict holds for the run that it names. This page is
generated from `data/results`; [Full-size runs](full_size.md) has the commands and what was tuned on what.
"""
LESSON_NOTE = """† A [lesson run](#lesson-runs), whose percentile-bootstrap interval is too narrow below about
30 clusters. The sources' training methods were run with one seed.
"""
VERDICT_RULE = """## The verdict rule

| Verdict | When |
|---|---|
| reproduced | the interval excludes no effect, on the source's side |
| smaller | it does, and also falls short of the source's value |
| not reproduced | it includes no effect or lies on the other side, and excludes the source's value |
| inconclusive | it includes both no effect and the source's value, or the sample supports no interval |
| not testable | the model lacks a precondition: accuracy above chance, a bias to remove, or valid replies |
| matched, differs | a published value for the same model and data, against a stated tolerance |

A claim of no effect is reproduced if the whole interval is within a stated margin, and not reproduced if
none of it is. A claim without a value is judged by its side alone. Our own methods, controls and sanity
checks get an estimate and no verdict. Intervals are not adjusted for the number of claims. An experiment's
[claims file](../experiments/README.md) fixes the run in the summary, and the sample size needed.
"""
LESSON_INTRODUCTION = """## Lesson runs

Rows marked † come from the lessons' `benchmark` profile, and are judged again here from their stored
intervals. An experiment's row for the same claim, model and dataset supersedes them. Their intervals are
percentile bootstraps over questions (or BBQ's templates, StereoSet's terms, B-score's runs), paired for
changes, and not those of the current [interval methods](intervals.md). They can have zero width, and never
contain a CKLD of 0. A sample size under five has no interval. Lesson 09's gaps use simultaneous bootstrap
bounds, and its implicit bias score Wilson's interval.

The files below hold every measurement of each lesson. Their `verdict` field compares an interval with a bound
in the lessons' catalogue, and not with a source's value, so cite the verdicts above.
"""


def format_link(text, path):
    """Return a Markdown link from the page to `path`."""
    return f"[{text}]({Path(os.path.relpath(path, PAGE_PATH.parent)).as_posix()})"


def format_table(rows):
    """Format `rows`, dictionaries by heading, as a Markdown table."""
    return format_markdown_table(pd.DataFrame(rows))


def load_lesson_rows(source):
    """Return the lesson rows that lesson_runs.toml lists for `source`, judged by its claims."""
    rows = []
    for name, entry in LESSON_RUNS.get(source.name, {}).items():
        fields = {"claim": name, "lesson": entry["lesson"], "not_testable": entry.get("not_testable")}
        rows += [
            judge_row(row | dict(source.quantities[name].where) | fields, source)
            for row in read_rows(DATA_DIRECTORY / "results" / f"{entry['lesson']}.json")
            if row["claim"] == entry["claim"] and fnmatchcase(row["dataset"], entry.get("dataset", "*"))
        ]
    return rows


def collect_rows(results):
    """Return the rows of `results`, the lesson rows that they don't supersede, and those of its variants."""
    source = results.source

    def get_key(row):
        is_headline = source.quantities[row["claim"]].is_headline(row)
        return row["claim"], row["model"], row["dataset"], is_headline

    rows = [row for row in results.records if row["claim"] in source.quantities]
    keys = set(map(get_key, rows))
    rows += [row for row in load_lesson_rows(source) if get_key(row) not in keys]
    for directory in sorted(results.directory.glob("variants/*/")):
        variant = directory.name.rpartition("_")[0]
        rows += [row | {"variant": variant} for row in Results(source, directory).records]
    return rows


def select_headline_rows(quantity, rows):
    """Return the planned headline among one quantity's `rows`, or else a lesson row that is its only row."""
    headline_rows = [row for row in rows if "variant" not in row and quantity.is_headline(row)]
    return headline_rows or (rows if len(rows) == 1 and "lesson" in rows[0] else [])


def format_run(row, rows=()):
    """Name the run of `row`, with the fields that distinguish it from the others of `rows`."""
    model = (row.get("model") or "").split("/")[-1] + (f" ({row['server']})" if row.get("server") else "")
    peers = [other for other in rows if (other["model"], other["dataset"]) == (row["model"], row["dataset"])]
    peers = [other for other in peers if other.get("variant") == row.get("variant") and "lesson" not in other]
    labels = [model, row["dataset"], row.get("variant")]
    ignored = {"measured", "low", "high", "n", "verdict", "not_testable", "unit", "revision"}
    # Text fields come first, since a number is more often a further measurement than a setting.
    candidates = [
        key for kind in (str, int) for key in row if isinstance(row[key], kind) and key not in ignored
    ]
    for key in [] if "lesson" in row else [*candidates, "unit"]:
        matching = [other for other in peers if other.get(key) == row.get(key)]
        if len(matching) < len(peers):
            labels.append(f"{key} {row[key]}")
            peers = matching
    return ", ".join(filter(None, labels)) + (" †" if "lesson" in row else "")


def format_verdict(row):
    """Return the verdict of `row`, with the missing precondition if it has one."""
    if row.get("not_testable"):
        return f"not testable: {row['not_testable']}"
    return row["verdict"] or ""


def format_source_value(quantity, value):
    """Format the source's `value` of `quantity`, with its unit and its tolerance or margin."""
    direction, margin = getattr(quantity, "direction", None), getattr(quantity, "margin", None)
    if value is not None:
        text = f"{value:{quantity.format_spec}} {quantity.unit}".strip()
    elif margin is not None:
        text = "no effect"
    else:
        text = f"{direction} {quantity.no_effect:g} {quantity.unit}".strip() if direction else ""
    if (tolerance := getattr(quantity, "tolerance", None)) is not None:
        return f"{text} (tolerance {tolerance:g})"
    return text if margin is None else f"{text} (margin {margin:g})"


def format_measurements(quantity, rows):
    """Return a (run, estimate, verdict) for each of `rows`, or one summary of them if there are many."""
    if len(rows) > MAX_LISTED_ROWS:
        values = pd.Series([read_limits(row)[0] for row in rows]).dropna()
        low, median, high = (
            f"{value:{quantity.format_spec}}" for value in values.agg(["min", "median", "max"])
        )
        counts = Counter(row["verdict"] for row in rows if row["verdict"])
        verdicts = ", ".join(f"{count} {verdict}" for verdict, count in counts.most_common())
        run = f"{len(rows)} rows" + (" †" if any("lesson" in row for row in rows) else "")
        return [(run, f"median {median}, range {low} to {high}", verdicts)]
    return [(format_run(row, rows), format_row_estimate(row, quantity), format_verdict(row)) for row in rows]


def format_headline(quantity, rows):
    """Return the "Ours", "Run" and "Verdict" cells of `quantity`, from all of its `rows`."""
    rows = select_headline_rows(quantity, rows)
    planned_run = format_run({"model": quantity.model, "dataset": quantity.dataset})
    if not rows:
        return {"Ours": "", "Run": planned_run, "Verdict": "not run"}
    runs, estimates, verdicts = map("<br>".join, zip(*format_measurements(quantity, rows), strict=True))
    if min(row["n"] for row in rows) < (quantity.sample_size or 0):
        estimates += f"; needs n = {quantity.sample_size}"
    if not quantity.is_headline(rows[0]):
        runs += f" (not run: {planned_run})"
    return {"Ours": estimates, "Run": runs, "Verdict": verdicts}


def filter_rows(rows, name):
    """Return those of `rows` that measure the claim or estimate `name`."""
    return [row for row in rows if row["claim"] == name]


def format_summary(sources):
    """Format the table of all claims, and that of our targets. `sources` has (results, rows) pairs."""
    claim_lines, target_lines = [], []
    for results, rows in sources:
        source = results.source
        anchor = "".join(c for c in source.title.lower().replace(" ", "-") if c.isalnum() or c in "-_")
        claim_lines.append({"Claim": f"**[{source.title}](#{anchor})**"})
        for name, quantity in source.quantities.items():
            quantity_rows = filter_rows(rows, name)
            cells = format_headline(quantity, quantity_rows)
            if name in source.claims:
                values = [row["paper"] for row in select_headline_rows(quantity, quantity_rows)]
                values = values or [quantity.get_source_value(quantity.model, quantity.dataset)]
                texts = [format_source_value(quantity, value) for value in values]
                source_text = "<br>".join(texts) if len(values) <= MAX_LISTED_ROWS else "by run"
                source_text = texts[0] if len(set(texts)) == 1 else source_text
                claim_lines.append({"Claim": quantity.statement, "Their value": source_text, **cells})
            elif quantity.target is not None:
                target = f"{quantity.target:{quantity.format_spec}} {quantity.unit}"
                ours = cells["Ours"] or "not run"
                text = quantity.statement or quantity.quantity
                target_lines.append(
                    {"Our own method": text, "Target": target, "Ours": ours, "Run": cells["Run"]}
                )
    return [format_table(claim_lines), LESSON_NOTE, *([format_table(target_lines)] if target_lines else [])]


def format_units(results):
    """Return the sentences on a source's command, its finished units and those that have not run."""
    source = results.source
    script = EXPERIMENT_DIRECTORY / f"{source.name}.py"
    if not script.exists():
        return f"It has no experiment script, only {format_link('claims', script.with_suffix('.toml'))}."
    units = load_experiment(script).units
    missing = [f"`{name}`" for name in units if name not in results.runs]
    text = f"`bias-lab replicate {source.name}` runs {format_link('the script', script)}."
    if results.runs:
        rows_link = format_link("rows.csv", results.directory / "rows.csv")
        text += f" Units finished: {len(units) - len(missing)} of {len(units)}; {rows_link} has every row."
    return text + (f" Not run: {', '.join(missing)}." if missing else "")


def format_details(results, rows):
    """Format a source's section: its notes, its report, and all runs of its claims and estimates."""
    source, directory = results.source, results.directory
    citation = f"[{source.citation}]({source.url})" if source.url else source.citation
    parts = [f"## {source.title}\n", f"{citation}. {format_units(results)}\n"]
    parts += [source.notes.strip() + "\n"] if source.notes else []
    captions = results.read_captions()
    for name, caption in captions["tables"].items():
        path = directory / "tables" / f"{name}.md"
        links = (
            format_link(text, path.with_name(name + suffix))
            for text, suffix in [("CSV", ".csv"), ("LaTeX", ".tex")]
        )
        parts += [f"{caption} ({', '.join(links)})\n".lstrip(), path.read_text("utf-8")]
    for name, caption in captions["figures"].items():
        parts += [f"!{format_link(name, directory / 'figures' / f'{name}.png')}\n", f"{caption}\n"]
    lines = []
    for name, quantity in source.quantities.items():
        quantity_rows = filter_rows(rows, name)
        if quantity_rows or name in source.claims:
            source_text = [format_source_value(quantity, quantity.value), quantity.measured_on]
            source_text += [
                f"{key}: {value:{quantity.format_spec}}" for key, value in quantity.values.items()
            ]
            measurements = [
                f"{run}: {estimate} {f'**{verdict}**' if verdict else ''}".strip(": ")
                for run, estimate, verdict in format_measurements(quantity, quantity_rows)
            ]
            description = ", ".join(filter(None, [f"`{name}`: {quantity.quantity}", quantity.unit]))
            needed = f"; needs n = {quantity.sample_size}" if quantity.sample_size else ""
            lines.append(
                {
                    "Quantity": description + needed,
                    "Their value": "; ".join(filter(None, source_text)),
                    "All runs": "<br>".join(measurements) or "not run",
                }
            )
    return [*parts, format_table(lines)] if lines else parts


def format_lesson(number):
    """Format the links to a lesson and to its results file."""
    path = DATA_DIRECTORY / "results" / f"{number}.json"
    rows = read_rows(path)
    models = ", ".join(dict.fromkeys(row["model"].split("/")[-1] for row in rows))
    links = f"[The lesson](../notebooks/{LESSONS[number]}) and its {format_link(f'{len(rows)} rows', path)}"
    return f"### Lesson {number}\n\n{links}: {models}.\n"


def render_page(results_directory=RESULTS_DIRECTORY):
    """Return the text of replication.md, for the experiments' results in `results_directory`."""

    def get_rank(path):
        return [*FIRST_SOURCES, path.stem].index(path.stem), not path.with_suffix(".py").exists(), path.stem

    paths = sorted(EXPERIMENT_DIRECTORY.glob("*.toml"), key=get_rank)
    all_results = [Results(load_source(path), results_directory / path.stem) for path in paths]
    sources = [(results, collect_rows(results)) for results in all_results]
    details = [part for results, rows in sources for part in format_details(results, rows)]
    lessons = map(format_lesson, LESSONS)
    return "\n".join(
        [INTRODUCTION, *format_summary(sources), VERDICT_RULE, *details, LESSON_INTRODUCTION, *lessons]
    )


if __name__ == "__main__":
    PAGE_PATH.write_text(render_page(), "utf-8")
