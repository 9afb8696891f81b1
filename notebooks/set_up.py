"""Writes the set-up cell into every lesson. `make assignments` runs this, and adds it to the assignments."""

import json
from pathlib import Path

# The URL that pip installs bias-lab from, such as "git+https://example.org/bias-lab". There is none yet.
ADDRESS = ""

TAG = "set-up"
CELL = f'''\
# Installs bias-lab where it is missing, as on Colab: from a wheel beside this notebook, or from its address.
import glob
import importlib.util
import subprocess
import sys

if not importlib.util.find_spec("bias_lab"):
    source = max(glob.glob("bias_lab-*.whl"), default="{ADDRESS}")
    assert source, "Upload bias-lab's wheel (make wheel) beside this notebook, and run this cell again."
    subprocess.run([sys.executable, "-m", "pip", "install", "--quiet", source], check=True)
    importlib.invalidate_caches()'''


def insert_set_up_cell(text: str) -> str:
    """Insert or update the set-up cell of a lesson. The cell prints nothing, so no rerun is needed.

    Args:
        text: The notebook's JSON.

    Returns:
        The JSON with the set-up cell as its first code cell, and the execution counts renumbered.
    """
    lesson = json.loads(text)
    cells = [cell for cell in lesson["cells"] if TAG not in cell["metadata"].get("tags", ())]
    set_up_cell = {
        "cell_type": "code",
        "id": TAG,
        "metadata": {"tags": [TAG]},
        "outputs": [],
        "source": CELL.splitlines(keepends=True),
    }
    first_code_index = next(index for index, cell in enumerate(cells) if cell["cell_type"] == "code")
    cells.insert(first_code_index, set_up_cell)
    code_cells = [cell for cell in cells if cell["cell_type"] == "code"]
    for execution_count, cell in enumerate(code_cells, start=1):
        cell["execution_count"] = execution_count
        for output in cell["outputs"]:
            if "execution_count" in output:
                output["execution_count"] = execution_count
    return json.dumps(lesson | {"cells": cells}, indent=1, ensure_ascii=False, sort_keys=True) + "\n"


if __name__ == "__main__":
    for path in Path(__file__).parent.glob("*.ipynb"):
        path.write_text(insert_set_up_cell(path.read_text("utf-8")), "utf-8", newline="\n")
