//! What a user is told about a peer: who, where, and what was seen. A cause is named only on evidence.

use super::{Endpoint, Phase};
use crate::link::{Ending, Features, NARROW_SEGMENT};
use crate::protocol::application::{Application, Failure};
use crate::protocol::connection::Outcome;
use crate::protocol::pairing::{self, Pair};
use crate::protocol::path::Path;
use crate::protocol::shared::{Shared, Topic};
use crate::protocol::silence::Wait;
use crate::time::{Duration, seconds};

fn in_seconds(time: Duration) -> String {
    format!("{:.1} s", time.as_secs_f64())
}

impl<A: Application> Endpoint<A> {
    pub(super) fn explain(&self, failure: Failure, shared: &Shared<A>) -> String {
        let (us, them) = (&shared.address.label, &self.address.label);
        match failure {
            Failure::Unreachable
                if self.is_blocked()
                    && self.silence.length() < seconds(1)
                    && self.phase == Phase::Closing =>
            {
                self.explain_block(shared)
            }
            Failure::Unreachable => self.explain_silence(shared),
            Failure::PeerClosed if !self.would_lose() => {
                format!("{them} has closed, and said goodbye to {us}")
            }
            Failure::PeerClosed => format!("{them} closed before it had taken all that {us} sent to it"),
            Failure::Corrupt => format!(
                "{us} received a corrupt stream from {them}. If the network damages packets, turn the \
                 `checksum` setting on."
            ),
            other => format!("{us} gave up on {them}: {other}"),
        }
    }

    pub(super) fn explain_wait(&self, wait: Wait, shared: &Shared<A>) -> String {
        let outlook = match shared.config.peer_timeout {
            _ if wait == Wait::SignOfLife => "Nothing is on its way there, so this is no error yet.".into(),
            _ if self.silence.is_excused(shared.config.peer_timeout) => {
                "Still waiting, for as long as it is there.".into()
            }
            Some(timeout) => format!("Still trying, for {} at most (peer_timeout).", in_seconds(timeout)),
            None => "Still trying, and for ever, because peer_timeout is 0.".into(),
        };
        format!("{} {outlook}", self.explain_silence(shared))
    }

    pub(super) fn explain_block(&self, shared: &Shared<A>) -> String {
        let (us, them, bytes) = (&shared.address.label, &self.address.label, self.outbound.stream.unposted());
        format!("{us} has {bytes} more bytes for {them}, which answers but is not reading its messages.")
    }

    fn explain_silence(&self, shared: &Shared<A>) -> String {
        let (us, them, silence) =
            (&shared.address.label, &self.address.label, in_seconds(self.silence.length()));
        let (tried, tcp) = (self.describe_paths(shared), self.describe_tcp());
        let is_black_holed = self.paths.iter().any(|path| path.chosen && path.mtu.is_black_holed());
        if self.has_exited(shared) {
            format!(
                "{us} cannot reach {them}, which has exited or restarted without closing: its host says that the \
                 process is gone. Paths tried: {tried}."
            )
        } else if self.silence.is_excused(shared.config.peer_timeout) && !is_black_holed {
            format!(
                "{us} has waited {silence} for {them}, which stopped answering. Its host still takes TCP for it, \
                 as it does for a process that is stopped or at a breakpoint, or has no descriptor left."
            )
        } else if is_black_holed {
            format!(
                "{us} has got no data through to {them} for {silence}, although small probes pass. Paths: \
                 {tried}.{tcp} Something on the way drops larger UDP packets."
            )
        } else if self.has_answered() {
            format!(
                "{us} has waited {silence} for {them}, which stopped answering. Paths tried: {tried}.{tcp} \
                 Check the process, its host, and the links and firewalls between the two."
            )
        } else {
            let is_heard = self.paths.iter().any(|path| !path.acks.is_empty());
            let evidence = if is_heard {
                " Its packets arrive here, so the fault is on the way towards it."
            } else {
                ""
            };
            format!(
                "{us} cannot reach {them}: no answer in {silence}. Paths tried: {tried}.{tcp}{evidence} Check \
                 that the process runs, and that a firewall allows these ports (port_range confines them), or \
                 pick other interfaces with if_include."
            )
        }
    }

    fn describe_paths(&self, shared: &Shared<A>) -> String {
        let pairs = match self.paths.is_empty() {
            true => pairing::likely(&shared.address, &self.address),
            false => self.paths.iter().map(|path| (path.local, path.remote)).collect(),
        };
        pairs.into_iter().map(|pair| self.describe(pair, shared)).collect::<Vec<_>>().join(", ")
    }

    /// A sentence with a space before it, or nothing.
    fn describe_tcp(&self) -> String {
        match self.tcp.as_ref().and_then(|tcp| tcp.dialler.last_outcome) {
            Some(Outcome::Unanswered) => " TCP gets no answer there.".into(),
            Some(Outcome::Ended(Ending::Refused)) => " TCP is refused there.".into(),
            Some(Outcome::Ended(Ending::Failed(number))) => {
                format!(" TCP fails there: {}.", std::io::Error::from_raw_os_error(number))
            }
            Some(Outcome::Disowned) => " What answers TCP there does not know this process.".into(),
            _ => String::new(),
        }
    }

    pub(super) fn warn_of_blocked_udp(&self, shared: &mut Shared<A>) {
        shared.warn_once(Topic::BlockedUdp, |shared| {
            let (us, them, tried) = (&shared.address.label, &self.address.label, self.describe_paths(shared));
            format!(
                "{us} gets no answer from {them} over UDP, and goes on over TCP, which is slower for small \
                 messages. Paths tried: {tried}. Allow UDP on these ports (port_range confines them), or set \
                 `links` to tcp."
            )
        });
    }

    pub(super) fn warn_of_blocked_tcp(&self, shared: &mut Shared<A>) {
        shared.warn_once(Topic::BlockedTcp, |shared| {
            let (us, them, tried) = (&shared.address.label, &self.address.label, self.describe_paths(shared));
            format!(
                "{us} cannot connect to {them}, and goes on over UDP, which can be slower for large messages. \
                 Paths tried: {tried}.{} Allow TCP on these ports (port_range confines them), or set `links` to udp.",
                self.describe_tcp()
            )
        });
    }

    pub(super) fn warn_of_narrow_tcp(&self, shared: &mut Shared<A>) {
        shared.warn_once(Topic::NarrowTcp, |shared| {
            let (us, them) = (&shared.address.label, &self.address.label);
            format!(
                "connections from {us} to {them} open, and then carry no data. Trying segments of \
                 {NARROW_SEGMENT} bytes. Check the MTU of the switches and routers between them."
            )
        });
    }

    pub(super) fn warn_of_small_path(&self, path: &Path, shared: &mut Shared<A>) {
        shared.warn_once(Topic::SmallPath { rail: path.local }, |shared| {
            let (name, size, ceiling) = (self.name(path, shared), path.mtu.size(), path.mtu.ceiling());
            format!(
                "{name} carries packets of only {size} bytes, although both ends allow {ceiling}. Using \
                 the smaller size. Check the MTU of the switches and routers between them."
            )
        });
    }

    #[cold]
    pub(super) fn warn_of_features(&self, path: &Path, dropped: Features, shared: &mut Shared<A>) {
        let name = self.name(path, shared);
        if dropped.ecn {
            shared.warn_once(Topic::Ecn, |_| {
                format!(
                    "{name} keeps losing UDP packets that are ECN-capable, and passes others. Going on without ECN there. \
                     The `ecn` setting turns it off from the start."
                )
            });
        }
        if dropped.gso {
            shared.warn_once(Topic::Gso, |_| {
                format!(
                    "{name} keeps losing long runs of UDP packets, and passes them one by one. Going on without GSO \
                     there, which is slower."
                )
            });
        }
    }

    fn name(&self, path: &Path, shared: &Shared<A>) -> String {
        let (us, them) = (&shared.address.label, &self.address.label);
        format!("the path {} from {us} to {them}", self.describe((path.local, path.remote), shared))
    }

    fn describe(&self, (local, remote): Pair, shared: &Shared<A>) -> String {
        let (local, remote) = (usize::from(local), usize::from(remote));
        let refusal = shared.rails[local].send_error.map(std::io::Error::from_raw_os_error);
        let refusal =
            refusal.map(|error| format!(" [this host refuses to send: {error}]")).unwrap_or_default();
        format!("{} -> {}{refusal}", shared.address.rails[local].name, self.address.rails[remote].name)
    }
}
