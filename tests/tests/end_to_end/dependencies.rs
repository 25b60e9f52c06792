//! Which crate may depend on which. The runtime knows no architecture and no CUDA source, and nothing that ships knows the emulator.

use crate::support::run;
use serde_json::Value;
use std::path::Path;
use std::process::Command;

const ALLOWED: &[(&str, &[&str])] = &[
    ("strata-plan", &[]),
    ("strata-system", &["strata-plan"]),
    ("strata-quant", &["strata-plan"]),
    ("strata-cpu", &["strata-plan", "strata-system", "strata-quant"]),
    ("strata-cuda", &["strata-plan", "strata-quant"]),
    ("strata-text", &["strata-plan"]),
    ("strata-image", &["strata-plan"]),
    ("strata-command", &["strata-plan", "strata-system"]),
    ("strata-generate", &["strata-plan", "strata-command", "strata-text", "strata-image"]),
    ("strata-server", &["strata-system", "strata-command", "strata-image", "strata-generate"]),
    (
        "stratac",
        &["strata-plan", "strata-system", "strata-command", "strata-quant", "strata-cpu", "strata-cuda", "strata-text"],
    ),
    (
        "strata-run",
        &[
            "strata-plan",
            "strata-system",
            "strata-command",
            "strata-quant",
            "strata-cpu",
            "strata-image",
            "strata-generate",
            "strata-server",
        ],
    ),
];

/// Outside crates that give a power which only some may have.
const CONFINED: &[(&str, &[&str])] = &[
    ("cudarc", &["strata-run", "stratac"]),
    ("libc", &["strata-system"]),
    ("memmap2", &["strata-system"]),
    ("postcard", &["strata-plan"]),
    ("tokio", &["strata-server"]),
    ("ureq", &["stratac"]),
    ("axum", &["strata-server"]),
];

#[test]
fn crates_depend_only_on_what_they_may() {
    let metadata = run(Command::new(env!("CARGO")).args(["metadata", "--no-deps", "--offline", "--format-version=1"]));
    let metadata: Value = serde_json::from_str(&metadata.succeeded().stdout).unwrap();
    let listed =
        |table: &[(&str, &'static [&'static str])], name: &str| table.iter().find(|row| row.0 == name).map(|row| row.1);
    for package in metadata["packages"].as_array().unwrap().iter().filter(|package| !is_for_tests(package)) {
        let user = package["name"].as_str().unwrap();
        let allowed = listed(ALLOWED, user).unwrap_or_else(|| panic!("{user} is not in the table"));
        for dependency in package["dependencies"].as_array().unwrap().iter().filter(|each| each["kind"] != "dev") {
            let used = dependency["name"].as_str().unwrap();
            let permitted = match dependency["path"] {
                Value::Null => listed(CONFINED, used).is_none_or(|users| users.contains(&user)),
                _ => allowed.contains(&used),
            };
            assert!(permitted, "{user} may not depend on {used}");
        }
    }
}

fn is_for_tests(package: &Value) -> bool {
    Path::new(package["manifest_path"].as_str().unwrap()).starts_with(env!("CARGO_MANIFEST_DIR"))
}
