//! The chat at a keyboard, and its slash commands.

use super::attachment;
use super::conversation::{Conversation, Reply, user_message};
use super::editor::Editor;
use super::printer::{forget_interrupt, interrupt, note};
use crate::{Error, Result, images};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use strata_command::console::log;
use strata_command::paths::expand_home;
use strata_generate::{Engine, Message};
use strata_image::Image;

const HELP: &str = r#"  /new               Start another conversation
  /retry             Answer the last message again
  /undo              Take back the last message and its answer
  /file PATH         Add a text file to the next message
  /image PATH        Add an image to the next message
  /system [TEXT]     Set the system prompt, or remove it
  /reasoning EFFORT  Set how hard the model thinks: none, low, medium, high
  /exit              Leave; so does Ctrl-D

  Ctrl-C             Stop the answer, or clear the line
  Alt-Enter          Begin another line; so does Enter between """ and """
  Up, Ctrl-R         Bring back an earlier message, or search for one"#;

pub const NAMES: [&str; 9] = ["/exit", "/file", "/help", "/image", "/new", "/reasoning", "/retry", "/system", "/undo"];

pub fn chat(engine: &mut Engine, conversation: Conversation) -> Result<()> {
    let mut editor = Editor::new()?;
    strata_system::handle_interrupts(interrupt)
        .map_err(|error| Error::Fault(format!("cannot catch Ctrl-C: {error}")))?;
    note("Type a message, or /help.\n");
    let mut chat = Chat { engine, conversation, attached: String::new(), images: Vec::new() };
    while let Some(entry) = editor.read()? {
        forget_interrupt();
        let goes_on = match command(&entry) {
            Some((name, argument)) => chat.obey(name, argument)?,
            None => chat.send(unquoted(&entry))?,
        };
        if !goes_on {
            break;
        }
    }
    Ok(())
}

/// A slash and a word, with what follows. A path such as `/etc/hosts` or a pasted `// comment` begins a message.
pub fn command(entry: &str) -> Option<(&str, &str)> {
    let (name, argument) = entry.split_once(char::is_whitespace).unwrap_or((entry, ""));
    let word = name.strip_prefix('/')?;
    (word == "?" || word.bytes().all(|letter| letter.is_ascii_alphabetic())).then_some((name, argument.trim()))
}

/// Keeps the first line's indentation, which pasted code needs.
fn unquoted(entry: &str) -> &str {
    let inner = entry.trim().strip_prefix(r#"""""#).and_then(|rest| rest.strip_suffix(r#"""""#));
    let text = inner.unwrap_or(entry).trim_start_matches('\n').trim_end();
    if text.contains('\n') { text } else { text.trim_start() }
}

/// A terminal quotes the path of a file that is dropped on it.
fn typed_path(path: &str) -> PathBuf {
    expand_home(Path::new(path.trim_matches(['"', '\''])))
}

/// Its methods say whether the chat goes on.
struct Chat<'a, 'm> {
    engine: &'a mut Engine<'m>,
    conversation: Conversation,
    /// The files for the next message.
    attached: String,
    images: Vec<Arc<Image>>,
}

impl Chat<'_, '_> {
    fn send(&mut self, text: &str) -> Result<bool> {
        if text.is_empty() {
            return Ok(true);
        }
        let question = user_message(std::mem::take(&mut self.images), &(std::mem::take(&mut self.attached) + text));
        self.ask(question)
    }

    fn ask(&mut self, question: Message) -> Result<bool> {
        match self.conversation.ask(self.engine, question)? {
            Reply::Ended => {}
            Reply::NoReader => return Ok(false),
            Reply::Failed(failure) => {
                log(&format!("That message was dropped: {failure}\n/retry sends it again, and /new starts afresh."))
            }
        }
        Ok(true)
    }

    fn obey(&mut self, name: &str, argument: &str) -> Result<bool> {
        let conversation = &mut self.conversation;
        let remark = match (name.to_ascii_lowercase().as_str(), argument) {
            // The second name of each is Ollama's.
            ("/exit" | "/bye", "") => return Ok(false),
            ("/help" | "/?", "") => HELP.into(),
            ("/new" | "/clear", "") => {
                conversation.clear();
                self.attached.clear();
                self.images.clear();
                "This is a new conversation.".into()
            }
            ("/retry", "") => match conversation.take_back() {
                Some(question) => return self.ask(question),
                None => "There is no message yet.".into(),
            },
            ("/undo", "") => conversation.take_back().map_or("There is no message yet.", |_| "Taken back.").into(),
            ("/system", text) => {
                conversation.system = unquoted(text).into();
                if text.is_empty() { "There is no system prompt now." } else { "The system prompt is set." }.into()
            }
            ("/reasoning", effort) => effort.parse().map_or_else(std::convert::identity, |parsed| {
                conversation.effort = Some(parsed);
                format!("The reasoning effort is {effort}.")
            }),
            (name @ ("/file" | "/image"), "" | "-") => format!("Name a file after {name}."),
            ("/image", path) => {
                let (path, reader) = (typed_path(path), self.engine.chat_format().image_reader());
                match images::read_file(&path).and_then(|file| images::decode(reader, &[file])) {
                    Ok(image) => {
                        self.images.extend(image);
                        "It goes with the next message.".into()
                    }
                    Err(error) => error.to_string(),
                }
            }
            ("/file", path) => match attachment::read(&typed_path(path)) {
                Ok(text) => {
                    self.attached += &text;
                    "It goes with the next message.".into()
                }
                Err(error) => error.to_string(),
            },
            _ => "That is not a command; /help lists them. To send it as a message, put a space before it.".into(),
        };
        log(&remark);
        Ok(true)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_slash_and_a_word_is_a_command() {
        assert_eq!(command("/system  Be\nbrief. "), Some(("/system", "Be\nbrief.")));
        for message in ["/etc/hosts is what?", "// a comment", "/* another */", " /new", "new"] {
            assert_eq!(command(message), None, "{message}");
        }
    }

    #[test]
    fn quotes_go_and_indentation_stays() {
        assert_eq!(unquoted("\"\"\"\n  a\n  b\n\"\"\""), "  a\n  b");
        assert_eq!(unquoted("\"\"\"A docstring.\"\"\"\nx = 1\n"), "\"\"\"A docstring.\"\"\"\nx = 1");
        assert_eq!(unquoted(" /new "), "/new");
    }
}
