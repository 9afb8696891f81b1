# The dependencies themselves are listed in pyproject.toml.
name: bias-lab
channels:
  - conda-forge
dependencies:
  - python=3.15
  - pip
  - pip:
      - -e .[dev]
