//! Which grammar holds at each point of one answer.

use crate::grammar::Grammar;
use crate::output::{Named, Output};

#[derive(Clone, Default)]
pub(crate) struct Constraint {
    /// The one that holds now, or will once the reasoning is over.
    pub active: Option<Grammar>,
    /// For what follows a call's opening tag. Only if all tools are strict, or the choice of tools is narrowed.
    pub names: Option<Grammar>,
    /// For what follows each tool's name, if that is held to its schema.
    pub calls: Vec<Option<Grammar>>,
    /// The answer must be calls, and nothing else.
    pub demanded: bool,
    /// The tokens with which the answer must begin.
    pub forced: Vec<u32>,
}

impl Constraint {
    /// Whether the model may neither skip the answer nor begin it in its own way.
    pub fn shapes_the_start(&self) -> bool {
        self.demanded || self.active.is_some()
    }

    pub fn bytes(&self) -> usize {
        self.calls.iter().chain([&self.active, &self.names]).flatten().map(|grammar| grammar.bytes).sum()
    }

    /// Takes its cue from the parser, not from a token, so that a call whose opening was repaired is held too.
    pub fn follow(&mut self, output: &mut Output) {
        let named = output.take_named();
        if self.active.as_ref().is_some_and(|grammar| !grammar.is_part()) {
            return;
        }
        if let Some(Named { tool, is_json, rest }) = named {
            let rest = if is_json || rest.is_empty() { rest } else { format!("\n{}", rest.trim_start()) };
            self.active = self.calls.get(tool).and_then(|grammar| grammar.as_ref()?.after(&rest));
            if self.active.is_some() {
                output.constrain_call();
            }
        } else if let (None, Some(names), Some(blank)) = (&self.active, &self.names, output.after_opener()) {
            self.active = names.after(blank);
        }
    }
}
