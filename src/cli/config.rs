//! `plimsoll config`: prints the default settings, checks a settings file, or imports upstream's flags.

use std::{
    io::{self, IsTerminal},
    path::{Path, PathBuf},
};

use clap::Subcommand;

use super::{CommandError, print, print_diagnostic};
use crate::{
    actors,
    config::{self, import::Imported},
    feed::files,
    model::{Flag, printable},
    providers,
};

#[derive(Subcommand)]
pub enum Command {
    /// Print every setting with its default and its meaning
    Defaults,
    /// Check a settings file, the chart's values, or manifests that hold the ConfigMap plimsoll-config; - is standard input
    Check { file: PathBuf },
    /// Turn the Deployments or flags of the upstream VPA and of cluster-autoscaler into settings, and list what cannot
    /// be carried over
    #[command(
        after_help = "Examples:\n  kubectl get deployments -A -o yaml | plimsoll config import -\n  plimsoll config import -- --recommendation-margin-fraction=0.2 --min-replicas=1"
    )]
    Import {
        /// Manifests, dumps or text files of flags, with - for standard input; or else the flags themselves
        #[arg(value_name = "FILE|FLAG", allow_hyphen_values = true)]
        inputs: Vec<String>,
    },
}

pub fn execute(command: Command) -> Result<(), CommandError> {
    match command {
        Command::Defaults => print(config::DEFAULTS),
        Command::Check { file } => {
            let settings = actors::settings::read_file(&file).map_err(CommandError::bad_input)?;
            let transport = providers::check_grpc_transport(&settings.nodes.external_grpc);
            transport.map_err(|problem| CommandError::BadInput(format!("{}: {problem}", file.display())))?;
            print(&printable(&format!("{}: valid", file.display())))
        }
        Command::Import { inputs } => import(inputs),
    }
}

fn import(mut inputs: Vec<String>) -> Result<(), CommandError> {
    if inputs.is_empty() && !io::stdin().is_terminal() {
        inputs.push("-".into());
    }
    inputs.retain(|word| word != "-f" && word != "--filename");
    let (paths, words) =
        inputs.split_at(inputs.iter().take_while(|input| *input == "-" || !input.starts_with('-')).count());
    let mut found = config::import::Found::default();
    for path in paths {
        let text = files::read_text(Path::new(path), MAX_INPUT_BYTES).map_err(CommandError::bad_input)?;
        found.add(
            config::import::read(&text)
                .map_err(|problem| CommandError::BadInput(format!("{path}: {problem}")))?,
        );
    }
    found.flags.extend(Flag::parse_all(words));
    if paths.is_empty() && found.flags.is_empty() {
        return Err(CommandError::bad_input(
            "nothing to import; try `kubectl get deployments -A -o yaml | plimsoll config import -`",
        ));
    }
    let imported = Imported::new(&found).map_err(CommandError::bad_input)?;
    print(&printable(&imported.to_string()))?;
    // The output lists these flags too, but nobody would see them there when it is redirected to a file.
    if !io::stdout().is_terminal() {
        imported
            .left_behind
            .iter()
            .for_each(|flag| print_diagnostic("warning", format!("not carried over: {flag}")));
        imported.choices.iter().for_each(|choice| print_diagnostic("note", choice));
    }
    imported.notes.iter().for_each(|note| print_diagnostic("note", note));
    Ok(())
}

const MAX_INPUT_BYTES: u64 = 256 << 20;
