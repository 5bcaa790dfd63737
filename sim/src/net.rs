//! A network's plan: hosts, switches and the cables between their ports.

use seqlane::time::{Duration, micros};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NodeKind {
    /// Runs one process, with a rail on each linked port.
    Host,
    Switch,
}

/// A node, by its place in the net, and one of its ports, counted from 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PortId {
    pub node: usize,
    pub port: u8,
}

/// One direction of a cable, with the queue that feeds it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cable {
    pub bits_per_second: u64,
    pub delay: Duration,
    /// A switch discards what does not fit. A host's queue holds the sender back instead.
    pub queue_bytes: u64,
    /// A switch marks the packets that join a longer queue.
    pub ecn_bytes: Option<u64>,
    /// The largest IP packet. A switch drops larger ones silently.
    pub mtu: u16,
    /// Each flow has its own queue, and they take turns, as with Linux's fq_codel.
    pub is_fair: bool,
}

impl Cable {
    pub const fn gigabits(rate: u64) -> Self {
        let bits_per_second = rate * 1_000_000_000;
        Cable {
            bits_per_second,
            delay: micros(1),
            queue_bytes: 512 << 10,
            ecn_bytes: None,
            mtu: 1500,
            is_fair: false,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Node {
    pub name: String,
    pub kind: NodeKind,
    pub ports: Vec<Option<(PortId, Cable)>>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Net {
    pub(crate) nodes: Vec<Node>,
}

impl Net {
    pub fn add_node(&mut self, name: impl Into<String>, kind: NodeKind, ports: u8) -> usize {
        self.nodes.push(Node { name: name.into(), kind, ports: vec![None; ports.into()] });
        self.nodes.len() - 1
    }

    pub fn connect(&mut self, a: PortId, b: PortId, cable: Cable) {
        *self.slot(a) = Some((b, cable));
        *self.slot(b) = Some((a, cable));
    }

    pub(crate) fn slot(&mut self, at: PortId) -> &mut Option<(PortId, Cable)> {
        &mut self.nodes[at.node].ports[usize::from(at.port) - 1]
    }

    /// The port, or why the node has none of that number.
    pub(crate) fn port(&self, node: usize, port: u8) -> Result<PortId, String> {
        let Node { name, ports, .. } = &self.nodes[node];
        if usize::from(port) > ports.len() {
            return Err(format!("\"{name}\" has no port {port}: its last is {}", ports.len()));
        }
        Ok(PortId { node, port })
    }

    pub(crate) fn describe(&self, at: PortId) -> String {
        format!("\"{}\"[{}]", self.nodes[at.node].name, at.port)
    }

    /// The cable on which `at` sends, if it has one.
    pub fn cable(&self, at: PortId) -> Option<Cable> {
        let cable = self.nodes.get(at.node)?.ports.get(usize::from(at.port).checked_sub(1)?)?;
        cable.map(|(_, cable)| cable)
    }

    /// The nodes that run a process, in the order of their ranks: the hosts that have a cable.
    pub(crate) fn host_nodes(&self) -> impl Iterator<Item = usize> {
        let runs = |node: &Node| node.kind == NodeKind::Host && node.ports.iter().any(Option::is_some);
        (0..self.nodes.len()).filter(move |&node| runs(&self.nodes[node]))
    }

    pub fn hosts(&self) -> usize {
        self.host_nodes().count()
    }

    pub fn switches(&self) -> usize {
        self.nodes.iter().filter(|node| node.kind == NodeKind::Switch).count()
    }

    /// Hosts around one switch for each rail.
    pub fn star(hosts: u8, rails: u8, cable: Cable) -> Net {
        let mut net = Net::default();
        for host in 0..hosts {
            net.add_node(format!("host{host}"), NodeKind::Host, rails);
        }
        for rail in 0..rails {
            let switch = net.add_node(format!("switch{rail}"), NodeKind::Switch, hosts);
            for host in 0..hosts {
                net.connect(port(host.into(), rail.into()), port(switch, host.into()), cable);
            }
        }
        net
    }

    /// `hosts` on each of two switches, which `legs` join: the even ranks on one, and the odd on the other.
    /// The switches are the last two nodes, and the legs take their first ports.
    pub fn bond(hosts: u8, access: Cable, legs: &[Cable]) -> Net {
        let (mut net, each) = (Net::default(), usize::from(hosts));
        for host in 0..2 * each {
            net.add_node(format!("host{host}"), NodeKind::Host, 1);
        }
        let switches =
            ["left", "right"].map(|name| net.add_node(name, NodeKind::Switch, hosts + legs.len() as u8));
        for (index, &leg) in legs.iter().enumerate() {
            net.connect(port(switches[0], index), port(switches[1], index), leg);
        }
        for host in 0..2 * each {
            net.connect(port(host, 0), port(switches[host % 2], legs.len() + host / 2), access);
        }
        net
    }

    /// A two-level fat tree with full bisection, of the smallest switches that will do: 2,048 hosts
    /// get 64 leaves and 32 spines of 64 ports. `None` unless there are 2 to [`Net::LARGEST_FAT_TREE`] hosts.
    pub fn fat_tree(hosts: usize, cable: Cable) -> Option<Net> {
        if !(2..=Self::LARGEST_FAT_TREE).contains(&hosts) {
            return None;
        }
        let half = (1..).find(|half| 2 * half * half >= hosts)?;
        let mut net = Net::default();
        let mut add = |prefix: &str, count: usize, kind, ports: usize| -> Vec<usize> {
            (0..count).map(|index| net.add_node(format!("{prefix}{index}"), kind, ports as u8)).collect()
        };
        add("host", hosts, NodeKind::Host, 1);
        let leaves = add("leaf", hosts.div_ceil(half), NodeKind::Switch, 2 * half);
        let spines = add("spine", half, NodeKind::Switch, 2 * half);
        for host in 0..hosts {
            net.connect(port(host, 0), port(leaves[host / half], host % half), cable);
        }
        for (down, &leaf) in leaves.iter().enumerate() {
            for (up, &spine) in spines.iter().enumerate() {
                net.connect(port(leaf, half + up), port(spine, down), cable);
            }
        }
        Some(net)
    }

    pub const LARGEST_FAT_TREE: usize = 8192;
}

fn port(node: usize, index: usize) -> PortId {
    PortId { node, port: index as u8 + 1 }
}
