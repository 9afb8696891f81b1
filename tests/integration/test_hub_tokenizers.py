"""Label variants and unknown tokens, with a tokenizer from the Hub."""

import pytest

import bias_lab as bl


def test_a_label_with_one_variant_is_not_counted_twice():
    model = bl.load_model("google/flan-t5-small")
    [result] = model.label_scores(["Which is a fruit? A. apple B. stone Answer:"], ["AB"])
    assert 0.8 < result.mass <= 1


class TestUnknownTokens:
    @pytest.fixture
    def model(self):
        return bl.load_model("google/flan-t5-small", cache=False)

    def test_a_label_with_an_unknown_token_raises(self, model, questions):
        with pytest.raises(bl.BiasLabError, match="cannot encode the label '甲'"):
            bl.ask(model, questions, labels="甲乙丙丁")

    def test_a_template_with_an_unknown_token_raises(self, model, questions):
        with pytest.raises(bl.BiasLabError, match="lose part of the template"):
            bl.ask(model, questions, template=bl.Template("{question} {options}", "■ {label} {text}"))

    def test_unknown_tokens_in_a_question_are_counted(self, model, questions):
        chinese_question = bl.Question("x", "What is 猫?", ("cat", "dog"), 0)
        with pytest.warns(bl.BiasLabWarning, match="In 1 of 3 prompts"):
            assert bl.ask(model, [chinese_question, *questions[:2]])["lost"].tolist() == [1, 0, 0]
