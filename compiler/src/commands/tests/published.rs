//! Every published file of Qwen3.8-Flash-Next fits cards of 8 to 96 GB, and passes the verifier there.

use super::Subject;

/// 8, 12 and 96 GB under each system, and 16 and 24 GB under one.
const MACHINES: [&str; 8] = [
    "--gpu rtx4060 --os windows --ram 32GB",
    "--gpu rtx2070 --os linux --ram 64GB",
    "--gpu rtx3060 --os windows --ram 64GB",
    "--gpu rtx5070 --os linux --ram 64GB",
    "--gpu rtx5080 --os windows --ram 96GB",
    "--gpu rtx3090 --os linux --ram 128GB",
    "--gpu rtx-pro-6000 --os windows --ram 128GB",
    "--gpu rtx-pro-6000 --os linux --ram 64GB",
];

fn check(tier: &str) {
    let subject = Subject::standin(&format!("--tier {tier}"), None);
    subject.model.text().unwrap();
    for machine in MACHINES {
        let report = subject.assert_fits(machine);
        // Its dense weights alone take 5.2 of the 6.4 GiB that Windows leaves.
        let least = if tier == "ud-q4_k_xl" && machine == MACHINES[0] { 8192 } else { 131_072 };
        assert!(report["ctx"].as_u64() >= Some(least), "{machine}: {}", report["ctx"]);
        assert_eq!(report["expert_tiers"].is_null(), machine.contains("6000"), "{machine}");
    }
}

macro_rules! tiers {
    ($($test:ident: $tier:literal),*) => {$(
        #[test]
        #[ignore = "slow, and needs numpy"]
        fn $test() {
            check($tier);
        }
    )*};
}

tiers! {
    q2_0: "q2_0", iq2_xs: "iq2_xs", iq3_xxs: "iq3_xxs", iq3_s: "iq3_s", coder: "coder",
    ud_iq4_xs: "ud-iq4_xs", ud_q4_k_xl: "ud-q4_k_xl", swift: "swift-iq3_xxs"
}

#[test]
#[ignore = "slow, and needs numpy"]
fn the_draft_in_both_layouts() {
    for (options, draft) in
        [("--tier iq3_s --mtp-shared", "mtp-standin-shared.gguf"), ("--tier coder --mtp", "mtp-standin.gguf")]
    {
        let subject = Subject::standin(options, Some(draft));
        for machine in [MACHINES[2], MACHINES[3], MACHINES[6]] {
            assert_eq!(subject.assert_fits(&format!("{machine} --ctx 128k"))["draft"], true);
        }
    }
}

#[test]
#[ignore = "slow, and needs numpy"]
fn iq3_s_reads_prompts_in_large_chunks_on_the_smallest_cards() {
    let subject = Subject::standin("--tier iq3_s", None);
    for machine in ["--gpu rtx3070ti --os windows", "--gpu h100:6.5GiB --os linux"] {
        let report = subject.assert_fits(&format!("{machine} --ram 64GB"));
        assert!(report["ctx"] == 131_072 && report["chunk"].as_u64() >= Some(2048), "{machine}: {report}");
    }
}

#[test]
#[ignore = "slow, and needs numpy"]
fn windows_pins_a_part_of_every_layer_of_iq3_s() {
    let subject = Subject::standin("--tier iq3_s", None);
    let [linux, windows] =
        ["linux", "windows"].map(|os| subject.assert_fits(&format!("--gpu rtx5070 --os {os} --ram 64GB")));
    let figure = |report: &serde_json::Value, path| report.pointer(path).unwrap().as_f64().unwrap();
    let unused = figure(&windows, "/pinned/budget_bytes") - figure(&windows, "/pinned/planned_bytes");
    assert_eq!(unused, strata_plan::EXPERT_RELAY_BYTES as f64);
    assert!(figure(&windows, "/expert_tiers/pageable_bytes") > figure(&linux, "/expert_tiers/pageable_bytes"));
}
