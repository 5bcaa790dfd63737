//! Reads Linux's `struct tcp_info`. libc's declaration stops short of the later fields.

use std::os::fd::AsRawFd;

use crate::link::Status;
use crate::time::{Duration, micros, millis};

/// The fields' places, in words. An older kernel leaves those that it lacks at 0.
const UNACKED_SEGMENTS: usize = 6;
const SEGMENT_SIZE: usize = 4;
const LAST_ACK_MS: usize = 14;
const RTT_US: usize = 17;
const RESENT: usize = 25;
const SEGMENTS_IN: usize = 35;
const UNSENT_BYTES: usize = 36;
const LEAST_RTT_US: usize = 37;
const MARKED: usize = 49;
const RESENT_IN_VAIN: usize = 54;
const PEERS_WINDOW: usize = 57;

pub struct TcpInfo([u32; PEERS_WINDOW + 1]);

impl TcpInfo {
    pub fn of(socket: &socket2::Socket) -> TcpInfo {
        let mut words = [0; PEERS_WINDOW + 1];
        let (place, mut len) = (words.as_mut_ptr().cast(), size_of_val(&words) as libc::socklen_t);
        // SAFETY: the kernel writes at most `len` bytes. If it refuses, all stay 0.
        unsafe { libc::getsockopt(socket.as_raw_fd(), libc::IPPROTO_TCP, libc::TCP_INFO, place, &mut len) };
        TcpInfo(words)
    }

    pub fn segments_received(&self) -> u32 {
        self.0[SEGMENTS_IN]
    }

    pub fn status(&self) -> Status {
        let field = |place: usize| u64::from(self.0[place]);
        let [_state, _phase, resends, window_probes] = self.0[0].to_ne_bytes();
        let is_waiting = field(UNACKED_SEGMENTS) > 0 || window_probes > 0;
        let in_flight = field(UNACKED_SEGMENTS) * field(SEGMENT_SIZE);
        Status {
            timeouts: resends.max(window_probes),
            unanswered_for: if is_waiting { millis(field(LAST_ACK_MS)) } else { Duration::ZERO },
            losses: self.0[RESENT].saturating_sub(self.0[RESENT_IN_VAIN]).wrapping_add(self.0[MARKED]),
            queueing: micros(field(RTT_US)) - micros(field(LEAST_RTT_US)),
            held_back: field(UNSENT_BYTES).min(field(PEERS_WINDOW).saturating_sub(in_flight)),
            undelivered: in_flight + field(UNSENT_BYTES),
        }
    }
}
