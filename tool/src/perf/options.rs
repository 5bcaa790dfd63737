//! The command lines of `lat` and `bw`. The flags are perftest's.

use std::net::IpAddr;

use clap::{Args, value_parser};

use super::plan::{self, Length, Operation, Plan, Sizes, Test};

const SERVER_NOTE: &str = "Start the server first, without HOST. It serves one client and takes the client's \
                           parameters; any that it is given too must match.";

#[derive(Args)]
pub struct Common {
    /// The server's name or address; without it, be the server
    pub host: Option<String>,
    /// Message size, from 0 to 64MiB [default: 2 for lat, 65536 for bw]
    #[arg(short, long, value_name = "BYTES", value_parser = message_size)]
    size: Option<u64>,
    /// Run every power of two from 2 bytes to 8MiB
    #[arg(short, long, conflicts_with = "size")]
    all: bool,
    /// Messages of each size [default: 1000]
    #[arg(short = 'n', long, value_name = "COUNT", value_parser = value_parser!(u64).range(plan::ITERATIONS))]
    iters: Option<u64>,
    /// Run each size for this long instead
    #[arg(short = 'D', long, value_name = "SECONDS", conflicts_with = "iters",
          value_parser = value_parser!(u64).range(plan::SECONDS))]
    duration: Option<u64>,
    /// Messages in flight [default: 1 for lat, 128 for bw]
    #[arg(short, long, value_name = "COUNT", value_parser = value_parser!(u64).range(plan::DEPTHS))]
    tx_depth: Option<u64>,
    /// What to measure [default: send]
    #[arg(long, ignore_case = true)]
    op: Option<Operation>,
    /// Check every byte, at some cost in speed
    #[arg(long)]
    verify: bool,
    /// Interfaces to use, as for SEQLANE_IF_INCLUDE
    #[arg(short, long, value_name = "INTERFACES")]
    pub device: Option<String>,
    /// TCP port of the handshake; 0 lets a server pick one
    #[arg(short, long, default_value_t = 18515)]
    pub port: u16,
    /// Listen for the handshake on this address only
    #[arg(long, value_name = "ADDRESS", conflicts_with = "host")]
    pub bind: Option<IpAddr>,
    /// Go on although the two hosts' MTUs differ
    #[arg(long)]
    pub mixed_mtu: bool,
}

#[derive(Args)]
#[command(after_help = SERVER_NOTE)]
pub struct LatencyOptions {
    #[command(flatten)]
    common: Common,
    /// Print every sample too, as a histogram, on the client
    #[arg(short = 'H', long)]
    report_histogram: bool,
}

#[derive(Args)]
#[command(after_help = SERVER_NOTE)]
pub struct BandwidthOptions {
    #[command(flatten)]
    common: Common,
    /// Both ends transmit at once; the figures are their sum
    #[arg(short, long)]
    bidirectional: bool,
    /// Report in Gb/sec (10^9 bits), not MiB/sec
    #[arg(long = "report_gbits", alias = "report-gbits")]
    report_gbits: bool,
}

pub struct Options {
    pub common: Common,
    pub test: Test,
    bidirectional: bool,
    pub with_histogram: bool,
    pub in_gbits: bool,
}

impl From<LatencyOptions> for Options {
    fn from(LatencyOptions { common, report_histogram: with_histogram }: LatencyOptions) -> Self {
        Options { common, test: Test::Lat, bidirectional: false, with_histogram, in_gbits: false }
    }
}

impl From<BandwidthOptions> for Options {
    fn from(BandwidthOptions { common, bidirectional, report_gbits: in_gbits }: BandwidthOptions) -> Self {
        Options { common, test: Test::Bw, bidirectional, with_histogram: false, in_gbits }
    }
}

impl Options {
    /// What a client asks for.
    pub fn plan(&self) -> Plan {
        let (size, depth) = if self.test == Test::Lat { (2, 1) } else { (65536, 128) };
        self.imposed_on(&Plan {
            test: self.test,
            operation: Operation::Send,
            sizes: Sizes::One(size),
            length: Length::Iterations(1000),
            depth,
            bidirectional: false,
            verify: false,
        })
    }

    /// `plan`, changed wherever this command line has a say.
    pub fn imposed_on(&self, plan: &Plan) -> Plan {
        let given = &self.common;
        let length = given.iters.map(Length::Iterations).or(given.duration.map(Length::Seconds));
        Plan {
            test: self.test,
            operation: given.op.unwrap_or(plan.operation),
            sizes: if given.all { Sizes::All } else { given.size.map_or(plan.sizes, Sizes::One) },
            length: length.unwrap_or(plan.length),
            depth: given.tx_depth.unwrap_or(plan.depth),
            bidirectional: self.bidirectional || plan.bidirectional,
            verify: given.verify || plan.verify,
        }
    }
}

fn message_size(text: &str) -> Result<u64, &'static str> {
    Some(crate::parse_size(text)?).filter(|size| plan::SIZES.contains(size)).ok_or("the most is 64MiB")
}
