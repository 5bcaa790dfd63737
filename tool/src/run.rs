//! `seqlane run`: starts a job on seqlane, and says what carried it.

use std::io;
use std::process::ExitCode;

use anyhow::Result;
use clap::Args;
use serde::Serialize;

use crate::check::Place;
use crate::job::{self, Carrier, Collector, Job, Launch, Setup, Traffic};
use crate::output::{self, Output};

#[derive(Args)]
pub struct Options {
    /// Print the plain command that would be run, and run nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    job: job::Options,
}

#[derive(Serialize)]
struct Report<'a> {
    #[serde(flatten)]
    setup: Setup,
    #[serde(flatten)]
    launch: &'a Launch,
    #[serde(flatten)]
    outcome: Option<Outcome>,
}

#[derive(Serialize)]
struct Outcome {
    status: u8,
    #[serde(flatten)]
    traffic: Traffic,
}

pub fn run(options: Options, output: &Output) -> Result<ExitCode> {
    let job = Job::new(options.job)?;
    let collector = (!options.dry_run).then(|| job.collector()).transpose()?;
    let launch = job.over_seqlane(collector.as_ref());
    launch.overruled.iter().for_each(|flag| output::note(format_args!("leaving out `{flag}`")));
    if options.dry_run {
        output.text(&launch)?;
    }
    let outcome = collector.map(|collector| watch(&job, &launch, collector, output)).transpose()?;
    let status = outcome.as_ref().map_or(0, |outcome| outcome.status);
    output.json(&Report { setup: job.setup(), launch: &launch, outcome })?;
    Ok(status.into())
}

fn watch(job: &Job, launch: &Launch, collector: Collector, output: &Output) -> Result<Outcome> {
    let mut command = launch.command();
    if output.is_json() {
        command.stdout(io::stderr());
    }
    let ending = job::supervise(command, None, |_| {})?;
    // A job that fails has not made all its reports, and has its own last words.
    let has_finished = ending.status.success() && !ending.was_interrupted;
    // Started by the launcher, as in a container, we see only one rank of many.
    let is_whole_job = job.has_launcher() || Place::find().is_none();
    let traffic = collector.conclude(has_finished && is_whole_job)?;
    let is_news = match traffic.carrier {
        Carrier::Tcp | Carrier::Both | Carrier::Unknown => has_finished,
        Carrier::Seqlane | Carrier::Nothing => has_finished && is_whole_job,
    };
    if is_news {
        output::note(format_args!("{}: {traffic}", job.setup()));
    }
    Ok(Outcome { status: ending.code(), traffic })
}
