//! The largest context or chunk that fits, in few trials.

use crate::Result;
use crate::ledger::Limit;

/// Memory is so nearly linear in either that this many interpolations almost always end the search.
const INTERPOLATIONS: usize = 6;

/// The largest size from `least` to `most` that is within all of its `limits`, which do not fall as it grows.
pub fn largest_fitting(
    least: u32,
    most: u32,
    mut limits: impl FnMut(u32) -> Result<Vec<Limit>>,
) -> Result<Option<u32>> {
    let fits = |limits: &[Limit]| limits.iter().all(|limit| limit.shortfall() == 0);
    let (mut high, mut at_high) = (most, limits(most)?);
    if fits(&at_high) {
        return Ok(Some(most));
    }
    let (mut low, mut at_low) = (least, limits(least)?);
    if !fits(&at_low) {
        return Ok(None);
    }
    for trial in 0.. {
        let span = high - low;
        if span == 1 {
            break;
        }
        let reach = |(low, high): (&Limit, &Limit)| {
            let growth = u128::from(high.planned - low.planned);
            (u128::from(span) * u128::from(low.budget - low.planned) / growth) as u32
        };
        let overrun = at_low.iter().zip(&at_high).filter(|(_, high)| high.shortfall() > 0);
        let step = overrun.map(reach).min().filter(|_| trial < INTERPOLATIONS).unwrap_or(span / 2);
        let size = low + step.clamp(1, span - 1);
        let at_size = limits(size)?;
        if fits(&at_size) {
            (low, at_low) = (size, at_size);
        } else {
            (high, at_high) = (size, at_size);
        }
    }
    Ok(Some(low))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ledger::Resource;

    fn search(planned: impl Fn(u64) -> u64, budget: u64) -> (Option<u32>, usize) {
        let mut trials = 0;
        let found = largest_fitting(16, 100_000, |context| {
            trials += 1;
            let flat = Limit { resource: Resource::Disk, planned: 5, budget: 5 };
            Ok(vec![flat, Limit { resource: Resource::Ram, planned: planned(context.into()), budget }])
        });
        (found.unwrap(), trials)
    }

    #[test]
    fn the_answer_is_exact_for_any_growth() {
        let growths: [fn(u64) -> u64; 3] = [|n| 1000 + 24 * n, |n| n * n / 100, |n| 7 * n.next_multiple_of(4096)];
        for planned in growths {
            for budget in [0, 1384, 28_672, 500_000, 2_400_999, u64::MAX] {
                let wanted = (16..=100_000).rev().find(|&context| planned(u64::from(context)) <= budget);
                let (found, trials) = search(planned, budget);
                assert_eq!(found, wanted);
                assert!(trials <= 2 + INTERPOLATIONS + 17);
            }
        }
        assert_eq!(search(growths[0], 500_000).1, 4);
    }
}
