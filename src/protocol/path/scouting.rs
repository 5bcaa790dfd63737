//! Finds source ports whose routes would add bandwidth.
//!
//! A scout is a packet of padding that leaves from a spare port while every flow has data in a queue. If it overtakes
//! them all, it cannot share a queue with any, and its port becomes a flow. Where all ports share one link, it never does.
//!
//! Only fair queueing, as with Linux's fq_codel, lets it overtake on the same link. That shows as many flows
//! that add little. The path then goes back to one, and keeps each new flow only if the rate rises with it.

use smallvec::SmallVec;

use super::flow::{Forecast, SMALLEST_BATCH};
use super::flows::Flows;
use super::hotel::Hotel;
use crate::protocol::rate::Rate;
use crate::time::{Duration, Instant, micros, seconds};
use crate::wire::PacketNumber;

/// A shorter queue is not worth avoiding, and a smaller lead proves nothing.
pub const LEAST_LEAD: Duration = micros(15);
/// In batches. The pause between scouts grows with each that finds nothing, but less once the path has spread.
const LONGEST_PAUSE: u16 = 256;
const LONGEST_SPREAD_PAUSE: u16 = 16;
const PAUSE_AFTER_FAILURE: u16 = 128;
/// This many flows must prove that they are two and a half times as fast as one. So must all that there
/// is room for, though two need only half as much again, and three twice.
const FLOWS_TO_JUSTIFY: usize = 7;
const WARY_TIME: Duration = seconds(10);
/// The rate is that of about this many round-trip samples, and a trial lasts three times as many.
const RATE_MEMORY: u64 = 32;

struct Race {
    scout: PacketNumber,
    port: u8,
    sent_at: Instant,
    /// The lead that it needs.
    margin: Duration,
    /// Its round trip, and its arrival by the peer's clock.
    arrival: Option<(Duration, u32)>,
    /// Each flow's last packet before it.
    rivals: SmallVec<[PacketNumber; 4]>,
}

struct Trial {
    /// The flow that goes if it fails. With `None`, all but one do.
    port: Option<u8>,
    rate_needed: u64,
    samples_left: u64,
}

/// What one ACK says.
pub struct Sighting<F> {
    /// Whether it names a number.
    pub covers: F,
    /// When it would have come, had the peer not held it.
    pub at: Instant,
    pub peer_clock: u32,
}

pub struct Limits {
    /// How many flows the window is worth.
    pub room: usize,
    /// A full packet's cost.
    pub packet: u32,
}

#[derive(Default)]
pub struct Scouting {
    race: Option<Race>,
    trial: Option<Trial>,
    rate: Rate,
    /// The rate when there was last one flow, and whether many have been held against it since.
    lone_rate: u64,
    is_justified: bool,
    wary_until: Instant,
    pause: u16,
    batches_to_wait: u16,
    failures: u8,
}

impl Scouting {
    /// A batch has joined a queue of `queueing`. Returns the port from which a scout must leave as packet `number`.
    pub fn after_batch(
        &mut self,
        number: PacketNumber,
        queueing: Duration,
        flows: &mut Flows,
        now: Instant,
    ) -> Option<u8> {
        self.batches_to_wait = self.batches_to_wait.saturating_sub(1);
        if self.batches_to_wait > 0 || self.race.is_some() || self.trial.is_some() {
            return None;
        }
        let rivals = flows
            .active()
            .map(|flow| (flow.in_flight > 0).then_some(flow.last_sent))
            .collect::<Option<_>>()?;
        let port = flows.spare_port(now)?;
        let margin = LEAST_LEAD.max(queueing / 8);
        self.race = Some(Race { scout: number, port, sent_at: now, margin, arrival: None, rivals });
        Some(port)
    }

    /// Takes the samples of packets that left under load.
    pub fn sample(&mut self, load: u32, time: Duration, flows: &mut Flows, now: Instant) {
        self.rate.sample(load.into(), time, RATE_MEMORY);
        let Some(trial) = &mut self.trial else { return };
        trial.samples_left -= 1;
        let Some(Trial { port, rate_needed, .. }) = self.trial.take_if(|trial| trial.samples_left == 0)
        else {
            return;
        };
        if self.rate.per_millisecond() >= rate_needed {
            self.failures = 0;
            return;
        }
        let main = flows.main_port();
        flows.shed(|flow| port.map_or(flow.port != main, |port| flow.port == port));
        self.wary_until = now + WARY_TIME;
        self.note_failure(1);
    }

    /// A flow was not worth having, and the next scout may well find the same link. The pause is long
    /// enough for the rate to settle, and doubles with each two units of `weight`.
    pub fn note_failure(&mut self, weight: u8) {
        self.failures = (self.failures + weight).min(14);
        self.batches_to_wait = PAUSE_AFTER_FAILURE << (self.failures / 2);
    }

    fn begin_trial(&mut self, port: Option<u8>, rate_needed: u64) {
        self.trial = Some(Trial { port, rate_needed, samples_left: 3 * RATE_MEMORY });
    }

    /// Call it once the hotel has let go of what the ACK names. Returns whether a flow was added.
    pub fn on_ack(
        &mut self,
        ack: Sighting<impl Fn(PacketNumber) -> bool>,
        hotel: &Hotel,
        flows: &mut Flows,
        Limits { room, packet }: Limits,
    ) -> bool {
        let is_over = |race: &mut Race| race.rivals.iter().any(|&rival| hotel.get(rival).is_none());
        let Some(Race { port, margin, arrival, rivals, .. }) = self.race.take_if(is_over) else {
            if let Some(race) =
                self.race.as_mut().filter(|race| race.arrival.is_none() && (ack.covers)(race.scout))
            {
                race.arrival = Some((ack.at - race.sent_at, ack.peer_clock));
            }
            return false;
        };
        // A rival that was lost has not been beaten.
        let has_won = |&(_, arrived_at): &(Duration, u32)| {
            i64::from(ack.peer_clock.wrapping_sub(arrived_at) as i32) >= margin.as_nanos() as i64
                && rivals.iter().all(|&rival| hotel.get(rival).is_some() || (ack.covers)(rival))
        };
        let (winner, count) = (arrival.filter(has_won), flows.active().count());
        let longest_pause = if count > 1 { LONGEST_SPREAD_PAUSE } else { LONGEST_PAUSE };
        self.pause = (self.pause + self.pause / 2 + 1).min(longest_pause);
        self.batches_to_wait = self.batches_to_wait.max(self.pause / 8 * 8);
        let Some((latency, _)) = winner else { return false };

        let (rate, is_wary) = (self.rate.per_millisecond(), ack.at < self.wary_until);
        if count == 1 {
            (self.lone_rate, self.is_justified) = (rate, false);
        }
        if count >= room {
            return false;
        } else if is_wary {
            // A link of its own would add as much as one flow had. A larger share of a fair queue seldom adds half.
            self.begin_trial(Some(port), self.lone_rate * (10 + 7 * count as u64) / 10);
        } else if count + 1 >= FLOWS_TO_JUSTIFY.min(room) && !std::mem::replace(&mut self.is_justified, true)
        {
            self.begin_trial(None, self.lone_rate * (count as u64 + 2).min(5) / 2);
        }
        // What the scout took beyond the least may be a queue, or the time that each packet takes on a slow link.
        let rate = Rate::assume(SMALLEST_BATCH * u64::from(packet), latency);
        flows.add(port, Forecast::assume(rate, latency));
        (self.pause, self.batches_to_wait) = (0, 0);
        true
    }
}
