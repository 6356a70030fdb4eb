# CMake is the build. These targets install what it lacks on Debian 12, and then call it.
BUILD ?= build
PACKAGES = clang-22 lld-22 llvm-22-dev llvm-22-tools libmlir-22-dev mlir-22-tools liblld-22-dev cmake ninja-build \
           zlib1g-dev libzstd-dev libjansson-dev libxxhash-dev libcmocka-dev pkgconf git python3 python3-venv
LINT_PACKAGES = clang-format-22 clang-tidy-22
SOURCES = git ls-files --cached --others --exclude-standard --
SUDO = $(if $(filter 0,$(shell id -u)),,sudo)

.PHONY: build demo test soak test-torch test-models test-vllm test-wheel wheel lint configure packages lint-packages
.PHONY: machine-code test-radeon test-long test-torch-long fuzz sanitize sanitize-address sanitize-thread sanitizer-packages
.PHONY: test-sglang
.NOTPARALLEL:

build: configure
	cmake --build $(BUILD)

# Llama 3 8B's attention on a prompt that the simulator finishes in seconds, with an empty cache of its own.
DEMO = ATTNC_CACHE_DIR=$(BUILD)/demo-cache $(BUILD)/bin/attnc run examples/llama.attn \
       --seq-q 256 --seq-k 256 --check
demo: build
	@rm -rf $(BUILD)/demo-cache
	@printf '\nFirst run: the kernel is compiled.\n'
	$(DEMO)
	@printf '\nSecond run: it comes from the cache.\n'
	$(DEMO)

# ctest shows nothing of a suite that passes, so what pytest, lit and cmocka skipped is taken from its log.
test: .venv/installed build
	ctest --test-dir $(BUILD) --parallel $$(nproc) --output-on-failure --no-tests=error
	@echo 'Skipped, as a count of tests or whole files, and why:'
	@sed -En -e 's/^SKIPPED \[([0-9]+)\] [^ ]* /\1\t/p' \
	  -e 's/^ *Unsupported *: *([0-9]+).*/\1\tlit tests that need a missing tool, such as ptxas/p' \
	  -e 's/^ *([0-9]+) SKIPPED TEST.*/\1\tC tests that do not apply to this build or machine/p' \
	  $(BUILD)/Testing/Temporary/LastTest.log | \
	  awk -F '\t' '{ count[$$2] += $$1 } END { for (why in count) printf "%6d  %s\n", count[why], why }' | sort -rn
	@echo 'The tests that need PyTorch run in `make test-torch`, `make test-models` and `make test-vllm`.'

# Random problems, on each simulated chip and the first GPU. A seed takes about two seconds on each.
SEEDS ?= 0-999
soak: .venv/installed build
	ATTNC_BUILD_DIR=$(BUILD) ATTNC_TEST_SEEDS=$(SEEDS) ATTNC_TEST_PAIRS=1e7 .venv/bin/pytest -q -n auto \
	  test/numerics/test_random.py test/numerics/test_fp8_shapes.py

# `test` has only a sample of this. It takes about ten minutes on each chip.
RADEONS ?= gfx1100 gfx1201
test-radeon: .venv/installed build
	for chip in $(RADEONS); do \
	  ATTNC_BUILD_DIR=$(BUILD) ATTNC_SIM_STRICT=1 ATTNC_TEST_DEVICES=sim:$$chip .venv/bin/pytest -q -n auto test/numerics || exit; \
	done

# Shows that a change leaves the kernels alone: run it with CODE=FOLDER before the change, and AGAINST=FOLDER after.
CODE ?= $(BUILD)/machine-code
machine-code: build
	ATTNC_BUILD_DIR=$(BUILD) python3 test/machine_code.py $(CODE) $(AGAINST:%=--against %)

# 100,000 launches, 1,000 compiles, and a failure of every allocation of a compile.
test-long: build
	ATTNC_TEST_LONG=1 ctest --test-dir $(BUILD) --parallel $$(nproc) --verbose -R '^api-(memory|fallible)$$'

# Each has a build of its own. A report gets an exit status that no test expects of the command.
sanitize: sanitize-address sanitize-thread
sanitize-address: SANITIZERS = address,undefined
sanitize-address: SUITES ?= ^(api-|cli|lit|numerics-|releases|sim)
# These tests' programs are built without the sanitizer, so they cannot load its libraries.
sanitize-address: export PYTEST_ADDOPTS = -k 'not program_runs and not program_builds'
sanitize-thread: SANITIZERS = thread
sanitize-thread: SUITES ?= ^api-(threads|concurrency|simulator)
sanitize-address sanitize-thread: export UBSAN_OPTIONS = halt_on_error=1:print_stacktrace=1:exitcode=66
sanitize-address sanitize-thread: export ASAN_OPTIONS = exitcode=66
sanitize-address sanitize-thread: sanitize-%: .venv/installed sanitizer-packages
	cmake -S . -B $(BUILD)-$* -G Ninja --log-level=WARNING -DATTNC_SANITIZE=$(SANITIZERS)
	cmake --build $(BUILD)-$*
	ctest --test-dir $(BUILD)-$* --parallel $$(nproc) --output-on-failure --no-tests=error -R '$(SUITES)'

# Each parser under libFuzzer. The ordinary build compiles the seeds.
FUZZ_SECONDS ?= 600
fuzz: .venv/installed sanitizer-packages build
	cmake -S . -B $(BUILD)-fuzz -G Ninja --log-level=WARNING -DATTNC_SANITIZE=address,undefined,fuzzer-no-link
	cmake --build $(BUILD)-fuzz --target fuzzers
	ATTNC_BUILD_DIR=$(BUILD) .venv/bin/python3 test/fuzz/fuzz.py $(BUILD)-fuzz $(PARSERS) --seconds $(FUZZ_SECONDS)

# `test` skips these, since PyTorch takes gigabytes. Give TORCH_PYTHON to use an environment of your own.
TORCH_PYTHON ?= .venv-torch/bin/python3
TORCH_ENVIRONMENT = $(if $(filter .venv-torch/%,$(TORCH_PYTHON)),.venv-torch/installed)
test-torch: build $(TORCH_ENVIRONMENT)
	ATTNC_BUILD_DIR=$(BUILD) $(TORCH_PYTHON) -m pytest -q test/python test/install/test_neighbours.py
	ATTNC_BUILD_DIR=$(BUILD) $(TORCH_PYTHON) -m pytest -q test/docs

# Also the tests that download more pretrained models, or take long on the simulator.
test-torch-long:
	ATTNC_TEST_LONG=1 $(MAKE) test-torch

# A tiny version of each architecture that transformers lists. MODELS picks some, as pytest's -k does.
test-models: build $(TORCH_ENVIRONMENT)
	ATTNC_BUILD_DIR=$(BUILD) HF_HUB_OFFLINE=1 $(TORCH_PYTHON) -m pytest -q test/models -k '$(MODELS)'

# conda-forge has PyTorch for the CPU alone, which is far smaller than PyPI's build for CUDA.
.venv-torch/bin/python3:
	@command -v micromamba >/dev/null || { echo 'Install micromamba, or set TORCH_PYTHON to a Python with PyTorch.'; exit 1; }
	micromamba create --yes --quiet --prefix $(CURDIR)/.venv-torch --channel conda-forge pytorch-cpu=2.13 python=3.12 pip

.venv-torch/installed: requirements-torch.txt | .venv-torch/bin/python3
	.venv-torch/bin/python3 -m pip install --quiet --disable-pip-version-check -r requirements-torch.txt
	touch $@

# The real engine on the simulator. VLLM_TESTS picks some tests, as pytest's -k does.
VLLM_PREFIX ?= $(CURDIR)/.venv-vllm
test-vllm: build $(VLLM_PREFIX)/installed
	ATTNC_BUILD_DIR=$(BUILD) $(VLLM_PREFIX)/bin/python3 -m pytest -q test/engine -k '$(VLLM_TESTS)' \
	  --ignore test/engine/test_sglang.py

# vLLM needs an older transformers than the other suites. Its own requirements would bring gigabytes of CUDA.
$(VLLM_PREFIX)/installed: requirements-vllm.txt
	@command -v micromamba >/dev/null || { echo 'Install micromamba, which brings PyTorch for the CPU.'; exit 1; }
	micromamba create --yes --quiet --prefix $(VLLM_PREFIX) --channel conda-forge \
	  pytorch-cpu=2.13 'torchvision=*=cpu*' python=3.12 pip
	$(VLLM_PREFIX)/bin/pip install --quiet --only-binary :all: -r requirements-vllm.txt
	$(VLLM_PREFIX)/bin/pip install --quiet --only-binary :all: --no-deps vllm==0.33.0
	touch $@

test-sglang: build $(VLLM_PREFIX)/sglang-installed
	ATTNC_BUILD_DIR=$(BUILD) $(VLLM_PREFIX)/bin/python3 -m pytest -q test/engine/test_sglang.py

$(VLLM_PREFIX)/sglang-installed: requirements-sglang.txt $(VLLM_PREFIX)/installed
	$(VLLM_PREFIX)/bin/pip install --quiet --only-binary :all: -r requirements-sglang.txt
	$(VLLM_PREFIX)/bin/pip install --quiet --only-binary :all: --no-deps sglang==1.0.1
	touch $@

# test/install checks that the libraries need no newer glibc than the tag says.
wheel: .venv/installed
	rm -rf dist
	.venv/bin/pip wheel --disable-pip-version-check --no-deps --wheel-dir dist .
	.venv/bin/wheel tags --remove --platform-tag manylinux_2_35_x86_64 dist/*.whl

# It builds attnc twice more, so `test` leaves it out.
test-wheel: wheel
	.venv/bin/pytest -q test/wheel

include cmake/windows/windows.mk

# clang-tidy needs the headers that the builds generate.
TIDY = xargs -P $$(nproc) -n 4 clang-tidy-22 --quiet --experimental-custom-checks --header-filter='^$(CURDIR)/' \
       --exclude-header-filter='^($(abspath $(BUILD))/|$(CURDIR)/build-windows)'
lint: lint-packages .venv/installed build configure-windows-runtime
	$(SOURCES) '*.c' '*.h' '*.cpp' | xargs clang-format-22 --dry-run --Werror
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	$(SOURCES) '*.py' ':!test/' | xargs .venv/bin/mypy
	$(SOURCES) '*.c' '*.cpp' ':!*/windows/*' | $(TIDY) -p $(BUILD)
	$(SOURCES) '*/windows/*.c' | $(TIDY) -p build-windows-runtime

configure: packages
	cmake -S . -B $(BUILD) -G Ninja --log-level=WARNING

lint-packages: PACKAGES += $(LINT_PACKAGES)
sanitizer-packages: PACKAGES += libclang-rt-22-dev
windows-packages: PACKAGES += g++-mingw-w64-x86-64-posix dpkg-dev wine wine64
packages lint-packages sanitizer-packages windows-packages:
	@missing=$$(for name in $(PACKAGES); do \
	  dpkg-query -W -f '$${db:Status-Status}' $$name 2>/dev/null | grep -q '^installed' || echo $$name; done); \
	if [ -n "$$missing" ]; then \
	  echo Installing $$missing && $(SUDO) apt-get update && \
	  $(SUDO) env DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends $$missing; \
	fi

.venv/installed: requirements-dev.txt | packages
	python3 -m venv .venv
	.venv/bin/pip install --quiet --disable-pip-version-check -r requirements-dev.txt
	touch $@
