//! Receive buffers: kept posted, lent to the caller one datagram at a time, and posted again.

use std::ffi::c_int;
use std::slice;

use libc::iovec;
use libfabric_sys::*;

use super::Error;
use super::endpoint::{BufferArea, FiEndpoint, Polled, poll};
use crate::link::Metadata;
use crate::ofi::extension::{ARRIVAL_CONGESTED, ARRIVAL_WAITED, GRO_BUFFER, GRO_DATAGRAMS};
use crate::time::nanos;

const MEMORY: usize = 512 << 10;
const CACHE_LINE: usize = 64;
/// Where a provider yields a few datagrams a call, one `receive` stops after about this many.
const BUDGET: usize = 64;

pub struct Inbox {
    ep: *mut fid_ep,
    cq: *mut fid_cq,
    region: BufferArea,
    prefix: usize,
    /// Each slot takes all the datagrams of one read, and completions carry arrival data.
    merges: bool,
    slots: usize,
    slot_len: usize,
    stride: usize,
    /// Slots that the provider does not hold.
    idle: Vec<usize>,
    /// Room for the entries of one read, which are `entry_len` apart.
    entries: Vec<fi_cq_data_entry>,
    entry_len: usize,
}

impl Inbox {
    /// The inbox must not be used once `endpoint` is dropped.
    pub fn new(endpoint: &mut FiEndpoint, max_datagram: usize) -> Result<Inbox, Error> {
        let (merges, prefix) = (endpoint.extension.is_some(), endpoint.receive.prefix);
        // The spare byte shows up a longer datagram where the provider cuts it off in silence.
        let slot_len = if merges { GRO_BUFFER } else { prefix + max_datagram + 1 };
        let slots = (MEMORY / slot_len).clamp(1, endpoint.receive.depth);
        // An odd number of lines, so that the slots' first lines do not share cache sets.
        let stride = (slot_len.div_ceil(CACHE_LINE) | 1) * CACHE_LINE;
        let mut inbox = Inbox {
            ep: endpoint.ep,
            cq: endpoint.receive_cq,
            region: endpoint.region(slots * stride, FI_RECV)?,
            prefix,
            merges,
            slots,
            slot_len,
            stride,
            idle: (0..slots).collect(),
            entries: Vec::with_capacity(if merges { slots * GRO_DATAGRAMS } else { BUDGET }),
            entry_len: endpoint.receive_entry,
        };
        match inbox.post_idle() {
            0 | FI_EAGAIN => Ok(inbox),
            errno => Err(Error::Call { call: "fi_recvmsg", errno }),
        }
    }

    pub fn slots(&self) -> usize {
        self.slots
    }

    /// Returns how many completions it saw, and how many of them it delivered.
    #[inline]
    pub fn receive(&mut self, on_datagram: &mut impl FnMut(&[u8], Metadata)) -> (usize, usize) {
        let (mut seen, mut delivered) = (0, 0);
        // The provider may have refused some last time.
        self.post_idle();
        loop {
            // SAFETY: the queue is open, and its entries are no longer than those of `entries`.
            let polled = unsafe { poll(self.cq, self.entries.as_mut_ptr().cast(), self.entries.capacity()) };
            let done = match polled {
                Polled::Entries(count) => {
                    seen += count;
                    delivered += self.deliver(count, on_datagram);
                    count == 0 || self.merges
                }
                Polled::Failure(failure) => {
                    seen += 1;
                    self.discard(&failure);
                    false
                }
            };
            self.post_idle();
            if done || seen >= BUDGET {
                return (seen, delivered);
            }
        }
    }

    #[inline]
    fn deliver(&mut self, count: usize, on_datagram: &mut impl FnMut(&[u8], Metadata)) -> usize {
        let mut delivered = 0;
        for index in 0..count {
            let entry = self.entries.as_ptr().wrapping_byte_add(index * self.entry_len);
            // SAFETY: the provider wrote this entry, and every format we use starts like this.
            let fi_cq_msg_entry { op_context, flags, len } =
                unsafe { entry.cast::<fi_cq_msg_entry>().read() };
            let slot = self.slot_of(op_context.addr());
            let (start, len, arrival) = if self.merges {
                // SAFETY: a provider that merges was asked for the longer format.
                let fi_cq_data_entry { buf, data, .. } = unsafe { entry.read() };
                if flags & FI_MULTI_RECV != 0 {
                    self.idle.push(slot);
                }
                let arrival = Metadata {
                    congested: data & ARRIVAL_CONGESTED != 0,
                    waited: nanos(data & ARRIVAL_WAITED),
                };
                (buf.cast(), len, arrival)
            } else {
                self.idle.push(slot);
                let len = if len < self.slot_len { len.saturating_sub(self.prefix) } else { 0 };
                (self.start_of(slot).wrapping_add(self.prefix), len, Metadata::default())
            };
            // What has nothing after the prefix is the provider's own packet.
            if len > 0 {
                // SAFETY: the provider has finished with these bytes, and gets the slot back only later.
                on_datagram(unsafe { slice::from_raw_parts(start, len) }, arrival);
                delivered += 1;
            }
        }
        delivered
    }

    #[cold]
    fn discard(&mut self, failure: &fi_cq_err_entry) {
        log::debug!("a receive failed with libfabric error {}", failure.err);
        let slot = self.slot_of(failure.op_context.addr());
        if slot < self.slots && (!self.merges || failure.flags & FI_MULTI_RECV != 0) {
            self.idle.push(slot);
        }
    }

    /// Returns 0, or the error that left slots idle until the next call.
    #[inline]
    fn post_idle(&mut self) -> c_int {
        let flags = FI_COMPLETION | if self.merges { FI_MULTI_RECV } else { 0 };
        let mut descriptor = self.region.descriptor;
        while let Some(&slot) = self.idle.last() {
            let message = fi_msg {
                msg_iov: &iovec { iov_base: self.start_of(slot).cast(), iov_len: self.slot_len },
                desc: &mut descriptor,
                iov_count: 1,
                addr: FI_ADDR_UNSPEC,
                context: self.region.contexts.wrapping_add(slot).cast(),
                data: 0,
            };
            // SAFETY: the slot and its context are left alone until the provider gives them back.
            match unsafe { fi_recvmsg(self.ep, &message, flags) } {
                0 => self.idle.pop(),
                result => return -result as c_int,
            };
        }
        0
    }

    #[inline]
    fn slot_of(&self, context: usize) -> usize {
        context.wrapping_sub(self.region.contexts.addr()) / size_of::<fi_context2>()
    }

    #[inline]
    fn start_of(&self, slot: usize) -> *mut u8 {
        self.region.bytes.wrapping_add(slot * self.stride)
    }
}
