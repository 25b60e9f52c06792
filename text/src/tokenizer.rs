//! Byte-level BPE.

use crate::merge::{Merge, Merger, Merges};
use crate::segments::SegmentCache;
use crate::split::Splitter;
use crate::{Error, HashMap};
use aho_corasick::{AhoCorasick, MatchKind};
use std::borrow::Cow;
use strata_plan::{TokenKind, Vocabulary};
use unicode_normalization::{IsNormalized, UnicodeNormalization, is_nfc_quick};

pub struct Tokenizer {
    /// Token `t` is `bytes[offsets[t]..offsets[t + 1]]`.
    bytes: Vec<u8>,
    offsets: Vec<usize>,
    kinds: Vec<TokenKind>,
    /// Some vocabularies lack a few bytes, which are then left out.
    byte_tokens: [Option<u32>; 256],
    merges: Merges,
    /// Empty unless the splitter takes tokens whole.
    whole: HashMap<Box<[u8]>, u32>,
    splitter: Splitter,
    pub(crate) specials: AhoCorasick,
    special_tokens: Vec<u32>,
    normalize_nfc: bool,
    pub(crate) begin: Option<u32>,
    add_begin: bool,
    ends: Vec<u32>,
    cache: SegmentCache,
}

impl Tokenizer {
    pub fn new(vocabulary: &Vocabulary) -> Result<Self, Error> {
        let Vocabulary { splitter, tokens, kinds, merges, normalize_nfc, begin, add_begin, ends } = vocabulary;
        let splitter = Splitter::new(splitter)?;
        let count = tokens.len();
        if kinds.len() != count {
            return Err(Error::Vocabulary(format!("it has {count} tokens but {} token types", kinds.len())));
        }
        if let Some(token) = begin.iter().chain(ends).find(|&&token| token as usize >= count) {
            return Err(Error::Vocabulary(format!("it names token {token} as a begin or end, but has {count} tokens")));
        }

        let alphabet = alphabet();
        let byte_of: HashMap<char, u8> = alphabet.into_iter().zip(0..=u8::MAX).collect();
        let mut ids = HashMap::with_capacity_and_hasher(count, Default::default());
        let (mut bytes, mut offsets, mut special_tokens) = (Vec::new(), vec![0], Vec::new());
        for ((id, token), kind) in (0u32..).zip(tokens).zip(kinds) {
            match kind {
                TokenKind::Normal => {
                    ids.entry(token.as_str()).or_insert(id);
                    for letter in token.chars() {
                        match byte_of.get(&letter) {
                            Some(&byte) => bytes.push(byte),
                            None => bytes.extend(letter.encode_utf8(&mut [0; 4]).bytes()),
                        }
                    }
                }
                TokenKind::Control | TokenKind::UserDefined if !token.is_empty() => {
                    special_tokens.push(id);
                    bytes.extend(token.bytes());
                }
                _ => {}
            }
            offsets.push(bytes.len());
        }
        let specials = AhoCorasick::builder()
            .match_kind(MatchKind::LeftmostLongest)
            .build(special_tokens.iter().map(|&id| &tokens[id as usize]))
            .map_err(|error| Error::Vocabulary(format!("its special tokens cannot be searched for: {error}")))?;
        let spelling = |id: u32| bytes[offsets[id as usize]..offsets[id as usize + 1]].into();
        let whole = ids.values().filter(|_| splitter.takes_whole).map(|&id| (spelling(id), id)).collect();

        Ok(Self {
            byte_tokens: alphabet.map(|letter| ids.get(&*letter.encode_utf8(&mut [0; 4])).copied()),
            merges: read_merges(merges, &ids)?,
            bytes,
            offsets,
            kinds: kinds.clone(),
            whole,
            splitter,
            specials,
            special_tokens,
            normalize_nfc: *normalize_nfc,
            begin: *begin,
            add_begin: *add_begin,
            ends: ends.clone(),
            cache: SegmentCache::default(),
        })
    }

    pub fn token_count(&self) -> u32 {
        self.kinds.len() as u32
    }

    /// Empty for an unused token. A token's bytes need not be whole characters.
    pub fn bytes(&self, token: u32) -> &[u8] {
        match self.offsets.get(token as usize..token as usize + 2) {
            Some(&[start, end]) => &self.bytes[start..end],
            _ => &[],
        }
    }

    pub fn kind(&self, token: u32) -> TokenKind {
        self.kinds.get(token as usize).copied().unwrap_or(TokenKind::Unused)
    }

    /// The tokens that end an answer.
    pub fn ends(&self) -> &[u32] {
        &self.ends
    }

    /// The control or user-defined token that is spelt `text`.
    pub fn special(&self, text: &str) -> Option<u32> {
        self.special_tokens.iter().copied().find(|&token| self.bytes(token) == text.as_bytes())
    }

    /// Encodes a whole prompt, in which special-token text means the token.
    pub fn encode(&self, prompt: &str) -> Vec<u32> {
        self.encode_prompt(prompt, |text| text.into())
    }

    /// Encodes text that has no special meaning, whatever it spells.
    pub fn encode_plain(&self, text: &str) -> Vec<u32> {
        let mut tokens = Vec::new();
        self.append_plain(text, &mut Merger::default(), &mut tokens);
        tokens
    }

    /// `plain` gives the true text of what lies between special tokens.
    pub(crate) fn encode_prompt(&self, prompt: &str, plain: fn(&str) -> Cow<str>) -> Vec<u32> {
        let (mut tokens, mut merger, mut start) = (Vec::new(), Merger::default(), 0);
        let mut append = |text, tokens: &mut Vec<u32>| {
            let text = plain(text);
            self.cache.append(&text, tokens, |tokens| self.append_plain(&text, &mut merger, tokens));
        };
        for found in self.specials.find_iter(prompt) {
            append(&prompt[start..found.start()], &mut tokens);
            tokens.push(self.special_tokens[found.pattern()]);
            start = found.end();
        }
        append(&prompt[start..], &mut tokens);
        if let Some(begin) = self.begin.filter(|begin| self.add_begin && tokens.first() != Some(begin)) {
            tokens.insert(0, begin);
        }
        tokens
    }

    fn append_plain(&self, text: &str, merger: &mut Merger, tokens: &mut Vec<u32>) {
        let changes = self.normalize_nfc && is_nfc_quick(text.chars()) != IsNormalized::Yes;
        let text = if changes { Cow::Owned(text.nfc().collect()) } else { Cow::Borrowed(text) };
        self.splitter.split(&text, |piece| match self.whole.get(piece.as_bytes()) {
            Some(&token) => tokens.push(token),
            None => {
                let bytes = piece.bytes().filter_map(|byte| self.byte_tokens[usize::from(byte)]);
                merger.merge(&self.merges, bytes, tokens);
            }
        });
    }
}

/// GPT-2's printable letter for each byte.
fn alphabet() -> [char; 256] {
    let mut substitutes = '\u{100}'..;
    std::array::from_fn(|byte| match byte {
        33..=126 | 161..=172 | 174..=255 => char::from(byte as u8),
        _ => substitutes.next().expect("the range has no end"),
    })
}

fn read_merges(lines: &[String], ids: &HashMap<&str, u32>) -> Result<Merges, Error> {
    let mut merges = Merges::with_capacity_and_hasher(lines.len(), Default::default());
    let mut joined = String::new();
    for (rank, line) in (0..).zip(lines) {
        let Some((left, right)) = line.split_once(' ') else {
            return Err(Error::Vocabulary(format!("merge {rank}, `{line}`, is not two tokens and a space")));
        };
        joined.clear();
        joined.extend([left, right]);
        // A merge that involves a special or missing token can never apply to plain text.
        if let (Some(&left), Some(&right), Some(&token)) = (ids.get(left), ids.get(right), ids.get(joined.as_str())) {
            merges.entry((left, right)).or_insert(Merge { rank, token });
        }
    }
    Ok(merges)
}
