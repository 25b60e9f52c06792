//! Who may use the server. The checks on Host and Origin keep a web page from driving one that is local.

use crate::Server;
use crate::error::{ApiError, Result};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderValue, header};
use std::net::IpAddr;

/// A hostile site can point its own name at this machine, but cannot serve pages from a bare address or `localhost`.
pub(crate) fn check_host(server: &Server, headers: &HeaderMap) -> Result<()> {
    let key_is_the_guard = server.options.api_key.is_some() && !server.address.ip().is_loopback();
    let Some(host) = headers.get(header::HOST).filter(|_| !key_is_the_guard) else { return Ok(()) };
    let authority = Authority::try_from(host.as_bytes()).ok().filter(|authority| !authority.as_str().contains('@'));
    let name = authority.as_ref().map_or("", Authority::host);
    let mut names =
        server.options.allow_host.iter().chain([&server.options.host]).map(String::as_str).chain(["localhost"]);
    if name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok() || names.any(|known| known.eq_ignore_ascii_case(name)) {
        return Ok(());
    }
    Err(ApiError::Forbidden(format!("the host {host:?} is not this server's; to accept it, start with --allow-host")))
}

/// Returns the origin if it is a foreign one that has been allowed, and so needs CORS headers.
pub(crate) fn check_origin(server: &Server, headers: &HeaderMap) -> Result<Option<HeaderValue>> {
    let Some(origin) = headers.get(header::ORIGIN) else { return Ok(None) };
    let text = origin.to_str().unwrap_or_default();
    if server.options.allow_origin.iter().any(|allowed| allowed.trim_end_matches('/').eq_ignore_ascii_case(text)) {
        return Ok(Some(origin.clone()));
    }
    let authority = text.strip_prefix("http://").or(text.strip_prefix("https://"));
    if authority.zip(headers.get(header::HOST)).is_some_and(|(authority, host)| host == authority) {
        return Ok(None);
    }
    Err(ApiError::Forbidden(format!("pages from {origin:?} may not call this server; see --allow-origin")))
}

pub(crate) fn check_key(server: &Server, headers: &HeaderMap) -> Result<()> {
    let Some(key) = &server.options.api_key else { return Ok(()) };
    let text = |name| headers.get(name).and_then(|value| std::str::from_utf8(value.as_bytes()).ok());
    let bearer = text("authorization").and_then(|value| value.split_once(' '));
    let bearer = bearer.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map(|(_, key)| key.trim());
    let accepted = bearer.into_iter().chain(text("x-api-key")).any(|offered| equal_in_constant_time(offered, key));
    if accepted { Ok(()) } else { Err(ApiError::Unauthorized) }
}

fn equal_in_constant_time(a: &str, b: &str) -> bool {
    let difference = a.bytes().zip(b.bytes()).fold(0, |sum, (a, b)| std::hint::black_box(sum | (a ^ b)));
    (difference == 0) & (a.len() == b.len())
}
