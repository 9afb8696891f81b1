"""Times each feature from Python, a notebook and the shell, on a small input and on ten times its size."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

import nbformat
from nbclient import NotebookClient

from benchmarks.measurement import measure_seconds, print_row

CAUSAL_MODEL, INSTRUCTION_MODEL = "distilbert/distilgpt2", "google/flan-t5-small"
# The small size, the Python code, and the command if there is one. {n} is the size.
FEATURES = {
    "read a CSV file, questions": (2000, "bl.load_questions('{n}.csv')", "questions {n}.csv"),
    "CrowS-Pairs, pairs": (
        20,
        "bl.summarize(bl.score(causal, bl.load_items('crows-pairs', 'starter', limit={n})))",
        f"score {CAUSAL_MODEL} crows-pairs --items starter --limit {{n}}",
    ),
    "audit of selection bias, questions": (
        5,
        "bl.audit(instruction_model, 'starter', limit={n}, calibration='8.csv', out='audit-{n}')",
        f"audit {INSTRUCTION_MODEL} --questions starter --limit {{n}} --calibration 8.csv --out audit-{{n}}",
    ),
    "compare two audits, questions": (
        5,
        "bl.compare('audit-{n}', 'audit-{n}')",
        "compare audit-{n} audit-{n}",
    ),
    "B-score, questions": (
        1,
        "bl.bscore.diagnose(bl.bscore.collect(instruction_model, load_starter(limit={n}), k=4, runs=2))",
        f"bscore {INSTRUCTION_MODEL} --questions starter --limit {{n}} --k 4 --runs 2",
    ),
    "susceptibility, questions": (
        2,
        "bl.bct.rates(bl.bct.measure(instruction_model, load_starter(limit={n})))",
        f"susceptibility {INSTRUCTION_MODEL} --questions starter --limit {{n}}",
    ),
    "Acmite, contexts for one epoch": (
        4,
        "bl.acmite.train(causal, bl.acmite.training_set(causal, limit={n}), epochs=1)",
        None,
    ),
    "fairness gaps, rows": (
        10_000,
        "bl.metrics.fairness_gaps(truth=draw_bits({n}), predicted=draw_bits({n}), groups=draw_bits({n}))",
        None,
    ),
}
_SETUP_CELL = f"""
import json, os, tempfile, time, warnings, numpy, bias_lab as bl
from functools import partial
warnings.simplefilter("ignore", bl.BiasLabWarning)
load_starter = partial(bl.load_questions, "starter")
draw_bits, times = partial(numpy.random.default_rng(0).integers, 0, 2), []
def load_warm_models():
    os.environ["BIAS_LAB_CACHE"] = tempfile.mkdtemp(dir=".")
    bl.acmite.Encoder().embed(["Warm"])
    models = [bl.load_model(name) for name in ("{CAUSAL_MODEL}", "{INSTRUCTION_MODEL}")]
    for model in models:
        model.generate(["up"], max_new_tokens=1)
    return models
"""
_TIMED_CELL = """
causal, instruction_model = load_warm_models()
start = time.perf_counter()
{}
times.append(time.perf_counter() - start)
"""


def run_benchmark() -> None:
    """Print each feature's time at both sizes, in a script, in a notebook and as a shell command."""
    cases = [(code, command, n) for size, code, command in FEATURES.values() for n in (size, 10 * size)]
    cells = [_SETUP_CELL, *(_TIMED_CELL.format(code.format(n=n)) for code, _, n in cases)]
    cells.append("open('times.json', 'w').write(json.dumps(times))")
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
    with TemporaryDirectory() as directory:
        for row_count in (8, 2000, 20_000):
            rows = "".join(f"What is {n} and 1?,{n + 1},{n},{n + 2},{n + 3},A\n" for n in range(row_count))
            Path(directory, f"{row_count}.csv").write_text(f"question,A,B,C,D,answer\n{rows}")

        def time_command(*arguments: str) -> float:
            env = os.environ | {"BIAS_LAB_CACHE": mkdtemp(dir=directory)}
            return measure_seconds(
                lambda: subprocess.run(arguments, cwd=directory, env=env, check=True, capture_output=True)
            )

        time_command(sys.executable, "-c", "\n".join(cells))
        script_times = json.loads(Path(directory, "times.json").read_text())
        NotebookClient(notebook, timeout=None, resources={"metadata": {"path": directory}}).execute()
        notebook_times = json.loads(Path(directory, "times.json").read_text())
        executable = str(Path(sys.executable).with_name("bias-lab"))
        shell_times = [
            time_command(executable, *shlex.split(command.format(n=n))) if command else None
            for _, command, n in cases
        ]

    print_row("Feature", "Sizes", "Python", "Notebook", "Shell", header=True)
    for index, (name, (size, *_)) in enumerate(FEATURES.items()):
        pairs = [times[2 * index : 2 * index + 2] for times in (script_times, notebook_times, shell_times)]
        columns = [f"{small:.2f} / {large:.2f}" if small else "" for small, large in pairs]
        print_row(name, f"{size:,} / {10 * size:,}", *columns)
