//! Whether the process can spare a descriptor. They are the application's first.

use std::os::fd::RawFd;

use nix::sys::resource::{Resource, getrlimit};

use crate::link::Room;

/// So many are left for the application, or an eighth of its limit if that is less.
const RESERVE: u64 = 64;

/// `newest` has just been opened. The kernel gives out the lowest free number, so that tells about how many are in use.
pub fn room_for(newest: RawFd) -> Room {
    let limit = getrlimit(Resource::RLIMIT_NOFILE).map_or(u64::MAX, |(soft, _)| soft);
    match newest as u64 {
        used if used < limit / 2 => Room::Ample,
        used if used < limit - RESERVE.min(limit / 8) => Room::Scarce,
        _ => Room::None,
    }
}

/// Whether a socket that only adds speed may keep `newest`.
pub fn can_spare(newest: RawFd) -> bool {
    room_for(newest) == Room::Ample
}
