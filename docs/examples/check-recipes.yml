# Proves that every recipe in recipes/ still fits its machine, compiles and verifies. Needs no GPU and no weights.
# Beside each NAME.toml keep NAME.headers, and NAME.draft.headers if it names a draft; `stratac headers` writes them.
# Set the repository variables STRATA_GIT_URL and STRATA_REVISION to the compiler that you build with.
name: Check recipes

on:
  push:
  pull_request:

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    env:
      STRATA_GIT_URL: ${{ vars.STRATA_GIT_URL }}
      STRATA_REVISION: ${{ vars.STRATA_REVISION }}
    steps:
      - uses: actions/checkout@v5

      - name: Restore stratac, NVRTC and compiled kernels
        uses: actions/cache@v4
        with:
          path: |
            ~/.local/strata
            ~/.cache/strata
          key: strata-${{ vars.STRATA_REVISION }}-${{ hashFiles('recipes/**') }}
          restore-keys: strata-${{ vars.STRATA_REVISION }}-

      - name: Install stratac and NVRTC
        run: |
          cargo install --locked --root ~/.local/strata --git "$STRATA_GIT_URL" --rev "$STRATA_REVISION" stratac
          ~/.local/strata/bin/stratac install-nvrtc
          echo "$HOME/.local/strata/bin" >>"$GITHUB_PATH"

      - name: Check each recipe
        run: |
          status=0
          for recipe in recipes/*.toml; do
            files=(--model "${recipe%.toml}.headers")
            if [ -f "${recipe%.toml}.draft.headers" ]; then
              files+=(--draft "${recipe%.toml}.draft.headers")
            fi
            code=0
            report=$(stratac build "$recipe" "${files[@]}" --dry-run 2>&1) || code=$?
            echo "$report"
            printf '### %s\n~~~\n%s\n~~~\n' "$recipe" "$report" >>"$GITHUB_STEP_SUMMARY"
            if [ "$code" -ne 0 ]; then
              echo "::error file=$recipe::stratac exited with $code"
              status=1
            fi
          done
          exit "$status"
