//! Whether a request may start or grow. Neither is allowed unless all that have started can still finish.

use super::Cache;
use crate::RequestId;

/// Each request beyond the slots keeps a state in the conversations buffer, and slows all others.
const MAX_PAUSED: usize = 8;

/// Pages that a sequence has, and the most that it may come to have.
#[derive(Clone, Copy)]
pub(super) struct Claim {
    pub held: usize,
    pub most: usize,
}

/// The banker's algorithm: is there an order in which each can grow to its most, beside those that are still there?
/// The last has the whole pool, which holds any one sequence.
fn can_all_finish(mut claims: Vec<Claim>, room: usize) -> bool {
    claims.sort_by_key(|claim| claim.most - claim.held);
    let mut taken: usize = claims.iter().map(|claim| claim.held).sum();
    claims.pop();
    claims.iter().all(|claim| {
        taken -= claim.held;
        taken + claim.most <= room
    })
}

impl Cache {
    /// One for each sequence without a slot, and one more, since a state must leave its slot before another enters.
    pub(super) fn states_needed(&self, sequences: usize) -> usize {
        let paused = sequences.saturating_sub(self.capacities.sequences as usize);
        paused + usize::from(paused > 0)
    }

    pub(super) fn states_held(&self) -> usize {
        self.spare_states.len() + self.sequences.values().filter(|sequence| sequence.state.offset.is_some()).count()
    }

    /// Whether a request may start that has these many tokens of prompt, and of prompt and answer at most.
    pub fn has_room_for(&self, prompt: usize, most: usize) -> bool {
        let states = self.states_needed(self.sequences.len() + 1);
        let claim = Claim { held: self.pages.count(prompt), most: self.pages.count(most) };
        let held = claim.held + self.sequences.values().map(|sequence| sequence.pages.len()).sum::<usize>();
        // Beyond a first interruption, half of the buffer stays with the prefix cache.
        let swappable = self.pages.space.pages_beside(2 * states, self.capacities.state_bytes);
        let is_modest = states <= 2 || swappable.is_some_and(|pages| held <= self.pages.whole_frames + pages / 2);
        states <= MAX_PAUSED + 1 && is_modest && self.is_safe(None, claim)
    }

    /// With `claim` in place of a sequence's present one, or as a new one's.
    pub(super) fn is_safe(&self, id: Option<RequestId>, claim: Claim) -> bool {
        let others = self.sequences.iter().filter(|(other, _)| Some(**other) != id);
        let others = others.map(|(_, sequence)| Claim { held: sequence.pages.len(), most: sequence.most_pages });
        let claims: Vec<_> = others.chain([claim]).collect();
        let states = self.states_needed(claims.len()).max(self.states_held());
        let Some(swappable) = self.pages.space.pages_beside(states, self.capacities.state_bytes) else { return false };
        // Two pages cannot change places without a third place.
        can_all_finish(claims, (self.pages.whole_frames + swappable).saturating_sub(1))
    }

    /// Sets aside room for the states that so many sequences need, evicting snapshots if it must.
    pub(super) fn reserve_states(&mut self, sequences: usize) -> bool {
        let (needed, bytes) = (self.states_needed(sequences), self.capacities.state_bytes);
        while self.states_held() > needed
            && let Some(offset) = self.spare_states.pop()
        {
            self.pages.space.release(offset, bytes);
        }
        while self.states_held() < needed {
            if let Some(offset) = self.pages.space.take_state(bytes) {
                self.spare_states.push(offset);
            } else if !self.pages.discard_a_swapped_copy() && !self.snapshots.evict(&mut self.pages) {
                return false;
            }
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_nearest_its_end_goes_first_and_frees_its_pages() {
        let safe = |claims: &[(usize, usize)], room| {
            can_all_finish(claims.iter().map(|&(held, most)| Claim { held, most }).collect(), room)
        };
        assert!(safe(&[(3, 10)], 0));
        assert!(safe(&[(1, 10), (8, 10)], 11) && !safe(&[(1, 10), (8, 10)], 10));
        assert!(safe(&[(2, 10), (2, 3), (4, 7)], 9) && !safe(&[(2, 10), (2, 3), (4, 7)], 8));
    }
}
