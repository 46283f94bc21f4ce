//! The senders that are known by name.
//!
//! To add one, add an entry here and a row to `tests/relay/support/senders.rs`. Confirm it against the sender's own
//! SDK, source or published example first, and record how in `docs/senders.md`.
//!
//! A `tolerance` is that of the sender's SDK, and at least five minutes. If a retry may keep its first timestamp and
//! the SDK sets no limit that the sender's retries must pass, it covers the last retry.

use std::time::Duration;

use http::HeaderName;

use super::kind::{GivesUp, Kind, OMNARA, Protocol, Retry};
use super::locator::{Locator, steps};
use super::token::TokenLocation;
use crate::model::{Elements, Sameness};
use crate::signature::{
    Algorithm, Encoding, Field, Hash, Part, Scheme, SecretFormat, SignedContent, TimeUnit, ao,
    standard,
};

/// The kinds whose scheme or token location comes from the config.
pub const HMAC: &str = "hmac";
pub const TOKEN: &str = "token";

pub fn find_kind(name: &str) -> Option<Kind> {
    all().into_iter().find(|kind| kind.name == name)
}

pub fn kind_names() -> Vec<&'static str> {
    all().iter().map(|kind| kind.name).collect()
}

fn all() -> Vec<Kind> {
    [
        agent_platforms(),
        developer_tools(),
        commerce(),
        messaging(),
        generic(),
    ]
    .concat()
}

fn agent_platforms() -> Vec<Kind> {
    let vapi = |hash| Scheme {
        algorithm: Algorithm::Hmac(hash),
        time_unit: TimeUnit::Either,
        ..timed("x-signature", "", "x-timestamp", "", "{timestamp}.{body}")
    };
    vec![
        Kind {
            secret_format: SecretFormat::Base64,
            protocol: Protocol::Omnara,
            schemes: vec![standard::SCHEME.clone(), standard::SVIX.clone()],
            gives_up: gives_up(
                10,
                "Add a `backfill` table to the source, and run `hookhold backfill --since` with the first time.",
            ),
            ..standard_webhooks(OMNARA)
        },
        standard_webhooks("openai"),
        Kind {
            id: vec![Locator::body("id"), Locator::header("webhook-id")],
            event_type: body("data.type"),
            ..standard_webhooks("anthropic")
        },
        Kind {
            event_type: body("status"),
            ..standard_webhooks("replicate")
        },
        Kind {
            id: header("x-webhook-id"),
            event_type: header("x-webhook-event"),
            header_prefixes: &["x-webhook-"],
            ..kind("cursor", [untimed("x-webhook-signature", "sha256=")])
        },
        Kind {
            event_type: body("type"),
            retry: Retry::SameBody,
            tolerance: Duration::from_mins(30),
            ..kind(
                "elevenlabs",
                [timed(
                    "elevenlabs-signature",
                    "v0=",
                    "elevenlabs-signature",
                    "t=",
                    "{timestamp}.{body}",
                )],
            )
        },
        Kind {
            event_type: body("message.type"),
            retry: Retry::SameBodyWith(body("message.timestamp")),
            ..kind("vapi", [Hash::Sha256, Hash::Sha512, Hash::Sha1].map(vapi))
        },
        Kind {
            event_type: body("event"),
            retry: Retry::OncePerSubject {
                types: &[
                    "call_started",
                    "call_ended",
                    "call_analyzed",
                    "chat_started",
                    "chat_ended",
                    "chat_analyzed",
                ],
                subject: any_of(["call.call_id", "chat.chat_id"]),
            },
            ..kind(
                "retell",
                [Scheme {
                    time_unit: TimeUnit::Milliseconds,
                    ..timed(
                        "x-retell-signature",
                        "d=",
                        "x-retell-signature",
                        "v=",
                        "{body}{timestamp}",
                    )
                }],
            )
        },
        Kind {
            protocol: Protocol::Ao,
            ..kind(crate::model::ao::KIND, [ao::SCHEME.clone()])
        },
    ]
}

fn developer_tools() -> Vec<Kind> {
    vec![
        Kind {
            id: header("x-github-delivery"),
            event_type: header("x-github-event"),
            header_prefixes: &["x-github-", "x-hub-signature"],
            gives_up: gives_up(
                0,
                "In the webhook's settings on GitHub, open Recent Deliveries, and redeliver those that failed, within three days.",
            ),
            ..kind("github", [untimed("x-hub-signature-256", "sha256=")])
        },
        Kind {
            secret_format: SecretFormat::TokenOrBase64,
            token: Some(TokenLocation {
                header: Some(HeaderName::from_static("x-gitlab-token")),
                query: None,
            }),
            id: vec![
                Locator::header("webhook-id"),
                Locator::header("idempotency-key"),
            ],
            event_type: header("x-gitlab-event"),
            other_id_headers: &["x-gitlab-event-uuid"],
            header_prefixes: &["x-gitlab-"],
            gives_up: gives_up(
                0,
                "In the webhook's settings on GitLab, open Recent events, and resend those that failed.",
            ),
            ..kind("gitlab", [standard::SCHEME.clone()])
        },
        Kind {
            id: header("linear-delivery"),
            event_type: body("type"),
            sameness: Sameness::BodyWithout("webhookTimestamp"),
            // Linear retries after a minute, an hour and six hours.
            tolerance: Duration::from_hours(8),
            body_timestamp: Some(Locator::body("webhookTimestamp")),
            header_prefixes: &["linear-"],
            ..kind("linear", [untimed("linear-signature", "")])
        },
        Kind {
            id: body("id"),
            event_type: body("type"),
            ..kind(
                "vercel",
                [Scheme {
                    algorithm: Algorithm::Hmac(Hash::Sha1),
                    ..untimed("x-vercel-signature", "")
                }],
            )
        },
        Kind {
            id: header("request-id"),
            event_type: vec![Locator::Joined(vec![
                Locator::header("sentry-hook-resource"),
                Locator::body("action"),
            ])],
            retry: Retry::SameAsLatest {
                subject: any_of(["data.comment_id", "data.issue.id", "data.metric_alert.id"]),
                within: Duration::from_hours(1),
            },
            header_prefixes: &["sentry-hook-"],
            gives_up: gives_up(
                1,
                "Read the issues and alerts of that time from Sentry, which cannot send them again.",
            ),
            ..kind("sentry", [untimed("sentry-hook-signature", "")])
        },
        Kind {
            id: body("event.id"),
            event_type: body("event.event_type"),
            other_id_headers: &["x-webhook-id"],
            header_prefixes: &["x-webhook-"],
            ..kind(
                "pagerduty",
                [Scheme {
                    allows_many: true,
                    ..untimed("x-pagerduty-signature", "v1=")
                }],
            )
        },
        svix("clerk"),
        Kind {
            id: body("id"),
            event_type: body("event"),
            ..kind(
                "workos",
                [Scheme {
                    time_unit: TimeUnit::Milliseconds,
                    separator: ", ",
                    ..timed(
                        "workos-signature",
                        "v1=",
                        "workos-signature",
                        "t=",
                        "{timestamp}.{body}",
                    )
                }],
            )
        },
    ]
}

fn commerce() -> Vec<Kind> {
    vec![
        Kind {
            id: body("id"),
            event_type: body("type"),
            // During an upgrade, Stripe sends each event once for each version.
            sameness: Sameness::Field("api_version"),
            header_prefixes: &["stripe-"],
            ..kind(
                "stripe",
                [Scheme {
                    allows_many: true,
                    ..timed(
                        "stripe-signature",
                        "v1=",
                        "stripe-signature",
                        "t=",
                        "{timestamp}.{body}",
                    )
                }],
            )
        },
        Kind {
            id: body("event_id"),
            event_type: body("event_type"),
            ..kind(
                "paddle",
                [Scheme {
                    separator: ";",
                    allows_many: true,
                    ..timed(
                        "paddle-signature",
                        "h1=",
                        "paddle-signature",
                        "ts=",
                        "{timestamp}:{body}",
                    )
                }],
            )
        },
        Kind {
            id: body("event_id"),
            event_type: body("type"),
            header_prefixes: &["square-", "x-square-"],
            ..kind(
                "square",
                [in_base64("x-square-hmacsha256-signature", "{url}{body}")],
            )
        },
        Kind {
            id: vec![
                Locator::header("x-shopify-webhook-id"),
                Locator::header("shopify-webhook-id"),
            ],
            event_type: vec![
                Locator::header("x-shopify-topic"),
                Locator::header("shopify-topic"),
            ],
            other_id_headers: &["x-shopify-event-id", "shopify-event-id"],
            header_prefixes: &["x-shopify-", "shopify-"],
            ..kind(
                "shopify",
                ["x-shopify-hmac-sha256", "shopify-hmac-sha256"]
                    .map(|name| in_base64(name, "{body}")),
            )
        },
        Kind {
            // HubSpot does not promise that an `eventId` is unique.
            sameness: Sameness::Elements(
                Elements {
                    list: steps(""),
                    id: None,
                    ignored: Some("attemptNumber"),
                }
                .into(),
            ),
            header_prefixes: &["x-hubspot-"],
            ..batched(
                "*.eventId",
                "*.subscriptionType",
                kind(
                    "hubspot",
                    [Scheme {
                        timestamp: Some(Field::new("x-hubspot-request-timestamp", "")),
                        time_unit: TimeUnit::Milliseconds,
                        ..in_base64("x-hubspot-signature-v3", "{method}{url}{body}{timestamp}")
                    }],
                ),
            )
        },
    ]
}

fn messaging() -> Vec<Kind> {
    let twilio = |hash| Scheme {
        algorithm: Algorithm::Hmac(hash),
        signed: SignedContent(vec![Part::Url, Part::SortedForm]),
        encoding: Encoding::Base64,
        ..untimed("x-twilio-signature", "")
    };
    let meta = |name| Kind {
        event_type: body("object"),
        retry: Retry::SameBodyWith(any_of([
            "entry.0.time",
            "entry.0.changes.0.value.messages.0.id",
            "entry.0.changes.0.value.statuses.0.id",
        ])),
        header_prefixes: &["x-hub-signature"],
        protocol: Protocol::Meta,
        ..kind(name, [untimed("x-hub-signature-256", "sha256=")])
    };
    vec![
        Kind {
            id: body("event_id"),
            event_type: vec![
                Locator::body("event.type"),
                Locator::Fixed {
                    value: "slash_command",
                    when: Locator::body("command").into(),
                },
                Locator::body("type"),
            ],
            header_prefixes: &["x-slack-"],
            protocol: Protocol::Slack,
            gives_up: gives_up(
                0,
                "Slack retries events for five minutes, and never a command or a click. Read the messages of that time from its API, and ask users to repeat the rest.",
            ),
            ..kind(
                "slack",
                [timed(
                    "x-slack-signature",
                    "v0=",
                    "x-slack-request-timestamp",
                    "",
                    "v0:{timestamp}:{body}",
                )],
            )
        },
        Kind {
            secret_format: SecretFormat::Ed25519Hex,
            id: body("id"),
            event_type: vec![
                Locator::body("event.type"),
                Locator::Fixed {
                    value: "interaction",
                    when: Locator::body("token").into(),
                },
            ],
            retry: Retry::SameBodyWith(body("event.timestamp")),
            tolerance: Duration::from_mins(15),
            protocol: Protocol::Discord,
            gives_up: gives_up(
                0,
                "Discord never sends an interaction again, so ask users to repeat their commands.",
            ),
            ..kind(
                "discord",
                [Scheme {
                    algorithm: Algorithm::Ed25519,
                    ..timed(
                        "x-signature-ed25519",
                        "",
                        "x-signature-timestamp",
                        "",
                        "{timestamp}{body}",
                    )
                }],
            )
        },
        Kind {
            event_type: body("event"),
            retry: Retry::SameBody,
            tolerance: Duration::from_mins(90),
            header_prefixes: &["x-zm-"],
            protocol: Protocol::Zoom,
            ..kind(
                "zoom",
                [timed(
                    "x-zm-signature",
                    "v0=",
                    "x-zm-request-timestamp",
                    "",
                    "v0:{timestamp}:{body}",
                )],
            )
        },
        meta("meta"),
        meta("whatsapp"),
        batched(
            "events.*.webhookEventId",
            "events.*.type",
            kind("line", [in_base64("x-line-signature", "{body}")]),
        ),
        Kind {
            id: header("i-twilio-idempotency-token"),
            header_prefixes: &["x-twilio-"],
            protocol: Protocol::Twilio,
            gives_up: gives_up(
                0,
                "Find the failed requests in the error log of Twilio's console, and read their messages and calls from its API.",
            ),
            ..kind("twilio", [Hash::Sha1, Hash::Sha256].map(twilio))
        },
        Kind {
            secret_format: SecretFormat::P256,
            tolerance: Duration::from_hours(25),
            ..batched(
                "*.sg_event_id",
                "*.event",
                kind(
                    "sendgrid",
                    [Scheme {
                        algorithm: Algorithm::EcdsaP256,
                        timestamp: Some(Field::new("x-twilio-email-event-webhook-timestamp", "")),
                        ..in_base64(
                            "x-twilio-email-event-webhook-signature",
                            "{timestamp}{body}",
                        )
                    }],
                ),
            )
        },
        svix("resend"),
    ]
}

fn generic() -> Vec<Kind> {
    vec![
        Kind {
            schemes: standard_variants([&standard::SCHEME, &standard::SVIX]),
            ..svix("standard-webhooks")
        },
        svix("svix"),
        kind(HMAC, []),
        Kind {
            secret_format: SecretFormat::Token,
            ..kind(TOKEN, [])
        },
    ]
}

fn kind(name: &'static str, schemes: impl Into<Vec<Scheme>>) -> Kind {
    Kind {
        name,
        secret_format: SecretFormat::Text,
        schemes: schemes.into(),
        token: None,
        id: Vec::new(),
        sameness: Sameness::Id,
        retry: Retry::Unknown,
        gives_up: None,
        other_id_headers: &[],
        tolerance: Duration::from_mins(5),
        event_type: Vec::new(),
        body_timestamp: None,
        header_prefixes: &[],
        protocol: Protocol::Plain,
    }
}

fn gives_up(minutes: u64, remedy: &'static str) -> Option<GivesUp> {
    Some(GivesUp {
        after: Duration::from_mins(minutes),
        remedy,
    })
}

fn standard_webhooks(name: &'static str) -> Kind {
    Kind {
        secret_format: SecretFormat::Base64OrPublicKey,
        id: header("webhook-id"),
        event_type: body("type"),
        ..kind(name, standard_variants([&standard::SCHEME]))
    }
}

fn svix(name: &'static str) -> Kind {
    Kind {
        schemes: standard_variants([&standard::SVIX, &standard::SCHEME]),
        id: vec![Locator::header("webhook-id"), Locator::header("svix-id")],
        // The specification says `type`, but senders that are built on Svix also use the others.
        event_type: any_of(["type", "event_type", "eventType", "event"]),
        ..standard_webhooks(name)
    }
}

fn standard_variants<const N: usize>(schemes: [&Scheme; N]) -> Vec<Scheme> {
    schemes
        .into_iter()
        .flat_map(|scheme| [scheme.clone(), standard::v1a(scheme)])
        .collect()
}

/// A sender that posts a list of events under one signature. The list stays one event, or the signature would
/// no longer verify.
fn batched(id: &str, event_type: &str, mut kind: Kind) -> Kind {
    kind.set_id(Locator::body(id));
    Kind {
        event_type: body(event_type),
        ..kind
    }
}

fn untimed(header: &'static str, prefix: &str) -> Scheme {
    Scheme::hmac(Field::new(header, prefix))
}

fn timed(
    header: &'static str,
    prefix: &str,
    time_header: &'static str,
    time_prefix: &str,
    signed: &str,
) -> Scheme {
    Scheme {
        timestamp: Some(Field::new(time_header, time_prefix)),
        signed: SignedContent::parse(signed),
        ..untimed(header, prefix)
    }
}

fn in_base64(header: &'static str, signed: &str) -> Scheme {
    Scheme {
        encoding: Encoding::Base64,
        signed: SignedContent::parse(signed),
        ..untimed(header, "")
    }
}

fn header(name: &'static str) -> Vec<Locator> {
    vec![Locator::header(name)]
}

fn body(path: &str) -> Vec<Locator> {
    vec![Locator::body(path)]
}

fn any_of<const N: usize>(paths: [&str; N]) -> Vec<Locator> {
    paths.map(Locator::body).into()
}
