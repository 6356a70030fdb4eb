# The Makefile's targets for Windows, which cross-build, and test under Wine.
.PHONY: windows windows-llvm windows-runtime configure-windows-runtime test-windows test-windows-runtime windows-packages

# LLVM's source goes into src/ there, unless it is there already, and what is built from it into build/.
WINDOWS_LLVM ?= $(HOME)/.cache/attnc-llvm-windows
WINDOWS_SOURCES = build-windows-sources/jansson build-windows-sources/cmocka
CONFIGURE_WINDOWS = cmake -S . -G Ninja --log-level=WARNING --no-warn-unused-cli --toolchain cmake/windows/Toolchain.cmake \
                    -DATTNC_SOURCES=$(CURDIR)/build-windows-sources
WITH_WINE = test/windows/with-wine.sh
WINDOWS_PYTEST = ATTNC_LINUX_BUILD_DIR=$(BUILD) ATTNC_SIM_STRICT=1 $(WITH_WINE) .venv/bin/pytest -q -n auto

# pip builds the Python package alone, and CMake adds the rest.
windows: windows-llvm $(WINDOWS_SOURCES) .venv/installed
	$(CONFIGURE_WINDOWS) -B build-windows -DATTNC_LLVM=$(abspath $(WINDOWS_LLVM))/build
	cmake --build build-windows
	rm -rf build-windows/wheel build-windows/dist
	.venv/bin/pip wheel --quiet --disable-pip-version-check --no-deps --wheel-dir build-windows/wheel . \
	  --config-settings wheel.cmake=false --config-settings wheel.platlib=true
	cd build-windows/wheel && $(CURDIR)/.venv/bin/wheel unpack *.whl && cmake --install .. --strip --prefix attnc-*/ >/dev/null && \
	  mkdir ../dist && $(CURDIR)/.venv/bin/wheel pack attnc-*/ --dest-dir ../dist
	.venv/bin/wheel tags --remove --platform-tag win_amd64 build-windows/dist/*.whl

windows-llvm: windows-packages | $(WINDOWS_LLVM)/src
	cmake/windows/build-llvm.sh $(WINDOWS_LLVM)/src $(WINDOWS_LLVM)/build -j $$(nproc)

$(WINDOWS_LLVM)/src: | windows-packages
	cmake/windows/get-source.sh llvm-toolchain-22 $@

$(WINDOWS_SOURCES): | windows-packages
	cmake/windows/get-source.sh $(@F) $@

# The other files of test/cli are about the reference, the kernels, or Linux.
WINDOWS_CLI_TESTS = bad_input bundles code_objects commands limits outputs saved_files tune
test-windows: export ATTNC_BUILD_DIR = build-windows
test-windows: windows build build-windows-python/installed
	$(WITH_WINE) ctest --test-dir build-windows --parallel $$(nproc) --output-on-failure --no-tests=error
	$(WINDOWS_PYTEST) test/windows $(WINDOWS_CLI_TESTS:%=test/cli/test_%.py)
	ATTNC_TEST_DEVICES=sim:gfx1100,sim:gfx1201 ATTNC_TEST_SAMPLE=16 $(WINDOWS_PYTEST) test/numerics

# Python 3.12 asks Windows for something that Wine lacks. pip would give PyTorch what it needs on Linux.
WINDOWS_PIP = .venv/bin/pip install --quiet --disable-pip-version-check --no-compile --only-binary :all: --upgrade \
              --platform win_amd64 --python-version 3.11 --target build-windows-python/Lib/site-packages
build-windows-python/installed: requirements-windows.txt | .venv/installed
	@command -v micromamba >/dev/null || { echo 'Install micromamba, which brings a Python for Windows.'; exit 1; }
	micromamba create --yes --quiet --prefix $(CURDIR)/build-windows-python --platform win-64 --channel conda-forge python=3.11
	$(WINDOWS_PIP) -r requirements-windows.txt
	$(WINDOWS_PIP) --no-deps 'torch==2.13.*'
	touch $@

# All that needs no LLVM: attnc.dll and attnc.exe, which then run bundles only.
configure-windows-runtime: windows-packages $(WINDOWS_SOURCES)
	$(CONFIGURE_WINDOWS) -B build-windows-runtime

windows-runtime: configure-windows-runtime
	cmake --build build-windows-runtime

test-windows-runtime: export ATTNC_BUILD_DIR = build-windows-runtime
test-windows-runtime: windows-runtime build .venv/installed
	$(WITH_WINE) ctest --test-dir build-windows-runtime --parallel $$(nproc) --output-on-failure --no-tests=error
	$(WINDOWS_PYTEST) test/windows/test_runtime.py
