//! Models by name, against a stand-in for the Hub.

#[cfg(unix)]
mod run;
mod server;

use crate::{DRAFT, Folder, SHARDS};
use server::{Hub, sha256};
use std::path::{Path, PathBuf};

const BUILD: &str = "build org/tiny:Q4 --gpu none --ram 8GB --ctx 64";
const BLOBS: &str = "home/hf/hub/models--org--tiny/blobs";

fn fixture(name: &str) -> Vec<u8> {
    std::fs::read(crate::repository().join("tests/fixtures").join(name)).unwrap()
}

/// Bytes past the last tensor make it another file, of another size.
fn publish(hub: &Hub, repository: &str, quant: &str, padding: usize) {
    let first = [fixture(SHARDS[0]), vec![0; padding]].concat();
    hub.put(repository, &format!("{quant}/tiny one-{quant}-00001-of-00002.gguf"), first);
    hub.put(repository, &format!("{quant}/tiny one-{quant}-00002-of-00002.gguf"), fixture(SHARDS[1]));
}

/// A Hub with `org/tiny:Q4`, and a user who has nothing yet.
fn start() -> (Hub, Folder) {
    let (hub, mut folder) = (Hub::start(), Folder::empty());
    publish(&hub, "org/tiny", "Q4", 0);
    folder.set("HF_ENDPOINT", &format!("{}/", hub.address));
    folder.set("HF_HUB_OFFLINE", "0");
    (hub, folder)
}

fn files_under(folder: &Path) -> Vec<PathBuf> {
    let paths = folder.read_dir().into_iter().flatten().map(|entry| entry.unwrap().path());
    paths.flat_map(|path| if path.is_dir() { files_under(&path) } else { vec![path] }).collect()
}

fn blobs(folder: &Folder) -> Vec<String> {
    let mut names: Vec<_> = files_under(&folder.path(BLOBS))
        .iter()
        .map(|blob| blob.file_name().unwrap().to_str().unwrap().to_owned())
        .collect();
    names.sort();
    names
}

#[track_caller]
fn assert_downloaded(folder: &Folder) {
    for bytes in SHARDS.map(fixture) {
        assert!(folder.read(&format!("{BLOBS}/{}", sha256(&bytes))) == bytes);
    }
    assert_eq!(blobs(folder).len(), 2);
}

fn served_by(hub: &Hub, work: impl FnOnce()) -> usize {
    let before = hub.state().bytes_served;
    work();
    hub.state().bytes_served - before
}

#[test]
fn a_model_is_fetched_into_the_shared_cache_and_then_needs_no_hub() {
    let (hub, mut folder) = start();
    assert_eq!(folder.json(BUILD, 0)["verified"], true);
    assert_downloaded(&folder);
    let commit = String::from_utf8(folder.read(&format!("{BLOBS}/../refs/main"))).unwrap();
    let second = format!("{BLOBS}/../snapshots/{commit}/Q4/tiny one-Q4-00002-of-00002.gguf");
    assert!(folder.read(&second) == fixture(SHARDS[1]));
    let plan = strata_plan::file::decode(&folder.read("plan.sp")).unwrap();
    assert!(plan.target.build_command.starts_with("stratac build org/tiny:Q4 "), "{}", plan.target.build_command);
    folder.succeeds("check plan.sp --deep");

    // As though another program had downloaded it.
    std::fs::remove_dir_all(folder.path("home/cache")).unwrap();
    folder.set("HF_HUB_OFFLINE", "1");
    let requests = hub.state().requests;
    assert_eq!(folder.json(BUILD, 0)["pack_reused"], true);
    folder.fails("fit org/other", 3, "HF_HUB_OFFLINE");
    assert_eq!(hub.state().requests, requests);
}

#[test]
fn when_the_hub_fails_only_what_is_in_the_cache_is_chosen_from() {
    let (hub, folder) = start();
    publish(&hub, "org/tiny", "Q8_0", 32);
    folder.succeeds(BUILD);
    hub.state().limit_every = Some(1);
    let outcome = folder.run(&BUILD.replace(":Q4", ""));
    let said = ["Using what the cache has", "Q8_0 is left out", "Chose org/tiny:Q4"];
    assert!(outcome.code == 0 && said.iter().all(|words| outcome.stderr.contains(words)), "{}", outcome.stderr);
}

#[test]
fn fit_reads_only_headers_and_chooses_the_largest_quantised_file_that_fits() {
    let (hub, folder) = start();
    publish(&hub, "org/tiny", "Q8_0", 8 << 20);
    publish(&hub, "org/tiny", "BF16", 9 << 20);
    hub.put("org/tiny", "tiny-IQ9.gguf", b"no model".into());
    let survey = folder.json("fit org/tiny --gpu none --ram 8GB", 0);
    let names: Vec<_> = survey["files"].as_array().unwrap().iter().map(|row| row["name"].as_str().unwrap()).collect();
    assert_eq!(names, ["org/tiny:IQ9", "org/tiny:Q4", "org/tiny:Q8_0", "org/tiny:BF16"]);
    let (unreadable, row) = (&survey["files"][0], &survey["files"][1]);
    assert!(survey["chosen"] == names[2] && unreadable["problem"].as_str().unwrap().contains("not a GGUF"), "{survey}");
    assert_eq!(row["download_bytes"], fixture(SHARDS[0]).len() + fixture(SHARDS[1]).len());
    assert!(row["max_ctx"] == 262_144 && row["disk_bytes"].as_u64() > row["download_bytes"].as_u64(), "{row}");
    assert!(row["estimate"]["decode"].as_f64() > Some(0.0) && unreadable["estimate"].is_null(), "{survey}");
    assert!(hub.state().bytes_served < 12 << 20 && blobs(&folder).is_empty());

    assert!(folder.succeeds("fit org/tiny --gpu none --ram 8GB").contains("*  Q8_0"));
    folder.fails("fit org/tiny --gpu none --ram 64MB", 4, "stratac fit org/tiny:Q4");
    folder.succeeds(BUILD);
    assert_eq!(folder.json("fit org/tiny --gpu none --ram 8GB", 0)["chosen"], names[1]);
}

#[test]
fn a_name_works_wherever_a_file_does_and_brings_its_draft() {
    let (hub, folder) = start();
    publish(&hub, "org/Qwen3.8-Flash-Next-tiny", "Q4", 0);
    hub.put("unsloth/Qwen3.8-Flash-Next-GGUF", "MTP/mtp-tiny-shared-Q8_0.gguf", fixture(DRAFT));
    hub.put("unsloth/Qwen3.8-Flash-Next-GGUF", "MTP/mtp-tiny-Q4_K_M.gguf", b"no draft".into());
    folder.write("recipes/a.toml", "model = 'org/Qwen3.8-Flash-Next-tiny'\ngpu = 'none'\nram = '8GB'\nctx = 64");
    assert_eq!(folder.json("build recipes/a.toml", 0)["draft"], true);
    assert_eq!(folder.json("fit recipes/a.toml --model org/tiny:q4", 0)["draft"], false);
    assert_eq!(folder.json("fit recipes/a.toml --draft none", 0)["files"][0]["draft"], false);
    folder.succeeds("headers hf.co/org/tiny -o m.headers");
    assert_eq!(
        folder.json("build m.headers --gpu none --dry-run --draft unsloth/Qwen3.8-Flash-Next-GGUF", 0)["draft"],
        true
    );
    folder.fails("fit org/tiny:Q5", 2, "give one of Q4");
    folder.fails("fit org/absent", 3, "check the name");
    folder.fails("fit org/tiny:Q4 --draft org/tiny", 3, "no draft block");

    // The other repository has the same bytes.
    let model = fixture(SHARDS[0]).len();
    assert!(served_by(&hub, || drop(folder.succeeds(BUILD))) < model / 2);
}

#[test]
fn the_image_encoder_comes_with_the_model_and_is_listed_by_itself() {
    let (hub, mut folder) = start();
    let (encoder, model) = (b"the encoder".to_vec(), fixture(SHARDS[0]).len() + fixture(SHARDS[1]).len());
    hub.put("org/tiny", "mmproj-tiny-BF16.gguf", encoder.clone());
    for other in ["mmproj-F16.gguf", "mmproj-Q8_0.gguf", "other/mmproj-BF16.gguf", "mmproj-BF16.txt"] {
        hub.put("org/tiny", other, other.into());
    }
    let survey = folder.json("fit org/tiny --gpu none --ram 8GB", 0);
    assert!(survey["files"][0]["download_bytes"] == model + encoder.len() && survey["files"][1].is_null(), "{survey}");
    folder.succeeds(BUILD);
    assert!(blobs(&folder).len() == 3 && folder.read(&format!("{BLOBS}/{}", sha256(&encoder))) == encoder);
    assert_eq!(served_by(&hub, || drop(folder.succeeds(BUILD))), 0);
    let item = &folder.json("cache", 0)["items"][0];
    assert!(item["name"] == "org/tiny:mmproj-tiny-BF16" && item["download_bytes"] == encoder.len(), "{item}");

    // Offline, a model is built without it.
    folder.succeeds("cache --remove org/tiny:mmproj-tiny-BF16 --downloads");
    folder.set("HF_HUB_OFFLINE", "1");
    folder.succeeds(BUILD);
    assert_downloaded(&folder);

    // One in the model's own folder comes first, and the disk must have room for it.
    folder.set("HF_HUB_OFFLINE", "0");
    hub.put("org/tiny", "Q4/mmproj-Q8_0.gguf", encoder);
    hub.state().claimed_extra = Some(("Q4/mmproj", 1 << 40));
    folder.fails(BUILD, 4, "move the download with HF_HOME");
}

#[test]
#[ignore = "needs numpy"]
fn the_published_encoder_is_built_in_unless_it_is_declined_or_does_not_fit() {
    let (hub, folder) = start();
    let mut python = std::process::Command::new("python3");
    python.current_dir(crate::repository()).args(["-m", "tools.models.image_encoder"]).arg(folder.path("written"));
    let sizes = ["--layers=1", "--width=32", "--heads=1", "--hidden=32", "--outputs=256", "--type=Q8_0"];
    assert!(python.args(sizes).status().unwrap().success());
    hub.put("org/seeing", "model-Q4.gguf", fixture("vision/qwen4exp-vision.gguf"));
    hub.put("org/seeing", "mmproj-BF16.gguf", folder.read("written"));
    let images =
        |options: &str| folder.json(&format!("build org/seeing:Q4 --gpu none --ctx 64 {options}"), 0)["images"].clone();
    assert!(images("--ram 8GB --vision none").is_null() && blobs_of_seeing(&folder) == 1);
    assert!(images("--ram 8GB")["most_tokens"] == 1024 && blobs_of_seeing(&folder) == 2);
    assert!(images("--ram 768MB").is_null());
}

fn blobs_of_seeing(folder: &Folder) -> usize {
    files_under(&folder.path(&BLOBS.replace("tiny", "seeing"))).len()
}

#[test]
fn nothing_is_downloaded_that_could_not_be_built() {
    let (_hub, folder) = start();
    folder.fails("build org/tiny:Q4 --gpu none --ram 64MB", 4, "does not fit");
    folder.write("toolkit/libnvrtc.so.12", "not a library");
    folder.fails("build org/tiny:Q4 --gpu h100 --ctx 64 --nvrtc toolkit", 4, "install-nvrtc");
    folder.succeeds(&format!("{BUILD} --dry-run"));
    assert!(blobs(&folder).is_empty());
}

#[test]
fn the_disk_is_checked_before_the_first_byte() {
    let (hub, folder) = start();
    publish(&hub, "org/tiny", "Q4", 4 << 20);
    hub.state().claimed_extra = Some(("-00001-", 1 << 40));
    folder.fails(BUILD, 4, "move the download with HF_HOME");
    assert!(blobs(&folder).is_empty());
}

#[test]
fn cut_connections_rate_limits_and_expired_addresses_are_outlasted() {
    let (hub, folder) = start();
    (hub.state().limit_every, hub.state().cut_every, hub.state().expire_every) = (Some(7), Some(3), Some(11));
    folder.succeeds(BUILD);
    assert_downloaded(&folder);
}

#[test]
fn a_download_that_failed_is_resumed() {
    let (hub, folder) = start();
    let first = fixture(SHARDS[0]);
    hub.state().refuse_past = Some(first.len() / 2);
    folder.succeeds("fit org/tiny:Q4 --gpu none");
    folder.fails(BUILD, 3, "resumes");
    let begun = folder.read(&format!("{BLOBS}/{}.incomplete", sha256(&first)));
    assert!(begun.len() > first.len() / 2 && first.starts_with(&begun));
    hub.state().refuse_past = None;
    let served = served_by(&hub, || drop(folder.succeeds(BUILD)));
    assert_eq!(served, first.len() - begun.len() + fixture(SHARDS[1]).len());
    assert_downloaded(&folder);
}

#[test]
fn a_wrong_hash_is_never_built_from() {
    let (hub, folder) = start();
    hub.state().corrupt = true;
    folder.fails(BUILD, 3, "its SHA-256 is");
    assert!(blobs(&folder).is_empty() && folder.names() == ["home"]);
    hub.state().corrupt = false;
    folder.succeeds(BUILD);
}

#[test]
fn a_gated_repository_needs_the_token_and_no_other_host_gets_it() {
    let (hub, mut folder) = start();
    hub.state().gate = Some("hf_test".into());
    folder.fails(BUILD, 3, "gated");
    folder.write("home/hf/token", "hf_test\n");
    folder.succeeds("fit org/tiny:Q4 --gpu none");
    folder.write("home/hf/token", "hf_old");
    folder.set("HF_TOKEN", "hf_test");
    folder.succeeds(BUILD);
    assert_eq!(hub.state().tokens_seen_by_file_server, 0);
}

#[test]
fn names_from_the_server_stay_inside_the_cache() {
    let (hub, folder) = start();
    for path in ["../../../../../a-Q5.gguf", "x/../../b-Q5.gguf", "..\\c-Q5.gguf", "C:d-Q5.gguf", ".. /e-Q5.gguf"] {
        hub.put("org/tiny", path, fixture(SHARDS[1]));
    }
    hub.put("org/tiny", folder.path("f-Q5.gguf").to_str().unwrap(), fixture(SHARDS[1]));
    let outcome = folder.run("build org/tiny:Q5 --gpu none");
    assert!(outcome.code == 2 && outcome.stderr.ends_with("give one of Q4\n"), "{}", outcome.stderr);
}

#[test]
fn a_deleted_shard_is_fetched_again_only_if_it_has_been_replaced() {
    let (hub, folder) = start();
    let mut first = fixture(SHARDS[0]);
    let said = folder.succeeds(BUILD);
    let named = said.lines().find(|line| line.contains("can be deleted")).unwrap().split(" (").next().unwrap();
    let plan = folder.read("plan.sp");
    named.split(" and ").for_each(|file| std::fs::remove_file(file).unwrap());
    let size = |file: &PathBuf| file.metadata().map_or(0, |file| file.len());
    assert!(files_under(&folder.path("home/hf")).iter().map(size).sum::<u64>() < 1 << 20);
    assert_eq!(served_by(&hub, || drop(folder.succeeds(BUILD))), 0);
    assert!(folder.read("plan.sp") == plan);

    let middle = first.len() / 2;
    first[middle] ^= 1;
    hub.put("org/tiny", "Q4/tiny one-Q4-00001-of-00002.gguf", first.clone());
    assert_eq!(folder.json(BUILD, 0)["pack_reused"], false);
    assert!(blobs(&folder).contains(&sha256(&first)) && folder.read("plan.sp") != plan);
}

#[test]
fn two_downloads_at_once_fetch_each_byte_once() {
    let (hub, folder) = start();
    folder.succeeds("fit org/tiny:Q4 --gpu none");
    let served = served_by(&hub, || {
        std::thread::scope(|scope| {
            for name in ["a", "b"] {
                let folder = &folder;
                scope.spawn(move || folder.succeeds(&format!("{BUILD} -o {name}/plan.sp")));
            }
        })
    });
    assert_eq!(served, fixture(SHARDS[0]).len() + fixture(SHARDS[1]).len());
    assert_downloaded(&folder);
}

#[test]
fn a_proxy_is_used() {
    let (hub, mut folder) = start();
    let proxy = Hub::start();
    folder.set("ALL_PROXY", &proxy.address);
    folder.fails("fit org/tiny", 3, "cannot be reached");
    assert!(proxy.state().requests > 0 && hub.state().requests == 0);
}
