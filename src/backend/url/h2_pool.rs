//! As many HTTP/2 connections as the open streams need. A gateway allows about a hundred streams on each, and
//! retires it after a number of requests, or when it reloads.

use std::sync::Arc;

use tokio::sync::Mutex;
use tokio_util::sync::CancellationToken;

use crate::{
    backend::{grpc::H2Connection, socket::Socket},
    base::Fault,
};

/// What is assumed until the gateway has named its limit, which RFC 9113 advises to be no lower.
const STREAM_LIMIT: usize = 100;

pub struct H2Pool {
    socket: Arc<dyn Socket>,
    members: Mutex<Vec<Arc<H2Member>>>,
}

/// Each reference beyond the pool's own stands for one stream, and keeps the connection open.
pub struct H2Member {
    pub connection: H2Connection,
    pub leaving: CancellationToken,
}

impl H2Pool {
    pub fn new(socket: Arc<dyn Socket>) -> Self {
        Self { socket, members: Mutex::default() }
    }

    pub async fn checkout(&self) -> Result<Arc<H2Member>, Fault> {
        let mut members = self.members.lock().await;
        members.retain(|member| !member.leaving.is_cancelled());
        let has_room =
            |member: &Arc<H2Member>| Arc::strong_count(member) <= member.connection.stream_limit().min(STREAM_LIMIT);
        if let Some(member) = members.iter().find(|member| has_room(member)).cloned() {
            members.retain(|other| Arc::strong_count(other) > 1);
            return Ok(member);
        }
        let leaving = CancellationToken::new();
        let connection = H2Connection::open(self.socket.clone(), leaving.clone()).await?;
        let member = Arc::new(H2Member { connection, leaving });
        members.push(member.clone());
        Ok(member)
    }
}
