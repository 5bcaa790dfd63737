//! What the endpoint runs on: a Linux process, or one in the simulator.

use std::ops::Deref;

use super::{Token, mpi};
use crate::engine::{Engine, Error, Threads, Upcall};
use crate::protocol::Peer;
use crate::system::{Linux, Runtime, Span};

/// An engine whose background thread runs.
pub trait Host: Deref<Target = Engine<Self::Platform>> + 'static {
    type Platform: Threads<Memory = Span, Token = Token>;

    /// As [`Engine::add_peer`].
    fn add_peer(&self, address: &[u8]) -> Result<Peer, Error>;

    /// Stops the thread, and then closes the engine.
    fn close(&mut self, upcall: impl FnMut(Upcall<'_, Token>)) -> Result<(), Error>;

    /// Ends the process, so that its launcher ends the job.
    fn fail_job() -> !;
}

pub type OnLinux = Runtime<Token>;

impl Host for OnLinux {
    type Platform = Linux<Token>;

    fn add_peer(&self, address: &[u8]) -> Result<Peer, Error> {
        Runtime::add_peer(self, address)
    }

    fn close(&mut self, upcall: impl FnMut(Upcall<'_, Token>)) -> Result<(), Error> {
        self.close_in_place(upcall)
    }

    fn fail_job() -> ! {
        mpi::fail_job()
    }
}
