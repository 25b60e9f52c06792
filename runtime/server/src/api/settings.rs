//! The settings that mean the same in every API, with the extensions of vLLM and llama.cpp.
//!
//! Each of their fields is honoured, or refused, or cannot change the answer.

use crate::error::Result;
use crate::fields::Field;
use serde_json::{Value, json};
use std::collections::HashMap;
use strata_generate::{Request, Sampling};

const MAX_ANSWERS: u32 = 16;

const NO_RANKING: &str = "answers are not ranked; ask for several with n";
const NO_SAMPLER: &str = "this way of sampling is not supported";
const NO_GRAMMAR: &str = "grammars are not supported; give a JSON schema, a regular expression or a list of choices";
const OLD_FUNCTIONS: &str = "this older form is not supported; use tools and tool_choice";
const UNSUPPORTED: &str = "this is not supported";

/// Fields that would change the answer, what to say, and the values beside null, false and empty ones that do nothing.
fn unsupported() -> Vec<(&'static [&'static str], &'static str, Value)> {
    vec![
        (&["best_of", "num_beams"], NO_RANKING, json!([1])),
        (&["typical_p", "typ_p", "tfs_z", "tfs"], NO_SAMPLER, json!([1])),
        (&["mirostat", "mirostat_mode", "dry_multiplier", "xtc_probability", "dynatemp_range"], NO_SAMPLER, json!([0])),
        (&["top_a", "smoothing_factor", "no_repeat_ngram_size", "use_beam_search"], NO_SAMPLER, json!([0])),
        (&["top_n_sigma", "adaptive_target"], NO_SAMPLER, json!([0, -1])),
        (&["min_keep"], NO_SAMPLER, json!([0, 1])),
        (&["allowed_token_ids", "bad_words", "logits_processors", "watermarking"], NO_SAMPLER, json!([])),
        (&["grammar", "guided_grammar", "ebnf", "structural_tag", "guided_whitespace_pattern"], NO_GRAMMAR, json!([])),
        (&["structured_outputs.grammar", "structured_outputs.structural_tag"], NO_GRAMMAR, json!([])),
        (
            &["structured_outputs.whitespace_pattern", "structured_outputs.disable_any_whitespace"],
            UNSUPPORTED,
            json!([]),
        ),
        (&["functions", "function_call"], OLD_FUNCTIONS, json!(["none", "auto"])),
        (
            &["audio", "web_search_options", "prompt_embeds", "lora", "lora_path", "chat_template"],
            UNSUPPORTED,
            json!([]),
        ),
        (&["modalities"], UNSUPPORTED, json!([["text"]])),
        (&["truncate_prompt_tokens"], "a prompt is never cut", json!([])),
        (&["prompt_logprobs"], "a prompt's logprobs are not computed", json!([])),
        (&["n_probs", "logprob_token_ids", "post_sampling_probs"], "use logprobs", json!([0])),
        (&["return_token_ids", "return_tokens_as_token_ids", "return_tokens"], "use /tokenize", json!([])),
        (&["n_indent", "t_max_predict_ms"], UNSUPPORTED, json!([0, -1])),
        (&["generation_prompt", "repetition_detection", "response_fields", "vllm_xargs"], UNSUPPORTED, json!([])),
        (&["reasoning_format"], "reasoning always comes apart from the answer", json!(["auto", "deepseek"])),
    ]
}

fn is_empty(field: &Field) -> bool {
    [Value::Null, json!(false), json!(""), json!([])].contains(field.value)
}

/// How many answers are asked for, and by which field.
pub(super) fn answers<'a>(body: &Field<'a>) -> Result<(usize, Field<'a>)> {
    let fields = ["n", "n_cmpl"].map(|key| body.at(key));
    let Some(field) = fields.into_iter().find(|field| !is_empty(field) && field.value.as_f64() != Some(1.0)) else {
        return Ok((1, body.at("n")));
    };
    match field.count()? {
        Some(count @ 1..=MAX_ANSWERS) => Ok((count as usize, field)),
        _ => Err(field.invalid(format!("this must be from 1 to {MAX_ANSWERS}"))),
    }
}

fn refuse_unsupported(body: &Field) -> Result<()> {
    for (keys, problem, neutral) in unsupported() {
        for key in keys {
            let field = key.split_once('.').map_or_else(|| body.at(key), |(outer, inner)| body.at(outer).at(inner));
            let is_neutral = |neutral: &Value| {
                neutral == field.value || neutral.as_f64().is_some_and(|number| Some(number) == field.value.as_f64())
            };
            if !is_empty(&field) && !neutral.as_array().into_iter().flatten().any(is_neutral) {
                return Err(field.invalid(problem));
            }
        }
    }
    match ["include_reasoning", "parse_tool_calls"].into_iter().find(|&key| body.value[key] == false) {
        Some(key) => Err(body.at(key).invalid("this cannot be turned off")),
        None => Ok(()),
    }
}

pub(super) fn read(request: &mut Request, body: &Field) -> Result<()> {
    refuse_unsupported(body)?;
    read_sampling(&mut request.sampling, body)?;
    let limit =
        body.first_of(&["max_tokens", "max_completion_tokens", "max_output_tokens", "n_predict", "max_new_tokens"]);
    request.max_tokens = limit.limit()?.or(request.max_tokens);
    request.min_tokens = body.at("min_tokens").count()?.unwrap_or(0);
    let budget = body.first_of(&[
        "reasoning_budget",
        "reasoning_budget_tokens",
        "thinking_budget_tokens",
        "thinking_token_budget",
    ]);
    let budget = body.at("thinking").at("budget_tokens").limit()?.or(budget.limit()?);
    request.reasoning_budget = budget.or(request.reasoning_budget);
    for (key, switch) in [
        ("ignore_eos", &mut request.ignore_end),
        ("loop_guard", &mut request.loop_guard),
        ("answer_reserve", &mut request.answer_reserve),
        ("include_stop_str_in_output", &mut request.shows_stop),
    ] {
        *switch = body.at(key).optional()?.unwrap_or(*switch);
    }
    request.shows_control = body.at("skip_special_tokens").optional()? == Some(false);
    let stop = body.first_of(&["stop", "stop_sequences"]);
    request.stop = if stop.value.is_string() { vec![stop.required()?] } else { stop.list()? };
    request.stop_tokens = body.at("stop_token_ids").list()?;
    Ok(())
}

fn read_sampling(sampling: &mut Sampling, body: &Field) -> Result<()> {
    for (keys, setting) in [
        (&["temperature"][..], &mut sampling.temperature),
        (&["top_p"], &mut sampling.top_p),
        (&["min_p"], &mut sampling.min_p),
        (&["presence_penalty"], &mut sampling.presence_penalty),
        (&["frequency_penalty"], &mut sampling.frequency_penalty),
        (&["repetition_penalty", "repeat_penalty"], &mut sampling.repetition_penalty),
    ] {
        *setting = body.first_of(keys).optional()?.unwrap_or(*setting);
    }
    if let Some(top_k) = body.at("top_k").optional::<i64>()? {
        sampling.top_k = top_k.try_into().unwrap_or(0);
    }
    sampling.penalty_window = body.at("repeat_last_n").limit()?.map_or(usize::MAX, |count| count as usize);
    sampling.seed = match body.at("seed").optional::<i128>()? {
        Some(-1) => Sampling::random_seed(),
        seed => seed.map_or(sampling.seed, |seed| seed as u64),
    };
    sampling.bias = bias(&body.at("logit_bias"))?;
    check_order(sampling, &body.at("samplers"))
}

/// OpenAI's map, or llama.cpp's pairs, in which `false` bans a token and text stands for each of its tokens.
fn bias(field: &Field) -> Result<HashMap<u32, f32>> {
    let wrong = || field.invalid("this must map token ids to numbers");
    let mut bias = HashMap::new();
    let mut add = |id: Option<u64>, text: Option<&str>, amount: &Value| {
        let amount = if *amount == false { -100.0 } else { amount.as_f64().ok_or_else(wrong)? as f32 };
        let tokens = match id {
            Some(id) => vec![id.try_into().map_err(|_| wrong())?],
            None => field.work.server.chat_format.encode(text.ok_or_else(wrong)?, false, field.work.limits())?,
        };
        field.work.charge(32 * tokens.len())?;
        bias.extend(tokens.into_iter().map(|token| (token, amount)));
        Ok::<_, crate::error::ApiError>(())
    };
    match field.value {
        Value::Null => {}
        Value::Object(map) => map.iter().try_for_each(|(key, amount)| add(key.parse().ok(), Some(key), amount))?,
        Value::Array(pairs) => pairs.iter().try_for_each(|pair| add(pair[0].as_u64(), pair[0].as_str(), &pair[1]))?,
        _ => return Err(wrong()),
    }
    Ok(bias)
}

/// llama.cpp's list of samplers may stand if those that are in use come in this server's order.
fn check_order(sampling: &Sampling, field: &Field) -> Result<()> {
    let listed: Vec<&str> =
        if field.value.is_string() { field.required::<&str>()?.split(';').take(64).collect() } else { field.list()? };
    let in_use = [
        ("penalties", sampling.penalises()),
        ("temperature", sampling.temperature != 1.0),
        ("top_p", sampling.top_p < 1.0),
        ("min_p", sampling.min_p > 0.0),
    ];
    let ours: Vec<_> = in_use.into_iter().filter(|(_, is_used)| *is_used).map(|(name, _)| name).collect();
    let theirs = listed.iter().filter(|name| ours.contains(name));
    if listed.is_empty()
        || sampling.is_greedy()
        || (theirs.eq(&ours) && (sampling.top_k == 0 || listed.contains(&"top_k")))
    {
        return Ok(());
    }
    Err(field.invalid("the order is fixed: penalties, temperature, top_k, top_p, min_p"))
}
