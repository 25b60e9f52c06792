//! Reads a message at a keyboard, with editing, pasting, completion and history.

use super::commands::{NAMES, command};
use super::printer::note;
use super::unreadable;
use crate::Result;
use rustyline::completion::{Completer, FilenameCompleter, Pair};
use rustyline::error::ReadlineError;
use rustyline::history::FileHistory;
use rustyline::validate::{ValidationContext, ValidationResult, Validator};
use rustyline::{
    Behavior, Cmd, CompletionType, ConditionalEventHandler, Config, Context, Event, EventContext, EventHandler, Helper,
    KeyCode, KeyEvent, Modifiers, RepeatCount,
};
use std::io::{ErrorKind, IsTerminal, stdout};
use std::path::PathBuf;

const HISTORY_ENTRIES: usize = 1000;

pub struct Editor {
    editor: rustyline::Editor<Syntax, FileHistory>,
    history: Option<PathBuf>,
}

impl Editor {
    pub fn new() -> Result<Self> {
        let config = Config::builder()
            // The prompt stays out of a file that collects the answers.
            .behavior(if stdout().is_terminal() { Behavior::Stdio } else { Behavior::PreferTerm })
            .completion_type(CompletionType::List)
            .history_ignore_space(true)
            .max_history_size(HISTORY_ENTRIES);
        let mut editor =
            config.and_then(|config| rustyline::Editor::with_config(config.build())).map_err(unreadable)?;
        editor.set_helper(Some(Syntax));
        editor.bind_sequence(KeyEvent(KeyCode::Enter, Modifiers::ALT), Cmd::Newline);
        for (key, letter) in [(KeyCode::Enter, '\n'), (KeyCode::Tab, '\t')] {
            editor.bind_sequence(KeyEvent(key, Modifiers::NONE), EventHandler::Conditional(Box::new(IfPasted(letter))));
        }
        // A chat does without a history that cannot be read or written.
        let folder = strata_system::cache_folder().filter(|folder| std::fs::create_dir_all(folder).is_ok());
        let history = folder.map(|folder| folder.join("chat-history"));
        history.iter().for_each(|path| _ = editor.load_history(path));
        Ok(Self { editor, history })
    }

    /// `None` once the input has ended.
    pub fn read(&mut self) -> Result<Option<String>> {
        loop {
            note("\n");
            match self.editor.readline("> ") {
                Ok(entry) => {
                    let _ = self.editor.add_history_entry(&entry);
                    self.history.iter().for_each(|path| _ = self.editor.append_history(path));
                    return Ok(Some(entry));
                }
                Err(ReadlineError::Eof) => return Ok(None),
                Err(ReadlineError::Interrupted) => note("Ctrl-D or /exit leaves.\n"),
                Err(ReadlineError::Io(error)) if error.kind() == ErrorKind::InvalidData => {
                    note("That was not UTF-8; see the terminal's settings.\n")
                }
                Err(error) => return Err(unreadable(error)),
            }
        }
    }
}

/// Makes a key that arrives inside a paste the letter that it stands for.
struct IfPasted(char);

impl ConditionalEventHandler for IfPasted {
    fn handle(&self, _: &Event, _: RepeatCount, _: bool, _: &EventContext) -> Option<Cmd> {
        // A bound `SelfInsert` would repeat the last insertion instead.
        strata_system::is_pasting().then(|| Cmd::Insert(1, self.0.into()))
    }
}

struct Syntax;

impl Validator for Syntax {
    fn validate(&self, context: &mut ValidationContext) -> rustyline::Result<ValidationResult> {
        let text = command(context.input()).map_or(context.input(), |(_, argument)| argument);
        let is_open = text.strip_prefix(r#"""""#).is_some_and(|rest| !rest.contains(r#"""""#));
        Ok(if is_open { ValidationResult::Incomplete } else { ValidationResult::Valid(None) })
    }
}

impl Completer for Syntax {
    type Candidate = Pair;

    fn complete(&self, line: &str, at: usize, _: &Context) -> rustyline::Result<(usize, Vec<Pair>)> {
        if let Some(path) = ["/file ", "/image "].iter().find_map(|name| line[..at].strip_prefix(name)) {
            // Inside an open quote, the completer takes spaces as they are and escapes nothing.
            let quoted = format!("\"{}", path.trim_start_matches('"'));
            let (start, paths) = FilenameCompleter::new().complete_path(&quoted, quoted.len())?;
            return Ok((at - (quoted.len() - start.max(1)), paths));
        }
        let names = NAMES.into_iter().filter(|name| at > 0 && name.starts_with(&line[..at]));
        Ok((0, names.map(|name| Pair { display: name.into(), replacement: name.into() }).collect()))
    }
}

impl rustyline::hint::Hinter for Syntax {
    type Hint = String;
}

impl rustyline::highlight::Highlighter for Syntax {}

impl Helper for Syntax {}
