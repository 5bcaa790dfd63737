//! Each setting's value, as the environment gives it.

use std::env;
use std::fmt::{self, Display, Formatter};

use seqlane::engine::{Description, Settings};
use serde::Serialize;

use super::{Problems, quoted};
use crate::output::printable;

#[derive(Serialize)]
pub struct Setting {
    name: &'static str,
    variable: String,
    value: String,
    default: &'static str,
    help: &'static str,
}

impl Setting {
    fn read(description: &Description) -> Setting {
        let [name, default, help] =
            [description.name, description.default, description.help].map(|text| text.trim_end_matches('\0'));
        let variable = Settings::variable(name);
        let given = env::var_os(&variable).unwrap_or_default().to_string_lossy().trim().to_owned();
        Setting {
            name,
            variable,
            value: if given.is_empty() { default.into() } else { given },
            default,
            help,
        }
    }
}

impl Display for Setting {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let mark = if self.value == self.default { "" } else { " (set)" };
        let assignment = format!("{}={}{mark}", self.variable, printable(&self.value));
        write!(f, "{assignment:<32} {}", self.help)
    }
}

/// The settings to show, and those to run with if all are valid.
pub fn inspect(problems: &mut Problems) -> (Vec<Setting>, Option<Settings>) {
    let listed: Vec<_> = Settings::DESCRIPTIONS.iter().map(Setting::read).collect();
    for variable in env::vars_os().map(|(name, _)| name.to_string_lossy().into_owned()) {
        if variable.to_uppercase().starts_with("SEQLANE_")
            && listed.iter().all(|known| known.variable != variable)
        {
            problems.warn(
                format!("{variable} is no setting, and has no effect"),
                format!("unset {}", quoted(&variable)),
            );
        }
    }
    for Setting { name, variable, value, .. } in &listed {
        if let Err(error) = Settings::default().set(name, value) {
            problems.fail(error, format!("unset {variable}"));
        }
    }
    let settings = Settings::gather([]).map_err(|error| {
        if !problems.are_fatal() {
            problems.fail(error, format!("unset {}", Settings::variable("if_exclude")));
        }
    });
    (listed, settings.ok())
}
