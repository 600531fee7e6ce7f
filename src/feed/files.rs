//! Expands a path into files, and reads files as text.

use std::{
    fs::{self, File},
    io::{self, BufRead, BufReader, Read},
    path::{Path, PathBuf},
};

use flate2::bufread::MultiGzDecoder;

use crate::api::yaml;

#[derive(Debug, thiserror::Error)]
#[error("{}: {problem}", path.display())]
pub struct FileError {
    path: PathBuf,
    problem: String,
}

impl FileError {
    pub fn new(path: &Path, problem: impl ToString) -> Self {
        Self { path: path.into(), problem: problem.to_string() }
    }
}

/// Reads a file, or standard input if the path is `-`. Gzip is decompressed, and `limit` bounds the resulting
/// bytes.
pub fn read_text(path: &Path, limit: u64) -> Result<String, FileError> {
    let too_large = || FileError::new(path, format!("is larger than the limit of {} MiB", limit >> 20));
    if fs::metadata(path).is_ok_and(|metadata| metadata.len() > limit) {
        return Err(too_large());
    }
    let read = || {
        let source: Box<dyn Read> =
            if path == Path::new("-") { Box::new(io::stdin()) } else { Box::new(File::open(path)?) };
        let (mut source, mut bytes) = (BufReader::new(source), Vec::new());
        let is_gzip = source.fill_buf()?.starts_with(&[0x1f, 0x8b]);
        let source: Box<dyn Read> =
            if is_gzip { Box::new(MultiGzDecoder::new(source)) } else { Box::new(source) };
        source.take(limit + 1).read_to_end(&mut bytes).map(|_| bytes)
    };
    let bytes = read().map_err(|error| FileError::new(path, error))?;
    if bytes.len() as u64 > limit {
        return Err(too_large());
    }
    yaml::decode_text(bytes).map_err(|error| FileError::new(path, error))
}

/// Returns the path itself or, if it is a folder, the files under it that have one of these extensions.
pub fn under(path: &Path, extensions: &[&str]) -> Result<Vec<PathBuf>, FileError> {
    walk(path, extensions, 0)
}

/// A file's name without `.gz`, split before its extension.
pub fn stem_and_extension(path: &Path) -> (String, String) {
    let is_gzip = path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("gz"));
    let path = if is_gzip { path.with_extension("") } else { path.into() };
    let [stem, extension] =
        [path.file_stem(), path.extension()].map(|part| part.unwrap_or_default().to_string_lossy());
    (stem.into(), extension.to_lowercase())
}

fn walk(path: &Path, extensions: &[&str], depth: u32) -> Result<Vec<PathBuf>, FileError> {
    if !path.is_dir() {
        let wanted = depth == 0 || extensions.contains(&&*stem_and_extension(path).1);
        return Ok(if wanted { vec![path.into()] } else { Vec::new() });
    }
    if depth == MAX_FOLDER_DEPTH {
        return Err(FileError::new(path, format!("folders nest more than {MAX_FOLDER_DEPTH} deep")));
    }
    let entries = fs::read_dir(path).and_then(Iterator::collect::<io::Result<Vec<_>>>);
    let mut entries = entries.map_err(|error| FileError::new(path, error))?;
    entries.retain(|entry| !entry.file_name().as_encoded_bytes().starts_with(b"."));
    entries.sort_by_key(fs::DirEntry::file_name);
    let nested = entries.iter().map(|entry| walk(&entry.path(), extensions, depth + 1));
    Ok(nested.collect::<Result<Vec<_>, _>>()?.concat())
}

const MAX_FOLDER_DEPTH: u32 = 16;
