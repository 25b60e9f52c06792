use crate::Folder;
use serde_json::Value;

fn number(value: &Value) -> u64 {
    value.as_u64().unwrap()
}

/// A cap on an H100 that the model with these options overruns by one byte, and no way out for the experts.
fn just_too_small(folder: &Folder, options: &str) -> String {
    let roomy = folder.json(&format!("fit --gpu h100 --sequences 1 {options}"), 0);
    format!("--gpu h100:{} --expert-slots all", number(&roomy["devices"][0]["planned_bytes"]) - 1)
}

#[test]
fn the_largest_context_fits_and_one_token_more_does_not() {
    let folder = Folder::new();
    for machine in ["--gpu none --ram 512MB", "--gpu sm_86:800MiB", "--gpu gb10:1400MiB"] {
        let report = folder.json(&format!("fit {machine} --ctx max"), 0);
        let most = number(&report["max_ctx"]);
        assert!(0 < most && most < 262_144 && report["ctx"] == most, "{report}");
        let refusal = folder.json(&format!("fit {machine} --ctx {}", most + 1), 4);
        assert!(refusal["fits"] == false && refusal["max_ctx"] == most && number(&refusal["shortfall_bytes"]) > 0);
    }
}

#[test]
fn the_default_context_is_the_models_own_on_a_gpu_and_an_agents_on_a_cpu() {
    let folder = Folder::new();
    let gpu = folder.json("fit --gpu rtx5090 --ram 64GB", 0);
    assert!(gpu["ctx"] == 262_144 && gpu["kv"] == "f16" && gpu["devices"][0]["arch"] == "sm_120", "{gpu}");
    let cpu = folder.json("fit --gpu none --ram 64GB", 0);
    assert!(cpu["ctx"] == 131_072 && cpu["max_ctx"] == 262_144, "{cpu}");
    folder.fails("fit --gpu none --ctx 1m", 4, "trained for 262,144");
    folder.fails("fit --gpu none --ctx 2", 2, "--ctx is too small");
}

#[test]
fn a_plan_that_fits_comes_with_an_estimate_of_its_speed() {
    let folder = Folder::new();
    let estimate = |machine: &str| {
        let report = folder.json(&format!("fit --ram 64GB --ctx 8k {machine}"), 0);
        ["decode", "prefill"].map(|key| report["estimate"][key].as_f64().unwrap())
    };
    for (faster, slower) in
        [("--gpu rtx5090", "--gpu rtx3060"), ("--gpu none --cpu x86-64-v3", "--gpu none --cpu x86-64")]
    {
        let (faster, slower) = (estimate(faster), estimate(slower));
        assert!((0..2).all(|index| faster[index] > slower[index] && slower[index] > 0.0), "{faster:?} {slower:?}");
    }
    let text = folder.succeeds("fit --gpu rtx4060 --ram 64GB");
    assert!(text.contains("tokens/s decode") && text.contains("6 cores, RAM at 60 GB/s and PCIe at 12 GB/s"), "{text}");
    assert!(folder.json("fit --gpu none --ram 64MB", 4)["estimate"].is_null());
}

#[test]
fn when_tight_the_chunk_or_the_cache_shrinks_unless_it_is_given() {
    let folder = Folder::new();
    let gpu = just_too_small(&folder, "--ctx 256k");
    let report = folder.json(&format!("fit {gpu} --ctx 256k"), 0);
    assert!(report["kv"] == "f16" && report["chunk"] == 8192 - 128, "{report}");
    let report = folder.json(&format!("fit {gpu} --ctx 256k --chunk 8192"), 0);
    assert!(report["kv"] == "int8" && report["chunk"] == 8192, "{report}");
    let report = folder.json(&format!("fit {gpu} --ctx 256k --chunk 8192 --kv f16 --kv-resident 256k"), 4);
    assert_eq!(report["shortfall_bytes"], 1);
    folder.fails(
        &format!("build {gpu} --ctx 256k --chunk 8192 --kv f16 --kv-resident 256k"),
        4,
        "GPU 0 (H100) is 1 bytes",
    );
}

#[test]
fn the_cache_is_paged_when_that_makes_it_fit_and_is_never_q4_unasked() {
    let folder = Folder::new();
    let options = "--ram 8GB --ctx 256k --chunk 8192";
    let gpu = just_too_small(&folder, &format!("{options} --kv int8"));
    let whole = folder.json(&format!("fit --gpu h100 {options} --kv int8"), 0);
    let paged = folder.json(&format!("fit {gpu} {options}"), 0);
    assert!(whole["kv_resident"].is_null() && paged["kv"] == "int8" && paged["kv_resident"] == 16_384, "{paged}");
    assert!(number(&paged["pinned"]["parts"]["kv_cache"]) > number(&paged["devices"][0]["parts"]["kv_cache"]));

    let unpinned = folder.json(&format!("fit {gpu} {options} --pin 16MiB"), 4);
    assert!(unpinned["kv"] == "int8" && unpinned["kv_resident"].is_null(), "{unpinned}");
    assert!(unpinned["suggestions"].as_array().unwrap().contains(&"--kv q4".into()), "{unpinned}");
}

#[test]
fn only_a_gpu_with_its_own_memory_pages_and_only_what_it_does_not_keep() {
    let folder = Folder::new();
    let resident = |options| folder.json(&format!("fit {options} --kv-resident 4k"), 0)["kv_resident"].as_u64();
    assert_eq!(resident("--gpu h100 --ctx 4097 --kv q4"), Some(4096));
    for options in ["--gpu h100 --ctx 4k", "--gpu gb10 --ctx 8k", "--gpu none --ctx 8k"] {
        assert_eq!(resident(options), None, "{options}");
    }
}

#[test]
fn every_suggestion_makes_it_fit() {
    let folder = Folder::new();
    let gpu = just_too_small(&folder, "--ctx 256k --chunk 8192");
    let cases = [
        (
            format!("{gpu} --ram 8GB --ctx 256k --chunk 8192 --kv f16 --kv-resident 256k"),
            &["--ctx", "--chunk", "--kv", "--kv-resident", "--gpu", "--gpu"][..],
        ),
        ("--gpu none --ram 1GB --ctx 4k --conversations 2GB".into(), &["--conversations", "--ram"]),
        ("--gpu h100 --ram 8GB --ctx 4k --pin 0".into(), &["--pin"]),
        ("--gpu none --ctx 4k --disk 1MB".into(), &["--disk"]),
        ("--gpu none --ctx 4k --disk 4.8MB --draft qwen4exp-tiny-mtp.gguf".into(), &["--draft", "--disk"]),
    ];
    for (options, wanted) in cases {
        let words: Vec<&str> = options.split(' ').collect();
        folder.write(
            "strata.toml",
            words.chunks(2).map(|pair| format!("{} = '{}'\n", &pair[0][2..], pair[1])).collect::<String>(),
        );
        let report = folder.json("fit", 4);
        let suggestions: Vec<&str> =
            report["suggestions"].as_array().unwrap().iter().filter_map(Value::as_str).collect();
        assert_eq!(
            suggestions.iter().map(|flag| flag.split(' ').next().unwrap()).collect::<Vec<_>>(),
            wanted,
            "{options}"
        );
        for suggestion in suggestions {
            folder.succeeds(&format!("fit {suggestion}"));
        }
    }
}

#[test]
fn on_unified_memory_both_parts_count_against_one_budget() {
    let folder = Folder::new();
    let options = "--ctx 64k --kv f16 --chunk 512 --conversations 200MB --sequences 1";
    let report = folder.json(&format!("fit --gpu sm_121 {options}"), 0);
    assert_eq!(report["devices"][0]["budget_bytes"], report["host"]["budget_bytes"]);
    let together = number(&report["devices"][0]["planned_bytes"]) + number(&report["host"]["planned_bytes"]);
    folder.succeeds(&format!("fit --gpu sm_121:{together} {options}"));
    folder.fails(&format!("fit --gpu sm_121:{} {options}", together - 1), 4, "unified memory is 1 bytes");
}

#[test]
fn conversations_get_eight_snapshots_and_a_context_when_there_is_room() {
    let folder = Folder::new();
    let parts =
        |options| folder.json(&format!("fit --gpu none --ctx 32k --sequences 1 {options}"), 0)["host"]["parts"].clone();
    let roomy = parts("--ram 8GB");
    let wanted = 8 * number(&roomy["state"]) + number(&roomy["kv_cache"]);
    assert!((wanted..wanted + (2 << 20)).contains(&number(&roomy["conversations"])), "{roomy}");
    assert!((2 * number(&roomy["state"])..wanted).contains(&number(&parts("--ram 540MB")["conversations"])));
    assert_eq!(parts("--ram 8GB --conversations 3MB")["conversations"], 3 << 20);
}

#[test]
fn placements_that_this_version_lacks_are_refused_by_name() {
    let folder = Folder::new();
    folder.fails("fit --gpu rtx3060,rtx3060,rtx3060 --split peer", 2, "uses 2 GPUs");
    folder.fails("fit --gpu h100,h100,h100,h100,h100", 2, "5 GPUs cannot share 4 layers");
    folder.fails("fit --gpu h100 --split peer", 2, "at least two GPUs");
}

#[test]
fn what_build_would_refuse_fit_refuses() {
    let folder = Folder::new();
    folder.fails("fit --gpu h100 --chunk 64k", 2, "--chunk is more than the kernels can take");
    folder.fails("fit --gpu h100 -o qwen4exp-tiny-mtp.gguf", 2, "would replace a GGUF file");

    let mut shard = folder.read(crate::SHARDS[0]);
    let splitter = shard.windows(6).position(|word| word == b"qwen35").unwrap();
    shard[splitter..][..6].copy_from_slice(b"absent");
    folder.write(crate::SHARDS[0], shard);
    for command in ["fit", "build --dry-run"] {
        folder.fails(&format!("{command} --gpu none"), 3, "absent");
    }
}

#[test]
fn a_context_past_the_models_own_has_no_remedy_but_a_shorter_one() {
    let report = Folder::new().json("fit --gpu none --ram 512MB --ctx 1m", 4);
    assert_eq!(report["suggestions"], serde_json::json!([format!("--ctx {}", report["max_ctx"])]));
}

#[test]
fn the_page_file_is_named_when_vram_and_ram_together_pass_the_ram() {
    let folder = Folder::new();
    let names_it = |machine| folder.succeeds(&format!("fit --gpu rtx3060 {machine}")).contains("page file");
    assert!(names_it("--os windows --ram 2GB"));
    assert!(!names_it("--os windows --ram 64GB") && !names_it("--os linux --ram 2GB"));
}
