//! One host's part in a check. It does what the coordinator asks, until the coordinator goes.

use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream};
use std::time::{Duration, Instant};
use std::{io, thread};

use anyhow::{Context, Result, bail, ensure};
use ipnet::IpNet;
use nix::sys::socket::SockaddrStorage;
use seqlane::engine::Settings;
use seqlane::system::{self, Identity, Runtime};
use seqlane::wire::Address;
use serde_json::{Value, json};

use super::exercise::{self, Pipe, SeqlanePipe, TcpPipe};
use super::keys::Key;
use super::messages::{
    Channel, Counts, Hello, Interface, Kind, Opened, Reached, Request, Surveyed, Transport,
};
use crate::info;

/// How long the other end has to answer at all.
const PATIENCE: Duration = Duration::from_millis(1500);
/// TCP itself would wait a second to repeat a lost SYN.
const DIAL_PATIENCE: Duration = Duration::from_millis(300);
const NAP: Duration = Duration::from_millis(1);
/// A coordinator that is silent for so long has lost its connection.
const LONGEST_IDLE: Duration = Duration::from_secs(3600);

#[derive(Default)]
struct Agent {
    settings: Vec<(String, String)>,
    /// Between `Open` and `Reach`.
    opened: Option<(Runtime<()>, Option<TcpListener>)>,
    seqlane: Option<SeqlanePipe>,
    tcp: Option<TcpPipe>,
}

pub fn serve(mut channel: Channel) -> Result<()> {
    channel.send(Ok(Hello::ours()))?;
    let mut agent = Agent::default();
    while let Ok(request) = channel.receive(LONGEST_IDLE) {
        channel.send(agent.answer(request?))?;
    }
    Ok(())
}

impl Agent {
    fn answer(&mut self, request: Request) -> Result<Value> {
        Ok(match request {
            Request::Survey(settings) => json!(self.survey(settings)?),
            Request::Open { ip, only } => json!(self.open(ip, only)?),
            Request::Meet { other, calls } => json!(self.meet(&other, calls)?),
            Request::Reach { other, dials } => json!(self.reach(&other, dials)?),
            Request::Lead(transport, test) => json!(exercise::lead(self.pipe(transport)?, test)?),
            Request::Follow(transport) => json!(exercise::follow(self.pipe(transport)?)?),
            Request::Count => {
                let rail = self.seqlane.as_ref().context("nothing is open")?.engine.rails()?.swap_remove(0);
                let (sent, received) = (rail.counters.segments_sent, rail.counters.segments_received);
                json!(Counts { sent, received, packet_size: rail.packet_size })
            }
        })
    }

    fn pipe(&mut self, transport: Transport) -> Result<&mut dyn Pipe> {
        match (transport, &mut self.seqlane, &mut self.tcp) {
            (Transport::Seqlane, Some(pipe), _) => Ok(pipe),
            (Transport::Tcp, _, Some(pipe)) => Ok(pipe),
            _ => bail!("nothing is open"),
        }
    }

    fn settings(&self, own: &[(&str, &str)]) -> Result<Settings> {
        let adopted = self.settings.iter().map(|(name, value)| (name.as_str(), value.as_str()));
        Ok(Settings::gather(adopted.chain(own.iter().copied()))?)
    }

    fn survey(&mut self, settings: Vec<(String, String)>) -> Result<Surveyed> {
        self.settings = settings;
        let settings = self.settings(&[])?;
        let provider = system::open_provider(&settings.provider)?;
        let subnets = subnets()?;
        let interfaces = system::select_rails(provider.specs(), &settings)?.into_iter().filter_map(|spec| {
            let net = *subnets.iter().find(|net| Some(net.addr()) == spec.ip)?;
            Some(Interface {
                name: spec.interface.clone(),
                net,
                offloads_udp: info::offloads_udp(&spec.interface),
            })
        });
        let interfaces: Vec<_> = interfaces.collect();
        ensure!(!interfaces.is_empty(), "provider {} has no interface with an IP address", settings.provider);
        Ok(Surveyed { interfaces, key: Key::load(&settings).0 })
    }

    /// An endpoint of its own for each link keeps that link's counters and packet size apart.
    fn open(&mut self, ip: IpAddr, only: Option<Kind>) -> Result<Opened> {
        // First, as the last endpoint may hold the only port in `port_range`.
        (self.opened, self.seqlane, self.tcp) = (None, None, None);
        let interface = ip.to_string();
        let mut own = vec![("if_include", interface.as_str()), ("if_exclude", ""), ("log", "off")];
        own.extend(only.map(|kind| match kind {
            Kind::Udp => ("links", "udp"),
            Kind::Tcp => ("links", "tcp"),
        }));
        let settings = self.settings(&own)?;
        let engine = Runtime::open(Identity::default(), settings.clone())?;
        let is_plain = Address::parse(engine.address())?.fingerprint.is_none();
        let listener =
            is_plain.then(|| listen(&[ip], &settings)).transpose().context("cannot listen on TCP")?;
        listener.iter().try_for_each(|listener| listener.set_nonblocking(true))?;
        let (address, packet_size) = (engine.address().to_vec(), engine.rails()?[0].packet_size);
        let opened =
            Opened { address, tcp: listener.as_ref().map(TcpListener::local_addr).transpose()?, packet_size };
        self.opened = Some((engine, listener));
        Ok(opened)
    }

    /// The end that does not call leaves its answer to the background thread.
    fn meet(&mut self, other: &Opened, calls: bool) -> Result<bool> {
        let (engine, _) = self.opened.take().context("nothing is open")?;
        let pipe = self.seqlane.insert(SeqlanePipe::new(engine, &other.address)?);
        Ok(calls && answers(pipe))
    }

    fn reach(&mut self, other: &Opened, dials: bool) -> Result<Reached> {
        let (engine, listener) = self.opened.take().context("nothing is open")?;
        let pipe = self.seqlane.insert(SeqlanePipe::new(engine, &other.address)?);
        let Some((listener, tcp)) = listener.zip(other.tcp) else {
            return Ok(Reached { seqlane: answers(pipe), tcp: false });
        };
        let own = listener.local_addr()?.ip();
        let connect = || if dials { dial(own, tcp) } else { accept(&listener, tcp.ip()) };
        let (has_answered, stream) = thread::scope(|scope| {
            let connecting = scope.spawn(|| within_patience(connect));
            (answers(pipe), connecting.join().ok().flatten())
        });
        self.tcp = stream.map(TcpPipe::new).transpose()?;
        Ok(Reached { seqlane: has_answered, tcp: self.tcp.is_some() })
    }
}

/// On the first of `ips` that will do, and if it can on a port that the firewall passes. Jobs take the lowest.
pub fn listen(ips: &[IpAddr], settings: &Settings) -> io::Result<TcpListener> {
    let ports = settings.port_range.clone().into_iter().flatten().rev().chain([0]);
    let addresses = ports.flat_map(|port| ips.iter().map(move |&ip| SocketAddr::new(ip, port)));
    TcpListener::bind(&Vec::from_iter(addresses)[..])
}

fn answers(pipe: &SeqlanePipe) -> bool {
    within_patience(|| pipe.engine.probe(pipe.peer).ok().filter(|&answered| answered)).is_some()
}

fn within_patience<T>(attempt: impl Fn() -> Option<T>) -> Option<T> {
    let start = Instant::now();
    loop {
        match attempt() {
            None if start.elapsed() < PATIENCE => thread::sleep(NAP),
            outcome => return outcome,
        }
    }
}

fn dial(from: IpAddr, to: SocketAddr) -> Option<TcpStream> {
    let socket = socket2::Socket::new(socket2::Domain::for_address(to), socket2::Type::STREAM, None).ok()?;
    socket.bind(&SocketAddr::new(from, 0).into()).ok()?;
    socket.connect_timeout(&to.into(), DIAL_PATIENCE).ok()?;
    Some(socket.into())
}

fn accept(listener: &TcpListener, from: IpAddr) -> Option<TcpStream> {
    listener.accept().ok().filter(|(_, caller)| caller.ip() == from).map(|(stream, _)| stream)
}

/// Each address of this host, with its subnet's length.
pub fn subnets() -> Result<Vec<IpNet>> {
    let ip = |address: Option<SockaddrStorage>| {
        let v4 = address?.as_sockaddr_in().map(|address| IpAddr::from(address.ip()));
        v4.or(address?.as_sockaddr_in6().map(|address| address.ip().into()))
    };
    let entries = nix::ifaddrs::getifaddrs().context("cannot list the interfaces")?;
    Ok(entries.filter_map(|entry| IpNet::with_netmask(ip(entry.address)?, ip(entry.netmask)?).ok()).collect())
}
