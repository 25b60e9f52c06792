//! The weight packs: one file each for a model, its draft block and its image encoder, whatever the target and context.

mod dates;
mod header;
mod joined;
mod leftovers;
mod render;

pub(crate) use header::{Index, piece_count};
pub use leftovers::{abandoned_bytes, out_of_date, spent_shards};

use crate::gguf::{Gguf, Tensor};
use crate::graph::{Pack, Source, Storage, Weight};
use crate::model::Model;
use crate::turns::Turns;
use crate::{Error, Result};
use dates::Dates;
use header::{Piece, Record};
use rayon::prelude::*;
use render::{Renderer, is_zero, read_finite, room};
use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};
use strata_command::paths::folder_of;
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
    pub(crate) files: BTreeMap<Pack, PackFile>,
}

pub(crate) struct PackFile {
    pub path: PathBuf,
    pub identity: Hash,
    /// By weight, then by piece.
    pub hashes: Vec<Vec<Hash>>,
    /// A weight, and its part, that has a value too large for f16.
    beyond_f16: Option<(usize, u8)>,
}

impl Packs {
    pub fn paths(&self) -> impl Iterator<Item = &Path> {
        self.files.values().map(|file| file.path.as_path())
    }

    /// A GPU rounds matrices to f16, so it cannot use them all.
    pub fn check_f16_range(&self, model: &Model) -> Result<()> {
        for (pack, file) in &self.files {
            let tensor = |(weight, part): (usize, u8)| match &model.graph.packs[pack][weight].source {
                Source::Matrices { parts, .. } => parts.get(usize::from(part)).map(|part| &part.tensor),
                Source::Joined(joined) => joined.tensors.first(),
                Source::Vector(_) => None,
            };
            if let Some(tensor) = file.beyond_f16.and_then(tensor) {
                return Err(tensor.error(
                    "has a value beyond 65,504, the range of the f16 that a GPU multiplies in; \
                     download the file again, or build with --gpu none",
                ));
            }
        }
        Ok(())
    }
}

/// The size of all the model's packs.
pub fn bytes(model: &Model) -> u64 {
    model.graph.packs.values().map(|weights| Index::of(weights).bytes).sum()
}

/// The disk space that [`prepare`] will take, unless it finds a pack damaged.
pub fn bytes_to_write(model: &Model, folder: &Path) -> Result<u64> {
    let missing = |(&pack, weights): (&Pack, &Vec<Weight>)| match Job::new(model, pack, folder) {
        Ok(job) if job.stored_records().is_ok() => Ok(0),
        Err(error) if source(model, pack).has_weights => Err(error),
        _ => Ok(Index::of(weights).bytes),
    };
    model.graph.packs.iter().map(missing).sum()
}

/// Whether a build would read no shard of the model but those with an n-gram table, and these are here.
pub fn is_packed(model: &Model, folder: &Path) -> bool {
    own_packs(model).all(|pack| Job::new(model, pack, folder).is_ok_and(|job| job.stored_records().is_ok()))
        && check_tables(model).is_ok()
}

/// Of the packs that are made from the model's own file.
pub fn fingerprints(model: &Model) -> Result<Vec<Hash>> {
    if !model.file.has_weights {
        return Ok(model.file.fingerprints.clone());
    }
    own_packs(model).map(|pack| header::fingerprint(&model.graph.packs[&pack])).collect()
}

/// Those that are made from the model's own file.
fn own_packs(model: &Model) -> impl Iterator<Item = Pack> {
    model.graph.packs.keys().copied().filter(|&pack| std::ptr::eq(source(model, pack), &model.file))
}

/// Every file that the model, its draft, its image encoder and its chat template were read from.
pub fn sources(model: &Model) -> Vec<&Path> {
    let files = [&model.file].into_iter().chain(&model.draft_file).chain(&model.encoder_file);
    let paths = files.flat_map(|file| file.shard_paths.iter().chain([&file.path]));
    paths.chain(model.chat_template.iter().map(|template| &template.path)).map(PathBuf::as_path).collect()
}

fn source(model: &Model, pack: Pack) -> &Gguf {
    let own = match pack {
        Pack::Model => &None,
        Pack::Draft => &model.draft_file,
        Pack::Encoder => &model.encoder_file,
    };
    own.as_ref().unwrap_or(&model.file)
}

pub(crate) fn tables(model: &Model) -> impl Iterator<Item = &Tensor> {
    let nodes = model.graph.buffers.iter();
    nodes.filter_map(|node| if let Storage::InPlace(table) = &node.storage { Some(&**table) } else { None })
}

/// A headers file only says where they were.
fn check_tables(model: &Model) -> Result<()> {
    match tables(model).find(|table| !table.shard.path.metadata().is_ok_and(|file| file.len() == table.shard.bytes)) {
        Some(Tensor { name, shard, .. }) => Err(Error::file(
            &shard.path,
            format!("is missing, or not of {} bytes. It holds {name}, which is in no pack; restore it", shard.bytes),
        )),
        None => Ok(()),
    }
}

/// Finds the model's packs in `folder` and checks them, or writes them there. On an error no new file is left.
pub fn prepare(model: &Model, folder: &Path, report: Report) -> Result<Packs> {
    let (mut warnings, mut files, mut written, mut blank) = (Vec::new(), BTreeMap::new(), Vec::new(), Vec::new());
    leftovers::abandoned(folder).for_each(|partial| _ = std::fs::remove_file(partial));
    let jobs = Job::all(model, folder)?;
    if let Some((job, why)) =
        jobs.iter().filter(|job| !job.source.has_weights).find_map(|job| Some((job, job.stored_records().err()?)))
    {
        return Err(job.without_weights(&why));
    }
    check_tables(model)?;
    for job in &jobs {
        let records = match job.stored_records().and_then(|records| job.check(records, report)) {
            Ok(records) => records,
            Err(why) if !job.source.has_weights => return Err(job.without_weights(&why)),
            Err(why) => {
                if job.path.exists() {
                    warnings.push(format!("{} was made again, because {why}", job.path.display()));
                }
                let (staged, records) = job.write(report)?;
                written.push((staged, job));
                records
            }
        };
        let mut hashes = vec![Vec::new(); job.weights.len()];
        for (piece, record) in job.pieces.iter().zip(&records) {
            hashes[piece.weight].push(record.hash);
            let weight = &job.weights[piece.weight];
            blank.extend(
                record.findings.blank.then(|| (weight.name.as_str(), weight.tensors()[0].shard.path.as_path())),
            );
        }
        let identity = blake3::hash(&header::encode(&job.fingerprint, &records)).into();
        let mut pieces = job.pieces.iter().zip(&records);
        let beyond_f16 = pieces.find_map(|(piece, record)| Some((piece.weight, record.findings.beyond_f16?)));
        files.insert(job.pack, PackFile { path: job.path.clone(), identity, hashes, beyond_f16 });
    }
    for table in tables(model) {
        if has_blank_sample(table)? {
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
    for (staged, job) in written {
        staged.publish()?;
        job.dates.keep(&job.path)?;
        // Nothing reads them again, and where the GPU shares the host's memory, a full cache makes allocations fail.
        shards(job.weights).into_iter().flat_map(File::open).for_each(|shard| strata_system::drop_file_cache(&shard));
    }
    Ok(Packs { warnings, reused, files })
}

pub(crate) fn stem(model: &Model, pack: Pack) -> String {
    match (pack, &model.draft_file) {
        (Pack::Model | Pack::Encoder, _) => source(model, pack).stem.clone(),
        (Pack::Draft, Some(draft)) => draft.stem.clone(),
        (Pack::Draft, None) => format!("{}-draft", model.file.stem),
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

/// The files that the weights come from, in the order of their names.
fn shards(weights: &[Weight]) -> Vec<&Path> {
    let paths = weights.iter().flat_map(Weight::tensors).map(|tensor| tensor.shard.path.as_path());
    paths.collect::<BTreeSet<_>>().into_iter().collect()
}

/// One pack to find or to write.
struct Job<'a> {
    pack: Pack,
    path: PathBuf,
    source: &'a Gguf,
    weights: &'a [Weight],
    fingerprint: Hash,
    dates: Dates<'a>,
    index: Index,
    pieces: Vec<Piece>,
}

impl<'a> Job<'a> {
    fn all(model: &'a Model, folder: &Path) -> Result<Vec<Self>> {
        model.graph.packs.keys().map(|&pack| Self::new(model, pack, folder)).collect()
    }

    fn new(model: &'a Model, pack: Pack, folder: &Path) -> Result<Self> {
        let (source, weights) = (source(model, pack), &model.graph.packs[&pack]);
        let saved = own_packs(model).position(|own| own == pack).and_then(|index| source.fingerprints.get(index));
        let (fingerprint, dates) = match saved {
            _ if source.has_weights => (header::fingerprint(weights)?, Dates::of(&shards(weights))?),
            Some(&fingerprint) => (fingerprint, Dates::of(&[])?),
            None => {
                return Err(
                    source.error("holds only headers, which serve for fit and --dry-run; build from the GGUF file")
                );
            }
        };
        // With the fingerprint in its name, a pack never replaces that of another model with the same file name.
        let name = format!("{}.{}.pack", stem(model, pack), &blake3::Hash::from(fingerprint).to_hex()[..8]);
        let beside_headers =
            Some(folder_of(&source.path).join(&name)).filter(|path| !source.has_weights && path.exists());
        let (path, index) = (beside_headers.unwrap_or_else(|| folder.join(name)), Index::of(weights));
        Ok(Self { pack, path, source, weights, fingerprint, dates, pieces: index.pieces(weights), index })
    }

    fn without_weights(&self, why: &str) -> Error {
        let advice = if self.path.exists() { "delete it and" } else { "give its folder with --pack-dir, or" };
        let pack = self.path.display();
        self.source.error(format!(
            "holds only headers, and {pack} will not do, because {why}; {advice} build from the GGUF file"
        ))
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
        match self.dates.changed(&self.path, metadata.modified().map_err(unreadable)?) {
            Some(shard) => Err(format!("{} was modified after it", shard.display())),
            None => Ok(records),
        }
    }

    fn check(&self, records: Vec<Record>, report: Report) -> Result<Vec<Record>, String> {
        let unreadable = |error| format!("it could not be read: {error}");
        self.for_each_piece(Stage::Checking, report, |_, index, bytes| {
            let piece = self.pieces[index];
            // Windows serves one read at a time on each handle.
            let file = File::open(&self.path).map_err(unreadable)?;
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
        let turns = Turns::default();
        let records = self.for_each_piece(Stage::Writing, report, |renderer, index, bytes| {
            let (piece, turn) = (self.pieces[index], turns.take(index));
            let findings = renderer.render(&self.weights[piece.weight], piece.start, bytes)?;
            let hash = blake3::hash(bytes).into();
            turn.wait_then(|| staged.write_at(piece.offset, bytes))?;
            Ok::<_, Error>(Record { hash, findings })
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
