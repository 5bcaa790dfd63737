//! The `FI_EP_RDM` endpoint: libfabric's messages, tags, RMA and atomics, as a front on the engine.
//!
//! A short message is one fragment. A long one is registered and offered, and its receiver gets it
//! straight into the matching buffer. A receipt ends that, and any send that asks for delivery.
//! A short one is offered too while its sender has no `credit`.

mod abort;
mod atomic;
mod atomic_calls;
mod buffer;
mod calls;
mod closing;
mod credit;
mod domain_regions;
mod host;
mod info;
mod loaded;
mod matching;
mod message;
mod mpi;
mod name;
mod ops;
mod peers;
mod receive;
mod region;
mod rma;
mod send;
mod sessions;
mod setup;
mod waiting;

use std::cell::{Cell, RefCell};
use std::ffi::{c_int, c_void};
use std::ops::Deref;
use std::os::fd::RawFd;
use std::sync::Arc;

use libfabric_sys::*;
use slab::Slab;

pub use self::abort::{ABORT_BY_SIGNAL, restore_aborts};
use self::domain_regions::DomainRegions;
pub use self::host::Host;
use self::host::OnLinux;
use self::message::MessageBody;
pub use self::message::{Encoded, MessageHeader, Payload};
pub use self::mpi::Caller;
pub use self::name::RdmName;
use self::peers::Housekeeping;
pub use self::receive::ReceiveRequest;
use self::receive::Receives;
use self::rma::Transfer;
pub use self::send::SendRequest;
use self::send::Sends;
use self::waiting::Waiting;
use crate::engine::{self, Clock, Settings, Threads, Upcall};
use crate::ofi::av::Av;
use crate::ofi::cq::ProgressSource;
use crate::ofi::direction::Direction;
use crate::ofi::domain::{Domain, EndpointType};
use crate::ofi::endpoint::{AnyEndpoint, Bindings};
use crate::ofi::hints;
use crate::ofi::object::{Errno, Object, ObjectState, Result};
use crate::protocol::Failure;
use crate::time::{Duration, Instant};
use crate::waiting::Alarm;

const IOV_LIMIT: usize = 4;
const INJECT_SIZE: usize = 16 << 10;
/// The longest message that is sent unasked, and so the most that an unexpected one holds.
const EAGER_SIZE: usize = 64 << 10;
/// MPICH yields the processor between reads of its queue, which takes several times as long as a poll. With one poll
/// in each, its latency is 9% longer.
const POLLS_IN_A_READ: usize = 4;
/// The default flags that a send may have.
const SEND_FLAGS: u64 = hints::SEND_FLAGS | FI_DELIVERY_COMPLETE | FI_MATCH_COMPLETE;
/// Programs pass these to say what the call says already.
const IDLE_FLAGS: u64 = FI_MSG | FI_TAGGED | FI_SEND | FI_RECV | FI_REMOTE_CQ_DATA | FI_MORE;

pub const ENDPOINT_TYPE: EndpointType = EndpointType {
    ep_type: FI_EP_RDM,
    list: info::list,
    open,
    name_format: Some(name::FORMAT),
    mr_ops: Some(&region::MR_OPS),
    query_atomic: Some(atomic::query),
    has_counters: true,
    has_thread: true,
};

/// What an operation of the engine's was for.
#[derive(Clone, Copy)]
pub enum Token {
    Nothing,
    /// A slot among the sends.
    Send(usize),
    /// A slot among the fetches.
    Fetch(usize),
    /// A slot among the reads, writes and atomics.
    Transfer(usize),
}

impl From<Failure> for Errno {
    fn from(failure: Failure) -> Errno {
        Errno(match failure {
            Failure::Unreachable | Failure::UnknownPeer => FI_EHOSTUNREACH,
            Failure::PeerClosed => FI_ECONNRESET,
            Failure::NoMemory => FI_ENOMEM,
            Failure::Cancelled => FI_ECANCELED,
            Failure::Refused(_) => FI_EACCES,
            Failure::Corrupt => FI_EIO,
        })
    }
}

impl From<engine::Error> for Errno {
    fn from(error: engine::Error) -> Errno {
        match error {
            engine::Error::Again => Errno::AGAIN,
            engine::Error::Failure(failure) => failure.into(),
            engine::Error::NoCommonNetwork(why) => {
                log::warn!("{why}");
                Errno(FI_EHOSTUNREACH)
            }
            engine::Error::Key(why) => {
                log::error!("{why}");
                Errno(FI_EKEYREJECTED as c_int)
            }
            _ => Errno(FI_EOTHER as c_int),
        }
    }
}

/// `fi_endpoint`. The sockets are opened here, so the name is known before `fi_enable`.
///
/// # Safety
/// The pointers of `info` are null or valid.
unsafe fn open(domain: Arc<Object<Domain>>, info: &fi_info, context: *mut c_void) -> Result<*mut fid_ep> {
    let caller = Caller::of(info);
    let (engine, name, settings) =
        setup::open_engine(domain.name.as_deref().unwrap_or(setup::EVERY_INTERFACE), caller)?;
    // SAFETY: the caller's promise.
    let bindings = unsafe { Bindings::new(domain, info) };
    let mut endpoint = RdmEndpoint::new(bindings, engine, name, &settings, info.caps, caller);
    endpoint._place = (caller == Caller::Mpi).then(|| sessions::Place::take(name));
    Ok(Object::publish(ops::header(context), endpoint))
}

pub struct RdmEndpoint<H: Host = OnLinux> {
    bindings: Bindings,
    engine: H,
    name: RdmName,
    _place: Option<sessions::Place>,
    /// Without `FI_DIRECTED_RECV` a receive's source is ignored.
    is_directed: bool,
    /// The application has posted something since the engine last ran.
    was_called: Cell<bool>,
    is_broken: Cell<bool>,
    caller: Caller,
    close_timeout: Duration,
    waiting: Waiting,
    housekeeping: RefCell<Housekeeping>,
    sends: RefCell<Sends>,
    receives: RefCell<Receives>,
    transfers: RefCell<Slab<Transfer>>,
}

impl<H: Host> ObjectState for RdmEndpoint<H> {
    type Header = fid_ep;
    const CLASS: u32 = FI_CLASS_EP;

    fn finish(&mut self) -> Result {
        self.detach(self);
        self.av().inspect(|av| av.detach(self)).ok();
        if self.is_enabled() {
            let _lock = self.domain.lock();
            self.domain.shared::<DomainRegions<H>>().detach(self);
        }
        self.drain_and_close()
    }
}

impl<H: Host> Deref for RdmEndpoint<H> {
    type Target = Bindings;

    #[inline]
    fn deref(&self) -> &Bindings {
        &self.bindings
    }
}

impl<H: Host> AnyEndpoint for RdmEndpoint<H> {
    fn name(&self) -> &[u8] {
        self.name.as_bytes()
    }

    fn on_enabled(&self) {
        // SAFETY: an endpoint lives in its `Object`, and detaches itself when closed.
        let _ = self.av().map(|av| unsafe { av.attach(self) });
        // SAFETY: as above.
        unsafe { self.domain.shared::<DomainRegions<H>>().attach(self) };
        self.start_background_progress();
    }

    fn cancel(&self, context: *mut c_void) -> Result {
        self.admit(&self.receive).map(|_| self.cancel_receive(context))
    }

    fn min_multi_recv(&self) -> usize {
        self.receives.borrow().min_multi_recv
    }

    fn set_min_multi_recv(&self, bytes: usize) -> Result {
        self.receives.borrow_mut().min_multi_recv = bytes;
        Ok(())
    }
}

impl<H: Host> RdmEndpoint<H> {
    /// `name` is that of the engine's address.
    pub fn new(
        bindings: Bindings,
        engine: H,
        name: RdmName,
        settings: &Settings,
        caps: u64,
        caller: Caller,
    ) -> Self {
        RdmEndpoint {
            bindings,
            engine,
            name,
            _place: None,
            is_directed: caps & FI_DIRECTED_RECV != 0,
            was_called: Cell::new(false),
            is_broken: Cell::new(false),
            caller,
            close_timeout: settings.close_timeout.map_or(Duration::MAX, Duration::from),
            waiting: Waiting::default(),
            housekeeping: RefCell::new(Housekeeping::new(settings.peer_timeout.into())),
            sends: RefCell::default(),
            receives: RefCell::default(),
            transfers: RefCell::default(),
        }
    }

    #[inline]
    fn now(&self) -> Instant {
        self.engine.platform().now()
    }

    /// Checks that an operation may be posted in `direction`.
    #[inline]
    fn admit(&self, direction: &Direction) -> Result<&Av> {
        self.was_called.set(true);
        let av = self.av()?;
        direction.cq().map(|_| av)
    }

    /// Makes `call`, again if the engine had yet to learn of the peer. An unused address thus costs it nothing.
    #[inline(always)]
    fn with_peer(
        &self,
        av: &Av,
        index: fi_addr_t,
        mut call: impl FnMut() -> std::result::Result<(), engine::Error>,
    ) -> Result {
        let mut is_added = false;
        // A loop, so that `call` has one caller and is inlined.
        loop {
            match call() {
                Err(engine::Error::Failure(Failure::UnknownPeer)) if !is_added => self.add_peer(av, index)?,
                outcome => return Ok(outcome?),
            }
            is_added = true;
        }
    }

    #[cold]
    fn add_peer(&self, av: &Av, index: fi_addr_t) -> Result {
        Ok(self.engine.add_peer(&RdmName::at(av, index)?.address().to_bytes()).map(drop)?)
    }

    #[inline]
    fn on_upcall(&self, upcall: Upcall<'_, Token>) {
        match upcall {
            Upcall::Fragment { peer, tag, data } => match Payload::parse(tag, data) {
                Some(Payload::Message(head, bytes)) => {
                    self.on_message(peer, head, MessageBody::Bytes(bytes.into()))
                }
                Some(Payload::Offer(head, regions)) => {
                    self.on_message(peer, head, MessageBody::Offer(regions))
                }
                Some(Payload::Receipt(number)) => self.on_receipt(peer, number),
                Some(Payload::Written { data, len }) => self.on_written(data, len),
                Some(Payload::Ask) => self.on_ask(peer),
                Some(Payload::Grant(amount)) => self.on_grant(peer, amount),
                Some(Payload::Check) => {}
                None => log::warn!("dropped a fragment that no libfabric endpoint of this version sent"),
            },
            Upcall::Completed { token, result } => match token {
                Token::Nothing => {}
                Token::Send(slot) => self.on_sent(slot, result.err().map(Errno::from)),
                Token::Transfer(slot) => self.on_transferred(slot, result.map_err(Errno::from)),
                Token::Fetch(slot) => {
                    self.end_get(&mut self.receives.borrow_mut().fetches, slot, result.err().map(Errno::from))
                }
            },
            Upcall::PeerEnded { peer, failure, report } => self.on_peer_end(peer, failure, report),
            Upcall::Silent { .. } => {}
        }
    }

    /// One poll outside a read of a queue. The next of those meets any error again, and reports it.
    #[cold]
    fn poll(&self) {
        let _ = self.engine.progress(|upcall| self.on_upcall(upcall));
        self.schedule_chores();
    }

    /// What was lost belongs to no operation any more, so the entry has no context.
    fn fail_completed_sends(&self, errno: Errno) {
        if self.caller != Caller::Plain {
            H::fail_job();
        }
        self.transmit.fail(fi_cq_tagged_entry { flags: FI_SEND, ..Default::default() }, errno, 0);
    }
}

impl<H: Host> ProgressSource for RdmEndpoint<H> {
    #[inline]
    fn progress(&self, directions: u64) {
        // An application that reads a batch in small helpings does not pay a system call for each.
        let is_draining = directions & FI_RECV != 0 && self.receive.cq().is_ok_and(|cq| !cq.is_empty());
        let was_called = self.was_called.replace(false);
        if !self.is_enabled() || (is_draining && !was_called) {
            return;
        }
        let poll = |_| self.engine.progress(|upcall| self.on_upcall(upcall));
        let is_eventful = |upcalls: &std::result::Result<_, _>| !matches!(upcalls, Ok(0));
        let outcome = match self.waiting.take_sleepers_poll() {
            true => Some(self.engine.poll_as_waiter(|upcall| self.on_upcall(upcall))).filter(is_eventful),
            false => (0..POLLS_IN_A_READ).map(poll).find(is_eventful),
        };
        match outcome {
            None => self.do_chores(self.now()),
            Some(Err(error)) if !self.is_broken.replace(true) => self.fail_completed_sends(error.into()),
            Some(_) => {}
        }
        self.schedule_chores();
    }

    fn links(&self, _: u64, links: &mut Vec<RawFd>) {
        links.extend(&self.engine.platform().links().fds);
    }

    fn watch(&self, alarm: &Arc<Alarm>, is_in_call: bool) -> Result<bool> {
        self.enrol(alarm, is_in_call)
    }

    fn unwatch(&self, alarm: &Arc<Alarm>) {
        self.withdraw_alarm(alarm);
    }
}
