//! What llama.cpp's clients look for, in its names.

use super::chat;
use crate::Server;
use crate::error::Result;
use crate::fields::Field;
use serde_json::{Value, json};
use std::time::Duration;
use strata_generate::{Outcome, Prefill};

/// The most that a byte of text grows to in JSON.
const ESCAPED_BYTES: usize = 6;

pub(crate) fn props(server: &Server) -> Value {
    let (sampling, traits) = (server.chat_format.sampling(), server.chat_format.traits());
    let calls = traits.shows_tools && traits.call_form.is_some();
    let params = json!({
        "n_predict": -1, "max_tokens": -1, "temperature": sampling.temperature, "top_k": sampling.top_k,
        "top_p": sampling.top_p, "min_p": sampling.min_p, "repeat_penalty": sampling.repetition_penalty,
        "presence_penalty": sampling.presence_penalty, "frequency_penalty": sampling.frequency_penalty,
    });
    json!({
        "default_generation_settings": {"n_ctx": server.context, "params": params},
        "total_slots": server.sequences,
        "model_alias": server.model,
        "model_path": server.model,
        "chat_template": server.chat_format.template().map_or("", |template| template.source()),
        "chat_template_caps": {
            "supports_tools": traits.shows_tools, "supports_tool_calls": calls,
            "supports_parallel_tool_calls": calls && !traits.single_calls, "supports_system_role": traits.takes_system,
        },
        "modalities": {"vision": server.chat_format.image_reader().is_some(), "audio": false},
        "build_info": format!("strata-run {}", *strata_command::VERSION),
        "is_sleeping": !server.metrics.is_loaded(),
    })
}

pub(crate) fn tokenize(body: &Field) -> Result<String> {
    let (chat_format, specials) = (&body.work.server.chat_format, body.at("parse_special").optional()?.unwrap_or(true));
    let mut tokens = chat_format.encode(body.at("content").or_default()?, specials, body.work.limits())?;
    if body.at("add_special").or_default()? {
        tokens = chat_format.tokenizer().with_begin(tokens);
    }
    let (with_pieces, mut json) = (body.at("with_pieces").or_default()?, String::from(r#"{"tokens":["#));
    for (index, &token) in tokens.iter().enumerate() {
        let bytes = chat_format.tokenizer().bytes(token);
        let piece = || std::str::from_utf8(bytes).map_or_else(|_| json!(bytes), Value::from);
        let entry = if with_pieces { json!({"id": token, "piece": piece()}).to_string() } else { token.to_string() };
        body.work.charge(entry.len() + 1)?;
        json.extend([if index == 0 { "" } else { "," }, &entry]);
    }
    Ok(json + "]}")
}

pub(crate) fn detokenize(body: &Field) -> Result<String> {
    let field = body.at("tokens");
    let tokens = if field.is_present() { field.tokens()? } else { Vec::new() };
    let count = body.work.server.chat_format.tokenizer().token_count();
    if let Some(token) = tokens.iter().find(|&&token| token >= count) {
        return Err(field.invalid(format!("it has token {token}, and the vocabulary has {count} tokens")));
    }
    member("content", spell(&tokens, body)?, body)
}

pub(super) fn spell(tokens: &[u32], body: &Field) -> Result<String> {
    let pieces = tokens.iter().map(|&token| body.work.server.chat_format.tokenizer().bytes(token));
    // A stray byte becomes a character of three.
    body.work.charge(4 * pieces.clone().map(<[u8]>::len).sum::<usize>())?;
    Ok(String::from_utf8_lossy(&pieces.flatten().copied().collect::<Vec<_>>()).into())
}

pub(crate) fn apply_template(body: &Field) -> Result<String> {
    let rendered = body.work.server.chat_format.render(&mut chat::conversation(body)?, body.work.limits())?;
    member("prompt", rendered.text(), body)
}

fn member(key: &str, text: String, body: &Field) -> Result<String> {
    body.work.charge(
        text.len() + ESCAPED_BYTES * text.bytes().filter(|byte| matches!(byte, ..b' ' | b'"' | b'\\')).count(),
    )?;
    Ok(Value::from_iter([(key, text)]).to_string())
}

pub(super) fn timings(outcome: &Outcome) -> Value {
    let mut timings = json!({"cache_n": outcome.cached_tokens});
    let read = outcome.prompt_tokens - outcome.cached_tokens;
    let prompt_speed = f64::from(read) / outcome.prompt_time.as_secs_f64().max(1e-9);
    for (stage, count, time, speed) in [
        ("prompt", read, outcome.prompt_time, prompt_speed),
        ("predicted", outcome.generated_tokens, outcome.decode_time, outcome.decode_speed()),
    ] {
        timings[format!("{stage}_n")] = count.into();
        timings[format!("{stage}_ms")] = milliseconds(time).into();
        timings[format!("{stage}_per_token_ms")] = if speed > 0.0 { 1e3 / speed } else { 0.0 }.into();
        timings[format!("{stage}_per_second")] = speed.into();
    }
    if outcome.drafted_tokens > 0 {
        (timings["draft_n"], timings["draft_n_accepted"]) =
            (outcome.drafted_tokens.into(), outcome.accepted_tokens.into());
    }
    timings
}

pub(super) fn progress(Prefill { total, cached, processed, time }: Prefill) -> Value {
    json!({"total": total, "cache": cached, "processed": processed, "time_ms": time.as_millis() as u64})
}

fn milliseconds(time: Duration) -> f64 {
    time.as_micros() as f64 / 1e3
}
