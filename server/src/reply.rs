//! Carries a job's updates to its client, as a stream or whole, with heartbeats from a timer of its own.

use crate::error::{Family, Result};
use crate::queue::{STOPPING, Update};
use crate::transcript::{Frames, Transcript, Wire};
use axum::Json;
use axum::body::Body;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use serde_json::Value;
use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;
use tokio::sync::mpsc::{Receiver, Sender, UnboundedReceiver, channel};
use tokio::time::timeout;

/// A whole reply keeps its status line back for this many heartbeats, so that a failure can still be a 5xx.
const SILENT_HEARTBEATS: u32 = 12;

pub(crate) struct Reply {
    wire: Box<dyn Wire>,
    updates: UnboundedReceiver<Update>,
    transcript: Transcript,
    heartbeat: Duration,
}

type Piece = io::Result<String>;

impl Reply {
    pub fn new(wire: Box<dyn Wire>, updates: UnboundedReceiver<Update>, heartbeat: Duration) -> Self {
        Self { wire, updates, transcript: Transcript::default(), heartbeat }
    }

    pub fn stream(mut self) -> Response {
        event_stream(body_from(|pieces| async move {
            let mut out = Frames::default();
            self.wire.begin(&mut out);
            let mut going = true;
            while pieces.send(Ok(std::mem::take(&mut out.0))).await.is_ok() && going {
                match timeout(self.heartbeat, self.next_frames(&mut out)).await {
                    Ok(more) => going = more,
                    Err(_) => self.wire.heartbeat(self.transcript.open_part(), &mut out),
                }
            }
        }))
    }

    /// Waits until there is something to write, and says whether more will follow.
    async fn next_frames(&mut self, out: &mut Frames) -> bool {
        while out.0.is_empty() {
            let update = self.updates.recv().await.unwrap_or(Update::Done(Err(STOPPING)));
            let mut stream = Some((&mut *self.wire as &mut dyn Wire, &mut *out));
            match update {
                Update::Event(event) => self.transcript.add(event, &mut stream),
                Update::Done(Ok(outcome)) => {
                    self.transcript.close(&mut stream);
                    self.wire.end(&self.transcript, &outcome, out);
                    return false;
                }
                Update::Done(Err(error)) => {
                    self.wire.fail(&error, out);
                    return false;
                }
            }
        }
        true
    }

    /// A slow reply is preceded by white space, which JSON allows and which keeps a client's timer from running out.
    pub async fn whole(mut self) -> Result<Response> {
        if let Ok(whole) = timeout(SILENT_HEARTBEATS * self.heartbeat, self.collect()).await {
            return Ok(Json(whole?).into_response());
        }
        let body = body_from(|pieces| async move {
            while pieces.send(Ok("\n".into())).await.is_ok() {
                if let Ok(whole) = timeout(self.heartbeat, self.collect()).await {
                    // It is too late for an error status, so the connection breaks instead.
                    let last = whole.map(|whole| whole.to_string());
                    let _ = pieces.send(last.map_err(|error| io::Error::other(error.message(Family::OpenAi)))).await;
                    return;
                }
            }
        });
        Ok(([(header::CONTENT_TYPE, "application/json")], body).into_response())
    }

    async fn collect(&mut self) -> Result<Value> {
        loop {
            match self.updates.recv().await.ok_or(STOPPING)? {
                Update::Event(event) => self.transcript.add(event, &mut None),
                Update::Done(outcome) => return Ok(self.wire.whole(&self.transcript, &outcome?)),
            }
        }
    }
}

pub(crate) fn event_stream(body: Body) -> Response {
    let headers = [("content-type", "text/event-stream"), ("cache-control", "no-cache"), ("x-accel-buffering", "no")];
    (headers, body).into_response()
}

/// The writer is dropped as soon as the client leaves, and its job with it.
fn body_from<F: Future<Output = ()> + Send + 'static>(writer: impl FnOnce(Sender<Piece>) -> F) -> Body {
    let (sender, receiver) = channel(16);
    let writing = writer(sender.clone());
    tokio::spawn(async move {
        tokio::select! {
            () = writing => {}
            () = sender.closed() => {}
        }
    });
    Body::from_stream(Pieces(receiver))
}

struct Pieces(Receiver<Piece>);

impl futures_core::Stream for Pieces {
    type Item = Piece;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<Option<Piece>> {
        self.0.poll_recv(context)
    }
}
