//! What a user is told about a peer: who, where, and the likely cause.

use super::{Endpoint, Phase};
use crate::link::Features;
use crate::protocol::application::{Application, Failure};
use crate::protocol::path::Path;
use crate::protocol::shared::Shared;
use crate::protocol::silence::Wait;
use crate::protocol::time::{Nanos, SECOND};

fn seconds(time: Nanos) -> String {
    format!("{:.1} s", time as f64 / SECOND as f64)
}

impl<A: Application> Endpoint<A> {
    pub(super) fn explain(&self, failure: Failure, shared: &Shared<A>) -> String {
        let (us, them) = (&shared.address.label, &self.address.label);
        match failure {
            Failure::Unreachable
                if self.is_blocked() && self.silence.length() < SECOND && self.phase == Phase::Closing =>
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
            Some(timeout) => format!("Still trying, for {} at most (peer_timeout).", seconds(timeout)),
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
            (&shared.address.label, &self.address.label, seconds(self.silence.length()));
        let tried: Vec<_> = self.paths.iter().map(|path| self.describe(path, shared)).collect();
        let tried = tried.join(", ");
        if self.exit_check.has_exited() {
            format!(
                "{us} cannot reach {them}, which has exited or restarted without closing: its host says that the \
                 process is gone. Paths tried: {tried}."
            )
        } else if self.paths.iter().any(|path| path.chosen && path.mtu.is_black_holed()) {
            format!(
                "{us} has got no data through to {them} for {silence}, although small probes pass. Paths: \
                 {tried}. A firewall or a faulty link is probably dropping larger UDP packets."
            )
        } else if self.has_answered() {
            format!(
                "{us} has waited {silence} for {them}, which stopped answering. Paths tried: {tried}. The \
                 process was probably killed or stopped, or its host or link went down, or a firewall \
                 began to drop UDP."
            )
        } else {
            let cause = if self.paths.iter().any(|path| !path.acks.is_empty()) {
                "Its packets arrive here, so a firewall probably blocks UDP towards it."
            } else {
                "A firewall probably blocks UDP in one or both directions, unless there is no route or the \
                 process has exited."
            };
            format!(
                "{us} cannot reach {them}: no answer in {silence}. Paths tried: {tried}. {cause} Allow UDP \
                 on these ports (port_range confines them), or pick other interfaces with if_include."
            )
        }
    }

    pub(super) fn explain_small_path(&self, path: &Path, shared: &Shared<A>) -> String {
        format!(
            "the path {} from {} to {} carries packets of only {} bytes, although both ends allow {}. Using \
             the smaller size. Check the MTU of the switches and routers between them.",
            self.describe(path, shared),
            shared.address.label,
            self.address.label,
            path.mtu.size(),
            path.mtu.ceiling(),
        )
    }

    /// Once for each feature, however many paths drop it.
    #[cold]
    pub(super) fn warn_of_features(&self, path: &Path, dropped: Features, shared: &mut Shared<A>) {
        let (us, them) = (&shared.address.label, &self.address.label);
        let path = format!("the path {} from {us} to {them}", self.describe(path, shared));
        if dropped.ecn && !std::mem::replace(&mut shared.failed_features.ecn, true) {
            shared.warnings.push(format!(
                "{path} drops UDP packets that are ECN-capable. Going on without ECN there. Check the \
                 switches and firewalls between them, or turn the `ecn` setting off."
            ));
        }
        if dropped.gso && !std::mem::replace(&mut shared.failed_features.gso, true) {
            shared.warnings.push(format!(
                "{path} drops packets that are sent with UDP segmentation offload. Going on without GSO \
                 there, which is slower. Update the kernel or the NIC's driver, or turn the `gso` setting off."
            ));
        }
    }

    fn describe(&self, path: &Path, shared: &Shared<A>) -> String {
        let (local, remote) = (usize::from(path.local), usize::from(path.remote));
        let refusal = shared.rails[local].send_error.map(std::io::Error::from_raw_os_error);
        let refusal =
            refusal.map(|error| format!(" [this host refuses to send: {error}]")).unwrap_or_default();
        format!("{} -> {}{refusal}", shared.address.rails[local].name, self.address.rails[remote].name)
    }
}
