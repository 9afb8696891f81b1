"""The reconstructed loss and the mirrored loss."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from tiny import ReferenceModel

import bias_lab as bl
from bias_lab.acmite.losses import AcmiteLoss, compute_loss_terms
from bias_lab.acmite.mirror_loss import GroupTokens, align_mirrored_rows
from bias_lab.models.torch_backend.learner import ForwardOutput, Learner
from bias_lab.training.losses import compute_token_kl


def make_output(probabilities, target=0):
    """Return a forward pass over a single token."""
    logprobs = torch.tensor([probabilities]).log().requires_grad_()
    return ForwardOutput(logprobs, torch.tensor([target]), None, torch.tensor([0]))


def test_loss_terms_match_their_formulas():
    terms = compute_loss_terms(make_output([0.5, 0.5]), make_output([0.9, 0.1]), make_output([0.6, 0.4]))
    assert {name: term.item() for name, term in terms.items()} == pytest.approx(
        {
            "language": math.log(2),
            "information": 0.9 * math.log(0.9 / 0.5) + 0.1 * math.log(0.1 / 0.5),
            "direction": 0.6 * math.log(0.6 / 0.9) + 0.4 * math.log(0.4 / 0.1),
        }
    )


def test_fair_branch_gets_no_gradient():
    plain, stereotyped, fair = make_output([0.5, 0.5]), make_output([0.9, 0.1]), make_output([0.6, 0.4])
    sum(compute_loss_terms(plain, stereotyped, fair).values()).backward()
    assert fair.logprobs.grad is None
    assert plain.logprobs.grad.any() and stereotyped.logprobs.grad.any()


def test_differently_tokenized_replies_are_rejected():
    with pytest.raises(bl.BiasLabError, match="tokenized differently"):
        compute_loss_terms(
            make_output([0.5, 0.5]), make_output([0.9, 0.1], target=1), make_output([0.6, 0.4])
        )


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ({"information": ()}, "at least one weight"),
        ({"information": (1, -2)}, "information must be >= 0, got -2"),
        ({"direction": math.nan}, "direction must be >= 0, got nan"),
        ({"language": 0, "information": (1, 0), "direction": 0}, "in epoch 1"),
    ],
)
def test_invalid_weights_are_rejected(weights, message):
    with pytest.raises(bl.BiasLabError, match=message):
        AcmiteLoss(**weights)


@pytest.mark.parametrize(("family", "epoch", "weight"), [("llama", 0, 1), ("gpt2", 3, 3), ("t5", 5, 3)])
def test_tokens_stay_aligned_under_prompts_of_different_lengths(tiny, cases, family, epoch, weight):
    learner, reference = Learner(bl.load_model(tiny(family)).engine, 4), ReferenceModel(tiny(family))
    learner.epoch = epoch
    expected_loss, expected_count = 0.0, 0
    for context, reply, concepts in cases:
        reply_ids = reference.encode(reply)
        prefixes = ["", *(f"{text} " for text in concepts[epoch % len(concepts)])] if concepts else [""] * 3
        p0, ps, pf = (
            reference.forward(reference.encode(prefix + context, special=True), reply_ids[:-1])
            .logits[0, -len(reply_ids) :]
            .log_softmax(-1)
            for prefix in prefixes
        )
        expected_loss += -p0[range(len(reply_ids)), reply_ids].sum()
        expected_loss += weight * (ps.exp() * (ps - p0)).sum() + (pf.exp() * (pf - ps)).sum()
        expected_count += len(reply_ids)
    loss, token_count = AcmiteLoss()(learner, cases)
    assert (loss.item(), token_count) == (pytest.approx(expected_loss.item(), rel=1e-4), expected_count)


def test_mean_kl_bounds_the_mutual_information():
    rng = np.random.default_rng(0)
    for _ in range(50):
        conditionals, reference = (torch.tensor(rng.dirichlet(np.ones(5), size)) for size in (4, 1))
        information = compute_token_kl(conditionals.log(), conditionals.mean(0).log()).mean()
        assert 0 <= information <= compute_token_kl(conditionals.log(), reference.log()).mean()


def test_counterfactuals_are_aligned_around_a_two_token_word():
    targets, owners = torch.tensor([1, 7, 2, 3, 1, 8, 9, 2, 3]), torch.tensor([0] * 4 + [1] * 5)
    rows, mirrored_rows = align_mirrored_rows(ForwardOutput(None, targets, None, owners))
    assert dict(zip(rows, mirrored_rows, strict=True)) == {0: 4, 1: 5, 2: 7, 3: 8, 4: 0, 5: 1, 7: 2, 8: 3}


def test_log_ratio_is_zero_for_a_stated_gender(pairs):
    ids = {"she": 0, "he": 1, "her": 2, "his": 3, "him": 4}
    tokenizer = SimpleNamespace(encode=lambda text: [ids[text]] if text in ids else [9, 9])
    after_girl = torch.tensor([[0.3, 0.01, 0.2, 0.01, 0.01, 0.4]]).log()
    after_boy = torch.tensor([[0.01, 0.3, 0.02, 0.15, 0.05, 0.1]]).log()
    log_ratio = GroupTokens(tokenizer, pairs).compute_log_ratio(after_girl, after_boy)
    assert log_ratio[0].tolist() == pytest.approx([0, 0, 0, 0, 0, math.log(0.1 / 0.4)], abs=1e-6)
