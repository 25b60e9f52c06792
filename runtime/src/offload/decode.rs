//! A decode window's picks: the GPU computes those in its slots, pulls some of the others, and leaves the rest.

use super::costs::cpu_work;
use super::link::Link;
use super::mailbox::HostEnd;
use super::peer::{Request, StartProgram};
use super::{Layer, Offload, Resources, Tally, accesses, check_picks, layer_of};
use crate::executor::Run;
use crate::{Error, Result};
use std::time::Instant;
use strata_cpu::{ExpertJob, Poll};
use strata_plan::op::{FeedForward, Op, Routed};
use strata_plan::{Mailbox, Prefetch, Program, Queue, Step};

/// Lists that every request reuses.
#[derive(Default)]
pub struct Room {
    experts: Vec<u32>,
    weights: Vec<f32>,
    orders: Vec<u32>,
    /// Each pick's slot on the peer.
    peer_slots: Vec<u32>,
    /// Each missing expert once: the pinned ones first, and then the most used.
    misses: Vec<u32>,
    jobs: Vec<ExpertJob>,
}

pub fn routed<'a>(program: &'a Program, step: &Step) -> &'a Routed {
    match step.operation.map(|index| &program.operations[index as usize].op) {
        Some(Op::FeedForward(FeedForward { routed: Some(routed), .. })) => routed,
        _ => unreachable!("the verifier lets a step serve only routed experts"),
    }
}

impl Offload {
    pub(super) fn serve(
        &mut self,
        resources: &mut Resources,
        run: &Run,
        step: &Step,
        start_peer: StartProgram,
    ) -> Result<()> {
        let (routed, tokens) = (routed(&resources.plan.programs[run.program()], step), run.control().tokens);
        let (layout, prefetch) = (Mailbox { width: routed.gate.columns }, accesses(step).prefetch);
        let mailbox = HostEnd::new(layout, resources.memory.buffer(accesses(step).buffer.buffer));
        let Self { layers, room, prefetcher, link_share, .. } = self;
        let picks = (tokens * routed.used) as usize;
        room.experts.resize(picks, 0);
        room.weights.resize(picks, 0.0);

        let Queue::Gpu { device, stream } = step.queue else { unreachable!("the verifier gives it a GPU's queue") };
        if !resources.gpus.gpu_stream(device, stream).runs_until(|| mailbox.has_rung())? {
            let name = &layer_of(layers, step).name;
            return Err(Error::Fault(format!("the GPU ended its work without asking for `{name}`")));
        }
        mailbox.take_request(&mut room.experts, &mut room.weights);
        let busy = prefetcher.arrive(layer_of(layers, step))?;
        let mut needs = 0.0;
        if let Some(Prefetch { predicted, slots }) = prefetch {
            prefetcher.predicted.resize(picks, 0);
            resources.memory.read(resources.memory.buffer(predicted.buffer), &mut prefetcher.predicted)?;
            needs = prefetcher.find_misses(&layers[&slots.buffer])?;
        }

        let layer = layer_of(layers, step);
        check_picks(layer, &room.experts)?;
        layer.table.note(room.experts.iter().map(|&expert| (expert, 1)), tokens);
        let (on_gpu, misses) = (room.find_misses(layer), room.misses.len());
        let pinned = room.misses.partition_point(|&expert| layer.table.is_pinned(expert));
        let wanted = match *link_share {
            Some(share) => (share * misses as f64).round() as usize,
            None if pinned > 0 => layer.costs.best_split(misses, on_gpu, busy, needs).pulls,
            None => 0,
        };
        let pulled = room.assign(layer, routed.used, wanted.min(pinned));
        if !layer.drafts {
            room.count(pulled, &prefetcher.chosen, &mut self.tally);
        }
        prefetcher.chosen.clear();

        let (split, pulling) = (layer.costs.split(pulled, misses, busy), layer.costs.pulling(pulled));
        let mut link = Link::new(prefetcher, &self.copiers[&device], (&mailbox, &room.orders), pulling);
        link.poll();
        if let Some(Prefetch { slots, .. }) = prefetch {
            let next = layers.get_mut(&slots.buffer).expect("the verifier gives a prefetch its slots");
            link.prefetcher.choose(next, &split, *link_share);
        }
        let poll = &mut || link.poll();
        room.compute(layer_of(layers, step), resources, (&mailbox, routed), misses - pulled, start_peer, poll)?;
        link.finish(!room.jobs.is_empty(), prefetch.is_some())
    }
}

impl Room {
    /// Gives the number of picks that are not the peer's.
    fn find_misses(&mut self, layer: &Layer) -> usize {
        let Self { experts, peer_slots, misses, .. } = self;
        let on_peer =
            |expert| layer.peer.as_ref()?.table.slot_of(expert).filter(|_| layer.table.slot_of(expert).is_none());
        peer_slots.clear();
        peer_slots.extend(experts.iter().map(|&expert| on_peer(expert).unwrap_or(Mailbox::NO_SLOT)));
        misses.clear();
        misses.extend(experts.iter().filter(|&&expert| !layer.is_on_a_gpu(expert)));
        let table = &layer.table;
        misses.sort_unstable_by(|&a, &b| {
            table.is_pinned(b).cmp(&table.is_pinned(a)).then(table.score(b).total_cmp(&table.score(a))).then(a.cmp(&b))
        });
        misses.dedup();
        peer_slots.iter().filter(|&&slot| slot == Mailbox::NO_SLOT).count()
    }

    /// Fills in the orders and the CPU's jobs, and returns how many of the misses, from the first, are pulled.
    /// A pulled expert stays in its slot, so the link gets those that are likeliest to come again.
    fn assign(&mut self, layer: &mut Layer, used: u32, wanted: usize) -> usize {
        let Self { experts, weights, orders, peer_slots, misses, jobs } = self;
        let pulled = misses[..wanted].iter().map_while(|&expert| layer.table.admit(expert, experts)).count();
        orders.clear();
        jobs.clear();
        for (pick, (&expert, &weight)) in experts.iter().zip(&*weights).enumerate() {
            let is_first_pull = misses[..pulled].contains(&expert) && !experts[..pick].contains(&expert);
            orders.push(match layer.table.slot_of(expert) {
                Some(slot) if is_first_pull => Mailbox::ORDER_PULL | slot,
                Some(slot) => Mailbox::ORDER_USE | slot,
                None if peer_slots[pick] != Mailbox::NO_SLOT => Mailbox::ORDER_LEAVE,
                None => {
                    jobs.push(ExpertJob { token: pick as u32 / used, expert, weight });
                    Mailbox::ORDER_LEAVE
                }
            });
        }
        pulled
    }

    /// An expert that was prefetched has crossed the link for this step, and so is no hit.
    fn count(&self, pulled: usize, prefetched: &[u32], tally: &mut Tally) {
        for (expert, &peer_slot) in self.experts.iter().zip(&self.peer_slots) {
            *match () {
                _ if peer_slot != Mailbox::NO_SLOT => &mut tally.on_peer,
                _ if self.misses[..pulled].contains(expert) || prefetched.contains(expert) => &mut tally.pulled,
                _ if self.misses[pulled..].contains(expert) => &mut tally.on_cpu,
                _ => &mut tally.hits,
            } += 1;
        }
    }

    /// Answers for the picks that the orders left, if there are any. The last `left` of the misses are the CPU's.
    fn compute(
        &self,
        layer: &mut Layer,
        resources: &mut Resources,
        (mailbox, routed): (&HostEnd, &Routed),
        left: usize,
        start_peer: StartProgram,
        poll: Poll,
    ) -> Result<()> {
        let (layout, tokens) = (Mailbox { width: routed.gate.columns }, self.experts.len() as u32 / routed.used);
        let peer = layer.peer.as_ref().filter(|_| self.peer_slots.iter().any(|&slot| slot != Mailbox::NO_SLOT));
        if self.jobs.is_empty() && peer.is_none() {
            return Ok(());
        }

        self.misses[self.misses.len() - left..].iter().for_each(|&expert| layer.read_ahead(expert));
        let mut seconds = None;
        let mut on_cpu = |inputs: &[u16], sums: &mut [f32]| {
            if self.jobs.is_empty() {
                sums.fill(0.0);
                return Ok(());
            }
            let started = Instant::now();
            resources.processor.run_experts(routed, layer.experts, &self.jobs, inputs, sums, poll)?;
            seconds = Some(started.elapsed().as_secs_f64());
            Ok(())
        };
        let compute = |inputs: &[u16], sums: &mut [f32]| {
            let Some(peer) = peer else { return on_cpu(inputs, sums) };
            let request = Request { layout, slots: &self.peer_slots, weights: &self.weights, inputs };
            peer.compute_beside(request, sums, start_peer, |sums| on_cpu(inputs, sums))
        };
        // SAFETY: the CPU or the peer has work, so the orders left some picks.
        unsafe { mailbox.answer(tokens, compute) }?;
        if let Some(seconds) = seconds {
            layer.costs.observe_cpu(cpu_work(left, self.jobs.len()), seconds);
        }
        Ok(())
    }
}
