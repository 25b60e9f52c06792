//! Rotary positions.

use crate::Result;
use crate::arch::Keys;
use crate::arch::yarn::Yarn;
use crate::graph::Builder;
use strata_plan::BufferId;
use strata_plan::op::{Rope, RopePair};

#[derive(Clone, Copy)]
pub(in crate::arch) struct Rotary {
    pub width: u32,
    /// Pairs are neighbours, and not the same component of each half.
    pub interleaved: bool,
    base: f32,
    /// How many pairs follow an image's height, and how many its width. The others follow time.
    sections: [u32; 2],
    yarn: Option<Yarn>,
}

impl Rotary {
    pub fn read(keys: Keys, head_width: u32) -> Result<Self> {
        let width = keys.optional("rope.dimension_count", 2..=head_width)?.unwrap_or(head_width);
        if !width.is_multiple_of(2) {
            return Err(keys.refuse("rope.dimension_count", width, "even"));
        }
        let base = keys.positive_or("rope.freq_base", 10_000.0)?;
        if base <= 1.0 {
            return Err(keys.refuse("rope.freq_base", base, "above 1"));
        }
        let sections = keys.list("rope.dimension_sections", 3)?.map_or([0, 0], |counts| [counts[1], counts[2]]);
        Ok(Self { width, interleaved: false, base, sections, yarn: keys.yarn })
    }

    /// What divides each frequency, in the files of Llama 3.1 and later.
    pub fn factors(self, graph: &mut Builder) -> Result<Option<BufferId>> {
        graph.in_model(|graph| graph.optional_vector("rope_freqs.weight", self.width / 2))
    }

    pub fn rope(self, graph: &mut Builder) -> Result<Rope> {
        let Self { width, interleaved, base, yarn, .. } = self;
        let pair = |index: u32| {
            let frequency = f64::from(base).powf(-2.0 * f64::from(index) / f64::from(width));
            RopePair::new(frequency * yarn.map_or(1.0, |yarn| yarn.slowing(index, width, base)), self.axis(index))
        };
        let (pairs, magnitude) = ((0..width / 2).map(pair).collect(), yarn.map_or(1.0, Yarn::magnitude));
        Ok(Rope { pairs, interleaved, magnitude, factors: self.factors(graph)? })
    }

    /// Time, height and width take turns, until a section is used up.
    fn axis(self, pair: u32) -> u32 {
        match pair % 3 {
            axis @ 1.. if pair / 3 < self.sections[axis as usize - 1] => axis,
            _ => 0,
        }
    }
}
