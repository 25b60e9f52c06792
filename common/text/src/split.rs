//! Cuts text into the pieces that are merged one by one.
//!
//! Every published pattern ends in `\s+(?!\S)|\s+`. That look-ahead is done by hand, so that the rest can run on a
//! finite automaton, in linear time.

use crate::Error;
use regex_automata::meta::Regex;
use regex_automata::{Anchored, Input};

const QWEN35: &str =
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+";
const QWEN2: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+";
const LLAMA: &str =
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+";
const GPT2: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+";

/// One way to split, under each `tokenizer.ggml.pre` that llama.cpp gives it.
struct Kind {
    names: &'static [&'static str],
    pattern: &'static str,
    digits_alone: bool,
    takes_whole: bool,
}

const fn kind(names: &'static [&'static str], pattern: &'static str) -> Kind {
    Kind { names, pattern, digits_alone: false, takes_whole: false }
}

const KINDS: [Kind; 6] = [
    kind(&["qwen35"], QWEN35),
    kind(&["qwen2", "deepseek-r1-qwen", "hunyuan", "kormo", "megrez", "stablelm2"], QWEN2),
    Kind { takes_whole: true, ..kind(&["llama-bpe", "llama3", "llama-v3", "falcon3", "lfm2", "midm-2.0"], LLAMA) },
    kind(&["smaug-bpe", "dbrx", "glm4", "chatglm-bpe"], LLAMA),
    kind(&["gpt-2", "granite-docling", "mellum", "mpt", "olmo", "phi-2"], GPT2),
    Kind { digits_alone: true, ..kind(&["smollm", "refact", "starcoder"], GPT2) },
];

/// The supported values of `tokenizer.ggml.pre`.
pub fn splitter_names() -> impl Iterator<Item = &'static str> {
    KINDS.iter().flat_map(|kind| kind.names).copied()
}

fn kind_named(name: &str) -> Option<&'static Kind> {
    KINDS.iter().find(|kind| kind.names.contains(&name))
}

pub(crate) struct Splitter {
    /// The named pattern, then `\s+`.
    patterns: Regex,
    digits_alone: bool,
    /// A piece that is itself a token is not merged.
    pub takes_whole: bool,
}

impl Splitter {
    pub fn new(name: &str) -> Result<Self, Error> {
        let unknown = || Error::Vocabulary(format!("its splitter (tokenizer.ggml.pre) is the unknown `{name}`"));
        let &Kind { pattern, digits_alone, takes_whole, .. } = kind_named(name).ok_or_else(unknown)?;
        let patterns = Regex::new_many(&[pattern, r"\s+"]).expect("the patterns are valid");
        Ok(Self { patterns, digits_alone, takes_whole })
    }

    pub fn split<'a, E>(&self, text: &'a str, mut each: impl FnMut(&'a str) -> Result<(), E>) -> Result<(), E> {
        let mut start = 0;
        if self.digits_alone {
            for (at, digit) in text.match_indices(char::is_numeric) {
                self.split_by_pattern(&text[start..at], &mut each)?;
                each(digit)?;
                start = at + digit.len();
            }
        }
        self.split_by_pattern(&text[start..], &mut each)
    }

    fn split_by_pattern<'a, E>(
        &self,
        mut text: &'a str,
        each: &mut impl FnMut(&'a str) -> Result<(), E>,
    ) -> Result<(), E> {
        while let Some(found) = self.patterns.search_half(&Input::new(text).anchored(Anchored::Yes)) {
            let mut end = found.offset();
            if found.pattern().as_usize() == 1 && end < text.len() {
                // The last of several spaces goes with what follows.
                end = Some(text.floor_char_boundary(end - 1)).filter(|&last| last > 0).unwrap_or(end);
            }
            each(&text[..end])?;
            text = &text[end..];
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn agrees_with_a_backtracking_engine_on_the_published_patterns() {
        let atoms =
            [" ", " ", "\n", "\r", "\t", "\u{a0}", "a", "S", "'", "ll", "7", "½", "é", "\u{301}", "你", ".", "🦙"];
        for name in ["qwen35", "qwen2", "gpt-2", "smollm", "llama-bpe"] {
            let splitter = Splitter::new(name).unwrap();
            let oracle =
                fancy_regex::Regex::new(&format!(r"{}|\s+(?!\S)|\s+", kind_named(name).unwrap().pattern)).unwrap();
            let digits = fancy_regex::Regex::new(if name == "smollm" { r"\p{N}|\P{N}+" } else { "(?s).+" }).unwrap();
            let mut random = fastrand::Rng::with_seed(1);
            for _ in 0..400 {
                let text: String = (0..24).map(|_| atoms[random.usize(..atoms.len())]).collect();
                let parts = digits.find_iter(&text).map(|part| part.unwrap().as_str());
                let expected: Vec<_> =
                    parts.flat_map(|part| oracle.find_iter(part)).map(|m| m.unwrap().as_str()).collect();
                let mut pieces = Vec::new();
                let Ok(()) = splitter.split(&text, |piece| {
                    pieces.push(piece);
                    Ok::<_, std::convert::Infallible>(())
                });
                assert_eq!(pieces, expected, "{name}");
            }
        }
    }
}
