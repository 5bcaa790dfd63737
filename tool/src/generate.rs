//! Man pages and completion scripts, from the definitions of the command line.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use clap::Command;
use clap_complete::Shell;

/// Where each shell looks, under a prefix.
const SCRIPTS: [(Shell, &str, &str); 3] = [
    (Shell::Bash, "share/bash-completion/completions", "seqlane"),
    (Shell::Zsh, "share/zsh/site-functions", "_seqlane"),
    (Shell::Fish, "share/fish/vendor_completions.d", "seqlane.fish"),
];

pub fn completions(shell: Shell, cli: &Command) -> Result<String> {
    // clap would offer the hidden subcommands too.
    let shown = cli.get_subcommands().filter(|command| !command.is_hide_set());
    let mut cli = Command::new("seqlane")
        .version(env!("CARGO_PKG_VERSION"))
        .args(cli.get_arguments())
        .subcommands(shown);
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut cli, "seqlane", &mut script);
    Ok(String::from_utf8(script)?)
}

pub fn write_all(cli: Command, prefix: &Path) -> Result<()> {
    let write = || {
        let made = |folder| fs::create_dir_all(prefix.join(folder)).map(|()| prefix.join(folder));
        for (shell, folder, name) in SCRIPTS {
            fs::write(made(folder)?.join(name), completions(shell, &cli)?)?;
        }
        anyhow::Ok(clap_mangen::generate_to(cli, made("share/man/man1")?)?)
    };
    write().with_context(|| format!("cannot write under {}", prefix.display()))
}
