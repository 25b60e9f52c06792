//! The server's command-line options.

use clap::Args;
use std::time::Duration;

#[derive(Args, Clone, Debug)]
#[command(next_help_heading = "Server")]
#[group(id = "server")]
pub struct Options {
    /// The address to listen on; any but loopback needs --api-key or --no-api-key
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1")]
    pub(crate) host: String,
    /// 0 takes any free port
    #[arg(long, default_value_t = 8080)]
    pub(crate) port: u16,
    /// The key that clients must send
    #[arg(long, value_name = "KEY", env = "STRATA_API_KEY", hide_env_values = true)]
    pub(crate) api_key: Option<String>,
    /// Let anyone who can reach the address use the server
    #[arg(long)]
    pub(crate) no_api_key: bool,
    /// Another name under which clients reach the server; may be repeated
    #[arg(long, value_name = "NAME")]
    pub(crate) allow_host: Vec<String>,
    /// A web origin whose pages may call the server, as in http://localhost:3000; may be repeated
    #[arg(long, value_name = "ORIGIN")]
    pub(crate) allow_origin: Vec<String>,
    /// Requests that may be open beyond the plan's sequences
    #[arg(long, value_name = "N", default_value_t = 64)]
    pub(crate) queue: u16,
    /// The longest silence in a stream
    #[arg(long, value_name = "SECONDS", default_value = "5", value_parser = seconds)]
    pub(crate) heartbeat: Duration,
    /// How long a client may take over its headers, or pause in sending or reading a body
    #[arg(long, value_name = "SECONDS", default_value = "10", value_parser = seconds)]
    pub(crate) client_timeout: Duration,
    /// How long open requests may go on after SIGTERM or Ctrl-C
    #[arg(long, value_name = "SECONDS", default_value = "25", value_parser = seconds)]
    pub(crate) drain: Duration,
    /// Give back the model's memory after this long without a request; the next one loads it again
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    pub(crate) idle_unload: Option<Duration>,
}

fn seconds(text: &str) -> Result<Duration, String> {
    let seconds = text.parse().ok().filter(|seconds| (0.01..=86_400.0).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or_else(|| "give a number of seconds from 0.01 to 86400".into())
}
