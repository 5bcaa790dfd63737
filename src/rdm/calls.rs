//! The data calls of fi_msg(3), fi_tagged(3) and fi_rma(3), each a way to fill in one of three requests.

use std::ffi::c_void;
use std::ptr::null_mut;

use libc::iovec;
use libfabric_sys::*;

use super::buffer::total_len;
use super::message::MessageHeader;
use super::receive::ReceiveRequest;
use super::rma::RmaRequest;
use super::send::SendRequest;
use super::{Caller, RdmEndpoint};
use crate::ofi::endpoint::enter;
use crate::ofi::object::array;

pub type FiAddr = fi_addr_t;
pub type OpContext = *mut c_void;
/// Local memory needs no registration, so descriptors are ignored.
pub type Desc = *mut c_void;

/// Defines a table and its functions. Each takes the endpoint first, under the name given to the table's.
/// Entries of another shape follow `with`.
macro_rules! calls {
    ($table:ident: $type:ident for $ep:ident { $($name:ident($($arg:ident: $of:ty),*) => $body:expr;)* }
     $(with { $($entry:ident: $value:expr,)* })?) => {
        pub static $table: $type = {
            $(unsafe extern "C" fn $name($ep: *mut fid_ep, $($arg: $of),*) -> isize {
                // SAFETY: the contract of the call's man page.
                unsafe { $body }
            })*
            $type { size: size_of::<$type>(), $($name: Some($name),)* $($($entry: $value,)*)? }
        };
    };
}
pub(super) use calls;

calls!(MSG_OPS: fi_ops_msg for ep {
    recv(buffer: *mut c_void, len: usize, _desc: Desc, from: FiAddr, context: OpContext) =>
        post_receive(ep, &one(buffer, len), from, None, 0, context, None);
    recvv(parts: *const iovec, _desc: *mut Desc, count: usize, from: FiAddr, context: OpContext) =>
        post_receive(ep, array(parts, count), from, None, 0, context, None);
    recvmsg(msg: *const fi_msg, flags: u64) => {
        let fi_msg { msg_iov, iov_count, addr, context, .. } = *msg;
        post_receive(ep, array(msg_iov, iov_count), addr, None, 0, context, Some(flags))
    };
    send(buffer: *const c_void, len: usize, _desc: Desc, to: FiAddr, context: OpContext) =>
        post_send(ep, &one(buffer, len), to, None, None, context, None);
    sendv(parts: *const iovec, _desc: *mut Desc, count: usize, to: FiAddr, context: OpContext) =>
        post_send(ep, array(parts, count), to, None, None, context, None);
    senddata(buffer: *const c_void, len: usize, _desc: Desc, data: u64, to: FiAddr, context: OpContext) =>
        post_send(ep, &one(buffer, len), to, None, Some(data), context, None);
    sendmsg(msg: *const fi_msg, flags: u64) => {
        let fi_msg { msg_iov, iov_count, addr, context, data, .. } = *msg;
        post_send(ep, array(msg_iov, iov_count), addr, None, flagged(data, flags), context, Some(flags))
    };
    inject(buffer: *const c_void, len: usize, to: FiAddr) =>
        post_inject(ep, buffer, len, to, move || (None, None));
    injectdata(buffer: *const c_void, len: usize, data: u64, to: FiAddr) =>
        post_inject(ep, buffer, len, to, move || (None, Some(data)));
});

calls!(TAGGED_OPS: fi_ops_tagged for ep {
    recv(buffer: *mut c_void, len: usize, _desc: Desc, from: FiAddr, tag: u64, ignore: u64, context: OpContext) =>
        post_receive(ep, &one(buffer, len), from, Some(tag), ignore, context, None);
    recvv(parts: *const iovec, _desc: *mut Desc, count: usize, from: FiAddr, tag: u64, ignore: u64,
          context: OpContext) =>
        post_receive(ep, array(parts, count), from, Some(tag), ignore, context, None);
    recvmsg(msg: *const fi_msg_tagged, flags: u64) => {
        let fi_msg_tagged { msg_iov, iov_count, addr, tag, ignore, context, .. } = *msg;
        // Programs leave the buffer's fields unset where there is no use for one.
        let count = if flags & (FI_PEEK | FI_DISCARD) == 0 { iov_count } else { 0 };
        post_receive(ep, array(msg_iov, count), addr, Some(tag), ignore, context, Some(flags))
    };
    send(buffer: *const c_void, len: usize, _desc: Desc, to: FiAddr, tag: u64, context: OpContext) =>
        post_send(ep, &one(buffer, len), to, Some(tag), None, context, None);
    sendv(parts: *const iovec, _desc: *mut Desc, count: usize, to: FiAddr, tag: u64, context: OpContext) =>
        post_send(ep, array(parts, count), to, Some(tag), None, context, None);
    senddata(buffer: *const c_void, len: usize, _desc: Desc, data: u64, to: FiAddr, tag: u64,
             context: OpContext) =>
        post_send(ep, &one(buffer, len), to, Some(tag), Some(data), context, None);
    sendmsg(msg: *const fi_msg_tagged, flags: u64) => {
        let fi_msg_tagged { msg_iov, iov_count, addr, tag, context, data, .. } = *msg;
        post_send(ep, array(msg_iov, iov_count), addr, Some(tag), flagged(data, flags), context, Some(flags))
    };
    inject(buffer: *const c_void, len: usize, to: FiAddr, tag: u64) =>
        post_inject(ep, buffer, len, to, move || (Some(tag), None));
    injectdata(buffer: *const c_void, len: usize, data: u64, to: FiAddr, tag: u64) =>
        post_inject(ep, buffer, len, to, move || (Some(tag), Some(data)));
});

calls!(RMA_OPS: fi_ops_rma for ep {
    read(buffer: *mut c_void, len: usize, _desc: Desc, from: FiAddr, addr: u64, key: u64, context: OpContext) =>
        post_whole(ep, FI_READ, &one(buffer, len), from, (addr, key, None), context, None);
    readv(parts: *const iovec, _desc: *mut Desc, count: usize, from: FiAddr, addr: u64, key: u64,
          context: OpContext) =>
        post_whole(ep, FI_READ, array(parts, count), from, (addr, key, None), context, None);
    readmsg(msg: *const fi_msg_rma, flags: u64) => post_pieces(ep, FI_READ, &*msg, flags);
    write(buffer: *const c_void, len: usize, _desc: Desc, to: FiAddr, addr: u64, key: u64, context: OpContext) =>
        post_whole(ep, FI_WRITE, &one(buffer, len), to, (addr, key, None), context, None);
    writev(parts: *const iovec, _desc: *mut Desc, count: usize, to: FiAddr, addr: u64, key: u64,
           context: OpContext) =>
        post_whole(ep, FI_WRITE, array(parts, count), to, (addr, key, None), context, None);
    writemsg(msg: *const fi_msg_rma, flags: u64) => post_pieces(ep, FI_WRITE, &*msg, flags);
    inject(buffer: *const c_void, len: usize, to: FiAddr, addr: u64, key: u64) =>
        post_whole(ep, FI_WRITE, &one(buffer, len), to, (addr, key, None), null_mut(), Some(FI_INJECT));
    writedata(buffer: *const c_void, len: usize, _desc: Desc, data: u64, to: FiAddr, addr: u64, key: u64,
              context: OpContext) =>
        post_whole(ep, FI_WRITE, &one(buffer, len), to, (addr, key, Some(data)), context, None);
    injectdata(buffer: *const c_void, len: usize, data: u64, to: FiAddr, addr: u64, key: u64) =>
        post_whole(ep, FI_WRITE, &one(buffer, len), to, (addr, key, Some(data)), null_mut(), Some(FI_INJECT));
});

fn one(buffer: *const c_void, len: usize) -> [iovec; 1] {
    [iovec { iov_base: buffer.cast_mut(), iov_len: len }]
}

fn flagged(data: u64, flags: u64) -> Option<u64> {
    (flags & FI_REMOTE_CQ_DATA != 0).then_some(data)
}

/// # Safety
/// As fi_msg(3) says. So for those that follow.
unsafe fn post_receive(
    ep: *mut fid_ep,
    parts: &[iovec],
    from: FiAddr,
    tag: Option<u64>,
    ignore: u64,
    context: OpContext,
    given: Option<u64>,
) -> isize {
    // SAFETY: the caller's promise.
    unsafe {
        enter(ep, |ep: &RdmEndpoint| {
            // As a default flag, FI_MULTI_RECV speaks only of untagged receives.
            let unmeant = if tag.is_some() && given.is_none() { FI_MULTI_RECV } else { 0 };
            let flags = ep.receive.flags(given) & !unmeant;
            ep.post_receive(&ReceiveRequest { parts, from, tag, ignore, context, flags })
        }) as isize
    }
}

unsafe fn post_send(
    ep: *mut fid_ep,
    parts: &[iovec],
    to: FiAddr,
    tag: Option<u64>,
    data: Option<u64>,
    context: OpContext,
    given: Option<u64>,
) -> isize {
    let request = |flags| SendRequest { parts, to, tag, data, context, flags };
    // SAFETY: the caller's promise.
    unsafe {
        enter(ep, |ep: &RdmEndpoint| match given {
            None if ep.caller == Caller::Mpich && tag.is_some() => {
                ep.send_for_mpich(request(ep.transmit.flags(None)))
            }
            _ => ep.send(&request(ep.transmit.flags(given))),
        }) as isize
    }
}

/// `fields` gives the tag and the data.
#[inline(always)]
unsafe fn post_inject(
    ep: *mut fid_ep,
    buffer: *const c_void,
    len: usize,
    to: FiAddr,
    fields: impl FnOnce() -> (Option<u64>, Option<u64>),
) -> isize {
    // SAFETY: the caller's promise.
    unsafe {
        enter(ep, move |ep: &RdmEndpoint| {
            let (tag, data) = fields();
            ep.inject(buffer.cast(), len, to, MessageHeader { tag, data, receipt: None, needs_match: false })
        }) as isize
    }
}

/// To or from one stretch of remote memory. `exactly` replaces all of the endpoint's flags.
unsafe fn post_whole(
    ep: *mut fid_ep,
    kind: u64,
    local: &[iovec],
    peer: FiAddr,
    (addr, key, data): (u64, u64, Option<u64>),
    context: OpContext,
    exactly: Option<u64>,
) -> isize {
    // SAFETY: the caller's promise.
    unsafe {
        enter(ep, |ep: &RdmEndpoint| {
            let remote = &[fi_rma_iov { addr, len: total_len(local)?, key }];
            let flags = exactly.unwrap_or(ep.transmit.flags(None));
            ep.transfer(&RmaRequest { kind, local, peer, remote, data, context, flags })
        }) as isize
    }
}

unsafe fn post_pieces(ep: *mut fid_ep, kind: u64, msg: &fi_msg_rma, flags: u64) -> isize {
    // SAFETY: the caller's promise.
    unsafe {
        let (local, remote) = (array(msg.msg_iov, msg.iov_count), array(msg.rma_iov, msg.rma_iov_count));
        let request = |flags| RmaRequest {
            kind,
            local,
            peer: msg.addr,
            remote,
            data: flagged(msg.data, flags),
            context: msg.context,
            flags,
        };
        enter(ep, |ep: &RdmEndpoint| ep.transfer(&request(ep.transmit.flags(Some(flags))))) as isize
    }
}
