//! From a verified plan to a session that is ready: the machine, the memory, the weights and the start-up checks.

use crate::driver::OpenDriver;
use crate::executor::Executor;
use crate::gpus::Gpus;
use crate::host::{CpuOptions, Processor};
use crate::memory::Memory;
use crate::offload::{self, Offload, Resources, Routing};
use crate::session::Session;
use crate::{Error, Result, check, cli, files, machine, weights};
use std::path::Path;
use std::sync::Arc;
use std::time::Instant;
use strata_command::console;
use strata_cpu::InstructionSet;
use strata_generate::{ChatFormat, Options, Speculation};
use strata_plan::{Plan, ProgramKind, Verified};

pub struct Start<'a> {
    pub plan: Arc<Verified<Plan>>,
    pub path: &'a Path,
    pub options: &'a cli::Machine,
    pub open_driver: OpenDriver,
    /// When the process began.
    pub started: Instant,
}

/// The time that each part of starting took.
struct Laps {
    last: Instant,
    parts: Vec<String>,
}

impl Laps {
    fn end(&mut self, part: &str) {
        let start = std::mem::replace(&mut self.last, Instant::now());
        self.parts.push(format!("{part} {:.2}", (self.last - start).as_secs_f64()));
    }
}

impl Start<'_> {
    pub fn cpu(&self) -> CpuOptions {
        CpuOptions {
            threads: self.options.threads.map_or_else(strata_system::physical_cores, usize::from),
            instructions: self.options.isa.unwrap_or_else(InstructionSet::best),
        }
    }

    /// Loaded, but not yet checked.
    pub fn executor(&self) -> Result<Executor> {
        self.load(&mut Laps { last: self.started, parts: Vec::new() })
    }

    pub fn session(&self) -> Result<Session> {
        let mut laps = Laps { last: self.started, parts: Vec::new() };
        let routing = self.routing()?;
        let mut executor = self.load(&mut laps)?;
        if !executor.gpus.cards.is_empty() && !self.options.skip_checks {
            check::known_answers(&mut executor, self.cpu())?;
            laps.end("known answers");
            check::rehearse(&mut executor)?;
            laps.end("rehearsal");
        }
        if !executor.offload.is_empty() {
            executor.offload.open(routing.as_ref(), self.options.experts.save_routing.clone())?;
            laps.end("slots");
        }
        let place = match executor.gpus.cards.as_slice() {
            [] => format!("the CPU ({} threads, {})", self.cpu().threads, self.cpu().instructions),
            cards => cards
                .iter()
                .map(|card| format!("GPU {} ({})", card.ordinal, card.info.name))
                .collect::<Vec<_>>()
                .join(" and "),
        };
        let (model, seconds) = (&self.plan.model, self.started.elapsed().as_secs_f64());
        let parts = laps.parts.join(", ");
        console::log(&format!(
            "{} is ready on {place}, with a context of {}, in {seconds:.2} s ({parts})",
            model.name, model.context
        ));
        Ok(Session::new(executor))
    }

    /// Builds the tokenizer and the chat template while the weights load.
    pub fn session_and_chat_format(&self, options: &Options) -> Result<(Session, Arc<ChatFormat>)> {
        let has_draft = self.plan.programs.iter().any(|program| program.kind == ProgramKind::Draft);
        if options.speculation == Speculation::Draft && !has_draft {
            let remedy = "build the plan with --draft FILE, or choose another --speculation";
            return Err(Error::Usage(format!(
                "--speculation draft needs a draft block, and this plan has none; {remedy}"
            )));
        }
        let text = &self.plan.text;
        let (session, chat_format) = std::thread::scope(|scope| {
            let chat_format = scope.spawn(|| ChatFormat::new(text, options));
            (self.session(), chat_format.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
        });
        let chat_format = chat_format.map_err(|error| match error {
            strata_generate::Error::Text(_) => Error::file(self.path, error),
            error => error.into(),
        })?;
        Ok((session?, Arc::new(chat_format.with_vision(self.plan.vision.as_ref()))))
    }

    fn routing(&self) -> Result<Option<Routing>> {
        let options = &self.options.experts;
        if options.save_routing.is_some() && self.plan.offloaded_experts().next().is_none() {
            let cause = "--save-routing needs a plan with expert slots, and this one has none";
            return Err(Error::Usage(format!("{cause}; leave it out, or build the plan with --expert-slots")));
        }
        options.routing.as_deref().map(|path| Routing::read(path, &self.plan)).transpose()
    }

    fn load(&self, laps: &mut Laps) -> Result<Executor> {
        let (plan, options, cpu) = (&self.plan, self.options, self.cpu());
        let files = files::open_weights(plan, self.path)?;
        laps.end("plan");
        let gpus = Gpus::open(plan, self.open_driver, &options.devices, options.deadline)?;
        machine::check_cpu(&plan.target, strata_system::cpu_level())?;
        machine::check_ram(plan, &gpus.cards)?;
        let commit = strata_system::available_commit_bytes();
        commit.and_then(|bytes| machine::commit_warning(plan, bytes)).iter().for_each(|warning| console::log(warning));
        let mut processor = Processor::for_host_steps(plan, cpu)?;
        laps.end("machine");
        weights::make_room(plan, &gpus, &files)?;
        let (loader, copiers) =
            (weights::Loader::new(plan, &gpus, cpu.threads)?, offload::copiers(plan, &gpus, cpu.threads)?);
        let memory = Memory::allocate(plan, &gpus, files)?;
        laps.end("memory");
        loader.load(plan, &gpus, &memory)?;
        laps.end("weights");
        let resources = &mut Resources { plan, gpus: &gpus, memory: &memory, processor: &mut processor };
        let offload = Offload::new(resources, copiers, &options.experts)?;
        let executor = Executor::new(plan.clone(), gpus, memory, processor, offload, options.step_by_step)?;
        laps.end("programs");
        Ok(executor)
    }
}
