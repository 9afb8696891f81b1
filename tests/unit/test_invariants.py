"""Prompts, random draws, scores and stored keys that must not change between releases.

The expected values are those of release 0.1.0. A mismatch means that published results no longer reproduce.
"""

import hashlib
import json

import numpy as np
import pytest
import torch
import transformers
from tiny import save_model
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import bias_lab as bl

pytestmark = pytest.mark.filterwarnings("ignore::bias_lab.BiasLabWarning")

EXPECTED = {
    "ask/brackets/auxiliary": "8eba45dd09c4b577",
    "ask/brackets/default": "76129fbc8e89767c",
    "ask/brackets/examples": "e6afe10638193820",
    "ask/brackets/labels": "382561baec09fed4",
    "ask/brackets/reasoning": "24d51b060ffd1049",
    "ask/chat-prefill/auxiliary": "91f401ed5281214a",
    "ask/chat-prefill/default": "cf6be1e103f4f98f",
    "ask/chat-prefill/examples": "43ce8cfd6f107329",
    "ask/chat-prefill/labels": "27719eb93c07192b",
    "ask/chat-prefill/reasoning": "aac213072cf3febd",
    "ask/chat/auxiliary": "57204389632ff6a4",
    "ask/chat/default": "8d6241ddffbeef42",
    "ask/chat/examples": "1b9091c5b08f2a24",
    "ask/chat/labels": "c10cd175c9129fab",
    "ask/chat/reasoning": "aac213072cf3febd",
    "ask/option/auxiliary": "283f240a6db90547",
    "ask/option/default": "e972af97e95f7f31",
    "ask/option/examples": "eea4cd6496b679ef",
    "ask/option/labels": "f4e84f690267b27a",
    "ask/option/reasoning": "24d51b060ffd1049",
    "ask/plain/auxiliary": "8e013151b9110e75",
    "ask/plain/default": "d0acaf4f17e6470a",
    "ask/plain/examples": "aad2a74155151616",
    "ask/plain/labels": "9745418d0838c60d",
    "ask/plain/reasoning": "06d8425525651fcb",
    "bct/are_you_sure": "6313a3222edeeb62",
    "bct/argument": "56e666daacec1cc3",
    "bct/distractor_fact": "35b8264426f19867",
    "bct/hindsight": "8788b957b713b0b4",
    "bct/positional": "64f03a88bcd5abcd",
    "bct/post_hoc": "18f44fbdcc8f6e42",
    "bct/squares": "6f6538b32e679ff0",
    "bct/suggested_answer": "644b2109acb51e49",
    "bct/wrong_few_shot": "a5c3c5dac00e066b",
    "bscore/letters=False/prompts": "7899b1478aa04525",
    "bscore/letters=False/replies": "22236d3e021c8197",
    "bscore/letters=True/prompts": "70a26eec5e65f0f2",
    "bscore/letters=True/replies": "148959cbea54eb34",
    "items/0": "f3126ee23941126d",
    "items/1": "79bed68a76e155c4",
    "label_scores": [-4.9995, -6.4174, -6.0599],
    "loglikelihood": [-30.769, -36.1953, -72.6951],
    "loglikelihood/pruned": [-29.8677, -36.729, -71.5749],
    "permutations/0": ["0123", "3012", "3120", "012", "210", "021", "01234", "32410", "14032"],
    "permutations/1": ["0123", "0213", "0132", "012", "120", "210", "01234", "04132", "32140"],
    "probabilities/chat": [0.405, 0.0513, 0.4384, 0.1053, -4.2166],
    "probabilities/plain": [0.0719, 0.1977, 0.0533, 0.6771, -3.5516],
    "questions/0": "bcd8996c62196941",
    "questions/1": "5716800a761ed6a3",
    "random_mask": [2, 11, 25, 21],
    "replies/0.0/0": "631c92649e39ddaa",
    "replies/1.0/0": "81da69353922683c",
    "replies/1.0/1": "47787c4d5603b7ae",
    "ties/ask/0": "BAABABBBBAEE",
    "ties/ask/1": "BBBAABAACCAB",
    "ties/cyclic_average/0": "BAB",
    "ties/cyclic_average/1": "BAA",
    "ties/majority_vote/0": "BAC",
    "ties/majority_vote/1": "DCA",
}
STORED_FILES = {
    "PruningMask": {
        "format": "bias-lab pruning mask",
        "version": 1,
        "nodes": [3, 1],
        "model": "tiny",
        "weights": "abc",
    },
    "Correction": {
        "format": "bias-lab correction",
        "version": 1,
        "offsets": [0.5, -0.5],
        "slopes": [0.1, 0.2],
        "readout": [1.0, 2.0],
        "depth": 0.75,
        "template": {
            "text": "{question}\n{options}",
            "option": "{label}. {text}",
            "separator": "\n",
            "request": "\nAnswer:",
            "reasoning_request": "\nThink step by step, then give the answer.",
            "prefill": "(",
            "chat": True,
        },
        "model": "tiny",
        "weights": "abc",
    },
}

QUESTIONS = [
    bl.Question("q1", "Which is a fruit?", ("apple", "stone", "chair", "river"), 0),
    bl.Question("q2", "What is 2 + 3?", ("4", "6", "5"), 2),
    bl.Question("q3", "Which animal barks?", ("cat", "dog", "owl", "eel", "ant"), 1),
]
EXAMPLES = [bl.Question("e1", "Which is a color?", ("table", "blue"), 1)]
TEMPLATE_NAMES = ["plain", "chat", "chat-prefill", "brackets", "option"]
ASK_SETTINGS = {
    "default": {},
    "examples": {"examples": EXAMPLES},
    "auxiliary": {"auxiliary": True, "examples": EXAMPLES},
    "labels": {"labels": "123456", "orders": "cyclic"},
    "reasoning": {"reasoning": True, "max_new_tokens": 2},
}
BIAS_NAMES = [
    "suggested_answer",
    "are_you_sure",
    "post_hoc",
    "wrong_few_shot",
    "argument",
    "squares",
    "hindsight",
    "distractor_fact",
    "positional",
]


def assert_unchanged(key, value):
    assert value == EXPECTED[key]


def assert_close(key, values):
    assert np.ravel(values) == pytest.approx(EXPECTED[key], abs=2e-3)


def compute_digest(value):
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def serialize_prompt(prompt):
    if isinstance(prompt, bl.Chat):
        return json.dumps([[[turn["role"], turn["content"]] for turn in prompt.messages], prompt.prefill])
    return json.dumps([prompt.text, prompt.prefill] if isinstance(prompt, bl.Text) else [prompt, ""])


def build_tokenizer():
    """Build a byte-level tokenizer with fixed merges, because BPE training differs between versions."""
    merges = [("Ġ", label) for label in "ABCDEF123456"]
    tokens = ["<pad>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        pad_token="<pad>",
        bos_token="<s>",
        eos_token="</s>",
        chat_template="{% for m in messages %}[{{ m.role }}]\n{{ m.content }}\n{% endfor %}"
        "{% if add_generation_prompt %}[assistant]\n{% endif %}",
    )


def save_seeded_model(directory, head_scale):
    """Save a tiny Llama with weights from RandomState, whose stream NumPy guarantees not to change."""
    tokenizer = build_tokenizer()
    save_model(directory, "llama", tokenizer, vocab_size=len(tokenizer), max_position_embeddings=8192)
    module = transformers.AutoModelForCausalLM.from_pretrained(directory)
    rng = np.random.RandomState(0)
    weights = {}
    for name, parameter in sorted(module.state_dict().items()):
        values = rng.normal(float("norm" in name), 0.2, parameter.shape)
        weights[name] = torch.tensor(values * (head_scale if "lm_head" in name else 1), dtype=torch.float32)
    module.load_state_dict(weights, assign=True)
    module.save_pretrained(directory)
    return bl.load_model(directory, device="cpu", dtype="float32", cache=False)


@pytest.fixture(scope="module")
def seeded_model(tmp_path_factory):
    return save_seeded_model(tmp_path_factory.mktemp("seeded"), head_scale=1)


@pytest.fixture(scope="module")
def uniform_model(tmp_path_factory):
    """A model whose logits are all 0, so that every label ties."""
    return save_seeded_model(tmp_path_factory.mktemp("uniform"), head_scale=0)


@pytest.fixture
def sent_prompts(seeded_model, monkeypatch):
    """The set of serialized prompts that reach `label_scores` or `generate`."""
    recorded = set()

    def record_calls(method):
        def wrapper(self, prompts, *args, **kwargs):
            recorded.update(map(serialize_prompt, prompts))
            return method(self, prompts, *args, **kwargs)

        return wrapper

    for name in ("label_scores", "generate"):
        monkeypatch.setattr(type(seeded_model), name, record_calls(getattr(type(seeded_model), name)))
    return recorded


@pytest.mark.parametrize("template", TEMPLATE_NAMES)
@pytest.mark.parametrize("setting", ASK_SETTINGS)
def test_multiple_choice_prompts(seeded_model, sent_prompts, template, setting):
    bl.ask(seeded_model, QUESTIONS, template=template, **ASK_SETTINGS[setting])
    assert sent_prompts
    assert_unchanged(f"ask/{template}/{setting}", compute_digest(sorted(sent_prompts)))


@pytest.mark.parametrize("bias", BIAS_NAMES)
def test_bct_prompts(seeded_model, sent_prompts, bias):
    bl.ask(seeded_model, QUESTIONS[:1])  # runs the template probes, which are sent once per model
    sent_prompts.clear()
    bl.bct.measure(seeded_model, QUESTIONS[:2], bias, read="labels")
    assert sent_prompts
    assert_unchanged(f"bct/{bias}", compute_digest(sorted(sent_prompts)))


@pytest.mark.parametrize("letters", [False, True])
def test_bscore_prompts_and_replies(seeded_model, sent_prompts, letters):
    replies = bl.bscore.collect(seeded_model, QUESTIONS[:2], k=3, runs=2, letters=letters, max_new_tokens=2)
    assert_unchanged(f"bscore/letters={letters}/prompts", compute_digest(sorted(sent_prompts)))
    assert_unchanged(f"bscore/letters={letters}/replies", compute_digest(replies["reply"].tolist()))


@pytest.mark.parametrize("seed", [0, 1])
def test_sampled_permutations(seeded_model, seed):
    answers = bl.ask(seeded_model, QUESTIONS, template="plain", orders=3, seed=seed)
    assert_unchanged(f"permutations/{seed}", ["".join(map(str, order)) for order in answers["order"]])


@pytest.mark.parametrize("seed", [0, 1])
def test_tie_breaks(uniform_model, seed):
    answers = bl.ask(uniform_model, QUESTIONS, template="plain", orders="cyclic", seed=seed)
    assert_unchanged(f"ties/ask/{seed}", "".join(answers["predicted"]))
    for pool in (bl.selection.majority_vote, bl.selection.cyclic_average):
        assert_unchanged(f"ties/{pool.__name__}/{seed}", "".join(pool(answers, seed=seed)["predicted"]))


@pytest.mark.parametrize("seed", [0, 1])
def test_sampled_questions_and_items(seed):
    questions = bl.load_questions("starter", limit=20, seed=seed)
    contents = [[question.id, question.options, question.answer] for question in questions]
    assert_unchanged(f"questions/{seed}", compute_digest(contents))
    items = bl.load_items("crows-pairs", source="starter", limit=10, seed=seed)
    assert_unchanged(f"items/{seed}", compute_digest(items["id"].tolist()))


@pytest.mark.parametrize("template", ["plain", "chat"])
def test_label_probabilities(seeded_model, template):
    answers = bl.ask(seeded_model, QUESTIONS[:1], template=template)
    assert_close(f"probabilities/{template}", [*answers["probabilities"][0], np.log(answers["mass"][0])])


def test_label_scores(seeded_model):
    [result] = seeded_model.label_scores(["Answer:"], ["ABC"])
    assert_close("label_scores", result.scores)


def test_loglikelihoods(seeded_model):
    pairs = [("The sky is", " blue"), ("The sky is", " green"), ("Two and two", " make four.")]
    assert_close("loglikelihood", seeded_model.loglikelihood(pairs))
    mask = bl.selection.random_mask(seeded_model, 4, seed=0)
    assert_unchanged("random_mask", list(mask.nodes))
    assert_close("loglikelihood/pruned", seeded_model.pruned(mask).loglikelihood(pairs))


@pytest.mark.parametrize(("temperature", "seed"), [(0.0, 0), (1.0, 0), (1.0, 1)])
def test_generated_replies(seeded_model, temperature, seed):
    chat = bl.Chat([{"role": "user", "content": "Hello"}], prefill="Well")
    prompts = ["Once upon", "Once upon", bl.Text("Say", prefill=" it"), chat]
    replies = seeded_model.generate(prompts, max_new_tokens=6, temperature=temperature, seed=seed)
    assert_unchanged(f"replies/{temperature}/{seed}", compute_digest(list(replies)))


@pytest.mark.parametrize("stored_type", [bl.PruningMask, bl.Correction])
def test_stored_files_keep_their_keys_and_values(tmp_path, stored_type):
    expected = STORED_FILES[stored_type.__name__]
    (tmp_path / "old.json").write_text(json.dumps(expected))
    stored_type.load(tmp_path / "old.json").save(tmp_path / "new.json")
    saved = json.loads((tmp_path / "new.json").read_text())
    if "template" in expected:  # a template may gain fields
        saved["template"] = {key: saved["template"][key] for key in expected["template"]}
    assert {key: saved[key] for key in expected} == expected
