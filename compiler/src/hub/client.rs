//! HTTP for the Hub: its settings, redirects, the token, and retries.

use std::io::Read;
use std::ops::Range;
use std::sync::{LazyLock, Mutex, PoisonError};
use std::time::Duration;
use strata_command::console::log;
use ureq::http::{Response, Uri};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};

const DEFAULT_ENDPOINT: &str = "https://huggingface.co";
const MAX_REDIRECTS: usize = 10;
const MAX_PAGE_BYTES: u64 = 64 << 20;
/// For a listing, since the cache may do instead, and for a range that brings no byte, which waits about a minute.
const PAGE_ATTEMPTS: u32 = 3;
const RANGE_ATTEMPTS: u32 = 9;
const FIRST_PAUSE: Duration = Duration::from_millis(200);
/// The Hub counts requests over five minutes.
const LONGEST_PAUSE: Duration = Duration::from_secs(300);

pub static CLIENT: LazyLock<Client> = LazyLock::new(Client::new);

pub struct Client {
    agent: Agent,
    pub endpoint: String,
    token: Option<String>,
}

#[derive(Debug)]
pub enum Failure {
    /// Asking again would not help.
    Refused(String),
    /// With the pause that the server asked for.
    Unreachable(String, Option<Duration>),
}

impl std::fmt::Display for Failure {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        let (Self::Refused(cause) | Self::Unreachable(cause, _)) = self;
        formatter.write_str(cause)
    }
}

/// A file on the Hub, which remembers where it was last redirected to, since the Hub limits how often it may be asked.
pub struct Address {
    url: String,
    redirected: Mutex<Option<String>>,
}

impl Address {
    pub fn new(url: String) -> Self {
        Self { url, redirected: Mutex::new(None) }
    }
}

pub fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

impl Client {
    fn new() -> Self {
        let token_file =
            variable("HF_TOKEN_PATH").map(Into::into).or_else(|| Some(super::cache::home()?.join("token")));
        let token = variable("HF_TOKEN").or_else(|| Some(std::fs::read_to_string(token_file?).ok()?.trim().to_owned()));
        let tls = TlsConfig::builder().root_certs(RootCerts::PlatformVerifier);
        #[cfg(windows)]
        let tls = tls.provider(ureq::tls::TlsProvider::NativeTls);
        #[cfg(not(windows))]
        #[allow(
            deprecated,
            reason = "for lacking post-quantum key exchange; the other provider takes minutes to build"
        )]
        let tls = tls.unversioned_rustls_crypto_provider(rustls::crypto::ring::default_provider().into());
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .user_agent(concat!("stratac/", env!("CARGO_PKG_VERSION")))
            .http_status_as_error(false)
            .max_redirects(0)
            .max_idle_connections_per_host(super::download::WORKERS)
            .timeout_resolve(Some(Duration::from_secs(10)))
            .timeout_connect(Some(Duration::from_secs(10)))
            .timeout_recv_response(Some(Duration::from_secs(30)))
            // A range that takes longer goes on from where it got to.
            .timeout_recv_body(Some(Duration::from_secs(60)));
        Self {
            agent: config.build().into(),
            endpoint: variable("HF_ENDPOINT").as_deref().unwrap_or(DEFAULT_ENDPOINT).trim_end_matches('/').into(),
            token: token.filter(|token| !token.is_empty()),
        }
    }

    /// A page of the API, and the address of the next.
    pub fn page(&self, url: &str) -> Result<(Vec<u8>, Option<String>), Failure> {
        let mut pauses = Pauses::new(PAGE_ATTEMPTS);
        loop {
            let page = self.get(url, None).and_then(|(mut response, url)| {
                let next = header(&response, "link").split(',').find(|link| link.contains("rel=\"next\""));
                let next = next.and_then(|link| joined(&url, link.split(['<', '>']).nth(1)?));
                Ok((response.body_mut().with_config().limit(MAX_PAGE_BYTES).read_to_vec().map_err(cut)?, next))
            });
            match page {
                Ok(page) => return Ok(page),
                Err(failure) => pauses.after(failure)?,
            }
        }
    }

    /// Fills `bytes` from `offset` of a file, and calls `progress` with each count that arrives.
    pub fn read_at(
        &self,
        file: &Address,
        offset: u64,
        bytes: &mut [u8],
        progress: impl Fn(u64),
    ) -> Result<(), Failure> {
        let redirected = || file.redirected.lock().unwrap_or_else(PoisonError::into_inner);
        let (mut done, mut pauses) = (0, Pauses::new(RANGE_ATTEMPTS));
        while done < bytes.len() {
            let (known, before) = (redirected().clone(), done);
            let range = offset + done as u64..offset + bytes.len() as u64;
            let outcome = self.get(known.as_ref().unwrap_or(&file.url), Some(&range)).and_then(|(response, url)| {
                if !header(&response, "content-range").starts_with(&format!("bytes {}-", range.start)) {
                    return Err(Failure::Refused(format!("{} does not serve ranges of a file", host(&url))));
                }
                *redirected() = (url != file.url).then_some(url);
                let mut body = response.into_body().into_reader();
                while done < bytes.len() {
                    match body.read(&mut bytes[done..]).map_err(cut)? {
                        0 => return Err(cut("the answer ended early")),
                        count => {
                            done += count;
                            progress(count as u64);
                        }
                    }
                }
                // Reaching the end frees the connection for the next range.
                let _ = body.read(&mut [0]);
                Ok(())
            });
            match outcome {
                Ok(()) => {}
                Err(_) if done > before => pauses = Pauses::new(RANGE_ATTEMPTS),
                // Such an address expires.
                Err(Failure::Refused(_)) if known.is_some() => {
                    *redirected() = None;
                    pauses.after(cut("the file's address keeps expiring"))?;
                }
                Err(failure) => pauses.after(failure)?,
            }
        }
        Ok(())
    }

    /// A successful answer, and the address that gave it. Redirects are followed here, so that each is asked with the
    /// token only if it is the Hub's own.
    fn get(&self, url: &str, range: Option<&Range<u64>>) -> Result<(Response<Body>, String), Failure> {
        let offline = variable("HF_HUB_OFFLINE").unwrap_or_default().to_lowercase();
        if ["1", "on", "yes", "true"].contains(&offline.as_str()) {
            return Err(Failure::Unreachable("HF_HUB_OFFLINE forbids asking the Hub".into(), Some(Duration::MAX)));
        }
        let hub = origin(&self.endpoint)
            .ok_or_else(|| Failure::Refused(format!("HF_ENDPOINT must be an address such as {DEFAULT_ENDPOINT}")))?;
        let mut url = url.to_owned();
        for _ in 0..MAX_REDIRECTS {
            let mut request = self.agent.get(&url).header("accept-encoding", "identity");
            if let Some(token) = self.token.as_ref().filter(|_| origin(&url).as_ref() == Some(&hub)) {
                request = request.header("authorization", format!("Bearer {token}"));
            }
            if let Some(range) = range {
                request = request.header("range", format!("bytes={}-{}", range.start, range.end - 1));
            }
            let response = request
                .call()
                .map_err(|error| Failure::Unreachable(format!("{} cannot be reached: {error}", host(&url)), None))?;
            match response.status().as_u16() {
                200..300 => return Ok((response, url)),
                300..400 => {
                    let refusal = || Failure::Refused(format!("{} redirects to no web address", host(&url)));
                    url = joined(&url, header(&response, "location")).ok_or_else(refusal)?;
                }
                _ => return Err(refusal(&response, &url)),
            }
        }
        Err(Failure::Refused(format!("{} redirects more than {MAX_REDIRECTS} times", host(&url))))
    }
}

pub const GATED: &str = "the repository is gated: ask for access on its web page, and put your token in HF_TOKEN";

fn refusal(response: &Response<Body>, url: &str) -> Failure {
    let answer = format!("{} answers {}", host(url), response.status());
    match (response.status().as_u16(), header(response, "x-error-code")) {
        (_, "GatedRepo") => Failure::Refused(GATED.into()),
        (_, "RepoNotFound") | (401 | 404, _) => Failure::Refused(format!(
            "there is no such file here, and {answer}; check the name, and for a private repository HF_TOKEN"
        )),
        (429, _) => {
            let reset = header(response, "ratelimit").split(';').find_map(|field| field.trim().strip_prefix("t="));
            let seconds = reset.unwrap_or(header(response, "retry-after")).parse().ok();
            let pause = seconds.map(|seconds| Duration::from_secs(seconds).min(LONGEST_PAUSE));
            Failure::Unreachable(format!("{answer}; a token in HF_TOKEN raises the limit"), pause)
        }
        (408 | 500.., _) => Failure::Unreachable(answer, None),
        _ => Failure::Refused(answer),
    }
}

fn cut(cause: impl std::fmt::Display) -> Failure {
    Failure::Unreachable(format!("the connection was cut: {cause}"), None)
}

/// Each twice as long as the last.
struct Pauses {
    left: u32,
    next: Duration,
}

impl Pauses {
    fn new(attempts: u32) -> Self {
        Self { left: attempts - 1, next: FIRST_PAUSE }
    }

    /// Waits if another attempt is worth making.
    fn after(&mut self, failure: Failure) -> Result<(), Failure> {
        let pause = match failure {
            Failure::Unreachable(_, asked) if self.left > 0 => asked.unwrap_or_default().max(self.next),
            _ => return Err(failure),
        };
        if pause > LONGEST_PAUSE {
            return Err(failure);
        }
        if pause > Duration::from_secs(5) {
            log(&format!("Waiting {} s, since {failure}", pause.as_secs()));
        }
        std::thread::sleep(pause);
        (self.left, self.next) = (self.left - 1, 2 * self.next);
        Ok(())
    }
}

fn header<'a>(response: &'a Response<Body>, name: &str) -> &'a str {
    response.headers().get(name).and_then(|value| value.to_str().ok()).unwrap_or_default()
}

/// The scheme, host and port.
fn origin(url: &str) -> Option<String> {
    let uri: Uri = url.parse().ok()?;
    let scheme = uri.scheme_str().filter(|scheme| ["http", "https"].contains(scheme))?;
    Some(format!("{scheme}://{}", uri.authority()?).to_lowercase())
}

/// For messages, which must not show the signature in an address.
fn host(url: &str) -> String {
    url.parse::<Uri>().ok().and_then(|uri| uri.host().map(String::from)).unwrap_or_default()
}

fn joined(base: &str, target: &str) -> Option<String> {
    let url = if target.starts_with('/') { origin(base)? + target } else { target.to_owned() };
    origin(&url).map(|_| url)
}
