//! `stratac run`, with the real runtime.

use crate::support::*;

#[test]
fn a_prompt_is_answered_on_standard_output_alone_and_alike_from_the_kept_plan() {
    let cache = tempfile::tempdir().unwrap();
    let answer = || {
        let mut command = product("stratac");
        command.args(["run", "fixtures/qwen4exp-tiny-mixed-00001-of-00002.gguf", "--gpu", "none", "--ctx", "256"]);
        command.args(["--", "--prompt", "Hello", "--max-tokens", "8", "--seed", "1", "--reasoning", "none"]);
        run(command.envs(["XDG_CACHE_HOME", "LOCALAPPDATA"].map(|name| (name, cache.path())))).succeeded()
    };
    let (first, second) = (answer(), answer());
    assert!(first.stderr.contains("Verified and wrote") && !second.stderr.contains("Verified and wrote"));
    assert!(!first.stdout.trim().is_empty() && first.stdout == second.stdout, "{}", first.stdout);
}
