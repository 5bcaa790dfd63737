//! Moving a peer's traffic to a carrier of the caller's.

use std::ffi::{c_int, c_void};

use super::handles::Handle;
use super::span;
use super::status::OK;
use crate::protocol::Peer;

type CarryFn = unsafe extern "C" fn(*mut c_void, *const c_void, usize);

#[unsafe(no_mangle)]
pub unsafe extern "C" fn seqlane_hand_over(
    context: Handle,
    peer: u64,
    carry: Option<CarryFn>,
    arg: *mut c_void,
) -> c_int {
    let mut pieces = Vec::new();
    let status = context.enter(|context| {
        pieces = context.engine.hand_over(Peer(peer), carry.is_some())?;
        Ok(OK)
    });
    if let Some(carry) = carry {
        // SAFETY: the caller's own function and argument; the piece outlives the call.
        pieces.into_iter().for_each(|piece| unsafe { carry(arg, piece.as_ptr().cast(), piece.len()) });
    }
    status
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn seqlane_take_piece(
    context: Handle,
    peer: u64,
    piece: *const c_void,
    length: usize,
) -> c_int {
    context.enter(|context| {
        // SAFETY: the bytes are read only during the call.
        let piece = unsafe { span(piece, length, "piece") }?;
        context.engine.take_piece(Peer(peer), piece.bytes())?;
        Ok(OK)
    })
}
