//! The plan's reader, against files that are put together here as `docs/plan-format.md` says.

use crate::support::{Rng, Section, cpu_plan, gpu_plan, offloaded_plan, paged_plan, unseal};
use strata_plan::file::{FORMAT_VERSION, FileError, decode, encode};
use strata_plan::{Plan, Rule, verify};

fn sections(plan: &Plan) -> Vec<Section> {
    unseal(&encode(plan))
}

fn seal(sections: &[Section]) -> Vec<u8> {
    crate::support::seal(FORMAT_VERSION, sections)
}

#[test]
fn plans_come_back_as_they_were() {
    for plan in [cpu_plan(), gpu_plan(90)] {
        assert!(encode(&plan) == seal(&sections(&plan)));
        assert!(decode(&encode(&plan)).unwrap() == plan);
    }
}

#[test]
fn any_flipped_bit_cut_or_extra_byte_is_refused() {
    let (file, mut random) = (encode(&gpu_plan(90)), Rng::with_seed(1));
    for round in 0..400 {
        let at = if round < 200 { round } else { random.usize(..file.len()) };
        let mut damaged = file.clone();
        damaged[at] ^= 1 << random.usize(..8);
        assert!(decode(&damaged).is_err(), "byte {at}");
        assert!(matches!(decode(&file[..at.max(1)]), Err(FileError::Truncated { .. })), "{at} bytes");
    }
    assert!(matches!(decode(&[file.as_slice(), &[0]].concat()), Err(FileError::Malformed(_))));
    assert_eq!(decode(b"GGUF\x03\0\0\0").unwrap_err(), FileError::NotAPlan);
    let newer = [&file[..8], &(FORMAT_VERSION + 1).to_le_bytes(), &file[12..]].concat();
    assert!(matches!(decode(&newer), Err(FileError::Version { found, .. }) if found == FORMAT_VERSION + 1));
}

#[test]
fn only_optional_sections_may_be_unknown_and_none_may_be_missing() {
    let plan = gpu_plan(90);
    let decoded = |change: fn(&mut Vec<Section>)| {
        let mut sections = sections(&plan);
        change(&mut sections);
        decode(&seal(&sections))
    };
    assert!(decoded(|all| all.insert(1, Section { kind: 99, flags: 0, bytes: vec![1] })).unwrap() == plan);
    let changes: [fn(&mut Vec<Section>); 5] = [
        |all| all.insert(1, Section { kind: 99, flags: 1, bytes: vec![1] }),
        |all| all.push(all[0].clone()),
        |all| drop(all.remove(0)),
        |all| drop(all.pop()),
        |all| all[0].bytes.push(0),
    ];
    changes.into_iter().for_each(|change| assert!(matches!(decoded(change), Err(FileError::Malformed(_)))));
}

#[test]
fn an_unknown_feature_is_named_even_if_the_body_cannot_be_read() {
    let mut sections = sections(&offloaded_plan(5));
    assert_eq!(sections[1].bytes, b"cuda\nexpert-offload\nexpert-prefetch\ncpu-prefill-share\ndraft-block");
    sections[1].bytes.extend(b"\nimage-encoder");
    sections[0].bytes.fill(0xff);
    let refusal = decode(&seal(&sections)).unwrap_err().to_string();
    assert!(refusal.contains("needs the feature `image-encoder`"), "{refusal}");
}

#[test]
fn another_abi_is_refused() {
    crate::support::assert_refused(&gpu_plan(90), Rule::Structure, "rollback: 16", |plan| plan.abi.rollback = 16);
}

fn originals() -> [Vec<Section>; 4] {
    [cpu_plan(), gpu_plan(90), offloaded_plan(5), paged_plan(1024)].each_ref().map(sections)
}

/// Replaces numbers in the body with extreme ones and mends the hashes, so that they reach the verifier.
fn mutant(originals: &[Vec<Section>], seed: u64) -> Vec<u8> {
    let mut random = Rng::with_seed(seed);
    let mut sections = originals[random.usize(..originals.len())].clone();
    for _ in 0..=random.usize(..3) {
        let body = &mut sections[0].bytes;
        let start = random.usize(..body.len());
        let length = body[start..].iter().take_while(|&&byte| byte >= 0x80).count() + 1;
        let bit = 1u64 << random.usize(..33);
        let mut value = random.choice([0, 1, 2, bit, bit - 1, u32::MAX.into(), u64::MAX]).unwrap();
        let mut varint = Vec::new();
        while value >= 0x80 {
            varint.push(value as u8 | 0x80);
            value >>= 7;
        }
        body.splice(start..(start + length).min(body.len()), varint.into_iter().chain([value as u8]));
    }
    seal(&sections)
}

fn fuzz(seeds: std::ops::Range<u64>) {
    let (originals, mut verdicts) = (originals(), [0; 3]);
    for seed in seeds {
        let file = mutant(&originals, seed);
        let verdict =
            std::panic::catch_unwind(|| decode(&file).map_or(0, |plan| 1 + usize::from(verify(&plan).is_ok())));
        verdicts[verdict.unwrap_or_else(|_| panic!("seed {seed} panicked"))] += 1;
    }
    println!("unreadable, rejected and accepted: {verdicts:?}");
    assert!(verdicts.iter().all(|&count| count > 0));
}

#[test]
fn extreme_numbers_never_panic() {
    fuzz(0..400);
}

#[test]
#[ignore = "slow"]
fn many_extreme_numbers_never_panic() {
    fuzz(400..10_000);
}
