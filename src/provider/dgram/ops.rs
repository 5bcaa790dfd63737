//! The datagram endpoint's C tables.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr;

use libc::iovec;
use libfabric_sys::*;

use super::Endpoint;
use crate::provider::eq::EventQueue;
use crate::provider::extension::{self, Reading, SEND_RUN, SocketStatus};
use crate::provider::object::{
    Errno, Object, Result, UNSUPPORTED, array, copy_out, require, status_of, table, unsupported,
};

static FID_OPS: fi_ops = fi_ops {
    close: Some(Object::<Endpoint>::close),
    bind: Some(bind),
    control: Some(control),
    ops_open: Some(ops_open),
    ..unsupported()
};
static EP_OPS: fi_ops_ep =
    fi_ops_ep { cancel: Some(cancel), getopt: Some(getopt), setopt: Some(setopt), ..unsupported() };
static CM_OPS: fi_ops_cm = fi_ops_cm { getname: Some(getname), ..unsupported() };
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
};

pub fn header(context: *mut c_void) -> fid_ep {
    let none = table(&UNSUPPORTED);
    fid_ep {
        fid: Object::<Endpoint>::fid(&FID_OPS, context),
        ops: table(&EP_OPS),
        cm: table(&CM_OPS),
        msg: table(&MSG_OPS),
        rma: none.cast(),
        tagged: none.cast(),
        atomic: none.cast(),
        collective: none.cast(),
    }
}

/// Runs `call` on the endpoint, under its domain's lock.
///
/// # Safety
/// `handle` is an open datagram endpoint.
#[inline]
unsafe fn enter<H>(handle: *mut H, call: impl FnOnce(&Endpoint) -> Result) -> c_int {
    status_of(|| {
        // SAFETY: the caller's promise.
        let endpoint = unsafe { Object::<Endpoint>::of(handle) };
        let _lock = endpoint.domain.lock();
        call(endpoint)
    })
}

unsafe extern "C" fn bind(ep: *mut fid, other: *mut fid, flags: u64) -> c_int {
    // SAFETY: the contract of fi_endpoint(3).
    unsafe {
        enter(ep, |ep| {
            require(!ep.enabled.get(), Errno::BAD_STATE)?;
            match other.as_ref().ok_or(Errno::INVALID)?.fclass as u32 {
                FI_CLASS_AV => ep.bind_av(Object::share(other)?),
                FI_CLASS_CQ => ep.bind_cq(Object::share(other)?, flags),
                // A datagram endpoint has no events to report.
                FI_CLASS_EQ => Object::<EventQueue>::share(other).map(drop),
                _ => Err(Errno::UNSUPPORTED),
            }
        })
    }
}

unsafe extern "C" fn control(ep: *mut fid, command: c_int, _argument: *mut c_void) -> c_int {
    // SAFETY: the contract of fi_control(3).
    unsafe { enter(ep, |ep| if command as u32 == FI_ENABLE { ep.enable() } else { Err(Errno::UNSUPPORTED) }) }
}

unsafe extern "C" fn cancel(ep: *mut fid, context: *mut c_void) -> isize {
    let cancel = |ep: &Endpoint| {
        ep.receiver.borrow_mut().cancel(context, &mut ep.receive.cq()?.completions());
        Ok(())
    };
    // SAFETY: the contract of fi_endpoint(3).
    unsafe { enter(ep, cancel) as isize }
}

fn require_min_multi_recv(level: c_int, option: c_int) -> Result {
    require((level as u32, option as u32) == (FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV), Errno(FI_ENOPROTOOPT))
}

unsafe extern "C" fn getopt(
    ep: *mut fid,
    level: c_int,
    option: c_int,
    out: *mut c_void,
    len: *mut usize,
) -> c_int {
    // SAFETY: the contract of fi_endpoint(3).
    unsafe {
        enter(ep, |ep| {
            require_min_multi_recv(level, option)?;
            copy_out(&ep.receiver.borrow().min_multi_recv().to_ne_bytes(), out, len)
        })
    }
}

unsafe extern "C" fn setopt(
    ep: *mut fid,
    level: c_int,
    option: c_int,
    value: *const c_void,
    len: usize,
) -> c_int {
    // SAFETY: the contract of fi_endpoint(3).
    unsafe {
        enter(ep, |ep| {
            require_min_multi_recv(level, option)?;
            require(len == size_of::<usize>(), Errno::INVALID)?;
            ep.receiver.borrow_mut().set_min_multi_recv(value.cast::<usize>().read_unaligned())
        })
    }
}

unsafe extern "C" fn getname(ep: *mut fid, out: *mut c_void, len: *mut usize) -> c_int {
    // SAFETY: the contract of fi_cm(3).
    unsafe { enter(ep, |ep| copy_out(ep.socket.name.as_bytes(), out, len)) }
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
    unsafe { enter(ep, |ep| ep.post_receive(array(parts, count), context, ep.receive.flags(None))) as isize }
}

unsafe extern "C" fn recvmsg(ep: *mut fid_ep, msg: *const fi_msg, flags: u64) -> isize {
    // SAFETY: the contract of fi_msg(3).
    unsafe {
        let fi_msg { msg_iov, iov_count, context, .. } = *msg;
        enter(ep, |ep| ep.post_receive(array(msg_iov, iov_count), context, ep.receive.flags(Some(flags))))
            as isize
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
        enter(ep, |ep| ep.send(array(parts, count), None, to, context, ep.transmit.flags(None))) as isize
    }
}

unsafe extern "C" fn sendmsg(ep: *mut fid_ep, msg: *const fi_msg, flags: u64) -> isize {
    // SAFETY: the contract of fi_msg(3).
    unsafe {
        let fi_msg { msg_iov, iov_count, addr, context, data, .. } = *msg;
        let send = |ep: &Endpoint| {
            let segment = (flags & SEND_RUN != 0).then_some(data as usize);
            let flags = ep.transmit.flags(Some(flags & !SEND_RUN));
            ep.send(array(msg_iov, iov_count), segment, addr, context, flags)
        };
        enter(ep, send) as isize
    }
}

unsafe extern "C" fn inject(ep: *mut fid_ep, buffer: *const c_void, len: usize, to: fi_addr_t) -> isize {
    let part = iovec { iov_base: buffer.cast_mut(), iov_len: len };
    // SAFETY: the contract of fi_msg(3).
    unsafe { enter(ep, |ep| ep.send(&[part], None, to, ptr::null_mut(), FI_INJECT)) as isize }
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
    unsafe { enter(ep, |ep| ep.socket.set_buffers(bytes)) }
}

unsafe extern "C" fn sense_congestion(ep: *mut fid_ep) -> c_int {
    // SAFETY: `ep` is the endpoint that gave out this table.
    unsafe { enter(ep, |ep| ep.socket.sense_congestion()) }
}

unsafe extern "C" fn set_reading(ep: *mut fid_ep, reading: Reading) -> c_int {
    // SAFETY: `ep` is the endpoint that gave out this table.
    unsafe { enter(ep, |ep| ep.receiver.borrow_mut().set_reading(reading)) }
}

unsafe extern "C" fn status(ep: *mut fid_ep, out: *mut SocketStatus) -> c_int {
    // SAFETY: `ep` is the endpoint that gave out this table, and `out` is writable.
    unsafe {
        enter(ep, |ep| {
            let (gso, gro) = (ep.sender.borrow().gso(), ep.receiver.borrow().gro());
            out.write(SocketStatus { receive_buffer: ep.socket.receive_buffer()?, gso, gro });
            Ok(())
        })
    }
}
