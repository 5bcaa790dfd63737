//! The timed tests. They are the same over seqlane and over TCP, and both poll, as MPI does.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, IoSlice, Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail, ensure};
use seqlane::engine::{Error, Upcall, Urgency};
use seqlane::protocol::{Access, Peer, Target};
use seqlane::system::{Runtime, Span};

use super::messages::Test;

const END: usize = 0;
const SMALL: usize = 8;
/// A few packets, so that most are of full size.
const TRICKLE: usize = 5000;
const TRICKLE_TRIPS: usize = 1000;
const LONGEST_TRICKLE: Duration = Duration::from_millis(500);
const LARGE: usize = 124_000;
const MOST_IN_FLIGHT: usize = 64;
const STALL: Duration = Duration::from_secs(2);

static PAYLOAD: [u8; LARGE] = [0; LARGE];

/// Carries messages of which only the lengths matter.
pub trait Pipe {
    /// Does not wait.
    fn send(&mut self, len: usize) -> Result<()>;
    /// Makes progress, and returns the next message's length if it has come.
    fn poll(&mut self) -> Result<Option<usize>>;

    fn receive(&mut self) -> Result<usize> {
        let start = Instant::now();
        loop {
            if let Some(len) = self.poll()? {
                return Ok(len);
            }
            ensure!(start.elapsed() < STALL, "no message got through for {STALL:?}");
            // Several agents may share a core.
            std::thread::yield_now();
        }
    }
}

pub fn lead(pipe: &mut dyn Pipe, test: Test) -> Result<f64> {
    // The other end may be late, which is no part of any figure.
    round_trip(pipe, SMALL)?;
    let figure = match test {
        Test::Latency(length) => half_round_trip(pipe, SMALL, length, usize::MAX)?,
        Test::Trickle => half_round_trip(pipe, TRICKLE, LONGEST_TRICKLE, TRICKLE_TRIPS)?,
        Test::Bandwidth(length) => bandwidth(pipe, length)?,
    };
    round_trip(pipe, END)?;
    Ok(figure)
}

pub fn follow(pipe: &mut dyn Pipe) -> Result<()> {
    loop {
        let len = pipe.receive()?;
        pipe.send(if len == LARGE { SMALL } else { len })?;
        if len == END {
            return pipe.poll().map(drop);
        }
    }
}

fn round_trip(pipe: &mut dyn Pipe, len: usize) -> Result<Duration> {
    let start = Instant::now();
    pipe.send(len)?;
    pipe.receive()?;
    Ok(start.elapsed())
}

fn half_round_trip(pipe: &mut dyn Pipe, len: usize, length: Duration, most: usize) -> Result<f64> {
    let (start, mut trips) = (Instant::now(), Vec::new());
    while trips.is_empty() || (start.elapsed() < length && trips.len() < most) {
        trips.push(round_trip(pipe, len)?);
    }
    trips.sort();
    Ok(trips[(trips.len() - 1) / 2].as_secs_f64() * 1e6 / 2.0)
}

/// What is in flight cannot be called back, so it grows only with what has arrived. A slow link then ends on time.
fn bandwidth(pipe: &mut dyn Pipe, length: Duration) -> Result<f64> {
    let (start, mut sent, mut arrived) = (Instant::now(), 0, 0);
    loop {
        while (sent == 0 || start.elapsed() < length)
            && sent - arrived < (2 + arrived / 4).min(MOST_IN_FLIGHT)
        {
            pipe.send(LARGE)?;
            sent += 1;
        }
        if arrived == sent {
            return Ok((arrived * LARGE * 8) as f64 / start.elapsed().as_secs_f64() / 1e9);
        }
        pipe.receive()?;
        arrived += 1;
    }
}

/// The tags of a message that comes whole, and of the key to a large one.
const WHOLE: u8 = 0;
const ANNOUNCED: u8 = 1;

/// As under MPI, a small message is copied at once, and the receiver of a large one gets it. Sent whole, a large one
/// would cost a copy that neither a job nor TCP makes.
pub struct SeqlanePipe {
    /// First, so that it stops before `buffer` is freed.
    pub engine: Runtime<()>,
    pub peer: Peer,
    payload_key: u64,
    /// Only the engine touches its bytes.
    buffer: Vec<u8>,
    unsent: VecDeque<usize>,
    announced: Vec<u64>,
    arrived: VecDeque<usize>,
}

impl SeqlanePipe {
    pub fn new(engine: Runtime<()>, address: &[u8]) -> Result<SeqlanePipe> {
        // SAFETY: the bytes are static, and a get only reads them.
        let payload_key = engine.register(unsafe { Span::new(PAYLOAD.as_ptr(), LARGE) }, Access::GET)?;
        let (peer, buffer) = (engine.add_peer(address)?, vec![0; LARGE]);
        let (unsent, announced, arrived) = Default::default();
        Ok(SeqlanePipe { engine, peer, payload_key, buffer, unsent, announced, arrived })
    }

    fn flush(&mut self) -> Result<()> {
        let key = self.payload_key.to_le_bytes();
        while let Some(&len) = self.unsent.front() {
            let (tag, bytes) = if len < LARGE { (WHOLE, &PAYLOAD[..len]) } else { (ANNOUNCED, &key[..]) };
            // SAFETY: the bytes are copied before the call returns.
            let span = unsafe { Span::new(bytes.as_ptr(), bytes.len()) };
            match self.engine.send_copy(self.peer, tag, &[span], Urgency::Normal) {
                Err(Error::Again) => break,
                sent => sent?,
            }
            self.unsent.pop_front();
        }
        Ok(())
    }
}

impl Pipe for SeqlanePipe {
    fn send(&mut self, len: usize) -> Result<()> {
        self.unsent.push_back(len);
        self.flush()
    }

    fn poll(&mut self) -> Result<Option<usize>> {
        self.flush()?;
        let mut ending = None;
        if self.arrived.is_empty() {
            self.engine.progress(|upcall| match upcall {
                Upcall::Fragment { tag: ANNOUNCED, data, .. } => {
                    self.announced.extend(data.first_chunk().copied().map(u64::from_le_bytes))
                }
                Upcall::Fragment { data, .. } => self.arrived.push_back(data.len()),
                Upcall::Completed { result: Ok(_), .. } => self.arrived.push_back(LARGE),
                Upcall::Completed { result: Err(failure), .. } => _ = ending.get_or_insert(failure.into()),
                Upcall::PeerEnded { report, .. } => ending = Some(anyhow!("{report}")),
                Upcall::Silent { .. } => {}
            })?;
        }
        for key in self.announced.drain(..) {
            // SAFETY: the buffer outlives the engine, which alone uses it.
            let span = unsafe { Span::new(self.buffer.as_mut_ptr(), LARGE) };
            self.engine.get(Target { peer: self.peer, key, offset: 0 }, span, ())?;
        }
        ending.map_or_else(|| Ok(self.arrived.pop_front()), Err)
    }
}

const HEADER: usize = size_of::<u32>();

/// Each message is its length, and then that many zeros.
pub struct TcpPipe {
    stream: TcpStream,
    unsent: VecDeque<usize>,
    /// How much of the first of those has left, header included.
    written: usize,
    buffer: Vec<u8>,
    /// Where the bytes lie that have been read and not yet returned.
    unread: std::ops::Range<usize>,
}

/// The count of a read or a write that did not have to wait.
fn unless_blocked(result: io::Result<usize>) -> Result<usize> {
    match result {
        Ok(0) => bail!("the connection was closed"),
        Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(0),
        other => Ok(other?),
    }
}

impl TcpPipe {
    pub fn new(stream: TcpStream) -> io::Result<TcpPipe> {
        stream.set_nodelay(true)?;
        stream.set_nonblocking(true)?;
        Ok(TcpPipe {
            stream,
            unsent: VecDeque::new(),
            written: 0,
            buffer: vec![0; HEADER + LARGE],
            unread: 0..0,
        })
    }

    fn flush(&mut self) -> Result<()> {
        while let Some(&len) = self.unsent.front() {
            let header = (len as u32).to_le_bytes();
            let (head, body) = (self.written.min(HEADER), self.written.saturating_sub(HEADER));
            let parts = [IoSlice::new(&header[head..]), IoSlice::new(&PAYLOAD[body..len])];
            self.written += unless_blocked(self.stream.write_vectored(&parts))?;
            if self.written < HEADER + len {
                break;
            }
            self.unsent.pop_front();
            self.written = 0;
        }
        Ok(())
    }

    fn take_message(&mut self) -> Option<usize> {
        let (header, body) = self.buffer[self.unread.clone()].split_first_chunk()?;
        let len = Some(u32::from_le_bytes(*header) as usize).filter(|&len| len <= body.len())?;
        self.unread.start += HEADER + len;
        Some(len)
    }
}

impl Pipe for TcpPipe {
    fn send(&mut self, len: usize) -> Result<()> {
        self.unsent.push_back(len);
        self.flush()
    }

    fn poll(&mut self) -> Result<Option<usize>> {
        self.flush()?;
        if let Some(len) = self.take_message() {
            return Ok(Some(len));
        }
        if self.unread.start > 0 {
            self.buffer.copy_within(self.unread.clone(), 0);
            self.unread = 0..self.unread.len();
        }
        self.unread.end += unless_blocked(self.stream.read(&mut self.buffer[self.unread.end..]))?;
        Ok(self.take_message())
    }
}
