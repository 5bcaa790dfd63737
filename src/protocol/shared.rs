//! What all of a transport's endpoints share.

use std::collections::VecDeque;

use rustc_hash::FxHashSet;

use super::application::{Application, Event, Peer};
use super::budget::ProbeBudget;
use super::connection::{SendCosts, TcpLink};
use super::counters::Counters;
use super::credit::Credits;
use super::gets::ReadAhead;
use super::path::{Congestion, Controller, ETHERNET_PACKET, NewController};
use super::pool::Pool;
use super::regions::Regions;
use super::reorder::{MOST_UNREAD, WINDOW};
use crate::link::{BufferCost, Capabilities, Features, MOST_SOURCE_PORTS};
use crate::seal::Keyring;
use crate::time::{Duration, Instant, LONG_AGO, millis};
use crate::wire::{Address, HeadWriter, RailAddress};

/// How traffic to a peer is spread over the paths that work.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum PathPolicy {
    /// Each batch takes the path and the source port on which it would arrive first.
    #[default]
    Adaptive,
    /// One path, picked by our rank.
    Source,
    /// One path, picked by the peer's rank.
    Destination,
    First,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Config {
    /// How long a peer may ignore us. `None` waits for ever.
    pub peer_timeout: Option<Duration>,
    /// How long a peer that we have talked to may be quiet before we check on it. `None` never checks.
    pub keep_alive: Option<Duration>,
    /// A silent peer to which nothing is owed gets one warning, and is not given up.
    pub keeps_silent_peers: bool,
    /// A silent peer whose host keeps refusing connections is given up at once.
    pub detects_exits: bool,
    pub path_policy: PathPolicy,
    /// What a path may use, for as long as it works there.
    pub features: Features,
    /// The most memory to read offers into.
    pub read_ahead: usize,
    /// Only the simulator has another than ours, as a rival.
    pub controller: Option<NewController>,
}

pub struct RailState {
    pub counters: Counters,
    /// The smoothed round-trip time of the path that answered last.
    pub rtt: Duration,
    /// The packet size last proven on a path; until one is, the interface's.
    pub packet_size: u16,
    /// The error number with which the link refused the latest sends, for reports.
    pub send_error: Option<i32>,
    pub send_costs: SendCosts,
    pub(super) cost: BufferCost,
    pub(super) source_ports: u8,
    pub(super) may_spread: bool,
    controller: NewController,
    /// Those that are allowed, and that the link has.
    pub(super) features: Features,
    /// What some path has had to drop.
    pub(super) failed_features: Features,
    pub(super) credits: Credits,
    pub(super) loaded_until: Instant,
}

impl RailState {
    pub(super) fn new_controller(&self) -> Box<dyn Controller> {
        (self.controller)(self.cost.of(ETHERNET_PACKET))
    }
}

/// What a user is told only once, however many peers it holds for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Topic {
    BlockedUdp,
    BlockedTcp,
    NarrowTcp,
    SmallPath { rail: u8 },
    Ecn,
    Gso,
}

pub struct Shared<A: Application> {
    pub config: Config,
    pub address: Address,
    pub address_bytes: Vec<u8>,
    pub rails: Vec<RailState>,
    pub pool: Pool,
    pub regions: Regions<A::Memory>,
    pub read_ahead: ReadAhead,
    pub events: VecDeque<Event<A::Token>>,
    pub warnings: Vec<String>,
    warned_of: Vec<Topic>,
    /// Peers whose silence is yet to be reported; `None` if the engine has not asked.
    pub silent: Option<FxHashSet<Peer>>,
    pub tcp: Option<TcpLink<A>>,
    /// With one, all that is sent is sealed, and nothing else is accepted.
    pub keyring: Option<Box<Keyring>>,
    /// The packet being built.
    pub head: HeadWriter,
    pub budget: ProbeBudget,
    pub scheduling_delay: Duration,
    /// The memory of all peers' fragments that await their handlers.
    pub unread: u64,
    pub live_endpoints: usize,
    pub has_push_to_claim: bool,
    /// Data of ours, or of a peer's, has had to wait for its turn.
    pub has_backlog: bool,
    /// Closing ended with data that a peer had not acknowledged.
    pub abandoned_data: bool,
}

impl<A: Application> Shared<A> {
    pub fn new(
        config: Config,
        address: Address,
        links: &[Capabilities],
        connector: Option<A::Connector>,
        keyring: Option<Keyring>,
    ) -> Self {
        let rail = |(link, rail): (&Capabilities, &RailAddress)| RailState {
            counters: Counters::default(),
            rtt: Duration::ZERO,
            packet_size: rail.max_datagram,
            send_error: None,
            send_costs: SendCosts::default(),
            cost: link.cost,
            source_ports: link.source_ports.clamp(1, MOST_SOURCE_PORTS),
            features: Features {
                ecn: config.features.ecn && link.features.ecn,
                gso: config.features.gso && link.features.gso,
            },
            credits: Credits::new(link.receive_capacity, link.cost),
            loaded_until: LONG_AGO,
            failed_features: Features::default(),
            may_spread: config.path_policy == PathPolicy::Adaptive,
            controller: config.controller.unwrap_or(Congestion::boxed),
        };
        Shared {
            config,
            address_bytes: address.to_bytes(),
            rails: links.iter().zip(&address.rails).map(rail).collect(),
            address,
            pool: Pool::default(),
            regions: Regions::default(),
            read_ahead: ReadAhead { room: config.read_ahead, ..ReadAhead::default() },
            events: VecDeque::new(),
            warnings: Vec::new(),
            warned_of: Vec::new(),
            silent: None,
            tcp: connector.map(TcpLink::new),
            head: if keyring.is_some() { HeadWriter::for_sealing() } else { HeadWriter::default() },
            keyring: keyring.map(Box::new),
            budget: ProbeBudget::default(),
            scheduling_delay: Duration::ZERO,
            unread: 0,
            live_endpoints: 0,
            has_push_to_claim: false,
            has_backlog: false,
            abandoned_data: false,
        }
    }

    pub fn warn_once(&mut self, topic: Topic, text: impl FnOnce(&Self) -> String) {
        if !self.warned_of.contains(&topic) {
            self.warned_of.push(topic);
            self.warnings.push(text(self));
        }
    }

    /// The process often waits for a core.
    #[inline]
    pub fn is_starved(&self) -> bool {
        self.scheduling_delay >= millis(2)
    }

    /// How long a starved process, and so most likely its peer, may take to come to its next send. 0 for any other.
    #[inline]
    pub fn turn_time(&self) -> Duration {
        if self.is_starved() { self.scheduling_delay / 2 } else { Duration::ZERO }
    }

    /// The window of a peer that has nothing unread. Once the process holds too much, each peer has
    /// only its share, so that those who filled it stop and the others go on.
    #[inline]
    pub fn full_window(&self) -> u64 {
        if self.unread < MOST_UNREAD {
            WINDOW
        } else {
            (MOST_UNREAD / self.live_endpoints.max(1) as u64).min(WINDOW)
        }
    }
}
