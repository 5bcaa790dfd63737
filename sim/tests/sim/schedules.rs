//! Random applications on random networks, under random faults, judged by the ledger.

mod tagged;

use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;

use fastrand::Rng;
use seqlane::link::LinkKinds;
use seqlane::protocol::{Access, Failure, PathPolicy};
use seqlane::seal::USES_OF_A_KEY;
use seqlane::time::{Duration, micros, millis, nanos, seconds};
use seqlane::wire::Update;
use seqlane_sim::Coalescing::{Off, Throttle, Timer};
use seqlane_sim::Firewall::{Drops, Passes, Refuses};
use seqlane_sim::{Cable, Ending, Faults, HostSpec, Mode, Net, Operation, PortId, Sealing, Violation, World};

use crate::{KIB, MIB, PATIENCE};

const REGION: usize = 48 * KIB;

/// What the faults may do, and so which failures are in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Harm {
    /// All of them pass in time, so no failure is.
    Passing,
    /// They may last, but spare one link. So only a peer that has gone may be given up.
    SparesUdp,
    SparesTcp,
    Any,
}

struct Schedule {
    rng: Rng,
    world: World,
    rails: usize,
    /// The ends of the cables between the switches, if the net is a bond.
    legs: Vec<PortId>,
    spec: HostSpec,
    harm: Harm,
    /// Hosts may close or die, and faults may last.
    is_fatal: bool,
    marks_every_packet: bool,
    regions: Vec<u64>,
    /// How many more waits may be long enough for TCP's timers.
    long_waits: u8,
    /// The hosts that have been killed, or told to close.
    gone: Vec<usize>,
    has_refused: bool,
    judged_endings: usize,
}

impl Schedule {
    fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let cable = Cable {
            delay: pick(&mut rng, &[1, 1, 5, 100]) * micros(1),
            queue_bytes: pick(&mut rng, &[16, 128, 512]) << 10,
            ecn_bytes: rng.bool().then_some(12 << 10),
            mtu: pick(&mut rng, &[1500, 1500, 9000]),
            ..Cable::gigabits(pick(&mut rng, &[1, 10, 100]))
        };
        let policies = [PathPolicy::Source, PathPolicy::Destination, PathPolicy::First];
        let links = pick(&mut rng, &[LinkKinds::UDP, LinkKinds::TCP, LinkKinds::BOTH, LinkKinds::BOTH]);
        // Few schedules would spread over ports by chance.
        let must_spread = seed % 10 == 9;
        let links = if must_spread { LinkKinds::UDP } else { links };
        let harm = match rng.u8(..6) {
            0 if links == LinkKinds::BOTH => Harm::SparesUdp,
            1 | 2 if links.tcp => Harm::SparesTcp,
            _ => pick(&mut rng, &[Harm::Passing, Harm::Any]),
        };
        let (rails, checksum, is_fatal) = (rng.u8(1..=3), rng.bool(), harm != Harm::Passing);
        let (rails, is_starved) = (if must_spread { 1 } else { rails }, rng.u8(..4) == 0 && !must_spread);
        let sealing = (seed % 7 == 3)
            .then(|| Sealing { secret: 1, uses_of_a_key: pick(&mut rng, &[5, 300, USES_OF_A_KEY]) });
        let checksum = checksum && sealing.is_none();
        let spec = HostSpec {
            links,
            sealing,
            peer_timeout: Some(if is_fatal { seconds(1) } else { seconds(20) }),
            keeps_silent_peers: rng.u8(..4) == 0,
            detect_exits: rng.bool(),
            tcp_buffer: pick(&mut rng, &[3 * KIB, 64 * KIB, MIB, MIB]),
            cuts_reads: rng.bool(),
            path_policy: if rng.bool() || must_spread {
                PathPolicy::Adaptive
            } else {
                pick(&mut rng, &policies)
            },
            checksum,
            socket_buffer: pick(&mut rng, &[32 * KIB, 416 * KIB, 4 * MIB]),
            receive_cost: pick(&mut rng, &[Duration::ZERO, nanos(300), micros(5)]),
            hosts_per_core: if is_starved { 4 } else { 1 },
            wake_time: if is_starved { millis(1) } else { micros(1) },
            close_timeout: pick(&mut rng, &[Duration::ZERO, millis(1), millis(100), PATIENCE, PATIENCE]),
            has_doorbell: rng.bool(),
            source_ports: pick(&mut rng, &[1, 2, 32, 32, 32, 64]).max(if must_spread { 32 } else { 1 }),
            ..HostSpec::default()
        };
        let (hosts, leg_count) = (rng.u8(2..=4), if rails == 1 { pick(&mut rng, &[0, 2, 4]) } else { 0 });
        let leg_count = if must_spread { 4 } else { leg_count };
        let leg = |_| Cable {
            bits_per_second: cable.bits_per_second / pick(&mut rng, &[4, 4, 40]),
            is_fair: rng.u8(..4) == 0,
            ..cable
        };
        let legs: Vec<_> = (0..leg_count).map(leg).collect();
        let net =
            if legs.is_empty() { Net::star(hosts, rails, cable) } else { Net::bond(hosts / 2, cable, &legs) };
        // One host may be set up otherwise than the rest.
        let odd_links = match harm {
            _ if links != LinkKinds::BOTH || rng.u8(..4) > 0 => links,
            Harm::SparesUdp => LinkKinds::UDP,
            Harm::SparesTcp => LinkKinds::TCP,
            Harm::Passing | Harm::Any => pick(&mut rng, &[LinkKinds::UDP, LinkKinds::TCP]),
        };
        let odd = HostSpec { links: odd_links, checksum: checksum || rng.u8(..4) == 0, ..spec };
        let world = World::with_hosts(&net, |host| if host == 0 { odd } else { spec }, seed);
        let ends = |port| [0, 1].map(|side| PortId { node: world.hosts() + side, port });
        let legs = (1..=leg_count).flat_map(ends).collect();
        let (long_waits, (regions, gone, has_refused, judged_endings)) = (2, Default::default());
        let rails = rails.into();
        Schedule {
            rng,
            world,
            rails,
            legs,
            spec,
            harm,
            is_fatal,
            marks_every_packet: seed % 8 == 7,
            regions,
            long_waits,
            gone,
            has_refused,
            judged_endings,
        }
    }

    fn run(&mut self) -> Result<(), Violation> {
        // The faults should meet paths that have spread.
        if !self.legs.is_empty() && self.rng.u8(..4) > 0 {
            (0..4).for_each(|_| self.world.send(0, 1, 300 * KIB, Mode::Lent).unwrap());
            self.world.run_until_delivered(2, PATIENCE);
        }
        if self.rng.bool() {
            let faults = self.faults();
            self.world.set_faults(faults);
        }
        for _ in 0..self.rng.usize(5..80) {
            match self.rng.u8(..11) {
                0..5 => self.send(),
                5..7 => self.one_sided(),
                7 => self.rendezvous(),
                _ => self.disturb(),
            }
            let mut longest = pick(&mut self.rng, &[Duration::ZERO, micros(20), micros(300), millis(30)]);
            if self.spec.links.tcp && self.long_waits > 0 && self.rng.u8(..40) == 0 {
                (longest, self.long_waits) =
                    (pick(&mut self.rng, &[seconds(1), seconds(6)]), self.long_waits - 1);
            }
            let duration = nanos(self.rng.u64(..=longest.as_nanos()));
            self.run_for(duration)?;
        }
        let is_healed = !self.is_fatal || self.rng.bool();
        if is_healed {
            self.heal();
        }
        let all_close = self.is_fatal && self.rng.bool();
        if all_close {
            self.gone.extend(0..self.world.hosts());
            self.gone.iter().for_each(|&host| self.world.close(host));
        }
        self.run_for(seconds(2))?;
        let is_at_rest = self.world.come_to_rest(5 * PATIENCE);
        // A peer whose host still takes TCP is waited for, even if nothing larger than a ping reaches it.
        if is_at_rest || is_healed || self.harm != Harm::Any || !self.spec.links.tcp {
            self.world.audit()?;
        }
        if !is_at_rest {
            // Under faults that last, some keep-alive may always be in doubt.
            assert!(!is_healed, "the hosts are still busy");
            self.heal();
            self.world.settle(5 * PATIENCE)?;
        }
        self.judge_endings()
    }

    fn run_for(&mut self, duration: Duration) -> Result<(), Violation> {
        let until = self.world.now() + duration;
        while self.world.step(until) {
            self.judge_endings()?;
        }
        self.world.run_for(until - self.world.now());
        self.world.verdict_so_far()
    }

    fn judge_endings(&mut self) -> Result<(), Violation> {
        let endings = self.world.endings();
        let new = &endings[std::mem::replace(&mut self.judged_endings, endings.len())..];
        match new.iter().find(|ending| !self.is_justified(ending)) {
            Some(Ending { report, at, .. }) => {
                let (harm, links) = (self.harm, self.spec.links);
                Err(Violation(format!(
                    "a live peer was given up at {at:?}, with {harm:?} and {links:?}: {report}"
                )))
            }
            None => Ok(()),
        }
    }

    fn is_justified(&self, &Ending { host, peer, at, .. }: &Ending) -> bool {
        let has_gone = self.gone.contains(&peer) || self.gone.contains(&host);
        // A firewall that begins to refuse, while datagrams bring no answer either, looks just like an exit.
        let seems_gone = self.has_refused && self.spec.detect_exits;
        let is_mutual = self.world.endings().iter().any(|it| (it.host, it.peer) == (peer, host));
        let was_silent = at >= self.world.tcp_answered_at(host, peer) + seconds(1) / 2;
        // Under tampering that lasts, a kernel takes records that nobody can open.
        let is_tampered_with = self.spec.sealing.is_some();
        has_gone || (self.harm == Harm::Any && (was_silent || is_mutual || seems_gone || is_tampered_with))
    }

    /// Leaves a network that is lossy but works.
    fn heal(&mut self) {
        // A loss can stall TCP for longer than the short timeout.
        let loss = if self.harm == Harm::SparesTcp { 0.0 } else { pick(&mut self.rng, &[0.0, 0.05]) };
        self.world.set_faults(Faults::loss(loss));
        for &end in &self.legs {
            *self.world.faults(end) = Faults::default();
            self.world.set_cable(end, true);
        }
        for host in 0..self.world.hosts() {
            self.world.stall_connections(host, Duration::ZERO);
            self.world.limit_descriptors(host, 1024);
            (0..self.rails).for_each(|rail| self.world.set_cable(self.world.port(host, rail), true));
        }
    }

    fn host(&mut self) -> usize {
        self.rng.usize(..self.world.hosts())
    }

    fn port(&mut self) -> PortId {
        if !self.legs.is_empty() && self.rng.u8(..4) > 0 {
            return pick(&mut self.rng, &self.legs);
        }
        let (host, rail) = (self.host(), self.rng.usize(..self.rails));
        self.world.port(host, rail)
    }

    /// Spread evenly over the powers of two.
    fn below_power(&mut self, power: u32) -> usize {
        let power = self.rng.u32(..=power);
        self.rng.usize(..1 << power)
    }

    fn accept(&self, result: Result<(), Failure>) {
        assert!(result.is_ok() || self.is_fatal, "a call was refused: {result:?}");
    }

    fn send(&mut self) {
        let (from, to) = (self.host(), self.host());
        let (count, power) = match self.rng.u8(..200) {
            0 => (6, 21),
            1..20 => (30, 11),
            _ => (1, 19),
        };
        for _ in 0..count {
            let (len, mode) =
                (self.below_power(power), pick(&mut self.rng, &[Mode::Copied, Mode::Lent, Mode::Queued]));
            let result = self.world.send(from, to, len, mode);
            self.accept(result);
        }
    }

    fn one_sided(&mut self) {
        if self.regions.is_empty() || self.rng.u8(..8) == 0 {
            let access = if self.rng.u8(..3) > 0 { Access::ALL } else { Access(self.rng.u32(..8)) };
            let (origin, target) = (self.host(), self.host());
            self.regions.push(self.world.register(origin, target, REGION, access));
        }
        let key = pick(&mut self.rng, &self.regions);
        for _ in 0..self.rng.usize(1..4) {
            let offset = if self.rng.u8(..30) == 0 { u64::MAX - 3 } else { self.below_power(16) as u64 };
            let (len, word) =
                (self.below_power(16), if self.rng.u8(..8) == 0 { offset } else { offset & 24 });
            let operation = match self.rng.u8(..4) {
                0 => Operation::Put { offset, len },
                1 => Operation::Get { offset, len },
                2 => Operation::Update { offset: word, update: Update::fetch_add(self.rng.u64(..)) },
                _ => {
                    let compare = self.world.results().last().and_then(|last| last.ok()).unwrap_or(0);
                    Operation::Update { offset: word, update: Update::compare_swap(compare, 7) }
                }
            };
            let result = self.world.operate(key, operation);
            self.accept(result);
        }
    }

    /// An offer that may be read ahead, in part or whole, and is then got or retracted.
    fn rendezvous(&mut self) {
        let (origin, target, len) = (self.host(), self.host(), self.below_power(20));
        let Ok(key) = self.world.offer(origin, target, len) else { return assert!(self.is_fatal) };
        if self.rng.u8(..8) == 0 {
            self.regions.push(key);
        }
        let duration = nanos(self.below_power(25) as u64);
        self.world.compute(origin, duration);
        self.world.run_for(nanos(self.rng.u64(..=duration.as_nanos())));
        if self.rng.u8(..4) > 0 {
            let len = if self.rng.bool() { len } else { self.rng.usize(..=len) };
            let result = self.world.operate(key, Operation::Get { offset: 0, len });
            self.accept(result);
        }
        if self.rng.u8(..4) == 0 {
            self.world.deregister(key);
        }
    }

    fn faults(&mut self) -> Faults {
        let rng = &mut self.rng;
        let may_refuse = self.is_fatal || !self.spec.detect_exits;
        let faults = Faults {
            loss: pick(rng, &[0.0, 0.01, 0.1, 0.3, 0.6, 1.0]),
            duplication: pick(rng, &[0.0, 0.0, 0.02, 0.5]),
            reordering: pick(rng, &[0.0, 0.0, 0.02, 0.5]),
            longest_hold: pick(rng, &[micros(20), millis(1), millis(100)]),
            corruption: if self.spec.checksum { pick(rng, &[0.0, 0.1]) } else { 0.0 },
            tampering: if self.spec.sealing.is_some() { pick(rng, &[0.002, 0.02, 0.3]) } else { 0.0 },
            black_hole_above: pick(rng, &[None, None, None, None, Some(300), Some(1000), Some(1472)]),
            drops_further_ports: rng.u8(..8) == 0,
            drops_ect: rng.u8(..8) == 0,
            marks_ect: self.marks_every_packet,
            longest_run: pick(rng, &[None, None, None, None, None, Some(1600), Some(9000)]),
            jitter: pick(rng, &[Duration::ZERO, Duration::ZERO, Duration::ZERO, micros(100)]),
            coalescing: pick(rng, &[Off, Off, Off, Timer(micros(256)), Throttle(micros(50))]),
            drops_udp: self.spec.links.tcp && rng.u8(..5) == 0,
            tcp: pick(
                rng,
                &[Passes, Passes, Passes, Passes, Drops, if may_refuse { Refuses } else { Drops }],
            ),
        };
        self.has_refused |= faults.tcp == Refuses;
        let Faults { drops_further_ports, drops_ect, longest_run, .. } = faults;
        match self.harm {
            Harm::SparesUdp => Faults { tcp: pick(rng, &[Passes, Drops, Refuses]), ..Faults::default() },
            Harm::SparesTcp => Faults {
                drops_udp: rng.bool(),
                drops_further_ports,
                drops_ect,
                longest_run,
                ..Faults::default()
            },
            Harm::Passing | Harm::Any => faults,
        }
    }

    fn disturb(&mut self) {
        let (host, other, port) = (self.host(), self.host(), self.port());
        let duration = nanos(self.below_power(28) as u64);
        if self.spec.links.tcp && self.rng.u8(..4) == 0 {
            return self.disturb_connections(host, duration);
        }
        match self.rng.u8(..if self.is_fatal { 22 } else { 20 }) {
            5..9 if matches!(self.harm, Harm::SparesUdp | Harm::SparesTcp) => {}
            // Only TCP can show that a stopped process is there.
            12 if self.harm == Harm::SparesTcp => {
                self.world.pause(host, nanos(self.rng.u64(..seconds(5).as_nanos())))
            }
            0..5 => {
                let faults = self.faults();
                *self.world.faults(port) = faults
            }
            5..8 => self.world.set_cable(port, false),
            8 => self.world.jam(port, duration),
            9..11 => self.world.set_cable(port, true),
            11 => self.heal(),
            12..14 => self.world.pause(host, duration),
            14..16 => self.world.compute(host, duration),
            16 => _ = self.world.remove_peer(host, other),
            17 => _ = self.world.check_on(host, other),
            18..20 if self.regions.is_empty() => {}
            18..20 => self.world.deregister(pick(&mut self.rng, &self.regions)),
            ending => {
                self.gone.push(host);
                match ending {
                    20 => self.world.close(host),
                    _ if self.rng.bool() => self.world.kill(host),
                    _ => self.world.crash(host),
                }
            }
        }
    }

    fn disturb_connections(&mut self, host: usize, duration: Duration) {
        let spares_tcp = self.harm == Harm::SparesTcp;
        match self.rng.u8(..4) {
            0 | 1 if !spares_tcp => {
                self.world.stall_connections(host, pick(&mut self.rng, &[duration, PATIENCE]))
            }
            2 => self.world.reset_connections(host),
            // 16 leaves room for no connection, and 18 for one, and for a second that is just being accepted.
            _ if spares_tcp => self.world.limit_descriptors(host, pick(&mut self.rng, &[18, 20, 1024])),
            _ => self.world.limit_descriptors(host, pick(&mut self.rng, &[16, 17, 18, 20, 1024])),
        }
    }
}

fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

#[derive(Debug, Default)]
struct Totals {
    packets: u64,
    drops: u64,
    deliveries: usize,
    operations: usize,
    refusals: usize,
    failures_reported: usize,
    path_failures: u64,
    ports_added: u64,
    ports_dropped: u64,
    tcp_bytes: u64,
    connections: u64,
    stalls: u64,
    forgeries: u64,
    replays: u64,
    keys: usize,
}

fn run_seeds(seeds: Range<u64>) -> Totals {
    let (mut totals, mut broken) = (Totals::default(), Vec::new());
    for seed in seeds.clone() {
        let run = std::panic::catch_unwind(|| {
            let mut schedule = Schedule::new(seed);
            schedule.run().map(|()| schedule.world)
        });
        let world = match run.unwrap_or_else(|_| Err(Violation("a panic".into()))) {
            Ok(world) => world,
            Err(violation) => {
                broken.push(format!("seed {seed}: {violation}"));
                continue;
            }
        };
        let is_host = |port: &PortId| port.node < world.hosts();
        totals.packets +=
            world.ports().filter(|(port, _)| is_host(port)).map(|(_, of)| of.packets_sent).sum::<u64>();
        totals.drops += world.drops();
        totals.deliveries += world.deliveries().len();
        totals.operations += world.results().len();
        totals.refusals +=
            world.results().iter().filter(|result| matches!(result, Err(Failure::Refused(_)))).count();
        totals.failures_reported += world.endings().len();
        let counters = world.total_counters();
        totals.path_failures += counters.path_failures;
        totals.ports_added += counters.ports_added;
        totals.ports_dropped += counters.ports_dropped;
        totals.tcp_bytes += counters.tcp_bytes_received;
        totals.connections += counters.tcp_connections;
        totals.stalls += counters.tcp_stalls;
        totals.forgeries += counters.dropped_unauthentic;
        totals.replays += counters.dropped_replayed;
        totals.keys += world.keys_used(0);
    }
    println!("seeds {seeds:?}: {totals:?}");
    assert!(
        broken.is_empty(),
        "{} schedules broke the promise:\n{}",
        broken.len(),
        broken[..broken.len().min(40)].join("\n")
    );
    totals
}

#[test]
fn fault_schedules_keep_the_promise() {
    let totals = run_seeds(0..1500);
    assert!(totals.deliveries > 10_000 && totals.drops > 10_000, "{totals:?}");
    assert!(totals.operations > 2 * totals.refusals && totals.refusals > 1000, "{totals:?}");
    assert!(totals.failures_reported > 100 && totals.path_failures > 100, "{totals:?}");
    assert!(totals.ports_added > 100 && totals.ports_dropped > 100, "{totals:?}");
    assert!(totals.tcp_bytes > 100 << 20 && totals.connections > 1000 && totals.stalls > 50, "{totals:?}");
    assert!(totals.forgeries > 1000 && totals.replays > 1000 && totals.keys > 1000, "{totals:?}");
}

#[test]
fn a_send_whose_write_finds_the_peer_closed_fails() {
    assert!(run_seeds(50_450..50_451).tcp_bytes > 0);
}

#[test]
fn peers_that_take_turns_at_one_descriptor_get_on_or_are_given_up() {
    assert!([27_032, 122_615, 123_221].into_iter().all(|seed| run_seeds(seed..seed + 1).connections > 0));
}

#[test]
fn a_resend_does_not_wait_behind_a_dead_connection() {
    assert!(run_seeds(104_325..104_326).stalls > 0);
}

#[test]
#[ignore = "takes minutes; SEEDS=FIRST..END picks the schedules"]
fn many_fault_schedules_keep_the_promise() {
    run_seeds(chosen_seeds());
}

fn chosen_seeds() -> Range<u64> {
    let seeds = std::env::var("SEEDS").unwrap_or("0..100000".into());
    let (first, end) = seeds.split_once("..").expect("SEEDS is FIRST..END");
    first.parse().unwrap()..end.parse().unwrap()
}

#[test]
fn one_seed_replays_one_run() {
    let fingerprint = |seed| {
        let (mut schedule, mut hasher) = (Schedule::new(seed), DefaultHasher::new());
        schedule.run().unwrap();
        schedule.world.deliveries().hash(&mut hasher);
        schedule.world.ports().for_each(|(_, counters)| counters.hash(&mut hasher));
        hasher.finish()
    };
    for seed in 0..20 {
        assert_eq!(fingerprint(seed), fingerprint(seed));
        assert_ne!(fingerprint(seed), fingerprint(seed + 1));
    }
}
