# Builds the command and the wheels for a tag, tries each on its own system, and drafts a release.
# It has been linted with actionlint, and has never run.
name: release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

defaults:
  run:
    shell: bash

env:
  RUSTUP_TOOLCHAIN: 1.95.0

jobs:
  build:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { target: x86_64-unknown-linux-gnu, runner: ubuntu-22.04 }
          - { target: aarch64-unknown-linux-gnu, runner: ubuntu-22.04-arm }
          - { target: aarch64-apple-darwin, runner: macos-15 }
          - { target: x86_64-pc-windows-msvc, runner: windows-2022, suffix: .exe }
    runs-on: ${{ matrix.runner }}
    env:
      TARGET: ${{ matrix.target }}
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal

      - name: Test the kernels, the corpus and the ways of writing
        run: |
          cargo test --locked --package ckpt-numeric --lib
          cargo test --locked --package ckpt-cli --test corpus --test portable

      - name: Build the command
        env:
          BINARY: ckpt${{ matrix.suffix }}
        run: |
          cargo build --locked --release --package ckpt-cli
          "target/release/$BINARY" check examples/tiny-llama-zero2
          mkdir dist "ckpt-$TARGET"
          cp "target/release/$BINARY" README.md LICENSE-* crates/ckpt-numeric/tables/NOTICE "ckpt-$TARGET"
          if [[ $RUNNER_OS == Windows ]]; then
            7z a "dist/ckpt-$TARGET.zip" "ckpt-$TARGET"
          else
            tar -czf "dist/ckpt-$TARGET.tar.gz" "ckpt-$TARGET"
          fi

      - name: Build the wheel
        uses: PyO3/maturin-action@v1
        with:
          target: ${{ matrix.target }}
          rust-toolchain: ${{ env.RUSTUP_TOOLCHAIN }}
          manylinux: "2_28"
          args: --release --out dist

      - name: Try the wheel
        run: |
          python -m pip install dist/*.whl
          ckpt convert examples/tiny-llama-zero2 converted/
          python -c 'import ckpt; print(ckpt.open("converted"))'

      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.target }}
          path: dist

  draft:
    if: github.ref_type == 'tag'
    needs: build
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v5
        with:
          merge-multiple: true
      - name: Draft the release
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
        run: |
          sha256sum ckpt* > SHA256SUMS
          gh release create "$GITHUB_REF_NAME" --draft --verify-tag --generate-notes ckpt* SHA256SUMS
