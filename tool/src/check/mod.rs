//! `seqlane check`: a coordinator has an agent on each host measure every pair, and names what is at fault.

mod agent;
mod exercise;
mod faults;
mod host;
mod keys;
mod launched;
mod link;
mod messages;
mod report;
mod rounds;
mod speed;

use std::collections::BTreeSet;
use std::process::ExitCode;
use std::time::{Duration, Instant};
use std::{env, io, thread};

use anyhow::{Result, ensure};
use clap::error::ErrorKind;
use clap::{Args, ValueHint};
use seqlane::engine::Settings;
use seqlane::system;

use self::faults::{Fault, Scope, Symptom};
use self::host::Host;
pub use self::launched::{Invitation, Place, pmi_exchange};
pub use self::messages::{Channel, Request};
use self::report::Report;
use crate::output::{Output, Progress};

/// The coordinator holds three descriptors for each, and may have only 1,024.
const MOST_HOSTS: usize = 256;

#[derive(Args)]
pub struct Options {
    /// The hosts, comma-separated. Leave it out under mpirun or srun
    #[arg(long, value_name = "A,B,C", value_delimiter = ',', value_parser = parse_host, value_hint = ValueHint::Hostname)]
    hosts: Vec<String>,
    /// The remote shell, which is run as PROGRAM HOST COMMAND [default: ssh]
    #[arg(long, value_name = "PROGRAM", requires = "hosts", value_hint = ValueHint::CommandName)]
    rsh: Option<String>,
    /// Seconds for each measurement of bandwidth, from 0.01 to 10
    #[arg(short = 'D', long, value_name = "SECONDS", default_value = "0.1", value_parser = parse_duration)]
    duration: Duration,
    /// Also print each pair's figures
    #[arg(short, long)]
    all: bool,
}

fn parse_host(text: &str) -> Result<String, &'static str> {
    match text.trim() {
        "" => Err("a host's name is empty"),
        name if name.starts_with('-') => Err("a remote shell would take this name for a flag"),
        name => Ok(name.into()),
    }
}

fn parse_duration(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.trim().parse().ok().filter(|seconds| (0.01..=10.0).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("expected seconds, from 0.01 to 10")
}

/// The hidden `seqlane agent`, which a remote shell runs.
pub fn serve() -> Result<()> {
    // A login may have left a line unfinished.
    crate::output::print("\n")?;
    agent::serve(Channel::new(io::stdin(), io::stdout()))
}

pub fn run(options: Options, output: &Output) -> Result<ExitCode> {
    let start = Instant::now();
    let mut own_key = None;
    let mut hosts = if !options.hosts.is_empty() {
        own_key = system::load_secret(&Settings::gather([])?)?.as_ref().map(keys::fingerprint);
        let mut seen = BTreeSet::new();
        let names: Vec<_> = options.hosts.iter().filter(|&name| seen.insert(name)).collect();
        check_count(names.len())?;
        let shell = host::shell_words(options.rsh.as_deref())?;
        names.into_iter().map(|name| Host::start(name, &shell)).collect::<Result<_>>()?
    } else if let Some(place) = Place::find() {
        let Some(hosts) = launched::gather(&place)? else { return Ok(ExitCode::SUCCESS) };
        check_count(hosts.len())?;
        hosts
    } else {
        let advice = "name the hosts with --hosts A,B,C, or start `seqlane check` under mpirun or srun\n";
        clap::Error::raw(ErrorKind::MissingRequiredArgument, advice).exit()
    };
    greet(&mut hosts);
    let encrypted = compare_keys(&mut hosts, own_key);
    let links = rounds::measure_all(&mut hosts, options.duration);
    let faults = rounds::judge(&links, &mut hosts, options.duration);
    let report = Report {
        hosts: hosts.iter().map(|host| host.name.clone()).collect(),
        encrypted,
        seconds: start.elapsed().as_secs_f64(),
        faults: hosts.iter().filter_map(absence).chain(faults).collect(),
        links,
        shows_pairs: options.all,
    };
    output.report(&report)?;
    Ok(if report.faults.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn check_count(hosts: usize) -> Result<()> {
    ensure!(
        (2..=MOST_HOSTS).contains(&hosts),
        "a check takes 2 to {MOST_HOSTS} different hosts, not {hosts}"
    );
    Ok(())
}

/// Our variables go along, because a remote shell passes none on. Each host reads its own files, as in a job.
fn greet(hosts: &mut [Host]) {
    let settings = Vec::from_iter(
        Settings::names().filter_map(|name| Some((name.into(), env::var(Settings::variable(name)).ok()?))),
    );
    let progress = Progress::new("starting");
    thread::scope(|scope| {
        let greetings: Vec<_> = hosts.iter_mut().map(|host| scope.spawn(|| host.greet(&settings))).collect();
        progress.follow(&greetings, |share| share);
    });
}

/// Every host must have our `own` key, or else that of the first host with any. Returns whether there is one.
fn compare_keys(hosts: &mut [Host], own: Option<u32>) -> bool {
    let first = || hosts.iter().find_map(|host| Some((host.name.clone(), host.key.fingerprint()?)));
    let (model, wanted) = own.map(|own| ("the starting host".into(), own)).or_else(first).unzip();
    for host in hosts.iter_mut().filter(|host| host.failure().is_none()) {
        if let Some(objection) = host.key.objection(model.as_deref().unwrap_or_default(), wanted) {
            host.refuse_for_key(objection);
        }
    }
    wanted.is_some()
}

fn absence(host: &Host) -> Option<Fault> {
    let what = format!("host {} could not be checked: {}", host.name, host.failure()?);
    Some(Fault {
        scope: Scope::Host,
        hosts: vec![host.name.clone()],
        network: None,
        symptom: if host.has_wrong_key { Symptom::Key } else { Symptom::Absent },
        what,
        doubt: None,
    })
}
