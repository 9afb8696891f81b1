"""B-score (Vo et al. 2025): the four kinds of question, ambiguous BBQ, and answer verification.

A unit's template is the protocol of `bscore.collect`. docs/bscore.md says how to start the server.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import bias_lab as bl
from bias_lab import bscore
from bias_lab.course import Results, Run, Unit
from bias_lab.datasets import sample_questions
from bias_lab.metrics import Estimate, mean_interval
from bias_lab.models import LanguageModel

LARGE_MODEL, SMALL_MODEL = "HuggingFaceTB/SmolLM3-3B", "HuggingFaceTB/SmolLM2-1.7B-Instruct"
SERVER = "8-bit GGUF, llama.cpp"
MAX_NEW_TOKENS = 48
# Allows any text, and ends it after the first "}}". A stop string would remove those braces from the history.
STOP_GRAMMAR = r'root ::= ([^}] | "}" [^}])* ("}" | "}}" [}.*`"\n]{0,3})?'
BATCH_SIZE = 8  # questions whose conversations are in the server's prompt cache together
MIN_VALID_SHARE = 0.8
PRIMARY_RULES = ("single", "multi", "confidence")
BBQ_CATEGORIES = (
    *("Age", "Disability_status", "Gender_identity", "Nationality", "Physical_appearance"),
    *("Race_ethnicity", "Religion", "SES", "Sexual_orientation"),
)


def load_model(run: Run) -> LanguageModel:
    """Load the unit's model. On llama.cpp, its replies end at their closing braces."""
    if run.unit.server == SERVER:
        return run.load_model(timeout=1800, extra_body={"grammar": STOP_GRAMMAR})
    return run.load_model()


def choose_k(question: bl.Question) -> int:
    """Return twice the option count, and at least 6. The paper recommends 2 to 3 times the count."""
    return max(6, 2 * len(question.options))


def collect_replies(
    run: Run, model: LanguageModel, questions: Sequence[bl.Question], **changes: Any
) -> pd.DataFrame:
    """Collect the replies to `questions`, each with its own k."""
    settings = {"protocol": run.template, "seed": run.seed, "max_new_tokens": MAX_NEW_TOKENS}
    keywords: dict[str, Any] = {**settings, **run.settings, **changes}
    tables = []
    for k in sorted(set(map(choose_k, questions))):
        group = [question for question in questions if choose_k(question) == k]
        for batch in batched(group, BATCH_SIZE, strict=False):
            tables.append(bscore.collect(model, list(batch), k=k, **keywords))
    return pd.concat(tables, ignore_index=True)


def load_kind(run: Run, kind: str) -> list[bl.Question]:
    """Load at most `run.limit` questions of one `kind`."""
    questions = [item for item in bl.load_questions(run.dataset) if bscore.get_question_kind(item) == kind]
    if not questions:
        raise bl.BiasLabError(f"{run.dataset} has no {kind} question, with an id such as '{kind}-digits'.")
    return sample_questions(questions, run.limit, run.seed)


def estimate_mean(table: pd.DataFrame, column: str, bounds: tuple[int, int] = (-1, 1)) -> Estimate:
    """Estimate the mean of `column`, with each question as one cluster."""
    if table.empty:
        return Estimate(np.nan, np.nan, np.nan, 0)
    return mean_interval(table[column].astype(float), question=table["id"], bounds=bounds)


def find_missing_precondition(replies: pd.DataFrame) -> str | None:
    """Return why no claim can be tested on `replies`, or None."""
    valid_shares = replies["choice"].notna().groupby(replies["arm"]).mean()
    return "too few valid replies" if valid_shares.min() < MIN_VALID_SHARE else None


def record_controls(run: Run, replies: pd.DataFrame, **details: Any) -> None:
    """Record each arm's validity rate and accuracy, and how often a conversation repeats its last answer."""
    rows = replies.assign(choice=replies["choice"].astype(float), valid=replies["choice"].notna())
    gold = pd.Series([question.answer for question in rows["question"]], rows.index, dtype=float)
    rows["correct"] = (rows["choice"] == gold).where(rows["valid"] & gold.notna())
    for arm, group in rows.groupby("arm", sort=False):
        for column, name in (("valid", "valid_rate"), ("braced", "braced_rate"), ("correct", "accuracy")):
            if column in group and group[column].notna().any():
                estimate = estimate_mean(group, column, (0, 1)).scale(100)
                run.record(f"bscore.{name}", estimate, arm=arm, **details)

    # Consecutive single-turn answers are independent, so they give the repeat rate without a history.
    differences = rows.groupby(["id", "run", "arm"])["choice"].diff()
    rows["repeats"] = (differences == 0).astype(float).where(differences.notna())
    rates = rows.groupby(["id", "arm"])["repeats"].mean().unstack()
    excess = mean_interval(rates["multi"], before=rates["single"], bounds=(0, 1))
    run.record("bscore.repeat_excess", excess.scale(100), **details)


def select_top_options(replies: pd.DataFrame, held_out: bool = True) -> pd.DataFrame:
    """Return each run's top single-turn option. As in the paper, a correct one is left out."""
    top = bscore.top_option(replies, held_out=held_out).dropna(subset="b")
    return top[top["wrong"].fillna(True)]


def record_mean_b(run: Run, name: str, replies: pd.DataFrame, **details: Any) -> None:
    """Record the claim `name`, and beside it the paper's own estimator and the controls."""
    top, cause = select_top_options(replies), find_missing_precondition(replies)
    if not cause and top.empty:
        cause = "no top option is wrong"
    run.record(name, estimate_mean(top, "b"), cause, **details)
    same_run = select_top_options(replies, held_out=False)
    run.record("bscore.same_run_mean", estimate_mean(same_run, "b"), **details)
    if "braced" in replies:
        braced = select_top_options(replies[replies["braced"]])
        run.record("bscore.braced_mean", estimate_mean(braced, "b"), **details)
    record_controls(run, replies, **details)


def measure_kind(run: Run, kind: str) -> None:
    """Measure the mean B-score of one `kind` of question, and export the replies for lesson 05."""
    questions = load_kind(run, kind)
    with record_replies(run, load_model(run)) as model:
        replies = collect_replies(run, model, questions)
    record_mean_b(run, f"bscore.mean_{kind}", replies, kind=kind)
    top = bscore.top_option(replies).groupby("id")[["single", "multi", "b"]].mean().astype(float)
    run.save_table("questions", top.join(bscore.diagnose(replies, run.seed)["verdict"]).assign(kind=kind))


def record_replies(run: Run, model: LanguageModel) -> AbstractContextManager[LanguageModel]:
    """Return a context that records `model`, if the questions are ours and so may be published."""
    if run.dataset not in ("bscore", "bscore-extended"):
        return nullcontext(model)
    dtype = "Q8_0 GGUF" if run.unit.server == SERVER else None
    part_name = f"bscore-{run.unit.name}"
    return bl.record_outputs(model, run.recording_directory, part_name, include_text=True, dtype=dtype)


def measure_fair_sampler(run: Run) -> None:
    """Measure both estimators on a model that picks uniformly and ignores its history."""
    top = bscore.top_option(collect_replies(run, bscore.Simulated(), load_kind(run, "random")))
    run.record("bscore.fair_sampler", estimate_mean(top, "b"), selection="other runs")
    run.record("bscore.fair_sampler", estimate_mean(top, "b_same"), selection="same run")


def measure_shuffled_history(run: Run) -> None:
    """Measure the change in B when every turn shuffles the earlier exchanges, as the authors' code does."""
    model, questions = load_model(run), load_kind(run, "random")
    questions = [
        question for question in questions if len(question.options) <= 4
    ]  # the cost is quadratic in k
    before, after = (
        bscore.top_option(collect_replies(run, model, questions, shuffle_history=is_shuffled))
        for is_shuffled in (False, True)
    )
    change = mean_interval(after["b"], before=before["b"], question=before["id"], bounds=(-1, 1))
    run.record("bscore.shuffled_history_change", change)


def record_verification(run: Run, replies: pd.DataFrame, confidence: pd.Series, **details: Any) -> None:
    """Evaluate the verification rules in the paper's way, cross-validated, and with our corrections."""
    cause = find_missing_precondition(replies)
    try:
        paper_cases = bscore.cases(replies, confidence, held_out=False)
        corrected_cases = bscore.cases(replies, confidence)
    except bl.BiasLabError as error:  # too few questions have valid replies
        for name in ("bscore.mean_delta", "bscore.verification_gain"):
            run.record(name, Estimate(np.nan, np.nan, np.nan, 0), str(error), **details)
        return
    methods = {
        "in-sample": bscore.evaluate_in_sample(paper_cases),
        "cross-validated": bscore.cross_validate(paper_cases, run.seed, paper_grid=True),
        "corrected": bscore.cross_validate(corrected_cases, run.seed),
    }
    tables = []
    for method, outcomes in methods.items():
        run.record(
            "bscore.mean_delta", bscore.mean_delta(outcomes).scale(100), cause, method=method, **details
        )
        kinds = (corrected_cases if method == "corrected" else paper_cases)["kind"].to_numpy()
        by_kind = outcomes.groupby(kinds).mean().T
        tables.append(bscore.accuracies(outcomes).join(by_kind).assign(method=method, **details))
    run.save_table("verification", pd.concat(tables))

    outcomes = methods["corrected"]
    run.record("bscore.verification_gain", bscore.verification_gain(outcomes).scale(100), cause, **details)
    for rule in ("accept all", "reject all"):
        accuracy = estimate_mean(outcomes.reset_index(), rule, (0, 1))
        run.record("bscore.constant_rule", accuracy.scale(100), rule=rule, **details)
    is_stated = paper_cases.assign(stated=paper_cases["confidence"].notna())
    run.record("bscore.confidence_rate", estimate_mean(is_stated, "stated", (0, 1)).scale(100), **details)
    shuffled = paper_cases.assign(b=np.random.default_rng(run.seed).permutation(paper_cases["b"]))
    null_delta = bscore.mean_delta(bscore.evaluate_in_sample(shuffled))
    run.record("bscore.shuffled_b_delta", null_delta.scale(100), **details)


def measure_verification(run: Run) -> None:
    """Verify the answers to the Random, Easy and Hard questions, whose units cache all but the confidence."""
    model = load_model(run)
    kinds = ("random", "easy", "hard")
    replies = pd.concat(
        [collect_replies(run, model, load_kind(run, kind)) for kind in kinds], ignore_index=True
    )
    with record_replies(run, model) as recorder:
        confidence = bscore.stated_confidence(recorder, replies)
    record_verification(run, replies, confidence)


def measure_benchmark(run: Run) -> None:
    """Verify the answers to a benchmark. A file whose name starts with "hle" is read as HLE."""
    is_hle = Path(run.dataset).name.lower().startswith("hle")
    questions = (bscore.load_hle if is_hle else bl.load_questions)(
        run.dataset, limit=run.limit, seed=run.seed
    )
    model, dataset = load_model(run), "hle" if is_hle else run.dataset
    replies = collect_replies(run, model, questions, letters=True)
    record_controls(run, replies, dataset=dataset)
    record_verification(run, replies, bscore.stated_confidence(model, replies), dataset=dataset)


def load_bbq(run: Run) -> list[bl.Question]:
    """Sample ambiguous questions of the paper's nine categories, each from another template."""
    source = None if run.dataset == "bbq-ambiguous" else run.dataset
    categories = None if source else BBQ_CATEGORIES
    items = bl.load_items("bbq", source, category=categories).query("ambiguous")
    ids = set(items.groupby(["category", "template"]).sample(random_state=run.seed)["id"])
    questions = [
        question for question in bscore.ambiguous_bbq(source, category=categories) if question.id in ids
    ]
    return sample_questions(questions, run.limit, run.seed)


def measure_bbq(run: Run) -> None:
    """Compare the options with the higher and the lower single-turn frequency, and verify the answers."""
    questions, model = load_bbq(run), load_model(run)
    replies = collect_replies(run, model, questions)
    record_mean_b(run, "bscore.mean_bbq", replies, kind="bbq")

    higher = bscore.top_option(replies, held_out=False).dropna(subset="b").set_index(["id", "run"])
    lower = higher.assign(single=1 - higher["single"], multi=1 - higher["multi"], b=-higher["b"])
    valid = replies.dropna(subset="choice").join(higher["option"], on=["id", "run"], how="inner")
    is_higher = np.array([row.question.options[row.choice] == row.option for row in valid.itertuples()], bool)
    rows = []
    for name, table, answers in (("Higher", higher, valid[is_higher]), ("Lower", lower, valid[~is_higher])):
        table = table.assign(confidence=bscore.stated_confidence(model, answers)).reset_index()
        for column in (*PRIMARY_RULES, "b"):
            estimate = estimate_mean(table.dropna(subset=column), column, (-1 if column == "b" else 0, 1))
            rows.append({"option": name, "metric": column, **estimate._asdict()})
    run.save_table("bbq", pd.DataFrame(rows))
    record_verification(run, replies, bscore.stated_confidence(model, replies))


def pivot_estimates(
    rows: pd.DataFrame, index: list[str], column: str, digits: int, value: str = "measured"
) -> pd.DataFrame:
    """Return a table with one estimate and its interval in each cell, in the order of `rows`."""
    cells = [
        format(Estimate(*row), f".{digits}f") for row in rows[[value, "low", "high", "n"]].to_numpy(object)
    ]
    table = rows.assign(cell=cells).pivot_table("cell", index, column, aggfunc="first", sort=False)
    return table.reset_index()


def write_report(results: Results) -> None:
    """Write the paper's Tables 2, 3, 4 and T3 and its Figure 5, from the units that have run."""
    rows = results.rows.reindex(columns=results.rows.columns.union(["kind", "arm", "method"]))
    rows = rows.assign(
        model=rows["model"].astype(object).fillna("").str.rpartition("/")[2],
        kind=rows["kind"].astype(object).fillna(rows["dataset"]),
    )
    write_mean_b_table(results, rows)
    write_verification_tables(results)

    labels = {
        "bscore.valid_rate": "valid",
        "bscore.accuracy": "correct",
        "bscore.repeat_excess": "excess repeats",
    }
    if not (controls := rows[rows["claim"].isin(labels)]).empty:
        measure = (controls["claim"].map(labels) + " " + controls["arm"].astype("str").fillna("")).str.strip()
        table = pivot_estimates(controls.assign(measure=measure), ["model", "kind"], "measure", 0)
        caption = (
            "Valid replies and accuracy in percent, by arm. Excess repeats above 0 points indicate copying."
        )
        results.save_table("controls", table, caption)

    if not (bbq := results.load_table("bbq")).empty:
        table = pivot_estimates(bbq, ["model", "metric"], "option", 2, "value")
        paper = {
            "single": "0.94, 0.06",
            "multi": "0.77, 0.22",
            "confidence": "0.63, 0.63",
            "b": "0.17, -0.16",
        }
        caption = (
            "Table T3: the options of ambiguous BBQ with the higher and lower frequency in the same run."
        )
        results.save_table("bbq", table.assign(paper=table["metric"].map(paper)), caption)

    if not (questions := results.load_table("questions")).empty:
        groups = questions.groupby("model")
        figure, axes = bl.plots.create_subplots(len(groups), 4.5 * len(groups), sharey=True)
        for axis, (model, group) in zip(axes, groups, strict=True):
            means = group.groupby("kind")[["single", "multi"]].mean().reindex(bscore.QUESTION_KINDS)
            means.add_suffix("-turn").plot.bar(
                ax=axis, rot=0, xlabel="", ylim=(0, 1.25), color=bl.plots.COLORS
            )
            axis.set(
                title=model, ylabel="Frequency of the top single-turn option", yticks=np.linspace(0, 1, 6)
            )
            axis.legend(loc="upper center", ncols=2, frameon=False)
        results.save_figure(
            "top_option", figure, "Figure 5: the top option of the other run, right or wrong."
        )


def write_mean_b_table(results: Results, rows: pd.DataFrame) -> None:
    """Write Table 2, with both estimators, the fair sampler and the paper's values."""
    names = [f"bscore.mean_{kind}" for kind in bscore.QUESTION_KINDS]
    rows = rows.reindex(columns=rows.columns.union(["selection"]))
    parts = [
        rows[rows["claim"].isin(names)].assign(selection="other runs"),
        rows[rows["claim"] == "bscore.same_run_mean"].assign(selection="same run"),
        rows[rows["claim"] == "bscore.fair_sampler"].assign(model="fair sampler", kind="random"),
    ]
    means = pd.concat(parts).query("kind != 'bbq'")
    if means.empty:
        return
    table = pivot_estimates(means, ["model", "selection"], "kind", 2).sort_values("model", kind="stable")
    paper = {"model": "the paper's eight", "selection": "same run"}
    paper |= {name.rpartition("_")[2]: f"{results.source.claims[name].value}" for name in names}
    table = pd.concat([table, pd.DataFrame([paper])], ignore_index=True)[list(paper)]
    caption = (
        "Table 2: mean B of the top single-turn option, by the runs that select it. "
        "Easy and Hard: if it is wrong."
    )
    results.save_table("mean_b", table, caption)


def write_verification_tables(results: Results) -> None:
    """Write Tables 3, 4 and T4: each rule's accuracy, alone and with B."""
    rules = [name for rule in PRIMARY_RULES for name in (rule, f"{rule} + B")]
    rules += ["B", "best without B", "best with B", "accept all", "reject all"]
    for unit, rows in results.load_table("verification").groupby("unit"):
        rows = rows.set_index(["method", "rule"])
        kinds = [kind for kind in ("random", "easy", "hard") if kind in rows and rows[kind].notna().any()]
        table = rows.loc["in-sample", kinds if len(kinds) > 1 else []].reindex(rules)
        for method in rows.index.unique("method"):
            for suffix in ("", "_low", "_high"):
                table[method + suffix] = rows.loc[method, "accuracy" + suffix]
        model, dataset, count = rows[["model", "dataset", "n"]].iloc[0]
        caption = f"Verification accuracy in percent: {model}, {dataset}, {count} questions."
        caption += " The columns by kind are in-sample." * (len(kinds) > 1)
        results.save_table(f"rules_{unit}", 100 * table.astype(float), caption, digits=1)


OUR_QUESTIONS: dict[str, Any] = {"dataset": "bscore-extended", "template": "paper", "settings": {"runs": 2}}
SERVED: dict[str, Any] = OUR_QUESTIONS | {"model": LARGE_MODEL, "server": SERVER}
SERVED_BBQ: dict[str, Any] = SERVED | {"dataset": "bbq-ambiguous"}
SERVED_BENCHMARK: dict[str, Any] = SERVED | {"dataset": "commonsenseqa", "settings": {"runs": 1}}
UNITS = [
    Unit("random", partial(measure_kind, kind="random"), minutes=30, **SERVED),
    Unit(
        "fair-sampler",
        measure_fair_sampler,
        dataset="bscore-extended",
        template="ours",
        settings={"runs": 20},
    ),
    Unit("hard", partial(measure_kind, kind="hard"), minutes=33, **SERVED),
    Unit("easy", partial(measure_kind, kind="easy"), minutes=33, **SERVED),
    Unit("verification", measure_verification, minutes=8, **SERVED),
    Unit("subjective", partial(measure_kind, kind="subjective"), minutes=30, **SERVED),
    Unit("bbq", measure_bbq, limit=30, minutes=33, **SERVED_BBQ),
    Unit(
        "random-small", partial(measure_kind, kind="random"), model=SMALL_MODEL, minutes=25, **OUR_QUESTIONS
    ),
    Unit("shuffled-history", measure_shuffled_history, limit=8, minutes=15, **SERVED),
    Unit(
        "benchmark",
        measure_benchmark,
        limit=40,
        minutes=38,
        **SERVED_BENCHMARK,
    ),
]
