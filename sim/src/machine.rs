//! What an engine runs on in the simulator: a clock that work advances, and the host's sockets.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use seqlane::engine::{Clock, Doorbell, Platform, Settings};
use seqlane::link::LinkKinds;
use seqlane::protocol::{Application, NewController, PathPolicy};
use seqlane::seal::{Keyring, Secret};
use seqlane::time::{Duration, Instant, NEVER, micros, nanos, seconds};

use crate::memory::Buffer;
use crate::meter;
use crate::network::Network;
use crate::socket::{ReceiveQueue, Socket};
use crate::tampering::NonceWatch;
use crate::tcp::{Kernel, TcpConnector};

#[derive(Clone, Copy, Debug)]
pub struct Sealing {
    /// Every byte of it is this.
    pub secret: u8,
    pub uses_of_a_key: u32,
}

impl Sealing {
    pub(crate) fn keyring(self, id: u64) -> Keyring {
        Keyring::new(Secret::new(&[self.secret; Secret::LEN]), id, id).with_uses_of_a_key(self.uses_of_a_key)
    }
}

/// How every host is set up.
#[derive(Clone, Copy, Debug)]
pub struct HostSpec {
    pub links: LinkKinds,
    pub peer_timeout: Option<Duration>,
    pub close_timeout: Duration,
    pub keeps_silent_peers: bool,
    pub detect_exits: bool,
    pub path_policy: PathPolicy,
    pub source_ports: u8,
    pub checksum: bool,
    pub sealing: Option<Sealing>,
    /// As the kernel reports it, which is twice what was asked for.
    pub socket_buffer: usize,
    /// What a connection holds each way.
    pub tcp_buffer: usize,
    /// A read from a connection may stop at any byte.
    pub cuts_reads: bool,
    /// The processor time that one packet takes.
    pub receive_cost: Duration,
    pub send_cost: Duration,
    /// A waiting process notices a packet after one to two of these.
    pub wake_time: Duration,
    /// So many hosts take turns on one core, a poll each. Each then yields for `wake_time` or more.
    pub hosts_per_core: usize,
    /// Idle polls can watch a flag, as with io_uring.
    pub has_doorbell: bool,
    /// What its datagrams obey instead of our congestion controller.
    pub controller: Option<NewController>,
}

impl Default for HostSpec {
    fn default() -> Self {
        HostSpec {
            links: LinkKinds::UDP,
            peer_timeout: Some(seconds(10)),
            close_timeout: seconds(60),
            keeps_silent_peers: false,
            detect_exits: Settings::default().detect_exits,
            path_policy: PathPolicy::Adaptive,
            source_ports: Settings::default().ports_on_a_rail(),
            checksum: false,
            sealing: None,
            socket_buffer: 416 << 10,
            tcp_buffer: 1 << 20,
            cuts_reads: false,
            receive_cost: nanos(300),
            send_cost: nanos(250),
            wake_time: micros(1),
            hosts_per_core: 1,
            has_doorbell: true,
            controller: None,
        }
    }
}

pub struct Machine {
    pub spec: HostSpec,
    pub network: Rc<RefCell<Network>>,
    /// The network's port, and the socket's queue, for each rail.
    pub ports: Vec<usize>,
    pub queues: Vec<RefCell<ReceiveQueue>>,
    pub kernel: RefCell<Kernel>,
    /// It runs ahead of the world's while the process works.
    pub clock: Cell<Instant>,
    /// How many have been read or sent.
    pub packets: Cell<usize>,
    /// How long the process waited before its present turn on a shared core.
    pub waited_for_core: Cell<Option<Duration>>,
    pub watchdog_at: Cell<Instant>,
    pub is_thread_woken: Cell<bool>,
    pub has_exited: Cell<bool>,
    pub warnings: RefCell<Vec<String>>,
    pub nonces: RefCell<NonceWatch>,
}

impl Machine {
    pub fn new(host: usize, node: usize, spec: HostSpec, network: Rc<RefCell<Network>>) -> Self {
        let ports = network.borrow().node_ports[node].clone();
        ports.iter().for_each(|&port| network.borrow_mut().ports[port].has_tcp = spec.links.tcp);
        let (clock, packets, waited_for_core, is_thread_woken, has_exited, warnings, nonces) =
            Default::default();
        Machine {
            queues: ports.iter().map(|_| ReceiveQueue::new(spec.socket_buffer).into()).collect(),
            kernel: Kernel::new(host, &spec).into(),
            spec,
            network,
            ports,
            clock,
            packets,
            waited_for_core,
            watchdog_at: NEVER.into(),
            is_thread_woken,
            has_exited,
            warnings,
            nonces,
        }
    }

    /// Spends `cost` on each of `packets`, and returns the time afterwards.
    pub fn work_on(&self, packets: usize, cost: Duration) -> Instant {
        self.packets.set(self.packets.get() + packets);
        self.clock.set(self.clock.get() + packets as u64 * cost);
        self.clock.get()
    }

    /// A system call. `work` is given the process's time.
    pub fn in_kernel<T>(&self, work: impl FnOnce(&mut Kernel, &mut Network, Instant) -> T) -> T {
        let (mut kernel, mut network) = (self.kernel.borrow_mut(), self.network.borrow_mut());
        let now = self.clock.get().max(network.agenda.now);
        meter::exempt(|| work(&mut kernel, &mut network, now))
    }

    /// Returns whether the process was still there.
    pub fn exit(&self) -> bool {
        self.in_kernel(Kernel::exit);
        !self.has_exited.replace(true)
    }

    /// A datagram waits, or a connection is ready.
    pub fn has_unread(&self) -> bool {
        self.queues.iter().any(|queue| !queue.borrow().is_empty()) || self.kernel.borrow().has_ready()
    }
}

pub struct Simulated(pub Rc<Machine>);

impl Application for Simulated {
    type Memory = Buffer;
    type Token = u64;
    type Connector = TcpConnector;
}

impl Clock for Simulated {
    fn now(&self) -> Instant {
        self.0.clock.get()
    }

    /// The gap says nothing here, because polls that would find nothing are left out.
    fn wait_for_core(&self, _: Duration, _: Instant) -> Option<Duration> {
        self.0.waited_for_core.get()
    }

    fn set_watchdog(&self, at: Instant) {
        self.0.watchdog_at.set(at);
    }

    fn wake_background(&self) {
        self.0.is_thread_woken.set(true);
    }
}

impl Doorbell for Simulated {
    fn arm(&self) -> bool {
        self.0.spec.has_doorbell
    }

    fn has_rung(&self) -> bool {
        self.0.has_unread()
    }
}

impl Platform for Simulated {
    type Link = Socket;

    fn rival_controller(&self) -> Option<NewController> {
        self.0.spec.controller
    }

    fn warn(&self, text: &str) {
        meter::exempt(|| self.0.warnings.borrow_mut().push(text.into()));
    }

    fn new_region_key(&self) -> u64 {
        self.0.network.borrow_mut().rng.u64(..)
    }

    /// Handlers here never nest.
    fn free_stack_eighths(&self) -> usize {
        8
    }
}
