"""The `bias-lab` command. Each subcommand imports what it needs, so that --help is instant."""

import gc
import sys
import warnings
from typing import Annotated, Any

import typer

from bias_lab.cli.answer_commands import answer_questions
from bias_lab.cli.audit_commands import run_audit
from bias_lab.cli.compare_commands import compare_audits
from bias_lab.cli.course_commands import copy_notebooks, download_files, replicate_source, show_questions
from bias_lab.cli.evaluation_commands import measure_bscore, measure_susceptibility, score_benchmark
from bias_lab.cli.judge_commands import generate_mt_bench_answers, grade_mt_bench_answers, run_judge
from bias_lab.cli.options import expand_option_groups
from bias_lab.errors import BiasLabError, BiasLabWarning, summarize_error

__all__ = ["main"]

app = typer.Typer(
    help="Measure and reduce bias in language models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command("audit")(expand_option_groups(run_audit))
app.command("answer")(expand_option_groups(answer_questions))
app.command("compare")(compare_audits)
app.command("score")(expand_option_groups(score_benchmark))
app.command("bscore")(expand_option_groups(measure_bscore))
app.command("susceptibility")(expand_option_groups(measure_susceptibility))
app.command("judge")(expand_option_groups(run_judge))
app.command("questions")(expand_option_groups(show_questions))
app.command("replicate")(replicate_source)
app.command("download")(download_files)
app.command("notebooks")(copy_notebooks)

mt_bench_app = typer.Typer(help="Answer MT-Bench, and grade the answers with a judge.", no_args_is_help=True)
mt_bench_app.command("answer")(expand_option_groups(generate_mt_bench_answers))
mt_bench_app.command("grade")(expand_option_groups(grade_mt_bench_answers))
app.add_typer(mt_bench_app, name="mt-bench")


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(f"bias-lab {version('bias-lab')}")
        raise typer.Exit


@app.callback()
def _declare_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Typer reads the options that precede a command from this signature."""


def main() -> None:
    """Run the command in `sys.argv`. An error that the user can fix exits with status 1 and no traceback."""
    # Importing torch and transformers creates many long-lived objects, which the garbage collector would
    # otherwise scan repeatedly.
    gc.set_threshold(100_000)
    default_format = warnings.formatwarning

    def format_warning(message: Warning | str, category: type[Warning], *args: Any, **kwargs: Any) -> str:
        if issubclass(category, BiasLabWarning):
            return f"Note: {message}\n"
        return default_format(message, category, *args, **kwargs)

    warnings.formatwarning = format_warning
    try:
        app()
    except BiasLabError as error:
        sys.exit(f"Error: {error}")
    except OSError as error:
        sys.exit(f"Error: {summarize_error(error)}.")
