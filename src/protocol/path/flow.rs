//! A flow: a path's packets from one source port. Switches keep it on one route, so its packets stay in order, and it
//! has its own speed and losses. Loads are buffer costs, as credit is.

use super::loss::FlowState;
use crate::protocol::rate::Rate;
use crate::time::{Duration, Instant};
use crate::wire::PacketNumber;

pub const SMALLEST_BATCH: u64 = 4;
/// In samples of the round trip.
const RATE_MEMORY: u64 = 4;
/// A flow is lossy if it has lost 3% of its last few thousand packets, on at least this many occasions.
const LOSSY_RUNS: u8 = 8;
const PACKETS_COUNTED: u16 = 4096;

#[derive(Default)]
pub struct Flow {
    /// Its place among the link's ports, from 0.
    pub port: u8,
    /// The cost of its packets with data.
    pub in_flight: u32,
    /// The number of the last of those.
    pub last_sent: PacketNumber,
    pub largest_acked: PacketNumber,
    pub acked_at: Instant,
    pub forecast: Forecast,
    pub losses: Losses,
    /// How many batches other flows have taken since this one had one.
    pub passed_over: u8,
    /// It gets no more data, and goes once it has none in flight.
    pub is_leaving: bool,
}

impl Flow {
    pub fn state(&self) -> FlowState {
        let round_trip = self.forecast.rate.sample_time(RATE_MEMORY);
        FlowState { largest_acked: self.largest_acked, acked_at: self.acked_at, round_trip }
    }
}

/// How soon a flow delivers, as its ACKs have shown.
#[derive(Clone, Copy, Default)]
pub struct Forecast {
    /// What was in flight as packets left, over their round trips.
    pub rate: Rate,
    /// The most of that.
    pub largest_load: u32,
    /// The last two round trips of packets that had the way to themselves; none before the first.
    idle: [Duration; 2],
}

impl Forecast {
    pub fn assume(rate: Rate, latency: Duration) -> Forecast {
        Forecast { rate, largest_load: 0, idle: [latency; 2] }
    }

    /// A packet left with `load` in flight, itself included, and its round trip took `time`.
    #[inline]
    pub fn sample(&mut self, load: u32, is_light: bool, time: Duration) {
        if self.idle[1].is_zero() {
            self.idle = [time; 2];
        }
        if is_light {
            self.idle = [self.idle[1], time];
        } else {
            self.rate.sample(load.into(), time, RATE_MEMORY);
            self.idle[1] = self.idle[1].min(time);
        }
        self.largest_load = self.largest_load.max(load);
    }

    /// The lesser of two samples, so that one outlier says nothing. None if unknown.
    #[inline]
    pub fn latency(&self) -> Duration {
        self.idle[0].min(self.idle[1])
    }

    /// How long `load` would take to be acknowledged.
    pub fn time_for(&self, load: u64) -> Duration {
        self.rate.time_for(load).max(self.latency())
    }

    /// How much would be acknowledged within `time`.
    pub fn load_in(&self, time: Duration) -> u64 {
        match self.rate.is_known() {
            _ if time < self.latency() => 0,
            true => self.rate.amount_in(time),
            false => u64::MAX,
        }
    }
}

#[derive(Default)]
pub struct Losses {
    packets: u16,
    lost: u16,
    runs: u8,
}

impl Losses {
    #[inline]
    pub fn count(&mut self, packets: u16) {
        self.packets += packets;
        while self.packets >= PACKETS_COUNTED {
            *self = Losses { packets: self.packets / 2, lost: self.lost / 2, runs: self.runs / 2 };
        }
    }

    pub fn count_lost(&mut self, begins_run: bool) {
        (self.lost, self.runs) = (self.lost + 1, self.runs.saturating_add(begins_run.into()));
        self.count(1);
    }

    /// Having said so, it says so again only after a few more.
    pub fn have_become_many(&mut self) -> bool {
        let are_many = self.runs >= LOSSY_RUNS && self.lost > self.packets / 32;
        if are_many {
            self.runs = LOSSY_RUNS / 2;
        }
        are_many
    }

    pub fn are_few(&self) -> bool {
        self.packets >= 64 && self.lost <= self.packets / 64
    }
}
