//! Opens a plan, and finds the files that it names.

use crate::{Error, Result};
use std::fmt::Display;
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use strata_plan::{Plan, Verified, WeightFile};
use strata_system::Mapping;

/// Reads, decodes and verifies.
pub fn read(path: &Path) -> Result<Verified<Plan>> {
    let refuse = |cause: &dyn Display| Error::file(path, format!("{cause}; `stratac build` makes a plan from a model"));
    let (_, bytes) = map(path).map_err(|error| refuse(&format_args!("cannot read the plan: {error}")))?;
    let plan = strata_plan::file::decode(&bytes).map_err(|error| refuse(&error))?;
    Verified::new(plan).map_err(|error| refuse(&format_args!("the plan is not safe to run: {error}")))
}

pub fn map(path: &Path) -> io::Result<(File, Mapping)> {
    // Opening a pipe would block.
    if !path.metadata()?.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    let file = File::open(path)?;
    let mapping = Mapping::new(&file)?;
    Ok((file, mapping))
}

/// Where a weight file is. A link to a plan need not have links to its weights beside it.
pub fn locate(plan_path: &Path, file: &WeightFile) -> PathBuf {
    let beside = |plan: &Path| plan.parent().unwrap_or(Path::new("")).join(&file.path);
    let named = beside(plan_path);
    let linked = plan_path.canonicalize().map(|plan| beside(&plan));
    linked.ok().filter(|linked| !named.exists() && linked.exists()).unwrap_or(named)
}
