//! Rules out most of the events that a filter does not pass, without running it.
//!
//! Running a filter parses the whole body, which is too slow for a search of a million. Most filters are, or
//! require, a comparison of one field with a constant, and that field can be read by itself. Whenever the answer is
//! not certain, the event is left for the filter to decide.

use std::sync::LazyLock;

use minijinja::machinery::ast::{BinOpKind, Expr};
use minijinja::machinery::parse_expr;
use minijinja::{Environment, State, Value};

use super::compare::Operator;
use super::fields::VARIABLE;
use super::parse::scalar;
use crate::json;
use crate::payload::Body;

static ENVIRONMENT: LazyLock<Environment> = LazyLock::new(Environment::empty);

/// The comparisons that must all be true for it to pass.
#[derive(Clone, Debug, Default)]
pub struct Precheck(Vec<Comparison>);

#[derive(Clone, Debug)]
struct Comparison {
    path: Vec<String>,
    operator: Operator,
    constant: Value,
}

impl Precheck {
    pub fn new(source: &str) -> Self {
        let mut precheck = Self::default();
        if let Ok(expression) = parse_expr(source) {
            precheck.require(&expression);
        }
        precheck
    }

    fn require(&mut self, expression: &Expr) {
        let Expr::BinOp(operation) = expression else {
            return;
        };
        let operator = match operation.op {
            BinOpKind::ScAnd => {
                return [&operation.left, &operation.right]
                    .into_iter()
                    .for_each(|expression| self.require(expression));
            }
            BinOpKind::Eq => Operator::Equal,
            BinOpKind::Gt => Operator::Greater,
            BinOpKind::Gte => Operator::GreaterOrEqual,
            BinOpKind::Lt => Operator::Less,
            BinOpKind::Lte => Operator::LessOrEqual,
            _ => return,
        };
        if let (Some(path), Expr::Const(constant)) = (field_path(&operation.left), &operation.right)
            && (constant.value.is_integer() || constant.value.as_str().is_some())
        {
            self.0.push(Comparison {
                path,
                operator,
                constant: constant.value.clone(),
            });
        }
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// If this is true, the filter is false for the event, or fails on it before the comparison that is false.
    pub fn rules_out(&self, body: Body) -> bool {
        let document = (!self.is_empty()).then(|| body.decode().ok()).flatten();
        let document = document.filter(|document| document.outer_form.is_none());
        document.is_some_and(|document| {
            let state = ENVIRONMENT.empty_state();
            let mut results = self
                .0
                .iter()
                .map(|comparison| comparison.holds(&state, &document.text));
            results.find(|&holds| holds != Some(true)) == Some(Some(false))
        })
    }
}

fn field_path(expression: &Expr) -> Option<Vec<String>> {
    match expression {
        Expr::Var(variable) if variable.id != VARIABLE => Some(vec![variable.id.into()]),
        Expr::GetAttr(access) => {
            Some([field_path(&access.expr)?, vec![access.name.into()]].concat())
        }
        _ => None,
    }
}

impl Comparison {
    /// Returns `None` if only the filter can tell.
    fn holds(&self, state: &State, mut json: &str) -> Option<bool> {
        for name in &self.path {
            match json::fields(json, [name])? {
                [Some(field)] => json = field.get(),
                [None] => return Some(false),
            }
        }
        self.operator
            .holds(state, &scalar(json)?, &self.constant)
            .ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Event;
    use crate::template::{Fields, Filter};

    #[test]
    fn it_rules_out_only_events_that_the_filter_does_not_pass() {
        let values = [
            "1",
            "7",
            "7.0",
            "0.7e1",
            "-7",
            "8",
            "99999999999999999999",
            "true",
            "null",
            "[7]",
            r#"{"b":7}"#,
            r#""7""#,
            r#""x""#,
            r#""\u0078""#,
            r#""y""#,
            r#""\ud800""#,
        ];
        let mut bodies: Vec<_> = values
            .map(|value| format!(r#"{{"data":{{"a":0,"a":{value}}}}}"#))
            .into_iter()
            .collect();
        bodies.extend(
            [
                "{}",
                r#"{"data":{}}"#,
                r#"{"data":7}"#,
                "[7]",
                "data[a]=x",
                "data[a]=x&payload={}",
                "?",
            ]
            .map(String::from),
        );
        let mut ruled_out = 0;
        for operator in ["==", "!=", "<", "<=", ">", ">="] {
            for constant in ["1", "7", "7.0", "7.5", "'x'", "'7'", "true", "none"] {
                for source in [
                    "data.a ?",
                    "data.a.b ?",
                    "data and data.a ?",
                    "data.a ? or true",
                    "not data.a ?",
                    "range ?",
                ] {
                    let source = source.replace('?', &format!("{operator} {constant}"));
                    let filter = Filter::new(&source).unwrap();
                    for body in &bodies {
                        let event = Event {
                            body: body.clone().into(),
                            ..Event::default()
                        };
                        if Precheck::new(&source).rules_out(event.encoded_body()) {
                            ruled_out += 1;
                            let passes =
                                filter.passes(&Fields::new(&event, None, Default::default()));
                            assert_ne!(passes.ok(), Some(true), "{source} on {body}");
                        }
                    }
                }
            }
        }
        assert!(ruled_out > 300, "{ruled_out}");
    }
}
