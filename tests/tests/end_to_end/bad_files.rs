//! A bad file gives exit code 3, is named with the cause, and leaves no output behind.

use crate::support::*;
use std::fs;
use std::path::{Path, PathBuf};

fn edit(path: &Path, change: impl FnOnce(&mut Vec<u8>)) {
    let mut bytes = fs::read(path).unwrap();
    change(&mut bytes);
    fs::write(path, bytes).unwrap();
}

/// Just past the first occurrence of `text`.
fn after(bytes: &[u8], text: &str) -> usize {
    bytes.windows(text.len()).position(|window| window == text.as_bytes()).unwrap() + text.len()
}

fn name(path: &Path) -> &str {
    path.file_name().unwrap().to_str().unwrap()
}

fn copy_of_the_model() -> (tempfile::TempDir, [PathBuf; 2]) {
    let folder = tempfile::tempdir().unwrap();
    let copy = |shard: &str| {
        let path = folder.path().join(name(Path::new(shard)));
        fs::write(&path, fs::read(shard).unwrap()).unwrap();
        path
    };
    let shards = [MODEL, SECOND_SHARD].map(copy);
    (folder, shards)
}

fn build_refuses(shard: usize, cause: &str, spoil: impl FnOnce(&Path)) {
    let ((_folder, shards), output) = (copy_of_the_model(), tempfile::tempdir().unwrap());
    spoil(&shards[shard]);
    let mut build = stratac();
    build.arg("build").arg(&shards[0]).args(["--gpu", "none", "--ctx", "64", "-o"]).arg(output.path().join("plan.sp"));
    run(&mut build).failed(3, &[name(&shards[shard]), cause]);
    assert_eq!(fs::read_dir(output.path()).unwrap().count(), 0, "{cause}");
}

#[test]
fn a_missing_truncated_or_foreign_shard() {
    build_refuses(1, "missing", |path| fs::remove_file(path).unwrap());
    build_refuses(0, "truncated", |path| edit(path, |bytes| bytes.truncate(bytes.len() / 2)));
    build_refuses(1, "truncated", |path| edit(path, |bytes| bytes.truncate(bytes.len() - 100)));
    build_refuses(1, "not a shard of this model", |path| {
        edit(path, |bytes| *bytes = fs::read("fixtures/quant/blocks.gguf").unwrap())
    });
}

#[test]
fn a_malformed_shard() {
    build_refuses(0, "GGUF", |path| edit(path, |bytes| bytes[..4].copy_from_slice(b"<htm")));
    build_refuses(0, "version", |path| edit(path, |bytes| bytes[4] = 9));
    build_refuses(1, "tensors", |path| edit(path, |bytes| bytes[8..16].fill(0xff)));
}

#[test]
fn an_unknown_architecture_or_type() {
    let rename = |bytes: &mut Vec<u8>| {
        let end = after(bytes, "qwen4exp");
        bytes[end - 8..end].copy_from_slice(b"mystery9");
    };
    build_refuses(0, "mystery9", |path| edit(path, rename));
    // After a matrix's name come its rank, its two sizes and its type.
    let retype = |bytes: &mut Vec<u8>| {
        let at = after(bytes, "token_embd.weight") + 4 + 16;
        bytes[at] = 201;
    };
    build_refuses(0, "201", |path| edit(path, retype));
}

fn run_refuses(file: fn(&Built) -> PathBuf, cause: &str, spoil: impl FnOnce(&Path)) {
    let (_folder, shards) = copy_of_the_model();
    let built = Built::new(&shards[0], "--gpu none --ctx 64");
    let path = file(&built);
    spoil(&path);
    built.try_score(&TOKENS[..2], "").failed(3, &[name(&path), cause]);
    let check = run(stratac().args(["check", "--deep"]).arg(built.path()));
    check.failed(3, &[name(&path)]);
}

fn weight_file(built: &Built, extension: &str) -> PathBuf {
    built.folder.path().join(built.plan().files.into_iter().find(|file| file.path.ends_with(extension)).unwrap().path)
}

fn flip_the_middle(path: &Path) {
    edit(path, |bytes| {
        // Wider than any padding between two weights.
        let middle = bytes.len() / 2;
        bytes[middle..middle + 8192].iter_mut().for_each(|byte| *byte ^= 1);
    });
}

#[test]
fn a_damaged_plan() {
    run_refuses(Built::path, "damaged", flip_the_middle);
    run_refuses(Built::path, "truncated", |path| edit(path, |bytes| bytes.truncate(1000)));
    run_refuses(Built::path, "not a plan", |path| edit(path, |bytes| *bytes = fs::read(MODEL).unwrap()));
    run_refuses(Built::path, "ends at byte", |path| {
        let mut plan = strata_plan::file::decode(&fs::read(path).unwrap()).unwrap();
        plan.arenas[0].bytes /= 2;
        fs::write(path, strata_plan::file::encode(&plan)).unwrap();
    });
}

#[test]
fn damaged_weights() {
    let (pack, table) = (|built: &Built| weight_file(built, ".pack"), |built: &Built| weight_file(built, ".gguf"));
    run_refuses(pack, "hash", flip_the_middle);
    run_refuses(pack, "truncated", |path| edit(path, |bytes| bytes.truncate(1 << 20)));
    run_refuses(pack, "cannot read", |path| fs::remove_file(path).unwrap());
    run_refuses(table, "hash", flip_the_middle);
}

#[test]
fn the_same_inputs_give_the_same_bytes_and_the_files_move_together() {
    let (folder, shards) = copy_of_the_model();
    let build = || {
        run(stratac().current_dir(folder.path()).args([
            "build",
            name(&shards[0]),
            "--gpu",
            "none",
            "--ram",
            "8GB",
            "--ctx",
            "64",
        ]))
        .succeeded();
        fs::read(folder.path().join("plan.sp")).unwrap()
    };
    assert!(build() == build());
    let moved = Built::empty(Programs::Emulated);
    for entry in fs::read_dir(folder.path()).unwrap().map(Result::unwrap) {
        fs::rename(entry.path(), moved.folder.path().join(entry.file_name())).unwrap();
    }
    fs::remove_file(moved.folder.path().join(name(&shards[0]))).unwrap();
    moved.assert_scores(9, "", "int8");
}
