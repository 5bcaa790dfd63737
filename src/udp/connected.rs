//! Connected sockets for an endpoint with few destinations. The kernel keeps a connected socket's
//! route, where the endpoint's own socket has it looked up for every send.

use std::os::fd::RawFd;

use libfabric_sys::{SocketName, fi_addr_t};

use super::socket::Socket;

/// An endpoint that sends to a later entry of its address vector goes back to one socket for good.
const MOST_DESTINATIONS: usize = 8;
/// By then a socket is likely to repay its opening.
const SENDS_BEFORE_OPENING: u64 = 256;

#[derive(Default)]
struct Destination {
    name: Option<SocketName>,
    sends: u64,
    sends_at_sweep: u64,
    socket: Option<Socket>,
}

pub struct ConnectedSockets(Vec<Destination>);

impl Default for ConnectedSockets {
    fn default() -> Self {
        ConnectedSockets((0..MOST_DESTINATIONS).map(|_| Destination::default()).collect())
    }
}

impl ConnectedSockets {
    #[inline]
    pub fn find(&self, route: fi_addr_t, to: &SocketName) -> Option<RawFd> {
        let destination = self.0.get(route as usize)?;
        destination.socket.as_ref().filter(|_| destination.name.as_ref() == Some(to)).map(Socket::fd)
    }

    /// Counts a send that `own`, or a connected socket in its place, has made.
    #[inline]
    pub fn note_send(&mut self, route: fi_addr_t, to: &SocketName, own: &Socket) {
        let Some(destination) = self.0.get_mut(route as usize) else { return self.0.clear() };
        // An entry of the address vector can be given to another name.
        if destination.name.as_ref() != Some(to) {
            *destination = Destination { name: Some(*to), ..Destination::default() };
        }
        destination.sends += 1;
        if destination.sends == SENDS_BEFORE_OPENING {
            destination.socket = open(to, own);
        }
    }

    /// Closes those that have not been used since the last call. Returns whether the next call may have work.
    pub fn sweep(&mut self) -> bool {
        for destination in &mut self.0 {
            if std::mem::replace(&mut destination.sends_at_sweep, destination.sends) == destination.sends {
                *destination = Destination::default();
            }
        }
        self.0.iter().any(|destination| destination.sends > 0)
    }
}

#[cold]
fn open(to: &SocketName, own: &Socket) -> Option<Socket> {
    let to = to.address();
    own.connected_to(to).inspect_err(|error| log::debug!("no connected socket for {to}: {error}")).ok()
}
