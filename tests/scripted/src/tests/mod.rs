//! The engine on the scripted model. What goes over HTTP is tested in `tests/sdk`.

mod cache;
mod speculation;

use crate::model::{Scripted, Shape};
use std::sync::Arc;
use strata_generate::{
    Chat, Dialect, Engine, Event, Listener, Message, Options, Outcome, Progress, Request, Role, Speculation,
};

const SHAPE: Shape = Shape {
    context: 32768,
    chunk: 512,
    state_bytes: 4096,
    conversation_bytes: 2 << 20,
    draft_accuracy: None,
    chunk_micros: 0,
    window_micros: 0,
};

fn engine(model: &mut Scripted, speculation: Speculation) -> Engine<'_> {
    let options = Options { speculation, seed: Some(7), max_tokens: Some(24), ..Options::default() };
    Engine::new(model, Arc::new(Dialect::new(&crate::script::text(), &options).unwrap()))
}

struct Collector {
    text: String,
    /// The runs of the model after which the client leaves.
    patience: u32,
}

impl Listener for Collector {
    fn event(&mut self, event: Event) {
        if let Event::Text(text) = event {
            self.text += &text;
        }
    }

    fn proceed(&mut self, _: Progress) -> bool {
        self.patience.checked_sub(1).inspect(|&left| self.patience = left).is_some()
    }
}

fn run_for(engine: &mut Engine, request: Request, patience: u32) -> (String, Outcome) {
    let mut collector = Collector { text: String::new(), patience };
    let outcome = engine.run(request, &mut collector).unwrap();
    (collector.text, outcome)
}

/// The turns alternate, starting with the user's.
fn chat(engine: &Engine, turns: &[&str]) -> Request {
    let roles = [Role::User, Role::Assistant].into_iter().cycle();
    let messages = roles.zip(turns).map(|(role, &text)| Message::new(role, text)).collect();
    engine.dialect().chat(Chat { messages, thinking: Some(false), ..Chat::default() }).unwrap()
}

fn say(engine: &mut Engine, turns: &[&str]) -> (String, Outcome) {
    run_for(engine, chat(engine, turns), u32::MAX)
}
