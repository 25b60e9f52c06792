//! Parses, renders and tokenizes a request, on a thread that gives way to the engine and stops when the client leaves.

use crate::budget::{BUSY, Share, TRIM_BYTES};
use crate::error::{ApiError, Result};
use crate::fields::Field;
use crate::{Server, body};
use axum::body::Body;
use std::cell::{Cell, RefCell};
use std::sync::Arc;
use std::time::{Duration, Instant};
use strata_generate::{Limits, Meter, Stopped};
use tokio::sync::{Semaphore, oneshot};

/// The largest body in each lane, and how many it prepares at once. So a small request never waits for a large one.
const LANES: [(usize, usize); 3] = [(64 << 10, 2), (2 << 20, 2), (usize::MAX, 1)];
/// Templates and schemas are walked recursively.
const STACK_BYTES: usize = 32 << 20;
/// How long a small request waits for memory that others are using.
const PATIENCE: Duration = Duration::from_secs(5);
const MAX_NOTES: usize = 8;

pub(crate) struct Lanes([Arc<Semaphore>; LANES.len()]);

impl Default for Lanes {
    fn default() -> Self {
        Self(LANES.map(|(_, threads)| Arc::new(Semaphore::new(threads))))
    }
}

/// The work on one request.
pub(crate) struct Preparation<'a> {
    pub server: &'a Server,
    share: RefCell<Share>,
    has_left: &'a dyn Fn() -> bool,
    /// Why the meter said no.
    refusal: RefCell<Option<ApiError>>,
    /// The text that has been read from the request so far.
    text_bytes: Cell<usize>,
    images: Cell<usize>,
    notes: RefCell<Vec<String>>,
}

impl Meter for Preparation<'_> {
    fn take(&self, bytes: usize) -> std::result::Result<(), Stopped> {
        self.charge(bytes).map_err(|refusal| {
            self.refusal.replace(Some(refusal));
            Stopped
        })
    }
}

impl Preparation<'_> {
    /// Comes before about this much memory is used.
    pub fn charge(&self, bytes: usize) -> Result<()> {
        let (mut share, mut deadline) = (self.share.borrow_mut(), None);
        while !(self.has_left)() {
            match share.grow(bytes) {
                Err(ApiError::Unavailable(_)) if share.stays_small(bytes) => {}
                granted => return granted,
            }
            if *deadline.get_or_insert_with(|| Instant::now() + PATIENCE) < Instant::now() {
                break;
            }
            std::thread::sleep(Duration::from_millis(5));
        }
        Err(BUSY)
    }

    pub fn refund(&self, bytes: usize) {
        let mut share = self.share.borrow_mut();
        let left = share.bytes().saturating_sub(bytes);
        share.shrink_to(left);
    }

    pub fn count_text(&self, bytes: usize) {
        self.text_bytes.set(self.text_bytes.get() + bytes);
    }

    /// Counts one more, and says how many there have been.
    pub fn count_image(&self) -> usize {
        self.images.update(|count| count + 1);
        self.images.get()
    }

    /// For a prompt that the model is to read.
    pub fn prompt_limits(&self) -> Limits<'_> {
        Limits { context: Some(self.server.context), meter: self }
    }

    /// For text that is only counted or shown.
    pub fn limits(&self) -> Limits<'_> {
        Limits { context: None, meter: self }
    }

    /// A line for the log, once for each request.
    pub fn note(&self, line: String) {
        let mut notes = self.notes.borrow_mut();
        if notes.len() < MAX_NOTES && !notes.contains(&line) {
            self.server.log.line(line.clone());
            notes.push(line);
        }
    }

    /// The meter's own reason, if it was the meter that stopped the work.
    fn cause(&self, error: ApiError) -> ApiError {
        self.refusal.take().unwrap_or(error)
    }

    /// Text that is too much for memory is far too much for the context, and that is the error which has clients compact.
    pub fn cause_for_prompt(&self, error: ApiError) -> ApiError {
        let (tokens, context) = (self.text_bytes.get() / 4, self.server.context);
        match self.cause(error) {
            ApiError::TooLarge(_) if tokens > 2 * context as usize => ApiError::Overflow { tokens, context },
            error => error,
        }
    }
}

/// `read` also says how much memory its result holds, and the share that comes back is of that size.
pub(crate) async fn prepare<T: Send + 'static>(
    server: &Arc<Server>,
    body: Body,
    read: impl FnOnce(&Field) -> Result<(T, usize)> + Send + 'static,
) -> Result<(T, Share)> {
    server.queue.forget_abandoned();
    let (bytes, share) = body::receive(body, &server.budget, server.options.client_timeout).await?;
    let lane = LANES.iter().take_while(|&&(largest, _)| bytes.len() > largest).count();
    let place = server.lanes.0[lane].clone().acquire_owned().await.expect("a lane is never closed");
    // When the client leaves, this future is dropped, and the receiver with it.
    let (server, (sender, result)) = (server.clone(), oneshot::channel());
    let work = move || {
        strata_system::lower_thread_priority();
        let work = Preparation {
            server: &server,
            share: RefCell::new(share),
            has_left: &|| sender.is_closed(),
            refusal: RefCell::default(),
            text_bytes: Cell::default(),
            images: Cell::default(),
            notes: RefCell::default(),
        };
        let read = body::parse(bytes, &work).and_then(|body| read(&Field::root(&body, &work)));
        let read = read.map_err(|error| work.cause(error));
        let mut share = work.share.into_inner();
        if share.bytes() > TRIM_BYTES {
            strata_system::trim_heap();
        }
        share.shrink_to(read.as_ref().map_or(0, |(_, held)| *held));
        let _ = sender.send(read.map(|(prepared, _)| (prepared, share)));
        drop(place);
    };
    let thread = std::thread::Builder::new().name("prepare".into()).stack_size(STACK_BYTES);
    thread.spawn(work).map_err(|_| ApiError::Unavailable("the system has no thread to spare"))?;
    result.await.map_err(|_| ApiError::Failed("it could not be prepared; please report this".into()))?
}
