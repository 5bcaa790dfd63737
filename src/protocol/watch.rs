//! Tells an application that asks for it of long silences, and lets it give a peer up.

use super::application::{Application, Event, Failure, Peer};
use super::transport::Transport;
use crate::time::{Duration, seconds};

pub const REPORT_AFTER: Duration = seconds(1);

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

    /// Ends all traffic with `peer`, with no report. All that is pending fails.
    pub fn give_up(&mut self, peer: Peer) -> Result<(), Failure> {
        let index = self.find_open(peer)?;
        self.endpoints[index].end_unreported(Failure::Unreachable, &mut self.shared);
        self.mark_dirty(index);
        Ok(())
    }
}
