//! Moving a peer's traffic to a carrier of the caller's.

use super::{Engine, Error, Platform};
use crate::protocol::{HandoverError, Peer};

impl From<HandoverError> for Error {
    fn from(error: HandoverError) -> Self {
        match error {
            HandoverError::Peer(failure) => Error::Failure(failure),
            misuse => Error::Handover(misuse),
        }
    }
}

impl<P: Platform> Engine<P> {
    /// Asks for [`Upcall::Silent`](super::Upcall::Silent).
    pub fn watch_silences(&self) -> Result<(), Error> {
        self.lock()?.transport.watch_silences();
        Ok(())
    }

    /// Ends all packets to and from `peer`. If `is_carried`, returns what it has not acknowledged, for
    /// its [`take_piece`](Self::take_piece), and the sends complete. Otherwise they fail. Gets always do.
    pub fn hand_over(&self, peer: Peer, is_carried: bool) -> Result<Vec<Vec<u8>>, Error> {
        Ok(self.lock()?.transport.hand_over(peer, is_carried)?)
    }

    /// The piece's fragments come with the next `progress`.
    pub fn take_piece(&self, peer: Peer, piece: &[u8]) -> Result<(), Error> {
        Ok(self.lock()?.transport.take_piece(peer, piece)?)
    }
}
