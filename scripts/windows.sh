# shellcheck shell=bash
# Building for Windows on Linux, and running the result under Wine.

source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

windows=x86_64-pc-windows-gnu
# shellcheck disable=SC2034 # for the messages of the scripts that source this
windows_needs="wine, x86_64-w64-mingw32-gcc, and Rust's target $windows or its rust-src"

has_windows_std() {
    [ -d "$(cross rustc --print target-libdir --target $windows)" ]
}

can_run_for_windows() {
    has wine && has x86_64-w64-mingw32-gcc &&
        { has_windows_std || [ -d "$(cross rustc --print sysroot)/lib/rustlib/src/rust/library" ]; }
}

# Runs a cargo command for Windows. A toolchain without that standard library builds it from source.
windows_cargo() {
    local command=$1
    shift
    if has_windows_std; then
        cross cargo "$command" --locked --target $windows "$@"
    else
        RUSTC_BOOTSTRAP=1 cross cargo "$command" -Zbuild-std=std,panic_unwind --locked --target $windows "$@"
    fi
}

# Prepares a Wine prefix under target/, and has `wine` and `cargo test` use it.
use_wine() {
    export WINEPREFIX="$target/wine" WINEDEBUG=-all WINEDLLOVERRIDES="mscoree,mshtml,winemenubuilder.exe="
    export CARGO_TARGET_X86_64_PC_WINDOWS_GNU_RUNNER=wine
    local library="$WINEPREFIX/drive_c/windows/system32/bcryptprimitives.dll"
    [ -f "$library" ] || { mkdir -p "$WINEPREFIX" && wine wineboot --init >&2; } || return
    # Rust takes its random numbers from this library, which Wine 8 lacks.
    [ -f "$library" ] ||
        x86_64-w64-mingw32-gcc -shared -nostdlib -Wl,--entry=0 -o "$library" tests/windows/bcryptprimitives.def
}

# Debian's server ends as soon as it is idle, and drops a program that connects just then. `wineserver --kill` ends this one.
# Wine's services start here, or they would hold the first program's pipes open.
keep_wine_running() {
    wineserver --wait && { wineserver --persistent=600 && wine wineboot; } >/dev/null 2>&1
}
