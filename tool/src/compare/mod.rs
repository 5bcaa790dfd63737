//! `seqlane compare`: a job over a baseline and over seqlane by turns.

pub mod figure;
mod input;
mod lines;
mod statistics;

use std::collections::VecDeque;
use std::fmt::{self, Display, Formatter};
use std::io;
use std::process::Stdio;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use clap::builder::NonEmptyStringValueParser;
use clap::{Args, value_parser};
use serde::Serialize;

use self::figure::{Figure, Kind};
use self::input::Input;
use self::lines::Lines;
use self::statistics::{SpeedUp, Times};
use crate::job::{self, Baseline, Carrier, Job, Setup, Traffic};
use crate::output::{self, Output, Progress, Table};

/// How much of a failed run's output is shown.
const LAST_LINES: usize = 30;

#[derive(Args)]
pub struct Options {
    /// What to compare seqlane with
    #[arg(long, value_enum, default_value_t = Baseline::Tcp)]
    baseline: Baseline,
    /// How often to run the job over each
    #[arg(long, default_value_t = 5, value_parser = value_parser!(u16).range(2..=1000))]
    rounds: u16,
    /// Take the time that the job prints after this text, in place of the whole command's
    #[arg(long, value_name = "TEXT", value_parser = NonEmptyStringValueParser::new())]
    time_after: Option<String>,
    /// The unit of that time, such as s or ms, where the job prints none
    #[arg(long, value_name = "UNIT", requires = "time_after", value_parser = time_unit)]
    time_unit: Option<f64>,
    /// Take the rate that the job prints after this text: a figure of which more is better
    #[arg(long, value_name = "TEXT", conflicts_with = "time_after", value_parser = NonEmptyStringValueParser::new())]
    rate_after: Option<String>,
    #[command(flatten)]
    job: job::Options,
}

fn name_of(baseline: Baseline) -> &'static str {
    if baseline == Baseline::Tcp { "TCP" } else { "the default" }
}

fn time_unit(text: &str) -> Result<f64, &'static str> {
    figure::seconds_in(text).ok_or("expected one of ns, us, ms, s, min and h")
}

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "lowercase")]
enum Score {
    Time(f64),
    Rate(f64),
}

impl Score {
    fn value(self) -> f64 {
        let (Score::Time(value) | Score::Rate(value)) = self;
        value
    }
}

#[derive(Serialize)]
struct Run {
    round: u16,
    #[serde(flatten)]
    score: Score,
    #[serde(flatten)]
    traffic: Traffic,
}

#[derive(Serialize)]
struct Report {
    #[serde(flatten)]
    setup: Setup,
    baseline: Baseline,
    time_after: Option<String>,
    rate_after: Option<String>,
    /// Empty if the job names none.
    unit: String,
    /// In the order in which they ran.
    runs: Vec<Run>,
    /// Of the baseline, whichever it is.
    tcp: Times,
    seqlane: Times,
    speed_up: SpeedUp,
}

/// What the runs share.
struct Contest<'a> {
    job: &'a Job,
    baseline: Baseline,
    /// The text that the job's figure follows.
    label: Option<(&'a str, Kind)>,
    input: Input,
    /// The first run's, whose unit holds for all.
    first: Option<Figure>,
}

pub fn run(options: Options, output: &Output) -> Result<()> {
    let Options { baseline, rounds, time_after, time_unit, rate_after, job } = options;
    let job = Job::new(job, false)?;
    job.check_way()?;
    job.over_seqlane(None)?
        .overruled
        .iter()
        .for_each(|flag| output::note(format_args!("leaving out `{flag}`")));
    if job.has_key() {
        output::note("the baseline's runs are not encrypted: their data crosses the network as plain text");
    }
    if let Some(name) = job.missing_tcp_interface() {
        output::note(format_args!(
            "TCP may take another network, as it does not heed if_include or if_exclude. Set {name}, which \
             both follow, in their place"
        ));
    }
    let label = time_after.as_deref().zip(Some(Kind::Time(time_unit)));
    let label = label.or(rate_after.as_deref().zip(Some(Kind::Rate)));
    let mut contest = Contest { job: &job, baseline, label, input: Input::open()?, first: None };
    let (progress, mut runs) = (Progress::new(format_args!("{} runs", 2 * rounds)), Vec::new());
    let mut turns = [(Carrier::Seqlane, "seqlane"), (Carrier::Tcp, name_of(baseline))];
    for round in 1..=rounds {
        for (carrier, name) in turns {
            let tick = || progress.show(runs.len() as f64 / f64::from(2 * rounds));
            let turn = contest.take_turn(carrier, &tick);
            let (value, traffic) = turn.with_context(|| format!("in round {round}, over {name}"))?;
            ensure!(
                traffic.hosts != 1 || !job.shares_memory_beside_tcp(),
                "there is nothing to compare: all ranks were on one host, where they would not use TCP"
            );
            let score = if rate_after.is_some() { Score::Rate(value) } else { Score::Time(value) };
            runs.push(Run { round, score, traffic });
        }
        // Neither always inherits the other's warm caches.
        turns.reverse();
    }
    drop(progress);
    let [tcp, seqlane] = [Carrier::Tcp, Carrier::Seqlane].map(|carrier| {
        runs.iter()
            .filter(|run| run.traffic.carrier == carrier)
            .map(|run| run.score.value())
            .collect::<Vec<_>>()
    });
    output.report(&Report {
        setup: job.setup(),
        baseline,
        unit: contest.first.map(|first| first.unit).unwrap_or_default(),
        speed_up: if rate_after.is_some() {
            SpeedUp::of(&seqlane, &tcp)
        } else {
            SpeedUp::of(&tcp, &seqlane)
        },
        time_after,
        rate_after,
        runs,
        tcp: Times::of(&tcp),
        seqlane: Times::of(&seqlane),
    })
}

impl Contest<'_> {
    fn take_turn(&mut self, carrier: Carrier, tick: &dyn Fn()) -> Result<(f64, Traffic)> {
        let (job, label, has_input) = (self.job, self.label, !matches!(self.input, Input::Terminal));
        let baseline = (carrier == Carrier::Tcp).then_some(self.baseline);
        let run = |input| run_once(job, baseline, has_input.then_some(input), label, tick);
        let (mut figure, mut traffic) = self.input.replay(run)?;
        // The others will find that input ready.
        if self.input.was_late() {
            (figure, traffic) = self.input.replay(run)?;
        }
        Ok((figure.in_unit_of(self.first.get_or_insert_with(|| figure.clone()))?, traffic))
    }
}

/// Fails unless the job succeeds, and seqlane carries all of it, or with a `baseline` none.
fn run_once(
    job: &Job,
    baseline: Option<Baseline>,
    input: Option<Stdio>,
    label: Option<(&str, Kind)>,
    tick: &dyn Fn(),
) -> Result<(Figure, Traffic)> {
    let collector = job.collector()?;
    let (carrier, launch) = match baseline {
        Some(baseline) => (Carrier::Tcp, job.over_baseline(baseline, &collector)?),
        None => (Carrier::Seqlane, job.over_seqlane(Some(&collector))?),
    };
    let (mut command, (reader, writer)) = (launch.command(), io::pipe()?);
    let hint = if input.is_some() {
        ""
    } else {
        "It got no input, as that is a terminal: give it by a pipe or a file. "
    };
    command.stdin(input.unwrap_or_else(Stdio::null)).stdout(writer.try_clone()?).stderr(writer);
    let (mut lines, mut last_lines, mut printed) = (Lines::default(), VecDeque::new(), None);
    let mut take = |line: &[u8]| {
        let line = String::from_utf8_lossy(line).into_owned();
        if let Some(start) = label.and_then(|(label, _)| figure::find(label, &line)) {
            printed = Some((line.clone(), start));
        }
        last_lines.push_back(line);
        last_lines.drain(..last_lines.len().saturating_sub(LAST_LINES));
    };
    let start = Instant::now();
    let ending = job::supervise(command, Some(reader), |piece| {
        lines.feed(piece, &mut take);
        tick();
    })?;
    let elapsed = start.elapsed().as_secs_f64();
    take(lines.rest());

    let ended_with = format!("{hint}Its output ended with:\n{}", String::from_iter(last_lines).trim_end());
    ensure!(!ending.was_interrupted, "interrupted");
    ensure!(ending.status.success(), "the job failed with status {}. {ended_with}", ending.code());
    let mut traffic = collector.conclude(true)?;
    if carrier == Carrier::Tcp {
        ensure!(traffic.bytes_sent == 0, "the job chose for itself, and {traffic}");
        traffic.carrier = Carrier::Tcp;
    }
    ensure!(traffic.carrier == carrier, "there is nothing to compare: {traffic}");
    let Some((label, kind)) = label else {
        return Ok((Figure { value: elapsed, unit: "s".into() }, traffic));
    };
    let what = if matches!(kind, Kind::Rate) { "rate" } else { "time" };
    let (line, start) =
        printed.with_context(|| format!("the job printed no {what} after {label:?}. {ended_with}"))?;
    let figure = figure::read(kind, &line, start)
        .with_context(|| format!("the number after {label:?} in {:?} cannot be the {what}", line.trim()))?;
    Ok((figure, traffic))
}

impl Display for Report {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let unit = if self.unit.is_empty() { String::new() } else { format!(", in {}", self.unit) };
        let what = match (&self.time_after, &self.rate_after) {
            (Some(label), _) => format!("The times are those that the job printed after {label:?}{unit}"),
            (_, Some(label)) => format!("The rates are those that the job printed after {label:?}{unit}"),
            _ => "The times are in seconds, for the whole command".into(),
        };
        writeln!(f, "{}{what}.", self.setup.describe().map(|setup| setup + ". ").unwrap_or_default())?;
        let other = name_of(self.baseline);
        let baseline = match self.baseline {
            Baseline::Tcp => {
                "The baseline is the MPI's own TCP; --baseline default takes what the MPI picks by itself"
            }
            Baseline::Default => {
                "The baseline is the MPI's default: the transport that it picks without seqlane"
            }
        };
        writeln!(f, "{baseline}.")?;
        if self.runs.iter().any(|run| run.traffic.encrypted) {
            writeln!(f, "seqlane's runs were encrypted, and the baseline's were plain text.")?;
        }
        writeln!(
            f,
            "The ranks' counters confirm that seqlane carried its own runs, and none of the others.\n"
        )?;
        // Four significant digits, whatever the job's unit.
        let digits = (3.0 - self.tcp.mean.min(self.seqlane.mean).log10().floor()).clamp(0.0, 12.0) as usize;
        let time = |time: f64| format!("{time:.digits$}");
        let mut rounds =
            Table::new(["round", other, "seqlane", "seqlane carried", "on its TCP link", "segments resent"]);
        for pair in self.runs.chunks(2) {
            let is_tcp_first = pair[0].traffic.carrier == Carrier::Tcp;
            let (tcp, ours) = (&pair[usize::from(!is_tcp_first)], &pair[usize::from(is_tcp_first)]);
            let carried = bytesize::ByteSize(ours.traffic.bytes_sent).to_string();
            let resent = format!("{} ({:.2}%)", ours.traffic.segments_resent, ours.traffic.resent_percent());
            let on_link = format!("{:.0}%", ours.traffic.tcp_link_percent());
            let [theirs, ours] = [tcp, ours].map(|run| time(run.score.value()));
            rounds.push([tcp.round.to_string(), theirs, ours, carried, on_link, resent]);
        }
        let mut summary = Table::new(["", "mean", "stdev", "min", "max"]);
        for (name, times) in [(other, &self.tcp), ("seqlane", &self.seqlane)] {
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
            (false, false) => writeln!(f, "{} is faster for this job.", other.replace("the", "The")),
        }
    }
}
