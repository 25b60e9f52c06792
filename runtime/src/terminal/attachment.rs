//! A text file as part of a message.

use crate::{Error, Result};
use std::fs::File;
use std::io::{Read, stdin};
use std::path::Path;

/// As for a request to the server. It is some sixty times what a context of 262,144 tokens holds.
const MAX_BYTES: u64 = 64 << 20;

/// The file under its name, ready to go before a question. `-` is standard input.
pub fn read(path: &Path) -> Result<String> {
    if path == Path::new("-") {
        return Ok(fenced(&text(stdin(), Path::new("standard input"))?));
    }
    let file = File::open(path).map_err(|error| Error::file(path, format!("cannot read: {error}")))?;
    Ok(format!("{}:\n{}", path.display(), fenced(&text(file, path)?)))
}

fn text(source: impl Read, name: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    let read = source.take(MAX_BYTES + 1).read_to_end(&mut bytes);
    if read.map_err(|error| Error::file(name, format!("cannot read: {error}")))? as u64 > MAX_BYTES {
        return Err(Error::file(name, format!("it is over the limit of {MAX_BYTES} bytes")));
    }
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    if is_malformed || text.contains('\0') {
        return Err(Error::file(name, "this is not text in UTF-8, or in UTF-16 with a byte order mark"));
    }
    Ok(text.replace("\r\n", "\n"))
}

/// The fence is longer than any in the text, which so cannot close it.
fn fenced(text: &str) -> String {
    let longest = text.split(|letter| letter != '`').map(str::len).max().unwrap_or(0);
    let fence = "`".repeat(longest.max(2) + 1);
    format!("{fence}\n{}\n{fence}\n\n", text.trim_end_matches('\n'))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_reads_the_same_however_it_was_saved() {
        let windows = "\u{feff}café\r\n";
        let utf16: Vec<u8> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
        for bytes in ["café\n".as_bytes(), windows.as_bytes(), &utf16] {
            assert_eq!(text(bytes, Path::new("a")).unwrap(), "café\n");
        }
    }

    #[test]
    fn what_is_not_text_or_has_no_end_is_refused() {
        for bytes in [&b"caf\xe9"[..], &utf16_without_mark()] {
            assert!(text(bytes, Path::new("a")).unwrap_err().to_string().starts_with("a: this is not text"));
        }
        assert!(text(std::io::repeat(b'a'), Path::new("a")).unwrap_err().to_string().contains("over the limit"));
    }

    fn utf16_without_mark() -> Vec<u8> {
        "tea".encode_utf16().flat_map(u16::to_le_bytes).collect()
    }

    #[test]
    fn a_file_cannot_close_its_own_fence() {
        assert_eq!(fenced("a\n"), "```\na\n```\n\n");
        assert_eq!(fenced("```\na\n```"), "````\n```\na\n```\n````\n\n");
    }
}
