//! Collects the tokenizer, the chat template and the sampling defaults from a model's keys.

use crate::arch::Architecture;
use crate::gguf::Gguf;
use crate::{Error, Result};
use std::collections::HashSet;
use std::path::{Path, PathBuf};
use strata_plan::{SamplingDefaults, Text, TokenKind, Vocabulary};

const TOKENS: &str = "tokenizer.ggml.tokens";
const SPLITTER: &str = "tokenizer.ggml.pre";
const END_TOKENS: &str = "tokenizer.ggml.eos_token_ids";

/// Control tokens that end a turn, whether or not the file says so.
const END_OF_TURN: [&str; 7] =
    ["<|im_end|>", "<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<end_of_turn>"];

/// Tags that Qwen's and other models write as one token each, and that the runtime looks for in their output.
const TAGS: [&str; 6] = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"];

/// A chat template that takes the place of the model's.
pub struct Template {
    pub(crate) path: PathBuf,
    source: String,
}

impl Template {
    /// `contents` is Jinja, or the JSON in which transformers keeps a template.
    pub(crate) fn new(path: &Path, contents: String) -> Result<Self> {
        let source = match serde_json::from_str::<serde_json::Map<_, _>>(&contents) {
            Ok(settings) => settings.get("chat_template").and_then(|source| source.as_str()).map(str::to_owned),
            Err(_) => Some(contents),
        };
        let source = source.ok_or_else(|| Error::file(path, "is JSON with no text under \"chat_template\""))?;
        Ok(Self { path: path.into(), source })
    }
}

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

pub(crate) fn read(file: &Gguf, logits: u32, template: Option<&Template>) -> Result<Text> {
    let chat_template = match template {
        Some(template) => Some(template.source.clone()),
        None => file.get("tokenizer.chat_template")?,
    };
    let text = Text { vocabulary: vocabulary(file, logits)?, chat_template, sampling: sampling(file) };
    let warning = strata_text::probe(&text).map_err(|cause| match (&cause, template) {
        (strata_text::Error::Template(_), Some(template)) => Error::file(&template.path, cause),
        (strata_text::Error::Template(_), None) => file.error(format!("{cause}; --chat-template FILE replaces it")),
        _ => file.error(cause),
    })?;
    warning.into_iter().for_each(warn);
    Ok(text)
}

fn warn(warning: &str) {
    strata_command::console::log(&format!("warning: {warning}"));
}

/// Converters write `default` where they did not recognise the tokenizer, and old ones wrote nothing.
fn splitter(file: &Gguf) -> Result<String> {
    const WAY: &str = "`gguf-new-metadata --pre-tokenizer NAME IN.gguf OUT.gguf`, from the gguf package, sets it";
    let named = file.get::<String>(SPLITTER)?.filter(|name| !matches!(name.as_str(), "" | "default"));
    let known = || strata_text::splitter_names().collect::<Vec<_>>().join(", ");
    match (named, Architecture::of(file)?.splitter) {
        (Some(name), _) if strata_text::splitter_names().any(|known| known == name) => Ok(name),
        (Some(name), _) => Err(file.error(format!(
            "{SPLITTER} is {name:?}, which is none of {}. If the model splits text as one of those does, {WAY}",
            known()
        ))),
        (None, Some(usual)) => {
            warn(&format!("{SPLITTER} names no pre-tokenizer, so the architecture's, {usual}, is used; {WAY}"));
            Ok(usual.into())
        }
        (None, None) => {
            Err(file.error(format!("{SPLITTER} names no pre-tokenizer; {WAY}. NAME is one of {}", known())))
        }
    }
}

/// A marker that is typed as a normal token would be split into letters, since no merge leads to it.
fn retype_markers(tokens: &[String], kinds: &mut [TokenKind], merges: &[String]) {
    let merges = merges.iter().filter(|merge| merge.contains('<'));
    let merged: HashSet<String> =
        merges.flat_map(|merge| merge.split(' ').map(str::to_owned).chain([merge.replace(' ', "")])).collect();
    let mut retyped = Vec::new();
    for (token, kind) in tokens.iter().zip(kinds).filter(|(_, kind)| **kind == TokenKind::Normal) {
        let is_marker = token.len() > 4 && token.starts_with("<|") && token.ends_with("|>");
        let is_control = is_marker || END_OF_TURN.contains(&token.as_str());
        if (is_control || TAGS.contains(&token.as_str())) && !merged.contains(token) {
            *kind = if is_control { TokenKind::Control } else { TokenKind::UserDefined };
            retyped.push(token);
        }
    }
    if !retyped.is_empty() {
        let more = if retyped.len() > 4 { format!(" and {} more", retyped.len() - 4) } else { String::new() };
        let names = &retyped[..retyped.len().min(4)];
        warn(&format!("the file types the markers {names:?}{more} as normal tokens; they are taken as special ones"));
    }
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
    let merges = strings("tokenizer.ggml.merges")?;
    retype_markers(&tokens, &mut kinds, &merges);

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
    let listed = file.list::<u32>(END_TOKENS)?.unwrap_or_default();
    if let Some(id) = listed.iter().find(|&&id| id as usize >= tokens.len()) {
        return Err(file.error(format!("{END_TOKENS} has {id}, but the tokenizer has {} tokens", tokens.len())));
    }
    let named = [special("eos")?, special("eot")?, special("eom")?].into_iter().flatten().chain(listed);
    let known = (0..).zip(tokens.iter().zip(&kinds));
    let known = known.filter(|(_, (token, kind))| **kind != TokenKind::Normal && END_OF_TURN.contains(&token.as_str()));
    let mut ends = Vec::new();
    for id in named.chain(known.map(|(id, _)| id)) {
        if !ends.contains(&id) {
            ends.push(id);
        }
    }

    // The embedding may have been padded with rows that no token names.
    tokens.extend((tokens.len()..logits as usize).map(|id| format!("[PAD{id}]")));
    kinds.resize(tokens.len(), TokenKind::Unused);
    let splitter = splitter(file)?;
    // Files of Llama 3 leave the key out, yet need the token.
    let is_llama_3 = matches!(splitter.as_str(), "llama-bpe" | "llama3" | "llama-v3");
    let add_begin = file.get("tokenizer.ggml.add_bos_token")?.unwrap_or(is_llama_3) && begin.is_some();
    // Qwen's tokenizers normalise, and most of their files do not say so.
    let normalize_nfc = file.get("tokenizer.ggml.normalizer.nfc")?.unwrap_or(splitter.contains("qwen"));
    Ok(Vocabulary { splitter, tokens, kinds, merges, normalize_nfc, begin, add_begin, ends })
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
