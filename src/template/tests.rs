//! Tests that a filter or a template gives the right value, or an error.

use proptest::prelude::*;

use super::*;
use crate::model::Event;
use crate::time::Timestamp;

fn fields(body: &str) -> Fields {
    let event = Event {
        body: body.to_owned().into(),
        ..Event::default()
    };
    Fields::new(&event, None, Timestamp::EPOCH)
}

fn passes(source: &str, body: &str) -> Result<bool, String> {
    Filter::new(source)
        .and_then(|filter| filter.passes(&fields(body)))
        .map_err(|error| error.to_string())
}

fn render(source: &str, body: &str) -> Result<String, String> {
    let output = Template::new(source)
        .and_then(|template| template.render(&fields(body)))
        .map_err(|error| error.to_string())?;
    Ok(String::from_utf8(output).unwrap())
}

const ORDER: &str = r#"{"total": "5.00", "limit": "10.00", "count": 5, "price": 5.10, "id": "007", "state": "paid",
    "paid": true, "note": null, "tags": ["a", 2], "low": 12345678901234567.01, "high": 12345678901234567.99,
    "items": [{"price": "5.00"}, {"price": "1200.00"}], "zero": 0.0, "mixed": [10, 9.50, 2, 10.01]}"#;

#[test]
fn a_number_that_is_too_large_for_int_is_an_error() {
    let body = format!(r#"{{"big": {}}}"#, "9".repeat(45));
    let error = render("{{ big | int }}", &body).unwrap_err();
    assert!(error.contains("too large"), "{error}");
}

#[test]
fn numbers_and_numeric_strings_compare_by_value() {
    for source in [
        "total < 1000",
        "not total > 1000",
        "1000 > total",
        "total == 5",
        "total == count",
        "total != 6",
        "1 < total <= 5",
        "not (6 < total < 10)",
        "total < limit",
        "total in [4, 5]",
        "total not in [6]",
        "price == 5.1",
        "price > count",
        "price * 2 == 10.2",
        "total * 2 == 10",
        "total + 1 == 6",
        "total is divisibleby 5",
        "[total, limit] | sum == 15",
        "total | round == total | abs",
        "-total < -1",
        "low < high",
        "low != high",
        "low == 12345678901234567.01",
        "high > 12345678901234567.5",
        "-high < -12345678901234567.5",
        "id == 7",
        "id != '7'",
        "not zero",
        "price is number",
        "price is float",
        "total is lt 1000",
        "items | selectattr('price', 'gt', 1000) | length == 1",
        "[total, 1] == [5, 1]",
        "items[0] == {'price': 5}",
        "2 in tags",
        "'b' not in tags",
        "price | round == 5",
        "price | int == 5",
    ] {
        assert_eq!(passes(source, ORDER), Ok(true), "{source}");
    }
}

#[test]
fn a_missing_or_null_value_is_neither_less_nor_greater_than_anything() {
    for name in ["absent", "note"] {
        for (source, expected) in [
            ("? <= 1000", false),
            ("? >= 1000", false),
            ("1000 > ?", false),
            ("? < 'a'", false),
            ("? == 0", false),
            ("? | float <= 1000", false),
            ("? | int < 1", false),
            ("? is lt 1", false),
            ("? in 'text'", false),
            ("'a' in ?", false),
            ("? in [0, '']", false),
            ("? != none", false),
            ("? != 0", true),
            ("? == none", true),
            ("? | int(0) == 0", true),
        ] {
            let source = source.replace('?', name);
            assert_eq!(passes(&source, ORDER), Ok(expected), "{source}");
        }
    }
}

#[test]
fn any_other_mix_of_types_is_an_error_that_names_the_field() {
    for source in [
        "state > 1000",
        "state == 1",
        "1 != state",
        "paid > 0",
        "paid == 'true'",
        "tags == 'a'",
        "tags > 1",
        "items[0] < 1",
        "count == 'five'",
        "state in [1, 2]",
        "count in state",
        "1 < count < state",
    ] {
        let error = passes(&format!("count and {source}"), ORDER).unwrap_err();
        assert!(
            error.contains(&format!("`{source}` cannot compare")),
            "{error}"
        );
    }
    let error = passes("[{'a': state}] | selectattr('a', 'gt', 1)", ORDER).unwrap_err();
    assert!(
        error.contains("text with a number") && error.contains("selectattr('a'"),
        "{error}"
    );
    assert!(
        passes("total + limit", ORDER)
            .unwrap_err()
            .contains("add or join")
    );
}

#[test]
fn each_number_keeps_its_own_digits_wherever_it_goes() {
    let both = "[12345678901234567.01,12345678901234567.99]";
    for (source, expected) in [
        ("{{ [low, high] }}", both),
        ("{{ [high, low] | sort }}", both),
        ("{{ [low, high, low] | unique }}", both),
        ("{% set a, b = low, high %}[{{ a }},{{ b }}]", both),
        (
            "{{ {'a': low, 'b': high} | items | map('last') | tojson }}",
            both,
        ),
        ("{{ [price, 5.1, price + 0] }}", "[5.10,5.1,5.1]"),
        ("{{ 'at ' ~ low }}", r#""at 12345678901234567.01""#),
        ("{{ mixed | sort }}", "[2,9.50,10,10.01]"),
        (
            "{{ [mixed | min, mixed | max, mixed[:3] | sum] }}",
            "[2,10.01,21.5]",
        ),
        ("{{ items | map(attribute='price') | max }}", r#""1200.00""#),
        (
            "{{ items | sort(attribute='price', reverse=true) | first }}",
            r#"{"price":"1200.00"}"#,
        ),
        ("{{ '%.1f' | format(price) }}", r#""5.1""#),
    ] {
        assert_eq!(render(source, ORDER).as_deref(), Ok(expected), "{source}");
    }
}

#[test]
fn comparisons_follow_the_same_rules_in_every_statement() {
    for source in [
        "{{ total < 9 }}",
        "{% if total > 9 %}false{% elif total < 9 %}true{% endif %}",
        "{% for item in items if item.price > 9 %}true{% endfor %}",
        "{% set small = total < 9 %}{{ small }}",
        "{% with small = total<9 %}{{ small }}{% endwith %}",
        "{% macro m(small=total < 9) %}{% if small and total < 9 %}x{% endif %}{% endmacro %}{{ m() == 'x' }}",
        "{{- {'a': [(total) <\n (9)]}.a[0] if total < 9 else false -}}",
        "{{ absent | default(total < 9) }}",
    ] {
        assert_eq!(render(source, ORDER).as_deref(), Ok("true"), "{source}");
    }
}

#[test]
fn a_body_of_any_size_and_depth_can_be_read_and_printed() {
    let many = format!(r#"{{"z":1,"all":[{}0]}}"#, r#"{"a":1.50},"#.repeat(300_000));
    let deep = format!(
        r#"{{"z":1,"all":{}{}}}"#,
        "[".repeat(100_000),
        "]".repeat(100_000)
    );
    let long = format!(r#"{{"z":1,"all":"{}"}}"#, "x".repeat(20_000_000));
    for body in [many, deep, long] {
        assert!(render("{{ hookhold.body }}", &body).is_ok_and(|output| output == body));
        assert_eq!(passes("z == 1 and all | length > 0", &body), Ok(true));
    }
}

#[test]
fn equal_objects_are_the_same_order_key() {
    let key = |body| KeyExpression::new("k").unwrap().key(&fields(body)).unwrap();
    assert_eq!(
        key(r#"{"k":{"a":1,"b":2}}"#),
        key(r#"{"k":{"b":2, "a":1}}"#)
    );
}

fn expression() -> impl Strategy<Value = String> {
    let leaf =
        "[1-4]|n|list\\[1\\]|list \\| length|n \\| default\\(1\\)|\\(n,\\)\\[0\\]|list\\[-1\\]";
    leaf.prop_recursive(4, 12, 3, |inner| {
        let operator = "[-+*]| [-+*] | % | // ";
        let comparison = "[<>]=?| [=!]= ";
        prop_oneof![
            (inner.clone(), operator, inner.clone()).prop_map(|(a, op, b)| format!("{a}{op}{b}")),
            inner.clone().prop_map(|a| format!("-({a})")),
            inner.clone().prop_map(|a| format!("(({a}))")),
            (
                inner.clone(),
                comparison,
                inner.clone(),
                "| not in list| in list"
            )
                .prop_map(|(a, op, b, more)| format!("(1 if not {a}{op}{b}{more} else 2)")),
            (inner.clone(), comparison, inner.clone(), inner)
                .prop_map(|(a, op, b, c)| format!("({a}{op}{b}{op}{c} or n is not odd) | int")),
        ]
    })
}

proptest! {
    #![proptest_config(crate::testing::seeded())]

    #[test]
    fn on_integers_every_operator_means_what_it_does_in_minijinja(expression in expression()) {
        let source = format!("{{{{ {expression} }}}}");
        let context = minijinja::context! { n => 3, list => vec![1, 2, 4] };
        let expected = minijinja::Environment::new().render_str(&source, context).ok();
        prop_assert_eq!(render(&source, r#"{"n": 3, "list": [1, 2, 4]}"#).ok(), expected);
    }
}
