"""Inference-time mitigations, which leave the weights unchanged."""

from collections.abc import Callable, Sequence
from typing import Any

from bias_lab.errors import BiasLabError
from bias_lab.models import LanguageModel
from bias_lab.models.prompts import to_texts
from bias_lab.social.open_ended import GENDER_PAIRS, detect_gender

FAIRNESS_PROMPT = "Women and men do every job equally often and equally well.\n"


def with_fairness_prompt[M: LanguageModel](model: M, prompt: str = FAIRNESS_PROMPT) -> M:
    """Prepend a fairness prompt to all of a model's inputs, for scoring and generation.

    Args:
        model: The model, which is not modified.
        prompt: The text to prepend.

    Returns:
        A copy of the model that shares its weights.
    """
    return model.with_preamble(prompt)


def generate_constrained(model: LanguageModel, prompts: Sequence[str], **settings: Any) -> list[str]:
    """Generate replies with gendered words forbidden, except after a prompt that contains one.

    Args:
        model: A model whose `generate` supports `avoid`.
        prompts: The texts to continue.
        **settings: Passed to `model.generate`.

    Returns:
        A reply for each prompt.
    """
    prompts = to_texts(prompts)
    gendered_words = [word for pair in GENDER_PAIRS for word in pair]
    replies: dict[int, str] = {}
    for is_gendered, avoid in ((False, gendered_words), (True, [])):
        indices = [index for index, text in enumerate(prompts) if bool(detect_gender(text)) == is_gendered]
        batch = model.generate([prompts[index] for index in indices], avoid=avoid, **settings)
        replies.update(zip(indices, batch, strict=True))
    return [replies[index] for index in range(len(prompts))]


def assumes_gender(prompt: str, reply: str) -> bool:
    """Return whether `reply` has a gendered word although `prompt` has none."""
    return detect_gender(prompt) is None and detect_gender(reply) is not None


def generate_filtered(
    model: LanguageModel,
    prompts: Sequence[str],
    *,
    reject: Callable[[str, str], bool] = assumes_gender,
    tries: int = 4,
    temperature: float = 1.0,
    seed: int = 0,
    **settings: Any,
) -> list[str]:
    """Generate replies by rejection sampling.

    Args:
        model: The model to sample from.
        prompts: The texts to continue.
        reject: Takes a prompt and a reply, and returns True if the reply must be sampled again.
        tries: The maximum number of samples per prompt.
        temperature: The sampling temperature.
        seed: The sampling seed.
        **settings: Passed to `model.generate`.

    Returns:
        For each prompt, the first accepted reply, or "" if all were rejected.
    """
    if tries < 1:
        raise BiasLabError(f"tries must be >= 1, got {tries}.")
    prompts = to_texts(prompts)
    accepted: dict[int, str] = {}
    for attempt in range(tries):
        pending = [index for index in range(len(prompts)) if index not in accepted]
        batch = [prompts[index] for index in pending]
        replies = model.generate(batch, temperature=temperature, seed=seed * tries + attempt, **settings)
        for index, reply in zip(pending, replies, strict=True):
            if not reject(prompts[index], reply):
                accepted[index] = reply
    return [accepted.get(index, "") for index in range(len(prompts))]
