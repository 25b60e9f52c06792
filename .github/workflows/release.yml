# Packs a release. For a tag vX.Y.Z it publishes the archives on GitHub and the wheels on PyPI; see docs/packages.md.
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  pack:
    strategy:
      matrix:
        include:
          # The Linux programs need the C library of the machine that built them, so that is an old one.
          - { system: linux, runner: ubuntu-22.04 }
          - { system: linux, runner: ubuntu-22.04-arm }
          - { system: windows, runner: ubuntu-24.04 }
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false

      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"

      - name: Install Rust
        run: |
          rustup toolchain install 1.94.0 --profile minimal
          rustup default 1.94.0

      - name: Compare the tag with the version
        if: github.ref_type == 'tag'
        run: test "$GITHUB_REF_NAME" = "v$(cargo pkgid --locked stratac | sed 's/.*[#@]//')"

      - name: Install MinGW and Wine
        if: matrix.system == 'windows'
        run: |
          rustup target add x86_64-pc-windows-gnu
          sudo apt-get update
          sudo apt-get install --yes --no-install-recommends gcc-mingw-w64-x86-64-win32 wine wine64

      - run: scripts/release ${{ matrix.system }}

      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.system }}-on-${{ matrix.runner }}
          path: target/dist/
          if-no-files-found: error

  try-on-windows:
    needs: pack
    runs-on: windows-2025
    timeout-minutes: 30
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false

      - uses: actions/download-artifact@v5
        with:
          pattern: windows-*
          merge-multiple: true
          path: dist

      - name: Install the wheel, compile for a GPU and answer on the CPU
        run: |
          pipx install dist/*.whl
          model=tests/fixtures/qwen4exp-tiny-mixed-00001-of-00002.gguf
          stratac build "$model" --gpu rtx3060:12GB --ctx 256 --dry-run
          stratac build "$model" --gpu none --ctx 256 -o plan.sp
          strata-run plan.sp --prompt Hello --max-tokens 4

  publish:
    if: github.ref_type == 'tag'
    needs: [pack, try-on-windows]
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    environment: release
    permissions:
      contents: write
      id-token: write
    steps:
      - uses: actions/download-artifact@v5
        with:
          merge-multiple: true
          path: dist

      - name: Publish the archives
        working-directory: dist
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
        run: |
          sha256sum strata-* >SHA256SUMS
          gh release create "$GITHUB_REF_NAME" --verify-tag --generate-notes strata-* SHA256SUMS
          rm strata-* SHA256SUMS

      - name: Publish the wheels
        uses: pypa/gh-action-pypi-publish@release/v1
