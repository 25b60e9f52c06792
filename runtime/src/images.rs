//! Reads image files, runs the encoder, and lays its embeddings out for the runs that read them.

use crate::executor::Executor;
use crate::{Error, Result};
use std::collections::VecDeque;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use strata_image::{Image, ImageReader, ImageRow, MAX_FILE_BYTES, MAX_IMAGES, Tile};
use strata_plan::{KEPT_ENCODINGS, Plan, Vision};

#[derive(Default)]
pub struct Images {
    /// Those that the next runs may have rows of.
    pub offered: Vec<Arc<Image>>,
    /// By their tiles' serial numbers, the last used at the back.
    pub encodings: VecDeque<(u32, Vec<u16>)>,
}

impl Images {
    /// Fills the port for a run, given each of its rows that belongs to an image, with its index. No chunk may be under
    /// way, since a later GPU could still read the port, and the encoder shares its scratch.
    pub fn lay_out(&mut self, executor: &mut Executor, vision: &Vision, rows: &[(u32, ImageRow)]) -> Result<()> {
        let (port, width) = (executor.memory.buffer(vision.ports.embeddings), vision.width as usize);
        for stretch in rows.chunk_by(|(at, one), (next_at, next)| {
            (at + 1, one.serial, one.index + 1) == (*next_at, next.serial, next.index)
        }) {
            let (at, ImageRow { serial, index }) = stretch[0];
            let values = self.encoding(executor, vision, serial)?.get(index as usize * width..);
            let values = values.and_then(|values| values.get(..stretch.len() * width));
            let values = values.ok_or_else(|| Error::Fault("a run has more rows of an image than that has".into()))?;
            executor.memory.write(port, at * vision.width, values)?;
        }
        Ok(())
    }

    /// The bits of f16 `[tokens][width]`.
    pub fn encoding(&mut self, executor: &mut Executor, vision: &Vision, serial: u32) -> Result<&[u16]> {
        let kept = self.encodings.iter().position(|entry| entry.0 == serial).and_then(|at| self.encodings.remove(at));
        let entry = match kept {
            Some(entry) => entry,
            None => {
                let tile = self.offered.iter().flat_map(|image| &image.tiles).find(|tile| tile.serial == serial);
                let tile = tile.ok_or_else(|| Error::Fault("a run has rows of an image that was not given".into()))?;
                self.encodings.drain(..(self.encodings.len() + 1).saturating_sub(KEPT_ENCODINGS));
                (serial, encode(executor, vision, tile)?)
            }
        };
        self.encodings.push_back(entry);
        Ok(&self.encodings[self.encodings.len() - 1].1)
    }
}

pub fn encode(executor: &mut Executor, vision: &Vision, tile: &Tile) -> Result<Vec<u16>> {
    let run = executor.set_tile(tile.columns, tile.lines)?;
    executor.memory.write(executor.memory.buffer(vision.ports.pixels), 0, &tile.patches(vision))?;
    executor.run(&run)?;
    let mut values = vec![0; tile.token_count() as usize * vision.width as usize];
    executor.memory.read(executor.memory.buffer(vision.ports.encoded), &mut values)?;
    Ok(values)
}

/// Comes before the model is loaded, so that a wrong name costs no wait.
pub fn read_files<'a>(plan: &Plan, paths: &'a [PathBuf]) -> Result<Vec<(&'a Path, Vec<u8>)>> {
    if paths.len() > MAX_IMAGES {
        return Err(Error::Usage(format!("{} images are named, and the most is {MAX_IMAGES}", paths.len())));
    }
    if plan.vision.is_none() && !paths.is_empty() {
        return Err(no_encoder());
    }
    paths.iter().map(|path| read_file(path)).collect()
}

/// Of a file that is too large, just enough for it to be refused.
pub fn read_file(path: &Path) -> Result<(&Path, Vec<u8>)> {
    let mut bytes = Vec::new();
    let read = File::open(path).and_then(|file| file.take(MAX_FILE_BYTES as u64 + 1).read_to_end(&mut bytes));
    read.map(|_| (path, bytes)).map_err(|error| Error::file(path, format!("cannot read the image: {error}")))
}

pub fn decode(reader: Option<&ImageReader>, files: &[(&Path, Vec<u8>)]) -> Result<Vec<Arc<Image>>> {
    let decode = |(path, file): &(&Path, Vec<u8>)| {
        reader.ok_or_else(no_encoder)?.read(file).map_err(|cause| Error::file(path, cause))
    };
    files.iter().map(decode).collect()
}

pub fn no_encoder() -> Error {
    Error::Usage("this plan has no image encoder; build it with --vision MMPROJ.gguf".into())
}
