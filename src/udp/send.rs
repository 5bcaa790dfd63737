//! The send side: datagrams posted with `FI_MORE` share GSO messages and one system call.

use std::ffi::{c_uint, c_void};
use std::os::fd::RawFd;
use std::sync::Once;
use std::{mem, ptr};

use libc::{iovec, mmsghdr, msghdr};
use libfabric_sys::*;

use super::connected::ConnectedSockets;
use super::socket::{NotEct, Socket, outcome};
use super::sources::SourcePorts;
use crate::ofi::cq::Completions;
use crate::ofi::extension::{RUN_BYTES, SAFE_RUN_DATAGRAMS};
use crate::ofi::object::{Errno, Result, array};

/// A batch takes no more posts once it has this many datagrams.
pub const BATCH: usize = 256;

/// A send as it is posted: one datagram, or a run of them in one part.
pub struct Post<'a> {
    pub route: fi_addr_t,
    pub to: SocketName,
    pub parts: &'a [iovec],
    pub bytes: usize,
    /// The size of each datagram but the last: at most `bytes`, and at most 65535.
    pub segment: usize,
    /// It may become one more segment of the post before it.
    pub may_join: bool,
    /// It is not ECN-capable, although the socket is.
    pub clears_ect: bool,
    pub source_port: u8,
    pub context: *mut c_void,
    /// Whether success is reported. Failure always is.
    pub report: bool,
}

/// What is kept of a post until it has left.
struct PostedSend {
    /// Its last datagram's place in the batch.
    position: usize,
    context: *mut c_void,
    report: bool,
}

fn entry(context: *mut c_void) -> fi_cq_tagged_entry {
    fi_cq_tagged_entry { op_context: context, flags: FI_MSG | FI_SEND, ..Default::default() }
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

/// A message's control messages. It passes on those that it needs.
#[repr(C)]
#[derive(Clone, Copy)]
struct SendControl {
    segment: SegmentSize,
    not_ect: NotEct,
}

/// Datagrams for one destination that the kernel takes as one. All but the last are of one size.
#[derive(Clone, Copy)]
struct GsoMessage {
    route: fi_addr_t,
    to: SocketName,
    control: SendControl,
    clears_ect: bool,
    source_port: u8,
    datagrams: usize,
    bytes: usize,
    first_iov: usize,
    iovs: usize,
}

/// The socket that a message leaves by.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Exit {
    fd: RawFd,
    is_connected: bool,
}

pub struct Sender {
    gso: bool,
    pub sources: SourcePorts,
    connected: ConnectedSockets,
    messages: Vec<GsoMessage>,
    iovs: Vec<iovec>,
    posted: Vec<PostedSend>,
    datagrams: usize,
    /// How much of the batch a flush has dealt with.
    messages_done: usize,
    datagrams_done: usize,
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
            sources: SourcePorts::default(),
            connected: ConnectedSockets::default(),
            messages: Vec::new(),
            iovs: Vec::new(),
            posted: Vec::new(),
            datagrams: 0,
            messages_done: 0,
            datagrams_done: 0,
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

    /// Closes the sockets that have not been used since the last call. Returns whether the next call may have work.
    pub fn sweep(&mut self) -> bool {
        !self.is_idle() || self.sources.sweep() | self.connected.sweep()
    }

    #[inline]
    pub fn is_idle(&self) -> bool {
        self.posted.is_empty()
    }

    /// False while the batch is full, or the rest of the last one waits for room in the socket.
    #[inline]
    pub fn has_room(&self) -> bool {
        !self.copied && self.datagrams < BATCH
    }

    /// Adds `post` to the batch, which must have room.
    ///
    /// # Safety
    /// The memory of its parts stays readable until the next `flush` returns.
    #[inline]
    pub unsafe fn queue(&mut self, post: &Post<'_>, socket: &Socket) {
        self.sources.prepare(post.source_port, socket);
        match post.parts {
            [run] if !self.gso && post.segment < post.bytes => {
                for datagram in datagrams_of(*run, post.segment) {
                    let bytes = datagram.iov_len;
                    self.append(&Post { parts: &[datagram], bytes, segment: bytes, ..*post }, socket);
                }
            }
            _ => self.append(post, socket),
        }
        self.posted.push(PostedSend {
            position: self.datagrams - 1,
            context: post.context,
            report: post.report,
        });
    }

    fn append(&mut self, post: &Post<'_>, socket: &Socket) {
        let datagrams = if post.segment < post.bytes { post.bytes.div_ceil(post.segment) } else { 1 };
        if !(self.gso && datagrams == 1 && self.messages.last().is_some_and(|last| last.takes(post))) {
            self.messages.push(GsoMessage::empty(post, self.iovs.len(), socket));
            // The first part grows this iovec, and so cannot grow the last one of another message.
            let iov_base = post.parts.first().map_or(ptr::null_mut(), |part| part.iov_base);
            self.iovs.push(iovec { iov_base, iov_len: 0 });
        }
        for part in post.parts.iter().filter(|part| part.iov_len > 0) {
            match self.iovs.last_mut() {
                Some(tail) if tail.iov_base.wrapping_byte_add(tail.iov_len) == part.iov_base => {
                    tail.iov_len += part.iov_len;
                }
                _ => self.iovs.push(*part),
            }
        }
        let last = self.messages.len() - 1;
        let message = &mut self.messages[last];
        message.iovs = self.iovs.len() - message.first_iov;
        message.datagrams += datagrams;
        message.bytes += post.bytes;
        self.datagrams += datagrams;
    }

    /// Sends the batch. What finds the socket full is copied, and left for the next flush.
    pub fn flush(&mut self, socket: &Socket, completions: &mut Completions) {
        while self.messages_done < self.messages.len() {
            match self.transmit(socket) {
                Ok(messages) => (0..messages).for_each(|_| self.finish_message(socket, None, completions)),
                Err(Errno(libc::EINTR)) => {}
                Err(Errno::AGAIN) => return self.copy_rest(),
                Err(Errno(libc::EIO | libc::EINVAL | libc::EMSGSIZE | libc::EOPNOTSUPP))
                    if self.messages[self.messages_done].datagrams > 1 =>
                {
                    self.split_message();
                }
                Err(errno) => self.finish_message(socket, Some(errno), completions),
            }
        }
        self.messages.clear();
        self.iovs.clear();
        self.posted.clear();
        (self.datagrams, self.messages_done, self.datagrams_done, self.posted_done) = (0, 0, 0, 0);
        (self.copied, self.trial) = (false, None);
    }

    /// Makes one system call, for the next messages that share a socket, and counts those it took.
    /// All that go from one port to one destination take the same socket, or they could overtake each other.
    fn transmit(&mut self, socket: &Socket) -> Result<usize> {
        let left = &self.messages[self.messages_done..];
        let exit_of = |message: &GsoMessage| match self.sources.find(message.source_port) {
            Some(fd) => Exit { fd, is_connected: false },
            None => {
                let connected = self.connected.find(message.route, &message.to);
                Exit { fd: connected.unwrap_or(socket.fd()), is_connected: connected.is_some() }
            }
        };
        let exit = exit_of(&left[0]);
        let count = 1 + left[1..].iter().take_while(|message| exit_of(message) == exit).count();
        // SAFETY: the headers point into `self`, and the iovecs at memory promised to `queue` or in `copy`.
        unsafe {
            if count == 1 {
                return left[0].send(exit, &self.iovs).map(|_| 1);
            }
            let header =
                |message: &GsoMessage| mmsghdr { msg_hdr: message.header(exit, &self.iovs), msg_len: 0 };
            self.headers.clear();
            self.headers.extend(left[..count].iter().map(header));
            outcome(libc::syscall(libc::SYS_sendmmsg, exit.fd, self.headers.as_mut_ptr(), count as c_uint, 0))
        }
    }

    fn finish_message(&mut self, socket: &Socket, failure: Option<Errno>, completions: &mut Completions) {
        let GsoMessage { route, to, datagrams, .. } = self.messages[self.messages_done];
        if self.trial == Some(self.messages_done) && failure.is_none() && mem::take(&mut self.gso) {
            static WARNED: Once = Once::new();
            let (from, to) = (socket.name.address().ip(), to.address().ip());
            WARNED.call_once(|| {
                log::warn!(
                    "the route from {from} to {to} refuses UDP segmentation offload. Going on without GSO, \
                     which is slower. Try `ethtool -K INTERFACE tx on`, or turn the `gso` setting off."
                );
            });
        }
        for position in self.datagrams_done..self.datagrams_done + datagrams {
            let posted = self.posted.get(self.posted_done).filter(|posted| posted.position == position);
            match (failure, posted) {
                (Some(errno), _) => {
                    completions.fail(entry(posted.map_or(ptr::null_mut(), |posted| posted.context)), errno, 0)
                }
                (None, Some(posted)) if posted.report => completions.succeed(entry(posted.context)),
                (None, _) => {}
            }
            self.posted_done += usize::from(posted.is_some());
        }
        self.messages_done += 1;
        self.datagrams_done += datagrams;
        self.connected.note_send(route, &to, socket);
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
        let singles =
            datagrams_of(self.iovs[whole.first_iov], whole.control.segment.bytes.into()).map(|datagram| {
                self.iovs.push(datagram);
                GsoMessage { datagrams: 1, bytes: datagram.iov_len, first_iov: self.iovs.len() - 1, ..whole }
            });
        self.messages.splice(self.messages_done..=self.messages_done, singles);
        self.trial = Some(self.messages_done);
    }
}

fn datagrams_of(run: iovec, segment: usize) -> impl Iterator<Item = iovec> {
    (0..run.iov_len).step_by(segment).map(move |offset| iovec {
        iov_base: run.iov_base.wrapping_byte_add(offset),
        iov_len: segment.min(run.iov_len - offset),
    })
}

impl GsoMessage {
    /// Whether a posted datagram can be one more segment of this message.
    fn takes(&self, post: &Post<'_>) -> bool {
        let segment = usize::from(self.control.segment.bytes);
        post.may_join
            && !self.clears_ect
            && self.source_port == 0
            && self.route == post.route
            && (1..=segment).contains(&post.bytes)
            && self.bytes == self.datagrams * segment
            && self.datagrams < SAFE_RUN_DATAGRAMS
            && self.bytes + post.bytes <= RUN_BYTES
    }

    #[inline(always)]
    fn empty(post: &Post<'_>, first_iov: usize, socket: &Socket) -> GsoMessage {
        // SAFETY: all zeroes is a valid `cmsghdr`.
        let mut header: libc::cmsghdr = unsafe { mem::zeroed() };
        header.cmsg_len = (size_of::<libc::cmsghdr>() + size_of::<u16>()) as _;
        header.cmsg_level = libc::SOL_UDP;
        header.cmsg_type = libc::UDP_SEGMENT;
        let segment = SegmentSize { header, bytes: post.segment as u16, padding: [0; 6] };
        let (control, clears_ect) = (SendControl { segment, not_ect: NotEct::new(socket) }, post.clears_ect);
        GsoMessage {
            route: post.route,
            to: post.to,
            control,
            clears_ect,
            source_port: post.source_port,
            datagrams: 0,
            bytes: 0,
            first_iov,
            iovs: 0,
        }
    }

    #[inline(always)]
    fn is_segmented(&self) -> bool {
        self.bytes > self.control.segment.bytes.into()
    }

    /// What to tell the kernel of the destination: nothing, or it would look the route up again.
    #[inline(always)]
    fn destination(&self, exit: Exit) -> (*const u8, usize) {
        if exit.is_connected {
            (ptr::null(), 0)
        } else {
            (self.to.as_bytes().as_ptr(), self.to.as_bytes().len())
        }
    }

    /// Makes the cheapest system call that carries this message alone.
    ///
    /// # Safety
    /// The message's iovecs point at readable memory.
    #[inline(always)]
    unsafe fn send(&self, exit: Exit, iovs: &[iovec]) -> Result<usize> {
        let fd = exit.fd;
        // SAFETY: the caller's promise; the rest points into `self`.
        outcome(unsafe {
            if self.iovs == 1 && !self.is_segmented() && !self.clears_ect {
                let (iovec { iov_base, iov_len }, (to, to_len)) =
                    (iovs[self.first_iov], self.destination(exit));
                libc::syscall(libc::SYS_sendto, fd, iov_base, iov_len, 0, to, to_len)
            } else {
                libc::syscall(libc::SYS_sendmsg, fd, &self.header(exit, iovs), 0)
            }
        })
    }

    #[inline(always)]
    fn header(&self, exit: Exit, iovs: &[iovec]) -> msghdr {
        // SAFETY: all zeroes is a valid `msghdr`.
        let mut header: msghdr = unsafe { mem::zeroed() };
        let (to, to_len) = self.destination(exit);
        (header.msg_name, header.msg_namelen) = (to.cast_mut().cast(), to_len as _);
        header.msg_iov = iovs[self.first_iov..].as_ptr().cast_mut();
        header.msg_iovlen = self.iovs as _;
        let start = if self.is_segmented() { 0 } else { size_of::<SegmentSize>() };
        let end = if self.clears_ect { size_of::<SendControl>() } else { size_of::<SegmentSize>() };
        if start < end {
            header.msg_control = (&raw const self.control).cast_mut().wrapping_byte_add(start).cast();
            header.msg_controllen = (end - start) as _;
        }
        header
    }
}
