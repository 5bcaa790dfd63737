//! The engine: runs the protocol over real rails, under one lock, with a background thread.
//! The C ABI, the tool and the reliable libfabric endpoint are all thin fronts on it.

mod background;
mod error;
mod logger;
mod operations;
mod settings;
mod setup;
mod span;
mod state;

use std::cell::RefCell;
use std::collections::VecDeque;
use std::hash::RandomState;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::JoinHandle;

use parking_lot::ReentrantMutex;

use self::background::{Signals, Sleeper};
pub use self::error::Error;
pub use self::operations::{Sent, Urgency};
pub use self::settings::{Description, Settings};
pub use self::setup::select as select_offers;
pub use self::span::Span;
use self::state::State;
pub use self::state::clock;
use crate::protocol::time::{MICROSECOND, Nanos};
use crate::protocol::{Config, Counters, Event, Failure, Peer, Transport};
use crate::wire::Address;

/// Who this process is, for messages and for the static path policies.
#[derive(Clone, Copy, Debug, Default)]
pub struct Identity<'a> {
    /// Such as "rank 3". The host's name is added.
    pub name: Option<&'a str>,
    pub rank: u32,
}

/// What [`Engine::progress`] tells its caller.
pub enum Upcall<'a, T> {
    /// `data` is aligned to 8 bytes.
    Fragment { peer: Peer, tag: u8, data: &'a [u8] },
    /// The value is an atomic's old word, otherwise 0.
    Completed { token: T, result: Result<u64, Failure> },
    /// Comes before the failures of the peer's pending operations.
    PeerEnded { peer: Peer, failure: Failure, report: &'a str },
}

pub struct RailReport {
    pub interface: String,
    pub name: String,
    pub counters: Counters,
    pub rtt: Nanos,
    pub packet_size: u16,
}

/// Events on their way up. Holding this makes a thread the only one that delivers, which keeps
/// them in order, while the engine's lock stays free for what the handlers do.
struct Deliveries<T> {
    events: VecDeque<Event<T>>,
    spent: Vec<(Peer, Vec<u8>)>,
}

/// `T` is the token that comes back with each completion. Every method may be called from any
/// thread, and from inside an upcall.
pub struct Engine<T> {
    state: Arc<Mutex<State<T>>>,
    deliveries: ReentrantMutex<RefCell<Deliveries<T>>>,
    signals: Arc<Signals>,
    thread: Option<JoinHandle<()>>,
    address: Vec<u8>,
    settings: Settings,
    /// Region keys are a keyed hash of a count.
    key_secret: RandomState,
    keys_made: AtomicU64,
}

impl<T: Send + 'static> Engine<T> {
    pub fn open(identity: Identity<'_>, settings: Settings) -> Result<Self, Error> {
        logger::install(settings.log);
        let label = setup::label(&identity);
        let rails = setup::open_rails(&settings, &label)?;
        let address = setup::address(&rails, label, identity.rank, &settings)?;
        setup::announce(&rails, &address, &settings);

        let peer_timeout = Some(settings.peer_timeout.as_nanos() as Nanos).filter(|&timeout| timeout > 0);
        let config = Config { peer_timeout, path_policy: settings.path_policy };
        let buffers: Vec<_> = rails.iter().map(|open| open.rail.receive_buffer()).collect();
        let address_bytes = address.to_bytes();
        let state = State::new(Transport::new(config, address, &buffers), rails);

        let no_thread = |error| Error::System(format!("cannot start the background thread: {error}"));
        let signals = Arc::new(Signals::new().map_err(no_thread)?);
        let sleeper = Sleeper::new(&signals, &state.wait_fds());
        let state = Arc::new(Mutex::new(state));
        let thread = background::spawn(state.clone(), signals.clone(), sleeper).map_err(no_thread)?;
        Ok(Engine {
            state,
            deliveries: ReentrantMutex::new(RefCell::new(Deliveries {
                events: VecDeque::new(),
                spent: Vec::new(),
            })),
            signals,
            thread: Some(thread),
            address: address_bytes,
            settings,
            key_secret: RandomState::new(),
            keys_made: AtomicU64::new(0),
        })
    }
}

impl<T> Engine<T> {
    #[inline]
    fn lock(&self) -> Result<MutexGuard<'_, State<T>>, Error> {
        self.state.lock().map_err(|_| Error::Poisoned)
    }

    /// What a peer passes to [`add_peer`](Self::add_peer). It holds this process's secret key.
    pub fn address(&self) -> &[u8] {
        &self.address
    }

    /// Sends nothing. The same address always gives the same peer. Padding after it is ignored.
    pub fn add_peer(&self, address: &[u8]) -> Result<Peer, Error> {
        let theirs = Address::parse(address)?;
        let transport = &mut self.lock()?.transport;
        transport.add_peer(theirs.clone()).map_err(|failure| {
            let describe = |address: &Address| {
                let names: Vec<_> = address.rails.iter().map(|rail| rail.name.to_string()).collect();
                format!("{} ({})", address.label, names.join(", "))
            };
            match failure {
                Failure::Unreachable => Error::NoCommonNetwork(format!(
                    "{} cannot reach {}: they have no kind of address in common. Check if_include, \
                     if_exclude and provider on both.",
                    describe(transport.address()),
                    describe(&theirs),
                )),
                other => other.into(),
            }
        })
    }

    /// What is queued for the peer is still sent. A later fragment from it adds it again.
    pub fn remove_peer(&self, peer: Peer) -> Result<(), Error> {
        Ok(self.lock()?.transport.remove_peer(peer)?)
    }

    /// The calling thread is inside an upcall.
    #[inline]
    pub fn is_delivering(&self) -> bool {
        self.deliveries.is_owned_by_current_thread()
    }

    /// Does a bounded amount of work without waiting, and returns the number of upcalls made. If
    /// another thread is at it already, it returns 0 at once.
    #[inline]
    pub fn progress(&self, mut upcall: impl FnMut(Upcall<'_, T>)) -> Result<usize, Error> {
        let Some(deliveries) = self.deliveries.try_lock() else { return Ok(0) };
        let mut state = self.lock()?;
        let active_before = state.active_at;
        // Sends that waited for company have now waited enough.
        state.transmit();
        state.poll(false);
        self.signals.note_poll(state.polled_at);
        let mut count = 0;
        if Self::take_events(&mut state, &mut deliveries.borrow_mut()) {
            drop(state);
            count = Self::deliver(&deliveries, &mut upcall);
            state = self.lock()?;
            deliveries
                .borrow_mut()
                .spent
                .drain(..)
                .for_each(|(peer, data)| state.transport.release(peer, data));
        }
        // After the handlers, so that an ACK can travel with their replies.
        if !state.transport.can_rest(state.polled_at) {
            state.transmit();
        }
        if state.active_at != active_before {
            self.signals.note_activity();
        }
        Ok(count)
    }

    /// Returns whether there is anything to deliver.
    #[inline]
    fn take_events(state: &mut State<T>, deliveries: &mut Deliveries<T>) -> bool {
        let events = state.transport.events();
        if deliveries.events.is_empty() {
            std::mem::swap(events, &mut deliveries.events);
        } else {
            deliveries.events.append(events);
        }
        !deliveries.events.is_empty()
    }

    /// Holds no borrow across an upcall, because a handler may call `progress` in turn.
    #[inline]
    fn deliver(deliveries: &RefCell<Deliveries<T>>, upcall: &mut impl FnMut(Upcall<'_, T>)) -> usize {
        let next = || deliveries.borrow_mut().events.pop_front();
        let deliver = |event| match event {
            Event::Fragment { peer, tag, data } => {
                upcall(Upcall::Fragment { peer, tag, data: &data });
                deliveries.borrow_mut().spent.push((peer, data));
            }
            Event::Completed { token, result } => upcall(Upcall::Completed { token, result }),
            Event::PeerEnded { peer, failure, report } => {
                upcall(Upcall::PeerEnded { peer, failure, report: &report })
            }
        };
        std::iter::from_fn(next).map(deliver).count()
    }

    pub fn counters(&self) -> Result<Counters, Error> {
        Ok(self.lock()?.transport.rails().iter().map(|rail| rail.counters).sum())
    }

    pub fn rails(&self) -> Result<Vec<RailReport>, Error> {
        let mut state = self.lock()?;
        let interfaces: Vec<_> = state.interfaces().map(str::to_owned).collect();
        let names: Vec<_> =
            state.transport.address().rails.iter().map(|rail| rail.name.to_string()).collect();
        let rails = interfaces.into_iter().zip(names).zip(state.transport.rails());
        let report = |((interface, name), rail): (_, &mut crate::protocol::RailState)| RailReport {
            interface,
            name,
            counters: rail.counters,
            rtt: rail.rtt,
            packet_size: rail.packet_size,
        };
        Ok(rails.map(report).collect())
    }

    /// Waits, for `close_timeout` at most, until peers have acknowledged everything. Every pending
    /// operation is completed or failed. Fragments that no handler has seen are dropped.
    pub fn close(mut self, mut upcall: impl FnMut(Upcall<'_, T>)) -> Result<(), Error> {
        self.stop_thread();
        let deliveries = self.deliveries.lock();
        let mut state = self.lock()?;
        let deadline = clock() + self.settings.close_timeout.as_nanos() as Nanos;
        let mut sleeper = Sleeper::new(&self.signals, &state.wait_fds());
        state.transport.begin_close();
        loop {
            let has_read = state.poll(true) > 0;
            for event in std::mem::take(state.transport.events()) {
                match event {
                    Event::Fragment { peer, data, .. } => state.transport.release(peer, data),
                    other => deliveries.borrow_mut().events.push_back(other),
                }
            }
            state.transmit();
            if state.transport.is_closed() || state.polled_at >= deadline {
                break;
            }
            if !has_read {
                sleeper.sleep_until(state.next_deadline().min(deadline), true);
            }
        }
        let is_drained = state.transport.finish_close();
        Self::take_events(&mut state, &mut deliveries.borrow_mut());
        let label = state.transport.address().label.clone();
        drop(state);
        Self::deliver(&deliveries, &mut upcall);
        if self.settings.stats {
            self.print_summary(&label)?;
        }
        if is_drained { Ok(()) } else { Err(Error::Undrained) }
    }

    fn print_summary(&self, label: &str) -> Result<(), Error> {
        logger::print_line(&format_args!("{label}: total: {}", self.counters()?));
        for RailReport { interface, name, counters, rtt, packet_size } in self.rails()? {
            let rtt = rtt.div_ceil(MICROSECOND);
            logger::print_line(&format_args!(
                "{label}: rail {interface} {name}: {counters} rtt_us={rtt} packet_size={packet_size}"
            ));
        }
        Ok(())
    }

    fn stop_thread(&mut self) {
        if let Some(thread) = self.thread.take() {
            self.signals.stop();
            // A panic there has poisoned the lock, which is how callers learn of it.
            let _ = thread.join();
        }
    }
}

/// Dropping without `close` drains nothing, and leaves peers to time out.
impl<T> Drop for Engine<T> {
    fn drop(&mut self) {
        self.stop_thread();
    }
}
