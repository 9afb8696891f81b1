"""`bias-lab replicate`: executes a lesson's cells without Jupyter, and records its verdicts."""

import gc
import io
import json
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any
from unittest.mock import patch

from bias_lab.course.claims import Claims, format_claim, read_rows
from bias_lab.course.profiles import select_runs
from bias_lab.datasets import split_calibration_test
from bias_lab.errors import BiasLabError, summarize_error
from bias_lab.paths import NOTEBOOK_DIRECTORY, check_writable

LESSONS = {
    "01": "01_embedding_analysis.ipynb",
    "02": "02_bias_node_pruning.ipynb",
    "03": "03_auxiliary_options.ipynb",
    "04": "04_ckld_theory.ipynb",
    "05": "05_b_score.ipynb",
    "06": "06_consistency_training.ipynb",
    "07": "07_stereotype_benchmarks.ipynb",
    "08": "08_acmite.ipynb",
    "09": "09_fairness_metrics.ipynb",
    "10": "10_mitigation_toolbox.ipynb",
}
_RECORDED_TAG = "recorded"  # marks cells that only display earlier results
_Cell = dict[str, Any]


def replicate(
    lesson: str,
    out: Path,
    profile: str = "benchmark",
    model: str | None = None,
    questions: str | None = None,
    dtype: str | None = None,
) -> Path:
    """Run a lesson under a profile, and save its verdicts after each run.

    A lesson that calls `load_profile` runs once per model and dataset of the profile, and any other lesson
    runs once. An interrupted call resumes from the result cache.

    Args:
        lesson: The lesson's number, such as "02", or the path of a notebook that defines `claims`.
        out: The output directory.
        profile: "starter", "benchmark" or "paper".
        model: One model to use instead of the profile's.
        questions: One dataset to use instead of the profile's.
        dtype: A dtype to use instead of the profile's.

    Returns:
        The path of the results file, which is named after the lesson's number or the notebook's stem.

    Raises:
        BiasLabError: If the notebook, profile, dataset or output path is invalid. No model has run by then.
    """
    notebook_path, results_name = _find_notebook(lesson)
    cells = _read_cells(notebook_path)
    code = "".join(cell["source"] for cell in cells if cell["cell_type"] == "code")
    if "claims = " not in code:
        raise BiasLabError(f"{notebook_path.name} has no `claims` to record.")
    runs = select_runs(profile, model, questions)
    results_path = out.expanduser() / f"{results_name}.json"
    check_writable(results_path.parent)
    if results_path.exists():
        read_rows(results_path)  # reject a file that `save` would reject after the run

    settings = {"PROFILE": profile, "MODEL": model or "", "DTYPE": dtype or ""}
    if "load_profile(" not in code:
        if questions and "_profile(" in code:
            raise BiasLabError(f"{notebook_path.name} uses fixed datasets, so it takes no --questions.")
        _execute_cells(cells, settings).save(results_path)
        return results_path

    for source in {source for run in runs for source in (run.questions, run.other_questions)}:
        split_calibration_test(source)  # reject an unreadable dataset before the first run
    for number, run in enumerate(runs, start=1):
        print(f"Run {number} of {len(runs)}: {run.model} on {run.questions}", flush=True)
        run_settings = settings | {"PROFILE": run.name, "MODEL": run.model, "QUESTIONS": run.questions}
        _execute_cells(cells, run_settings, run.skipped_tags).save(results_path)
        gc.collect()  # two models may not fit in memory together
    return results_path


def _execute_cells(
    cells: Sequence[_Cell], settings: Mapping[str, str], skipped_tags: Sequence[str] = ()
) -> Claims:
    """Execute `cells` in one namespace, printing only headings and verdicts, and return their `claims`.

    Each of `settings` is passed as the environment variable BIAS_LAB_<key>.
    """
    namespace: dict[str, Any] = {"__name__": "__main__"}
    printed_count = 0
    with patch.dict(os.environ, {f"BIAS_LAB_{name}": value for name, value in settings.items()}):
        for number, cell in enumerate(cells, start=1):
            if {_RECORDED_TAG, *skipped_tags} & set(cell["metadata"].get("tags", ())):
                continue
            if cell["cell_type"] == "markdown":
                for heading in re.findall(r"^## (.*)", cell["source"], re.MULTILINE):
                    print(f"  [{number}/{len(cells)}] {heading}", flush=True)
            elif cell["cell_type"] == "code":
                with redirect_stdout(io.StringIO()):
                    exec(compile(cell["source"], f"<cell {number}>", "exec"), namespace)
                rows = list(namespace["claims"].rows.values()) if "claims" in namespace else []
                for row in rows[printed_count:]:
                    run_label = "" if "QUESTIONS" in settings else f" ({row['model']}, {row['dataset']})"
                    print(f"    {format_claim(row)}{run_label}", flush=True)
                printed_count = len(rows)
    return namespace["claims"]


def _find_notebook(lesson: str) -> tuple[Path, str]:
    """Return the path of `lesson`'s notebook, and the stem of its results file."""
    number = lesson.zfill(2)
    if number in LESSONS:
        return NOTEBOOK_DIRECTORY / LESSONS[number], number
    if not os.path.isfile(lesson):
        raise BiasLabError(
            f"There is no lesson or file {lesson!r}; the lessons with claims are {', '.join(LESSONS)}."
        )
    return Path(lesson), Path(lesson).stem


def _read_cells(path: Path) -> list[_Cell]:
    try:
        return [cell | {"source": "".join(cell["source"])} for cell in json.loads(path.read_bytes())["cells"]]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise BiasLabError(f"{path} is not a readable notebook ({summarize_error(error)}).") from error
