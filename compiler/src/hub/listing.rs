//! The GGUF files of a repository at one commit, and the models that they make up.

use super::cache::Repository;
use super::client::{CLIENT, Failure, GATED};
use super::{Name, Remote};
use crate::{Error, Result, gguf};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::path::Path;
use strata_command::console::log;
use strata_command::paths::has_extension;

/// Of a thousand files each.
const MAX_PAGES: usize = 100;

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct File {
    /// In the repository, with `/`.
    pub path: String,
    pub bytes: u64,
    /// Unknown for a file that another program has put in the cache without a link.
    pub sha256: Option<String>,
}

impl File {
    fn name(&self) -> String {
        self.path.rsplit('/').next().unwrap_or_default().to_lowercase()
    }

    pub(super) fn is_image_encoder(&self) -> bool {
        self.name().contains("mmproj") && has_extension(Path::new(&self.path), "gguf")
    }
}

#[derive(Deserialize)]
struct Revision {
    sha: String,
}

#[derive(Deserialize)]
struct Entry {
    path: String,
    #[serde(default)]
    size: u64,
    lfs: Option<Lfs>,
}

#[derive(Deserialize)]
struct Lfs {
    oid: String,
}

pub struct Listing {
    pub repository: Repository,
    pub commit: String,
    pub files: Vec<File>,
    /// The Hub gave no list, so this is the cache's.
    pub is_offline: bool,
}

pub fn is_hash(text: &str, digits: usize) -> bool {
    text.len() == digits && text.bytes().all(|digit| matches!(digit, b'0'..=b'9' | b'a'..=b'f'))
}

/// Whether a path stays inside its folder, on either system.
pub fn is_safe(path: &str) -> bool {
    let is_plain = |part: &str| {
        !part.is_empty() && !part.ends_with(['.', ' ']) && !part.contains(|c: char| c.is_control() || "\\:".contains(c))
    };
    path.split('/').all(is_plain)
}

impl Listing {
    /// From the Hub, or from the cache if that gives none.
    pub fn of(name: &Name) -> Result<Self> {
        let repository = Repository::new(&name.repository)?;
        let answer = ask(&name.repository);
        let is_offline = answer.is_err();
        let (commit, files) = match answer {
            Ok(listed) => listed,
            Err(failure) => {
                let cached = repository.listing().ok_or_else(|| Error::file(name.to_string(), &failure))?;
                log(&format!("Using what the cache has of {}, since {failure}", name.repository));
                cached
            }
        };
        Ok(Self { repository, commit, files, is_offline })
    }

    /// Its models, or its draft blocks, the smallest first.
    pub fn remotes(&self, drafts: bool) -> Vec<Remote> {
        let mut groups = BTreeMap::<_, Vec<File>>::new();
        for file in &self.files {
            let name = file.name();
            let is_other = file.is_image_encoder() || name.contains("imatrix");
            if has_extension(Path::new(&name), "gguf") && !is_other && name.starts_with("mtp-") == drafts {
                groups.entry(gguf::first_shard(Path::new(&file.path))).or_default().push(file.clone());
            }
        }
        let labels: Vec<_> = groups.keys().map(|first| label(first, drafts)).collect();
        let remote = |(mut shards, label): (Vec<File>, &String)| {
            shards.sort_by(|one, other| one.path.cmp(&other.path));
            let is_unique = labels.iter().filter(|other| other.eq_ignore_ascii_case(label)).count() == 1;
            let tag = if is_unique { label.clone() } else { shards[0].path.clone() };
            Remote {
                repository: self.repository.clone(),
                commit: self.commit.clone(),
                tag,
                shards,
                listed: self.files.clone(),
                is_offline: self.is_offline,
            }
        };
        let mut remotes: Vec<_> = groups.into_values().zip(&labels).map(remote).collect();
        remotes.sort_by_key(Remote::bytes);
        remotes
    }
}

/// The quantisation as people know it: the end of the file's name, or for a model with a folder of its own, that.
fn label(first_shard: &Path, is_draft: bool) -> String {
    let stem = gguf::stem(first_shard);
    let folder = first_shard.parent().and_then(Path::to_str).filter(|folder| !folder.is_empty() && !is_draft);
    if let Some(folder) = folder.filter(|folder| stem.to_lowercase().ends_with(&folder.to_lowercase())) {
        return folder.into();
    }
    let mut words = stem.rsplit(['-', '.']);
    match (words.next().unwrap_or_default(), words.next()) {
        (last, Some(kind @ ("UD" | "shared"))) => format!("{kind}-{last}"),
        (last, _) => last.into(),
    }
}

/// The one that `tag` names: by its label, else by a file's path or name, else by the end of its name.
pub fn find(remotes: &[Remote], name: &Name, tag: &str) -> Result<Remote> {
    let tag = tag.to_lowercase();
    let is_file = |remote: &Remote| {
        let mut paths = remote.shards.iter().map(|shard| shard.path.to_lowercase());
        paths.any(|path| path == tag || path.ends_with(&format!("/{tag}")))
    };
    let ends_so = |remote: &Remote| {
        let stem = gguf::stem(Path::new(&remote.shards[0].path)).to_lowercase();
        stem.strip_suffix(&tag).is_some_and(|rest| rest.is_empty() || rest.ends_with(['-', '.']))
    };
    let rules: [&dyn Fn(&Remote) -> bool; 3] = [&|remote| remote.tag.to_lowercase() == tag, &is_file, &ends_so];
    let mut matches = rules.iter().map(|rule| remotes.iter().filter(|remote| rule(remote)).collect::<Vec<_>>());
    let (cause, choices) = match matches.find(|found| !found.is_empty()) {
        Some(found) if found.len() == 1 => return Ok(found[0].clone()),
        Some(found) => ("could be several files", found),
        None => ("is not in the repository", remotes.iter().collect()),
    };
    let tags: Vec<_> = choices.iter().map(|remote| remote.tag.as_str()).collect();
    Err(Error::Usage(format!("{name} {cause}; after the colon, give one of {}", tags.join(", "))))
}

fn ask(repository: &str) -> Result<(String, Vec<File>), Failure> {
    // A captive portal answers everything with a page of its own.
    fn parse<T: DeserializeOwned>(page: &[u8]) -> Result<T, Failure> {
        let odd =
            |error| Failure::Unreachable(format!("{} does not answer as the Hub does: {error}", CLIENT.endpoint), None);
        serde_json::from_slice(page).map_err(odd)
    }
    let api = format!("{}/api/models/{repository}", CLIENT.endpoint);
    let Revision { sha: commit } = parse(&CLIENT.page(&format!("{api}/revision/main"))?.0)?;
    if !is_hash(&commit, 40) {
        return Err(Failure::Refused("the Hub names its commit by something that is no hash".into()));
    }
    let (mut files, mut next) = (Vec::new(), Some(format!("{api}/tree/{commit}?recursive=true")));
    for _ in 0..MAX_PAGES {
        let Some(url) = next else { return Ok((commit, files)) };
        let page;
        (page, next) = CLIENT.page(&url)?;
        // Weights are always in LFS, which is what gives them a SHA-256.
        for Entry { path, size, lfs } in parse::<Vec<Entry>>(&page)? {
            match lfs {
                Some(Lfs { oid }) if oid.starts_with('*') => return Err(Failure::Refused(GATED.into())),
                Some(Lfs { oid }) if is_hash(&oid, 64) && is_safe(&path) => {
                    files.push(File { path, bytes: size, sha256: Some(oid) });
                }
                _ => {}
            }
        }
    }
    Err(Failure::Refused(format!("its list of files has more than {MAX_PAGES} pages")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tag_names_one_model_and_never_a_draft_or_an_image_encoder() {
        let paths = [
            "Q8_0/Next-Q8_0-00002-of-00002.gguf",
            "Q8_0/Next-Q8_0-00001-of-00002.gguf",
            "UD-Q4_K_XL/Next-UD-Q4_K_XL-00001-of-00001.gguf",
            "next.q5_k_m.gguf",
            "a-Q6_K.gguf",
            "b-Q6_K.gguf",
            "MTP/mtp-Next-Q4_K_M.gguf",
            "MTP/mtp-Next-shared-Q8_0.gguf",
            "mmproj-BF16.gguf",
        ];
        let files = paths.map(|path| File { path: path.into(), bytes: 1, sha256: None }).into();
        let listing =
            Listing { repository: Repository::new("a/b").unwrap(), commit: String::new(), files, is_offline: true };
        let find = |drafts, tag: &str| {
            let name = Name { repository: "a/b".into(), tag: Some(tag.into()) };
            find(&listing.remotes(drafts), &name, tag).map(|remote| remote.shards[0].path.clone())
        };
        for (tag, index) in
            [("q8_0", 1), ("Next-Q8_0-00002-of-00002.gguf", 1), ("Q4_K_XL", 2), ("Q5_K_M", 3), ("b-Q6_K", 5)]
        {
            assert_eq!(find(false, tag).unwrap(), paths[index]);
        }
        assert_eq!(find(true, "shared-Q8_0").unwrap(), paths[7]);
        for (tag, words) in
            [("Q4_K_M", "is not in"), ("BF16", "is not in"), ("K_XL", "is not in"), ("Q6_K", "a-Q6_K.gguf, b-")]
        {
            assert!(find(false, tag).unwrap_err().to_string().contains(words), "{tag}");
        }
    }
}
