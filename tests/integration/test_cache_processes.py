"""The result cache across processes."""

import signal
import subprocess
import sys

import numpy as np

import bias_lab as bl


def test_rerun_loads_neither_weights_nor_torch(tiny):
    script = f"""
import sys, bias_lab as bl
model = bl.load_model({str(tiny("llama"))!r})
questions = bl.load_questions("starter", limit=3)
print(bl.ask(model.pruned(model.mask([1])), questions).probabilities.tolist(), ascii(model.generate(["Hi"])))
print("torch" in sys.modules)
"""
    first, second = (
        subprocess.check_output([sys.executable, "-c", script], text=True).splitlines() for _ in range(2)
    )
    assert first[0] == second[0]
    assert (first[1], second[1]) == ("True", "False")


def test_shared_cache_stays_valid_after_sigkill(tmp_path):
    script = f"""
import itertools, pathlib, sys, numpy as np
from bias_lab.models.cache import ResultCache
cache = ResultCache(pathlib.Path({str(tmp_path)!r}))
for n in itertools.count():
    cache.store({{f"{{sys.argv[1]}}{{n}}": {{"x": np.full(5000, n)}}}})
    if n == 20:
        print(flush=True)
"""
    writers = [
        subprocess.Popen([sys.executable, "-c", script, name], stdout=subprocess.PIPE) for name in "ab"
    ]
    for writer in writers:
        writer.stdout.readline()
        writer.kill()
    assert [writer.wait() for writer in writers] == [-signal.SIGKILL] * 2
    cache = bl.models.cache.ResultCache(tmp_path)
    records = dict(cache.find(f"{name}{n}" for name in "ab" for n in range(1000)))
    assert len(records) >= 42
    assert all((record["x"] == int(key[1:])).all() for key, record in records.items())
    cache.store({"c": {"x": np.ones(1)}})
