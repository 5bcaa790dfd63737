//! Fault scripts, in the words of ibsim's console.

use std::path::Path;

use seqlane::time::{Duration, seconds};

use crate::net::{Net, PortId};
use crate::network::Firewall;
use crate::syntax::{self, Cursor, Line, ParseError};
use crate::world::World;

const LONGEST_SCRIPT: Duration = seconds(3600);

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Fault {
    /// With the probability that a received packet is lost.
    Error(PortId, f64),
    Unlink(PortId),
    ReLink(PortId),
    /// With whether the port drops datagrams.
    Udp(PortId, bool),
    Tcp(PortId, Firewall),
    /// These name a host by its rank.
    Stall(usize, Duration),
    Reset(usize),
    Descriptors(usize, usize),
}

impl Fault {
    pub fn apply(self, world: &mut World) {
        match self {
            Fault::Error(port, loss) => world.faults(port).loss = loss,
            Fault::Unlink(port) => world.set_cable(port, false),
            Fault::ReLink(port) => world.set_cable(port, true),
            Fault::Udp(port, drops) => world.faults(port).drops_udp = drops,
            Fault::Tcp(port, firewall) => world.faults(port).tcp = firewall,
            Fault::Stall(host, duration) => world.stall_connections(host, duration),
            Fault::Reset(host) => world.reset_connections(host),
            Fault::Descriptors(host, limit) => world.limit_descriptors(host, limit),
        }
    }
}

/// Faults for one net, each with its time from the start of the traffic.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Script {
    pub(crate) faults: Vec<(Duration, Fault)>,
    /// The sum of the waits.
    end: Duration,
}

impl Script {
    pub fn append_file(&mut self, path: &Path, net: &Net) -> Result<(), ParseError> {
        self.append(&syntax::read(path)?, path, net)
    }

    /// `path` names the text in errors.
    pub fn append(&mut self, text: &str, path: &Path, net: &Net) -> Result<(), ParseError> {
        syntax::lines(text, path).try_for_each(|line| self.append_line(&line, net))
    }

    /// Some command is about one link of the two, and so means little to hosts that have only datagrams.
    pub fn tells_links_apart(&self) -> bool {
        self.faults
            .iter()
            .any(|(_, it)| !matches!(it, Fault::Error(..) | Fault::Unlink(_) | Fault::ReLink(_)))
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
            "udp" => {
                let ports = ports(&mut rest, net)?;
                let drops = one_of(rest.word(), &[("pass", false), ("drop", true)])?;
                ports.into_iter().map(|port| Fault::Udp(port, drops)).collect()
            }
            "tcp" => {
                use Firewall::{Drops, Passes, Refuses};
                let ports = ports(&mut rest, net)?;
                let firewall =
                    one_of(rest.word(), &[("pass", Passes), ("drop", Drops), ("refuse", Refuses)])?;
                ports.into_iter().map(|port| Fault::Tcp(port, firewall)).collect()
            }
            "stall" => vec![Fault::Stall(host(&mut rest, net)?, time(std::mem::take(&mut rest.0).trim())?)],
            "reset" => vec![Fault::Reset(host(&mut rest, net)?)],
            "descriptors" => {
                let (host, limit) = (host(&mut rest, net)?, rest.word());
                let limit =
                    limit.parse().map_err(|_| format!("`{limit:.40}` is not a number of descriptors"))?;
                vec![Fault::Descriptors(host, limit)]
            }
            _ => {
                return Err(format!(
                    "`{command:.40}` is not one of Error, Unlink, ReLink, UDP, TCP, Stall, Reset, Descriptors and Wait"
                ));
            }
        };
        rest.finish()?;
        self.faults.extend(faults.into_iter().map(|fault| (self.end, fault)));
        Ok(())
    }

    fn wait(&mut self, text: &str) -> Result<(), String> {
        let wait = time(text)?;
        if wait > LONGEST_SCRIPT - self.end {
            return Err("a script may wait for an hour in all".into());
        }
        self.end += wait;
        Ok(())
    }
}

fn time(text: &str) -> Result<Duration, String> {
    let time = match text.parse() {
        Ok(seconds) => std::time::Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => humantime::parse_duration(text).ok(),
    };
    let time =
        time.ok_or_else(|| format!("`{text:.40}` is not a number of seconds, or a time such as 20ms"))?;
    Ok(time.into())
}

fn one_of<T: Copy>(word: &str, choices: &[(&str, T)]) -> Result<T, String> {
    let choice = choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(word));
    let names = || choices.iter().map(|(name, _)| *name).collect::<Vec<_>>().join(", ");
    choice.map(|&(_, value)| value).ok_or_else(|| format!("`{word:.40}` is not one of {}", names()))
}

fn node(rest: &mut Cursor, net: &Net) -> Result<usize, String> {
    let name = rest.name()?;
    let node = net.nodes.iter().position(|node| node.name == name);
    node.ok_or_else(|| format!("there is no node called \"{name}\""))
}

/// The rank of the node that is named next.
fn host(rest: &mut Cursor, net: &Net) -> Result<usize, String> {
    let node = node(rest, net)?;
    let rank = net.host_nodes().position(|host| host == node);
    rank.ok_or_else(|| format!("\"{}\" is not an Hca with a cable", net.nodes[node].name))
}

/// `"node"[port]`, or `"node"` for all its cables.
fn ports(rest: &mut Cursor, net: &Net) -> Result<Vec<PortId>, String> {
    let node = node(rest, net)?;
    let cables = (1..=u8::MAX).zip(&net.nodes[node].ports);
    let linked: Vec<_> =
        cables.filter(|(_, cable)| cable.is_some()).map(|(port, _)| PortId { node, port }).collect();
    match rest.port()?.map(|port| net.port(node, port)).transpose()? {
        Some(port) if linked.contains(&port) => Ok(vec![port]),
        Some(port) => Err(format!("{} has no cable", net.describe(port))),
        None => Ok(linked),
    }
}
