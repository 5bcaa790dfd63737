//! Moving both of a peer's streams to a carrier of the application's, once packets no longer pass.

use bytes::{Buf, BufMut};

use super::{Endpoint, Phase};
use crate::protocol::application::{Application, Event, Failure, Peer};
use crate::protocol::pending::Request;
use crate::protocol::shared::Shared;
use crate::protocol::silence::Wait;
use crate::protocol::time::{Nanos, SECOND};
use crate::protocol::transport::Transport;

/// A piece is the sender's key, the receiver's, an offset in the stream, and the bytes from there.
const PIECE_HEADER: usize = 3 * size_of::<u64>();
const LARGEST_PIECE: usize = 32 << 10;
const REPORT_AFTER: Nanos = SECOND;
/// This much of the timeout passes only while the application takes its reports.
const LAST_CHANCE: Nanos = 3 * SECOND;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum HandoverError {
    #[error(transparent)]
    Peer(#[from] Failure),
    #[error("puts or atomics on the peer are pending, and cannot be handed over")]
    PendingRequests,
    #[error("the peer has not been handed over")]
    NotHandedOver,
    #[error("that is not a piece from this peer to this context")]
    ForeignPiece,
    #[error("an earlier piece is missing")]
    MissingPiece,
}

impl<A: Application> Endpoint<A> {
    /// Queues a report of a long silence. Returns true if the count must wait for the application to take
    /// one, because giving up would lose what it may yet hand over.
    pub(super) fn awaits_application(&mut self, wait: Wait, now: Nanos, shared: &mut Shared<A>) -> bool {
        let length = self.silence.length();
        let Some(silent) = shared.silent.as_mut().filter(|_| length >= REPORT_AFTER) else { return false };
        let is_untaken = !silent.insert(self.peer());
        let is_late = shared.config.peer_timeout.is_some_and(|timeout| length + LAST_CHANCE >= timeout);
        is_untaken && is_late && wait == Wait::Answer && self.phase == Phase::Open && self.silence.skip(now)
    }

    /// There is always one, so that the peer learns of the move.
    fn cut_pieces(&mut self, our_key: u64) -> Vec<Vec<u8>> {
        let (mut pieces, mut at) = (Vec::new(), self.outbound.stream.acked());
        while pieces.is_empty() || at < self.outbound.stream.end() {
            let end = self.outbound.stream.end().min(at + (LARGEST_PIECE - PIECE_HEADER) as u64);
            let mut piece = Vec::with_capacity(PIECE_HEADER + (end - at) as usize);
            [our_key, self.address.key, at].into_iter().for_each(|word| piece.put_u64_le(word));
            self.outbound.stream.gather(at..end).iter().for_each(|slice| piece.put_slice(slice));
            pieces.push(piece);
            at = end;
        }
        pieces
    }

    /// No window holds a carrier back, so nothing is kept packed or counted as unread.
    fn unpack_all(&mut self, shared: &mut Shared<A>) -> Result<(), Failure> {
        let result = self.unpack_backlog(true, shared);
        shared.unread -= self.assembler.release(u64::MAX);
        result
    }

    /// Ends without a report, and keeps our place in the peer's stream.
    fn fall_silent(&mut self, shared: &mut Shared<A>) {
        let inbound = (std::mem::take(&mut self.reorder), std::mem::take(&mut self.assembler));
        self.end(Failure::Cancelled, shared);
        (self.reorder, self.assembler) = inbound;
        self.phase = Phase::Ended(Failure::Unreachable);
    }

    fn take_piece(&mut self, mut piece: &[u8], shared: &mut Shared<A>) -> Result<(), HandoverError> {
        let header = (piece.try_get_u64_le(), piece.try_get_u64_le(), piece.try_get_u64_le());
        let (Ok(from), Ok(to), Ok(offset)) = header else { return Err(HandoverError::ForeignPiece) };
        if (from, to) != (self.address.key, shared.address.key) || piece.len() > LARGEST_PIECE {
            return Err(HandoverError::ForeignPiece);
        } else if offset > self.reorder.received() {
            return Err(HandoverError::MissingPiece);
        }
        self.reorder.advertise(LARGEST_PIECE as u64, 0);
        let ((mut effects, reorder, assembler), mut result) = (self.effects(shared), Ok(()));
        reorder.accept(offset, piece, &mut effects, |bytes, effects| {
            result = result.and_then(|()| assembler.consume(bytes, effects));
        });
        let result = result.and_then(|()| self.unpack_all(shared));
        // Nothing carries answers.
        self.forget_transfers(shared);
        if let Err(failure) = result {
            shared.unread -= self.assembler.release(u64::MAX);
            (self.phase, self.is_handed_over) = (Phase::Ended(failure), false);
            (self.reorder, self.assembler) = Default::default();
        }
        Ok(result?)
    }
}

impl<A: Application> Transport<A> {
    /// From now on, long silences are noted for [`report_silences`](Self::report_silences).
    pub fn watch_silences(&mut self) {
        self.shared.silent.get_or_insert_default();
    }

    /// Makes events of the silences that have been noted and still last. Call it just before the
    /// events are acted on, so that they are fresh and do not pile up.
    #[inline]
    pub fn report_silences(&mut self) {
        if self.shared.silent.as_ref().is_some_and(|silent| !silent.is_empty()) {
            self.report_noted_silences();
        }
    }

    #[cold]
    fn report_noted_silences(&mut self) {
        for peer in self.shared.silent.replace(Default::default()).into_iter().flatten() {
            let Ok(index) = self.find_open(peer) else { continue };
            let length = self.endpoints[index].silence.length();
            if length >= REPORT_AFTER {
                self.shared.events.push_back(Event::Silent { peer, length });
            }
        }
    }

    /// Ends all packets to and from `peer`. If `is_carried`, returns what it has not acknowledged, for
    /// its [`take_piece`](Self::take_piece), and the sends complete. Otherwise they fail. Gets always do.
    pub fn hand_over(&mut self, peer: Peer, is_carried: bool) -> Result<Vec<Vec<u8>>, HandoverError> {
        let index = self.find_open(peer)?;
        self.mark_dirty(index);
        let (endpoint, shared) = (&mut self.endpoints[index], &mut self.shared);
        if is_carried && endpoint.pending.requests.iter().any(Request::awaits_frame) {
            return Err(HandoverError::PendingRequests);
        }
        if let Err(failure) = endpoint.unpack_all(shared) {
            endpoint.end(failure, shared);
            return Err(failure.into());
        }
        let mut pieces = Vec::new();
        if is_carried {
            pieces = endpoint.cut_pieces(shared.address.key);
            endpoint.pending.complete_sends(u64::MAX, u64::MAX, &mut shared.events);
        }
        endpoint.pending.fail_all(Failure::Unreachable, &mut shared.events);
        endpoint.fall_silent(shared);
        endpoint.is_handed_over = is_carried;
        Ok(pieces)
    }

    /// Goes on with the stream of a peer that we have handed over too. What had arrived is dropped.
    pub fn take_piece(&mut self, peer: Peer, piece: &[u8]) -> Result<(), HandoverError> {
        let index = self.find(peer)?;
        let endpoint = &mut self.endpoints[index];
        match endpoint.phase {
            _ if endpoint.is_handed_over => endpoint.take_piece(piece, &mut self.shared),
            Phase::Ended(failure) => Err(failure.into()),
            _ => Err(HandoverError::NotHandedOver),
        }
    }
}
