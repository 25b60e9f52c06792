//! Which path does what, and what every request passes through.

use crate::api::{self, Api, Prepared};
use crate::error::{ApiError, Family, Result};
use crate::fields::Field;
use crate::reply::{Reply, event_stream};
use crate::transcript::Frames;
use crate::{Server, access, body, metrics};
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

const PAGE: [(&str, &str, &str); 3] = [
    ("/", "text/html; charset=utf-8", include_str!("page/index.html")),
    ("/page.css", "text/css; charset=utf-8", include_str!("page/page.css")),
    ("/page.js", "text/javascript; charset=utf-8", include_str!("page/page.js")),
];
const PAGE_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; \
                           base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

pub(crate) fn router(server: Arc<Server>) -> Router {
    let mut router = Router::new()
        .route("/health", get(health))
        .route("/metrics", get(prometheus))
        .route("/status", get(async |State(server): Shared| Json(metrics::status(&server))))
        .route("/v1/models", get(models))
        .route("/v1/models/{*name}", get(async |State(server): Shared| Json(model(&server))))
        .route("/v1/messages/count_tokens", post(count_tokens));
    for api in api::ALL {
        router = router.route(api.route, post(move |State(server): Shared, body: Body| generate(server, api, body)));
    }
    for (path, kind, text) in PAGE {
        let headers = [(header::CONTENT_TYPE, kind), (header::CONTENT_SECURITY_POLICY, PAGE_POLICY)];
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
    let is_public = path == "/health" || PAGE.iter().any(|&(page, ..)| page == path);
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
        "type": "model", "display_name": model, "created_at": "1970-01-01T00:00:00Z",
        "context_length": context, "max_model_len": context, "max_input_tokens": context,
    })
}

async fn models(State(server): Shared) -> Json<Value> {
    let id = &server.model;
    Json(json!({"object": "list", "data": [model(&server)], "has_more": false, "first_id": id, "last_id": id}))
}

/// Parsing, rendering and tokenising may take a while, so they keep off the threads that serve connections.
async fn prepare<T: Send + 'static>(
    server: &Arc<Server>,
    body: Body,
    read: fn(&Server, &Field) -> Result<T>,
) -> Result<T> {
    let mut received = body::receive(body, &server.bodies, server.options.client_timeout).await?;
    let server = server.clone();
    let reading = tokio::task::spawn_blocking(move || read(&server, &Field::root(&received.parse()?)));
    reading.await.map_err(|error| ApiError::Fault(error.to_string()))?
}

async fn count_tokens(State(server): Shared, body: Body) -> Result<Json<Value>> {
    Ok(Json(json!({"input_tokens": prepare(&server, body, api::messages::count_tokens).await?})))
}

async fn generate(server: Arc<Server>, api: Api, body: Body) -> Result<Response> {
    let Prepared { request, mut wire, stream } = prepare(&server, body, api.read).await?;
    match request.check(server.context).map_err(ApiError::from) {
        Err(error @ ApiError::Overflow { .. }) if stream && api.streams_overflow => {
            let mut out = Frames::default();
            wire.begin(&mut out);
            wire.fail(&error, &mut out);
            return Ok(event_stream(out.0.into()));
        }
        checked => checked?,
    }
    let reply = Reply::new(wire, server.queue.submit(api.route, request)?, server.options.heartbeat);
    if stream { Ok(reply.stream()) } else { reply.whole().await }
}
