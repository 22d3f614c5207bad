# Every push and pull request runs .ci/run. A tag such as v0.1.0 then publishes a release.
# The steps are make targets: see docs/releasing.md.
name: CI

on:
  pull_request:
  push:
    branches: [main]
    tags: ["v*"]

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 150
    # The cluster test needs root, loop devices, and binaries that run in the Debian 12 image.
    container:
      image: rust:1.95-bookworm
      options: --privileged
      volumes: ["/dev:/dev"]
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0 # `make semver` reads the last release.
          persist-credentials: false
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - name: Install what .ci/run needs
        run: |
          git config --global --add safe.directory "$PWD"
          apt-get update
          apt-get install -y --no-install-recommends python3-venv
          rustup component add clippy rustfmt
      - run: .ci/run

  packaging:
    if: github.ref_type == 'tag'
    runs-on: ubuntu-24.04
    timeout-minutes: 180
    container: rust:1.95-bookworm
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0
          persist-credentials: false
      - run: git config --global --add safe.directory '*'
      - run: make check-version TAG="$GITHUB_REF_NAME"
      - run: make packaging

  binary:
    if: github.ref_type == 'tag'
    strategy:
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    container: rust:1.95-bookworm
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: make binary
      - uses: actions/upload-artifact@v4
        with:
          name: binary-${{ matrix.runner }}
          path: dist/

  images:
    needs: [test, packaging, binary]
    strategy:
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    permissions:
      contents: read
      packages: write
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/download-artifact@v5
        with:
          name: binary-${{ matrix.runner }}
          path: dist/
      - uses: docker/login-action@v3
        with:
          registry: ghcr.io
          username: ${{ github.actor }}
          password: ${{ github.token }}
      - run: make arch-images REGISTRY="ghcr.io/${GITHUB_REPOSITORY,,}"

  release:
    needs: images
    runs-on: ubuntu-24.04
    permissions:
      contents: write
      packages: write
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/download-artifact@v5
        with:
          pattern: binary-*
          merge-multiple: true
          path: dist/
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - uses: docker/login-action@v3
        with:
          registry: ghcr.io
          username: ${{ github.actor }}
          password: ${{ github.token }}
      - run: make chart sbom checksums manifests REGISTRY="ghcr.io/${GITHUB_REPOSITORY,,}"
      - run: gh release create "$GITHUB_REF_NAME" --verify-tag --generate-notes dist/*
        env:
          GH_TOKEN: ${{ github.token }}
