//! The scheduler. A request waits, has its prompt read, and is answered; each step advances one prompt or several answers.

mod decode;
mod prefill;
mod turns;

use crate::cache::{Cache, Ending};
use crate::speculation::Speculator;
use crate::{
    Capacities, ChatFormat, Drafter, Error, Fault, Finish, Gauges, Idle, Listener, Model, Outcome, Progress, Request,
};
use decode::Decoding;
use prefill::{Reading, Waiting};
use std::sync::Arc;
use turns::Turns;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct RequestId(u64);

/// The listener of each open request.
pub trait Listeners {
    fn of(&mut self, id: RequestId) -> &mut dyn Listener;
}

impl<L: Listener> Listeners for std::collections::BTreeMap<RequestId, L> {
    fn of(&mut self, id: RequestId) -> &mut dyn Listener {
        self.get_mut(&id).expect("every open request has a listener")
    }
}

struct Only<'a>(&'a mut dyn Listener);

impl Listeners for Only<'_> {
    fn of(&mut self, _: RequestId) -> &mut dyn Listener {
        self.0
    }
}

/// How full the engine is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Load {
    pub waiting: usize,
    /// Admitted, and not yet ended.
    pub running: usize,
    /// Those of the running that are swapped out, until their next turn.
    pub paused: usize,
    /// The positions of the KV pool that the others have.
    pub pool_used: u32,
}

/// After a [`Fault`] it must not be used again.
pub struct Engine<'m> {
    model: &'m mut dyn Model,
    capacities: Capacities,
    chat_format: Arc<ChatFormat>,
    cache: Cache,
    speculator: Speculator,
    turns: Turns,
    /// By their deadlines.
    waiting: Vec<Waiting>,
    reading: Vec<Reading>,
    decoding: Vec<Decoding>,
    ended: Vec<(RequestId, Outcome)>,
    submitted: u64,
}

impl<'m> Engine<'m> {
    pub fn new(model: &'m mut dyn Model, chat_format: Arc<ChatFormat>) -> Self {
        let capacities = model.capacities();
        Self {
            cache: Cache::new(model),
            speculator: Speculator::new(chat_format.options.speculation, capacities),
            model,
            capacities,
            chat_format,
            turns: Turns::default(),
            waiting: Vec::new(),
            reading: Vec::new(),
            decoding: Vec::new(),
            ended: Vec::new(),
            submitted: 0,
        }
    }

    /// Adds a source of guesses, which competes with the others on its measured acceptance. Each answer makes its own.
    pub fn add_drafter(&mut self, make: impl Fn() -> Box<dyn Drafter> + 'static) {
        self.speculator.add(make);
    }

    pub fn chat_format(&self) -> &Arc<ChatFormat> {
        &self.chat_format
    }

    pub fn context(&self) -> u32 {
        self.capacities.context
    }

    pub fn gauges(&mut self) -> Gauges {
        self.model.gauges()
    }

    pub fn load(&self) -> Load {
        Load {
            waiting: self.waiting.len(),
            running: self.reading.len() + self.decoding.len(),
            paused: self.cache.paused(),
            pool_used: self.cache.pool_used(),
        }
    }

    /// Opens a request, which stays open until a [step](Self::step) returns its outcome.
    pub fn submit(&mut self, request: Request) -> Result<RequestId, Error> {
        request.check(self.context())?;
        self.submitted += 1;
        let id = RequestId(self.submitted);
        let uncached = request.prompt.len() - self.cache.cached(&request.prompt);
        let deadline = self.turns.deadline(uncached);
        let follows = self.find_leader(&request.prompt, request.prompt.len() - uncached);
        let index = self.waiting.partition_point(|other| other.deadline <= deadline);
        self.waiting.insert(index, Waiting { id, request, deadline, uncached, follows });
        Ok(id)
    }

    /// Ends the requests whose listeners have left, or else runs the model once. Returns the requests that have ended.
    pub fn step(&mut self, listeners: &mut dyn Listeners) -> Result<Vec<(RequestId, Outcome)>, Fault> {
        self.end_cancelled(listeners)?;
        if self.ended.is_empty() {
            let batch = self.next_batch();
            if batch.is_empty() {
                self.turns.forgive();
            }
            // Memory that comes free goes to an answer that is waiting for it, before any newcomer.
            let may_admit = self.decoding.iter().all(|job| job.granted > 0);
            match self.next_prompt(!batch.is_empty(), may_admit, listeners)? {
                Some(index) => self.read(index, listeners)?,
                None if !batch.is_empty() => self.decode(&batch, listeners)?,
                None => assert_eq!(self.load(), Load::default(), "admission always lets some request go on"),
            }
        }
        Ok(std::mem::take(&mut self.ended))
    }

    /// For when no request is open or about to be.
    pub fn idle(&mut self, idle: Idle) -> Result<(), Fault> {
        self.model.idle(idle)
    }

    /// Runs one request to its end, while no other is open.
    pub fn run(&mut self, request: Request, listener: &mut dyn Listener) -> Result<Outcome, Error> {
        self.submit(request)?;
        loop {
            if let Some((_, outcome)) = self.step(&mut Only(listener))?.pop() {
                return Ok(outcome);
            }
        }
    }

    fn end_cancelled(&mut self, listeners: &mut dyn Listeners) -> Result<(), Fault> {
        let mut has_left = |id, position, generated| !listeners.of(id).proceed(Progress { position, generated });
        let gone = self.waiting.extract_if(.., |job| has_left(job.id, 0, 0));
        self.ended.extend(gone.map(|job| (job.id, Outcome::cancelled(&job.request))));
        let gone: Vec<_> =
            self.reading.extract_if(.., |job| has_left(job.id, self.cache.position(job.id), 0)).collect();
        for job in gone {
            self.cache.end(self.model, job.id, Ending::Unknown)?;
            self.ended.push((job.id, Outcome { prompt_time: self.model.now() - job.started, ..job.outcome }));
        }
        for job in &mut self.decoding {
            job.finish =
                has_left(job.id, self.cache.position(job.id), job.answer.generated).then_some(Finish::Cancelled);
        }
        self.end_answers()
    }
}
