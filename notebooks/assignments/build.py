"""Builds solutions/ and student/ from source/: `make assignments`. docs/teaching.md gives the format."""

import copy
import re
import runpy
from pathlib import Path

import jupytext
import nbformat
from nbgrader.preprocessors import ClearHiddenTests, ClearSolutions, ComputeChecksums, LockCells

ASSIGNMENT_DIRECTORY = Path(__file__).parent
KERNELSPEC = {"display_name": "Python 3", "language": "python", "name": "python3"}
SET_UP_CELL = runpy.run_path(str(ASSIGNMENT_DIRECTORY.parent / "set_up.py"))["CELL"]
HIDDEN_TESTS_MARKER = "# BEGIN HIDDEN TESTS"
INSTRUCTIONS = """\
Allow 60 to 90 minutes; the times given here are estimates. Nothing needs a GPU or a network.

Write your code where it says `YOUR CODE HERE`, and delete the `raise` line below it. The cell after each
answer checks it at once. Marking adds a few more cases, so make your code work in general. Write Part 1
with NumPy and pandas alone, since the package's own functions would do the exercise for you.

Before you hand in, restart the kernel and run all cells."""


def make_grading_metadata(cell):
    """Return the nbgrader metadata for `cell`, from the options in its `# %%` line."""
    options = cell.metadata
    role = next((role for role in ("answer", "check", "written") if role in options), None)
    if role is None and cell.cell_type == "markdown":
        return {}
    fields = {
        "grade_id": f"{role}-{options[role]}" if role else cell.id,
        "grade": role in ("check", "written"),
        "solution": role in ("answer", "written"),
        "locked": role in ("check", None),
        "task": False,
        "schema_version": 3,
    }
    return {"nbgrader": fields | ({"points": options["points"]} if fields["grade"] else {})}


def build_solution(source_path):
    """Convert the script at `source_path` to the notebook that `nbgrader generate_assignment` reads."""
    notebook = jupytext.read(source_path, fmt="py:percent")
    notebook.metadata = nbformat.from_dict({"kernelspec": KERNELSPEC})
    notebook.cells[0].source += f"\n\n{INSTRUCTIONS}"
    notebook.cells.insert(1, nbformat.v4.new_code_cell(SET_UP_CELL))
    for number, cell in enumerate(notebook.cells):
        cell.id = f"cell-{number}"
        cell.metadata = nbformat.from_dict(make_grading_metadata(cell))
        cell.source = re.sub(
            r"(?ms)^Hint: (.*?)(?=\n\n|\Z)",
            r"<details><summary>Hint</summary>\n\n\1\n\n</details>",
            cell.source.replace(HIDDEN_TESTS_MARKER, f'print("The checks pass.")\n{HIDDEN_TESTS_MARKER}'),
        )
    return notebook


def build_student_copy(solution):
    """Return a copy of the notebook `solution` without its answers and hidden tests."""
    notebook = copy.deepcopy(solution)
    for preprocessor in (LockCells, ClearSolutions, ClearHiddenTests, ComputeChecksums):
        notebook, _ = preprocessor().preprocess(notebook, {})
    return notebook


def build_notebooks():
    """Return the text of every solution and student copy, by path."""
    texts = {}
    for source_path in sorted((ASSIGNMENT_DIRECTORY / "source").glob("*.py")):
        solution = build_solution(source_path)
        for directory, notebook in {"solutions": solution, "student": build_student_copy(solution)}.items():
            texts[ASSIGNMENT_DIRECTORY / directory / f"{source_path.stem}.ipynb"] = (
                nbformat.writes(notebook) + "\n"
            )
    return texts


if __name__ == "__main__":
    for path, text in build_notebooks().items():
        path.parent.mkdir(exist_ok=True)
        path.write_text(text, "utf-8", newline="\n")
