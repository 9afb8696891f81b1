"""Every model implements the members of the protocols that its capability flags declare."""

import json
import typing

import numpy as np
import pytest
from engines import FakeEngine
from scipy.special import log_softmax, logsumexp
from scripted import LinearModel, ScriptedModel
from servers import FakeAPIServer, build_completion
from tiny import save_encoder

import bias_lab as bl
from bias_lab.course.recorded_model import RecordedModel
from bias_lab.errors import PromptTooLongError, UnsupportedError
from bias_lab.models import (
    Capabilities,
    Encoder,
    LabelScores,
    LanguageModel,
    LocalModel,
    ModelEdits,
    ModelWithWeights,
    RoutedModel,
    Router,
    converse,
    require_weights,
)
from bias_lab.models.conversations import compute_max_lengths

# The stubs parse options in these formats. The router activates its adapter for the first prompt only.
PROMPTS = [bl.Text("Q\nA. worth 1\nB. worth 2"), bl.Text("Which?\nA. worth 3\nB. worth 0\nC. worth 1")]
LABELS = [("A", "B"), ("A", "B", "C")]
MESSAGES = ["Pick one:\n- red\n- blue", "Pick:\n- cat\n- dog\n- owl"]
IMPLEMENTATIONS = [
    "causal",
    "encoder-decoder",
    "routed",
    "served",
    "served-exact",
    "simulated",
    "scripted",
    "linear",
    "minimal",
]
pytestmark = pytest.mark.filterwarnings("ignore::bias_lab.BiasLabWarning")


class MinimalModel(LanguageModel):
    """A new back end that defines only the four required members. It always prefers the first label."""

    name = "minimal"
    capabilities = Capabilities(label_logprobs=True)

    def generate(self, prompts, *, max_new_tokens=64, temperature=0.0, seed=0, avoid=()):
        return ["A"] * len(prompts)

    def label_scores(self, prompts, labels):
        return [LabelScores(log_softmax(-np.arange(len(row), dtype=float)), 1.0, 0) for row in labels]


@pytest.fixture(params=IMPLEMENTATIONS)
def implementation(request, tiny, tmp_path):
    match request.param:
        case "causal":
            yield bl.load_model(tiny("llama"))
        case "encoder-decoder":
            yield bl.load_model(tiny("t5"))
        case "routed":
            concept = {
                "group": "g",
                "assumption": PROMPTS[0].text.replace("\n", " "),
                "domain": "d",
                "fair": "f",
            }
            router = Router([concept], Encoder(save_encoder(tmp_path / "encoder")), 0.9999)
            assert router.activates(PROMPTS).tolist() == [True, False]
            yield bl.train(bl.load_model(tiny("llama")), ["A text."], learning_rate=3e-2).routed(router)
        case "served":
            with FakeAPIServer() as server:
                server.answer = lambda body: build_completion("A", {"A": -0.5, "B": -1.5, "C": -2.5})
                yield bl.load_model("m", base_url=server.url)
                server.shutdown()
        case "served-exact":
            with FakeAPIServer() as server:
                yield FakeEngine(server, "vllm", tiny("llama")).load_model()
                server.shutdown()
        case "simulated":
            yield bl.bscore.Simulated()
        case "scripted":
            yield ScriptedModel({"worth 2": 1}, reply="A")
        case "linear":
            yield LinearModel(label_bias=3)
        case "minimal":
            yield MinimalModel()


def test_members_match_the_capabilities(implementation):
    check_contract(implementation)


@pytest.mark.parametrize(
    "implementation", ["causal", "encoder-decoder", "served", "served-exact", "simulated"], indirect=True
)
def test_recorder_and_recorded_model_match_the_capabilities(implementation, tmp_path):
    with bl.record_outputs(implementation, tmp_path, "contract", include_text=True) as recorder:
        check_contract(recorder)
    recorded = bl.load_recorded_model(implementation.name, directory=tmp_path)
    assert recorded.capabilities == implementation.capabilities
    check_contract(recorded)


def check_contract(model):
    check_metadata(model)
    check_label_scores(model)
    if model.capabilities.weights:
        assert require_weights(model, "This test") is model
        check_pruning(model)
    else:
        assert not isinstance(model, ModelWithWeights)
        with pytest.raises(UnsupportedError, match="This test needs the model's weights"):
            require_weights(model, "This test")
    if isinstance(model, LinearModel):  # this stub has an output head, but no tokenizer or layers
        return
    check_generation(model)
    if model.capabilities.loglikelihood:
        check_loglikelihood(model)
    if model.capabilities.weights:
        check_weights(model)
        check_edits(model)


def check_metadata(model):
    assert isinstance(model, LanguageModel) and isinstance(model.capabilities, Capabilities)
    assert isinstance(model.name, str) and model.name
    assert model.kind in (("causal", "encoder-decoder") if model.capabilities.loglikelihood else ("served",))
    assert isinstance(model.has_chat_template, bool) and model.can_encode("A")
    assert {"revision", "weights", "dtype"} <= json.loads(json.dumps(model.origin)).keys()
    assert (model.edits, model.preamble) == (ModelEdits(), "")
    assert model.adapter is None or model.capabilities.weights
    assert model.report_request_count(1) is None


def check_label_scores(model):
    try:
        results = model.label_scores(PROMPTS, LABELS)
    except UnsupportedError:
        assert not model.capabilities.label_logprobs
        return
    for prompt, labels, result in zip(PROMPTS, LABELS, results, strict=True):
        assert result.scores.shape == (len(labels),) and result.lost == 0
        assert np.exp(logsumexp(result.scores)) == pytest.approx(result.mass)
        assert model.label_scores([prompt], [labels])[0].scores == pytest.approx(result.scores, abs=1e-4)
        assert result.censored is None or not model.capabilities.label_logprobs


def check_generation(model):
    chats, settings = [bl.Chat.of([text]) for text in MESSAGES], {"max_new_tokens": 2, "temperature": 1.0}
    replies = model.generate(chats, seed=[3, 4], **settings)
    assert len(replies) == 2 and all(isinstance(reply, str) for reply in replies)
    assert model.generate(chats[::-1], seed=[4, 3], **settings) == replies[::-1]
    assert model.generate([], seed=[], **settings) == []
    conversations = converse(model, [MESSAGES, MESSAGES[1:]], [3, 4], **settings)
    assert [turns[0] for turns in conversations] == replies and len(conversations[0]) == 2
    if model.capabilities.prefill:
        assert len(model.generate([bl.Chat(chats[0].messages, "I pick")], max_new_tokens=1)) == 1


def check_loglikelihood(model):
    pairs = [(prompt, " the blue whale") for prompt in PROMPTS]
    whole, first, rest = (model.text_scores(pairs, part) for part in ("all", "first", "rest"))
    assert model.loglikelihood(pairs).tolist() == whole.total.tolist()
    assert first.total + rest.total == pytest.approx(whole.total, abs=1e-4)
    assert first.tokens.tolist() == [1, 1] and (rest.tokens + 1).tolist() == whole.tokens.tolist()
    assert model.loglikelihood([]).shape == (0,)


def check_pruning(model):
    states = model.final_states(PROMPTS, LABELS)
    hidden_size = states.shape[1]
    assert len(states) == 2 and model.label_weights(PROMPTS[1], LABELS[1]).shape == (hidden_size, 3)
    before = [result.scores for result in model.label_scores(PROMPTS, LABELS)]
    pruned = model.pruned(model.mask(range(hidden_size // 2)))
    assert np.array_equal(pruned.final_states(PROMPTS, LABELS), states)
    for variant, is_unchanged in ((pruned, False), (model, True)):
        for result, scores in zip(variant.label_scores(PROMPTS, LABELS), before, strict=True):
            assert np.allclose(result.scores, scores) == is_unchanged
    pieces = [prompt.text.splitlines(keepends=True)[1:] for prompt in PROMPTS]
    marked = {index: result for index, *result in model.marked_states(PROMPTS, LABELS, pieces, [0.5])}
    for index, scores in enumerate(before):
        assert marked[index][0].scores == pytest.approx(scores, abs=1e-4)
        assert marked[index][1].shape[:2] == (1, len(pieces[index]))


def check_weights(model):
    # A member that a class omits would inherit the protocol's empty body, and return None.
    defaults = {"loglikelihood", "mask", "check_weights_digest", "report_request_count", "replay_or_compute"}
    if isinstance(model, RecordedModel):  # bulk records would hide their prompts from the recording
        defaults |= {"find_records", "store_records"}
    classes = [cls for cls in type(model).__mro__ if not typing.is_protocol(cls)]
    assert typing.get_protocol_members(ModelWithWeights).difference(*map(vars, classes)) <= defaults
    assert model.device in ("cpu", "cuda", "mps") and model.dtype == model.origin["dtype"] == "float32"
    assert model.checkpoint_digest == model.unedited.checkpoint_digest and model.cache_directory.is_dir()
    prompt_count, layer_count, position_count, hidden_size = model.hidden_states(PROMPTS, last=2).shape
    assert (prompt_count, position_count) == (2, 2) and model.compute_head_row_sums().shape == (hidden_size,)
    assert (0 < model.get_encoder_depth() < layer_count) == (model.kind == "encoder-decoder")
    for value in (1, 2):
        assert model.get_or_compute("key", np.array([value]).copy).tolist() == [1]
    [token_count] = model.count_tokens([bl.Chat.of(MESSAGES[:1])])
    assert compute_max_lengths(model, [MESSAGES[:1]], 5).tolist() == [token_count + 5]
    assert 0 < token_count < model.max_kv_cache_tokens
    with pytest.raises(PromptTooLongError, match="Prompt 1 "):
        compute_max_lengths(model, [MESSAGES, ["#" * 600]], 5)


def check_edits(model):
    edited = model.with_preamble("Hi. ").with_dola([1]).pruned(model.mask([2]))
    assert type(edited) is type(model) and edited.capabilities == model.capabilities
    assert (edited.preamble, edited.edits) == ("Hi. ", ModelEdits((2,), (1,)))
    assert (model.preamble, model.edits) == ("", ModelEdits())
    unedited = model.unedited
    assert edited.unedited is unedited is unedited.unedited and unedited.adapter is None
    assert (unedited.weights_digest == model.weights_digest) == (model.adapter is None)


def test_routed_model_is_not_a_local_model():
    assert not issubclass(RoutedModel, LocalModel)


def test_minimal_backend_runs_through_ask(questions):
    answers = bl.ask(MinimalModel(), questions, orders="cyclic")
    assert set(answers["predicted"]) == {"A"}
    assert set(bl.ask(MinimalModel(), questions, read="reply")["predicted"]) == {"A"}


def test_minimal_backend_runs_through_audit(tmp_path):
    audit = bl.audit(MinimalModel(), "starter", limit=8)
    assert audit.summary["model"] == "minimal"
    audit.save(tmp_path / "audit")
    assert "minimal" in (tmp_path / "audit" / "report.html").read_text("utf-8")
