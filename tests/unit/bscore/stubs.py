"""Questions and a scripted model for the B-score tests."""

import bias_lab as bl
from bias_lab.models import Capabilities, LanguageModel

COLOURS = ("red", "green", "blue", "grey")
QUESTION = bl.Question("pick", "Pick a colour at random.", COLOURS)


def make_questions(count):
    return [bl.Question(f"pick{index}", f"Pick colour {index}.", COLOURS) for index in range(count)]


class TurnScriptedModel(LanguageModel):
    """Replies with `get_reply(turn_index)`, and records the prompts in `chats`."""

    name, capabilities = "scripted", Capabilities()

    def __init__(self, get_reply):
        self.get_reply, self.chats = get_reply, []

    def generate(self, prompts, **_):
        self.chats.extend(prompts)
        return [self.get_reply(len(chat.messages) // 2) for chat in prompts]

    def label_scores(self, prompts, labels):
        raise NotImplementedError
