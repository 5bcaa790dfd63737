//! Remote reads and writes, as the engine's gets and puts. Each completes once its target has applied it.

use std::ffi::c_void;

use libc::iovec;
use libfabric_sys::*;

use super::atomic::Results;
use super::buffer::Buffer;
use super::message::WRITTEN;
use super::{Host, INJECT_SIZE, IOV_LIMIT, RdmEndpoint, SEND_FLAGS, Token};
use crate::engine::Urgency;
use crate::ofi::object::{Errno, Result, require};
use crate::protocol::{Memory, Peer, Target};

/// Injected writes and atomics are refused while this many operations are unfinished, which bounds their copies.
pub const MOST_INJECTED: usize = 1024;

/// A read or a write as the application posts it. `flags` are final.
#[derive(Clone, Copy)]
pub struct RmaRequest<'a> {
    /// `FI_READ` or `FI_WRITE`.
    pub kind: u64,
    pub local: &'a [iovec],
    pub peer: fi_addr_t,
    pub remote: &'a [fi_rma_iov],
    pub data: Option<u64>,
    pub context: *mut c_void,
    pub flags: u64,
}

/// A read, a write or an atomic that is not complete.
pub struct Transfer {
    pub peer: Peer,
    entry: fi_cq_tagged_entry,
    is_reported: bool,
    pub pieces_left: usize,
    pub results: Option<Results>,
    /// What to tell the target once it has taken the whole of a write.
    notice: Option<[u64; 2]>,
    error: Option<Errno>,
    /// The bytes of an injected write.
    _copy: Vec<u8>,
}

impl Transfer {
    /// Posting counts as a piece, so that a transfer with no others ends too.
    pub fn new(peer: Peer, kind: u64, context: *mut c_void, flags: u64) -> Transfer {
        Transfer {
            peer,
            entry: fi_cq_tagged_entry { op_context: context, flags: kind, ..Default::default() },
            is_reported: flags & FI_COMPLETION != 0,
            pieces_left: 1,
            results: None,
            notice: None,
            error: None,
            _copy: Vec::new(),
        }
    }
}

impl<H: Host> RdmEndpoint<H> {
    /// # Safety
    /// The request's local memory stays valid as fi_rma(3) asks.
    pub(super) unsafe fn transfer(&self, request: &RmaRequest<'_>) -> Result {
        let &RmaRequest { kind, local, remote, flags, .. } = request;
        let av = self.admit(&self.transmit)?;
        require(flags & !(SEND_FLAGS | FI_MORE | FI_RMA | FI_REMOTE_CQ_DATA | kind) == 0, Errno::BAD_FLAGS)?;
        // SAFETY: the caller's promise. A write's buffer is only ever read.
        let mut buffer = unsafe { Buffer::new(local) }?;
        let remote_len = remote.iter().fold(0, |len, part| part.len.saturating_add(len));
        require(remote.len() <= IOV_LIMIT && remote_len == buffer.len(), Errno::INVALID)?;

        let transfers = &mut *self.transfers.borrow_mut();
        let mut copy = Vec::new();
        if kind == FI_WRITE && flags & FI_INJECT != 0 {
            require(buffer.len() <= INJECT_SIZE, Errno(FI_EMSGSIZE))?;
            require(transfers.len() < MOST_INJECTED, Errno::AGAIN)?;
            copy = buffer.into_vec();
            // SAFETY: the transfer keeps the copy until the engine has finished with it.
            buffer =
                unsafe { Buffer::new(&[iovec { iov_base: copy.as_mut_ptr().cast(), iov_len: copy.len() }]) }?;
        }
        let peer = Peer(av.peer(request.peer)?);
        let notice = request.data.filter(|_| kind == FI_WRITE).map(|data| [data, remote_len as u64]);
        let transfer = Transfer::new(peer, FI_RMA | kind, request.context, flags);
        let slot = transfers.insert(Transfer { notice, _copy: copy, ..transfer });
        let mut error = None;
        for part in remote {
            let mut done = 0;
            while done < part.len {
                let (span, len) = buffer.span(part.len - done);
                let target = Target { peer, key: part.key, offset: part.addr.saturating_add(done as u64) };
                let started = self.with_peer(av, request.peer, || match kind {
                    FI_WRITE => self.engine.put(target, span.view(0..len), Token::Transfer(slot)),
                    _ => self.engine.get(target, span.view(0..len), Token::Transfer(slot)),
                });
                transfers[slot].pieces_left += usize::from(started.is_ok());
                (error, done) = (error.or(started.err()), done + len);
            }
        }
        self.end_part(transfers, slot, error);
        Ok(())
    }

    /// `result` holds an atomic's old value.
    pub(super) fn on_transferred(&self, slot: usize, result: Result<u64>) {
        let transfers = &mut *self.transfers.borrow_mut();
        if let (Ok(value), Transfer { results: Some(results), error: None, .. }) =
            (result, &mut transfers[slot])
        {
            results.push(value);
        }
        self.end_part(transfers, slot, result.err());
    }

    pub(super) fn end_part(&self, transfers: &mut slab::Slab<Transfer>, slot: usize, error: Option<Errno>) {
        let transfer = &mut transfers[slot];
        (transfer.pieces_left, transfer.error) = (transfer.pieces_left - 1, transfer.error.or(error));
        if transfer.pieces_left > 0 {
            return;
        }
        let Transfer { peer, entry, is_reported, notice, error, .. } = transfers.remove(slot);
        let notify = |words: [u64; 2]| {
            self.send_words(peer, WRITTEN, words.map(u64::to_le_bytes).as_flattened(), Urgency::Normal)
        };
        match error.or_else(|| notify(notice?).err().map(Errno::from)) {
            Some(errno) => self.transmit.fail(entry, errno, 0),
            None => self.transmit.succeed(entry, is_reported),
        }
    }

    pub(super) fn on_written(&self, data: u64, len: usize) {
        let flags = FI_RMA | FI_REMOTE_WRITE | FI_REMOTE_CQ_DATA;
        self.receive.report(fi_cq_tagged_entry { flags, len, data, ..Default::default() });
    }
}
