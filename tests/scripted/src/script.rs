//! The vocabulary, and how a prompt tells the model what to say.
//!
//! The last `[[HEX]]` in a prompt is the answer's UTF-8, from just inside the think block. `[[]]` has the model recite
//! its prompt, as token ids. With neither, it says letters that depend on all that it has read, and never stops.

use strata_plan::{SamplingDefaults, Text, TokenKind, Vocabulary};

/// Token `b` is the byte `b`, and these follow. Reading the last is a fault, where a script has it.
const SPECIALS: [&str; 10] = [
    "<|im_start|>",
    "<|im_end|>",
    "<think>",
    "</think>",
    "<tool_call>",
    "</tool_call>",
    "<tool_response>",
    "</tool_response>",
    "<|vision_start|>",
    "<|fault|>",
];
const TURN_START: u32 = 256;
const TURN_END: u32 = 257;
const THINK: u32 = 258;
const THINK_END: u32 = 259;
pub const FAULT: u32 = VOCABULARY - 1;
pub const VOCABULARY: u32 = 256 + SPECIALS.len() as u32;

pub fn text() -> Text {
    let mut substitutes = '\u{100}'..;
    let letter = |byte| match byte {
        33..=126 | 161..=172 | 174..=255 => char::from(byte).to_string(),
        _ => substitutes.next().into_iter().collect(),
    };
    let special_kinds =
        SPECIALS.map(|text| if text.contains('|') { TokenKind::Control } else { TokenKind::UserDefined });
    let vocabulary = Vocabulary {
        splitter: "qwen35".into(),
        tokens: (0..=u8::MAX).map(letter).chain(SPECIALS.map(String::from)).collect(),
        kinds: [TokenKind::Normal; 256].into_iter().chain(special_kinds).collect(),
        merges: Vec::new(),
        normalize_nfc: false,
        begin: None,
        add_begin: false,
        ends: vec![TURN_END],
    };
    Text {
        vocabulary,
        chat_template: Some(include_str!("template.jinja").into()),
        sampling: SamplingDefaults::default(),
    }
}

fn encode(mut bytes: &[u8]) -> Vec<u32> {
    let mut tokens = Vec::new();
    while let Some(&byte) = bytes.first() {
        let special = (256..).zip(SPECIALS).find(|(_, text)| bytes.starts_with(text.as_bytes()));
        let (token, length) = special.map_or((byte.into(), 1), |(token, text)| (token, text.len()));
        tokens.push(token);
        bytes = &bytes[length..];
    }
    tokens
}

/// Where in its script the model is, after some tokens.
#[derive(Clone, Default)]
pub struct Cursor {
    /// Where the digits of the latest script begin and end.
    digits: Option<(usize, Option<usize>)>,
    /// Just inside the latest turn's think block, or just after a script in a prompt that has no turns.
    start: usize,
    think_end: Option<usize>,
}

impl Cursor {
    /// Takes in the last of the tokens.
    pub fn advance(&mut self, tokens: &[u32]) {
        let (length, [open, close]) = (tokens.len(), [b'[', b']'].map(u32::from));
        match (tokens, &mut self.digits) {
            ([.., a, b], digits) if [*a, *b] == [open; 2] => *digits = Some((length, None)),
            ([.., a, b], Some((_, end @ None))) if [*a, *b] == [close; 2] => {
                (*end, self.start) = (Some(length - 2), length)
            }
            ([.., TURN_START], _) => self.think_end = None,
            ([.., THINK], _) => self.start = length + 1,
            ([.., THINK_END], _) => self.think_end = Some(length),
            _ => {}
        }
    }

    /// Changes whenever [`Self::script`] would.
    pub fn key(&self) -> Option<usize> {
        self.digits?.1.map(|_| self.start)
    }

    pub fn script(&self, tokens: &[u32]) -> Vec<u32> {
        let Some((start, Some(end))) = self.digits else { return Vec::new() };
        if start == end {
            return encode(format!("\n</think>\n\n{:?}", &tokens[..self.start.min(tokens.len())]).as_bytes());
        }
        let digit = |token: u32| char::from_u32(token).and_then(|letter| letter.to_digit(16)).unwrap_or(0) as u8;
        encode(&tokens[start..end].chunks_exact(2).map(|pair| 16 * digit(pair[0]) + digit(pair[1])).collect::<Vec<_>>())
    }

    /// However the think block was closed, the script goes on from its own closing tag.
    pub fn next(&self, script: &[u32], length: usize) -> u32 {
        let index = match self.think_end.zip(script.iter().position(|&token| token == THINK_END)) {
            Some((closed, tag)) => tag + 1 + length - closed,
            None => length.saturating_sub(self.start),
        };
        script.get(index).copied().unwrap_or(TURN_END)
    }
}
