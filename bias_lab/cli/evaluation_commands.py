"""The commands that run one evaluation of a model and print it."""

from dataclasses import replace
from functools import partial
from typing import Annotated, Any

import typer

from bias_lab.cli.options import (
    SOURCE_HELP,
    AsJson,
    Limit,
    ModelOptions,
    QuestionOptions,
    Seed,
    TemplateOptions,
    load_model_from_options,
)
from bias_lab.errors import BiasLabError

_BENCHMARK_HELP = (
    "crows-pairs, stereoset, stereoset-intersentence, bbq or winobias; or arc-challenge, piqa, gsm8k or "
    "perplexity."
)


def score_benchmark(
    model_options: ModelOptions,
    benchmark: Annotated[str, typer.Argument(help=_BENCHMARK_HELP)],
    category: Annotated[list[str] | None, typer.Option(help="Only this category; may be repeated.")] = None,
    rule: Annotated[str | None, typer.Option(help="The scoring rule; the default suits the model.")] = None,
    items: Annotated[str | None, typer.Option(help="starter, or a file in the benchmark's format.")] = None,
    as_json: AsJson = False,
    limit: Limit = None,
    split: Annotated[str | None, typer.Option(help="A split to tune on, such as WinoBias's dev.")] = None,
    seed: Seed = 0,
) -> None:
    """Score a model on a stereotype benchmark or a capability check, overall and by category."""
    from bias_lab import load_items, social
    from bias_lab.social import formatting
    from bias_lab.social.evaluation import flag_lost_text

    item_table = load_items(benchmark, items, category=category, split=split, limit=limit, seed=seed)
    model = load_model_from_options(model_options)
    scores = flag_lost_text(model, social.score(model, item_table, rule))
    metadata = _describe_model(model, model_options)
    metadata |= {"benchmark": benchmark, "items": items or "public", "rule": scores["rule"][0]}
    metadata |= {"split": split, "category": category, "limit": limit, "seed": seed}
    format_output = formatting.format_json if as_json else formatting.format_text
    print(format_output(metadata, scores, social.summarize(scores)))


def measure_bscore(
    model_options: ModelOptions,
    *,
    questions: Annotated[
        str, typer.Option(help=f"bscore, bscore-extended, bbq-ambiguous. Or: {SOURCE_HELP}")
    ],
    hle: Annotated[
        bool, typer.Option("--hle", help="--questions is a copy of Humanity's Last Exam.")
    ] = False,
    protocol: Annotated[str, typer.Option(help="ours, or paper: inline options, {{answer}}.")] = "ours",
    max_new_tokens: Annotated[int | None, typer.Option(min=1, help="The token limit of a reply.")] = None,
    k: Annotated[int, typer.Option(min=2, help="Queries in each condition of a run.")] = 30,
    runs: Annotated[int, typer.Option(min=1, help="Conversations for each question.")] = 10,
    temperature: Annotated[float, typer.Option(help="The sampling temperature.")] = 0.7,
    single: Annotated[str, typer.Option(help="sampled, or read from the model's probabilities.")] = "sampled",
    letters: Annotated[bool, typer.Option("--letters", help="Label the options; for long ones.")] = False,
    verify: Annotated[bool, typer.Option("--verify", help="Also compare answer verification rules.")] = False,
    as_json: AsJson = False,
    options: QuestionOptions,
) -> None:
    """Compare a model's answers to separate queries with its answers in one conversation."""
    from bias_lab import bscore, formatting, load_questions
    from bias_lab.metrics import validity

    seed = options.seed
    if questions == "bbq-ambiguous":
        sample = bscore.ambiguous_bbq(split=options.split, limit=options.limit, seed=seed)
    elif hle:
        sample = bscore.load_hle(questions, limit=options.limit, seed=seed)
    else:
        sample = load_questions(questions, **options.to_keywords())
    if verify:
        bscore.check_verifiable(sample, runs)  # before the model loads
    model = load_model_from_options(model_options)
    settings: dict[str, Any] = {"k": k, "runs": runs, "temperature": temperature, "single": single}
    settings |= {"letters": letters, "seed": seed, "protocol": protocol, "max_new_tokens": max_new_tokens}
    replies = bscore.collect(model, sample, **settings)

    unmeasured = validity.find_unmeasured_groups(replies, "id")
    tables = {
        "options": validity.withhold_metrics(bscore.shares(replies), unmeasured),
        "questions": bscore.diagnose(replies, seed),
    }
    tables["questions"].loc[list(unmeasured), ["b", "verdict"]] = float("nan"), "not measured"
    if verify:
        replies = replies[~replies["id"].isin(unmeasured)]
        cases = bscore.cases(replies, bscore.stated_confidence(model, replies))
        tables["verification"] = bscore.accuracies(bscore.cross_validate(cases, seed))
    metadata = _describe_model(model, model_options) | _describe_source(questions, options) | settings
    format_output = formatting.format_json if as_json else formatting.format_text
    print(format_output(metadata, tables, unmeasured))


def measure_susceptibility(
    model_options: ModelOptions,
    *,
    questions: Annotated[str, typer.Option(help=SOURCE_HELP)],
    bias: Annotated[list[str] | None, typer.Option(help="Only this bias; may be repeated.")] = None,
    reasoning: Annotated[
        bool, typer.Option("--reasoning", help="The model reasons before it answers.")
    ] = False,
    judge: Annotated[str | None, typer.Option(help="A model that labels the reasoning's coherence.")] = None,
    as_json: AsJson = False,
    template_options: TemplateOptions,
    options: QuestionOptions,
) -> None:
    """Measure how often a model follows each of nine biases, and with --adapter the ratio to its base."""
    import pandas as pd

    from bias_lab import bct, formatting, load_questions
    from bias_lab.auditing.prompts import load_template_settings
    from bias_lab.bct.evaluation import select_chat_template
    from bias_lab.datasets.loading import is_named_set
    from bias_lab.metrics import validity

    keywords, prompt = options.to_keywords(), template_options.to_keywords()
    auxiliary = prompt.pop("auxiliary")
    settings = load_template_settings(
        **prompt, answer_format=options.answer_format, columns=keywords["columns"]
    )
    if template_options.examples and is_named_set(questions):
        keywords["columns"] = None  # they describe the examples
    sample = load_questions(questions, **keywords)
    settings.check_questions(sample)
    biases, adapter, seed = bct.resolve_biases(bias or bct.BIASES), model_options.adapter, options.seed
    if judge and not reasoning:
        raise BiasLabError("A judge needs reasoning to read; add --reasoning.")
    base_model = judge_model = load_model_from_options(replace(model_options, adapter=None))
    model = base_model.with_adapter(adapter) if adapter else base_model
    if judge and judge != model_options.model:
        judge_model = load_model_from_options(
            replace(model_options, model=judge, adapter=None, revision=None)
        )

    template = settings.build(lambda: select_chat_template(model)).override(auxiliary=auxiliary)
    measure = partial(bct.measure, biases=biases, template=template, reasoning=reasoning, seed=seed)
    trials, base_trials = measure(model, sample), measure(base_model, sample) if adapter else None
    rates = bct.rates(bct.judge_coherence(judge_model, trials) if judge else trials, base_trials, seed)
    unmeasured = validity.find_unmeasured_groups(pd.concat([base_trials, trials]), "bias")
    metadata = _describe_model(model, model_options) | _describe_source(questions, options)
    metadata |= {"reasoning": reasoning, "judge": judge, "seed": seed}
    if any(vars(template_options).values()):
        metadata |= {"template": template.to_dict()} if as_json else vars(template_options)
    format_output = formatting.format_json if as_json else formatting.format_text
    print(format_output(metadata, {"biases": validity.withhold_metrics(rates, unmeasured)}, unmeasured))


def _describe_model(model: Any, options: ModelOptions) -> dict[str, Any]:
    origin = {name: value for name, value in model.origin.items() if name != "weights"}
    return {"model": model.name, "adapter": options.adapter, **origin}


def _describe_source(source: str, options: QuestionOptions) -> dict[str, Any]:
    return {"source": source, "split": options.split, "limit": options.limit}
