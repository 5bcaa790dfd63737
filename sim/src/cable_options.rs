//! A cable's options in a net file: ibsim's widths and speeds, and our own for Ethernet.

use bytesize::ByteSize;
use seqlane::time::{nanos, seconds};

use crate::net::Cable;

/// A lane's data rate in Mbit/s. `s=` is a mask of the first three, and `e=` of the next four.
const SPEEDS: [(&str, u64); 8] = [
    ("SDR", 2000),
    ("DDR", 4000),
    ("QDR", 8000),
    ("FDR", 13_636),
    ("EDR", 25_000),
    ("HDR", 50_000),
    ("NDR", 100_000),
    ("FDR10", 10_000),
];
const WIDTHS: [u64; 5] = [1, 2, 4, 8, 12];

#[derive(Clone, Copy)]
pub struct CableOptions {
    lanes: u64,
    lane_speed: u64,
    /// Where there is one, it overrides `lane_speed`.
    extended_speed: Option<u64>,
    cable: Cable,
}

impl Default for CableOptions {
    /// 4x SDR, as in ibsim.
    fn default() -> Self {
        CableOptions { lanes: 4, lane_speed: SPEEDS[0].1, extended_speed: None, cable: Cable::gigabits(8) }
    }
}

impl CableOptions {
    pub fn cable(&self) -> Cable {
        self.cable
    }

    /// Returns false if there is no option called `name`, which is in lower case.
    pub fn set(&mut self, name: &str, value: &str) -> Result<bool, String> {
        let wrong = |wanted: &str| format!("`{name}={value:.40}` should be {wanted}");
        let size = || value.parse().map(|ByteSize(bytes)| bytes).map_err(|_| wrong("a size, such as 128KiB"));
        let mask = |most: u8| value.parse::<u8>().ok().filter(|&mask| mask <= most).map(u8::checked_ilog2);
        match name {
            "w" | "width" => {
                let lanes = value.parse().ok().filter(|lanes| WIDTHS.contains(lanes));
                self.lanes = lanes.ok_or_else(|| wrong("1, 2, 4, 8 or 12 lanes"))?;
                self.multiply();
            }
            "s" | "speed" => {
                let fastest = mask(7).ok_or_else(|| wrong("1 (SDR), 2 (DDR), 4 (QDR), or a sum of them"))?;
                self.lane_speed = SPEEDS[fastest.unwrap_or(2) as usize].1;
                self.multiply();
            }
            "e" | "extspeed" => {
                let fastest =
                    mask(15).ok_or_else(|| wrong("1 (FDR), 2 (EDR), 4 (HDR), 8 (NDR), or a sum of them"))?;
                self.extended_speed = fastest.map(|bit| SPEEDS[3 + bit as usize].1);
                self.multiply();
            }
            "gbit" => {
                let rate = value.parse().ok().filter(|rate| (0.001..=10_000.0).contains(rate));
                let rate: f64 = rate.ok_or_else(|| wrong("a number of Gbit/s from 0.001 to 10000"))?;
                self.cable.bits_per_second = (rate * 1e9).round() as u64;
            }
            "delay" => {
                let delay = humantime::parse_duration(value).ok().map(|delay| delay.as_nanos());
                let delay = delay.filter(|&delay| delay <= seconds(1).as_nanos().into());
                self.cable.delay =
                    nanos(delay.ok_or_else(|| wrong("a time of up to 1s, such as 500ns or 2us"))? as u64);
            }
            "buffer" => self.cable.queue_bytes = size()?,
            "ecn" => self.cable.ecn_bytes = Some(size()?).filter(|&bytes| bytes > 0),
            "mtu" => {
                let mtu = value.parse().ok().filter(|&mtu| mtu >= 576);
                self.cable.mtu = mtu.ok_or_else(|| wrong("from 576 to 65535"))?;
            }
            _ => return Ok(false),
        }
        Ok(true)
    }

    /// Takes the "4xEDR" with which ibnetdiscover ends a cable's comment.
    pub fn read_comment(&mut self, comment: &str) {
        let last_word = comment.split_whitespace().next_back().filter(|_| comment.contains("lid"));
        if let Some((lanes, speed)) = last_word.and_then(|word| word.split_once('x'))
            && let Some(lanes) = lanes.parse().ok().filter(|lanes| WIDTHS.contains(lanes))
            && let Some(&(_, speed)) = SPEEDS.iter().find(|(name, _)| *name == speed)
        {
            (self.lanes, self.lane_speed, self.extended_speed) = (lanes, speed, None);
            self.multiply();
        }
    }

    fn multiply(&mut self) {
        self.cable.bits_per_second = self.lanes * self.extended_speed.unwrap_or(self.lane_speed) * 1_000_000;
    }
}
