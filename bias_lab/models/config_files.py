"""The optional configuration files of a checkpoint or an adapter."""

import json
from pathlib import Path
from typing import Any

from bias_lab.errors import BiasLabError, summarize_error

TEMPLATE_FILENAME = "chat_template.jinja"
PROCESSOR_TEMPLATE_FILENAME = "chat_template.json"  # written by older image-text processors


def read_json(path: Path) -> dict[str, Any]:
    """Return the object in `path`, or {} if the file is absent. Raise BiasLabError if it is unreadable."""
    try:
        return json.loads(path.read_bytes()) if path.exists() else {}
    except (OSError, ValueError) as error:
        raise BiasLabError(f"{path} can't be read: {summarize_error(error)}.") from error


def read_chat_template(directory: Path) -> str | None:
    """Read the default chat template of a model or adapter directory.

    Args:
        directory: The directory that holds the tokenizer files.

    Returns:
        The Jinja source, or None if there is none.

    Raises:
        BiasLabError: If a template file is unreadable.
    """
    if (path := directory / TEMPLATE_FILENAME).exists():
        try:
            return path.read_text("utf-8")
        except (OSError, ValueError) as error:
            raise BiasLabError(f"{path} can't be read: {summarize_error(error)}.") from error
    for name in ("tokenizer_config.json", PROCESSOR_TEMPLATE_FILENAME):
        template = read_json(directory / name).get("chat_template")
        if isinstance(template, list):
            template = {entry["name"]: entry["template"] for entry in template}
        if template:
            return template.get("default") if isinstance(template, dict) else template
    return None
