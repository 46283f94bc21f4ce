//! Hears what other replicas commit, with a slow poll behind it.

use std::future::poll_fn;
use std::time::Duration;

use tokio_postgres::AsyncMessage;

use super::Server;
use crate::store::notice::{Board, Notice};

pub const CHANNEL: &str = "hookhold";
const POLL_EVERY: Duration = Duration::from_secs(2);
const RECONNECT_AFTER: Duration = Duration::from_millis(500);

pub fn payload(target: &str, notice: &Notice) -> String {
    match notice {
        Notice::Urge => format!("urge {target}"),
        Notice::Reconsider => format!("reconsider {target}"),
        Notice::Wake | Notice::Offer(_) => format!("wake {target}"),
    }
}

pub(super) async fn listen(server: Server, board: Board) {
    let poll = async {
        loop {
            tokio::time::sleep(POLL_EVERY).await;
            board.tell_all(|| Notice::Wake);
        }
    };
    let hear = async {
        loop {
            if let Err(cause) = hear(&server, &board).await {
                tracing::debug!(%cause, "not listening to other replicas for now");
            }
            tokio::time::sleep(RECONNECT_AFTER).await;
        }
    };
    tokio::join!(poll, hear);
}

async fn hear(server: &Server, board: &Board) -> Result<(), tokio_postgres::Error> {
    let (client, mut connection) = server.config.connect(server.tls.clone()).await?;
    let subscribe = async {
        client.batch_execute(&format!("LISTEN {CHANNEL}")).await?;
        // Anything may have happened while no one listened.
        board.tell_all(|| Notice::Reconsider);
        Ok(())
    };
    let relay = async {
        while let Some(message) = poll_fn(|context| connection.poll_message(context)).await {
            if let AsyncMessage::Notification(notification) = message? {
                match notification.payload().split_once(' ') {
                    Some(("urge", target)) => board.tell(target, Notice::Urge),
                    Some(("reconsider", target)) => board.tell(target, Notice::Reconsider),
                    Some((_, target)) => board.tell(target, Notice::Wake),
                    None => {}
                }
            }
        }
        Ok(())
    };
    tokio::select! {
        Err(cause) = subscribe => Err(cause),
        ended = relay => ended,
    }
}
