//! The plan's reader, against files that are put together here as `docs/plan-format.md` says.

use crate::support::{Random, cpu_plan, gpu_plan, offloaded_plan, paged_plan};
use strata_plan::file::{FORMAT_VERSION, FileError, decode, encode};
use strata_plan::{Plan, verify};

#[derive(Clone)]
struct Section {
    kind: u32,
    flags: u32,
    bytes: Vec<u8>,
}

fn sections(plan: &Plan) -> Vec<Section> {
    let file = encode(plan);
    let number = |at: usize| u64::from_le_bytes(file[at..at + 8].try_into().unwrap()) as usize;
    let body = Section { kind: 1, flags: 1, bytes: file[number(40)..][..number(48)].to_vec() };
    let cubins = plan.kernels.iter().map(|kernel| Section { kind: 2, flags: 1, bytes: kernel.image.clone() });
    [body].into_iter().chain(cubins).collect()
}

fn seal(sections: &[Section]) -> Vec<u8> {
    let mut file =
        [b"STRATAP\x1a".as_slice(), &FORMAT_VERSION.to_le_bytes(), &(sections.len() as u32).to_le_bytes()].concat();
    file.extend(format!("{:\0<16}", env!("CARGO_PKG_VERSION")).bytes());
    let mut offset = 64 + 56 * sections.len() as u64;
    for Section { kind, flags, bytes } in sections {
        file.extend([kind.to_le_bytes(), flags.to_le_bytes()].concat());
        file.extend([offset.to_le_bytes(), (bytes.len() as u64).to_le_bytes()].concat());
        file.extend(blake3::hash(bytes).as_bytes());
        offset += bytes.len() as u64;
    }
    file.extend(*blake3::hash(&file).as_bytes());
    sections.iter().for_each(|section| file.extend(&section.bytes));
    file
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
    let (file, mut random) = (encode(&gpu_plan(90)), Random(1));
    for round in 0..400 {
        let at = if round < 200 { round } else { random.below(file.len()) };
        let mut damaged = file.clone();
        damaged[at] ^= 1 << random.below(8);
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

fn originals() -> [Vec<Section>; 4] {
    [cpu_plan(), gpu_plan(90), offloaded_plan(5), paged_plan(1024)].each_ref().map(sections)
}

/// Replaces numbers in the body with extreme ones and mends the hashes, so that they reach the verifier.
fn mutant(originals: &[Vec<Section>], seed: u64) -> Vec<u8> {
    let mut random = Random(seed);
    let mut sections = originals[random.below(originals.len())].clone();
    for _ in 0..=random.below(3) {
        let body = &mut sections[0].bytes;
        let start = random.below(body.len());
        let length = body[start..].iter().take_while(|&&byte| byte >= 0x80).count() + 1;
        let bit = 1u64 << random.below(33);
        let mut value = random.pick([0, 1, 2, bit, bit - 1, u32::MAX.into(), u64::MAX]).unwrap();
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
