//! The arguments of `ckpt browse`.

use std::io::{self, IsTerminal};

use anyhow::ensure;
use clap::Args;

use super::{Browser, Ending};
use crate::Status;
use crate::args::{Decoding, Input};
use crate::console::Console;

/// Look around a checkpoint in the terminal
///
/// The folded tree is on the left. On the right is what is selected: a value, or a tensor's
/// statistics, histogram, heat map and values. `/` filters, `?` lists the keys, and `q` quits.
#[derive(Args)]
#[command(after_help = "\
Examples:
  ckpt browse model/
  ckpt browse model.gguf --view stored    With its metadata
  ckpt browse run/ --view optimizer
  ckpt browse gptq/ --dequantize")]
pub struct Browse {
    #[command(flatten)]
    input: Input,

    #[command(flatten)]
    decoding: Decoding,
}

impl Browse {
    pub fn run(self, console: &mut Console) -> anyhow::Result<()> {
        ensure!(!console.json, "browse prints no JSON; tree, get and stats do");
        ensure!(
            io::stdin().is_terminal() && io::stdout().is_terminal(),
            "browse needs a terminal, which `ssh -t` gives; in a pipe, use tree, get or stats"
        );
        let mut browser = self.browser();
        browser.has_colour = console.has_colour();
        match super::run(&mut browser)? {
            Ending::Quit => browser.checkpoint().into_iter().for_each(|it| console.problems(it)),
            Ending::Interrupted => console.fail(Status::Interrupted, "interrupted", None),
        }
        // Freeing a large tree piece by piece would only keep the shell waiting.
        std::mem::forget(browser);
        Ok(())
    }

    pub(super) fn browser(self) -> Browser {
        let scope = self.decoding.scope(&self.input);
        Browser::new(self.input, scope)
    }
}
