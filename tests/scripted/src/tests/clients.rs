//! Several requests on one engine, in the model's simulated time.

use super::*;
use std::cell::Cell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::LazyLock;
use std::time::Duration;
use strata_generate::{Load, RequestId};

pub struct Client {
    pub text: String,
    pub outcome: Option<Outcome>,
    pub has_left: bool,
    pub submitted: Duration,
    /// When each piece of text came.
    pub times: Vec<Duration>,
    clock: Rc<Cell<Duration>>,
}

impl Client {
    pub fn first_token(&self) -> Duration {
        self.times[0] - self.submitted
    }

    pub fn longest_silence(&self) -> Duration {
        self.times.windows(2).map(|pair| pair[1] - pair[0]).max().unwrap()
    }
}

impl Listener for Client {
    fn event(&mut self, event: Event) {
        if let Event::Text(text) = event {
            self.text += &text;
            self.times.push(self.clock.get());
        }
    }

    fn proceed(&mut self, _: Progress) -> bool {
        !self.has_left
    }
}

pub struct Clients<'m> {
    pub engine: Engine<'m>,
    pub all: BTreeMap<RequestId, Client>,
    pub most_running: usize,
    clock: Rc<Cell<Duration>>,
}

impl<'m> Clients<'m> {
    pub fn new(model: &'m mut Scripted, speculation: Speculation) -> Self {
        Self { clock: model.elapsed.clone(), engine: engine(model, speculation), all: BTreeMap::new(), most_running: 0 }
    }

    pub fn now(&self) -> Duration {
        self.clock.get()
    }

    pub fn request(&self, question: &str, max_tokens: u32) -> Request {
        let mut request = chat(&self.engine, &[question]);
        request.max_tokens = Some(max_tokens);
        request
    }

    pub fn ask(&mut self, question: &str, max_tokens: u32) -> RequestId {
        self.submit(self.request(question, max_tokens))
    }

    pub fn submit(&mut self, request: Request) -> RequestId {
        let (id, submitted, clock) = (self.engine.submit(request).unwrap(), self.now(), self.clock.clone());
        let client =
            Client { text: String::new(), outcome: None, has_left: false, submitted, times: Vec::new(), clock };
        self.all.insert(id, client);
        id
    }

    pub fn leave(&mut self, id: RequestId) {
        self.all.get_mut(&id).unwrap().has_left = true;
    }

    pub fn step(&mut self) {
        for (id, outcome) in self.engine.step(&mut self.all).unwrap() {
            assert!(self.all.get_mut(&id).unwrap().outcome.replace(outcome).is_none());
        }
        self.most_running = self.most_running.max(self.engine.load().running);
    }

    pub fn run_until(&mut self, condition: impl Fn(&Self) -> bool) {
        for _ in 0..100_000 {
            if condition(self) {
                return;
            }
            self.step();
        }
        panic!("it never happened");
    }

    /// Runs every request to its end, after which nothing may be left in the engine.
    pub fn finish(&mut self) {
        self.run_until(|clients| clients.all.values().all(|client| client.outcome.is_some()));
        assert_eq!(self.engine.load(), Load::default());
    }

    pub fn outcome(&self, id: RequestId) -> &Outcome {
        self.all[&id].outcome.as_ref().unwrap()
    }

    /// The tokens that the model must have read if it read none twice and no guess: all but each answer's last.
    pub fn least_read(&self) -> u64 {
        let outcomes = self.all.keys().map(|&id| self.outcome(id));
        outcomes.map(|each| u64::from(each.prompt_tokens - each.cached_tokens + each.generated_tokens - 1)).sum()
    }
}

/// The answer of a model that has seen nothing else.
pub fn solo(shape: Shape, request: Request) -> String {
    static CHAT_FORMAT: LazyLock<Arc<ChatFormat>> = LazyLock::new(|| chat_format(Speculation::Off));
    let mut model = Scripted::new(Shape { sequences: 1, pool: None, conversation_bytes: 0, nan_at: None, ..shape });
    let mut engine = Engine::new(&mut model, CHAT_FORMAT.clone());
    run_for(&mut engine, request, u32::MAX).0
}
