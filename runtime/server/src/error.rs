//! Refusals and failures, in the shape that each family of clients expects.

use axum::Json;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};
use strata_generate::Error;

#[derive(Clone, Debug)]
pub(crate) enum ApiError {
    Invalid(String),
    Overflow {
        tokens: usize,
        context: u32,
    },
    Unauthorized,
    Forbidden(String),
    NotFound,
    WrongMethod,
    TimedOut,
    TooLarge(String),
    QueueFull,
    Unavailable(&'static str),
    /// The model was unloaded, and the machine cannot take it at the moment.
    NotLoaded(String),
    /// This request alone has failed.
    Failed(String),
    /// The process is ending.
    Fault(String),
}

pub(crate) type Result<T> = std::result::Result<T, ApiError>;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Family {
    OpenAi,
    Anthropic,
}

impl From<Error> for ApiError {
    fn from(error: Error) -> Self {
        match error {
            Error::Usage(message) => Self::Invalid(message),
            Error::Overflow { tokens, context } => Self::Overflow { tokens, context },
            // The preparation knows the reason, and gives that instead.
            Error::Stopped(_) => Self::Failed(error.to_string()),
            Error::Text(_) | Error::Fault(_) => Self::Fault(error.to_string()),
        }
    }
}

impl ApiError {
    /// The status, OpenAI's code and Anthropic's type.
    pub fn class(&self) -> (StatusCode, &'static str, &'static str) {
        match self {
            Self::Invalid(_) => (StatusCode::BAD_REQUEST, "invalid_request", "invalid_request_error"),
            Self::Overflow { .. } => (StatusCode::BAD_REQUEST, "context_length_exceeded", "invalid_request_error"),
            Self::Unauthorized => (StatusCode::UNAUTHORIZED, "invalid_api_key", "authentication_error"),
            Self::Forbidden(_) => (StatusCode::FORBIDDEN, "forbidden", "permission_error"),
            Self::NotFound => (StatusCode::NOT_FOUND, "not_found", "not_found_error"),
            Self::WrongMethod => (StatusCode::METHOD_NOT_ALLOWED, "method_not_allowed", "invalid_request_error"),
            Self::TimedOut => (StatusCode::REQUEST_TIMEOUT, "request_timeout", "invalid_request_error"),
            Self::TooLarge(_) => (StatusCode::PAYLOAD_TOO_LARGE, "request_too_large", "request_too_large"),
            Self::QueueFull => (StatusCode::TOO_MANY_REQUESTS, "rate_limit_exceeded", "rate_limit_error"),
            Self::Unavailable(_) | Self::NotLoaded(_) => {
                (StatusCode::SERVICE_UNAVAILABLE, "server_is_overloaded", "overloaded_error")
            }
            Self::Failed(_) | Self::Fault(_) => (StatusCode::INTERNAL_SERVER_ERROR, "server_error", "api_error"),
        }
    }

    pub fn message(&self, family: Family) -> String {
        match self {
            Self::Invalid(message) | Self::Forbidden(message) | Self::TooLarge(message) => message.clone(),
            // Clients recognise an overflow by these very words.
            Self::Overflow { tokens, context } if family == Family::Anthropic => {
                format!("prompt is too long: {tokens} tokens > {} maximum", context - 1)
            }
            Self::Overflow { tokens, context } => format!(
                "This model's maximum context length is {context} tokens, the answer included, and the prompt has {tokens}."
            ),
            Self::Unauthorized => "send the server's key as `Authorization: Bearer KEY` or `x-api-key: KEY`".into(),
            Self::NotFound => "there is no such route".into(),
            Self::WrongMethod => "this route does not take that method".into(),
            Self::TimedOut => "the request's body did not arrive in time".into(),
            Self::QueueFull => "too many requests are waiting; try again shortly".into(),
            Self::Unavailable(cause) => format!("{cause}; try again shortly"),
            Self::NotLoaded(cause) => format!("the model cannot be loaded again at the moment: {cause}"),
            Self::Failed(cause) => format!("the request has failed: {cause}"),
            Self::Fault(cause) => format!("the server has failed: {cause}"),
        }
    }

    pub fn body(&self, family: Family) -> Value {
        let ((status, code, kind), message) = (self.class(), self.message(family));
        let general = match self {
            Self::QueueFull | Self::Unauthorized => kind,
            _ if status.is_server_error() => "server_error",
            _ => "invalid_request_error",
        };
        match family {
            Family::OpenAi => json!({"error": {"message": message, "type": general, "param": null, "code": code}}),
            Family::Anthropic => json!({"type": "error", "error": {"type": kind, "message": message}}),
        }
    }

    pub fn response(&self, family: Family) -> Response {
        let mut response = (self.class().0, Json(self.body(family))).into_response();
        let (name, value) = match self {
            Self::QueueFull | Self::Unavailable(_) | Self::NotLoaded(_) => (header::RETRY_AFTER, "2"),
            Self::Unauthorized => (header::WWW_AUTHENTICATE, "Bearer"),
            _ => return response,
        };
        response.headers_mut().insert(name, HeaderValue::from_static(value));
        response
    }
}
