//! Traffic patterns, and the run of one on a net under a script.

use std::collections::BTreeSet;

use seqlane::time::{Duration, NEVER, millis, seconds};

use crate::ledger::{Delivery, Violation};
use crate::machine::HostSpec;
use crate::net::Net;
use crate::report::Report;
use crate::script::Script;
use crate::world::{Mode, World};

const MOST_FLOWS: usize = 1 << 18;
const MOST_MESSAGES: usize = 1 << 24;
/// Receivers really assemble their messages, so this much memory may be needed.
const MOST_BYTES_AT_ONCE: usize = 4 << 30;
const MOST_BYTES: usize = 256 << 30;
const LOOK_INTERVAL: Duration = millis(100);
const LONGEST_RUN: Duration = seconds(2 * 3600);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pattern {
    /// The first host sends to the last.
    Pair,
    /// Every other host sends to the first.
    Incast,
    AllToAll,
    /// The hosts form a three-dimensional torus, and each sends to its six neighbours.
    Halo,
}

#[derive(Clone, Copy, Debug)]
pub struct Traffic {
    pub pattern: Pattern,
    /// How many of the net's hosts take part, from the first. `None` is all.
    pub hosts: Option<usize>,
    /// The bytes in each message.
    pub size: usize,
    /// How many messages each sender has for each of its receivers.
    pub rounds: usize,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum TrafficError {
    #[error("a pattern needs from 2 hosts to as many as the net has ({available}), not {wanted}")]
    Hosts { wanted: usize, available: usize },
    #[error("there must be at least one round")]
    NoRounds,
    #[error("the run is too large: it may have at most {0}; use fewer hosts, a smaller size or fewer rounds")]
    TooLarge(&'static str),
    #[error("seqlane broke its delivery promise, which is a bug: {0}")]
    Broken(#[from] Violation),
}

impl Pattern {
    fn receivers(self, host: usize, hosts: usize) -> Vec<usize> {
        match self {
            Pattern::Pair if host == 0 => vec![hosts - 1],
            Pattern::Incast if host > 0 => vec![0],
            Pattern::Pair | Pattern::Incast => Vec::new(),
            // Each starts with another, as MPI does.
            Pattern::AllToAll => (1..hosts).map(|step| (host + step) % hosts).collect(),
            Pattern::Halo => torus_neighbours(host, hosts),
        }
    }
}

/// In the torus that is nearest to a cube. Where a side is short, neighbours coincide and count once.
fn torus_neighbours(host: usize, hosts: usize) -> Vec<usize> {
    let (mut neighbours, mut stride) = (BTreeSet::new(), 1);
    for dimensions in [3, 2, 1] {
        let left = hosts / stride;
        let side = (1..=left)
            .find(|&side| left.is_multiple_of(side) && side.pow(dimensions) >= left)
            .unwrap_or(left);
        let place = host / stride % side;
        neighbours.extend([1, side - 1].map(|step| host - place * stride + (place + step) % side * stride));
        stride *= side;
    }
    neighbours.into_iter().filter(|&neighbour| neighbour != host).collect()
}

impl Traffic {
    /// Each host's receivers.
    fn plan(&self, available: usize) -> Result<Vec<Vec<usize>>, TrafficError> {
        let hosts = self.hosts.unwrap_or(available);
        if !(2..=available).contains(&hosts) {
            return Err(TrafficError::Hosts { wanted: hosts, available });
        } else if self.rounds == 0 {
            return Err(TrafficError::NoRounds);
        }
        let (mut plan, mut flows) = (Vec::new(), 0);
        for host in 0..hosts {
            plan.push(self.pattern.receivers(host, hosts));
            flows += plan[host].len();
            let messages = flows.saturating_mul(self.rounds);
            let limits = [
                (flows, MOST_FLOWS, "262,144 pairs of sender and receiver"),
                (messages, MOST_MESSAGES, "16,777,216 messages"),
                (flows.saturating_mul(self.size), MOST_BYTES_AT_ONCE, "4 GiB in one round"),
                (messages.saturating_mul(self.size), MOST_BYTES, "256 GiB in all"),
            ];
            if let Some((.., limit)) = limits.into_iter().find(|(amount, most, _)| amount > most) {
                return Err(TrafficError::TooLarge(limit));
            }
        }
        Ok(plan)
    }
}

/// One host's part in the pattern.
struct Sender {
    receivers: Vec<usize>,
    rounds_begun: usize,
    /// Messages of its present round that have not been delivered.
    awaited: usize,
}

impl Sender {
    fn begin_round(&mut self, host: usize, traffic: &Traffic, world: &mut World) {
        if self.rounds_begun < traffic.rounds {
            (self.rounds_begun, self.awaited) = (self.rounds_begun + 1, self.receivers.len());
            // A send is refused only after a failure, which the report lists.
            self.receivers.iter().for_each(|&to| _ = world.send(host, to, traffic.size, Mode::Lent));
        }
    }
}

/// Runs `traffic` to its end. A host begins a round once all that it sent in the last has been
/// delivered. `progress` is told how many messages have been, and of how many.
pub fn simulate(
    net: &Net,
    script: &Script,
    traffic: &Traffic,
    spec: HostSpec,
    seed: u64,
    mut progress: impl FnMut(usize, usize),
) -> Result<Report, TrafficError> {
    let plan = traffic.plan(net.hosts())?;
    let total = plan.iter().map(Vec::len).sum::<usize>() * traffic.rounds;
    let busiest = busiest_host(&plan);
    let mut senders: Vec<_> =
        plan.into_iter().map(|receivers| Sender { receivers, rounds_begun: 0, awaited: 0 }).collect();

    let mut world = World::new(net, spec, seed);
    let (start, mut faults, mut seen) = (world.now(), script.faults.iter().peekable(), 0);
    while let Some((_, fault)) = faults.next_if(|(at, _)| *at == Duration::ZERO) {
        fault.apply(&mut world);
    }
    senders.iter_mut().enumerate().for_each(|(host, sender)| sender.begin_round(host, traffic, &mut world));
    // Keep-alives never end, so the run looks up now and then to see whether all else has.
    while world.now() < start + LONGEST_RUN && ((seen < total && faults.peek().is_some()) || !world.is_idle())
    {
        let until = faults.peek().map_or(NEVER, |(at, _)| start + *at).min(world.now() + LOOK_INTERVAL);
        while world.step(until) {
            while let Some(&Delivery { from, .. }) = world.deliveries().get(seen) {
                (seen, senders[from].awaited) = (seen + 1, senders[from].awaited - 1);
                if senders[from].awaited == 0 {
                    senders[from].begin_round(from, traffic, &mut world);
                }
                progress(seen, total);
            }
        }
        world.verdict_so_far()?;
        world.run_for(until - world.now());
        while let Some((_, fault)) = faults.next_if(|(at, _)| start + *at <= until) {
            fault.apply(&mut world);
        }
    }
    // Without a peer timeout, hosts wait for a dead cable for ever, and rightly.
    if spec.peer_timeout.is_some_and(|timeout| timeout < LONGEST_RUN / 2) || seen == total {
        world.settle(LONGEST_RUN)?;
    }
    world.verdict_so_far()?;
    // Those that come after the traffic only show in the ports' counters.
    faults.for_each(|(_, fault)| fault.apply(&mut world));
    Ok(Report::new(net, &world, seed, start, total, busiest))
}

/// The host with the most peers, and their number.
fn busiest_host(plan: &[Vec<usize>]) -> (usize, usize) {
    let mut peers = vec![BTreeSet::new(); plan.len()];
    for (from, receivers) in plan.iter().enumerate() {
        for &to in receivers {
            peers[from].insert(to);
            peers[to].insert(from);
        }
    }
    peers.iter().map(BTreeSet::len).enumerate().max_by_key(|&(_, count)| count).unwrap_or_default()
}
