//! `seqlane sim`: the command line of the fabric simulator.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum};
use seqlane::system::Choices;
use seqlane_sim::{Cable, HostSpec, Net, NetFile, Script, Traffic, simulate};

use crate::output::{Output, Progress};

#[derive(Args)]
#[command(after_help = "SEQLANE_LINKS, SEQLANE_PATH_POLICY, SEQLANE_CHECKSUM, SEQLANE_PEER_TIMEOUT, \
                  SEQLANE_SOCKET_BUFFER and SEQLANE_SOURCE_PORTS apply to the simulated hosts. Without \
                  SEQLANE_LINKS they use only UDP, unless the script has a fault of one link.")]
pub struct Options {
    /// A net file, in ibsim's format; without it, a fat tree of 25 Gbit/s cables
    #[arg(required_unless_present = "hosts")]
    net: Option<PathBuf>,
    /// How many hosts take part [default: all of the net's]
    #[arg(long, value_name = "COUNT")]
    hosts: Option<usize>,
    /// Who sends to whom
    #[arg(long, default_value = "all-to-all", ignore_case = true)]
    pattern: Pattern,
    /// Message size
    #[arg(short, long, value_name = "BYTES", default_value = "64KiB", value_parser = crate::parse_size)]
    size: u64,
    /// Messages from each sender to each of its receivers
    #[arg(short = 'n', long, value_name = "COUNT", default_value_t = 10)]
    rounds: usize,
    /// A script of faults, in the words of ibsim's console
    #[arg(long, value_name = "FILE")]
    script: Option<PathBuf>,
    /// The same seed replays the same run
    #[arg(long, default_value_t = 1)]
    seed: u64,
}

#[derive(Clone, Copy, ValueEnum)]
enum Pattern {
    /// The first host sends to the last
    Pair,
    /// Every other host sends to the first
    Incast,
    /// Every host sends to every other
    #[value(alias = "alltoall")]
    AllToAll,
    /// Each host sends to its six neighbours in a torus
    Halo,
}

impl From<Pattern> for seqlane_sim::Pattern {
    fn from(pattern: Pattern) -> Self {
        match pattern {
            Pattern::Pair => Self::Pair,
            Pattern::Incast => Self::Incast,
            Pattern::AllToAll => Self::AllToAll,
            Pattern::Halo => Self::Halo,
        }
    }
}

/// Where no variable is set, the simulator's own default stands: that of a stock host. The settings files
/// describe this host, and would keep a run from being repeated on another.
fn host_spec(script: &Script) -> Result<HostSpec> {
    let choices = Choices::of_variables();
    let (settings, is_set) = (choices.settings()?, |name| choices.value(name).is_some());
    let mut spec =
        HostSpec { path_policy: settings.path_policy, checksum: settings.checksum, ..HostSpec::default() };
    spec.source_ports = settings.ports_on_a_rail();
    if is_set("links") || script.tells_links_apart() {
        spec.links = settings.links;
    }
    if is_set("peer_timeout") {
        spec.peer_timeout = (!settings.peer_timeout.is_zero()).then(|| settings.peer_timeout.into());
    }
    if is_set("socket_buffer") {
        // Linux reports twice what it grants.
        spec.socket_buffer = 2 * settings.socket_buffer;
    }
    Ok(spec)
}

pub fn run(options: Options, output: &Output) -> Result<()> {
    let Options { net, hosts, pattern, size, rounds, script: script_path, seed } = options;
    let NetFile { net, mut script } = match net {
        Some(path) => NetFile::read(&path)?,
        None => NetFile {
            net: Net::fat_tree(hosts.unwrap_or(0), Cable::gigabits(25))
                .with_context(|| format!("a fat tree has 2 to {} hosts", Net::LARGEST_FAT_TREE))?,
            script: Script::default(),
        },
    };
    if let Some(path) = script_path {
        script.append_file(&path, &net)?;
    }
    let traffic = Traffic { pattern: pattern.into(), hosts, size: size.try_into()?, rounds };
    let progress = Progress::new("simulating");
    let show = move |delivered: usize, total: usize| progress.show(delivered as f64 / total as f64);
    let report = simulate(&net, &script, &traffic, host_spec(&script)?, seed, show)?;
    output.report(&report)?;
    ensure!(report.is_success(), "not every message was delivered");
    Ok(())
}
