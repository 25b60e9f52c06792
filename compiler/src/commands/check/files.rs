//! A plan's weight files, against their sizes and hashes.

use crate::output::progress_bar;
use crate::{Error, Result};
use rayon::prelude::*;
use std::fs::File;
use std::path::Path;
use strata_command::plan_file;
use strata_plan::{Hash, Plan, Role};

const REMEDY: &str = "restore it, or delete it and build the plan again";

/// Returns warnings: a plan may be checked far from its weights, unless `deep`.
pub fn check(plan: &Plan, plan_path: &Path, deep: bool) -> Result<Vec<String>> {
    let mut warnings = Vec::new();
    for (index, expected) in plan.files.iter().enumerate() {
        let path = plan_file::locate(plan_path, expected);
        match plan_file::map(&path).map(|(file, mapping)| (mapping.len() as u64, file)) {
            Err(error) if deep => return Err(Error::file(path, format!("cannot be read: {error}; {REMEDY}"))),
            Err(error) => warnings.push(format!("{}, which the plan needs, cannot be read: {error}", path.display())),
            Ok((bytes, _)) if bytes != expected.bytes => {
                let cause = format!("it has {bytes} bytes, and the plan expects {}; {REMEDY}", expected.bytes);
                return Err(Error::file(path, cause));
            }
            Ok((_, file)) if deep => check_hashes(plan, index, &file).map_err(|cause| Error::file(path, cause))?,
            Ok(_) => {}
        }
    }
    Ok(warnings)
}

fn check_hashes(plan: &Plan, index: usize, file: &File) -> Result<(), String> {
    let mut pieces: Vec<(&str, u64, u64, &Hash)> =
        vec![("its header", 0, plan.files[index].identity_bytes, &plan.files[index].identity)];
    for buffer in &plan.buffers {
        if let Role::Weight(contents) = &buffer.role
            && contents.file as usize == index
        {
            let own = contents.pieces(buffer.bytes);
            pieces.extend(own.map(|(start, bytes, hash)| (buffer.name.as_str(), contents.offset + start, bytes, hash)));
        }
    }
    let bar = progress_bar("Checking weights", "{bytes}/{total_bytes}, {bytes_per_sec}");
    bar.set_length(pieces.iter().map(|piece| piece.2).sum());
    let problem = |&(name, offset, bytes, hash): &(&str, u64, u64, &Hash)| {
        let (mut hasher, mut block) = (blake3::Hasher::new(), vec![0; bytes.min(1 << 20) as usize]);
        for start in (0..bytes).step_by(1 << 20) {
            let block = &mut block[..(bytes - start).min(1 << 20) as usize];
            if let Err(error) = strata_system::read_at(file, block, offset + start) {
                return Some(format!("cannot be read at byte {}: {error}", offset + start));
            }
            hasher.update(block);
        }
        bar.inc(bytes);
        (hasher.finalize() != *hash).then(|| {
            format!("it is damaged or is another file: {name} does not match its hash at byte {offset}; {REMEDY}")
        })
    };
    pieces.par_iter().find_map_first(problem).map_or(Ok(()), Err)
}
