//! `seqlane compare`: a job over TCP and over seqlane by turns.

mod statistics;

use std::collections::VecDeque;
use std::ffi::OsString;
use std::fmt::{self, Display, Formatter};
use std::fs::File;
use std::io::{self, Seek};
use std::os::fd::AsFd;
use std::process::Stdio;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use clap::builder::NonEmptyStringValueParser;
use clap::{Args, ValueHint, value_parser};
use serde::Serialize;

use self::statistics::{SpeedUp, Times};
use crate::job::{self, Carrier, Job, Launch, Lines, Setup, Traffic};
use crate::output::{self, Output, Progress, Table};

/// How much of a failed run's output is shown.
const LAST_LINES: usize = 30;

#[derive(Args)]
pub struct Options {
    /// How often to run the job over each
    #[arg(long, default_value_t = 5, value_parser = value_parser!(u16).range(2..=1000))]
    rounds: u16,
    /// Take the time that the job prints after this text, in place of the whole command's
    #[arg(long, value_name = "TEXT", value_parser = NonEmptyStringValueParser::new())]
    time_after: Option<String>,
    /// The job, such as: mpirun -n 8 ./app
    #[arg(required = true, trailing_var_arg = true, value_hint = ValueHint::CommandWithArguments)]
    command: Vec<OsString>,
}

#[derive(Serialize)]
struct Run {
    round: u16,
    time: f64,
    #[serde(flatten)]
    traffic: Traffic,
}

#[derive(Serialize)]
struct Report {
    #[serde(flatten)]
    setup: Setup,
    time_after: Option<String>,
    /// In the order in which they ran.
    runs: Vec<Run>,
    tcp: Times,
    seqlane: Times,
    speed_up: SpeedUp,
}

pub fn run(options: Options, output: &Output) -> Result<()> {
    let job = Job::new(options.command)?;
    let mut turns = [(Carrier::Seqlane, job.over_seqlane(true)), (Carrier::Tcp, job.over_tcp())];
    turns[0].1.overruled.iter().for_each(|flag| output::note(format_args!("leaving out `{flag}`")));
    if let Some(name) = job.missing_tcp_interface() {
        output::note(format_args!(
            "TCP may take another network, as it does not heed if_include or if_exclude. Set {name}, which \
             both follow, in their place"
        ));
    }
    let (progress, mut runs) = (Progress::new(format_args!("{} runs", 2 * options.rounds)), Vec::new());
    for round in 1..=options.rounds {
        for (carrier, launch) in &turns {
            let tick = || progress.show(runs.len() as f64 / f64::from(2 * options.rounds));
            let name = if *carrier == Carrier::Tcp { "TCP" } else { "seqlane" };
            let (time, traffic) = take_turn(&job, *carrier, launch, options.time_after.as_deref(), tick)
                .with_context(|| format!("in round {round}, over {name}"))?;
            ensure!(
                traffic.hosts != 1 || !job.shares_memory_beside_tcp(),
                "there is nothing to compare: all ranks were on one host, where they would not use TCP"
            );
            runs.push(Run { round, time, traffic });
        }
        // Neither always inherits the other's warm caches.
        turns.reverse();
    }
    drop(progress);
    let [tcp, seqlane] = [Carrier::Tcp, Carrier::Seqlane].map(|carrier| {
        runs.iter().filter(|run| run.traffic.carrier == carrier).map(|run| run.time).collect::<Vec<_>>()
    });
    output.report(&Report {
        setup: job.setup(),
        time_after: options.time_after,
        runs,
        speed_up: SpeedUp::of(&tcp, &seqlane),
        tcp: Times::of(&tcp),
        seqlane: Times::of(&seqlane),
    })
}

/// Fails unless the job succeeds, and `carrier` alone carries it.
fn take_turn(
    job: &Job,
    carrier: Carrier,
    launch: &Launch,
    label: Option<&str>,
    tick: impl Fn(),
) -> Result<(f64, Traffic)> {
    let (mut command, (reader, writer)) = (launch.command(), io::pipe()?);
    command.stdin(input()?).stdout(writer.try_clone()?).stderr(writer);
    let (mut lines, mut listener) = (Lines::default(), job.listener());
    let (mut last_lines, mut printed) = (VecDeque::new(), None);
    let mut take = |line: &[u8]| {
        let own = String::from_utf8_lossy(listener.hear(line)).into_owned();
        printed = label.and_then(|label| number_after(label, &own)).or(printed);
        last_lines.extend(Some(own).filter(|own| !own.is_empty()));
        last_lines.drain(..last_lines.len().saturating_sub(LAST_LINES));
    };
    let start = Instant::now();
    let ending = job::supervise(command, reader, |piece| {
        // Nobody waits for an unfinished line here, and its number may be still to come.
        if !piece.is_empty() {
            lines.feed(piece, &mut take);
        }
        tick();
    })?;
    let elapsed = start.elapsed().as_secs_f64();
    lines.feed(&[], &mut take);

    let ended_with =
        || format!("Its output ended with:\n{}", String::from_iter(last_lines.clone()).trim_end());
    ensure!(!ending.was_interrupted, "interrupted");
    ensure!(ending.status.success(), "the job failed with status {}. {}", ending.code(), ended_with());
    let mut traffic = listener.conclude();
    if carrier == Carrier::Tcp {
        ensure!(traffic.bytes_sent == 0, "the job chose for itself, and {traffic}");
        traffic.carrier = Carrier::Tcp;
    }
    ensure!(traffic.carrier == carrier, "there is nothing to compare: {traffic}");
    let Some(label) = label else { return Ok((elapsed, traffic)) };
    let time = printed.with_context(|| {
        format!("the job printed no time after {label:?}, as one plain number. {}", ended_with())
    })?;
    Ok((time, traffic))
}

/// Every run gets the whole of an input file. A pipe or a terminal could feed only the first.
fn input() -> io::Result<Stdio> {
    let mut file = File::from(io::stdin().as_fd().try_clone_to_owned()?);
    if file.metadata()?.is_file() { file.rewind().map(|()| file.into()) } else { Ok(Stdio::null()) }
}

/// The first number after `label`, if it can be a time.
fn number_after(label: &str, line: &str) -> Option<f64> {
    let rest = line.split_once(label)?.1;
    let rest = &rest[rest.find(|c: char| c.is_ascii_digit())?..];
    let start = line.len() - rest.len();
    let start = start - usize::from(line[..start].ends_with(" ."));
    let len = line[start..].find(|c: char| !c.is_ascii_digit() && !".eE+-".contains(c));
    let number =
        line[start..][..len.unwrap_or(line.len() - start)].trim_end_matches(|c: char| !c.is_ascii_digit());
    // The start of 1:02:03, 1m59.0s or 1,234.5 is not the time.
    let more = line[start + number.len()..].strip_prefix([':', ',', 'm', 'h']);
    if more.is_some_and(|more| more.starts_with(|c: char| c.is_ascii_digit())) {
        return None;
    }
    number.parse().ok().filter(|time: &f64| time.is_normal())
}

impl Display for Report {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let what = match &self.time_after {
            Some(label) => format!("The times are those that the job printed after {label:?}"),
            None => "The times are in seconds, for the whole command".into(),
        };
        writeln!(f, "{}. {what}.", self.setup)?;
        writeln!(f, "The ranks' counters confirm that seqlane carried its own runs, and none of TCP's.\n")?;
        // Four significant digits, whatever the job's unit.
        let digits = (3.0 - self.tcp.mean.min(self.seqlane.mean).log10().floor()).clamp(0.0, 12.0) as usize;
        let time = |time: f64| format!("{time:.digits$}");
        let mut rounds = Table::new(["round", "TCP", "seqlane", "seqlane carried", "segments resent"]);
        for pair in self.runs.chunks(2) {
            let is_tcp_first = pair[0].traffic.carrier == Carrier::Tcp;
            let (tcp, ours) = (&pair[usize::from(!is_tcp_first)], &pair[usize::from(is_tcp_first)]);
            let carried = bytesize::ByteSize(ours.traffic.bytes_sent).to_string();
            let resent = format!("{} ({:.2}%)", ours.traffic.segments_resent, ours.traffic.resent_percent());
            rounds.push([tcp.round.to_string(), time(tcp.time), time(ours.time), carried, resent]);
        }
        let mut summary = Table::new(["", "mean", "stdev", "min", "max"]);
        for (name, times) in [("TCP", &self.tcp), ("seqlane", &self.seqlane)] {
            summary.push([
                name.into(),
                time(times.mean),
                time(times.stdev),
                time(times.min),
                time(times.max),
            ]);
        }
        let SpeedUp { factor, low, high, within_noise } = self.speed_up;
        writeln!(
            f,
            "{rounds}\n{summary}\nSpeed-up: {factor:.2} ({low:.2} to {high:.2}, with 95% confidence)."
        )?;
        match (within_noise, factor > 1.0) {
            (true, _) => writeln!(f, "The difference is within the noise. More --rounds would narrow it."),
            (false, true) => writeln!(f, "seqlane is faster for this job."),
            (false, false) => writeln!(f, "TCP is faster for this job."),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_is_read_as_programs_print_it() {
        for (line, time) in [
            ("Loop time of 1.25 on 4 procs", Some(1.25)),
            ("step 7: time=2.5e-3s\n", Some(0.0025)),
            ("time (s): .5", Some(0.5)),
            ("time ....12sec.", Some(12.0)),
            ("time 12ms", Some(12.0)),
            ("time 1.5, 3 steps", Some(1.5)),
            ("time 1:02:03", None),
            ("time 1m59.0s", None),
            ("time 1h05", None),
            ("time 1,234.5", None),
            ("time 0.0", None),
            ("3 is no time", None),
        ] {
            assert_eq!(number_after("time", line), time, "{line}");
        }
    }
}
