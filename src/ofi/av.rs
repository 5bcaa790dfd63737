//! Address vectors. Maps and tables are the same here: an `fi_addr_t` is an index.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::ffi::{c_char, c_int, c_void};
use std::hash::Hash;
use std::sync::Arc;
use std::{panic, ptr};

use libfabric_sys::*;
use rustc_hash::FxHashMap;

use super::domain::{Domain, NAME_LEN, NameFormat, OpaqueName};
use super::info::resolve;
use super::object::{
    Errno, Object, ObjectState, Result, array, copy_out, count_of, require, status_of, table, unsupported,
};

/// An address of the domain's endpoint type.
#[derive(Clone, Copy)]
enum AvEntry {
    Socket(SocketName),
    Opaque { peer: u64, bytes: OpaqueName },
}

/// An endpoint that keeps state for its peers. The domain's lock is held in each call.
pub trait AvUser {
    fn on_added(&self, name: OpaqueName);
    /// These peers have no entry any more.
    fn on_removed(&self, peers: &[u64]);
}

/// Gives the map's memory back once most of it is unused.
pub fn remove_and_trim<K: Hash + Eq, T>(map: &mut FxHashMap<K, T>, key: K) {
    map.remove(&key);
    if map.len() < map.capacity() / 4 {
        map.shrink_to_fit();
    }
}

pub struct Av {
    pub domain: Arc<Object<Domain>>,
    names: RefCell<Vec<Option<AvEntry>>>,
    /// fi_av(3) gives a new address the lowest index that is free.
    vacant: RefCell<BTreeSet<usize>>,
    /// How many entries each peer has.
    peers: RefCell<FxHashMap<u64, usize>>,
    users: RefCell<Vec<*const dyn AvUser>>,
}

impl ObjectState for Av {
    type Header = fid_av;
    const CLASS: u32 = FI_CLASS_AV;
}

impl Av {
    #[inline]
    pub fn name(&self, index: fi_addr_t) -> Result<SocketName> {
        match self.names.borrow().get(index as usize) {
            Some(Some(AvEntry::Socket(name))) => Ok(*name),
            _ => Err(Errno::INVALID),
        }
    }

    #[inline]
    pub fn peer(&self, index: fi_addr_t) -> Result<u64> {
        match self.names.borrow().get(index as usize) {
            Some(Some(AvEntry::Opaque { peer, .. })) => Ok(*peer),
            _ => Err(Errno::INVALID),
        }
    }

    pub fn opaque_name(&self, index: fi_addr_t) -> Result<OpaqueName> {
        match self.names.borrow().get(index as usize) {
            Some(Some(AvEntry::Opaque { bytes, .. })) => Ok(*bytes),
            _ => Err(Errno::INVALID),
        }
    }

    pub fn has_peer(&self, peer: u64) -> bool {
        self.peers.borrow().contains_key(&peer)
    }

    pub fn peer_count(&self) -> usize {
        self.peers.borrow().len()
    }

    /// # Safety
    /// `user` stays where it is until it is detached.
    pub unsafe fn attach(&self, user: *const dyn AvUser) {
        self.users.borrow_mut().push(user);
    }

    pub fn detach(&self, user: *const dyn AvUser) {
        let _lock = self.domain.lock();
        self.users.borrow_mut().retain(|&other| !ptr::addr_eq(other, user));
    }

    /// Returns the entry's peer, if it has no other.
    fn take(&self, index: usize) -> Result<Option<u64>> {
        let (mut names, mut vacant) = (self.names.borrow_mut(), self.vacant.borrow_mut());
        let name = names.get_mut(index).and_then(Option::take).ok_or(Errno::INVALID)?;
        vacant.insert(index);
        while names.pop_if(|name| name.is_none()).is_some() {
            vacant.pop_last();
        }
        if names.len() < names.capacity() / 4 {
            names.shrink_to_fit();
        }
        let AvEntry::Opaque { peer, .. } = name else { return Ok(None) };
        let mut peers = self.peers.borrow_mut();
        let entries = peers.entry(peer).or_insert(1);
        *entries -= 1;
        Ok((*entries == 0).then_some(peer).inspect(|&peer| remove_and_trim(&mut peers, peer)))
    }

    fn name_format(&self) -> Option<&NameFormat> {
        self.domain.endpoint_type.name_format.as_ref()
    }

    fn name_len(&self) -> usize {
        match (self.name_format().is_some(), self.is_ipv4()) {
            (true, _) => NAME_LEN,
            (false, true) => size_of::<libc::sockaddr_in>(),
            (false, false) => size_of::<libc::sockaddr_in6>(),
        }
    }

    fn parse(&self, bytes: &[u8]) -> Option<AvEntry> {
        if let Some(format) = self.name_format() {
            let bytes = (format.successor)(bytes).or_else(|| bytes.try_into().ok())?;
            return Some(AvEntry::Opaque { peer: (format.peer)(&bytes)?, bytes });
        }
        let is_usable =
            |name: &SocketName| name.is_ipv4() == self.is_ipv4() && !name.address().ip().is_unspecified();
        SocketName::parse(bytes).filter(is_usable).map(AvEntry::Socket)
    }

    fn is_ipv4(&self) -> bool {
        self.domain.address_format != FI_SOCKADDR_IN6
    }

    fn add(&self, name: AvEntry) -> fi_addr_t {
        let _lock = self.domain.lock();
        let mut names = self.names.borrow_mut();
        let index = self.vacant.borrow_mut().pop_first().unwrap_or_else(|| {
            names.push(None);
            names.len() - 1
        });
        names[index] = Some(name);
        if let AvEntry::Opaque { peer, bytes } = name {
            *self.peers.borrow_mut().entry(peer).or_default() += 1;
            // SAFETY: promised to `attach`.
            self.users.borrow().iter().for_each(|&user| unsafe { &*user }.on_added(bytes));
        }
        index as fi_addr_t
    }

    /// Adds each name, reports each outcome as fi_av(3) asks, and counts the successes.
    ///
    /// # Safety
    /// `indices`, and `errors` under `FI_SYNC_ERR`, are null or have an item for each name.
    unsafe fn add_all(
        &self,
        names: impl Iterator<Item = Option<AvEntry>>,
        indices: *mut fi_addr_t,
        flags: u64,
        errors: *mut c_int,
    ) -> Result<usize> {
        require(flags & !(FI_MORE | FI_SYNC_ERR) == 0, Errno::BAD_FLAGS)?;
        let mut added = 0;
        for (position, name) in names.enumerate() {
            let index = name.map(|name| self.add(name));
            added += usize::from(index.is_some());
            // SAFETY: the caller's promise.
            unsafe {
                if !indices.is_null() {
                    indices.add(position).write(index.unwrap_or(FI_ADDR_NOTAVAIL));
                }
                if flags & FI_SYNC_ERR != 0 && !errors.is_null() {
                    errors.add(position).write(index.map_or(FI_EINVAL, |_| 0));
                }
            }
        }
        Ok(added)
    }
}

static FID_OPS: fi_ops = fi_ops { close: Some(Object::<Av>::close), ..unsupported() };
static OPS: fi_ops_av = fi_ops_av {
    insert: Some(insert),
    insertsvc: Some(insertsvc),
    remove: Some(remove),
    lookup: Some(lookup),
    straddr: Some(straddr),
    ..unsupported()
};

pub unsafe extern "C" fn open(
    domain: *mut fid_domain,
    attr: *mut fi_av_attr,
    out: *mut *mut fid_av,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the contract of fi_av(3).
    status_of(|| unsafe {
        let attr = attr.as_mut().ok_or(Errno::INVALID)?;
        require(
            attr.name.is_null() && attr.rx_ctx_bits == 0 && attr.flags & !FI_SYMMETRIC == 0,
            Errno::UNSUPPORTED,
        )?;
        if attr.type_ == FI_AV_UNSPEC {
            attr.type_ = FI_AV_TABLE;
        }
        let (names, vacant, peers, users) = Default::default();
        let av = Av { domain: Object::share(domain)?, names, vacant, peers, users };
        out.write(Object::publish(
            fid_av { fid: Object::<Av>::fid(&FID_OPS, context), ops: table(&OPS) },
            av,
        ));
        Ok(())
    })
}

unsafe extern "C" fn insert(
    av: *mut fid_av,
    names: *const c_void,
    count: usize,
    indices: *mut fi_addr_t,
    flags: u64,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the contract of fi_av(3): `names` holds `count` addresses in the domain's format.
    count_of(|| unsafe {
        let av = Object::<Av>::of(av);
        let len = av.name_len();
        let names = array(names.cast::<u8>(), count * len).chunks(len).map(|bytes| av.parse(bytes));
        av.add_all(names, indices, flags, context.cast())
    }) as c_int
}

unsafe extern "C" fn insertsvc(
    av: *mut fid_av,
    node: *const c_char,
    service: *const c_char,
    index: *mut fi_addr_t,
    flags: u64,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the contract of fi_av(3).
    count_of(|| unsafe {
        let av = Object::<Av>::of(av);
        require(av.name_format().is_none(), Errno::UNSUPPORTED)?;
        let found = resolve(node, service, 0).into_iter().find(|address| address.is_ipv4() == av.is_ipv4());
        av.add_all(
            [found.and_then(|found| av.parse(SocketName::from(found).as_bytes()))].into_iter(),
            index,
            flags,
            context.cast(),
        )
    }) as c_int
}

unsafe extern "C" fn remove(av: *mut fid_av, indices: *mut fi_addr_t, count: usize, flags: u64) -> c_int {
    status_of(|| {
        require(flags == 0, Errno::BAD_FLAGS)?;
        // SAFETY: the contract of fi_av(3).
        let (av, indices) = unsafe { (Object::<Av>::of(av), array(indices, count)) };
        let _lock = av.domain.lock();
        let mut gone = Vec::new();
        let outcome =
            indices.iter().try_for_each(|&index| av.take(index as usize).map(|peer| gone.extend(peer)));
        for &user in av.users.borrow().iter().filter(|_| !gone.is_empty()) {
            // SAFETY: promised to `attach`.
            unsafe { &*user }.on_removed(&gone);
        }
        outcome
    })
}

unsafe extern "C" fn lookup(av: *mut fid_av, index: fi_addr_t, out: *mut c_void, len: *mut usize) -> c_int {
    // SAFETY: the contract of fi_av(3), under which a cut-off address is no error.
    status_of(|| unsafe {
        let av = Object::<Av>::of(av);
        let _lock = av.domain.lock();
        match av.names.borrow().get(index as usize).and_then(Option::as_ref).ok_or(Errno::INVALID)? {
            AvEntry::Socket(name) => copy_out(name.as_bytes(), out, len),
            AvEntry::Opaque { bytes, .. } => copy_out(bytes, out, len),
        }
        .or(Ok(()))
    })
}

unsafe extern "C" fn straddr(
    av: *mut fid_av,
    name: *const c_void,
    out: *mut c_char,
    len: *mut usize,
) -> *const c_char {
    // SAFETY: the contract of fi_av(3): `out` has room for `*len` bytes.
    let written = panic::catch_unwind(|| unsafe {
        let text = if let Some(format) = Object::<Av>::of(av).name_format() {
            format!("{}\0", (format.text)(array(name.cast(), NAME_LEN))?)
        } else {
            let name = SocketName::read(name)?;
            format!("fi_sockaddr_in{}://{}\0", if name.is_ipv4() { "" } else { "6" }, name.address())
        };
        let capacity = *len;
        if copy_out(text.as_bytes(), out.cast(), len).is_err() && capacity > 0 {
            out.add(capacity - 1).write(0);
        }
        Some(out.cast_const())
    });
    written.ok().flatten().unwrap_or(ptr::null())
}
