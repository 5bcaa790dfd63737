//! The results, in perftest's columns or as JSON.

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};

use super::handshake::Host;
use super::measure::{Bucket, Flow, Latency};
use super::plan::{Length, Plan, Test};
use crate::output::printable;

/// What one end saw of one size. The ends swap these, so that both can print the row.
#[derive(Default, Serialize, Deserialize)]
pub struct Summary {
    pub latency: Option<Latency>,
    pub flow: Option<Flow>,
    pub resends: u64,
}

#[derive(Serialize)]
struct Bandwidth {
    iterations: u64,
    seconds: f64,
    peak_bytes_per_second: f64,
    average_bytes_per_second: f64,
    messages_per_second: f64,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Figures {
    Latency(Latency),
    Bandwidth(Bandwidth),
}

#[derive(Serialize)]
pub struct Row {
    bytes: usize,
    #[serde(flatten)]
    figures: Figures,
    resends: u64,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    histogram: Vec<Bucket>,
}

impl Row {
    pub fn new(
        test: Test,
        bytes: usize,
        client: Summary,
        server: Summary,
        histogram: Vec<Bucket>,
    ) -> Result<Row> {
        let figures = match (test, client.latency, client.flow) {
            (Test::Lat, Some(latency), _) => Figures::Latency(latency),
            (Test::Bw, _, Some(flow)) => {
                let flows = || [flow].into_iter().chain(server.flow);
                // Over the time of the slower direction: summed rates would flatter flows that took turns.
                let seconds = flows().map(|flow| flow.seconds).fold(0.0, f64::max);
                let messages_per_second = flows().map(|flow| flow.iterations as f64).sum::<f64>() / seconds;
                let peak: f64 = flows().map(|flow| flow.peak_messages_per_second).sum();
                Figures::Bandwidth(Bandwidth {
                    iterations: flow.iterations,
                    seconds,
                    peak_bytes_per_second: peak * bytes as f64,
                    average_bytes_per_second: messages_per_second * bytes as f64,
                    messages_per_second,
                })
            }
            _ => bail!("the client's summary has no figures"),
        };
        Ok(Row { bytes, figures, resends: client.resends.saturating_add(server.resends), histogram })
    }
}

#[derive(Serialize)]
pub struct Report {
    #[serde(flatten)]
    pub plan: Plan,
    pub encrypted: bool,
    pub client: Host,
    pub server: Host,
    pub results: Vec<Row>,
    #[serde(skip)]
    pub in_gbits: bool,
}

impl Report {
    fn is_timed(&self) -> bool {
        matches!(self.plan.length, Length::Seconds(_))
    }

    fn columns(&self) -> Vec<&'static str> {
        let figures: &[&str] = match self.plan.test {
            Test::Lat => &[
                "t_min[usec]",
                "t_max[usec]",
                "t_typical[usec]",
                "t_avg[usec]",
                "t_stdev[usec]",
                "99% percentile[usec]",
                "99.9% percentile[usec]",
            ],
            Test::Bw if self.in_gbits => &["BW peak[Gb/sec]", "BW average[Gb/sec]", "MsgRate[Mpps]"],
            Test::Bw => &["BW peak[MiB/sec]", "BW average[MiB/sec]", "MsgRate[Mpps]"],
        };
        let rate: &[&str] =
            if self.plan.test == Test::Lat && self.is_timed() { &["tps average"] } else { &[] };
        [&["#bytes", "#iterations"], figures, rate, &["resends"]].concat()
    }

    fn line(&self, cells: impl IntoIterator<Item = impl AsRef<str>>) -> String {
        let pad =
            |(cell, title): (_, &str)| format!(" {:<1$} ", AsRef::<str>::as_ref(&cell), title.len().max(8));
        cells.into_iter().zip(self.columns()).map(pad).collect::<String>().trim_end().to_owned() + "\n"
    }

    pub fn heading(&self) -> String {
        let host = |Host { name, provider, interface, mtu }: &Host| {
            let mtu = mtu.map_or(String::new(), |mtu| format!(", MTU {mtu}"));
            printable(&format!("{name}: provider {provider}, {interface}{mtu}"))
        };
        let parameters = self.plan.parameters().map(|(name, value)| format!("{name} {value}")).join(", ");
        let titles = self.line(self.columns());
        let (client, server, rule) = (host(&self.client), host(&self.server), "-".repeat(titles.len()));
        let sealing = if self.encrypted { ", encrypted" } else { "" };
        format!(" {parameters}{sealing}\n client: {client}\n server: {server}\n{rule}\n{titles}")
    }

    pub fn text(&self, row: &Row) -> String {
        let round = |value: f64| format!("{value:.2}");
        let (iterations, figures) = match &row.figures {
            Figures::Latency(it) => {
                let times = [
                    it.t_min_us,
                    it.t_max_us,
                    it.t_typical_us,
                    it.t_avg_us,
                    it.t_stdev_us,
                    it.p99_us,
                    it.p999_us,
                ];
                let rate = self.is_timed().then_some(it.transactions_per_second);
                (it.iterations, times.into_iter().chain(rate).map(round).collect())
            }
            Figures::Bandwidth(it) => {
                let unit = if self.in_gbits { 1e9 / 8.0 } else { f64::from(1 << 20) };
                let (peak, average) = (it.peak_bytes_per_second / unit, it.average_bytes_per_second / unit);
                (
                    it.iterations,
                    vec![round(peak), round(average), format!("{:.6}", it.messages_per_second / 1e6)],
                )
            }
        };
        let counts = [row.bytes.to_string(), iterations.to_string()];
        let mut text = self.line(counts.into_iter().chain(figures).chain([row.resends.to_string()]));
        if !row.histogram.is_empty() {
            text += "   #usec        #samples\n";
            text.extend(row.histogram.iter().map(|(time, count)| format!("   {time:<12.3} {count}\n")));
        }
        text
    }
}
