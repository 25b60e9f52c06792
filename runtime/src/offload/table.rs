//! Which of a layer's experts are in its slots, and which deserve to be.

/// A use counts half after this many tokens.
const HALF_LIFE: f32 = 512.0;
/// Between runs, an expert takes a slot only from one that it leads by this factor and this many uses.
const LEAD_FACTOR: f32 = 1.5;
const LEAD_USES: f32 = 2.0;

/// Among experts that can be pulled, one that cannot is worth so many of them: its miss is always the CPU's.
const UNPINNED_WORTH: f32 = 4.0;

/// What an expert is credited with for the text that has not been seen.
const UNSEEN_USES: f32 = 0.1;

/// The score of an expert that must not get a slot.
const UNWANTED: f32 = -1.0;

pub struct Table {
    slot_of: Vec<Option<u32>>,
    expert_in: Vec<Option<u32>>,
    /// The slots that the last chunk's scratch lay over.
    covered: Vec<bool>,
    /// So many experts, from the first, can cross the link during a step.
    pinned: u32,
    /// Recent uses. Old ones are not made smaller: new ones count for more, `use_weight` each.
    scores: Vec<f32>,
    use_weight: f32,
    /// All uses, for the routing profile.
    counts: Vec<u64>,
}

impl Table {
    pub fn new(experts: u32, pinned: u32, slots: u32) -> Self {
        let experts = experts as usize;
        Self {
            slot_of: vec![None; experts],
            expert_in: vec![None; slots as usize],
            covered: vec![false; slots as usize],
            pinned,
            scores: vec![0.0; experts],
            use_weight: 1.0,
            counts: vec![0; experts],
        }
    }

    pub fn experts(&self) -> u32 {
        self.slot_of.len() as u32
    }

    pub fn pinned(&self) -> u32 {
        self.pinned
    }

    pub fn is_pinned(&self, expert: u32) -> bool {
        expert < self.pinned
    }

    pub fn slots(&self) -> u32 {
        self.expert_in.len() as u32
    }

    pub fn slot_of(&self, expert: u32) -> Option<u32> {
        self.slot_of[expert as usize]
    }

    pub fn score(&self, expert: u32) -> f32 {
        self.scores[expert as usize]
    }

    /// How many of so many picks each expert can be expected to get.
    pub fn expected(&self, picks: u32) -> impl Fn(u32) -> f32 {
        let prior = UNSEEN_USES * self.use_weight;
        let total = self.scores.iter().sum::<f32>() + prior * self.scores.len() as f32;
        move |expert| picks as f32 * (self.score(expert) + prior) / total
    }

    /// The share of picks that can be expected to miss the slots.
    pub fn miss_rate(&self) -> f32 {
        (0..self.experts()).filter(|&expert| self.slot_of(expert).is_none()).map(self.expected(1)).sum()
    }

    pub fn counts(&self) -> &[u64] {
        &self.counts
    }

    /// Counts from zero, or else from a profile, which then decides the slots as though its text had just been read.
    pub fn start_counting(&mut self, profile: Option<&[u64]>) {
        let Some(profile) = profile else { return self.counts.fill(0) };
        *self = Self::new(self.experts(), self.pinned, self.slots());
        self.counts.copy_from_slice(profile);
        let total: f32 = profile.iter().map(|&count| count as f32).sum();
        // About what a half-life leaves behind, when each token uses one expert in fifty.
        let scale = HALF_LIFE / 50.0 * profile.len() as f32 / total.max(1.0);
        self.scores.iter_mut().zip(profile).for_each(|(score, &count)| *score = scale * count as f32);
    }

    /// Notes how often a run picked each expert. However long a prompt is, it outweighs only half of what came before.
    pub fn note(&mut self, picks: impl IntoIterator<Item = (u32, u32)>, tokens: u32) {
        let worth = HALF_LIFE.min(tokens as f32);
        self.use_weight *= (worth / HALF_LIFE).exp2();
        if self.use_weight > 1e12 {
            self.scores.iter_mut().for_each(|score| *score /= self.use_weight);
            self.use_weight = 1.0;
        }
        let weight = self.use_weight * worth / tokens as f32;
        for (expert, count) in picks {
            self.scores[expert as usize] += weight * count as f32;
            self.counts[expert as usize] = self.counts[expert as usize].saturating_add(count.into());
        }
    }

    /// Takes over the other table's scores, and gives up the experts that are in its slots.
    pub fn complement(&mut self, other: &Self) {
        self.scores.copy_from_slice(&other.scores);
        self.use_weight = other.use_weight;
        for &expert in other.expert_in.iter().flatten() {
            self.scores[expert as usize] = UNWANTED;
            self.slot_of(expert).into_iter().for_each(|slot| self.empty(slot));
        }
    }

    pub fn empty(&mut self, slot: u32) {
        if let Some(expert) = self.expert_in[slot as usize].take() {
            self.slot_of[expert as usize] = None;
        }
    }

    /// Empties a slot, which [`Self::rebalance`] then leaves alone until it is uncovered.
    pub fn cover(&mut self, slot: u32) {
        self.empty(slot);
        self.covered[slot as usize] = true;
    }

    pub fn uncover(&mut self) {
        self.covered.fill(false);
    }

    /// Gives the expert the least valued slot that holds none of `in_use`, if there is one.
    pub fn admit(&mut self, expert: u32, in_use: &[u32]) -> Option<u32> {
        let mut best = None;
        for (slot, held) in (0..).zip(&self.expert_in) {
            let value = self.value(slot);
            if best.is_none_or(|(_, least)| value < least) && held.is_none_or(|held| !in_use.contains(&held)) {
                best = Some((slot, value));
            }
        }
        best.map(|(slot, _)| slot).inspect(|&slot| self.put(expert, slot))
    }

    /// Gives up to `most` experts slots that are empty or clearly less used, and returns them with their slots.
    /// The `spared` least valued slots are left as they are.
    pub fn rebalance(&mut self, most: usize, spared: u32) -> Vec<(u32, u32)> {
        let beats = |table: &Self, expert: u32, value: f32| {
            value < 0.0 || table.worth(expert) > LEAD_FACTOR * value + LEAD_USES * table.use_weight
        };
        let mut slots: Vec<u32> = (0..self.slots()).filter(|&slot| !self.covered[slot as usize]).collect();
        slots.sort_by(|&a, &b| self.value(a).total_cmp(&self.value(b)));
        slots.drain(..(spared as usize).min(slots.len() / 2));
        let least = slots.first().map_or(f32::INFINITY, |&slot| self.value(slot));
        let outside =
            (0..self.experts()).filter(|&expert| self.slot_of(expert).is_none() && self.score(expert) > UNWANTED);
        let mut outside: Vec<u32> = outside.filter(|&expert| beats(self, expert, least)).collect();
        outside.sort_by(|&a, &b| self.worth(b).total_cmp(&self.worth(a)));
        let pairs = outside.into_iter().zip(slots).take(most);
        let moves: Vec<_> = pairs.take_while(|&(expert, slot)| beats(self, expert, self.value(slot))).collect();
        moves.iter().for_each(|&(expert, slot)| self.put(expert, slot));
        moves
    }

    fn worth(&self, expert: u32) -> f32 {
        self.score(expert) * if self.pinned > 0 && !self.is_pinned(expert) { UNPINNED_WORTH } else { 1.0 }
    }

    /// Below zero for an empty slot.
    fn value(&self, slot: u32) -> f32 {
        self.expert_in[slot as usize].map_or(-1.0, |expert| self.worth(expert))
    }

    fn put(&mut self, expert: u32, slot: u32) {
        self.empty(slot);
        (self.expert_in[slot as usize], self.slot_of[expert as usize]) = (Some(expert), Some(slot));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn held(table: &Table) -> Vec<u32> {
        (0..table.experts()).filter(|&expert| table.slot_of(expert).is_some()).collect()
    }

    #[test]
    fn a_profile_fills_the_slots_and_use_then_changes_them() {
        let mut table = Table::new(6, 6, 2);
        table.start_counting(Some(&[1, 900, 0, 5, 700, 2]));
        assert_eq!(table.rebalance(usize::MAX, 0), [(1, 0), (4, 1)]);
        table.note([(3, 1)], 1);
        assert_eq!(table.rebalance(usize::MAX, 0), [], "one use is no lead");
        (0..100_000).for_each(|_| table.note([(3, 1), (1, 1)], 1));
        assert_eq!(table.rebalance(usize::MAX, 0), [(3, 1)]);
        assert_eq!((held(&table), table.counts()[3]), (vec![1, 3], 100_006));
    }

    #[test]
    fn an_expert_that_cannot_be_pulled_displaces_a_more_used_one_that_can() {
        let held_with = |pinned| {
            let mut table = Table::new(4, pinned, 2);
            table.start_counting(Some(&[900, 700, 600, 100]));
            table.rebalance(usize::MAX, 0);
            held(&table)
        };
        assert_eq!([0, 2, 4].map(held_with), [[0, 1], [0, 2], [0, 1]]);
    }

    #[test]
    fn a_newcomer_must_lead_a_slot_that_is_not_spared() {
        let mut table = Table::new(4, 4, 2);
        table.note([(0, 20), (1, 1), (2, 10)], 1);
        assert_eq!((table.admit(0, &[]), table.admit(1, &[])), (Some(0), Some(1)));
        assert_eq!(table.rebalance(1, 1), []);
        table.note([(3, 40)], 1);
        assert_eq!(table.rebalance(1, 1), [(3, 0)]);
    }

    #[test]
    fn a_covered_slot_is_not_refilled_until_it_is_uncovered() {
        let mut table = Table::new(4, 4, 2);
        table.note([(0, 20), (2, 10)], 1);
        table.cover(0);
        assert_eq!(table.rebalance(usize::MAX, 0), [(0, 1)]);
        table.uncover();
        assert_eq!(table.rebalance(usize::MAX, 0), [(2, 0)]);
    }

    #[test]
    fn picks_are_expected_evenly_at_first_and_then_as_they_have_come() {
        let mut table = Table::new(4, 4, 1);
        assert_eq!(table.expected(100)(3), 25.0);
        table.note([(0, 3000), (1, 1000)], 4000);
        assert_eq!([0, 1, 2].map(table.expected(100)).map(f32::round), [75.0, 25.0, 0.0]);
        table.rebalance(1, 0);
        assert!((table.miss_rate() - 0.25).abs() < 0.01);
    }

    #[test]
    fn a_peer_holds_the_best_of_what_the_first_gpu_lacks() {
        let (mut first, mut peer) = (Table::new(5, 5, 2), Table::new(5, 5, 4));
        first.start_counting(Some(&[1, 900, 0, 5, 700]));
        first.rebalance(usize::MAX, 0);
        peer.complement(&first);
        assert_eq!(peer.rebalance(usize::MAX, 0), [(3, 0), (0, 1), (2, 2)]);
        first.admit(3, &[]);
        peer.complement(&first);
        peer.rebalance(usize::MAX, 0);
        assert_eq!((held(&first), held(&peer)), (vec![1, 3], vec![0, 2, 4]));
    }

    #[test]
    fn an_admitted_expert_takes_an_empty_slot_then_the_coldest_but_never_one_in_use() {
        let mut table = Table::new(5, 5, 2);
        table.note([(0, 2), (1, 1)], 3);
        assert_eq!((table.admit(0, &[]), table.admit(1, &[])), (Some(0), Some(1)));
        assert_eq!(table.admit(2, &[2]), Some(1));
        assert_eq!(table.admit(3, &[2, 3]), Some(0));
        assert_eq!(table.admit(4, &[2, 3, 4]), None);
        assert_eq!(held(&table), [2, 3]);
        table.empty(0);
        assert_eq!(held(&table), [2]);
    }
}
