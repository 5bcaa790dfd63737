//! A check's tables, and its last word.

use std::collections::BTreeSet;
use std::fmt::{self, Display, Formatter};

use serde::Serialize;

use super::faults::{Fault, loss_percent, quantile};
use super::link::{Figures, Leg};
use crate::output::{Table, counted, or_dash, printable};

#[derive(Serialize)]
pub struct Report {
    pub hosts: Vec<String>,
    /// Plain TCP is then not measured.
    pub encrypted: bool,
    pub seconds: f64,
    /// One entry for each direction.
    pub links: Vec<Leg>,
    pub faults: Vec<Fault>,
    #[serde(skip)]
    pub shows_pairs: bool,
}

/// Such as "9.41 / 8.02", for seqlane and TCP.
fn medians(legs: &[&Leg], digits: usize, figure: fn(&Figures) -> Option<f64>) -> String {
    let of = |side: fn(&Leg) -> &Figures| {
        or_dash(
            quantile(legs.iter().filter_map(|leg| figure(side(leg))), 0.5).map(|it| format!("{it:.digits$}")),
        )
    };
    format!("{} / {}", of(|leg| &leg.seqlane), of(|leg| &leg.tcp))
}

/// Such as "3 of 3": the legs on which one of seqlane's links works.
fn reach(legs: &[&Leg], link: fn(&Leg) -> Option<bool>) -> String {
    let tried: Vec<_> = legs.iter().copied().filter_map(link).collect();
    let working = tried.iter().filter(|&&works| works).count();
    or_dash((!tried.is_empty()).then(|| format!("{working} of {}", tried.len())))
}

fn packet(legs: &[&Leg]) -> String {
    or_dash(quantile(legs.iter().filter_map(|leg| leg.packet_size.map(f64::from)), 0.5))
}

fn latency(legs: &[&Leg]) -> String {
    medians(legs, 1, |figures| figures.latency_us)
}

fn bandwidth(legs: &[&Leg]) -> String {
    medians(legs, 2, |figures| figures.gbit_per_second)
}

fn loss(legs: &[&Leg]) -> String {
    or_dash(loss_percent(legs.iter().copied()).map(|percent| format!("{percent:.1}%")))
}

impl Report {
    fn by_host(&self, network: &str) -> impl Display {
        let titles = [
            "host",
            "interface",
            "UDP offload",
            "by UDP",
            "by TCP",
            "packet",
            "latency µs",
            "Gbit/s out",
            "Gbit/s in",
            "lost out",
            "lost in",
        ];
        let mut table = Table::new(titles);
        for host in &self.hosts {
            let [out, back] = [true, false].map(|is_out| {
                let is_own =
                    |leg: &&Leg| leg.network == network && host == if is_out { &leg.from } else { &leg.to };
                self.links.iter().filter(is_own).collect::<Vec<_>>()
            });
            if let Some(first) = out.first() {
                let (host, interface) = (host.clone(), first.from_interface.clone());
                let (sent, got) = (bandwidth(&out), bandwidth(&back));
                table.push([
                    host,
                    interface,
                    or_dash(first.udp_offload.map(|is_on| if is_on { "yes" } else { "no" })),
                    reach(&out, |leg| leg.udp_link),
                    reach(&out, |leg| leg.tcp_link),
                    packet(&out),
                    latency(&out),
                    sent,
                    got,
                    loss(&out),
                    loss(&back),
                ]);
            }
        }
        table
    }

    fn by_pair(&self, network: &str) -> impl Display {
        let mut table =
            Table::new(["from", "to", "by UDP", "by TCP", "packet", "latency µs", "Gbit/s", "lost"]);
        for leg in self.links.iter().filter(|leg| leg.network == network) {
            let (from, to, leg) = (leg.from.clone(), leg.to.clone(), &[leg]);
            let (udp, tcp) = (reach(leg, |leg| leg.udp_link), reach(leg, |leg| leg.tcp_link));
            table.push([from, to, udp, tcp, packet(leg), latency(leg), bandwidth(leg), loss(leg)]);
        }
        table
    }
}

impl Display for Report {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let (hosts, paths) = (counted(self.hosts.len(), "host"), counted(self.links.len() / 2, "path"));
        let figures = if self.encrypted {
            "All was encrypted, so plain TCP has no figures"
        } else {
            "Figures are seqlane / plain TCP"
        };
        writeln!(f, "{hosts} and {paths} in {:.1} s. {figures}; a host's are medians.", self.seconds)?;
        for network in BTreeSet::from_iter(self.links.iter().map(|leg| &leg.network)) {
            write!(f, "\nNetwork {network}\n{}", self.by_host(network))?;
            if self.shows_pairs {
                write!(f, "\n{}", self.by_pair(network))?;
            }
        }
        writeln!(f, "\n{}", if self.faults.is_empty() { "No faults found." } else { "At fault" })?;
        self.faults.iter().try_for_each(|fault| writeln!(f, "  {}", printable(&fault.what)))
    }
}
