PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
SITE_VENV ?= build/site-venv
COLAB_PYTHON ?= python3.13
COLAB_VENV ?= $(CURDIR)/build/colab-venv
LESSONS ?= $(sort $(wildcard notebooks/*.ipynb))
# Runs a command with an empty result cache, so that the models really run.
UNCACHED = cache=$$(mktemp -d) && trap 'rm -rf "$$cache"' EXIT && BIAS_LAB_CACHE=$$cache BIAS_LAB_PROFILE=starter \
	BIAS_LAB_MODEL= BIAS_LAB_QUESTIONS= BIAS_LAB_DTYPE= \
	TQDM_DISABLE=1 HF_HUB_DISABLE_PROGRESS_BARS=1
EXECUTE = $(UNCACHED) $(BIN)/jupyter nbconvert --execute --inplace \
	--ExecutePreprocessor.record_timing=False --ExecutePreprocessor.store_widget_state=False

BENCH ?= host chats training scoring sentences generation conversations cached routing audit waits interfaces precision coverage false-findings

GPU_PYTHON ?= $(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON))
GPU_TESTS ?= tests/gpu tests/unit/models tests/unit/training tests/unit/selection tests/unit/bct tests/unit/mitigation \
	--ignore tests/unit/models/api

PROFILE ?= benchmark
# Only the project's experiments and its lessons' benchmark runs are recorded; the others go to a directory that git ignores.
OUT ?= $(if $(filter-out benchmark,$(PROFILE))$(filter %.ipynb %.py,$(LESSON) $(SOURCE)),results,data/results)

.PHONY: lab test lint unit integration lessons outputs site site-saved assignments wheel colab replicate recorded recorded-assignments bench gpu-check

lab: $(VENV)/.installed
	$(BIN)/jupyter lab notebooks/00_start_here.ipynb --notebook-dir=notebooks --allow-root $(JUPYTER_ARGS)

test: lint unit integration lessons

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Needs no download: the Hub is switched off.
unit: $(VENV)/.installed
	HF_HUB_OFFLINE=1 $(BIN)/pytest tests/unit bias_lab/metrics

integration: $(VENV)/.installed
	$(BIN)/pytest tests/integration tests/gpu

lessons: $(VENV)/.installed
	$(UNCACHED) $(BIN)/pytest --nbval-lax --nbval-current-env $(LESSONS)

# Runs the lessons and saves their outputs in place.
outputs: $(VENV)/.installed
	$(EXECUTE) $(LESSONS)
	$(BIN)/python docs/readme_figure.py

# Runs copies of the lessons, so that the saved ones stay as they are.
site: $(VENV)/.installed $(SITE_VENV)/.installed
	rm -rf build/lessons
	mkdir -p build/lessons
	cp $(LESSONS) build/lessons
	$(EXECUTE) build/lessons/*.ipynb
	$(SITE_VENV)/bin/python docs/site/build.py --lessons build/lessons

site-saved: $(SITE_VENV)/.installed
	$(SITE_VENV)/bin/python docs/site/build.py

assignments: $(VENV)/.installed
	$(BIN)/python notebooks/set_up.py
	$(BIN)/python notebooks/assignments/build.py

wheel: $(VENV)/.installed
	rm -f dist/*.whl
	$(BIN)/hatchling build -t wheel

# Runs each lesson alone in a directory, with Colab's versions. The first gets the wheel too, and installs it itself.
colab: wheel $(COLAB_VENV)/.installed
	$(COLAB_VENV)/bin/pip uninstall -qy bias-lab
	upload=$$(ls dist/*.whl); failed=0; for lesson in $(LESSONS); do \
		directory=$$(mktemp -d) && cp $$lesson $$upload $$directory && upload= && \
		(cd $$directory && $(UNCACHED) $(COLAB_VENV)/bin/pytest -q --nbval-lax --nbval-current-env *.ipynb) || failed=1; \
		rm -rf $$directory; done; exit $$failed
	! $(COLAB_VENV)/bin/pip install --dry-run -r tests/colab.txt | grep "Would install"

replicate: $(VENV)/.installed
	$(if $(SOURCE)$(LESSON),,$(error Name an experiment or a lesson, as in SOURCE=choi_2025 or LESSON=02))
	$(BIN)/bias-lab replicate $(if $(SOURCE),"$(SOURCE)","$(LESSON)" --profile $(PROFILE)) --out "$(OUT)" \
		$(addprefix --unit ,$(UNIT)) $(REPLICATE_ARGS) \
		$(if $(MODEL),--model "$(MODEL)") $(if $(QUESTIONS),--questions "$(QUESTIONS)") $(if $(DTYPE),--dtype $(DTYPE))
	$(BIN)/python docs/replication.py

recorded: $(VENV)/.installed
	BIAS_LAB_DTYPE=$(DTYPE) $(BIN)/python data/recorded/record.py $(QUESTIONS)

recorded-assignments: $(VENV)/.installed
	$(BIN)/python data/recorded/record_assignments.py

bench: $(VENV)/.installed
	$(BIN)/pip install -q -e ".[bench]"
	for part in $(BENCH); do TQDM_DISABLE=1 $(BIN)/python -m benchmarks $$part $(BENCH_ARGS) || exit 1; done

# Uses the environment's Python, which needs the dev and bench extras. Downloads nothing.
gpu-check:
	$(GPU_PYTHON) -c 'import torch; print(torch.cuda.get_device_name(), torch.__version__)'
	HF_HUB_OFFLINE=1 OMP_NUM_THREADS=1 $(GPU_PYTHON) -m pytest -q -n auto --maxprocesses 8 $(GPU_TESTS)
	HF_HUB_OFFLINE=1 TQDM_DISABLE=1 $(GPU_PYTHON) -m benchmarks gpu $(BENCH_ARGS)

# On Linux, torch's default build brings gigabytes of CUDA. Without an NVIDIA driver, take the CPU build first.
$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	if [ "$$(uname)" = Linux ] && ! command -v nvidia-smi >/dev/null && ! $(BIN)/pip show -q torch 2>/dev/null; then \
		$(BIN)/pip install --retries 1 torch --extra-index-url https://download.pytorch.org/whl/cpu; fi
	$(BIN)/pip install -e ".[dev]"
	touch $@

$(COLAB_VENV)/.installed: tests/colab.txt
	$(COLAB_PYTHON) -m venv $(COLAB_VENV)
	$(COLAB_VENV)/bin/pip install -r $< nbval
	touch $@

# The site extra alone. Beside the package's dependencies, which AutoAPI can then read, the build is far slower.
$(SITE_VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(SITE_VENV)
	$(PYTHON) -c 'import tomllib; project = tomllib.load(open("$<", "rb"))["project"]; \
		print(*project["optional-dependencies"]["site"], sep="\n")' > $(SITE_VENV)/requirements.txt
	$(SITE_VENV)/bin/pip install -r $(SITE_VENV)/requirements.txt
	touch $@
