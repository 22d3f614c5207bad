# Debug builds name the whole workspace: other selections resolve other features, and
# rebuild the cloud SDKs.

PROVIDER ?= aws
MINUTES ?= 5
SEED ?= $(shell date +%s)000
RELEASE := fa46c2d
CACHE := $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/cloud-controller
SEMVER_VERSION := 0.51.0
SEMVER := $(CACHE)/semver-$(SEMVER_VERSION)
TARGET := $(or $(CARGO_TARGET_DIR),target)
BIN := $(TARGET)/debug

CONDA = $(or $(shell command -v micromamba || command -v mamba || command -v conda),$(error $@ needs micromamba or conda))
TOOLS := $(CACHE)/tools
ACTIONLINT := $(TOOLS)/actionlint/1.7.12/bin
SHELLCHECK := $(TOOLS)/shellcheck/0.11.0/bin
DENY := $(TOOLS)/cargo-deny/0.19.0/bin

.PHONY: build demo test cluster-test search semver interop lint audit bench reference

build:
	cargo build --workspace --locked

# The controller between a real API server and a fake cloud. KEEP=1 leaves them running.
demo: build
	$(BIN)/demo $(PROVIDER) $(if $(filter-out 0,$(KEEP)),--keep)

# The tests on loop devices run the real filesystem tools. They need a root that may mount, which a
# container's root usually may not. Without that they are reported as ignored.
LOOP_DEVICES ?= $(shell [ "$$(id -u)" = 0 ] && (losetup --find && unshare --mount true) >/dev/null 2>&1 && echo 1)
test:
	cargo test --workspace --locked
ifeq ($(LOOP_DEVICES),1)
	@command -v mkfs.ext4 >/dev/null && command -v mkfs.xfs >/dev/null \
		|| (apt-get update -qq && apt-get install -y -qq e2fsprogs xfsprogs) \
		|| (echo "Install e2fsprogs and xfsprogs: the tests on loop devices need them." >&2; exit 1)
	cargo test --workspace --locked --test e2e -- --ignored
else
	@echo "The tests on loop devices were not run: they need root, with the right to mount."
endif

# Our image and chart on real kubelets, with real packets. Needs root. SHORT=1 is CI's form, ONLY
# names clusters and checks, and KEEP=1 leaves a new cluster running for you.
cluster-test: build
	$(BIN)/cluster-test $(if $(filter-out 0,$(SHORT)),--short) $(if $(filter-out 0,$(KEEP)),--keep) $(ONLY)

# Random histories from new seeds, for MINUTES on each cloud. A failure prints its seed.
search:
	for cloud in aws azure; do \
		SEARCH_SEED=$(SEED) SEARCH_SECONDS=$$(($(MINUTES) * 60)) cargo test --workspace --locked \
			--test $$cloud -- random_histories --test-threads=8 --show-output || exit; \
	done

# Beside programs that we did not write: Go's providers, moto, Helm, and the aws and az CLIs.
interop:
	cargo test --workspace --locked --test interop -- --ignored

# These two generate no code. At one optimisation level they share the checked dependencies, also
# with the last release.
lint semver: export CARGO_PROFILE_DEV_OPT_LEVEL = 0

lint:
	cargo fmt --check
	cargo clippy --workspace --all-targets -- -D warnings

# The dependencies against deny.toml, and the GitHub workflow with the scripts that it runs.
audit: | $(DENY) $(ACTIONLINT) $(SHELLCHECK)
	$(DENY)/cargo-deny --locked check licenses bans sources
	$(ACTIONLINT)/actionlint -shellcheck=$(SHELLCHECK)/shellcheck
	$(SHELLCHECK)/shellcheck .ci/run

# A program from conda-forge, by its package's name and version.
$(TOOLS)/%/bin:
	$(CONDA) create --yes --quiet --override-channels -c conda-forge -p $(TOOLS)/$* $(subst /,=,$*)

# The published crates' public items against the last release. Left to itself, cargo-semver-checks
# would check the SDKs again for each crate and side, so it is given rustdoc's JSON.
semver: export CARGO_TARGET_DIR = $(abspath $(TARGET))
semver: export RUSTDOC = $(SEMVER)/rustdoc
semver: export RUSTDOCFLAGS = -Zunstable-options --output-format=json --document-private-items \
	--document-hidden-items --cap-lints=allow
semver: $(SEMVER)/bin/cargo-semver-checks
	printf '#!/bin/sh\nRUSTC_BOOTSTRAP=1 exec rustdoc "$$@"\n' > $(RUSTDOC) && chmod +x $(RUSTDOC)
	rm -rf $(SEMVER)/release && mkdir $(SEMVER)/release
	git archive $(RELEASE) | tar -xm -C $(SEMVER)/release
	cd $(SEMVER)/release && cargo doc --workspace --lib --no-deps --locked && mv $(CARGO_TARGET_DIR)/doc/*.json .
	git ls-files -z '*.rs' | xargs -0 touch
	cargo doc --workspace --lib --no-deps --locked
	for crate in cloud_api cloud_controller cloud_controller_aws cloud_controller_azure; do \
		$< semver-checks --release-type=minor --baseline-rustdoc=$(SEMVER)/release/$$crate.json \
			--current-rustdoc=$(CARGO_TARGET_DIR)/doc/$$crate.json || exit; \
	done

$(SEMVER)/bin/cargo-semver-checks:
	env -u CARGO_TARGET_DIR CARGO_PROFILE_DEV_DEBUG=false \
		cargo install --locked --debug --root $(SEMVER) cargo-semver-checks@$(SEMVER_VERSION)

# The release binary beside Go's providers. ONLY names scenarios and flags. The benchmark runs the
# cloud-controller that is beside it.
bench: build
	cargo build --release --locked -p cloud-controller
	cp $(BIN)/bench $(TARGET)/release/
	$(TARGET)/release/bench $(ONLY)

reference: build
	for page in flags config annotations metrics storage; do \
		$(BIN)/cloud-controller reference $$page > docs/reference/$$page.md || exit; \
	done

include deploy/release.mk
