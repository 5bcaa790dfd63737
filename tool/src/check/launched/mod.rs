//! A check under mpirun or srun: rank 0 coordinates, and one rank on each host is that host's agent.

mod folder;
mod pmi;
mod pmix;
mod sealed;

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, TcpListener, TcpStream, ToSocketAddrs};
use std::time::{Duration, Instant};
use std::{env, io, thread};

use anyhow::{Context, Result};
use seqlane::engine::Settings;
use seqlane::system;
use serde::{Deserialize, Serialize};

pub use self::pmi::exchange as pmi_exchange;
use self::sealed::{Connection, Secrets};
use super::agent;
use super::host::Host;
use super::keys::{self, Key};
use super::messages::Channel;
use crate::output;

/// How long the ranks have to find rank 0.
const PATIENCE: Duration = Duration::from_secs(20);
const DIAL_PATIENCE: Duration = Duration::from_millis(1500);
/// Anyone can connect. So only this many callers are heard at once, and each has this long to give the secret.
const MOST_CALLERS: usize = 128;
const CALLER_PATIENCE: Duration = Duration::from_secs(3);
const NAP: Duration = Duration::from_millis(1);
/// So many fit in the 1,024 bytes of a PMI value.
const MOST_ADDRESSES: usize = 16;

/// A launcher's own way to give every rank the text of rank 0. `None` where it is not on offer.
type Broadcast = fn(Option<&str>) -> Option<Result<String>>;

pub struct Place {
    rank: u32,
    size: u32,
    own_way: Broadcast,
}

/// Where rank 0 waits. Only the job's own processes learn the secret.
pub struct Invitation {
    secret: u128,
    /// The fingerprint of rank 0's key.
    key: Option<u32>,
    port: u16,
    /// Its name, which leads to the network that the launcher itself uses, and then its addresses.
    hosts: Vec<String>,
}

#[derive(Serialize, Deserialize)]
struct Arrival {
    /// The invitation's, as another job of the user's has the same key.
    secret: String,
    rank: u32,
    host: String,
    /// Why its key keeps it out.
    objection: Option<String>,
}

impl Place {
    /// Slurm's come last, because they also describe the helpers that an mpirun starts through srun.
    pub fn find() -> Option<Place> {
        let number = |name| env::var(name).ok()?.parse().ok();
        let launchers: [(_, _, Broadcast); 3] = [
            ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", pmix::broadcast),
            ("PMI_RANK", "PMI_SIZE", pmi::broadcast),
            ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", pmix::broadcast),
        ];
        let read = |(rank, size, own_way)| Some(Place { rank: number(rank)?, size: number(size)?, own_way });
        launchers.into_iter().find_map(read)
    }

    /// Gives every rank the `text` of rank 0.
    fn broadcast(&self, text: Option<&str>) -> Result<(String, Option<folder::Note>)> {
        (self.own_way)(text).map_or_else(|| folder::broadcast(text), |text| Ok((text?, None)))
    }
}

impl Invitation {
    pub fn to_text(&self) -> String {
        let key = self.key.map(|key| key.to_string()).unwrap_or_default();
        format!("{},{key},{},{}", self.secret, self.port, self.hosts.join(","))
    }

    pub fn parse(text: &str) -> Option<Invitation> {
        let mut words = text.split(',');
        let (secret, key, port) = (words.next()?.parse().ok()?, words.next()?, words.next()?.parse().ok()?);
        let key = (!key.is_empty()).then(|| key.parse()).transpose().ok()?;
        Some(Invitation { secret, key, port, hosts: words.map(String::from).collect() })
    }
}

fn host_name() -> Result<String> {
    Ok(std::fs::read_to_string("/proc/sys/kernel/hostname")
        .context("cannot read this host's name")?
        .trim()
        .into())
}

/// The hosts, for rank 0. Any other rank has done its part by the time that this returns.
pub fn gather(place: &Place) -> Result<Option<Vec<Host>>> {
    if place.rank > 0 {
        let invitation =
            Invitation::parse(&place.broadcast(None)?.0).context("rank 0's address is malformed")?;
        // To fail would make the launcher end the job, before rank 0 has named this rank.
        if let Err(error) = attend(&invitation, place.rank) {
            output::note(format_args!("rank {} on {}: {error:#}", place.rank, host_name()?));
        }
        return Ok(None);
    }
    let any = [Ipv6Addr::UNSPECIFIED.into(), Ipv4Addr::UNSPECIFIED.into()];
    let settings = Settings::gather([]).context(host_name()?)?;
    let users_secret = system::load_secret(&settings).context(host_name()?)?;
    let mut secret = [0; 16];
    getrandom::fill(&mut secret).ok().context("no random numbers")?;
    let listener = agent::listen(&any, &settings).context("cannot listen for the other ranks")?;
    let is_link_local = |ip: &IpAddr| matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local());
    let ips = agent::subnets()?
        .into_iter()
        .map(|net| net.addr())
        .filter(|ip| !ip.is_loopback() && !is_link_local(ip));
    let invitation = Invitation {
        secret: u128::from_le_bytes(secret),
        key: users_secret.as_ref().map(keys::fingerprint),
        port: listener.local_addr()?.port(),
        hosts: [host_name()?].into_iter().chain(ips.take(MOST_ADDRESSES).map(|ip| ip.to_string())).collect(),
    };
    let _note = place.broadcast(Some(&invitation.to_text()))?;
    admit(listener, invitation.secret, Secrets::new(invitation.secret, users_secret), place.size).map(Some)
}

fn attend(invitation: &Invitation, rank: u32) -> Result<()> {
    let Invitation { secret, key: wanted, port, hosts } = invitation;
    // With bad settings, it is this host's agent that says so, or else the lack of the key.
    let (key, users_secret) = match Settings::gather([]) {
        Ok(settings) => Key::load(&settings),
        Err(error) => (wanted.map_or(Key::None, |_| Key::Unusable(error.to_string())), None),
    };
    let objection = key.objection(hosts.first().map_or("rank 0", String::as_str), *wanted);
    let is_fit = objection.is_none();
    let secrets = Secrets::new(*secret, users_secret.filter(|_| is_fit));
    let addresses = hosts.iter().filter_map(|host| (host.as_str(), *port).to_socket_addrs().ok()).flatten();
    let join = |address| {
        let stream = TcpStream::connect_timeout(&address, DIAL_PATIENCE)?;
        stream.set_read_timeout(Some(PATIENCE))?;
        let mut channel = Connection::call(stream, &secrets)?;
        let (secret, objection) = (secret.to_string(), objection.clone());
        channel.send(Ok(Arrival { secret, rank, host: host_name()?, objection }))?;
        let is_needed: bool = channel.receive(PATIENCE)??;
        anyhow::Ok((is_needed && is_fit).then_some(channel))
    };
    let joined = addresses.map(join).find_map(Result::ok);
    let joined =
        joined.with_context(|| format!("cannot reach rank 0 at TCP port {port} of {}", hosts.join(", ")))?;
    joined.map_or(Ok(()), agent::serve)
}

/// The first rank to come from each host stays. The ranks that never come are one absent host each.
/// The port closes on return.
fn admit(listener: TcpListener, secret: u128, secrets: Secrets, size: u32) -> Result<Vec<Host>> {
    listener.set_nonblocking(true)?;
    let ((from_agent, to_us), (from_us, to_agent)) = (io::pipe()?, io::pipe()?);
    thread::spawn(|| agent::serve(Channel::new(from_us, to_us)));
    let mut ranks =
        BTreeMap::from([(0, Some(Host::new(host_name()?, Ok(Channel::new(from_agent, to_agent)))))]);

    let (deadline, mut callers) = (Instant::now() + PATIENCE, Vec::new());
    while ranks.len() < size as usize && Instant::now() < deadline {
        let streams = listener.incoming().map_while(Result::ok).take(MOST_CALLERS - callers.len());
        callers.extend(
            streams.filter_map(|stream| Some((Connection::answer(stream, &secrets).ok()?, Instant::now()))),
        );
        thread::sleep(NAP);
        for ((mut channel, connection), since) in std::mem::take(&mut callers) {
            match channel.receive(Duration::ZERO) {
                Ok(Ok(Arrival { secret: given, rank, host, objection }))
                    if given.parse() == Ok(secret)
                        && (objection.is_some() || connection.has_users_key() == secrets.has_users()) =>
                {
                    let is_needed = ranks.values().flatten().all(|known| known.name != host);
                    if channel.send(Ok(is_needed)).is_ok() {
                        let mut host = Host::new(host, Ok(channel));
                        objection.into_iter().for_each(|objection| host.refuse_for_key(objection));
                        ranks.insert(rank, is_needed.then_some(host));
                    }
                }
                Err(_) if since.elapsed() < CALLER_PATIENCE => callers.push(((channel, connection), since)),
                _ => {}
            }
        }
    }
    let absent =
        |rank| Some(Host::new(format!("of rank {rank}"), Err("it did not reach rank 0 over TCP".into())));
    Ok((0..size).filter_map(|rank| ranks.remove(&rank).unwrap_or_else(|| absent(rank))).collect())
}
