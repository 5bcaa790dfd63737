//! The timed loop, and what it makes of the times.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use anyhow::Result;
use hdrhistogram::Histogram;
use serde::{Deserialize, Serialize};

use super::plan::{Length, Operation, Plan};
use super::session::Session;
use crate::output::Progress;

/// Peak bandwidth is that of the best stretch of at least this long.
const PEAK_INTERVAL: Duration = Duration::from_millis(10);
const PROGRESS_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Clone, Serialize, Deserialize)]
pub struct Latency {
    pub iterations: u64,
    pub t_min_us: f64,
    pub t_max_us: f64,
    pub t_typical_us: f64,
    pub t_avg_us: f64,
    pub t_stdev_us: f64,
    pub p99_us: f64,
    #[serde(rename = "p99.9_us")]
    pub p999_us: f64,
    pub transactions_per_second: f64,
}

/// A latency in microseconds, and how many samples had it.
pub type Bucket = (f64, u64);

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Flow {
    pub iterations: u64,
    pub seconds: f64,
    pub peak_messages_per_second: f64,
}

trait Observer {
    fn on_post(&mut self) {}
    fn on_finish(&mut self, count: u64, now: Instant);
}

/// How many messages may be in flight. What is posted cannot be called back, so a timed run keeps
/// no more than its pace so far would finish in the time left, and no more than it has seen finish.
fn depth(plan: &Plan, finished: u64, share_done: f64) -> u64 {
    match plan.length {
        Length::Iterations(_) => plan.depth,
        Length::Seconds(_) => {
            let affordable = finished as f64 * ((1.0 - share_done) / share_done).min(1.0);
            (affordable as u64).clamp(1, plan.depth)
        }
    }
}

/// Keeps up to `plan.depth` messages in flight for the plan's length. Returns how many there were.
fn drive(session: &mut Session, plan: &Plan, size: usize, observer: &mut impl Observer) -> Result<u64> {
    let (progress, before) = (Progress::new(format_args!("{size} bytes")), session.finished());
    let (start, mut posted, mut finished) = (Instant::now(), 0, 0);
    let (mut now, mut shown_at) = (start, start);
    let share_done = |count: u64, now: Instant| match plan.length {
        Length::Iterations(iterations) => count as f64 / iterations as f64,
        Length::Seconds(seconds) => (now - start).as_secs_f64() / seconds as f64,
    };
    while finished < posted || share_done(posted, now) < 1.0 {
        let depth = depth(plan, finished, share_done(posted, now));
        while posted - finished < depth && session.can_post() && share_done(posted, now) < 1.0 {
            observer.on_post();
            session.post()?;
            posted += 1;
        }
        session.poll()?;
        let newly = (session.finished() - before).saturating_sub(finished);
        if newly > 0 {
            (now, finished) = (Instant::now(), finished + newly);
            observer.on_finish(newly, now);
            if now - shown_at >= PROGRESS_INTERVAL {
                shown_at = now;
                progress.show(share_done(finished, now));
            }
        }
    }
    Ok(finished)
}

struct RoundTrips {
    posted_at: VecDeque<Instant>,
    nanoseconds: Histogram<u64>,
}

impl Observer for RoundTrips {
    fn on_post(&mut self) {
        self.posted_at.push_back(Instant::now());
    }

    fn on_finish(&mut self, count: u64, now: Instant) {
        for posted_at in self.posted_at.drain(..count as usize) {
            self.nanoseconds.saturating_record((now - posted_at).as_nanos() as u64);
        }
    }
}

pub fn latency(session: &mut Session, plan: &Plan, size: usize) -> Result<(Latency, Vec<Bucket>)> {
    let mut trips =
        RoundTrips { posted_at: VecDeque::new(), nanoseconds: Histogram::new_with_max(1 << 42, 3)? };
    let start = Instant::now();
    let iterations = drive(session, plan, size, &mut trips)?;
    let (seconds, samples) = (start.elapsed().as_secs_f64(), trips.nanoseconds);
    // As in perftest, a send's latency is half the round trip.
    let scale = if plan.operation == Operation::Send { 2000.0 } else { 1000.0 };
    let at = |quantile| samples.value_at_quantile(quantile) as f64 / scale;
    let latency = Latency {
        iterations,
        t_min_us: samples.min() as f64 / scale,
        t_max_us: samples.max() as f64 / scale,
        t_typical_us: at(0.5),
        t_avg_us: samples.mean() / scale,
        t_stdev_us: samples.stdev() / scale,
        p99_us: at(0.99),
        p999_us: at(0.999),
        transactions_per_second: iterations as f64 / seconds,
    };
    let buckets = samples
        .iter_recorded()
        .map(|bucket| (bucket.value_iterated_to() as f64 / scale, bucket.count_at_value()));
    Ok((latency, buckets.collect()))
}

struct Peak {
    since: Instant,
    count: u64,
    rate: f64,
}

impl Observer for Peak {
    fn on_finish(&mut self, count: u64, now: Instant) {
        self.count += count;
        if now - self.since >= PEAK_INTERVAL {
            let rate = self.count as f64 / (now - self.since).as_secs_f64();
            *self = Peak { since: now, count: 0, rate: self.rate.max(rate) };
        }
    }
}

/// The clock runs until the other end has the last byte, not merely until it has left.
pub fn flow(session: &mut Session, plan: &Plan, size: usize) -> Result<Flow> {
    let start = Instant::now();
    let mut peak = Peak { since: start, count: 0, rate: 0.0 };
    let iterations = drive(session, plan, size, &mut peak)?;
    session.flush()?;
    let seconds = start.elapsed().as_secs_f64();
    Ok(Flow { iterations, seconds, peak_messages_per_second: peak.rate.max(iterations as f64 / seconds) })
}
