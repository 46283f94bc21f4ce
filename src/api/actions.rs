//! The routes that recover refused requests, erase events, reload the config, test alerts and list the audit log.

use std::sync::Arc;

use axum::extract::State;
use axum::{Extension, Json};

use super::extract::{JsonBody, OptionalJsonBody, Query};
use crate::alert;
use crate::ops::Ops;
use crate::ops::access::{Caller, Permission};
use crate::ops::error::Result;
use crate::ops::requests::{PageQuery, Recover, Selection};
use crate::ops::route::AdminRoute;
use crate::ops::views::{AlertsTested, AuditEntry, Matched, Page, Recovered, Reloaded};

type OpsState = State<Arc<Ops>>;

pub fn routes() -> Vec<AdminRoute> {
    vec![
        AdminRoute::get("/api/v1/audit", Permission::Read, audit),
        AdminRoute::post("/api/v1/recover", Permission::Operate, recover),
        AdminRoute::post("/api/v1/alert-test", Permission::Operate, alert_test),
        AdminRoute::post("/api/v1/erase", Permission::Admin, erase),
        AdminRoute::post("/api/v1/reload", Permission::Admin, reload),
    ]
}

/// Lists the actions that changed something or exported data, newest first.
#[utoipa::path(get, path = "/api/v1/audit", params(PageQuery),
    responses((status = 200, description = "A page of actions", body = Page<AuditEntry>)))]
pub async fn audit(
    ops: OpsState,
    Query(query): Query<PageQuery>,
) -> Result<Json<Page<AuditEntry>>> {
    ops.audit(&query).await.map(Json)
}

/// Verifies the kept refused requests with today's secrets, and accepts those that pass.
#[utoipa::path(post, path = "/api/v1/recover", request_body = Recover,
    responses((status = 200, description = "What was recovered, or would be in a dry run", body = Recovered)))]
pub async fn recover(
    ops: OpsState,
    caller: Extension<Caller>,
    OptionalJsonBody(request): OptionalJsonBody<Recover>,
) -> Result<Json<Recovered>> {
    ops.recover(&caller, &request).await.map(Json)
}

/// Sends a test alert to each destination.
#[utoipa::path(post, path = "/api/v1/alert-test",
    responses((status = 200, description = "The result for each destination", body = AlertsTested)))]
pub async fn alert_test(ops: OpsState, caller: Extension<Caller>) -> Result<Json<AlertsTested>> {
    alert::send_test(&ops, &caller).await.map(Json)
}

/// Removes the bodies, headers and stored answers of events for good, and cancels their open deliveries.
#[utoipa::path(post, path = "/api/v1/erase", request_body = Selection,
    responses((status = 200, description = "What was erased, or would be in a dry run", body = Matched)))]
pub async fn erase(
    ops: OpsState,
    caller: Extension<Caller>,
    JsonBody(selection): JsonBody<Selection>,
) -> Result<Json<Matched>> {
    ops.erase(&caller, &selection).await.map(Json)
}

/// Makes this replica read its config again. If that fails, the error says why, and the previous config stays in use.
#[utoipa::path(post, path = "/api/v1/reload",
    responses((status = 200, description = "The keys that changed", body = Reloaded)))]
pub async fn reload(ops: OpsState, caller: Extension<Caller>) -> Result<Json<Reloaded>> {
    ops.reload(&caller.name).await.map(Json)
}
