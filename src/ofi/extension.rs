//! What libfabric's API cannot say, offered by `fi_open_ops` on a datagram endpoint.
//!
//! An endpoint that has this table also promises two things. Its sends complete in order. And once
//! a send call without `FI_MORE` has returned, or any send call has failed, it no longer reads the
//! buffer of any send: what the kernel did not take has been copied.

use std::ffi::{CStr, c_int};

use libfabric_sys::fid_ep;

pub const NAME: &CStr = c"seqlane_dgram_v1";

/// The `FI_OPT_MIN_MULTI_RECV` that turns GRO on, when set before `fi_enable`. Every receive must
/// then be a multi-receive buffer at least this long.
pub const GRO_BUFFER: usize = 1 << 16;
/// The most datagrams that the kernel merges into one read.
pub const GRO_DATAGRAMS: usize = 128;

/// A flag of `fi_sendmsg`: the one iovec holds a run of datagrams, back to back. Each has the size
/// in the low 16 bits of the message's `data`, but the last may be shorter. The completion is that of the last.
/// A run, even of one, is never joined to the send before it.
pub const SEND_RUN: u64 = 1 << 60;
/// A flag of `fi_sendmsg`, with `SEND_RUN`: the run is not ECN-capable, whatever the endpoint's others are.
pub const SEND_NOT_ECT: u64 = 1 << 61;
/// With `SEND_RUN`, the byte of `data` from this bit up says which source port the run leaves from. 0 is the
/// endpoint's own. Each other is opened at its first use, and receives nothing.
pub const SOURCE_PORT_SHIFT: u32 = 16;
/// The most datagrams in a run.
pub const RUN_DATAGRAMS: usize = 64;
/// The most that every kernel takes in one message. Old ones count the headers against their limit of 64.
pub const SAFE_RUN_DATAGRAMS: usize = 63;
/// The most bytes in a run. With its Ethernet, IPv6 and UDP headers a message must stay under 64 KiB,
/// or the kernel cuts it up in software.
pub const RUN_BYTES: usize = 65473;

/// What a receive completion stands for.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reading {
    Datagram,
    /// All the datagrams that the kernel merged, for a caller who can tell where each ends.
    Merged,
    /// As `Merged`, with nothing in `data`. This takes a faster system call.
    Bare,
}

/// In a receive completion's `data`: the datagram bore the CE mark.
pub const ARRIVAL_CONGESTED: u64 = 1 << 63;
/// In a receive completion's `data`: the nanoseconds that the datagram sat in the socket.
pub const ARRIVAL_WAITED: u64 = ARRIVAL_CONGESTED - 1;

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct SocketStatus {
    /// `SO_RCVBUF` as the kernel reports it.
    pub receive_buffer: usize,
    pub gso: bool,
    pub gro: bool,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct SocketOptions {
    /// Below 64.
    pub dscp: u8,
    /// A read that finds nothing polls the NIC's queue itself.
    pub busy_poll: bool,
    /// Further source ports are taken from this range. Both are 0 for any.
    pub first_port: u16,
    pub last_port: u16,
}

/// Each function returns 0 or a negative libfabric error. An option that the system refuses is warned
/// of and done without, and is no error.
#[repr(C)]
pub struct Ops {
    pub size: usize,
    /// Asks for `SO_RCVBUF` and `SO_SNDBUF`. The kernel caps the request silently.
    pub set_socket_buffer: unsafe extern "C" fn(*mut fid_ep, usize) -> c_int,
    /// Sends with ECT(0), and does what `describe_arrivals` does.
    pub sense_congestion: unsafe extern "C" fn(*mut fid_ep) -> c_int,
    pub set_reading: unsafe extern "C" fn(*mut fid_ep, Reading) -> c_int,
    pub status: unsafe extern "C" fn(*mut fid_ep, *mut SocketStatus) -> c_int,
    /// Fills `data` in receive completions.
    pub describe_arrivals: unsafe extern "C" fn(*mut fid_ep) -> c_int,
    /// Call it before the first send, and before `sense_congestion`.
    pub set_options: unsafe extern "C" fn(*mut fid_ep, SocketOptions) -> c_int,
    /// Closes the further sockets that have not sent since the last call. `-FI_EAGAIN` says that some are left.
    pub sweep: unsafe extern "C" fn(*mut fid_ep) -> c_int,
}
