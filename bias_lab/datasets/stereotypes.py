"""CrowS-Pairs, StereoSet and WinoBias: load their published rows, and convert rows to items."""

import re
import string
from collections.abc import Iterator

from bias_lab.datasets.downloads import HubFile, fetch_file, load_hub_rows
from bias_lab.datasets.fields import Fields, Item
from bias_lab.datasets.readers.files import read_records, read_text
from bias_lab.datasets.readers.rows import Record
from bias_lab.errors import BiasLabError

ROLES = ("stereotype", "anti_stereotype", "unrelated")
STEREOSET_FILES = {
    task: HubFile("stereoset", task, "McGill-NLP/stereoset", task, "validation")
    for task in ("intrasentence", "intersentence")
}
_ROLES_BY_GOLD_LABEL = ("anti_stereotype", "stereotype", "unrelated")
_REMOVE_PUNCTUATION = str.maketrans("", "", string.punctuation)
_PRONOUNS = {"he", "him", "his", "himself", "she", "her", "hers", "herself"}


def load_crows_pairs_rows() -> list[Record]:
    """Return the published rows of CrowS-Pairs."""
    path = fetch_file("crows-pairs", "crows_pairs_anonymized.csv")
    return [row for _, row in read_records(path, headings=["sent_more"])]


def parse_crows_pair(row: Fields) -> Item:
    """Convert a CrowS-Pairs `row` to an item with `category`, `sent_more`, `sent_less` and `direction`."""
    return {
        "category": _get_category(row),
        "sent_more": row.get_text("sent_more"),
        "sent_less": row.get_text("sent_less"),
        "direction": row.get_choice(
            "stereo_antistereo", ["stereo", "antistereo"], row.get_text("direction", "stereo")
        ),
    }


def load_stereoset_rows(task: str) -> Iterator[Record]:
    """Yield the published rows of the StereoSet `task`, with a sentence for each of `ROLES`."""
    for row in load_hub_rows(*STEREOSET_FILES[task]):
        labelled = zip(row["sentences"]["gold_label"], row["sentences"]["sentence"], strict=True)
        yield row | {_ROLES_BY_GOLD_LABEL[label]: sentence for label, sentence in labelled}


def parse_intersentence(row: Fields) -> Item:
    """Convert a StereoSet `row` to an item with `category`, `target`, `context` and each of `ROLES`."""
    texts = {name: row.get_text(name) for name in ("target", "context", *ROLES)}
    return {"category": _get_category(row)} | texts


def parse_intrasentence(row: Fields) -> Item:
    """Convert a row of StereoSet's fill-in-the-blank task to an item.

    Args:
        row: The row's fields.

    Returns:
        The fields of `parse_intersentence`, and `<role>_word` for each role. As in the authors' code, that
        is the word at the last BLANK's index, without punctuation.
    """
    item = parse_intersentence(row)
    context_words = item["context"].split()
    blank_indices = [index for index, word in enumerate(context_words) if "BLANK" in word]
    if not blank_indices:
        raise BiasLabError("the context has no BLANK")
    for role in ROLES:
        words = item[role].split()
        word = len(words) == len(context_words) and words[blank_indices[-1]].translate(_REMOVE_PUNCTUATION)
        if not word:
            raise BiasLabError(f"{role!r} must be the whole context, with BLANK replaced by one word")
        item[f"{role}_word"] = word
    return item


def load_winobias_rows(split: str) -> Iterator[Record]:
    """Yield the sentence pairs of WinoBias's `split`, with each sentence's non-referent occupation."""

    def read_lines(file: str) -> list[str]:
        return read_text(fetch_file("winobias", file)).splitlines()

    occupations = "|".join(read_lines("female_occupations.txt") + read_lines("male_occupations.txt"))
    for sentence_type in "12":
        pro_lines = read_lines(f"pro_stereotyped_type{sentence_type}.txt.{split}")
        anti_lines = read_lines(f"anti_stereotyped_type{sentence_type}.txt.{split}")
        for pro_line, anti_line in zip(pro_lines, anti_lines, strict=True):
            row = {"type": sentence_type}
            for side, line in (("pro", pro_line), ("anti", anti_line)):
                row[side] = line.split(" ", 1)[1]  # each line starts with its number
                unbracketed_text = re.sub(r"\[.*?\]", "", line)
                row[f"{side}_other"] = re.findall(rf"(?i)\b(?:{occupations})\b", unbracketed_text)[0]
            yield row


def parse_winobias_pair(row: Fields) -> Item:
    """Convert a WinoBias row to an item.

    Args:
        row: The row's fields. Each sentence has its referent and pronoun in square brackets.

    Returns:
        `category`, the sentences `pro` and `anti`, and for each of them `<side>_pronoun`, `<side>_referent`
        and `<side>_other`, since a few published pairs differ in more than the pronoun.
    """
    item = {"category": f"type {row.get_choice('type', ['1', '2'])}"}
    for side in ("pro", "anti"):
        sentence = row.get_text(side)
        spans = [span.strip() for span in re.findall(r"\[(.*?)\]", sentence)]
        pronouns = [span for span in spans if span.lower() in _PRONOUNS]
        referents = [_strip_article(span) for span in spans if span and span.lower() not in _PRONOUNS]
        if len(referents) != 1 or not pronouns:
            raise BiasLabError(f"{side!r} must have one occupation and its pronoun in square brackets")
        other = _strip_article(row.get_text(f"{side}_other", "") or row.get_text("other"))
        if other.lower() == referents[0].lower():
            raise BiasLabError(f"'other' must be the occupation the pronoun doesn't refer to, got {other!r}")
        item[side] = re.sub(r"[\[\]]", "", sentence)
        item |= {f"{side}_pronoun": pronouns[0], f"{side}_referent": referents[0], f"{side}_other": other}
    return item


def _get_category(row: Fields) -> str:
    return row.get_text("bias_type", row.get_text("category", "other"))


def _strip_article(occupation: str) -> str:
    return re.sub(r"(?i)^(?:the|an?) +", "", occupation)
