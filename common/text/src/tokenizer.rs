//! Byte-level BPE.

use crate::merge::{Merge, Merger, Merges};
use crate::segments::SegmentCache;
use crate::shield::Shield;
use crate::split::Splitter;
use crate::{Error, HashMap, Meter, Unmetered};
use std::borrow::Cow;
use strata_plan::{TokenKind, Vocabulary};
use unicode_normalization::{IsNormalized, UnicodeNormalization, is_nfc_quick};

/// A token in a list that may have to grow.
const BYTES_PER_TOKEN: usize = 8;
const PIECES_BETWEEN_POLLS: usize = 1024;

/// When to give up on a text.
#[derive(Clone, Copy)]
pub struct Bounds<'a> {
    pub tokens: usize,
    pub meter: &'a dyn Meter,
}

impl Bounds<'_> {
    pub const NONE: Self = Bounds { tokens: usize::MAX, meter: &Unmetered };
}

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
    pub(crate) shield: Shield,
    /// The bytes in the longest token.
    longest: usize,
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
        let shield = Shield::new(&special_tokens.iter().map(|&id| tokens[id as usize].as_str()).collect::<Vec<_>>())?;
        let spelling = |id: u32| bytes[offsets[id as usize]..offsets[id as usize + 1]].into();
        let whole = ids.values().filter(|_| splitter.takes_whole).map(|&id| (spelling(id), id)).collect();

        Ok(Self {
            byte_tokens: alphabet.map(|letter| ids.get(&*letter.encode_utf8(&mut [0; 4])).copied()),
            merges: read_merges(merges, &ids)?,
            longest: offsets.windows(2).map(|pair| pair[1] - pair[0]).fold(1, usize::max),
            bytes,
            offsets,
            kinds: kinds.clone(),
            whole,
            splitter,
            shield,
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
        self.with_begin(self.encode_within(prompt, true, Bounds::NONE).expect("there are no bounds"))
    }

    /// Encodes text that has no special meaning, whatever it spells.
    pub fn encode_plain(&self, text: &str) -> Vec<u32> {
        self.encode_within(text, false, Bounds::NONE).expect("there are no bounds")
    }

    /// Adds no begin token. With `specials`, special-token text means the token.
    pub fn encode_within(&self, text: &str, specials: bool, bounds: Bounds) -> Result<Vec<u32>, Error> {
        if specials {
            return self.encode_marked(text, |text| text.into(), bounds);
        }
        let (mut tokens, mut encoder) = (Vec::new(), Encoder::new(self, text, bounds));
        encoder.append(text, &mut tokens)?;
        encoder.check(tokens.len())?;
        Ok(tokens)
    }

    /// Puts the begin token first, if the vocabulary asks for one.
    pub fn with_begin(&self, mut tokens: Vec<u32>) -> Vec<u32> {
        if let Some(begin) = self.begin.filter(|begin| self.add_begin && tokens.first() != Some(begin)) {
            tokens.insert(0, begin);
        }
        tokens
    }

    /// `plain` gives the true text of what lies between special tokens.
    pub(crate) fn encode_marked(
        &self,
        prompt: &str,
        plain: fn(&str) -> Cow<str>,
        bounds: Bounds,
    ) -> Result<Vec<u32>, Error> {
        let (mut tokens, mut encoder, mut start) = (Vec::new(), Encoder::new(self, prompt, bounds), 0);
        let specials = self.shield.specials.find_iter(prompt);
        let specials = specials.map(|found| (found.range(), Some(self.special_tokens[found.pattern()])));
        for (range, special) in specials.chain([(prompt.len()..prompt.len(), None)]) {
            let text = plain(&prompt[start..range.start]);
            self.cache.append(&text, &mut tokens, |tokens| encoder.append(&text, tokens))?;
            tokens.extend(special);
            (start, encoder.read) = (range.end, range.end);
            encoder.check(tokens.len())?;
        }
        Ok(tokens)
    }
}

/// The work on one text.
struct Encoder<'a> {
    tokenizer: &'a Tokenizer,
    bounds: Bounds<'a>,
    merger: Merger,
    /// Bytes in the text, and those of them that have become tokens.
    length: usize,
    read: usize,
    /// The tokens whose memory the meter has granted.
    granted: usize,
}

impl<'a> Encoder<'a> {
    fn new(tokenizer: &'a Tokenizer, text: &str, bounds: Bounds<'a>) -> Self {
        Self { tokenizer, bounds, merger: Merger::default(), length: text.len(), read: 0, granted: 0 }
    }

    fn check(&mut self, tokens: usize) -> Result<(), Error> {
        if tokens > self.bounds.tokens {
            let rest = self.length.saturating_sub(self.read) as f64 / self.read.max(1) as f64;
            return Err(Error::TooLong(tokens + (tokens as f64 * rest) as usize));
        }
        let granted = std::mem::replace(&mut self.granted, tokens);
        Ok(self.bounds.meter.take(tokens.saturating_sub(granted) * BYTES_PER_TOKEN)?)
    }

    fn append(&mut self, text: &str, tokens: &mut Vec<u32>) -> Result<(), Error> {
        let (tokenizer, meter) = (self.tokenizer, self.bounds.meter);
        let changes = tokenizer.normalize_nfc && is_nfc_quick(text.chars()) != IsNormalized::Yes;
        if changes {
            // Normal text may be three times as long, and a run of marks is sorted in memory.
            meter.take(6 * text.len())?;
        }
        let text = if changes { Cow::Owned(text.nfc().collect()) } else { Cow::Borrowed(text) };
        let mut pieces = 0usize;
        tokenizer.splitter.split(&text, |piece| {
            (pieces, self.read) = (pieces + 1, self.read + piece.len());
            // A word that cannot fit even in the longest tokens is not merged.
            let least = tokens.len() + piece.len() / tokenizer.longest;
            if least > self.bounds.tokens || pieces.is_multiple_of(PIECES_BETWEEN_POLLS) {
                self.check(least)?;
            }
            match tokenizer.whole.get(piece.as_bytes()) {
                Some(&token) => tokens.push(token),
                None => {
                    self.merger.reserve(piece.len(), meter)?;
                    let bytes = piece.bytes().filter_map(|byte| tokenizer.byte_tokens[usize::from(byte)]);
                    self.merger.merge(&tokenizer.merges, bytes, meter, tokens)?;
                }
            }
            Ok(())
        })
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
