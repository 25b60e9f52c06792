//! Files that say the same in another converter's way give the same plan. What would change the result is refused.

use crate::editor::{Gguf, Tensor, flag, float, number, numbers, text};
use crate::*;
use strata_plan::{Program, Text, TokenKind, WeightType};
use stratac::model::{Draft, Overrides};
use tempfile::tempdir;

type Edit = fn(&mut Gguf);

/// All that decides a model's logits and tokens.
fn meaning(model: &Model) -> (Vec<Program>, Vec<(String, blake3::Hash)>, Text) {
    let folder = tempdir().unwrap();
    let (plan, _) = build(model, folder.path());
    let weights = weights(&plan, folder.path());
    (plan.programs, weights, plan.text)
}

fn edited(file: &Gguf, edit: impl FnOnce(&mut Gguf), folder: &Path) -> PathBuf {
    let mut file = file.clone();
    edit(&mut file);
    file.write(folder, "edited.gguf")
}

fn text_of(file: Gguf, edit: impl FnOnce(&mut Gguf)) -> stratac::Result<Text> {
    let folder = tempdir().unwrap();
    Model::open(&edited(&file.hollow(), edit, folder.path()), None)?.text()
}

fn as_ollama_writes(file: &mut Gguf, architecture: &str, kv_heads: &[i64]) {
    file.set(&format!("{architecture}.attention.head_count_kv"), numbers(kv_heads));
    file.set(&format!("{architecture}.rope.dimension_sections"), numbers(&[11, 11, 10]));
    file.set(&format!("{architecture}.ssm.v_head_reordered"), flag(true));
    file.set(&format!("{architecture}.norm_top_k_prob"), flag(true));
    for key in ["full_attention_interval", "attention.recurrent_layers"] {
        file.keys.remove(&format!("{architecture}.{key}"));
    }
    file.rename("ssm_dt.bias", "ssm_dt");
    for name in ["v.blk.0.attn_q.weight", "v.patch_embd.bias", "mm.0.weight", "mtp.fc.weight"] {
        file.tensors.insert(name.into(), Tensor::noise(&[72, 3]));
    }
}

#[test]
fn ollama_s_files_mean_the_same_and_their_other_parts_are_noted() {
    let folder = tempdir().unwrap();
    for (file, architecture, kv_heads) in
        [(Gguf::model(), "qwen4exp", [0, 2, 0, 2]), (Gguf::read(QWEN35MOE), "qwen35moe", [0, 0, 0, 2])]
    {
        let expected = meaning(&Model::open(&file.write(folder.path(), "usual.gguf"), None).unwrap());
        let path = edited(&file, |file| as_ollama_writes(file, architecture, &kv_heads), folder.path());
        let model = Model::open(&path, None).unwrap();
        assert!(meaning(&model) == expected, "{architecture}");
        let notes: String = model.notes().collect();
        assert!(notes.contains("an image encoder (3 tensors") && notes.contains("mtp.*"), "{notes}");
    }
}

#[test]
fn merged_tensors_and_axes_of_one_mean_the_same() {
    let cases: [(&str, Edit); 3] = [
        (QWEN35, |file| {
            file.merge("blk.0.attn_qkv_gate", &["blk.0.attn_qkv", "blk.0.attn_gate"]);
            file.merge("blk.0.ssm_beta_alpha", &["blk.0.ssm_beta", "blk.0.ssm_alpha"]);
            file.merge("blk.2.attn_qkv", &["blk.2.attn_q", "blk.2.attn_k", "blk.2.attn_v"]);
            file.tensor("blk.0.ssm_conv1d.weight").dimensions.insert(1, 1);
        }),
        (QWEN35, |file| drop(file.keys.remove("qwen35.nextn_predict_layers"))),
        (QWEN3MOE, |file| {
            file.merge("blk.0.attn_qkv", &["blk.0.attn_q", "blk.0.attn_k", "blk.0.attn_v"]);
            file.merge("blk.1.ffn_gate_up_exps", &["blk.1.ffn_gate_exps", "blk.1.ffn_up_exps"]);
            file.set("qwen3moe.feed_forward_length", number(6144));
        }),
    ];
    let folder = tempdir().unwrap();
    for (name, edit) in cases {
        let model = Model::open(&edited(&Gguf::read(name), edit, folder.path()), None).unwrap();
        assert!(meaning(&model) == meaning(&Model::open(&fixture(name), None).unwrap()), "{name}");
    }
}

#[test]
fn a_whole_file_is_whole_whatever_its_name() {
    let folder = tempdir().unwrap();
    for name in ["model-00001-of-00002.gguf", "other-00002-of-00003.gguf"] {
        let path = Gguf::model().hollow().write(folder.path(), name);
        assert_eq!(Model::open(&path, None).unwrap().layers(), 4);
        assert_eq!(stratac::gguf::first_file(&path), path);
    }
    assert_eq!(stratac::gguf::first_file(&fixture(SECOND_SHARD)), fixture(FIRST_SHARD));
}

fn halve_eh_proj(file: &mut Gguf) {
    let whole = file.tensors.remove("blk.4.nextn.eh_proj.weight").unwrap();
    let half_row = whole.format().row_bytes(256) as usize;
    for (half, name) in ["fc_embd", "fc_hidden"].into_iter().enumerate() {
        let data = whole.data.chunks(half_row).skip(half).step_by(2).flatten().copied().collect();
        file.tensors.insert(
            format!("blk.4.nextn.{name}.weight"),
            Tensor { data, ..Tensor::hollow(whole.format(), &[256, 256]) },
        );
    }
}

#[test]
fn every_layout_of_a_draft_block_means_the_same() {
    let folder = tempdir().unwrap();
    let expected = meaning(&Model::open(&fixture(FIRST_SHARD), Some(&fixture(DRAFT))).unwrap());
    let edits: [Edit; 4] = [
        |file| file.rename("blk.4.nextn.hc_head_", "output_hc_"),
        |file| file.rename("nextn.hc_head_", "nextn.hc_"),
        |file| file.tensors.extend(Gguf::model().tensors.into_iter().filter(|(name, _)| name.starts_with("output_hc"))),
        halve_eh_proj,
    ];
    for (index, edit) in edits.into_iter().enumerate() {
        let draft = edited(&Gguf::draft(), edit, folder.path());
        assert!(meaning(&Model::open(&fixture(FIRST_SHARD), Some(&draft)).unwrap()) == expected, "edit {index}");
    }
    let inside = edited(&Gguf::model_with_draft(), halve_eh_proj, folder.path());
    assert!(meaning(&Model::open(&inside, None).unwrap()) == expected);
}

#[test]
fn halves_of_two_types_are_joined_without_loss() {
    let (folder, mut draft) = (tempdir().unwrap(), Gguf::draft());
    halve_eh_proj(&mut draft);
    *draft.tensor("blk.4.nextn.fc_hidden.weight") = Tensor::noise(&[256, 256]);
    let model = Model::open(&fixture(FIRST_SHARD), Some(&draft.write(folder.path(), "draft.gguf"))).unwrap();
    let (plan, _) = build(&model, folder.path());
    let Some(Op::DraftInput(input)) = ops(&plan, ProgramKind::Draft).next() else { panic!() };
    let (packed, mut row) = (contents(&plan, named(&plan, "blk.4.nextn.eh_proj.weight"), folder.path()), [0.0; 512]);
    strata_cpu::decode_row(input.matrix.shape, &packed, 77, &mut row);
    let halves = ["fc_embd", "fc_hidden"].map(|name| draft.tensor(&format!("blk.4.nextn.{name}.weight")).row(77));
    assert_eq!(row[..], halves.concat());
}

#[test]
fn a_draft_block_of_an_unknown_layout_does_not_stop_its_model() {
    let folder = tempdir().unwrap();
    let path = edited(&Gguf::model_with_draft().hollow(), |file| file.rename("eh_proj", "e_proj"), folder.path());
    let model = Model::open(&path, None).unwrap();
    assert!(!model.has_draft() && model.notes().any(|note| note.contains("eh_proj.weight is missing")));
    let without = Model::open_with(&path, Overrides { draft: Draft::None, ..Overrides::default() }).unwrap();
    assert!(!without.has_draft() && without.notes().count() == 0);
}

#[test]
fn a_qwen35_draft_has_its_own_tables_and_last_norm_or_the_model_s() {
    let reads = |edit: Edit| {
        let folder = tempdir().unwrap();
        let plan = dry_run(&Model::open(&edited(&Gguf::read(QWEN35), edit, folder.path()), None).unwrap());
        let ops: Vec<_> = ops(&plan, ProgramKind::Draft).collect();
        let [Op::DraftInput(input), .., Op::RmsNorm(norm), Op::Linear(head), _] = ops[..] else { panic!() };
        [input.table.buffer, norm.norm_weight, head.projections[0].matrix.buffer]
            .map(|buffer| plan.buffers[buffer.index()].name.replace("blk.2.nextn.", "").replace(".weight", ""))
    };
    assert_eq!(reads(|_| ()), ["token_embd", "shared_head_norm", "token_embd"]);
    let own_tables = |file: &mut Gguf| {
        file.tensors.remove("blk.2.nextn.shared_head_norm.weight");
        for name in ["embed_tokens", "shared_head_head"] {
            file.tensors.insert(format!("blk.2.nextn.{name}.weight"), Tensor::hollow(WeightType::Q8_0, &[64, 320]));
        }
    };
    assert_eq!(reads(own_tables), ["embed_tokens", "output_norm", "shared_head_head"]);
}

#[test]
fn markers_that_are_typed_as_normal_tokens_are_special_all_the_same() {
    let expected = text_of(Gguf::model(), |_| ()).unwrap();
    assert!(expected.vocabulary.kinds.contains(&TokenKind::UserDefined));
    let types = [&[1; 383][..], &[5]].concat();
    assert_eq!(
        text_of(Gguf::model(), |file| file.set("tokenizer.ggml.token_type", numbers(&types))).unwrap(),
        expected
    );
}

#[test]
fn a_pre_tokenizer_has_other_names_or_follows_from_the_architecture() {
    const KEY: &str = "tokenizer.ggml.pre";
    let llama = || Gguf::llama("llama", 384, 0);
    let tokens = |name| {
        let text = text_of(llama(), |file| file.set(KEY, text(name))).unwrap();
        strata_text::Tokenizer::new(&text.vocabulary).unwrap().encode_plain("In 12345 it's there,\n  then")
    };
    assert_eq!(tokens("smaug-bpe"), tokens("llama-bpe"));
    let unnamed: [Edit; 2] = [|file| file.set(KEY, text("default")), |file| drop(file.keys.remove(KEY))];
    for edit in unnamed {
        assert_eq!(text_of(Gguf::model(), edit).unwrap().vocabulary.splitter, "qwen35");
        assert_eq!(text_of(Gguf::read(QWEN3MOE), edit).unwrap().vocabulary.splitter, "qwen2");
        assert!(text_of(llama(), edit).unwrap_err().to_string().contains("gguf-new-metadata --pre-tokenizer"));
    }
}

#[test]
fn qwen_s_tokenizers_normalise_unless_the_file_says_otherwise() {
    const KEY: &str = "tokenizer.ggml.normalizer.nfc";
    for (splitter, stated, expected) in
        [("qwen35", None, true), ("qwen2", None, true), ("qwen2", Some(false), false), ("smollm", None, false)]
    {
        let edit = |file: &mut Gguf| {
            file.set("tokenizer.ggml.pre", text(splitter));
            file.keys.remove(KEY);
            stated.into_iter().for_each(|stated| file.set(KEY, flag(stated)));
        };
        assert_eq!(text_of(Gguf::model(), edit).unwrap().vocabulary.normalize_nfc, expected, "{splitter}");
    }
}

#[test]
fn what_would_change_the_result_is_refused_by_name() {
    let cases = [
        ("ssm.v_head_reordered", flag(false)),
        ("norm_top_k_prob", flag(false)),
        ("expert_weights_norm", flag(false)),
        ("expert_weights_scale", float(2.5)),
        ("expert_gating_func", number(2)),
        ("expert_group_count", number(4)),
        ("final_logit_softcapping", float(30.0)),
        ("pooling_type", number(3)),
        ("attention.causal", flag(false)),
        ("attention.sliding_window", number(4096)),
        ("attention.head_count_kv", numbers(&[0, 1, 0, 2])),
        ("rope.scaling.factor", float(2.0)),
    ];
    let (folder, file) = (tempdir().unwrap(), Gguf::read(QWEN35MOE).hollow());
    for (key, value) in cases {
        let key = format!("qwen35moe.{key}");
        let path = edited(&file, |file| file.set(&key, value), folder.path());
        assert_bad_file(Model::open(&path, None), &path, &format!("{key} is "));
    }
    let path = edited(&file, |file| file.tensor("output.weight").type_id = 144, folder.path());
    assert_bad_file(Model::open(&path, None), &path, "output.weight has the unknown type 144, one of ik_llama.cpp's");
}
