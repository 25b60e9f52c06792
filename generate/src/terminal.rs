//! Answers in a terminal. The answer goes to standard output, and reasoning and figures to standard error.

use crate::{Chat, Engine, Error, Event, Finish, Listener, Message, Outcome, Progress, Role};
use std::io::{BufRead, IsTerminal, Write, stderr, stdin, stdout};

/// Answers one prompt. A model without a chat template continues it instead.
pub fn answer(engine: &mut Engine, prompt: &str) -> Result<(), Error> {
    reply(engine, &[Message::new(Role::User, prompt)]).map(drop)
}

/// Answers each line of standard input, as one conversation, until the input ends.
pub fn chat(engine: &mut Engine) -> Result<(), Error> {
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
                match reply(engine, &messages) {
                    Ok(Some(answer)) => messages.push(answer),
                    Ok(None) => return Ok(()),
                    Err(Error::Overflow { tokens, context }) if interactive => {
                        messages.pop();
                        note(&format!(
                            "That makes {tokens} tokens, and the context holds {context}. /new starts afresh.\n"
                        ));
                    }
                    Err(error) => return Err(error),
                }
            }
        }
    }
}

/// `None` if standard output has been closed.
fn reply(engine: &mut Engine, messages: &[Message]) -> Result<Option<Message>, Error> {
    let dialect = engine.dialect();
    let request = if dialect.has_template() {
        dialect.chat(Chat { messages: messages.into(), ..Chat::default() })?
    } else {
        let text: String = messages.iter().map(|message| message.content.as_str()).collect();
        dialect.completion(dialect.tokenizer().encode(&text))?
    };
    let mut printer = Printer { message: Message::new(Role::Assistant, ""), open: true };
    let outcome = engine.run(request, &mut printer)?;
    printer.print("\n");
    note(&dim(&summary(&outcome)));
    Ok(printer.open.then_some(printer.message))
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

/// Control characters from a model must not drive the terminal.
fn printable(text: &str) -> String {
    text.replace(|letter: char| letter.is_control() && !matches!(letter, '\n' | '\t'), "")
}

struct Printer {
    message: Message,
    open: bool,
}

impl Printer {
    fn print(&mut self, text: &str) {
        if self.message.content.is_empty() && !self.message.reasoning.is_empty() {
            note("\n\n");
        }
        let mut out = stdout();
        let text = if out.is_terminal() { printable(text) } else { text.into() };
        self.open &= out.write_all(text.as_bytes()).and_then(|()| out.flush()).is_ok();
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
        self.open
    }
}
