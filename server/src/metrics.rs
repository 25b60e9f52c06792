//! Live figures, for Prometheus and for the page.

use crate::Server;
use serde_json::{Value, json};
use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Instant;
use strata_generate::{Finish, Gauges, Outcome, Progress};

type Counter = (&'static str, &'static str, fn(&Outcome) -> f64);

const COUNTERS: [Counter; 11] = [
    ("requests_total", "Requests that the engine has run.", |_| 1.0),
    ("cancelled_requests_total", "Requests whose client left.", |run| u8::from(run.finish == Finish::Cancelled).into()),
    ("empty_answers_total", "Turns that ended with no text and no call.", |run| {
        u8::from(run.finish == Finish::End && !run.answered).into()
    }),
    ("prompt_tokens_total", "Prompt tokens, cached ones included.", |run| run.prompt_tokens.into()),
    ("cached_tokens_total", "Prompt tokens that did not have to be read.", |run| run.cached_tokens.into()),
    ("generated_tokens_total", "Tokens generated, reasoning included.", |run| run.generated_tokens.into()),
    ("reasoning_tokens_total", "Tokens of reasoning.", |run| run.reasoning_tokens.into()),
    ("drafted_tokens_total", "Guesses put into windows.", |run| run.drafted_tokens.into()),
    ("accepted_tokens_total", "Guesses that were right.", |run| run.accepted_tokens.into()),
    ("prompt_seconds_total", "Time spent on prompts.", |run| run.prompt_time.as_secs_f64()),
    ("decode_seconds_total", "Time spent on decoding.", |run| run.decode_time.as_secs_f64()),
];

#[derive(Default)]
struct Figures {
    counters: [f64; COUNTERS.len()],
    responses: BTreeMap<u16, u64>,
    gauges: Gauges,
    position: u32,
    /// When the running request gave its first token.
    decoding_since: Option<Instant>,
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

    pub fn gauges(&self, gauges: Gauges) {
        self.lock().gauges = gauges;
    }

    pub fn progress(&self, Progress { position, generated }: Progress) {
        let mut figures = self.lock();
        figures.position = position;
        match figures.decoding_since {
            Some(since) => figures.decode_speed = f64::from(generated - 1) / since.elapsed().as_secs_f64().max(1e-9),
            None => figures.decoding_since = (generated > 0).then(Instant::now),
        }
    }

    pub fn count(&self, outcome: &Outcome) {
        let mut figures = self.lock();
        for (total, (_, _, amount)) in figures.counters.iter_mut().zip(COUNTERS) {
            *total += amount(outcome);
        }
        figures.decoding_since = None;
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
        "position": figures.position,
        "running": running,
        "waiting": waiting,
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
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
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
