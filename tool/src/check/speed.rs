//! Whether a leg is slow or late. It may seem so only for sharing an uplink with the others of its round.

use std::collections::BTreeSet;

use super::faults::{self, Fault, Symptom, quantile};
use super::link::Leg;

/// How far a leg must fall behind the better quarter of its network. Hosts differ by less for harmless reasons.
const SLOW_FACTOR: f64 = 3.0;
const LATE_FACTOR: f64 = 5.0;
const LATE_MARGIN_US: f64 = 200.0;
/// This many measurements of one pair at a time take some 8 seconds.
pub const MOST_RETRIES: usize = 16;

/// What tells a leg from every other.
pub type Way = [String; 3];

pub fn way_of(leg: &Leg) -> Way {
    [&leg.from, &leg.to, &leg.from_interface].map(String::clone)
}

/// The better transport's figure is the link's.
pub fn gbits(leg: &Leg) -> Option<f64> {
    leg.seqlane.gbit_per_second.into_iter().chain(leg.tcp.gbit_per_second).reduce(f64::max)
}

pub fn latency(leg: &Leg) -> Option<f64> {
    leg.seqlane.latency_us.into_iter().chain(leg.tcp.latency_us).reduce(f64::min)
}

/// What a good leg of a network does.
#[derive(Clone, Copy)]
pub struct Good {
    pub gbits: f64,
    pub latency: f64,
}

/// A fault of speed that is yet to be seen alone.
pub struct Doubt {
    symptom: Symptom,
    good: Good,
    /// Each with how many times worse than a good one it is, mildest first.
    legs: Vec<(f64, Leg)>,
}

impl Good {
    pub fn among(legs: &[&Leg]) -> Good {
        Good {
            gbits: quantile(legs.iter().copied().filter_map(gbits), 0.75).unwrap_or_default(),
            latency: quantile(legs.iter().copied().filter_map(latency), 0.25).unwrap_or_default(),
        }
    }

    /// How many times worse `leg` is, if that is enough for `symptom`.
    fn factor(self, symptom: Symptom, leg: &Leg) -> Option<f64> {
        match symptom {
            Symptom::Slow => Some(self.gbits / gbits(leg)?).filter(|&factor| factor > SLOW_FACTOR),
            Symptom::Late => {
                let own = latency(leg).filter(|&own| own > self.latency + LATE_MARGIN_US)?;
                Some(own / self.latency).filter(|&factor| factor > LATE_FACTOR)
            }
            _ => None,
        }
    }

    pub fn shows(self, symptom: Symptom, leg: &Leg) -> bool {
        self.factor(symptom, leg).is_some()
    }

    pub fn doubt(self, symptom: Symptom, legs: &[&Leg]) -> Option<Doubt> {
        let weigh = |&leg: &&Leg| Some((self.factor(symptom, leg)?, leg.clone()));
        let mut legs: Vec<_> = legs.iter().map(weigh).collect::<Option<_>>()?;
        legs.sort_by(|a, b| a.0.total_cmp(&b.0));
        Some(Doubt { symptom, good: self, legs })
    }
}

impl Doubt {
    fn typical(&self) -> &(f64, Leg) {
        &self.legs[self.legs.len() / 2]
    }

    fn has_any(&self, ways: &BTreeSet<Way>) -> bool {
        self.legs.iter().any(|(_, leg)| ways.contains(&way_of(leg)))
    }
}

/// The faults of `legs`. One of speed counts only if its typical leg shows it twice more when measured `alone`.
/// If not, that leg and the milder ones are excused, and the rest may still point to a culprit.
pub fn confirmed_faults(legs: &[Leg], mut alone: impl FnMut(&Leg) -> Option<Leg>) -> Vec<Fault> {
    let (mut excused, mut confirmed, mut retries) = (BTreeSet::new(), BTreeSet::new(), 0);
    loop {
        let mut faults = faults::find(legs, &excused);
        let open =
            faults.iter().filter_map(|fault| fault.doubt.as_ref()).filter(|it| !it.has_any(&confirmed));
        let worst = open.max_by(|a, b| a.typical().0.total_cmp(&b.typical().0));
        let Some(doubt) = worst.filter(|_| retries < MOST_RETRIES) else {
            faults.retain(|fault| fault.doubt.as_ref().is_none_or(|doubt| doubt.has_any(&confirmed)));
            return faults;
        };
        let (factor, leg) = doubt.typical();
        let shows_again = |_| {
            retries += 1;
            alone(leg).is_some_and(|again| doubt.good.shows(doubt.symptom, &again))
        };
        if (0..2).all(shows_again) {
            confirmed.insert(way_of(leg));
        } else {
            excused.extend(doubt.legs.iter().filter(|(own, _)| own <= factor).map(|(_, leg)| way_of(leg)));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::link::Figures;
    use super::*;

    /// Sixteen hosts, where sharing makes two legs in five look slow, and `slow` gets 0.1 Gbit/s in any case.
    fn named(slow: usize) -> Vec<String> {
        let leg = |from: usize, to: usize, shared: f64| {
            let gbit_per_second = Some(if to == slow { 0.1 } else { 10.0 / shared });
            let seqlane = Figures { reached: true, gbit_per_second, ..Figures::default() };
            Leg {
                from: from.to_string(),
                to: to.to_string(),
                seqlane,
                udp_link: Some(true),
                ..Leg::default()
            }
        };
        let noise = |i: usize| if i * 7 % 5 < 2 { 3.1 + (i % 29) as f64 / 10.0 } else { 1.0 };
        let legs: Vec<_> = (0..256).filter(|i| i % 17 > 0).map(|i| leg(i / 16, i % 16, noise(i))).collect();
        let alone = |it: &Leg| Some(leg(it.from.parse().ok()?, it.to.parse().ok()?, 1.0));
        confirmed_faults(&legs, alone)
            .iter()
            .map(|it| format!("{:?} {}", it.scope, it.hosts.concat()))
            .collect()
    }

    #[test]
    fn a_slow_host_is_found_among_legs_that_only_seem_slow() {
        assert_eq!(named(5), ["Host 5"]);
        assert!(named(99).is_empty());
    }
}
