//! Fault scripts, in the words of ibsim's console.

use std::path::Path;
use std::time::Duration;

use seqlane::protocol::time::{Nanos, SECOND};

use crate::net::{Net, PortId};
use crate::syntax::{self, Cursor, Line, ParseError};
use crate::world::World;

const LONGEST_SCRIPT: Nanos = 3600 * SECOND;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Fault {
    /// With the probability that a received packet is lost.
    Error(PortId, f64),
    Unlink(PortId),
    ReLink(PortId),
}

impl Fault {
    pub fn apply(self, world: &mut World) {
        match self {
            Fault::Error(port, loss) => world.faults(port).loss = loss,
            Fault::Unlink(port) => world.set_cable(port, false),
            Fault::ReLink(port) => world.set_cable(port, true),
        }
    }
}

/// Faults for one net, each with its time from the start of the traffic.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Script {
    pub(crate) faults: Vec<(Nanos, Fault)>,
    /// The sum of the waits.
    end: Nanos,
}

impl Script {
    pub fn append_file(&mut self, path: &Path, net: &Net) -> Result<(), ParseError> {
        self.append(&syntax::read(path)?, path, net)
    }

    /// `path` names the text in errors.
    pub fn append(&mut self, text: &str, path: &Path, net: &Net) -> Result<(), ParseError> {
        syntax::lines(text, path).try_for_each(|line| self.append_line(&line, net))
    }

    pub(crate) fn append_line(&mut self, line: &Line, net: &Net) -> Result<(), ParseError> {
        self.command(Cursor(&line.text), net).map_err(|problem| line.error(problem))
    }

    fn command(&mut self, mut rest: Cursor, net: &Net) -> Result<(), String> {
        let command = rest.word();
        let faults: Vec<_> = match command.to_lowercase().as_str() {
            "wait" => return self.wait(rest.0.trim()),
            "error" => {
                let (ports, percent) = (ports(&mut rest, net)?, rest.word());
                let rate =
                    percent.trim_end_matches('%').parse().ok().filter(|rate| (0.0..=100.0).contains(rate));
                let rate: f64 =
                    rate.ok_or_else(|| format!("`{percent:.40}` is not a percentage from 0 to 100"))?;
                ports.into_iter().map(|port| Fault::Error(port, rate / 100.0)).collect()
            }
            "unlink" => ports(&mut rest, net)?.into_iter().map(Fault::Unlink).collect(),
            "relink" => ports(&mut rest, net)?.into_iter().map(Fault::ReLink).collect(),
            _ => return Err(format!("`{command:.40}` is not one of Error, Unlink, ReLink and Wait")),
        };
        rest.finish()?;
        self.faults.extend(faults.into_iter().map(|fault| (self.end, fault)));
        Ok(())
    }

    fn wait(&mut self, text: &str) -> Result<(), String> {
        let wait = match text.parse() {
            Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
            Err(_) => humantime::parse_duration(text).ok(),
        };
        let wait =
            wait.ok_or_else(|| format!("`{text:.40}` is not a number of seconds, or a time such as 20ms"))?;
        if wait > Duration::from_nanos(LONGEST_SCRIPT - self.end) {
            return Err("a script may wait for an hour in all".into());
        }
        self.end += wait.as_nanos() as Nanos;
        Ok(())
    }
}

/// `"node"[port]`, or `"node"` for all its cables.
fn ports(rest: &mut Cursor, net: &Net) -> Result<Vec<PortId>, String> {
    let name = rest.name()?;
    let node = net.nodes.iter().position(|node| node.name == name);
    let node = node.ok_or_else(|| format!("there is no node called \"{name}\""))?;
    let cables = (1..=u8::MAX).zip(&net.nodes[node].ports);
    let linked: Vec<_> =
        cables.filter(|(_, cable)| cable.is_some()).map(|(port, _)| PortId { node, port }).collect();
    match rest.port()?.map(|port| net.port(node, port)).transpose()? {
        Some(port) if linked.contains(&port) => Ok(vec![port]),
        Some(port) => Err(format!("{} has no link", net.describe(port))),
        None => Ok(linked),
    }
}
