//! Shell completions and the man page, both made from the definitions of the arguments.

use std::io::Write;

use clap::Args;
use roff::{Roff, roman};

use crate::args::Cli;
use crate::console::Console;

/// Print a completion script for a shell
#[derive(Args)]
#[command(after_help = "\
Examples:
  ckpt completions bash > ~/.local/share/bash-completion/completions/ckpt
  ckpt completions zsh > ~/.zfunc/_ckpt
  ckpt completions fish > ~/.config/fish/completions/ckpt.fish")]
pub struct Completions {
    /// The shell
    shell: clap_complete::Shell,
}

impl Completions {
    pub fn run(self, console: &mut Console) -> anyhow::Result<()> {
        // Through a buffer, because the generator panics if its output is closed.
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut Cli::definition(), "ckpt", &mut script);
        Ok(console.out().write_all(&script)?)
    }
}

/// Print the man page
#[derive(Args)]
#[command(after_help = "\
Examples:
  ckpt man | man -l -
  ckpt man > ~/.local/share/man/man1/ckpt.1")]
pub struct Man {}

impl Man {
    /// One page for all commands, with each one's help as a section.
    pub fn run(self, console: &mut Console) -> anyhow::Result<()> {
        let mut command = Cli::definition().disable_help_subcommand(true).term_width(80);
        command.build();
        let about = command.get_about().map(ToString::to_string).unwrap_or_default();
        let mut page = Roff::new();
        page.control("TH", ["ckpt", "1", " ", concat!("ckpt ", env!("CARGO_PKG_VERSION"))])
            .control("SH", ["NAME"])
            .text([roman(format!("ckpt - {about}"))]);
        let mut section = |title: &str, command: &mut clap::Command| {
            page.control("SH", [title])
                .control("nf", [])
                .text([roman(command.render_long_help().to_string())])
                .control("fi", []);
        };
        section("DESCRIPTION", &mut command);
        for subcommand in command.get_subcommands_mut() {
            section(&format!("CKPT {}", subcommand.get_name().to_uppercase()), subcommand);
        }
        Ok(console.out().write_all(page.render().as_bytes())?)
    }
}
