//! The ways to trade speed or precision for memory.

use crate::options::{Kv, Settings};
use strata_plan::op::{KvFormat, Op};
use strata_plan::{Plan, ProgramKind};

/// Below this, prompts slow down too much for a chunk to be shrunk unasked.
const SMALLEST_CHUNK: u32 = 512;
/// A chunk shrinks by whole tiles of the GEMMs.
pub const CHUNK_STEP: u32 = 128;
/// What eight rows of Qwen3.8-Flash-Next select if no two select the same block. More would take the place of experts.
const DEFAULT_RESIDENT: u32 = 16_384;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Choice {
    pub kv: KvFormat,
    /// Positions of the KV cache on the GPU, if not all.
    pub resident: Option<u32>,
    pub chunk: u32,
}

/// The best first. Only the user can ask for less than int8.
pub fn formats(settings: &Settings) -> &'static [KvFormat] {
    match settings.kv {
        None => &[KvFormat::F16, KvFormat::Int8],
        Some(Kv::F16) => &[KvFormat::F16],
        Some(Kv::Int8) => &[KvFormat::Int8],
        Some(Kv::Q4) => &[KvFormat::Q4],
    }
}

/// What to lay out in order to learn whether the model and the machine allow paging at all.
pub fn resident_to_try(settings: &Settings) -> u32 {
    settings.kv_resident.unwrap_or(DEFAULT_RESIDENT)
}

/// The positions that the plan keeps on the GPU of each paged cache, if it has one.
pub fn resident(plan: &Plan) -> Option<u32> {
    let decode = plan.programs.iter().find(|program| program.kind == ProgramKind::Decode)?;
    decode.operations.iter().find_map(|operation| match &operation.op {
        Op::Attention(op) => Some(op.paging?.pages * op.indexer.as_ref()?.block),
        _ => None,
    })
}

/// Each KV cache that the options allow, with the largest chunk. Each takes less VRAM than the one before it.
/// `roomy` has the best format and chunk, and is paged if that is possible.
pub fn choices(settings: &Settings, roomy: Choice) -> Vec<Choice> {
    let whole = |&kv: &KvFormat| Choice { kv, resident: settings.kv_resident, ..roomy };
    let mut choices: Vec<_> = formats(settings).iter().map(whole).collect();
    let paged = Choice { resident: roomy.resident, ..choices[choices.len() - 1] };
    choices.extend((settings.kv_resident.is_none() && paged.resident.is_some()).then_some(paged));
    choices
}

pub fn smallest_chunk(settings: &Settings, largest: u32) -> u32 {
    if settings.chunk.is_some() { largest } else { largest.min(SMALLEST_CHUNK) }
}

/// If any choice fits, one of these does. Paging saves the GPU's memory and costs the host's, so there may be two.
pub fn leanest(settings: &Settings, choices: &[Choice]) -> Vec<Choice> {
    let format = choices[choices.len() - 1].kv;
    let lean = choices.iter().rev().filter(|choice| choice.kv == format);
    lean.map(|&choice| Choice { chunk: smallest_chunk(settings, choice.chunk), ..choice }).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use KvFormat::{F16, Int8, Q4};

    /// Each choice's format, whether it is paged, and its chunk; then the same of the leanest.
    fn order(settings: Settings, resident: Option<u32>) -> [Vec<(KvFormat, bool, u32)>; 2] {
        let all = choices(&settings, Choice { kv: formats(&settings)[0], resident, chunk: 4096 });
        let lean = leanest(&settings, &all);
        [all, lean].map(|list| list.iter().map(|choice| (choice.kv, choice.resident.is_some(), choice.chunk)).collect())
    }

    #[test]
    fn the_cache_shrinks_and_then_it_is_paged() {
        let whole = [(F16, false, 4096), (Int8, false, 4096)];
        assert_eq!(order(Settings::default(), None), [&whole[..], &[(Int8, false, 512)]]);
        let [all, lean] = order(Settings::default(), Some(64));
        assert_eq!(all, [&whole[..], &[(Int8, true, 4096)]].concat());
        assert_eq!(lean, [(Int8, true, 512), (Int8, false, 512)]);
    }

    #[test]
    fn what_is_given_stays() {
        let fixed = Settings { chunk: Some(4096), ..Settings::default() };
        let paged = Settings { kv_resident: Some(64), ..fixed.clone() };
        assert_eq!(order(paged, Some(64)), [&[(F16, true, 4096), (Int8, true, 4096)][..], &[(Int8, true, 4096)]]);
        let q4 = Settings { kv: Some(Kv::Q4), ..fixed };
        assert_eq!(order(q4, Some(64))[0], [(Q4, false, 4096), (Q4, true, 4096)]);
    }
}
