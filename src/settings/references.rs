//! Replaces the references in a config's values: `${NAME}`, `env:NAME`, `file:PATH` and `~/`.
//!
//! A reference in any other syntax is refused, because its text would become a secret that anyone can guess, or a
//! directory that nobody meant.

use std::path::{Path, PathBuf};

use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

use crate::text;

/// The characters that would end a URL's user name or password early, and so change its host.
const ENDS_CREDENTIALS: &AsciiSet = &CONTROLS.add(b'/').add(b'\\').add(b'?').add(b'#').add(b'@');

/// Each message completes "the value …", and none quotes a value.
#[derive(Debug, thiserror::Error)]
pub enum Problem {
    #[error("is to come from the environment variable {}, which is not set: export it", text::line(.0, 80))]
    NotSet(String),
    #[error("is to come from a file, but {0}")]
    File(#[from] FileError),
    #[error("has the secret itself after {0}:, where a name belongs: remove \"{0}:\"")]
    SecretAsName(String),
    #[error("has both env: and ${{NAME}}: write only one of them")]
    TwoReferences,
    #[error("is in quotes, which would count as part of it: remove them")]
    Quoted,
    #[error("has more than one line: keep one, and list each secret separately")]
    SeveralLines,
    #[error(
        "has a ${{ that does not start a reference: write ${{NAME}} for a variable, or $${{ for the text itself"
    )]
    StrayBrace,
    #[error("must be the path of a file or a directory, and not empty or a URL")]
    NotAPath,
    #[error("starts with ~NAME, which is not expanded: write the full path")]
    OtherHome,
    #[error(
        "has a variable in a form that is not expanded: write ${{NAME}}. If this text is meant, give it as env:NAME or file:PATH"
    )]
    OtherSyntax,
    #[error(
        "has a reference that is not expanded: env: and file: must be in lower case, and start the whole value. Elsewhere, write ${{NAME}}"
    )]
    MisplacedPrefix,
    #[error("is itself a reference to a variable, which was not expanded: set it to the secret")]
    NestedVariable,
    #[error(
        "is a reference to a secret manager, which is not expanded: have the manager set a variable, and write ${{NAME}}"
    )]
    SecretManager,
    #[error("is a placeholder: write the secret, or env:NAME")]
    Placeholder,
    #[error("is the name of an environment variable: write env:NAME to read it")]
    VariableName,
    #[error("is a path: write file:PATH to read the file")]
    Path,
}

#[derive(Debug, thiserror::Error)]
pub enum FileError {
    #[error("cannot read {0}: {1}")]
    Unreadable(PathBuf, std::io::Error),
    #[error("{0} is not UTF-8: save it as UTF-8")]
    NotUtf8(PathBuf),
}

/// A string in which `${NAME}` has been replaced.
#[derive(Default)]
pub struct Expanded {
    pub text: String,
    /// The text with a plain word in place of each reference and each escape.
    pub literal: String,
    pub variables: Vec<String>,
    /// The first variable that is not set. Its reference is still in `text`.
    pub unset: Option<String>,
}

pub fn expand(written: &str) -> Result<Expanded, Problem> {
    let mut expanded = Expanded::default();
    let mut rest = written;
    while let Some((before, after)) = rest.split_once("${") {
        let (before, value) = if let Some(before) = before.strip_suffix('$') {
            rest = after;
            (before, "${".to_owned())
        } else {
            let name;
            (name, rest) = after
                .split_once('}')
                .filter(|(name, _)| is_name(name))
                .ok_or(Problem::StrayBrace)?;
            expanded.variables.push(name.into());
            let value = std::env::var(name).unwrap_or_else(|_| {
                expanded.unset.get_or_insert(name.into());
                format!("${{{name}}}")
            });
            match is_in_credentials(&[&expanded.literal, before].concat(), rest) {
                true => (
                    before,
                    utf8_percent_encode(&value, ENDS_CREDENTIALS).to_string(),
                ),
                false => (before, value),
            }
        };
        expanded.text.extend([before, &value]);
        expanded.literal.extend([before, "-"]);
    }
    expanded.text += rest;
    expanded.literal += rest;
    Ok(expanded)
}

/// Whether what comes between these two texts is part of a URL's user name or password.
fn is_in_credentials(before: &str, after: &str) -> bool {
    let ends_authority = ['/', '?', '#'];
    before
        .split_once("://")
        .is_some_and(|(_, authority)| !authority.contains(ends_authority))
        && after
            .split(ends_authority)
            .next()
            .is_some_and(|authority| authority.contains('@'))
}

fn is_name(text: &str) -> bool {
    text.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_')
        && text.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
}

pub fn is_reference(written: &str) -> bool {
    matches!(written.trim().split_once(':'), Some(("env" | "file", _)))
}

/// A value as it is written, or from `env:NAME` or `file:PATH`.
pub fn resolve(written: &str, base: &Path) -> Result<String, Problem> {
    let is_a_secret = |text: &str| text.trim().starts_with("whsec_") || text.ends_with('=');
    let value = match written.trim().split_once(':') {
        Some((way @ ("env" | "file"), name)) if is_a_secret(name) => {
            return Err(Problem::SecretAsName(way.into()));
        }
        Some(("env", name)) => {
            std::env::var(name.trim()).map_err(|_| Problem::NotSet(name.trim().into()))?
        }
        Some(("file", path)) => read_text(&resolve_path(path.trim(), base)?)?,
        _ => written.to_owned(),
    };
    Ok(value.trim().to_owned())
}

/// A path as it is written or from `env:NAME`. It is relative to `base`, unless it starts with `/` or `~/`.
pub fn resolve_path(written: &str, base: &Path) -> Result<PathBuf, Problem> {
    let path = match written.starts_with("env:") {
        true => &resolve(written, base)?,
        false => written,
    };
    if path.is_empty() || path.starts_with("file:") || path.contains("://") {
        return Err(Problem::NotAPath);
    }
    match Path::new(path).strip_prefix("~") {
        Ok(rest) => std::env::home_dir()
            .map(|home| home.join(rest))
            .ok_or_else(|| Problem::NotSet("HOME".into())),
        Err(_) if path.starts_with('~') => Err(Problem::OtherHome),
        Err(_) => Ok(base.join(path)),
    }
}

pub fn read_text(path: &Path) -> Result<String, FileError> {
    let bytes = std::fs::read(path).map_err(|error| FileError::Unreadable(path.into(), error))?;
    match encoding_rs::UTF_8.decode(&bytes) {
        (text, _, false) => Ok(text.into_owned()),
        _ => Err(FileError::NotUtf8(path.into())),
    }
}

/// Refuses a reference that the config does not expand. `literal` is a value as it is written, without its `${NAME}`s.
pub fn refuse_unexpanded(literal: &str) -> Result<(), Problem> {
    let literal = literal.trim();
    let is_variable = |word: &str| {
        let windows = word
            .strip_prefix('%')
            .and_then(|word| word.strip_suffix('%'));
        // OData has parameters such as `$top`, and a URL has escapes such as `%C3%`.
        let is_upper_case =
            |name: &str| name.len() > 2 && is_name(name) && name == name.to_ascii_uppercase();
        word.strip_prefix('$')
            .or(windows)
            .is_some_and(is_upper_case)
    };
    let after_way = literal
        .split_once(':')
        .filter(|_| is_reference(literal))
        .map_or(literal, |(_, rest)| rest);
    let leading = after_way
        .trim_start_matches("Bearer ")
        .split('/')
        .next()
        .unwrap_or_default();
    let is_enclosed = |(open, close): (&str, &str)| {
        literal
            .split_once(open)
            .is_some_and(|(_, rest)| rest.contains(close))
    };
    let has_way = |word: &str| is_reference(&word.to_ascii_lowercase());
    if leading.strip_prefix('$').is_some_and(is_name)
        || leading.starts_with("$env:")
        || literal
            .split([' ', '/', '=', '@', ':', '&'])
            .any(is_variable)
        || [("${", "}"), ("#{", "}"), ("$(", ")"), ("{{", "}}")]
            .into_iter()
            .any(is_enclosed)
    {
        Err(Problem::OtherSyntax)
    } else if !is_reference(literal) && literal.split(' ').any(has_way) {
        Err(Problem::MisplacedPrefix)
    } else {
        Ok(())
    }
}

/// Refuses a secret that names the place where the secret is. `is_literal` says that it is written in the config itself.
pub fn refuse_name_of_secret(secret: &str, is_literal: bool, base: &Path) -> Result<(), Problem> {
    let is_enclosed = |(open, close): (&str, &str)| {
        secret
            .strip_prefix(open)
            .and_then(|rest| rest.strip_suffix(close))
    };
    if [("${", "}"), ("$(", ")")]
        .into_iter()
        .filter_map(is_enclosed)
        .any(is_name)
        && !is_literal
    {
        Err(Problem::NestedVariable)
    } else if ["op://", "vault:", "arn:aws:", "secret://", "sm://"]
        .iter()
        .any(|start| secret.starts_with(start))
    {
        Err(Problem::SecretManager)
    } else if is_literal && is_enclosed(("<", ">")).is_some() {
        Err(Problem::Placeholder)
    } else if is_literal
        && is_name(secret)
        && (std::env::var_os(secret).is_some()
            || ["_SECRET", "_TOKEN", "_KEY"]
                .iter()
                .any(|end| secret.ends_with(end)))
    {
        Err(Problem::VariableName)
    } else if is_literal
        && (["./", "../", "~/", "/run/"]
            .iter()
            .any(|start| secret.starts_with(start))
            || base.join(secret).is_file())
    {
        Err(Problem::Path)
    } else {
        Ok(())
    }
}
