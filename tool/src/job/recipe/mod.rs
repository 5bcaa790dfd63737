//! The variables that put a job on seqlane, or on its baseline. Where the job may choose its MPI, it gets those of
//! every family at once, so none of them may harm another MPI.

mod mpich;
mod open_mpi;

use std::collections::{BTreeMap, BTreeSet};
use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use clap::ValueEnum;
use seqlane::engine::{Place, Settings};
use seqlane::system::{Choices, user_folder};
use serde::Serialize;

use self::mpich::Mpich;
use self::open_mpi::OpenMpi;
use super::line::{Launcher, Line};
use super::mpi::Family;
use super::target::Target;
use crate::installed;

const PROVIDER_PATH: &str = "FI_PROVIDER_PATH";
const END_STEP: &str = "SLURM_KILL_BAD_EXIT";
const TCP_INTERFACE: &str = "FI_TCP_IFACE";
/// The settings that must be on every rank as they are here.
const OURS: [&str; 2] = ["report_to", "key_file"];
const INTERFACE_LISTS: [&str; 2] = ["if_include", "if_exclude"];

#[derive(Clone, Copy, PartialEq, Serialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Baseline {
    /// The MPI's own TCP transport
    Tcp,
    /// Whatever the MPI picks without seqlane, such as UCX
    Default,
}

#[derive(Default)]
pub struct Variables {
    pub values: BTreeMap<String, String>,
    /// Those whose value keeps what the job itself gave them.
    pub merged: BTreeSet<String>,
    /// Those that only a launcher reads.
    pub for_launcher: BTreeMap<String, String>,
    /// A rank that cannot load the provider cannot take part.
    pub need_provider: bool,
}

impl Variables {
    fn set(&mut self, name: impl Into<String>, value: impl Into<String>) {
        self.values.insert(name.into(), value.into());
    }

    fn merge(&mut self, name: impl Into<String>, value: impl Into<String>) {
        let name = name.into();
        self.set(&name, value);
        self.merged.insert(name);
    }

    /// Puts the folder of `file` first where libfabric looks for providers.
    fn add_provider(&mut self, file: &Path, line: &Line) -> Result<()> {
        self.merge(PROVIDER_PATH, provider_path(folder_of(file)?, line.given(PROVIDER_PATH)));
        Ok(())
    }

    fn use_our_provider(&mut self, line: &Line, settings: &Passed) -> Result<()> {
        self.add_provider(&our_provider()?, line)?;
        self.set("FI_PROVIDER", "seqlane");
        settings.iter().for_each(|(name, value)| self.set(Settings::variable(name), value));
        self.pass_on(TCP_INTERFACE, line);
        self.need_provider = true;
        Ok(())
    }

    fn pass_on(&mut self, name: &str, line: &Line) {
        self.values.extend(line.inherited(name).map(|value| (name.into(), value)));
    }
}

fn our_provider() -> Result<PathBuf> {
    installed::provider()
        .context("the provider, libfabric/libseqlane-fi.so, is not installed beside this program")
}

fn provider_path(first: &str, given: Option<String>) -> String {
    let given = given.unwrap_or_default();
    // A mark that must stay at the start.
    let (mark, rest) = given.strip_prefix('@').map_or(("", &*given), |rest| ("@", rest));
    let rest = rest.split(':').filter(|it| !it.is_empty() && *it != first);
    let folders: Vec<_> = [first].into_iter().chain(rest).collect();
    format!("{mark}{}", folders.join(":"))
}

/// For what a script starts, as the script may have replaced the search path, or have named another provider.
pub fn mend_providers(command: &mut Command) -> Result<()> {
    let (file, given) = (our_provider()?, env::var(PROVIDER_PATH).unwrap_or_default());
    let (folder, names) = (folder_of(&file)?, ["FI_PROVIDER", "I_MPI_OFI_PROVIDER"]);
    let chosen = names.iter().find_map(|name| env::var(name).ok().filter(|it| it != "seqlane"));
    match chosen {
        None => command.env(PROVIDER_PATH, provider_path(folder, Some(given))),
        // Intel MPI finds none if the two names differ, nor its own behind our folder.
        Some(chosen) => {
            let others: Vec<_> = given.split(':').filter(|it| *it != folder).collect();
            command.envs(names.map(|name| (name, &chosen))).env(PROVIDER_PATH, others.join(":"))
        }
    };
    Ok(())
}

fn folder_of(file: &Path) -> Result<&str> {
    let folder = file.parent().and_then(Path::to_str).filter(|folder| !folder.contains(':'));
    folder.with_context(|| format!("{} cannot be named in a search path", file.display()))
}

/// The settings that every rank is to get, by their names.
type Passed = BTreeMap<&'static str, String>;

/// Removes those that the job gives in a stronger way. Either list of interfaces replaces both.
fn leave_out(settings: &mut Passed, is_given: impl Fn(&str) -> bool) {
    let has_list = INTERFACE_LISTS.into_iter().any(&is_given);
    settings.retain(|name, _| {
        OURS.contains(name) || !(is_given(name) || has_list && INTERFACE_LISTS.contains(name))
    });
}

pub struct Recipe<'a> {
    pub line: &'a Line,
    pub target: &'a Target,
    pub is_strict: bool,
}

impl Recipe<'_> {
    fn open_mpi(&self) -> Option<OpenMpi<'_>> {
        Some(OpenMpi::new(self, self.target.among(&[Family::OpenMpi])?))
    }

    fn mpich(&self) -> Option<Mpich<'_>> {
        Some(Mpich { recipe: self, likeliest: self.target.among(&[Family::Mpich, Family::IntelMpi])? })
    }

    fn is_for_any_mpi(&self) -> bool {
        matches!(self.target, Target::Any(_))
    }

    /// Whether the ranks start without `launch`'s look for the provider.
    fn is_unguarded(&self) -> bool {
        self.is_for_any_mpi() || self.line.plain_programs().is_empty()
    }

    /// The setting `key_file`, if the job gives it by a flag or an MCA parameter.
    pub fn jobs_key_file(&self) -> Option<String> {
        let variable = Settings::variable("key_file");
        let flagged = || self.line.given(&variable).filter(|_| self.line.assigns(&variable));
        self.open_mpi().and_then(|open_mpi| open_mpi.setting("key_file")).or_else(flagged)
    }

    /// Each host reads its own files. But a launcher may not tell it that the user's is in another folder than usual.
    fn passed_settings(&self) -> Result<Passed> {
        let moved = user_folder()
            .filter(|it| env::home_dir().is_none_or(|home| !it.starts_with(home.join(".config"))));
        let is_unseen = |place: &Place| moved.as_ref().is_some_and(|folder| place.file.starts_with(folder));
        let choices = Choices::of_host()?;
        let given = |name| {
            Some((
                name,
                choices.get(name).filter(|it| it.place.as_ref().is_none_or(is_unseen))?.value.clone(),
            ))
        };
        let mut settings: Passed = Settings::names().filter_map(given).collect();
        settings.extend(self.jobs_key_file().map(|file| ("key_file", file)));
        // A flag may be meant for one program of several.
        leave_out(&mut settings, |name| self.line.assigns(&Settings::variable(name)));
        Ok(settings)
    }

    /// There are none for an MPI that has no way to seqlane.
    pub fn seqlane(&self, report_to: Option<&str>, key_file: Option<&str>) -> Result<Variables> {
        let mut variables = Variables::default();
        if self.target.check_way().is_err() {
            return Ok(variables);
        }
        let mut settings = self.passed_settings()?;
        settings.extend(report_to.map(|address| ("report_to", address.into())));
        // Named, it is missed on a host that lacks it, even if all the ranks' hosts do.
        settings.extend(key_file.map(|path| ("key_file", path.into())));
        self.mpich().map_or(Ok(()), |mpich| mpich.use_seqlane(&settings, &mut variables))?;
        self.open_mpi().map_or(Ok(()), |open_mpi| open_mpi.use_seqlane(&settings, &mut variables))?;
        // srun would leave the other ranks waiting for one that cannot take part. A script's steps may not be MPI's.
        let is_srun = self.line.launcher.as_ref().is_some_and(Launcher::is_srun);
        let may_refuse =
            is_srun && variables.need_provider || self.is_strict && (is_srun || self.line.is_script());
        if may_refuse && self.line.given(END_STEP).is_none() {
            variables.for_launcher.insert(END_STEP.into(), "1".into());
        }
        Ok(variables)
    }

    pub fn baseline(&self, baseline: Baseline, report_to: &str) -> Result<Variables> {
        let mut variables = Variables::default();
        if let Some(mpich) = self.mpich() {
            mpich.use_baseline(baseline, report_to, &mut variables)?;
        }
        if let Some(open_mpi) = self.open_mpi() {
            open_mpi.use_baseline(baseline, report_to, &mut variables);
        }
        Ok(variables)
    }

    pub fn shares_memory_beside_tcp(&self) -> bool {
        !self.is_for_any_mpi() && self.open_mpi().is_some_and(|open_mpi| open_mpi.shares_memory())
    }

    /// Whether seqlane has a list of interfaces of its own.
    fn has_interface_list(&self) -> bool {
        let is_flagged = |list: &&str| self.line.given(&Settings::variable(list)).is_some();
        INTERFACE_LISTS.iter().any(is_flagged)
            || Settings::gather([]).is_ok_and(|it| !it.if_include.is_empty() || !it.if_exclude.is_empty())
            || self.open_mpi().is_some_and(|open_mpi| open_mpi.has_interface_list("seqlane"))
    }

    /// What would hold TCP to an interface, if only seqlane is held to any.
    pub fn missing_tcp_interface(&self) -> Option<&'static str> {
        let for_open_mpi = self.open_mpi().map(|it| (it.has_interface_list("tcp"), "btl_tcp_if_include"));
        let for_mpich = self.mpich().map(|_| (self.line.given(TCP_INTERFACE).is_some(), TCP_INTERFACE));
        match (for_open_mpi, for_mpich) {
            _ if !self.has_interface_list() => None,
            (Some((true, _)), _) | (_, Some((true, _))) => None,
            (Some(_), Some(_)) => Some("btl_tcp_if_include or FI_TCP_IFACE"),
            _ => for_open_mpi.or(for_mpich).map(|(_, name)| name),
        }
    }
}
