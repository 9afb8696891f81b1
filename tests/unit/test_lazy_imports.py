"""The package's public names are imported on first use."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import bias_lab as bl


def test_package_and_cli_import_no_heavy_library():
    script = "import sys, bias_lab, bias_lab.cli; assert not {'numpy', 'pandas', 'torch'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_every_name_in_stub_resolves():
    stub = ast.parse(Path(bl.__file__).with_suffix(".pyi").read_text("utf-8"))
    assert ast.literal_eval(stub.body[-1].value) == bl.__all__
    assert all(hasattr(bl, name) for name in bl.__all__)
    with pytest.raises(AttributeError, match="load_everything"):
        _ = bl.load_everything
