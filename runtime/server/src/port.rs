//! The port, which is taken before the weights are loaded and opened after.

use crate::Options;
use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use strata_command::{Error, Result};
use tokio::net::{TcpListener, TcpSocket};

const BACKLOG: u32 = 1024;
/// Small, so that a client that has stopped reading is noticed after hundreds of tokens and not tens of thousands.
const SEND_BUFFER_BYTES: u32 = 64 << 10;

/// It refuses connections until the model is ready.
pub struct Port {
    socket: TcpSocket,
    pub(crate) address: SocketAddr,
    pub(crate) options: Options,
}

impl Port {
    /// It can still fail, if another server took the same port while both were loading.
    pub(crate) fn listen(self) -> Result<TcpListener> {
        self.socket.listen(BACKLOG).map_err(|error| self.options.cannot_listen(error))
    }
}

impl Options {
    fn cannot_listen(&self, error: io::Error) -> Error {
        let Self { host, port, .. } = self;
        Error::Usage(format!("cannot listen on {host}:{port}: {error}; try another --host or --port"))
    }

    /// Comes before the weights are loaded, so that a mistake here costs no waiting.
    pub fn bind(&self) -> Result<Port> {
        let Self { host, port, .. } = self;
        let failure = |error| self.cannot_listen(error);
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
        Ok(Port { address: socket.local_addr().map_err(failure)?, socket, options: self.clone() })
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
