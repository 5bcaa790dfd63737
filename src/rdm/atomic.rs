//! Atomics, as one of the engine's updates for each element. Their target applies them in the order sent.

use std::ffi::c_void;

use bytes::{Buf, BufMut};
use libc::iovec;
use libfabric_sys::*;
use smallvec::SmallVec;

use super::buffer::Buffer;
use super::rma::{MOST_INJECTED, Transfer};
use super::{Host, IOV_LIMIT, RdmEndpoint, SEND_FLAGS, Token};
use crate::ofi::object::{Errno, Result, require};
use crate::protocol::{Peer, Target};
use crate::wire::{Datatype, Operator, Update};

/// Each element takes a frame and an answer, so long arrays are better sent as messages.
pub const MOST_ELEMENTS: usize = 256;
pub const ORDER: u64 = FI_ORDER_ATOMIC_RAR | FI_ORDER_ATOMIC_RAW | FI_ORDER_ATOMIC_WAR | FI_ORDER_ATOMIC_WAW;
/// The longest operation, in bytes.
pub const LONGEST: usize = MOST_ELEMENTS * size_of::<u64>();

/// The three families of calls in fi_atomic(3).
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Family {
    Base,
    Fetch,
    Compare,
}

/// An atomic as the application posts it. `flags` are final.
#[derive(Clone, Copy)]
pub struct AtomicRequest<'a> {
    pub family: Family,
    pub datatype: fi_datatype,
    pub op: fi_op,
    pub operands: &'a [fi_ioc],
    pub compares: &'a [fi_ioc],
    pub results: &'a [fi_ioc],
    pub peer: fi_addr_t,
    pub remote: &'a [fi_rma_ioc],
    pub context: *mut c_void,
    pub flags: u64,
}

/// Where the old values go. The engine completes one peer's updates in order.
pub struct Results {
    buffer: Buffer,
    size: usize,
}

impl Results {
    pub fn push(&mut self, value: u64) {
        let mut bytes = [0; 8];
        bytes.as_mut_slice().put_uint_ne(value, self.size);
        self.buffer.fill(&bytes[..self.size]);
    }
}

/// The wire numbers its types and operators as libfabric does.
pub fn translate(family: Family, datatype: fi_datatype, op: fi_op) -> Result<(Datatype, Operator)> {
    let datatype = u8::try_from(datatype).ok().and_then(Datatype::from_code);
    let operator = u8::try_from(op).ok().and_then(Operator::from_code).filter(|operator| match family {
        Family::Base => !operator.uses_compare() && *operator != Operator::Read,
        Family::Fetch => !operator.uses_compare(),
        Family::Compare => operator.uses_compare(),
    });
    datatype.zip(operator).filter(|(datatype, operator)| datatype.has(*operator)).ok_or(Errno(FI_EOPNOTSUPP))
}

/// `fi_query_atomic`.
pub fn query(datatype: fi_datatype, op: fi_op, flags: u64) -> Result<fi_atomic_attr> {
    let family = match flags {
        0 => Family::Base,
        FI_FETCH_ATOMIC => Family::Fetch,
        FI_COMPARE_ATOMIC => Family::Compare,
        FI_TAGGED => return Err(Errno(FI_EOPNOTSUPP)),
        _ => return Err(Errno::BAD_FLAGS),
    };
    Ok(fi_atomic_attr { count: MOST_ELEMENTS, size: translate(family, datatype, op)?.0.size() })
}

/// # Safety
/// As for [`Buffer::new`].
unsafe fn buffer_of(parts: &[fi_ioc], size: usize, count: usize) -> Result<Buffer> {
    let in_bytes = |part: &fi_ioc| iovec { iov_base: part.addr, iov_len: part.count.saturating_mul(size) };
    let parts: SmallVec<[_; IOV_LIMIT]> = parts.iter().map(in_bytes).collect();
    // SAFETY: the caller's promise.
    let buffer = unsafe { Buffer::new(&parts) }?;
    require(buffer.len() == count * size, Errno::INVALID).map(|()| buffer)
}

/// No element lies across two parts.
fn next_value(buffer: &mut Option<Buffer>, size: usize) -> u64 {
    buffer.as_mut().map_or(0, |buffer| buffer.span(size).0.bytes().get_uint_ne(size))
}

impl<H: Host> RdmEndpoint<H> {
    /// The operands are read before this returns, whatever the flags.
    ///
    /// # Safety
    /// The request's local memory stays valid as fi_atomic(3) asks.
    pub(super) unsafe fn atomic(&self, request: &AtomicRequest<'_>) -> Result {
        let &AtomicRequest { family, remote, flags, .. } = request;
        let av = self.admit(&self.transmit)?;
        require(flags & !(SEND_FLAGS | FI_MORE | FI_ATOMIC | FI_READ | FI_WRITE) == 0, Errno::BAD_FLAGS)?;
        let (datatype, operator) = translate(family, request.datatype, request.op)?;
        let (size, fetches) = (datatype.size(), family != Family::Base);
        let count = remote.iter().fold(0, |count, part| part.count.saturating_add(count));
        require(remote.len() <= IOV_LIMIT, Errno::INVALID)?;
        require(count <= MOST_ELEMENTS, Errno(FI_EMSGSIZE))?;
        // SAFETY: the caller's promise. Only the results are written.
        let buffer_if =
            |is_used: bool, parts| is_used.then(|| unsafe { buffer_of(parts, size, count) }).transpose();
        let mut operands = buffer_if(operator != Operator::Read, request.operands)?;
        let mut compares = buffer_if(operator.uses_compare(), request.compares)?;
        let results = buffer_if(fetches, request.results)?;

        let (transfers, peer) = (&mut *self.transfers.borrow_mut(), Peer(av.peer(request.peer)?));
        require(flags & FI_INJECT == 0 || transfers.len() < MOST_INJECTED, Errno::AGAIN)?;
        let kind = FI_ATOMIC | if fetches { FI_READ } else { FI_WRITE };
        let slot = transfers.insert(Transfer::new(peer, kind, request.context, flags));
        transfers[slot].results = results.map(|buffer| Results { buffer, size });
        let address = |part: fi_rma_ioc, index: usize| part.addr.saturating_add((index * size) as u64);
        let mut targets = remote.iter().flat_map(|&part| {
            (0..part.count).map(move |index| Target { peer, key: part.key, offset: address(part, index) })
        });
        let started = targets.try_for_each(|target| {
            let (operand, compare) = (next_value(&mut operands, size), next_value(&mut compares, size));
            let update = Update { datatype, operator, fetches, operand, compare };
            self.with_peer(av, request.peer, || self.engine.update(target, update, Token::Transfer(slot)))
                .map(|()| transfers[slot].pieces_left += 1)
        });
        self.end_part(transfers, slot, started.err());
        Ok(())
    }
}
