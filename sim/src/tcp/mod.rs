//! A small TCP, whose segments cross the same network as datagrams do. It imitates what the engine can see of Linux's.

mod connector;
mod kernel;
mod stream;

pub use self::connector::TcpConnector;
pub use self::kernel::Kernel;
pub use self::stream::HEADER;

/// One end of a connection.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct EndId {
    /// The host that connected, and how many connections it had made.
    connection: (usize, u32),
    is_acceptor: bool,
    is_narrow: bool,
}

impl EndId {
    fn other(self) -> EndId {
        EndId { is_acceptor: !self.is_acceptor, ..self }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Segment {
    to: EndId,
    kind: Kind,
}

#[derive(Clone, Copy, Debug)]
pub enum Kind {
    Syn,
    SynAck,
    /// Each transmission has a new `number`. Without bytes or a FIN it probes a closed window.
    Data {
        number: u64,
        offset: u64,
        is_fin: bool,
    },
    /// `number` is that of the segment which it answers, and stands for selective ACKs. `limit` ends the window.
    Ack {
        number: u64,
        received: u64,
        limit: u64,
    },
    Reset,
}

impl Segment {
    /// The answer of a host that has no such connection, or of a firewall that refuses it.
    pub fn refusal(self) -> Option<Segment> {
        let wants_answer = !matches!(self.kind, Kind::Ack { .. } | Kind::Reset);
        wants_answer.then_some(Segment { to: self.to.other(), kind: Kind::Reset })
    }
}
