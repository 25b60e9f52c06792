//! Answers in a terminal. The answer goes to standard output, and reasoning and figures to standard error.

mod attachment;
mod commands;
mod conversation;
mod editor;
mod printer;
mod wrap;

use crate::cli::Prompting;
use crate::{Error, Result};
use conversation::{Conversation, Reply, user_message};
use std::io::{BufRead, IsTerminal, stdin};
use std::sync::Arc;
use strata_command::console;
use strata_generate::Engine;
use strata_image::Image;

/// `--prompt` with its files. They are read before the model is loaded, so that a wrong name costs no wait.
pub fn question(prompt: &str, options: &Prompting) -> Result<String> {
    let files: Result<String> = options.file.iter().map(|path| attachment::read(path)).collect();
    Ok(files? + prompt)
}

/// Answers one question. A model without a chat template continues it instead.
pub fn answer(engine: &mut Engine, question: &str, images: Vec<Arc<Image>>, options: &Prompting) -> Result<()> {
    match Conversation::new(options).ask(engine, user_message(images, question))? {
        Reply::Failed(failure) => Err(failure),
        Reply::Ended | Reply::NoReader => Ok(()),
    }
}

/// Holds one conversation, until the input ends.
pub fn chat(engine: &mut Engine, options: &Prompting) -> Result<()> {
    let conversation = Conversation::new(options);
    if stdin().is_terminal() { commands::chat(engine, conversation) } else { answer_lines(engine, conversation) }
}

/// Each line is a message. One that fails is left out, and the first such decides the exit code.
fn answer_lines(engine: &mut Engine, mut conversation: Conversation) -> Result<()> {
    let mut first_failure = None;
    for (number, line) in (1..).zip(stdin().lock().split(b'\n')) {
        let line = line.map_err(unreadable)?;
        match encoding_rs::UTF_8.decode_with_bom_removal(&line).0.trim() {
            "" => {}
            "/exit" => break,
            "/new" => conversation.clear(),
            text => match conversation.ask(engine, user_message(Vec::new(), text))? {
                Reply::Ended => {}
                Reply::NoReader => break,
                Reply::Failed(failure) => {
                    console::log(&format!("Line {number} was dropped: {failure}"));
                    first_failure.get_or_insert(failure);
                }
            },
        }
    }
    first_failure.map_or(Ok(()), Err)
}

fn unreadable(error: impl std::fmt::Display) -> Error {
    Error::Usage(format!("cannot read standard input: {error}"))
}
