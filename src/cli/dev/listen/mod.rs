//! The `listen` command, which brings a relay's events to an app on this machine over outbound HTTP.
//!
//! | File | Job |
//! |---|---|
//! | `app` | Sends a request to the app, and waits while the app restarts |
//! | `report` | Prints one line for each event |
//! | `copies` | Reads the relay's stream, and signs each event with the local secret |
//! | `leases` | Calls the routes of a pull target |
//! | `worker` | With `--target`: delivers that pull target's events to the app |

mod app;
mod copies;
mod leases;
mod report;
mod worker;

use anyhow::Result;

use crate::cli::args::Listen;
use app::App;
use leases::Leases;
use worker::Worker;

pub async fn run(args: Listen) -> Result<()> {
    let app = App::new(&args.forward)?;
    let api = args.remote.client()?;
    if let Some(target) = args.filters.target {
        let leases = Leases {
            api,
            target,
            duration: args.lease,
        };
        let concurrency = args.concurrency.into();
        return Worker {
            leases,
            app,
            concurrency,
        }
        .run()
        .await;
    }
    copies::forward(&api, &app, args.filters.into(), args.secret.as_deref()).await
}
