//! Answers in a terminal. The answer goes to standard output, and reasoning and figures to standard error.

use crate::{Error, Result};
use std::io::{BufRead, IsTerminal, Write, stderr, stdin, stdout};
use strata_command::console;
use strata_generate::{
    Chat, Engine, Error as Refusal, Event, Finish, Listener, Message, Outcome, Progress, Request, Role,
};

/// Answers one prompt. A model without a chat template continues it instead.
pub fn answer(engine: &mut Engine, prompt: &str) -> Result<()> {
    let request = request(engine, &[Message::new(Role::User, prompt)])?;
    reply(engine, request).map(drop)
}

/// Answers each line of standard input, as one conversation, until the input ends.
pub fn chat(engine: &mut Engine) -> Result<()> {
    let interactive = stdin().is_terminal();
    if interactive {
        note("Type a message. /new starts another conversation, and /exit leaves.\n");
    }
    let mut messages = Vec::new();
    loop {
        if interactive {
            note("\n> ");
        }
        let mut line = Vec::new();
        let read = stdin().lock().read_until(b'\n', &mut line);
        if read.map_err(|error| Error::Usage(format!("cannot read standard input: {error}")))? == 0 {
            return Ok(());
        }
        match String::from_utf8_lossy(&line).trim() {
            "" => {}
            "/exit" => return Ok(()),
            "/new" => messages.clear(),
            text => {
                messages.push(Message::new(Role::User, text));
                match request(engine, &messages) {
                    Err(Refusal::Overflow { tokens, context }) if interactive => {
                        messages.pop();
                        note(&format!(
                            "That makes {tokens} tokens, and the context holds {context}. /new starts afresh.\n"
                        ));
                    }
                    request => {
                        let Some(answer) = reply(engine, request?)? else { return Ok(()) };
                        messages.push(answer);
                    }
                }
            }
        }
    }
}

fn request(engine: &Engine, messages: &[Message]) -> Result<Request, Refusal> {
    let dialect = engine.dialect();
    let request = if dialect.has_template() {
        dialect.chat(Chat { messages: messages.into(), ..Chat::default() })?
    } else {
        let text: String = messages.iter().map(|message| message.content.as_str()).collect();
        dialect.completion(dialect.tokenizer().encode(&text))?
    };
    request.check(engine.context()).map(|()| request)
}

/// `None` if the reader of standard output has gone.
fn reply(engine: &mut Engine, request: Request) -> Result<Option<Message>> {
    let mut printer = Printer { message: Message::new(Role::Assistant, ""), has_reader: Ok(true) };
    let outcome = engine.run(request, &mut printer)?;
    printer.print("\n");
    note(&dim(&summary(&outcome)));
    Ok(printer.has_reader?.then_some(printer.message))
}

fn summary(outcome: &Outcome) -> String {
    let ending = if outcome.finish == Finish::Length { "; cut off at the limit" } else { "" };
    format!(
        "[{} prompt tokens in {:.2} s; {} generated at {:.1} tokens/s{ending}]\n",
        outcome.prompt_tokens,
        outcome.prompt_time.as_secs_f64(),
        outcome.generated_tokens,
        outcome.decode_speed(),
    )
}

fn note(text: &str) {
    let _ = stderr().write_all(text.as_bytes());
}

fn dim(text: &str) -> String {
    if stderr().is_terminal() { format!("\x1b[2m{text}\x1b[0m") } else { text.into() }
}

fn printable(text: &str) -> String {
    console::printable(&text.replace('\r', ""))
}

struct Printer {
    message: Message,
    /// What came of the last write.
    has_reader: Result<bool>,
}

impl Printer {
    fn print(&mut self, text: &str) {
        if self.message.content.is_empty() && !self.message.reasoning.is_empty() {
            note("\n\n");
        }
        if matches!(self.has_reader, Ok(true)) {
            self.has_reader = console::write(&if stdout().is_terminal() { printable(text) } else { text.into() });
        }
    }
}

impl Listener for Printer {
    fn event(&mut self, event: Event) {
        match event {
            Event::Reasoning(text) => {
                note(&dim(&printable(&text)));
                self.message.reasoning += &text;
            }
            Event::Text(text) => {
                self.print(&text);
                self.message.content += &text;
            }
            _ => {}
        }
    }

    fn proceed(&mut self, _: Progress) -> bool {
        matches!(self.has_reader, Ok(true))
    }
}
