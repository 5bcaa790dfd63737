//! When a poll looks at the TCP link. Each look is a system call, which delays the datagram that the poll may be for.

use crate::protocol::{Application, Transport};
use crate::time::{Duration, Instant, micros, millis};

/// Every poll looks for this long after a connection was used.
const BUSY_FOR: Duration = millis(1);
/// Later, polls look this often.
const QUIET_INTERVAL: Duration = micros(4);
/// A poll that has read datagrams leaves the look to the next, unless the last did so too and none has looked for this long.
const BUSY_RAILS_INTERVAL: Duration = micros(50);
/// How often polls look for new connections, if they have no other reason to ask what is ready.
const ACCEPT_INTERVAL: Duration = micros(500);

#[derive(Default)]
pub struct Connections {
    pub active_at: Instant,
    looked_at: Instant,
    is_put_off: bool,
    /// The last look that took in the listening ports.
    surveyed_at: Instant,
}

impl Connections {
    /// Returns whether anything came. `was_woken`: a descriptor may have said that something waits.
    #[inline]
    pub fn receive<A: Application>(
        &mut self,
        was_woken: bool,
        has_datagrams: bool,
        transport: &mut Transport<A>,
        now: Instant,
    ) -> bool {
        let Some(count) = transport.connection_count() else { return false };
        let is_busy = count > 0 && now < self.active_at + BUSY_FOR;
        let interval = match (count, has_datagrams) {
            (_, false) if was_woken || is_busy => Duration::ZERO,
            (0, _) => ACCEPT_INTERVAL,
            (_, false) => QUIET_INTERVAL,
            (_, true) => BUSY_RAILS_INTERVAL,
        };
        let is_due = now >= self.looked_at + interval
            && (!has_datagrams || std::mem::replace(&mut self.is_put_off, true));
        // A starved process's next poll is far off.
        if !(is_due || (has_datagrams && transport.is_starved())) {
            return false;
        }
        (self.looked_at, self.is_put_off) = (now, false);
        let may_skip_survey = is_busy && now < self.surveyed_at + ACCEPT_INTERVAL;
        let has_read = match may_skip_survey.then(|| transport.read_only_connection(now)).flatten() {
            Some(has_read) if has_read || !was_woken => has_read,
            _ => {
                self.surveyed_at = now;
                transport.poll_connections(now)
            }
        };
        if has_read {
            self.active_at = now;
        }
        has_read
    }
}
