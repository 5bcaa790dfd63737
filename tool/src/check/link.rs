//! Finds the links between two hosts, and measures one.

use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Context, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::host::Host;
use super::messages::{Counts, Interface, Opened, Reached, Request, Test, Transport};

/// The network of two addresses that share no subnet.
pub const ROUTED: &str = "routed";

/// One direction of a link.
#[derive(Clone, Default, Serialize)]
pub struct Leg {
    pub from: String,
    pub to: String,
    pub from_interface: String,
    pub to_interface: String,
    /// A subnet, or [`ROUTED`].
    pub network: String,
    pub seqlane: Figures,
    pub tcp: Figures,
    /// The largest that passes, and the largest that the sender's interface allows.
    pub packet_size: Option<u16>,
    pub packet_limit: Option<u16>,
    /// Of light traffic over seqlane.
    pub packets_sent: u64,
    pub packets_lost: u64,
}

#[derive(Clone, Default, Serialize)]
pub struct Figures {
    pub reached: bool,
    pub latency_us: Option<f64>,
    pub gbit_per_second: Option<f64>,
    /// Why the measuring stopped.
    pub error: Option<String>,
}

impl Leg {
    /// What tells it from every other.
    pub fn way(&self) -> [&str; 3] {
        [&self.from, &self.to, &self.from_interface]
    }

    /// Takes the speeds of a second measurement, where they are better.
    pub fn keep_better(&mut self, second: &Leg) {
        for (own, second) in [(&mut self.seqlane, &second.seqlane), (&mut self.tcp, &second.tcp)] {
            own.latency_us = own.latency_us.into_iter().chain(second.latency_us).reduce(f64::min);
            own.gbit_per_second =
                own.gbit_per_second.into_iter().chain(second.gbit_per_second).reduce(f64::max);
        }
    }

    fn figures(&mut self, transport: Transport) -> &mut Figures {
        match transport {
            Transport::Seqlane => &mut self.seqlane,
            Transport::Tcp => &mut self.tcp,
        }
    }
}

/// A link for each subnet that both are on, one to an interface. With none, their best addresses.
pub fn between<'a>(ours: &'a [Interface], theirs: &'a [Interface]) -> Vec<[&'a Interface; 2]> {
    let all = || ours.iter().flat_map(|a| theirs.iter().map(move |b| [a, b]));
    // An address that both have, such as Docker's, leads nowhere; unless the two are one machine.
    let is_own = |interface: &Interface, others: &[Interface]| {
        let ip = interface.net.addr();
        !ip.is_loopback() && others.iter().all(|other| other.net.addr() != ip)
    };
    let distinct = || all().filter(|[a, b]| is_own(a, theirs) && is_own(b, ours));
    let mut links: Vec<[&Interface; 2]> = Vec::new();
    for [a, b] in distinct().filter(|[a, b]| a.net.trunc() == b.net.trunc()) {
        if links.iter().all(|[c, d]| c.name != a.name && d.name != b.name) {
            links.push([a, b]);
        }
    }
    if links.is_empty() {
        let is_one_family = |[a, b]: &[&Interface; 2]| a.net.addr().is_ipv4() == b.net.addr().is_ipv4();
        links.extend(distinct().chain(all()).find(is_one_family));
    }
    links
}

/// Measures every link between two hosts. Those of a host that fails meanwhile are left out.
pub fn measure_all(mut hosts: [&mut Host; 2], length: Duration) -> Vec<Leg> {
    let [ours, theirs] = [0, 1].map(|end| hosts[end].interfaces.clone());
    let mut ends: Vec<_> = between(&ours, &theirs).into_iter().map(Some).collect();
    if ends.is_empty() {
        ends.push(None);
    }
    let mut found = Vec::new();
    for ends in ends {
        let legs = [(0, 1), (1, 0)].map(|(from, to)| {
            let name = |end: usize| ends.map_or("-".into(), |ends| ends[end].name.clone());
            let subnet = ends.filter(|[a, b]| a.net.trunc() == b.net.trunc()).map(|[a, _]| a.net.trunc());
            Leg {
                from: hosts[from].name.clone(),
                to: hosts[to].name.clone(),
                from_interface: name(from),
                to_interface: name(to),
                network: subnet.map_or(ROUTED.into(), |subnet| subnet.to_string()),
                ..Leg::default()
            }
        });
        let mut link = Link { hosts: hosts.each_mut().map(|host| &mut **host), legs };
        let ips =
            ends.map(|ends| ends.map(|end| end.net.addr())).context("no kind of address is common to both");
        if let Err(error) = ips.and_then(|ips| link.measure(ips, length)) {
            link.legs.iter_mut().for_each(|leg| leg.seqlane.error = Some(format!("{error:#}")));
        }
        if link.hosts.iter().all(|host| host.failure().is_none()) {
            found.extend(link.legs);
        }
    }
    found
}

struct Link<'a> {
    hosts: [&'a mut Host; 2],
    /// Each starts at the host of the same index.
    legs: [Leg; 2],
}

impl Link<'_> {
    fn ask_both<T: DeserializeOwned>(&mut self, request: impl Fn(usize) -> Request) -> Result<[T; 2]> {
        self.hosts.iter_mut().enumerate().for_each(|(end, host)| host.ask(request(end)));
        let [first, second] = self.hosts.each_mut().map(|host| host.answer());
        Ok([first?, second?])
    }

    fn test(&mut self, leader: usize, transport: Transport, test: Test) -> Result<f64> {
        let request =
            |end| if end == leader { Request::Lead(transport, test) } else { Request::Follow(transport) };
        self.ask_both::<Option<f64>>(request)?[leader].context("the figure is missing")
    }

    fn measure(&mut self, ips: [IpAddr; 2], length: Duration) -> Result<()> {
        let opened: [Opened; 2] = self.ask_both(|end| Request::Open(ips[end]))?;
        let reached: [Reached; 2] =
            self.ask_both(|end| Request::Reach { other: opened[1 - end].clone(), dials: end == 0 })?;
        for (leg, opened) in self.legs.iter_mut().zip(&opened) {
            leg.seqlane.reached = reached.iter().all(|end| end.seqlane);
            leg.tcp.reached = reached.iter().all(|end| end.tcp);
            leg.packet_limit = Some(opened.packet_size);
        }
        if self.legs[0].tcp.reached
            && let Err(error) = self.time(Transport::Tcp, length)
        {
            self.legs.iter_mut().for_each(|leg| leg.tcp.error = Some(format!("{error:#}")));
        }
        if self.legs[0].seqlane.reached {
            self.time(Transport::Seqlane, length)?;
            self.count_losses()?;
        }
        Ok(())
    }

    fn time(&mut self, transport: Transport, length: Duration) -> Result<()> {
        let latency = self.test(0, transport, Test::Latency(length / 4))?;
        self.legs.iter_mut().for_each(|leg| leg.figures(transport).latency_us = Some(latency));
        for end in 0..2 {
            self.legs[end].figures(transport).gbit_per_second =
                Some(self.test(end, transport, Test::Bandwidth(length))?);
        }
        Ok(())
    }

    /// Resends would also count needless ones, and those for lost ACKs. What one end sent and the other never
    /// got is the loss of that direction alone. By now the packet size has settled too.
    fn count_losses(&mut self) -> Result<()> {
        let before: [Counts; 2] = self.ask_both(|_| Request::Count)?;
        self.test(0, Transport::Seqlane, Test::Trickle)?;
        let after: [Counts; 2] = self.ask_both(|_| Request::Count)?;
        for (end, leg) in self.legs.iter_mut().enumerate() {
            leg.packet_size = Some(after[end].packet_size);
            leg.packets_sent = after[end].sent.saturating_sub(before[end].sent);
            let received = after[1 - end].received.saturating_sub(before[1 - end].received);
            leg.packets_lost = leg.packets_sent.saturating_sub(received);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn links(ours: &str, theirs: &str) -> Vec<String> {
        let [ours, theirs] = [ours, theirs].map(|list| {
            let pairs = list.split(' ').filter_map(|word| word.split_once('='));
            Vec::from_iter(
                pairs.map(|(name, net)| Interface { name: name.into(), net: net.parse().unwrap() }),
            )
        });
        between(&ours, &theirs).iter().map(|[a, b]| format!("{}-{}", a.name, b.name)).collect()
    }

    #[test]
    fn each_shared_subnet_is_a_link_once() {
        let ours = "a=10.0.0.1/24 b=10.0.1.1/24 a=fd00::1/64 docker=172.17.0.1/16 lo=127.0.0.1/8";
        let theirs = "y=10.0.1.2/24 x=10.0.0.2/24 x=fd00::2/64 docker=172.17.0.1/16 lo=127.0.0.1/8";
        assert_eq!(links(ours, theirs), ["a-x", "b-y"]);
    }

    #[test]
    fn without_one_the_best_addresses_are_tried() {
        assert_eq!(links("d=172.17.0.1/16 a=10.0.0.1/32", "d=172.17.0.1/16 x=10.0.0.2/32"), ["a-x"]);
        assert_eq!(links("lo=127.0.0.1/8", "lo=127.0.0.1/8"), ["lo-lo"]);
        assert!(links("a=10.0.0.1/24", "x=fd00::2/64").is_empty());
    }
}
