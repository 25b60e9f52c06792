//! `--score`: the logits along a given run of tokens.

use crate::session::Session;
use crate::{Error, Result, images, npy};
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use strata_command::staged::Staged;
use strata_generate::Model;
use strata_image::{Image, ImageReader, Tile};
use strata_plan::{Plan, ProgramKind};

/// Everything that can be refused before the weights are loaded.
pub struct Job {
    tokens: Vec<u32>,
    images: Vec<Arc<Image>>,
    step: usize,
    every: usize,
    output: Staged,
}

impl Job {
    pub fn new(
        plan: &Plan,
        tokens: &Path,
        images: &[PathBuf],
        logits: &Path,
        step: Option<u32>,
        every: u32,
    ) -> Result<Self> {
        let readers = plan.programs.iter().filter(|program| program.kind != ProgramKind::Encode);
        let chunk = readers.map(|program| program.capacity).max().unwrap_or(1);
        let step = step.unwrap_or(chunk).min(chunk) as usize;
        let mut tokens = read_tokens(plan, tokens)?;
        let images = place_images(plan, images, &mut tokens)?;
        let mut output = Staged::new(logits)?;
        output.append(&npy::matrix_header(tokens.len() / every as usize, plan.model.vocabulary as usize))?;
        Ok(Self { tokens, images, step, every: every as usize, output })
    }

    pub fn run(mut self, session: &mut Session) -> Result<()> {
        session.set_images(&self.images);
        let capacities = session.capacities();
        let head_rows = session.executor.capacity(ProgramKind::Head).max(1) as usize;
        let vocabulary = capacities.vocabulary as usize;
        let mut logits = vec![0.0; head_rows * vocabulary];
        for tokens in self.tokens.chunks(self.step) {
            let rows = wanted_rows(session.position(0) as usize, tokens.len(), self.every);
            if self.step <= capacities.rows_per_sequence as usize {
                session.finite_decode(tokens)?;
                for row in rows {
                    session.logits(row, &mut logits[..vocabulary])?;
                    self.output.append(bytemuck::cast_slice(&logits[..vocabulary]))?;
                }
                continue;
            }
            session.chunk(tokens)?;
            for rows in rows.chunks(head_rows) {
                session.head(rows[0], self.every as u32, rows.len() as u32)?;
                let logits = &mut logits[..rows.len() * vocabulary];
                session.executor.logits(0, logits)?;
                self.output.append(bytemuck::cast_slice(logits))?;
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
        return Err(Error::Unfit(format!(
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

/// Gives the places of the image token to the images' rows, in order.
fn place_images(plan: &Plan, paths: &[PathBuf], tokens: &mut [u32]) -> Result<Vec<Arc<Image>>> {
    if paths.is_empty() {
        return Ok(Vec::new());
    }
    let vision = plan.vision.as_ref().ok_or_else(images::no_encoder)?;
    let images = images::decode(Some(&ImageReader::new(vision)), &images::read_files(plan, paths)?)?;
    let tiles = || images.iter().flat_map(|image| &image.tiles);
    let mut places: Vec<_> = tokens.iter_mut().filter(|token| **token == vision.token).collect();
    let (found, needed) = (places.len(), tiles().map(|tile| tile.token_count() as usize).sum::<usize>());
    if found != needed {
        let token = vision.token;
        return Err(Error::Usage(format!(
            "the images have {needed} tokens, and the image token {token} comes {found} times"
        )));
    }
    places.iter_mut().zip(tiles().flat_map(Tile::tokens)).for_each(|(place, row)| **place = row);
    Ok(images)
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
}
