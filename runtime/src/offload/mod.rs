//! Experts that live on the host. Each layer has some slots on its GPU, and this module decides what they hold.

mod copier;
mod costs;
mod cpu_share;
mod decode;
mod link;
mod mailbox;
mod peer;
mod prefetch;
mod prefill;
mod routing_file;
mod table;

pub use copier::copiers;
pub use peer::Request as PeerRequest;
pub use routing_file::Routing;

use crate::cli::Experts as Options;
use crate::executor::Run;
use crate::gpus::Gpus;
use crate::host::Processor;
use crate::memory::{Memory, Region};
use crate::{Error, Result};
use copier::{Copier, Delivery};
use costs::Costs;
use cpu_share::CpuShare;
use peer::{Peer, StartProgram};
use prefetch::Prefetcher;
use std::collections::{BTreeMap, VecDeque};
use std::path::PathBuf;
use std::time::{Duration, Instant};
use strata_generate::Idle;
use strata_plan::{Action, BufferId, ExpertAccesses, ExpertStep, Place, Plan, Program, ProgramKind, Queue, Role, Step};
use strata_quant::layout::expert_bytes;
use table::Table;

/// Pulls keep the slots up to date, but cannot bring every expert. So this many of a layer may move every so many runs.
const SWAPS: usize = 2;
const RUNS_BETWEEN_SWAPS: u32 = 16;
/// A server ends by a signal, so the routing profile is also saved on the way.
const SAVING_INTERVAL: Duration = Duration::from_secs(60);

/// Where the picks of decode windows were computed.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tally {
    pub hits: u64,
    pub pulled: u64,
    pub on_peer: u64,
    pub on_cpu: u64,
}

impl Tally {
    pub fn picks(self) -> u64 {
        self.hits + self.pulled + self.on_peer + self.on_cpu
    }
}

struct Layer {
    /// Of its weight, by which a routing profile knows the layer.
    name: String,
    device: u32,
    experts: Region,
    slots: Region,
    expert_bytes: u64,
    /// Its experts are mapped, and may have to come from disk.
    on_disk: bool,
    /// It is the draft block's, which no decode step or chunk asks for.
    drafts: bool,
    table: Table,
    peer: Option<Peer>,
    costs: Costs,
    picks_per_token: u32,
    /// A chunk's groups of experts that are yet to be staged, the oldest first.
    fetches: VecDeque<prefill::Fetch>,
    /// Which experts the GPU needs for the chunk, and what the CPU has of it, from its routing until its last group.
    needed: Option<Vec<bool>>,
    cpu_share: Option<CpuShare>,
}

impl Layer {
    /// The place of one expert in the layer's weight, its slots or a staging buffer.
    fn item(&self, region: Region, index: u32) -> Region {
        region.part(u64::from(index) * self.expert_bytes, self.expert_bytes)
    }

    fn is_on_a_gpu(&self, expert: u32) -> bool {
        self.table.slot_of(expert).or_else(|| self.peer.as_ref()?.table.slot_of(expert)).is_some()
    }

    /// One large read is much faster than the page faults that would otherwise bring the expert in.
    fn read_ahead(&self, expert: u32) {
        if let Some(start) = self.item(self.experts, expert).host_address().filter(|_| self.on_disk) {
            strata_system::will_need(Some(start..start + self.expert_bytes as usize));
        }
    }
}

/// What the executor lends for a step.
pub struct Resources<'a> {
    pub plan: &'a Plan,
    pub gpus: &'a Gpus,
    pub memory: &'a Memory,
    pub processor: &'a mut Processor,
}

/// Empty for a plan whose experts are all resident.
#[derive(Default)]
pub struct Offload {
    /// By their slots.
    layers: BTreeMap<BufferId, Layer>,
    /// By device.
    copiers: BTreeMap<u32, Copier>,
    /// For each program, the bytes of its scratch that may lie over slots.
    aliased: Vec<Vec<prefill::AliasedRange>>,
    /// A chunk has emptied slots, or changed what is worth keeping. So many decode steps go ahead of the refill, so
    /// that an answer's first token does not wait for it.
    steps_to_refill: Option<u32>,
    pub prefetcher: Prefetcher,
    /// The host's thread must not compute while other GPUs wait for their launches.
    pub feeds_several_gpus: bool,
    runs: u32,
    link_share: Option<f64>,
    room: decode::Room,
    picks: Vec<u32>,
    saving: Option<(PathBuf, Instant)>,
    pub tally: Tally,
}

impl Offload {
    pub fn new(resources: &mut Resources, copiers: BTreeMap<u32, Copier>, options: &Options) -> Result<Self> {
        let &mut Resources { plan, memory, .. } = resources;
        let mut offload = Self { copiers, link_share: options.link_share, steps_to_refill: Some(0), ..Self::default() };
        let peers = peer::programs(resources);
        let buffers = (0..).map(BufferId).zip(&plan.buffers);
        for (id, buffer) in buffers.filter(|(id, _)| peers.iter().all(|(_, slots, _)| slots != id)) {
            let Role::Slots { experts: source, slot_bytes } = buffer.role else { continue };
            let (weight, experts, slots) = (&plan.buffers[source.index()], memory.buffer(source), memory.buffer(id));
            let expert_bytes = u64::from(slot_bytes);
            let count = |bytes: u64| (bytes / expert_bytes) as u32;
            let mut layer = Layer {
                name: weight.name.clone(),
                device: slots.device().expect("the verifier keeps slots on a GPU"),
                experts,
                slots,
                expert_bytes,
                on_disk: matches!(plan.arenas[weight.arena as usize].place, Place::Mapped { .. }),
                drafts: is_drafts(plan, source),
                table: Table::new(count(experts.bytes()), count(experts.pinned_bytes()), count(slots.bytes())),
                peer: None,
                costs: Costs::default(),
                picks_per_token: 0,
                fetches: VecDeque::new(),
                needed: None,
                cpu_share: None,
            };
            layer.peer = Peer::of(resources, &peers, source, &layer);
            offload.layers.insert(id, layer);
        }
        if offload.is_empty() {
            return Ok(offload);
        }
        offload.read_operations(plan)?;
        offload.aliased = plan.programs.iter().map(|program| prefill::aliased(plan, program)).collect();
        let most_picks = plan.programs.iter().map(|program| program.capacity as usize).max().unwrap_or(0);
        offload.picks.reserve(most_picks * strata_plan::MAX_USED_EXPERTS as usize);
        offload.measure_costs(resources)?;
        Ok(offload)
    }

    fn read_operations(&mut self, plan: &Plan) -> Result<()> {
        for program in &plan.programs {
            for step in program.steps.iter().filter(|step| step.action == Action::Experts(ExpertStep::Serve)) {
                let (layer, routed) = (layer_of(&mut self.layers, step), decode::routed(program, step));
                layer.picks_per_token = routed.used;
                // The CPU finds an expert by its repacked size, of which the verifier knows only a lower bound.
                let repacked = expert_bytes(routed);
                if repacked != layer.expert_bytes {
                    let (name, planned) = (&layer.name, layer.expert_bytes);
                    let cause = format!("an expert of `{name}` has {repacked} bytes, and its slots {planned}");
                    return Err(Error::file("the plan", format!("{cause}; build it again")));
                }
            }
        }
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        self.layers.is_empty()
    }

    /// Forgets the start-up checks, and fills the slots from the profile if there is one.
    pub fn open(&mut self, routing: Option<&Routing>, save_to: Option<PathBuf>) -> Result<()> {
        for layer in self.layers.values_mut() {
            layer.table.start_counting(routing.and_then(|routing| routing.counts(&layer.name)));
        }
        self.tally = Tally::default();
        self.saving = save_to.map(|path| (path, Instant::now()));
        self.save_routing()?;
        self.refill()
    }

    /// Writes the routing profile, if one was asked for.
    pub fn save_routing(&mut self) -> Result<()> {
        let Some((path, last)) = &mut self.saving else { return Ok(()) };
        *last = Instant::now();
        Routing::new(self.layers.values().map(|layer| (layer.name.clone(), layer.table.counts().to_vec()))).write(path)
    }

    /// Comes before the first step of every run.
    pub fn prepare(&mut self, plan: &Plan, run: &Run) -> Result<()> {
        if self.is_empty() {
            return Ok(());
        }
        if self.saving.as_ref().is_some_and(|(_, last)| last.elapsed() > SAVING_INTERVAL)
            && let Err(error) = self.save_routing()
        {
            strata_command::console::log(&format!("warning: {error}"));
        }
        self.prefetcher.settle()?;
        match plan.programs[run.program()].kind {
            ProgramKind::Prefill | ProgramKind::Encode => self.empty_aliased_slots(plan, run),
            ProgramKind::Decode => match &mut self.steps_to_refill {
                Some(0) => self.refill()?,
                Some(steps) => *steps -= 1,
                None => {
                    self.runs = (self.runs + 1) % RUNS_BETWEEN_SWAPS;
                    if self.runs == 0 {
                        self.rebalance(SWAPS)?;
                    }
                }
            },
            ProgramKind::Head | ProgramKind::Draft | ProgramKind::Peer => {}
        }
        Ok(())
    }

    /// Does now the refill that a later decode step would wait for. The GPUs must be idle.
    pub fn use_idle_time(&mut self, idle: Idle) -> Result<()> {
        if self.steps_to_refill.is_none() {
            return Ok(());
        }
        self.prefetcher.settle()?;
        match idle {
            // A request like the last would wait for the covered slots, only to empty them again.
            Idle::Briefly => self.rebalance(usize::MAX),
            Idle::Lastingly => self.refill(),
        }
    }

    fn refill(&mut self) -> Result<()> {
        self.steps_to_refill = None;
        self.layers.values_mut().for_each(|layer| layer.table.uncover());
        self.rebalance(usize::MAX)
    }

    /// Carries out a step, all of whose queue's earlier steps have been issued.
    pub fn carry_out(
        &mut self,
        resources: &mut Resources,
        run: &Run,
        step: &Step,
        kind: ExpertStep,
        start_peer: StartProgram,
    ) -> Result<()> {
        match kind {
            ExpertStep::Serve => self.serve(resources, run, step, start_peer),
            ExpertStep::Fetch => self.fetch(resources, run, step),
            ExpertStep::Stage => self.stage(resources, run, step),
            ExpertStep::Share => self.share(resources, run, step),
        }
    }

    /// Whether a graph may run on past this step. A disk has no bound on its delays, so no kernel may wait for one.
    pub fn serves_in_graph(&self, step: &Step) -> bool {
        let is_prompt = |layer: &Layer| !layer.on_disk && layer.peer.as_ref().is_none_or(|peer| !peer.shares_card);
        step.action == Action::Experts(ExpertStep::Serve) && is_prompt(&self.layers[&accesses(step).slots.buffer])
    }

    /// Whether a chunk's step would hold the host up, if it were carried out now. A failing GPU does not.
    pub fn would_wait(&mut self, gpus: &Gpus, step: &Step) -> bool {
        let (&Action::Experts(kind @ (ExpertStep::Stage | ExpertStep::Share)), Queue::Gpu { device, stream }) =
            (&step.action, step.queue)
        else {
            return false;
        };
        let (gpu_stream, layer) = (gpus.gpu_stream(device, stream), layer_of(&mut self.layers, step));
        (layer.needed.is_none()
            && matches!(gpu_stream.enter().and_then(|driver| driver.is_idle(gpu_stream.stream)), Ok(false)))
            || (kind == ExpertStep::Stage && layer.fetches[0].under_way() > 0)
    }

    /// After a kernel has given up on the host, orders may have reached the wrong layer or been half carried out.
    /// So no slot and no mailbox can be trusted. The GPUs must be idle.
    pub fn start_over(&mut self, memory: &Memory, program: &Program) -> Result<()> {
        for layer in self.layers.values_mut() {
            (0..layer.table.slots()).for_each(|slot| layer.table.empty(slot));
        }
        self.steps_to_refill = Some(0);
        let serving = program.steps.iter().filter(|step| step.action == Action::Experts(ExpertStep::Serve));
        memory.zero(serving.map(|step| memory.buffer(accesses(step).buffer.buffer)))
    }

    /// Moves up to `most` experts of each layer into slots that are empty or hold clearly less used ones.
    fn rebalance(&mut self, most: usize) -> Result<()> {
        let mut copies = BTreeMap::<u32, Vec<_>>::new();
        for layer in self.layers.values_mut() {
            // The least used slots would lose a newcomer to the next pulls.
            let pulls = most < usize::MAX && layer.table.pinned() > 0;
            for (expert, slot) in layer.table.rebalance(most, if pulls { layer.picks_per_token } else { 0 }) {
                layer.read_ahead(expert);
                let pair = (layer.item(layer.experts, expert), layer.item(layer.slots, slot));
                copies.entry(layer.device).or_default().push(pair);
            }
            let Some(peer) = &mut layer.peer else { continue };
            peer.table.complement(&layer.table);
            let (device, slots) = (peer.device, peer.slots);
            for (expert, slot) in peer.table.rebalance(most, 0) {
                layer.read_ahead(expert);
                copies.entry(device).or_default().push((layer.item(layer.experts, expert), layer.item(slots, slot)));
            }
        }
        let started: Vec<_> =
            copies.into_iter().map(|(device, copies)| self.copiers[&device].start(copies, None)).collect();
        started.into_iter().try_for_each(Delivery::wait)
    }
}

fn is_drafts(plan: &Plan, experts: BufferId) -> bool {
    let drafts = plan.programs.iter().filter(|program| program.kind == ProgramKind::Draft);
    drafts.flat_map(|program| &program.operations).filter_map(|each| each.op.routed()).any(|own| own.experts == experts)
}

fn accesses(step: &Step) -> ExpertAccesses<'_> {
    step.expert_accesses().expect("the verifier gives a step for experts its accesses")
}

fn layer_of<'a>(layers: &'a mut BTreeMap<BufferId, Layer>, step: &Step) -> &'a mut Layer {
    layers.get_mut(&accesses(step).slots.buffer).expect("the verifier gives the step its slots")
}

/// Picks come from a GPU, which may have gone wrong.
fn check_picks(layer: &Layer, picks: &[u32]) -> Result<()> {
    let count = layer.table.experts();
    match picks.iter().find(|&&expert| expert >= count) {
        Some(expert) => Err(Error::Fault(format!("the GPU chose expert {expert} of {count} in `{}`", layer.name))),
        None => Ok(()),
    }
}
