//! The peer that needed the most resends. Loss on the way to a host shows only in the counters of the others.

use super::application::Application;
use super::transport::Transport;

/// Shares are taken as if each peer had had this many more segments, so that one resend among a few is not the worst.
const CLEAN_SEGMENTS: f64 = 100.0;

/// The data segments sent to one peer.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tally {
    pub sent: u64,
    pub resent: u64,
}

impl Tally {
    #[inline]
    pub(super) fn count(&mut self, segments: usize, is_resend: bool) {
        self.sent += segments as u64;
        self.resent += if is_resend { segments as u64 } else { 0 };
    }

    fn badness(self) -> f64 {
        self.resent as f64 / (self.sent as f64 + CLEAN_SEGMENTS)
    }
}

#[derive(Clone, Debug, Default)]
pub struct WorstPeer {
    pub label: String,
    pub tally: Tally,
}

impl WorstPeer {
    pub(super) fn consider(&mut self, label: &str, tally: Tally) {
        if tally.badness() > self.tally.badness() {
            *self = WorstPeer { label: label.into(), tally };
        }
    }
}

impl<A: Application> Transport<A> {
    /// Among peers past and present. `None` if nothing was resent.
    pub fn worst_peer(&self) -> Option<WorstPeer> {
        let mut worst = self.worst_departed.clone();
        self.endpoints
            .iter()
            .for_each(|(_, endpoint)| worst.consider(&endpoint.address.label, endpoint.tally));
        Some(worst).filter(|worst| worst.tally.resent > 0)
    }
}
