"""Pruning masks, and the edits that a model applies at its output head."""

import operator
import os
from dataclasses import asdict, dataclass

from bias_lab import storage

_FORMAT, _VERSION = "pruning mask", 1


@dataclass(frozen=True)
class PruningMask:
    """The dimensions of the final hidden state that `model.pruned` sets to zero.

    Attributes:
        nodes: The indices of the hidden dimensions.
        model: The name of the model that the mask was made for.
        weights: That model's `weights_digest`. Other models refuse the mask.
    """

    nodes: tuple[int, ...]
    model: str
    weights: str

    def __post_init__(self) -> None:
        object.__setattr__(self, "nodes", tuple(map(operator.index, self.nodes)))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the mask as JSON.

        Args:
            path: The output file.
        """
        storage.save_json(path, _FORMAT, _VERSION, asdict(self))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "PruningMask":
        """Read a mask.

        Args:
            path: A file that `save` wrote.

        Returns:
            The mask.
        """
        return storage.load_json(
            path, _FORMAT, _VERSION, lambda fields: cls(fields["nodes"], fields["model"], fields["weights"])
        )


@dataclass(frozen=True)
class ModelEdits:
    """A model's pruning and DoLa settings. The field names are part of cache keys.

    Attributes:
        pruned: The dimensions of the final hidden state that are set to zero.
        dola: DoLa's candidate layers: empty for the default ones, and None without DoLa.
    """

    pruned: tuple[int, ...] = ()
    dola: tuple[int, ...] | None = None
