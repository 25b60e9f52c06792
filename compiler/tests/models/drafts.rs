//! The ways in which a draft block is published.

use crate::editor::{Gguf, Tensor, number, numbers, text};
use crate::*;
use strata_cpu::decode_row;
use strata_plan::WeightType;
use strata_quant::layout::expert_bytes;
use stratac::model::{Draft, Overrides};
use tempfile::tempdir;

fn with_draft(draft: &Gguf, folder: &Path) -> stratac::Result<Model> {
    Model::open(&fixture(FIRST_SHARD), Some(&draft.write(folder, "draft.gguf")))
}

#[test]
fn a_block_is_the_same_inside_the_model_and_in_a_file_with_or_without_copies() {
    let folder = tempdir().unwrap();
    let folder = folder.path();
    let (expected, _) = build(&with_draft(&Gguf::draft(), folder).unwrap(), folder);

    let mut bare = Gguf::draft();
    bare.tensors.retain(|name, _| name.starts_with("blk."));
    let inside = Gguf::model_with_draft().write(folder, "model.gguf");
    let models = [with_draft(&bare, folder), Model::open(&inside, None), Model::open(&inside, Some(&fixture(DRAFT)))];
    for model in models {
        let (plan, _) = build(&model.unwrap(), folder);
        assert_eq!(plan.programs, expected.programs);
        assert_eq!(weights(&plan, folder), weights(&expected, folder));
    }
}

#[test]
fn a_block_inside_the_model_can_be_left_out() {
    let folder = tempdir().unwrap();
    let mut file = Gguf::model_with_draft().hollow();
    let expected = dry_run(&Model::open(&fixture(FIRST_SHARD), None).unwrap());
    let path = file.write(folder.path(), "model.gguf");
    assert!(Model::open(&path, None).unwrap().has_draft());
    let without = Model::open_with(&path, Overrides { draft: Draft::None, ..Overrides::default() }).unwrap();
    assert_eq!(dry_run(&without).programs, expected.programs);

    file.tensors.retain(|name, _| !name.starts_with("blk.4."));
    assert!(!Model::open(&file.write(folder.path(), "stripped.gguf"), None).unwrap().has_draft());
}

#[test]
fn adding_a_draft_keeps_the_model_s_pack() {
    let folder = tempdir().unwrap();
    let (alone, _) = build(&Model::open(&fixture(FIRST_SHARD), None).unwrap(), folder.path());
    let (both, _) = build(&Model::open(&fixture(FIRST_SHARD), Some(&fixture(DRAFT))).unwrap(), folder.path());
    assert_eq!(both.files[0], alone.files[0]);
    assert_eq!(both.files.len(), alone.files.len() + 1);
}

#[test]
fn a_ratio_of_zero_attends_densely() {
    let folder = tempdir().unwrap();
    let mut draft = Gguf::draft().hollow();
    draft.set("qwen4exp.attention.compress_ratios", numbers(&[0, 4, 0, 4, 0]));
    let plan = dry_run(&with_draft(&draft, folder.path()).unwrap());
    let indexers = |kind| -> Vec<_> {
        ops(&plan, kind)
            .filter_map(|op| if let Op::Attention(op) = op { Some(op.indexer.is_some()) } else { None })
            .collect()
    };
    assert_eq!(indexers(ProgramKind::Prefill), [true, true, false]);
    assert_eq!(indexers(ProgramKind::Draft), [false]);
}

#[test]
fn drafts_for_other_models_and_other_layouts_are_refused() {
    type Edit = fn(&mut Gguf);
    let cases: [(Edit, &str); 5] = [
        (|f| f.set("general.architecture", text("llama")), "a draft for the architecture \"llama\""),
        (|f| f.set("qwen4exp.hyper_connection.count", number(2)), "a model of 2 streams, but this one has 4"),
        (|f| drop(f.tensors.remove("blk.4.nextn.hnorm.weight")), "blk.4.nextn.hnorm.weight is missing"),
        (
            |f| drop(f.tensors.insert("blk.4.nextn.e_proj.weight".into(), Tensor::noise(&[32]))),
            "e_proj.weight is no part",
        ),
        (|f| *f = Gguf::model(), "not a draft file"),
    ];
    let folder = tempdir().unwrap();
    for (edit, words) in cases {
        let mut draft = Gguf::draft();
        edit(&mut draft);
        assert_bad_file(with_draft(&draft, folder.path()), &folder.path().join("draft.gguf"), words);
    }
}

#[test]
fn only_large_experts_are_requantised() {
    let folder = tempdir().unwrap();
    for (hidden, format) in [(64, WeightType::F32), (5504, WeightType::Q2_0)] {
        let mut draft = Gguf::draft();
        draft.set("qwen4exp.expert_feed_forward_length", number(hidden));
        for (name, columns, rows) in [("gate", 256, hidden), ("up", 256, hidden), ("down", hidden, 256)] {
            let data = Tensor::noise(&[columns, rows, 2]).data;
            let tensor = Tensor { data, ..Tensor::hollow(WeightType::F32, &[columns, rows, 16]) };
            *draft.tensor(&format!("blk.4.ffn_{name}_exps.weight")) = tensor;
        }
        let (plan, _) = build(&with_draft(&draft, folder.path()).unwrap(), folder.path());
        let routed = ops(&plan, ProgramKind::Draft)
            .find_map(|op| if let Op::FeedForward(op) = op { op.routed.as_ref() } else { None });
        let routed = routed.unwrap();
        assert_eq!([routed.gate.format, routed.up.format, routed.down.format], [format; 3]);

        let blobs = contents(&plan, named(&plan, "blk.4.experts"), folder.path());
        let (mut packed, last_row) = ([0.0; 256], hidden as u32 - 1);
        decode_row(routed.gate, &blobs[expert_bytes(routed) as usize..], last_row, &mut packed);
        let stored = draft.tensor("blk.4.ffn_gate_exps.weight").row(hidden as u32 + last_row);
        let error: f32 = stored.iter().zip(packed).map(|(stored, packed)| (stored - packed).powi(2)).sum();
        let share = error / stored.iter().map(|value| value * value).sum::<f32>();
        assert!(if format == WeightType::F32 { share == 0.0 } else { share < 0.2 }, "{share}");
    }
}
