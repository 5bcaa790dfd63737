//! What carried a job, from its ranks' reports.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::{self, Display, Formatter};

use bytesize::ByteSize;
use serde::Serialize;

use crate::output::counted;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Carrier {
    /// On either of its links.
    Seqlane,
    /// Some ranks used seqlane, and some the MPI's own TCP.
    Both,
    Tcp,
    /// seqlane was ready, and was given nothing.
    Nothing,
    /// No rank has reported.
    #[default]
    Unknown,
}

#[derive(Default, Serialize)]
pub struct Traffic {
    pub carrier: Carrier,
    /// seqlane carried all of it, and every rank proved that it had the key.
    pub encrypted: bool,
    pub ranks: usize,
    pub hosts: usize,
    pub bytes_sent: u64,
    /// The part of `bytes_sent` that took seqlane's TCP link.
    pub tcp_bytes_sent: u64,
    pub segments_sent: u64,
    pub segments_resent: u64,
    /// Why the MPI had to use another transport.
    pub fallback: Option<String>,
    #[serde(skip)]
    pub has_met_another_key: bool,
}

#[derive(Default)]
pub struct Tally {
    /// By the size of their jobs, of which a script or a spawn makes several. Each has a label, such as "rank 3 on
    /// node7", and a number, and reports once for each of its endpoints.
    processes: BTreeMap<usize, BTreeSet<(String, String)>>,
    sums: Traffic,
    /// A caller and this command did not both have the same key, or both none.
    pub has_met_another_key: bool,
}

impl Tally {
    /// `report` is four lines: a label, the job's size and the process's number, the counters, and why a peer was refused.
    pub fn add(&mut self, report: &str) {
        let [label, size, counters, refusal] = report.lines().collect::<Vec<_>>()[..] else { return };
        let (size, process) = size.split_once(' ').unwrap_or((size, ""));
        self.processes.entry(size.parse().unwrap_or(0)).or_default().insert((label.into(), process.into()));
        for (name, value) in counters.split_whitespace().filter_map(|pair| pair.split_once('=')) {
            let sum = match name {
                "bytes_sent" => &mut self.sums.bytes_sent,
                "tcp_bytes_sent" => &mut self.sums.tcp_bytes_sent,
                "segments_sent" => &mut self.sums.segments_sent,
                "segments_resent" => &mut self.sums.segments_resent,
                _ => continue,
            };
            *sum = sum.saturating_add(value.parse().unwrap_or(0));
        }
        if !refusal.is_empty() {
            self.sums.fallback.get_or_insert_with(|| refusal.into());
        }
    }

    pub fn conclude(self, is_whole_job: bool) -> Traffic {
        let Tally { processes, mut sums, has_met_another_key } = self;
        let labels = processes.values().flatten().map(|(label, _)| label);
        let hosts: BTreeSet<_> = labels.filter_map(|label| Some(label.rsplit_once(" on ")?.1)).collect();
        let ranks = processes.values().map(BTreeSet::len).sum();
        let whole = |(&size, reported): (&usize, &BTreeSet<_>)| {
            reported.len().div_ceil(size.max(1)).saturating_mul(size.max(1))
        };
        let size = processes.iter().map(whole).fold(0, usize::saturating_add);
        if is_whole_job && ranks < size {
            sums.fallback.get_or_insert_with(|| {
                format!(
                    "only {ranks} of its {size} ranks reported. The others ran without seqlane, unless they \
                     cannot reach this host by TCP"
                )
            });
        }
        let carrier = match (sums.fallback.is_some(), sums.bytes_sent > 0) {
            (true, true) => Carrier::Both,
            (true, false) => Carrier::Tcp,
            (false, true) => Carrier::Seqlane,
            (false, false) if ranks == 0 => Carrier::Unknown,
            (false, false) => Carrier::Nothing,
        };
        Traffic { carrier, ranks, hosts: hosts.len(), has_met_another_key, ..sums }
    }
}

impl Traffic {
    pub fn resent_percent(&self) -> f64 {
        100.0 * self.segments_resent as f64 / self.segments_sent.max(1) as f64
    }

    pub fn tcp_link_percent(&self) -> f64 {
        100.0 * self.tcp_bytes_sent as f64 / self.bytes_sent.max(1) as f64
    }
}

impl Display for Traffic {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Traffic { ranks, hosts, .. } = self;
        let why = self.fallback.as_deref().unwrap_or_default();
        match self.carrier {
            Carrier::Seqlane => write!(
                f,
                "seqlane carried {} for {} on {}, {}{:.0}% of it on its TCP link, and resent {:.2}% of its segments",
                ByteSize(self.bytes_sent),
                counted(*ranks, "rank"),
                counted(*hosts, "host"),
                if self.encrypted { "all of it encrypted and " } else { "" },
                self.tcp_link_percent(),
                self.resent_percent()
            ),
            Carrier::Both => write!(f, "seqlane carried only part of the job: {why}"),
            Carrier::Tcp => write!(f, "seqlane did not carry the job: {why}"),
            Carrier::Nothing if *hosts == 1 => {
                write!(f, "seqlane carried nothing: all ranks were on one host, where they share memory")
            }
            Carrier::Nothing => write!(
                f,
                "seqlane carried nothing: the job sent no message between its {hosts} hosts, or chose another \
                 transport"
            ),
            Carrier::Unknown if self.has_met_another_key => {
                write!(f, "the ranks' reports cannot be read: they and this command do not have the same key")
            }
            Carrier::Unknown => write!(
                f,
                "no rank reported, so the job ran without seqlane; unless it did not reach MPI_Finalize, or a \
                 firewall keeps its ranks from this host, in which case --report-port names a port that is open"
            ),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn conclude(reports: &[&str], is_whole_job: bool) -> Traffic {
        let mut tally = Tally::default();
        reports.iter().for_each(|report| tally.add(report));
        tally.conclude(is_whole_job)
    }

    #[test]
    fn counters_add_up_over_ranks_and_their_endpoints() {
        let reports = [
            "rank 0 on a\n2\ntcp_bytes_sent=8 bytes_sent=10 segments_resent=1\n\n",
            "rank 1 on b\n2\nbytes_sent=5\n\n",
            "rank 1 on b\n2\nbytes_sent=1\n\n",
            "rank 2 on c\n2\nbytes_sent=",
        ];
        let Traffic { carrier, ranks, hosts, bytes_sent, tcp_bytes_sent, .. } = conclude(&reports, true);
        assert_eq!((carrier, ranks, hosts, bytes_sent, tcp_bytes_sent), (Carrier::Seqlane, 2, 2, 16, 8));
    }

    #[test]
    fn a_missing_rank_or_a_refused_peer_means_another_transport() {
        for (reports, is_whole_job, carrier) in [
            (&[][..], true, Carrier::Unknown),
            (&["rank 0 on a\n1\nbytes_sent=0\n\n"], true, Carrier::Nothing),
            (&["rank 0 on a\n2\nbytes_sent=0\n\n"], true, Carrier::Tcp),
            (&["rank 0 on a\n2\nbytes_sent=9\n\n"], true, Carrier::Both),
            (&["rank 0 on a\n1 7\nbytes_sent=9\n\n", "rank 0 on a\n1 8\n\n\n"], true, Carrier::Seqlane),
            (
                &["rank 0 on a\n2 7\nbytes_sent=9\n\n", "rank 1 on b\n2 7\n\n\n", "rank 0 on a\n2 8\n\n\n"],
                true,
                Carrier::Both,
            ),
            (&["rank 0 on a\n2\nbytes_sent=9\n\n"], false, Carrier::Seqlane),
            (&["rank 0 on a\n\nbytes_sent=9\nb is of another version\n"], false, Carrier::Both),
        ] {
            assert_eq!(conclude(reports, is_whole_job).carrier, carrier, "{reports:?}");
        }
    }
}
