//! A weight file that changes under a running model ends it by name, and one that was damaged earlier is found by `check`.

use crate::support::*;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use strata_generate::Model;
use strata_plan::Role;

/// A plan for a copy of the fixture, and the paths of its pack and its n-gram shard.
fn own_copy(options: &str) -> (Built, [PathBuf; 2], tempfile::TempDir) {
    let folder = tempfile::tempdir().unwrap();
    let [model, shard] = [MODEL, SECOND_SHARD].map(|file| {
        let copy = folder.path().join(Path::new(file).file_name().unwrap());
        fs::write(&copy, fs::read(file).unwrap()).unwrap();
        copy
    });
    let built = Built::new(model, &format!("--ctx 320 --chunk 300 --conversations 16MiB {options}"));
    let pack = built.folder.path().join(&built.plan().files[0].path);
    (built, [pack, shard], folder)
}

fn cut(path: &Path) {
    File::options().write(true).open(path).unwrap().set_len(100).unwrap();
}

fn overwrite(path: &Path) {
    let file = File::options().write(true).open(path).unwrap();
    strata_system::write_at(&file, b"other", 5000).unwrap();
    // The clock that dates files is coarse.
    file.set_modified(std::time::SystemTime::now() + std::time::Duration::from_secs(1)).unwrap();
}

fn replace(path: &Path) {
    fs::copy(path, path.with_extension("new")).unwrap();
    fs::rename(path.with_extension("new"), path).unwrap();
}

fn check(options: &str) {
    for (change, cause) in [(cut as fn(&Path), "to 100 bytes"), (overwrite, "written to"), (replace, "replaced")] {
        for (which, tokens) in [(0, 1), (1, 1), (1, 100)] {
            let (built, paths, _folder) = own_copy(options);
            let mut session = built.session();
            session.decode_one(0, &TOKENS[..2]).unwrap();
            change(&paths[which]);
            let error = session.prefill(0, &TOKENS[..tokens]).unwrap_err().0;
            let (message, name) = (error.to_string(), paths[which].file_name().unwrap().to_str().unwrap());
            assert!(error.exit_code() == 3 && message.contains(name) && message.contains(cause), "{message}");
        }
    }
}

#[test]
fn on_the_cpu() {
    check("--gpu none");
}

#[test]
#[ignore = "slow"]
fn with_offloaded_experts_on_the_emulator() {
    check(&format!("{AMPERE} --expert-slots 5"));
}

#[test]
#[ignore = "needs numpy"]
fn a_deep_check_finds_damage_anywhere_in_the_ngram_table() {
    let folder = tempfile::tempdir().unwrap();
    let model = folder.path().join("model.gguf");
    fs::copy(random_model("qwen4exp", "--layers 1 --ple-rows 50000"), &model).unwrap();
    let check = |built: &Built| run(product("stratac").args(["check", "--deep"]).arg(built.path()));
    let built = Built::new(&model, "--gpu none --ctx 64");
    check(&built).succeeded();

    let ends = built.plan().buffers.into_iter().filter_map(|buffer| match buffer.role {
        Role::Weight(contents) if contents.in_place && contents.hashes.len() > 1 => {
            Some(contents.offset + buffer.bytes)
        }
        _ => None,
    });
    let file = File::options().write(true).open(&model).unwrap();
    strata_system::write_at(&file, b"damage", ends.max().unwrap() - 8).unwrap();
    check(&built).failed(3, &["model.gguf", "per_layer_token_embd", "does not match its hash"]);
    // The hashes that the first build cached are of the file as it was.
    check(&Built::new(&model, "--gpu none --ctx 64")).succeeded();
}
