//! The engine on the scripted model. What goes over HTTP is tested in `tests/sdk`.

mod batching;
mod cache;
mod clients;
mod isolation;
mod non_finite;
mod speculation;
mod turns;

use crate::model::{Scripted, Shape};
use std::sync::Arc;
use strata_generate::{
    Chat, ChatFormat, Engine, Event, Listener, Message, Options, Outcome, Progress, Request, Role, Speculation,
};

const SHAPE: Shape = Shape {
    context: 32768,
    sequences: 1,
    pool: None,
    rows: 8,
    chunk: 512,
    state_bytes: 4096,
    conversation_bytes: 2 << 20,
    draft_accuracy: None,
    chunk_micros: 20_000,
    step_micros: 2000,
    is_simulated: true,
    nan_at: None,
    nan_drafts: false,
    file_fault: false,
    idle_fault: false,
};

fn chat_format(speculation: Speculation) -> Arc<ChatFormat> {
    let options = Options { speculation, seed: Some(7), max_tokens: Some(24), ..Options::default() };
    Arc::new(ChatFormat::new(&crate::script::text(), &options).unwrap())
}

fn engine(model: &mut Scripted, speculation: Speculation) -> Engine<'_> {
    Engine::new(model, chat_format(speculation))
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
    engine.chat_format().chat(Chat { messages, thinking: Some(false), ..Chat::default() }).unwrap()
}

fn say(engine: &mut Engine, turns: &[&str]) -> (String, Outcome) {
    run_for(engine, chat(engine, turns), u32::MAX)
}
