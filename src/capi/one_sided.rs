//! Regions, and the operations on them.

use std::ffi::{c_int, c_uint, c_void};

use super::context::{Completion, DoneFn, Foreign};
use super::handles::Handle;
use super::status::{Fault, OK, PENDING};
use super::{output, span};
use crate::protocol::{Access, Peer, Target};
use crate::wire::Update;

/// Only the completion tells of a refusal, so it is not optional.
fn completion(done: Option<DoneFn>, arg: *mut c_void) -> Result<Completion, Fault> {
    Ok(Completion::new(Some(done.ok_or(Fault::Null("done"))?), arg))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn seqlane_register(
    context: Handle,
    base: *mut c_void,
    length: usize,
    rights: c_uint,
    key: *mut u64,
) -> c_int {
    context.enter(|context| {
        let key = output(key, "key")?;
        if rights & !Access::ALL.0 != 0 {
            return Err(Fault::Argument("`rights` may hold only SEQLANE_ALLOW_* flags"));
        }
        // SAFETY: the caller keeps the memory until it deregisters it, and `key` is its place for the result.
        unsafe { key.write(context.engine.register(span(base, length, "base")?, Access(rights))?) };
        Ok(OK)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn seqlane_offer(
    context: Handle,
    peer: u64,
    data: *const c_void,
    length: usize,
    key: *mut u64,
) -> c_int {
    context.enter(|context| {
        let key = output(key, "key")?;
        // SAFETY: the caller keeps the memory until it deregisters it, and `key` is its place for the result.
        unsafe { key.write(context.engine.offer(Peer(peer), span(data, length, "data")?)?) };
        Ok(OK)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn seqlane_deregister(context: Handle, key: u64) -> c_int {
    context.enter(|context| Ok(context.engine.deregister(key).map(|()| OK)?))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn seqlane_put(
    context: Handle,
    peer: u64,
    key: u64,
    offset: u64,
    data: *const c_void,
    length: usize,
    done: Option<DoneFn>,
    arg: *mut c_void,
) -> c_int {
    context.enter(|context| {
        // SAFETY: the caller keeps the bytes until the completion.
        let source = unsafe { span(data, length, "data") }?;
        context.engine.put(Target { peer: Peer(peer), key, offset }, source, completion(done, arg)?)?;
        Ok(PENDING)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn seqlane_get(
    context: Handle,
    peer: u64,
    key: u64,
    offset: u64,
    data: *mut c_void,
    length: usize,
    done: Option<DoneFn>,
    arg: *mut c_void,
) -> c_int {
    context.enter(|context| {
        // SAFETY: the caller keeps the bytes, writable, until the completion.
        let destination = unsafe { span(data, length, "data") }?;
        context.engine.get(Target { peer: Peer(peer), key, offset }, destination, completion(done, arg)?)?;
        Ok(PENDING)
    })
}

fn atomic(
    context: Handle,
    target: Target,
    update: Update,
    old: *mut u64,
    done: Option<DoneFn>,
    arg: *mut c_void,
) -> c_int {
    context.enter(|context| {
        context.engine.update(target, update, Completion { old: Foreign(old), ..completion(done, arg)? })?;
        Ok(PENDING)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn seqlane_fetch_add(
    context: Handle,
    peer: u64,
    key: u64,
    offset: u64,
    addend: u64,
    old: *mut u64,
    done: Option<DoneFn>,
    arg: *mut c_void,
) -> c_int {
    atomic(context, Target { peer: Peer(peer), key, offset }, Update::fetch_add(addend), old, done, arg)
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn seqlane_compare_swap(
    context: Handle,
    peer: u64,
    key: u64,
    offset: u64,
    compare: u64,
    value: u64,
    old: *mut u64,
    done: Option<DoneFn>,
    arg: *mut c_void,
) -> c_int {
    atomic(
        context,
        Target { peer: Peer(peer), key, offset },
        Update::compare_swap(compare, value),
        old,
        done,
        arg,
    )
}
