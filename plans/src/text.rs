//! What turns text into tokens and back.

#[derive(Clone, Debug, PartialEq)]
pub struct Text {
    pub vocabulary: Vocabulary,
    pub chat_template: Option<String>,
    pub sampling: SamplingDefaults,
}

/// A byte-level BPE vocabulary, spelt as in GGUF.
#[derive(Clone, Debug, PartialEq)]
pub struct Vocabulary {
    /// Names the patterns that split text before merging: `qwen35`.
    pub splitter: String,
    pub tokens: Vec<String>,
    pub kinds: Vec<TokenKind>,
    /// Two tokens and a space, best first.
    pub merges: Vec<String>,
    pub normalize_nfc: bool,
    pub begin: Option<u32>,
    pub add_begin: bool,
    /// Tokens that end an answer; the first is the template's `eos_token`.
    pub ends: Vec<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TokenKind {
    Normal,
    Control,
    UserDefined,
    Unused,
}

/// What the model's publisher recommends.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct SamplingDefaults {
    pub temperature: Option<f32>,
    pub top_k: Option<u32>,
    pub top_p: Option<f32>,
    pub min_p: Option<f32>,
}
