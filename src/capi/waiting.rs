//! The blocking wait, the wake-up and the descriptor.

use std::ffi::c_int;

use super::handles::Handle;
use super::output;
use super::status::{Fault, OK};
use crate::engine::Upcall;
use crate::system::clock;
use crate::time::{NEVER, micros};

#[unsafe(no_mangle)]
pub extern "C" fn seqlane_wait(context: Handle, microseconds: i64) -> c_int {
    context.enter(|context| {
        let mut handled = Ok(());
        let upcall = |upcall: Upcall<'_, _>| handled = handled.and(context.callbacks.run(upcall));
        let count = match u64::try_from(microseconds) {
            Ok(0) => context.engine.look(upcall),
            Ok(time) => context.engine.wait(clock() + time * micros(1), upcall),
            Err(_) => context.engine.wait(NEVER, upcall),
        }?;
        handled.map_err(Fault::NoHandler)?;
        Ok(count.try_into().unwrap_or(c_int::MAX))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn seqlane_wake(context: Handle) -> c_int {
    context.enter(|context| Ok(context.engine.wake().map(|()| OK)?))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn seqlane_wait_fd(context: Handle, fd: *mut c_int) -> c_int {
    context.enter(|context| {
        let fd = output(fd, "fd")?;
        // SAFETY: not null, so the caller's place for the result.
        unsafe { fd.write(context.engine.descriptor()?) };
        Ok(OK)
    })
}
