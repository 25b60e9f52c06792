//! `stratac cache`: lists and removes what is kept on disk.

use crate::hub::Repository;
use crate::store::{self, Entry};
use crate::{Error, Result, cli, output};
use serde::Serialize;
use std::path::{Path, PathBuf};
use strata_command::units::size;
use strata_command::{Table, console};

#[derive(Serialize)]
struct Item {
    name: String,
    folder: PathBuf,
    bytes: u64,
    /// In the Hugging Face cache, without what other models share.
    download_bytes: u64,
    #[serde(skip)]
    downloads: Vec<PathBuf>,
}

fn bytes_of<'a>(files: impl IntoIterator<Item = &'a PathBuf>) -> u64 {
    let files = files.into_iter().filter_map(|file| file.symlink_metadata().ok());
    files.filter(|file| file.is_file()).map(|file| file.len()).sum()
}

impl Item {
    fn new(name: String, folder: PathBuf, downloads: Vec<PathBuf>) -> Self {
        // On Windows a blob and its link are two names for one file.
        let (blobs, links): (Vec<_>, Vec<_>) =
            downloads.iter().partition(|file| file.parent().is_some_and(|folder| folder.ends_with("blobs")));
        let download_bytes = bytes_of(blobs).max(bytes_of(links));
        Self { name, bytes: bytes_of(&store::files_under(&folder)), folder, download_bytes, downloads }
    }

    fn all() -> Result<Vec<Self>> {
        let mut items = Vec::new();
        for Entry { folder, about, .. } in Entry::all()? {
            let repository = about.repository.as_deref().map(Repository::new).transpose()?;
            let downloads = repository.map(|repository| repository.holdings(&about.files)).unwrap_or_default();
            items.push(Self::new(about.name, folder, downloads));
        }
        let root = store::root()?;
        let shared = ["headers", "kernels", "nvrtc"].into_iter().filter(|name| root.join(name).is_dir());
        items.extend(shared.map(|name| Self::new(name.into(), root.join(name), Vec::new())));
        Ok(items)
    }
}

pub fn run(arguments: &cli::Cache) -> Result<()> {
    for name in &arguments.remove {
        find(name)?;
    }
    for name in &arguments.remove {
        // Found again, since what it shares with one just removed is now its own.
        remove(&find(name)?, arguments.downloads)?;
    }
    let items = Item::all()?;
    if arguments.json {
        return output::print_json(
            &serde_json::json!({ "folder": store::root()?.display().to_string(), "items": items }),
        );
    }
    if items.is_empty() {
        return console::print(&format!("Nothing is kept in {}", store::root()?.display()));
    }
    let mut table = Table::new("lrr", ["name", "kept", "downloaded"]);
    for Item { name, bytes, download_bytes, .. } in &items {
        table.row([name.clone(), size(*bytes), if *download_bytes > 0 { size(*download_bytes) } else { "-".into() }]);
    }
    console::print(&format!(
        "{table}\nKept in {}; `stratac cache --remove NAME` removes one.\n\
         Downloads are in the Hugging Face cache, which other programs may use too; --downloads removes them as well.",
        store::root()?.display()
    ))
}

fn find(name: &str) -> Result<Item> {
    let path = std::path::absolute(crate::gguf::first_shard(Path::new(name))).unwrap_or_default();
    let found =
        Item::all()?.into_iter().find(|item| item.name.eq_ignore_ascii_case(name) || Path::new(&item.name) == path);
    found.ok_or_else(|| Error::Usage(format!("nothing is kept as {name}; `stratac cache` lists the names")))
}

fn remove(item: &Item, downloads: bool) -> Result<()> {
    let stays = |path: &Path, error| Error::file(path, format!("cannot be removed: {error}; stop what is using it"));
    let mut files = store::files_under(&item.folder);
    if downloads {
        files.splice(..0, item.downloads.iter().cloned());
    } else if !item.downloads.is_empty() {
        // The record stays, so that the download can still be listed and removed.
        files.retain(|file| !file.ends_with(store::ABOUT));
    }
    files.iter().try_for_each(|file| std::fs::remove_file(file).map_err(|error| stays(file, error)))?;
    if store::files_under(&item.folder).is_empty() {
        std::fs::remove_dir_all(&item.folder).map_err(|error| stays(&item.folder, error))?;
    }
    let freed = item.bytes + if downloads { item.download_bytes } else { 0 };
    console::log(&format!("Removed {} of {}", size(freed), item.name));
    Ok(())
}
