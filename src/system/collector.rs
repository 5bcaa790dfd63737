//! Tells `seqlane run` or `seqlane compare` what this process carried, over a connection of its own.
//!
//! The collector greets with the high half of the key, so a stranger at one of its addresses is told nothing. It gets
//! five lines: the low half, the label, the job's size and the process's number, the counters, and why a peer was
//! refused. Then it hangs up.

use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::os::fd::AsFd;
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, poll};
use socket2::{Domain, Socket, Type};

use super::{Runtime, launcher};
use crate::engine::{Engine, Error, Settings};
use crate::protocol::Peer;

/// Long enough to send a lost SYN again, twice.
const PATIENCE: Duration = Duration::from_secs(4);

pub struct Collector {
    key: u128,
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
        let lines = [(collector.key as u64).to_string(), label, size, self.counters()?.to_string(), refusal];
        if let Err(error) = collector.send(&lines.map(|line| line.replace('\n', " ") + "\n").concat()) {
            log::info!("cannot report to {:?}: {error}", collector.addresses);
        }
        Ok(())
    }
}

impl Collector {
    pub fn new(settings: &Settings) -> Option<Collector> {
        let (key, addresses) = settings.report_to.clone()?;
        Some(Collector { key, addresses, refusal: OnceLock::new() })
    }

    fn send(&self, report: &str) -> io::Result<()> {
        let stream = self.connect()?;
        stream.set_nonblocking(false)?;
        stream.set_read_timeout(Some(PATIENCE))?;
        stream.set_write_timeout(Some(PATIENCE))?;
        // A stream's writes raise no SIGPIPE.
        (&stream).write_all(report.as_bytes())?;
        stream.shutdown(Shutdown::Write)?;
        // So the job cannot end before its reports are in.
        io::copy(&mut (&stream).take(1), &mut io::sink()).map(drop)
    }

    /// Tries all addresses at once, since nothing says which of them this host can reach.
    fn connect(&self) -> io::Result<TcpStream> {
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
                let (mut stream, mut greeting) = (streams.swap_remove(at), [0; 8]);
                if stream.read_exact(&mut greeting).is_ok() && greeting == self.key.to_be_bytes()[..8] {
                    return Ok(stream);
                }
            }
        }
        Err(io::Error::other("none of them answers"))
    }
}
