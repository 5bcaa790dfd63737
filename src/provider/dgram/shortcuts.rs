//! Connected sockets for the few destinations that get most sends. The kernel keeps a connected
//! socket's route, where the endpoint's own socket has it looked up for every send.

use std::os::fd::RawFd;

use libfabric_sys::{SocketName, fi_addr_t};

use super::socket::Socket;

/// The most sockets. Destinations whose indices are equal modulo this compete for one.
const SLOTS: usize = 8;
/// A destination gets a socket once it leads its rivals by this many sends. That repays the opening,
/// and keeps changes of socket rare, as each may reorder packets.
pub const LEAD_TO_OPEN: u32 = 256;
const LARGEST_LEAD: u32 = 4 * LEAD_TO_OPEN;

#[derive(Default)]
struct Slot {
    leader: Option<SocketName>,
    lead: u32,
    has_tried: bool,
    socket: Option<Socket>,
}

#[derive(Default)]
pub struct Shortcuts([Slot; SLOTS]);

impl Shortcuts {
    #[inline]
    pub fn find(&self, route: fi_addr_t, to: &SocketName) -> Option<RawFd> {
        let slot = &self.0[route as usize % SLOTS];
        slot.socket.as_ref().filter(|_| slot.leader.as_ref() == Some(to)).map(Socket::fd)
    }

    /// Counts a send that `own`, or its shortcut, has made.
    #[inline]
    pub fn note_send(&mut self, route: fi_addr_t, to: &SocketName, own: &Socket) {
        let slot = &mut self.0[route as usize % SLOTS];
        if slot.leader.as_ref() != Some(to) {
            match slot.lead.checked_sub(1) {
                Some(lead) => slot.lead = lead,
                None => *slot = Slot { leader: Some(*to), lead: 1, ..Slot::default() },
            }
        } else if slot.lead < LARGEST_LEAD {
            slot.lead += 1;
            if slot.lead == LEAD_TO_OPEN && !std::mem::replace(&mut slot.has_tried, true) {
                slot.socket = open(to, own);
            }
        }
    }
}

#[cold]
fn open(to: &SocketName, own: &Socket) -> Option<Socket> {
    let to = to.address();
    own.twin(to).inspect_err(|error| log::debug!("no connected socket for {to}: {error}")).ok()
}
