//! The CUDA sources, embedded.

use include_dir::{Dir, include_dir};
use std::sync::LazyLock;

static FOLDER: Dir = include_dir!("$CARGO_MANIFEST_DIR/sources");

/// The files that a kernel's source may include: each one's path in `sources`, and its text.
pub static HEADERS: LazyLock<Vec<(&str, &str)>> = LazyLock::new(|| headers_in(&FOLDER));

fn headers_in(folder: &Dir<'static>) -> Vec<(&'static str, &'static str)> {
    let files = folder.files().filter(|file| file.path().extension().is_some_and(|extension| extension == "cuh"));
    let own = files.map(|file| file.path().to_str().zip(file.contents_utf8()).expect("the sources are UTF-8"));
    own.chain(folder.dirs().flat_map(headers_in)).collect()
}
