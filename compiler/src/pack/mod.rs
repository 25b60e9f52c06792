//! The weight packs: one file for a model and one for its draft block, which depend on neither target nor context.

mod header;
mod render;

pub(crate) use header::{Index, piece_count};

use crate::gguf::Tensor;
use crate::graph::{Storage, Weight};
use crate::model::Model;
use crate::{Error, Result};
use header::{Piece, Record};
use rayon::prelude::*;
use render::{Renderer, is_zero, read_finite, room};
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};
use strata_command::staged::Staged;
use strata_plan::Hash;

/// Each worker holds one piece and a few megabytes more, which bounds the packer's memory.
const MAX_WORKERS: usize = 64;
const TABLE_SAMPLES: u64 = 256;
const TABLE_SAMPLE_BYTES: u64 = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// Hashing a pack that is already there.
    Checking,
    Writing,
}

/// In bytes, of one pack.
#[derive(Clone, Copy, Debug)]
pub struct Progress {
    pub stage: Stage,
    pub done: u64,
    pub total: u64,
}

type Report<'a> = &'a (dyn Fn(Progress) + Sync);

pub struct Packs {
    /// Tensors that look unfinished, and packs that had to be made again.
    pub warnings: Vec<String>,
    /// Nothing was written.
    pub reused: bool,
    pub(crate) files: Vec<PackFile>,
}

pub(crate) struct PackFile {
    pub path: PathBuf,
    pub identity: Hash,
    /// By weight, then by piece.
    pub hashes: Vec<Vec<Hash>>,
}

impl Packs {
    pub fn paths(&self) -> impl Iterator<Item = &Path> {
        self.files.iter().map(|file| file.path.as_path())
    }
}

/// The size of all the model's packs.
pub fn bytes(model: &Model) -> u64 {
    model.graph.packs.iter().map(|weights| Index::of(weights).bytes).sum()
}

/// The disk space that [`prepare`] will take, unless it finds a pack damaged.
pub fn bytes_to_write(model: &Model, folder: &Path) -> Result<u64> {
    if !model.has_weights() {
        return Ok(bytes(model));
    }
    let jobs = Job::all(model, folder)?;
    Ok(jobs.iter().filter(|job| job.stored_records().is_err()).map(|job| job.index.bytes).sum())
}

/// Finds the model's packs in `folder` and checks them, or writes them there. On an error no new file is left.
pub fn prepare(model: &Model, folder: &Path, report: Report) -> Result<Packs> {
    if let Some(file) = [&model.file].into_iter().chain(&model.draft_file).find(|file| !file.has_weights) {
        return Err(file.error("holds only headers, which serve for fit and --dry-run; build from the GGUF file"));
    }
    let (mut warnings, mut files, mut written, mut blank) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
    for job in Job::all(model, folder)? {
        let records = match job.stored_records().and_then(|records| job.check(records, report)) {
            Ok(records) => records,
            Err(why) => {
                if job.path.exists() {
                    warnings.push(format!("{} was made again, because {why}", job.path.display()));
                }
                let (staged, records) = job.write(report)?;
                written.push(staged);
                records
            }
        };
        let mut hashes = vec![Vec::new(); job.weights.len()];
        for (piece, record) in job.pieces.iter().zip(&records) {
            hashes[piece.weight].push(record.hash);
            let weight = &job.weights[piece.weight];
            blank.extend(record.blank.then(|| (weight.name.as_str(), weight.tensors()[0].shard.path.as_path())));
        }
        let identity = blake3::hash(&header::encode(&job.fingerprint, &records)).into();
        files.push(PackFile { path: job.path, identity, hashes });
    }
    for node in &model.graph.buffers {
        if let Storage::InPlace(table) = &node.storage
            && has_blank_sample(table)?
        {
            blank.push((&table.name, &table.shard.path));
        }
    }
    blank.dedup();
    if let Some((name, path)) = blank.first() {
        let others = if blank.len() > 1 { format!(", as do {} more", blank.len() - 1) } else { String::new() };
        let advice = "if the download was cut short, fetch the file again";
        warnings.push(format!("{}: {name} has a long run of zero bytes{others}; {advice}", path.display()));
    }
    let reused = written.is_empty();
    written.into_iter().try_for_each(Staged::publish)?;
    Ok(Packs { warnings, reused, files })
}

pub(crate) fn stem(model: &Model, pack: usize) -> String {
    match (pack, &model.draft_file) {
        (0, _) => model.file.stem.clone(),
        (_, Some(draft)) => draft.stem.clone(),
        (_, None) => format!("{}-draft", model.file.stem),
    }
}

/// A table is too large to read at build, but an unfinished download leaves holes that a few samples find.
fn has_blank_sample(table: &Tensor) -> Result<bool> {
    let block_bytes = u64::from(table.format.block().1);
    let mut sample = vec![0; TABLE_SAMPLE_BYTES.next_multiple_of(block_bytes).min(table.bytes) as usize];
    // In a small table, the padding at the end could be a whole sample.
    let count = (table.bytes / (16 * TABLE_SAMPLE_BYTES)).clamp(1, TABLE_SAMPLES);
    for index in 0..count {
        read_finite(table, table.bytes / block_bytes / count * index * block_bytes, &mut sample)?;
        if is_zero(&sample) {
            return Ok(true);
        }
    }
    Ok(false)
}

/// One pack to find or to write.
struct Job<'a> {
    path: PathBuf,
    weights: &'a [Weight],
    fingerprint: Hash,
    index: Index,
    pieces: Vec<Piece>,
}

impl<'a> Job<'a> {
    fn all(model: &'a Model, folder: &Path) -> Result<Vec<Self>> {
        let job = |(pack, weights): (usize, &'a Vec<Weight>)| {
            let (fingerprint, index) = (header::fingerprint(weights)?, Index::of(weights));
            // With the fingerprint in its name, a pack never replaces that of another model with the same file name.
            let name = format!("{}.{}.pack", stem(model, pack), &blake3::Hash::from(fingerprint).to_hex()[..8]);
            Ok(Self { path: folder.join(name), weights, fingerprint, pieces: index.pieces(weights), index })
        };
        model.graph.packs.iter().enumerate().map(job).collect()
    }

    /// The header of the pack that is there, or why that pack cannot be used.
    fn stored_records(&self) -> Result<Vec<Record>, String> {
        let unreadable = |error| format!("it could not be read: {error}");
        let metadata = self.path.metadata().map_err(unreadable)?;
        if metadata.len() != self.index.bytes {
            return Err(format!("it had {} bytes instead of {}", metadata.len(), self.index.bytes));
        }
        let mut header = vec![0; self.index.header_bytes() as usize];
        File::open(&self.path).and_then(|mut file| file.read_exact(&mut header)).map_err(unreadable)?;
        let records = header::decode(&self.fingerprint, &header).ok_or("its header was damaged or another model's")?;

        // The fingerprint only samples the tensors, so it would miss a download that has been completed since.
        let packed = metadata.modified().map_err(unreadable)?;
        let mut shards: Vec<_> = self.weights.iter().flat_map(Weight::tensors).map(|t| &t.shard.path).collect();
        shards.dedup();
        let is_older = |shard: &PathBuf| shard.metadata().and_then(|m| m.modified()).is_ok_and(|time| time <= packed);
        match shards.into_iter().find(|shard| !is_older(shard)) {
            Some(shard) => Err(format!("{} was modified after it", shard.display())),
            None => Ok(records),
        }
    }

    fn check(&self, records: Vec<Record>, report: Report) -> Result<Vec<Record>, String> {
        let unreadable = |error| format!("it could not be read: {error}");
        let file = File::open(&self.path).map_err(unreadable)?;
        self.for_each_piece(Stage::Checking, report, |_, index, bytes| {
            let piece = self.pieces[index];
            strata_system::read_at(&file, bytes, piece.offset).map_err(unreadable)?;
            if blake3::hash(bytes) != records[index].hash {
                return Err(format!("{} was damaged in it", self.weights[piece.weight].name));
            }
            Ok(records[index])
        })
    }

    fn write(&self, report: Report) -> Result<(Staged, Vec<Record>)> {
        let staged = Staged::new(&self.path)?;
        staged.set_len(self.index.bytes)?;
        let records = self.for_each_piece(Stage::Writing, report, |renderer, index, bytes| {
            let piece = self.pieces[index];
            let blank = renderer.render(&self.weights[piece.weight], piece.start, bytes)?;
            staged.write_at(piece.offset, bytes)?;
            Ok::<_, Error>(Record { hash: blake3::hash(bytes).into(), blank })
        })?;
        staged.write_at(0, &header::encode(&self.fingerprint, &records))?;
        Ok((staged, records))
    }

    /// Workers take the pieces in order, so a disk sees nearly sequential access. The first failure stops them all.
    fn for_each_piece<E: Send>(
        &self,
        stage: Stage,
        report: Report,
        work: impl Fn(&mut Renderer, usize, &mut [u8]) -> Result<Record, E> + Sync,
    ) -> Result<Vec<Record>, E> {
        let total = self.pieces.iter().map(|piece| piece.bytes as u64).sum();
        let (next, done) = (AtomicUsize::new(0), Mutex::new(0));
        report(Progress { stage, done: 0, total });
        let worker = |_| {
            let (mut renderer, mut buffer, mut results) = (Renderer::default(), Vec::new(), Vec::new());
            loop {
                let index = next.fetch_add(1, Ordering::Relaxed);
                let Some(piece) = self.pieces.get(index) else { return results };
                let result = work(&mut renderer, index, room(&mut buffer, piece.bytes));
                if result.is_err() {
                    next.store(self.pieces.len(), Ordering::Relaxed);
                }
                results.push((index, result));
                let mut done = done.lock().expect("reporting does not panic");
                *done += piece.bytes as u64;
                report(Progress { stage, done: *done, total });
            }
        };
        let workers = rayon::current_num_threads().min(MAX_WORKERS);
        let mut results: Vec<_> = (0..workers).into_par_iter().with_max_len(1).flat_map_iter(worker).collect();
        results.sort_by_key(|&(index, _)| index);
        results.into_iter().map(|(_, result)| result).collect()
    }
}
