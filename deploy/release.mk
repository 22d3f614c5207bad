# The steps of a release, which .github/workflows/ci.yaml runs on a tag. Files go to dist/.

VERSION := $(shell sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
ARCH := $(subst x86_64,amd64,$(subst aarch64,arm64,$(shell uname -m)))
# Where the images go, such as registry.example.com/team. Without it they get local names.
REGISTRY ?=
PREFIX := $(if $(REGISTRY),$(REGISTRY)/)
IMAGES := cloud-controller cloud-controller-manager aws-ebs-csi-driver azurediskplugin azurefileplugin
# docker, podman or buildah, with any options of its own.
ENGINE ?= $(notdir $(or $(shell command -v docker || command -v podman || command -v buildah),docker))
ARCHIVE := cloud-controller-$(VERSION)-linux-$(ARCH)
WORK := $(abspath $(TARGET))/dist
HELM := $(TOOLS)/kubernetes-helm/4.2.0/bin
SYFT := $(TOOLS)/syft/1.44.0/bin

.PHONY: check-version binary images push-images arch-images manifests chart sbom checksums packaging

# TAG is the git tag that is being released.
check-version:
	test "$(TAG)" = v$(VERSION)
	grep -qx 'version: $(VERSION)' deploy/chart/Chart.yaml
	grep -qx 'appVersion: $(VERSION)' deploy/chart/Chart.yaml

# For this machine's architecture. The images are Debian 12, so build with glibc 2.36 or older.
binary:
	cargo build --release --locked -p cloud-controller
	mkdir -p dist
	tar -czf dist/$(ARCHIVE).tar.gz --owner=0 --group=0 LICENSE README.md -C $(TARGET)/release cloud-controller

# Every image, from the archive of `make binary`, which takes the place of the Rust stage.
IMAGE_TAG = $(VERSION)
images: export BUILDAH_LAYERS = true
images:
	@test -f dist/$(ARCHIVE).tar.gz || { echo "Run 'make binary' first." >&2; exit 1; }
	mkdir -p $(WORK)/image/out/bin
	tar -xzf dist/$(ARCHIVE).tar.gz -C $(WORK)/image/out/bin cloud-controller
	sed -n '/^FROM debian:/,$$p' deploy/Containerfile > $(WORK)/image/Containerfile
	for image in $(IMAGES); do \
		$(ENGINE) build --build-context build=$(WORK)/image --file $(WORK)/image/Containerfile \
			--target $$image --tag $(PREFIX)$$image:$(IMAGE_TAG) $(WORK)/image || exit; \
	done

push-images: images
	$(if $(REGISTRY),,$(error set REGISTRY))
	for image in $(IMAGES); do $(ENGINE) push $(PREFIX)$$image:$(IMAGE_TAG) || exit; done

# Each architecture's runner pushes its images under a tag of its own. `manifests` joins them.
arch-images: IMAGE_TAG = $(VERSION)-$(ARCH)
arch-images: push-images

manifests:
	for image in $(addprefix $(PREFIX),$(IMAGES)); do \
		docker buildx imagetools create --tag $$image:$(VERSION) \
			$$image:$(VERSION)-amd64 $$image:$(VERSION)-arm64 || exit; \
	done

# The chart, with the image in REGISTRY as its default.
chart: | $(HELM)
	rm -rf $(WORK)/chart && mkdir -p $(WORK) dist && cp -r deploy/chart $(WORK)/chart
	sed -i 's|^  repository: cloud-controller$$|  repository: $(PREFIX)cloud-controller|' $(WORK)/chart/values.yaml
	$(HELM)/helm package $(WORK)/chart --destination dist

# The crates of Cargo.lock, as SPDX. That includes those which only the tests use.
sbom: | $(SYFT)
	mkdir -p dist
	SYFT_CHECK_FOR_APP_UPDATE=false $(SYFT)/syft scan file:Cargo.lock --quiet --source-name cloud-controller \
		--source-version $(VERSION) --output spdx-json=dist/cloud-controller-$(VERSION).spdx.json

checksums:
	cd dist && sha256sum cloud-controller-* > SHA256SUMS

# Each published crate builds from its package. The binary is then installed from the packages and
# from git, and runs the demo outside the checkout. Most steps build the SDKs again.
.PHONY: check-features check-packages check-install-package check-install-git
packaging: check-features check-packages check-install-package check-install-git

check-features check-packages: export CARGO_PROFILE_DEV_OPT_LEVEL = 0
check-features check-packages: export CARGO_PROFILE_DEV_DEBUG = false

check-features:
	cargo check --locked -p cloud-controller --no-default-features --features aws
	cargo check --locked -p cloud-controller --no-default-features --features azure

check-packages:
	cargo package --locked --workspace --exclude cloud-mocks --exclude cloud-conformance

# The binary's own dependencies are not on crates.io yet, so their packages are patched in.
check-install-package: build
	cargo package --locked --workspace --exclude cloud-mocks --exclude cloud-conformance --no-verify
	$(SCRATCH) && mkdir .cargo && echo '[patch.crates-io]' > .cargo/config.toml \
	&& for package in $(abspath $(TARGET))/package/*-$(VERSION).crate; do \
		name=$$(basename $$package -$(VERSION).crate) && tar -xzf $$package || exit; \
		test $$name = cloud-controller || echo "$$name.path = '$$name-$(VERSION)'" >> .cargo/config.toml; \
	done \
	&& cargo update --workspace --manifest-path cloud-controller-$(VERSION)/Cargo.toml \
	&& $(INSTALL) --path cloud-controller-$(VERSION) && $(RUN_DEMOS)

# Cargo takes a git checkout never to change, and would reuse our crates from an earlier build.
check-install-git: build
	cargo clean --release --workspace --target-dir $(WORK)/install
	$(SCRATCH) && $(INSTALL) --git file://$(CURDIR) --rev $(shell git rev-parse HEAD) cloud-controller && $(RUN_DEMOS)

SCRATCH = folder=$$(mktemp -d) && trap 'rm -rf "$$folder"' EXIT && cd "$$folder"
INSTALL = cargo install --locked --root . --target-dir $(WORK)/install
# The demo runs the cloud-controller that is beside it.
RUN_DEMOS = wc -c bin/cloud-controller && cp $(abspath $(BIN))/demo bin/ && bin/demo aws && bin/demo azure
