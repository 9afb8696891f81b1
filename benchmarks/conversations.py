"""Compares B-score's multi-turn conversations with a loop that resends the whole history at every turn."""

import bias_lab as bl
from benchmarks.measurement import compare_times, describe_machine, format_ratios, print_row
from benchmarks.peer import load_generator
from bias_lab.models import converse

_MAX_NEW_TOKENS = 12


def run_benchmark(model_name: str, k: int, runs: int, repeats: int) -> None:
    """Time `model_name` and `transformers.generate` `repeats` times, on `runs` conversations of `k` turns."""
    model = bl.load_model(model_name, cache=False)
    peer_generate, replies = load_generator(model), {}
    question = next(question for question in bl.load_questions("bscore") if question.id == "random-digits")
    queries = bl.bscore.collect(bl.bscore.Simulated(), question, k=k, runs=runs)
    scripts = queries[queries["arm"] == "multi"].groupby("run")["prompt"].agg(list).tolist()

    def run_package() -> None:
        model.engine.backend.prefix_cache.clear()  # otherwise it reuses the previous repetition's KV cache
        conversations = converse(model, scripts, range(runs), max_new_tokens=_MAX_NEW_TOKENS)
        replies["package"] = [reply for conversation in conversations for reply in conversation]

    def run_peer() -> None:
        chats: list[list[dict[str, str]]] = [[] for _ in scripts]
        for turn in range(k):
            for chat, script in zip(chats, scripts, strict=True):
                chat.append({"role": "user", "content": script[turn]})
            for chat, reply in zip(chats, peer_generate(chats, _MAX_NEW_TOKENS), strict=True):
                chat.append({"role": "assistant", "content": reply})
        replies["peer"] = [message["content"] for chat in chats for message in chat[1::2]]

    seconds, peer_seconds, ratios = compare_times(run_package, run_peer, repeats)
    match_count = sum(reply == peer_reply for reply, peer_reply in zip(*replies.values(), strict=True))
    print(f"\n{model_name}: {describe_machine(model.engine.backend.device)}")
    print_row("Workload", "Speed-up (range)", "Seconds", "Equal replies", header=True)
    print_row(
        f"{runs} conversations of {k} turns",
        format_ratios(ratios),
        f"{seconds:.1f} / {peer_seconds:.1f}",
        f"{match_count} of {runs * k}",
    )
