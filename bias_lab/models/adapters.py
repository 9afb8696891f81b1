"""A LoRA adapter, stored as peft stores one. Reading it needs neither torch nor peft."""

import hashlib
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from bias_lab import storage
from bias_lab.errors import BiasLabError, summarize_error
from bias_lab.models.config_files import TEMPLATE_FILENAME, read_chat_template
from bias_lab.paths import write_files
from bias_lab.seeds import digest

CONFIG_FILENAME = "adapter_config.json"
WEIGHTS_FILENAME = "adapter_model.safetensors"
ORIGIN_FILENAME = "bias_lab.json"
ROUTER_FILENAME = "router.json"
_FORMAT, _VERSION = "adapter", 1


@dataclass(frozen=True)
class Adapter:
    """A LoRA adapter.

    Attributes:
        config: peft's configuration.
        weights: The tensors, serialized as safetensors.
        origin: If `train` made it: the digests of the base model's `weights` and of the `run`, and each
            step's `losses` and logged `terms`.
        chat_template: A chat template that replaces the base model's.
    """

    config: dict[str, Any] = field(repr=False)
    weights: bytes = field(repr=False)
    origin: dict[str, Any] = field(default_factory=dict, repr=False)
    chat_template: str | None = field(default=None, repr=False)

    def __hash__(self) -> int:
        return hash(self.digest)

    @cached_property
    def digest(self) -> str:
        """A digest of the configuration and the weights."""
        return digest(self.config, hashlib.sha256(self.weights).hexdigest())

    def save(self, directory: str | os.PathLike[str], extra_files: Mapping[str, str] | None = None) -> None:
        """Write the adapter in peft's format. Only an adapter that this package saved is replaced.

        Args:
            directory: The output directory.
            extra_files: The text of further files, by name, to write in the same step.
        """
        directory = Path(directory).expanduser()
        contents: dict[str, str | bytes] = {**(extra_files or {}), WEIGHTS_FILENAME: self.weights}
        if self.chat_template:
            contents[TEMPLATE_FILENAME] = self.chat_template
        elif (template_path := directory / TEMPLATE_FILENAME).exists():
            raise BiasLabError(f"{template_path} would be loaded with this adapter; move it first.")
        origin = self.origin | {"digest": self.digest}
        contents[ORIGIN_FILENAME] = storage.serialize_json(_FORMAT, _VERSION, origin)
        contents[CONFIG_FILENAME] = json.dumps(self.config, indent=2)  # last: it marks a complete adapter
        write_files({directory / name: content for name, content in contents.items()}, _is_replaceable)

    @classmethod
    def load(cls, directory: str | os.PathLike[str]) -> "Adapter":
        """Read an adapter that this package or peft saved.

        Args:
            directory: The adapter's directory.

        Returns:
            The adapter.

        Raises:
            BiasLabError: If `directory` holds no plain LoRA adapter.
        """
        directory = Path(directory).expanduser()
        try:
            config = json.loads((directory / CONFIG_FILENAME).read_bytes())
            weights = (directory / WEIGHTS_FILENAME).read_bytes()
            peft_type = config["peft_type"]
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise BiasLabError(
                f"{directory} is not an adapter: it needs peft's {CONFIG_FILENAME} and {WEIGHTS_FILENAME} "
                f"({summarize_error(error)})."
            ) from error
        # Activated LoRA works only through peft's wrapper, and would give wrong scores without an error.
        if peft_type != "LORA" or config.get("alora_invocation_tokens"):
            raise BiasLabError(
                f"{directory} is not a plain LoRA adapter; merge it into its model with peft first."
            )
        origin_path = directory / ORIGIN_FILENAME
        fields = storage.load_json(origin_path, _FORMAT, _VERSION, dict) if origin_path.exists() else {}
        origin = {key: value for key, value in fields.items() if key not in ("format", "version", "digest")}
        return cls(config, weights, origin, read_chat_template(directory))


def _is_replaceable(path: Path) -> bool:
    """Return whether `path` belongs to an adapter that this package saved, and peft has not overwritten."""
    origin_path = path.with_name(ORIGIN_FILENAME)
    if not storage.has_format(origin_path, _FORMAT):
        return False
    if path.name == ROUTER_FILENAME:
        return storage.has_format(path, "router")
    saved_digest = storage.load_json(origin_path, _FORMAT, _VERSION, dict).get("digest")
    return saved_digest is None or saved_digest == Adapter.load(path.parent).digest
