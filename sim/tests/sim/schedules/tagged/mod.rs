//! The tagged endpoint under the same faults: its matching, its credit, its waiting and its closing.

mod audit;
mod rank;
mod threads;

use std::cell::RefCell;
use std::ops::Range;
use std::rc::Rc;

use libfabric_sys::*;
use seqlane::rdm::{Caller, RdmName};
use seqlane::time::{Duration, micros, millis, nanos, seconds};
use seqlane::wire::Address;
use seqlane_sim::{Faults, Violation};

use self::audit::{Audit, End, Envelope, Kind, Operation, is_failure};
use self::rank::{Order, Rank, Running, Setup};
use self::threads::Threaded;
use super::{Harm, Schedule, pick};
use crate::{KIB, PATIENCE};

/// The longest inject, and the longest message that is sent unasked.
const INJECT_SIZE: usize = 16 * KIB;
const EAGER_SIZE: usize = 64 * KIB;
/// So many peers in the address vector make the grants the least that they can be.
const CROWD: usize = 64;
/// So many of the longest eager messages are more than a receiver has room for.
const FLOOD: usize = 800;

struct Job {
    schedule: Schedule,
    ranks: Vec<Rc<Rank>>,
    audit: Rc<RefCell<Audit>>,
    is_flooded: bool,
}

impl Job {
    fn new(seed: u64) -> Job {
        let (mut schedule, audit) = (Schedule::new(seed), Rc::<RefCell<Audit>>::default());
        let Schedule { rng, world, .. } = &mut schedule;
        let (hosts, caller) = (world.hosts(), pick(rng, &[Caller::Plain, Caller::Mpi, Caller::Mpich]));
        let address = |index: usize| match index < hosts {
            true => world.address(index).clone(),
            false => Address { id: index as u64, ..world.address(0).clone() },
        };
        let count = pick(rng, &[hosts, CROWD, CROWD]);
        let names: Vec<_> = (0..count).map(|index| RdmName::of(&address(index)).unwrap()).collect();
        let start = |host| {
            let setup =
                Setup { host, caller, sleeps: rng.u8(..3) > 0, names: names.clone(), audit: audit.clone() };
            let are_exact = rng.bool();
            let (machine, engine, settings) =
                world.open_engine(host, |machine| Threaded::new(machine, are_exact));
            let rank = Rank::open(setup, machine, engine, &settings);
            world.start(host, Running::start(&rank));
            rank
        };
        let ranks = (0..hosts).map(start).collect();
        Job { schedule, ranks, audit, is_flooded: false }
    }

    fn order(&mut self, host: usize, order: Order) {
        self.ranks[host].order(order);
        self.schedule.world.wake(host);
    }

    fn envelope(&mut self, power: u32) -> Envelope {
        let schedule = &mut self.schedule;
        let (from, to) = (Some(schedule.host()), schedule.host());
        let len = if schedule.rng.u8(..5) == 0 {
            schedule.rng.usize(..1 << power)
        } else {
            schedule.below_power(power)
        };
        Envelope {
            from,
            to,
            tag: pick(&mut schedule.rng, &[None, Some(0), Some(0), Some(1), Some(2)]),
            ignore: 0,
            len,
        }
    }

    fn send(&mut self) {
        let (count, power) =
            pick(&mut self.schedule.rng, &[(1, 12), (1, 19), (1, 19), (1, 20), (4, 18), (30, 11), (30, 17)]);
        let first = self.envelope(power);
        for _ in 0..count {
            let envelope = Envelope { from: first.from, to: first.to, ..self.envelope(power) };
            let inject = if envelope.len <= INJECT_SIZE { FI_INJECT } else { 0 };
            let flags = pick(
                &mut self.schedule.rng,
                &[0, inject, inject, FI_MORE, FI_DELIVERY_COMPLETE, FI_MATCH_COMPLETE],
            );
            self.order(first.from.unwrap(), Order::Send(envelope, flags));
        }
    }

    /// The injects at its end find no credit.
    fn flood(&mut self) {
        let envelope = self.envelope(0);
        for (count, len, flags) in [(FLOOD, EAGER_SIZE, 0), (8, 8, FI_INJECT)] {
            (0..count).for_each(|_| {
                self.order(envelope.from.unwrap(), Order::Send(Envelope { len, ..envelope }, flags))
            });
        }
        self.is_flooded = true;
    }

    fn receive(&mut self) {
        let to = self.schedule.host();
        for _ in 0..pick(&mut self.schedule.rng, &[1, 1, 3, 12]) {
            let Envelope { from, tag, len, .. } = self.envelope(20);
            let rng = &mut self.schedule.rng;
            let (from, ignore) = (from.filter(|_| rng.bool()), tag.map_or(0, |_| pick(rng, &[0, 0, 1, !0])));
            let kind = if tag.is_some() && rng.u8(..4) == 0 { Kind::Probe } else { Kind::Receive };
            let len = pick(rng, &[len, 2 * EAGER_SIZE]);
            self.order(to, Order::Receive(Envelope { from, to, tag, ignore, len }, kind));
        }
    }

    fn run(&mut self) -> Result<(), Violation> {
        if self.schedule.rng.bool() {
            let faults = self.schedule.faults();
            self.schedule.world.set_faults(faults);
        }
        if self.schedule.rng.u8(..60) == 0 {
            self.flood();
        }
        for _ in 0..self.schedule.rng.usize(5..50) {
            match self.schedule.rng.u8(..21) {
                0..7 => self.send(),
                7..13 => self.receive(),
                13 => {
                    let host = self.schedule.host();
                    self.order(host, Order::Cancel { one_in: 5 })
                }
                14 => {
                    let (host, peer) = (self.schedule.host(), self.schedule.host());
                    self.order(host, Order::Reinsert(peer))
                }
                _ => self.schedule.disturb(),
            }
            let rng = &mut self.schedule.rng;
            let longest = if rng.u8(..80) == 0 {
                seconds(3)
            } else {
                pick(rng, &[Duration::ZERO, micros(20), micros(300), millis(30)])
            };
            let duration = nanos(rng.u64(..=longest.as_nanos()));
            self.run_for(duration)?;
        }
        self.schedule.heal();
        self.wind_up()
    }

    fn wind_up(&mut self) -> Result<(), Violation> {
        let (hosts, ending) = (self.ranks.len(), self.schedule.rng.u8(..4));
        let is_short = self.schedule.spec.close_timeout < PATIENCE;
        // What a host owes a peer that it cannot tell from a dead one is reported as lost. So these end without loss.
        if ending < 2 && !self.schedule.is_fatal {
            self.schedule.world.set_faults(Faults::default());
        }
        let closers = match ending {
            0 => 0..hosts,
            1 => 0..1,
            _ => 0..0,
        };
        for host in closers {
            self.schedule.world.close(host);
            self.schedule.gone.push(host);
        }
        if ending == 2 && !self.is_flooded {
            let needs_no_receive = |it: &Operation| it.kind == Kind::Send { needs_match: false };
            self.await_end("waits for a receive", |audit, runs| audit.unfinished(runs, needs_no_receive))?;
        }
        self.await_end("", |_, _| None)?;
        let unreceived = |it: &&Operation| it.is_send() && it.partner.is_none();
        let envelopes: Vec<_> =
            self.audit.borrow().operations.iter().filter(unreceived).map(|it| it.envelope).collect();
        envelopes
            .into_iter()
            .for_each(|envelope| self.order(envelope.to, Order::Receive(envelope, Kind::Receive)));
        let began = self.schedule.world.now();
        self.await_closes()?;
        // Giving up on a peer takes a third of that.
        let is_prompt = self.schedule.is_fatal || self.schedule.world.now() < began + PATIENCE * 3 / 4;
        self.audit.borrow_mut().require(is_prompt, || "a close has waited for its timeout".into());
        self.await_end("never ends", |audit, runs| audit.unfinished(runs, Operation::is_send))?;
        self.await_end("is lost in silence", |audit, runs| audit.undelivered(runs))?;
        (0..hosts).for_each(|host| self.order(host, Order::Cancel { one_in: 1 }));
        self.await_end("never ends", |audit, runs| audit.unfinished(runs, |_| true))?;

        let (Schedule { harm, gone, is_fatal, .. }, audit) = (&self.schedule, &mut *self.audit.borrow_mut());
        let ends = audit.ends;
        let has_gone = |host| gone.contains(&host) || ends[host].is_some();
        for host in 0..hosts {
            let has_lost =
                audit.warned.contains(&host) || matches!(ends[host], Some(End::Aborted | End::CloseFailed));
            // A peer that closes says so only to those of whom it has heard.
            let is_unheard = |it: &Operation| {
                it.is_send() && it.host() == host && it.partner.is_none() && has_gone(it.envelope.to)
            };
            let is_alone = (0..hosts).all(|other| other == host || !has_gone(other));
            let may_lose = *harm == Harm::Any
                || (*is_fatal && !is_alone)
                || (is_short && !gone.is_empty())
                || audit.operations.iter().any(is_unheard);
            audit.require(may_lose || !has_lost, || {
                format!("host {host} has reported a loss for no reason: {ends:?}")
            });
        }
        audit.finish(|one, other| *harm == Harm::Any || has_gone(one) || has_gone(other));
        audit.violation.clone().map(Violation).map_or(Ok(()), Err)
    }

    fn run_for(&mut self, duration: Duration) -> Result<(), Violation> {
        self.schedule.world.run_for(duration);
        self.schedule.world.verdict_so_far()?;
        self.audit.borrow().violation.clone().map(Violation).map_or(Ok(()), Err)
    }

    /// Runs until every order has been obeyed, and `problem` has gone.
    fn outlast(&mut self, problem: impl Fn(&Job) -> Option<String>) -> Result<(), Violation> {
        let mut waited = Duration::ZERO;
        loop {
            let is_busy = |host: &usize| self.ranks[*host].has_orders();
            let busy = (0..self.ranks.len())
                .find(is_busy)
                .map(|host| format!("a call of host {host} never returns"));
            match busy.or_else(|| problem(self)) {
                None => return Ok(()),
                Some(problem) if waited > 3 * PATIENCE => return Err(Violation(problem)),
                Some(_) => {
                    let step = millis(1).max(waited / 4);
                    self.run_for(step)?;
                    waited += step;
                }
            }
        }
    }

    fn runs(&self, host: usize) -> bool {
        self.schedule.world.exit_status(host).is_none()
    }

    fn await_closes(&mut self) -> Result<(), Violation> {
        self.outlast(|job| {
            job.schedule
                .gone
                .iter()
                .find(|&&host| job.runs(host))
                .map(|host| format!("host {host} never closes"))
        })
    }

    /// `find` names an operation that is still awaited.
    fn await_end(
        &mut self,
        otherwise: &str,
        find: impl Fn(&Audit, &dyn Fn(usize) -> bool) -> Option<usize>,
    ) -> Result<(), Violation> {
        self.outlast(|job| {
            let audit = job.audit.borrow();
            find(&audit, &|host| job.runs(host))
                .map(|serial| format!("{} {otherwise}", audit.describe(serial)))
        })
    }
}

#[derive(Debug, Default)]
struct Totals {
    drops: u64,
    deliveries: usize,
    large: usize,
    failures: usize,
    refused_injects: usize,
    sleeps: usize,
    closes: usize,
    aborts: usize,
}

fn run_seeds(seeds: Range<u64>) -> Totals {
    let (mut totals, mut broken) = (Totals::default(), Vec::new());
    for seed in seeds.clone() {
        let run = std::panic::catch_unwind(|| {
            let mut job = Job::new(seed);
            let (harm, links) = (job.schedule.harm, job.schedule.spec.links);
            job.run().map(|()| job).map_err(|violation| format!("{violation}, with {harm:?} and {links:?}"))
        });
        let job = match run.unwrap_or_else(|_| Err("a panic".into())) {
            Ok(job) => job,
            Err(violation) => {
                broken.push(format!("seed {seed}: {violation}"));
                continue;
            }
        };
        let audit = job.audit.borrow();
        let delivered = || audit.operations.iter().filter(|it| it.is_send() && it.partner.is_some());
        totals.drops += job.schedule.world.drops();
        totals.deliveries += delivered().count();
        totals.large += delivered().filter(|it| it.envelope.len > EAGER_SIZE).count();
        totals.failures += audit.operations.iter().filter(|it| is_failure(it.outcome)).count();
        totals.refused_injects += audit.refusals;
        totals.sleeps += audit.sleeps;
        totals.closes += audit.ends.iter().filter(|end| matches!(end, Some(End::Closed { .. }))).count();
        totals.aborts += audit.ends.iter().filter(|&&end| end == Some(End::Aborted)).count();
    }
    println!("seeds {seeds:?}: {totals:?}");
    let first = broken[..broken.len().min(40)].join("\n");
    assert!(broken.is_empty(), "{} schedules broke a promise:\n{first}", broken.len());
    totals
}

#[test]
fn tagged_schedules_keep_their_promises() {
    let totals = run_seeds(0..600);
    assert!(totals.deliveries > 20_000 && totals.large > 1500 && totals.drops > 10_000, "{totals:?}");
    assert!(totals.failures > 500 && totals.refused_injects > 100 && totals.sleeps > 50_000, "{totals:?}");
    assert!(totals.closes > 200 && totals.aborts > 20, "{totals:?}");
}

#[test]
#[ignore = "takes minutes; SEEDS=FIRST..END picks the schedules"]
fn many_tagged_schedules_keep_their_promises() {
    run_seeds(super::chosen_seeds());
}
