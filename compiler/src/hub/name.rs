//! `OWNER/REPO[:QUANT]`, and telling it from a path.

use std::fmt;
use std::path::Path;

/// As a browser and Ollama spell it.
const HOSTS: [&str; 4] = ["https://huggingface.co/", "https://hf.co/", "huggingface.co/", "hf.co/"];
const FILE_ENDINGS: [&str; 5] = [".gguf", ".toml", ".headers", ".pack", ".sp"];

#[derive(Clone, Debug, PartialEq)]
pub struct Name {
    /// `OWNER/REPO`.
    pub repository: String,
    /// A quantisation, or a file's name.
    pub tag: Option<String>,
}

impl Name {
    /// `None` for what looks like a file, or starts with the name of something in `folder`.
    pub fn parse(text: &Path, folder: &Path) -> Option<Self> {
        let text = text.to_str()?;
        let bare = HOSTS.iter().find_map(|host| text.strip_prefix(host)).map(|rest| rest.trim_end_matches('/'));
        let name = bare.unwrap_or(text);
        let (repository, tag) = name.split_once(':').map_or((name, None), |(repository, tag)| (repository, Some(tag)));
        let (owner, model) = repository.split_once('/')?;
        let is_word = |word: &str| {
            word.starts_with(|c: char| c.is_ascii_alphanumeric())
                && word.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
        };
        let is_file = tag.is_none() && FILE_ENDINGS.iter().any(|ending| model.to_lowercase().ends_with(ending));
        let is_local = bare.is_none() && (is_file || folder.join(owner).exists());
        let tag = tag.filter(|tag| !tag.is_empty()).map(String::from);
        (is_word(owner) && is_word(model) && !is_local).then(|| Self { repository: repository.into(), tag })
    }
}

impl fmt::Display for Name {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{}", self.repository)?;
        self.tag.iter().try_for_each(|tag| write!(formatter, ":{tag}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_told_from_a_path() {
        let folder = tempfile::tempdir().unwrap();
        std::fs::create_dir(folder.path().join("models")).unwrap();
        let parse = |text: &str| Name::parse(text.as_ref(), folder.path()).map(|name| name.to_string());
        for text in ["a/Qwen3.8-GGUF", "a/b:UD-IQ4_XS", "a/b:Q2_0/m.gguf"] {
            assert_eq!(parse(text).as_deref(), Some(text));
        }
        assert_eq!(parse("https://huggingface.co/a/b/").as_deref(), Some("a/b"));
        assert_eq!(parse("hf.co/models/b:Q8_0").as_deref(), Some("models/b:Q8_0"));
        for text in ["models/b", "a/b.gguf", "a/b.TOML", "./a", "../a", "/a/b", "~/a", "a/b/c", "a/..", "C:/a", "none"]
        {
            assert_eq!(parse(text), None, "{text}");
        }
    }
}
