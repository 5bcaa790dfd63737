//! Tells `seqlane run` or `seqlane compare` what this process carried, over a connection of its own.
//!
//! The collector greets with the high half of the job's token, so a stranger at one of its addresses is told nothing.
//! With a key, a [`SealedChannel`] takes the place of that greeting. The collector gets five lines: the low half, the
//! label, the job's size and the process's number, the counters, and why a peer was refused. Then it hangs up.

use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::os::fd::AsFd;
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, poll};
use socket2::{Domain, Socket, Type};

use super::{Runtime, SealedChannel, launcher};
use crate::engine::{Engine, Error, Settings};
use crate::protocol::Peer;
use crate::seal::Secret;

/// Long enough to send a lost SYN again, twice.
const PATIENCE: Duration = Duration::from_secs(4);

pub struct Collector {
    token: u128,
    secret: Option<Secret>,
    addresses: Vec<SocketAddr>,
    /// The first. An MPI reaches such a peer by another transport.
    refusal: OnceLock<String>,
}

impl<T> Runtime<T> {
    /// As [`Engine::add_peer`].
    pub fn add_peer(&self, address: &[u8]) -> Result<Peer, Error> {
        Engine::add_peer(self, address).inspect_err(|error| {
            if let Some(collector) = &self.collector {
                collector.refusal.get_or_init(|| error.to_string());
            }
        })
    }

    /// A collector that cannot be reached costs the job some time, and nothing else.
    pub(super) fn report_to_collector(&self) -> Result<(), Error> {
        let Some(collector) = &self.collector else { return Ok(()) };
        let label = self.inspect(|transport| transport.address().label.clone())?;
        let size = format!("{} {}", launcher::size().unwrap_or(0), std::process::id());
        let refusal = collector.refusal.get().cloned().unwrap_or_default();
        let lines =
            [(collector.token as u64).to_string(), label, size, self.counters()?.to_string(), refusal];
        if let Err(error) = collector.send(&lines.map(|line| line.replace('\n', " ") + "\n").concat()) {
            log::info!("cannot report to {:?}: {error}", collector.addresses);
        }
        Ok(())
    }
}

impl Collector {
    pub fn new(settings: &Settings, secret: Option<&Secret>) -> Option<Collector> {
        let (token, addresses) = settings.report_to.clone()?;
        Some(Collector { token, secret: secret.cloned(), addresses, refusal: OnceLock::new() })
    }

    fn tell(&self, mut stream: &TcpStream, report: &str) -> io::Result<()> {
        stream.set_nonblocking(false)?;
        stream.set_read_timeout(Some(PATIENCE))?;
        stream.set_write_timeout(Some(PATIENCE))?;
        // A stream's writes raise no SIGPIPE.
        if let Some(secret) = &self.secret {
            return SealedChannel::open(stream, super::Role::Client, secret)?.write_all(report.as_bytes());
        }
        let mut greeting = [0; 8];
        stream.read_exact(&mut greeting)?;
        if greeting != self.token.to_be_bytes()[..8] {
            return Err(io::Error::other("a stranger answers"));
        }
        stream.write_all(report.as_bytes())
    }

    /// Tries all addresses at once, since nothing says which of them this host can reach.
    fn send(&self, report: &str) -> io::Result<()> {
        let begin = |&address: &SocketAddr| {
            let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None).ok()?;
            let failure = socket.connect(&address.into()).err();
            failure.is_none_or(|it| it.raw_os_error() == Some(libc::EINPROGRESS)).then(|| socket.into())
        };
        let mut streams: Vec<TcpStream> = self.addresses.iter().filter_map(begin).collect();
        let deadline = Instant::now() + PATIENCE;
        while !streams.is_empty() && Instant::now() < deadline {
            let mut fds: Vec<_> =
                streams.iter().map(|it| PollFd::new(it.as_fd(), PollFlags::POLLIN)).collect();
            match poll(&mut fds, 100u8) {
                Ok(_) | Err(Errno::EINTR) => {}
                Err(error) => return Err(error.into()),
            }
            if let Some(at) = fds.iter().position(|fd| fd.any() == Some(true)) {
                let stream = streams.swap_remove(at);
                if self.tell(&stream, report).is_ok() {
                    stream.shutdown(Shutdown::Write)?;
                    // So the job cannot end before its reports are in.
                    return io::copy(&mut (&stream).take(1), &mut io::sink()).map(drop);
                }
            }
        }
        Err(io::Error::other("none of them answers"))
    }
}
