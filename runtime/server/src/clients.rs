//! What the server prints when it is ready. Clients do not ask for the context size, so they have to be told.

use crate::Server;
use serde_json::json;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};

/// An agent's instructions and tools take up to a third of this, and Claude Code keeps half of it free.
const LEAST_CONTEXT_FOR_AGENTS: u32 = 65_536;
/// Requests may name any model, and this name needs no quoting.
const MODEL: &str = "strata";
/// The key is never printed. Clients take it from the variable that the server reads too.
const KEY: &str = "STRATA_API_KEY";

pub(crate) fn greeting(server: &Server) -> String {
    let Server { model, context, address, .. } = server;
    let mut lines = vec![format!("{model} is ready at http://{address} with a context of {context} tokens")];
    lines.extend(
        server.chat_format.template().and_then(|template| template.warning()).map(|text| format!("warning: {text}")),
    );
    if *context < LEAST_CONTEXT_FOR_AGENTS && server.chat_format.traits().shows_tools {
        lines.push(format!(
            "warning: a context of {context} tokens is too small for coding agents, which will compact their history \
             over and over; for them, build with --ctx {}k or more",
            LEAST_CONTEXT_FOR_AGENTS >> 10
        ));
    }
    lines.extend(settings(*address, *context, server.options.api_key.is_some()));
    lines.join("\n")
}

/// Each line is a comment, or can be pasted into the shell that the comment names.
fn settings(mut address: SocketAddr, context: u32, has_key: bool) -> Vec<String> {
    if address.ip().is_unspecified() {
        address.set_ip(if address.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() });
    }
    let (url, output) = (format!("http://{address}"), (context / 4).min(32_000));
    let mut lines = vec![format!("\n# OpenAI clients: the base URL is {url}/v1")];
    lines.extend(has_key.then(|| format!("# The settings below need the server's key in the variable {KEY}.")));

    let claude = [
        ("ANTHROPIC_BASE_URL", Some(url.clone())),
        ("ANTHROPIC_AUTH_TOKEN", (!has_key).then(|| "none".into())),
        ("ANTHROPIC_MODEL", Some(MODEL.into())),
        ("CLAUDE_CODE_MAX_CONTEXT_TOKENS", Some(context.to_string())),
        ("CLAUDE_CODE_MAX_OUTPUT_TOKENS", Some(output.to_string())),
    ];
    lines.extend(variables("Claude Code", "claude", &claude));

    let mut options = json!({"baseURL": format!("{url}/v1")});
    if has_key {
        options["apiKey"] = format!("{{env:{KEY}}}").into();
    }
    // OpenCode asks for a title before each conversation, which would wait while the model reasoned about that.
    let limit = json!({"context": context, "output": output});
    let models = json!({MODEL: {"limit": limit}, "titles": {"limit": limit, "options": {"reasoningEffort": "none"}}});
    let provider = json!({"npm": "@ai-sdk/openai-compatible", "options": options, "models": models});
    let config = json!({"model": format!("{MODEL}/{MODEL}"), "small_model": format!("{MODEL}/titles"), "provider": {MODEL: provider}});
    lines.extend(variables("OpenCode", "opencode", &[("OPENCODE_CONFIG_CONTENT", Some(config.to_string()))]));

    let mut codex = vec![
        format!("model_provider={MODEL}"),
        format!("model_providers.{MODEL}.name={MODEL}"),
        format!("model_providers.{MODEL}.base_url={url}/v1"),
        format!("model_context_window={context}"),
        format!("model_auto_compact_token_limit={}", context - context / 8),
        "show_raw_agent_reasoning=true".into(),
    ];
    codex.extend(has_key.then(|| format!("model_providers.{MODEL}.env_key={KEY}")));
    let flags: String = codex.iter().map(|setting| format!(" -c '{setting}'")).collect();
    lines.extend(["# Codex, in bash or PowerShell".into(), format!("codex -m {MODEL}{flags}\n")]);
    lines
}

/// A value of `None` stands for the server's key. No value holds a single quote.
fn variables(client: &str, program: &str, variables: &[(&str, Option<String>)]) -> [String; 4] {
    let is_plain = |value: &str| value.chars().all(|letter| letter.is_ascii_alphanumeric() || ":/.".contains(letter));
    let bash = variables.iter().map(|(name, value)| match value {
        Some(value) if is_plain(value) => format!(" {name}={value}"),
        Some(value) => format!(" {name}='{value}'"),
        None => format!(" {name}=\"${KEY}\""),
    });
    let powershell = variables.iter().map(|(name, value)| match value {
        Some(value) => format!("$env:{name}='{value}'"),
        None => format!("$env:{name}=$env:{KEY}"),
    });
    [
        format!("# {client}, in bash; then run {program}"),
        format!("export{}", bash.collect::<String>()),
        format!("# {client}, in PowerShell; then run {program}"),
        powershell.collect::<Vec<_>>().join("; "),
    ]
}
