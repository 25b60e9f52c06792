//! A plan's memory, by pool and by purpose.

mod table;

use serde::Serialize;
use std::collections::{BTreeMap, BTreeSet};
use strata_plan::op::{FeedForward, Op};
use strata_plan::{BufferId, Place, Plan, Role};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Purpose {
    Experts,
    Weights,
    NgramTable,
    KvCache,
    State,
    Scratch,
    Conversations,
    Overhead,
}

impl Purpose {
    pub fn label(self) -> &'static str {
        match self {
            Self::Experts => "routed experts",
            Self::Weights => "other weights",
            Self::NgramTable => "n-gram table",
            Self::KvCache => "KV cache",
            Self::State => "recurrent state",
            Self::Scratch => "scratch",
            Self::Conversations => "conversations",
            Self::Overhead => "driver and process",
        }
    }
}

/// The purpose of each of the plan's buffers.
fn purposes(plan: &Plan) -> Vec<Purpose> {
    let by_role = plan.buffers.iter().map(|buffer| match buffer.role {
        Role::Weight(_) => Purpose::Weights,
        Role::PerPosition { .. } | Role::Directory { .. } => Purpose::KvCache,
        Role::Recurrent => Purpose::State,
        Role::Slots { .. } => Purpose::Experts,
        Role::Scratch | Role::Exchange => Purpose::Scratch,
    });
    let mut purposes: Vec<Purpose> = by_role.collect();
    let operations = plan.programs.iter().flat_map(|program| &program.operations);
    let special = operations.filter_map(|operation| match &operation.op {
        Op::FeedForward(FeedForward { routed: Some(routed), .. }) => Some((routed.experts, Purpose::Experts)),
        Op::Attention(attention) => attention.paging.map(|paging| (paging.pool, Purpose::KvCache)),
        Op::NgramGather(gather) => Some((gather.table, Purpose::NgramTable)),
        _ => None,
    });
    let ports = [(plan.ports.conversations, Purpose::Conversations), (plan.ports.history, Purpose::Scratch)];
    for (buffer, purpose) in special.chain(ports) {
        purposes[buffer.index()] = purpose;
    }
    purposes
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct Pool {
    /// Only the disk may have none.
    pub budget_bytes: Option<u64>,
    pub planned_bytes: u64,
    pub parts: BTreeMap<Purpose, u64>,
}

impl Pool {
    fn with_budget(bytes: u64) -> Self {
        Self { budget_bytes: Some(bytes), ..Self::default() }
    }

    fn add(&mut self, purpose: Purpose, bytes: u64) {
        if bytes > 0 {
            self.planned_bytes = self.planned_bytes.saturating_add(bytes);
            self.parts.insert(purpose, self.part(purpose).saturating_add(bytes));
        }
    }

    pub fn part(&self, purpose: Purpose) -> u64 {
        self.parts.get(&purpose).copied().unwrap_or(0)
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct DevicePool {
    pub name: String,
    /// `sm_86`.
    pub arch: String,
    pub unified: bool,
    #[serde(flatten)]
    pub pool: Pool,
}

#[derive(Clone, Debug, Serialize)]
pub struct Ledger {
    pub devices: Vec<DevicePool>,
    pub host: Pool,
    /// A part of `host`.
    pub pinned: Pool,
    pub disk: Pool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Resource {
    Gpu(usize),
    /// The one pool of a GPU that shares the host's memory.
    Unified,
    Ram,
    Pinned,
    Disk,
}

#[derive(Clone, Copy, Debug)]
pub struct Limit {
    pub resource: Resource,
    pub planned: u64,
    pub budget: u64,
}

impl Limit {
    pub fn shortfall(&self) -> u64 {
        self.planned.saturating_sub(self.budget)
    }
}

impl Ledger {
    pub fn new(plan: &Plan, disk_budget: Option<u64>) -> Self {
        let devices = plan.target.devices.iter().map(|device| {
            let mut pool = Pool::with_budget(device.budget_bytes);
            pool.add(Purpose::Overhead, device.overhead_bytes);
            DevicePool { name: device.name.clone(), arch: format!("sm_{}", device.arch), unified: device.unified, pool }
        });
        let mut ledger = Self {
            devices: devices.collect(),
            host: Pool::with_budget(plan.target.host.budget_bytes),
            pinned: Pool::with_budget(plan.target.host.pinned_budget_bytes),
            disk: Pool { budget_bytes: disk_budget, ..Pool::default() },
        };
        ledger.host.add(Purpose::Overhead, plan.target.host.overhead_bytes);

        // Scratch buffers share bytes, so an arena's scratch is whatever its other buffers leave.
        let mut left: Vec<u64> = plan.arenas.iter().map(|arena| arena.bytes).collect();
        let mut stored = BTreeSet::new();
        let offloaded: BTreeSet<_> = plan.offloaded_experts().collect();
        for ((id, buffer), purpose) in (0..).map(BufferId).zip(&plan.buffers).zip(purposes(plan)) {
            if let Role::Weight(contents) = &buffer.role
                && stored.insert((contents.file, contents.offset))
            {
                ledger.disk.add(purpose, buffer.bytes);
            }
            let arena = buffer.arena as usize;
            let on_disk = matches!(plan.arenas[arena].place, Place::Mapped { .. }) && offloaded.contains(&id);
            if !on_disk && !matches!(purpose, Purpose::Scratch | Purpose::NgramTable) {
                ledger.add(plan.arenas[arena].place, purpose, buffer.bytes);
                left[arena] = left[arena].saturating_sub(buffer.bytes);
            }
        }
        for (arena, left) in plan.arenas.iter().zip(left) {
            if !matches!(arena.place, Place::Mapped { .. }) {
                ledger.add(arena.place, Purpose::Scratch, left);
            }
            if let Place::PartlyPinned { bytes } = arena.place {
                ledger.pinned.add(Purpose::Experts, bytes);
            }
        }
        ledger
    }

    fn add(&mut self, place: Place, purpose: Purpose, bytes: u64) {
        match place {
            Place::Gpu { device } => self.devices[device as usize].pool.add(purpose, bytes),
            Place::Host | Place::Mapped { .. } | Place::PartlyPinned { .. } => self.host.add(purpose, bytes),
            Place::Pinned => [&mut self.host, &mut self.pinned].into_iter().for_each(|pool| pool.add(purpose, bytes)),
        }
    }

    /// Every budget and what counts against it.
    pub fn limits(&self) -> Vec<Limit> {
        let limit = |resource, pool: &Pool, shared: u64| {
            Some(Limit { resource, planned: pool.planned_bytes.saturating_add(shared), budget: pool.budget_bytes? })
        };
        let separate = self.devices.iter().enumerate().filter(|(_, device)| !device.unified);
        let host = match self.devices.iter().find(|device| device.unified) {
            Some(device) => limit(Resource::Unified, &self.host, device.pool.planned_bytes),
            None => limit(Resource::Ram, &self.host, 0),
        };
        let others = [host, limit(Resource::Pinned, &self.pinned, 0), limit(Resource::Disk, &self.disk, 0)];
        separate.map(|(index, device)| limit(Resource::Gpu(index), &device.pool, 0)).chain(others).flatten().collect()
    }

    /// Over all budgets.
    pub fn shortfall(&self) -> u64 {
        self.limits().iter().map(Limit::shortfall).fold(0, u64::saturating_add)
    }

    pub fn fits(&self) -> bool {
        self.shortfall() == 0
    }

    pub fn name(&self, resource: Resource) -> String {
        match resource {
            Resource::Gpu(index) => format!("GPU {index} ({})", self.devices[index].name),
            Resource::Unified => "unified memory".into(),
            Resource::Ram => "RAM".into(),
            Resource::Pinned => "pinned RAM".into(),
            Resource::Disk => "disk".into(),
        }
    }
}
