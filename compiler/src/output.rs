//! What the compiler prints besides plain text: JSON and progress bars.

use crate::{Error, Result};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use strata_command::console;

pub fn print_json(value: &impl serde::Serialize) -> Result<()> {
    let json = serde_json::to_string_pretty(value).map_err(|error| Error::Fault(error.to_string()))?;
    console::write(&(json + "\n")).map(drop)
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
