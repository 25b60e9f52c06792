//! Receives a request's body and parses it, within limits.

use crate::error::{ApiError, Result};
use axum::body::{Body, HttpBody};
use serde_json::Value;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, timeout_at};

const MAX_BYTES: usize = 64 << 20;
/// For all the bodies that have not been tokenised yet.
const TOTAL_BYTES: usize = 512 << 20;
const MAX_DEPTH: u32 = 100;
/// A parsed value takes far more memory than its text.
const MAX_VALUES: u32 = 2_000_000;
/// In client timeouts, so that a trickle cannot go on for ever.
const MAX_UPLOAD_TIME: u32 = 12;

pub(crate) struct Budget(Arc<Semaphore>);

impl Default for Budget {
    fn default() -> Self {
        Self(Arc::new(Semaphore::new(TOTAL_BYTES)))
    }
}

impl Budget {
    fn take(&self, bytes: usize) -> Result<OwnedSemaphorePermit> {
        let share = self.0.clone().try_acquire_many_owned(bytes as u32);
        share.map_err(|_| ApiError::Unavailable("too many large requests are arriving at once"))
    }
}

pub(crate) struct Received {
    bytes: Vec<u8>,
    share: OwnedSemaphorePermit,
}

pub(crate) async fn receive(mut body: Body, budget: &Budget, patience: Duration) -> Result<Received> {
    let deadline = Instant::now() + MAX_UPLOAD_TIME * patience;
    let within_limit = |bytes: u64| match bytes <= MAX_BYTES as u64 {
        true => Ok(()),
        false => Err(ApiError::TooLarge(format!("the body has at least {bytes} bytes, and the limit is {MAX_BYTES}"))),
    };
    within_limit(body.size_hint().lower())?;
    let mut received = Received { bytes: Vec::new(), share: budget.take(0)? };
    loop {
        let frame = std::future::poll_fn(|context| Pin::new(&mut body).poll_frame(context));
        let frame = timeout_at(deadline.min(Instant::now() + patience), frame).await.map_err(|_| ApiError::TimedOut)?;
        let Some(frame) = frame else { return Ok(received) };
        let frame = frame.map_err(|error| ApiError::Invalid(format!("the body is incomplete: {error}")))?;
        if let Some(data) = frame.data_ref() {
            within_limit((received.bytes.len() + data.len()) as u64)?;
            received.share.merge(budget.take(data.len())?);
            received.bytes.extend_from_slice(data);
        }
    }
}

impl Received {
    pub fn parse(&mut self) -> Result<Value> {
        vet(&mut self.bytes)?;
        match serde_json::from_slice(&self.bytes) {
            Ok(object @ Value::Object(_)) => Ok(object),
            Ok(_) => Err(ApiError::Invalid("the body must be a JSON object".into())),
            Err(error) => Err(ApiError::Invalid(format!("the body is not valid JSON: {error}"))),
        }
    }
}

/// Enforces the limits on structure, and mends lone surrogates, which JavaScript leaves when it cuts a string.
fn vet(json: &mut [u8]) -> Result<()> {
    let (mut at, mut in_string, mut depth, mut values) = (0, false, 0, 0);
    while let Some(&byte) = json.get(at) {
        match (in_string, byte) {
            (_, b'"') => in_string = !in_string,
            (true, b'\\') => match escaped_unit(json, at) {
                Some(0xd800..0xdc00) if matches!(escaped_unit(json, at + 6), Some(0xdc00..0xe000)) => at += 11,
                Some(0xd800..0xe000) => json[at + 2..at + 6].copy_from_slice(b"fffd"),
                _ => at += 1,
            },
            (false, b'[' | b'{') => (depth, values) = (depth + 1, values + 1),
            (false, b']' | b'}') => depth = u32::saturating_sub(depth, 1),
            (false, b',') => values += 1,
            _ => {}
        }
        if depth > MAX_DEPTH {
            return Err(ApiError::Invalid(format!("the body is nested more than {MAX_DEPTH} levels deep")));
        }
        if values > MAX_VALUES {
            return Err(ApiError::TooLarge(format!("the body has more than {MAX_VALUES} JSON values")));
        }
        at += 1;
    }
    Ok(())
}

fn escaped_unit(json: &[u8], at: usize) -> Option<u16> {
    let digits = json.get(at..at + 6)?.strip_prefix(b"\\u")?;
    u16::from_str_radix(std::str::from_utf8(digits).ok()?, 16).ok()
}
