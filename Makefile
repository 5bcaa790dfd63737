# `make help` lists the targets and variables.
.DELETE_ON_ERROR:
MAKEFLAGS += --no-print-directory

VERSION := $(shell sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml | head -n 1)
SONAME := libseqlane.so.0
IS_ROOT := $(filter 0,$(shell id -u))

PREFIX ?= $(if $(IS_ROOT),/usr/local,$(HOME)/.local)
LIBDIR ?= $(PREFIX)/lib
BUILD ?= build
CARGO ?= $(or $(shell command -v cargo),$(wildcard $(HOME)/.cargo/bin/cargo))
CFLAGS ?= -O2 -g
ARCH ?= $(shell uname -m)
MPICH ?= $(BUILD)/mpich
OPENMPI5 ?= $(BUILD)/openmpi5/prefix
FUZZ_SECONDS ?= 60
ifeq ($(origin MPICC),undefined)
MPICC := $(shell scripts/openmpi find)
endif

STAGE := $(BUILD)/stage
RELEASE := $(or $(CARGO_TARGET_DIR),target)$(addprefix /,$(CARGO_BUILD_TARGET))/release
VENV := build/venv/bin
WARNINGS := -Wall -Wextra -Werror
PYTHON_ENV := PYTHONPATH=mpi-harness SEQLANE_TEST_BUILD=$(abspath $(BUILD)) MPICC=$(MPICC) MPICH=$(abspath $(MPICH))
# Keeps the developer's own settings and key out. The Python harness does that itself.
STOCK_SETTINGS := XDG_CONFIG_HOME=/nonexistent
PYTEST = $(PYTHON_ENV) $(VENV)/pytest
# The tests that pytest runs unless it is given marks, as in pyproject.toml.
USUAL := not long and not mpich and not openmpi5 and not support and not vm and not packages

# A plugin exports its entry point alone, and stays mapped because Rust's thread-local destructors outlive dlclose.
LINK_PLUGIN = $(CC) -shared -fPIC $(WARNINGS) -Iinclude $(CPPFLAGS) $(CFLAGS) $(LDFLAGS) -o $@ \
	$(filter %.c,$^) $(RELEASE)/libseqlane.a -Wl,--exclude-libs,ALL -Wl,-z,nodelete -Wl,--gc-sections -lpthread -ldl -lm

# What is installed, by its path under PREFIX.
COMPONENT := lib/openmpi/mca_btl_seqlane.so
PRODUCTS := bin/seqlane include/seqlane.h lib/$(SONAME) lib/libseqlane.so lib/pkgconfig/seqlane.pc lib/libfabric/libseqlane-fi.so \
	$(COMPONENT) lib/wireshark/plugins/seqlane.lua
# The command writes these itself. scripts/install expands the pattern.
MANUAL := 'share/man/man1/seqlane*.1' share/bash-completion/completions/seqlane share/zsh/site-functions/_seqlane \
	share/fish/vendor_completions.d/seqlane.fish

.PHONY: all demo test test-long test-mpich test-openmpi5 test-openmpi6 test-support test-vm lint bench install uninstall deb clean help programs mpich-programs cargo-build FORCE

all: $(addprefix $(STAGE)/,$(PRODUCTS) share/man/man1/seqlane.1) ## Build everything into build/stage, laid out as it is installed

cargo-build:
ifneq ($(CARGO),)
	$(CARGO) build --release --package seqlane --package seqlane-tool
else
	@test -e $(RELEASE)/libseqlane.a || { echo "cargo is not on PATH: install Rust, or set CARGO." >&2; exit 1; }
	@echo "cargo is not on PATH: using the library as it was last built."
endif

$(RELEASE)/%: cargo-build ;
.PRECIOUS: $(RELEASE)/%

$(STAGE)/bin/seqlane: $(RELEASE)/seqlane
	install -D $< $@

$(STAGE)/share/man/man1/seqlane.1: $(STAGE)/bin/seqlane
	rm -rf $(STAGE)/share
	$(EMULATOR) $< generate $(STAGE)

$(STAGE)/lib/wireshark/plugins/seqlane.lua: packaging/wireshark/seqlane.lua
	install -D -m 644 $< $@

$(STAGE)/include/seqlane.h: include/seqlane.h
	install -D -m 644 $< $@

$(STAGE)/lib/$(SONAME): $(RELEASE)/libseqlane.so
	install -D $< $@

$(STAGE)/lib/libseqlane.so: | $(STAGE)/lib/$(SONAME)
	ln -sf $(SONAME) $@

$(STAGE)/lib/pkgconfig/seqlane.pc: packaging/seqlane.pc.in Cargo.toml
	@mkdir -p $(@D)
	sed -e 's|@PREFIX@|$(abspath $(STAGE))|' -e 's|@VERSION@|$(VERSION)|' $< >$@

$(STAGE)/lib/libfabric/libseqlane-fi.so: src/plugin.c $(RELEASE)/libseqlane.a
	@mkdir -p $(@D)
	$(LINK_PLUGIN)

$(STAGE)/$(COMPONENT): $(wildcard openmpi/*.[ch] openmpi/abi/*.h) include/seqlane.h $(RELEASE)/libseqlane.a
	@mkdir -p $(@D)
	$(LINK_PLUGIN) -D_GNU_SOURCE -fvisibility=hidden -Wl,--no-undefined

programs: $(patsubst mpi-harness/%.c,$(BUILD)/%,$(wildcard mpi-harness/programs/*.c))

$(BUILD)/programs/%: mpi-harness/programs/%.c $(wildcard mpi-harness/programs/*.h)
	@mkdir -p $(@D)
	$(MPICC) -std=gnu11 -pthread $(WARNINGS) $(CFLAGS) -o $@ $<

mpich-programs: $(addprefix $(BUILD)/mpich-programs/,abort absent collectives finalize held kernels marked midjob overlap semantics sizes spawn threads traffic unexpected windows yardstick)

$(BUILD)/mpich-programs/%: mpi-harness/programs/%.c $(wildcard mpi-harness/programs/*.h) $(MPICH)/bin/mpicc
	@mkdir -p $(@D)
	MPICH_CC='$(CC)' $(MPICH)/bin/mpicc -std=gnu11 -pthread $(WARNINGS) $(CFLAGS) -Wl,-rpath,$(abspath $(MPICH))/lib -o $@ $<

$(BUILD)/mpich/bin/mpicc:
	@command -v micromamba >/dev/null || { echo "Install micromamba, or set MPICH to the prefix of a ch4:ofi MPICH." >&2; exit 1; }
	micromamba create --yes --quiet --prefix $(abspath $(BUILD))/mpich --channel conda-forge mpich

# These targets install packages first, and so start a new make that sees them.
demo: ## Print an MPI ping-pong table over loopback, seqlane beside btl/tcp
	@scripts/setup demo
	@$(MAKE) run-demo

test: ## Lint, run the Rust, C and MPI tests (ARGS go to pytest), and a few under MPICH and Open MPI 5.0
	@scripts/setup test
	@echo "Building, with the tests that bear load beside it. Each part prints its output when it ends."
	@$(MAKE) --jobs --output-sync run-under-load
	@$(MAKE) run-alone run-short-mpich run-short-openmpi5

test-long: ## Run the slow tests and the repeats that `make test` leaves out, and the suite under each link alone
	@scripts/setup test
	@$(MAKE) other-mpis
	@$(MAKE) run-pytest MARKS='long or repeat and $(USUAL)'
	@$(MAKE) run-short-mpich run-short-openmpi5 SHORT='short and repeat'
	@for link in udp tcp; do $(MAKE) run-pytest ARGS="--links $$link $(ARGS)" || exit; done

test-mpich: ## Run the MPI programs under MPICH, on the libfabric provider
	@scripts/setup test
	@$(MAKE) mpich-programs run-pytest MARKS=mpich

test-openmpi5: ## Run the MPI tests under Open MPI 5.0
	@scripts/setup test
	@$(MAKE) run-openmpi5 MARKS='not long and not mpich and not support and not vm and not packages'

$(BUILD)/openmpi5/prefix/bin/mpicc:
	scripts/get-openmpi5 $(BUILD)/openmpi5/prefix

$(BUILD)/openmpi5/headers:
	scripts/from-debian $@ trixie libopenmpi-dev libpmix-dev || rm -rf $@

test-openmpi6: ## Run the component's tests under Debian's Open MPI 6.0
	@scripts/setup openmpi6
	@$(MAKE) run-openmpi6 MARKS='$(USUAL) or openmpi5' ARGS='$(OPENMPI6_TESTS) $(ARGS)'

OPENMPI6_TESTS := $(patsubst %,mpi-harness/tests/test_%.py,abi component delivery device fails_closed inheritance ordering overlap)

$(BUILD)/openmpi6/prefix/bin/mpicc:
	scripts/get-openmpi6 $(BUILD)/openmpi6/prefix

test-support: ## Test every MPI in the README's table; installs them in build/mpis
	@scripts/setup test
	@scripts/get-mpis $(BUILD)/mpis
	@$(MAKE) run-pytest MARKS=support
	@$(MAKE) run-openmpi5 MARKS=support ARGS='-k btl $(FORBID_SKIPS)'

test-vm: ## Run the tests that need Debian's kernel, in QEMU: verbs on soft RoCE, a NIC's driver, and a bond
	@scripts/setup vm
	@$(MAKE) run-pytest MARKS=vm

FUZZERS := $(addprefix fuzz-,$(basename $(notdir $(wildcard fuzz/fuzz_targets/*))))
CARGO_FUZZ := $(or $(shell command -v cargo-fuzz),$(BUILD)/cargo-fuzz/bin/cargo-fuzz)
.PHONY: fuzz $(FUZZERS)

fuzz: $(FUZZERS) ## Fuzz each target of fuzz/ for FUZZ_SECONDS; `make fuzz-NAME` runs one (ARGS go to libFuzzer)

# Without a sanitizer they build on stable Rust. A life of the transport needs long inputs from the start.
fuzz-receive: FUZZ_LENGTHS := -max_len=2048 -len_control=0
$(FUZZERS): fuzz-%: | $(CARGO_FUZZ)
	@mkdir -p fuzz/corpus/$*
	PATH=$(dir $(CARGO)):$$PATH $(CARGO_FUZZ) run --sanitizer none --codegen-units 16 --target-dir fuzz/target $* \
		fuzz/corpus/$* $(wildcard fuzz/seeds/$*/) -- -max_total_time=$(FUZZ_SECONDS) -timeout=10 $(FUZZ_LENGTHS) $(ARGS)

$(BUILD)/cargo-fuzz/bin/cargo-fuzz:
	$(CARGO) install --debug --locked --root $(BUILD)/cargo-fuzz cargo-fuzz

lint: ## Check format, lints and types
	@scripts/setup test
	@$(MAKE) run-lint

bench: ## Compare seqlane with its peers; write tables and charts to build/bench (ARGS=--help)
	@scripts/setup bench
	@$(MAKE) run-bench

bench-wait: all $(BUILD)/ping_pong ## Time a sleeping ping-pong of the C API beside blocking TCP
	@$(STOCK_SETTINGS) SEQLANE_IF_INCLUDE=lo $(BUILD)/ping_pong

$(BUILD)/ping_pong: ffi-tests/bench/ping_pong.c include/seqlane.h | all
	$(CC) -std=gnu11 $(WARNINGS) $(CFLAGS) -Iinclude -o $@ $< -L$(STAGE)/lib -lseqlane -Wl,-rpath,$(abspath $(STAGE))/lib

.PHONY: bench-wait run-demo run-lint run-cargo-test run-pytest run-openmpi5 run-openmpi6 run-short-mpich run-short-openmpi5 run-bench

run-demo: all $(BUILD)/programs/yardstick
	@$(PYTHON_ENV) python3 -m bench.demo

run-lint:
	$(CARGO) fmt --all --check
	nice $(CARGO) clippy --workspace --all-targets --no-default-features -- -D warnings
	shellcheck .ci/run mpi-harness/testbed mpi-harness/vm mpi-harness/tests/*.sh scripts/*
	luacheck --quiet --no-global packaging/wireshark
	$(VENV)/ruff format --check .
	$(VENV)/ruff check .
	$(VENV)/mypy

run-cargo-test:
	nice $(CARGO) test --workspace --no-default-features --no-run
	$(STOCK_SETTINGS) $(CARGO) test --workspace --no-default-features
	$(CARGO) test --features loom --test loom

run-pytest: all programs
	$(PYTEST) $(if $(MARKS),-m '$(MARKS)') $(ARGS)

# The compilers fill every core, while many tests only wait. So those that bear load start as soon as the release is
# built, which `nice` favours, with one pytest for each folder. The others get the machine to themselves.
UNDER_LOAD := $(addprefix run-under-load-,ffi-tests mpi-harness tool)
# ARGS may choose no test of a part, which is pytest's status 5.
PART = $(PYTEST) -m '$(USUAL) and not repeat and $(1)' $(2) $(ARGS) || test $$? = 5
.PHONY: run-under-load $(UNDER_LOAD) run-alone other-mpis

run-under-load: run-lint run-cargo-test other-mpis $(UNDER_LOAD)

$(UNDER_LOAD): run-under-load-%: all programs
	$(call PART,bears_load,-o testpaths=$*)

run-alone: all programs
	$(call PART,not bears_load)

# Another Open MPI gets a build folder of its own. The headers are only for test_abi.py.
FOR_OPENMPI5 = BUILD=$(BUILD)/openmpi5 MPICC=$(abspath $(OPENMPI5))/bin/mpicc

run-openmpi5: $(OPENMPI5)/bin/mpicc $(BUILD)/openmpi5/headers
	@SEQLANE_TEST_HEADERS=$(abspath $(BUILD))/openmpi5/headers PYTEST_ADDOPTS='-o testpaths=mpi-harness' \
		$(MAKE) run-pytest $(FOR_OPENMPI5)

run-openmpi6: $(BUILD)/openmpi6/prefix/bin/mpicc
	@SEQLANE_TEST_HEADERS=$(abspath $(BUILD))/openmpi6/prefix PYTEST_ADDOPTS='-o testpaths=mpi-harness' \
		$(MAKE) run-pytest BUILD=$(BUILD)/openmpi6 MPICC=$(abspath $<)

# A short run is skipped where its MPI cannot be installed. Of ARGS it heeds only --forbid-skips, which makes that a failure.
FORBID_SKIPS = $(filter --forbid-skips,$(ARGS))
SHORT_ARGS = ARGS='--timeout=90 $(FORBID_SKIPS)'
SHORT = short and not repeat
CAN_HAVE_MPICH = test -e $(MPICH)/bin/mpicc || command -v micromamba >/dev/null
CAN_HAVE_OPENMPI5 = test -e $(OPENMPI5)/bin/mpicc || scripts/get-openmpi5 --check

# One after the other, as they share micromamba's cache.
other-mpis:
	@if $(CAN_HAVE_MPICH); then nice $(MAKE) mpich-programs; fi
	@if $(CAN_HAVE_OPENMPI5) 2>/dev/null; then $(MAKE) $(OPENMPI5)/bin/mpicc $(BUILD)/openmpi5/headers && nice $(MAKE) programs $(FOR_OPENMPI5); fi

run-short-mpich:
	@if $(CAN_HAVE_MPICH); \
	then $(MAKE) mpich-programs run-pytest MARKS='$(SHORT) and mpich' $(SHORT_ARGS); \
	else echo "NOT TESTED: MPICH. Install micromamba, or set MPICH to the prefix of a ch4:ofi MPICH." >&2; test -z '$(FORBID_SKIPS)'; fi

run-short-openmpi5:
	@if $(CAN_HAVE_OPENMPI5); \
	then $(MAKE) run-openmpi5 MARKS='$(SHORT) and not mpich' $(SHORT_ARGS); \
	else test -z '$(FORBID_SKIPS)'; fi

run-bench: all programs $(if $(filter all mpich%,$(ARGS)),mpich-programs)
	@$(PYTHON_ENV) $(VENV)/python -m bench $(ARGS)

install uninstall: export PREFIX := $(PREFIX)
install uninstall: export LIBDIR := $(LIBDIR)

# Under sudo the checkout's owner builds: root rarely has cargo, and its files would block the owner's next build.
AS_BUILDER := $(and $(IS_ROOT),$(filter $(SUDO_USER),$(shell stat -c %U .)),runuser -u $(SUDO_USER) --)

install: ## Install under PREFIX, and link the component where Open MPI finds it
	@$(AS_BUILDER) $(MAKE) all
	@MPICC='$(MPICC)' scripts/install add $(STAGE) $(PRODUCTS) $(MANUAL)

uninstall: ## Remove what `make install` with the same variables installed
	@MPICC='$(MPICC)' scripts/install remove $(STAGE) $(PRODUCTS) $(MANUAL)

deb: all ## Build a Debian package in build/
	@MPICC='$(MPICC)' scripts/deb $(VERSION) $(BUILD) $(PRODUCTS) $(MANUAL)

rpm: ## Build rpm packages in build/ (ARGS go to rpmbuild)
	@MPICC='$(MPICC)' scripts/rpm $(VERSION) $(BUILD) $(ARGS)

dist: ## Build an archive in build/ that runs from any folder, on glibc 2.28 and later (ARCH=x86_64 or aarch64)
	+@scripts/dist $(VERSION) $(BUILD) $(ARCH)

wheel: dist ## Build a manylinux wheel in build/, from the archive (ARCH likewise)
	@scripts/wheel $(VERSION) $(BUILD) $(ARCH)

conda: ## Build a conda package in build/conda/channel (ARGS go to rattler-build)
	@scripts/conda $(VERSION) $(BUILD) $(ARGS)

test-packages: ## Build and test the wheel, the conda and rpm packages, and the archives, for aarch64 under QEMU too
	@scripts/setup packages
	@$(MAKE) run-pytest MARKS=packages

.PHONY: rpm dist wheel conda test-packages

clean: ## Remove everything that was built
	rm -rf $(BUILD) target

help: ## Show this list
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "  make %-14s %s\n", $$1, $$2 }' Makefile
	@echo
	@echo "  PREFIX=$(PREFIX)  LIBDIR=PREFIX/lib  DESTDIR=  BUILD=$(BUILD)"
	@echo "  MPICC=$(MPICC) (the Open MPI to test with, and in which root's install links the component)"
	@echo "  MPICH=$(MPICH) (the MPICH to test with; conda-forge's is installed there if it is absent)"
	@echo "  OPENMPI5=$(OPENMPI5) (likewise for Open MPI 5.0)"
	@echo "  FUZZ_SECONDS=$(FUZZ_SECONDS)"
	@echo "  MCA_DIR= (where to link the component; see docs/install.md)"
