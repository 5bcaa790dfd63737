//! What the two ends agree to run, and the limits on it.

use std::ops::RangeInclusive;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

pub const SIZES: RangeInclusive<u64> = 0..=64 << 20;
pub const ITERATIONS: RangeInclusive<u64> = 1..=1_000_000_000;
pub const SECONDS: RangeInclusive<u64> = 1..=3600;
pub const DEPTHS: RangeInclusive<u64> = 1..=8192;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Test {
    Lat,
    Bw,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Operation {
    Send,
    Put,
    Get,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Sizes {
    All,
    #[serde(untagged)]
    One(u64),
}

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Length {
    Iterations(u64),
    Seconds(u64),
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Plan {
    pub test: Test,
    pub operation: Operation,
    pub sizes: Sizes,
    pub length: Length,
    pub depth: u64,
    pub bidirectional: bool,
    pub verify: bool,
}

impl Plan {
    /// Rising. Each is one round, and one row of the report.
    pub fn sizes(&self) -> Vec<usize> {
        match self.sizes {
            Sizes::All => (1..=23).map(|power| 1 << power).collect(),
            Sizes::One(size) => vec![size as usize],
        }
    }

    /// Each parameter's name and value, for people.
    pub fn parameters(&self) -> [(&'static str, String); 7] {
        let switch = |is_on| if is_on { "on" } else { "off" }.to_owned();
        let size = match self.sizes {
            Sizes::All => "all".into(),
            Sizes::One(size) => size.to_string(),
        };
        let length = match self.length {
            Length::Iterations(count) => format!("{count} iterations"),
            Length::Seconds(seconds) => format!("{seconds} s"),
        };
        [
            ("test", format!("{:?}", self.test).to_lowercase()),
            ("op", format!("{:?}", self.operation).to_lowercase()),
            ("size", size),
            ("length", length),
            ("tx-depth", self.depth.to_string()),
            ("bidirectional", switch(self.bidirectional)),
            ("verify", switch(self.verify)),
        ]
    }

    /// The command line keeps our own plans within the limits, but a client could be any program.
    pub fn check_limits(&self) -> Result<()> {
        let within = |name, value, limits: RangeInclusive<u64>| {
            let (least, most) = (limits.start(), limits.end());
            ensure!(limits.contains(&value), "{name} {value} is outside the limits of {least} to {most}");
            Ok(())
        };
        if let Sizes::One(size) = self.sizes {
            within("size", size, SIZES)?;
        }
        match self.length {
            Length::Iterations(count) => within("iters", count, ITERATIONS)?,
            Length::Seconds(seconds) => within("duration", seconds, SECONDS)?,
        }
        ensure!(self.test == Test::Bw || !self.bidirectional, "lat cannot be bidirectional");
        within("tx-depth", self.depth, DEPTHS)
    }
}
