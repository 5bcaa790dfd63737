//! Further source ports for an endpoint's sends. Linux ties a port to a socket, so each takes one.

use std::io;
use std::ops::RangeInclusive;
use std::os::fd::RawFd;

use super::socket::Socket;

#[derive(Default)]
struct Source {
    /// Without one its sends leave from the endpoint's own port, which only costs a choice of link.
    socket: Option<Socket>,
    /// The port that it had last. That took a route which its user knows, so it is asked for again.
    port: Option<u16>,
    /// Since the last sweep.
    was_used: bool,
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
        self.sources.get(usize::from(index).checked_sub(1)?)?.socket.as_ref().map(Socket::fd)
    }

    /// Opens that port, unless it has been tried since the last sweep.
    #[inline]
    pub fn prepare(&mut self, index: u8, own: &Socket) {
        let Some(slot) = usize::from(index).checked_sub(1) else { return };
        self.sources.resize_with(self.sources.len().max(slot + 1), Source::default);
        let source = &mut self.sources[slot];
        if !std::mem::replace(&mut source.was_used, true) && source.socket.is_none() {
            source.open(self.range.clone(), own);
        }
    }

    /// Closes those that have not been used since the last call. Returns whether the next call may have work.
    pub fn sweep(&mut self) -> bool {
        let mut has_any = false;
        for source in &mut self.sources {
            let was_used = std::mem::take(&mut source.was_used);
            source.socket.take_if(|_| !was_used);
            has_any |= was_used;
        }
        has_any
    }
}

impl Source {
    /// From the end of the range, because processes that start take their own ports from its beginning.
    #[cold]
    fn open(&mut self, range: RangeInclusive<u16>, own: &Socket) {
        let is_taken = |opened: &io::Result<Socket>| {
            opened.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::AddrInUse)
        };
        let ports = self.port.into_iter().chain(range.rev());
        let opened = ports.map(|port| own.sibling_on(port)).find(|opened| !is_taken(opened));
        match opened.unwrap_or_else(|| Err(io::Error::other("every port that it may use is taken"))) {
            Ok(socket) => (self.port, self.socket) = (Some(socket.name.address().port()), Some(socket)),
            Err(error) => log::info!("no further source port on {}: {error}", own.name.address().ip()),
        }
    }
}
