//! Learning from a silent peer's host that its process has gone.
//!
//! A process holds an *exit port*, for which its host resets a connection only once the process has gone. ICMP would
//! not do: a firewall's REJECT sends the same, and hosts send about one a second. Some firewalls reset connections too,
//! so a peer is also asked about when it first answers. If it answers again after a reset, its host is not believed.

use std::net::SocketAddr;

use super::{Endpoint, Phase};
use crate::link::RailName;
use crate::protocol::application::{Application, Failure};
use crate::protocol::path::Health;
use crate::protocol::shared::Shared;
use crate::protocol::time::{MILLISECOND, NEVER, Nanos};
use crate::protocol::transport::Transport;

/// A silence this long raises the question, which is then repeated ever less often.
const SUSPICIOUS: Nanos = 200 * MILLISECOND;
/// By then the reset has come, and so have the process's last packets.
const ANSWER_TIME: Nanos = 100 * MILLISECOND;
/// How long the peer has to show that a reset was wrong.
const LAST_CHANCE: Nanos = 400 * MILLISECOND;
const LEAST_PROBES: u8 = 3;
/// A peer that has answered is asked about this often, since one reset could be lost.
const CALIBRATIONS: u8 = 3;

/// Starts a connection from each local address to its exit port, and never waits. `None` if it cannot just now.
pub type AskHost = Box<dyn Fn(&[(SocketAddr, SocketAddr)]) -> Option<Box<dyn Question>> + Send>;

pub trait Question: Send {
    /// Every one of its connections has been reset.
    fn is_reset(&self) -> bool;
}

#[derive(Default)]
enum Stage {
    #[default]
    Quiet,
    /// The question could not be asked, and is still due.
    Postponed,
    Asked(Box<dyn Question>),
    Reset,
    Disbelieved,
    Exited,
}

#[derive(Default)]
pub struct ExitCheck {
    stage: Stage,
    since: Nanos,
    /// How often the peer has been asked about since it first answered.
    questions: u8,
}

impl ExitCheck {
    #[inline]
    pub fn due_at(&self) -> Nanos {
        match self.stage {
            Stage::Postponed | Stage::Asked(_) => self.since + ANSWER_TIME,
            Stage::Reset => self.since + LAST_CHANCE,
            Stage::Quiet | Stage::Disbelieved | Stage::Exited => NEVER,
        }
    }

    pub fn has_exited(&self) -> bool {
        matches!(self.stage, Stage::Exited)
    }

    pub fn stop(&mut self) {
        self.stage = Stage::Quiet;
    }
}

impl<A: Application> Endpoint<A> {
    /// The peer has answered for the first time, so a reset now would be a firewall's.
    pub(super) fn calibrate_exit_check(&mut self, shared: &Shared<A>) {
        let is_watched = self.address.exit_port.is_some() && shared.ask_host.is_some();
        if is_watched && matches!(self.exit_check.stage, Stage::Quiet | Stage::Asked(_)) {
            (self.exit_check.stage, self.exit_check.since) = (Stage::Postponed, 0);
        }
    }

    /// Call at each timer, after the silence has been counted.
    pub(super) fn check_for_exit(&mut self, now: Nanos, shared: &mut Shared<A>) {
        let (Some(port), Some(ask)) = (self.address.exit_port, &shared.ask_host) else { return };
        let silence = self.silence.length().min(now.saturating_sub(self.heard_at));
        let ExitCheck { stage, since, questions } = &self.exit_check;
        let is_suspect = silence >= SUSPICIOUS && now >= since + ANSWER_TIME.max(silence / 8);
        let was_probed = self.paths.iter().any(|path| path.probes >= LEAST_PROBES);
        let stage = match stage {
            _ if self.has_ended() => return,
            Stage::Quiet if is_suspect => None,
            _ if now < self.exit_check.due_at() => return,
            Stage::Postponed => None,
            Stage::Asked(question) if question.is_reset() => Some(Stage::Reset),
            Stage::Asked(_) if (1..CALIBRATIONS).contains(questions) => None,
            Stage::Reset if self.heard_at > *since => Some(Stage::Disbelieved),
            // The peer has had no chance if we were stopped ourselves, or no longer wait for it.
            Stage::Reset if silence >= SUSPICIOUS && was_probed => Some(Stage::Exited),
            _ => Some(Stage::Quiet),
        };
        let stage = stage.unwrap_or_else(|| {
            let question = ask(&self.exit_ports(port, shared));
            let counts = question.is_some() && self.has_answered();
            self.exit_check.questions = self.exit_check.questions.saturating_add(counts.into());
            question.map_or(Stage::Postponed, Stage::Asked)
        });
        match stage {
            Stage::Reset => self.is_checking |= self.phase == Phase::Open && !self.removed,
            Stage::Disbelieved => log::info!(
                "{} is alive, although its host resets connections to its TCP port {port}. If it exits, that will \
                 show only after peer_timeout.",
                self.address.label
            ),
            _ => {}
        }
        (self.exit_check.stage, self.exit_check.since) = (stage, now);
        if self.exit_check.has_exited() {
            self.end(Failure::Unreachable, shared);
        }
    }

    /// On each path that has ever worked, or on all. An address that never answered may be another machine's.
    fn exit_ports(&self, port: u16, shared: &Shared<A>) -> Vec<(SocketAddr, SocketAddr)> {
        let has_answered = self.has_answered();
        let paths = self.paths.iter().filter(|path| path.health != Health::Unproven || !has_answered);
        let ends = paths.filter_map(|path| {
            let local = &shared.address.rails[usize::from(path.local)].name;
            match (local, &self.address.rails[usize::from(path.remote)].name) {
                (RailName::Socket(from), RailName::Socket(to)) => {
                    Some(((from.ip(), 0).into(), (to.ip(), port).into()))
                }
                _ => None,
            }
        });
        ends.collect()
    }
}

impl<A: Application> Transport<A> {
    /// Without this, a peer that has exited is only silent.
    pub fn detect_exits(&mut self, ask: AskHost) {
        self.shared.ask_host = Some(ask);
    }
}
