//! What a run found, for people through `Display` and for programs through `Serialize`.

use std::collections::BTreeMap;
use std::fmt;

use bytesize::ByteSize;
use seqlane::time::Instant;
use serde::Serialize;

use crate::net::Net;
use crate::network::PortCounters;
use crate::world::World;

/// People see no more than this of any list.
const MOST_ROWS: usize = 24;

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Report {
    pub seed: u64,
    pub hosts: usize,
    pub switches: usize,
    pub messages: usize,
    pub delivered: usize,
    pub delivered_bytes: u64,
    /// From the first send to the last delivery.
    pub elapsed_ns: u64,
    /// Of all hosts together.
    pub goodput_gbit: f64,
    /// From a message's send to its delivery. `None` if none was delivered.
    pub latency_ns: Option<Latency>,
    pub memory: Memory,
    /// The transports' counters, summed.
    pub counters: BTreeMap<&'static str, u64>,
    /// The ports whose counters are not all 0.
    pub ports: Vec<PortReport>,
    pub warnings: Vec<String>,
    pub failures: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Latency {
    pub min: u64,
    pub p50: u64,
    pub p99: u64,
    pub p999: u64,
    pub max: u64,
}

/// The transport's heap on the host with the most peers, spare buffers included.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Memory {
    pub peers: usize,
    pub peak_bytes_per_peer: usize,
    pub idle_bytes_per_peer: usize,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct PortReport {
    pub node: String,
    pub port: u8,
    #[serde(flatten)]
    pub counters: PortCounters,
}

impl Latency {
    fn of(mut times: Vec<u64>) -> Option<Self> {
        times.sort_unstable();
        let (&min, &max) = times.first().zip(times.last())?;
        let [p50, p99, p999] =
            [500, 990, 999].map(|thousandths| times[(times.len() * thousandths).div_ceil(1000) - 1]);
        Some(Latency { min, p50, p99, p999, max })
    }
}

impl Report {
    pub(crate) fn new(
        net: &Net,
        world: &World,
        seed: u64,
        start: Instant,
        messages: usize,
        (busiest, peers): (usize, usize),
    ) -> Self {
        let counters = world.total_counters().named().collect();
        let deliveries = world.deliveries();
        let delivered_bytes = deliveries.iter().map(|message| message.len as u64).sum();
        let elapsed_ns = deliveries.iter().map(|message| (message.at - start).as_nanos()).max().unwrap_or(0);
        let used_ports = world.ports().filter(|(_, counters)| *counters != PortCounters::default());
        Report {
            seed,
            hosts: net.hosts(),
            switches: net.switches(),
            messages,
            delivered: deliveries.len(),
            delivered_bytes,
            elapsed_ns,
            goodput_gbit: 8.0 * delivered_bytes as f64 / elapsed_ns.max(1) as f64,
            latency_ns: Latency::of(
                deliveries.iter().map(|message| (message.at - message.sent_at).as_nanos()).collect(),
            ),
            memory: Memory {
                peers,
                peak_bytes_per_peer: world.peak_heap(busiest) / peers,
                idle_bytes_per_peer: world.heap(busiest) / peers,
            },
            counters,
            ports: used_ports
                .map(|(id, counters)| PortReport {
                    node: net.nodes[id.node].name.clone(),
                    port: id.port,
                    counters,
                })
                .collect(),
            warnings: (0..world.hosts()).flat_map(|host| world.warnings(host)).collect(),
            failures: world.endings().iter().map(|ending| ending.report.clone()).collect(),
        }
    }

    /// Every message arrived, and no host gave up on another.
    pub fn is_success(&self) -> bool {
        self.delivered == self.messages && self.failures.is_empty()
    }

    fn write_ports(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut ports: Vec<_> = self.ports.iter().collect();
        if ports.len() > MOST_ROWS {
            ports.sort_by_key(|PortReport { counters: of, .. }| {
                std::cmp::Reverse((of.link_downs, of.discards + of.errors, of.ecn_marks, of.bytes_sent))
            });
            writeln!(f, "\nThe {MOST_ROWS} most troubled or busiest of {} ports:", ports.len())?;
            ports.truncate(MOST_ROWS);
        }
        let names: Vec<_> = ports.iter().map(|port| format!("{}[{}]", port.node, port.port)).collect();
        let width = names.iter().map(|name| name.chars().count()).fold(4, usize::max);
        write!(f, "\n{:width$}", "port")?;
        let headings =
            ["tx packets", "tx bytes", "rx packets", "rx bytes", "discards", "errors", "marks", "downs"];
        let widths = [11, 13, 11, 13, 9, 8, 8, 6];
        headings.iter().zip(widths).try_for_each(|(heading, width)| write!(f, " {heading:>width$}"))?;
        for (name, PortReport { counters: of, .. }) in names.iter().zip(ports) {
            write!(f, "\n{name:width$}")?;
            let traffic = [of.packets_sent, of.bytes_sent, of.packets_received, of.bytes_received];
            let trouble = [of.discards, of.errors, of.ecn_marks, of.link_downs];
            traffic
                .iter()
                .chain(&trouble)
                .zip(widths)
                .try_for_each(|(count, width)| write!(f, " {count:>width$}"))?;
        }
        Ok(())
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let time = |nanos| format!("{:.1?}", std::time::Duration::from_nanos(nanos));
        let size = |bytes: usize| ByteSize(bytes as u64);
        let Report { hosts, switches, seed, delivered, messages, .. } = self;
        writeln!(f, "net        hosts {hosts}, switches {switches}, seed {seed}")?;
        writeln!(f, "delivered  {delivered} of {messages} messages in {}", time(self.elapsed_ns))?;
        writeln!(f, "goodput    {:.3} Gbit/s", self.goodput_gbit)?;
        if let Some(Latency { min, p50, p99, p999, max }) = self.latency_ns {
            let [min, p50, p99, p999, max] = [min, p50, p99, p999, max].map(time);
            writeln!(f, "latency    min {min}, median {p50}, 99% {p99}, 99.9% {p999}, max {max}")?;
        }
        let [sent, resent, probes, failovers] =
            ["segments_sent", "segments_resent", "probes_sent", "path_failures"]
                .map(|name| self.counters[name]);
        let share = 100.0 * resent as f64 / sent.max(1) as f64;
        writeln!(
            f,
            "segments   {sent} sent, {resent} resent ({share:.2}%); probes {probes}, failovers {failovers}"
        )?;
        let Memory { peers, peak_bytes_per_peer: peak, idle_bytes_per_peer: idle } = self.memory;
        writeln!(
            f,
            "memory     {} a peer at the peak, {} when idle, on a host with {peers}",
            size(peak),
            size(idle)
        )?;
        for (label, lines) in [("warning", &self.warnings), ("failure", &self.failures)] {
            lines.iter().take(MOST_ROWS).try_for_each(|line| writeln!(f, "{label}    {line}"))?;
            if lines.len() > MOST_ROWS {
                writeln!(f, "{label}    and {} more", lines.len() - MOST_ROWS)?;
            }
        }
        self.write_ports(f)
    }
}
