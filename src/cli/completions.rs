//! Completion for shells, and for kubectl when this is its plugin.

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
    let flags = || command.get_arguments().filter(|it| !it.is_hide_set());
    let names = |flag: &clap::Arg| {
        [flag.get_long().map(|it| format!("--{it}")), flag.get_short().map(|it| format!("-{it}"))]
    };
    let open = flags().find(|it| {
        it.get_action().takes_values() && names(it).iter().flatten().any(|it| Some(it) == earlier.last())
    });
    let mut candidates: Vec<String> = match open {
        Some(flag) => flag.get_possible_values().iter().map(|it| it.get_name().into()).collect(),
        None if last.starts_with('-') => flags().filter_map(|it| names(it)[0].clone()).collect(),
        None => command.get_subcommands().map(|it| it.get_name().into()).collect(),
    };
    candidates.retain(|it| it.starts_with(last));
    // The last line tells the shell whether to offer files instead.
    candidates.push(if candidates.is_empty() { ":0" } else { ":4" }.into());
    print(&candidates.join("\n"))
}
