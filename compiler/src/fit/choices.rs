//! The ways to trade speed or precision for memory, in the order in which they are tried.

use crate::options::{Kv, Settings};
use strata_plan::op::{KvFormat, Op};
use strata_plan::{Plan, ProgramKind};

/// Below this, prompts slow down too much for a chunk to be shrunk unasked.
const SMALLEST_CHUNK: u32 = 512;
/// A chunk may shrink by this factor before the KV cache gives up precision.
const MILD_SHRINKING: u32 = 4;
/// Twice what the widest window of Qwen3.8-Flash-Next can select.
const DEFAULT_RESIDENT: u32 = 32_768;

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
    let window = plan.programs.iter().find(|program| program.kind == ProgramKind::Window)?;
    window.operations.iter().find_map(|operation| match &operation.op {
        Op::Attention(op) => Some(op.paging?.pages * op.indexer.as_ref()?.block),
        _ => None,
    })
}

/// The best first. `roomy` is the best format and chunk, paged if that is possible.
pub fn choices(settings: &Settings, roomy: Choice) -> Vec<Choice> {
    let formats = formats(settings);
    let (first, last) = (settings.kv_resident, settings.kv_resident.or(roomy.resident));
    let mut caches: Vec<_> = formats.iter().map(|&kv| (kv, first)).collect();
    let lean = formats.len() - 1;
    caches.extend((first != last).then_some((formats[lean], last)));

    let halve = |&chunk: &u32| Some(chunk / 2).filter(|&half| settings.chunk.is_none() && half >= SMALLEST_CHUNK);
    let (mild, drastic): (Vec<u32>, Vec<u32>) =
        std::iter::successors(Some(roomy.chunk), halve).partition(|&smaller| smaller >= roomy.chunk / MILD_SHRINKING);
    let choice = |&(kv, resident): &(KvFormat, Option<u32>), &chunk: &u32| Choice { kv, resident, chunk };
    let mild = caches.iter().flat_map(|cache| mild.iter().map(move |chunk| choice(cache, chunk)));
    let drastic = drastic.iter().flat_map(|chunk| caches[lean..].iter().map(move |cache| choice(cache, chunk)));
    mild.chain(drastic).collect()
}

/// If any choice fits, one of these does. Paging saves the GPU's memory and costs the host's, so there may be two.
pub fn leanest(choices: &[Choice]) -> Vec<Choice> {
    let last = choices[choices.len() - 1];
    let whole = Choice { resident: None, ..last };
    [last].into_iter().chain((whole != last && choices.contains(&whole)).then_some(whole)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use KvFormat::{F16, Int8, Q4};

    /// Each choice's format, whether it is paged, and its chunk.
    fn order(settings: Settings, resident: Option<u32>, chunk: u32) -> Vec<(KvFormat, bool, u32)> {
        let all = choices(&settings, Choice { kv: formats(&settings)[0], resident, chunk });
        all.iter().map(|choice| (choice.kv, choice.resident.is_some(), choice.chunk)).collect()
    }

    #[test]
    fn the_chunk_shrinks_a_little_then_the_cache_shrinks_then_it_is_paged() {
        let mild = |kv, paged| [4096, 2048, 1024].map(|chunk| (kv, paged, chunk));
        let whole = [mild(F16, false), mild(Int8, false)].concat();
        assert_eq!(order(Settings::default(), None, 4096), [&whole[..], &[(Int8, false, 512)]].concat());
        assert_eq!(
            order(Settings::default(), Some(64), 4096),
            [&whole[..], &mild(Int8, true), &[(Int8, false, 512), (Int8, true, 512)]].concat()
        );
    }

    #[test]
    fn what_is_given_stays() {
        let fixed = Settings { chunk: Some(4096), ..Settings::default() };
        let paged = Settings { kv_resident: Some(64), ..fixed.clone() };
        assert_eq!(order(paged, Some(64), 4096), [(F16, true, 4096), (Int8, true, 4096)]);
        let q4 = Settings { kv: Some(Kv::Q4), ..fixed };
        assert_eq!(order(q4, Some(64), 4096), [(Q4, false, 4096), (Q4, true, 4096)]);
    }
}
