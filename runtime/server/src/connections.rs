//! Accepts connections, holds them to their limits, and closes them when the server ends.

use crate::error::{ApiError, Family};
use crate::{Server, routes};
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use std::io;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, ReadBuf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Semaphore, watch};
use tokio::time::{Sleep, sleep, timeout};

/// With as many again being turned away, this stays within the usual limit of 1,024 open files.
const MAX_CONNECTIONS: u32 = 256;
const MAX_HEADER_BYTES: usize = 64 << 10;
/// Closing with unread input would reset the connection, and the client might never see why it was refused.
const LINGER: Duration = Duration::from_secs(1);
/// For the last replies to be written, once the engine has stopped.
const FAREWELL: Duration = Duration::from_secs(3);

pub(crate) async fn accept(listener: TcpListener, server: Arc<Server>, mut finish: watch::Receiver<bool>) {
    let service = TowerToHyperService::new(routes::router(server.clone()));
    let patience = server.options.client_timeout;
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(patience).max_header_size(MAX_HEADER_BYTES);
    // By default each connection may buffer 400 KB, which for all of them is more than the plan has.
    http.max_buf_size(MAX_HEADER_BYTES + (8 << 10));
    let [served, refused] = [(); 2].map(|()| Arc::new(Semaphore::new(MAX_CONNECTIONS as usize)));
    loop {
        let accepted = tokio::select! {
            accepted = listener.accept() => accepted,
            _ = finish.changed() => break,
        };
        let Ok((stream, _)) = accepted else {
            sleep(Duration::from_millis(50)).await;
            continue;
        };
        let _ = stream.set_nodelay(true);
        let client = Client { stream, patience, stalled: None, lingering: None };
        if let Ok(place) = served.clone().try_acquire_owned() {
            let (connection, mut finish) =
                (http.serve_connection(TokioIo::new(client), service.clone()), finish.clone());
            tokio::spawn(async move {
                let mut connection = pin!(connection);
                tokio::select! {
                    _ = connection.as_mut() => {}
                    _ = finish.changed() => {
                        connection.as_mut().graceful_shutdown();
                        let _ = connection.await;
                    }
                }
                drop(place);
            });
        } else if let Ok(place) = refused.clone().try_acquire_owned() {
            tokio::spawn(async move { drop((turn_away(client).await, place)) });
        }
    }
    drop(listener);
    let _ = timeout(FAREWELL, served.acquire_many(MAX_CONNECTIONS)).await;
}

async fn turn_away(mut client: Client) -> io::Result<()> {
    let body = ApiError::Unavailable("there are too many connections").body(Family::OpenAi).to_string();
    let head =
        "HTTP/1.1 503 Service Unavailable\r\nretry-after: 2\r\nconnection: close\r\ncontent-type: application/json";
    client.write_all(format!("{head}\r\ncontent-length: {}\r\n\r\n{body}", body.len()).as_bytes()).await?;
    client.shutdown().await
}

/// A socket that fails when its peer has stopped reading, which ends the request like any disconnect.
struct Client {
    stream: TcpStream,
    patience: Duration,
    stalled: Option<Pin<Box<Sleep>>>,
    lingering: Option<Pin<Box<Sleep>>>,
}

impl AsyncRead for Client {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(context, buffer)
    }
}

impl AsyncWrite for Client {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        if let written @ Poll::Ready(_) = Pin::new(&mut self.stream).poll_write(context, bytes) {
            self.stalled = None;
            return written;
        }
        let patience = self.patience;
        ready!(self.stalled.get_or_insert_with(|| Box::pin(sleep(patience))).as_mut().poll(context));
        Poll::Ready(Err(io::ErrorKind::TimedOut.into()))
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        let Self { stream, lingering, .. } = &mut *self;
        if lingering.is_none() {
            ready!(Pin::new(&mut *stream).poll_shutdown(context))?;
        }
        let deadline = lingering.get_or_insert_with(|| Box::pin(sleep(LINGER)));
        let mut discarded = [0; 16 << 10];
        while deadline.as_mut().poll(context).is_pending() {
            let mut buffer = ReadBuf::new(&mut discarded);
            ready!(Pin::new(&mut *stream).poll_read(context, &mut buffer))?;
            if buffer.filled().is_empty() {
                break;
            }
        }
        Poll::Ready(Ok(()))
    }
}
