"""Sets mq-bridge up to do hookhold's job, for `cargo bench -- peers`.

Usage: SECRET=... python3 mq_bridge_relay.py LISTEN_ADDRESS TARGET_ADDRESS
"""

import os
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import mq_bridge
import standardwebhooks

QUEUE = Path("queue.sqlite").resolve()
VERIFIER = standardwebhooks.Webhook(os.environ["SECRET"])


def create_queue() -> dict[str, object]:
    with closing(sqlite3.connect(QUEUE)) as connection:
        connection.execute("PRAGMA journal_mode = WAL")
        connection.execute(
            "CREATE TABLE events (id INTEGER PRIMARY KEY AUTOINCREMENT,"
            " payload BLOB NOT NULL, locked_until DATETIME)"
        )
    return {"url": f"sqlite://{QUEUE}", "table": "events"}


def check_signature(request: mq_bridge.Message) -> mq_bridge.Message:
    try:
        VERIFIER.verify(request.payload, request.metadata)
    except standardwebhooks.WebhookVerificationError as refusal:
        raise mq_bridge.NonRetryableError("the signature is wrong") from refusal
    return request


def main(listen: str, target: str) -> None:
    queue = create_queue()
    seen_ids = {
        "key": "${metadata:webhook-id}",
        "store": f"sled://{QUEUE.with_name('seen-ids')}",
        "ttl_seconds": 24 * 60 * 60,
    }
    webhook = {
        "http": {"method": "POST", "path": "/webhooks/omnara", "url": listen},
        "middlewares": [{"deduplication": seen_ids}],
    }
    app = {
        "http": {"batch_concurrency": 64, "url": f"http://{target}/0"},
        "middlewares": [{"retry": {"initial_interval_ms": 1000, "max_attempts": 100}}],
    }
    writer = {"sqlx": queue | {"auto_create_table": True}}
    reader = {"sqlx": queue | {"delete_after_read": True}}
    ingest = mq_bridge.Route.from_config({"input": webhook, "output": writer})
    ingest = ingest.with_handler(check_signature)
    ingest.start()
    mq_bridge.Route.from_config({"input": reader, "output": app}).run()


if __name__ == "__main__":
    main(*sys.argv[1:])
