//! The engine: runs the protocol over real rails, under one lock, with a background thread.
//! The C ABI, the tool and the reliable libfabric endpoint are all thin fronts on it.

mod background;
mod error;
mod handover;
mod logger;
mod operations;
mod progress;
mod report;
mod settings;
mod setup;
mod signals;
mod span;
mod stack;
mod starvation;
mod state;

use std::cell::RefCell;
use std::hash::RandomState;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex, MutexGuard, TryLockError};
use std::thread::JoinHandle;

use parking_lot::ReentrantMutex;

pub use self::error::Error;
pub use self::operations::{Sent, Urgency};
use self::progress::Deliveries;
pub use self::progress::Upcall;
pub use self::report::RailReport;
pub use self::settings::{Description, Settings};
pub use self::setup::select as select_offers;
use self::signals::{Signals, Sleeper};
pub use self::span::Span;
use self::state::State;
pub use self::state::clock;
use crate::protocol::time::Nanos;
use crate::protocol::{Config, Failure, Features, Peer, Transport};
use crate::wire::Address;

/// How often an idle peer is checked on, so that a rank that only waits for it learns of its death.
const CHECKS_IN_A_TIMEOUT: u64 = 4;

/// Who this process is, and how it stands to its peers.
#[derive(Clone, Copy, Debug, Default)]
pub struct Identity<'a> {
    /// Such as "rank 3". The host's name is added.
    pub name: Option<&'a str>,
    pub rank: u32,
    /// A silent peer to which nothing is owed gets one warning, and is not given up. This is for
    /// processes whose launcher watches over their peers.
    pub keeps_silent_peers: bool,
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
        let mut rails = setup::open_rails(&settings, &label)?;
        if settings.ecn {
            rails.iter_mut().for_each(|open| open.rail.invite_marks());
        }
        let address = setup::address(&rails, label, identity.rank, &settings)?;
        setup::announce(&rails, &address, &settings);

        let peer_timeout = Some(settings.peer_timeout.as_nanos() as Nanos).filter(|&timeout| timeout > 0);
        let keep_alive = peer_timeout.map(|timeout| timeout / CHECKS_IN_A_TIMEOUT);
        let config = Config {
            peer_timeout,
            keep_alive,
            keeps_silent_peers: identity.keeps_silent_peers,
            path_policy: settings.path_policy,
            features: Features { ecn: settings.ecn, gso: settings.gso },
        };
        let buffers: Vec<_> = rails.iter().map(|open| open.rail.receive_buffer()).collect();
        let address_bytes = address.to_bytes();
        let state = State::new(Transport::new(config, address, &buffers), rails);

        let no_thread = |error| Error::System(format!("cannot start the background thread: {error}"));
        let signals = Arc::new(Signals::new().map_err(no_thread)?);
        let wait_fds = state.wait_fds();
        let state = Arc::new(Mutex::new(state));
        let thread = background::spawn(state.clone(), signals.clone(), wait_fds).map_err(no_thread)?;
        Ok(Engine {
            state,
            deliveries: ReentrantMutex::default(),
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
        match self.state.try_lock() {
            Ok(state) => Ok(state),
            Err(TryLockError::Poisoned(_)) => Err(Error::Poisoned),
            Err(TryLockError::WouldBlock) => {
                // The background thread stands back only for an application that it knows to be here.
                self.signals.note_poll(clock());
                self.state.lock().map_err(|_| Error::Poisoned)
            }
        }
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
        let mut state = self.lock()?;
        state.transport.remove_peer(peer)?;
        // This frees the peer, if it can go.
        state.transmit();
        self.signals.note_activity();
        Ok(())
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
            deliveries.borrow_mut().take_all_but_fragments(&mut state.transport);
            state.transmit();
            if state.transport.is_closed() || state.polled_at >= deadline {
                break;
            }
            if !has_read {
                sleeper.sleep_on_rails(state.next_deadline().min(deadline));
            }
        }
        let is_drained = state.transport.finish_close();
        deliveries.borrow_mut().take_all_but_fragments(&mut state.transport);
        let label = state.transport.address().label.clone();
        drop(state);
        Deliveries::deliver(&deliveries, &mut upcall);
        if self.settings.stats {
            self.print_summary(&label)?;
        }
        if is_drained { Ok(()) } else { Err(Error::Undrained) }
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_poisoned_lock_is_an_error_and_no_deadlock() {
        let settings = Settings::gather([("if_include", "lo")]).unwrap();
        let engine = Engine::<()>::open(Identity::default(), settings).unwrap();
        let (finished, outcome) = std::sync::mpsc::channel();
        std::thread::spawn(move || {
            let poison = std::panic::AssertUnwindSafe(|| {
                let _held = engine.lock();
                panic!("a test of poisoning");
            });
            std::panic::catch_unwind(poison).unwrap_err();
            finished.send(engine.progress(|_| {}))
        });
        assert!(matches!(outcome.recv_timeout(std::time::Duration::from_secs(10)), Ok(Err(Error::Poisoned))));
    }
}
