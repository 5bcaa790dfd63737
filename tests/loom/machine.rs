//! What the models run on: a kernel made of loom's types, and an engine whose one link leads back to itself.
//!
//! Time passes only while every thread sleeps. A sleep that only a later time could end is a lost wake-up.

use std::collections::VecDeque;
use std::io;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use loom::sync::{Condvar, Mutex};
use seqlane::engine::{Clock, Doorbell, Engine, Platform, Settings, Threads, WaitFds};
use seqlane::link::*;
use seqlane::protocol::{Application, Peer};
use seqlane::rdm::Token;
use seqlane::system::Span;
use seqlane::time::{Duration, Instant, LONG_AGO, NEVER, nanos, seconds};
use seqlane::waiting::Timer;
use seqlane::wire::{Address, RailAddress};

const START: Instant = Instant::at(seconds(1000));
const STACK_BYTES: usize = 1 << 16;

#[derive(Default)]
struct State {
    /// Whether each has rung, and its time.
    timers: Vec<(bool, Instant)>,
    datagrams: VecDeque<Vec<u8>>,
    /// So many of the next datagrams are lost.
    losses: usize,
    threads: usize,
    /// The timer of each thread that sleeps, and whether it sleeps on the link.
    sleeps: Vec<(usize, bool)>,
    horizon: Instant,
}

impl State {
    fn wakes_at(&self, &(timer, on_link): &(usize, bool)) -> Instant {
        let (has_rung, at) = self.timers[timer];
        if has_rung || (on_link && !self.datagrams.is_empty()) { LONG_AGO } else { at }
    }
}

#[derive(Default)]
struct Kernel {
    state: Mutex<State>,
    changed: Condvar,
    /// Not loom's, since it changes only while no other thread runs.
    now: AtomicU64,
}

loom::lazy_static! {
    static ref KERNEL: Kernel = Kernel::default();
}

pub fn now() -> Instant {
    START + nanos(KERNEL.now.load(Relaxed))
}

fn wake_those_due(state: &State) {
    let Some(first) = state.sleeps.iter().map(|sleep| state.wakes_at(sleep)).min() else { return };
    if first > now() && state.sleeps.len() == state.threads {
        assert!(first <= state.horizon, "a wake-up was lost");
        KERNEL.now.store((first - START).as_nanos(), Relaxed);
    }
    if first <= now() {
        KERNEL.changed.notify_all();
    }
}

fn system_call<T>(call: impl FnOnce(&mut State) -> T) -> T {
    let mut state = KERNEL.state.lock().unwrap();
    let result = call(&mut state);
    wake_those_due(&state);
    result
}

pub fn lose_datagrams(count: usize) {
    system_call(|state| state.losses = count);
}

pub type Thread = loom::thread::JoinHandle<()>;

pub fn spawn(body: impl FnOnce() + Send + 'static) -> Thread {
    system_call(|state| state.threads += 1);
    let body = move || {
        body();
        system_call(|state| state.threads -= 1);
    };
    loom::thread::Builder::new().stack_size(STACK_BYTES).spawn(body).unwrap()
}

/// Runs `scenario` under every interleaving with so many preemptions. It may take `time` on the virtual clock.
/// The threads that it returns must end by themselves.
pub fn check(preemptions: usize, time: Duration, scenario: fn() -> Vec<Thread>) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound.get_or_insert(preemptions);
    model.max_branches = 10_000;
    model.check(move || {
        system_call(|state| state.horizon = START + time);
        let (sender, threads) = std::sync::mpsc::channel();
        spawn(move || sender.send(scenario()).unwrap()).join().unwrap();
        threads.recv().unwrap().into_iter().for_each(|thread| thread.join().unwrap());
    });
}

pub struct ModelTimer(usize);

pub fn new_timer() -> io::Result<Arc<dyn Timer>> {
    system_call(|state| {
        state.timers.push((false, NEVER));
        Ok(Arc::new(ModelTimer(state.timers.len() - 1)) as _)
    })
}

impl Timer for ModelTimer {
    fn ring(&self) {
        system_call(|state| state.timers[self.0].0 = true);
    }

    fn silence(&self) {
        system_call(|state| state.timers[self.0].0 = false);
    }

    fn set(&self, at: Instant) {
        system_call(|state| state.timers[self.0].1 = at);
    }

    fn sleep(&self, links: &[RawFd]) -> bool {
        let (mut state, sleep) = (KERNEL.state.lock().unwrap(), (self.0, !links.is_empty()));
        state.sleeps.push(sleep);
        wake_those_due(&state);
        while state.wakes_at(&sleep) > now() {
            state = KERNEL.changed.wait(state).unwrap();
        }
        state.sleeps.retain(|other| *other != sleep);
        let has_rung = state.timers[self.0].0;
        drop(state);
        // As on Linux, that is a call of its own.
        if has_rung {
            self.silence();
        }
        true
    }
}

pub struct Loopback;

impl Link for Loopback {
    fn capabilities(&self) -> Capabilities {
        let (features, cost) = (Features::default(), BufferCost::LINUX_SOCKET);
        Capabilities { max_datagram: 1200, features, source_ports: 1, receive_capacity: 1 << 20, cost }
    }

    fn name(&self) -> RailName {
        RailName::Socket(([127, 0, 0, 1], 1).into())
    }

    fn resolve(&mut self, _: &RailName) -> Option<Route> {
        Some(Route(0))
    }

    fn forget(&mut self, _: Route) {}

    fn room(&mut self) -> usize {
        64
    }

    fn post_with(&mut self, _: Route, _: Handling, len: usize, fill: impl FnOnce(&mut [u8])) {
        let mut datagram = vec![0; len];
        fill(&mut datagram);
        system_call(|state| match state.losses.checked_sub(1) {
            Some(left) => state.losses = left,
            None => state.datagrams.push_back(datagram),
        });
    }

    fn flush(&mut self) {}

    fn take_send_errors(&mut self) -> SendErrors {
        SendErrors::default()
    }

    fn receive(&mut self, _: bool, mut on_read: impl FnMut(&[u8], Metadata)) -> usize {
        let datagrams = system_call(|state| std::mem::take(&mut state.datagrams));
        datagrams.iter().for_each(|datagram| on_read(datagram, Metadata::default()));
        datagrams.len()
    }

    fn wait_fd(&self) -> Option<RawFd> {
        Some(0)
    }
}

pub struct Model {
    links: WaitFds,
    watchdog: Arc<dyn Timer>,
}

/// It has no keep-alives, which would hide a lost wake-up.
pub fn settings() -> Settings {
    Settings { peer_timeout: std::time::Duration::ZERO, ..Settings::default() }
}

pub fn address() -> Address {
    let rails = vec![RailAddress { interface: 0, max_datagram: 1200, name: Loopback.name() }];
    let (label, links) = ("the model".into(), LinkKinds::UDP);
    Address {
        rails,
        id: 1,
        host: 1,
        rank: 0,
        checksum: false,
        label,
        release: None,
        fingerprint: None,
        links,
    }
}

/// The peer is the engine itself.
pub fn open() -> (Arc<Engine<Model>>, Peer) {
    let links = WaitFds { fds: vec![0], must_poll: false, are_exact: true };
    let platform = Model { links, watchdog: new_timer().unwrap() };
    let engine = Engine::new(platform, vec![Loopback], None, None, address(), &settings(), false);
    let peer = engine.add_peer(&address().to_bytes()).unwrap();
    engine.progress(|_| {}).unwrap();
    (engine.into(), peer)
}

impl Application for Model {
    type Memory = Span;
    type Token = Token;
    type Connector = NoConnector;
}

impl Clock for Model {
    fn now(&self) -> Instant {
        now()
    }

    fn wait_for_core(&self, _: Duration, _: Instant) -> Option<Duration> {
        None
    }

    fn set_watchdog(&self, at: Instant) {
        self.watchdog.set(at);
    }

    fn wake_background(&self) {
        self.watchdog.ring();
    }
}

impl Doorbell for Model {
    fn arm(&self) -> bool {
        false
    }

    fn has_rung(&self) -> bool {
        false
    }
}

impl Platform for Model {
    type Link = Loopback;

    fn warn(&self, text: &str) {
        panic!("{text}");
    }

    fn new_region_key(&self) -> u64 {
        1
    }

    fn free_stack_eighths(&self) -> usize {
        8
    }
}

impl Threads for Model {
    fn links(&self) -> &WaitFds {
        &self.links
    }

    fn new_timer(&self) -> io::Result<Arc<dyn Timer>> {
        new_timer()
    }

    fn watchdog(&self) -> &dyn Timer {
        &*self.watchdog
    }

    fn nap(&self, deadline: Instant) {
        let timer = new_timer().unwrap();
        timer.set(deadline);
        timer.sleep(&self.links.fds);
    }
}

/// Leaves the engine alone for this long.
pub fn compute(time: Duration) {
    let timer = new_timer().unwrap();
    timer.set(now() + time);
    timer.sleep(&[]);
}
