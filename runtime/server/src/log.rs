//! Lines for standard error. A thread of their own writes them, so that a full pipe cannot stall the engine.
//! They hold counts and causes, never a prompt's or an answer's text.

use std::io;
use std::sync::mpsc::{Sender, SyncSender, channel, sync_channel};
use std::time::Duration;

enum Entry {
    Line(String),
    Flush(Sender<()>),
}

pub(crate) struct Log(SyncSender<Entry>);

impl Log {
    pub fn start() -> io::Result<Self> {
        let (sender, entries) = sync_channel(1024);
        std::thread::Builder::new().name("log".into()).spawn(move || {
            for entry in entries {
                match entry {
                    Entry::Line(line) => strata_command::console::log(&line),
                    Entry::Flush(done) => drop(done),
                }
            }
        })?;
        Ok(Self(sender))
    }

    pub fn line(&self, line: String) {
        let _ = self.0.try_send(Entry::Line(line));
    }

    pub fn flush(&self) {
        let (done, wait) = channel();
        let _ = self.0.try_send(Entry::Flush(done));
        let _ = wait.recv_timeout(Duration::from_secs(1));
    }
}
