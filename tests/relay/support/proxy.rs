//! A TCP proxy that makes a server on loopback seem to be further away.
//!
//! It uses threads and not tokio, whose timers would round each delay up to the next millisecond.

use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

/// Returns an address at which each round trip to `server` takes `delay` longer. The proxy runs until the
/// process ends.
pub fn delayed(server: SocketAddr, delay: Duration) -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    thread::spawn(move || {
        for client in listener.incoming().flatten() {
            // If the server is down, the client's connection is closed.
            let _ = connect(client, server, delay);
        }
    });
    address
}

pub fn connect(client: TcpStream, server: SocketAddr, delay: Duration) -> io::Result<()> {
    let server = TcpStream::connect(server)?;
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    forward_after(delay, client.try_clone()?, server.try_clone()?);
    thread::spawn(move || {
        let _ = io::copy(&mut &server, &mut &client);
        client.shutdown(Shutdown::Both)
    });
    Ok(())
}

/// Reading goes on during a delay, so that pipelined messages are delayed together and not one after another.
fn forward_after(delay: Duration, mut from: TcpStream, mut to: TcpStream) {
    let (sender, chunks) = mpsc::channel();
    thread::spawn(move || {
        let mut buffer = vec![0; 1 << 16];
        while let Ok(length @ 1..) = from.read(&mut buffer) {
            let _ = sender.send((Instant::now() + delay, buffer[..length].to_vec()));
        }
    });
    thread::spawn(move || {
        for (due, chunk) in chunks {
            thread::sleep(due.saturating_duration_since(Instant::now()));
            to.write_all(&chunk)?;
        }
        to.shutdown(Shutdown::Both)
    });
}
