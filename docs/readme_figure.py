"""Extracts the README's figure from the saved output of lesson 02. `make outputs` runs this."""

from base64 import b64decode
from pathlib import Path

import nbformat

lesson = nbformat.read("notebooks/02_bias_node_pruning.ipynb", as_version=4)
[cell] = [cell for cell in lesson.cells if "readme-figure" in cell.metadata.get("tags", [])]
Path("docs/letter_shares.png").write_bytes(b64decode(cell.outputs[-1].data["image/png"]))
