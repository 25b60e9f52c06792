//! A decode window's picks: the GPU computes those in its slots, pulls some of the others, and leaves the rest.

use super::costs::cpu_work;
use super::mailbox::HostEnd;
use super::peer::{Request, StartProgram};
use super::{Layer, Offload, Resources, Tally, accesses, check_picks, layer_of};
use crate::executor::Run;
use crate::{Error, Result};
use std::time::Instant;
use strata_cpu::ExpertJob;
use strata_plan::op::{FeedForward, Op, Routed};
use strata_plan::{Mailbox, Program, Queue, Step};

/// Lists that every request reuses.
#[derive(Default)]
pub struct Room {
    experts: Vec<u32>,
    weights: Vec<f32>,
    orders: Vec<u32>,
    /// Each pick's slot on the peer.
    peer_slots: Vec<u32>,
    /// Each missing expert once, the most used first.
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
        let (layer, room) = (layer_of(&mut self.layers, step), &mut self.room);
        let (routed, tokens) = (routed(&resources.plan.programs[run.program()], step), run.control().tokens);
        let layout = Mailbox { width: routed.gate.columns };
        let mailbox = HostEnd::new(layout, resources.memory.buffer(accesses(step).buffer.buffer));
        let picks = (tokens * routed.used) as usize;
        room.experts.resize(picks, 0);
        room.weights.resize(picks, 0.0);

        let Queue::Gpu { device, stream } = step.queue else { unreachable!("the verifier gives it a GPU's queue") };
        if !resources.gpus.gpu_stream(device, stream).runs_until(|| mailbox.has_rung())? {
            return Err(Error::Fault(format!("the GPU ended its work without asking for `{}`", layer.name)));
        }
        mailbox.take_request(&mut room.experts, &mut room.weights);
        check_picks(layer, &room.experts)?;
        layer.table.note(&room.experts, tokens);
        let left = room.assign(layer, routed.used, self.link_share, &mut self.tally);
        mailbox.give_orders(&room.orders);
        let peer = layer.peer.as_ref().filter(|_| room.peer_slots.iter().any(|&slot| slot != Mailbox::NO_SLOT));
        if room.jobs.is_empty() && peer.is_none() {
            return Ok(());
        }

        room.misses[room.misses.len() - left..].iter().for_each(|&expert| layer.read_ahead(expert));
        let mut seconds = None;
        let mut on_cpu = |inputs: &[u16], sums: &mut [f32]| {
            if room.jobs.is_empty() {
                sums.fill(0.0);
                return Ok(());
            }
            let started = Instant::now();
            resources.processor.run_experts(routed, layer.experts, &room.jobs, inputs, sums)?;
            seconds = Some(started.elapsed().as_secs_f64());
            Ok(())
        };
        let compute = |inputs: &[u16], sums: &mut [f32]| {
            let Some(peer) = peer else { return on_cpu(inputs, sums) };
            let request = Request { layout, slots: &room.peer_slots, weights: &room.weights, inputs };
            peer.compute_beside(request, sums, start_peer, |sums| on_cpu(inputs, sums))
        };
        // SAFETY: the CPU or the peer has work, so the orders left some picks.
        unsafe { mailbox.answer(tokens, compute) }?;
        if let Some(seconds) = seconds {
            layer.costs.observe_cpu(cpu_work(left, room.jobs.len()), seconds);
        }
        Ok(())
    }
}

impl Room {
    /// Fills in the orders and the CPU's jobs, and returns how many of the misses, from the end, are the CPU's.
    fn assign(&mut self, layer: &mut Layer, used: u32, link_share: Option<f64>, tally: &mut Tally) -> usize {
        let Self { experts, weights, orders, peer_slots, misses, jobs } = self;
        let on_peer =
            |expert| layer.peer.as_ref()?.table.slot_of(expert).filter(|_| layer.table.slot_of(expert).is_none());
        peer_slots.clear();
        peer_slots.extend(experts.iter().map(|&expert| on_peer(expert).unwrap_or(Mailbox::NO_SLOT)));
        let peer_picks = peer_slots.iter().filter(|&&slot| slot != Mailbox::NO_SLOT).count();
        misses.clear();
        misses.extend(experts.iter().filter(|&&expert| layer.table.slot_of(expert).or(on_peer(expert)).is_none()));
        tally.hits += (experts.len() - peer_picks - misses.len()) as u64;
        tally.on_peer += peer_picks as u64;
        misses.sort_unstable_by(|&a, &b| layer.table.score(b).total_cmp(&layer.table.score(a)).then(a.cmp(&b)));
        misses.dedup();

        // A pulled expert stays in its slot, so the link gets those that are likeliest to come again.
        let wanted = match link_share {
            _ if !layer.is_pinned() => 0,
            Some(share) => (share * misses.len() as f64).round() as usize,
            None => layer.costs.best_pulls(misses.len(), experts.len() - peer_picks),
        };
        let pulled = misses[..wanted].iter().map_while(|&expert| layer.table.admit(expert, experts)).count();

        orders.clear();
        jobs.clear();
        for (pick, (&expert, &weight)) in experts.iter().zip(&*weights).enumerate() {
            let is_pulled = misses[..pulled].contains(&expert);
            tally.pulled += u64::from(is_pulled);
            orders.push(match layer.table.slot_of(expert) {
                Some(slot) if is_pulled && !experts[..pick].contains(&expert) => Mailbox::ORDER_PULL | slot,
                Some(slot) => Mailbox::ORDER_USE | slot,
                None if peer_slots[pick] != Mailbox::NO_SLOT => Mailbox::ORDER_LEAVE,
                None => {
                    jobs.push(ExpertJob { token: pick as u32 / used, expert, weight });
                    Mailbox::ORDER_LEAVE
                }
            });
        }
        tally.on_cpu += jobs.len() as u64;
        misses.len() - pulled
    }
}
