//! The first page of the help, which lists the commands by job.

use clap::Command;

/// clap has headings for flags, but none for commands.
const GROUPS: [(&str, &[&str]); 5] = [
    ("Look inside", &["info", "ls", "tree", "get", "browse", "scan"]),
    ("Check and compare", &["check", "stats", "diff", "report"]),
    ("Edit and maintain", &["set", "prune", "reshard", "index"]),
    ("Export and merge", &["convert", "merge", "extract-lora", "zero-to-fp32"]),
    ("Get help", &["help", "man", "completions"]),
];

const EXAMPLES: &str = "\
Examples:
  ckpt model.safetensors                  What is this? (short for `ckpt info`)
  ckpt hf://openai-community/gpt2         The same on the Hub, with no download
  ckpt ls model.gguf attn_q               List some tensors
  ckpt check run/                         Which save is whole, and resumes?
  ckpt diff model/ model.gguf             What did quantizing cost?
  ckpt set run/ global_steps=900 -o new/  Change one value
  ckpt convert run/ model/ --dtype bf16   Export a training run
  ckpt convert model/ model.gguf --quantize Q4_K_M

Every command that writes takes --dry-run.
Exit codes: 0 fine; 1 a difference, a failed check or no match; 2 trouble.";

/// `command`, with a help that lists those of `GROUPS` that this build has.
pub fn with_groups(command: Command) -> Command {
    let header = *command.get_styles().get_header();
    let literal = *command.get_styles().get_literal();
    let about = |name: &str| match name {
        // clap adds this command only when it parses.
        "help" => Some("Print this page, or the flags and examples of a command".to_owned()),
        _ => Some(command.find_subcommand(name)?.get_about()?.to_string()),
    };
    let mut template = "{about}\n\n{usage-heading} {usage}\n".to_owned();
    for (job, names) in GROUPS {
        template += &format!("\n{header}{job}:{header:#}\n");
        for name in names {
            if let Some(about) = about(name) {
                template += &format!("  {literal}{name:<12}{literal:#}  {about}\n");
            }
        }
    }
    template += &format!("\n{header}Options:{header:#}\n{{options}}{{after-help}}");
    command.help_template(template).after_help(EXAMPLES)
}

#[cfg(test)]
mod tests {
    use crate::args::Cli;

    #[test]
    fn the_help_lists_each_command_once_in_80_columns() {
        let mut command = Cli::definition();
        let help = command.render_help().to_string();
        for name in command.get_subcommands().map(clap::Command::get_name) {
            let start = format!("  {name} ");
            let lines = Vec::from_iter(help.lines().filter(|line| line.starts_with(&start)));
            assert!(matches!(lines[..], [line] if line.len() <= 80), "{name}: {lines:?}");
        }
    }
}
