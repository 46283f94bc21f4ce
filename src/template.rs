//! Filters and body templates, with bounded work.

use std::io;
use std::sync::{Arc, LazyLock};

use minijinja::{AutoEscape, Environment, Expression, UndefinedBehavior, Value};
use serde::de::IgnoredAny;

/// Instructions that one filter or template may run for one event.
const FUEL: u64 = 100_000;
const LONGEST_OUTPUT: usize = 64 << 20;

fn environment() -> Environment<'static> {
    let mut environment = Environment::new();
    environment.set_fuel(Some(FUEL));
    environment.set_recursion_limit(50);
    // Debug output would quote the body in errors, and errors are logged.
    environment.set_debug(false);
    environment
}

fn explain(error: &minijinja::Error) -> String {
    let line = error.line().filter(|&line| line > 1).map(|line| format!(" (in its line {line})"));
    match error.detail() {
        Some(detail) => format!("{}: {detail}{}", error.kind(), line.unwrap_or_default()),
        None => format!("{}{}", error.kind(), line.unwrap_or_default()),
    }
}

/// A body's top-level fields: those of a JSON object, or of a form.
pub struct Fields(Value);

impl Fields {
    pub fn of(body: &[u8], content_type: Option<&str>) -> Result<Self, String> {
        let form = content_type.is_some_and(|kind| kind.starts_with("application/x-www-form-urlencoded"));
        // curl labels JSON as a form unless told otherwise.
        if form && !body.trim_ascii_start().starts_with(b"{") {
            let pairs = url::form_urlencoded::parse(body).into_owned();
            return Ok(Self(pairs.collect::<std::collections::BTreeMap<_, _>>().into()));
        }
        match serde_json::from_slice::<Value>(body) {
            Ok(value) if value.kind() == minijinja::value::ValueKind::Map => Ok(Self(value)),
            Ok(_) => Err("the body is JSON but not an object".into()),
            Err(error) => Err(format!("the body cannot be read as JSON: {error}")),
        }
    }
}

/// A target's `when`.
#[derive(Clone, Debug)]
pub struct Filter(Arc<Expression<'static, 'static>>);

impl Filter {
    pub fn new(source: &str) -> Result<Self, String> {
        static SHARED: LazyLock<Environment> = LazyLock::new(environment);
        let expression = SHARED.compile_expression_owned(source.to_owned()).map_err(|e| explain(&e))?;
        Ok(Self(Arc::new(expression)))
    }

    pub fn passes(&self, fields: &Fields) -> Result<bool, String> {
        self.0.eval(fields.0.clone()).map(|value| value.is_true()).map_err(|error| explain(&error))
    }
}

/// A target's `body`.
#[derive(Clone, Debug)]
pub struct Template(Arc<Environment<'static>>);

impl Template {
    pub fn new(source: &str) -> Result<Self, String> {
        let mut environment = environment();
        environment.set_auto_escape_callback(|_| AutoEscape::Json);
        environment.set_undefined_behavior(UndefinedBehavior::Lenient);
        environment.add_template_owned("body", source.to_owned()).map_err(|error| explain(&error))?;
        let template = Self(Arc::new(environment));
        if prints_inside_a_string(source) {
            return Err("a value stands inside quotes, where a sender's text could end them. Values bring \
                        their own quotes: write {{ \"Hello \" ~ name }} in place of \"Hello {{ name }}\""
                .into());
        }
        Ok(template)
    }

    pub fn render(&self, fields: &Fields) -> Result<Vec<u8>, String> {
        let mut output = Bounded(Vec::new());
        let template = self.0.get_template("body").map_err(|error| explain(&error))?;
        template.render_captured_to(fields.0.clone(), &mut output).map_err(|error| explain(&error))?;
        match serde_json::from_slice::<IgnoredAny>(&output.0) {
            Ok(_) => Ok(output.0),
            Err(error) => Err(format!("what it made is not JSON: {error}")),
        }
    }
}

/// Whether a `{{ … }}` stands between the quotes of the template's own text. The value's opening quote
/// would close that string, and the sender's text would be read as structure.
fn prints_inside_a_string(source: &str) -> bool {
    let (mut rest, mut quoted) = (source, false);
    while let Some(c) = rest.chars().next() {
        let tag =
            [("{{", "}}"), ("{%", "%}"), ("{#", "#}")].into_iter().find(|(open, _)| rest.starts_with(open));
        rest = match tag {
            Some(("{{", _)) if quoted => return true,
            Some((_, close)) => after_tag(&rest[2..], close),
            None if c == '\\' && rest[1..].starts_with(['"', '\\']) => &rest[2..],
            None => {
                quoted ^= c == '"';
                &rest[c.len_utf8()..]
            }
        };
    }
    false
}

/// What follows a tag's end, which is never inside one of the tag's own strings or objects.
fn after_tag<'a>(tag: &'a str, close: &str) -> &'a str {
    let (mut quote, mut depth, mut chars) = (None, 0usize, tag.char_indices());
    while let Some((at, c)) = chars.next() {
        match (quote, c) {
            (None, _) if depth == 0 && tag[at..].starts_with(close) => return &tag[at + 2..],
            (None, _) if close == "#}" => {}
            (None, '"' | '\'') => quote = Some(c),
            (None, '{') => depth += 1,
            (None, '}') => depth = depth.saturating_sub(1),
            (Some(_), '\\') => drop(chars.next()),
            (Some(open), _) if open == c => quote = None,
            _ => {}
        }
    }
    ""
}

struct Bounded(Vec<u8>);

impl io::Write for Bounded {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.0.len() + bytes.len() > LONGEST_OUTPUT {
            return Err(io::Error::other("the output passes 64 MiB"));
        }
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
