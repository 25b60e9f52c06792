//! Steps with every handle and address looked up, so that issuing one is a single driver call.

use crate::driver::{Event, Graph, LaunchConfig};
use crate::gpu_stream::GpuStream;
use crate::gpus::Gpus;
use crate::memory::{Memory, Region};
use crate::{Error, Result};
use bytemuck::Zeroable;
use strata_plan::abi::{Control, KernelParameters};
use strata_plan::{Access, Action, Count, Extent, Launch, Plan, Program, ProgramKind, Queue, Step};

/// The first driver whose graphs can hold a dependent launch. On an older one, kernels just run one after another.
const DEPENDENT_LAUNCH_DRIVER: u32 = 12030;

pub enum Command {
    /// A step that the executor runs itself, or a hand-off from the host, which the order of issue gives.
    Nothing,
    Launch {
        gpu_stream: GpuStream,
        config: LaunchConfig,
        grid: [Count; 3],
        parameters: Box<KernelParameters>,
    },
    Copy {
        gpu_stream: GpuStream,
        from: Region,
        to: Region,
        extent: Extent,
    },
    HostCopy {
        from: Region,
        to: Region,
        extent: Extent,
    },
    Record {
        gpu_stream: GpuStream,
        event: Event,
    },
    Wait {
        gpu_stream: GpuStream,
        event: Event,
    },
    /// The host waits for all that the signalling stream has been given.
    Finish {
        gpu_stream: GpuStream,
    },
}

pub fn prepare(plan: &Plan, program: &Program, gpus: &Gpus, memory: &Memory) -> Result<Vec<Command>> {
    let region = |access: &Access| {
        let buffer = memory.buffer(access.buffer);
        buffer.part(access.offset, buffer.bytes() - access.offset)
    };
    let command = |index: usize, step: &Step| {
        let gpu_stream = match step.queue {
            Queue::Gpu { device, stream } => Some(gpus.gpu_stream(device, stream).clone()),
            Queue::Host => None,
        };
        Some(match (&step.action, gpu_stream, step.accesses.as_slice()) {
            (Action::Launch(launch), Some(gpu_stream), accesses) => {
                let mut parameters = Box::new(KernelParameters::zeroed());
                parameters.fault = memory.buffer(plan.ports.fault).device_address()?;
                (parameters.step, parameters.argument_count) = (index as u32, accesses.len() as u32);
                if program.kind == ProgramKind::Peer {
                    parameters.step |= super::blame::PEER_STEP;
                }
                parameters.scalars = launch.scalars;
                for (argument, access) in accesses.iter().enumerate() {
                    let (mut access, mut reach) = (*access, region(access));
                    // A kernel gets only the experts that are pinned, and is never ordered to pull another.
                    if reach.device_address().is_none() && plan.offloaded_experts().any(|each| each == access.buffer) {
                        let pinned = reach.pinned_bytes();
                        access.extent = Extent::fixed(pinned.min(access.extent.fixed));
                        reach = if pinned > 0 { reach.part(0, pinned) } else { region(&accesses[0]) };
                    }
                    *parameters.addresses.get_mut(argument)? = reach.device_address()?;
                    parameters.bounds[argument] = (&access).into();
                }
                let kernel = &plan.kernels[launch.kernel as usize];
                let config = LaunchConfig {
                    function: gpus.function(&gpu_stream, launch.kernel),
                    grid: [0; 3],
                    threads: kernel.threads,
                    dynamic_shared_bytes: kernel.dynamic_shared_bytes,
                    dependent: gpus.driver_version >= DEPENDENT_LAUNCH_DRIVER && is_dependent(program, index, launch),
                };
                Command::Launch { gpu_stream, config, grid: launch.grid, parameters }
            }
            (Action::Copy, Some(gpu_stream), [from, to]) => {
                region(from).transfer_to(region(to))?;
                Command::Copy { gpu_stream, from: region(from), to: region(to), extent: from.extent }
            }
            (Action::Copy, None, [from, to]) => {
                Command::HostCopy { from: region(from), to: region(to), extent: from.extent }
            }
            (Action::Signal { event }, Some(gpu_stream), _) => {
                Command::Record { gpu_stream, event: gpus.event(*event)?.0 }
            }
            (Action::Wait { event }, gpu_stream, _) => match (gpus.event(*event), gpu_stream) {
                (Some(&(event, _)), Some(gpu_stream)) => Command::Wait { gpu_stream, event },
                (Some((_, gpu_stream)), None) => Command::Finish { gpu_stream: gpu_stream.clone() },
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
fn is_dependent(program: &Program, index: usize, launch: &Launch) -> bool {
    let follows =
        |before: &Step| before.queue == program.steps[index].queue && matches!(before.action, Action::Launch(_));
    launch.dependent && program.steps[..index].last().is_some_and(follows)
}

pub fn launch_graph(gpu_stream: &GpuStream, graph: Graph) -> Result<()> {
    // SAFETY: graphs hold only steps of a verified plan, and a run is readied only if it lies within the plan's limits.
    Ok(unsafe { gpu_stream.enter()?.launch_graph(gpu_stream.stream, graph) }?)
}

impl Command {
    /// A copy of a cache leaves out the entries before cache index `base`, which are other sequences', and the run's own,
    /// which are yet to be written.
    pub fn issue(&self, memory: &Memory, control: Control, base: u32, overlap: bool) -> Result<()> {
        match self {
            Self::Nothing => {}
            Self::Launch { gpu_stream, config, grid, parameters } => {
                let grid = grid.map(|count| count.at(control.tokens) as u32);
                let config = LaunchConfig { grid, dependent: config.dependent && overlap, ..*config };
                // SAFETY: the verifier found the step's accesses within their buffers, and ordered against all others.
                unsafe { gpu_stream.enter()?.launch(gpu_stream.stream, &config, parameters) }?;
            }
            Self::Copy { gpu_stream, from, to, extent } => {
                let skipped = u64::from(base / extent.span) * u64::from(extent.per_span);
                let bytes = extent.at(control.start, if extent.per_span > 0 { 0 } else { control.tokens }) - skipped;
                if bytes == 0 {
                    return Ok(());
                }
                let transfer = from.part(skipped, bytes).transfer_to(to.part(skipped, bytes));
                let transfer = transfer.expect("it was found when the step was prepared");
                // The driver may wait for the stream before it copies pageable memory, and would ignore the deadline.
                if from.device_address().is_none() {
                    gpu_stream.finish()?;
                }
                // SAFETY: as for a launch.
                unsafe { gpu_stream.enter()?.copy(gpu_stream.stream, transfer, bytes) }?;
            }
            Self::HostCopy { from, to, extent } => {
                let bytes = extent.at(control.start, control.tokens);
                memory.copy([(from.part(0, bytes), to.part(0, bytes))])?;
            }
            Self::Record { gpu_stream, event } => gpu_stream.enter()?.record(gpu_stream.stream, *event)?,
            Self::Wait { gpu_stream, event } => gpu_stream.enter()?.wait(gpu_stream.stream, *event)?,
            Self::Finish { gpu_stream } => gpu_stream.finish()?,
        }
        Ok(())
    }
}
