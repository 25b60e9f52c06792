//! Paths are relative to `tests/`, where cargo runs this program, so that a copy of it works on another machine.

mod container;
mod layouts;
mod models;
mod programs;
mod scenarios;
mod table;

pub use container::{Section, seal, unseal};
pub use fastrand::Rng;
pub use layouts::{assert_refused, cpu_plan, gpu, gpu_plan, model_plan, offloaded_plan, paged_plan, placed_plan};
pub use models::{hollow_standin, random_encoder, random_model, trained_model};
pub use programs::{Built, Programs, dry_run, product, run, stratac};
pub use scenarios::{check_drafts, check_snapshots, check_taking_back, converse, row};
pub use table::{Table, argmax, log_softmax};

use serde_json::Value;
use std::sync::LazyLock;

pub const MODEL: &str = "fixtures/qwen4exp-tiny-mixed-00001-of-00002.gguf";
pub const SECOND_SHARD: &str = "fixtures/qwen4exp-tiny-mixed-00002-of-00002.gguf";
const DRAFT: &str = "fixtures/qwen4exp-tiny-mtp.gguf";
const EXPECTED: &str = "fixtures/qwen4exp-tiny-mixed.expected";

pub static MANIFEST: LazyLock<Value> = LazyLock::new(|| json(&format!("{EXPECTED}/manifest.json")));
pub static TOKENS: LazyLock<Vec<u32>> = LazyLock::new(|| numbers(&MANIFEST["tokens"]));

/// A small card, since grids grow with the multiprocessors and the emulator runs every block.
pub const FLOAT: &str = "--gpu none --precision float";
pub const AMPERE: &str = "--gpu rtx3060:12GB --checked --precision float";
/// With int8 GEMMs, and int8 activations on the CPU.
pub const FAST_AMPERE: &str = "--gpu rtx3060:12GB --checked";
pub const PAIR: &str = "--gpu rtx3060:12GB,rtx3060:12GB --checked --precision float";
pub const REAL_GPU: &str = "--gpu auto --precision float";
/// After another card's `--gpu`, this runs that card's kernel variants on an H100.
pub const ON_AN_H100: &str = "--cubin-arch sm_90";

pub fn json(path: &str) -> Value {
    serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap()
}

pub fn numbers(list: &Value) -> Vec<u32> {
    serde_json::from_value(list.clone()).unwrap()
}

pub fn expected(name: &str) -> Table {
    Table::read(format!("{EXPECTED}/{name}.npy"))
}

/// The mixed fixture. Its chunk is no multiple of a tile, and its context ends just past the last expected token.
pub fn fixture(options: &str) -> Built {
    // The emulator runs every block, also those of sequences that are absent.
    let sequences = if options.contains("--sequences") { "" } else { "--sequences 1" };
    Built::new(MODEL, &format!("--ctx 320 --chunk 300 --conversations 16MiB {sequences} {options}"))
}

pub fn fixture_with_draft(options: &str) -> Built {
    fixture(&format!("--draft {DRAFT} {options}"))
}
