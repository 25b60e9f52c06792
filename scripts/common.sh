# shellcheck shell=bash
# Set-up that the scripts share. Beyond the usual download caches, it writes only in the checkout.

cd "$(dirname "${BASH_SOURCE[0]}")/.." || exit

target=${CARGO_TARGET_DIR:-$PWD/target}

has() {
    command -v "$1" >/dev/null
}

fail() {
    echo "error: $1" >&2
    exit 1
}

# Runs a command with the Rust that .ci/run puts in .toolchain, if it is there: the oldest supported, with other targets.
cross() {
    PATH="$PWD/.toolchain/bin:$PATH" CARGO_TARGET_DIR="$target/cross" "$@"
}

# Installs packages into .venv, and puts that first on the path. stratac finds NVRTC there.
use_python() {
    python3 -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null ||
        fail "python3 must be Python 3.11 or later; found $(python3 --version 2>/dev/null || echo none)"
    [ -x .venv/bin/pip ] || python3 -m venv .venv
    export VIRTUAL_ENV="$PWD/.venv" PATH="$PWD/.venv/bin:$PATH"
    python3 -m pip install --quiet --disable-pip-version-check "$@"
}

# Leaves a Hugging Face model in models/NAME-Q8_0.gguf.
fetch_model() {
    local file="models/${1#*/}-Q8_0.gguf"
    [ -f "$file" ] || python3 -m tools.models.convert "$1" "$file"
}

has cargo || fail "cargo is not installed; install Rust 1.94 or later with rustup"
