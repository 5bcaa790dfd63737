//! The `FI_EP_DGRAM` endpoint: one UDP socket, with the kernel's batching and offloads.

mod connected;
mod info;
mod ops;
mod receive;
mod send;
mod socket;
mod sources;
#[cfg(test)]
mod tests;

use std::cell::RefCell;
use std::ffi::c_void;
use std::ops::Deref;
use std::os::fd::RawFd;
use std::sync::Arc;

use libc::iovec;
use libfabric_sys::*;

use self::receive::Receiver;
use self::send::{Post, Sender};
use self::socket::Socket;
use crate::ofi::cq::{Cq, ProgressSource};
use crate::ofi::domain::{Domain, EndpointType};
use crate::ofi::endpoint::{AnyEndpoint, Bindings};
use crate::ofi::extension::{RUN_BYTES, RUN_DATAGRAMS};
use crate::ofi::hints::{RECEIVE_FLAGS, SEND_FLAGS};
use crate::ofi::object::{Errno, Object, ObjectState, Result, require};
use crate::ofi::provider::{EndpointTypes, entry};

const IOV_LIMIT: usize = 4;
/// What fits in the largest IPv4 packet.
const LARGEST_DATAGRAM: usize = 65507;

pub const ENDPOINT_TYPE: EndpointType = EndpointType {
    ep_type: FI_EP_DGRAM,
    list: info::list,
    open,
    name_format: None,
    mr_ops: None,
    query_atomic: None,
    has_counters: false,
    has_thread: false,
};

/// Our provider with this endpoint type alone, for use without libfabric.so.
pub const PROVIDER: &fi_provider = &entry::<DgramOnly>();

struct DgramOnly;

impl EndpointTypes for DgramOnly {
    const ALL: &[&EndpointType] = &[&ENDPOINT_TYPE];
}

/// `fi_endpoint`. The socket is bound here, so a port that is taken fails this call.
///
/// # Safety
/// The pointers of `info` are null or valid.
unsafe fn open(domain: Arc<Object<Domain>>, info: &fi_info, context: *mut c_void) -> Result<*mut fid_ep> {
    // SAFETY: the caller's promise.
    let (source, ep, bindings) =
        unsafe { (SocketName::read(info.src_addr), info.ep_attr.as_ref(), Bindings::new(domain, info)) };
    let socket = Socket::bind(source.ok_or(Errno::INVALID)?.address())?;
    let max_datagram = ep.ok_or(Errno::INVALID)?.max_msg_size.min(LARGEST_DATAGRAM);
    let endpoint = DgramEndpoint {
        bindings,
        max_datagram,
        sender: RefCell::new(Sender::new(&socket)),
        receiver: RefCell::new(Receiver::new(max_datagram)),
        socket,
    };
    Ok(Object::publish(ops::header(context), endpoint))
}

struct DgramEndpoint {
    bindings: Bindings,
    socket: Socket,
    max_datagram: usize,
    sender: RefCell<Sender>,
    receiver: RefCell<Receiver>,
}

impl ObjectState for DgramEndpoint {
    type Header = fid_ep;
    const CLASS: u32 = FI_CLASS_EP;
}

impl Deref for DgramEndpoint {
    type Target = Bindings;

    #[inline]
    fn deref(&self) -> &Bindings {
        &self.bindings
    }
}

impl AnyEndpoint for DgramEndpoint {
    fn name(&self) -> &[u8] {
        self.socket.name.as_bytes()
    }

    fn on_enabled(&self) {
        self.receiver.borrow_mut().enable(&self.socket);
    }

    fn cancel(&self, context: *mut c_void) -> Result {
        self.receiver.borrow_mut().cancel(context, &mut self.receive.cq()?.completions());
        Ok(())
    }

    fn min_multi_recv(&self) -> usize {
        self.receiver.borrow().min_multi_recv()
    }

    fn set_min_multi_recv(&self, bytes: usize) -> Result {
        self.receiver.borrow_mut().set_min_multi_recv(bytes)
    }
}

/// What the extension's flags say of a send.
#[derive(Clone, Copy)]
struct RunOptions {
    segment: usize,
    is_ect: bool,
    source_port: u8,
}

impl DgramEndpoint {
    /// With `run`, `parts` are a run of datagrams. `flags` are final: the endpoint's own
    /// have been added.
    ///
    /// # Safety
    /// The memory of `parts` stays readable as fi_msg(3) asks.
    #[inline(always)]
    unsafe fn send(
        &self,
        parts: &[iovec],
        run: Option<RunOptions>,
        route: fi_addr_t,
        context: *mut c_void,
        flags: u64,
    ) -> Result {
        let av = self.av()?;
        let cq = self.transmit.cq()?;
        let mut sender = self.sender.borrow_mut();
        let is_last = flags & (FI_MORE | FI_INJECT) != FI_MORE;
        let segment = run.map(|run| run.segment);
        let queued = self.admit(&mut sender, cq, parts, segment, flags).and_then(|bytes| {
            let (segment, report) = (segment.unwrap_or(bytes).min(bytes), flags & FI_COMPLETION != 0);
            let (to, may_join) = (av.name(route)?, run.is_none());
            let clears_ect = run.is_some_and(|run| !run.is_ect) && self.socket.is_ect();
            let source_port = run.map_or(0, |run| run.source_port);
            let post =
                Post { route, to, parts, bytes, segment, may_join, clears_ect, source_port, context, report };
            // SAFETY: the send completes here or in a flush, and an injected one is flushed below.
            unsafe { sender.queue(&post, &self.socket) };
            Ok(())
        });
        // After an error the post that FI_MORE announced may never come.
        if (queued.is_err() || is_last) && !sender.is_idle() {
            sender.flush(&self.socket, &mut cq.completions());
        }
        queued
    }

    /// Checks a send, makes room for it in the batch, and returns its length.
    #[inline(always)]
    fn admit(
        &self,
        sender: &mut Sender,
        cq: &Cq,
        parts: &[iovec],
        segment: Option<usize>,
        flags: u64,
    ) -> Result<usize> {
        require(flags & !(SEND_FLAGS | FI_MORE) == 0, Errno::BAD_FLAGS)?;
        let len = match parts {
            [whole] => whole.iov_len,
            _ if segment.is_some() || parts.len() > IOV_LIMIT => return Err(Errno::INVALID),
            _ => parts.iter().fold(0, |len, part| part.iov_len.saturating_add(len)),
        };
        let fits = segment.map_or(len <= self.max_datagram, |segment| {
            segment <= self.max_datagram && len <= RUN_BYTES.clamp(segment, segment * RUN_DATAGRAMS)
        });
        require(fits, Errno(FI_EMSGSIZE))?;
        if !sender.has_room() {
            sender.flush(&self.socket, &mut cq.completions());
        }
        require(sender.has_room() && (flags & FI_COMPLETION == 0 || !cq.is_full()), Errno::AGAIN)?;
        Ok(len)
    }

    /// # Safety
    /// The memory of `parts` stays writable as fi_msg(3) asks.
    #[inline]
    unsafe fn post_receive(&self, parts: &[iovec], context: *mut c_void, flags: u64) -> Result {
        require(self.is_enabled(), Errno::BAD_STATE)?;
        require(flags & !(RECEIVE_FLAGS | FI_MORE) == 0, Errno::BAD_FLAGS)?;
        self.receive.cq()?;
        // SAFETY: the caller's promise.
        unsafe { self.receiver.borrow_mut().post(parts, context, flags) }
    }
}

impl ProgressSource for DgramEndpoint {
    fn progress(&self, directions: u64) {
        // Either queue drives the sends: an application that injects may never read the other.
        if self.needs_polling()
            && let Ok(cq) = self.transmit.cq()
        {
            self.sender.borrow_mut().flush(&self.socket, &mut cq.completions());
        }
        if directions & FI_RECV != 0
            && let Ok(cq) = self.receive.cq()
        {
            self.receiver.borrow_mut().poll(&self.socket, cq);
        }
    }

    fn links(&self, directions: u64, links: &mut Vec<RawFd>) {
        links.extend((directions & FI_RECV != 0).then(|| self.socket.fd()));
    }

    fn needs_polling(&self) -> bool {
        !self.sender.borrow().is_idle()
    }
}

impl Drop for DgramEndpoint {
    fn drop(&mut self) {
        self.detach(self);
    }
}
