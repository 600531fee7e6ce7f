use std::path::PathBuf;

use clap::Subcommand;

use super::{Failed, print};
use crate::{actors, config, model::printable};

#[derive(Subcommand)]
pub enum Command {
    /// Print every setting with its default and its meaning
    Defaults,
    /// Check a settings file, or with - standard input
    Check { file: PathBuf },
}

pub fn execute(command: Command) -> Result<(), Failed> {
    match command {
        Command::Defaults => print(config::DEFAULTS),
        Command::Check { file } => {
            actors::settings::read_file(&file).map_err(Failed::bad_input)?;
            print(&printable(&format!("{}: valid", file.display())))
        }
    }
}
