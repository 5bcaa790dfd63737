//! A connection: a path that loses nothing while it lasts, and does its own congestion control.
//!
//! Its chunks have the same offsets as a datagram's, and stay in their lanes until the peer's own receipt comes.
//! So one that breaks or stalls costs only time: its chunks are sent again by whatever link works.

mod byte_costs;
mod choice;
mod costs;
mod dialler;
mod lobby;
mod reader;
mod writer;

use std::collections::VecDeque;
use std::ops::Range;

pub use self::choice::Choice;
pub use self::costs::{SendCosts, Trial};
pub use self::dialler::{Dialler, Need, Outcome};
pub use self::lobby::{Caller, Lobby};
pub use self::reader::{Part, Reader};
pub use self::writer::Writer;
use super::application::{Application, Memory, Peer};
use super::outbound::Outbound;
use crate::link::{Connector, Ready, Room};
use crate::seal::{RecordOpener, RecordSealer};
use crate::time::{Instant, LONG_AGO, NEVER};
use crate::wire::{Offset, PacketNumber};

/// Connections that only add speed stop at this many. Those that a job needs stop where descriptors do.
pub const MOST_SPARE_CONNECTIONS: usize = 256;

pub type SocketOf<A> = <<A as Application>::Connector as Connector<<A as Application>::Memory>>::Socket;

/// What all of a transport's connections share.
pub struct TcpLink<A: Application> {
    pub connector: A::Connector,
    pub lobby: Lobby<SocketOf<A>>,
    /// The peers that have a connection, and when it will have had its turn.
    pub peers: Vec<(Peer, Instant)>,
    /// A connection is needed, and another must close for it.
    pub needs_room: bool,
    /// A peer has answered over TCP and not over UDP, so the next is not given UDP's head start.
    pub suspects_firewall: bool,
    pub ready: Vec<Ready>,
    pub scratch: Vec<u8>,
}

impl<A: Application> TcpLink<A> {
    pub fn new(connector: A::Connector) -> Self {
        let (lobby, peers, needs_room, suspects_firewall, ready, scratch) = Default::default();
        TcpLink { connector, lobby, peers, needs_room, suspects_firewall, ready, scratch }
    }

    /// Whether there may be one more connection. A needed one may take the place of one that has had its turn.
    pub fn admits(&mut self, need: Need, now: Instant) -> bool {
        let room = self.connector.room();
        if need == Need::Spare {
            return room == Room::Ample && self.peers.len() < MOST_SPARE_CONNECTIONS;
        }
        let has_room = room != Room::None || self.peers.is_empty();
        self.needs_room = !has_room && self.peers.iter().any(|&(_, yields_at)| now >= yields_at);
        has_room || self.needs_room
    }

    /// No descriptor is free, but the link holds some that it will soon let go.
    pub fn holds_the_last_descriptors(&mut self) -> bool {
        self.connector.room() == Room::None && !(self.peers.is_empty() && self.lobby.is_empty())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// The peer's host has yet to accept it.
    Connecting,
    /// It has, and our Hello is on its way. That is as far as a stopped process gets.
    Greeted,
    Open,
}

pub struct Connection<S> {
    pub socket: S,
    /// A process that is its own peer has both ends, and reads from this one.
    pub other_end: Option<S>,
    pub rail: u8,
    /// Of two connections between a pair of processes, this says which is the later.
    pub generation: u64,
    pub stage: Stage,
    pub opener: Option<Box<RecordOpener>>,
    pub reader: Reader,
    pub writer: Writer,
    pub flight: Flight,
    pub made_at: Instant,
    /// When it last carried anything.
    pub used_at: Instant,
    /// Until then even a short message takes it, as the answer to a long one. Its code is in the cache.
    pub answers_until: Instant,
    /// When the kernel was last asked whether the peer's host answers.
    pub checked_at: Instant,
    pub receipt_due_at: Instant,
    pub owes_ping: bool,
    pub owes_pong: bool,
    pub owes_close: bool,
    /// A ping has left, and no answer has come.
    pub is_pinged: bool,
    /// It has brought a Welcome or a pong.
    pub has_answered: bool,
    /// Its chunks have gone by datagrams instead. It gets no more until it answers a ping.
    pub is_stalled: bool,
}

impl<S> Connection<S> {
    pub fn new(
        socket: S,
        keys: Option<(RecordSealer, RecordOpener)>,
        rail: u8,
        generation: u64,
        stage: Stage,
        now: Instant,
    ) -> Self {
        let (sealer, opener) = keys.unzip();
        Connection {
            socket,
            other_end: None,
            rail,
            generation,
            stage,
            opener: opener.map(Box::new),
            reader: Reader::default(),
            writer: Writer::new(sealer),
            flight: Flight::default(),
            made_at: now,
            used_at: now,
            answers_until: LONG_AGO,
            checked_at: now,
            receipt_due_at: NEVER,
            owes_ping: false,
            owes_pong: false,
            owes_close: false,
            is_pinged: false,
            has_answered: false,
            is_stalled: false,
        }
    }

    /// Nothing of ours is on its way.
    #[inline]
    pub fn is_settled(&self) -> bool {
        self.flight.is_empty() && self.writer.is_empty() && !self.is_stalled
    }

    /// A record must leave now, with or without data.
    #[inline]
    pub fn owes_record(&self, now: Instant) -> bool {
        self.owes_ping || self.owes_pong || self.owes_close || self.receipt_due_at <= now
    }
}

/// A connection's hotel: the chunks that the peer has yet to acknowledge.
#[derive(Default)]
pub struct Flight {
    /// The stream's and the bulk data's, in the order written.
    chunks: [VecDeque<Range<Offset>>; 2],
    /// When the first was written, or some were last acknowledged.
    pub moved_at: Instant,
    /// How often the peer has been asked about them since, and the last time.
    pub inquiries: u8,
    pub inquired_at: Instant,
    /// The path and the packet number of the inquiry that is unanswered.
    pub inquiry: Option<(usize, PacketNumber)>,
    /// How many answers have shown that they stand still.
    pub strikes: u8,
}

impl Flight {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.chunks.iter().all(VecDeque::is_empty)
    }

    #[inline]
    pub fn has_bulk(&self) -> bool {
        !self.chunks[1].is_empty()
    }

    #[inline]
    pub fn check_in(&mut self, chunk: Range<Offset>, now: Instant) {
        if self.is_empty() {
            self.note_movement(now);
        }
        let chunks = &mut self.chunks[usize::from(chunk.start.is_bulk())];
        match chunks.back_mut() {
            Some(last) if last.end == chunk.start => last.end = chunk.end,
            _ => chunks.push_back(chunk),
        }
    }

    fn note_movement(&mut self, now: Instant) {
        (self.moved_at, self.inquired_at) = (now, now);
        (self.inquiries, self.inquiry, self.strikes) = (0, None, 0);
    }

    /// Lets go of what has been acknowledged.
    #[inline]
    pub fn check_out(&mut self, outbound: &Outbound<impl Memory>, now: Instant) {
        let mut has_moved = false;
        for (chunks, acked) in self.chunks.iter_mut().zip(outbound.acked()) {
            while let Some(first) = chunks.front_mut().filter(|first| first.start < acked) {
                (first.start, has_moved) = (acked, true);
                if first.start >= first.end {
                    chunks.pop_front();
                }
            }
        }
        if has_moved {
            self.note_movement(now);
        }
    }

    /// The next byte that the peer lacks of some lane is here, and not in a datagram.
    pub fn holds_up(&self, outbound: &Outbound<impl Memory>) -> bool {
        let holds =
            |(chunks, acked): (&VecDeque<Range<Offset>>, Offset)| chunks.iter().any(|it| it.contains(&acked));
        self.chunks.iter().zip(outbound.acked()).any(holds)
    }

    /// Has every chunk sent again.
    pub fn evict(&mut self, outbound: &mut Outbound<impl Memory>) {
        std::mem::take(self).chunks.into_iter().flatten().for_each(|chunk| outbound.mark_lost(chunk));
    }
}
