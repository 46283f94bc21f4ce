//! Gives a form's route to each action that [`actions::for_each`] lists. A button for one posts to `/actions/NAME`.

use axum::Extension;
use axum::extract::State;

use super::ui::error::PageResult;
use super::ui::form::Form;
use super::ui::format;
use super::ui::notice::Notice;
use super::ui::page::OpsState;
use crate::ops::access::Caller;
use crate::ops::actions::{self, Action, Visitor};
use crate::ops::error::Error;
use crate::ops::route::AdminRoute;

struct Routes(Vec<AdminRoute>);

impl Visitor for Routes {
    fn visit<A: Action>(&mut self) {
        self.0.push(AdminRoute::post(
            &format!("/actions/{}", A::NAME),
            A::PERMISSION,
            apply::<A>,
        ));
    }
}

pub fn routes() -> Vec<AdminRoute> {
    let mut routes = Routes(Vec::new());
    actions::for_each(&mut routes);
    routes.0
}

/// The form's field `request` holds the action as JSON.
#[derive(serde::Deserialize)]
struct Fields {
    request: Option<String>,
}

async fn apply<A: Action>(
    State(ops): OpsState,
    caller: Extension<Caller>,
    Form(submit, fields): Form<Fields>,
) -> PageResult {
    let action = fields
        .request
        .map_or(Ok(A::default()), |json| serde_json::from_str(&json))
        .map_err(Error::invalid)?;
    let run = async move {
        match action.run(&ops, &caller).await {
            Ok(output) => Ok(Notice::of(action.summary(&output))),
            Err(error @ Error::InvalidConfig(_)) => {
                Ok(Notice::warning(format::sentence(&error.message())))
            }
            Err(error) => Err(error),
        }
    };
    submit.apply("/", run).await
}
