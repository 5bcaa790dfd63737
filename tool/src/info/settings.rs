//! Each setting's value, and where it came from.

use std::env;
use std::fmt::{self, Display, Formatter};
use std::path::Path;

use seqlane::engine::{Description, Place, Settings};
use seqlane::system::{self, Choices, FileError};
use serde::Serialize;

use super::{Problems, quoted};
use crate::output::printable;

#[derive(Serialize)]
pub struct Listing {
    /// Weakest first.
    settings_files: Vec<File>,
    settings: Vec<Setting>,
}

#[derive(Serialize)]
struct File {
    path: String,
    exists: bool,
}

#[derive(Serialize)]
struct Setting {
    name: &'static str,
    variable: String,
    value: String,
    #[serde(flatten)]
    source: Source,
    default: &'static str,
    help: &'static str,
}

#[derive(Serialize)]
#[serde(tag = "source", rename_all = "lowercase")]
enum Source {
    Default,
    File { file: String, line: usize },
    Variable,
}

impl Setting {
    fn new(description: &Description, choices: &Choices) -> Setting {
        let [name, default, help] =
            [description.name, description.default, description.help].map(|text| text.trim_end_matches('\0'));
        let source = match choices.get(name).map(|choice| &choice.place) {
            None => Source::Default,
            Some(None) => Source::Variable,
            Some(Some(Place { file, line })) => {
                Source::File { file: file.display().to_string(), line: *line }
            }
        };
        let value = choices.value(name).unwrap_or(default).into();
        Setting { name, variable: Settings::variable(name), value, source, default, help }
    }
}

impl Display for Setting {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let source = match &self.source {
            Source::Default => String::new(),
            Source::File { file, line } => format!(" (from {file}, line {line})"),
            Source::Variable => " (from the variable)".into(),
        };
        let assignment = printable(&format!("{}={}{source}", self.variable, self.value));
        write!(f, "{assignment:<32} {}", self.help)
    }
}

impl Display for Listing {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        writeln!(f, "Settings files")?;
        for File { path, exists } in &self.settings_files {
            writeln!(f, "  {}{}", printable(path), if *exists { "" } else { " (absent)" })?;
        }
        writeln!(f, "\nSettings")?;
        self.settings.iter().try_for_each(|setting| writeln!(f, "  {setting}"))
    }
}

fn quoted_path(path: &Path) -> String {
    quoted(&path.to_string_lossy())
}

fn edit(Place { file, line }: &Place) -> String {
    format!("${{EDITOR:-vi}} +{line} {}", quoted_path(file))
}

fn unset(name: &str) -> String {
    format!("unset {}", Settings::variable(name))
}

/// The command with which to take a setting back.
pub fn undo(settings: Option<&Settings>, name: &str) -> String {
    settings.and_then(|settings| settings.places.get(name)).map_or_else(|| unset(name), edit)
}

/// The settings to show, and those to run with if all are valid.
pub fn inspect(problems: &mut Problems) -> (Listing, Option<Settings>) {
    for variable in env::vars_os().map(|(name, _)| name.to_string_lossy().into_owned()) {
        if variable.to_uppercase().starts_with("SEQLANE_")
            && Settings::names().all(|name| Settings::variable(name) != variable)
        {
            problems.warn(
                format!("{variable} is no setting, and has no effect"),
                format!("unset {}", quoted(&variable)),
            );
        }
    }
    let choices = Choices::of_host().unwrap_or_else(|error| {
        let mend = match &error {
            FileError::Unreadable(file, _) => format!("namei -l {}", quoted_path(file)),
            FileError::Line(place, _) => edit(place),
        };
        problems.fail(error, mend);
        Choices::of_variables()
    });
    for name in Settings::names() {
        if let Err(error) = Settings::default().set(name, choices.value(name).unwrap_or_default()) {
            problems.fail(error, unset(name));
        }
    }
    let settings = (!problems.are_fatal())
        .then(|| choices.settings().map_err(|error| problems.fail(error, unset("if_exclude"))).ok());
    let describe = |path: &Path| File { path: path.display().to_string(), exists: !system::is_absent(path) };
    let listing = Listing {
        settings_files: system::settings_files().iter().map(|path| describe(path)).collect(),
        settings: Settings::DESCRIPTIONS.iter().map(|it| Setting::new(it, &choices)).collect(),
    };
    (listing, settings.flatten())
}
