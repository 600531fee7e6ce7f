//! Reads the token, password, PEM and kubeconfig files that settings name.
//!
//! Whoever edits the settings chooses both a file and the URL that its contents are sent to. To keep that person
//! from reading arbitrary files, all the files must be in one folder. A flag names the folder, and the settings
//! cannot change it.

use std::{
    fs, io,
    path::{Path, PathBuf},
    sync::{Arc, OnceLock},
};

/// Where the manifests mount the Secret `plimsoll-credentials`.
pub const DEFAULT_FOLDER: &str = "/etc/plimsoll/credentials";

/// The credentials folder. It is unset only in a command that the user runs with their own settings file.
static FOLDER: OnceLock<PathBuf> = OnceLock::new();

/// Why a credentials file could not be read. The error never includes the file's contents.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{setting} {path}: {cause}")]
pub struct CredentialError {
    setting: String,
    path: String,
    cause: Arc<io::Error>,
}

impl CredentialError {
    fn new(setting: &str, path: &str, cause: io::Error) -> Self {
        Self { setting: setting.into(), path: path.into(), cause: cause.into() }
    }
}

/// Allows credentials to be read only from `folder`, for the rest of the process. Later calls have no effect.
pub fn confine_to(folder: PathBuf) {
    FOLDER.get_or_init(|| folder);
}

/// Resolves the path that a setting gives. A relative path starts at the credentials folder.
pub fn locate(setting: &str, path: &str) -> Result<PathBuf, CredentialError> {
    let found =
        FOLDER.get().map_or_else(|| Ok(path.into()), |folder| resolve_within(folder, Path::new(path)));
    found.map_err(|error| CredentialError::new(setting, path, error))
}

pub fn read(setting: &str, path: &str) -> Result<String, CredentialError> {
    let file = locate(setting, path)?;
    // Opening a pipe would block for ever.
    let text =
        fs::metadata(&file).and_then(|metadata| match metadata.is_file() && metadata.len() <= LARGEST_FILE {
            true => fs::read_to_string(&file),
            false => Err(io::Error::other("not a regular file of at most 1 MiB")),
        });
    text.map(|text| text.trim_start_matches('\u{feff}').into())
        .map_err(|error| CredentialError::new(setting, path, error))
}

pub fn read_pem(setting: &str, path: &str) -> Result<String, CredentialError> {
    Some(read(setting, path)?)
        .filter(|text| text.contains("-----BEGIN"))
        .ok_or_else(|| CredentialError::new(setting, path, io::Error::other("it is not a PEM file")))
}

/// Resolves symbolic links, and then checks that the file is inside `folder`. A missing file and a file outside the
/// folder get the same error, so the error does not reveal which files exist elsewhere.
fn resolve_within(folder: &Path, path: &Path) -> io::Result<PathBuf> {
    let resolved =
        fs::canonicalize(folder).and_then(|folder| Ok((fs::canonicalize(folder.join(path))?, folder)));
    resolved.ok().filter(|(file, folder)| file.starts_with(folder)).map(|(file, _)| file).ok_or_else(|| {
        io::Error::other(format!(
            "there is no such file under {}, and credentials are read from no other folder; see --credentials-dir",
            folder.display()
        ))
    })
}

const LARGEST_FILE: u64 = 1 << 20;

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn no_path_or_link_leads_out_of_the_folder() {
        let root = tempfile::tempdir().unwrap();
        let [folder, outside] = ["credentials", "credentials-of-others"].map(|name| root.path().join(name));
        fs::create_dir_all(folder.join("..data")).unwrap();
        fs::write(folder.join("..data/token"), "").and_then(|()| fs::write(&outside, "")).unwrap();
        symlink("..data/token", folder.join("token"))
            .and_then(|()| symlink(&outside, folder.join("link")))
            .unwrap();
        for path in ["token".into(), folder.join("token")] {
            assert!(resolve_within(&folder, &path).is_ok(), "{path:?}");
        }
        for path in [outside, "../credentials-of-others".into(), "link".into(), "missing".into()] {
            assert!(resolve_within(&folder, &path).is_err(), "{path:?}");
        }
    }
}
