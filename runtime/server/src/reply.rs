//! Carries a job's updates to its client, as a stream or whole, with heartbeats from a timer of its own.

use crate::budget::{Held, Share};
use crate::error::{Family, Result};
use crate::queue::{STOPPING, Update};
use crate::transcript::{Frames, Transcript, Wire};
use axum::body::{Body, Bytes};
use axum::http::header;
use axum::response::{IntoResponse, Response};
use std::io;
use std::time::Duration;
use strata_generate::{Event, Outcome};
use tokio::sync::mpsc::{Sender, UnboundedReceiver, channel};
use tokio::time::timeout;
use tokio_stream::wrappers::ReceiverStream;

/// A whole reply keeps its status line back for this many heartbeats, so that a failure can still be a 5xx.
const SILENT_HEARTBEATS: u32 = 12;

/// A log-probability that is kept for the end of the reply, and its JSON.
const SCORE_BYTES: usize = 512;

struct Answer {
    wire: Box<dyn Wire>,
    transcript: Transcript,
    outcome: Option<Outcome>,
}

pub(crate) struct Reply {
    answers: Vec<Answer>,
    updates: UnboundedReceiver<Update>,
    share: Share,
    heartbeat: Duration,
}

type Piece = io::Result<Bytes>;

impl Reply {
    pub fn new(
        wires: Vec<Box<dyn Wire>>,
        updates: UnboundedReceiver<Update>,
        share: Share,
        heartbeat: Duration,
    ) -> Self {
        let answers = wires.into_iter().map(|wire| Answer { wire, transcript: Transcript::default(), outcome: None });
        Self { answers: answers.collect(), updates, share, heartbeat }
    }

    pub fn stream(mut self) -> Response {
        event_stream(body_from(|pieces| async move {
            let mut out = Frames::default();
            self.answers.iter_mut().for_each(|answer| answer.wire.begin(&mut out));
            while pieces.send(Ok(std::mem::take(&mut out.0).into())).await.is_ok() {
                match timeout(self.heartbeat, self.next_frames(&mut out)).await {
                    Ok(true) => {}
                    Ok(false) => {
                        // After one answer's failure, this stops the others.
                        self.updates.close();
                        return drop(pieces.send(Ok(Bytes::from_owner(Held(out.0, self.share)))).await);
                    }
                    Err(_) => {
                        let open = self.answers.iter_mut().find(|answer| answer.outcome.is_none());
                        let Answer { wire, transcript, .. } = open.expect("the stream ends with its last answer");
                        wire.heartbeat(transcript.open_part(), &mut out);
                    }
                }
            }
        }))
    }

    async fn next_update(&mut self, keeps_scores: bool) -> Update {
        let update = self.updates.recv().await.unwrap_or(Update::Failed(STOPPING));
        match &update {
            Update::Event(_, Event::Logprobs { best, .. }, _) if keeps_scores => {
                self.share.grow((1 + best.len()) * SCORE_BYTES).map_or_else(Update::Failed, |()| update)
            }
            _ => update,
        }
    }

    /// Once all answers have ended: the first one's outcome, with the tokens of all. The prompt counts once.
    fn total(&self) -> Option<Outcome> {
        let mut total = self.answers[0].outcome.clone()?;
        for answer in &self.answers[1..] {
            let outcome = answer.outcome.as_ref()?;
            total.generated_tokens += outcome.generated_tokens;
            total.reasoning_tokens += outcome.reasoning_tokens;
            total.drafted_tokens += outcome.drafted_tokens;
            total.accepted_tokens += outcome.accepted_tokens;
            total.decode_time = total.decode_time.max(outcome.decode_time);
        }
        Some(total)
    }

    /// Waits until there is something to write, and says whether more will follow.
    async fn next_frames(&mut self, out: &mut Frames) -> bool {
        while out.0.is_empty() {
            match self.next_update(self.answers[0].wire.repeats_scores()).await {
                Update::Prefill(prefill) => self.answers[0].wire.prefill(prefill, out),
                Update::Event(index, event, _) => {
                    let Answer { wire, transcript, .. } = &mut self.answers[index];
                    transcript.add(event, &mut Some((&mut **wire, out)));
                }
                Update::Done(index, outcome) => {
                    let Answer { wire, transcript, outcome: ended } = &mut self.answers[index];
                    transcript.close(&mut Some((&mut **wire, out)));
                    wire.end(transcript, ended.insert(outcome), out);
                    out.0 = transcript.with_scores(std::mem::take(&mut out.0));
                    if let Some(total) = self.total() {
                        self.answers[0].wire.end_stream(&total, out);
                        return false;
                    }
                }
                Update::Failed(error) => {
                    self.answers[0].wire.fail(&error, out);
                    return false;
                }
            }
        }
        true
    }

    /// A slow reply is preceded by white space, which JSON allows and which keeps a client's timer from running out.
    pub async fn whole(mut self) -> Result<Response> {
        if let Ok(whole) = timeout(SILENT_HEARTBEATS * self.heartbeat, self.collect()).await {
            return Ok(json_response(whole?, self.share));
        }
        let body = body_from(|pieces| async move {
            while pieces.send(Ok("\n".into())).await.is_ok() {
                if let Ok(whole) = timeout(self.heartbeat, self.collect()).await {
                    // It is too late for an error status, so the connection breaks instead.
                    let last = whole.map(|whole| Bytes::from_owner(Held(whole, self.share)));
                    let _ = pieces.send(last.map_err(|error| io::Error::other(error.message(Family::OpenAi)))).await;
                    return;
                }
            }
        });
        Ok(([(header::CONTENT_TYPE, "application/json")], body).into_response())
    }

    async fn collect(&mut self) -> Result<String> {
        loop {
            match self.next_update(true).await {
                Update::Prefill(_) => {}
                Update::Event(index, event, _) => self.answers[index].transcript.add(event, &mut None),
                Update::Done(index, outcome) => {
                    self.answers[index].outcome = Some(outcome);
                    if let Some(total) = self.total() {
                        return Ok(self.spell_whole(&total));
                    }
                }
                Update::Failed(error) => return Err(error),
            }
        }
    }

    fn spell_whole(&mut self, total: &Outcome) -> String {
        let (first, others) = self.answers.split_first_mut().expect("a request has an answer");
        let mut whole = first.wire.whole(&first.transcript, total);
        for Answer { wire, transcript, outcome } in others {
            let choice = wire.whole(transcript, outcome.as_ref().expect("all have ended"))["choices"][0].take();
            whole["choices"].as_array_mut().expect("an API with several answers lists them").push(choice);
        }
        self.answers.iter().fold(whole.to_string(), |json, answer| answer.transcript.with_scores(json))
    }
}

pub(crate) fn json_response(text: String, share: Share) -> Response {
    ([(header::CONTENT_TYPE, "application/json")], Bytes::from_owner(Held(text, share))).into_response()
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
    Body::from_stream(ReceiverStream::new(receiver))
}
