//! The time or the rate that a job prints, with its unit.

use anyhow::{Result, bail, ensure};

/// Each unit of time in seconds, and its names.
const TIME_UNITS: [(f64, &str); 7] = [
    (1e-9, "ns nsec nsecs nanosecond nanoseconds"),
    (1e-6, "us µs μs usec usecs microsecond microseconds"),
    (1e-3, "ms msec msecs millisecond milliseconds"),
    (1.0, "s sec secs second seconds"),
    (60.0, "m min mins minute minutes"),
    (3600.0, "h hr hrs hour hours"),
    (86400.0, "d day days"),
];
const PREFIXES: [(&str, f64); 11] = [
    ("", 1.0),
    ("k", 1e3),
    ("K", 1e3),
    ("M", 1e6),
    ("G", 1e9),
    ("T", 1e12),
    ("P", 1e15),
    ("Ki", (1u64 << 10) as f64),
    ("Mi", (1u64 << 20) as f64),
    ("Gi", (1u64 << 30) as f64),
    ("Ti", (1u64 << 40) as f64),
];
/// Words that show a bare number to be a time. So does any that ends with "time".
const OF_TIME: &str = "took elapsed duration latency wall wallclock timing";
const OF_RATE: &str = "rate performance throughput bandwidth speed speedup flops mflops gflops tflops fom";
/// Words that may follow a number without being its unit.
const FILLERS: &str = "after and at elapsed for in of on over real total user using wall with";

#[derive(Clone, Copy)]
pub enum Kind {
    /// With the seconds in one unit of a bare number, if the user has said.
    Time(Option<f64>),
    Rate,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Figure {
    pub value: f64,
    /// For a time "s", or such as "s/step". Empty if the job names none.
    pub unit: String,
}

impl Figure {
    /// The value in the unit of `first`, where the two differ by no more than a prefix.
    pub fn in_unit_of(&self, first: &Figure) -> Result<f64> {
        let readings = |unit: &str| {
            PREFIXES
                .map(|(prefix, scale)| Some((unit.strip_prefix(prefix)?.to_owned(), scale)))
                .into_iter()
                .flatten()
        };
        for (base, scale) in readings(&self.unit) {
            if let Some((_, theirs)) = readings(&first.unit).find(|(other, _)| *other == base) {
                return Ok(self.value * scale / theirs);
            }
        }
        bail!("its unit is {:?}, and the first run's was {:?}", self.unit, first.unit)
    }
}

fn is_among(word: &str, list: &str) -> bool {
    list.split(' ').any(|known| known.eq_ignore_ascii_case(word))
}

pub fn seconds_in(unit: &str) -> Option<f64> {
    // A capital M alone is a million.
    TIME_UNITS.iter().find(|(_, names)| unit != "M" && is_among(unit, names)).map(|(seconds, _)| *seconds)
}

/// Where the first number after `label` starts. A digit within a word, as in "phase2", is none.
pub fn find(label: &str, line: &str) -> Option<usize> {
    let (from, bytes) = (line.find(label)? + label.len(), line.as_bytes());
    let is_in_word = |at: usize| {
        line[from..at]
            .trim_end_matches(|c: char| c.is_ascii_digit())
            .ends_with(|c: char| c.is_alphabetic() || c == '_')
    };
    let start = (from..line.len()).find(|&at| bytes[at].is_ascii_digit() && !is_in_word(at))?;
    // Dots may also lead up to it.
    let has_point =
        line[from..start].ends_with('.') && !line[..start].ends_with("..") && !is_in_word(start - 1);
    Some(start - usize::from(has_point))
}

/// A number, and what follows it. Fortran writes its exponent with a D.
fn number(text: &str) -> Option<(f64, &str)> {
    let len = text.find(|c: char| !c.is_ascii_digit() && !".eEdD+-".contains(c)).unwrap_or(text.len());
    let digits = text[..len].trim_end_matches(|c: char| !c.is_ascii_digit());
    Some((digits.replace(['d', 'D'], "e").parse().ok()?, &text[digits.len()..]))
}

/// The unit that `text` starts with, such as "ms" or "ns/day", and what follows it.
fn unit(text: &str) -> (String, &str) {
    fn word(text: &str) -> (&str, &str) {
        let text = text.trim_start_matches([' ', '\t', '(', '[']);
        let len = text.find(|c: char| !c.is_alphabetic() && !"-_%".contains(c)).unwrap_or(text.len());
        (text[..len].trim_matches('-'), &text[len..])
    }
    let (first, rest) = word(text);
    match rest.trim_start().strip_prefix('/').or(rest.trim_start().strip_prefix("per ")).map(word) {
        Some((per, rest)) if !per.is_empty() => (format!("{first}/{per}"), rest),
        _ if first == "per" => (format!("/{}", word(rest).0), word(rest).1),
        _ if is_among(first, FILLERS) => (String::new(), text),
        _ => (first.into(), rest),
    }
}

/// Reads the number that [`find`] found at `start`.
pub fn read(kind: Kind, line: &str, start: usize) -> Result<Figure> {
    let before = &line[..start];
    let Some((value, rest)) = number(&line[start..]) else { bail!("it is not one plain number") };
    // 1:02:03 may be the time of day, 1,234 is a thousand times more in one country than in the next, and
    // the 3 of "rank 3:" is a name.
    let has_groups = rest.strip_prefix(',').is_some_and(|it| it.starts_with(|c: char| c.is_ascii_digit()));
    ensure!(!has_groups && !rest.starts_with(':'), "it is not one plain number");
    let (own, rest) = unit(rest);
    let figure = match kind {
        Kind::Time(given) => time(before, value, &own, rest, given)?,
        Kind::Rate => {
            let is_time = |unit: &str| seconds_in(unit).is_some();
            let (amount, per) = own.split_once('/').unwrap_or((&own, ""));
            ensure!(!is_time(amount) || is_time(per), "{own} is a time. Use --time-after");
            Figure { value, unit: if own.is_empty() { heading(before).unwrap_or_default() } else { own } }
        }
    };
    let is_negative = before.strip_suffix('-').is_some_and(|it| it.ends_with([' ', '=', ':']));
    ensure!(figure.value.is_normal() && !is_negative, "it is not above zero");
    Ok(figure)
}

/// The text that names a number, which starts after the number before.
fn name(before: &str) -> &str {
    let is_number =
        |word: &&str| word.trim_end_matches([',', ';']).parse::<f64>().is_ok_and(|_| word.contains('.'));
    let last = before.split_whitespace().rfind(is_number).and_then(|word| before.rsplit_once(word));
    let after = last.map_or(before, |(_, after)| after);
    // The unit of the number before is not this one's.
    if last.is_some() { unit(after).1 } else { after }
}

/// A unit in that name, as in "time (ms):", "seconds =" or "MB/s:".
fn heading(before: &str) -> Option<String> {
    let name = name(before).replace(" per ", "/");
    let words: Vec<_> = name.split(|c: char| !c.is_alphabetic() && !"/'".contains(c)).collect();
    let is_unit = |word: &&str| match word.split_once('/') {
        Some((amount, per)) => seconds_in(amount).or(seconds_in(per)).is_some(),
        // "min" may be the least, "second" an ordinal, and a lone letter anything.
        None if word.len() == 1 || is_among(word, "min second") => {
            seconds_in(word).is_some()
                && ["(", "[", "_", "in "].iter().any(|it| name.contains(&format!("{it}{word}")))
                && (*word == "s"
                    || name.contains(&format!("({word})"))
                    || name.contains(&format!("[{word}]")))
        }
        None => seconds_in(word).is_some(),
    };
    words.into_iter().rfind(is_unit).map(Into::into)
}

fn time(before: &str, value: f64, own: &str, mut rest: &str, given: Option<f64>) -> Result<Figure> {
    const IF_A_RATE: &str = "If more of it is better, use --rate-after";
    let named = if own.is_empty() { heading(before).unwrap_or_default() } else { own.into() };
    if named.is_empty() {
        if let Some(seconds) = given {
            return Ok(Figure { value: value * seconds, unit: "s".into() });
        }
        let name = name(before).to_lowercase();
        let words = || name.split(|c: char| !c.is_alphabetic());
        let is_time = words().any(|word| word.ends_with("time") || is_among(word, OF_TIME));
        ensure!(
            is_time && !words().any(|word| is_among(word, OF_RATE)),
            "nothing shows that it is a time. If it is one, give its --time-unit. {IF_A_RATE}"
        );
        return Ok(Figure { value, unit: named });
    }
    let (amount, per) = named.split_once('/').unwrap_or((&named, ""));
    let (Some(mut scale), None) = (seconds_in(amount), seconds_in(per)) else {
        bail!("{named:?} is not a unit of time. {IF_A_RATE}")
    };
    let mut seconds = value * scale;
    // As in 1m59.0s, or 2 hours, 5 min.
    while !own.is_empty()
        && let Some((part, after)) = number(rest.trim_start_matches([' ', ',']))
    {
        let (name, after) = unit(after);
        match seconds_in(&name) {
            Some(smaller) if smaller < scale && scale >= 60.0 => (scale, rest) = (smaller, after),
            _ if rest.starts_with(|c: char| c.is_ascii_digit()) => bail!("its last part has no unit"),
            _ => break,
        }
        seconds += part * scale;
    }
    Ok(Figure { value: seconds, unit: if per.is_empty() { "s".into() } else { format!("s/{per}") } })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after(kind: Kind, label: &str, line: &str) -> Result<Figure> {
        read(kind, line, find(label, line).unwrap())
    }

    #[test]
    fn a_time_is_read_as_programs_print_it() {
        for (line, value, unit) in [
            ("Loop time of 1.25 on 4 procs", 1.25, ""),
            ("step 7: time=2.5e-3s\n", 0.0025, "s"),
            ("time (s): .5", 0.5, "s"),
            ("time [ms] 250", 0.25, "s"),
            ("time in seconds = 1.5D+01", 15.0, "s"),
            ("time ....12sec.", 12.0, "s"),
            ("time 950 ms", 0.95, "s"),
            ("time 12µs", 12e-6, "s"),
            ("time 1.5, 3 steps", 1.5, ""),
            ("time of phase2: 3 Seconds", 3.0, "s"),
            ("time 1m59.0s", 119.0, "s"),
            ("time 2 hours, 5 min 1 s", 7501.0, "s"),
            ("time 2 s, 500 ms of it in MPI", 2.0, "s"),
            ("time 4 ms per step", 0.004, "s/step"),
            ("min time: 3", 3.0, ""),
            ("rate 2.5 MB/s, time 3", 3.0, ""),
        ] {
            let figure = after(Kind::Time(None), "time", line).unwrap_or_else(|why| panic!("{line}: {why}"));
            assert!((figure.value / value - 1.0).abs() < 1e-9 && figure.unit == unit, "{line}: {figure:?}");
        }
    }

    #[test]
    fn what_is_no_time_is_refused() {
        for (label, line) in [
            ("time", "time 1:02:03"),
            ("time", "time 1h05"),
            ("time", "time 1,234.5"),
            ("time", "time 0.0"),
            ("time", "time -3 s"),
            ("time", "time 35%"),
            ("time", "time for 100 steps: 2 s"),
            ("time", "time on rank 3: 2 s"),
            ("time", "timesteps/s: 20"),
            ("time", "steps per second of wall time: 20"),
            ("Performance:", "Performance: 4512.3 tau/day, 10.4 timesteps/s"),
            ("Performance:", "Performance: 12.5 ns/day, 1.9 hours/ns"),
            ("Performance:", "Performance:   12.5   1.9"),
            ("total", "Mop/s total = 1234.5"),
            ("result", "result 7"),
        ] {
            assert!(after(Kind::Time(None), label, line).is_err(), "{line}");
        }
        assert_eq!(after(Kind::Time(Some(60.0)), "result", "result 7").unwrap().value, 420.0);
    }

    #[test]
    fn rates_are_brought_to_one_unit() {
        let rate = |text: &str| after(Kind::Rate, "got", &format!("got {text}"));
        let convert = |text, first| rate(text)?.in_unit_of(&rate(first)?);
        assert_eq!(convert("2 GB/s", "950 MB/s").unwrap(), 2000.0);
        assert_eq!(convert("1.5 Matom-step/s", "9 katom-step/s").unwrap(), 1500.0);
        assert_eq!(convert("3 ns/day", "2 ns/day").unwrap(), 3.0);
        assert!(convert("2 Gb/s", "950 MB/s").is_err());
        assert!(rate("3 ms").is_err() && rate("3 s/it").is_err());
    }
}
