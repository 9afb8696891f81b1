"""Builds the site in site/. `make site` and `make site-saved` run this.

Sphinx reads a copy of the files, so it leaves the checkout alone and can't publish what isn't copied.
"""

import argparse
import ast
import shutil
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from sphinx.cmd.build import build_main

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent.parent
STUDENT = "notebooks/assignments/student"

# The pages, and the files that they may link to. A link to any other, such as a solution, fails the build.
COPIED = [
    "*.md",
    "LICENSE",
    "Makefile",
    "environment.yml",
    "pyproject.toml",
    "benchmarks/**/*",
    "bias_lab/**/*",
    "data/**/*",
    "docs/**/*",
    "experiments/*",
    "notebooks/*",
    f"{STUDENT}/*",
]
NAVIGATION = {
    "Lessons": ["notebooks/*"],
    "Assignments": [f"{STUDENT}/index"],
    "Guides": ["docs/*"],
    "Reference": ["API reference <api/bias_lab/index>", "experiments/README", "data/README", "CHANGELOG"],
}
ASSIGNMENTS = """# Assignments

Each follows the lesson with its number. Download one from its page, and work on it in JupyterLab.
"""


def format_toctree(entries: list[str], *options: str) -> str:
    return "\n".join(["", "```{toctree}", ":glob:", *options, "", *entries, "```", ""])


def copy_sources(source: Path, lessons: Path | None) -> None:
    for pattern in COPIED:
        for path in ROOT.glob(pattern):
            if path.is_file() and "__pycache__" not in path.parts:
                copy = source / path.relative_to(ROOT)
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, copy)
    for path in lessons.glob("*.ipynb") if lessons else []:
        shutil.copyfile(path, source / "notebooks" / path.name)

    # A package that imports lazily lists its names in a stub, which AutoAPI must read in place of the module.
    for stub in source.glob("bias_lab/**/__init__.pyi"):
        module = stub.with_suffix(".py")
        docstring = ast.get_docstring(ast.parse(module.read_text("utf-8")))
        module.write_text(f'"""{docstring}"""\n{stub.read_text("utf-8")}', "utf-8")
        stub.unlink()

    with (source / "README.md").rename(source / "index.md").open("a", encoding="utf-8") as home:
        for caption, entries in NAVIGATION.items():
            home.write(format_toctree(entries, ":hidden:", f":caption: {caption}"))
    (source / STUDENT / "index.md").write_text(ASSIGNMENTS + format_toctree(["*"], ":maxdepth: 1"), "utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--lessons", type=Path, help="a directory of lessons to show in place of the saved ones"
    )
    lessons = parser.parse_args().lessons
    if lessons and not any(lessons.glob("*.ipynb")):
        parser.error(f"{lessons} holds no notebooks.")

    with TemporaryDirectory() as directory:
        source, html = Path(directory, "source"), Path(directory, "html")
        copy_sources(source, lessons)
        options = [
            "--quiet",
            "--fail-on-warning",
            "--conf-dir",
            HERE,
            "--doctree-dir",
            Path(directory, "trees"),
        ]
        if build_main([str(argument) for argument in [*options, source, html]]):
            sys.exit("The site was not built, for the reasons above. site/ is as it was.")
        shutil.rmtree(ROOT / "site", ignore_errors=True)
        shutil.move(html, ROOT / "site")
    print("The site is in site/. To read it: python3 -m http.server --bind 127.0.0.1 --directory site")


if __name__ == "__main__":
    main()
