//! What a few timed runs show, and how surely.

use distrs::StudentsT;
use serde::Serialize;

const CONFIDENCE: f64 = 0.95;

#[derive(Serialize)]
pub struct Times {
    pub mean: f64,
    pub stdev: f64,
    pub min: f64,
    pub max: f64,
}

impl Times {
    /// There are two or more.
    pub fn of(samples: &[f64]) -> Times {
        let count = samples.len() as f64;
        let mean = samples.iter().sum::<f64>() / count;
        let squares: f64 = samples.iter().map(|sample| (sample - mean).powi(2)).sum();
        Times {
            mean,
            stdev: (squares / (count - 1.0)).sqrt(),
            min: samples.iter().copied().fold(f64::INFINITY, f64::min),
            max: samples.iter().copied().fold(f64::NEG_INFINITY, f64::max),
        }
    }
}

#[derive(Serialize)]
pub struct SpeedUp {
    /// TCP's time over seqlane's.
    pub factor: f64,
    pub low: f64,
    pub high: f64,
    pub within_noise: bool,
}

impl SpeedUp {
    /// The geometric mean of the rounds' ratios, with Student's interval. Taking each round's pair together
    /// cancels a load that comes and goes more slowly than the rounds.
    pub fn of(tcp: &[f64], seqlane: &[f64]) -> SpeedUp {
        let logs: Vec<_> = tcp.iter().zip(seqlane).map(|(tcp, seqlane)| (tcp / seqlane).ln()).collect();
        let (Times { mean, stdev, .. }, count) = (Times::of(&logs), logs.len() as f64);
        let margin = StudentsT::ppf((1.0 + CONFIDENCE) / 2.0, count - 1.0) * stdev / count.sqrt();
        let [factor, low, high] = [mean, mean - margin, mean + margin].map(f64::exp);
        SpeedUp { factor, low, high, within_noise: (low..=high).contains(&1.0) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_interval_is_students() {
        // The logarithms are 1, 2 and 3, and t is 4.303 for two degrees of freedom.
        let SpeedUp { factor, high, within_noise, .. } =
            SpeedUp::of(&[1.0, 2.0, 3.0].map(f64::exp), &[1.0; 3]);
        assert!((factor.ln() - 2.0).abs() < 1e-9 && (high.ln() - 2.0 - 4.303 / 3f64.sqrt()).abs() < 1e-3);
        assert!(within_noise);
    }

    #[test]
    fn a_steady_gain_shows_through_a_drifting_load() {
        assert!(!SpeedUp::of(&[11.0, 22.1, 32.9, 16.5], &[10.0, 20.0, 30.0, 15.0]).within_noise);
        assert!(SpeedUp::of(&[5.0, 5.0], &[5.0, 5.0]).within_noise);
    }
}
