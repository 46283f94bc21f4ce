//! Orders one certificate: registers the account, answers a challenge for each domain, and downloads the result.

use std::ops::Range;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use instant_acme::{
    Account, AuthorizationStatus, CertificateIdentifier, ChallengeType, Identifier, NewOrder,
    Order, OrderStatus, RetryPolicy,
};

use super::cache::Cache;
use super::certificate::Certificate;
use super::resolver::Resolver;
use super::settings::Settings;
use super::transport::Transport;
use crate::time::Timestamp;

const POLLING: RetryPolicy = RetryPolicy::new()
    .backoff(1.5)
    .timeout(Duration::from_mins(2));

/// Asks when the authority wants the certificate renewed. Also returns how long that answer holds.
pub async fn renewal_window(
    settings: &Settings,
    cache: &Cache,
    id: &CertificateIdentifier<'_>,
) -> Result<(Range<Timestamp>, Duration)> {
    let (info, holds_for) = account(settings, cache).await?.renewal_info(id).await?;
    let [start, end] = [info.suggested_window.start, info.suggested_window.end]
        .map(|at| Timestamp::from_millis(at.unix_timestamp().saturating_mul(1000)));
    Ok((start..end, holds_for))
}

/// An order that names the certificate that it replaces is exempt from Let's Encrypt's rate limits.
pub async fn order(
    settings: &Settings,
    cache: &Cache,
    resolver: &Resolver,
    replaces: Option<CertificateIdentifier<'static>>,
) -> Result<Certificate> {
    let account = account(settings, cache).await?;
    let identifiers: Vec<_> = settings
        .domains
        .iter()
        .cloned()
        .map(Identifier::Dns)
        .collect();
    let replacing = match replaces {
        Some(id) => account
            .new_order(&NewOrder::new(&identifiers).replaces(id))
            .await
            .ok(),
        None => None,
    };
    // An authority may not support that, or may take an earlier, failed order for the replacement.
    let mut order = match replacing {
        Some(order) => order,
        None => account.new_order(&NewOrder::new(&identifiers)).await?,
    };
    answer_challenges(&mut order, resolver).await?;
    if !matches!(order.poll_ready(&POLLING).await, Ok(OrderStatus::Ready)) {
        return Err(not_validated(&validation_failure(&mut order).await?));
    }
    let key = order.finalize().await?;
    let chain = order.poll_certificate(&POLLING).await?;
    Certificate::parse(format!("{key}\n{chain}"))
        .context("the authority sent a certificate that cannot be used")
}

/// Registering a key again only finds its account, so nothing but the key needs to be kept.
async fn account(settings: &Settings, cache: &Cache) -> Result<Account> {
    let (key, der) = cache.account_key()?;
    let directory = settings.directory.endpoint.expose_url().into();
    let builder = Account::builder_with_http(Box::new(Transport(settings.directory.clone())));
    let registered = builder.create_from_key((key, der.into()), directory).await;
    let (account, _) = registered.map_err(|cause| match cause {
        instant_acme::Error::Json(_) => anyhow!(
            "{} did not answer as an ACME directory does: check `directory`",
            settings.directory.endpoint
        ),
        cause => cause.into(),
    })?;
    if let Some(contact) = &settings.contact {
        account
            .update_contacts(&[&format!("mailto:{contact}")])
            .await?;
    }
    Ok(account)
}

async fn answer_challenges(order: &mut Order, resolver: &Resolver) -> Result<()> {
    let mut authorizations = order.authorizations();
    while let Some(authorization) = authorizations.next().await {
        let mut authorization = authorization?;
        if authorization.status != AuthorizationStatus::Pending {
            continue;
        }
        let challenge = authorization.challenge(ChallengeType::TlsAlpn01);
        let mut challenge = challenge.context(
            "the authority does not offer the tls-alpn-01 challenge: choose another `directory`",
        )?;
        let domain = challenge.identifier().to_string();
        resolver.answer_challenge(&domain, challenge.key_authorization().digest().as_ref())?;
        // An authority that validates quickly gives its verdict here already.
        challenge.set_ready().await.map_err(|cause| match cause {
            instant_acme::Error::Api(problem) => not_validated(&format!("{domain} ({problem})")),
            cause => cause.into(),
        })?;
    }
    Ok(())
}

fn not_validated(what: &str) -> anyhow::Error {
    anyhow!(
        "the authority could not validate {what}. Each domain must resolve to this machine, and its port 443 must \
         reach the ingest listener with no TLS proxy in between"
    )
}

/// Names the domain that failed, with the authority's reason.
async fn validation_failure(order: &mut Order) -> Result<String> {
    let mut authorizations = order.authorizations();
    while let Some(authorization) = authorizations.next().await {
        let mut authorization = authorization?;
        let state = authorization.refresh().await?;
        if let Some(problem) = state
            .challenges
            .iter()
            .find_map(|challenge| challenge.error.as_ref())
        {
            let reason = problem.detail.as_deref().unwrap_or("it gave no reason");
            return Ok(format!("{} ({reason})", state.identifier()));
        }
    }
    Ok("the domains in time".into())
}
