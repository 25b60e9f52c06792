//! Stops the server when it is asked to.

use crate::Server;
use crate::queue::STOPPING;
use std::io;
use std::sync::Arc;
use tokio::sync::mpsc::unbounded_channel;
use tokio::time::timeout;

/// The handlers are in place when this returns. The first signal closes the queue; a second, or time, empties it.
pub(crate) fn drain_on_signal(server: Arc<Server>) -> io::Result<impl Future<Output = ()>> {
    let (sender, mut signals) = unbounded_channel();
    strata_system::handle_stop_requests(move || _ = sender.send(()))?;
    Ok(async move {
        signals.recv().await;
        server.log.line("stopping once the open requests are answered; signal again to stop now".into());
        server.queue.close();
        let _ = timeout(server.options.drain, signals.recv()).await;
        server.queue.abort(STOPPING);
    })
}
