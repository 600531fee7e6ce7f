//! `plimsoll export`: writes the proposed sizes as files for Git.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use clap::{Args, ValueEnum};

use super::{CommandError, print, print_diagnostic, selection::Selection};
use crate::{
    api::UpdateMode,
    model::{counted, joined},
    report::export::{Export, Format, HEADER},
};

#[derive(Args)]
#[command(after_help = "Examples:
  plimsoll export -n shop > sizes.yaml
  plimsoll export --all-workloads --prometheus http://127.0.0.1:9090 --dir sizes
  plimsoll export -n shop -o values")]
pub struct Arguments {
    #[arg(short, long, value_name = "FORMAT", default_value = "patches")]
    output: Output,
    /// Write a file for each workload into this folder, instead of printing
    #[arg(long, value_name = "FOLDER")]
    dir: Option<PathBuf>,
    /// Leave the namespace out of patches, for manifests that name none
    #[arg(long)]
    without_namespace: bool,
    /// The update mode of the VPAs of -o vpas
    #[arg(long, value_name = "MODE", default_value = "InPlaceOrRecreate", value_parser = mode)]
    mode: UpdateMode,
    #[command(flatten)]
    selection: Selection,
}

#[derive(Clone, Copy, ValueEnum)]
enum Output {
    /// Patches for kustomize or kubectl patch
    Patches,
    /// A resources: block for each container, for Helm values
    Values,
    /// VerticalPodAutoscalers whose minAllowed is the size
    Vpas,
}

pub async fn execute(
    Arguments { output, dir, without_namespace, mode, selection }: Arguments,
) -> Result<(), CommandError> {
    let snapshot = selection.read().await?;
    let format = match output {
        Output::Patches => Format::Patches { with_namespace: !without_namespace },
        Output::Values => Format::Values,
        Output::Vpas => Format::Vpas(mode),
    };
    let export = Export::new(&snapshot.cluster, &snapshot.settings, &snapshot.histories, format, |name| {
        selection.shows(name)
    });
    export.omissions.iter().chain(&export.warnings).for_each(|warning| print_diagnostic("warning", warning));
    if let Some([first, second]) = export.namesakes.as_ref().filter(|_| without_namespace) {
        return Err(CommandError::BadInput(format!(
            "without a namespace, the patches of {first} and {second} would be mixed up; choose one with -n"
        )));
    }
    match dir {
        _ if export.files.is_empty() && export.omissions.is_empty() => {
            let hint =
                if selection.all_workloads { "" } else { "; --all-workloads adds those that have no VPA" };
            snapshot.report_rejected()?;
            return Err(CommandError::BadInput(format!("there is no workload to export{hint}")));
        }
        _ if export.files.is_empty() => {}
        Some(folder) => write(&export, &folder)?,
        None => print(&joined(export.files.values(), "---\n"))?,
    }
    snapshot.report_rejected()
}

/// Files of earlier exports stay, so that a workload which is left out keeps its last size.
fn write(Export { files, .. }: &Export, folder: &Path) -> Result<(), CommandError> {
    let failed =
        |path: &Path, error: io::Error| CommandError::AtRunTime(format!("{}: {error}", path.display()));
    for path in files.keys().map(|name| folder.join(name)) {
        if fs::read(&path).is_ok_and(|text| !text.starts_with(HEADER.as_bytes())) {
            let problem = "was not written by plimsoll export; move it away, or choose another folder";
            return Err(CommandError::BadInput(format!("{} {problem}", path.display())));
        }
    }
    fs::create_dir_all(folder).map_err(|error| failed(folder, error))?;
    for (name, text) in files {
        fs::write(folder.join(name), text).map_err(|error| failed(&folder.join(name), error))?;
    }
    print_diagnostic("note", format!("wrote {} into {}", counted(files.len(), "file"), folder.display()));
    Ok(())
}

fn mode(text: &str) -> Result<UpdateMode, String> {
    let known = UpdateMode::ALL.into_iter().find(|mode| mode.to_string() == text);
    known.ok_or_else(|| format!("the modes are {}", joined(UpdateMode::ALL, ", ")))
}
