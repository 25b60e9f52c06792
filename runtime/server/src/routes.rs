//! Which path does what, and what every request passes through.

use crate::api::{self, Api, Prepared, llama};
use crate::error::{ApiError, Family, Result};
use crate::fields::Field;
use crate::preparation::prepare;
use crate::reply::{Reply, event_stream, json_response};
use crate::{Server, access, metrics, page};
use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::{HeaderValue, Method, StatusCode, header};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Extension, Json, Router};
use serde_json::{Value, json};
use std::sync::Arc;

type Shared = State<Arc<Server>>;

/// Gives the reply's JSON.
type Query = fn(&Field) -> Result<String>;

/// Routes that take a body and do not wait for the model.
const QUERIES: [(&str, Query); 5] = [
    ("/v1/messages/count_tokens", api::messages::count_tokens),
    ("/tokenize", llama::tokenize),
    ("/detokenize", llama::detokenize),
    ("/apply-template", llama::apply_template),
    ("/markdown", |body| Ok(page::render(body.work.server, body)?.to_string())),
];

pub(crate) fn router(server: Arc<Server>) -> Router {
    let mut router = Router::new()
        .route("/health", get(health))
        .route("/metrics", get(prometheus))
        .route("/status", get(async |State(server): Shared| Json(metrics::status(&server))))
        .route("/props", get(async |State(server): Shared| Json(llama::props(&server))))
        .route("/v1/models", get(models))
        .route("/v1/models/{*name}", get(async |State(server): Shared| Json(model(&server))));
    for (path, read) in QUERIES {
        router = router.route(path, post(move |State(server): Shared, body: Body| query(server, read, body)));
    }
    for api in api::ALL {
        router = router.route(api.route, post(move |State(server): Shared, body: Body| generate(server, api, body)));
    }
    for (path, kind, text) in page::FILES {
        let headers = [(header::CONTENT_TYPE, kind), (header::CONTENT_SECURITY_POLICY, page::POLICY)];
        router = router.route(path, get(move || std::future::ready((headers.clone(), text))));
    }
    router
        .fallback(async || ApiError::NotFound)
        .method_not_allowed_fallback(async || ApiError::WrongMethod)
        .layer(from_fn_with_state(server.clone(), guard))
        .with_state(server)
}

/// The error rides on the response as far as the guard, which knows the client's family.
impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        (self.class().0, Extension(self)).into_response()
    }
}

async fn guard(State(server): Shared, request: Request, next: Next) -> Response {
    let (path, headers) = (request.uri().path().to_owned(), request.headers());
    let anthropic = path.starts_with("/v1/messages") || headers.contains_key("anthropic-version");
    let is_public = path == "/health" || page::FILES.iter().any(|&(file, ..)| file == path);
    let origin = access::check_host(&server, headers).and_then(|()| access::check_origin(&server, headers));
    let mut response = match &origin {
        Err(error) => error.clone().into_response(),
        Ok(Some(_)) if request.method() == Method::OPTIONS => preflight(&request),
        Ok(_) => match access::check_key(&server, headers) {
            Err(error) if !is_public => error.into_response(),
            _ => next.run(request).await,
        },
    };
    if let Some(error) = response.extensions_mut().remove::<ApiError>() {
        // The message may quote the request, so only its class is logged.
        let (status, code, _) = error.class();
        server.log.line(format!("{path:.64}: {} {code}", status.as_u16()));
        response = error.response(if anthropic { Family::Anthropic } else { Family::OpenAi });
    }
    server.metrics.count_response(response.status().as_u16());
    let headers = response.headers_mut();
    headers.insert(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    if let Ok(Some(origin)) = origin {
        headers.insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, origin);
        headers.insert(header::VARY, HeaderValue::from_static("origin"));
    }
    response
}

fn preflight(request: &Request) -> Response {
    let mut response = (StatusCode::NO_CONTENT, [(header::ACCESS_CONTROL_ALLOW_METHODS, "GET, POST")]).into_response();
    if let Some(names) = request.headers().get(header::ACCESS_CONTROL_REQUEST_HEADERS) {
        response.headers_mut().insert(header::ACCESS_CONTROL_ALLOW_HEADERS, names.clone());
    }
    response
}

async fn health(State(server): Shared) -> Result<Json<Value>> {
    server.queue.health().map(|()| Json(json!({"status": "ok"})))
}

async fn prometheus(State(server): Shared) -> impl IntoResponse {
    ([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], metrics::prometheus(&server))
}

/// With the fields of both families, and the context under each name that clients look for.
fn model(Server { model, context, started, .. }: &Server) -> Value {
    json!({
        "id": model, "object": "model", "created": started, "owned_by": "strata",
        "type": "model", "display_name": model, "created_at": "1970-01-01T00:00:00Z", "lifecycle": "active",
        "context_length": context, "max_model_len": context, "max_input_tokens": context,
    })
}

async fn models(State(server): Shared) -> Json<Value> {
    let id = &server.model;
    Json(json!({"object": "list", "data": [model(&server)], "has_more": false, "first_id": id, "last_id": id}))
}

async fn query(server: Arc<Server>, read: Query, body: Body) -> Result<Response> {
    let sized = move |body: &Field| {
        let text = read(body)?;
        let bytes = text.len();
        Ok((text, bytes))
    };
    let (text, share) = prepare(&server, body, sized).await?;
    Ok(json_response(text, share))
}

enum Admission {
    Ready(Box<Prepared>),
    /// A refusal, as the events of a stream.
    Streamed(String),
}

fn admit(api: Api, body: &Field) -> Result<(Admission, usize)> {
    let server = body.work.server;
    let checked = (api.read)(body).and_then(|ready| Ok(ready.requests[0].check(server.context).map(|()| ready)?));
    match (checked.map_err(|error| body.work.cause_for_prompt(error)), api.streamed_overflow) {
        (Ok(ready), _) => {
            ready.requests[0]
                .unenforced()
                .for_each(|keyword| body.work.note(format!("a schema's `{keyword}` is not enforced")));
            let bytes = ready.request_bytes() + ready.wires.iter().map(|wire| wire.bytes()).sum::<usize>();
            Ok((Admission::Ready(Box::new(ready)), bytes))
        }
        (Err(error @ ApiError::Overflow { .. }), Some(stream)) if body.value["stream"] == true => {
            Ok((Admission::Streamed(stream(server, &error)), 0))
        }
        (Err(error), _) => Err(error),
    }
}

async fn generate(server: Arc<Server>, api: Api, body: Body) -> Result<Response> {
    let (ready, mut share) = match prepare(&server, body, move |body| admit(api, body)).await? {
        (Admission::Ready(ready), share) => (*ready, share),
        (Admission::Streamed(events), _) => return Ok(event_stream(events.into())),
    };
    let for_engine = share.split_off(ready.request_bytes());
    let updates = server.queue.submit(api.route, ready.requests, for_engine)?;
    let reply = Reply::new(ready.wires, updates, share, server.options.heartbeat);
    if ready.stream { Ok(reply.stream()) } else { reply.whole().await }
}
