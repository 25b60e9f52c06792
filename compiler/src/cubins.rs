//! Assembles a plan's kernels in parallel, through a cache on disk.

use crate::{Assembler, Error, Result};
use indicatif::ProgressBar;
use rayon::prelude::*;
use std::collections::VecDeque;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use strata_command::paths::folder_of;
use strata_command::staged;
use strata_cuda::{HEADERS, KernelSource};
use strata_plan::Resources;

/// Each compilation can take a few hundred megabytes.
const MAX_THREADS: usize = 16;
/// A C++ front end recurses deeply on unrolled templates.
const STACK_BYTES: usize = 64 << 20;

pub type Cubin = (Vec<u8>, Resources);

pub struct KernelCache<'a> {
    assembler: &'a dyn Assembler,
    folder: Option<PathBuf>,
    identity: String,
    headers: Headers,
    compiled: AtomicUsize,
    abandoned: AtomicBool,
}

impl<'a> KernelCache<'a> {
    pub fn new(assembler: &'a dyn Assembler, folder: Option<PathBuf>) -> Self {
        let (identity, headers) = (assembler.identity(), Headers::new(&HEADERS));
        Self { assembler, folder, identity, headers, compiled: AtomicUsize::new(0), abandoned: AtomicBool::new(false) }
    }

    /// How many kernels were not in the cache.
    pub fn compiled(&self) -> usize {
        self.compiled.load(Relaxed)
    }

    /// Makes a running [`Self::assemble`] stop early, with an error.
    pub fn abandon(&self) {
        self.abandoned.store(true, Relaxed);
    }

    /// A cubin for each source and architecture, in their order.
    pub fn assemble(&self, kernels: &[(&KernelSource, u32)], bar: &ProgressBar) -> Result<Vec<Cubin>> {
        bar.set_length(kernels.len() as u64);
        bar.set_position(0);
        // A pool of its own, so that long compilations do not queue ahead of the repacking.
        let threads = std::thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS);
        let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).stack_size(STACK_BYTES).build();
        pool.map_err(|error| Error::Fault(format!("cannot start threads: {error}")))?.install(|| {
            let cubins = kernels.par_iter().with_max_len(1).map(|&(kernel, arch)| self.cubin(kernel, arch));
            cubins.inspect(|_| bar.inc(1)).collect()
        })
    }

    fn cubin(&self, kernel: &KernelSource, arch: u32) -> Result<Cubin> {
        if self.abandoned.load(Relaxed) {
            return Err(Error::Fault("the build was abandoned".into()));
        }
        let launch = format!("{} {arch} {} {}", kernel.name, kernel.threads, kernel.dynamic_shared_bytes);
        let mut key = blake3::Hasher::new();
        for text in [self.identity.as_str(), &launch].into_iter().chain(self.headers.with_includes(&kernel.source)) {
            key.update(&(text.len() as u64).to_le_bytes()).update(text.as_bytes());
        }
        let entry = self.folder.as_ref().map(|folder| folder.join(key.finalize().to_hex().as_str()));
        if let Some(cubin) = entry.as_deref().and_then(load) {
            return Ok(cubin);
        }
        let cubin = self.assembler.assemble(kernel, arch).map_err(|log| {
            let (name, variant, identity) = (kernel.name, &kernel.variant, &self.identity);
            Error::Fault(format!("kernel {name} ({variant}) does not compile for sm_{arch} with {identity}: {log}"))
        })?;
        self.compiled.fetch_add(1, Relaxed);
        if let Some(entry) = entry {
            store(&entry, &cubin);
        }
        Ok(cubin)
    }
}

/// Headers by path and text, with the ones that each includes once a kernel has reached it.
struct Headers {
    files: &'static [(&'static str, &'static str)],
    includes: Vec<OnceLock<Vec<usize>>>,
}

impl Headers {
    fn new(files: &'static [(&'static str, &'static str)]) -> Self {
        Self { files, includes: vec![OnceLock::new(); files.len()] }
    }

    /// The source and every header that it can reach, so that a change to one header leaves most of the cache valid.
    fn with_includes<'a>(&self, source: &'a str) -> Vec<&'a str> {
        let (mut waiting, mut reached) = (VecDeque::from(self.named_in(source)), Vec::new());
        while let Some(index) = waiting.pop_front() {
            if !reached.contains(&index) {
                reached.push(index);
                waiting.extend(self.includes[index].get_or_init(|| self.named_in(self.files[index].1)));
            }
        }
        [source].into_iter().chain(reached.into_iter().map(|index| self.files[index].1)).collect()
    }

    /// Any directive that has the file's name counts, which covers relative paths and includes by macro.
    fn named_in(&self, text: &str) -> Vec<usize> {
        let mut named = Vec::new();
        for line in text.lines().filter(|line| line.trim_start().starts_with('#') && line.contains(".cuh")) {
            let is_named = |path: &str| path.rsplit('/').next().is_some_and(|name| line.contains(name));
            named.extend((0..self.files.len()).filter(|&index| is_named(self.files[index].0)));
        }
        named
    }
}

/// An entry is the hash of the rest, the three resource counts, and the image. A damaged one is a miss.
fn load(entry: &Path) -> Option<Cubin> {
    let bytes = std::fs::read(entry).ok()?;
    let (hash, rest) = bytes.split_first_chunk::<32>()?;
    let (counts, image) = rest.split_first_chunk::<12>().filter(|_| blake3::hash(rest) == *hash)?;
    let count = |index: usize| u32::from_le_bytes(counts.as_chunks().0[index]);
    Some((image.to_vec(), Resources { registers: count(0), static_shared_bytes: count(1), local_bytes: count(2) }))
}

/// A cache that cannot be written costs only time.
fn store(entry: &Path, (image, resources): &Cubin) {
    let Resources { registers, static_shared_bytes, local_bytes } = *resources;
    let rest = [[registers, static_shared_bytes, local_bytes].map(u32::to_le_bytes).as_flattened(), image].concat();
    if std::fs::create_dir_all(folder_of(entry)).is_ok() {
        let _ = staged::write(entry, &[blake3::hash(&rest).as_bytes(), &rest[..]].concat());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Echo(&'static str);

    impl Assembler for Echo {
        fn identity(&self) -> String {
            self.0.into()
        }

        fn assemble(&self, kernel: &KernelSource, arch: u32) -> Result<Cubin, String> {
            let resources = Resources { registers: arch, static_shared_bytes: 1, local_bytes: 2 };
            if kernel.source.is_empty() { Err("no text".into()) } else { Ok((kernel.source.clone().into(), resources)) }
        }
    }

    #[test]
    fn includes_are_followed_through_headers_and_cycles() {
        let headers = &[("x/a.cuh", "#include \"b.cuh\""), ("b.cuh", " # include \"x/a.cuh\""), ("c.cuh", "")];
        let source = "// c.cuh\n#include \"x/a.cuh\"";
        assert_eq!(Headers::new(headers).with_includes(source), [source, headers[0].1, headers[1].1]);
    }

    #[test]
    fn the_cache_serves_only_the_same_source_architecture_and_assembler() {
        let cache = tempfile::tempdir().unwrap();
        let compiled = |identity, source: &str, arch| {
            let kernel = KernelSource {
                name: "k",
                variant: "v".into(),
                source: source.into(),
                threads: 32,
                dynamic_shared_bytes: 0,
            };
            let assembler = Echo(identity);
            let kernel_cache = KernelCache::new(&assembler, Some(cache.path().into()));
            let cubins = kernel_cache.assemble(&[(&kernel, arch)], &ProgressBar::hidden())?;
            assert_eq!(cubins, [assembler.assemble(&kernel, arch).unwrap()]);
            Result::<_>::Ok(kernel_cache.compiled())
        };
        let runs = [("a", "x", 86), ("a", "x", 86), ("b", "x", 86), ("a", "y", 86), ("a", "x", 90)];
        assert_eq!(runs.map(|(identity, source, arch)| compiled(identity, source, arch).unwrap()), [1, 0, 1, 1, 1]);

        for entry in std::fs::read_dir(cache.path()).unwrap() {
            let path = entry.unwrap().path();
            std::fs::write(&path, [std::fs::read(&path).unwrap(), vec![0]].concat()).unwrap();
        }
        assert_eq!(compiled("a", "x", 86).unwrap(), 1);
        let error = compiled("a", "", 86).unwrap_err().to_string();
        assert_eq!(error, "kernel k (v) does not compile for sm_86 with a: no text");
    }
}
