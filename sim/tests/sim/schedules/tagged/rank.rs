//! One rank: the shipped tagged endpoint, with its queue and its address vector, and three threads.
//!
//! One posts what the schedule orders, one reads the queue, and one is the engine's. The first never helps the second,
//! so a wake-up that is lost stays lost.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::ffi::{c_int, c_void};
use std::io;
use std::ops::Deref;
use std::ptr::{null, null_mut, without_provenance_mut};
use std::rc::Rc;
use std::sync::Arc;

use libc::iovec;
use libfabric_sys::*;
use seqlane::engine::{Engine, Error, Settings, Upcall};
use seqlane::ofi::cq::Cq;
use seqlane::ofi::domain::EndpointType;
use seqlane::ofi::endpoint::{Bindings, enter, ep_ops};
use seqlane::ofi::object::{Object, table};
use seqlane::ofi::provider::{EndpointTypes, entry};
use seqlane::protocol::Peer;
use seqlane::rdm::{
    self, Caller, Host, MessageHeader, RdmEndpoint, RdmName, ReceiveRequest, SendRequest, Token,
};
use seqlane::time::{Duration, Instant, LONG_AGO, NEVER, millis};
use seqlane::waiting::Timer;
use seqlane_sim::{Machine, Program};

use super::audit::{Audit, End, Envelope, Kind};
use super::threads::{self, Sleep, Thread, Threaded, clock};

/// A sleeper's timer may be a millisecond late, and a full link is tried again after a while.
const LATENESS: Duration = millis(2);
/// A rank that polls is simulated with ever longer pauses between its empty polls, up to this.
const LONGEST_PAUSE: Duration = millis(20);
const ABORTED: &str = "aborted";

struct Process(Rc<Engine<Threaded>>);

impl Deref for Process {
    type Target = Engine<Threaded>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl Host for Process {
    type Platform = Threaded;

    fn add_peer(&self, address: &[u8]) -> Result<Peer, Error> {
        self.0.add_peer(address)
    }

    fn close(&mut self, upcall: impl FnMut(Upcall<'_, Token>)) -> Result<(), Error> {
        self.stop_background();
        self.0.close(upcall)
    }

    fn fail_job() -> ! {
        threads::machine().warnings.borrow_mut().push(ABORTED.into());
        threads::exit()
    }
}

type Endpoint = RdmEndpoint<Process>;

struct Provider;

impl EndpointTypes for Provider {
    const ALL: &[&EndpointType] = &[&rdm::ENDPOINT_TYPE];

    fn clock() -> Instant {
        clock()
    }

    fn new_timer() -> io::Result<Arc<dyn Timer>> {
        threads::new_timer()
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Order {
    /// With its flags. Those of `FI_INJECT` alone make it `fi_tinject`.
    Send(Envelope, u64),
    Receive(Envelope, Kind),
    /// Cancels this share of the receives.
    Cancel {
        one_in: usize,
    },
    /// Removes this host from the address vector, and inserts it again.
    Reinsert(usize),
    Compute(Duration),
    Close,
}

pub struct Setup {
    pub host: usize,
    pub caller: Caller,
    /// It waits in `fi_cq_sread`, and does not poll.
    pub sleeps: bool,
    /// The first are the hosts'.
    pub names: Vec<RdmName>,
    pub audit: Rc<RefCell<Audit>>,
}

pub struct Rank {
    setup: Setup,
    machine: Rc<Machine>,
    engine: Rc<Engine<Threaded>>,
    /// Null once it is closed.
    ep: Cell<*mut fid_ep>,
    cq: *mut fid_cq,
    av: *mut fid_av,
    /// In the order of closing.
    objects: [*mut fid; 4],
    orders: RefCell<VecDeque<Order>>,
    computes_until: Cell<Instant>,
    is_closing: Cell<bool>,
    is_reading: Cell<bool>,
    is_in_sread: Cell<bool>,
}

/// Contexts count from 1, since an entry without one tells of a loss.
fn context(serial: usize) -> *mut c_void {
    without_provenance_mut(serial + 1)
}

impl Rank {
    pub fn open(
        setup: Setup,
        machine: Rc<Machine>,
        engine: Engine<Threaded>,
        settings: &Settings,
    ) -> Rc<Rank> {
        static FID_OPS: fi_ops = Endpoint::FID_OPS;
        static EP_OPS: fi_ops_ep = ep_ops::<Endpoint>();
        let (mut fabric, mut domain, mut av, mut cq) = (null_mut(), null_mut(), null_mut(), null_mut());
        let (mut info, engine) = (fi_info::default(), Rc::new(engine));
        let mut queue =
            fi_cq_attr { format: FI_CQ_FORMAT_TAGGED, wait_obj: FI_WAIT_FD, ..Default::default() };
        let names: Vec<u8> = setup.names.iter().flat_map(RdmName::as_bytes).copied().collect();
        // SAFETY: each call is as its man page asks.
        let ep = threads::on(&machine, || unsafe {
            assert_eq!(entry::<Provider>().fabric.unwrap()(null_mut(), &mut fabric, null_mut()), 0);
            assert_eq!(fi_domain(fabric, &mut info, &mut domain, null_mut()), 0);
            assert_eq!(fi_av_open(domain, &mut fi_av_attr::default(), &mut av, null_mut()), 0);
            assert_eq!(fi_cq_open(domain, &mut queue, &mut cq, null_mut()), 0);
            let count = setup.names.len();
            assert_eq!(
                fi_av_insert(av, names.as_ptr().cast(), count, null_mut(), 0, null_mut()),
                count as c_int
            );
            let (bindings, name) =
                (Bindings::new(Object::share(domain).unwrap(), &info), setup.names[setup.host]);
            let endpoint = Endpoint::new(
                bindings,
                Process(engine.clone()),
                name,
                settings,
                FI_DIRECTED_RECV,
                setup.caller,
            );
            let fid = Object::<Endpoint>::fid(&FID_OPS, null_mut());
            let ep = Object::publish(fid_ep { fid, ops: table(&EP_OPS), ..Default::default() }, endpoint);
            assert_eq!(
                [fi_ep_bind(ep, av.cast(), 0), fi_ep_bind(ep, cq.cast(), FI_SEND | FI_RECV), fi_enable(ep)],
                [0; 3]
            );
            ep
        });
        let (orders, computes_until, is_closing, is_in_sread) = Default::default();
        Rc::new(Rank {
            setup,
            machine,
            engine,
            ep: ep.into(),
            cq,
            av,
            objects: [cq.cast(), av.cast(), domain.cast(), fabric.cast()],
            orders,
            computes_until,
            is_closing,
            is_reading: true.into(),
            is_in_sread,
        })
    }

    pub fn order(&self, order: Order) {
        self.orders.borrow_mut().push_back(order);
    }

    pub fn has_orders(&self) -> bool {
        !self.orders.borrow().is_empty() && !self.is_closing.get() && !self.machine.has_exited.get()
    }

    fn audit(&self) -> std::cell::RefMut<'_, Audit> {
        self.setup.audit.borrow_mut()
    }

    /// A call that the process's end has cut short returns an error that means nothing.
    fn checked(&self, status: isize) -> isize {
        if self.machine.has_exited.get() {
            threads::exit();
        }
        assert_ne!(status, -(FI_EOTHER as isize), "a call has panicked");
        status
    }

    fn call(&self, call: impl FnOnce(&Endpoint) -> seqlane::ofi::object::Result) -> c_int {
        // SAFETY: only the thread that posts closes the endpoint, once the other has ended.
        -self.checked(unsafe { enter(self.ep.get(), call) } as isize) as c_int
    }

    /// Some buffers are in two parts.
    fn parts(&self, serial: usize) -> [iovec; 2] {
        let operation = &mut self.audit().operations[serial];
        let (start, len) = (operation.buffer.as_mut_ptr(), operation.envelope.len);
        let cut = if serial.is_multiple_of(3) { len / 3 } else { len };
        [(0, cut), (cut, len - cut)]
            .map(|(at, iov_len)| iovec { iov_base: start.wrapping_add(at).cast(), iov_len })
    }

    fn send(&self, envelope: Envelope, flags: u64) {
        let serial = self.audit().post(Kind::Send { needs_match: flags & FI_MATCH_COMPLETE != 0 }, envelope);
        let (parts, to, tag, data) =
            (self.parts(serial), envelope.to as fi_addr_t, envelope.tag, Some(serial as u64));
        let parts = &parts[..if parts[1].iov_len == 0 { 1 } else { 2 }];
        if flags == FI_INJECT {
            let head = MessageHeader { tag, data, receipt: None, needs_match: false };
            // SAFETY: the audit keeps every buffer until the end.
            match self.call(|ep| unsafe { ep.inject(parts[0].iov_base.cast(), envelope.len, to, head) }) {
                FI_EAGAIN => self.audit().refusals += 1,
                err => return self.audit().end(serial, &fi_cq_err_entry { err, ..Default::default() }),
            }
        }
        let request = SendRequest {
            parts,
            to,
            tag,
            data,
            context: context(serial),
            flags: flags & !FI_INJECT | FI_COMPLETION,
        };
        let is_default = self.setup.caller == Caller::Mpich && flags == FI_DELIVERY_COMPLETE;
        // SAFETY: as above.
        let error = self
            .call(|ep| unsafe { if is_default { ep.send_for_mpich(request) } else { ep.send(&request) } });
        assert_eq!(error, 0, "a send was refused");
    }

    fn receive(&self, serial: usize, flags: u64) {
        let Envelope { from, tag, ignore, .. } = self.audit().operations[serial].envelope;
        let (parts, from) = (&self.parts(serial), from.map_or(FI_ADDR_UNSPEC, |from| from as fi_addr_t));
        let request = ReceiveRequest {
            parts,
            from,
            tag,
            ignore,
            context: context(serial),
            flags: flags | FI_COMPLETION,
        };
        // SAFETY: as for a send.
        assert_eq!(self.call(|ep| unsafe { ep.post_receive(&request) }), 0, "a receive was refused");
    }

    fn cancel(&self, one_in: usize) {
        let count = self.audit().operations.len();
        for serial in (0..count).step_by(one_in) {
            // SAFETY: the endpoint is open. It ignores a context that is not one of its posted receives'.
            self.checked(unsafe { fi_cancel(self.ep.get().cast(), context(serial)) });
        }
    }

    fn reinsert(&self, peer: usize) {
        let (name, mut index) = (self.setup.names[peer].as_bytes().as_ptr().cast(), peer as fi_addr_t);
        // SAFETY: the address vector is open.
        unsafe {
            assert_eq!(self.checked(fi_av_remove(self.av, &mut index, 1, 0) as isize), 0);
            assert_eq!(fi_av_insert(self.av, name, 1, &mut index, 0, null_mut()), 1);
        }
        assert_eq!(index, peer as fi_addr_t);
    }

    fn signal(&self) {
        // SAFETY: the queue is open.
        unsafe { fi_cq_signal(self.cq) };
    }

    /// The life of the thread that posts.
    fn obey(self: Rc<Self>) {
        loop {
            let order = self.orders.borrow_mut().pop_front();
            match order {
                None => self.sleep_until(|rank| if rank.has_orders() { LONG_AGO } else { NEVER }),
                Some(Order::Send(envelope, flags)) => self.send(envelope, flags),
                Some(Order::Receive(envelope, kind)) => {
                    let serial = self.audit().post(kind, envelope);
                    self.receive(serial, if kind == Kind::Probe { FI_PEEK | FI_CLAIM } else { 0 });
                }
                Some(Order::Cancel { one_in }) => self.cancel(one_in),
                Some(Order::Reinsert(peer)) => self.reinsert(peer),
                Some(Order::Compute(duration)) => {
                    self.computes_until.set(clock() + duration);
                    self.signal();
                }
                Some(Order::Close) => return self.close(),
            }
        }
    }

    fn sleep_until(self: &Rc<Self>, due: fn(&Rank) -> Instant) {
        let rank = self.clone();
        Sleep::until(move |_| due(&rank), false).begin();
    }

    fn close(self: &Rc<Self>) {
        self.is_closing.set(true);
        self.signal();
        self.sleep_until(|rank| if rank.is_reading.get() { NEVER } else { LONG_AGO });
        // SAFETY: nothing uses the endpoint after this.
        let status = self.checked(unsafe { fi_close(self.ep.take().cast()) } as isize);
        while self.read(false) {}
        let has_finished_sends = self.setup.caller != Caller::Plain;
        self.audit().ends[self.setup.host] =
            Some(if status == 0 { End::Closed { has_finished_sends } } else { End::CloseFailed });
        self.machine.exit();
    }

    /// Returns whether there was an entry.
    fn read(&self, sleeps: bool) -> bool {
        // Its first fields are those of a tagged entry.
        let mut entry = fi_cq_err_entry::default();
        let out = (&raw mut entry).cast();
        self.is_in_sread.set(sleeps);
        // SAFETY: the queue is open, and there is room for one entry.
        let count = unsafe {
            if sleeps { fi_cq_sread(self.cq, out, 1, null(), -1) } else { fi_cq_read(self.cq, out, 1) }
        };
        self.is_in_sread.set(false);
        match -self.checked(count) as c_int {
            -1 => {}
            FI_EAGAIN => return false,
            // SAFETY: as above.
            _ => assert_eq!(unsafe { fi_cq_readerr(self.cq, &mut entry, 0) }, 1),
        }
        let Some(serial) = entry.op_context.addr().checked_sub(1) else {
            self.audit().warned.push(self.setup.host);
            return true;
        };
        if self.audit().operations[serial].kind == Kind::Probe && entry.err == 0 {
            self.audit().operations[serial].kind = Kind::Receive;
            if !self.ep.get().is_null() {
                self.receive(serial, FI_CLAIM);
            }
        } else {
            self.audit().end(serial, &entry);
        }
        true
    }

    /// The life of the thread that reads the queue.
    fn read_on(self: Rc<Self>) {
        let shortest = self.machine.spec.wake_time;
        let mut pause = shortest;
        while !self.is_closing.get() {
            if clock() < self.computes_until.get() {
                self.sleep_until(
                    |rank| if rank.is_closing.get() { LONG_AGO } else { rank.computes_until.get() },
                );
            } else if self.read(self.setup.sleeps) || self.setup.sleeps {
                pause = shortest;
            } else {
                // An idle poll may leave a packet unread.
                let has_unread = self.machine.has_unread();
                pause = if has_unread { shortest } else { LONGEST_PAUSE.min(pause * 2) };
                let until = clock() + pause;
                Sleep::until(move |_| until, !has_unread).begin();
            }
        }
        self.is_reading.set(false);
    }

    /// The reader sleeps in `fi_cq_sread` until `wakes_at`, unless a packet comes.
    fn check_sleep(&self, wakes_at: Instant) {
        // SAFETY: both are open, and no thread is running.
        let (cq, ep) = unsafe { (Object::<Cq>::of(self.cq), Object::<Endpoint>::of(self.ep.get())) };
        let work_at =
            self.engine.inspect(|it| if it.wants_to_transmit() { LONG_AGO } else { it.next_deadline() });
        let (now, mut audit) = (clock(), self.audit());
        let problem =
            |what| format!("host {} sleeps at {now:?} until {wakes_at:?}, past {what}", self.setup.host);
        audit.require(cq.is_empty(), || problem("an entry"));
        audit.require(wakes_at <= ep.next_chore().max(now), || problem("a chore"));
        audit.require(wakes_at <= work_at.expect("no thread has panicked").max(now) + LATENESS, || {
            problem("the engine's work")
        });
        audit.sleeps += 1;
    }
}

/// A rank's threads, as the world runs them.
pub struct Running {
    rank: Rc<Rank>,
    threads: [Thread; 3],
    turns: usize,
}

const READER: usize = 0;

impl Running {
    pub fn start(rank: &Rc<Rank>) -> Running {
        let (reader, poster, engine) = (rank.clone(), rank.clone(), rank.engine.clone());
        let threads = [
            Thread::spawn(move || reader.read_on()),
            Thread::spawn(move || poster.obey()),
            Thread::spawn(move || engine.run_background()),
        ];
        Running { rank: rank.clone(), threads, turns: 0 }
    }

    fn wakes_at(&self, thread: usize) -> Instant {
        let is_held = self.threads.iter().any(Thread::is_alone) && !self.threads[thread].is_alone();
        if is_held { NEVER } else { self.threads[thread].wakes_at(&self.rank.machine) }
    }
}

impl Program for Running {
    fn run(&mut self) -> Instant {
        let (rank, count) = (self.rank.clone(), self.threads.len());
        threads::on(&rank.machine, || {
            self.turns += 1;
            for thread in (0..count).map(|offset| (self.turns + offset) % count) {
                if self.wakes_at(thread) <= clock() && !rank.machine.has_exited.get() {
                    self.threads[thread].resume();
                }
            }
            if rank.machine.has_exited.get() {
                if rank.machine.warnings.borrow().iter().any(|warning| warning == ABORTED) {
                    rank.audit().ends[rank.setup.host] = Some(End::Aborted);
                }
                return NEVER;
            }
            let wakes_at = self.wakes_at(READER);
            if rank.is_in_sread.get() && wakes_at > clock() && !self.threads.iter().any(Thread::is_alone) {
                rank.check_sleep(wakes_at);
            }
            (0..count).map(|thread| self.wakes_at(thread)).min().unwrap_or(NEVER)
        })
    }

    fn compute(&mut self, duration: Duration) {
        self.rank.order(Order::Compute(duration));
    }

    fn close(&mut self) {
        self.rank.order(Order::Close);
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let rank = &self.rank;
        threads::on(&rank.machine, || {
            rank.machine.exit();
            self.threads.iter_mut().for_each(Thread::unwind);
            for object in [rank.ep.take().cast()].into_iter().chain(rank.objects).filter(|it| !it.is_null()) {
                // SAFETY: it is open, and no thread is left to use it.
                unsafe { fi_close(object) };
            }
        });
    }
}
