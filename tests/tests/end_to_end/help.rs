//! What both programs say about themselves is true.

use crate::support::*;
use std::process::Command;

fn program(name: &str) -> Command {
    product(&format!("{name}-emulated"))
}

fn printed(name: &str, arguments: &[&str]) -> String {
    run(program(name).args(arguments)).succeeded().stdout
}

/// Quotes hold a word together, and two spaces start the example's description.
fn words(example: &str) -> Vec<&str> {
    let pieces = example.split("  ").next().unwrap().split(['"', '\'']).enumerate();
    pieces
        .flat_map(|(index, piece)| piece.split(move |c| c == ' ' && index % 2 == 0))
        .filter(|w| !w.is_empty())
        .collect()
}

#[test]
fn every_example_gets_as_far_as_its_missing_file() {
    let commands = ["build", "fit", "check", "explain", "headers"].map(|command| ("stratac", vec![command, "--help"]));
    let empty = tempfile::tempdir().unwrap();
    for (name, arguments) in [("stratac", vec!["--help"]), ("strata-run", vec!["--help"])].into_iter().chain(commands) {
        let help = printed(name, &arguments);
        let examples: Vec<_> = help.lines().filter_map(|line| line.strip_prefix(&format!("  {name} "))).collect();
        assert!(!examples.is_empty(), "{name} {arguments:?} has no example");
        for words in examples.into_iter().map(words) {
            let outcome = run(program(name).args(&words).current_dir(&empty));
            if words.iter().any(|word| [".gguf", ".toml", ".sp"].iter().any(|ending| word.ends_with(ending))) {
                outcome.failed(3, &[]);
            } else {
                outcome.failed(2, &["no model"]);
            }
        }
    }
}

#[test]
fn both_give_the_plan_format_and_completions_for_every_shell() {
    for (name, request, flag) in [("stratac", "completions", "dry-run"), ("strata-run", "--completions", "self-test")] {
        let version = printed(name, &["--version"]);
        assert!(version.starts_with(&format!("{name} {}", env!("CARGO_PKG_VERSION"))), "{version}");
        assert!(version.contains(&format!("plan format {}", strata_plan::file::FORMAT_VERSION)), "{version}");
        for shell in ["bash", "zsh", "fish", "powershell", "elvish"] {
            assert!(printed(name, &[request, shell]).contains(flag), "{name} for {shell}");
        }
    }
}
