//! Ports that stay a test's own.

use std::net::SocketAddr;

use tokio::net::TcpSocket;

/// A port that refuses connections, and that no other test is given while this lives. A listener that
/// sets `SO_REUSEADDR` can still take it.
pub fn reserve_port() -> (TcpSocket, SocketAddr) {
    let socket = TcpSocket::new_v4().unwrap();
    socket.set_reuseaddr(cfg!(target_os = "linux")).unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let address = socket.local_addr().unwrap();
    (socket, address)
}
