//! How many sequences a plan has without `--sequences`.

use super::Subject;

#[test]
#[ignore = "slow, and needs numpy"]
fn the_state_of_idle_sequences_is_not_counted_as_read() {
    let subject = Subject::standin("--tier q2_0 --layers 4", None);
    for machine in ["--gpu h100", "--gpu none"] {
        let flags = format!("{machine} --ram 128GB --ctx 32k");
        let (alone, default) = (subject.assert_fits(&format!("{flags} --sequences 1")), subject.assert_fits(&flags));
        assert_eq!(default["sequences"], 8, "{machine}");
        assert_eq!(default["estimate"], alone["estimate"], "{machine}");
    }
}

#[test]
#[ignore = "slow, and needs numpy"]
fn a_small_card_gives_up_only_as_much_expert_cache_as_costs_2_percent() {
    let subject = Subject::standin("--tier iq3_s", None);
    let fit = |more: &str| subject.assert_fits(&format!("--gpu rtx5070 --os linux --cpu x86-64-v3 --ram 64GB {more}"));
    let (alone, default, eight) = (fit("--sequences 1"), fit(""), fit("--sequences 8"));
    let decode = |report: &serde_json::Value| report["estimate"]["decode"].as_f64().unwrap();
    assert_eq!(default["sequences"], 2);
    assert!(decode(&default) > 0.98 * decode(&alone) && decode(&eight) < 0.98 * decode(&alone));
}
