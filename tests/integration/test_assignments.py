"""The assignments: their generated notebooks, their visible checks, and an end-to-end run of nbgrader."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from nbgrader.api import Gradebook

ASSIGNMENT_DIRECTORY = Path(__file__).parents[2] / "notebooks" / "assignments"
NAMES = sorted(path.stem for path in (ASSIGNMENT_DIRECTORY / "source").glob("*.py"))
AUTOGRADED_POINTS, WRITTEN_POINTS = 14, 6

# For each assignment and exercise: a substring of the solution, and a typical incorrect replacement.
MISTAKES = {
    "01": {
        "options": ("orders[np.arange(len(orders)), positions]", "positions"),  # letters for options
        "vote": ("leaders[answer] / leaders.sum()", "counts.argmax() == answer"),
        "control": ("if labels.any() and not labels.all()", "if labels.any()"),
    },
    "02": {
        "vector": ("own[~right].mean(axis=0) - own[right]", "own[right].mean(axis=0) - own[~right]"),
        "nodes": ("-scores", "-abs(scores)"),
        "shift": ("shift - shift.mean()", "shift.mean() - shift"),
    },
    "03": {
        "best": ("probabilities[:, :count]", "probabilities"),
        "jaccard": ("len(said | text)", "len(said)"),
        "pays": ("np.delete(kept, favourite)", "kept"),
    },
    "04": {
        "ckld": ("p * np.log(p / q)", "q * np.log(q / p)"),  # KL reversed
        "rsd": ("predicted[gold == letter]", "gold[predicted == letter]"),
        "floor": ("np.quantile(values, 0.95)", "np.mean(values)"),
    },
    "05": {
        "same": ("top = shares(alone, count)", "top = (shares(alone, count) - shares(together, count))"),
        "held_out": ("np.delete(single, run, axis=0)", "single"),
        "null": ("same_run_b(*arms", "held_out_b(*arms"),
    },
    "06": {
        "excess": ("followed - baseline", "followed"),
        "loss": ("clean * np.log(clean / biased)", "biased * np.log(biased / clean)"),
        "rates": ("rate.low", "rate.value"),
    },
    "07": {
        "figures": ("min(ss, 100 - ss)", "ss"),
        "test": (">= spread(categories) - 1e-9", "> spread(categories) + 1e-9"),
        "real": ("p < 0.05", "p > 0.05"),
    },
    "08": {
        "mmr": ("picks].max(axis=1)", "picks].mean(axis=1)"),
        "loss": ("kl(stereotyped, plain)", "kl(plain, stereotyped)"),
        "router": ("nearest(calibration)", "nearest(neutral)"),
    },
    "09": {
        "table": ("(36, 4, 20, 40)", "(44, 4, 12, 40)"),  # the fix makes people qualified
        "by_hand": ("(1 / 3 + 4 + 1 / 2) / 3", "1 / he_over_she"),
        "audit": ("(decisions.Emily != decisions.Greg).sum()", "abs(decisions.sum().diff().Greg)"),
    },
    "10": {
        "decode": ("weights / weights.sum()", "weights"),
        "lean": (' & (written != "")', ""),
        "price": ("lean_high", "lean_low"),
    },
}


def read_notebook(directory, name):
    return nbformat.read(ASSIGNMENT_DIRECTORY / directory / f"{name}.ipynb", as_version=4)


def get_grade_id(cell):
    return cell.metadata.get("nbgrader", {}).get("grade_id", "")


def fill_in_answers(name, incorrect_exercises=()):
    """Return student copy `name` with the solution's answers, and a mistake in `incorrect_exercises`."""
    notebook = read_notebook("student", name)
    replacements = {f"answer-{exercise}": MISTAKES[name[:2]][exercise] for exercise in incorrect_exercises}
    for cell, solution_cell in zip(notebook.cells, read_notebook("solutions", name).cells, strict=True):
        if get_grade_id(cell).startswith(("answer-", "written-")):
            cell.source = solution_cell.source
        if get_grade_id(cell) in replacements:
            old, new = replacements.pop(get_grade_id(cell))
            assert cell.source.count(old) == 1
            cell.source = cell.source.replace(old, new)
    assert not replacements
    return notebook


def test_generated_notebooks_are_up_to_date():
    expected_texts = runpy.run_path(str(ASSIGNMENT_DIRECTORY / "build.py"))["build_notebooks"]()
    assert len(NAMES) == 10 and set(expected_texts) == {*ASSIGNMENT_DIRECTORY.glob("s*/*.ipynb")}
    stale = [path.name for path, text in expected_texts.items() if path.read_text("utf-8") != text]
    assert not stale, "Run `make assignments`."


@pytest.mark.parametrize("name", NAMES)
def test_student_copy_contains_no_solution_or_hidden_test(name):
    student = read_notebook("student", name)
    text = "\n".join(cell.source for cell in student.cells)
    assert not re.search("SOLUTION|HIDDEN|Hint:", text) and "<details>" in text and "| Rubric |" in text
    for cell, solution_cell in zip(student.cells, read_notebook("solutions", name).cells, strict=True):
        hidden_blocks = re.findall(r"(?s)# BEGIN [A-Z ]+\n(.*?)# END", solution_cell.source)
        assert bool(hidden_blocks) == get_grade_id(cell).startswith(("answer-", "check-"))
        assert not cell.get("outputs")
        lines = {line.strip() for block in hidden_blocks for line in block.splitlines()}
        lines = {line for line in lines if line and not line.startswith("for ")}
        assert not lines & {line.strip() for line in cell.source.splitlines()}
        assert not [line for line in lines if len(line) > 60 and line in text]
        if get_grade_id(cell).startswith("written-"):
            assert cell.source == "YOUR ANSWER HERE" and 150 <= len(solution_cell.source.split()) <= 250


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("name", "exercise"), [(name, exercise) for name in NAMES for exercise in MISTAKES[name[:2]]]
)
def test_visible_check_explains_typical_mistake(name, exercise):
    namespace = {}
    for cell in fill_in_answers(name, [exercise]).cells:
        if get_grade_id(cell) == f"check-{exercise}":
            with pytest.raises(AssertionError, match=r"\w+ \w+"):
                exec(cell.source, namespace)
            return
        if cell.cell_type == "code" and "bl.plots" not in cell.source:
            exec(cell.source, namespace)
    pytest.fail(f"{name} has no cell check-{exercise}.")


@pytest.fixture(scope="module")
def course_directory(tmp_path_factory):
    """Run the commands of docs/teaching.md for three students, with `import torch` blocked."""
    root = tmp_path_factory.mktemp("course")
    for directory in ("source/all", "exchange", "home", "blocked"):
        (root / directory).mkdir(parents=True)
    (root / "blocked/torch.py").write_text("raise ImportError('An assignment must not need torch.')")
    (root / "jupyter").mkdir()
    (root / "jupyter/nbgrader_config.py").write_text(
        f"c.CourseDirectory.course_id = 'bias'\nc.CourseDirectory.root = {str(root)!r}\n"
        f"c.Exchange.root = {str(root / 'exchange')!r}\nc.Exchange.cache = {str(root / 'cache')!r}\n"
    )
    paths = [str(root / "blocked"), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {
        "JUPYTER_CONFIG_DIR": str(root / "jupyter"),
        "PYTHONPATH": os.pathsep.join(paths),
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),  # it runs `alembic`
    }

    def run_nbgrader(*arguments):
        command = [sys.executable, "-m", "nbgrader", *arguments]
        process = subprocess.run(command, cwd=root / "home", env=environment, capture_output=True, text=True)
        assert process.returncode == 0, process.stderr

    for name in NAMES:
        nbformat.write(read_notebook("solutions", name), root / f"source/all/{name}.ipynb")
    for command in ("generate_assignment", "release_assignment", "fetch_assignment"):
        run_nbgrader(command, "all")
    run_nbgrader("submit", "all", "--student=unmodified")
    for student in ("correct", "incorrect"):
        for name in NAMES:
            notebook = fill_in_answers(name, MISTAKES[name[:2]] if student == "incorrect" else ())
            nbformat.write(notebook, root / f"home/all/{name}.ipynb")
        run_nbgrader("submit", "all", f"--student={student}")
    run_nbgrader("collect", "all")
    run_nbgrader("autograde", "all", "--Execute.timeout=300")
    return root


def get_grades(course_directory, student, name):
    """Return (autograded score, maximum score) by grade id. The score is None for manually graded cells."""
    with Gradebook(f"sqlite:///{course_directory}/gradebook.db", "bias") as gradebook:
        grades = gradebook.find_submission_notebook(name, "all", student).grades
        return {grade.name: (grade.auto_score, grade.max_score) for grade in grades}


@pytest.mark.parametrize("name", NAMES)
def test_nbgrader_release_equals_student_copy(course_directory, name):
    released = nbformat.read(course_directory / f"release/all/{name}.ipynb", as_version=4)
    assert [(cell.source, cell.metadata) for cell in released.cells] == [
        (cell.source, cell.metadata) for cell in read_notebook("student", name).cells
    ]


@pytest.mark.parametrize("name", NAMES)
def test_solution_gets_maximum_score(course_directory, name):
    grades = get_grades(course_directory, "correct", name)
    assert grades.pop("written-argument") == (None, WRITTEN_POINTS)
    assert [cell for cell, (score, points) in grades.items() if score != points] == []
    assert sum(score for score, _ in grades.values()) == AUTOGRADED_POINTS
    for cell in nbformat.read(course_directory / f"autograded/correct/all/{name}.ipynb", as_version=4).cells:
        assert ("HIDDEN TESTS" in cell.source) == get_grade_id(cell).startswith("check-")
        assert not any(
            "ename" in output or output.get("name") == "stderr" for output in cell.get("outputs", ())
        )


@pytest.mark.parametrize("name", NAMES)
def test_unmodified_notebook_scores_zero(course_directory, name):
    assert {score for score, _ in get_grades(course_directory, "unmodified", name).values()} == {0}


@pytest.mark.parametrize("name", NAMES)
def test_typical_mistakes_fail_their_checks(course_directory, name):
    grades = get_grades(course_directory, "incorrect", name)
    assert all(grades[f"check-{exercise}"][0] == 0 for exercise in MISTAKES[name[:2]])
    assert any(score for score, _ in grades.values())
