use crate::Folder;
use serde_json::Value;

const OPTIONS: &str = "--ctx 4k --chunk 512 --kv int8 --conversations 0";

fn number(value: &Value) -> u64 {
    value.as_u64().unwrap()
}

#[test]
fn a_number_of_slots_moves_the_experts_to_the_host() {
    let folder = Folder::new();
    let resident = folder.json(&format!("fit --gpu h100 {OPTIONS}"), 0);
    assert!(resident["expert_tiers"].is_null());
    let experts = number(&resident["devices"][0]["parts"]["experts"]);
    for (asked, slots) in [(3, 3), (99, 16)] {
        let report = folder.json(&format!("fit --gpu h100 {OPTIONS} --expert-slots {asked}"), 0);
        assert!(report["expert_tiers"]["slots"] == 4 * slots && report["pinned"]["parts"]["experts"] == experts);
        assert_eq!(report["devices"][0]["parts"]["experts"], experts / 16 * slots);
    }
    folder.fails("fit --gpu h100 --expert-slots some", 2, "or all");
    folder.fails("fit --gpu none --expert-slots 3", 2, "--expert-slots needs");
}

#[test]
fn what_cannot_be_pinned_is_pageable_and_what_ram_cannot_hold_stays_on_disk() {
    let folder = Folder::new();
    let fit = |more: &str| folder.json(&format!("fit --gpu h100 {OPTIONS} --expert-slots 3 {more}"), 0);
    let roomy = fit("--ram 8GB");
    let experts = number(&roomy["expert_tiers"]["pinned_bytes"]);
    assert_eq!(fit("--ram 8GB --pin 1MiB")["expert_tiers"]["pageable_bytes"], experts);
    // The OS keeps an eighth of so little RAM.
    let short = fit(&format!("--ram {}", (number(&roomy["host"]["planned_bytes"]) - experts * 3 / 4) / 7 * 8));
    assert_eq!(short["expert_tiers"]["disk_bytes"], experts);
    assert!(short["notes"].to_string().contains("stay on disk"), "{short}");
}
