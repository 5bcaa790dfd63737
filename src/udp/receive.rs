//! The receive side: the kernel writes straight into posted buffers, many datagrams a call.

use std::collections::VecDeque;
use std::ffi::{c_int, c_uint, c_void};
use std::time::{SystemTime, UNIX_EPOCH};
use std::{iter, mem, ptr};

use libc::{iovec, mmsghdr, msghdr};
use libfabric_sys::*;

use super::IOV_LIMIT;
use super::socket::{Socket, outcome};
use crate::ofi::cq::{Completions, Cq};
use crate::ofi::extension::{ARRIVAL_CONGESTED, GRO_BUFFER, Reading};
use crate::ofi::object::{Errno, Result, require};

/// The most buffers that can be posted.
pub const QUEUE: usize = 1024;
/// The most reads in one system call.
const READS: usize = 8;
const CE: u8 = 0b11;

struct PostedBuffer {
    /// Of a multi-receive buffer, the one iovec is the part still free.
    iov: [iovec; IOV_LIMIT],
    iovs: usize,
    context: *mut c_void,
    /// `FI_COMPLETION` and `FI_MULTI_RECV`.
    flags: u64,
}

/// Room for the three control messages that we ask for.
#[repr(C, align(8))]
#[derive(Clone, Copy)]
struct ReceiveControl([u8; 96]);

/// What one read brought.
struct Read {
    /// Before any truncation.
    bytes: usize,
    /// The size of each datagram but the last.
    segment: usize,
    /// As the extension defines it.
    arrival: u64,
}

pub struct Receiver {
    buffers: VecDeque<PostedBuffer>,
    min_multi_recv: usize,
    gro: bool,
    reading: Reading,
    /// The last system call found nothing. What comes next is likely alone, and looking for a second would delay it.
    was_empty: bool,
    headers: [mmsghdr; READS],
    controls: [ReceiveControl; READS],
}

impl Receiver {
    pub fn new(max_datagram: usize) -> Receiver {
        Receiver {
            buffers: VecDeque::new(),
            min_multi_recv: max_datagram,
            gro: false,
            reading: Reading::Datagram,
            was_empty: true,
            // SAFETY: all zeroes is a valid `mmsghdr`.
            headers: unsafe { mem::zeroed() },
            controls: [ReceiveControl([0; 96]); READS],
        }
    }

    pub fn gro(&self) -> bool {
        self.gro
    }

    pub fn min_multi_recv(&self) -> usize {
        self.min_multi_recv
    }

    pub fn set_min_multi_recv(&mut self, bytes: usize) -> Result {
        require(!self.gro || bytes >= GRO_BUFFER, Errno::BAD_STATE)?;
        self.min_multi_recv = bytes;
        Ok(())
    }

    pub fn set_reading(&mut self, reading: Reading) -> Result {
        // Only then is each buffer one iovec.
        require(self.gro, Errno::BAD_STATE)?;
        self.reading = reading;
        Ok(())
    }

    /// A merged read loses what does not fit, so GRO is only for those who promise room for one.
    pub fn enable(&mut self, socket: &Socket) {
        self.gro = self.min_multi_recv >= GRO_BUFFER && socket.try_gro();
    }

    /// # Safety
    /// The memory of `parts` stays writable until its completion, or until the endpoint is closed.
    #[inline]
    pub unsafe fn post(&mut self, parts: &[iovec], context: *mut c_void, flags: u64) -> Result {
        let multi = flags & FI_MULTI_RECV != 0;
        let fits = match parts {
            [whole] if multi => !self.gro || whole.iov_len >= GRO_BUFFER,
            _ => !multi && !self.gro && parts.len() <= IOV_LIMIT,
        };
        require(fits, Errno::INVALID)?;
        require(self.buffers.len() < QUEUE, Errno::AGAIN)?;
        let unused = iovec { iov_base: ptr::null_mut(), iov_len: 0 };
        let iov = std::array::from_fn(|index| *parts.get(index).unwrap_or(&unused));
        let buffer = PostedBuffer { iov, iovs: parts.len(), context, flags };
        // Under GRO each read uses up a buffer, and the one that just came back is in the cache.
        if self.gro {
            self.buffers.push_front(buffer)
        } else {
            self.buffers.push_back(buffer)
        }
        Ok(())
    }

    pub fn cancel(&mut self, context: *mut c_void, completions: &mut Completions) {
        let position = self.buffers.iter().position(|buffer| buffer.context == context);
        if let Some(buffer) = position.and_then(|position| self.buffers.remove(position)) {
            let flags = FI_MSG | FI_RECV | (buffer.flags & FI_MULTI_RECV);
            let entry = fi_cq_tagged_entry { op_context: context, flags, ..Default::default() };
            completions.fail(entry, Errno(FI_ECANCELED), 0);
        }
    }

    /// Makes one system call.
    #[inline]
    pub fn poll(&mut self, socket: &Socket, cq: &Cq) {
        if self.reading == Reading::Bare {
            return self.poll_bare(socket, cq);
        }
        // An unconnected socket reports no errors of the network, so any failure means no data.
        let reads = self.read(socket).unwrap_or(0);
        self.was_empty = reads == 0;
        if reads > 0 {
            self.complete(reads, &mut cq.completions());
        }
    }

    #[inline]
    fn poll_bare(&mut self, socket: &Socket, cq: &Cq) {
        let Some(buffer) = self.buffers.front_mut() else { return };
        let (iovec { iov_base, iov_len }, none) = (buffer.iov[0], ptr::null_mut::<c_void>());
        // SAFETY: the memory was promised to `post`, and no address is asked for.
        let result = unsafe {
            libc::syscall(libc::SYS_recvfrom, socket.fd(), iov_base, iov_len, libc::MSG_TRUNC, none, none)
        };
        self.was_empty = result < 0;
        let Ok(bytes) = usize::try_from(result) else { return };
        if buffer.fill(
            &Read { bytes, segment: bytes, arrival: 0 },
            self.min_multi_recv,
            &mut cq.completions(),
        ) {
            self.buffers.pop_front();
        }
    }

    #[inline]
    fn read(&mut self, socket: &Socket) -> Result<usize> {
        let reads = self.buffers.len().min(if self.was_empty { 1 } else { READS });
        for index in 0..reads {
            let (header, buffer) = (&mut self.headers[index].msg_hdr, &mut self.buffers[index]);
            header.msg_iov = buffer.iov.as_mut_ptr();
            header.msg_iovlen = buffer.iovs as _;
            header.msg_control = (&raw mut self.controls[index]).cast();
            header.msg_controllen = size_of::<ReceiveControl>() as _;
        }
        let (fd, headers, no_timeout) =
            (socket.fd(), self.headers.as_mut_ptr(), ptr::null::<libc::timespec>());
        // SAFETY: the first `reads` headers point into `self`, and their iovecs at memory promised to `post`.
        outcome(unsafe {
            libc::syscall(libc::SYS_recvmmsg, fd, headers, reads as c_uint, libc::MSG_TRUNC, no_timeout)
        })
    }

    fn complete(&mut self, reads: usize, completions: &mut Completions) {
        let (mut now_ns, mut kept) = (None, 0);
        for header in &self.headers[..reads] {
            // SAFETY: the kernel has just filled the header.
            let mut read = unsafe { Read::parse(&header.msg_hdr, header.msg_len as usize, &mut now_ns) };
            if self.reading != Reading::Datagram {
                read.segment = read.bytes;
            }
            if self.buffers[kept].fill(&read, self.min_multi_recv, completions) {
                self.buffers.remove(kept);
            } else {
                kept += 1;
            }
        }
    }
}

impl PostedBuffer {
    /// Reports each datagram of `read`, and returns whether the buffer goes back to the application.
    #[inline(always)]
    fn fill(&mut self, read: &Read, min_multi_recv: usize, completions: &mut Completions) -> bool {
        let room: usize = self.iov[..self.iovs].iter().map(|part| part.iov_len).sum();
        let stored = read.bytes.min(room);
        let (multi, report) = (self.flags & FI_MULTI_RECV != 0, self.flags & FI_COMPLETION != 0);
        let mut entry = fi_cq_tagged_entry {
            op_context: self.context,
            flags: FI_MSG | FI_RECV,
            len: read.segment,
            buf: if multi { self.iov[0].iov_base } else { ptr::null_mut() },
            data: read.arrival,
            tag: 0,
        };
        let mut left = stored;
        while left > read.segment {
            if report {
                completions.succeed(entry);
            }
            entry.buf = entry.buf.wrapping_byte_add(read.segment);
            left -= read.segment;
        }
        entry.len = left;

        let released = !multi || room - stored < min_multi_recv.max(1);
        if !released {
            self.iov[0] =
                iovec { iov_base: self.iov[0].iov_base.wrapping_byte_add(stored), iov_len: room - stored };
        } else if multi {
            entry.flags |= FI_MULTI_RECV;
        }
        if stored < read.bytes {
            completions.fail(entry, Errno(FI_ETRUNC as c_int), read.bytes - stored);
        } else if report || (multi && released) {
            completions.succeed(entry);
        }
        released
    }
}

impl Read {
    /// `now_ns` keeps the time from one read of a system call to the next.
    ///
    /// # Safety
    /// `header` was filled by the kernel, and its control buffer is still there.
    unsafe fn parse(header: &msghdr, bytes: usize, now_ns: &mut Option<i64>) -> Read {
        let mut read = Read { bytes, segment: bytes, arrival: 0 };
        // SAFETY: the caller's promise; each message's type tells what its data is.
        unsafe {
            let first = libc::CMSG_FIRSTHDR(header).as_ref();
            for message in iter::successors(first, |&message| libc::CMSG_NXTHDR(header, message).as_ref()) {
                let data = libc::CMSG_DATA(message);
                let congested = |class: u8| if class & CE == CE { ARRIVAL_CONGESTED } else { 0 };
                match (message.cmsg_level, message.cmsg_type) {
                    (libc::SOL_UDP, libc::UDP_GRO) => {
                        read.segment = data.cast::<c_int>().read().max(1) as usize
                    }
                    (libc::SOL_IP, libc::IP_TOS) => read.arrival |= congested(*data),
                    (libc::SOL_IPV6, libc::IPV6_TCLASS) => {
                        read.arrival |= congested(data.cast::<c_int>().read() as u8)
                    }
                    (libc::SOL_SOCKET, libc::SCM_TIMESTAMPNS) => {
                        let stamp = data.cast::<libc::timespec>().read();
                        let arrived_ns = stamp.tv_sec * 1_000_000_000 + stamp.tv_nsec;
                        // The wall clock can step back.
                        read.arrival |=
                            (*now_ns.get_or_insert_with(wall_clock_ns) - arrived_ns).max(0) as u64;
                    }
                    _ => {}
                }
            }
        }
        read
    }
}

fn wall_clock_ns() -> i64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_nanos() as i64)
}
