//! Everything that the compiler prints or writes for its user.

use crate::staged::Staged;
use crate::{Error, Result};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use std::io::{self, Write};
use std::path::Path;

/// Writes a result to standard output. A reader that has gone away is no error.
pub fn print(text: &str) -> Result<()> {
    write_out(&printable(text))
}

pub fn print_json(value: &impl serde::Serialize) -> Result<()> {
    write_out(&serde_json::to_string_pretty(value).map_err(|error| Error::Fault(error.to_string()))?)
}

fn write_out(text: &str) -> Result<()> {
    match writeln!(io::stdout(), "{}", text.trim_end()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(Error::file("standard output", error)),
        _ => Ok(()),
    }
}

/// Writes a line to standard error, which has nowhere to report its own failure.
pub fn log(text: &str) {
    let _ = writeln!(io::stderr(), "{}", printable(text));
}

/// Names come from model files, and must not be able to steer the terminal.
fn printable(text: &str) -> String {
    text.replace(|c: char| c.is_control() && c != '\n' && c != '\t', "\u{fffd}")
}

/// The file appears whole or not at all, and whoever has the old one open keeps it.
pub fn write_by_rename(path: &Path, bytes: &[u8]) -> Result<()> {
    let file = Staged::new(path)?;
    file.write_at(0, bytes)?;
    file.publish()
}

/// Refuses an output that would replace one of the command's own inputs, or anything but a plain file.
pub fn check_output(output: &Path, inputs: &[&Path]) -> Result<()> {
    let Ok(existing) = output.canonicalize() else { return Ok(()) };
    let problem = if !existing.is_file() {
        "is not a plain file"
    } else if inputs.iter().any(|input| input.canonicalize().is_ok_and(|input| input == existing)) {
        "is also an input"
    } else if existing.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("gguf")) {
        "would replace a GGUF file"
    } else {
        return Ok(());
    };
    Err(Error::Usage(format!("the output {} {problem}; give another name", output.display())))
}

/// A bar that shows only on a terminal. `counts` is an indicatif template.
pub fn progress_bar(label: &'static str, counts: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(&format!("{{msg:<18}} [{{bar:30}}] {counts}, {{eta}} left"))
        .unwrap_or_else(|_| ProgressStyle::default_bar());
    ProgressBar::no_length()
        .with_style(style.progress_chars("=> "))
        .with_message(label)
        .with_finish(ProgressFinish::AndClear)
}

/// Rows of cells; the first is the heading.
pub struct Table {
    /// `l` or `r` for each column.
    pub alignment: String,
    pub rows: Vec<Vec<String>>,
}

impl Table {
    pub fn new(alignment: &str, heading: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { alignment: alignment.into(), rows: vec![heading.into_iter().map(Into::into).collect()] }
    }

    pub fn row(&mut self, cells: impl IntoIterator<Item = String>) {
        self.rows.push(cells.into_iter().collect());
    }
}

impl std::fmt::Display for Table {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        let width =
            |column| self.rows.iter().filter_map(|row| row.get(column)).map(|cell: &String| cell.chars().count()).max();
        let widths: Vec<usize> = (0..self.alignment.len()).map(|column| width(column).unwrap_or(0).min(200)).collect();
        for row in &self.rows {
            let cells = row.iter().zip(&widths).zip(self.alignment.chars());
            let line: String = cells
                .map(
                    |((cell, &width), side)| {
                        if side == 'r' { format!("  {cell:>width$}") } else { format!("  {cell:<width$}") }
                    },
                )
                .collect();
            writeln!(out, "{}", line.trim_end())?;
        }
        Ok(())
    }
}
