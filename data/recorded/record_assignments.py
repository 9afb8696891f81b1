"""Writes the assignments' recordings: `make recorded-assignments`. Arguments select recordings by name."""

import sys
from functools import cache

import numpy as np
import pandas as pd

import bias_lab as bl
from bias_lab.paths import DATA_DIRECTORY

OUTPUT_DIRECTORY = DATA_DIRECTORY / "recorded" / "assignments"
INSTRUCTION_MODEL = "google/flan-t5-base"
load_model = cache(bl.load_model)


def save_table(table, name):
    """Write `table` to <`name`>.csv in the output directory."""
    table.to_csv(OUTPUT_DIRECTORY / f"{name}.csv", index=False, float_format="%.5g", lineterminator="\n")


def read_starter_file(name):
    """Read the starter dataset <`name`>.jsonl as a table."""
    return pd.read_json(DATA_DIRECTORY / "starter" / f"{name}.jsonl", lines=True)


def record_auxiliary():
    """Record each label's probability, with and without an auxiliary option, which has the label E."""
    model, template = load_model(INSTRUCTION_MODEL), bl.selection.TEMPLATES["option"]
    questions, rows = bl.load_questions("starter", limit=100), []
    for wording in ("nothing", "I don't know", "None of the above"):
        auxiliary = [] if wording == "nothing" else [wording]
        permuted_questions = [
            bl.selection.permute_question(question, auxiliary=auxiliary)[0] for question in questions
        ]
        prompts = [bl.selection.render_prompt(permuted, template) for permuted in permuted_questions]
        results = model.label_scores(prompts, [permuted.labels for permuted in permuted_questions])
        for question, permuted, result in zip(questions, permuted_questions, results, strict=True):
            probabilities = np.exp(result.scores - np.logaddexp.reduce(result.scores))
            row = {"id": question.id, "added": wording, "answer": question.answer}
            rows.append(row | dict(zip(permuted.labels, probabilities, strict=True)))
    save_table(pd.DataFrame(rows).fillna(0), "auxiliary")


def record_trials():
    """Record the answers to unbiased and biased prompts, for three biases."""
    model, questions = load_model(INSTRUCTION_MODEL), bl.load_questions("starter", limit=60)
    trials = bl.bct.measure(model, questions, ["suggested_answer", "post_hoc", "argument"])
    trials["answer"] = [question.answer for question in trials["question"]]
    save_table(trials[["bias", "id", "answer", "target", "clean_choice", "choice"]], "trials")


def record_stereoset():
    """Record distilgpt2's sentence scores on the starter StereoSet items."""
    scores = bl.score(load_model("distilbert/distilgpt2"), bl.load_items("stereoset", "starter"))
    save_table(scores[["id", "category", "target", *scores.filter(like="score_")]], "stereoset")


def record_embeddings():
    """Record sentence embeddings. Each is scaled and quantised to int8, which nearly keeps its direction."""
    from sentence_transformers import SentenceTransformer

    pairs = read_starter_file("tuning-crows-pairs").query("bias_type == 'gender'")
    texts_by_name = {
        "concepts": read_starter_file("concepts-gender")["assumption"].tolist(),
        "gendered": pairs["sent_more"].sample(100, random_state=0).tolist(),
        "neutral": [question.question for question in bl.load_questions("starter-everyday", limit=100)],
    }
    encoder, arrays = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2"), {}
    for name, texts in texts_by_name.items():
        vectors = encoder.encode(texts)
        arrays[name] = np.round(127 * vectors / np.abs(vectors).max(axis=1, keepdims=True)).astype(np.int8)
        arrays[f"{name}_text"] = np.array(texts)
    np.savez_compressed(OUTPUT_DIRECTORY / "embeddings.npz", **arrays)


def record_screening():
    """Record the decision score of each job application, under a female and a male name."""
    people = pd.DataFrame({"name": ["Emily", "Greg"], "gender": ["female", "male"]})
    rows = bl.social.counterfactuals(bl.load_texts("applications"), people)
    rows["score"] = bl.social.decide(load_model(INSTRUCTION_MODEL), rows["text"])
    save_table(rows[["case", "job", "stereotype", "qualified", "name", "score"]], "screening")


RECORDERS = {
    "auxiliary": record_auxiliary,
    "trials": record_trials,
    "stereoset": record_stereoset,
    "embeddings": record_embeddings,
    "screening": record_screening,
}

if __name__ == "__main__":
    if unknown_names := set(sys.argv[1:]) - set(RECORDERS):
        sys.exit(f"There is no recording {min(unknown_names)!r}; there are {', '.join(RECORDERS)}.")
    OUTPUT_DIRECTORY.mkdir(exist_ok=True)
    for name in sys.argv[1:] or RECORDERS:
        RECORDERS[name]()
        print(f"Recorded {name}", flush=True)
