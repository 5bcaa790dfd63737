//! The application's memory for one operation.

use libc::iovec;

use super::IOV_LIMIT;
use crate::ofi::object::{Errno, Result, require};
use crate::system::Span;

const NO_PART: iovec = iovec { iov_base: std::ptr::null_mut(), iov_len: 0 };

/// What is left of an operation's buffer. It is used up from the front.
#[derive(Clone)]
pub struct Buffer {
    parts: [iovec; IOV_LIMIT],
    next: usize,
    len: usize,
    is_used: bool,
}

/// The total length of `parts`, unless they are too many or too long.
#[inline]
pub fn total_len(parts: &[iovec]) -> Result<usize> {
    require(parts.len() <= IOV_LIMIT, Errno::INVALID)?;
    let len = parts.iter().fold(0, |len, part| part.iov_len.saturating_add(len));
    require(len <= isize::MAX as usize, Errno(libfabric_sys::FI_EMSGSIZE)).map(|()| len)
}

impl Buffer {
    /// # Safety
    /// The memory of `parts` stays valid while the buffer, or any span from it, is used: writable too,
    /// if either is filled.
    #[inline]
    pub unsafe fn new(parts: &[iovec]) -> Result<Buffer> {
        let len = total_len(parts)?;
        Ok(Buffer {
            parts: std::array::from_fn(|index| *parts.get(index).unwrap_or(&NO_PART)),
            next: 0,
            len,
            is_used: false,
        })
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether any bytes have been split off.
    #[inline]
    pub fn is_used(&self) -> bool {
        self.is_used
    }

    /// Takes up to `most` bytes that lie together.
    #[inline]
    fn take(&mut self, most: usize) -> iovec {
        while self.parts[self.next].iov_len == 0 && self.len > 0 {
            self.next += 1;
        }
        let part = &mut self.parts[self.next];
        let taken = iovec { iov_base: part.iov_base, iov_len: part.iov_len.min(most) };
        part.iov_base = part.iov_base.wrapping_byte_add(taken.iov_len);
        part.iov_len -= taken.iov_len;
        self.len -= taken.iov_len;
        taken
    }

    /// Takes up to `most` bytes that lie together, as a buffer of their own.
    pub fn split(&mut self, most: usize) -> Buffer {
        let mut parts = [NO_PART; IOV_LIMIT];
        parts[0] = self.take(most);
        self.is_used |= most > 0;
        Buffer { parts, next: 0, len: parts[0].iov_len, is_used: false }
    }

    /// Takes up to `most` bytes that lie together, for the engine. Also gives their number.
    pub fn span(&mut self, most: usize) -> (Span, usize) {
        let part = self.take(most);
        // SAFETY: promised to `new`.
        (unsafe { Span::new(part.iov_base.cast(), part.iov_len) }, part.iov_len)
    }

    /// Writes what fits of `bytes`.
    #[inline]
    pub fn fill(&mut self, mut bytes: &[u8]) {
        while !bytes.is_empty() && self.len > 0 {
            let part = self.take(bytes.len());
            // SAFETY: writable, as promised to `new`. `bytes` are in our own memory.
            unsafe { part.iov_base.cast::<u8>().copy_from_nonoverlapping(bytes.as_ptr(), part.iov_len) };
            bytes = &bytes[part.iov_len..];
        }
    }

    pub fn into_vec(mut self) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(self.len);
        while self.len > 0 {
            bytes.extend_from_slice(self.span(self.len).0.bytes());
        }
        bytes
    }

    #[inline]
    pub fn start(&self) -> *mut std::ffi::c_void {
        self.parts[self.next].iov_base
    }
}
