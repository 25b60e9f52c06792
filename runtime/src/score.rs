//! `--score`: the logits along a given run of tokens.

use crate::error::{Error, Result};
use crate::npy;
use crate::session::Session;
use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use strata_generate::Model;
use strata_plan::{Plan, ProgramKind};

/// Everything that can be refused before the weights are loaded.
pub struct Job {
    tokens: Vec<u32>,
    step: usize,
    every: usize,
    output: Output,
}

impl Job {
    pub fn new(plan: &Plan, tokens: &Path, logits: &Path, step: Option<u32>, every: u32) -> Result<Self> {
        let chunk = plan.programs.iter().map(|program| program.capacity).max().unwrap_or(1);
        let step = step.unwrap_or(chunk).min(chunk) as usize;
        let tokens = read_tokens(plan, tokens)?;
        let mut output = Output::create(logits)?;
        output.write(&npy::matrix_header(tokens.len() / every as usize, plan.model.vocabulary as usize))?;
        Ok(Self { tokens, step, every: every as usize, output })
    }

    pub fn run(mut self, session: &mut Session) -> Result<()> {
        let capacities = session.capacities();
        let head_rows = session.executor.capacity(ProgramKind::Head).max(1) as usize;
        let vocabulary = capacities.vocabulary as usize;
        let mut logits = vec![0.0; head_rows * vocabulary];
        for tokens in self.tokens.chunks(self.step) {
            let rows = wanted_rows(session.position() as usize, tokens.len(), self.every);
            if self.step <= capacities.window as usize {
                session.window(tokens)?;
                for row in rows {
                    session.logits(row, &mut logits[..vocabulary])?;
                    self.output.write(bytemuck::cast_slice(&logits[..vocabulary]))?;
                }
                continue;
            }
            session.chunk(tokens)?;
            for rows in rows.chunks(head_rows) {
                session.head(rows[0], self.every as u32, rows.len() as u32)?;
                let logits = &mut logits[..rows.len() * vocabulary];
                session.executor.logits(0, logits)?;
                self.output.write(bytemuck::cast_slice(logits))?;
            }
        }
        session.settle()?;
        self.output.publish()
    }
}

/// Of `count` tokens from `position` on, those at positions `every - 1`, `2 * every - 1` and so on.
fn wanted_rows(position: usize, count: usize, every: usize) -> Vec<u32> {
    (every - 1 - position % every..count).step_by(every).map(|row| row as u32).collect()
}

fn read_tokens(plan: &Plan, path: &Path) -> Result<Vec<u32>> {
    let bytes = fs::read(path).map_err(|error| Error::file(path, format!("cannot read the tokens: {error}")))?;
    let values = npy::integers(&bytes).map_err(|cause| Error::file(path, cause))?;
    let (count, vocabulary, context) = (values.len(), plan.model.vocabulary, plan.model.context);
    if count > context as usize {
        return Err(Error::Machine(format!(
            "{} holds {count} tokens and the plan's context is {context}; build a plan with `--ctx {count}`",
            path.display()
        )));
    }
    let token = |(position, value): (usize, i64)| {
        u32::try_from(value).ok().filter(|&token| token < vocabulary).ok_or_else(|| {
            Error::file(
                path,
                format!("the token at position {position} is {value}, outside the vocabulary of {vocabulary}"),
            )
        })
    };
    values.into_iter().enumerate().map(token).collect()
}

/// A file that appears whole or not at all.
struct Output {
    path: PathBuf,
    /// Absent for a device or a pipe, which a rename would replace.
    partial: Option<PathBuf>,
    file: File,
}

impl Output {
    fn create(path: &Path) -> Result<Self> {
        let special = fs::symlink_metadata(path).is_ok_and(|metadata| !metadata.is_file());
        let partial = (!special).then(|| path.with_added_extension(format!("{}.partial", std::process::id())));
        let file = File::create(partial.as_deref().unwrap_or(path)).map_err(|error| unwritable(path, error))?;
        Ok(Self { path: path.to_owned(), partial, file })
    }

    fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.file.write_all(bytes).map_err(|error| unwritable(&self.path, error))
    }

    fn publish(self) -> Result<()> {
        self.partial
            .iter()
            .try_for_each(|partial| fs::rename(partial, &self.path))
            .map_err(|e| unwritable(&self.path, e))
    }
}

impl Drop for Output {
    fn drop(&mut self) {
        if let Some(partial) = &self.partial {
            // It is gone already if it was published.
            let _ = fs::remove_file(partial);
        }
    }
}

fn unwritable(path: &Path, error: std::io::Error) -> Error {
    Error::file(path, format!("cannot write the logits: {error}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_same_positions_are_wanted_however_the_tokens_are_cut() {
        for (step, every) in [(1, 1), (7, 16), (16, 7), (40, 3), (5, 41)] {
            let rows = |start: usize| {
                wanted_rows(start, step.min(40 - start), every).into_iter().map(move |r| start + r as usize)
            };
            let positions: Vec<_> = (0..40).step_by(step).flat_map(rows).collect();
            assert_eq!(positions, (1..=40 / every).map(|n| n * every - 1).collect::<Vec<_>>());
        }
    }

    #[test]
    fn output_appears_only_when_published() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("out.npy");
        drop(Output::create(&path).unwrap());
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
        let mut output = Output::create(&path).unwrap();
        output.write(b"rows").unwrap();
        assert!(!path.exists());
        output.publish().unwrap();
        assert_eq!(fs::read(&path).unwrap(), b"rows");
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
    }
}
