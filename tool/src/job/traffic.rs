//! What carried a job, from the lines that seqlane prints in its ranks.

use std::collections::BTreeSet;
use std::fmt::{self, Display, Formatter};

use bytesize::ByteSize;
use serde::Serialize;

use crate::output::counted;

const MARK: &str = "seqlane: ";
/// What the BTL says when it leaves a peer, or a whole rank, to btl/tcp.
const FALLBACKS: [&str; 5] = [
    "so btl/tcp carries",
    "staying off",
    "stays off",
    "no kind of address in common",
    "another wire version",
];
/// A line that has grown to this is passed on unfinished.
const LONGEST_LINE: usize = 64 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Carrier {
    Seqlane,
    /// Some ranks used seqlane, and some TCP.
    Both,
    Tcp,
    /// seqlane was ready, and was given nothing.
    Nothing,
    /// No rank has spoken.
    Unknown,
}

#[derive(Default)]
pub struct Listener {
    /// The provider gives some of the same warnings, but has nothing to fall back on.
    can_fall_back: bool,
    /// Such as "rank 3 on node7". A rank may have several endpoints.
    labels: BTreeSet<String>,
    bytes_sent: u64,
    segments_sent: u64,
    segments_resent: u64,
    fallback: Option<String>,
}

#[derive(Serialize)]
pub struct Traffic {
    pub carrier: Carrier,
    pub ranks: usize,
    pub hosts: usize,
    pub bytes_sent: u64,
    pub segments_sent: u64,
    pub segments_resent: u64,
    /// The first sign that TCP took over.
    pub fallback: Option<String>,
}

impl Listener {
    pub fn new(can_fall_back: bool) -> Listener {
        Listener { can_fall_back, ..Listener::default() }
    }

    /// Returns what is the job's own in `line`: all of it, unless it ends with a part of the `stats` summary.
    pub fn hear<'a>(&mut self, line: &'a [u8]) -> &'a [u8] {
        let Some(at) = line.windows(MARK.len()).position(|bytes| bytes == MARK.as_bytes()) else {
            return line;
        };
        let said = String::from_utf8_lossy(&line[at + MARK.len()..]);
        let (label, rest) = said.split_once(": ").unwrap_or_default();
        if let Some(counters) = rest.strip_prefix("total: ") {
            let value =
                |name| counters.split_whitespace().find_map(|pair| pair.strip_prefix(name)?.parse().ok());
            let add = |sum: &mut u64, name| *sum = sum.saturating_add(value(name).unwrap_or(0));
            add(&mut self.bytes_sent, "bytes_sent=");
            add(&mut self.segments_sent, "segments_sent=");
            add(&mut self.segments_resent, "segments_resent=");
            self.labels.insert(label.into());
        } else if !(self.labels.contains(label)
            && ["rail ", "worst peer"].iter().any(|it| rest.starts_with(it)))
        {
            if self.can_fall_back && FALLBACKS.iter().any(|sign| said.contains(sign)) {
                self.fallback
                    .get_or_insert_with(|| said.split(". ").next().unwrap_or_default().trim().into());
            }
            return line;
        }
        // Before it is a launcher's tag, such as "[1,0]<stderr>:", or a line that the job has not finished.
        let before = &line[..at];
        let is_tag = before.trim_ascii_end().last().is_some_and(|last| b":]".contains(last))
            && before.first().is_some_and(|first| b"[ 0123456789".contains(first));
        if is_tag { &[] } else { before }
    }

    pub fn conclude(self) -> Traffic {
        let Listener { labels, bytes_sent, segments_sent, segments_resent, fallback, .. } = self;
        let parts = || labels.iter().filter_map(|label| label.split_once(" on "));
        let hosts = parts().map(|(_, host)| host).collect::<BTreeSet<_>>().len();
        let carrier = match (fallback.is_some(), bytes_sent > 0) {
            (true, true) => Carrier::Both,
            (true, false) => Carrier::Tcp,
            (false, true) => Carrier::Seqlane,
            (false, false) if labels.is_empty() => Carrier::Unknown,
            (false, false) => Carrier::Nothing,
        };
        Traffic { carrier, ranks: labels.len(), hosts, bytes_sent, segments_sent, segments_resent, fallback }
    }
}

impl Traffic {
    pub fn resent_percent(&self) -> f64 {
        100.0 * self.segments_resent as f64 / self.segments_sent.max(1) as f64
    }
}

impl Display for Traffic {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Traffic { ranks, hosts, .. } = self;
        let why = self.fallback.as_deref().unwrap_or_default();
        match self.carrier {
            Carrier::Seqlane => write!(
                f,
                "seqlane carried {} for {} on {}, and resent {:.2}% of its segments",
                ByteSize(self.bytes_sent),
                counted(*ranks, "rank"),
                counted(*hosts, "host"),
                self.resent_percent()
            ),
            Carrier::Both => write!(f, "part of the job used TCP after all: {why}"),
            Carrier::Tcp => write!(f, "the job used TCP after all: {why}"),
            Carrier::Nothing if *hosts == 1 => {
                write!(f, "seqlane carried nothing: all ranks were on one host, where they share memory")
            }
            Carrier::Nothing => write!(
                f,
                "seqlane carried nothing: the job sent no message between its {hosts} hosts, or used TCP after all"
            ),
            Carrier::Unknown => write!(
                f,
                "no rank reported on seqlane, so the job used TCP after all, or another transport; unless it \
                 did not reach MPI_Finalize, or sends its ranks' standard error elsewhere"
            ),
        }
    }
}

/// Cuts a stream into lines.
#[derive(Default)]
pub struct Lines(Vec<u8>);

impl Lines {
    /// An empty `piece` means a pause, which also releases an unfinished line, such as a prompt.
    pub fn feed(&mut self, piece: &[u8], mut take: impl FnMut(&[u8])) {
        self.0.extend(piece);
        let finished = self.0.iter().rposition(|byte| b"\n\r".contains(byte)).map_or(0, |at| at + 1);
        let is_overdue = piece.is_empty() || self.0.len() - finished >= LONGEST_LINE;
        let end = if is_overdue { self.0.len() } else { finished };
        self.0[..end].split_inclusive(|&byte| byte == b'\n').for_each(&mut take);
        self.0.drain(..end);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn listen(pieces: &[&str]) -> (String, Traffic) {
        let (mut lines, mut listener, mut kept) = (Lines::default(), Listener::new(true), Vec::new());
        for piece in pieces.iter().chain([&""]) {
            lines.feed(piece.as_bytes(), |line| kept.extend(listener.hear(line)));
        }
        (String::from_utf8(kept).unwrap(), listener.conclude())
    }

    #[test]
    fn the_summary_is_taken_out_wherever_it_falls_and_the_rest_is_kept() {
        let (kept, traffic) = listen(&[
            "step 1\nworking...seqlane: rank 0 on a: total: segments_sent=7 segm",
            "ents_resent=1 bytes_sent=10\n[1,1]<stderr>:seqlane: rank 1 on b: total: bytes_sent=5\n",
            "1: seqlane: rank 1 on b: rail eth0 10.0.0.2:9: bytes_sent=5\nseqlane: rank 1 on b: total: bytes_sent=1\n",
            "seqlane: rank 0 on a: a warning\nprompt> ",
        ]);
        assert_eq!(kept, "step 1\nworking...seqlane: rank 0 on a: a warning\nprompt> ");
        let Traffic { carrier, ranks, hosts, bytes_sent, segments_resent, .. } = traffic;
        assert_eq!((carrier, ranks, hosts, bytes_sent, segments_resent), (Carrier::Seqlane, 2, 2, 16, 1));
    }

    #[test]
    fn the_carrier_follows_from_the_counters_and_the_warnings() {
        let [idle, busy] = [0, 9].map(|bytes| format!("seqlane: rank 0 on a: total: bytes_sent={bytes}\n"));
        let warning = "seqlane: rank 0 on a: b does not answer over UDP, so btl/tcp carries the traffic\n";
        let found =
            [&["hello\n"][..], &[&idle], &[warning, &idle], &[warning, &busy]].map(|it| listen(it).1.carrier);
        assert_eq!(found, [Carrier::Unknown, Carrier::Nothing, Carrier::Tcp, Carrier::Both]);
    }
}
