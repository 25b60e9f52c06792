//! Programs that were written against a release keep working. Each release's list was taken from its own output, and has
//! what that release added.

use crate::stored::{copy_up_to, unpack};
use crate::support::*;
use serde_json::Value;
use std::process::Command;

const RELEASES: [&str; 2] = ["0.1.0", "0.2.0"];

/// Each command line, with the words that are listed for it.
fn listed(part: &str) -> Vec<(String, Vec<String>)> {
    let words = |list: &Value| list.as_str().unwrap().split_whitespace().map(String::from).collect();
    let releases = RELEASES.map(|release| json(&format!("fixtures/stored/interface-{release}.json")));
    let lines = releases.iter().flat_map(|release| release[part].as_object().unwrap());
    lines.map(|(line, list)| (line.clone(), words(list))).collect()
}

fn command(line: &str) -> Command {
    let mut words = line.split(' ');
    let mut command = product(words.next().unwrap());
    command.args(words);
    command
}

#[test]
fn every_flag_and_value_is_still_taken() {
    let empty = tempfile::tempdir().unwrap();
    let is_refused = |line: &str, flag: &str| {
        let complaint = run(command(line).arg(flag).current_dir(&empty)).stderr;
        complaint.contains("unexpected argument") || complaint.contains("invalid value")
    };
    assert!(is_refused("stratac fit", "--ctx-size") && is_refused("stratac fit", "--kv=f64"));
    for (line, flags) in listed("flags") {
        flags.iter().for_each(|flag| assert!(!is_refused(&line, flag), "{line} {flag}"));
    }
}

/// `*` in the path stands for any item. Where the release had no value to show, the key need only be there.
fn has(value: &Value, path: &[&str], kind: &str) -> bool {
    match (path, value) {
        ([], _) => match kind {
            "number" => value.is_number(),
            "string" => value.is_string(),
            "bool" => value.is_boolean(),
            "array" => value.is_array(),
            _ => true,
        },
        (["*", rest @ ..], Value::Array(items)) => items.iter().any(|item| has(item, rest, kind)),
        ([key, rest @ ..], _) => value.get(key).is_some_and(|inner| has(inner, rest, kind)),
    }
}

#[test]
fn every_json_key_is_still_there_with_its_type() {
    let (folder, cpu) = (unpack(Programs::Emulated).folder, copy_up_to(1));
    std::fs::rename(&cpu.folder, folder.path().join("cpu")).unwrap();
    for (line, keys) in listed("keys") {
        let printed = run(command(&line).current_dir(&folder)).stdout;
        let objects: Vec<Value> =
            serde_json::Deserializer::from_str(&printed).into_iter().map(Result::unwrap).collect();
        assert!(!keys.is_empty());
        for (path, kind) in keys.iter().map(|key| key.rsplit_once(':').unwrap()) {
            let path: Vec<_> = path.split('/').skip(1).collect();
            assert!(objects.iter().any(|object| has(object, &path, kind)), "{line} lacks {path:?}, a {kind}");
        }
    }
}
