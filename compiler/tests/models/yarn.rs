//! Where YaRN's settings come from, and how far they reach.

use crate::editor::{Gguf, float, number, text};
use crate::*;
use strata_plan::op::Rope;
use stratac::model::{Draft, Overrides};
use tempfile::tempdir;

fn open(file: &Gguf, draft: Draft, yarn: Option<f32>) -> stratac::Result<Model> {
    let folder = tempdir().unwrap();
    Model::open_with(&file.write(folder.path(), "model.gguf"), Overrides { draft, yarn, ..Overrides::default() })
}

fn ropes(model: &Model) -> Vec<Rope> {
    let plan = dry_run(model);
    let ops = ops(&plan, ProgramKind::Prefill);
    ops.filter_map(|op| if let Op::Attention(op) = op { Some(op.rope.clone()) } else { None }).collect()
}

/// As Unsloth's files for a million tokens have it.
fn stretched() -> Gguf {
    let mut file = Gguf::model().hollow();
    file.set("qwen4exp.context_length", number(1 << 20));
    file.set("qwen4exp.rope.scaling.type", text("yarn"));
    file.set("qwen4exp.rope.scaling.factor", float(4.0));
    file.set("qwen4exp.rope.scaling.original_context_length", number(1 << 18));
    file
}

#[test]
fn the_option_and_the_keys_agree_and_reach_the_draft_block() {
    let (plain, draft) = (Gguf::model().hollow(), fixture(DRAFT));
    let outcome = |file, yarn| {
        let model = open(file, Draft::File(&draft), yarn).unwrap();
        (ropes(&model), model.longest_context())
    };
    let stretched = stretched();
    let (found, longest) = outcome(&stretched, None);
    assert!(found.len() == 3 && found.iter().all(|rope| *rope == found[0] && rope.magnitude > 1.13));
    assert_eq!(outcome(&plain, Some(4.0)), (found, longest));
    for factor in [1.0, 2.0, 8.0] {
        assert_eq!(outcome(&stretched, Some(factor)), outcome(&plain, Some(factor)));
        assert_eq!(outcome(&plain, Some(factor)).1, factor as u32 * 262_144);
    }
    assert_eq!(outcome(&plain, Some(1.0)), outcome(&plain, None));
}

#[test]
fn every_architecture_takes_it() {
    for (file, longest) in [
        (Gguf::read(QWEN35MOE), 1 << 20),
        (Gguf::read(QWEN35), 1 << 20),
        // Its file says 40,960.
        (Gguf::read(QWEN3MOE), 4 * 32_768),
        (Gguf::llama("llama", 384, 0), 4 * 4096),
        (Gguf::llama("granitemoe", 384, 4), 4 * 4096),
    ] {
        let [plain, model] = [None, Some(4.0)].map(|yarn| open(&file, Draft::Own, yarn).unwrap());
        assert_eq!(model.longest_context(), longest);
        for (before, after) in ropes(&plain).iter().zip(ropes(&model)) {
            let slowing = |pair: usize| after.pairs[pair].frequency / before.pairs[pair].frequency;
            assert_eq!([slowing(0), slowing(after.pairs.len() - 1)], [1.0, 0.25], "{}", model.architecture());
        }
    }
}

#[test]
fn its_variants_are_refused_by_name() {
    for (key, value) in [("factor", 0.5), ("attn_factor", 1.2), ("yarn_ext_factor", 0.5), ("yarn_log_multiplier", 0.1)]
    {
        let (mut file, key) = (stretched(), format!("qwen4exp.rope.scaling.{key}"));
        file.set(&key, float(value));
        assert!(open(&file, Draft::Own, None).err().unwrap().to_string().contains(&key));
    }
}
