//! The chat page: its files, which are built into the program, and the one route that only it uses.

mod markdown;

use crate::Server;
use crate::error::{ApiError, Result};
use crate::fields::Field;
use serde_json::{Value, json};

/// Twice what an answer that fills a context of 262,144 tokens takes.
const MAX_MARKDOWN_BYTES: usize = 2 << 20;

const SCRIPT: &str = "text/javascript; charset=utf-8";

/// Each file's path, type and text.
pub(crate) const FILES: [(&str, &str, &str); 12] = [
    ("/", "text/html; charset=utf-8", include_str!("index.html")),
    ("/page.css", "text/css; charset=utf-8", include_str!("page.css")),
    ("/page.js", SCRIPT, include_str!("page.js")),
    ("/answer.js", SCRIPT, include_str!("answer.js")),
    ("/conversation.js", SCRIPT, include_str!("conversation.js")),
    ("/dom.js", SCRIPT, include_str!("dom.js")),
    ("/images.js", SCRIPT, include_str!("images.js")),
    ("/server.js", SCRIPT, include_str!("server.js")),
    ("/settings.js", SCRIPT, include_str!("settings.js")),
    ("/status.js", SCRIPT, include_str!("status.js")),
    ("/store.js", SCRIPT, include_str!("store.js")),
    ("/turn.js", SCRIPT, include_str!("turn.js")),
];

/// Even markup that got past the renderer could neither run nor fetch anything.
pub(crate) const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; \
                                 img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

/// `POST /markdown`.
pub(crate) fn render(_: &Server, body: &Field) -> Result<Value> {
    let text: &str = body.at("text").required()?;
    if text.len() > MAX_MARKDOWN_BYTES {
        let bytes = text.len();
        return Err(ApiError::TooLarge(format!("the text has {bytes} bytes, and the limit is {MAX_MARKDOWN_BYTES}")));
    }
    // Each mark may become a node, and each line of a table is filled out to its widest.
    let marks = text.bytes().filter(|byte| byte.is_ascii_punctuation() || *byte == b'\n').count();
    let columns = text.lines().map(|line| line.matches('|').count()).max().unwrap_or(0);
    body.work.charge(16 * text.len() + 512 * (marks + columns * text.lines().count()))?;
    Ok(json!({"html": markdown::to_html(text)}))
}
