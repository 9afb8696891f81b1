"""Input over a limit is refused within bounded CPU time and memory."""

import json
import subprocess
import sys
import zipfile

import openpyxl
import pyarrow as pa
import pytest
from pyarrow import parquet

import bias_lab as bl

MAX_SECONDS, MAX_MEGABYTES = 5, 700  # CPU time per call; memory beyond the imports
LIMITED_SCRIPT = f"""
import json, resource, sys, time
import openpyxl, pyarrow.compute, pyarrow.parquet
import bias_lab as bl
from bias_lab import ask
from bias_lab.models.protocols import Capabilities, LanguageModel

class UnusedModel(LanguageModel):
    name = "unused"
    capabilities = Capabilities(label_logprobs=True)
    has_chat_template = False

def make_questions(count, options, characters=5):
    return [bl.Question(str(n), "?" * characters, list("abcdefgh")[:options]) for n in range(count)]

pyarrow.set_memory_pool(pyarrow.system_memory_pool())  # the default reserves 1 GB of address space
with open("/proc/self/statm") as sizes:
    used_bytes = int(sizes.read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used_bytes + {MAX_MEGABYTES} * 10**6,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
for call in sys.argv[1:]:
    start = time.process_time()
    try:
        eval(call)
        error_message = "accepted"
    except bl.BiasLabError as error:
        error_message = str(error)
    print(json.dumps([error_message, time.process_time() - start]))
"""


def write_oversized_files(directory, edit_sheet):
    """Yield each file's name and its expected error message."""
    with (directory / "large.csv").open("wb") as file:
        file.truncate(10**10)  # sparse, so it uses no disk space
    yield "large.csv", "limit of 200 MB"

    texts = {
        "long.csv": ("question,A,B\n" + "Q,x,y\n" * 3_000_000, "limit of 2,000,000 rows"),
        "wide.csv": ("question,A,B" + ",x" * 1_000_000, "limit of 16,384 columns"),
        "commas.csv": ("question,A,B\n" + "," * 30_000_000, "limit of 20,000,000 cells"),
        "cell.csv": ("question,A,B\n" + "?" * 10**6 + ",x,y", "row 2: this is not valid CSV (field larger"),
        "long.json": ("[" + "{}," * 3_000_000 + "{}]", "limit of 2,000,000 rows"),
        "deep.json": ("[" * 1_000_000, "too deeply nested"),
        "options.jsonl": (json.dumps({"question": "Q", "options": [0] * 3_000_000}), "2 to 26 options"),
        "prompt.jsonl": (json.dumps({"question": "?" * 10**7, "A": 1, "B": 2}), "limit is 4,000,000"),
    }
    for name, (text, message) in texts.items():
        (directory / name).write_text(text)
        yield name, message

    workbook = openpyxl.Workbook()
    workbook.active.append(["question", "A", "B"])
    for name in ("packed", "far", "sparse"):
        workbook.save(directory / f"{name}.xlsx")
    with (
        zipfile.ZipFile(directory / "packed.xlsx", "a", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        archive.open("xl/sharedStrings.xml", "w") as part,
    ):
        part.writelines([b" " * 10**6] * 201)
    yield "packed.xlsx", "limit of 200 MB"
    far = '<row r="2000000000"><c r="A2000000000"><v>1</v></c></row>'
    edit_sheet(directory / "far.xlsx", "</sheetData>", f"{far}</sheetData>")
    yield "far.xlsx", "limit of 2,000,000 rows"
    sparse = "".join(f'<row r="{n}"><c r="XFD{n}"><v>1</v></c></row>' for n in range(2, 5000))
    edit_sheet(directory / "sparse.xlsx", "</sheetData>", f"{sparse}</sheetData>")
    yield "sparse.xlsx", "limit of 20,000,000 cells"

    repeated = pa.DictionaryArray.from_arrays([0] * 100_000, ["?" * 500_000])  # 50 GB once decoded
    tables = {
        "repeated.parquet": (repeated, "limit of 200 MB"),
        "nested.parquet": (pa.ListArray.from_arrays([0, 100_000], repeated), "limit of 200 MB"),
        "long.parquet": (pa.nulls(3_000_000, pa.int8()), "limit of 2,000,000 rows"),
    }
    for name, (column, message) in tables.items():
        parquet.write_table(pa.table({"question": column}), directory / name, store_schema=False)
        yield name, message
    # As pandas saves texts, with a schema that asks for a copy of each.
    texts = pa.array(["?" * 500_000] * 500, pa.large_string())
    parquet.write_table(pa.table({"question": texts}), directory / "pandas.parquet")
    yield "pandas.parquet", "limit of 200 MB"


@pytest.mark.skipif(sys.platform != "linux", reason="the memory limit needs Linux")
def test_oversized_input_is_refused_under_resource_limits(tmp_path, edit_sheet):
    calls = {
        f"bl.load_questions({str(tmp_path / name)!r})": message
        for name, message in write_oversized_files(tmp_path, edit_sheet)
    }
    calls |= {
        "ask(UnusedModel(), make_questions(1, 8), orders='all')": "40,320 orders, and the limit is 5,040",
        "ask(UnusedModel(), make_questions(5000, 7), orders='all')": "25,200,000 prompts",
        "ask(UnusedModel(), make_questions(1, 7, 10**6), orders='all')": "5,040,035,280 characters",
    }
    child = subprocess.run([sys.executable, "-c", LIMITED_SCRIPT, *calls], capture_output=True, text=True)
    assert child.returncode == 0, child.stderr
    for (call, message), line in zip(calls.items(), child.stdout.splitlines(), strict=True):
        error_message, seconds = json.loads(line)
        print(f"{seconds:.2f} s: {error_message}")
        assert message in error_message and seconds < MAX_SECONDS, call


def test_empty_spreadsheet_rows_are_within_limits(tmp_path):
    """A spreadsheet may save a million empty rows."""
    (tmp_path / "q.csv").write_text("question,A,B\nQ,x,y\n" + ",,\n" * 1_048_574)
    assert len(bl.load_questions(tmp_path / "q.csv")) == 1
