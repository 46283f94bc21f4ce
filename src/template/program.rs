//! Compiles and runs a target's programs, and explains their errors.

use std::sync::Arc;

use minijinja::{AutoEscape, Environment, Error, ErrorKind, UndefinedBehavior};
use serde::de::IgnoredAny;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::fields::{Fields, UNREADABLE_BODY};
use super::lint::{self, MetadataUse};
use super::precheck::Precheck;
use super::printing;

/// One unit of fuel allows one instruction or 64 bytes of memory. A run gets this much, plus enough to print the
/// whole body, up to [`MAX_FUEL`].
const MIN_FUEL: u64 = 100_000;
const MAX_FUEL: u64 = 4_000_000;
const BODY_BYTES_PER_FUEL: u64 = 2;
const MAX_CONCURRENT_RENDERS: usize = 2;
/// A linear expression reads a body of this size in well under a millisecond, and within [`MIN_FUEL`].
const SMALL_BODY: usize = 16 << 10;
const NAME: &str = "program";

#[derive(Debug)]
pub(super) struct Program {
    environment: Environment<'static>,
    source: String,
    functions: Arc<[String]>,
    is_linear: bool,
    pub metadata_use: MetadataUse,
}

impl Program {
    fn new(source: String, undefined: UndefinedBehavior) -> Result<Self, String> {
        Self::printing_with(source, |environment| {
            environment.set_undefined_behavior(undefined);
            printing::install(environment, Default::default());
        })
    }

    /// `install` sets up how values are printed.
    pub fn printing_with(
        source: String,
        install: impl FnOnce(&mut Environment),
    ) -> Result<Self, String> {
        let mut environment = Environment::new();
        environment.set_recursion_limit(50);
        environment.set_fuel(Some(MIN_FUEL));
        // Debug output would quote the body in errors, and errors are logged.
        environment.set_debug(false);
        environment.set_auto_escape_callback(|_| AutoEscape::None);

        environment.add_filter("safe", |value: minijinja::Value| value);

        install(&mut environment);
        environment
            .add_template_owned(NAME, source.clone())
            .map_err(|error| explain(&error, &source))?;
        let template = environment
            .get_template(NAME)
            .map_err(|error| explain(&error, &source))?;
        lint::check(&environment, &template)?;
        Ok(Self {
            metadata_use: MetadataUse::of(&template),
            is_linear: lint::is_linear(&template),
            functions: environment.globals().map(|(name, _)| name.into()).collect(),
            environment,
            source,
        })
    }

    fn is_quick(&self, body_bytes: usize) -> bool {
        self.is_linear && body_bytes <= SMALL_BODY
    }

    fn run(&self, fields: &Fields) -> Result<String, String> {
        let mut environment = self.environment.clone();
        environment.set_fuel(Some(
            MAX_FUEL.min(MIN_FUEL + fields.bytes() as u64 / BODY_BYTES_PER_FUEL),
        ));
        printing::install(&mut environment, fields.spellings());
        let requires_object = environment.undefined_behavior() != UndefinedBehavior::Chainable;
        let rendered = environment.get_template(NAME).and_then(|it| {
            it.render_with_spans(fields.root(self.functions.clone(), requires_object))
        });
        let (output, spans) = rendered.map_err(|error| explain(&error, &self.source))?;
        printing::check_outside_strings(&output, &spans)?;
        Ok(output)
    }

    /// Runs a program whose output is not JSON, and is too short to need fuel for the body's size.
    pub fn run_as_text(&self, fields: &Fields) -> Result<String, String> {
        let template = self.environment.get_template(NAME);
        let rendered = template.and_then(|it| it.render(fields.root(self.functions.clone(), true)));
        rendered.map_err(|error| explain(&error, &self.source))
    }
}

fn explain(error: &Error, source: &str) -> String {
    let (cause, remedy) = match error.kind() {
        ErrorKind::OutOfFuel => {
            return "it exceeded its limit of work and memory: loop over less, or print a smaller part".into();
        }
        UNREADABLE_BODY => return error.detail().unwrap_or_default().into(),
        // minijinja's detail is left out, because it can quote a key that the sender chose.
        ErrorKind::UndefinedError => {
            let place = error
                .range()
                .and_then(|range| source.get(range))
                .map(|it| format!(" at `{it}`"));
            let cause = format!("the body lacks a field{}", place.unwrap_or_default());
            (
                cause,
                ": test for the outer field first, as in `data.a and data.a.b`",
            )
        }
        kind => (
            error
                .detail()
                .map_or(kind.to_string(), |detail| format!("{kind}: {detail}")),
            "",
        ),
    };
    let line = error
        .line()
        .filter(|&line| line > 1)
        .map(|line| format!(" (in its line {line})"));
    format!("{cause}{}{remedy}", line.unwrap_or_default())
}

/// Compiles `source` as an expression, wrapped in the template that `wrap` makes from it.
fn expression(
    source: &str,
    undefined: UndefinedBehavior,
    wrap: impl Fn(&str) -> String,
) -> Result<Arc<Program>, String> {
    if source.trim_start().starts_with("{{") {
        return Err("it is a bare expression: remove the {{ and }}".into());
    }
    Environment::new()
        .compile_expression(source)
        .map_err(|error| explain(&error, source))?;
    Program::new(wrap(source), undefined).map(Arc::new)
}

/// A target's `when`.
#[derive(Clone, Debug)]
pub struct Filter {
    program: Arc<Program>,
    pub precheck: Precheck,
}

impl Filter {
    pub fn new(source: &str) -> Result<Self, String> {
        expression(source, UndefinedBehavior::Lenient, |source| {
            format!("{{% if ({source}) %}}1{{% endif %}}")
        })
        .map(|program| Self {
            program,
            precheck: Precheck::new(source),
        })
    }

    pub fn passes(&self, fields: &Fields) -> Result<bool, String> {
        let output = if self.is_quick(fields.bytes()) {
            self.program.run_as_text(fields)
        } else {
            self.program.run(fields)
        };
        output.map(|output| !output.is_empty())
    }

    /// Whether it is certain to finish too soon to delay other work on the same thread.
    pub fn is_quick(&self, body_bytes: usize) -> bool {
        self.program.is_quick(body_bytes)
    }

    pub fn metadata_use(&self) -> &MetadataUse {
        &self.program.metadata_use
    }
}

/// A target's `order_by`.
#[derive(Clone, Debug)]
pub struct KeyExpression(Arc<Program>);

impl KeyExpression {
    pub fn new(source: &str) -> Result<Self, String> {
        expression(source, UndefinedBehavior::Chainable, |source| {
            format!("{{{{ ({source}) }}}}")
        })
        .map(Self)
    }

    /// The expression's value as text, or `None` if it is none or the event lacks a field on the way to it.
    /// A string has no quotes, so that `7` in JSON and `7` in a form are the same key.
    pub fn key(&self, fields: &Fields) -> Result<Option<String>, String> {
        let json = self.0.run(fields)?;
        Ok(serde_json::from_str(&json).unwrap_or(Some(json)))
    }

    /// See [`Filter::is_quick`].
    pub fn is_quick(&self, body_bytes: usize) -> bool {
        self.0.is_quick(body_bytes)
    }

    pub fn metadata_use(&self) -> &MetadataUse {
        &self.0.metadata_use
    }
}

/// A target's `body`. Each `{{ … }}` prints exactly one JSON value. The output of a macro or a `set` block
/// is text, so it is printed as a JSON string.
#[derive(Clone, Debug)]
pub struct Template {
    program: Arc<Program>,
    permits: Arc<Semaphore>,
}

impl Template {
    pub fn new(source: &str) -> Result<Self, String> {
        let program = Arc::new(Program::new(source.to_owned(), UndefinedBehavior::Lenient)?);
        Ok(Self {
            program,
            permits: Arc::new(Semaphore::new(MAX_CONCURRENT_RENDERS)),
        })
    }

    /// The permit must be held while rendering, so that a target's concurrency does not multiply the threads and memory used.
    pub async fn acquire_render_permit(&self) -> Option<OwnedSemaphorePermit> {
        self.permits.clone().acquire_owned().await.ok()
    }

    pub fn metadata_use(&self) -> &MetadataUse {
        &self.program.metadata_use
    }

    pub fn render(&self, fields: &Fields) -> Result<Vec<u8>, String> {
        let output = self.program.run(fields)?;
        match serde_json::from_str::<IgnoredAny>(&output) {
            Ok(_) => Ok(output.into_bytes()),
            Err(error) => Err(format!("its output is not JSON: {error}")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_filter_that_cannot_repeat_work_is_quick_and_only_on_a_small_body() {
        let is_quick = |source, bytes| Filter::new(source).unwrap().is_quick(bytes);
        let linear = "data.a > 1 and data.b | lower in ['x'] or hookhold.type is startingwith('a')";
        assert!(is_quick(linear, SMALL_BODY) && !is_quick(linear, SMALL_BODY + 1));
        for source in ["range(data.n)", "data.text * data.n", "data.list | unique"] {
            assert!(!is_quick(source, 0), "{source}");
        }
    }
}
