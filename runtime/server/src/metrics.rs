//! Live figures, for Prometheus and for the page.

use crate::Server;
use serde_json::{Value, json};
use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use strata_generate::{Finish, Gauges, Load, Outcome};

type Counter = (&'static str, &'static str, fn(&Outcome) -> f64);

const COUNTERS: [Counter; 14] = [
    ("requests_total", "Requests that the engine has run.", |_| 1.0),
    ("cancelled_requests_total", "Requests whose client left.", |run| u8::from(run.finish == Finish::Cancelled).into()),
    ("non_finite_requests_total", "Requests that failed on logits that were not finite.", |run| {
        u8::from(matches!(run.finish, Finish::NonFinite(_))).into()
    }),
    ("repetition_stops_total", "Answers that were stopped for repeating themselves.", |run| {
        u8::from(matches!(run.finish, Finish::Repetition { .. })).into()
    }),
    ("repaired_calls_total", "Tool calls that the model had damaged.", |run| run.repaired_calls.into()),
    ("empty_answers_total", "Turns that ended with no text and no call.", |run| {
        u8::from(run.finish == Finish::End && !run.answered).into()
    }),
    ("prompt_tokens_total", "Prompt tokens, cached ones included.", |run| run.prompt_tokens.into()),
    ("cached_tokens_total", "Prompt tokens that did not have to be read.", |run| run.cached_tokens.into()),
    ("generated_tokens_total", "Tokens generated, reasoning included.", |run| run.generated_tokens.into()),
    ("reasoning_tokens_total", "Tokens of reasoning.", |run| run.reasoning_tokens.into()),
    ("drafted_tokens_total", "Guesses put into decode steps.", |run| run.drafted_tokens.into()),
    ("accepted_tokens_total", "Guesses that were right.", |run| run.accepted_tokens.into()),
    ("prompt_seconds_total", "Time spent on prompts.", |run| run.prompt_time.as_secs_f64()),
    ("decode_seconds_total", "Time spent on decoding.", |run| run.decode_time.as_secs_f64()),
];

/// The upper bounds of the histogram of times to the first token, in seconds.
const FIRST_TOKEN_BUCKETS: [f64; 11] = [0.05, 0.1, 0.25, 0.5, 1.0, 3.0, 10.0, 30.0, 60.0, 300.0, f64::INFINITY];

#[derive(Default)]
struct FirstTokens {
    /// How many took no longer than each bound.
    counts: [u64; FIRST_TOKEN_BUCKETS.len()],
    seconds: f64,
    latest: Option<f64>,
}

#[derive(Default)]
struct Figures {
    counters: [f64; COUNTERS.len()],
    responses: BTreeMap<u16, u64>,
    first_tokens: FirstTokens,
    gauges: Gauges,
    /// Expert hits and lookups of earlier loads, so that the counters never fall.
    earlier_hits: (u64, u64),
    load: Load,
    is_unloaded: bool,
    position: u32,
    decode_speed: f64,
}

pub(crate) struct Metrics(Mutex<Figures>);

impl Metrics {
    pub fn new(gauges: Gauges) -> Self {
        Self(Mutex::new(Figures { gauges, ..Figures::default() }))
    }

    fn lock(&self) -> MutexGuard<'_, Figures> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn loaded(&self, mut gauges: Gauges) {
        let mut figures = self.lock();
        let earlier = figures.earlier_hits;
        gauges.expert_hits = gauges.expert_hits.map(|(hits, lookups)| (earlier.0 + hits, earlier.1 + lookups));
        (figures.gauges, figures.is_unloaded) = (gauges, false);
    }

    pub fn unloaded(&self) {
        let mut figures = self.lock();
        figures.earlier_hits = figures.gauges.expert_hits.unwrap_or_default();
        figures.gauges.memory.iter_mut().for_each(|memory| memory.used_bytes = None);
        (figures.is_unloaded, figures.position) = (true, 0);
    }

    pub fn is_loaded(&self) -> bool {
        !self.lock().is_unloaded
    }

    pub fn load(&self, load: Load) {
        self.lock().load = load;
    }

    /// Of the request that has moved last.
    pub fn progress(&self, position: u32, decode_speed: Option<f64>) {
        let mut figures = self.lock();
        (figures.position, figures.decode_speed) = (position, decode_speed.unwrap_or(figures.decode_speed));
    }

    pub fn first_token(&self, after: Duration) {
        let (first, seconds) = (&mut self.lock().first_tokens, after.as_secs_f64());
        for (count, bound) in first.counts.iter_mut().zip(FIRST_TOKEN_BUCKETS) {
            *count += u64::from(seconds <= bound);
        }
        (first.seconds, first.latest) = (first.seconds + seconds, Some(seconds));
    }

    pub fn count(&self, outcome: &Outcome) {
        let mut figures = self.lock();
        for (total, (_, _, amount)) in figures.counters.iter_mut().zip(COUNTERS) {
            *total += amount(outcome);
        }
        if outcome.generated_tokens > 0 {
            figures.position = outcome.prompt_tokens + outcome.generated_tokens;
            figures.decode_speed = outcome.decode_speed();
        }
    }

    pub fn count_response(&self, status: u16) {
        *self.lock().responses.entry(status).or_default() += 1;
    }
}

pub(crate) fn status(server: &Server) -> Value {
    let (running, waiting) = server.queue.load();
    let figures = server.metrics.lock();
    let memory = figures.gauges.memory.iter();
    let memory = memory
        .map(|used| json!({"place": used.place, "planned_bytes": used.planned_bytes, "used_bytes": used.used_bytes}));
    json!({
        "model": server.model,
        "context": server.context,
        "vision": server.chat_format.image_reader().is_some(),
        "position": figures.position,
        "running": running,
        "waiting": waiting,
        "paused": figures.load.paused,
        "sequences": server.sequences,
        "pool": server.pool,
        "pool_used": figures.load.pool_used,
        "first_token_seconds": figures.first_tokens.latest,
        "loaded": !figures.is_unloaded,
        "tokens_per_second": figures.decode_speed,
        "expert_hit_rate": figures.gauges.expert_hits.map(|(hits, lookups)| hits as f64 / lookups.max(1) as f64),
        "memory": memory.collect::<Value>(),
    })
}

pub(crate) fn prometheus(server: &Server) -> String {
    let (running, waiting) = server.queue.load();
    let figures = server.metrics.lock();
    let mut text = String::new();
    let mut add = |name: &str, help: &str, samples: Vec<(String, f64)>| {
        let kind = match samples.first() {
            Some((suffix, _)) if suffix.starts_with("_bucket") => "histogram",
            _ if name.ends_with("_total") => "counter",
            _ => "gauge",
        };
        text += &format!("# HELP strata_{name} {help}\n# TYPE strata_{name} {kind}\n");
        text.extend(samples.iter().map(|(labels, value)| format!("strata_{name}{labels} {value}\n")));
    };
    let one = |value: f64| vec![(String::new(), value)];
    for ((name, help, _), total) in COUNTERS.into_iter().zip(figures.counters) {
        add(name, help, one(total));
    }
    let responses = figures.responses.iter().map(|(status, &count)| (format!("{{status=\"{status}\"}}"), count as f64));
    add("http_responses_total", "Responses by status.", responses.collect());
    add("requests_running", "Requests in the engine.", one(running as f64));
    add("requests_waiting", "Requests in the queue.", one(waiting as f64));
    add("sequences", "Sequences that the plan decodes together.", one(server.sequences.into()));
    add("sequences_paused", "Running sequences that are swapped out.", one(figures.load.paused as f64));
    add("kv_pool_tokens", "Positions in the plan's KV pool.", one(server.pool.into()));
    add(
        "kv_pool_used_tokens",
        "Positions of the pool that running sequences have.",
        one(figures.load.pool_used.into()),
    );
    add("model_loaded", "0 while --idle-unload has the model unloaded.", one(u8::from(!figures.is_unloaded).into()));
    let FirstTokens { counts, seconds, .. } = figures.first_tokens;
    let label = |bound: f64| format!("_bucket{{le=\"{}\"}}", bound.to_string().replace("inf", "+Inf"));
    let buckets = FIRST_TOKEN_BUCKETS.into_iter().zip(counts).map(|(bound, count)| (label(bound), count as f64));
    let totals = [("_sum".into(), seconds), ("_count".into(), counts[counts.len() - 1] as f64)];
    add("time_to_first_token_seconds", "From joining the queue to the first token.", buckets.chain(totals).collect());
    let (used, planned) = server.budget.load();
    add("request_memory_planned_bytes", "Memory that the plan has for all requests.", one(planned as f64));
    add("request_memory_used_bytes", "Memory that open requests are charged with.", one(used as f64));
    add("context_tokens", "The plan's context.", one(server.context.into()));
    add("context_used_tokens", "The length of the latest conversation.", one(figures.position.into()));
    add("decode_tokens_per_second", "The speed of the latest answer.", one(figures.decode_speed));
    if let Some((hits, lookups)) = figures.gauges.expert_hits {
        add("expert_hits_total", "Routed experts that were on the GPU.", one(hits as f64));
        add("expert_lookups_total", "Routed experts that were needed.", one(lookups as f64));
    }
    let places = || figures.gauges.memory.iter().map(|memory| (format!("{{place=\"{}\"}}", memory.place), memory));
    let planned = places().map(|(labels, memory)| (labels, memory.planned_bytes as f64));
    add("memory_planned_bytes", "Memory that the plan declares.", planned.collect());
    let used = places().filter_map(|(labels, memory)| Some((labels, memory.used_bytes? as f64)));
    add("memory_used_bytes", "Memory in use.", used.collect());
    text
}
