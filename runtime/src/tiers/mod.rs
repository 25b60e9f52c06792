//! Experts that live on the host. Each layer has some slots on its GPU, and this module decides what they hold.

mod chunk;
mod costs;
mod mailbox;
mod mover;
mod peer;
mod routing_file;
mod table;
mod window;

pub use routing_file::Routing;

use crate::cli::Experts as Options;
use crate::executor::Run;
use crate::gpus::Gpus;
use crate::host::Processor;
use crate::memory::{Memory, Region};
use crate::{Error, Result};
use costs::Costs;
use mover::{Delivery, Mover};
use peer::{Peer, StartProgram};
use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::time::{Duration, Instant};
use strata_plan::{Action, BufferId, ExpertStep, Place, Plan, ProgramKind, Queue, Role, Step};
use strata_system::Advice;
use table::Table;

/// Pulls keep most layers' slots up to date. For the rest, this many experts of a layer may move every so many runs.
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
    /// The file and the offset in it, for experts that may have to come from disk.
    on_disk: Option<(usize, u64)>,
    table: Table,
    peer: Option<Peer>,
    costs: Costs,
    /// Copies to the staging buffer that a chunk has begun ahead of its routing.
    fetch: Option<Delivery>,
}

impl Layer {
    /// The place of one expert in the layer's weight, its slots or a staging buffer.
    fn item(&self, region: Region, index: u32) -> Region {
        region.part(u64::from(index) * self.expert_bytes, self.expert_bytes)
    }

    fn is_pinned(&self) -> bool {
        self.experts.device_address().is_some()
    }

    /// One large read is much faster than the page faults that would otherwise bring the expert in.
    fn read_ahead(&self, memory: &Memory, expert: u32) {
        if let Some((file, offset)) = self.on_disk {
            let start = (offset + u64::from(expert) * self.expert_bytes) as usize;
            memory.files[file].mapping.advise(Advice::WillNeed, start..start + self.expert_bytes as usize);
        }
    }
}

/// What the executor lends for a step.
pub struct Machine<'a> {
    pub plan: &'a Plan,
    pub gpus: &'a Gpus,
    pub memory: &'a Memory,
    pub processor: &'a mut Processor,
}

/// Empty for a plan whose experts are all resident.
#[derive(Default)]
pub struct Tiers {
    /// By their slots.
    layers: BTreeMap<BufferId, Layer>,
    /// By device.
    movers: HashMap<u32, Mover>,
    /// For each program, the bytes of its scratch that may lie over slots.
    loans: Vec<Vec<chunk::Loan>>,
    /// A chunk has emptied slots, or changed what is worth keeping.
    unsettled: bool,
    runs: u32,
    link_share: Option<f64>,
    room: window::Room,
    picks: Vec<u32>,
    saving: Option<(PathBuf, Instant)>,
    pub tally: Tally,
}

impl Tiers {
    pub fn new(machine: &mut Machine, options: &Options, threads: usize) -> Result<Self> {
        let &mut Machine { plan, gpus, memory, .. } = machine;
        let mut tiers = Self { link_share: options.link_share, unsettled: true, ..Self::default() };
        let peers = peer::programs(machine);
        let buffers = (0..).map(BufferId).zip(&plan.buffers);
        for (id, buffer) in buffers.filter(|(id, _)| peers.iter().all(|(_, slots, _)| slots != id)) {
            let Role::Slots { experts: source, slot_bytes } = buffer.role else { continue };
            let (weight, experts, slots) = (&plan.buffers[source.index()], memory.buffer(source), memory.buffer(id));
            let expert_bytes = u64::from(slot_bytes);
            let mut layer = Layer {
                name: weight.name.clone(),
                device: slots.device().expect("the verifier keeps slots on a GPU"),
                experts,
                slots,
                expert_bytes,
                on_disk: match plan.arenas[weight.arena as usize].place {
                    Place::Mapped { file } => Some((file as usize, weight.offset)),
                    _ => None,
                },
                table: Table::new((experts.bytes / expert_bytes) as u32, (slots.bytes / expert_bytes) as u32),
                peer: None,
                costs: Costs::default(),
                fetch: None,
            };
            layer.peer = Peer::of(machine, &peers, source, &layer);
            tiers.layers.insert(id, layer);
        }
        if tiers.is_empty() {
            return Ok(tiers);
        }
        for device in 0..gpus.cards.len() as u32 {
            let helps = |layer: &Layer| layer.peer.as_ref().is_some_and(|peer| peer.device == device);
            let own = || tiers.layers.values().filter(|layer| layer.device == device || helps(layer));
            if own().next().is_some() {
                let stagers = if own().all(Layer::is_pinned) { 0 } else { threads };
                tiers.movers.insert(device, Mover::new(gpus.lane(device, 0), stagers)?);
            }
        }
        tiers.loans = plan.programs.iter().map(|program| chunk::loans(plan, program)).collect();
        let most_picks = plan.programs.iter().map(|program| program.capacity as usize).max().unwrap_or(0);
        tiers.picks.reserve(most_picks * strata_plan::MAX_USED_EXPERTS as usize);
        tiers.measure_costs(machine)?;
        Ok(tiers)
    }

    pub fn is_empty(&self) -> bool {
        self.layers.is_empty()
    }

    /// Forgets the start-up checks, and fills the slots from the profile if there is one.
    pub fn open(&mut self, memory: &Memory, routing: Option<&Routing>, save_to: Option<PathBuf>) -> Result<()> {
        for layer in self.layers.values_mut() {
            layer.table.start_counting(routing.and_then(|routing| routing.counts(&layer.name)));
        }
        self.tally = Tally::default();
        self.saving = save_to.map(|path| (path, Instant::now()));
        self.save_routing()?;
        self.rebalance(memory, usize::MAX)
    }

    /// Writes the routing profile, if one was asked for.
    pub fn save_routing(&mut self) -> Result<()> {
        let Some((path, last)) = &mut self.saving else { return Ok(()) };
        *last = Instant::now();
        Routing::new(self.layers.values().map(|layer| (layer.name.clone(), layer.table.counts().to_vec()))).write(path)
    }

    /// Comes before the first step of every run.
    pub fn prepare(&mut self, plan: &Plan, memory: &Memory, run: Run) -> Result<()> {
        if self.is_empty() {
            return Ok(());
        }
        if self.saving.as_ref().is_some_and(|(_, last)| last.elapsed() > SAVING_INTERVAL)
            && let Err(error) = self.save_routing()
        {
            strata_command::console::log(&format!("warning: {error}"));
        }
        match plan.programs[run.program].kind {
            ProgramKind::Chunk => self.lend_slots(plan, run),
            ProgramKind::Window if self.unsettled => self.rebalance(memory, usize::MAX)?,
            ProgramKind::Window => {
                self.runs = (self.runs + 1) % RUNS_BETWEEN_SWAPS;
                if self.runs == 0 {
                    self.rebalance(memory, SWAPS)?;
                }
            }
            ProgramKind::Head | ProgramKind::Draft | ProgramKind::Peer => {}
        }
        Ok(())
    }

    /// Carries out a step, all of whose queue's earlier steps have been issued.
    pub fn carry_out(
        &mut self,
        machine: &mut Machine,
        run: Run,
        step: &Step,
        kind: ExpertStep,
        start_peer: StartProgram,
    ) -> Result<()> {
        match kind {
            ExpertStep::Serve => self.serve(machine, run, step, start_peer),
            ExpertStep::Fetch => self.fetch(machine, run, step),
            ExpertStep::Stage => self.stage(machine, run, step),
        }
    }

    /// Whether a graph may run on past this step. A disk has no bound on its delays, so no kernel may wait for one.
    pub fn serves_in_graph(&self, step: &Step) -> bool {
        let is_prompt =
            |layer: &Layer| layer.on_disk.is_none() && layer.peer.as_ref().is_none_or(|peer| !peer.shares_card);
        step.action == Action::Experts(ExpertStep::Serve) && is_prompt(&self.layers[&step.accesses[1].buffer])
    }

    /// Whether a chunk's step would hold the host up, if it were carried out now. A failing GPU does not.
    pub fn would_wait(&mut self, gpus: &Gpus, step: &Step) -> bool {
        let (Action::Experts(kind), Queue::Gpu { device, stream }) = (&step.action, step.queue) else { return false };
        let (lane, fetch) = (gpus.lane(device, stream), &mut layer_of(&mut self.layers, step).fetch);
        matches!(lane.enter().and_then(|driver| driver.is_idle(lane.stream)), Ok(false))
            || (*kind == ExpertStep::Stage && fetch.as_mut().is_some_and(|fetch| !fetch.has_arrived()))
    }

    /// Moves up to `most` experts of each layer into slots that are empty or hold clearly less used ones.
    fn rebalance(&mut self, memory: &Memory, most: usize) -> Result<()> {
        let mut copies = BTreeMap::<u32, Vec<_>>::new();
        for layer in self.layers.values_mut() {
            for (expert, slot) in layer.table.rebalance(most) {
                layer.read_ahead(memory, expert);
                let pair = (layer.item(layer.experts, expert), layer.item(layer.slots, slot));
                copies.entry(layer.device).or_default().push(pair);
            }
            let Some(peer) = &mut layer.peer else { continue };
            peer.table.complement(&layer.table);
            let (device, slots) = (peer.device, peer.slots);
            for (expert, slot) in peer.table.rebalance(most) {
                layer.read_ahead(memory, expert);
                copies.entry(device).or_default().push((layer.item(layer.experts, expert), layer.item(slots, slot)));
            }
        }
        self.unsettled = false;
        let started: Vec<_> = copies.into_iter().map(|(device, copies)| self.movers[&device].start(copies)).collect();
        started.into_iter().try_for_each(Delivery::wait)
    }
}

fn layer_of<'a>(layers: &'a mut BTreeMap<BufferId, Layer>, step: &Step) -> &'a mut Layer {
    layers.get_mut(&step.accesses[1].buffer).expect("the verifier gives the step its slots")
}

/// Picks come from a GPU, which may have gone wrong.
fn check_picks(layer: &Layer, picks: &[u32]) -> Result<()> {
    let count = layer.table.experts();
    match picks.iter().find(|&&expert| expert >= count) {
        Some(expert) => Err(Error::Fault(format!("the GPU chose expert {expert} of {count} in `{}`", layer.name))),
        None => Ok(()),
    }
}
