//! The counters. Summaries, the C ABI, MPI_T and the docs all derive from this list.

use crate::wire;

macro_rules! counters {
    ($($name:ident: $help:literal,)*) => {
        /// What one rail has done.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        pub struct Counters {
            $(#[doc = $help] pub $name: u64,)*
        }

        impl Counters {
            /// Each counter's name and help, NUL-terminated for C. New ones go at the end.
            pub const DESCRIPTIONS: &[(&str, &str)] =
                &[$((concat!(stringify!($name), "\0"), concat!($help, "\0")),)*];

            /// The values, in the order of `DESCRIPTIONS`.
            pub fn values(&self) -> [u64; Self::DESCRIPTIONS.len()] {
                [$(self.$name,)*]
            }
        }

        impl std::iter::Sum for Counters {
            fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
                all.fold(Self::default(), |a, b| Self { $($name: a.$name.wrapping_add(b.$name),)* })
            }
        }
    };
}

counters! {
    segments_sent: "Segments sent with data, resends included",
    segments_received: "Segments received with data, duplicates included",
    segments_resent: "Segments whose data had been sent before",
    bytes_sent: "Bytes of data sent, resends included",
    bytes_received: "Bytes of data received, duplicates included",
    acks_sent: "ACKs that travelled in a packet of their own",
    probes_sent: "Packets sent to prove a path, a port or a size, or to end a silence",
    duplicates: "Segments that brought nothing new",
    ecn_marks: "Packets that arrived marked as congested",
    window_cuts: "Times that a congestion window was cut",
    path_failures: "Times that a silent path's traffic was moved to another",
    send_errors: "Packets that the provider refused to send",
    dropped_version: "Packets dropped for being of another wire version",
    dropped_malformed: "Packets dropped for being truncated or malformed",
    dropped_stray: "Packets dropped for lacking the id of a live peer",
    dropped_checksum: "Packets dropped for a wrong or missing checksum",
    dropped_window: "Segments dropped for want of room in the receive window",
    bytes_read_ahead: "Bytes of large messages asked for early, while the application computed",
    ports_added: "Times that a path spread its data over one more source port",
    ports_dropped: "Times that a path left a source port for its silence or its losses",
    tcp_bytes_sent: "The part of bytes_sent that went by TCP",
    tcp_bytes_received: "The part of bytes_received that came by TCP",
    tcp_connections: "Connections to peers that were opened, by either end",
    tcp_stalls: "Times that a connection stood still, and its data went again in datagrams",
    tcp_strays: "Connections closed for not showing the id of a peer in time",
    bytes_pushed: "Bytes of large messages sent before their receiver had asked for them",
    dropped_unauthentic: "Packets and records dropped for a wrong or missing seal",
    dropped_replayed: "Sealed packets and connections dropped for having come before, or too late to tell",
}

impl Counters {
    #[cold]
    pub(super) fn count_unsound(&mut self, error: wire::Error) {
        *match error {
            wire::Error::Checksum => &mut self.dropped_checksum,
            wire::Error::Version(_) => &mut self.dropped_version,
            wire::Error::Malformed => &mut self.dropped_malformed,
            wire::Error::Unauthentic => &mut self.dropped_unauthentic,
            wire::Error::Replayed => &mut self.dropped_replayed,
        } += 1;
    }

    /// Each counter's name and value.
    pub fn named(&self) -> impl Iterator<Item = (&'static str, u64)> + use<> {
        Self::DESCRIPTIONS.iter().map(|(name, _)| name.trim_end_matches('\0')).zip(self.values())
    }
}

impl std::fmt::Display for Counters {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let pairs: Vec<_> = self.named().map(|(name, value)| format!("{name}={value}")).collect();
        f.write_str(&pairs.join(" "))
    }
}
