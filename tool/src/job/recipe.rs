//! The variables that put a job on seqlane, or on TCP, under each MPI.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use seqlane::engine::Settings;
use serde::Serialize;

use super::answer_of;
use super::line::Line;
use super::mpi::{Family, Mpi};
use crate::installed;

pub type Variables = BTreeMap<String, String>;

pub const COMPONENT_PATH: &str = "OMPI_MCA_mca_base_component_path";
const USE_ATOMICS: &str = "OMPI_MCA_osc_rdma_acc_use_amo";
const TCP_INTERFACE: &str = "FI_TCP_IFACE";
const INTERFACE_LISTS: [&str; 2] = ["if_include", "if_exclude"];

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Plugin {
    Btl,
    Provider,
}

pub struct Recipe {
    pub plugin: Plugin,
    pub seqlane: Variables,
    pub tcp: Variables,
}

fn variables<const N: usize>(pairs: [(&str, &str); N]) -> Variables {
    pairs.into_iter().map(|(name, value)| (name.into(), value.into())).collect()
}

fn folder_before(file: &Path, rest: Option<String>) -> Result<String> {
    let folder = file.parent().and_then(Path::to_str).filter(|folder| !folder.contains(':'));
    let folder = folder.with_context(|| format!("{} cannot be named in a search path", file.display()))?;
    Ok(rest.map_or(folder.into(), |rest| format!("{folder}:{rest}")))
}

/// The `SEQLANE_*` variables to pass on from our environment, by their settings' names.
fn settings(line: &Line) -> impl Iterator<Item = (&'static str, String)> {
    crate::setting_names().filter_map(|name| Some((name, line.inherited(&Settings::variable(name))?)))
}

impl Recipe {
    pub fn new(mpi: &Mpi, line: &Line) -> Result<Recipe> {
        mpi.check_device()?;
        let naming = |provider| match mpi.family {
            Family::IntelMpi => variables([
                ("FI_PROVIDER", provider),
                ("I_MPI_OFI_PROVIDER", provider),
                (
                    "I_MPI_FABRICS",
                    if line.given("I_MPI_FABRICS").as_deref() == Some("ofi") { "ofi" } else { "shm:ofi" },
                ),
            ]),
            _ => variables([("FI_PROVIDER", provider), ("MPIR_CVAR_CH4_NETMOD", "ofi")]),
        };
        if mpi.family == Family::OpenMpi {
            return Recipe::for_open_mpi(mpi, line);
        }
        let (mut seqlane, mut tcp) = (provider_variables(line)?, naming("tcp"));
        seqlane.extend(naming("seqlane"));
        tcp.extend(seqlane.get(TCP_INTERFACE).map(|interface| (TCP_INTERFACE.into(), interface.clone())));
        // Intel's tcp provider is a plug-in too, which only an activated environment names.
        if let Some(plugin) = intel_tcp_provider(mpi) {
            tcp.insert("FI_PROVIDER_PATH".into(), folder_before(&plugin, line.given("FI_PROVIDER_PATH"))?);
        }
        Ok(Recipe { plugin: Plugin::Provider, seqlane, tcp })
    }

    fn for_open_mpi(mpi: &Mpi, line: &Line) -> Result<Recipe> {
        let searched = line.given(COMPONENT_PATH).unwrap_or("SYSTEM_DEFAULT".into());
        let search = installed::component().map(|file| folder_before(&file, Some(searched))).transpose()?;
        let search = Variables::from_iter(search.map(|search| (COMPONENT_PATH.into(), search)));
        let ompi_info =
            mpi.tool("ompi_info").with_context(|| format!("cannot find the ompi_info of {mpi}"))?;
        let listing = answer_of(Command::new(&ompi_info).arg("--parsable").envs(&search))
            .with_context(|| format!("{} fails", ompi_info.display()))?;
        let has = |component: &str| listing.contains(&format!("\nmca:{component}:"));

        let is_before_5 = mpi.version.starts_with(['3', '4']);
        let local = local_btls(line, if has("btl:vader") { "vader" } else { "sm" });
        let choosing = |btls: &str| {
            let mut chosen =
                variables([("OMPI_MCA_pml", "ob1"), ("OMPI_MCA_btl", &format!("{local},{btls}"))]);
            // UCX would take windows to a TCP of its own. This also lets Debian's 4.1 use osc/pt2pt.
            chosen.insert("OMPI_MCA_osc".into(), line.given("OMPI_MCA_osc").unwrap_or("^ucx".into()));
            if !is_before_5 {
                // osc/rdma's emulation of atomics over sends drops an MPI_LAND.
                chosen.insert(USE_ATOMICS.into(), line.given(USE_ATOMICS).unwrap_or("0".into()));
            }
            chosen
        };
        let tcp = choosing("tcp");
        if has("btl:seqlane") {
            let mut seqlane = choosing("seqlane,tcp");
            seqlane.extend(search);
            for (name, value) in settings(line) {
                let parameter = Plugin::Btl.variable(name);
                if !line.assigns(&parameter) {
                    seqlane.insert(parameter.clone(), line.given(&parameter).unwrap_or(value));
                }
            }
            return Ok(Recipe { plugin: Plugin::Btl, seqlane, tcp });
        }

        // Never mtl/ofi: it loses the data of an MPI_Mrecv into a type with gaps.
        let obstacle = if is_before_5 {
            "before 5.0 it has no way to the libfabric provider on which both messages and windows are right"
        } else {
            "it lacks btl/ofi, which the libfabric provider needs"
        };
        ensure!(
            has("btl:ofi") && !is_before_5,
            "{mpi} cannot use seqlane: it finds no component for its series, and {obstacle}. Build the component \
             for it, in seqlane's source: make install MPICC=PATH_OF_ITS_MPICC. That needs an Open MPI with its \
             internal headers, as from Debian's libopenmpi-dev or from configure --with-devel-headers"
        );
        let mut seqlane = provider_variables(line)?;
        seqlane.extend(choosing("ofi"));
        seqlane.extend(variables([
            ("FI_PROVIDER", "seqlane"),
            ("OMPI_MCA_opal_common_ofi_provider_include", "seqlane"),
            // Messages as well as windows.
            ("OMPI_MCA_btl_ofi_mode", "2"),
            // This keeps ob1 to sends. By a get or a put it would write past the end of a receive that is too short.
            ("OMPI_MCA_pml_ob1_max_rdma_per_request", "0"),
            // btl/ofi would take the minimum of signed integers as if they were unsigned.
            (USE_ATOMICS, "0"),
        ]));
        inherit_interfaces(line, &mut seqlane);
        Ok(Recipe { plugin: Plugin::Provider, seqlane, tcp })
    }
}

impl Plugin {
    /// The variable by which a setting reaches every rank. Open MPI itself passes its own on.
    pub fn variable(self, setting: &str) -> String {
        match self {
            Plugin::Btl => format!("OMPI_MCA_btl_seqlane_{setting}"),
            Plugin::Provider => Settings::variable(setting),
        }
    }

    fn has_interface_list(self, line: &Line) -> bool {
        let mut names =
            INTERFACE_LISTS.iter().flat_map(|list| [self.variable(list), Settings::variable(list)]);
        names.any(|name| line.given(&name).is_some())
    }

    /// What would hold TCP to an interface, if only seqlane is held to any.
    pub fn missing_tcp_interface(self, family: Family, line: &Line) -> Option<&'static str> {
        let names: &[_] = match family {
            Family::OpenMpi => &["OMPI_MCA_btl_tcp_if_include", "OMPI_MCA_btl_tcp_if_exclude"],
            _ => &[TCP_INTERFACE],
        };
        let is_missing = self.has_interface_list(line) && names.iter().all(|name| line.given(name).is_none());
        is_missing.then(|| names[0].trim_start_matches("OMPI_MCA_"))
    }
}

fn provider_variables(line: &Line) -> Result<Variables> {
    let plugin = installed::provider()
        .context("the provider, lib/libfabric/libseqlane-fi.so, is not installed beside this program")?;
    let mut found =
        variables([("FI_PROVIDER_PATH", &folder_before(&plugin, line.given("FI_PROVIDER_PATH"))?)]);
    found.extend(settings(line).map(|(name, value)| (Settings::variable(name), value)));
    found.extend(line.inherited(TCP_INTERFACE).map(|interface| (TCP_INTERFACE.into(), interface)));
    Ok(found)
}

fn intel_tcp_provider(mpi: &Mpi) -> Option<PathBuf> {
    mpi.tool("../lib/libtcp-fi.so").filter(|_| mpi.family == Family::IntelMpi)?.canonicalize().ok()
}

/// The BTLs within a host. A job that lists its BTLs keeps its choice of those, even if that is none.
fn local_btls(line: &Line, shared_memory: &str) -> String {
    match line.given("OMPI_MCA_btl").filter(|list| !list.starts_with('^')) {
        Some(list) => {
            let kept = list.split(',').filter(|name| ["vader", "sm", "smcuda"].contains(name));
            ["self"].into_iter().chain(kept).collect::<Vec<_>>().join(",")
        }
        None => format!("self,{shared_memory}"),
    }
}

/// The provider cannot read btl/tcp's lists, as the BTL does.
fn inherit_interfaces(line: &Line, variables: &mut Variables) {
    if !Plugin::Provider.has_interface_list(line) {
        let inherited =
            |list| Some((Settings::variable(list), line.given(&format!("OMPI_MCA_btl_tcp_{list}"))?));
        variables.extend(INTERFACE_LISTS.into_iter().find_map(inherited));
    }
}
