use crate::{DRAFT, Folder, SHARDS, repository};

#[test]
fn the_only_model_in_the_folder_is_taken_and_two_are_not() {
    let folder = Folder::new();
    assert_eq!(folder.json("fit --gpu none", 0), folder.json(&format!("fit {} --gpu none", SHARDS[1]), 0));
    folder.write("other.GGUF", "");
    folder.fails("fit", 2, "holds 2 models; name one of other.GGUF, qwen4exp-tiny-mixed-00001");
    folder.write("empty/notes.txt", "");
    folder.fails("fit empty", 2, "holds none");
    folder.fails("fit other.GGUF --model other.GGUF", 2, "two models are named");
    assert_eq!(folder.json("fit missing.gguf", 3)["exit_code"], 3);
}

#[test]
fn flags_override_the_default_recipe_and_a_named_model_ignores_it() {
    let folder = Folder::new();
    folder.write("strata.toml", "gpu = 'none'\nctx = '1k'\nkv = 'int8'\nmodel = 'missing.gguf'");
    folder.fails("fit", 3, "missing.gguf");
    let report = folder.json(&format!("fit --ctx 2k --model {}", SHARDS[0]), 0);
    assert!(report["ctx"] == 2048 && report["kv"] == "int8", "{report}");
    assert_eq!(folder.json(&format!("fit {} --gpu none", SHARDS[0]), 0)["kv"], "f16");
}

#[test]
fn a_recipes_paths_start_at_its_own_folder_or_at_home() {
    let folder = Folder::new();
    folder.write("home/mes modèles/draft.gguf", folder.read(DRAFT));
    let recipe = format!("Model = '..\\{}'\r\nDraft = '~/mes modèles/draft.gguf'\r\n", SHARDS[0]);
    folder.write("recipes/a.TOML", format!("\u{feff}{recipe}gpu = 'None'\r\nctx = 64\r\noutput = 'out put/a.sp'\r\n"));
    assert_eq!(folder.json("build recipes/a.TOML", 0)["draft"], true);
    assert!(folder.path("recipes/out put/a.sp").is_file());
    assert_eq!(folder.json("fit recipes/a.TOML --draft none", 0)["draft"], false);
}

#[test]
fn headers_stand_in_for_the_model_except_in_a_real_build() {
    let folder = Folder::new();
    folder.succeeds(&format!("headers {} -o m.headers", SHARDS[1]));
    let from_model = folder.json("fit --gpu rtx3060 --ram 8GB", 0);
    SHARDS.iter().for_each(|shard| std::fs::remove_file(folder.path(shard)).unwrap());
    assert_eq!(folder.json("fit m.headers --gpu rtx3060 --ram 8GB", 0), from_model);
    let before = folder.names();
    assert_eq!(folder.json("build m.headers --gpu none --dry-run", 0)["verified"], true);
    folder.fails("build m.headers --gpu none", 3, "only headers");
    assert_eq!(folder.names(), before);
}

#[test]
fn a_plan_is_built_from_the_pack_and_the_headers_once_the_shard_is_deleted() {
    let folder = Folder::new();
    let options = format!("--gpu none --ram 8GB --ctx 64 --draft {DRAFT}");
    folder.write("saved/notes.txt", "");
    folder.succeeds(&format!("headers {} -o saved/m.headers", SHARDS[0]));
    let said = folder.succeeds(&format!("build {options} --pack-dir packs"));
    let note = said.lines().find(|line| line.contains("can be deleted")).unwrap();
    assert!(note.contains(SHARDS[0]) && !note.contains(SHARDS[1]), "{note}");
    let beside_pack = note.rsplit(' ').next().unwrap().trim_matches(['.', '\'']);
    let decoded = |name| strata_plan::file::decode(&folder.read(name)).unwrap();
    std::fs::remove_file(folder.path(SHARDS[0])).unwrap();

    for model in [beside_pack, "saved/m.headers"] {
        assert_eq!(folder.json(&format!("build {model} {options} --pack-dir packs -o new.sp"), 0)["pack_reused"], true);
        let (old, new) = (decoded("plan.sp"), decoded("new.sp"));
        assert!(old.files == new.files && old.buffers == new.buffers && old.programs == new.programs);
    }
    folder.succeeds(&format!("build {beside_pack} --gpu none --ctx 128 -o elsewhere/new.sp"));
    folder.succeeds("check elsewhere/new.sp --deep");
    folder.fails("build saved/m.headers --gpu none", 3, "give its folder with --pack-dir");

    let pack = beside_pack.replace(".headers", ".pack");
    let mut damaged = folder.read(&pack);
    *damaged.last_mut().unwrap() ^= 1;
    folder.write(&pack, damaged);
    folder.fails(&format!("build {beside_pack} --gpu none"), 3, "was damaged in it; delete it and build from the GGUF");
    std::fs::remove_file(folder.path(SHARDS[1])).unwrap();
    folder.fails(&format!("build {beside_pack} --gpu none"), 3, "which is in no pack");
}

#[test]
fn stored_headers_files_open() {
    let folder = Folder::new();
    folder.write("plain.headers", include_bytes!("stored/plain.headers"));
    folder.write("with-pack.headers", include_bytes!("stored/with-pack.headers"));
    folder.succeeds("build --gpu none --ctx 64");
    std::fs::remove_file(folder.path(SHARDS[0])).unwrap();
    folder.succeeds("build plain.headers --gpu none --ctx 64 --dry-run");
    folder.fails("build plain.headers --gpu none --ctx 64", 3, "only headers");
    folder.succeeds("build with-pack.headers --gpu none --ctx 64");
}

#[test]
fn the_shipped_recipes_fit_the_tiny_model() {
    let folder = Folder::new();
    for entry in std::fs::read_dir(repository().join("plans/recipes")).unwrap() {
        let path = entry.unwrap().path();
        folder.write("r.toml", std::fs::read(&path).unwrap());
        let command = format!("fit r.toml --model {} --draft {DRAFT} --vision none", SHARDS[0]);
        assert_eq!(folder.json(&command, 0)["fits"], true);
    }
}

#[test]
fn an_output_never_replaces_an_input_or_weights() {
    let folder = Folder::new();
    folder.fails(&format!("build --gpu none -o {}", SHARDS[0]), 2, "is also an input");
    folder.fails(&format!("build --gpu none -o {}", SHARDS[1]), 2, "would replace a GGUF");
    folder.fails("build --gpu none -o .", 2, "not a plain file");
    folder.fails("build --gpu none -o plans/", 2, "not a plain file");
    folder.fails(&format!("build --gpu none -o {DRAFT}/plan.sp"), 3, "cannot be written");
    assert_eq!(folder.names().len(), 3);

    ["strata.toml", "old.pack"].into_iter().for_each(|name| folder.write(name, ""));
    folder.fails("build --gpu none -o strata.toml", 2, "is also an input");
    folder.fails("headers . -o strata.toml", 2, "is also an input");
    folder.fails("build --gpu none -o old.pack", 2, "would replace a weight pack");
    folder.fails(&format!("headers {} -o {}", SHARDS[0], SHARDS[1]), 2, "would replace a GGUF");
}

#[test]
fn without_nvrtc_a_gpu_build_stops_at_once_with_the_command_that_installs_it() {
    let folder = Folder::new();
    folder.write("toolkit/libnvrtc.so.12", "not a library");
    let before = folder.names();
    folder.fails("build --gpu h100 --ctx 64 --nvrtc toolkit", 4, "stratac install-nvrtc");
    folder.fails("build --gpu h100 --ctx 64 --nvrtc toolkit/libnvrtc.so.12", 4, "cannot be loaded");
    folder.fails("build --gpu h100 --ctx 64 --nvrtc nowhere", 3, "no such file");
    assert_eq!(folder.names(), before);
}
