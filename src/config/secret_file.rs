//! Writes the files that hold generated secrets.

use std::io::{self, Write};
use std::path::Path;

use crate::signature::{self, SecretFormat};

/// Writes a random secret to the file, unless the file exists.
pub fn generate_secret_file(file: &Path, format: SecretFormat) -> io::Result<()> {
    let secret = signature::generate(format)
        .ok_or_else(|| io::Error::other("the system has no source of randomness"))?;
    create_secret_file(file, &secret)
}

/// Writes a secret atomically to a file that only its owner can read. An existing file is kept.
pub fn create_secret_file(file: &Path, secret: &str) -> io::Result<()> {
    if !file.exists() {
        let mut temporary = tempfile::NamedTempFile::new_in(file.with_file_name("."))?;
        writeln!(temporary, "{secret}")?;
        temporary.as_file().sync_all()?;
        temporary.persist_noclobber(file)?;
        std::fs::File::open(file.with_file_name("."))?.sync_all()?;
    }
    Ok(())
}
