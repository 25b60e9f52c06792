//! Receives a request's body and parses it, within limits.

use crate::budget::{BUSY, Budget, Share, TRIM_BYTES};
use crate::error::{ApiError, Result};
use crate::preparation::Preparation;
use axum::body::{Body, HttpBody};
use serde_json::Value;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;
use strata_generate::json_bytes;
use tokio::time::{Instant, timeout_at};

const MAX_BYTES: usize = 64 << 20;
const MAX_DEPTH: usize = 100;
const MAX_VALUES: u32 = 2_000_000;
/// In client timeouts, so that a trickle cannot go on for ever.
const MAX_UPLOAD_TIME: u32 = 12;

/// The share grows only as bytes arrive, so a client that announces much and sends little holds little.
pub(crate) async fn receive(mut body: Body, budget: &Arc<Budget>, patience: Duration) -> Result<(Vec<u8>, Share)> {
    let deadline = Instant::now() + MAX_UPLOAD_TIME * patience;
    let within_limit = |bytes: u64| match bytes <= MAX_BYTES as u64 {
        true => Ok(bytes as usize),
        false => Err(ApiError::TooLarge(format!("the body has at least {bytes} bytes, and the limit is {MAX_BYTES}"))),
    };
    let mut share = budget.share(within_limit(body.size_hint().lower())?);
    let (most, mut bytes) = (body.size_hint().exact().map_or(MAX_BYTES, |bytes| bytes as usize), Vec::new());
    loop {
        let frame = std::future::poll_fn(|context| Pin::new(&mut body).poll_frame(context));
        let frame = timeout_at(deadline.min(Instant::now() + patience), frame).await.map_err(|_| ApiError::TimedOut)?;
        let Some(frame) = frame else { return Ok((bytes, share)) };
        let frame = frame.map_err(|error| ApiError::Invalid(format!("the body is incomplete: {error}")))?;
        if let Some(data) = frame.data_ref() {
            share.body_bytes = share.body_bytes.max(within_limit((bytes.len() + data.len()) as u64)?);
            share.grow(data.len())?;
            // Doubling all the way would leave as much again behind, in memory that has been touched.
            if bytes.len() + data.len() >= most / 16 {
                bytes.try_reserve_exact(most.saturating_sub(bytes.len())).map_err(|_| BUSY)?;
            }
            bytes.extend_from_slice(data);
        }
    }
}

/// Parses a JSON object, the body or one inside a string of it. The bytes have been charged for, and are refunded.
pub(crate) fn parse(mut bytes: Vec<u8>, work: &Preparation) -> Result<Value> {
    let Needs { value, scratch } = vet(&mut bytes)?;
    work.charge(value + scratch)?;
    let (parsed, length) = (serde_json::from_slice(&bytes), bytes.len());
    drop(bytes);
    if length + scratch > TRIM_BYTES {
        strata_system::trim_heap();
    }
    work.refund(length + scratch);
    match parsed {
        Ok(object @ Value::Object(_)) => Ok(object),
        Ok(_) => Err(ApiError::Invalid("the body must be a JSON object".into())),
        Err(error) => Err(ApiError::Invalid(format!("the body is not valid JSON: {error}"))),
    }
}

/// The memory for a parsed value, and for what parsing leaves behind: the buffer in which strings are unescaped, and
/// the smaller copies of that and of each list or object as they grow.
#[derive(Default)]
struct Needs {
    value: usize,
    scratch: usize,
}

/// Enforces the limits on structure, and mends lone surrogates, which JavaScript leaves when it cuts a string.
fn vet(json: &mut [u8]) -> Result<Needs> {
    /// What a container this short leaves behind is soon used again.
    const SHORT: usize = 64;
    let (mut at, mut values, mut needs) = (0, 0, Needs::default());
    // The items so far of each open container, and of all long ones that have closed.
    let (mut lengths, mut long_items) = (Vec::<usize>::new(), 0);
    while let Some(&byte) = json.get(at) {
        match byte {
            b'"' => {
                let (end, escapes) = skip_string(json, at + 1);
                needs.value += json_bytes::STRING + end - at;
                needs.scratch = needs.scratch.max(if escapes { 2 * (end - at) } else { 0 });
                at = end;
            }
            b'[' | b'{' => {
                lengths.push(1);
                (values, needs.value) = (values + 1, needs.value + json_bytes::CONTAINER);
            }
            b']' | b'}' => long_items += lengths.pop().filter(|&length| length > SHORT).unwrap_or(0),
            b',' => {
                lengths.last_mut().into_iter().for_each(|length| *length += 1);
                values += 1;
            }
            b':' => needs.value += json_bytes::MEMBER,
            _ => {}
        }
        if lengths.len() > MAX_DEPTH {
            return Err(ApiError::Invalid(format!("the body is nested more than {MAX_DEPTH} levels deep")));
        }
        if values > MAX_VALUES {
            return Err(ApiError::TooLarge(format!("the body has more than {MAX_VALUES} JSON values")));
        }
        at += 1;
    }
    needs.value += values as usize * json_bytes::ITEM;
    needs.scratch += (long_items + lengths.iter().sum::<usize>()) * json_bytes::ITEM * 5 / 4;
    Ok(needs)
}

/// Where the string's closing quote is, and whether it has escapes.
fn skip_string(json: &mut [u8], mut at: usize) -> (usize, bool) {
    let mut escapes = false;
    while let Some(length) = json.get(at..).and_then(|rest| memchr::memchr2(b'"', b'\\', rest)) {
        at += length;
        if json[at] == b'"' {
            return (at, escapes);
        }
        match escaped_unit(json, at) {
            Some(0xd800..0xdc00) if matches!(escaped_unit(json, at + 6), Some(0xdc00..0xe000)) => at += 10,
            Some(0xd800..0xe000) => json[at + 2..at + 6].copy_from_slice(b"fffd"),
            _ => {}
        }
        (at, escapes) = (at + 2, true);
    }
    (json.len(), escapes)
}

fn escaped_unit(json: &[u8], at: usize) -> Option<u16> {
    let digits = json.get(at..at + 6)?.strip_prefix(b"\\u")?;
    u16::from_str_radix(std::str::from_utf8(digits).ok()?, 16).ok()
}
