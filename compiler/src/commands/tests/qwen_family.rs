//! The published sizes of Qwen3 and Qwen3.5 fit their cards, and pass the verifier there.

use super::Subject;

const HOST: &str = "--os windows --ram 32GB";

#[test]
#[ignore = "slow, and needs numpy"]
fn mixtures_of_experts_resident_offloaded_and_on_two_cards() {
    for model in ["qwen3.6-35b-a3b --mtp", "qwen3-30b-a3b"] {
        let subject = Subject::standin(&format!("--model {model}"), None);
        let fit = |machine| subject.assert_fits(&format!("{HOST} --ctx 32k --gpu {machine}"));
        assert!(fit("rtx5090")["expert_tiers"].is_null());
        assert!(!fit("rtx4060")["expert_tiers"].is_null());
        assert_eq!(fit("rtx5080,rtx4080 --split layers")["devices"].as_array().unwrap().len(), 2);
        assert!(!fit("rtx2070,rtx3060 --split peer")["expert_tiers"].is_null());
    }
}

#[test]
#[ignore = "slow, and needs numpy"]
fn dense_models_on_one_card_and_on_two() {
    for (model, machines) in [
        ("qwen3.6-27b --mtp", &["rtx3090", "v100:32GB", "rtx5080,rtx4080", "rtx5070"][..]),
        ("qwen3.5-4b --mtp", &["rtx2070"]),
        ("qwen3.5-0.8b", &["rtx4060", "none"]),
        ("qwen3-14b", &["rtx5080", "rtx3060,rtx3060 --split layers"]),
        ("qwen3-0.6b", &["rtx4060"]),
    ] {
        let subject = Subject::standin(&format!("--model {model}"), None);
        for machine in machines {
            let report = subject.assert_fits(&format!("{HOST} --ctx 16k --gpu {machine}"));
            assert_eq!(report["draft"], model.ends_with("--mtp"), "{model}");
        }
    }
}

#[test]
#[ignore = "slow, and needs numpy"]
fn a_million_tokens() {
    for (options, draft, machines) in [
        ("--mtp", Some("mtp-standin.gguf"), ["h100", "rtx5090"]),
        ("--model qwen3.6-35b-a3b --mtp", None, ["h100", "rtx5090"]),
    ] {
        let subject = Subject::standin(options, draft);
        for machine in machines {
            subject.assert_fits(&format!("--os linux --ram 128GB --yarn 4 --ctx 1048576 --gpu {machine}"));
        }
    }
}
