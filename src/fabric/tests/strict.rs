//! A provider that demands all that a NIC's may, and fails the test at any breach.
//!
//! It lives in one thread. Sends are read only when they complete, one for each look at the queue.
//! Each function relies on the contract of its libfabric man page.

use std::cell::RefCell;
use std::collections::{HashMap, VecDeque};
use std::ffi::{c_char, c_int, c_void};
use std::ops::Range;
use std::{mem, slice};

use libfabric_sys::*;

use crate::fabric::Provider;

pub const MAX_MESSAGE: usize = 1024;
pub const PREFIX: usize = 40;
pub const DEPTH: usize = 8;
const SCRIBBLE: u8 = 0xa5;

#[derive(Clone, Copy, Default)]
pub struct Modes {
    pub send: u64,
    pub receive: u64,
    /// This call fails with `FI_ENOMEM`.
    pub failing_call: &'static str,
}

impl Modes {
    /// As verbs, whose sends have no mode at all.
    pub const RECEIVE_PREFIX: Modes = Modes { send: 0, receive: FI_MSG_PREFIX, failing_call: "" };
    /// As efa.
    pub const BOTH_PREFIXES: Modes =
        Modes { send: FI_CONTEXT2 | FI_MSG_PREFIX, receive: FI_CONTEXT2 | FI_MSG_PREFIX, failing_call: "" };
}

#[derive(Clone, Copy, PartialEq)]
pub enum Fault {
    SendFails,
    ReceiveFails,
    /// The receiver sees a completion no longer than the prefix.
    PrivatePacket,
}

/// The test's hold on the provider. Dropping it checks for breaches and leaks.
pub struct Strict;

impl Strict {
    pub fn new(modes: Modes) -> Strict {
        WORLD.set(World { modes, ..World::default() });
        Strict
    }

    pub fn provider(&self) -> Provider {
        let entry = fi_provider { getinfo: Some(getinfo), fabric: Some(open_fabric), ..Default::default() };
        // SAFETY: the entry's functions are static, and its list comes from `InfoList`.
        unsafe { Provider::from_entry("strict", &entry) }.unwrap()
    }

    pub fn spoil_next(&self, fault: Fault) {
        WORLD.with_borrow_mut(|world| world.fault = Some(fault));
    }
}

impl Drop for Strict {
    fn drop(&mut self) {
        let world = WORLD.take();
        if !std::thread::panicking() {
            assert_eq!(world.breaches, [""; 0]);
            assert_eq!(world.parents.len(), 0, "objects were left open");
        }
    }
}

/// A posted send or receive.
struct Operation {
    buffer: *mut [u8],
    snapshot: Vec<u8>,
    context: *mut [u8],
    to: usize,
}

#[derive(Default)]
struct StrictEndpoint {
    /// The address vector and the two queues.
    bound: HashMap<u64, usize>,
    enabled: bool,
    sends: VecDeque<Operation>,
    /// How many of the last sends wait for one without `FI_MORE`.
    deferred: usize,
    receives: VecDeque<Operation>,
    wire: VecDeque<(Vec<u8>, Option<Fault>)>,
    failures: HashMap<u64, fi_cq_err_entry>,
}

#[derive(Default)]
struct World {
    modes: Modes,
    fault: Option<Fault>,
    posts: usize,
    breaches: Vec<&'static str>,
    /// Objects are known by their addresses.
    parents: HashMap<usize, usize>,
    regions: HashMap<usize, (Range<usize>, u64)>,
    endpoints: HashMap<usize, StrictEndpoint>,
    memory: Vec<Box<dyn std::any::Any>>,
}

thread_local!(static WORLD: RefCell<World> = RefCell::default());

impl World {
    fn demand(&mut self, condition: bool, breach: &'static str) {
        self.breaches.extend((!condition).then_some(breach));
    }

    fn keep<T: 'static>(&mut self, value: T) -> *mut T {
        self.memory.push(Box::new(value));
        self.memory.last_mut().unwrap().downcast_mut::<T>().unwrap()
    }

    fn fid(&mut self) -> fid {
        let ops =
            fi_ops { close: Some(close), bind: Some(bind), control: Some(control), ..Default::default() };
        fid { ops: self.keep(ops), ..Default::default() }
    }

    fn endpoint<T>(&mut self, ep: *mut T) -> &mut StrictEndpoint {
        self.endpoints.get_mut(&ep.addr()).unwrap()
    }

    fn mode(&self, direction: u64) -> u64 {
        if direction == FI_SEND { self.modes.send } else { self.modes.receive }
    }

    fn prefix(&self, direction: u64) -> usize {
        if self.mode(direction) & FI_MSG_PREFIX == 0 { 0 } else { PREFIX }
    }

    /// Gives the application's memory back, having checked that it was left alone.
    fn release(&mut self, operation: &Operation) -> *mut c_void {
        // SAFETY: both stay valid until the operation completes.
        let (buffer, context) = unsafe { (&*operation.buffer, &*operation.context) };
        self.demand(buffer == operation.snapshot, "a posted buffer was changed");
        self.demand(context.iter().all(|&byte| byte == SCRIBBLE), "a context was changed");
        operation.context.cast()
    }

    fn complete_send(&mut self, ep: usize) -> Option<(*mut c_void, Option<usize>)> {
        let endpoint = self.endpoints.get_mut(&ep)?;
        let send = (endpoint.sends.len() > endpoint.deferred).then(|| endpoint.sends.pop_front())??;
        let (fault, payload) = (self.fault.take(), send.snapshot[self.prefix(FI_SEND)..].to_vec());
        if fault != Some(Fault::SendFails) {
            self.endpoints
                .get_mut(&send.to)
                .into_iter()
                .for_each(|to| to.wire.push_back((payload.clone(), fault)));
        }
        Some((self.release(&send), (fault != Some(Fault::SendFails)).then_some(0)))
    }

    fn complete_receive(&mut self, ep: usize) -> Option<(*mut c_void, Option<usize>)> {
        let endpoint = self.endpoints.get_mut(&ep).filter(|endpoint| !endpoint.wire.is_empty())?;
        let receive = endpoint.receives.pop_front()?;
        let (payload, fault) = endpoint.wire.pop_front()?;
        let (context, prefix) = (self.release(&receive), self.prefix(FI_RECV));
        // SAFETY: the buffer is ours until this completion is read.
        unsafe { (&mut *receive.buffer)[prefix..][..payload.len()].copy_from_slice(&payload) };
        let len = if fault == Some(Fault::PrivatePacket) { prefix } else { prefix + payload.len() };
        Some((context, (fault != Some(Fault::ReceiveFails)).then_some(len)))
    }

    /// The endpoint and the direction that a queue is bound to.
    fn owner(&self, cq: *mut fid_cq) -> (usize, u64) {
        let bindings = self
            .endpoints
            .iter()
            .flat_map(|(&ep, endpoint)| endpoint.bound.iter().map(move |bound| (ep, bound)));
        bindings
            .filter(|(_, (_, object))| **object == cq.addr())
            .map(|(ep, (&direction, _))| (ep, direction))
            .next()
            .unwrap()
    }
}

/// Runs a set-up call, unless it is the one that should fail.
fn step(call: &str, run: impl FnOnce(&mut World)) -> c_int {
    WORLD.with_borrow_mut(|world| {
        if world.modes.failing_call == call {
            return -FI_ENOMEM;
        }
        run(world);
        0
    })
}

unsafe fn create<P, T: 'static>(
    call: &str,
    parent: *mut P,
    out: *mut *mut T,
    make: impl FnOnce(&mut World) -> T,
) -> c_int {
    step(call, |world| {
        let object = make(world);
        let object = world.keep(object);
        world.parents.insert(object.addr(), parent.addr());
        // SAFETY: `out` is writable.
        unsafe { out.write(object) };
    })
}

unsafe extern "C" fn getinfo(
    _api: u32,
    _node: *const c_char,
    _service: *const c_char,
    _flags: u64,
    hints: *const fi_info,
    out: *mut *mut fi_info,
) -> c_int {
    // SAFETY: see the module's comment.
    step("fi_getinfo", |world| unsafe {
        let Modes { send, receive, .. } = world.modes;
        world.demand((send | receive) & !(*hints).mode == 0, "a mode was not offered");
        world.demand((*(*hints).domain_attr).mr_mode & FI_MR_LOCAL != 0, "FI_MR_LOCAL was not offered");
        let mut list = InfoList::default();
        let info = &mut *list.push_front();
        (info.caps, info.mode, info.addr_format) = (FI_MSG, send | receive, FI_ADDR_IB_UD);
        *info.tx_attr = fi_tx_attr { mode: send, size: DEPTH, iov_limit: 1, ..Default::default() };
        *info.rx_attr = fi_rx_attr { mode: receive, size: DEPTH, iov_limit: 1, ..Default::default() };
        *info.ep_attr =
            fi_ep_attr { max_msg_size: MAX_MESSAGE, msg_prefix_size: PREFIX, ..Default::default() };
        (*info.domain_attr).mr_mode = FI_MR_LOCAL;
        (*info.domain_attr).name = malloc_copy(b"strict0");
        out.write(list.into_raw());
    })
}

unsafe extern "C" fn open_fabric(_: *mut fi_fabric_attr, out: *mut *mut fid_fabric, _: *mut c_void) -> c_int {
    let ops = fi_ops_fabric { domain: Some(open_domain), ..Default::default() };
    let make = |world: &mut World| fid_fabric { fid: world.fid(), ops: world.keep(ops), api_version: 0 };
    // SAFETY: see the module's comment.
    unsafe { create("fi_fabric", std::ptr::null_mut::<fid>(), out, make) }
}

unsafe extern "C" fn open_domain(
    fabric: *mut fid_fabric,
    _: *mut fi_info,
    out: *mut *mut fid_domain,
    _: *mut c_void,
) -> c_int {
    let ops = fi_ops_domain {
        av_open: Some(open_av),
        cq_open: Some(open_cq),
        endpoint: Some(open_ep),
        ..Default::default()
    };
    let mr = fi_ops_mr { reg: Some(register), ..Default::default() };
    let make = |world: &mut World| fid_domain { fid: world.fid(), ops: world.keep(ops), mr: world.keep(mr) };
    // SAFETY: see the module's comment.
    unsafe { create("fi_domain", fabric, out, make) }
}

unsafe extern "C" fn open_av(
    domain: *mut fid_domain,
    _: *mut fi_av_attr,
    out: *mut *mut fid_av,
    _: *mut c_void,
) -> c_int {
    let ops = fi_ops_av { insert: Some(insert), ..Default::default() };
    // SAFETY: see the module's comment.
    unsafe { create("fi_av_open", domain, out, |world| fid_av { fid: world.fid(), ops: world.keep(ops) }) }
}

unsafe extern "C" fn open_cq(
    domain: *mut fid_domain,
    attr: *mut fi_cq_attr,
    out: *mut *mut fid_cq,
    _: *mut c_void,
) -> c_int {
    let ops = fi_ops_cq { read: Some(read), readerr: Some(readerr), ..Default::default() };
    // SAFETY: see the module's comment.
    unsafe {
        if (*attr).wait_obj != FI_WAIT_NONE || (*attr).format > FI_CQ_FORMAT_MSG {
            return -FI_ENOSYS;
        }
        create("fi_cq_open", domain, out, |world| fid_cq { fid: world.fid(), ops: world.keep(ops) })
    }
}

unsafe extern "C" fn open_ep(
    domain: *mut fid_domain,
    _: *mut fi_info,
    out: *mut *mut fid_ep,
    _: *mut c_void,
) -> c_int {
    let cm = fi_ops_cm { getname: Some(getname), ..Default::default() };
    let msg =
        fi_ops_msg { sendmsg: Some(post::<FI_SEND>), recvmsg: Some(post::<FI_RECV>), ..Default::default() };
    let make = |world: &mut World| fid_ep {
        fid: world.fid(),
        cm: world.keep(cm),
        msg: world.keep(msg),
        ..Default::default()
    };
    // SAFETY: see the module's comment.
    unsafe {
        create("fi_endpoint", domain, out, make);
        step("fi_endpoint", |world| drop(world.endpoints.insert((*out).addr(), StrictEndpoint::default())))
    }
}

unsafe extern "C" fn register(
    domain: *mut fid,
    start: *const c_void,
    len: usize,
    access: u64,
    _offset: u64,
    _key: u64,
    _flags: u64,
    out: *mut *mut fid_mr,
    _context: *mut c_void,
) -> c_int {
    // SAFETY: see the module's comment.
    unsafe {
        create("fi_mr_reg", domain, out, |world| fid_mr { fid: world.fid(), ..Default::default() });
        step("fi_mr_reg", |world| {
            (**out).mem_desc = (*out).cast();
            world.regions.insert((*out).addr(), (start.addr()..start.addr() + len, access));
        })
    }
}

extern "C" fn close(object: *mut fid) -> c_int {
    step("fi_close", |world| {
        let object = object.addr();
        world.endpoints.remove(&object);
        let region = world.regions.remove(&object).map_or(0..0, |(range, _)| range);
        let in_use = world.parents.values().any(|&parent| parent == object)
            || world.endpoints.values().any(|ep| {
                ep.bound.values().any(|&bound| bound == object)
                    || ep
                        .sends
                        .iter()
                        .chain(&ep.receives)
                        .any(|posted| region.contains(&posted.buffer.addr()))
            });
        world.demand(!in_use, "an object was closed while in use");
        let was_open = world.parents.remove(&object).is_some();
        world.demand(was_open, "an object was closed twice");
    })
}

extern "C" fn bind(ep: *mut fid, other: *mut fid, flags: u64) -> c_int {
    step("fi_ep_bind", |world| {
        world.demand(matches!(flags, 0 | FI_SEND | FI_RECV), "bind flags that are not supported");
        world.endpoint(ep).bound.insert(flags, other.addr());
    })
}

extern "C" fn control(ep: *mut fid, command: c_int, _argument: *mut c_void) -> c_int {
    if command as u32 != FI_ENABLE {
        return -FI_ENOSYS;
    }
    step("fi_enable", |world| world.endpoint(ep).enabled = world.endpoint(ep).bound.len() == 3)
}

unsafe extern "C" fn getname(ep: *mut fid, out: *mut c_void, len: *mut usize) -> c_int {
    // SAFETY: see the module's comment.
    step("fi_getname", |_| unsafe {
        out.cast::<usize>().write_unaligned(ep.addr());
        len.write(size_of::<usize>());
    })
}

unsafe extern "C" fn insert(
    _: *mut fid_av,
    name: *const c_void,
    _: usize,
    out: *mut fi_addr_t,
    _: u64,
    _: *mut c_void,
) -> c_int {
    // SAFETY: see the module's comment.
    WORLD.with_borrow(|world| unsafe {
        let ep = name.cast::<usize>().read();
        out.write(ep as fi_addr_t);
        c_int::from(world.endpoints.contains_key(&ep))
    })
}

unsafe extern "C" fn post<const DIRECTION: u64>(
    ep: *mut fid_ep,
    message: *const fi_msg,
    flags: u64,
) -> isize {
    // SAFETY: see the module's comment.
    WORLD.with_borrow_mut(|world| unsafe {
        let fi_msg { msg_iov, desc, iov_count, addr, context, .. } = *message;
        let (start, len, prefix) = ((*msg_iov).iov_base, (*msg_iov).iov_len, world.prefix(DIRECTION));
        let registered = world.regions.get(&(*desc).addr()).is_some_and(|(range, access)| {
            range.start <= start.addr() && start.addr() + len <= range.end && access & DIRECTION != 0
        });
        let endpoint = world.endpoint(ep);
        let shared = endpoint.sends.iter().chain(&endpoint.receives).any(|posted| {
            posted.context.cast() == context
                || (posted.buffer.addr() < start.addr() + len
                    && start.addr() < posted.buffer.addr() + posted.buffer.len())
        });
        let (enabled, posted) =
            (endpoint.enabled, if DIRECTION == FI_SEND { &endpoint.sends } else { &endpoint.receives }.len());
        world.demand(enabled, "the endpoint is not bound and enabled");
        world.demand(registered, "a buffer is not registered for this access");
        world.demand(!shared && !context.is_null(), "a buffer or a context is not the operation's own");
        world.demand(iov_count == 1 && posted < DEPTH, "the iov or queue limit was passed");
        world.demand(
            len >= prefix && (DIRECTION == FI_RECV || len <= MAX_MESSAGE),
            "a length is out of range",
        );
        world.demand(prefix == 0 || start.addr() % 8 == 0, "a prefix is not aligned");
        world.demand(flags & !(FI_MORE | FI_COMPLETION) == 0, "flags that are not supported");

        world.posts += 1;
        if DIRECTION == FI_RECV && world.modes.failing_call == "fi_recvmsg" {
            return -FI_ENOMEM as isize;
        }
        if world.posts % 5 == 0 || context.is_null() {
            world.endpoint(ep).deferred = 0;
            return -FI_EAGAIN as isize;
        }
        let context_len = if world.mode(DIRECTION) & FI_CONTEXT2 == 0 {
            size_of::<fi_context>()
        } else {
            size_of::<fi_context2>()
        };
        let (buffer, context) = (
            slice::from_raw_parts_mut(start.cast(), len),
            slice::from_raw_parts_mut(context.cast(), context_len),
        );
        buffer[..prefix].fill(SCRIBBLE);
        context.fill(SCRIBBLE);
        let operation = Operation { snapshot: buffer.to_vec(), buffer, context, to: addr as usize };
        let endpoint = world.endpoint(ep);
        if DIRECTION == FI_SEND {
            endpoint.sends.push_back(operation);
            endpoint.deferred = if flags & FI_MORE == 0 { 0 } else { endpoint.deferred + 1 };
        } else {
            endpoint.receives.push_back(operation);
        }
        0
    })
}

unsafe extern "C" fn read(cq: *mut fid_cq, out: *mut c_void, _count: usize) -> isize {
    WORLD.with_borrow_mut(|world| {
        let (ep, direction) = world.owner(cq);
        if world.endpoints[&ep].failures.contains_key(&direction) {
            return -(FI_EAVAIL as isize);
        }
        match if direction == FI_SEND { world.complete_send(ep) } else { world.complete_receive(ep) } {
            None => return -FI_EAGAIN as isize,
            Some((op_context, None)) => {
                let failure =
                    fi_cq_err_entry { op_context, flags: direction, err: FI_EIO, ..Default::default() };
                world.endpoints.get_mut(&ep).unwrap().failures.insert(direction, failure);
                return -(FI_EAVAIL as isize);
            }
            // SAFETY: see the module's comment.
            Some((op_context, _)) if direction == FI_SEND => unsafe {
                out.cast::<fi_cq_entry>().write(fi_cq_entry { op_context })
            },
            // SAFETY: see the module's comment.
            Some((op_context, Some(len))) => unsafe {
                out.cast::<fi_cq_msg_entry>().write(fi_cq_msg_entry { op_context, flags: FI_RECV, len });
            },
        }
        1
    })
}

unsafe extern "C" fn readerr(cq: *mut fid_cq, out: *mut fi_cq_err_entry, _flags: u64) -> isize {
    WORLD.with_borrow_mut(|world| {
        let (ep, direction) = world.owner(cq);
        let failure = world.endpoints.get_mut(&ep).unwrap().failures.remove(&direction);
        // SAFETY: see the module's comment.
        let given = mem::replace(unsafe { &mut *out }, failure.unwrap_or_default());
        world.demand(given.err_data_size == 0, "an error entry was not zeroed");
        if failure.is_some() { 1 } else { -FI_EAGAIN as isize }
    })
}
