//! Open MPI, on ob1: with our component, or where that cannot be loaded, with btl/ofi on the provider.
//! It is never given mtl/ofi, which loses the data of an `MPI_Mrecv` into a type with gaps.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::Result;
use nix::ifaddrs::getifaddrs;
use seqlane::engine::Settings;

use super::{Baseline, INTERFACE_LISTS, OURS, Passed, Recipe, Variables, folder_of, leave_out};
use crate::installed;
use crate::job::mpi::{Mpi, Way};
use crate::job::ompi_info::COMPONENT_PATH;
use crate::job::parameters::{Excluded, Parameters, variable};

/// 4.1 has the first, 5.0 the second, and 5.0 knows it by both names.
const SHARED_MEMORY: [&str; 2] = ["vader", "sm"];
/// The BTLs that reach other hosts, beside tcp and ours.
const OTHER_NETWORKS: [&str; 6] = ["ofi", "openib", "portals4", "uct", "ugni", "usnic"];
/// The components for windows that go through no BTL, and those that do.
const WINDOWS_APART: [&str; 2] = ["portals4", "ucx"];
const WINDOWS_ON_BTLS: [&str; 2] = ["pt2pt", "rdma"];
const COLLECTIVES_APART: [&str; 4] = ["fca", "hcoll", "portals4", "ucc"];
const SEARCH_PATH: &str = "mca_base_component_path";
const USE_ATOMICS: &str = "osc_rdma_acc_use_amo";
const OFI_PROVIDERS: &str = "opal_common_ofi_provider_include";
/// The variables that 5.0's launcher passes to all ranks, and to those that they spawn. `-x` would not reach a script's
/// launcher, and `mca_base_env_list` would end a 4.1 that is also given `-x`.
const FORWARDED: &str = "PMIX_MCA_pmdl_ompi_include_envars";

pub struct OpenMpi<'a> {
    recipe: &'a Recipe<'a>,
    likeliest: Option<&'a Mpi>,
    parameters: Parameters<'a>,
}

impl<'a> OpenMpi<'a> {
    pub fn new(recipe: &'a Recipe<'a>, likeliest: Option<&'a Mpi>) -> Self {
        let sites_file = likeliest.and_then(|mpi| mpi.ompi_info()?.site_parameters());
        OpenMpi { recipe, likeliest, parameters: Parameters::read(recipe.line, sites_file) }
    }

    pub fn use_seqlane(&self, settings: &Passed, variables: &mut Variables) -> Result<()> {
        let is_on_provider = self.likeliest.is_some_and(|mpi| matches!(mpi.way(), Ok(Way::BtlOfi)));
        self.use_ob1(if is_on_provider { "ofi" } else { "seqlane" }, variables);
        if !is_on_provider || self.recipe.is_for_any_mpi() {
            self.use_component(settings, variables)?;
        }
        if is_on_provider {
            return self.use_btl_ofi(settings, variables);
        }
        if self.recipe.is_for_any_mpi() {
            // The provider is named for MPICH's sake. Whichever components a script allows, none is to take it.
            variables.set(variable(OFI_PROVIDERS), "none");
        }
        Ok(())
    }

    pub fn use_baseline(&self, baseline: Baseline, report_to: &str, variables: &mut Variables) {
        variables.set(variable("btl_seqlane_report_to"), report_to);
        if baseline == Baseline::Tcp {
            return self.use_ob1("tcp", variables);
        }
        let btls = match self.parameters.given("btl") {
            Some(listed) if !listed.starts_with('^') => {
                listed.split(',').filter(|it| it.trim() != "seqlane").collect::<Vec<_>>().join(",")
            }
            excluding => Excluded::by(excluding.as_deref(), &[]).with(&["seqlane"]).selection(),
        };
        variables.merge(variable("btl"), btls);
    }

    /// The BTLs that the job itself does without.
    fn unwanted_btls(&self) -> Excluded {
        let given = self.parameters.given("btl");
        let excluded = Excluded::by(given.as_deref(), &["vader", "sm", "smcuda", "tcp", "seqlane", "ofi"]);
        let is_excluding = given.is_none_or(|it| it.starts_with('^'));
        let has_memory = is_excluding || !SHARED_MEMORY.iter().all(|name| excluded.has(name));
        if has_memory && !is_excluding { excluded.without(&SHARED_MEMORY) } else { excluded }
    }

    pub fn shares_memory(&self) -> bool {
        let excluded = self.unwanted_btls();
        !excluded.has("vader") && (self.is_before_5() || !excluded.has("sm"))
    }

    fn is_before_5(&self) -> bool {
        self.likeliest.is_some_and(Mpi::is_before_5)
    }

    pub fn has_interface_list(&self, btl: &str) -> bool {
        INTERFACE_LISTS.iter().any(|list| self.parameters.given(&format!("btl_{btl}_{list}")).is_some())
    }

    /// A script's own flags beat a plain variable, but not one that also names the `project`.
    fn choose(&self, project: &str, framework: &str, selection: &str, variables: &mut Variables) {
        variables.set(variable(framework), selection);
        if self.recipe.is_strict {
            variables.set(variable(&format!("{project}_{framework}")), selection);
        }
    }

    /// Has `btl` carry all that goes between hosts.
    fn use_ob1(&self, btl: &str, variables: &mut Variables) {
        self.choose("ompi", "pml", "ob1", variables);
        variables.set(variable("mtl"), "^ofi");

        let unwanted = self.unwanted_btls();
        if !unwanted.has(btl) {
            variables.merged.insert(variable("btl"));
        }
        let btls = if self.recipe.is_strict {
            // A host that lacks one of them ends the job, and Open MPI names both.
            let memory = self.shares_memory().then_some("vader");
            let gpus = self.parameters.given("btl").is_some_and(|it| it.contains("smcuda"))
                && !unwanted.has("smcuda");
            let listed = ["self"].into_iter().chain(memory).chain(gpus.then_some("smcuda")).chain([btl]);
            listed.collect::<Vec<_>>().join(",")
        } else {
            // btl/ofi would wait for ever for the address of a rank that has only TCP.
            let rival: &[_] = match btl {
                "tcp" => &["seqlane"],
                "ofi" => &["tcp"],
                _ => &[],
            };
            unwanted.with(&OTHER_NETWORKS).without(&[btl, "seqlane"]).with(rival).selection()
        };
        self.choose("opal", "btl", &btls, variables);

        let given = self.parameters.given("osc");
        let mut windows = Excluded::by(given.as_deref(), &["pt2pt", "rdma", "sm"]);
        if WINDOWS_ON_BTLS.iter().all(|name| windows.has(name)) {
            windows = Excluded::by(None, &[]);
        } else if self.parameters.users("osc").is_none() {
            // Debian's 4.1 leaves it out, and then has no windows over TCP.
            windows = windows.without(&["pt2pt"]);
        } else {
            variables.merged.insert(variable("osc"));
        }
        self.choose("ompi", "osc", &windows.with(&WINDOWS_APART).selection(), variables);

        if self.recipe.is_strict {
            let given = self.parameters.given("coll");
            let known = ["adapt", "cuda", "han", "sm", "sync", "tuned"];
            let collectives = Excluded::by(given.as_deref(), &known).with(&COLLECTIVES_APART);
            self.choose("ompi", "coll", &collectives.selection(), variables);
            variables.merged.insert(variable("coll"));
        }
        if !self.is_before_5() && self.parameters.given(USE_ATOMICS).is_none() {
            // osc/rdma's emulation of atomics over sends drops an MPI_LAND.
            variables.set(variable(USE_ATOMICS), "0");
        }
    }

    /// One of seqlane's, as a parameter.
    pub fn setting(&self, name: &str) -> Option<String> {
        self.parameters.given(&format!("btl_seqlane_{name}"))
    }

    fn not_given_as_parameters(&self, settings: &Passed) -> Passed {
        let mut settings = settings.clone();
        leave_out(&mut settings, |name| self.setting(name).is_some());
        settings
    }

    fn use_component(&self, settings: &Passed, variables: &mut Variables) -> Result<()> {
        if let Some(file) = installed::component() {
            // The site's file may be of another Open MPI than the script's.
            let is_any = self.recipe.is_for_any_mpi();
            let given =
                if is_any { self.parameters.users(SEARCH_PATH) } else { self.parameters.given(SEARCH_PATH) };
            let given = given.as_deref().unwrap_or("SYSTEM_DEFAULT:USER_DEFAULT");
            let search = search_path(given, folder_of(&file)?, |folder| self.may_come_first(folder, &file));
            // A script that sets the path itself must be able to.
            let is_scripts = self.recipe.line.has_script_with(SEARCH_PATH);
            variables.merge(if is_scripts { variable(SEARCH_PATH) } else { COMPONENT_PATH.into() }, search);
        }
        // The launcher passes parameters on, and a parameter beats a variable.
        for (name, value) in self.not_given_as_parameters(settings) {
            variables.set(variable(&format!("btl_seqlane_{name}")), value);
        }
        Ok(())
    }

    /// Whether `folder` is there, and may be searched before that of our component, `file`. The component of an earlier
    /// release would know nothing of keys.
    fn may_come_first(&self, folder: &str, file: &Path) -> bool {
        let is_systems = matches!(folder, "SYSTEM_DEFAULT" | "SYS_DEFAULT");
        let place = if is_systems {
            self.likeliest.and_then(|mpi| mpi.ompi_info()?.components())
        } else {
            Some(folder)
        };
        let other =
            place.zip(file.file_name()).and_then(|(it, name)| Path::new(it).join(name).canonicalize().ok());
        let hides_ours = other.is_some_and(|other| file.canonicalize().is_ok_and(|ours| ours != other));
        (is_systems || Path::new(folder).is_dir()) && !(self.recipe.is_strict && hides_ours)
    }

    fn use_btl_ofi(&self, settings: &Passed, variables: &mut Variables) -> Result<()> {
        // The provider reads no parameters.
        let mut settings = self.not_given_as_parameters(settings);
        let as_parameter = |name| Some((name, self.setting(name)?));
        settings.extend(Settings::names().filter(|name| !OURS.contains(name)).filter_map(as_parameter));
        if !self.recipe.has_interface_list() {
            let of_tcp = |list| self.parameters.given(&format!("btl_tcp_{list}"));
            let excluded = || Some(("if_exclude", with_longer_names(&of_tcp("if_exclude")?)));
            settings.extend(of_tcp("if_include").map(|it| ("if_include", it)).or_else(excluded));
        }
        variables.use_our_provider(self.recipe.line, &settings)?;
        for (parameter, value) in [
            (OFI_PROVIDERS, "seqlane"),
            // Messages as well as windows.
            ("btl_ofi_mode", "2"),
            // This keeps ob1 to sends. By a get or a put it would write past the end of a receive that is too short.
            ("pml_ob1_max_rdma_per_request", "0"),
            // btl/ofi would take the minimum of signed integers as if they were unsigned.
            (USE_ATOMICS, "0"),
        ] {
            variables.set(variable(parameter), value);
        }
        if self.recipe.is_unguarded() {
            // A rank that finds no provider then fails in MPI_Init, and Open MPI names its host.
            variables.set(variable("mpi_add_procs_cutoff"), i32::MAX.to_string());
        }
        let usual = self.recipe.line.given(FORWARDED).unwrap_or("OMPI_*,OPAL_*".into());
        let ours =
            variables.values.keys().filter(|name| name.starts_with("FI_") || name.starts_with("SEQLANE_"));
        let names: Vec<_> = [&usual].into_iter().chain(ours).map(String::as_str).collect();
        variables.for_launcher.insert(FORWARDED.into(), names.join(","));
        Ok(())
    }
}

/// Open MPI stops searching at the first folder that a host lacks. So ours comes after those that are sure to be there,
/// and a host without it still finds the rest.
fn search_path(given: &str, ours: &str, may_come_first: impl Fn(&str) -> bool) -> String {
    let mut folders: Vec<_> = given.split(':').filter(|it| !it.is_empty() && *it != ours).collect();
    folders.insert(folders.iter().take_while(|it| may_come_first(it)).count(), ours);
    folders.join(":")
}

/// To btl/tcp, an excluded name stands for every name that starts with it.
fn with_longer_names(list: &str) -> String {
    let mut words: BTreeSet<_> =
        list.split(',').map(|it| it.trim().to_owned()).filter(|it| !it.is_empty()).collect();
    let names = getifaddrs().into_iter().flatten().map(|it| it.interface_name);
    let longer: Vec<_> = names.filter(|name| words.iter().any(|word| name.starts_with(word))).collect();
    words.extend(longer);
    Vec::from_iter(words).join(",")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn our_folder_comes_before_the_first_that_may_be_missing() {
        for (given, expected) in [
            ("SYSTEM_DEFAULT:USER_DEFAULT", "SYSTEM_DEFAULT:/ours:USER_DEFAULT"),
            ("/ours:SYSTEM_DEFAULT", "SYSTEM_DEFAULT:/ours"),
            ("/usr::SYS_DEFAULT:/no/such/folder:/etc", "/usr:SYS_DEFAULT:/ours:/no/such/folder:/etc"),
        ] {
            assert_eq!(search_path(given, "/ours", |it| it.starts_with("SYS") || it == "/usr"), expected);
        }
    }
}
