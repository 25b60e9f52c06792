//! `stratac run` and `stratac cache`. A script that prints its arguments stands in for `strata-run`.

use super::{blobs, fixture, publish, start};
use crate::{Folder, SHARDS};

const RUN: &str = "run org/tiny --gpu none --ram 8GB --ctx 64";

fn install(folder: &mut Folder) {
    let bin = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    std::fs::hard_link(&folder.program, bin.path().join("stratac")).unwrap();
    // A file that this process has had open for writing may still be so in a child, and then cannot be run.
    let script = "printf '#!/bin/sh\\nprintf \"%%s\\\\n\" \"$@\"\\nexit 7\\n' >strata-run && chmod +x strata-run";
    assert!(std::process::Command::new("sh").args(["-c", script]).current_dir(&bin).status().unwrap().success());
    (folder.program, folder.bin) = (bin.path().join("stratac"), Some(bin));
}

/// The plan that was started, and whether it was built for that.
#[track_caller]
fn started(folder: &Folder, arguments: &str) -> (String, bool) {
    let outcome = folder.run(arguments);
    assert_eq!(outcome.code, 7, "{}", outcome.stderr);
    (outcome.stdout.lines().next().unwrap().into(), outcome.stderr.contains("Verified and wrote"))
}

#[test]
fn the_second_run_asks_no_one_and_builds_nothing() {
    let (hub, mut folder) = start();
    install(&mut folder);
    let (plan, built) = started(&folder, RUN);
    assert!(built && folder.names() == ["home"]);
    folder.succeeds(&format!("check {plan} --deep"));

    let requests = hub.state().requests;
    let again = folder.run_words(&[RUN.split(' ').collect(), vec!["--", "--prompt", "a  b", "--ctx"]].concat());
    assert_eq!((again.stdout, again.stderr), (format!("{plan}\n--prompt\na  b\n--ctx\n"), String::new()));
    assert_eq!(hub.state().requests, requests);

    assert_eq!(started(&folder, &format!("{RUN} --refresh")), (plan.clone(), true));
    let (other, built) = started(&folder, &format!("{RUN} --kv int8"));
    assert!(built && other != plan);
    std::fs::write(&plan, "damaged").unwrap();
    assert_eq!(started(&folder, RUN), (plan, true));
    folder.fails("run org/tiny:Q4 --gpu none --ram 64MB", 4, "does not fit");
}

#[test]
fn a_file_is_built_again_when_it_changes_and_not_when_it_goes() {
    let mut folder = Folder::new();
    install(&mut folder);
    let run = format!("run {} --gpu none --ram 8GB --ctx 64", SHARDS[0]);
    folder.fails(&run.replace("8GB", "64MB"), 4, "does not fit");
    assert!(folder.succeeds("cache").starts_with("Nothing is kept"));
    assert_eq!([(); 2].map(|()| started(&folder, &run).1), [true, false]);
    folder.write(SHARDS[0], [fixture(SHARDS[0]), vec![0]].concat());
    assert!(started(&folder, &run).1);
    std::fs::remove_file(folder.path(SHARDS[0])).unwrap();
    assert!(!started(&folder, &run).1);

    folder.succeeds(&format!("cache --remove {} --remove kernels --downloads", SHARDS[0]));
    assert!(folder.succeeds("cache").starts_with("Nothing is kept") && folder.path(SHARDS[1]).exists());
}

#[test]
fn what_is_kept_is_listed_and_removed_but_for_what_another_model_needs() {
    let (hub, mut folder) = start();
    install(&mut folder);
    publish(&hub, "org/tiny", "Q8", 32);
    let [small, large] = ["Q4", "Q8"].map(|tag| started(&folder, &RUN.replace("tiny", &format!("tiny:{tag}"))).0);
    let item = |index: usize| folder.json("cache", 0)["items"][index].clone();
    assert!(item(0)["name"] == "org/tiny:Q4" && item(0)["bytes"].as_u64() > Some(1 << 20), "{}", item(0));
    assert_eq!(item(0)["download_bytes"], fixture(SHARDS[0]).len());

    folder.fails("cache --remove org/tiny:Q4 --remove ..", 2, "nothing is kept as ..");
    assert!(std::fs::exists(&small).unwrap());
    folder.succeeds("cache --remove org/tiny:q4");
    assert!(!std::fs::exists(&small).unwrap() && blobs(&folder).len() == 3);
    folder.succeeds("cache --remove org/tiny:Q4 --downloads");
    assert!(blobs(&folder).len() == 2 && item(0)["name"] == "org/tiny:Q8");
    folder.succeeds(&format!("check {large} --deep"));
    folder.succeeds("cache --remove org/tiny:Q8 --remove headers --remove kernels --downloads");
    assert!(blobs(&folder).is_empty() && item(0).is_null());
}

#[test]
fn a_stored_record_of_a_download_is_read() {
    let (folder, hash) = (Folder::empty(), "ab".repeat(32));
    let about = r#"{"name":"a/b:Q4","repository":"a/b","files":[{"path":"b-Q4.gguf","bytes":4,"sha256":"HASH"}]}"#;
    folder.write("home/cache/strata/models/b-q4-00000000/about.json", about.replace("HASH", &hash));
    folder.write(&format!("home/hf/hub/models--a--b/blobs/{hash}"), "GGUF");
    let item = &folder.json("cache", 0)["items"][0];
    assert!(item["name"] == "a/b:Q4" && item["download_bytes"] == 4, "{item}");
}
