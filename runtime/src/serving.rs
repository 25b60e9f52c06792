//! The server's model, which `--idle-unload` gives back and loads again.

use crate::Result;
use crate::executor::Executor;
use crate::session::Session;
use crate::start::Start;
use std::time::Instant;
use strata_command::staged;
use strata_generate::Model;
use strata_server::Loader;

pub struct Served<'a> {
    pub start: Start<'a>,
    pub session: Option<Session>,
}

impl Served<'_> {
    /// As at the start, with every check. The expert cache is filled from the profile that was saved last, if any.
    fn load(&self) -> Result<Session> {
        let mut options = self.start.options.clone();
        let saved = options.experts.save_routing.clone().filter(|path| !staged::is_stream(path) && path.exists());
        options.experts.routing = saved.or(options.experts.routing);
        Start { plan: self.start.plan.clone(), options: &options, started: Instant::now(), ..self.start }.session()
    }

    /// # Safety
    /// Nothing that came from the driver may be used afterwards.
    unsafe fn release_gpus(&self) -> Result<()> {
        if self.start.plan.target.devices.is_empty() {
            return Ok(());
        }
        // SAFETY: as the caller promises.
        Ok(unsafe { (self.start.open_driver)()?.release_contexts() }?)
    }
}

impl Loader for Served<'_> {
    fn model(&mut self) -> Result<&mut dyn Model> {
        let session = self.session.take().map_or_else(|| self.load(), Ok);
        // Any other failure ends the process, and may have left a kernel running that a release would wait for.
        if let Err(crate::Error::Unfit(_)) = session {
            // SAFETY: all that the attempt made has been dropped.
            unsafe { self.release_gpus() }?;
        }
        Ok(self.session.insert(session?))
    }

    fn unload(&mut self) -> Result<()> {
        let Some(mut session) = self.session.take() else { return Ok(()) };
        session.settle()?;
        let Executor { mut offload, gpus, memory, .. } = session.executor;
        offload.save_routing()?;
        drop(offload);
        gpus.finish()?;
        // It unpins its pages, and so needs the driver.
        drop(memory);
        // SAFETY: the threads that copy experts have ended, the GPUs are idle, and what is left is only dropped.
        unsafe { self.release_gpus() }
    }
}
