//! Packs hold exactly the file's weights, whatever its spelling, and are reused only when that is safe.

use crate::editor::{Gguf, Tensor, write_shards};
use crate::*;
use std::fs::{self, File};
use std::time::Duration;
use strata_cpu::decode_row;
use strata_plan::op::{Matrix, Shape};
use strata_plan::{HASH_PIECE_BYTES, WeightType};
use strata_quant::layout::matrix_bytes;
use tempfile::tempdir;

fn built(file: &Gguf, folder: &Path) -> (Plan, Packs) {
    build(&Model::open(&file.write(folder, "model.gguf"), None).unwrap(), folder)
}

/// Compares some rows of a packed matrix with matrix `index` of the tensor `NAME.weight`, times any `NAME.scale`.
fn assert_rows(file: &Gguf, name: &str, index: u32, shape: Shape, packed: &[u8]) {
    let factors = file.tensors.get(&format!("{name}.scale")).map_or(vec![1.0], |factors| factors.row(0));
    let (tensor, factor) = (&file.tensors[&format!("{name}.weight")], factors[index as usize % factors.len()]);
    for row in (0..shape.rows).rev().step_by(7) {
        let mut values = vec![0.0; shape.columns as usize];
        decode_row(shape, packed, row, &mut values);
        let expected: Vec<_> = tensor.row(index * shape.rows + row).iter().map(|value| value * factor).collect();
        assert!(values == expected, "row {row} of {name}[{index}]");
    }
}

fn assert_pack_matches(file: &Gguf, folder: &Path) {
    let (plan, packs) = built(file, folder);
    assert_eq!(packs.warnings, [""; 0]);
    let bytes = |buffer: strata_plan::BufferId| contents(&plan, &plan.buffers[buffer.index()], folder);
    let mut matrices: Vec<Matrix> = Vec::new();
    for op in ops(&plan, ProgramKind::Decode) {
        match op {
            Op::Embed(op) => matrices.push(op.table),
            Op::HyperConnection(op) => {
                matrices.extend([op.down, op.up].into_iter().chain(op.inject.map(|inject| inject.matrix)))
            }
            Op::Linear(op) => matrices.extend(op.projections.iter().map(|product| product.matrix)),
            Op::LinearAdd(op) => matrices.push(op.matrix),
            Op::FeedForward(op) => {
                let (routed, dense) = (op.routed.as_ref().unwrap(), op.dense.as_ref().unwrap());
                matrices.extend([routed.router, dense.gate, dense.up, dense.down].into_iter().chain(dense.output_gate));
                let layer = plan.buffers[routed.experts.index()].name.trim_end_matches(".experts");
                let blobs = bytes(routed.experts);
                let mut rest = &blobs[..];
                for expert in 0..routed.router.shape.rows {
                    for (part, shape) in [("gate", routed.gate), ("up", routed.up), ("down", routed.down)] {
                        let packed = rest.split_off(..matrix_bytes(shape) as usize).unwrap();
                        assert_rows(file, &format!("{layer}.ffn_{part}_exps"), expert, shape, packed);
                    }
                }
            }
            _ => {}
        }
    }
    for matrix in matrices {
        let name = plan.buffers[matrix.buffer.index()].name.trim_end_matches(".weight");
        assert_rows(file, name, 0, matrix.shape, &bytes(matrix.buffer));
    }
    for buffer in &plan.buffers {
        let Role::Weight(weight) = &buffer.role else { continue };
        let bytes = contents(&plan, buffer, folder);
        if weight.hashes.is_empty() {
            assert!(bytes == file.tensors[&buffer.name].data);
        } else {
            let hashes: Vec<[u8; 32]> =
                bytes.chunks(HASH_PIECE_BYTES as usize).map(|p| blake3::hash(p).into()).collect();
            assert_eq!(weight.hashes, hashes, "{}", buffer.name);
        }
    }
    for file in &plan.files {
        let bytes = fs::read(folder.join(&file.path)).unwrap();
        assert_eq!(bytes.len() as u64, file.bytes);
        assert_eq!(blake3::hash(&bytes[..file.identity_bytes as usize]), file.identity);
    }
}

#[test]
fn every_matrix_of_the_fixture_is_packed_exactly() {
    assert_pack_matches(&Gguf::model(), tempdir().unwrap().path());
}

#[test]
fn weights_of_several_pieces_and_scale_tensors_are_packed_exactly() {
    // Both the embeddings and the experts are longer than a piece, which ends inside one of the experts' tiles.
    let mut file = Gguf::llama("llama", 33_001, 120);
    let factors: Vec<_> = (0..120).map(|expert| 2f32.powi(expert % 7)).collect();
    file.tensors.insert("blk.0.ffn_up_exps.scale".into(), Tensor::floats(&[120], &factors));
    for name in ["blk.0.ffn_down_exps.scale", "blk.0.attn_k.scale"] {
        file.tensors.insert(name.into(), Tensor::floats(&[1], &[0.5]));
    }
    assert_pack_matches(&file, tempdir().unwrap().path());
}

#[test]
fn vectors_of_any_type_become_f32() {
    let (folder, mut file) = (tempdir().unwrap(), Gguf::model());
    let name = "blk.2.ple_conv1d.weight";
    *file.tensor(name) = Tensor { data: [0x00, 0x3e].repeat(4096), ..Tensor::hollow(WeightType::F16, &[4, 1024]) };
    let (plan, _) = built(&file, folder.path());
    assert!(contents(&plan, named(&plan, name), folder.path()) == 1.5f32.to_le_bytes().repeat(4096));
}

#[test]
fn every_shard_layout_and_any_shard_give_the_same_pack() {
    let model = Gguf::model();
    let folder = tempdir().unwrap();
    let (expected, _) = built(&model, folder.path());
    let layouts = [
        model.split(2, |name| name.starts_with("per_layer").into()),
        model.split(3, |name| 1 + u64::from(name > "blk.1.ffn")),
        model.split(2, |name| name.starts_with("blk.3").into()),
    ];
    for shards in layouts {
        let other = tempdir().unwrap();
        let paths = write_shards(&shards, other.path());
        let (plan, _) = build(&Model::open(&paths[paths.len() - 1], None).unwrap(), other.path());
        assert_eq!(plan.files[0], expected.files[0]);
        assert_eq!(weights(&plan, other.path()), weights(&expected, folder.path()));
    }
}

#[test]
fn merged_tensors_pack_like_separate_ones() {
    let (mut separate, mut merged) = (Gguf::model(), Gguf::model());
    for (layer, whole, parts) in [
        (0, "hc_attn_down_inject", ["hc_attn_down", "hc_attn_inject"]),
        (1, "hc_ffn_down_inject", ["hc_ffn_down", "hc_ffn_inject"]),
        (0, "attn_qkv_gate", ["attn_qkv", "attn_gate"]),
        (2, "ssm_beta_alpha", ["ssm_beta", "ssm_alpha"]),
        (3, "ffn_gate_up_exps", ["ffn_gate_exps", "ffn_up_exps"]),
    ] {
        let [first, second] = parts.map(|part| format!("blk.{layer}.{part}.weight"));
        let mut dimensions = merged.tensors.remove(&first).unwrap().dimensions;
        let (first_rows, second_dimensions) = (dimensions[1], merged.tensors.remove(&second).unwrap().dimensions);
        *separate.tensor(&first) = Tensor::hollow(WeightType::F32, &dimensions);
        *separate.tensor(&second) = Tensor::hollow(WeightType::F32, &second_dimensions);
        dimensions[1] += second_dimensions[1];
        let tensor = Tensor::noise(&dimensions);
        for matrix in tensor.data.chunks(4 * (dimensions[0] * dimensions[1]) as usize) {
            let (head, tail) = matrix.split_at(4 * (dimensions[0] * first_rows) as usize);
            separate.tensor(&first).data.extend(head);
            separate.tensor(&second).data.extend(tail);
        }
        merged.tensors.insert(format!("blk.{layer}.{whole}.weight"), tensor);
    }
    let [separate, merged] = [separate, merged].map(|file| {
        let folder = tempdir().unwrap();
        let (plan, _) = built(&file, folder.path());
        (weights(&plan, folder.path()), plan.programs)
    });
    assert_eq!(merged, separate);
}

#[test]
fn a_pack_is_reused_unless_it_is_damaged_or_stale() {
    let folder = tempdir().unwrap();
    let source = Gguf::model().write(folder.path(), "model.gguf");
    let model = Model::open(&source, None).unwrap();
    assert_eq!(pack::bytes_to_write(&model, folder.path()).unwrap(), pack::bytes(&model));
    let (expected, first) = build(&model, folder.path());
    let path = first.paths().next().unwrap();
    let bytes = fs::read(path).unwrap();
    assert_eq!(pack::bytes_to_write(&model, folder.path()).unwrap(), 0);
    let (plan, second) = build(&model, folder.path());
    assert!(!first.reused && second.reused && plan == expected);

    let assert_made_again = |words: &str| {
        let (plan, packs) = build(&model, folder.path());
        assert!(!packs.reused && packs.warnings[0].contains(words), "{:?}", packs.warnings);
        assert!(plan == expected && fs::read(path).unwrap() == bytes);
    };
    for (at, words) in [(8, "its header"), (20, "its header"), (50, "token_embd"), (bytes.len() - 1, "output.weight")] {
        strata_system::write_at(&File::options().write(true).open(path).unwrap(), &[!bytes[at]], at as u64).unwrap();
        assert_made_again(words);
    }
    fs::write(path, &bytes[..9000]).unwrap();
    assert_made_again("it had 9000 bytes");
    let earlier = source.metadata().unwrap().modified().unwrap() - Duration::from_secs(60);
    File::options().write(true).open(path).unwrap().set_modified(earlier).unwrap();
    assert_made_again("model.gguf was modified after it");
}

#[test]
fn another_model_of_the_same_name_gets_its_own_pack() {
    let (folder, mut file) = (tempdir().unwrap(), Gguf::model());
    let (_, first) = built(&file, folder.path());
    file.tensor("blk.0.hc_attn_norm.weight").data[0] ^= 1;
    let (_, second) = built(&file, folder.path());
    assert!(first.paths().ne(second.paths()) && first.paths().all(Path::exists));

    fs::write(folder.path().join("model-2.01234567.pack"), "another model's").unwrap();
    let model = Model::open(&folder.path().join("model.gguf"), None).unwrap();
    let named = pack::out_of_date(&model, folder.path());
    assert!(named.len() == 1 && named[0].starts_with(first.paths().next().unwrap().to_str().unwrap()), "{named:?}");
}

#[test]
fn a_shard_from_the_future_is_packed_once_for_each_change() {
    let folder = tempdir().unwrap();
    let paths = write_shards(&Gguf::model().split(2, |name| name.starts_with("blk.3").into()), folder.path());
    let (model, now) = (Model::open(&paths[0], None).unwrap(), std::time::SystemTime::now());
    let hours = |count: u64| Duration::from_secs(3600 * count);
    for (shard, date) in [(0, now + hours(9)), (1, now - hours(1)), (0, now + hours(8)), (0, now - hours(1))] {
        File::options().write(true).open(&paths[shard]).unwrap().set_modified(date).unwrap();
        assert_eq!([(); 2].map(|()| build(&model, folder.path()).1.reused), [false, true]);
    }
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 3);

    let dates = build(&model, folder.path()).1.paths().next().unwrap().with_added_extension("dates");
    fs::write(dates, "4102444800000000000\n4102444800000000000\n").unwrap();
    for shard in paths {
        let date = std::time::UNIX_EPOCH + Duration::from_secs(4_102_444_800);
        File::options().write(true).open(shard).unwrap().set_modified(date).unwrap();
    }
    assert!(build(&model, folder.path()).1.reused);
}

#[test]
fn what_a_killed_build_left_counts_as_free_and_is_removed() {
    let folder = tempdir().unwrap();
    let [left, foreign] = ["old.01234567.packAb12Cd.partial", "film.mkvAb12Cd.partial"].map(|n| folder.path().join(n));
    [&left, &foreign].into_iter().for_each(|path| fs::write(path, vec![1; 1 << 20]).unwrap());
    assert_eq!(pack::abandoned_bytes(folder.path()) >> 20, 1);
    built(&Gguf::model(), folder.path());
    assert!(!left.exists() && foreign.exists());
}

#[test]
fn paths_lead_from_the_plan_s_folder() {
    let folder = tempdir().unwrap();
    let [models, plans] = ["models", "out/plans"].map(|name| folder.path().join(name));
    [&models, &plans].into_iter().for_each(|path| fs::create_dir_all(path).unwrap());
    let (plan, _) = build(&Model::open(&Gguf::model().write(&models, "a b.gguf"), None).unwrap(), &plans);
    assert!(plan.files[0].path.starts_with("a b.") && plan.files[0].path.ends_with(".pack"));
    assert_eq!(plan.files[1].path, "../../models/a b.gguf");
}

#[test]
fn a_scale_that_is_not_finite_is_named_and_leaves_no_file() {
    let (models, output, mut draft) = (tempdir().unwrap(), tempdir().unwrap(), Gguf::draft());
    draft.tensor("blk.4.ffn_up_exps.weight").data[18 * 999..][..2].copy_from_slice(&[0x00, 0x7c]);
    let path = draft.write(models.path(), "draft.gguf");
    let result = pack::prepare(&Model::open(&fixture(FIRST_SHARD), Some(&path)).unwrap(), output.path(), &|_| {});
    assert_bad_file(result, &path, "tensor blk.4.ffn_up_exps.weight has a value or a scale that is not finite");
    assert_eq!(fs::read_dir(output.path()).unwrap().count(), 0);
}

#[test]
fn a_small_table_and_a_matrix_factor_are_checked_too() {
    const TABLE: &str = "per_layer_token_embd.weight";
    let prepare = |name: &str, tensor: Tensor| {
        let (folder, mut file) = (tempdir().unwrap(), Gguf::model());
        file.tensors.insert(name.into(), tensor);
        let path = file.write(folder.path(), "model.gguf");
        (pack::prepare(&Model::open(&path, None).unwrap(), folder.path(), &|_| {}), path)
    };
    let table = Gguf::model().tensor(TABLE).clone();
    for (name, tensor, words) in [
        (TABLE, Tensor { data: Vec::new(), ..table.clone() }, "per_layer_token_embd.weight has a long run"),
        ("blk.1.ffn_up_exps.scale", Tensor::floats(&[1], &[0.0]), "blk.1.experts has a long run"),
    ] {
        let warnings = prepare(name, tensor).0.unwrap().warnings;
        assert!(warnings.concat().contains(words), "{warnings:?}");
    }
    let (result, path) = prepare(TABLE, Tensor { data: vec![0x00, 0x7c], ..table });
    assert_bad_file(result, &path, "tensor per_layer_token_embd.weight has a value or a scale that is not finite");
}

#[test]
fn an_unfinished_download_is_named_at_every_build() {
    for (name, kept_bytes, words) in [
        ("blk.1.ffn_down_exps.weight", 50_000, "blk.1.experts has a long run of zero bytes"),
        ("blk.3.attn_k_norm.weight", 0, "blk.3.attn_k_norm.weight has a long run"),
        ("per_layer_token_embd.weight", 100_000, "per_layer_token_embd.weight has a long run"),
    ] {
        let (folder, mut file) = (tempdir().unwrap(), Gguf::model());
        *file.tensor("per_layer_token_embd.weight") = Tensor::noise(&[32, 1920]);
        file.tensor(name).data.truncate(kept_bytes);
        let model = Model::open(&file.write(folder.path(), "model.gguf"), None).unwrap();
        for reused in [false, true] {
            let (_, packs) = build(&model, folder.path());
            assert_eq!((packs.reused, packs.warnings.len()), (reused, 1));
            assert!(packs.warnings[0].contains(words), "{:?}", packs.warnings);
        }
    }
}

#[test]
fn a_value_beyond_f16_is_named_for_a_gpu_at_every_build() {
    const NAME: &str = "blk.0.ffn_up_exps.weight";
    for (format, value, refused) in
        [(WeightType::F32, 65_504f32, false), (WeightType::F32, -65_520.0, true), (WeightType::BF16, 65_536.0, true)]
    {
        let (folder, mut file) = (tempdir().unwrap(), Gguf::llama("llama", 384, 4));
        let data = value.to_le_bytes()[4 - format.block().1 as usize..].into();
        *file.tensor(NAME) = Tensor { data, ..Tensor::hollow(format, &[64, 96, 4]) };
        let path = file.write(folder.path(), "model.gguf");
        let model = Model::open(&path, None).unwrap();
        for reused in [false, true] {
            let packs = pack::prepare(&model, folder.path(), &|_| {}).unwrap();
            assert_eq!(packs.reused, reused);
            match refused {
                true => assert_bad_file(packs.check_f16_range(&model), &path, &format!("{NAME} has a value beyond")),
                false => packs.check_f16_range(&model).unwrap(),
            }
        }
    }
}
