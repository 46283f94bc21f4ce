//! The routes that the workers of a pull target call.

use std::sync::Arc;

use axum::extract::State;
use axum::response::IntoResponse;
use axum::{Extension, Json};
use http::header::CONTENT_TYPE;

use super::extract::{JsonBody, OptionalJsonBody, PathParam};
use crate::ops::Ops;
use crate::ops::access::{Caller, Permission};
use crate::ops::error::Result;
use crate::ops::requests::{Ack, Extend, Nack, Pull};
use crate::ops::route::AdminRoute;
use crate::ops::views::{Applied, PulledBatch};

type OpsState = State<Arc<Ops>>;

pub fn routes() -> Vec<AdminRoute> {
    vec![
        AdminRoute::post("/api/v1/targets/{name}/pull", Permission::Work, pull),
        AdminRoute::post("/api/v1/targets/{name}/ack", Permission::Work, ack),
        AdminRoute::post("/api/v1/targets/{name}/nack", Permission::Work, nack),
        AdminRoute::post("/api/v1/targets/{name}/extend", Permission::Work, extend),
    ]
}

/// Waits until deliveries of a pull target are due, and leases them to the caller.
#[utoipa::path(post, path = "/api/v1/targets/{name}/pull", params(("name" = String, Path)), request_body = Pull,
    responses((status = 200, description = "The leased deliveries. There are none if the wait ended first", body = PulledBatch)))]
pub async fn pull(
    ops: OpsState,
    caller: Extension<Caller>,
    PathParam(name): PathParam,
    OptionalJsonBody(request): OptionalJsonBody<Pull>,
) -> Result<impl IntoResponse> {
    let batch = ops.pull(&name, &request, &caller).await?;
    Ok(([(CONTENT_TYPE, "application/json")], batch))
}

/// Marks leased deliveries as delivered.
#[utoipa::path(post, path = "/api/v1/targets/{name}/ack", params(("name" = String, Path)), request_body = Ack,
    responses((status = 200, description = "How many deliveries were marked", body = Applied)))]
pub async fn ack(
    ops: OpsState,
    caller: Extension<Caller>,
    PathParam(name): PathParam,
    JsonBody(request): JsonBody<Ack>,
) -> Result<Json<Applied>> {
    ops.ack(&name, &request, &caller.name).await.map(Json)
}

/// Records a failed attempt for leased deliveries, which are then retried or become dead.
#[utoipa::path(post, path = "/api/v1/targets/{name}/nack", params(("name" = String, Path)), request_body = Nack,
    responses((status = 200, description = "How many attempts were recorded", body = Applied)))]
pub async fn nack(
    ops: OpsState,
    PathParam(name): PathParam,
    JsonBody(request): JsonBody<Nack>,
) -> Result<Json<Applied>> {
    ops.nack(&name, &request).await.map(Json)
}

/// Makes leases end later.
#[utoipa::path(post, path = "/api/v1/targets/{name}/extend", params(("name" = String, Path)), request_body = Extend,
    responses((status = 200, description = "How many leases were extended", body = Applied)))]
pub async fn extend(
    ops: OpsState,
    PathParam(name): PathParam,
    JsonBody(request): JsonBody<Extend>,
) -> Result<Json<Applied>> {
    ops.extend(&name, &request).await.map(Json)
}
