use crate::Folder;
use serde_json::Value;

const OPTIONS: &str = "--ctx 4k --chunk 512 --kv int8 --conversations 0";

fn number(value: &Value) -> u64 {
    value.as_u64().unwrap()
}

#[test]
fn experts_leave_the_gpu_only_when_they_do_not_fit_and_slots_take_what_is_spare() {
    let folder = Folder::new();
    let roomy = folder.json(&format!("fit --gpu h100 {OPTIONS}"), 0);
    assert!(roomy["expert_tiers"].is_null());
    let gpu = format!("--gpu h100:{}", number(&roomy["devices"][0]["planned_bytes"]) - 1);
    let tight = folder.json(&format!("fit {gpu} {OPTIONS}"), 0);
    let (tiers, experts) = (&tight["expert_tiers"], &roomy["devices"][0]["parts"]["experts"]);
    assert!(tiers["experts"] == 64 && number(&tiers["slots"]) > 32 && tiers["pinned_bytes"] == *experts, "{tight}");
    folder.fails(&format!("fit {gpu} {OPTIONS} --expert-slots all"), 4, "1 bytes");
    assert_eq!(folder.json(&format!("fit {gpu} {OPTIONS} --expert-slots 3"), 0)["expert_tiers"]["slots"], 12);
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
