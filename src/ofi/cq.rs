//! Completion queues. Reading one is what drives the endpoints bound to it.

use std::cell::{Cell, RefCell, RefMut};
use std::collections::VecDeque;
use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::Arc;

use libfabric_sys::*;

use super::domain::Domain;
use super::object::{
    Errno, Object, ObjectState, Result, count_of, require, status_of, strerror, table, unsupported,
};
pub use super::sources::ProgressSource;
use super::sources::Sources;

const DEFAULT_SIZE: usize = 1024;

struct ErrorEntry {
    entry: fi_cq_tagged_entry,
    errno: Errno,
    overflow: usize,
}

/// What has finished and not been read. It grows rather than overrun.
#[derive(Default)]
pub struct Completions {
    done: VecDeque<fi_cq_tagged_entry>,
    /// Each with the number of successes that preceded it, to keep the order between the two.
    failed: VecDeque<(u64, ErrorEntry)>,
    successes_read: u64,
}

impl Completions {
    #[inline]
    pub fn succeed(&mut self, entry: fi_cq_tagged_entry) {
        self.done.push_back(entry);
    }

    /// `overflow` is the number of bytes that did not fit a receive buffer.
    pub fn fail(&mut self, entry: fi_cq_tagged_entry, errno: Errno, overflow: usize) {
        self.failed
            .push_back((self.successes_read + self.done.len() as u64, ErrorEntry { entry, errno, overflow }));
    }

    fn len(&self) -> usize {
        self.done.len() + self.failed.len()
    }

    /// Each entry format is a prefix of the tagged one, so `T` only sets how much is copied.
    ///
    /// # Safety
    /// `T` is an entry format, and `out` has room for `count` of them.
    #[inline]
    unsafe fn take<T>(&mut self, out: *mut c_void, count: usize) -> Result<usize> {
        let ready = match self.failed.front() {
            Some(&(after, _)) if after == self.successes_read => return Err(Errno(FI_EAVAIL as c_int)),
            Some(&(after, _)) => (after - self.successes_read) as usize,
            None if self.done.is_empty() => return Err(Errno::AGAIN),
            None => self.done.len(),
        };
        let count = count.min(ready);
        for (position, entry) in self.done.iter().take(count).enumerate() {
            // SAFETY: the caller's promise.
            unsafe { out.cast::<T>().add(position).copy_from_nonoverlapping(ptr::from_ref(entry).cast(), 1) };
        }
        // Emptied by a drain, the ring starts over at its first, hot, entries.
        self.done.drain(..count);
        self.successes_read += count as u64;
        Ok(count)
    }
}

pub struct Cq {
    pub domain: Arc<Object<Domain>>,
    format: fi_cq_format,
    wait: fi_wait_obj,
    size: usize,
    completions: RefCell<Completions>,
    pub(super) sources: Sources,
    is_socket_given: Cell<bool>,
    /// Each ends the waits that have begun.
    signals: Cell<usize>,
    /// No wait has ended for the last signal, so the next one will.
    is_signal_unheard: Cell<bool>,
}

impl ObjectState for Cq {
    type Header = fid_cq;
    const CLASS: u32 = FI_CLASS_CQ;
}

impl Cq {
    #[inline]
    pub fn completions(&self) -> RefMut<'_, Completions> {
        self.completions.borrow_mut()
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.completions.borrow().len() == 0
    }

    /// Whether the application has left as many entries unread as it said it would at most.
    #[inline]
    pub fn is_full(&self) -> bool {
        self.completions.borrow().len() >= self.size
    }

    pub fn unread(&self) -> usize {
        self.completions.borrow().len()
    }

    /// # Safety
    /// `source` stays where it is until it is detached.
    pub unsafe fn attach(&self, source: *const dyn ProgressSource, directions: u64) -> Result {
        // The descriptor that the application sleeps on would miss a second receiver.
        require(directions & FI_RECV == 0 || !self.is_socket_given.get(), Errno(FI_EBUSY))?;
        // SAFETY: the caller's promise.
        unsafe { self.sources.attach(source, directions) }
    }

    /// `fi_trywait`.
    pub fn may_sleep(&self) -> Result<bool> {
        let _lock = self.domain.lock();
        let mut is_idle = self.is_empty();
        if !self.domain.endpoint_type.has_thread {
            self.sources.each(|source, _| is_idle &= !source.needs_polling());
            return Ok(is_idle);
        }
        is_idle &= self.wait == FI_WAIT_FD && !self.is_signal_unheard.take();
        Ok(is_idle && self.sources.watch_descriptor(&self.domain)?)
    }

    /// The domain's lock is held.
    ///
    /// # Safety
    /// `out` has room for `count` entries of the queue's format.
    #[inline]
    unsafe fn read(&self, out: *mut c_void, count: usize) -> Result<usize> {
        self.sources.progress();
        let mut completions = self.completions();
        // SAFETY: the caller's promise.
        unsafe {
            match self.format {
                FI_CQ_FORMAT_DATA => completions.take::<fi_cq_data_entry>(out, count),
                FI_CQ_FORMAT_TAGGED => completions.take::<fi_cq_tagged_entry>(out, count),
                FI_CQ_FORMAT_MSG => completions.take::<fi_cq_msg_entry>(out, count),
                _ => completions.take::<fi_cq_entry>(out, count),
            }
        }
    }
}

static FID_OPS: fi_ops = fi_ops { close: Some(Object::<Cq>::close), control: Some(control), ..unsupported() };
static OPS: fi_ops_cq = fi_ops_cq {
    read: Some(read),
    readfrom: Some(readfrom),
    readerr: Some(readerr),
    sread: Some(sread),
    sreadfrom: Some(sreadfrom),
    signal: Some(signal),
    strerror: Some(strerror),
    ..unsupported()
};

pub unsafe extern "C" fn open(
    domain: *mut fid_domain,
    attr: *mut fi_cq_attr,
    out: *mut *mut fid_cq,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the contract of fi_cq(3).
    status_of(|| unsafe {
        let attr = attr.as_mut().ok_or(Errno::INVALID)?;
        let domain = Object::<Domain>::share(domain)?;
        let can_wait = matches!(attr.wait_obj, FI_WAIT_NONE | FI_WAIT_UNSPEC | FI_WAIT_YIELD | FI_WAIT_FD);
        require(can_wait && attr.format <= FI_CQ_FORMAT_TAGGED, Errno::UNSUPPORTED)?;
        if attr.format == FI_CQ_FORMAT_UNSPEC {
            attr.format = FI_CQ_FORMAT_CONTEXT;
        }
        let cq = Cq {
            domain,
            format: attr.format,
            wait: attr.wait_obj,
            size: if attr.size == 0 { DEFAULT_SIZE } else { attr.size },
            completions: RefCell::default(),
            sources: Sources::default(),
            is_socket_given: Cell::new(false),
            signals: Cell::new(0),
            is_signal_unheard: Cell::new(false),
        };
        out.write(Object::publish(
            fid_cq { fid: Object::<Cq>::fid(&FID_OPS, context), ops: table(&OPS) },
            cq,
        ));
        Ok(())
    })
}

/// For an endpoint without a thread, `FI_GETWAIT` gives the socket itself. An epoll set around it would cost the
/// sender's softirq a callback for each packet, even while nobody sleeps.
unsafe extern "C" fn control(cq: *mut fid, command: c_int, argument: *mut c_void) -> c_int {
    // SAFETY: the contract of fi_cq(3): the argument of FI_GETWAIT is an `int *`.
    status_of(|| unsafe {
        let cq = Object::<Cq>::of(cq);
        require(command as u32 == FI_GETWAIT && cq.wait == FI_WAIT_FD, Errno::UNSUPPORTED)?;
        let _lock = cq.domain.lock();
        if cq.domain.endpoint_type.has_thread {
            return cq.sources.descriptor().map(|it| argument.cast::<c_int>().write(it.fd()));
        }
        let [socket] = cq.sources.links()[..] else { return Err(Errno::BAD_STATE) };
        cq.is_socket_given.set(true);
        argument.cast::<c_int>().write(socket);
        Ok(())
    })
}

unsafe extern "C" fn read(cq: *mut fid_cq, out: *mut c_void, count: usize) -> isize {
    // SAFETY: the contract of fi_cq(3).
    count_of(|| unsafe {
        let cq = Object::<Cq>::of(cq);
        let _lock = cq.domain.lock();
        cq.read(out, count)
    })
}

unsafe extern "C" fn sread(
    cq: *mut fid_cq,
    out: *mut c_void,
    count: usize,
    _threshold: *const c_void,
    timeout_ms: c_int,
) -> isize {
    // SAFETY: the contract of fi_cq(3).
    count_of(|| unsafe {
        let cq = Object::<Cq>::of(cq);
        require(cq.wait != FI_WAIT_NONE, Errno::UNSUPPORTED)?;
        let mut signals_before = None;
        let look = || {
            let has_new_signal = *signals_before.get_or_insert(cq.signals.get()) != cq.signals.get();
            let outcome = cq.read(out, count);
            (outcome != Err(Errno::AGAIN) || cq.is_signal_unheard.take() || has_new_signal).then_some(outcome)
        };
        cq.sources.wait(&cq.domain, timeout_ms, cq.wait != FI_WAIT_FD, look)?.unwrap_or(Err(Errno::AGAIN))
    })
}

unsafe extern "C" fn readfrom(
    cq: *mut fid_cq,
    out: *mut c_void,
    count: usize,
    sources: *mut fi_addr_t,
) -> isize {
    // SAFETY: the same contract.
    unsafe { without_sources(read(cq, out, count), sources) }
}

unsafe extern "C" fn sreadfrom(
    cq: *mut fid_cq,
    out: *mut c_void,
    count: usize,
    sources: *mut fi_addr_t,
    threshold: *const c_void,
    timeout_ms: c_int,
) -> isize {
    // SAFETY: the same contract.
    unsafe { without_sources(sread(cq, out, count, threshold, timeout_ms), sources) }
}

/// We do not offer `FI_SOURCE`.
///
/// # Safety
/// `sources` has room for `count` items, if that is positive.
unsafe fn without_sources(count: isize, sources: *mut fi_addr_t) -> isize {
    // SAFETY: the caller's promise.
    (0..count).for_each(|position| unsafe { sources.offset(position).write(FI_ADDR_NOTAVAIL) });
    count
}

unsafe extern "C" fn readerr(cq: *mut fid_cq, out: *mut fi_cq_err_entry, _flags: u64) -> isize {
    // SAFETY: the contract of fi_cq(3). The caller's struct may be shorter than our headers' one,
    // so only the fields of every version are written, one by one.
    count_of(|| unsafe {
        let cq = Object::<Cq>::of(cq);
        let _lock = cq.domain.lock();
        let (_, ErrorEntry { entry, errno, overflow }) =
            cq.completions().failed.pop_front().ok_or(Errno::AGAIN)?;
        out.cast::<fi_cq_tagged_entry>().write(entry);
        (*out).olen = overflow;
        (*out).err = errno.0;
        (*out).prov_errno = errno.0;
        if (*out).err_data_size == 0 {
            (*out).err_data = ptr::null_mut();
        }
        (*out).err_data_size = 0;
        Ok(1)
    })
}

unsafe extern "C" fn signal(cq: *mut fid_cq) -> c_int {
    // SAFETY: the contract of fi_cq(3).
    let cq = unsafe { Object::<Cq>::of(cq) };
    let _lock = cq.domain.lock_always();
    cq.is_signal_unheard.set(true);
    cq.signals.update(|count| count.wrapping_add(1));
    cq.sources.notify();
    0
}
