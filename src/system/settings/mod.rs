//! Where settings come from. Weakest first: the site's file, the user's file, variables, and the caller.

mod file;

use std::path::PathBuf;

use etcetera::BaseStrategy;

pub use self::file::{FileError, is_absent};
use crate::engine::{Error, Place, Settings};

const SITE_FOLDER: &str = "/etc/seqlane";
const FILE_NAME: &str = "settings.toml";
/// They answer one question, so a source that gives either replaces both.
const INTERFACE_LISTS: [&str; 2] = ["if_include", "if_exclude"];

/// `seqlane` in the user's configuration folder. A user may have no home.
pub fn user_folder() -> Option<PathBuf> {
    Some(etcetera::choose_base_strategy().ok()?.config_dir().join("seqlane"))
}

/// Weakest first. They need not exist.
pub fn settings_files() -> Vec<PathBuf> {
    [Some(SITE_FOLDER.into()), user_folder()].into_iter().flatten().map(|it| it.join(FILE_NAME)).collect()
}

/// A setting's value, as somebody gave it. An empty one asks for the default.
#[derive(Clone, Debug, PartialEq)]
pub struct Choice {
    pub name: String,
    pub value: String,
    /// Unless it is a variable's or the caller's.
    pub place: Option<Place>,
}

impl Choice {
    fn new(name: &str, value: &str) -> Choice {
        Choice { name: name.trim().to_ascii_lowercase(), value: value.trim().into(), place: None }
    }
}

/// What one source gives, or several together.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Choices(Vec<Choice>);

impl<'a> FromIterator<(&'a str, &'a str)> for Choices {
    fn from_iter<I: IntoIterator<Item = (&'a str, &'a str)>>(pairs: I) -> Choices {
        Choices(pairs.into_iter().map(|(name, value)| Choice::new(name, value)).collect())
    }
}

impl Choices {
    /// Those of the files and the variables.
    pub fn of_host() -> Result<Choices, FileError> {
        Ok(Choices::of_files()?.under(Choices::of_variables()))
    }

    pub fn of_files() -> Result<Choices, FileError> {
        settings_files().iter().try_fold(Choices::default(), |all, path| Ok(all.under(Choices::read(path)?)))
    }

    pub fn of_variables() -> Choices {
        let read =
            |name| Some(Choice::new(name, &std::env::var_os(Settings::variable(name))?.to_string_lossy()));
        Choices(Settings::names().filter_map(read).collect())
    }

    /// These, as far as `stronger` does not replace them.
    pub fn under(mut self, mut stronger: Choices) -> Choices {
        // A script's unset variable must not switch a site's encryption off.
        stronger.0.retain(|Choice { name, value, .. }| name != "key_file" || !value.is_empty());
        let has_list = INTERFACE_LISTS.iter().any(|list| stronger.value(list).is_some());
        self.0.retain(|Choice { name, .. }| {
            stronger.get(name).is_none() && !(has_list && INTERFACE_LISTS.contains(&name.as_str()))
        });
        self.0.extend(stronger.0);
        self
    }

    pub fn get(&self, name: &str) -> Option<&Choice> {
        self.0.iter().rfind(|choice| choice.name == name)
    }

    /// `None` if the setting is left at its default.
    pub fn value(&self, name: &str) -> Option<&str> {
        self.get(name).map(|choice| choice.value.as_str()).filter(|value| !value.is_empty())
    }

    pub fn settings(&self) -> Result<Settings, Error> {
        let mut settings = Settings::default();
        for Choice { name, value, place } in &self.0 {
            settings.set(name, value)?;
            settings.places.extend(place.clone().map(|place| (name.clone(), place)));
        }
        if !settings.if_include.is_empty() && !settings.if_exclude.is_empty() {
            return Err(Error::Setting(
                "if_include and if_exclude are both set: use one or the other".into(),
            ));
        }
        Ok(settings)
    }
}

impl Settings {
    /// The defaults, overridden by the files, then by `SEQLANE_*` variables, and then by `explicit`.
    pub fn gather<'a>(explicit: impl IntoIterator<Item = (&'a str, &'a str)>) -> Result<Self, Error> {
        Choices::of_host()?.under(explicit.into_iter().collect()).settings()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn layered(sources: &[&[(&str, &str)]]) -> Result<Settings, String> {
        let sources = sources.iter().map(|pairs| pairs.iter().copied().collect());
        sources.fold(Choices::default(), Choices::under).settings().map_err(|error| error.to_string())
    }

    #[test]
    fn a_stronger_source_replaces_only_what_it_gives() {
        let weak = [("port_range", "5000-5100"), ("dscp", "ef"), ("checksum", "maybe")];
        let strong = [(" Port_Range", ""), ("checksum", "on")];
        assert_eq!(layered(&[&weak, &strong]), layered(&[&[("dscp", "46"), ("checksum", "on")]]));
    }

    #[test]
    fn only_none_takes_a_key_back() {
        let site = [("key_file", "/etc/key")];
        assert_eq!(layered(&[&site, &[("key_file", " ")]]), layered(&[&site]));
        assert_eq!(layered(&[&site, &[("key_file", "none")]]), layered(&[&[("key_file", "none")]]));
    }

    #[test]
    fn a_pasted_key_is_never_quoted() {
        let error = layered(&[&[("key_file", "seqlane-key-v1:0123")]]).unwrap_err();
        assert!(error.contains("holds a key") && !error.contains("0123"), "{error}");
    }

    #[test]
    fn the_interface_lists_are_one_choice() {
        let (include, exclude) = (("if_include", "a"), ("if_exclude", "b"));
        assert!(layered(&[&[include, exclude]]).is_err());
        assert_eq!(layered(&[&[include], &[exclude]]), layered(&[&[exclude]]));
        assert_eq!(layered(&[&[exclude], &[include]]), layered(&[&[include]]));
        assert_eq!(layered(&[&[include], &[("if_exclude", " ")]]), layered(&[&[include]]));
    }

    #[test]
    fn a_port_range_means_one_port_unless_more_are_allowed() {
        let ports = |given: &[_]| layered(&[given]).unwrap().ports_on_a_rail();
        assert_eq!(ports(&[("source_ports", "Auto")]), 32);
        assert_eq!(ports(&[("port_range", "5000-5100")]), 1);
        assert_eq!(ports(&[("port_range", "5000-5100"), ("source_ports", "8")]), 8);
    }
}
