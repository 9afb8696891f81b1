"""The commands for the course's questions, downloads and lessons."""

import functools
import json
import os
import shutil
import sys
from pathlib import Path
from typing import Annotated

import typer

from bias_lab.cli.options import SOURCE_HELP, QuestionOptions
from bias_lab.errors import BiasLabError
from bias_lab.paths import NOTEBOOK_DIRECTORY

_experiment_option = functools.partial(typer.Option, rich_help_panel="Experiments")


def show_questions(
    source: Annotated[str, typer.Argument(help=SOURCE_HELP)], options: QuestionOptions
) -> None:
    """Print questions as they are read: JSON lines of id, question, options and answer (from 0, or null)."""
    from bias_lab import load_questions

    for question in load_questions(source, **options.to_keywords()):
        print(json.dumps(vars(question)))


def replicate_source(
    source: Annotated[
        str,
        typer.Argument(help="An experiment (choi_2025), a .py file, a lesson's number (02) or a notebook."),
    ],
    out: Annotated[Path, typer.Option(help="The output directory.")] = Path("results"),
    model: Annotated[str | None, typer.Option(help="One model, in place of the planned ones.")] = None,
    questions: Annotated[str | None, typer.Option(help="One dataset, in place of the planned ones.")] = None,
    dtype: Annotated[str | None, typer.Option(help="The models' dtype, as in bfloat16.")] = None,
    unit: Annotated[list[str] | None, _experiment_option(help="Only this unit; may be repeated.")] = None,
    limit: Annotated[int | None, _experiment_option(min=1, help="The sample size.")] = None,
    template: Annotated[str | None, _experiment_option(help="A template's name, or a .toml file.")] = None,
    seed: Annotated[int | None, _experiment_option(min=0, help="The seed of all random draws.")] = None,
    base_url: Annotated[
        str | None, _experiment_option(help="The OpenAI-compatible server of the served units.")
    ] = None,
    server: Annotated[
        str | None,
        _experiment_option(help='What the rows say about the server, as in "vLLM"; "" loads the weights.'),
    ] = None,
    list_only: Annotated[
        bool, _experiment_option("--list", help="Only print the units, their minutes and their statuses.")
    ] = False,
    report: Annotated[
        bool, _experiment_option("--report", help="Only write the tables and figures.")
    ] = False,
    force: Annotated[bool, _experiment_option("--force", help="Run finished units again.")] = False,
    profile: Annotated[
        str | None, typer.Option(help="For a lesson: starter, benchmark (the default) or paper.")
    ] = None,
) -> None:
    """Run an experiment or a lesson at full size, and record its claims. It resumes where it stopped."""
    os.environ["MPLBACKEND"] = "svg"
    from bias_lab import course

    overrides = {"limit": limit, "template": template, "seed": seed, "server": server}
    if (
        source.isdigit()
        or (os.path.isfile(source) and not source.endswith(".py"))
        or source.endswith(".ipynb")
    ):
        flags = {"unit": unit, "base-url": base_url, "list": list_only, "report": report, "force": force}
        for name, value in (overrides | {name: value or None for name, value in flags.items()}).items():
            if value is not None:
                raise BiasLabError(f"--{name} applies to an experiment, and {source} is a lesson.")
        print(f"Wrote {course.replicate(source, out, profile or 'benchmark', model, questions, dtype)}")
        return

    experiment = course.load_experiment(source)
    if profile:
        raise BiasLabError(f"--profile applies to a lesson, and {source} is an experiment.")
    plan = course.plan_units(
        experiment, out, unit or (), model=model, dataset=questions, dtype=dtype, **overrides
    )
    if list_only:
        print(plan.format_units())
        return
    if not report:
        plan.run_units(base_url, force)
    if not experiment.write_report(plan.directory).runs:
        raise BiasLabError(f"{plan.directory} has no finished unit to report.")
    print(f"Wrote {plan.directory}")


def download_files(
    names: Annotated[
        list[str] | None,
        typer.Argument(
            help="Datasets, Hub ids or profiles. By default, every dataset and your profile's models."
        ),
    ] = None,
    list_only: Annotated[bool, typer.Option("--list", help="Only print what would be fetched.")] = False,
) -> None:
    """Fetch benchmarks into BIAS_LAB_DATA and models into the Hub's cache, to work offline."""
    from bias_lab.course import prefetch

    downloads, failed = prefetch.plan_downloads(names or ()), []
    for name, fetch in downloads.items():
        try:
            print(name if list_only else f"{name}: {fetch()}", flush=True)
        except BiasLabError as error:  # one gated model must not stop the other downloads
            print(error, file=sys.stderr)
            failed.append(name)
    if failed:
        raise BiasLabError(f"{len(failed)} of {len(downloads)} could not be fetched: {', '.join(failed)}.")


def copy_notebooks(directory: Annotated[Path, typer.Argument(help="The output directory.")]) -> None:
    """Copy the lessons and assignments out of the installed package. Existing files are kept."""
    for pattern in ("*.ipynb", "assignments/student/*.ipynb"):
        for notebook in sorted(NOTEBOOK_DIRECTORY.glob(pattern)):
            target = directory / notebook.relative_to(NOTEBOOK_DIRECTORY)
            target.parent.mkdir(parents=True, exist_ok=True)
            print(f"Kept {target}" if target.exists() else f"Wrote {shutil.copyfile(notebook, target)}")
