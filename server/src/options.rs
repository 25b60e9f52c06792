use clap::Args;
use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::time::Duration;
use strata_generate::Error;
use tokio::net::TcpSocket;

/// Small, so that a client that has stopped reading is noticed after hundreds of tokens and not tens of thousands.
const SEND_BUFFER_BYTES: u32 = 64 << 10;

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
    /// Requests that may wait behind the running one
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
}

fn seconds(text: &str) -> Result<Duration, String> {
    let seconds = text.parse().ok().filter(|seconds| (0.01..=86_400.0).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or_else(|| "give a number of seconds from 0.01 to 86400".into())
}

/// A port that is ours, but refuses connections until the model is ready.
pub struct Listener {
    pub(crate) socket: TcpSocket,
    pub(crate) address: SocketAddr,
    pub(crate) options: Options,
}

impl Options {
    /// Comes before the weights are loaded, so that a mistake here costs no waiting.
    pub fn bind(&self) -> Result<Listener, Error> {
        let Self { host, port, .. } = self;
        let failure =
            |error| Error::Usage(format!("cannot listen on {host}:{port}: {error}; try another --host or --port"));
        let addresses = (host.trim_matches(['[', ']']), *port).to_socket_addrs().map_err(failure)?;
        let address =
            addresses.min_by_key(SocketAddr::is_ipv6).ok_or_else(|| failure(io::ErrorKind::NotFound.into()))?;
        if self.api_key.as_ref().is_some_and(|key| key.trim().is_empty()) {
            return Err(Error::Usage(
                "the API key is empty; give one, or leave out --api-key and STRATA_API_KEY".into(),
            ));
        }
        if !address.ip().is_loopback() && self.api_key.is_none() && !self.no_api_key {
            return Err(Error::Usage(format!(
                "other machines can reach {host}; set a key with --api-key or STRATA_API_KEY, or pass --no-api-key"
            )));
        }
        let socket = open(address).map_err(failure)?;
        Ok(Listener { address: socket.local_addr().map_err(failure)?, socket, options: self.clone() })
    }
}

fn open(address: SocketAddr) -> io::Result<TcpSocket> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    // On Windows the option would let another program take over the port.
    socket.set_reuseaddr(cfg!(unix))?;
    socket.set_send_buffer_size(SEND_BUFFER_BYTES)?;
    socket.bind(address)?;
    Ok(socket)
}
