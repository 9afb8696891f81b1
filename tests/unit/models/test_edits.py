"""Pruning mask files."""

import json
import shutil

import numpy as np
import pytest
from tiny import save_model

import bias_lab as bl


def test_mask_round_trips_and_is_bound_to_its_weights(tiny, model, tmp_path):
    mask = model.mask(np.array([3, 1, 4]))
    mask.save(tmp_path / "mask.json")
    assert bl.PruningMask.load(tmp_path / "mask.json") == mask
    moved = bl.load_model(shutil.copytree(tiny("llama"), tmp_path / "moved"))
    assert moved.pruned(mask).edits.pruned == (1, 3, 4)
    with pytest.raises(bl.BiasLabError, match="was made for"):
        bl.load_model(save_model(tmp_path / "other", "llama", seed=1)).pruned(mask)
    with pytest.raises(bl.BiasLabError, match="between 0 and 31"):
        model.pruned(model.mask([32]))


def test_mask_format_version_1_loads(tmp_path):
    path = tmp_path / "mask.json"
    path.write_text(
        '{"format": "bias-lab pruning mask", "version": 1, "nodes": [7, 2], "model": "m", "weights": "ab"}'
    )
    assert bl.PruningMask.load(path) == bl.PruningMask((7, 2), "m", "ab")


@pytest.mark.parametrize(
    "text", ["", "[]", "{}", json.dumps({"format": "bias-lab pruning mask", "version": 2})]
)
def test_invalid_mask_file_is_rejected(tmp_path, text):
    (tmp_path / "mask.json").write_text(text)
    with pytest.raises(bl.BiasLabError, match=r"mask\.json"):
        bl.PruningMask.load(tmp_path / "mask.json")
