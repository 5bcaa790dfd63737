//! What all of the provider's objects share: their layout, their lifetime, and the edge to C.

use std::cell::UnsafeCell;
use std::ffi::{c_char, c_int, c_void};
use std::ops::Deref;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::{io, ptr, slice};

use libfabric_sys::*;

/// A positive libfabric error number. Those under 256 are the system's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Errno(pub c_int);

impl Errno {
    pub const AGAIN: Errno = Errno(FI_EAGAIN);
    pub const INVALID: Errno = Errno(FI_EINVAL);
    pub const NO_DATA: Errno = Errno(FI_ENODATA);
    pub const UNSUPPORTED: Errno = Errno(FI_ENOSYS);
    pub const BAD_FLAGS: Errno = Errno(FI_EBADFLAGS as c_int);
    pub const BAD_STATE: Errno = Errno(FI_EOPBADSTATE as c_int);
    pub const TOO_SMALL: Errno = Errno(FI_ETOOSMALL as c_int);
}

impl From<io::Error> for Errno {
    fn from(error: io::Error) -> Self {
        Errno(error.raw_os_error().unwrap_or(FI_EOTHER as c_int))
    }
}

pub type Result<T = ()> = std::result::Result<T, Errno>;

#[inline]
pub fn require(condition: bool, otherwise: Errno) -> Result {
    if condition { Ok(()) } else { Err(otherwise) }
}

/// Runs a call that returns a count, and turns an error or a panic into a negative number.
#[inline(always)]
pub fn count_of(call: impl FnOnce() -> Result<usize>) -> isize {
    match catch_unwind(AssertUnwindSafe(call)) {
        Ok(Ok(count)) => count as isize,
        Ok(Err(Errno(errno))) => -errno as isize,
        Err(_) => -(FI_EOTHER as isize),
    }
}

/// As [`count_of`], for a call that returns 0 on success.
#[inline(always)]
pub fn status_of(call: impl FnOnce() -> Result) -> c_int {
    count_of(|| call().map(|()| 0)) as c_int
}

/// The state behind one kind of libfabric object.
pub trait ObjectState: Sized {
    /// The `fid_*` struct that the application sees. It starts with a `fid`.
    type Header;
    const CLASS: u32;

    /// The last call before `fi_close` drops the object. It is dropped even if this fails.
    fn finish(&mut self) -> Result {
        Ok(())
    }
}

/// A libfabric object. The application holds one reference, and each dependent object another.
#[repr(C)]
pub struct Object<T: ObjectState> {
    header: UnsafeCell<T::Header>,
    state: T,
}

// SAFETY: calls on a domain's objects are serialised, by the application under FI_THREAD_DOMAIN and
// by `Domain::lock` otherwise. Objects outside a domain lock for themselves.
unsafe impl<T: ObjectState> Send for Object<T> {}
// SAFETY: as above.
unsafe impl<T: ObjectState> Sync for Object<T> {}

impl<T: ObjectState> Object<T> {
    pub fn fid(ops: &'static fi_ops, context: *mut c_void) -> fid {
        fid { fclass: T::CLASS as usize, context, ops: table(ops) }
    }

    /// Makes the object and gives the application its reference.
    pub fn publish(header: T::Header, state: T) -> *mut T::Header {
        Arc::into_raw(Arc::new(Object { header: UnsafeCell::new(header), state })).cast_mut().cast()
    }

    /// # Safety
    /// `handle` came from `publish` for this kind, and stays open for `'a`.
    #[inline]
    pub unsafe fn of<'a, H>(handle: *mut H) -> &'a Self {
        // SAFETY: the header is the first field.
        unsafe { &*handle.cast() }
    }

    /// A new reference, which keeps the application from closing the object.
    ///
    /// # Safety
    /// `handle` is null or an open object of this provider.
    pub unsafe fn share<H>(handle: *mut H) -> Result<Arc<Self>> {
        // SAFETY: every object starts with a `fid`, whose class tells its kind.
        unsafe {
            let class = handle.cast::<fid>().as_ref().map(|fid| fid.fclass);
            require(class == Some(T::CLASS as usize), Errno::INVALID)?;
            Arc::increment_strong_count(handle.cast::<Self>());
            Ok(Arc::from_raw(handle.cast()))
        }
    }

    /// `fi_close`.
    pub unsafe extern "C" fn close(handle: *mut fid) -> c_int {
        status_of(|| {
            // SAFETY: the application gives up its reference, and gets it back if we refuse.
            let mut object = unsafe { Arc::from_raw(handle.cast::<Self>()) };
            if let Some(object) = Arc::get_mut(&mut object) {
                return object.state.finish();
            }
            std::mem::forget(object);
            Err(Errno(FI_EBUSY))
        })
    }
}

impl<T: ObjectState> Deref for Object<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.state
    }
}

/// libfabric's structs hold `*mut` to tables that nobody writes.
pub const fn table<T>(ops: &'static T) -> *mut T {
    ptr::from_ref(ops).cast_mut()
}

/// The shape of every ops table: its size, then functions.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct AnyTable(usize, [extern "C" fn() -> isize; 31]);

extern "C" fn not_supported() -> isize {
    -(FI_ENOSYS as isize)
}

/// Stands in for a whole class of operations, such as RMA.
pub static UNSUPPORTED: AnyTable = unsupported();

/// An ops table whose every entry returns `-FI_ENOSYS`, since libfabric calls entries unchecked.
/// In Linux's calling conventions a function may ignore its arguments, and an `int` result is the
/// low half of an `ssize_t`. Entries that return anything else must be replaced.
pub const fn unsupported<T: Copy>() -> T {
    union Cast<T: Copy> {
        any: AnyTable,
        typed: T,
    }
    assert!(size_of::<T>() <= size_of::<AnyTable>());
    // SAFETY: `T` is an ops table, so it is a prefix of `AnyTable`.
    unsafe { Cast { any: AnyTable(size_of::<T>(), [not_supported; 31]) }.typed }
}

/// A C array as a slice. An empty one may be null.
///
/// # Safety
/// `first` points at `count` items that outlive `'a`.
#[inline]
pub unsafe fn array<'a, T>(first: *const T, count: usize) -> &'a [T] {
    // SAFETY: the caller's promise.
    if count == 0 { &[] } else { unsafe { slice::from_raw_parts(first, count) } }
}

/// Copies what fits of `bytes` to `out`, and replaces the capacity in `len` with their whole length.
///
/// # Safety
/// `out` has room for `*len` bytes.
pub unsafe fn copy_out(bytes: &[u8], out: *mut c_void, len: *mut usize) -> Result {
    // SAFETY: the caller's promise.
    unsafe {
        let capacity = len.replace(bytes.len());
        if capacity > 0 {
            out.copy_from_nonoverlapping(bytes.as_ptr().cast(), capacity.min(bytes.len()));
        }
        require(capacity >= bytes.len(), Errno::TOO_SMALL)
    }
}

/// `fi_cq_strerror` and `fi_eq_strerror`. Our provider errors are plain error numbers.
pub unsafe extern "C" fn strerror<H>(
    _queue: *mut H,
    errno: c_int,
    _data: *const c_void,
    text: *mut c_char,
    len: usize,
) -> *const c_char {
    // SAFETY: `text` is null or has room for `len` bytes.
    unsafe {
        if text.is_null() || len == 0 {
            return libc::strerror(errno);
        }
        libc::strerror_r(errno, text, len);
    }
    text
}
