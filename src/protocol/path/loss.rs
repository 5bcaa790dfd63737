//! Whether a packet is lost, after RFC 9002 and RACK (RFC 8985). Only the arrival of a later packet can show
//! that. Silence never does, since the peer may only be slow (rule L1).

use crate::time::{Duration, Instant, millis};
use crate::wire::PacketNumber;

/// Other flows may overtake a live one by this much at least, and by a few of its own round trips.
const LEAST_LEAD: Duration = millis(2);
const ROUND_TRIPS_OF_LEAD: u64 = 4;

/// What has come back from the flow that a packet left in.
#[derive(Clone, Copy)]
pub struct FlowState {
    pub largest_acked: PacketNumber,
    pub acked_at: Instant,
    pub round_trip: Duration,
}

/// What has come back on its path.
#[derive(Clone, Copy)]
pub struct PathState {
    /// The departure of the newest packet that has just been acknowledged.
    pub newest_acked: Instant,
    /// How long a packet may be overtaken within its flow, from its departure.
    pub reordering_allowed: Duration,
    pub probe_timeout: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    OnItsWay,
    /// It is lost unless it is acknowledged before then.
    LostAt(Instant),
    Lost,
    /// Its whole flow is, which says nothing of its size or its features.
    FlowLost,
    /// It left from a port that is no flow, and so nothing depends on it.
    Moot,
}

/// The fate of an unacknowledged packet, once a later one of its path has been acknowledged.
pub fn judge(
    number: PacketNumber,
    sent_at: Instant,
    flow: Option<FlowState>,
    path: PathState,
    now: Instant,
) -> Fate {
    let Some(flow) = flow else { return Fate::Moot };
    if number < flow.largest_acked {
        let lost_at = sent_at + path.reordering_allowed;
        return if now < lost_at { Fate::LostAt(lost_at) } else { Fate::Lost };
    }
    let lead = LEAST_LEAD.max(ROUND_TRIPS_OF_LEAD * flow.round_trip + path.probe_timeout);
    if path.newest_acked >= sent_at.max(flow.acked_at) + lead { Fate::FlowLost } else { Fate::OnItsWay }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::time::{LONG_AGO, micros};

    const FLOW: FlowState =
        FlowState { largest_acked: PacketNumber(10), acked_at: LONG_AGO, round_trip: Duration::ZERO };
    const PATH: PathState =
        PathState { newest_acked: LONG_AGO, reordering_allowed: Duration::ZERO, probe_timeout: micros(100) };

    fn at(time: u64) -> Instant {
        Instant::at(micros(time))
    }

    #[test]
    fn a_hole_in_a_flow_is_a_loss_once_reordering_cannot_explain_it() {
        let fate = |path, now| judge(PacketNumber(9), at(50), Some(FLOW), path, at(now));
        let reorders = PathState { reordering_allowed: micros(30), ..PATH };
        assert_eq!(
            [fate(PATH, 50), fate(reorders, 79), fate(reorders, 80)],
            [Fate::Lost, Fate::LostAt(at(80)), Fate::Lost]
        );
    }

    #[test]
    fn only_a_much_later_packet_of_another_flow_shows_a_flow_dead() {
        let fate = |flow, newest| {
            judge(
                PacketNumber(11),
                at(50),
                Some(flow),
                PathState { newest_acked: at(newest), ..PATH },
                at(1_000_000),
            )
        };
        let (slow, heard) =
            (FlowState { round_trip: millis(1), ..FLOW }, FlowState { acked_at: at(500), ..FLOW });
        for (flow, dead_from) in [(FLOW, 2050), (slow, 4150), (heard, 2500)] {
            assert_eq!([fate(flow, dead_from - 1), fate(flow, dead_from)], [Fate::OnItsWay, Fate::FlowLost]);
        }
        assert_eq!(judge(PacketNumber(9), at(50), None, PATH, at(50)), Fate::Moot);
    }
}
