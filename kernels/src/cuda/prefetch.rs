//! Keeps device memory busy while a window's kernels wait for one another: each asks L2 for what later ones will read.

use super::tuning::Tuning;
use super::{Call, Pass};
use std::collections::VecDeque;
use strata_plan::abi::MAX_ARGUMENTS;
use strata_plan::{Access, Extent};

/// More hints than this would delay the thread that issues them.
const MOST_HINTS: usize = 8;

/// Has each of one queue's launches, given in order, fetch the weights of later ones into the L2 cache.
pub fn add_prefetches(calls: &mut [&mut Call], pass: &Pass) {
    let Tuning { prefetch_quota, prefetch_reach, .. } = Tuning::of(pass.device);
    if pass.chunk || prefetch_reach == 0 {
        return;
    }
    let mut wanted: VecDeque<(usize, Access)> =
        calls.iter().enumerate().flat_map(|(user, call)| call.cold.iter().map(move |access| (user, *access))).collect();
    let mut fetched_for = vec![0; calls.len()];
    let mut held = 0;
    for (index, call) in calls.iter_mut().enumerate() {
        held -= fetched_for[index];
        while wanted.pop_front_if(|(user, _)| *user <= index).is_some() {}
        let mut quota = if call.saturates_memory { 0 } else { prefetch_quota.min(prefetch_reach - held) };
        let most_accesses = (call.accesses.len() + MOST_HINTS).min(MAX_ARGUMENTS - 1);
        while quota >= 512 && call.accesses.len() < most_accesses {
            let Some((user, rest)) = wanted.front_mut() else { break };
            let bytes = rest.extent.fixed.min(quota / 512 * 512);
            // A small hint does not repay a place among the few.
            if bytes >= 4096 && call.accesses.iter().all(|own| own.buffer != rest.buffer) {
                call.accesses.push(Access { extent: Extent::fixed(bytes), ..*rest });
            }
            (quota, held) = (quota - bytes, held + bytes);
            fetched_for[*user] += bytes;
            rest.offset += bytes;
            rest.extent.fixed -= bytes;
            wanted.pop_front_if(|(_, rest)| rest.extent.fixed == 0);
        }
    }
}
