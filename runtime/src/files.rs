//! Opens the weight files that a plan names, and notices if one changes.

use crate::{Error, Result};
use std::path::Path;
use strata_command::plan_file;
use strata_plan::{Plan, Role, WeightFile};
use strata_system::{Change, WatchedFile};

/// A weight file of the size and identity that the plan expects.
pub type OpenFile = WatchedFile;

pub fn open_weights(plan: &Plan, plan_path: &Path) -> Result<Vec<OpenFile>> {
    let files = plan.files.iter().map(|expected| open(expected, plan_path)).collect::<Result<Vec<_>>>()?;
    for buffer in &plan.buffers {
        if let Role::Weight(contents) = &buffer.role
            && contents.in_place
        {
            let table = contents.offset as usize..(contents.offset + buffer.bytes) as usize;
            files[contents.file as usize].mapping().expect_random_reads(table);
        }
    }
    Ok(files)
}

fn open(expected: &WeightFile, plan_path: &Path) -> Result<OpenFile> {
    let path = plan_file::locate(plan_path, expected);
    let refuse = |cause: String| {
        Error::file(&path, format!("{cause}; restore the file that the plan was built with, or build the plan again"))
    };
    let (file, mapping) =
        plan_file::map(&path).map_err(|error| refuse(format!("cannot read these weights: {error}")))?;
    let bytes = mapping.len() as u64;
    if bytes != expected.bytes {
        let kind = if bytes < expected.bytes { "truncated, or another model's" } else { "another model's" };
        return Err(refuse(format!("it has {bytes} bytes and the plan expects {}, so it is {kind}", expected.bytes)));
    }
    if mapping.get(..expected.identity_bytes as usize).is_none_or(|start| blake3::hash(start) != expected.identity) {
        return Err(refuse(format!(
            "the hash of its first {} bytes is not the plan's, so it is damaged or another model's",
            expected.identity_bytes
        )));
    }
    WatchedFile::new(path.clone(), file, mapping).map_err(|error| refuse(format!("cannot read these weights: {error}")))
}

/// Whatever was computed since the last such check is void if this one fails.
pub fn check_unchanged(files: &[OpenFile]) -> Result<()> {
    let Some((file, change)) = files.iter().find_map(|file| Some((file, file.change()?))) else { return Ok(()) };
    let cause = match change {
        Change::Resized { bytes } => format!("it went from {} to {bytes} bytes", file.mapping().len()),
        Change::Written => "it was written to".into(),
        Change::Replaced => "it was replaced by another file".into(),
        Change::Unreadable => "a part of it could not be read".into(),
    };
    let remedy = "`stratac check --deep` tells whether the plan's weights are still whole";
    Err(Error::file(file.path(), format!("these weights changed while the model was running: {cause}; {remedy}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missing_short_long_or_foreign_file_is_named_with_its_cause() {
        let folder = tempfile::tempdir().unwrap();
        let expected = WeightFile {
            path: "model.pack".into(),
            bytes: 8,
            identity: blake3::hash(b"head").into(),
            identity_bytes: 4,
        };
        let refusal = || {
            let error = open(&expected, &folder.path().join("plan.sp")).err().expect("a refusal");
            assert_eq!(error.exit_code(), 3);
            assert!(error.to_string().contains("model.pack"), "{error}");
            error.to_string()
        };
        assert!(refusal().contains("cannot read"));
        for (bytes, cause) in
            [("head", "4 bytes and the plan expects 8"), ("head56789", "9 bytes"), ("HEAD5678", "hash")]
        {
            std::fs::write(folder.path().join("model.pack"), bytes).unwrap();
            assert!(refusal().contains(cause), "{}", refusal());
        }
        std::fs::write(folder.path().join("model.pack"), "head5678").unwrap();
        assert_eq!(&**open(&expected, &folder.path().join("plan.sp")).unwrap().mapping(), b"head5678");
    }
}
