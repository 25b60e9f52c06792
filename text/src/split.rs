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

pub(crate) struct Splitter {
    /// The named pattern, then `\s+`.
    patterns: Regex,
    digits_alone: bool,
    /// A piece that is itself a token is not merged.
    pub takes_whole: bool,
}

impl Splitter {
    pub fn new(name: &str) -> Result<Self, Error> {
        let pattern = pattern(name).ok_or_else(|| {
            Error::Vocabulary(format!(
                "its splitter (tokenizer.ggml.pre) is `{name}`; supported are qwen35, qwen2, gpt-2, smollm, refact and llama-bpe"
            ))
        })?;
        let patterns = Regex::new_many(&[pattern, r"\s+"]).expect("the patterns are valid");
        Ok(Self { patterns, digits_alone: matches!(name, "smollm" | "refact"), takes_whole: pattern == LLAMA })
    }

    pub fn split<'a>(&self, text: &'a str, mut each: impl FnMut(&'a str)) {
        let mut start = 0;
        if self.digits_alone {
            for (at, digit) in text.match_indices(char::is_numeric) {
                self.split_by_pattern(&text[start..at], &mut each);
                each(digit);
                start = at + digit.len();
            }
        }
        self.split_by_pattern(&text[start..], &mut each);
    }

    fn split_by_pattern<'a>(&self, mut text: &'a str, each: &mut impl FnMut(&'a str)) {
        while let Some(found) = self.patterns.search_half(&Input::new(text).anchored(Anchored::Yes)) {
            let mut end = found.offset();
            if found.pattern().as_usize() == 1 && end < text.len() {
                // The last of several spaces goes with what follows.
                end = Some(text.floor_char_boundary(end - 1)).filter(|&last| last > 0).unwrap_or(end);
            }
            each(&text[..end]);
            text = &text[end..];
        }
    }
}

fn pattern(name: &str) -> Option<&'static str> {
    match name {
        "qwen35" => Some(QWEN35),
        "qwen2" => Some(QWEN2),
        "gpt-2" | "smollm" | "refact" => Some(GPT2),
        "llama-bpe" => Some(LLAMA),
        _ => None,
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
            let oracle = fancy_regex::Regex::new(&format!(r"{}|\s+(?!\S)|\s+", pattern(name).unwrap())).unwrap();
            let digits = fancy_regex::Regex::new(if name == "smollm" { r"\p{N}|\P{N}+" } else { "(?s).+" }).unwrap();
            let mut state = 1u64;
            for _ in 0..400 {
                let mut text = String::new();
                for _ in 0..24 {
                    state = state.wrapping_mul(6364136223846793005).wrapping_add(1);
                    text += atoms[(state >> 33) as usize % atoms.len()];
                }
                let parts = digits.find_iter(&text).map(|part| part.unwrap().as_str());
                let expected: Vec<_> =
                    parts.flat_map(|part| oracle.find_iter(part)).map(|m| m.unwrap().as_str()).collect();
                let mut pieces = Vec::new();
                splitter.split(&text, |piece| pieces.push(piece));
                assert_eq!(pieces, expected, "{name}");
            }
        }
    }
}
