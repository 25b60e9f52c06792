//! Collects the tokenizer, the chat template and the sampling defaults from a model's keys.

use crate::Result;
use crate::gguf::Gguf;
use strata_plan::{SamplingDefaults, Text, TokenKind, Vocabulary};

const TOKENS: &str = "tokenizer.ggml.tokens";

/// Control tokens that end a turn, whether or not the file says so.
const END_OF_TURN: [&str; 7] =
    ["<|im_end|>", "<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<end_of_turn>"];

/// What can be checked without decoding the vocabulary.
pub(crate) fn check(file: &Gguf, logits: u32) -> Result<()> {
    let model: String = file.required("tokenizer.ggml.model")?;
    if model != "gpt2" {
        return Err(file.error(format!("the tokenizer is {model:?}, and only byte-level BPE (\"gpt2\") is supported")));
    }
    match file.array_length(TOKENS) {
        None => Err(file.missing(TOKENS)),
        Some(tokens) if tokens > logits as usize => {
            Err(file.error(format!("the tokenizer has {tokens} tokens, but token_embd.weight has {logits} rows")))
        }
        Some(_) => Ok(()),
    }
}

/// Refuses a draft file that was made for another vocabulary.
pub(crate) fn check_draft(model: &Gguf, draft: &Gguf) -> Result<()> {
    match (model.array_length(TOKENS), draft.array_length(TOKENS)) {
        (Some(expected), Some(tokens)) if tokens != expected => {
            Err(draft.error(format!("a draft for another model: it has {tokens} tokens, and the model has {expected}")))
        }
        _ => Ok(()),
    }
}

pub(crate) fn read(file: &Gguf, logits: u32) -> Result<Text> {
    let text = Text {
        vocabulary: vocabulary(file, logits)?,
        chat_template: file.get("tokenizer.chat_template")?,
        sampling: sampling(file),
    };
    strata_text::probe(&text).map_err(|cause| file.error(cause))?;
    Ok(text)
}

fn vocabulary(file: &Gguf, logits: u32) -> Result<Vocabulary> {
    let strings = |key| file.list::<String>(key)?.ok_or_else(|| file.missing(key));
    let mut tokens = strings(TOKENS)?;
    let types = file.list::<u32>("tokenizer.ggml.token_type")?.unwrap_or_else(|| vec![1; tokens.len()]);
    if types.len() != tokens.len() {
        return Err(file.error(format!("the tokenizer has {} tokens, but {} token types", tokens.len(), types.len())));
    }
    let kind = |id| match id {
        2 | 3 => TokenKind::Control,
        4 => TokenKind::UserDefined,
        5 => TokenKind::Unused,
        _ => TokenKind::Normal,
    };
    let mut kinds: Vec<_> = types.into_iter().map(kind).collect();

    let special = |name: &str| {
        let key = format!("tokenizer.ggml.{name}_token_id");
        match file.get::<u32>(&key)? {
            Some(id) if id as usize >= tokens.len() => {
                Err(file.error(format!("{key} is {id}, but the tokenizer has {} tokens", tokens.len())))
            }
            id => Ok(id),
        }
    };
    let begin = special("bos")?;
    let named = [special("eos")?, special("eot")?, special("eom")?].into_iter().flatten();
    let known = (0..).zip(tokens.iter().zip(&kinds));
    let known =
        known.filter(|(_, (token, kind))| **kind == TokenKind::Control && END_OF_TURN.contains(&token.as_str()));
    let mut ends = Vec::new();
    for id in named.chain(known.map(|(id, _)| id)) {
        if !ends.contains(&id) {
            ends.push(id);
        }
    }

    // The embedding may have been padded with rows that no token names.
    tokens.extend((tokens.len()..logits as usize).map(|id| format!("[PAD{id}]")));
    kinds.resize(tokens.len(), TokenKind::Unused);
    let splitter: String = file.required("tokenizer.ggml.pre")?;
    // Files of Llama 3 leave the key out, yet need the token.
    let add_begin = file.get("tokenizer.ggml.add_bos_token")?.unwrap_or(splitter == "llama-bpe") && begin.is_some();
    Ok(Vocabulary {
        splitter,
        tokens,
        kinds,
        merges: strings("tokenizer.ggml.merges")?,
        normalize_nfc: file.get("tokenizer.ggml.normalizer.nfc")?.unwrap_or(false),
        begin,
        add_begin,
        ends,
    })
}

/// These are only advice, so a value that makes no sense is left out.
fn sampling(file: &Gguf) -> SamplingDefaults {
    let number = |name: &str, most: f32| {
        file.get::<f32>(&format!("general.sampling.{name}")).ok().flatten().filter(|value| (0.0..=most).contains(value))
    };
    SamplingDefaults {
        temperature: number("temp", f32::MAX),
        top_k: file.get("general.sampling.top_k").ok().flatten(),
        top_p: number("top_p", 1.0).filter(|&share| share > 0.0),
        min_p: number("min_p", 1.0),
    }
}
