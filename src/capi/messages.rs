//! Handlers, sends and progress.

use std::ffi::{c_int, c_uint, c_void};

use super::context::{Completion, DoneFn, Foreign};
use super::handlers::HandlerFn;
use super::handles::Handle;
use super::span;
use super::status::{Fault, OK, PENDING};
use crate::engine::Urgency;
use crate::protocol::{Peer, Sent};
use crate::system::Span;

const MOST_PARTS: usize = 1024;
pub const MORE: c_uint = 1;
pub const AT_ONCE: c_uint = 2;

fn urgency(flags: c_uint) -> Result<Urgency, Fault> {
    match flags {
        0 => Ok(Urgency::Normal),
        MORE => Ok(Urgency::More),
        AT_ONCE => Ok(Urgency::AtOnce),
        _ => Err(Fault::Argument("`flags` must be 0, SEQLANE_MORE or SEQLANE_AT_ONCE")),
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn seqlane_set_handler(
    context: Handle,
    tag: u8,
    handler: Option<HandlerFn>,
    arg: *mut c_void,
) -> c_int {
    context.enter(|context| {
        context.callbacks.handlers.set(tag, handler.map(|handler| (handler, Foreign(arg))));
        Ok(OK)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn seqlane_send(
    context: Handle,
    peer: u64,
    tag: u8,
    data: *const c_void,
    length: usize,
    flags: c_uint,
) -> c_int {
    context.enter(|context| {
        // SAFETY: the bytes are copied before the call returns.
        let data = unsafe { span(data, length, "data") }?;
        context.engine.send_copy(Peer(peer), tag, &[data], urgency(flags)?)?;
        Ok(OK)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn seqlane_sendv(
    context: Handle,
    peer: u64,
    tag: u8,
    parts: *const libc::iovec,
    count: usize,
    flags: c_uint,
    done: Option<DoneFn>,
    arg: *mut c_void,
) -> c_int {
    context.enter(|context| {
        let urgency = urgency(flags)?;
        if count > MOST_PARTS {
            return Err(Fault::Argument("a fragment may have only 1024 parts"));
        } else if count > 0 && parts.is_null() {
            return Err(Fault::Null("parts"));
        } else if done.is_none() && urgency != Urgency::AtOnce {
            return Err(Fault::Null("done"));
        }
        // SAFETY: `parts` has `count` entries, whose bytes the caller keeps until the completion. An
        // entry that `span` accepts is a valid `Span`, which has the same layout.
        let spans: &[Span] = unsafe {
            for index in 0..count {
                span((*parts.add(index)).iov_base, (*parts.add(index)).iov_len, "iov_base")?;
            }
            if count == 0 { &[] } else { std::slice::from_raw_parts(parts.cast(), count) }
        };
        let sent = context.engine.send(Peer(peer), tag, spans, urgency, Completion::new(done, arg))?;
        Ok(if sent == Sent::Complete { OK } else { PENDING })
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn seqlane_progress(context: Handle) -> c_int {
    context.enter(|context| {
        let mut handled = Ok(());
        let count = context.engine.progress(|upcall| handled = handled.and(context.callbacks.run(upcall)))?;
        handled.map_err(Fault::NoHandler)?;
        Ok(count.try_into().unwrap_or(c_int::MAX))
    })
}
