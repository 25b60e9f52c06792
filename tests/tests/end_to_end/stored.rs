//! What users have stored keeps running: a plan and its pack from each format version, never to be made again.

use crate::support::*;
use std::path::Path;

fn check(version: &str) {
    let stored = Path::new("fixtures/stored").join(version);
    let built = Built { folder: tempfile::tempdir().unwrap() };
    for entry in std::fs::read_dir(&stored).unwrap().map(Result::unwrap) {
        std::fs::copy(entry.path(), built.folder.path().join(entry.file_name())).unwrap();
    }
    run(product("stratac").args(["check", "--deep"]).arg(built.path())).succeeded();
    let (tokens, expected): (Vec<_>, _) =
        ((0..40).map(|i| i * 37 % 300).collect(), Table::read(stored.join("expected.npy")));
    for step in ["--step 3", "--step 40"] {
        built.score(&tokens, step).assert_near(&expected, &MANIFEST["tolerances"]["float"], step);
    }
}

#[test]
fn format_1_runs() {
    check("format-1");
}
