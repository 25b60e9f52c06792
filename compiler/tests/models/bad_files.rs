//! Whatever is wrong with a file, the answer is exit code 3 with its name and the cause.

use crate::editor::{Gguf, Tensor, float, number, numbers, text, write_shards};
use crate::*;
use std::fs;
use strata_plan::{Text, WeightType};
use tempfile::tempdir;

type Edit = fn(&mut Gguf);

#[test]
fn wrong_keys_and_tensors_are_named() {
    #[rustfmt::skip]
    let cases: &[(Edit, &str)] = &[
        (|f| f.set("general.architecture", text("mamba")), "unknown architecture \"mamba\""),
        (|f| drop(f.keys.remove("general.architecture")), "key general.architecture is missing"),
        (|f| f.set("general.alignment", number(48)), "general.alignment is 48"),
        (|f| f.set("qwen4exp.block_count", number(1 << 40)), "block_count is 1099511627776, but must be 1 to 1024"),
        (|f| f.set("qwen4exp.block_count", text("four")), "qwen4exp.block_count is not a whole number"),
        (|f| f.set("qwen4exp.block_count", number(3)), "tensor blk.3."),
        (|f| f.set("qwen4exp.expert_used_count", number(17)), "is 17, but must be 1 to 16"),
        (|f| f.set("qwen4exp.attention.head_count_kv", number(3)), "is 3, but must be a divisor of 4"),
        (|f| f.set("qwen4exp.attention.layer_norm_rms_epsilon", float(f32::NAN)), "not a finite number"),
        (|f| f.set("qwen4exp.attention.compress_ratios", numbers(&[0, 4])), "2 items long, but must be 4 long"),
        (|f| f.set("qwen4exp.attention.compress_ratios", numbers(&[0, -4, 0, 4])), "item 1 of"),
        (|f| f.set("qwen4exp.rope.scaling.factor", float(4.0)), "scaled positions other than YaRN's are not supported"),
        (|f| f.set("qwen4exp.ple.layers", numbers(&[0, 2])), "ple.layers is 2 items long"),
        (|f| f.set("qwen4exp.ple.head_vocab_sizes", numbers(&[0; 8])), "head_vocab_sizes[0] is 0"),
        (|f| f.set("qwen4exp.ple.head_vocab_sizes", numbers(&[400; 8])), "is [32, 1920], but the model's keys make it [32, 2003]"),
        (|f| f.set("qwen4exp.hyper_connection.low_rank", number(64)), "is [1024, 32], but the model's keys make it [1024, 64]"),
        (|f| f.set("tokenizer.ggml.model", text("llama")), "only byte-level BPE"),
        (|f| f.set("tokenizer.ggml.pre", text("klingon")), "klingon"),
        (|f| f.set("tokenizer.chat_template", text("{% if %}")), "--chat-template FILE replaces it"),
        (|f| f.set("tokenizer.ggml.eos_token_id", number(384)), "is 384, but the tokenizer has 384 tokens"),
        (|f| f.tensor("output.weight").type_id = 34, "tensor output.weight has the unknown type 34"),
        (|f| f.tensor("output.weight").dimensions[0] = 250, "not a multiple of the 256"),
        (|f| f.tensor("output.weight").dimensions[1] = u64::MAX, "impossible shape"),
        (|f| f.tensor("output.weight").bytes = 32, "overlap"),
        (|f| drop(f.tensors.remove("blk.2.ssm_a")), "tensor blk.2.ssm_a is missing"),
        (|f| drop(f.tensors.insert("blk.1.attn_q.bias".into(), Tensor::noise(&[2048]))), "blk.1.attn_q.bias is no part of"),
        (|f| drop(f.tensors.insert("blk.1.attn_q.scale".into(), Tensor::noise(&[2]))), "blk.1.attn_q.scale is [2]"),
        (|f| f.set("deep", [&9u32.to_le_bytes()[..], &[9, 0, 0, 0, 1, 0, 0, 0, 0, 0, 0, 0].repeat(99)].concat()), "nested deeper"),
        (|f| f.set("long", [&8u32.to_le_bytes()[..], &[255; 8]].concat()), "bytes in a string, and the limit is"),
    ];
    let (folder, model) = (tempdir().unwrap(), Gguf::model().hollow());
    for (edit, words) in cases {
        let mut file = model.clone();
        edit(&mut file);
        let path = file.write(folder.path(), "model.gguf");
        assert_bad_file(Model::open(&path, None).and_then(|model| model.text()), &path, words);
    }
}

#[test]
fn what_is_no_whole_gguf_file_is_refused() {
    let folder = tempdir().unwrap();
    let path = Gguf::model().hollow().write(folder.path(), "model.gguf");
    let whole = fs::read(&path).unwrap();
    let with = |at: usize, bytes: &[u8]| [&whole[..at], bytes, &whole[at + bytes.len()..1000]].concat();
    for (bytes, words) in [
        (Vec::new(), "not a GGUF file"),
        (b"<html>404</html>".into(), "not a GGUF file"),
        (with(4, &[2]), "GGUF version 2"),
        (with(8, &[255; 8]), "tensors, and the limit is"),
        (with(16, &[255; 8]), "keys, and the limit is"),
        (whole[..5000].into(), "ends inside its header, at byte 5000"),
        (whole[..100_000].into(), "but the file has 100000 bytes"),
    ] {
        fs::write(&path, bytes).unwrap();
        assert_bad_file(Model::open(&path, None), &path, words);
    }
    assert_bad_file(Model::open(folder.path(), None), folder.path(), "not a regular file");
    assert_bad_file(Model::open(&fixture("absent.gguf"), None), &fixture("absent.gguf"), "no such file");
    assert_bad_file(Model::open(&fixture(DRAFT), None), &fixture(DRAFT), "--draft");
}

#[test]
fn the_shard_at_fault_is_named() {
    let cases: &[(Edit, usize, &str)] = &[
        (|f| f.set("split.no", number(2)), 1, "it says that it is shard 3 of 2"),
        (|f| f.keys.clear(), 1, "it says that it is shard 1 of 1"),
        (|f| f.set("split.tensors.count", number(7)), 1, "its model has 7 tensors, and that of shard 1 has 114"),
        (|f| f.set("general.architecture", text("llama")), 1, "its architecture is \"llama\""),
        (|f| f.tensors.clear(), 0, "the model has 114 tensors, but its shards hold 113"),
        (|f| f.tensors = [("output.weight".into(), Tensor::noise(&[32]))].into(), 1, "output.weight appears twice"),
        (
            |f| *f.tensor("per_layer_token_embd.weight") = Tensor::hollow(WeightType::F16, &[160, 1920]),
            1,
            "[160, 1920]",
        ),
    ];
    let folder = tempdir().unwrap();
    let shards = Gguf::model().hollow().split(2, |name| name.starts_with("per_layer").into());
    for (edit, culprit, words) in cases {
        let mut shards = shards.clone();
        edit(&mut shards[1]);
        let paths = write_shards(&shards, folder.path());
        assert_bad_file(Model::open(&paths[0], None), &paths[*culprit], words);
    }

    let paths = write_shards(&shards, folder.path());
    fs::File::options().write(true).open(&paths[1]).unwrap().set_len(1000).unwrap();
    assert_bad_file(Model::open(&paths[0], None), &paths[1], "truncated");
    fs::remove_file(&paths[1]).unwrap();
    assert_bad_file(Model::open(&paths[0], None), &paths[1], "shard 2 of 2 is missing");
    let renamed = shards[0].write(folder.path(), "renamed.gguf");
    assert_bad_file(Model::open(&renamed, None), &renamed, "one of 2 shards");
}

/// Whether the file was accepted. If it was, its plan must verify.
fn verifies_or_is_refused(opened: stratac::Result<(Text, Model)>, change: &str) -> bool {
    match opened.and_then(|(text, model)| Ok((layout(&model, &cpu(), &usual())?, text))) {
        Ok((layout, text)) => {
            let plan = layout.finish(text, Vec::new(), None, Path::new(".")).unwrap();
            strata_plan::verify(&plan).unwrap_or_else(|error| panic!("{change}: {error}"));
            true
        }
        Err(error) => {
            assert_eq!(error.exit_code(), 3, "{change}: {error}");
            false
        }
    }
}

#[test]
fn no_value_of_any_key_gives_a_bad_plan() {
    let folder = tempdir().unwrap();
    let values = [0, 1, 3, 1024, 65_536, u32::MAX.into()].map(number);
    let values = [&values[..], &[float(-1.0), numbers(&[]), numbers(&[i64::MAX; 8]), numbers(&[1; 8])]].concat();
    let models = [Gguf::model(), Gguf::llama("llama", 384, 4), Gguf::read(QWEN35)].map(|model| (model, false));
    for (model, is_draft) in models.into_iter().chain([(Gguf::draft(), true)]) {
        let open = |path: &Path| {
            if is_draft { Model::open(&fixture(FIRST_SHARD), Some(path)) } else { Model::open(path, None) }
        };
        let model = model.hollow();
        let text = open(&model.write(folder.path(), "model.gguf")).unwrap().text().unwrap();
        for key in model.keys.keys().filter(|key| key.starts_with("qwen") || key.starts_with("llama.")) {
            for value in &values {
                let mut file = model.clone();
                file.set(key, value.clone());
                let (path, change) = (file.write(folder.path(), "model.gguf"), format!("{key} = {value:?}"));
                verifies_or_is_refused(open(&path).map(|model| (text.clone(), model)), &change);
            }
        }
    }
}

#[test]
fn random_damage_to_a_header_never_panics() {
    let folder = tempdir().unwrap();
    let path = Gguf::model().hollow().write(folder.path(), "model.gguf");
    let whole = fs::read(&path).unwrap();
    let header_bytes = whole[..1 << 16].iter().rposition(|&byte| byte != 0).unwrap();
    let file = fs::File::options().write(true).open(&path).unwrap();
    let mut random = fastrand::Rng::with_seed(0);
    let mut refused = 0;
    for _ in 0..400 {
        let (at, byte) = (random.usize(..header_bytes), random.u8(..));
        strata_system::write_at(&file, &[byte], at as u64).unwrap();
        let opened = Model::open(&path, None).and_then(|model| Ok((model.text()?, model)));
        refused += u32::from(!verifies_or_is_refused(opened, &format!("byte {at} = {byte}")));
        strata_system::write_at(&file, &whole[at..=at], at as u64).unwrap();
    }
    assert!(refused > 200, "only {refused} were refused");
}
