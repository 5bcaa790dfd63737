//! One connection's socket.

use std::ffi::{c_int, c_long};
use std::io;
use std::net::Shutdown;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use libc::iovec;
use nix::sys::epoll::{Epoll, EpollEvent, EpollFlags};
use smallvec::SmallVec;

use super::status::TcpInfo;
use crate::link::{Ending, MOST_PARTS, Place, Socket, Status};

/// Memory that the kernel can write to.
///
/// # Safety
/// `pointer` checks the range, and returns the address of that many writable bytes.
pub unsafe trait RawMemory {
    fn pointer(&mut self, range: Range<usize>) -> *mut u8;
}

/// The data path calls through `libc::syscall`. The named wrappers are cancellation points, and cost more.
#[inline]
fn outcome(result: c_long) -> io::Result<usize> {
    usize::try_from(result).map_err(|_| io::Error::last_os_error())
}

pub struct TcpSocket {
    socket: socket2::Socket,
    epoll: Arc<Epoll>,
    owner: u64,
    awaits_room: bool,
}

impl TcpSocket {
    pub(super) fn new(socket: socket2::Socket, epoll: Arc<Epoll>, owner: u64) -> io::Result<TcpSocket> {
        epoll.add(&socket, EpollEvent::new(EpollFlags::EPOLLIN, owner))?;
        Ok(TcpSocket { socket, epoll, owner, awaits_room: false })
    }

    fn update_watch(&self) {
        let room = if self.awaits_room { EpollFlags::EPOLLOUT } else { EpollFlags::empty() };
        // It allocates nothing, and so cannot fail.
        let _ = self.epoll.modify(&self.socket, &mut EpollEvent::new(EpollFlags::EPOLLIN | room, self.owner));
    }

    /// # Safety
    /// `call` is `sendmsg` or `recvmsg`, and may read or write the memory of `iovs`.
    #[inline]
    unsafe fn transfer(&self, call: c_long, iovs: &[iovec], flags: c_int) -> io::Result<usize> {
        // SAFETY: the caller's promise, and all zeroes is a valid message header.
        unsafe {
            let mut message: libc::msghdr = std::mem::zeroed();
            (message.msg_iov, message.msg_iovlen) = (iovs.as_ptr().cast_mut(), iovs.len() as _);
            outcome(libc::syscall(call, self.socket.as_raw_fd(), &mut message, flags))
        }
    }

    /// A call that failed has moved no bytes, if it only could not just now.
    #[inline]
    fn judge(&self, error: io::Error) -> Result<usize, Ending> {
        match error.raw_os_error().unwrap_or(0) {
            libc::EAGAIN | libc::EINTR => Ok(0),
            libc::ECONNRESET | libc::EPIPE => Err(Ending::Closed),
            // An ICMP error gives the same number as a reset, but is no segment.
            libc::ECONNREFUSED if TcpInfo::of(&self.socket).segments_received() > 0 => Err(Ending::Refused),
            other => Err(Ending::Failed(other)),
        }
    }
}

impl<M: RawMemory> Socket<M> for TcpSocket {
    fn set_owner(&mut self, owner: u64) {
        self.owner = owner;
        self.update_watch();
    }

    #[inline]
    fn write(&mut self, parts: &[&[u8]]) -> Result<usize, Ending> {
        let part = |part: &&[u8]| iovec { iov_base: part.as_ptr().cast_mut().cast(), iov_len: part.len() };
        let iovs: SmallVec<[_; MOST_PARTS]> = parts.iter().map(part).collect();
        // SAFETY: the iovecs are those of `parts`, which a send only reads.
        let written = unsafe { self.transfer(libc::SYS_sendmsg, &iovs, libc::MSG_NOSIGNAL) };
        let written = written.or_else(|error| self.judge(error))?;
        let is_short = written < parts.iter().map(|part| part.len()).sum();
        if std::mem::replace(&mut self.awaits_room, is_short) != is_short {
            self.update_watch();
        }
        Ok(written)
    }

    #[inline]
    fn read(&mut self, mut place: Option<Place<'_, M>>, rest: &mut [u8]) -> Result<usize, Ending> {
        let start = place.as_mut().map(|place| match place {
            Place::Memory(memory, range) => memory.pointer(range.clone()),
            Place::Bytes(bytes) => bytes.as_mut_ptr(),
            Place::Append(bytes, len) => bytes.spare_capacity_mut()[..*len].as_mut_ptr().cast(),
        });
        let room = place.as_ref().map_or(0, Place::size);
        let rest = iovec { iov_base: rest.as_mut_ptr().cast(), iov_len: rest.len() };
        // SAFETY: `room` bytes at `start` are writable, as `rest` is.
        let count = unsafe {
            match start {
                Some(start) => self.transfer(
                    libc::SYS_recvmsg,
                    &[iovec { iov_base: start.cast(), iov_len: room }, rest],
                    0,
                ),
                None => outcome(libc::syscall(
                    libc::SYS_recvfrom,
                    self.socket.as_raw_fd(),
                    rest.iov_base,
                    rest.iov_len,
                    0,
                    0usize,
                    0usize,
                )),
            }
        };
        let count = match count {
            Ok(0) => return Err(Ending::Closed),
            Ok(count) => count,
            Err(error) => return self.judge(error),
        };
        if let Some(Place::Append(bytes, _)) = place {
            // SAFETY: the kernel has written that much of the spare capacity.
            unsafe { bytes.set_len(bytes.len() + count.min(room)) };
        }
        Ok(count)
    }

    fn status(&self) -> Status {
        TcpInfo::of(&self.socket).status()
    }
}

impl Drop for TcpSocket {
    /// Closing alone would do neither while a forked child has a copy.
    fn drop(&mut self) {
        let _ = self.epoll.delete(&self.socket);
        let _ = self.socket.shutdown(Shutdown::Write);
    }
}
