use crate::{Folder, SHARDS};
use strata_plan::{Plan, file};

const BUILD: &str = "build --gpu none --ram 8GB --ctx 512";

fn pack_name(folder: &Folder) -> String {
    folder.names().into_iter().find(|name| name.ends_with(".pack")).unwrap()
}

fn plan_of(folder: &Folder) -> Plan {
    file::decode(&folder.read("plan.sp")).unwrap()
}

#[test]
fn the_same_inputs_give_the_same_bytes_anywhere_and_the_report_gives_the_plans_own_figures() {
    let (first, second) = (Folder::new(), Folder::new());
    let report = first.json(BUILD, 0);
    second.succeeds(&format!("{BUILD} ./{}", SHARDS[1]));
    assert_eq!(first.read("plan.sp"), second.read("plan.sp"));
    assert_eq!(report["host"]["planned_bytes"], plan_of(&first).host_bytes());
    assert_eq!(report["pack_reused"], false);
    assert_eq!(first.json("build --gpu none --ctx 64 -o short.sp", 0)["pack_reused"], true);
}

#[test]
fn check_reads_the_weights_only_when_deep() {
    let folder = Folder::new();
    folder.succeeds(BUILD);
    folder.succeeds("check plan.sp --deep");
    let (name, plan) = (pack_name(&folder), plan_of(&folder));
    let mut pack = folder.read(&name);
    let (buffer, offset) = (plan.buffers.iter().rev())
        .find_map(|buffer| match &buffer.role {
            strata_plan::Role::Weight(contents) if plan.files[contents.file as usize].path == name => {
                Some((buffer, contents.offset))
            }
            _ => None,
        })
        .unwrap();
    pack[(offset + buffer.bytes - 1) as usize] ^= 1;
    folder.write(&name, &pack);
    folder.succeeds("check plan.sp");
    folder.fails("check plan.sp --deep", 3, &format!("{} does not match its hash", buffer.name));
    folder.write(&name, &pack[1..]);
    folder.fails("check plan.sp", 3, &format!("the plan expects {}", pack.len()));
    std::fs::remove_file(folder.path(&name)).unwrap();
    assert_eq!(folder.json("check plan.sp", 0)["warnings"].as_array().unwrap().len(), 1);
    folder.fails("check plan.sp --deep", 3, &name);
}

#[test]
fn a_damaged_or_unsafe_plan_is_a_bad_file() {
    let folder = Folder::new();
    folder.succeeds(BUILD);
    let (bytes, mut plan) = (folder.read("plan.sp"), plan_of(&folder));
    plan.arenas[0].bytes /= 2;
    folder.write("short.sp", &bytes[..bytes.len() / 2]);
    folder.write("unsafe.sp", file::encode(&plan));
    for command in ["check", "explain"] {
        for name in ["short.sp", "unsafe.sp", "missing.sp", SHARDS[0]] {
            folder.fails(&format!("{command} {name}"), 3, name);
        }
    }
}

#[test]
fn check_compares_the_host_field_by_field() {
    let folder = Folder::new();
    folder.succeeds(&format!("{BUILD} --cpu x86-64-v3"));
    folder.succeeds("check plan.sp --gpu none --ram 1GB --cpu x86-64-v4 --os windows");
    let report = folder.json("check plan.sp --ram 64MB --cpu x86-64 --disk 1GB", 4);
    let fields = report["fields"].as_array().unwrap().iter();
    let wrong: Vec<_> = fields.filter(|field| field["ok"] == false).map(|field| &field["field"]).collect();
    assert_eq!(wrong, ["RAM", "CPU"]);
    folder.fails("check plan.sp --gpu none --cpu aarch64", 4, "--ctx 512 --gpu none --cpu aarch64");
}

#[test]
#[ignore = "needs NVRTC"]
fn a_gpu_plan_is_built_checked_against_other_cards_and_explained() {
    let folder = Folder::new();
    // The end-to-end tests need the same kernels, and keep them here too.
    let cache = std::env::current_exe().unwrap().with_file_name("kernel-cache");
    folder.write("strata.toml", "gpu = 'sm_121'\nctx = '256k'\nchunk = 512");
    let build = || folder.run_words(&["build", "--json", "--cache", cache.to_str().unwrap()]);
    assert_eq!(build().code, 0);
    let (bytes, plan) = (folder.read("plan.sp"), plan_of(&folder));
    let report: serde_json::Value = serde_json::from_str(&build().stdout).unwrap();
    assert!(report["kernels_compiled"] == 0 && folder.read("plan.sp") == bytes);
    assert_eq!(report["devices"][0]["planned_bytes"], plan.device_bytes(0));
    assert_eq!(report["host"]["planned_bytes"], plan.host_bytes());
    assert_eq!(report["pinned"]["planned_bytes"], plan.pinned_bytes());

    folder.succeeds("check plan.sp --gpu dgx-spark");
    folder.fails("check plan.sp --gpu rtx5090", 4, "GPU 0 architecture: it needs sm_121, and there is sm_120");
    folder.fails("check plan.sp --gpu gb10:512MB", 4, "unified memory: it needs");
    folder.fails("check plan.sp --gpu none", 4, "GPUs: it needs 1, and there is 0");

    let explanation = folder.json("explain plan.sp", 0);
    let kernels = explanation["kernels"].as_array().unwrap();
    assert!(kernels.len() == plan.kernels.len() && kernels.iter().all(|kernel| kernel["registers"].as_u64() > Some(0)));
    folder.succeeds("explain plan.sp --html plan.html");
    let page = String::from_utf8(folder.read("plan.html")).unwrap();
    for label in ["Context (tokens)", "Routed experts in VRAM (%)", "Step of the program", "Offset from", "Size ("] {
        assert!(page.contains(label), "{label}");
    }
}

#[test]
fn explain_counts_only_the_experts_that_a_token_reads() {
    let folder = Folder::new();
    folder.succeeds(BUILD);
    let explanation = folder.json("explain plan.sp --layer 1", 0);
    let (disk, read) = (&explanation["disk"], explanation["speed"][0]["bytes_per_token"].as_u64().unwrap());
    let steps = explanation["steps"].as_array().unwrap();
    assert!(!steps.is_empty() && steps.iter().all(|step| step["queue"] == "host"));
    let state = explanation["host"]["parts"]["state"].as_u64().unwrap();
    assert!(
        (disk["parts"]["weights"].as_u64().unwrap() / 2..disk["planned_bytes"].as_u64().unwrap() + state)
            .contains(&read)
    );
    folder.fails("explain plan.sp --layer 99", 2, "the layers are 0 to");
}

#[test]
fn names_from_the_model_stay_text() {
    let folder = Folder::new();
    folder.succeeds(BUILD);
    let mut plan = plan_of(&folder);
    let name = "</title><blink title=\"\x1b[2J";
    let operations =
        plan.programs.iter_mut().flat_map(|program| &mut program.operations).map(|operation| &mut operation.name);
    let others = plan
        .buffers
        .iter_mut()
        .map(|buffer| &mut buffer.name)
        .chain(plan.arenas.iter_mut().map(|arena| &mut arena.name));
    operations
        .chain(others)
        .chain([&mut plan.model.name, &mut plan.target.build_command])
        .for_each(|text| *text = name.into());
    folder.write("plan.sp", file::encode(&plan));

    assert!(!folder.succeeds("explain plan.sp").contains('\x1b'));
    assert_eq!(folder.json("explain plan.sp", 0)["model"], name);
    folder.succeeds("explain plan.sp --html plan.html");
    let page = String::from_utf8(folder.read("plan.html")).unwrap();
    assert!(page.contains("&lt;blink title=&quot;") && page.contains("Buffer lifetimes") && !page.contains("<blink"));
}
