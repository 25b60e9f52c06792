//! Plays a program through at its largest, and follows who wrote and who read every byte that can change.

use super::{Scope, Verdict};
use crate::{Access, Action, BufferId, Mode, ProgramKind, Queue, Role, Step};
use std::collections::{BTreeMap, HashMap};

const MAX_QUEUES: usize = 64;

pub(super) fn check(scope: Scope) -> Verdict {
    let mut last_use = HashMap::new();
    for (index, step) in scope.program.steps.iter().enumerate() {
        last_use.extend(step.accesses.iter().map(|access| (access.buffer, index)));
    }
    let mut flow = Flow { scope, last_use, clocks: Clocks::new(), pieces: BTreeMap::new() };
    for (index, step) in scope.program.steps.iter().enumerate() {
        flow.play(index, step).map_err(|error| error.within(scope.describe_step(index)))?;
    }
    Ok(())
}

/// For each queue, one more than the index of its last step that is known to be over.
type Clock = [usize; MAX_QUEUES];

/// Vector clocks. The host is queue 0.
struct Clocks {
    queues: Vec<(Queue, Clock)>,
    events: HashMap<u32, Clock>,
}

#[derive(Clone, Copy)]
struct Moment {
    queue: usize,
    step: usize,
}

impl Clocks {
    fn new() -> Self {
        Self { queues: vec![(Queue::Host, [0; MAX_QUEUES])], events: HashMap::new() }
    }

    fn advance(&mut self, index: usize, step: &Step) -> Verdict<Moment> {
        let queue = self.queues.iter().position(|(queue, _)| *queue == step.queue).unwrap_or(self.queues.len());
        if queue == self.queues.len() {
            require!(queue < MAX_QUEUES, Structure, "the program uses more than {MAX_QUEUES} queues");
            self.queues.push((step.queue, [0; MAX_QUEUES]));
        }
        // The host issues the step, so whatever the host has seen end is over.
        let host = self.queues[0].1;
        let clock = &mut self.queues[queue].1;
        let mut learn = |other: &Clock| clock.iter_mut().zip(other).for_each(|(own, other)| *own = (*own).max(*other));
        learn(&host);
        if let Action::Wait { event } = step.action {
            require!(
                self.events.contains_key(&event),
                Order,
                "it waits for event {event}, which no earlier step signals"
            );
            learn(&self.events[&event]);
        }
        clock[queue] = index + 1;
        if let Action::Signal { event } = step.action {
            self.events.insert(event, *clock);
        }
        Ok(Moment { queue, step: index })
    }

    fn ordered(&self, earlier: Moment, now: Moment) -> bool {
        self.queues[now.queue].1[earlier.queue] > earlier.step
    }
}

/// An arena and an offset in it.
type Address = (u32, u64);

/// The history of the bytes from one address up to the next piece's.
#[derive(Clone, Default)]
struct Piece {
    written: Option<(BufferId, Moment)>,
    /// The last read of each queue since then.
    reads: Vec<Moment>,
}

struct Flow<'a> {
    scope: Scope<'a>,
    last_use: HashMap<BufferId, usize>,
    clocks: Clocks,
    pieces: BTreeMap<Address, Piece>,
}

impl Flow<'_> {
    fn play(&mut self, index: usize, step: &Step) -> Verdict {
        let now = self.clocks.advance(index, step)?;
        // All reads come first, so that a step cannot vouch for its own input.
        for access in step.accesses.iter().filter(|access| access.mode != Mode::Write) {
            self.read(access, now)?;
        }
        for access in step.accesses.iter().filter(|access| access.mode != Mode::Read) {
            self.write(access, now)?;
        }
        Ok(())
    }

    fn read(&mut self, access: &Access, now: Moment) -> Verdict {
        let buffer = &self.scope.plan.buffers[access.buffer.index()];
        // A chunk reads only the slots that none of its scratch covers, and writes none.
        let steady = matches!(buffer.role, Role::Slots { .. }) && self.scope.program.kind == ProgramKind::Prefill;
        if steady || matches!(buffer.role, Role::Weight(_)) {
            return Ok(());
        }
        let range = self.cut_out(access);
        for (address, piece) in self.pieces.range_mut(range) {
            require!(
                buffer.role != Role::Scratch || piece.written.is_some_and(|(owner, _)| owner == access.buffer),
                Unwritten,
                "it reads byte {} of {} before any step writes it",
                address.1 - buffer.offset,
                buffer.name
            );
            if let Some((_, write)) = piece.written {
                require!(
                    self.clocks.ordered(write, now),
                    Order,
                    "it reads {}, and nothing makes it wait for {} to write that",
                    buffer.name,
                    self.scope.describe_step(write.step)
                );
            }
            piece.reads.retain(|read| read.queue != now.queue);
            piece.reads.push(now);
        }
        Ok(())
    }

    fn write(&mut self, access: &Access, now: Moment) -> Verdict {
        let name = &self.scope.plan.buffers[access.buffer.index()].name;
        let range = self.cut_out(access);
        for (_, piece) in self.pieces.range_mut(range) {
            if let Some((owner, _)) = piece.written {
                require!(
                    owner == access.buffer || self.last_use[&owner] < now.step,
                    Overlap,
                    "it writes {name} over {}, which is live until {}",
                    self.scope.plan.buffers[owner.index()].name,
                    self.scope.describe_step(self.last_use[&owner])
                );
            }
            for earlier in piece.reads.drain(..).chain(piece.written.map(|(_, write)| write)) {
                require!(
                    self.clocks.ordered(earlier, now),
                    Order,
                    "it writes {name}, and nothing makes it wait for {}, which uses the same bytes",
                    self.scope.describe_step(earlier.step)
                );
            }
            piece.written = Some((access.buffer, now));
        }
        Ok(())
    }

    /// Makes pieces start at both ends of the access, and returns those.
    fn cut_out(&mut self, access: &Access) -> std::ops::Range<Address> {
        let buffer = &self.scope.plan.buffers[access.buffer.index()];
        let start = buffer.offset + access.offset;
        let range = (buffer.arena, start)..(buffer.arena, start + self.scope.worst_bytes(access) as u64);
        for address in [range.start, range.end] {
            if !self.pieces.contains_key(&address) {
                let before = self.pieces.range((buffer.arena, 0)..address).next_back();
                self.pieces.insert(address, before.map(|(_, piece)| piece.clone()).unwrap_or_default());
            }
        }
        range
    }
}
