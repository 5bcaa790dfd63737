//! One host's process: the engine that ships, and when its application and its background thread run.
//!
//! An application that waits polls without pause. Only the polls that can find something are simulated.

use std::cell::Cell;
use std::rc::Rc;

use rustc_hash::FxHashMap;
use seqlane::engine::{Closing, Engine, Platform, Settings, Sleep, Upcall};
use seqlane::link::Link;
use seqlane::protocol::{Peer, Transport};
use seqlane::time::{Duration, Instant, LONG_AGO, NEVER, nanos};
use seqlane::wire::{Address, RailAddress};

use crate::agenda::Due;
use crate::ledger::{Ending, Ledger};
use crate::machine::{Machine, Simulated};
use crate::meter::{self, Usage};
use crate::network::{Network, Packet};
use crate::socket::Socket;
use crate::tcp::{Kernel, TcpConnector};

/// So many polls in a row that do nothing, although they want to run at once or something waits, are a spin.
const MOST_IDLE_POLLS: u32 = 10_000;
const UNPOISONED: &str = "a panic ends the run";

/// Takes the place of the plain application and its engine, with an engine and threads of its own.
pub trait Program {
    /// One turn on the processor. Returns when it is next to run, if no packet comes first.
    fn run(&mut self) -> Instant;

    fn compute(&mut self, duration: Duration);

    fn close(&mut self);
}

pub fn open_engine<P: Platform<Link = Socket, Connector = TcpConnector>>(
    machine: &Rc<Machine>,
    address: &Address,
    platform: impl FnOnce(Simulated) -> P,
) -> (Engine<P>, Settings) {
    let spec = machine.spec;
    let settings = Settings {
        peer_timeout: spec.peer_timeout.unwrap_or_default().into(),
        close_timeout: Some(spec.close_timeout.into()),
        path_policy: spec.path_policy,
        detect_exits: spec.detect_exits,
        ..Settings::default()
    };
    let platform = platform(Simulated(machine.clone()));
    let connector = spec.links.tcp.then(|| TcpConnector(machine.clone()));
    let keyring = spec.sealing.map(|sealing| sealing.keyring(address.id));
    let engine = Engine::new(
        platform,
        links(machine),
        connector,
        keyring,
        address.clone(),
        &settings,
        spec.keeps_silent_peers,
    );
    (engine, settings)
}

fn links(machine: &Rc<Machine>) -> Vec<Socket> {
    (0..machine.ports.len()).map(|rail| Socket::new(machine.clone(), rail)).collect()
}

pub struct Process {
    pub host: usize,
    pub address: Address,
    pub machine: Rc<Machine>,
    pub heap: Usage,
    pub peak_heap: isize,
    pub socket_drops: u64,
    pub paused_until: Instant,
    /// Until then the application makes no progress calls, and the background thread stands in.
    pub computes_until: Instant,
    /// The time of its live entry in the agenda.
    pub run_at: Instant,
    pub program: Option<Box<dyn Program>>,
    engine: Engine<Simulated>,
    sleep: Sleep,
    closing: Option<Closing>,
    /// When its core is free of all that run on it.
    core_free_at: Rc<Cell<Instant>>,
    /// Since when it has had a reason to run.
    runnable_since: Instant,
    /// The world's time at the application's last poll.
    polled_at: Instant,
    /// That poll did nothing, and the application has made no call since.
    is_quiet: bool,
    idle_polls: u32,
}

impl Process {
    pub fn new(host: usize, name: &str, machine: Machine, core_free_at: Rc<Cell<Instant>>) -> Self {
        let (spec, machine) = (machine.spec, Rc::new(machine));
        let rail = |(interface, socket): (u8, &Socket)| RailAddress {
            interface,
            max_datagram: socket.capabilities().max_datagram as u16,
            name: socket.name(),
        };
        let id = machine.network.borrow_mut().rng.u64(1..);
        let address = Address {
            rails: (0..).zip(&links(&machine)).map(rail).collect(),
            id,
            host: host as u64,
            rank: host as u32,
            checksum: spec.checksum,
            label: format!("rank {host} on {name:.20}"),
            release: None,
            fingerprint: spec.sealing.map(|sealing| sealing.keyring(id).fingerprint(id)),
            links: spec.links,
        };
        Process {
            engine: open_engine(&machine, &address, |platform| platform).0,
            program: None,
            host,
            address,
            machine,
            heap: Usage::default(),
            peak_heap: 0,
            socket_drops: 0,
            paused_until: LONG_AGO,
            computes_until: LONG_AGO,
            run_at: NEVER,
            sleep: Sleep::OnLinks(LONG_AGO),
            closing: None,
            core_free_at,
            runnable_since: NEVER,
            polled_at: LONG_AGO,
            is_quiet: true,
            idle_polls: 0,
        }
    }

    fn now(&self) -> Instant {
        self.machine.network.borrow().agenda.now
    }

    /// The earliest time at which it can do anything.
    fn ready_at(&self) -> Instant {
        self.now().max(self.machine.clock.get()).max(self.paused_until).max(self.core_free_at.get())
    }

    pub fn inspect<T>(&self, look: impl FnOnce(&Transport<Simulated>) -> T) -> T {
        self.engine.inspect(look).expect(UNPOISONED)
    }

    /// The way into the engine, which keeps account of its time and its memory. What a paused process is
    /// told to do, it does when it wakes.
    pub fn call<T>(&mut self, work: impl FnOnce(&Engine<Simulated>) -> T) -> T {
        let began = self.ready_at();
        self.machine.clock.set(began);
        let result = meter::measure(&mut self.heap, || work(&self.engine));
        self.peak_heap = self.peak_heap.max(self.heap.bytes);
        if began == self.now().max(self.core_free_at.get()) {
            self.core_free_at.set(self.machine.clock.get());
        }
        result
    }

    /// The application turns from waiting to something else. It has polled until now, and will again soon.
    pub fn stop_waiting(&mut self, ledger: &mut Ledger, hosts: &FxHashMap<Peer, usize>) {
        let now = self.now();
        if self.polled_at < now && self.ready_at() == now && now >= self.computes_until {
            self.run(ledger, hosts);
        }
        self.is_quiet = false;
        self.wake(now);
    }

    /// Makes sure that it runs at `at`, or as soon after as it can.
    pub fn wake(&mut self, at: Instant) {
        self.runnable_since = self.runnable_since.min(at.max(self.now()).max(self.paused_until));
        let at = at.max(self.ready_at());
        if at < self.run_at && !self.machine.has_exited.get() {
            self.run_at = at;
            self.machine.network.borrow_mut().agenda.add(at, Due::Run(self.host));
        }
    }

    pub fn deliver(&mut self, rail: usize, packet: Box<Packet>) {
        if packet.segment.is_some() {
            return self.interrupt(|kernel, network| {
                kernel.receive(&packet, network);
                network.recycle(packet);
            });
        }
        let (machine, now) = (&self.machine, self.now());
        let mut network = machine.network.borrow_mut();
        if machine.has_exited.get() {
            return network.recycle(packet);
        }
        if let Err(packet) = machine.queues[rail].borrow_mut().push(packet, now) {
            self.socket_drops += 1;
            return network.discard(machine.ports[rail], packet);
        }
        drop(network);
        self.notice();
    }

    /// Work that the kernel does by itself.
    pub fn interrupt(&mut self, work: impl FnOnce(&mut Kernel, &mut Network)) {
        self.machine.in_kernel(|kernel, network, _| work(kernel, network));
        if self.machine.kernel.borrow().has_ready() {
            self.notice();
        }
    }

    fn notice(&mut self) {
        let wake_time = self.machine.spec.wake_time;
        let delay = wake_time + nanos(self.machine.network.borrow_mut().rng.u64(..=wake_time.as_nanos()));
        self.wake(self.now() + delay);
    }

    /// One turn on the processor. `hosts` finds a peer's host.
    pub fn run(&mut self, ledger: &mut Ledger, hosts: &FxHashMap<Peer, usize>) {
        self.run_at = NEVER;
        let (now, spec) = (self.now(), self.machine.spec);
        if self.machine.has_exited.get() || now < self.ready_at() {
            return self.wake(now);
        }
        let waited = (now - std::mem::replace(&mut self.runnable_since, NEVER)) + spec.wake_time;
        let shares_core = spec.hosts_per_core > 1;
        self.machine.waited_for_core.set(shares_core.then_some(waited));

        let packets = self.machine.packets.get();
        let next = if let Some(mut program) = self.program.take() {
            let next = self.call(|_| program.run());
            self.program = Some(program);
            next
        } else if now < self.computes_until {
            self.run_thread().min(self.computes_until)
        } else {
            self.run_application(ledger, hosts)
        };
        let is_idle = self.machine.packets.get() == packets && (next <= now || self.machine.has_unread());
        self.idle_polls = if is_idle { self.idle_polls + 1 } else { 0 };
        if self.idle_polls > MOST_IDLE_POLLS {
            return ledger.violate(format!("host {} spins at {now:?}", self.host));
        }
        self.wake(if shares_core { next.max(self.machine.clock.get() + spec.wake_time) } else { next });
    }

    /// When the background thread's sleep ends.
    fn thread_wakes_at(&self) -> Instant {
        match self.sleep {
            _ if self.machine.is_thread_woken.get() => LONG_AGO,
            Sleep::UntilWatchdog => self.machine.watchdog_at.get(),
            Sleep::OnLinks(_) if self.machine.has_unread() => LONG_AGO,
            Sleep::OnLinks(deadline) => deadline,
        }
    }

    fn run_thread(&mut self) -> Instant {
        if self.thread_wakes_at() <= self.now() {
            self.step_thread();
        }
        self.thread_wakes_at()
    }

    fn step_thread(&mut self) {
        self.machine.is_thread_woken.set(false);
        self.sleep = self.call(|engine| engine.step_background(None));
    }

    /// Returns when a poll could next find something, if no packet comes first.
    fn run_application(&mut self, ledger: &mut Ledger, hosts: &FxHashMap<Peer, usize>) -> Instant {
        self.polled_at = self.now();
        if let Some(closing) = self.closing.take() {
            return self.drain(closing, ledger, hosts);
        }
        let (packets, upcall) = (self.machine.packets.get(), self.upcalls(ledger, hosts));
        let upcalls = self.call(|engine| engine.progress(upcall)).expect(UNPOISONED);
        if self.sleep != Sleep::UntilWatchdog {
            self.step_thread();
        }
        self.is_quiet = upcalls == 0 && self.machine.packets.get() == packets;
        let clock = self.machine.clock.get();
        if !self.is_quiet {
            return clock;
        }
        // The engine reads a quiet rail only now and then.
        let mut next = if self.machine.has_unread() { clock + self.machine.spec.wake_time } else { NEVER };
        if self.inspect(Transport::wants_to_transmit) {
            let network = self.machine.network.borrow();
            let full = self
                .machine
                .ports
                .iter()
                .map(|&port| &network.ports[port])
                .filter(|port| port.room(clock) == 0);
            next = next.min(full.map(|port| port.roomy_at()).min().unwrap_or(clock));
        }
        next.min(self.inspect(Transport::next_deadline))
    }

    fn upcalls<'a>(
        &self,
        ledger: &'a mut Ledger,
        hosts: &'a FxHashMap<Peer, usize>,
    ) -> impl FnMut(Upcall<'_, u64>) + use<'a> {
        let (host, machine) = (self.host, self.machine.clone());
        move |upcall| {
            let at = machine.clock.get();
            meter::exempt(|| match upcall {
                Upcall::Fragment { peer, tag, data } => ledger.delivered(hosts[&peer], host, tag, data, at),
                Upcall::Completed { token, result } => ledger.completed(token, result),
                Upcall::PeerEnded { peer, failure, report } => {
                    ledger.ended(Ending { host, peer: hosts[&peer], at, failure, report: report.into() })
                }
                Upcall::Silent { .. } => {}
            })
        }
    }

    pub fn is_closing(&self) -> bool {
        self.closing.is_some()
    }

    pub fn begin_close(&mut self) {
        if let Some(program) = &mut self.program {
            program.close();
            self.wake(LONG_AGO);
        } else if self.closing.is_none() && !self.machine.has_exited.get() {
            self.computes_until = LONG_AGO;
            self.closing = Some(self.call(Engine::begin_close).expect(UNPOISONED));
            self.wake(LONG_AGO);
        }
    }

    fn drain(&mut self, closing: Closing, ledger: &mut Ledger, hosts: &FxHashMap<Peer, usize>) -> Instant {
        let mut upcall = self.upcalls(ledger, hosts);
        if let Some(again_at) = self.call(|engine| engine.drain(&closing, &mut upcall)).expect(UNPOISONED) {
            self.closing = Some(closing);
            let unread_at = self.machine.clock.get() + self.machine.spec.wake_time;
            return if self.machine.has_unread() { again_at.min(unread_at) } else { again_at };
        }
        if self.call(|engine| engine.end_close(closing, upcall)).is_err() {
            ledger.excused.insert(self.host);
        }
        self.machine.exit();
        NEVER
    }

    /// What the engine had acknowledged counts as having arrived.
    pub fn kill(&mut self, ledger: &mut Ledger, hosts: &FxHashMap<Peer, usize>) {
        if self.machine.exit() && self.program.is_none() {
            let mut upcall = self.upcalls(ledger, hosts);
            while self.call(|engine| engine.progress(&mut upcall)).expect(UNPOISONED) > 0 {}
        }
    }

    /// It has nothing left to do but keep-alives.
    pub fn is_idle(&self) -> bool {
        let is_waiting = self.closing.is_none() && self.now() >= self.computes_until.max(self.paused_until);
        self.machine.has_exited.get()
            || (is_waiting && self.is_quiet && !self.machine.has_unread() && self.inspect(Transport::is_idle))
    }
}
