//! Datagrams on their way out: staged back to back, then posted as one batch.

use std::ffi::c_int;
use std::mem::{self, MaybeUninit};
use std::ptr;

use libc::iovec;
use libfabric_sys::*;

use super::Error;
use super::endpoint::{BufferArea, FiEndpoint, Polled, poll};
use crate::link::{Handling, Route, SendErrors};
use crate::ofi::extension::{RUN_BYTES, SAFE_RUN_DATAGRAMS, SEND_NOT_ECT, SEND_RUN, SOURCE_PORT_SHIFT};

/// Staging starts over whenever all sends have completed, so usually only its start is touched.
const STAGING: usize = 320 << 10;
/// Providers that write headers into the prefix expect it aligned.
const PREFIX_ALIGNMENT: usize = 8;

/// What one `fi_sendmsg` takes: a datagram or, where the provider allows, several back to back.
struct Run {
    to: Route,
    /// Prefix first.
    staged: iovec,
    /// The size of each datagram but the last.
    segment: usize,
    /// How many more bytes it can take. None can follow a short datagram.
    spare: usize,
    is_ect: bool,
    source_port: u8,
}

pub struct Outbox {
    ep: *mut fid_ep,
    cq: *mut fid_cq,
    region: BufferArea,
    prefix: usize,
    alignment: usize,
    depth: usize,
    max_datagram: usize,
    /// The provider has the extension: it takes runs, and one completion speaks for a whole batch.
    batches: bool,
    runs: Vec<Run>,
    /// Bytes of staging in use.
    staged: usize,
    /// How many of `runs` have been flushed, and how many of those the provider has taken.
    flushed: usize,
    taken: usize,
    /// Completions still to come.
    awaited: usize,
    errors: SendErrors,
}

impl Outbox {
    /// The outbox must not be used once `endpoint` is dropped.
    pub fn new(endpoint: &mut FiEndpoint, max_datagram: usize) -> Result<Outbox, Error> {
        Ok(Outbox {
            ep: endpoint.ep,
            cq: endpoint.send_cq,
            region: endpoint.region(STAGING, FI_SEND)?,
            prefix: endpoint.send.prefix,
            alignment: if endpoint.send.prefix == 0 { 1 } else { PREFIX_ALIGNMENT },
            depth: endpoint.send.depth,
            max_datagram,
            batches: endpoint.extension.is_some(),
            runs: Vec::with_capacity(endpoint.send.depth),
            staged: 0,
            flushed: 0,
            taken: 0,
            awaited: 0,
            errors: SendErrors::default(),
        })
    }

    /// Whether flushed datagrams have yet to leave, or to be confirmed.
    #[inline]
    pub fn is_busy(&self) -> bool {
        self.flushed > 0
    }

    pub fn is_empty(&self) -> bool {
        self.runs.is_empty()
    }

    #[inline]
    fn is_backed_up(&self) -> bool {
        // Ours completes a send as the kernel takes it; a NIC takes a while even when all is well.
        self.taken < self.flushed || (self.awaited > 0 && (self.batches || self.space() == 0))
    }

    #[inline]
    pub fn room(&mut self) -> usize {
        if self.is_busy() {
            self.progress();
            if self.is_backed_up() {
                return 0;
            }
        }
        self.space()
    }

    #[inline]
    fn space(&self) -> usize {
        let largest = self.footprint(self.max_datagram);
        (self.depth - self.runs.len()).min(((STAGING - self.staged) as u32 / largest as u32) as usize)
    }

    #[inline]
    fn footprint(&self, len: usize) -> usize {
        (self.prefix + len + self.alignment - 1) & !(self.alignment - 1)
    }

    pub fn take_errors(&mut self) -> SendErrors {
        mem::take(&mut self.errors)
    }

    /// Copying beats pointing the kernel at the caller's memory: it takes one hot iovec faster than
    /// two cold ones for each datagram.
    #[inline(always)]
    pub fn post(&mut self, to: Route, handling: Handling, len: usize, fill: impl FnOnce(&mut [u8])) {
        let end = self.staged + self.footprint(len);
        if len > self.max_datagram {
            return self.count_error(libc::EMSGSIZE);
        } else if end > STAGING || self.runs.len() == self.depth {
            return self.count_error(libc::ENOBUFS);
        }
        let start = self.region.bytes.wrapping_add(mem::replace(&mut self.staged, end));
        match self.runs[self.flushed..].last_mut() {
            Some(run)
                if handling.joins_run && run.to == to && (1..=run.segment.min(run.spare)).contains(&len) =>
            {
                run.staged.iov_len += len;
                run.spare = if len == run.segment { run.spare - len } else { 0 };
            }
            _ => {
                let most = if self.batches { RUN_BYTES.min(len * SAFE_RUN_DATAGRAMS) } else { 0 };
                let staged = iovec { iov_base: start.cast(), iov_len: self.prefix + len };
                self.runs.push(Run {
                    to,
                    staged,
                    segment: len,
                    spare: most.saturating_sub(len),
                    is_ect: handling.is_ect,
                    source_port: handling.source_port,
                });
            }
        }
        // SAFETY: `len` bytes of the mapping were set aside, which the provider does not hold.
        fill(unsafe { std::slice::from_raw_parts_mut(start.add(self.prefix), len) });
    }

    #[inline]
    pub fn flush(&mut self) {
        self.flushed = self.runs.len();
        if self.is_busy() {
            self.progress();
        }
    }

    /// Hands the provider what has been flushed, as far as it takes it, and reaps completions.
    pub fn progress(&mut self) {
        if self.awaited > 0 {
            self.reap();
        }
        if self.taken < self.flushed {
            self.submit();
            self.reap();
        }
        if self.awaited == 0 && self.taken == self.flushed {
            self.recycle();
        }
    }

    fn submit(&mut self) {
        let mut descriptor = self.region.descriptor;
        while self.taken < self.flushed {
            let Run { to, staged, segment, is_ect, source_port, .. } = &self.runs[self.taken];
            let is_run = self.batches;
            let more = self.taken + 1 < self.flushed;
            let awaited = !(more && self.batches);
            let message = fi_msg {
                msg_iov: staged,
                desc: &mut descriptor,
                iov_count: 1,
                addr: to.0,
                context: if awaited {
                    self.region.contexts.wrapping_add(self.taken).cast()
                } else {
                    ptr::null_mut()
                },
                data: if is_run { *segment as u64 | u64::from(*source_port) << SOURCE_PORT_SHIFT } else { 0 },
            };
            let flag = |is_set: bool, flag: u64| if is_set { flag } else { 0 };
            let flags = flag(more, FI_MORE)
                | flag(awaited, FI_COMPLETION)
                | flag(is_run, SEND_RUN)
                | flag(is_run && !is_ect, SEND_NOT_ECT);
            // SAFETY: the staged bytes and the context are left alone until the send completes.
            match -unsafe { fi_sendmsg(self.ep, &message, flags) } as c_int {
                0 => self.awaited += usize::from(awaited),
                FI_EAGAIN => return,
                errno => self.count_error(errno),
            }
            self.taken += 1;
        }
    }

    fn reap(&mut self) {
        let mut entries = [MaybeUninit::<fi_cq_entry>::uninit(); 64];
        loop {
            // SAFETY: the queue is open, and its format is that of `entries`.
            match unsafe { poll(self.cq, entries.as_mut_ptr().cast(), entries.len()) } {
                Polled::Entries(0) => return,
                Polled::Entries(count) => {
                    self.awaited = self.awaited.saturating_sub(count);
                    if self.awaited == 0 {
                        return;
                    }
                }
                Polled::Failure(failure) => {
                    self.awaited = self.awaited.saturating_sub(usize::from(!failure.op_context.is_null()));
                    self.count_error(failure.err);
                }
            }
        }
    }

    /// Starts staging over, now that the provider holds none of it. Datagrams that were posted
    /// meanwhile move to the front, or a slow completion could use up the room for good.
    #[inline]
    fn recycle(&mut self) {
        self.runs.drain(..self.flushed);
        (self.flushed, self.taken) = (0, 0);
        let Some(first) = self.runs.first() else { return self.staged = 0 };
        let freed = first.staged.iov_base.addr() - self.region.bytes.addr();
        self.staged -= freed;
        // SAFETY: both ranges lie in staging.
        unsafe { ptr::copy(self.region.bytes.add(freed), self.region.bytes, self.staged) };
        for Run { staged, .. } in &mut self.runs {
            staged.iov_base = staged.iov_base.wrapping_byte_sub(freed);
        }
    }

    #[cold]
    fn count_error(&mut self, errno: c_int) {
        self.errors = SendErrors { count: self.errors.count + 1, latest: Some(errno) };
    }
}
