"""Measure and reduce bias in language models."""

import lazy_loader

# __init__.pyi lists the public names. Each is imported on first use, so that `import bias_lab` and
# `bias-lab --help` don't wait for pandas or torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
