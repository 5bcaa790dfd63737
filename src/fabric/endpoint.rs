//! The libfabric objects of one rail, opened and closed in order, and the memory that they may touch.

use std::ffi::{c_int, c_void};
use std::net::SocketAddr;
use std::os::fd::RawFd;
use std::ptr::{self, null_mut};

use libfabric_sys::*;
use memmap2::{MmapOptions, MmapRaw};

use super::RailSpec;
use super::error::{Error, check};
use crate::ofi::extension;

/// The most sends, and the most receives, that are ever posted at once.
pub const QUEUE_DEPTH: usize = 256;

/// What the provider demands of one direction.
#[derive(Clone, Copy)]
pub struct Limits {
    /// Bytes before each datagram that belong to the provider.
    pub prefix: usize,
    pub depth: usize,
}

/// Memory for one direction, valid until its endpoint is dropped. Pages stay out of RAM until used.
pub struct BufferArea {
    pub bytes: *mut u8,
    /// One for each operation that can be outstanding, for `FI_CONTEXT` and `FI_CONTEXT2`.
    pub contexts: *mut fi_context2,
    pub descriptor: *mut c_void,
}

/// What one look at a completion queue found.
pub enum Polled {
    Entries(usize),
    Failure(fi_cq_err_entry),
}

/// Objects to close, last first, and then the memory to unmap.
#[derive(Default)]
struct Resources {
    objects: Vec<*mut fid>,
    mappings: Vec<MmapRaw>,
}

impl Resources {
    fn open<T>(
        &mut self,
        call: &'static str,
        open: impl FnOnce(*mut *mut T) -> c_int,
    ) -> Result<*mut T, Error> {
        let mut object = null_mut();
        check(call, open(&mut object))?;
        self.objects.push(object.cast());
        Ok(object)
    }
}

impl Drop for Resources {
    fn drop(&mut self) {
        for &object in self.objects.iter().rev() {
            // SAFETY: the object is open, and those that depend on it are closed.
            if let Err(error) = check("fi_close", unsafe { fi_close(object) }) {
                log::warn!("{error}");
            }
        }
    }
}

pub struct FiEndpoint {
    pub ep: *mut fid_ep,
    pub send_cq: *mut fid_cq,
    pub receive_cq: *mut fid_cq,
    pub send: Limits,
    pub receive: Limits,
    /// Present on our own provider.
    pub extension: Option<&'static extension::Ops>,
    /// The size of an entry of the receive queue.
    pub receive_entry: usize,
    fabric: *mut fid_fabric,
    domain: *mut fid_domain,
    av: *mut fid_av,
    registers_memory: bool,
    resources: Resources,
}

impl FiEndpoint {
    /// Opens and enables an endpoint. `port` counts only where addresses are IP.
    pub fn open(spec: &RailSpec, port: u16) -> Result<FiEndpoint, Error> {
        let mut info = fi_info { next: null_mut(), ..*spec.info() };
        let source = spec.ip.map(|ip| SocketName::from(SocketAddr::new(ip, port)));
        if let Some(source) = &source {
            info.src_addr = source.as_bytes().as_ptr().cast_mut().cast();
        }
        let mut resources = Resources::default();
        // SAFETY: `info` is the provider's own entry, which has every attribute struct, and each call
        // gets objects that the calls before it opened.
        unsafe {
            // Only in hints does a mode of 0 stand for the endpoint's. verbs returns it for sends, which have no prefix.
            let limits = |mode: u64, size: usize| Limits {
                prefix: if mode & FI_MSG_PREFIX != 0 { (*info.ep_attr).msg_prefix_size } else { 0 },
                depth: size.clamp(1, QUEUE_DEPTH),
            };
            let send = limits((*info.tx_attr).mode, (*info.tx_attr).size);
            let receive = limits((*info.rx_attr).mode, (*info.rx_attr).size);

            let fabric = resources
                .open("fi_fabric", |out| (spec.catalogue.open_fabric)(info.fabric_attr, out, null_mut()))?;
            let domain = resources.open("fi_domain", |out| fi_domain(fabric, &mut info, out, null_mut()))?;
            let mut av_attr = fi_av_attr { type_: (*info.domain_attr).av_type, ..Default::default() };
            let av = resources.open("fi_av_open", |out| fi_av_open(domain, &mut av_attr, out, null_mut()))?;
            let mut open_cq = |size, format, wait_obj| {
                let mut attr = fi_cq_attr { size, format, wait_obj, ..Default::default() };
                resources.open("fi_cq_open", |out| fi_cq_open(domain, &mut attr, out, null_mut()))
            };
            let send_cq = open_cq(send.depth, FI_CQ_FORMAT_CONTEXT, FI_WAIT_NONE)?;
            // Only a multi-receive completion needs to say where its datagram lies.
            let multi_recv = info.caps & FI_MULTI_RECV != 0;
            let format = if multi_recv { FI_CQ_FORMAT_DATA } else { FI_CQ_FORMAT_MSG };
            let receive_cq = open_cq(receive.depth, format, FI_WAIT_FD)
                .or_else(|_| open_cq(receive.depth, format, FI_WAIT_NONE))?;
            let ep = resources.open("fi_endpoint", |out| fi_endpoint(domain, &mut info, out, null_mut()))?;

            let extension = if multi_recv { open_extension(ep) } else { None };
            let selective = if extension.is_some() { FI_SELECTIVE_COMPLETION } else { 0 };
            check("fi_ep_bind", fi_ep_bind(ep, av.cast(), 0))?;
            check("fi_ep_bind", fi_ep_bind(ep, send_cq.cast(), FI_SEND | selective))?;
            check("fi_ep_bind", fi_ep_bind(ep, receive_cq.cast(), FI_RECV))?;
            if extension.is_some() {
                let (level, option, bytes) =
                    (FI_OPT_ENDPOINT as c_int, FI_OPT_MIN_MULTI_RECV as c_int, extension::GRO_BUFFER);
                check(
                    "fi_setopt",
                    fi_setopt(ep.cast(), level, option, (&raw const bytes).cast(), size_of::<usize>()),
                )?;
            }
            check("fi_enable", fi_enable(ep))?;
            let registers_memory = (*info.domain_attr).mr_mode & FI_MR_LOCAL != 0;
            let receive_entry =
                if multi_recv { size_of::<fi_cq_data_entry>() } else { size_of::<fi_cq_msg_entry>() };
            Ok(FiEndpoint {
                ep,
                send_cq,
                receive_cq,
                send,
                receive,
                extension,
                receive_entry,
                fabric,
                domain,
                av,
                registers_memory,
                resources,
            })
        }
    }

    /// Maps `len` bytes, and registers them for `access` if the provider asks for that.
    pub fn region(&mut self, len: usize, access: u64) -> Result<BufferArea, Error> {
        let contexts_len = QUEUE_DEPTH * size_of::<fi_context2>();
        let mapping = MmapOptions::new().len(contexts_len + len).map_anon();
        let mapping = MmapRaw::from(mapping.map_err(|error| Error::from_io("mmap", &error))?);
        let (contexts, bytes) =
            (mapping.as_mut_ptr().cast(), mapping.as_mut_ptr().wrapping_add(contexts_len));
        self.resources.mappings.push(mapping);
        let mut descriptor = null_mut();
        if self.registers_memory {
            let (domain, key) = (self.domain, self.resources.mappings.len() as u64);
            // SAFETY: the mapping outlives the registration.
            unsafe {
                let register = |out| fi_mr_reg(domain, bytes.cast(), len, access, 0, key, 0, out, null_mut());
                descriptor = fi_mr_desc(self.resources.open("fi_mr_reg", register)?);
            }
            // The endpoint stays last, to be closed while the buffers posted to it are still registered.
            let count = self.resources.objects.len();
            self.resources.objects.swap(count - 2, count - 1);
        }
        Ok(BufferArea { bytes, contexts, descriptor })
    }

    pub fn name(&self) -> Result<Vec<u8>, Error> {
        let mut name = vec![0; 256];
        let mut len = name.len();
        // SAFETY: the pointer and the length describe `name`.
        check("fi_getname", unsafe { fi_getname(self.ep.cast(), name.as_mut_ptr().cast(), &mut len) })?;
        name.truncate(len);
        Ok(name)
    }

    /// # Safety
    /// `name` is as long as this endpoint's own, and of its family.
    pub unsafe fn insert(&mut self, name: &[u8]) -> Result<fi_addr_t, Error> {
        // Providers read the name as a struct, so it has to be aligned.
        let mut aligned = vec![0u64; name.len().div_ceil(8)];
        let mut route = FI_ADDR_NOTAVAIL;
        // SAFETY: `aligned` has room for the name, which is as the caller promised.
        let inserted = unsafe {
            ptr::copy_nonoverlapping(name.as_ptr(), aligned.as_mut_ptr().cast(), name.len());
            fi_av_insert(self.av, aligned.as_ptr().cast(), 1, &mut route, 0, null_mut())
        };
        check("fi_av_insert", if inserted == 0 { -FI_EINVAL } else { inserted }).map(|()| route)
    }

    pub fn remove(&mut self, mut route: fi_addr_t) {
        // SAFETY: the address vector is open. A provider that cannot remove an entry just keeps it.
        unsafe { fi_av_remove(self.av, &mut route, 1, 0) };
    }

    pub fn wait_fd(&self) -> Option<RawFd> {
        let mut fd: RawFd = -1;
        // SAFETY: the queue is open, and its wait object, if it has one, is a descriptor.
        let result = unsafe { fi_control(self.receive_cq.cast(), FI_GETWAIT as c_int, (&raw mut fd).cast()) };
        (result == 0 && fd >= 0).then_some(fd)
    }

    /// Clears the wait descriptor and has the next arrival set it. False if there is more to read first.
    pub fn arm(&self) -> bool {
        // SAFETY: both objects are open.
        unsafe { fi_trywait(self.fabric, &mut self.receive_cq.cast(), 1) != -FI_EAGAIN }
    }
}

/// # Safety
/// `ep` is open.
unsafe fn open_extension(ep: *mut fid_ep) -> Option<&'static extension::Ops> {
    let mut ops = null_mut();
    // SAFETY: the caller's promise. Whoever answers to this name gives a static table of this type.
    unsafe {
        (*(*ep).fid.ops).ops_open?;
        let found = fi_open_ops(ep.cast(), extension::NAME.as_ptr(), 0, &mut ops, null_mut()) == 0;
        ops.cast::<extension::Ops>().as_ref().filter(|_| found)
    }
}

/// Reads up to `count` entries, or else one failure.
///
/// # Safety
/// `cq` is open, and `entries` has room for `count` of its format.
#[inline]
pub unsafe fn poll(cq: *mut fid_cq, entries: *mut c_void, count: usize) -> Polled {
    // SAFETY: the caller's promise.
    let result = unsafe { fi_cq_read(cq, entries, count) };
    if result == -(FI_EAVAIL as isize) {
        let mut failure = fi_cq_err_entry::default();
        // SAFETY: the entry is zeroed, and as long as that of the API version we asked for.
        if unsafe { fi_cq_readerr(cq, &mut failure, 0) } > 0 {
            return Polled::Failure(failure);
        }
    }
    Polled::Entries(result.max(0) as usize)
}
