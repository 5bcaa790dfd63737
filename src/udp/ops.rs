//! The datagram endpoint's C tables.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr;

use libc::iovec;
use libfabric_sys::*;

use super::{DgramEndpoint, RunOptions};
use crate::ofi::endpoint::{cm_ops, enter, ep_ops, fid_ops};
use crate::ofi::extension::{
    self, Reading, SEND_NOT_ECT, SEND_RUN, SOURCE_PORT_SHIFT, SocketOptions, SocketStatus,
};
use crate::ofi::object::{Errno, Object, UNSUPPORTED, array, require, status_of, table, unsupported};

static FID_OPS: fi_ops = fi_ops { ops_open: Some(ops_open), ..fid_ops::<DgramEndpoint>() };
static EP_OPS: fi_ops_ep = ep_ops::<DgramEndpoint>();
static CM_OPS: fi_ops_cm = cm_ops::<DgramEndpoint>();
static MSG_OPS: fi_ops_msg = fi_ops_msg {
    recv: Some(recv),
    recvv: Some(recvv),
    recvmsg: Some(recvmsg),
    send: Some(send),
    sendv: Some(sendv),
    sendmsg: Some(sendmsg),
    inject: Some(inject),
    ..unsupported()
};
static EXTENSION: extension::Ops = extension::Ops {
    size: size_of::<extension::Ops>(),
    set_socket_buffer,
    sense_congestion,
    set_reading,
    status,
    describe_arrivals,
    set_options,
    sweep,
};

pub fn header(context: *mut c_void) -> fid_ep {
    let none = table(&UNSUPPORTED);
    fid_ep {
        fid: Object::<DgramEndpoint>::fid(&FID_OPS, context),
        ops: table(&EP_OPS),
        cm: table(&CM_OPS),
        msg: table(&MSG_OPS),
        rma: none.cast(),
        tagged: none.cast(),
        atomic: none.cast(),
        collective: none.cast(),
    }
}

unsafe extern "C" fn recv(
    ep: *mut fid_ep,
    buffer: *mut c_void,
    len: usize,
    mut desc: *mut c_void,
    from: fi_addr_t,
    context: *mut c_void,
) -> isize {
    // SAFETY: the same contract.
    unsafe { recvv(ep, &iovec { iov_base: buffer, iov_len: len }, &mut desc, 1, from, context) }
}

unsafe extern "C" fn recvv(
    ep: *mut fid_ep,
    parts: *const iovec,
    _desc: *mut *mut c_void,
    count: usize,
    _from: fi_addr_t,
    context: *mut c_void,
) -> isize {
    // SAFETY: the contract of fi_msg(3).
    unsafe {
        enter(ep, |ep: &DgramEndpoint| ep.post_receive(array(parts, count), context, ep.receive.flags(None)))
            as isize
    }
}

unsafe extern "C" fn recvmsg(ep: *mut fid_ep, msg: *const fi_msg, flags: u64) -> isize {
    // SAFETY: the contract of fi_msg(3).
    unsafe {
        let fi_msg { msg_iov, iov_count, context, .. } = *msg;
        enter(ep, |ep: &DgramEndpoint| {
            ep.post_receive(array(msg_iov, iov_count), context, ep.receive.flags(Some(flags)))
        }) as isize
    }
}

unsafe extern "C" fn send(
    ep: *mut fid_ep,
    buffer: *const c_void,
    len: usize,
    mut desc: *mut c_void,
    to: fi_addr_t,
    context: *mut c_void,
) -> isize {
    // SAFETY: the same contract.
    unsafe { sendv(ep, &iovec { iov_base: buffer.cast_mut(), iov_len: len }, &mut desc, 1, to, context) }
}

unsafe extern "C" fn sendv(
    ep: *mut fid_ep,
    parts: *const iovec,
    _desc: *mut *mut c_void,
    count: usize,
    to: fi_addr_t,
    context: *mut c_void,
) -> isize {
    // SAFETY: the contract of fi_msg(3).
    unsafe {
        enter(ep, |ep: &DgramEndpoint| {
            ep.send(array(parts, count), None, to, context, ep.transmit.flags(None))
        }) as isize
    }
}

unsafe extern "C" fn sendmsg(ep: *mut fid_ep, msg: *const fi_msg, flags: u64) -> isize {
    // SAFETY: the contract of fi_msg(3).
    unsafe {
        let fi_msg { msg_iov, iov_count, addr, context, data, .. } = *msg;
        let send = |ep: &DgramEndpoint| {
            let run = (flags & SEND_RUN != 0).then_some(RunOptions {
                segment: usize::from(data as u16),
                is_ect: flags & SEND_NOT_ECT == 0,
                source_port: (data >> SOURCE_PORT_SHIFT) as u8,
            });
            let flags = ep.transmit.flags(Some(if run.is_some() {
                flags & !(SEND_RUN | SEND_NOT_ECT)
            } else {
                flags
            }));
            ep.send(array(msg_iov, iov_count), run, addr, context, flags)
        };
        enter(ep, send) as isize
    }
}

unsafe extern "C" fn inject(ep: *mut fid_ep, buffer: *const c_void, len: usize, to: fi_addr_t) -> isize {
    let part = iovec { iov_base: buffer.cast_mut(), iov_len: len };
    // SAFETY: the contract of fi_msg(3).
    unsafe { enter(ep, |ep: &DgramEndpoint| ep.send(&[part], None, to, ptr::null_mut(), FI_INJECT)) as isize }
}

unsafe extern "C" fn ops_open(
    _ep: *mut fid,
    name: *const c_char,
    _flags: u64,
    out: *mut *mut c_void,
    _context: *mut c_void,
) -> c_int {
    // SAFETY: the contract of `fi_open_ops`: `name` is a C string and `out` is writable.
    status_of(|| unsafe {
        require(!name.is_null() && CStr::from_ptr(name) == extension::NAME, Errno::UNSUPPORTED)?;
        out.write(table(&EXTENSION).cast());
        Ok(())
    })
}

unsafe extern "C" fn set_socket_buffer(ep: *mut fid_ep, bytes: usize) -> c_int {
    // SAFETY: `ep` is the endpoint that gave out this table.
    unsafe {
        enter(ep, |ep: &DgramEndpoint| {
            ep.socket.set_buffers(bytes);
            Ok(())
        })
    }
}

unsafe extern "C" fn sweep(ep: *mut fid_ep) -> c_int {
    // SAFETY: `ep` is the endpoint that gave out this table.
    unsafe { enter(ep, |ep: &DgramEndpoint| require(!ep.sender.borrow_mut().sweep(), Errno::AGAIN)) }
}

unsafe extern "C" fn set_options(ep: *mut fid_ep, options: SocketOptions) -> c_int {
    // SAFETY: `ep` is the endpoint that gave out this table.
    unsafe {
        enter(ep, |ep: &DgramEndpoint| {
            require(options.dscp < 64, Errno::INVALID)?;
            if options.dscp > 0 {
                ep.socket.set_dscp(options.dscp);
            }
            if options.busy_poll {
                ep.socket.enable_busy_poll();
            }
            ep.sender.borrow_mut().sources.range = options.first_port..=options.last_port;
            Ok(())
        })
    }
}

unsafe extern "C" fn sense_congestion(ep: *mut fid_ep) -> c_int {
    // SAFETY: `ep` is the endpoint that gave out this table.
    unsafe {
        enter(ep, |ep: &DgramEndpoint| {
            ep.socket.describe_arrivals();
            ep.socket.enable_ect();
            Ok(())
        })
    }
}

unsafe extern "C" fn describe_arrivals(ep: *mut fid_ep) -> c_int {
    // SAFETY: `ep` is the endpoint that gave out this table.
    unsafe {
        enter(ep, |ep: &DgramEndpoint| {
            ep.socket.describe_arrivals();
            Ok(())
        })
    }
}

unsafe extern "C" fn set_reading(ep: *mut fid_ep, reading: Reading) -> c_int {
    // SAFETY: `ep` is the endpoint that gave out this table.
    unsafe { enter(ep, |ep: &DgramEndpoint| ep.receiver.borrow_mut().set_reading(reading)) }
}

unsafe extern "C" fn status(ep: *mut fid_ep, out: *mut SocketStatus) -> c_int {
    // SAFETY: `ep` is the endpoint that gave out this table, and `out` is writable.
    unsafe {
        enter(ep, |ep: &DgramEndpoint| {
            let (gso, gro) = (ep.sender.borrow().gso(), ep.receiver.borrow().gro());
            out.write(SocketStatus { receive_buffer: ep.socket.receive_buffer(), gso, gro });
            Ok(())
        })
    }
}
