//! The engine: runs the protocol over links, under one lock, and decides when each send leaves.
//!
//! It makes no system call. Its [`Platform`] supplies the links, the clock and the ways to sleep, so the
//! simulator runs this same code.
#![forbid(unsafe_code)]

mod activity;
mod background;
mod closing;
mod coalescing;
mod connections;
mod error;
mod idle;
mod one_sided;
mod platform;
mod progress;
mod rails;
mod reads;
mod sending;
mod settings;
mod state;
mod threads;
mod waiting;
mod watchdog;

use std::cell::RefCell;
use std::sync::TryLockError;

use self::activity::Activity;
pub use self::background::Sleep;
pub use self::closing::Closing;
pub use self::error::Error;
use self::idle::Idle;
pub use self::platform::{Clock, Doorbell, Platform};
use self::progress::Deliveries;
pub use self::progress::Upcall;
pub use self::sending::Urgency;
pub use self::settings::{Description, KeyFile, Place, Settings};
use self::state::State;
use self::threads::Orders;
pub use self::threads::{Threads, WaitFds};
use self::waiting::Locked;
pub use self::waiting::Sleeping;
use self::watchdog::Watchdog;
use crate::link::{Features, Link};
use crate::protocol::{Config, Counters, Failure, Peer, Transport};
use crate::seal::Keyring;
use crate::sync::{Mutex, MutexGuard, ReentrantMutex};
use crate::time::{Duration, Instant};
use crate::wire::{Address, explain_other_version};

/// How often an idle peer is checked on, so that a rank that only waits for it learns of its death.
const KEEP_ALIVES_IN_A_TIMEOUT: u64 = 4;

/// Every method may be called from any thread, and from inside an upcall.
pub struct Engine<P: Platform> {
    state: Mutex<State<P>>,
    deliveries: ReentrantMutex<RefCell<Deliveries<P::Token>>>,
    activity: Activity,
    watchdog: Watchdog,
    idle: Idle,
    orders: Orders,
    platform: P,
    close_timeout: Duration,
}

impl<P: Platform> Engine<P> {
    /// `links` are those of the rails of `address`. There is a connector if that uses TCP, and a keyring if it has a fingerprint.
    pub fn new(
        platform: P,
        links: Vec<P::Link>,
        connector: Option<P::Connector>,
        keyring: Option<Keyring>,
        address: Address,
        settings: &Settings,
        keeps_silent_peers: bool,
    ) -> Self {
        let peer_timeout = Some(Duration::from(settings.peer_timeout)).filter(|timeout| !timeout.is_zero());
        let config = Config {
            peer_timeout,
            keep_alive: peer_timeout.map(|timeout| timeout / KEEP_ALIVES_IN_A_TIMEOUT),
            keeps_silent_peers,
            // Anyone can forge the refusals that show an exit.
            detects_exits: settings.detect_exits && !keeps_silent_peers && keyring.is_none(),
            path_policy: settings.path_policy,
            features: Features { ecn: settings.ecn, gso: settings.gso },
            read_ahead: settings.read_ahead,
            controller: platform.rival_controller(),
        };
        let capabilities: Vec<_> = links.iter().map(Link::capabilities).collect();
        Engine {
            state: Mutex::new(State::new(
                Transport::new(config, address, &capabilities, connector, keyring),
                links,
            )),
            deliveries: ReentrantMutex::default(),
            activity: Activity::default(),
            watchdog: Watchdog::default(),
            idle: Idle::default(),
            orders: Orders::default(),
            platform,
            close_timeout: settings.close_timeout.map_or(Duration::MAX, Duration::from),
        }
    }

    #[inline(always)]
    fn lock(&self) -> Result<Locked<'_, P>, Error> {
        let state = match self.state.try_lock() {
            Ok(state) => Ok(state),
            Err(TryLockError::Poisoned(_)) => Err(Error::Poisoned),
            Err(TryLockError::WouldBlock) => self.wait_for_lock(),
        };
        self.idle.end();
        state.map(Locked)
    }

    #[cold]
    fn wait_for_lock(&self) -> Result<MutexGuard<'_, State<P>>, Error> {
        // The background thread stands back only for an application that it knows to be here.
        self.note_poll(self.platform.now());
        self.state.lock().map_err(|_| Error::Poisoned)
    }

    #[inline]
    fn note_poll(&self, now: Instant) {
        self.activity.note_poll(now, &self.platform);
        self.watchdog.follow(&self.activity, now, &self.platform);
    }

    #[inline]
    fn note_work(&self) {
        self.watchdog.note_work(&self.platform);
    }

    /// As `note_work`, at the end of a send or of a poll with traffic. `has_unsent`: the call leaves a message behind.
    #[inline]
    fn leave(&self, transport: &mut Transport<P>, has_unsent: bool, now: Instant) {
        if transport.take_unfinished() || has_unsent {
            self.activity.note_unfinished(now);
            self.watchdog.follow(&self.activity, now, &self.platform);
        }
        self.note_work();
    }

    pub fn platform(&self) -> &P {
        &self.platform
    }

    /// Shows `look` the protocol's state. It must not call the engine.
    pub fn inspect<R>(&self, look: impl FnOnce(&Transport<P>) -> R) -> Result<R, Error> {
        Ok(look(&self.lock()?.transport))
    }

    pub fn counters(&self) -> Result<Counters, Error> {
        self.inspect(|transport| transport.rails().iter().map(|rail| rail.counters).sum())
    }

    /// Sends nothing. The same address always gives the same peer. Padding after it is ignored.
    pub fn add_peer(&self, address: &[u8]) -> Result<Peer, Error> {
        let transport = &mut self.lock()?.transport;
        let theirs = Address::parse(address).map_err(|error| {
            explain_other_version(address, &transport.address().label)
                .map_or(error.into(), Error::OtherVersion)
        })?;
        if let Some(mismatch) = transport.key_mismatch(&theirs) {
            return Err(Error::of_keys(mismatch, &transport.address().label, &theirs.label));
        }
        transport.add_peer(theirs.clone()).map_err(|failure| {
            let describe = |address: &Address| {
                let names: Vec<_> = address.rails.iter().map(|rail| rail.name.to_string()).collect();
                format!("{} ({})", address.label, names.join(", "))
            };
            match failure {
                Failure::Unreachable => Error::NoCommonNetwork(format!(
                    "{} cannot reach {}: they have no link, or no kind of address, in common. Check links, \
                     if_include, if_exclude and provider on both.",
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
        state.transmit(&self.platform);
        self.note_work();
        Ok(())
    }

    /// Ends all traffic with the peer, with no report. All that is pending fails.
    pub fn give_up(&self, peer: Peer) -> Result<(), Error> {
        Ok(self.lock()?.transport.give_up(peer)?)
    }

    /// Asks for [`Upcall::Silent`].
    pub fn watch_silences(&self) -> Result<(), Error> {
        self.lock()?.transport.watch_silences();
        Ok(())
    }

    /// Makes the peer answer once, or be reported, although nothing is sent to it.
    pub fn check_on(&self, peer: Peer) -> Result<(), Error> {
        let mut state = self.lock()?;
        state.transport.check_on(peer)?;
        self.note_work();
        Ok(())
    }

    /// Returns whether the peer has ever answered. If not, it is asked to. Makes no upcalls.
    pub fn probe(&self, peer: Peer) -> Result<bool, Error> {
        let mut state = self.lock()?;
        state.poll(true, &self.platform);
        let has_answered = state.transport.has_answered(peer)?;
        if !has_answered {
            state.transport.check_on(peer)?;
        }
        state.transmit(&self.platform);
        if !has_answered {
            state.note_refusal();
        }
        self.note_work();
        Ok(has_answered)
    }
}
