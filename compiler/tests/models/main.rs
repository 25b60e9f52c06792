//! From GGUF files to verified plans and packs, on the fixtures and on edited copies of them.

mod bad_files;
mod converters;
mod drafts;
mod editor;
mod layouts;
mod mutations;
mod packs;
mod yarn;

use std::path::{Path, PathBuf};
use strata_plan::op::{KvFormat, Op};
use strata_plan::{Buffer, Cpu, Host, Os, Plan, Precision, ProgramKind, Role, Target};
use stratac::layout::{Options, Placement, layout};
use stratac::model::Model;
use stratac::pack::{self, Packs};

const FIRST_SHARD: &str = "qwen4exp-tiny-mixed-00001-of-00002.gguf";
const SECOND_SHARD: &str = "qwen4exp-tiny-mixed-00002-of-00002.gguf";
const DRAFT: &str = "qwen4exp-tiny-mtp.gguf";
const QWEN35MOE: &str = "qwen35/qwen35moe-tiny.gguf";
const QWEN35: &str = "transformers/qwen35-tiny.gguf";
const QWEN3MOE: &str = "transformers/qwen3moe-tiny.gguf";

fn usual() -> Options {
    Options {
        context: 512,
        sequences: 1,
        pool: 512,
        kv: KvFormat::F16,
        chunk: None,
        conversation_bytes: 0,
        tuning: Default::default(),
        placement: Placement::default(),
    }
}

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures").join(name)
}

fn cpu() -> Target {
    let host = Host {
        os: Os::Linux,
        cpu: Cpu::X86_64,
        budget_bytes: 1 << 50,
        pinned_budget_bytes: 1 << 40,
        overhead_bytes: 0,
    };
    Target {
        devices: Vec::new(),
        host,
        precision: Precision::Float,
        checked: false,
        nvrtc: None,
        build_command: String::new(),
    }
}

/// A verified CPU plan, as if it were to be written to `folder`.
fn plan(model: &Model, options: &Options, packs: Option<&Packs>, folder: &Path) -> Plan {
    let layout = layout(model, &cpu(), options).unwrap();
    let plan = layout.finish(model.text().unwrap(), Vec::new(), packs, folder).unwrap();
    strata_plan::verify(&plan).unwrap();
    plan
}

fn dry_run(model: &Model) -> Plan {
    plan(model, &usual(), None, Path::new("."))
}

fn build(model: &Model, folder: &Path) -> (Plan, Packs) {
    let packs = pack::prepare(model, folder, &|_| {}).unwrap();
    (plan(model, &usual(), Some(&packs), folder), packs)
}

fn ops(plan: &Plan, kind: ProgramKind) -> impl Iterator<Item = &Op> {
    let program = plan.programs.iter().find(|program| program.kind == kind).unwrap();
    program.operations.iter().map(|operation| &operation.op)
}

/// A weight's bytes, found the way that the runtime finds them.
fn contents(plan: &Plan, buffer: &Buffer, folder: &Path) -> Vec<u8> {
    let Role::Weight(contents) = &buffer.role else { panic!("{} is no weight", buffer.name) };
    let file = std::fs::File::open(folder.join(&plan.files[contents.file as usize].path)).unwrap();
    let mut bytes = vec![0; buffer.bytes as usize];
    strata_system::read_at(&file, &mut bytes, contents.offset).unwrap();
    bytes
}

fn named<'a>(plan: &'a Plan, name: &str) -> &'a Buffer {
    plan.buffers.iter().find(|buffer| buffer.name == name).unwrap_or_else(|| panic!("no buffer {name}"))
}

/// Each weight's name and the hash of its bytes.
fn weights(plan: &Plan, folder: &Path) -> Vec<(String, blake3::Hash)> {
    let weights = plan.buffers.iter().filter(|buffer| matches!(buffer.role, Role::Weight(_)));
    weights.map(|buffer| (buffer.name.clone(), blake3::hash(&contents(plan, buffer, folder)))).collect()
}

#[track_caller]
fn assert_bad_file<T>(result: stratac::Result<T>, file: &Path, words: &str) {
    let Err(error) = result else { panic!("accepted, but expected {words:?}") };
    let message = error.to_string();
    assert_eq!(error.exit_code(), 3, "{message}");
    assert!(message.starts_with(&format!("{}: ", file.display())), "{message}");
    assert!(message.contains(words), "expected {words:?} in {message:?}");
}
