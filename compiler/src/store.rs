//! What is kept in the user's cache folder: a folder for each model, beside headers, kernels and NVRTC.

use crate::{Error, Result, hub};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use std::path::{Path, PathBuf};
use strata_command::paths::folder_of;
use strata_command::staged;

pub const ABOUT: &str = "about.json";

pub fn root() -> Result<PathBuf> {
    strata_system::cache_folder().ok_or_else(|| Error::Usage("this user has no home folder to keep models in".into()))
}

/// Headers and listings from the Hub.
pub fn headers_folder() -> Result<PathBuf> {
    Ok(root()?.join("headers"))
}

/// One model's packs and plans, and the record of its download.
pub struct Entry {
    pub folder: PathBuf,
    pub about: About,
}

#[derive(Default, Deserialize, Serialize)]
pub struct About {
    /// A name on the Hub, or a path.
    pub name: String,
    pub repository: Option<String>,
    #[serde(default)]
    pub files: Vec<hub::File>,
}

impl Entry {
    /// Nothing is written yet. Models of the same `identity` share the folder.
    pub fn new(name: &str, identity: &str) -> Result<Self> {
        let last = identity.rsplit(['/', '\\']).next().unwrap_or_default();
        let plain: String = last.replace(|c: char| !c.is_ascii_alphanumeric(), "-").chars().take(48).collect();
        let folder =
            root()?.join("models").join(format!("{plain}-{}", &blake3::hash(identity.as_bytes()).to_hex()[..8]));
        let about = read_json(&folder.join(ABOUT)).unwrap_or(About { name: name.into(), ..About::default() });
        Ok(Self { folder, about })
    }

    pub fn all() -> Result<Vec<Self>> {
        let entry = |folder: PathBuf| {
            let name = folder.file_name().unwrap_or_default().to_string_lossy().into_owned();
            Self { about: read_json(&folder.join(ABOUT)).unwrap_or(About { name, ..About::default() }), folder }
        };
        Ok(children(&root()?.join("models")).into_iter().filter(|folder| folder.is_dir()).map(entry).collect())
    }

    pub fn save(&self) -> Result<()> {
        write_json(&self.folder.join(ABOUT), &self.about)
    }

    pub fn remove_if_unused(&self) {
        let about = self.folder.join(ABOUT);
        if children(&self.folder) == [&*about] && read_json::<About>(&about).is_some_and(|about| about.files.is_empty())
        {
            _ = std::fs::remove_file(about).and_then(|()| std::fs::remove_dir(&self.folder));
        }
    }

    pub fn record_download(mut self, repository: &str, files: &[hub::File]) -> Result<()> {
        self.about.repository = Some(repository.into());
        self.about.files.retain(|known| files.iter().all(|file| file.sha256 != known.sha256));
        self.about.files.extend_from_slice(files);
        self.save()
    }
}

pub fn create_folder_of(path: &Path) -> Result<()> {
    let folder = folder_of(path);
    std::fs::create_dir_all(folder).map_err(|error| Error::file(folder, format!("cannot be written to: {error}")))
}

pub fn write_json(path: &Path, value: &impl Serialize) -> Result<()> {
    create_folder_of(path)?;
    staged::write(path, &serde_json::to_vec(value).map_err(|error| Error::file(path, error))?)
}

/// Whatever is missing or damaged here can be made again.
pub fn read_json<T: DeserializeOwned>(path: &Path) -> Option<T> {
    serde_json::from_slice(&std::fs::read(path).ok()?).ok()
}

pub fn children(folder: &Path) -> Vec<PathBuf> {
    let mut paths: Vec<_> = folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path()).collect();
    paths.sort();
    paths
}

/// A link counts as a file, and is not followed.
pub fn files_under(folder: &Path) -> Vec<PathBuf> {
    let below = |path: PathBuf| if path.is_dir() && !path.is_symlink() { files_under(&path) } else { vec![path] };
    children(folder).into_iter().flat_map(below).collect()
}
