//! Steps with every handle and address looked up, so that issuing one is a single driver call.

use crate::driver::{Event, Graph, LaunchConfig, Transfer};
use crate::gpus::{Gpus, Lane};
use crate::memory::{Memory, Region};
use crate::{Error, Result};
use bytemuck::Zeroable;
use strata_plan::abi::{Control, KernelParameters};
use strata_plan::{Access, Action, Count, Extent, Launch, Plan, Program, ProgramKind, Queue, Step};

/// The first driver whose graphs can hold an early launch. On an older one, kernels just run one after another.
const EARLY_LAUNCH_DRIVER: u32 = 12030;

pub enum Command {
    /// A step that the executor runs itself, or a hand-off from the host, which the order of issue gives.
    Nothing,
    Launch {
        lane: Lane,
        config: LaunchConfig,
        grid: [Count; 3],
        parameters: Box<KernelParameters>,
    },
    Copy {
        lane: Lane,
        transfer: Transfer,
        extent: Extent,
    },
    HostCopy {
        from: Region,
        to: Region,
        extent: Extent,
    },
    Record {
        lane: Lane,
        event: Event,
    },
    Wait {
        lane: Lane,
        event: Event,
    },
    /// The host waits for all that the signalling lane has been given.
    Finish {
        lane: Lane,
    },
}

pub fn prepare(plan: &Plan, program: &Program, gpus: &Gpus, memory: &Memory) -> Result<Vec<Command>> {
    let region = |access: &Access| {
        let buffer = memory.buffer(access.buffer);
        buffer.part(access.offset, buffer.bytes - access.offset)
    };
    let command = |index: usize, step: &Step| {
        let lane = match step.queue {
            Queue::Gpu { device, stream } => Some(gpus.lane(device, stream).clone()),
            Queue::Host => None,
        };
        Some(match (&step.action, lane, step.accesses.as_slice()) {
            (Action::Launch(launch), Some(lane), accesses) => {
                let mut parameters = Box::new(KernelParameters::zeroed());
                parameters.fault = memory.buffer(plan.ports.fault).device_address()?;
                (parameters.step, parameters.argument_count) = (index as u32, accesses.len() as u32);
                if program.kind == ProgramKind::Peer {
                    parameters.step |= super::blame::PEER_STEP;
                }
                parameters.scalars = launch.scalars;
                for (argument, access) in accesses.iter().enumerate() {
                    *parameters.addresses.get_mut(argument)? = region(access).device_address()?;
                    parameters.bounds[argument] = access.into();
                }
                let kernel = &plan.kernels[launch.kernel as usize];
                let config = LaunchConfig {
                    function: gpus.function(&lane, launch.kernel),
                    grid: [0; 3],
                    threads: kernel.threads,
                    dynamic_shared_bytes: kernel.dynamic_shared_bytes,
                    early: gpus.driver_version >= EARLY_LAUNCH_DRIVER && starts_early(program, index, launch),
                };
                Command::Launch { lane, config, grid: launch.grid, parameters }
            }
            (Action::Copy, Some(lane), [from, to]) => {
                Command::Copy { lane, transfer: region(from).transfer_to(region(to))?, extent: from.extent }
            }
            (Action::Copy, None, [from, to]) => {
                Command::HostCopy { from: region(from), to: region(to), extent: from.extent }
            }
            (Action::Signal { event }, Some(lane), _) => Command::Record { lane, event: gpus.event(*event)?.0 },
            (Action::Wait { event }, lane, _) => match (gpus.event(*event), lane) {
                (Some(&(event, _)), Some(lane)) => Command::Wait { lane, event },
                (Some((_, lane)), None) => Command::Finish { lane: lane.clone() },
                (None, _) => Command::Nothing,
            },
            (Action::Host | Action::Signal { .. }, None, _) | (Action::Experts(_), ..) => Command::Nothing,
            _ => return None,
        })
    };
    let prepared = program.steps.iter().enumerate().map(|(index, step)| {
        command(index, step).ok_or_else(|| {
            let step = super::blame::describe_step(plan, program, index);
            Error::Fault(format!("{step} passed the verifier, but its queue cannot carry it out; please report this"))
        })
    });
    prepared.collect()
}

/// Only a kernel can let the next one in early, and only within one graph.
fn starts_early(program: &Program, index: usize, launch: &Launch) -> bool {
    let follows =
        |before: &Step| before.queue == program.steps[index].queue && matches!(before.action, Action::Launch(_));
    launch.early && program.steps[..index].last().is_some_and(follows)
}

pub fn launch_graph(lane: &Lane, graph: Graph) -> Result<()> {
    // SAFETY: graphs hold only steps of a verified plan, and a run is readied only if it lies within the plan's limits.
    Ok(unsafe { lane.enter()?.launch_graph(lane.stream, graph) }?)
}

impl Command {
    pub fn issue(&self, memory: &Memory, control: Control, overlap: bool) -> Result<()> {
        match self {
            Self::Nothing => {}
            Self::Launch { lane, config, grid, parameters } => {
                let grid = grid.map(|count| count.at(control.tokens) as u32);
                let config = LaunchConfig { grid, early: config.early && overlap, ..*config };
                // SAFETY: the verifier found the step's accesses within their buffers, and ordered against all others.
                unsafe { lane.enter()?.launch(lane.stream, &config, parameters) }?;
            }
            Self::Copy { lane, transfer, extent } => {
                // SAFETY: as for a launch.
                unsafe { lane.enter()?.copy(lane.stream, *transfer, extent.at(control.position, control.tokens)) }?;
            }
            Self::HostCopy { from, to, extent } => {
                let bytes = extent.at(control.position, control.tokens);
                memory.copy([(from.part(0, bytes), to.part(0, bytes))])?;
            }
            Self::Record { lane, event } => lane.enter()?.record(lane.stream, *event)?,
            Self::Wait { lane, event } => lane.enter()?.wait(lane.stream, *event)?,
            Self::Finish { lane } => lane.finish()?,
        }
        Ok(())
    }
}
