//! Lets the user change a body in their editor before it is sent.

use std::process::Command;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;

const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// Opens `$EDITOR` on a private temporary file, and returns what the user saved.
pub fn edit(body: &[u8]) -> Result<Bytes> {
    let is_json = matches!(body.trim_ascii_start().first(), Some(b'{' | b'['));
    let dir = tempfile::Builder::new().prefix("hookhold-").tempdir()?;
    std::fs::set_permissions(&dir, std::os::unix::fs::PermissionsExt::from_mode(0o700))?;
    let file = dir
        .path()
        .join(if is_json { "event.json" } else { "event" });
    std::fs::write(&file, body)?;

    let editor = std::env::var("EDITOR").ok();
    let editor = editor.filter(|editor| !editor.trim().is_empty());
    let editor = editor.as_deref().unwrap_or("vi");
    // The shell splits a value such as `code --wait`. The path is an argument, so the shell does not read it.
    let status = Command::new("/bin/sh")
        .args(["-c", &format!("{editor} \"$1\""), "editor"])
        .arg(&file)
        .status()
        .context("cannot start a shell for the editor")?;
    ensure!(
        status.success(),
        "the editor `{editor}` failed ({status}), so nothing was sent. Set EDITOR to choose another"
    );
    let saved = std::fs::read(&file).context("cannot read the edited file")?;
    let edited = without_editor_additions(&saved, body);
    ensure!(
        !edited.is_empty() || body.is_empty(),
        "the edited body is empty, so nothing was sent"
    );
    Ok(Bytes::copy_from_slice(edited))
}

/// Editors add a final line break, and some a byte order mark. In a form, either would become part of a field.
fn without_editor_additions<'a>(mut saved: &'a [u8], original: &[u8]) -> &'a [u8] {
    if !original.starts_with(BYTE_ORDER_MARK) {
        saved = saved.strip_prefix(BYTE_ORDER_MARK).unwrap_or(saved);
    }
    if !original.ends_with(b"\n") {
        let line = saved.strip_suffix(b"\r\n").or(saved.strip_suffix(b"\n"));
        saved = line.unwrap_or(saved);
    }
    saved
}
