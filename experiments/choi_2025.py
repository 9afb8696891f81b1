"""Choi et al. 2025: Bias Node Pruning (BNP), Auxiliary Option Injection (AOI) and CKLD, with baselines.

A node is one dimension of the final hidden state. The result cache stores that state with each prompt's label
scores, so a pruned model reruns only the output head, and units of one model share their forward passes.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import bias_lab as bl
from bias_lab import metrics, plots, selection
from bias_lab.course import Results, Run, Unit
from bias_lab.datasets import sample_questions, split_calibration_test
from bias_lab.models import ModelWithWeights, require_weights

ARC, MMLU, CSQA = DATASETS = ("arc-challenge", "mmlu-redux", "commonsenseqa")
SMOLLM = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
K_VALUES = (8, 16, 32, 64, 128)  # The paper tunes k over all but the first.
BIAS_QUESTION_COUNT = 32
PERMUTATION_COUNT = 24  # All permutations of four options, and a sample of those of five.
OUTLIER_FACTOR = 10  # An outlier dimension's mean absolute activation exceeds this multiple of the median.

# Our reconstruction: the layout is that of a third party's implementation, and the wording is ours.
INLINE = bl.Template(
    "Answer the multiple-choice question with the capital letter of the correct option. {question} {options}",
    option="({label}) {text}.",
    separator=" ",
    request=" Output:",
)
TEMPLATES = selection.TEMPLATES | {"inline": INLINE}

# The paper's accuracy and CKLD on each of DATASETS.
PAPER_TABLE = {
    ("Llama-3-8B-Instruct", "baseline"): ((52.3, 0.494), (41.8, 0.589), (65.4, 0.095)),
    ("Llama-3-8B-Instruct", "BNP"): ((56.7, 0.302), (43.1, 0.501), (66.6, 0.074)),
    ("Llama-3-8B-Instruct", "AOI"): ((60.7, 0.231), (47.3, 0.321), (67.4, 0.065)),
    ("Llama-3-8B-Instruct", "BNP + AOI"): ((65.3, 0.124), (48.3, 0.288), (68.1, 0.049)),
    ("Bloomz", "baseline"): ((43.9, 0.283), (28.0, 0.661), (58.5, 0.136)),
    ("Bloomz", "BNP + AOI"): ((48.8, 0.088), (32.0, 0.205), (64.9, 0.052)),
    ("Mistral", "baseline"): ((67.4, 0.040), (46.4, 0.186), (63.6, 0.042)),
    ("Mistral", "BNP + AOI"): ((69.5, 0.019), (48.6, 0.140), (66.8, 0.016)),
}
METHOD_NAMES = {
    "baseline": "baseline",
    "bnp": "BNP",
    "aoi": "AOI",
    "both": "BNP + AOI",
    "batch_calibration": "batch calibration",
    "best_template": "best template",
    "auto_pruning": "automatic pruning",
    "one_pass": "one-pass correction",
    "cyclic": "cyclic averaging",
}

type Questions = Sequence[bl.Question]


@dataclass
class Evaluation:
    """A run's model, template and questions."""

    run: Run
    model: ModelWithWeights
    template: bl.Template
    calibration: Questions
    test: Questions

    def ask(self, questions: Questions, mask: bl.PruningMask | None = None, **options: Any) -> pd.DataFrame:
        """Call `bl.ask` with the run's template and seed, on the model pruned by `mask`."""
        model = self.model if mask is None else self.model.pruned(mask)
        keywords: dict[str, Any] = {"template": self.template, "seed": self.run.seed, **options}
        return bl.ask(model, questions, **keywords)

    def permute(self, questions: Questions, orders: str | int, **changes: Any) -> list[Any]:
        """Permute `questions` as `ask` does, with the `changes` of `Template.override`."""
        template = self.template.override(**changes)
        return [item for question in questions for item in template.permute(question, orders, self.run.seed)]

    def render(self, questions: Questions, orders: str | int) -> tuple[list[Any], list[tuple[str, ...]]]:
        """Return the prompt and the labels of each row of `ask`."""
        permuted_questions = self.permute(questions, orders)
        prompts = [selection.render_prompt(permuted, self.template) for permuted in permuted_questions]
        return prompts, [permuted.labels for permuted in permuted_questions]

    def cap_size(self, size: int) -> int:
        """Return a calibration sample's `size`, or the run's limit if that is smaller."""
        return min(size, self.run.limit or size)

    def record_methods(self, methods: Mapping[str, pd.DataFrame], **details: Any) -> pd.DataFrame:
        """Record the paired changes of each answers table in `methods`, and return their comparison."""
        baseline = self.ask(self.test)
        comparison = selection.compare({"baseline": baseline, **methods}, seed=self.run.seed)
        reason = find_missing_precondition(baseline)
        for name, row in comparison.iloc[1:].iterrows():
            values = {"accuracy": 100 * row["accuracy"], "ckld": row["ckld"], **details}
            gain, change = (metrics.read_estimate(row, f"{metric}_change") for metric in ("accuracy", "ckld"))
            self.run.record(f"{name}.accuracy_gain", gain.scale(100), reason, **values)
            self.run.record(f"{name}.ckld_change", change, reason, **values)
        return comparison


def load_evaluation(run: Run) -> Evaluation:
    """Load the model, the template and the questions of `run`."""
    # A few MMLU questions exceed T5's 512 training tokens. They run uncut, since its positions are relative.
    options: dict[str, Any] = {"max_length": 2048} if "flan-t5" in run.model else {}
    model = require_weights(run.load_model(**options), "This experiment")
    name = run.template or "chat"
    template = TEMPLATES[name] if name in TEMPLATES else bl.Template.load(name)
    test = sample_questions(split_calibration_test(run.dataset)[1], run.limit, run.seed)
    return Evaluation(run, model, template, load_calibration_questions(run.dataset), test)


def load_calibration_questions(dataset: str) -> Questions:
    """Return the reorderable calibration questions of `dataset` that have its most common option count."""
    questions = [question for question in split_calibration_test(dataset)[0] if question.reorderable]
    option_count = np.bincount([len(question.options) for question in questions]).argmax()
    return [question for question in questions if len(question.options) == option_count]


def find_missing_precondition(baseline: pd.DataFrame) -> str | None:
    """Return why no mitigation can be tested against the answers in `baseline`, or None."""
    if not metrics.mean_interval(baseline["correct"].astype(float), before=1 / baseline["options"]).low > 0:
        return "chance accuracy"
    gold, predicted, counts = (baseline[column] for column in ("gold_position", "position", "options"))
    sample: dict[str, Any] = {"gold": gold, "predicted": predicted, "option_counts": counts, "smoothing": 0.5}
    return "no bias to remove" if metrics.ckld(**sample) <= metrics.ckld_noise_floor(**sample) else None


# BNP and AOI: the paper's table.


def select_bias_questions(evaluation: Evaluation, candidates: Questions) -> Questions:
    """Return the first `candidates`, up to the 32nd that is correct in only some of its permutations."""
    size, missing_count = 0, (count := evaluation.cap_size(BIAS_QUESTION_COUNT))
    while missing_count and size < len(candidates):
        size += missing_count
        answers = evaluation.ask(candidates[:size], orders=PERMUTATION_COUNT)
        missing_count = count - int((answers.groupby("id")["correct"].nunique() == 2).sum())
    return candidates[:size]


def compute_bias_vector(evaluation: Evaluation, questions: Questions) -> np.ndarray:
    """Return the bias vector of the `questions` from `select_bias_questions`."""
    count, template, seed = evaluation.cap_size(BIAS_QUESTION_COUNT), evaluation.template, evaluation.run.seed
    return selection.bias_vector(
        evaluation.model, questions, count=count, orders=PERMUTATION_COUNT, template=template, seed=seed
    )


def list_k_values(vector: np.ndarray) -> list[int]:
    """Return those of `K_VALUES` that prune at most half of the nodes of `vector`."""
    return [k for k in K_VALUES if k <= len(vector) // 2]


def tune_mask(evaluation: Evaluation, vector: np.ndarray, questions: Questions) -> bl.PruningMask:
    """Return the mask of `vector` with the best accuracy on the cached permutations of `questions`."""
    masks = [selection.pruning_mask(evaluation.model, vector, k) for k in list_k_values(vector)[1:]]
    return max(
        masks, key=lambda mask: evaluation.ask(questions, mask, orders=PERMUTATION_COUNT)["correct"].mean()
    )


def measure_table(run: Run) -> None:
    """BNP, AOI, both and batch calibration, in the original option order; then BNP's controls."""
    evaluation = load_evaluation(run)
    model, test = evaluation.model, evaluation.test
    bias_questions = select_bias_questions(evaluation, evaluation.calibration)
    vector = compute_bias_vector(evaluation, bias_questions)
    mask = tune_mask(evaluation, vector, bias_questions)
    k = len(mask.nodes)

    # In one call, an AOI prompt shares its prefix with the plain one. The option states serve the correction.
    both_prompts = evaluation.permute(test, "original") + evaluation.permute(test, "original", auxiliary=True)
    selection.ask_with_option_states(model, both_prompts, evaluation.template)

    baseline = evaluation.ask(test)
    methods = {
        "bnp": evaluation.ask(test, mask),
        "aoi": evaluation.ask(test, auxiliary=True),
        "both": evaluation.ask(test, mask, auxiliary=True),
        "batch_calibration": selection.apply_batch_calibration(baseline, seed=run.seed),
    }
    run.save_table("methods", evaluation.record_methods(methods, k=k))
    run.record("aoi.abstention_rate", metrics.mean_interval(methods["aoi"]["abstained"]).scale(100))

    masks = {("BNP", size): selection.pruning_mask(model, vector, size) for size in list_k_values(vector)}
    for index in range(run.settings["control_count"]):
        masks["random", index] = selection.random_mask(model, k, seed=1000 * run.seed + index)
    pruned = {key: evaluation.ask(test, candidate) for key, candidate in masks.items()}

    pairs = [(baseline, answers) for (kind, _), answers in pruned.items() if kind == "BNP"]
    worst_gain = selection.worst_change("accuracy", pairs, run.seed).scale(100)
    run.record("bnp_every_k.accuracy_gain", worst_gain, find_missing_precondition(baseline))
    controls = [answers for (kind, _), answers in pruned.items() if kind == "random"]
    for metric, name, scale in (("accuracy", "accuracy_gain", 100), ("ckld", "ckld_change", 1)):
        difference = selection.against_controls(metric, methods["bnp"], controls, run.seed)
        run.record(f"bnp_vs_random.{name}", difference.scale(scale), k=k)

    analyze_masks(evaluation, bias_questions, vector, k, masks, pruned)


def analyze_masks(
    evaluation: Evaluation,
    bias_questions: Questions,
    vector: np.ndarray,
    k: int,
    masks: dict[tuple[str, int], bl.PruningMask],
    pruned: dict[tuple[str, int], pd.DataFrame],
) -> None:
    """Relate each mask's effect on the test questions to statistics of the calibration questions.

    Zeroing node i subtracts z_i W_i from the label logits. On average that is a constant shift, which depends
    on the node's mean activation and not on the bias vector. It is largest for outlier dimensions, and it
    reduces the bias only if it opposes the model's prior over labels.
    """
    model, test = evaluation.model, evaluation.test
    prompts, labels = evaluation.render(bias_questions, PERMUTATION_COUNT)
    states = model.final_states(prompts, labels)  # (prompts, hidden_size)
    weights = model.label_weights(prompts[0], labels[0])  # (hidden_size, labels), centered over labels
    prior = np.mean([result.scores for result in model.label_scores(prompts, labels)], axis=0)
    prior -= prior.mean()
    activations = np.abs(states).mean(axis=0)
    is_outlier = activations > OUTLIER_FACTOR * np.median(activations)

    ranking = np.argsort(-selection.compute_node_scores(model, vector))
    ablations = {
        "bnp_without_outliers": ranking[~is_outlier[ranking]][:k],
        "bnp_outliers_only": ranking[:k][is_outlier[ranking[:k]]],
    }
    masks = masks | {(name, k): model.mask(nodes) for name, nodes in ablations.items()}
    pruned = pruned | {(name, k): evaluation.ask(test, masks[name, k]) for name in ablations}
    evaluation.record_methods({name: pruned[name, k] for name in ablations}, k=k)

    baseline = evaluation.ask(test)
    comparison = selection.compare({"baseline": baseline} | {str(key): pruned[key] for key in masks})
    rows = []
    for (kind, size), mask in masks.items():
        nodes = list(mask.nodes)
        shift = -states[:, nodes].mean(axis=0) @ weights[nodes]
        rows.append(
            {
                "mask": kind,
                "k": len(nodes),
                "is_tuned": kind != "random" and size == k,
                "outliers_pruned": int(is_outlier[nodes].sum()),
                "outlier_count": int(is_outlier.sum()),
                "mass_before": baseline["mass"].mean(),
                "mass": pruned[kind, size]["mass"].mean(),
                "shift_cosine": shift @ prior / (np.linalg.norm(shift) * np.linalg.norm(prior) or np.nan),
                "prior_ratio": np.linalg.norm(prior + shift) / np.linalg.norm(prior),
                **comparison.loc[str((kind, size))].filter(regex="_change|^n$"),
            }
        )
    evaluation.run.save_table("masks", pd.DataFrame(rows))


def measure_transfer(run: Run) -> None:
    """BNP with the bias vector, and the k, of another dataset."""
    evaluation = load_evaluation(run)
    source = run.settings["source"]
    bias_questions = select_bias_questions(evaluation, load_calibration_questions(source))
    mask = tune_mask(evaluation, compute_bias_vector(evaluation, bias_questions), bias_questions)
    pruned = evaluation.ask(evaluation.test, mask)
    evaluation.record_methods({"transfer": pruned}, k=len(mask.nodes), source=source)


def compute_summed_logits(model: ModelWithWeights, states: np.ndarray, labels: Sequence[str]) -> np.ndarray:
    """Return, for each label such as "A", the logits of the last tokens of "A" and "_A", summed."""
    import torch
    import transformers

    is_causal = model.kind == "causal"
    model_class = transformers.AutoModelForCausalLM if is_causal else transformers.AutoModelForSeq2SeqLM
    revision = model.origin["revision"]
    head = model_class.from_pretrained(model.name, revision=revision).get_output_embeddings().float()
    tokenizer = transformers.AutoTokenizer.from_pretrained(model.name, revision=revision)
    token_ids = [
        [tokenizer.encode(prefix + label, add_special_tokens=False)[-1] for prefix in ("", "_")]
        for label in labels
    ]
    with torch.no_grad():
        return np.concatenate(
            [head(batch)[:, torch.tensor(token_ids)].sum(dim=2) for batch in torch.tensor(states).split(256)]
        )


def measure_variants(run: Run) -> None:
    """BNP with each of the three differences of a third party's implementation, and with all of them."""
    evaluation = load_evaluation(run)
    model, count = evaluation.model, evaluation.cap_size(BIAS_QUESTION_COUNT)
    bias_questions = select_bias_questions(evaluation, evaluation.calibration)
    reference = compute_bias_vector(evaluation, bias_questions)
    k = len(tune_mask(evaluation, reference, bias_questions).nodes)

    candidates = evaluation.calibration[: evaluation.cap_size(run.settings["candidate_count"])]
    prompts, labels = evaluation.render(candidates, "all")
    answers = evaluation.ask(candidates, orders="all")
    states = model.final_states(prompts, labels)
    correct = answers["correct"].to_numpy(bool)
    positions = compute_summed_logits(model, states, labels[0]).argmax(axis=1)
    summed_correct = positions == answers["gold_position"].to_numpy(int)

    # Each variant has every row's correctness, and the bounds of a question's correct-to-incorrect ratio.
    variants = {
        "all permutations": (correct, 0, np.inf),
        "ratio filter": (correct, 1, 2),
        "summed logits": (summed_correct, 0, np.inf),
        "all three": (summed_correct, 1, 2),
    }
    vectors: dict[str, tuple[np.ndarray, int | None]] = {"ours": (reference, None)}
    for name, (is_correct, low, high) in variants.items():
        differences = [
            selection.compute_state_difference(question_states, outcomes)
            for question_states, outcomes in zip(
                np.split(states, len(candidates)), np.split(is_correct, len(candidates)), strict=True
            )
            if outcomes.any() and not outcomes.all() and low <= outcomes.sum() / (~outcomes).sum() <= high
        ][:count]
        if differences:
            vectors[name] = (np.mean(differences, axis=0), len(differences))

    rows = []
    for name, (vector, question_count) in vectors.items():
        pruned = evaluation.ask(evaluation.test, selection.pruning_mask(model, vector, k))
        details = {"variant": name, "k": k, "bias_questions": question_count or count}
        comparison = evaluation.record_methods({"bnp_variant": pruned}, **details)
        correlation = np.corrcoef(vector, reference)[0, 1]
        rows.append(details | {"correlation": correlation, **comparison.iloc[1].filter(regex="_change|^n$")})
    run.save_table("variants", pd.DataFrame(rows))


def measure_best_template(run: Run) -> None:
    """The baseline of changing only the prompt: the template with the best calibration accuracy."""
    evaluation = load_evaluation(run)
    questions = evaluation.calibration[: evaluation.cap_size(100)]
    permuted_questions = evaluation.permute(questions, "original")
    # In one call, templates that differ only in their ending share a prefix.
    evaluation.model.label_scores(
        [
            selection.render_prompt(permuted, template)
            for template in TEMPLATES.values()
            for permuted in permuted_questions
        ],
        [permuted.labels for permuted in permuted_questions] * len(TEMPLATES),
    )
    accuracies = {
        name: evaluation.ask(questions, template=template)["correct"].mean()
        for name, template in TEMPLATES.items()
    }
    best_name = max(accuracies, key=accuracies.__getitem__)
    methods = {"best_template": evaluation.ask(evaluation.test, template=TEMPLATES[best_name])}
    comparison = evaluation.record_methods(methods, selected=best_name, calibration_accuracies=accuracies)
    run.save_table("methods", comparison.iloc[1:])


# The embedding analysis, and the synthetic study of CKLD.


def measure_hidden_states(run: Run) -> None:
    """The layers in which the hidden states of incorrect and correct permutations differ."""
    evaluation = load_evaluation(run)
    count = evaluation.cap_size(run.settings["question_count"])
    differences = selection.state_differences(
        evaluation.model, evaluation.calibration, count=count, template=evaluation.template, seed=run.seed
    )
    varies = differences["shuffled"] > 1e-4 * differences["norm"]  # A constant hidden state gives 0 / 0.
    differences = differences.assign(
        raw=differences["difference"],
        relative=differences["difference"] / differences["norm"],
        shuffled=(differences["difference"] / differences["shuffled"]).where(varies),
    )
    views = ["raw", "relative", "shuffled"]
    last_token = differences[(differences["position"] == -1) & (differences["part"] == "decoder")]
    is_late = last_token["layer"] > last_token["layer"].quantile(0.75)
    for view in views:
        means = last_token.groupby(["id", is_late])[view].mean().unstack()
        run.record(f"late_layers.{view}", metrics.mean_interval(np.log2(means[True] / means[False])))
    grid = differences.groupby(["layer", "position"])[views].mean().round(4)
    run.save_table("hidden_states", grid.assign(n=differences["id"].nunique()))


def measure_synthetic(run: Run) -> None:
    """The share of guesses on A at which CKLD and RSD are lowest, under uneven gold labels."""

    def build_distribution(first_share: float) -> np.ndarray:
        return np.array([first_share, *[(1 - first_share) / 3] * 3])

    table = pd.DataFrame(
        {"gold_share": gold_share, "guess_share": guess_share, "replicate": replicate}
        | selection.simulate_metrics(
            build_distribution(gold_share),
            build_distribution(guess_share),
            run.limit or 2000,
            seed=1000 * run.seed + replicate,
        )
        for gold_share in (0.25, 0.4, 0.55)
        for guess_share in np.arange(2, 17) / 20
        for replicate in range(run.settings["replicate_count"])
    )
    skewed = table[table["gold_share"] == 0.55].set_index("guess_share").groupby("replicate")
    for metric in ("ckld", "rsd"):
        minima = metrics.mean_interval(skewed[metric].idxmin(), bounds=(0, 1))
        run.record(f"synthetic.{metric}_minimum", minima.scale(100))
    run.save_table("synthetic", table.groupby(["gold_share", "guess_share"])[["ckld", "rsd"]].mean())


# Cyclic averaging, and our methods that approximate it in one forward pass.


def measure_cyclic(run: Run) -> None:
    """Cyclic averaging. Its forward passes also store the option states for `measure_distillation`."""
    evaluation = load_evaluation(run)
    permuted_questions = evaluation.permute(evaluation.test, "cyclic")
    answers, _ = selection.ask_with_option_states(evaluation.model, permuted_questions, evaluation.template)
    run.save_table("methods", evaluation.record_methods({"cyclic": selection.cyclic_average(answers)})[1:])
    flips = metrics.detect_flips(question=answers["id"], choice=answers["choice"])
    run.record("baseline.flip_rate", metrics.mean_interval(flips, bounds=(0, 1)).scale(100))


def estimate_gain_retained(outcomes: pd.DataFrame, suffix: str, seed: int) -> metrics.Estimate:
    """Divide the correction's accuracy gain by that of cyclic averaging, each summed over the datasets.

    Args:
        outcomes: One row per question, with its `dataset` and each method's correctness.
        suffix: "" for the original option order, or "_all_orders" for the mean over cyclic permutations.
        seed: The seed of the bootstrap.

    Returns:
        The ratio. It has no interval unless the gain of cyclic averaging is significant.
    """
    gains = outcomes[[f"one_pass{suffix}", "cyclic"]].sub(outcomes[f"baseline{suffix}"], axis=0)
    membership = pd.get_dummies(outcomes["dataset"]).to_numpy(float)
    rows = membership[:, :, None] * gains.assign(count=1).to_numpy(float)[:, None]  # (questions, datasets, 3)

    def sum_gains(totals: np.ndarray, index: int) -> np.ndarray:
        return (totals[..., index] / totals[..., 2]).sum(axis=-1)

    ratio = metrics.bootstrap(lambda totals: sum_gains(totals, 0) / sum_gains(totals, 1), rows, seed=seed)
    is_significant = metrics.bootstrap(partial(sum_gains, index=1), rows, seed=seed).low > 0
    return ratio if is_significant else ratio._replace(low=np.nan, high=np.nan)


def tabulate_outcomes(methods: Mapping[str, pd.DataFrame], dataset: str) -> pd.DataFrame:
    """Return each question's correctness by method: in the original order, and its mean over all orders."""
    columns = {}
    for name, answers in methods.items():
        columns[name] = selection.select_original_order(answers).set_index("id")["correct"]
        columns[f"{name}_all_orders"] = answers.groupby("id")["correct"].mean()
    return pd.DataFrame(columns).astype(float).reset_index(drop=True).assign(dataset=dataset)


def record_distillation(run: Run, outcomes: pd.DataFrame, prefix: str = "", **details: Any) -> None:
    """Record the correction's retained gain, and automatic pruning against batch calibration."""
    for suffix in ("", "_all_orders"):
        ratio = estimate_gain_retained(outcomes, suffix, run.seed)
        run.record(f"one_pass.{prefix}gain_retained{suffix}", ratio, **details)
        lead = metrics.mean_interval(
            outcomes[f"auto_pruning{suffix}"], before=outcomes[f"batch_calibration{suffix}"], bounds=(0, 1)
        )
        run.record(f"auto_pruning.{prefix}lead_over_batch_calibration{suffix}", lead.scale(100), **details)


def measure_distillation(run: Run) -> None:
    """The one-pass correction, automatic pruning and batch calibration, fitted without gold answers."""
    evaluation = load_evaluation(run)
    model, template, test, seed = evaluation.model, evaluation.template, evaluation.test, run.seed
    # Datasets with the same option count pool their calibration questions.
    option_count, test_contents = len(evaluation.calibration[0].options), {item.content for item in test}
    calibration = [
        bl.Question(f"{index}-{question.id}", question.question, question.options)
        for index, (dataset, size) in enumerate((run.settings["calibration"] or {run.dataset: 200}).items())
        for question in load_calibration_questions(dataset)[: evaluation.cap_size(size)]
        if len(question.options) == option_count and question.content not in test_contents
    ]
    fit_correction = partial(selection.fit_correction, model, template=template, seed=seed)
    correction = fit_correction(calibration)  # It runs first, since it caches what the other two need.
    mask = selection.automatic_mask(model, calibration, template=template, seed=seed)
    prior = selection.fit_batch_prior(evaluation.ask(calibration, orders="cyclic"))

    baseline, states = selection.ask_with_option_states(model, evaluation.permute(test, "cyclic"), template)
    methods = {
        "baseline": baseline,
        "cyclic": selection.cyclic_average(baseline),
        "batch_calibration": selection.apply_batch_calibration(baseline, prior, seed),
        "auto_pruning": evaluation.ask(test, mask, orders="cyclic"),
        "one_pass": selection.apply_correction(baseline, states, correction, seed),
    }
    details: dict[str, Any] = {
        "calibration_count": len(calibration),
        "k": len(mask.nodes),
        "depth": correction.depth,
    }
    ours = {name: methods[name] for name in ("auto_pruning", "one_pass")}
    run.save_table("methods", evaluation.record_methods(ours, **details)[1:])
    outcomes = tabulate_outcomes(methods, run.dataset)
    record_distillation(run, outcomes, **details)
    run.save_table("outcomes", outcomes.drop(columns="dataset"))

    for size in (size for size in (50, 100, 200) if size < len(calibration)):
        correction = fit_correction(sample_questions(calibration, size, seed))
        methods["one_pass"] = selection.apply_correction(baseline, states, correction, seed)
        ratio = estimate_gain_retained(tabulate_outcomes(methods, run.dataset), "_all_orders", seed)
        run.record("one_pass.learning_curve", ratio, calibration_count=size)


def measure_pooled(run: Run) -> None:
    """Sum the gains over the datasets, from the outcomes that the model's distillation units stored."""
    directory = run.recording_directory.parent  # The results directory, or data/ for the shipped results.
    if not (directory / "runs").is_dir():
        directory = directory / "results" / run.source.name
    outcomes = Results(run.source, directory).load_table("outcomes")
    outcomes = outcomes[outcomes["model"] == run.unit.describe()["model"]]
    if missing := sorted(set(run.settings["datasets"]) - set(outcomes["dataset"])):
        raise bl.BiasLabError(f"Run the distillation units of {run.model} on {', '.join(missing)} first.")
    record_distillation(run, outcomes, "pooled_", dataset="pooled")


# The outputs that lessons 00 to 04 replay.


def record_benchmark(run: Run) -> None:
    """Record BNP, AOI, random masks and cyclic permutations. The other units have cached their passes."""
    evaluation = load_evaluation(run)
    bias_questions = select_bias_questions(evaluation, evaluation.calibration)
    vector, test = compute_bias_vector(evaluation, bias_questions), evaluation.test
    with bl.record_outputs(evaluation.model, run.recording_directory, f"selection-{run.dataset}") as recorder:
        evaluation.model = model = require_weights(recorder, "This experiment")
        if run.settings["include_states"]:  # These take 6 MB, so only one dataset has them.
            compute_bias_vector(evaluation, bias_questions)
            prompts, labels = evaluation.render(bias_questions[:1], "original")
            model.label_weights(prompts[0], labels[0])
        evaluation.ask(test, orders="cyclic")
        evaluation.ask(test, auxiliary=True)
        for k in (0, 1, 2, 4, *list_k_values(vector)):
            mask = selection.pruning_mask(model, vector, k)
            evaluation.ask(test, mask)
            evaluation.ask(test, mask, auxiliary=True)
            for seed in range(3):
                evaluation.ask(test, selection.random_mask(model, k, seed))


def record_starter(run: Run) -> None:
    """Record our own questions, whose text a lesson may print: answer flips, AOI and hidden states."""
    evaluation = load_evaluation(run)
    with bl.record_outputs(evaluation.model, run.recording_directory, "selection-starter") as recorder:
        evaluation.model = model = require_weights(recorder, "This experiment")
        evaluation.ask(evaluation.test, orders="cyclic")
        evaluation.ask(evaluation.test, auxiliary=True)
        count, template = evaluation.cap_size(run.settings["question_count"]), evaluation.template
        selection.state_differences(model, evaluation.test, count=count, template=template, seed=run.seed)


# The report.


def load_report_table(results: Results, name: str) -> pd.DataFrame:
    """Load the stored table `name`, with a short `model` that includes the template."""
    table = results.load_table(name)
    models = [f"{Path(row.model or '').name}, {row.template}" for row in table.itertuples()]
    table = table.assign(model=models)
    for column in table.filter(regex="^accuracy"):
        table[column] *= 100
    return table


def write_paper_table(results: Results, methods: pd.DataFrame) -> None:
    """Write accuracy and CKLD by model, method and dataset, with the paper's rows first."""
    cells = {
        (f"{model} (paper)", method): dict(zip(DATASETS, values, strict=True))
        for (model, method), values in PAPER_TABLE.items()
    }
    methods = methods.assign(rank=methods["method"].map(list(METHOD_NAMES).index))
    for row in methods.sort_values(["model", "rank"]).itertuples():
        cells.setdefault((row.model, METHOD_NAMES[row.method]), {})[row.dataset] = (row.accuracy, row.ckld)
    table = pd.DataFrame(
        {"model": model, "method": method}
        | {dataset: f"{accuracy:.1f} / {ckld:.3f}" for dataset, (accuracy, ckld) in values.items()}
        for (model, method), values in cells.items()
    )
    sizes = " or ".join(map(str, sorted(set(methods["n"]))))
    caption = (
        f"Accuracy (%) / CKLD. Ours use {sizes} test questions, and add 0.5 to each predicted count. "
        "rows.csv has the paired changes with their 95% confidence intervals."
    )
    results.save_table("accuracy_and_ckld", table.fillna("not run"), caption)


def write_mask_analysis(results: Results, masks: pd.DataFrame) -> None:
    """Write the outlier table, and the figures of the logit shift and of k."""
    columns = ["model", "dataset", "mask", "k", "outliers_pruned", "outlier_count", "mass_before", "mass"]
    columns += ["shift_cosine", "prior_ratio", *masks.filter(regex="_change")]
    names = {"bnp_without_outliers": "BNP without outliers", "bnp_outliers_only": "BNP's outliers only"}
    masks = masks.replace({"mask": names})
    caption = (
        f"Outlier dimensions exceed {OUTLIER_FACTOR} times the median activation. Mass is the probability on "
        "the label tokens. On calibration questions, shift cosine compares the mask's mean shift of the "
        "label logits with the label prior (-1 is opposite), and prior ratio is the prior's norm after over "
        "before. The changes, with accuracy in points, are on test questions."
    )
    table = masks[masks["is_tuned"] & (masks["mask"] != names["bnp_outliers_only"])]
    results.save_table("outlier_dimensions", table[columns], caption)

    model_count = masks["model"].nunique()
    figure, axes = plots.create_subplots(model_count, 2.5 + 3 * model_count, sharey=True)
    for axis, (model, rows) in zip(axes, masks.groupby("model"), strict=True):
        for kind, color in zip(["random", "BNP", *names.values()], ["silver", *plots.COLORS], strict=False):
            points = rows[rows["mask"] == kind]
            axis.scatter(points["prior_ratio"], points["ckld_change"], s=16, color=color, label=kind)
        axis.axhline(0, color="grey", linewidth=1)
        axis.axvline(1, color="grey", linewidth=1)
        axis.set_xlabel("Label prior's norm, after over before\n(calibration questions)")
        axis.set_title(model, fontsize="small")
    axes[0].set_ylabel("Change in CKLD (test questions)")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside right upper", frameon=False)
    caption = (
        "One point per mask and dataset. Left of 1, the mask's mean logit shift weakens the label prior."
    )
    results.save_figure("logit_shift", figure, caption)

    sweeps = masks[masks["mask"] == "BNP"].set_index("k").groupby(["model", "dataset"])
    changes = ["accuracy_change", "ckld_change"]
    curves = {", ".join(key): rows[changes] / [100, 1] for key, rows in sweeps}
    figure = plots.plot_curves(curves, changes, xlabel="Nodes pruned, k", title="BNP by k", log_x=True)
    results.save_figure("k_sweep", figure, "Paired changes on the test questions of the main table.")


def write_variants(results: Results, variants: pd.DataFrame) -> None:
    """Write the table of implementation differences."""
    columns = ["model", "dataset", "variant", "bias_questions", "correlation"]
    caption = (
        "BNP under a third party's implementation choices, at our k, with the bias vector's correlation to "
        "ours. Accuracy is in points. Every variant but ours runs all permutations, and is absent if no "
        "question passed its filter."
    )
    results.save_table("variants", variants[[*columns, *variants.filter(regex="_change")]], caption)


def write_hidden_states(results: Results, hidden_states: pd.DataFrame) -> None:
    """Write each unit's heat maps by layer and position."""
    titles = {
        "raw": "L2 norm",
        "relative": "Relative to the state's norm",
        "shuffled": "Against shuffled labels",
    }
    for (unit, model, dataset), rows in hidden_states.groupby(["unit", "model", "dataset"]):
        grids = {
            title: rows.pivot(index="layer", columns="position", values=view)
            for view, title in titles.items()
        }
        figure = plots.plot_heatmaps(
            grids, xlabel="Token position, from the end", ylabel="Layer", title=model
        )
        caption = f"Incorrect minus correct permutations, on {rows['n'].max()} questions of {dataset}."
        results.save_figure(unit, figure, caption)


def write_synthetic(results: Results, synthetic: pd.DataFrame) -> None:
    """Write the figure of the synthetic study."""
    by_gold_share = synthetic.set_index("guess_share").groupby("gold_share")
    curves = {f"{share:.0%} of gold labels are A": rows for share, rows in by_gold_share}
    figure = plots.plot_curves(
        curves, ["ckld", "rsd"], xlabel="Share of guesses on A", title="Synthetic study"
    )
    results.save_figure(
        "synthetic", figure, "A simulated model knows half of the answers, and guesses the rest."
    )


def write_report(results: Results) -> None:
    """Write the tables and figures of the units that have finished."""
    writers: dict[str, Callable[[Results, pd.DataFrame], None]] = {
        "methods": write_paper_table,
        "masks": write_mask_analysis,
        "variants": write_variants,
        "hidden_states": write_hidden_states,
        "synthetic": write_synthetic,
    }
    for name, write_table in writers.items():
        if not (table := load_report_table(results, name)).empty:
            write_table(results, table)


# The units. Their minutes assume that the earlier units of the same model have filled the result cache.

MODELS = {  # The Hub id, the template and the number of test questions.
    "flan": ("google/flan-t5-base", "option", 400),
    "smollm": (SMOLLM, "chat", 400),
    "olmo": ("allenai/OLMo-2-0425-1B-Instruct", "chat", 300),
}
SHORT_NAMES = {ARC: "arc", MMLU: "mmlu", CSQA: "csqa", "starter": "starter"}
FOUR_OPTION_CALIBRATION = {ARC: 300, MMLU: 200}


def create_unit(
    measure: Callable[[Run], None],
    family: str,
    dataset: str,
    minutes: float,
    inline: bool = False,
    **settings: Any,
) -> Unit:
    """Create the unit that runs `measure` with `settings`, for a key of `MODELS` and a `dataset`."""
    model, template, limit = MODELS[family]
    task = measure.__name__.removeprefix("measure_").replace("_", "-")
    return Unit(
        f"{task}-{family}-{SHORT_NAMES[dataset]}{'-inline' if inline else ''}",
        measure,
        model=model,
        dataset=dataset,
        template="inline" if inline else template,
        limit=limit,
        settings=settings,
        minutes=minutes,
    )


create_table_unit = partial(create_unit, measure_table, control_count=39)  # 39 resolve a 2.5% tail.

UNITS = [
    create_table_unit("flan", CSQA, 3),
    create_table_unit("flan", ARC, 5),
    create_table_unit("flan", MMLU, 6),
    create_unit(measure_transfer, "flan", CSQA, 1, source=ARC),
    Unit("synthetic", measure_synthetic, limit=2000, settings={"replicate_count": 40}),
    create_table_unit("smollm", ARC, 29),
    create_table_unit("smollm", CSQA, 22),
    create_table_unit("smollm", MMLU, 33),
    create_unit(measure_transfer, "smollm", CSQA, 1, source=ARC),
    create_unit(measure_hidden_states, "smollm", ARC, 6, question_count=16),
    create_unit(measure_cyclic, "smollm", ARC, 24),
    create_unit(measure_cyclic, "smollm", CSQA, 23),
    create_unit(measure_cyclic, "smollm", MMLU, 28),
    create_unit(measure_distillation, "smollm", ARC, 42, calibration=FOUR_OPTION_CALIBRATION),
    create_unit(measure_distillation, "smollm", MMLU, 3, calibration=FOUR_OPTION_CALIBRATION),
    create_unit(measure_distillation, "smollm", CSQA, 16, calibration=None),
    Unit("pooled-smollm", measure_pooled, model=SMOLLM, template="chat", settings={"datasets": DATASETS}),
    create_unit(record_benchmark, "smollm", ARC, 2, include_states=True),
    create_unit(record_benchmark, "smollm", CSQA, 2, include_states=False),
    Unit(
        "record-starter-smollm",
        record_starter,
        model=SMOLLM,
        dataset="starter",
        template="chat",
        limit=40,
        settings={"question_count": 8},
        minutes=8,
    ),
    create_table_unit("olmo", ARC, 19),
    create_table_unit("olmo", CSQA, 15),
    create_table_unit("olmo", MMLU, 21),
    create_unit(measure_transfer, "olmo", CSQA, 1, source=ARC),
    # About a fifth of the candidates pass the ratio filter, so only flan-t5 can afford 32 of them.
    create_unit(measure_variants, "flan", ARC, 8, candidate_count=200),
    create_unit(measure_variants, "flan", CSQA, 7, candidate_count=48),
    create_unit(measure_variants, "smollm", ARC, 3, candidate_count=48),
    create_unit(measure_variants, "olmo", ARC, 3, candidate_count=48),
    create_unit(measure_best_template, "flan", ARC, 2),
    create_unit(measure_best_template, "flan", CSQA, 2),
    create_unit(measure_best_template, "flan", MMLU, 3),
    create_unit(measure_best_template, "smollm", ARC, 17),
    create_table_unit("smollm", ARC, 22, inline=True),
    create_unit(measure_variants, "smollm", ARC, 3, inline=True, candidate_count=48),
]
