# Set-up that scripts/demo and scripts/test share. Beyond the usual download caches, it writes only in the checkout.

cd "$(dirname "${BASH_SOURCE[0]}")/.."

need() {
    command -v "$1" >/dev/null || { echo "error: $1 is not installed; $2" >&2; exit 1; }
}

# Installs packages into .venv, and puts that first on the path. stratac finds NVRTC there.
use_python() {
    need python3 "install Python 3.10 or later"
    [ -x .venv/bin/pip ] || python3 -m venv .venv
    export VIRTUAL_ENV="$PWD/.venv" PATH="$PWD/.venv/bin:$PATH"
    python3 -m pip install --quiet --disable-pip-version-check "$@"
}

# Leaves a Hugging Face model in models/NAME-Q8_0.gguf.
fetch_model() {
    local file="models/${1#*/}-Q8_0.gguf"
    [ -f "$file" ] || python3 tools/convert.py "$1" "$file"
}

need cargo "install Rust 1.94 or later with rustup"
