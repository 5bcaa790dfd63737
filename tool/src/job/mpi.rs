//! An installed MPI: how it is found, what it says of itself, and its way to seqlane.

use std::fmt::{self, Display, Formatter};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;
use std::{env, thread};

use anyhow::{Context, Result, bail, ensure};
use serde::Serialize;

use super::ompi_info::OmpiInfo;
use super::{answer_of, library};

/// An MPI has the first two. Debian keeps several in one folder, under the others.
const LAUNCHERS: [&[&str]; 3] = [&["mpirun", "mpiexec"], &["mpirun.openmpi"], &["mpirun.mpich"]];

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Way {
    Component,
    /// Open MPI's own btl/ofi, on the provider.
    BtlOfi,
    Provider,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Family {
    OpenMpi,
    Mpich,
    IntelMpi,
}

#[derive(Debug, PartialEq)]
pub struct Mpi {
    pub family: Family,
    pub version: String,
    /// MPICH's, such as `ch4:ofi`, where it is known.
    device: Option<String>,
    /// Its launcher or its library, from which its other files are found.
    pub file: PathBuf,
    ompi_info: OnceLock<Option<OmpiInfo>>,
}

impl Display for Mpi {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let name = match self.family {
            Family::OpenMpi => "Open MPI",
            Family::Mpich => "MPICH",
            Family::IntelMpi => "Intel MPI",
        };
        write!(f, "{name} {}", self.version)
    }
}

impl Mpi {
    /// Those on PATH, and those of the active virtual and conda environments, in that order. One that was installed
    /// beside this program, in an environment that is yet to be activated, comes first.
    pub fn at_hand() -> Vec<Mpi> {
        let mut folders: Vec<_> = env::split_paths(&env::var_os("PATH").unwrap_or_default()).collect();
        let prefixes = ["VIRTUAL_ENV", "CONDA_PREFIX"].into_iter().filter_map(env::var_os);
        folders.extend(prefixes.map(|prefix| Path::new(&prefix).join("bin")));
        let own = env::current_exe().ok().and_then(|program| Some(program.parent()?.to_owned()));
        if let Some(own) =
            own.filter(|own| folders.iter().all(|it| it.canonicalize().ok().as_ref() != Some(own)))
        {
            folders.insert(0, own);
        }
        let (mut launchers, mut files) = (Vec::new(), Vec::new());
        for path in folders.iter().flat_map(|folder| launchers_in(folder)) {
            if let Some(file) = path.canonicalize().ok().filter(|file| !files.contains(file)) {
                files.push(file);
                launchers.push(path);
            }
        }
        let ask = |path: &PathBuf| {
            let path = path.clone();
            thread::spawn(move || Mpi::of_launcher(&path))
        };
        let asked: Vec<_> = launchers.iter().map(ask).collect();
        asked.into_iter().filter_map(|answer| answer.join().ok()?).collect()
    }

    /// `place` is its launcher, by name or path, or its prefix or `bin`.
    pub fn at(place: &Path) -> Result<Mpi> {
        let within =
            [place.join("bin"), place.to_owned()].into_iter().find_map(|it| launchers_in(&it).next());
        let launcher = within.or_else(|| which::which(place).ok()).with_context(|| {
            format!("{place:?} is neither an MPI's mpiexec nor a folder that has one in it, or in its bin")
        })?;
        Mpi::of_launcher(&launcher).with_context(|| {
            format!(
                "`{} --version` fails, or names none of Open MPI, MPICH and Intel MPI",
                launcher.display()
            )
        })
    }

    pub fn of_library(path: &Path) -> Option<Mpi> {
        Mpi::parse(&library::version(path)?, path)
    }

    /// Whether `library` was installed with this launcher.
    pub fn has_library(&self, library: &Path) -> bool {
        let prefix = |file: &Path| Some(file.canonicalize().ok()?.parent()?.parent()?.to_owned());
        // A distribution keeps several MPIs there.
        prefix(library).is_some_and(|it| it != Path::new("/usr") && Some(it) == prefix(&self.file))
    }

    pub fn of_launcher(path: &Path) -> Option<Mpi> {
        // Intel's mpirun is a script that needs its own folder on PATH.
        let folders = path.parent().map(Path::to_owned).into_iter();
        let search = env::var_os("PATH").unwrap_or_default();
        let search = env::join_paths(folders.chain(env::split_paths(&search))).unwrap_or(search);
        let mpi = Mpi::parse(&answer_of(Command::new(path).arg("--version").env("PATH", search))?, path)?;
        let better = || Mpi::parse(&answer_of(&mut Command::new(mpi.tool("mpichversion")?))?, path);
        // That loads the whole library, which can take half a second.
        let is_vague = mpi.family == Family::Mpich && mpi.device.as_deref().is_none_or(|it| it == "ch4");
        is_vague.then(better).flatten().or(Some(mpi))
    }

    /// Reads what a library, a launcher or `mpichversion` says of itself.
    pub fn parse(text: &str, file: &Path) -> Option<Mpi> {
        let has = |marks: &[&str]| marks.iter().any(|mark| text.contains(mark));
        let family = if has(&["Intel(R) MPI"]) {
            Family::IntelMpi
        } else if has(&["Open MPI", "OpenRTE"]) {
            Family::OpenMpi
        } else {
            has(&["HYDRA", "MPICH", "MVAPICH"]).then_some(Family::Mpich)?
        };
        let mut words = text.split([' ', '\t', '\n', ',']).map(|word| word.trim_start_matches('v'));
        let version =
            words.find(|word| word.starts_with(|c: char| c.is_ascii_digit()) && word.contains('.'))?;
        let stated =
            || Some(text.split_once(" Device")?.1.lines().next()?.trim_start_matches([' ', ':', '\t']));
        let configured = || text.split_once("--with-device=")?.1.split(['\'', ' ', '\n']).next();
        let device = stated().or_else(configured).map(|device| device.trim().to_owned());
        Some(Mpi { family, version: version.into(), device, file: file.into(), ompi_info: OnceLock::new() })
    }

    /// One of this MPI's programs: in its own prefix, wherever links to its file lead.
    pub fn tool(&self, name: &str) -> Option<PathBuf> {
        let real = self.file.canonicalize().ok()?;
        let beside = [&real, &self.file].map(|file| file.with_file_name(name));
        let above = real.ancestors().skip(2).map(|prefix| prefix.join("bin").join(name));
        beside.into_iter().chain(above).find(|path| path.exists())
    }

    /// Of an Open MPI.
    pub fn is_before_5(&self) -> bool {
        self.version
            .split('.')
            .next()
            .and_then(|major| major.parse().ok())
            .is_some_and(|major: u32| major < 5)
    }

    pub fn ompi_info(&self) -> Option<&OmpiInfo> {
        self.ompi_info.get_or_init(|| OmpiInfo::ask(&self.tool("ompi_info")?)).as_ref()
    }

    /// The error says why it has none.
    pub fn way(&self) -> Result<Way> {
        let refusal = format!("{self} ({}) cannot use seqlane", self.file.display());
        match (self.family, self.device.as_deref()) {
            (Family::OpenMpi, _) => {
                // Offering the component does no harm.
                let Some(info) = self.ompi_info().filter(|info| !info.has_btl("seqlane")) else {
                    return Ok(Way::Component);
                };
                let cause = "it does not load the component, which fits release builds from 4.1 on";
                ensure!(!self.is_before_5(), "{refusal}: {cause}, and before 5.0 btl/ofi can deadlock");
                ensure!(
                    info.has_btl("ofi"),
                    "{refusal}: {cause}, and it lacks btl/ofi, which the provider needs"
                );
                Ok(Way::BtlOfi)
            }
            // `ch4` alone means its default, which has libfabric.
            (Family::Mpich, Some(device))
                if device != "ch4" && !(device.starts_with("ch4") && device.contains("ofi")) =>
            {
                bail!(
                    "{refusal}: its device is {device}, and only ch4:ofi takes a libfabric provider. Use an MPICH \
                     built with --with-device=ch4:ofi, such as PyPI's or conda-forge's, or Open MPI"
                )
            }
            _ => Ok(Way::Provider),
        }
    }
}

fn launchers_in(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let find = |names: &[&str]| names.iter().map(|name| folder.join(name)).find(|path| path.is_file());
    LAUNCHERS.map(find).into_iter().flatten()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn libraries_and_launchers_are_told_apart_and_judged() {
        for (text, name, is_usable) in [
            ("Open MPI v4.1.4, package: Debian OpenMPI, ident: 4.1.4", "Open MPI 4.1.4", true),
            ("mpiexec (OpenRTE) 4.1.4\n", "Open MPI 4.1.4", true),
            ("Intel(R) MPI Library for Linux* OS, Version 2021.18.1 Build", "Intel MPI 2021.18.1", true),
            ("MPICH Version:      5.0.2\nMPICH Device:       ch4:ucx ofi\n", "MPICH 5.0.2", true),
            ("MPICH Version:\t4.0.2\nMPICH Device:\tch4:ucx\nMPICH configure: ofi", "MPICH 4.0.2", false),
            ("MVAPICH2 Version      :\t2.3.7\nMVAPICH2 Device       :\tch3:mrail\n", "MPICH 2.3.7", false),
            (
                "HYDRA build details:\n Version: 3.3.2\n '--with-device=ch3:nemesis:ofi' x",
                "MPICH 3.3.2",
                false,
            ),
            ("HYDRA build details:\n Version: 4.2.3\n Configure options: '--prefix=/x'", "MPICH 4.2.3", true),
        ] {
            let mpi = Mpi::parse(text, Path::new("file")).unwrap();
            assert_eq!((mpi.to_string(), mpi.way().is_ok()), (name.into(), is_usable), "{text}");
        }
        assert_eq!(Mpi::parse("slurm 22.05.8", Path::new("srun")), None);
    }
}
