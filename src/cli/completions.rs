//! Completion for shells, and for kubectl when plimsoll is installed as a kubectl plugin.

use clap::Command;
use clap_complete::Shell;

use super::{CommandError, print};

pub fn script(shell: Shell, mut command: Command) -> Result<(), CommandError> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut command, "plimsoll", &mut script);
    print(&String::from_utf8_lossy(&script))
}

/// kubectl runs `kubectl_complete-plimsoll` with the words so far, and reads a candidate from each line.
pub fn for_kubectl(words: &[String], mut root: Command) -> Result<(), CommandError> {
    root.build();
    let (last, earlier) = words.split_last().map_or(("", &[][..]), |(last, earlier)| (last, earlier));
    let command =
        earlier.iter().fold(&root, |command, word| command.find_subcommand(word).unwrap_or(command));
    let flags = || command.get_arguments().filter(|flag| !flag.is_hide_set());
    let names = |flag: &clap::Arg| {
        [flag.get_long().map(|name| format!("--{name}")), flag.get_short().map(|name| format!("-{name}"))]
    };
    let flag_awaiting_value = flags().find(|flag| {
        flag.get_action().takes_values()
            && names(flag).iter().flatten().any(|name| Some(name) == earlier.last())
    });
    let mut candidates: Vec<String> = match flag_awaiting_value {
        Some(flag) => flag.get_possible_values().iter().map(|value| value.get_name().into()).collect(),
        None if last.starts_with('-') => flags().filter_map(|flag| names(flag)[0].clone()).collect(),
        None => command.get_subcommands().map(|subcommand| subcommand.get_name().into()).collect(),
    };
    candidates.retain(|candidate| candidate.starts_with(last));
    // The last line is a directive for the shell: `:0` lets it offer file names, and `:4` does not.
    candidates.push(if candidates.is_empty() { ":0" } else { ":4" }.into());
    print(&candidates.join("\n"))
}
