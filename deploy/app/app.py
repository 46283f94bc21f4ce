"""An example app behind hookhold: it verifies each event, prints it, and returns 204.

Usage: python3 app.py [HOST:PORT]

The signing secret is read from OMNARA_WEBHOOK_SECRET, or else from the file that hookhold generated in the
current directory. It needs only Python. A real app can use a Standard Webhooks library in place of `is_signed`.
"""

import base64
import hmac
import json
import os
import signal
import sys
import time
from email.message import Message
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

# `hookhold init` writes the first file, and `hookhold serve --forward` writes the second.
SECRET_FILES = [Path("omnara.secret"), Path("hookhold-data/omnara.secret")]
TOLERANCE_SECONDS = 300


def read_keys() -> list[bytes]:
    if secret := os.environ.get("OMNARA_WEBHOOK_SECRET"):
        secrets = [secret]
    else:
        secrets = [file.read_text() for file in SECRET_FILES if file.exists()]
    if not secrets:
        sys.exit(
            "There is no signing secret. Start hookhold in this directory first, or set OMNARA_WEBHOOK_SECRET."
        )
    try:
        encoded = [secret.strip().removeprefix("whsec_") for secret in secrets]
        # The padding is optional in a secret, and Python ignores any that is extra.
        return [base64.b64decode(secret + "==") for secret in encoded]
    except ValueError:
        sys.exit("The signing secret is not base64. Use the same value as the relay.")


KEYS = read_keys()


def is_signed(headers: Message, body: bytes) -> bool:
    timestamp = headers.get("webhook-timestamp", "")
    try:
        if abs(int(time.time()) - int(timestamp)) > TOLERANCE_SECONDS:
            return False
    except ValueError:
        return False
    signed = f"{headers['webhook-id']}.{timestamp}.".encode() + body
    return any(
        hmac.compare_digest(
            signature.encode(),
            b"v1," + base64.b64encode(hmac.digest(key, signed, "sha256")),
        )
        for key in KEYS
        for signature in headers.get("webhook-signature", "").split()
    )


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        if not is_signed(self.headers, body):
            self.send_error(HTTPStatus.UNAUTHORIZED)
            return
        event = json.loads(body)
        # Do the work before responding, because a 2xx response stops the retries.
        # Make it idempotent, because the same webhook-id can arrive again.
        print(f"{self.headers['webhook-id']} {event['event']}\n", end="", flush=True)
        self.send_response_only(HTTPStatus.NO_CONTENT)
        self.end_headers()


class Server(ThreadingHTTPServer):
    # The listen backlog must exceed the 32 connections that hookhold opens by default.
    request_queue_size = 128


def main() -> None:
    address = sys.argv[1] if len(sys.argv) > 1 else "127.0.0.1:3000"
    host, port = address.rsplit(":", 1)
    # As PID 1 in a container, the process ignores SIGTERM unless it has a handler.
    for stop in signal.SIGTERM, signal.SIGINT:
        signal.signal(stop, lambda *_: sys.exit(0))
    server = Server((host, int(port)), Handler)
    print(f"The example app is listening on {address}", file=sys.stderr)
    server.serve_forever()


if __name__ == "__main__":
    main()
