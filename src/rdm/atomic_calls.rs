//! The calls of fi_atomic(3), each a way to fill in one request.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;

use libfabric_sys::*;

use super::RdmEndpoint;
use super::atomic::{AtomicRequest, Family, MOST_ELEMENTS, translate};
use super::calls::{Desc, FiAddr, OpContext, calls};
use crate::ofi::endpoint::enter;
use crate::ofi::object::{array, status_of};

calls!(ATOMIC_OPS: fi_ops_atomic for ep {
    write(operand: *const c_void, count: usize, _desc: Desc, to: FiAddr, addr: u64, key: u64,
          datatype: fi_datatype, op: fi_op, context: OpContext) =>
        post_whole(ep, Local::base(&one(operand, count)), (to, addr, key), datatype, op, context, None);
    writev(operands: *const fi_ioc, _desc: *mut Desc, count: usize, to: FiAddr, addr: u64, key: u64,
           datatype: fi_datatype, op: fi_op, context: OpContext) =>
        post_whole(ep, Local::base(array(operands, count)), (to, addr, key), datatype, op, context, None);
    writemsg(msg: *const fi_msg_atomic, flags: u64) => post_pieces(ep, Local::base(operands_of(msg)), &*msg, flags);
    inject(operand: *const c_void, count: usize, to: FiAddr, addr: u64, key: u64, datatype: fi_datatype, op: fi_op) =>
        post_whole(ep, Local::base(&one(operand, count)), (to, addr, key), datatype, op, null_mut(), Some(FI_INJECT));

    readwrite(operand: *const c_void, count: usize, _desc: Desc, result: *mut c_void, _result_desc: Desc, to: FiAddr,
              addr: u64, key: u64, datatype: fi_datatype, op: fi_op, context: OpContext) => {
        let (operands, results) = (one(operand, count), one(result, count));
        post_whole(ep, Local::fetch(&operands, &results), (to, addr, key), datatype, op, context, None)
    };
    readwritev(operands: *const fi_ioc, _desc: *mut Desc, count: usize, results: *mut fi_ioc, _result_desc: *mut Desc,
               result_count: usize, to: FiAddr, addr: u64, key: u64, datatype: fi_datatype, op: fi_op,
               context: OpContext) => {
        let local = Local::fetch(operands_for(op, operands, count), array(results, result_count));
        post_whole(ep, local, (to, addr, key), datatype, op, context, None)
    };
    readwritemsg(msg: *const fi_msg_atomic, results: *mut fi_ioc, _result_desc: *mut Desc, result_count: usize,
                 flags: u64) =>
        post_pieces(ep, Local::fetch(operands_of(msg), array(results, result_count)), &*msg, flags);

    compwrite(operand: *const c_void, count: usize, _desc: Desc, compare: *const c_void, _compare_desc: Desc,
              result: *mut c_void, _result_desc: Desc, to: FiAddr, addr: u64, key: u64, datatype: fi_datatype,
              op: fi_op, context: OpContext) => {
        let (operands, compares, results) = (one(operand, count), one(compare, count), one(result, count));
        post_whole(ep, Local::compare(&operands, &compares, &results), (to, addr, key), datatype, op, context, None)
    };
    compwritev(operands: *const fi_ioc, _desc: *mut Desc, count: usize, compares: *const fi_ioc,
               _compare_desc: *mut Desc, compare_count: usize, results: *mut fi_ioc, _result_desc: *mut Desc,
               result_count: usize, to: FiAddr, addr: u64, key: u64, datatype: fi_datatype, op: fi_op,
               context: OpContext) => {
        let local =
            Local::compare(array(operands, count), array(compares, compare_count), array(results, result_count));
        post_whole(ep, local, (to, addr, key), datatype, op, context, None)
    };
    compwritemsg(msg: *const fi_msg_atomic, compares: *const fi_ioc, _compare_desc: *mut Desc, compare_count: usize,
                 results: *mut fi_ioc, _result_desc: *mut Desc, result_count: usize, flags: u64) => {
        let local = Local::compare(operands_of(msg), array(compares, compare_count), array(results, result_count));
        post_pieces(ep, local, &*msg, flags)
    };
} with {
    writevalid: Some(valid::<{ Family::Base as u8 }>),
    readwritevalid: Some(valid::<{ Family::Fetch as u8 }>),
    compwritevalid: Some(valid::<{ Family::Compare as u8 }>),
});

/// An operation's buffers in this process.
struct Local<'a> {
    family: Family,
    operands: &'a [fi_ioc],
    compares: &'a [fi_ioc],
    results: &'a [fi_ioc],
}

impl<'a> Local<'a> {
    fn base(operands: &'a [fi_ioc]) -> Self {
        Local { family: Family::Base, operands, compares: &[], results: &[] }
    }

    fn fetch(operands: &'a [fi_ioc], results: &'a [fi_ioc]) -> Self {
        Local { family: Family::Fetch, operands, compares: &[], results }
    }

    fn compare(operands: &'a [fi_ioc], compares: &'a [fi_ioc], results: &'a [fi_ioc]) -> Self {
        Local { family: Family::Compare, operands, compares, results }
    }
}

fn one(buffer: *const c_void, count: usize) -> [fi_ioc; 1] {
    [fi_ioc { addr: buffer.cast_mut(), count }]
}

/// A read has no operands, and may leave their fields unset.
///
/// # Safety
/// As fi_atomic(3) says. So for those that follow.
unsafe fn operands_for<'a>(op: fi_op, first: *const fi_ioc, count: usize) -> &'a [fi_ioc] {
    // SAFETY: the caller's promise.
    unsafe { array(first, if op == FI_ATOMIC_READ { 0 } else { count }) }
}

unsafe fn operands_of<'a>(msg: *const fi_msg_atomic) -> &'a [fi_ioc] {
    // SAFETY: the caller's promise.
    unsafe { operands_for((*msg).op, (*msg).msg_iov, (*msg).iov_count) }
}

/// On one stretch of remote memory. `exactly` replaces all of the endpoint's flags.
unsafe fn post_whole(
    ep: *mut fid_ep,
    Local { family, operands, compares, results }: Local<'_>,
    (peer, addr, key): (FiAddr, u64, u64),
    datatype: fi_datatype,
    op: fi_op,
    context: OpContext,
    exactly: Option<u64>,
) -> isize {
    let counted = if family == Family::Base { operands } else { results };
    let count = counted.iter().fold(0, |count, part| part.count.saturating_add(count));
    let remote = &[fi_rma_ioc { addr, count, key }];
    let request = |flags| AtomicRequest {
        family,
        datatype,
        op,
        operands,
        compares,
        results,
        peer,
        remote,
        context,
        flags,
    };
    // SAFETY: the caller's promise.
    unsafe {
        enter(ep, |ep: &RdmEndpoint| ep.atomic(&request(exactly.unwrap_or(ep.transmit.flags(None))))) as isize
    }
}

unsafe fn post_pieces(ep: *mut fid_ep, local: Local<'_>, msg: &fi_msg_atomic, flags: u64) -> isize {
    let Local { family, operands, compares, results } = local;
    let fi_msg_atomic { addr: peer, datatype, op, context, .. } = *msg;
    // SAFETY: the caller's promise.
    unsafe {
        let remote = array(msg.rma_iov, msg.rma_iov_count);
        let request = |flags| AtomicRequest {
            family,
            datatype,
            op,
            operands,
            compares,
            results,
            peer,
            remote,
            context,
            flags,
        };
        enter(ep, |ep: &RdmEndpoint| ep.atomic(&request(ep.transmit.flags(Some(flags))))) as isize
    }
}

unsafe extern "C" fn valid<const FAMILY: u8>(
    _ep: *mut fid_ep,
    datatype: fi_datatype,
    op: fi_op,
    count: *mut usize,
) -> c_int {
    let family = [Family::Base, Family::Fetch, Family::Compare][usize::from(FAMILY)];
    // SAFETY: the contract of fi_atomic(3).
    status_of(|| translate(family, datatype, op).map(|_| unsafe { count.write(MOST_ELEMENTS) }))
}
