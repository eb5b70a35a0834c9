//! An HTTP server on loopback.

use std::net::{Ipv4Addr, SocketAddr};

use axum::Router;
use axum::serve::ListenerExt;
use overlane::BoxError;

/// So many clients can connect at the same moment.
const BACKLOG: u32 = 1024;

/// Serves until the runtime ends. Port 0 is any that is free.
pub async fn listen(router: Router, port: u16) -> Result<SocketAddr, BoxError> {
    let socket = tokio::net::TcpSocket::new_v4()?;
    socket.set_reuseaddr(true)?;
    socket
        .bind((Ipv4Addr::LOCALHOST, port).into())
        .map_err(|error| format!("port {port}: {error}"))?;
    let listener = socket.listen(BACKLOG)?;
    let address = listener.local_addr()?;
    let listener = listener.tap_io(|stream| _ = stream.set_nodelay(true));
    tokio::spawn(axum::serve(listener, router).into_future());
    Ok(address)
}
