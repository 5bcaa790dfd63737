//! Further source ports for an endpoint's sends. Linux ties a port to a socket, so each takes one.

use std::io;
use std::ops::RangeInclusive;
use std::os::fd::RawFd;

use super::socket::Socket;

#[derive(Default)]
enum Source {
    #[default]
    Unopened,
    Open(Socket),
    /// Its sends leave from the endpoint's own port, which only costs a choice of link.
    Refused,
}

pub struct SourcePorts {
    /// From the second on.
    sources: Vec<Source>,
    pub range: RangeInclusive<u16>,
}

impl Default for SourcePorts {
    fn default() -> Self {
        SourcePorts { sources: Vec::new(), range: 0..=0 }
    }
}

impl SourcePorts {
    /// `None` if the endpoint's own port is to be used.
    #[inline]
    pub fn find(&self, index: u8) -> Option<RawFd> {
        match self.sources.get(usize::from(index).checked_sub(1)?)? {
            Source::Open(socket) => Some(socket.fd()),
            _ => None,
        }
    }

    /// Opens that port, unless it has been tried.
    #[inline]
    pub fn prepare(&mut self, index: u8, own: &Socket) {
        let Some(slot) = usize::from(index).checked_sub(1) else { return };
        if matches!(self.sources.get(slot), None | Some(Source::Unopened)) {
            self.sources.resize_with(self.sources.len().max(slot + 1), Source::default);
            self.sources[slot] = self.open(own);
        }
    }

    /// From the end of the range, because processes that start take their own ports from its beginning.
    #[cold]
    fn open(&self, own: &Socket) -> Source {
        let is_taken = |opened: &io::Result<Socket>| {
            opened.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::AddrInUse)
        };
        let opened =
            self.range.clone().rev().map(|port| own.sibling_on(port)).find(|opened| !is_taken(opened));
        match opened.unwrap_or_else(|| Err(io::Error::other("every port that it may use is taken"))) {
            Ok(socket) => Source::Open(socket),
            Err(error) => {
                log::info!("no further source port on {}: {error}", own.name.address().ip());
                Source::Refused
            }
        }
    }
}
