//! Windows and WSL refuse to pin in several ways. Whatever is refused runs as pageable memory, with one line that says so.

use crate::support::*;
use strata_plan::Plan;

/// The loader's and the relay's pinned memory, for one thread.
const STAGING_BYTES: u64 = 8 << 20;

fn layer_bytes(plan: &Plan) -> Vec<u64> {
    plan.offloaded_experts().map(|id| plan.buffers[id.index()].bytes).collect()
}

#[test]
#[ignore = "slow"]
fn under_every_reported_limit_on_the_emulator() {
    let built = fixture(&format!("{AMPERE} --expert-slots 5"));
    let plan = built.plan();
    let conversations = plan.buffers[plan.ports.conversations.index()].bytes;
    let all = STAGING_BYTES + plan.pinned_bytes();
    let most_layers = all - conversations - layer_bytes(&plan)[3] / 2;
    let tight_card =
        format!("--emulate-gpus=86:{}", plan.device_bytes(0) - plan.target.devices[0].overhead_bytes + 4096);
    for (limit, warnings) in [
        (format!("--emulate-pin-total={}", all + (1 << 20)), 0),
        // The card is empty when the pinning is done, and full afterwards.
        (format!("--emulate-pin-vram=8 {tight_card}"), 0),
        (format!("--emulate-pin-total={most_layers}"), 1),
        (format!("--emulate-pin-call={}", conversations - 1), 1),
        (format!("--emulate-pin-segment={most_layers}"), 1),
        (format!("--emulate-pin-budget={}", most_layers + (4 << 30)), 1),
        ("--emulate-error=cuMemHostRegister:1".into(), 1),
    ] {
        for step in [8, 64] {
            let options = format!("--step {step} --skip-checks --link-share 1 {limit}");
            let log = built.try_score(&TOKENS[..16], &options).succeeded().stderr;
            assert_eq!(
                (log.matches("could be pinned").count(), log.lines().count()),
                (warnings, 1 + warnings),
                "{limit}: {log}"
            );
            let found = Table::read(built.folder.path().join("logits.npy"));
            found.assert_near(&expected("logits").rows(0..16), &MANIFEST["tolerances"]["float"], &options);
        }
    }
}

#[test]
#[ignore = "slow"]
fn a_paged_cache_that_cannot_be_pinned_names_an_option_that_works() {
    let options = format!("{AMPERE} --ctx 4096 --chunk 32 --conversations 1MiB --kv f16");
    let built = Built::new(MODEL, &format!("{options} --kv-resident 64"));
    let limit = format!("--step 1 --skip-checks --emulate-pin-total={}", (4 << 20) + built.plan().pinned_bytes() / 4);
    built.try_score(&TOKENS[..1], &limit).failed(4, &["cannot pin", "`cache`", "--pin 1MiB"]);
    Built::new(MODEL, &format!("{options} --pin 1MiB")).assert_scores(1, &limit, "float");
}
