//! Small text files, as people save them.

use crate::{Error, Result};
use chardetng::{EncodingDetector, Iso2022JpDetection, Utf8Detection};
use std::io::Read;
use std::path::Path;

const MAX_BYTES: u64 = 1 << 20;

/// Line ends become `\n`. `kind` is what the file should be.
pub fn read(path: &Path, kind: &str) -> Result<String> {
    let mut bytes = Vec::new();
    std::fs::File::open(path)
        .and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes))
        .map_err(|error| Error::file(path, format!("cannot be read: {error}")))?;
    if bytes.len() as u64 > MAX_BYTES {
        return Err(Error::file(path, format!("is no {kind}: it has more than {MAX_BYTES} bytes")));
    }
    let mut detector = EncodingDetector::new(Iso2022JpDetection::Deny);
    detector.feed(&bytes, true);
    // A Western domain makes it prefer Latin-1 to other code pages, which a few letters cannot tell apart.
    let encoding: &encoding_rs::Encoding = detector.guess(Some(b"fr"), Utf8Detection::Allow);
    // NUL is every other byte of UTF-16 that has no mark.
    Ok(encoding.decode(&bytes).0.replace('\0', "").replace("\r\n", "\n").replace('\r', "\n"))
}
