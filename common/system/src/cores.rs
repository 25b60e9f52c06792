//! The cores that this process may run on, and how busy threads share them.

use crate::os;
use std::cmp::Reverse;

/// A physical core.
#[derive(Clone, Debug)]
pub(crate) struct Core {
    /// Those of its logical CPUs that the process may use.
    pub cpus: Vec<usize>,
    /// Higher for a performance core than for an efficiency core.
    pub rank: u32,
}

/// How many physical cores this process may keep busy: at least one, and no more than a cgroup's CPU quota allows.
pub fn physical_cores() -> usize {
    let allowed = std::thread::available_parallelism().map_or(1, usize::from);
    match os::cores().len() {
        0 => allowed,
        cores => cores.min(allowed),
    }
}

/// The logical CPUs for each of `threads` busy threads, for [`crate::pin_thread`]. None if there are too few.
///
/// All cores are dealt out, fastest first, and are split only when there are more threads than cores. So no two
/// threads meet on a core, and yet the system can move one that has several out of another process's way.
pub fn cpu_shares(threads: usize) -> Option<Vec<Vec<usize>>> {
    deal(os::cores(), threads)
}

fn deal(mut cores: Vec<Core>, threads: usize) -> Option<Vec<Vec<usize>>> {
    cores.sort_by_key(|core| Reverse(core.rank));
    let mut shares = vec![Vec::new(); threads.min(cores.len())];
    for (core, share) in cores.into_iter().zip((0..shares.len()).cycle()) {
        shares[share].extend(core.cpus);
    }
    while shares.len() < threads {
        let sibling = shares.iter_mut().find(|share| share.len() > 1)?.pop()?;
        shares.push(vec![sibling]);
    }
    Some(shares)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn threads_get_fast_cores_then_slow_ones_then_siblings() {
        let cores = [(vec![0], 0), (vec![1, 4], 1), (vec![2], 0), (vec![3, 5], 1)];
        let shares = |threads| deal(cores.clone().map(|(cpus, rank)| Core { cpus, rank }).into(), threads);
        assert_eq!(shares(2).unwrap(), [vec![1, 4, 0], vec![3, 5, 2]]);
        assert_eq!(shares(4).unwrap(), [vec![1, 4], vec![3, 5], vec![0], vec![2]]);
        assert_eq!(shares(5).unwrap(), [vec![1], vec![3, 5], vec![0], vec![2], vec![4]]);
        assert_eq!(shares(7), None);
        assert_eq!(deal(Vec::new(), 1), None);
    }

    #[test]
    fn a_pinned_thread_has_only_its_share_and_leaves_others_theirs() {
        let everything = cpu_shares(1).unwrap();
        let share = cpu_shares(physical_cores()).unwrap().pop().unwrap();
        let pinned = std::thread::spawn(move || {
            os::pin_thread(&share).unwrap();
            assert!(os::pin_thread(&[]).is_err() && os::pin_thread(&[1 << 20]).is_err());
            assert_eq!(cpu_shares(1).unwrap(), [share]);
        });
        pinned.join().unwrap();
        assert_eq!(cpu_shares(1).unwrap(), everything);
    }
}
