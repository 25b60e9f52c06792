//! Shows an answer as it comes, and stops it when asked to.

use super::wrap::Wrapper;
use crate::Result;
use ::console::Term;
use std::io::{IsTerminal, Write, stderr};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};
use strata_command::console;
use strata_command::units::grouped;
use strata_generate::{Event, Finish, Listener, Message, Outcome, Progress, Role};

/// A prompt that is read sooner shows no progress.
const PATIENCE: Duration = Duration::from_millis(500);

static INTERRUPTED: AtomicBool = AtomicBool::new(false);

/// Stops the answer that is being printed, from any thread.
pub fn interrupt() {
    INTERRUPTED.store(true, Ordering::Relaxed);
}

pub fn forget_interrupt() {
    INTERRUPTED.store(false, Ordering::Relaxed);
}

pub fn note(text: &str) {
    let _ = stderr().write_all(text.as_bytes());
}

/// Plain where the terminal cannot dim. The crate also asks a Windows console to obey escape sequences.
fn note_dimly(text: &str) {
    note(&::console::style(printable(text)).for_stderr().dim().to_string());
}

fn printable(text: &str) -> String {
    console::printable(&text.replace('\r', ""))
}

/// Unchanged for a file. A terminal gets each word once the space or line break after it has come.
fn fit(stream: &Term, wrapper: &mut Wrapper, text: &str) -> String {
    if stream.is_term() { wrapper.push(&printable(text), stream.size().1.into()) } else { text.into() }
}

pub struct Printer {
    message: Message,
    thought: Wrapper,
    said: Wrapper,
    /// What came of the last write.
    has_reader: Result<bool>,
    prompt_tokens: usize,
    started: Instant,
    /// Of the line of progress, or 0 if none is shown.
    progress_width: usize,
}

impl Printer {
    pub fn new(prompt_tokens: usize) -> Self {
        Self {
            message: Message::new(Role::Assistant, ""),
            thought: Wrapper::default(),
            said: Wrapper::default(),
            has_reader: Ok(true),
            prompt_tokens,
            started: Instant::now(),
            progress_width: 0,
        }
    }

    /// The answer, or `None` if the reader of standard output has gone.
    pub fn finish(mut self, outcome: &Outcome) -> Result<Option<Message>> {
        self.erase_progress();
        self.print("\n");
        note_dimly(&summary(outcome));
        note("\n");
        Ok(self.has_reader?.then_some(self.message))
    }

    fn print(&mut self, text: &str) {
        if self.message.content.is_empty() && !self.message.reasoning.is_empty() {
            self.think("\n\n");
        }
        if matches!(self.has_reader, Ok(true)) {
            self.has_reader = console::write(&fit(&Term::stdout(), &mut self.said, text));
        }
    }

    fn think(&mut self, text: &str) {
        note_dimly(&fit(&Term::stderr(), &mut self.thought, text));
    }

    fn show_progress(&mut self, position: u32) {
        let line = format!("Read {} of {} tokens", grouped(position), grouped(self.prompt_tokens as u64));
        note_dimly(&line);
        note("\r");
        self.progress_width = line.len();
    }

    fn erase_progress(&mut self) {
        if self.progress_width > 0 {
            // Two more for the `^C` that a terminal may have echoed.
            note(&format!("\r{}\r", " ".repeat(std::mem::take(&mut self.progress_width) + 2)));
        }
    }
}

impl Listener for Printer {
    fn event(&mut self, event: Event) {
        self.erase_progress();
        match event {
            Event::Reasoning(text) => {
                self.think(&text);
                self.message.reasoning += &text;
            }
            Event::Text(text) => {
                self.print(&text);
                self.message.content += &text;
            }
            _ => {}
        }
    }

    fn proceed(&mut self, progress: Progress) -> bool {
        if progress.generated == 0 && self.started.elapsed() > PATIENCE && stderr().is_terminal() {
            self.show_progress(progress.position);
        }
        matches!(self.has_reader, Ok(true)) && !INTERRUPTED.load(Ordering::Relaxed)
    }
}

fn summary(outcome: &Outcome) -> String {
    let ending = match outcome.finish {
        Finish::Length | Finish::ContextFull => "; cut off at the limit",
        Finish::Repetition { .. } => "; cut off, since it kept repeating itself",
        Finish::Cancelled => "; stopped",
        _ => "",
    };
    format!(
        "[{} prompt tokens in {:.2} s; {} generated at {:.1} tokens/s{ending}]",
        outcome.prompt_tokens,
        outcome.prompt_time.as_secs_f64(),
        outcome.generated_tokens,
        outcome.decode_speed(),
    )
}
