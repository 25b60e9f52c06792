//! Where KV entries are. They are handled in *pages*, the entries of equal stretches of a sequence's positions.
//!
//! The pool is divided into *frames* of one page each. A page has copies in any number of frames, and perhaps one
//! swapped out to the conversations buffer. It only ever grows at its end, so a sequence and its snapshots share their
//! pages. Nothing moves until it is about to be overwritten.

use super::space::Space;
use crate::{Fault, Model};
use std::collections::BTreeMap;
use std::ops::Range;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct PageId(u64);

#[derive(Default)]
struct Page {
    /// Sequences and snapshots.
    users: u32,
    /// The positions that every copy holds.
    filled: u32,
    frames: Vec<usize>,
    swapped: Option<u64>,
}

#[derive(Clone, Copy, Default)]
struct Frame {
    page: Option<PageId>,
    /// A sequence counts on finding its page here.
    locked: bool,
}

pub(super) struct Pages {
    /// In one page.
    pub positions: u32,
    /// One more frame may follow these, cut short by the pool's end. Only the last page of a full context lies there.
    pub whole_frames: usize,
    pub space: Space,
    frames: Vec<Frame>,
    pages: BTreeMap<PageId, Page>,
    last_id: u64,
}

impl Pages {
    pub fn new(model: &dyn Model) -> Self {
        let capacities = model.capacities();
        let positions = (capacities.context / 64).clamp(16, 1024).next_power_of_two();
        let positions = positions.next_multiple_of(capacities.alignment);
        let whole_frames = (capacities.pool / positions) as usize;
        Self {
            positions,
            whole_frames,
            space: Space::new(capacities.conversation_bytes, model.kv_bytes(0..positions.min(capacities.pool))),
            frames: vec![Frame::default(); whole_frames + 1],
            pages: BTreeMap::new(),
            last_id: 0,
        }
    }

    /// The pages that hold so many positions.
    pub fn count(&self, positions: usize) -> usize {
        positions.div_ceil(self.positions as usize)
    }

    /// An empty page with one user.
    pub fn create(&mut self) -> PageId {
        self.last_id += 1;
        self.pages.insert(PageId(self.last_id), Page { users: 1, ..Page::default() });
        PageId(self.last_id)
    }

    pub fn share(&mut self, ids: &[PageId]) -> Vec<PageId> {
        ids.iter().for_each(|&id| self.page(id).users += 1);
        ids.into()
    }

    pub fn release(&mut self, ids: &[PageId]) {
        for &id in ids {
            self.page(id).users -= 1;
            if self.page(id).users == 0 {
                self.discard_copies(id);
                self.pages.remove(&id);
            }
        }
    }

    pub fn frames_of(&self, id: PageId) -> &[usize] {
        &self.pages[&id].frames
    }

    pub fn holds(&self, frame: usize, id: PageId) -> bool {
        self.frames[frame].page == Some(id)
    }

    /// Whether a sequence that has `filled` positions in the page may add to it, since no other has or is about to.
    pub fn may_append(&self, id: PageId, filled: u32) -> bool {
        let page = &self.pages[&id];
        page.filled == filled && !page.frames.iter().any(|&frame| self.frames[frame].locked)
    }

    pub fn set_locked(&mut self, frames: Range<usize>, locked: bool) {
        self.frames[frames].iter_mut().for_each(|frame| frame.locked = locked);
    }

    /// Notes that the model has written the page in this frame, which outdates every other copy.
    pub fn fill(&mut self, id: PageId, frame: usize, filled: u32) {
        self.discard_copies(id);
        self.link(id, frame);
        self.page(id).filled = filled;
    }

    /// Copies a page into a vacant frame.
    pub fn load(&mut self, model: &mut dyn Model, id: PageId, frame: usize) -> Result<(), Fault> {
        let page = &self.pages[&id];
        let target = self.range(frame, page.filled);
        match (page.frames.first(), page.swapped) {
            _ if page.filled == 0 => {}
            (Some(&source), _) => model.copy_kv(self.range(source, page.filled), target.start)?,
            (None, Some(offset)) => model.load_kv(target, offset)?,
            (None, None) => unreachable!("the last copy of a page is never discarded"),
        }
        self.link(id, frame);
        Ok(())
    }

    /// Empties a frame. If it has a page's last copy, that moves to another frame, or else is swapped out.
    /// False if there is room for neither.
    pub fn vacate(&mut self, model: &mut dyn Model, frame: usize) -> Result<bool, Fault> {
        while let Some(id) = self.frames[frame].page.filter(|&id| !self.has_spare_copy(id)) {
            // The end of the pool is the last place that a sequence grows into.
            let mut movable = (0..self.whole_frames).rev().filter(|&other| !self.frames[other].locked);
            if let Some(vacant) = movable.clone().find(|&other| self.frames[other].page.is_none()) {
                self.load(model, id, vacant)?;
            } else if let Some(spare) =
                movable.find(|&other| self.frames[other].page.is_some_and(|page| self.has_spare_copy(page)))
            {
                self.unlink(spare);
            } else if let Some(offset) = self.space.take_page() {
                model.save_kv(self.range(frame, self.pages[&id].filled), offset)?;
                self.page(id).swapped = Some(offset);
            } else if !self.discard_a_swapped_copy() {
                return Ok(false);
            }
        }
        self.unlink(frame);
        Ok(true)
    }

    /// Frees the swapped copy of a page that the pool holds too, if there is one.
    pub fn discard_a_swapped_copy(&mut self) -> bool {
        let mut resident = self.pages.values_mut().filter(|page| !page.frames.is_empty());
        resident.find_map(|page| page.swapped.take()).inspect(|&offset| self.space.release_page(offset)).is_some()
    }

    fn has_spare_copy(&self, id: PageId) -> bool {
        let page = &self.pages[&id];
        page.filled == 0 || page.frames.len() + usize::from(page.swapped.is_some()) > 1
    }

    fn range(&self, frame: usize, filled: u32) -> Range<u32> {
        let start = frame as u32 * self.positions;
        start..start + filled
    }

    fn page(&mut self, id: PageId) -> &mut Page {
        self.pages.get_mut(&id).expect("a page lasts as long as its users")
    }

    fn link(&mut self, id: PageId, frame: usize) {
        self.frames[frame].page = Some(id);
        self.page(id).frames.push(frame);
    }

    fn unlink(&mut self, frame: usize) {
        if let Some(id) = self.frames[frame].page.take() {
            self.page(id).frames.retain(|&other| other != frame);
        }
    }

    fn discard_copies(&mut self, id: PageId) {
        while let Some(frame) = self.page(id).frames.pop() {
            self.frames[frame].page = None;
        }
        if let Some(offset) = self.page(id).swapped.take() {
            self.space.release_page(offset);
        }
    }
}
