//! What plans hold, for each architecture and target.

use crate::editor::{Gguf, Tensor, float};
use crate::*;
use strata_plan::{Action, Device, Place};
use tempfile::tempdir;

fn with_draft() -> Model {
    Model::open(&fixture(FIRST_SHARD), Some(&fixture(DRAFT))).unwrap()
}

#[test]
fn plans_verify_from_the_least_context_to_the_most() {
    let model = with_draft();
    for (context, kv, chunk, expected) in
        [(8, KvFormat::F16, None, 8), (301, KvFormat::Int8, Some(7), 7), (262_144, KvFormat::F16, None, 512)]
    {
        let plan = plan(
            &model,
            &Options { context, pool: context, kv, chunk, conversation_bytes: 1000, ..usual() },
            None,
            Path::new("."),
        );
        let programs: Vec<_> = plan.programs.iter().map(|program| (program.kind, program.capacity)).collect();
        use ProgramKind::*;
        assert_eq!(programs, [(Decode, 1), (Decode, 4), (Decode, 8), (Prefill, expected), (Head, 8), (Draft, 1)]);
        let per_position = 2 * 2 * u64::from(kv.row_bytes(256));
        assert_eq!(named(&plan, "blk.3.keys and values").bytes, u64::from(context) * per_position);
        assert_eq!(named(&plan, "blk.4.block keys").bytes, u64::from(context / 4) * 128 * 2);
        assert_eq!(named(&plan, "conversations").bytes, 1000);
    }
}

#[test]
fn impossible_options_are_usage_errors() {
    let model = with_draft();
    for (context, chunk) in [(7, None), (u32::MAX, None), (512, Some(0)), (512, Some(u32::MAX))] {
        let error = layout(&model, &cpu(), &Options { context, chunk, ..usual() }).err().unwrap();
        assert_eq!(error.exit_code(), 2, "{error}");
    }
}

#[test]
fn scratch_is_as_large_as_the_hungriest_operation_needs() {
    let plan = dry_run(&with_draft());
    let is_scratch = |buffer: &&Buffer| buffer.role == Role::Scratch;
    let steps = plan.programs.iter().flat_map(|program| &program.steps);
    let buffers = steps.map(|step| step.accesses.iter().map(|access| &plan.buffers[access.buffer.index()]));
    let hungriest = buffers.map(|buffers| buffers.filter(is_scratch).map(|buffer| buffer.bytes).sum::<u64>()).max();
    let arena = plan.arenas.iter().find(|arena| arena.name == "scratch").unwrap();
    assert!(arena.bytes <= hungriest.unwrap() * 11 / 10, "{} against {hungriest:?}", arena.bytes);
}

#[test]
fn the_tokenizer_has_every_end_of_turn() {
    let vocabulary = with_draft().text().unwrap().vocabulary;
    let ends: Vec<_> = vocabulary.ends.iter().map(|&id| vocabulary.tokens[id as usize].as_str()).collect();
    assert_eq!(ends, ["<|im_end|>", "<|endoftext|>"]);
    assert!(vocabulary.normalize_nfc && !vocabulary.add_begin);

    let (folder, mut file) = (tempdir().unwrap(), Gguf::model().hollow());
    file.set("tokenizer.ggml.eos_token_ids", crate::editor::numbers(&[vocabulary.ends[0].into(), 7]));
    let model = Model::open(&file.write(folder.path(), "model.gguf"), None).unwrap();
    assert_eq!(model.text().unwrap().vocabulary.ends, [vocabulary.ends[0], 7, vocabulary.ends[1]]);
}

#[test]
fn llama_ties_its_output_pads_its_vocabulary_and_scales_its_angles() {
    let folder = tempdir().unwrap();
    let mut file = Gguf::llama("llama", 400, 0);
    file.tensors.insert("rope_freqs.weight".into(), Tensor::noise(&[16]));
    let plan = dry_run(&Model::open(&file.write(folder.path(), "model.gguf"), None).unwrap());
    assert_eq!(plan.text.vocabulary.tokens.len(), 400);
    let ops: Vec<_> = ops(&plan, ProgramKind::Decode).collect();
    let [Op::Embed(embed), _, _, Op::Attention(attention), .., Op::Linear(logits), _] = ops[..] else { panic!() };
    assert_eq!(logits.projections[0].matrix, embed.table);
    assert!(attention.rope.interleaved && attention.rope.factors.is_some());
}

#[test]
fn granite_s_constants_reach_their_operations() {
    let folder = tempdir().unwrap();
    let mut file = Gguf::llama("granitemoe", 384, 4);
    let constants =
        [("embedding_scale", 12.0), ("attention.scale", 0.5), ("residual_scale", 0.25), ("logit_scale", 8.0)];
    constants.into_iter().for_each(|(key, value)| file.set(&format!("granitemoe.{key}"), float(value)));
    let plan = dry_run(&Model::open(&file.write(folder.path(), "model.gguf"), None).unwrap());
    let scale = |op: &Op| match op {
        Op::Embed(op) => Some(op.scale),
        Op::Linear(op) => Some(op.scale),
        Op::Attention(op) => op.queries.as_ref().map(|queries| queries.scale),
        Op::LinearAdd(op) => Some(op.update.scale),
        Op::FeedForward(op) => (op.routed.is_some() && op.dense.is_some()).then_some(op.update.scale),
        _ => None,
    };
    let scales: Vec<_> = ops(&plan, ProgramKind::Decode).filter_map(scale).collect();
    assert_eq!(scales, [12.0, 1.0, 0.5, 0.25, 0.25, 0.125]);
}

#[test]
fn a_headers_file_plans_like_its_model_but_packs_nothing() {
    let folder = tempdir().unwrap();
    let [headers, draft] = [SECOND_SHARD, DRAFT].map(|name| {
        let path = folder.path().join(name).with_extension("headers");
        stratac::gguf::save_headers(&fixture(name), &path, &[]).unwrap();
        path
    });
    let model = Model::open(&headers, Some(&draft)).unwrap();
    assert_eq!(dry_run(&model), dry_run(&with_draft()));
    assert_bad_file(pack::prepare(&model, folder.path(), &|_| {}), &headers, "holds only headers");

    let mut bytes = std::fs::read(&headers).unwrap();
    bytes[5000] ^= 1;
    std::fs::write(&headers, bytes).unwrap();
    assert_bad_file(Model::open(&headers, None), &headers, "damaged headers file");
}

fn h100() -> Target {
    let device = Device {
        name: "H100".into(),
        arch: 90,
        cubin_arch: 90,
        multiprocessors: 132,
        shared_bytes_per_block: 227 << 10,
        gigabytes_per_second: 3350,
        unified: false,
        budget_bytes: 80 << 30,
        overhead_bytes: 0,
    };
    Target { devices: vec![device], ..cpu() }
}

#[test]
fn embeddings_leave_their_vram_to_an_expert_cache_if_the_host_has_room() {
    let laid_out = |model: &Model, host: Host, offloading: &[u32]| {
        let placement = Placement { offloading: offloading.to_vec(), slots: Some(2), ..Placement::default() };
        let plan = layout(model, &Target { host, ..h100() }, &Options { placement, ..usual() }).unwrap().plan;
        strata_plan::verify_without_cubins(&plan).unwrap();
        let Some(Op::Embed(embed)) = ops(&plan, ProgramKind::Decode).next() else { panic!() };
        (plan.arenas[plan.buffers[embed.table.buffer.index()].arena as usize].place, plan)
    };
    let (model, roomy, on_gpu) = (with_draft(), h100().host, Place::Gpu { device: 0 });
    assert_eq!(laid_out(&model, roomy.clone(), &[]).0, on_gpu);
    let (place, plan) = laid_out(&model, roomy.clone(), &[0]);
    assert_eq!(place, Place::Pinned);

    let experts: u64 = plan.offloaded_experts().map(|id| plan.buffers[id.index()].bytes).sum();
    let little_pinning = Host { pinned_budget_bytes: plan.pinned_bytes() - experts - 1, ..roomy.clone() };
    assert_eq!(laid_out(&model, little_pinning, &[0]).0, on_gpu);
    let (place, tight) = laid_out(&model, Host { budget_bytes: plan.host_bytes() - 1, ..roomy.clone() }, &[0]);
    assert_eq!((place, tight.pinned_bytes() > experts), (on_gpu, true));

    // The head reads a tied table whole.
    let (folder, mut tied) = (tempdir().unwrap(), Gguf::model().hollow());
    tied.tensors.remove("output.weight").unwrap();
    assert_eq!(laid_out(&Model::open(&tied.write(folder.path(), "model.gguf"), None).unwrap(), roomy, &[0]).0, on_gpu);
}

#[test]
fn a_gpu_plan_leaves_the_host_only_the_ngram_gather() {
    let (folder, mut file) = (tempdir().unwrap(), Gguf::model().hollow());
    file.tensors.insert("per_layer_token_embd.scale".into(), Tensor::floats(&[1], &[2.0]));
    let model = Model::open(&file.write(folder.path(), "model.gguf"), Some(&fixture(DRAFT))).unwrap();
    let layout = layout(&model, &h100(), &usual()).unwrap();
    let distinct: std::collections::HashSet<_> = layout.sources.iter().collect();
    assert_eq!(distinct.len(), layout.sources.len());

    let plan = layout.plan;
    let place = |access: &strata_plan::Access| plan.arenas[plan.buffers[access.buffer.index()].arena as usize].place;
    for program in &plan.programs {
        let is_late =
            |index: usize| matches!(&program.steps[index].action, Action::Launch(launch) if !launch.dependent);
        assert!(is_late(0));
        let on_host: Vec<_> = (0..program.steps.len()).filter(|&i| program.steps[i].action == Action::Host).collect();
        assert_eq!(on_host.len(), usize::from(matches!(program.kind, ProgramKind::Decode | ProgramKind::Prefill)));
        for index in on_host {
            let on_gpu = |access| matches!(place(access), Place::Gpu { .. });
            assert!(program.steps[index].accesses.len() == 4 && !program.steps[index].accesses.iter().any(on_gpu));
            let copy = &program.steps[index + 1];
            assert_eq!(copy.action, Action::Copy);
            assert_eq!(copy.accesses.iter().map(place).collect::<Vec<_>>(), [Place::Pinned, Place::Gpu { device: 0 }]);
            assert!(is_late(index + 2));
        }
    }
}
