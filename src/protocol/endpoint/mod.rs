//! An endpoint: our state for one peer. One stream runs each way, over one or more paths.

mod liveness;
mod paths;
mod receive;
mod report;
mod scheduler;
mod tcp;
mod timers;
mod transmit;

use super::application::{Application, Event, Failure, Peer};
use super::assembler::{Assembler, Effects};
use super::deadlines::Armed;
use super::gets::Gets;
use super::outbound::Outbound;
use super::path::{Health, Path};
use super::pending::Pending;
use super::reorder::Reorder;
use super::shared::Shared;
use super::silence::Silence;
use crate::time::{Instant, LONG_AGO, NEVER};
use crate::wire::{Address, Offset};

use tcp::Tcp;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    Open,
    /// Sending what is left, then a Close.
    Closing,
    Ended(Failure),
}

pub struct Endpoint<A: Application> {
    pub address: Address,
    pub phase: Phase,
    /// The application has let go of the peer. The streams live on, as the peer may not have.
    pub removed: bool,
    /// We have asked whether the peer is still there.
    pub is_checking: bool,
    pub outbound: Outbound<A::Memory>,
    pub pending: Pending<A>,
    pub gets: Option<Box<Gets>>,
    pub paths: Vec<Path>,
    pub tally: super::Tally,
    pub is_dirty: bool,
    pub is_ready: bool,
    pub armed: Armed,
    reorder: Reorder,
    assembler: Assembler,
    has_begun_search: bool,
    has_tried_fallbacks: bool,
    has_sent_close: bool,
    pub silence: Silence,
    tcp: Option<Box<Tcp<A>>>,
    /// How many batches would have gone by a connection, since the last was closed.
    demand: u8,
    heard_at: Instant,
    /// Where the peer's stream, and its bulk data, last had nothing behind it.
    backlog_ended_at: [Offset; 2],
    /// The stream took all of the last batch, although bulk data waited.
    is_bulk_next: bool,
    /// Since when the peer's window has been shut; `NEVER` while it is open.
    blocked_since: Instant,
    has_warned_of_block: bool,
    /// `heard_at`, as it was when spare capacity was last given back.
    shrunk_at: Instant,
}

impl<A: Application> Endpoint<A> {
    pub fn new(address: Address) -> Self {
        Endpoint {
            address,
            phase: Phase::Open,
            removed: false,
            is_checking: false,
            outbound: Outbound::default(),
            pending: Pending::default(),
            gets: None,
            paths: Vec::new(),
            tally: Default::default(),
            is_dirty: false,
            is_ready: false,
            armed: Armed::default(),
            reorder: Reorder::default(),
            assembler: Assembler::default(),
            has_begun_search: false,
            has_tried_fallbacks: false,
            has_sent_close: false,
            silence: Silence::default(),
            tcp: None,
            demand: 0,
            heard_at: LONG_AGO,
            backlog_ended_at: Default::default(),
            is_bulk_next: false,
            blocked_since: NEVER,
            has_warned_of_block: false,
            shrunk_at: LONG_AGO,
        }
    }

    pub fn peer(&self) -> Peer {
        Peer(self.address.id)
    }

    pub fn has_ended(&self) -> bool {
        matches!(self.phase, Phase::Ended(_))
    }

    /// Nobody needs this state any more: the peer is removed, and has ended or was never talked to.
    #[inline]
    pub fn is_disposable(&self) -> bool {
        self.removed
            && (self.has_ended() || (self.paths.is_empty() && self.tcp.is_none()))
            && !self.is_dirty
            && !self.is_ready
    }

    /// Packets have passed both ways, on some path or connection and at some time.
    pub fn has_answered(&self) -> bool {
        self.paths.iter().any(|path| path.health != Health::Unproven) || self.has_connected()
    }

    /// Datagrams pass, as far as is known.
    #[inline]
    fn has_path(&self) -> bool {
        self.paths.iter().any(|path| path.chosen)
    }

    fn shares_udp(&self, shared: &Shared<A>) -> bool {
        self.address.links.udp && shared.address.links.udp
    }

    #[inline(always)]
    fn is_checksummed(&self, shared: &Shared<A>) -> bool {
        shared.address.checksum || self.address.checksum
    }

    /// New data has come from a peer that was removed. Its handler is about to be given the peer, which must then be usable.
    fn stays_removed(&self) -> bool {
        self.phase != Phase::Open || self.assembler.undelivered() == 0
    }

    /// Everything sent has been acknowledged, and every request answered.
    pub fn is_drained(&self) -> bool {
        self.outbound.stream.is_acked() && self.pending.requests.is_empty() && self.outbound.is_bulk_acked()
    }

    /// An end now would lose something of our application's. The answer to a get is the peer's loss alone.
    fn would_lose(&self) -> bool {
        self.outbound.matter_past(self.outbound.stream.acked()) > 0 || !self.pending.requests.is_empty()
    }

    /// Also gives the parts that read the peer's stream.
    #[inline(always)]
    pub fn effects<'a>(
        &'a mut self,
        shared: &'a mut Shared<A>,
    ) -> (Effects<'a, A>, &'a mut Reorder, &'a mut Assembler) {
        let (peer, Shared { pool, regions, events, unread, read_ahead, .. }) = (self.peer(), shared);
        let Endpoint { outbound, pending, gets, reorder, assembler, .. } = self;
        (
            Effects { peer, pool, regions, events, unread, outbound, pending, gets, read_ahead },
            reorder,
            assembler,
        )
    }

    fn is_sending_close(&self) -> bool {
        self.phase == Phase::Closing && self.is_drained()
    }

    #[inline]
    pub fn complete_sends(&mut self, shared: &mut Shared<A>) {
        let stream = &self.outbound.stream;
        self.pending.complete_sends(stream.posted(), stream.acked(), &mut shared.events);
    }

    /// Takes delivered fragments off the window. Returns whether there may be something to send.
    #[inline]
    pub fn release(&mut self, footprint: u64, shared: &mut Shared<A>) -> bool {
        shared.unread -= self.assembler.release(footprint);
        let resumes = self.assembler.holds_packed();
        if resumes && let Err(failure) = self.unpack_backlog(false, shared) {
            self.end(failure, shared);
        }
        let reopens = self.reorder.should_reopen(shared.full_window(), self.assembler.undelivered())
            && !self.has_ended();
        if reopens {
            self.paths.iter_mut().for_each(|path| path.acks.ack_at_once());
            self.open_connection().into_iter().for_each(|connection| connection.receipt_due_at = LONG_AGO);
        }
        reopens || resumes
    }

    #[cold]
    fn unpack_backlog(&mut self, all: bool, shared: &mut Shared<A>) -> Result<(), Failure> {
        let (mut effects, _, assembler) = self.effects(shared);
        assembler.resume(all, &mut effects)
    }

    /// Fails what is pending, reports it, and lets go of all memory but the paths'.
    pub fn end(&mut self, failure: Failure, shared: &mut Shared<A>) {
        if self.has_ended() {
            return;
        }
        // What was acknowledged must be delivered.
        let failure = self.unpack_backlog(true, shared).err().unwrap_or(failure);
        let lost_something = self.would_lose();
        if failure != Failure::Cancelled && (lost_something || !self.removed) {
            let report = self.explain(failure, shared);
            // Applications take a peer's close for good news, and a send without a completion cannot fail.
            if lost_something && failure == Failure::PeerClosed {
                shared.warnings.push(report.clone());
            }
            shared.events.push_back(Event::PeerEnded { peer: self.peer(), failure, report: report.into() });
        }
        self.note_last_probes(shared);
        // A peer that closes drops what it has not read in any case.
        shared.abandoned_data |=
            lost_something && self.phase == Phase::Closing && failure != Failure::PeerClosed;
        self.end_unreported(failure, shared);
    }

    pub fn end_unreported(&mut self, failure: Failure, shared: &mut Shared<A>) {
        // The peer is past caring whether its stream made sense.
        let _ = self.unpack_backlog(true, shared);
        shared.live_endpoints -= 1;
        self.phase = Phase::Ended(failure);
        self.drop_connection(shared);
        self.pending.fail_all(failure, &mut shared.events);
        shared.unread -= self.assembler.release(u64::MAX);
        (self.reorder, self.assembler) = Default::default();
        self.forget_transfers(shared);
        for path in &mut self.paths {
            path.abandon_all(|_| {});
            (path.prober.is_due, path.chosen) = (false, false);
            shared.rails[usize::from(path.local)].credits.forget(&mut path.claim);
        }
        self.shrink();
    }

    fn forget_transfers(&mut self, shared: &mut Shared<A>) {
        self.outbound = Outbound::default();
        shared.read_ahead.room += self.gets.take().map_or(0, |gets| gets.read_ahead_len());
        shared.read_ahead.peers.remove(&self.peer());
    }

    fn shrink(&mut self) {
        self.shrunk_at = self.heard_at;
        self.outbound.shrink();
        self.pending.shrink();
        self.gets.iter_mut().for_each(|gets| gets.shrink());
        self.reorder.shrink();
        self.paths.iter_mut().for_each(Path::shrink);
    }
}
