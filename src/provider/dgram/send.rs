//! The send side: datagrams posted with `FI_MORE` share GSO messages and one system call.

use std::ffi::{c_uint, c_void};
use std::{mem, ptr};

use libc::{iovec, mmsghdr, msghdr};
use libfabric_sys::*;

use super::socket::{Socket, outcome};
use crate::provider::av::Av;
use crate::provider::cq::Completions;
use crate::provider::object::{Errno, Result, array};

/// The most datagrams that wait for one flush.
pub const BATCH: usize = 256;
/// Kernels before 6.9 take no more in one message.
const GSO_SEGMENTS: usize = 64;
/// With its Ethernet, IP and UDP headers a message must stay under 64 KiB, or the kernel cuts it up
/// in software.
const GSO_BYTES_V4: usize = 65493;
const GSO_BYTES_V6: usize = GSO_BYTES_V4 - 20;

/// One posted datagram, until it has left.
pub struct Posted {
    pub context: *mut c_void,
    /// Whether success is reported. Failure always is.
    pub report: bool,
}

/// The control message `UDP_SEGMENT`.
#[repr(C)]
#[derive(Clone, Copy)]
struct SegmentSize {
    header: libc::cmsghdr,
    bytes: u16,
    /// Spelt out, so that the kernel is given no undefined bytes.
    padding: [u8; 6],
}

/// Datagrams for one destination that the kernel takes as one. All but the last are of one size.
#[derive(Clone, Copy)]
struct Message {
    route: fi_addr_t,
    to: SocketName,
    segment: SegmentSize,
    datagrams: usize,
    bytes: usize,
    first_iov: usize,
    iovs: usize,
}

pub struct Sender {
    gso: bool,
    gso_bytes: usize,
    messages: Vec<Message>,
    iovs: Vec<iovec>,
    posted: Vec<Posted>,
    /// How many messages, and datagrams, a flush has dealt with.
    messages_done: usize,
    posted_done: usize,
    /// The messages point into `copy`, not at the application's buffers.
    copied: bool,
    copy: Vec<u8>,
    /// The first datagram of a message that was refused whole. If it passes alone, GSO was the cause.
    trial: Option<usize>,
    headers: Vec<mmsghdr>,
}

impl Sender {
    pub fn new(socket: &Socket) -> Sender {
        Sender {
            gso: socket.knows_gso(),
            gso_bytes: if socket.name.is_ipv4() { GSO_BYTES_V4 } else { GSO_BYTES_V6 },
            messages: Vec::new(),
            iovs: Vec::new(),
            posted: Vec::new(),
            messages_done: 0,
            posted_done: 0,
            copied: false,
            copy: Vec::new(),
            trial: None,
            headers: Vec::new(),
        }
    }

    pub fn gso(&self) -> bool {
        self.gso
    }

    #[inline]
    pub fn is_idle(&self) -> bool {
        self.posted.is_empty()
    }

    /// False while the batch is full, or the rest of the last one waits for room in the socket.
    #[inline]
    pub fn has_room(&self) -> bool {
        !self.copied && self.posted.len() < BATCH
    }

    /// Adds a datagram of `len` bytes, at most 65535, to the batch, which must have room.
    ///
    /// # Safety
    /// The memory of `parts` stays readable until the next `flush` returns.
    #[inline(always)]
    pub unsafe fn queue(
        &mut self,
        av: &Av,
        route: fi_addr_t,
        parts: &[iovec],
        len: usize,
        posted: Posted,
    ) -> Result {
        if !(self.gso && matches!(self.messages.last(), Some(last) if last.takes(route, len, self.gso_bytes)))
        {
            self.open_message(av, route, parts, len)?;
        }
        let last = self.messages.len() - 1;
        let message = &mut self.messages[last];
        for part in parts.iter().filter(|part| part.iov_len > 0) {
            match self.iovs.last_mut() {
                Some(tail) if tail.iov_base.wrapping_byte_add(tail.iov_len) == part.iov_base => {
                    tail.iov_len += part.iov_len;
                }
                _ => self.iovs.push(*part),
            }
        }
        message.iovs = self.iovs.len() - message.first_iov;
        message.datagrams += 1;
        message.bytes += len;
        self.posted.push(posted);
        Ok(())
    }

    /// Out of line, to keep the code for the other datagrams of a run short.
    #[inline(never)]
    fn open_message(&mut self, av: &Av, route: fi_addr_t, parts: &[iovec], len: usize) -> Result {
        self.messages.push(Message::empty(route, av.name(route)?, len, self.iovs.len()));
        // The first part grows this iovec, and so cannot grow the last one of another message.
        let iov_base = parts.first().map_or(ptr::null_mut(), |part| part.iov_base);
        self.iovs.push(iovec { iov_base, iov_len: 0 });
        Ok(())
    }

    /// Sends the batch. What finds the socket full is copied, and left for the next flush.
    pub fn flush(&mut self, socket: &Socket, completions: &mut Completions) {
        while self.messages_done < self.messages.len() {
            match self.transmit(socket) {
                Ok(messages) => (0..messages).for_each(|_| self.finish_message(None, completions)),
                Err(Errno(libc::EINTR)) => {}
                Err(Errno::AGAIN) => return self.copy_rest(),
                Err(Errno(libc::EIO | libc::EINVAL | libc::EMSGSIZE | libc::EOPNOTSUPP))
                    if self.messages[self.messages_done].datagrams > 1 =>
                {
                    self.split_message();
                }
                Err(errno) => self.finish_message(Some(errno), completions),
            }
        }
        self.messages.clear();
        self.iovs.clear();
        self.posted.clear();
        (self.messages_done, self.posted_done, self.copied, self.trial) = (0, 0, false, None);
    }

    /// Makes the cheapest system call that carries what is left, and counts the messages it took.
    fn transmit(&mut self, socket: &Socket) -> Result<usize> {
        let fd = socket.fd();
        // SAFETY: the headers point into `self`, and the iovecs at memory promised to `queue` or in `copy`.
        unsafe {
            match &self.messages[self.messages_done..] {
                [lone @ Message { datagrams: 1, iovs: 1, .. }] => {
                    let (iovec { iov_base, iov_len }, to) = (self.iovs[lone.first_iov], lone.to.as_bytes());
                    outcome(libc::syscall(libc::SYS_sendto, fd, iov_base, iov_len, 0, to.as_ptr(), to.len()))
                        .map(|_| 1)
                }
                [lone] => {
                    outcome(libc::syscall(libc::SYS_sendmsg, fd, &lone.header(&self.iovs), 0)).map(|_| 1)
                }
                many => {
                    self.headers.clear();
                    let header =
                        |message: &Message| mmsghdr { msg_hdr: message.header(&self.iovs), msg_len: 0 };
                    self.headers.extend(many.iter().map(header));
                    outcome(libc::syscall(
                        libc::SYS_sendmmsg,
                        fd,
                        self.headers.as_mut_ptr(),
                        many.len() as c_uint,
                        0,
                    ))
                }
            }
        }
    }

    fn finish_message(&mut self, failure: Option<Errno>, completions: &mut Completions) {
        if self.trial == Some(self.messages_done) && failure.is_none() && mem::take(&mut self.gso) {
            let to = self.messages[self.messages_done].to.address().ip();
            log::info!("the route to {to} refuses UDP segmentation offload; sending without it");
        }
        let datagrams = self.messages[self.messages_done].datagrams;
        for posted in &self.posted[self.posted_done..][..datagrams] {
            let entry = || fi_cq_tagged_entry {
                op_context: posted.context,
                flags: FI_MSG | FI_SEND,
                ..Default::default()
            };
            match failure {
                Some(errno) => completions.fail(entry(), errno, 0),
                None if posted.report => completions.succeed(entry()),
                None => {}
            }
        }
        self.messages_done += 1;
        self.posted_done += datagrams;
    }

    /// Lets go of the application's buffers. Each message that is left becomes one iovec.
    #[cold]
    fn copy_rest(&mut self) {
        if mem::replace(&mut self.copied, true) {
            return;
        }
        let rest = &mut self.messages[self.messages_done..];
        self.copy.clear();
        // Reserved whole, so that the copy never moves under the iovecs.
        self.copy.reserve(rest.iter().map(|message| message.bytes).sum());
        for message in rest {
            let iov_base = self.copy.as_mut_ptr().wrapping_add(self.copy.len()).cast();
            for part in &self.iovs[message.first_iov..][..message.iovs] {
                // SAFETY: promised to `queue`, and this is the first flush since.
                self.copy.extend_from_slice(unsafe { array(part.iov_base.cast(), part.iov_len) });
            }
            self.iovs[message.first_iov] = iovec { iov_base, iov_len: message.bytes };
            message.iovs = 1;
        }
    }

    /// Replaces the next message with one for each of its datagrams.
    #[cold]
    fn split_message(&mut self) {
        self.copy_rest();
        let whole = self.messages[self.messages_done];
        let (base, segment) = (self.iovs[whole.first_iov].iov_base, usize::from(whole.segment.bytes));
        let singles = (0..whole.bytes).step_by(segment).map(|offset| {
            let bytes = segment.min(whole.bytes - offset);
            self.iovs.push(iovec { iov_base: base.wrapping_byte_add(offset), iov_len: bytes });
            Message { datagrams: 1, bytes, first_iov: self.iovs.len() - 1, ..whole }
        });
        self.messages.splice(self.messages_done..=self.messages_done, singles);
        self.trial = Some(self.messages_done);
    }
}

impl Message {
    /// Whether one more datagram can be a segment of this message.
    #[inline(always)]
    fn takes(&self, route: fi_addr_t, len: usize, gso_bytes: usize) -> bool {
        let segment = usize::from(self.segment.bytes);
        self.route == route
            && (1..=segment).contains(&len)
            && self.bytes == self.datagrams * segment
            && self.datagrams < GSO_SEGMENTS
            && self.bytes + len <= gso_bytes
    }

    #[inline]
    fn empty(route: fi_addr_t, to: SocketName, segment_bytes: usize, first_iov: usize) -> Message {
        // SAFETY: all zeroes is a valid `cmsghdr`.
        let mut header: libc::cmsghdr = unsafe { mem::zeroed() };
        header.cmsg_len = (size_of::<libc::cmsghdr>() + size_of::<u16>()) as _;
        header.cmsg_level = libc::SOL_UDP;
        header.cmsg_type = libc::UDP_SEGMENT;
        let segment = SegmentSize { header, bytes: segment_bytes as u16, padding: [0; 6] };
        Message { route, to, segment, datagrams: 0, bytes: 0, first_iov, iovs: 0 }
    }

    #[inline]
    fn header(&self, iovs: &[iovec]) -> msghdr {
        // SAFETY: all zeroes is a valid `msghdr`.
        let mut header: msghdr = unsafe { mem::zeroed() };
        header.msg_name = self.to.as_bytes().as_ptr().cast_mut().cast();
        header.msg_namelen = self.to.as_bytes().len() as _;
        header.msg_iov = iovs[self.first_iov..].as_ptr().cast_mut();
        header.msg_iovlen = self.iovs as _;
        if self.datagrams > 1 {
            header.msg_control = (&raw const self.segment).cast_mut().cast();
            header.msg_controllen = size_of::<SegmentSize>() as _;
        }
        header
    }
}
