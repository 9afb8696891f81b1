"""Models from the Hub, compared with an unbatched forward pass."""

import pytest
from tiny import ReferenceModel

import bias_lab as bl


@pytest.mark.parametrize(
    "name", ["google/flan-t5-small", "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"]
)
def test_hub_model_matches_the_reference(name, questions):
    model = bl.load_model(name, cache=False)
    reference = ReferenceModel(model.engine.checkpoint.directory)
    pairs = [
        (f"Question: {question.question}\nAnswer:", f" {option}")
        for question in questions[:4]
        for option in question.options
    ]
    assert model.loglikelihood(pairs) == pytest.approx([reference.score(*pair) for pair in pairs], abs=1e-4)
