//! Tells a congested link from a node that still sends but no longer listens.
//!
//! On a busy tunnel the two look alike: data arrives, and pings go unanswered. A new tunnel has no backlog, so it tells.

use std::sync::Arc;

use tokio::time::sleep;

use super::Dialer;
use crate::{
    base::{Fault, limits},
    config::Transport,
    kube::Pod,
};

impl Dialer {
    pub async fn until_node_stalls(self: &Arc<Self>, pod: &Pod) -> Fault {
        // A direct path crosses no node and has no pings, so it would always look stalled.
        if self.wanted == Transport::Direct {
            return std::future::pending().await;
        }
        let network = self.cluster.network();
        loop {
            sleep(limits::POLL).await;
            if network.readings().congested_at.is_none_or(|at| at.elapsed() > limits::POLL) {
                continue;
            }
            if self.is_node_stalled(pod).await {
                return super::broken("the node still sends, but no longer listens");
            }
            // The node listens, so the congestion is real, and more tunnels would only add to it.
            sleep(limits::PING * 3).await;
        }
    }

    /// The second upgrade crosses every queue that the first tunnel's answer would have to. So if both upgrades get
    /// through and no ping does, the network is not to blame.
    async fn is_node_stalled(self: &Arc<Self>, pod: &Pod) -> bool {
        let tunnel_health = self.new_tunnel_health();
        let mut paths = Vec::new();
        for _ in 0..2 {
            let Ok(path) = self.open(pod, &tunnel_health).await else { return false };
            paths.push(path);
            sleep(limits::POLL + tunnel_health.network.readings().round_trip * 2).await;
            if tunnel_health.round_trip().is_some() || tunnel_health.failure.get().is_some() {
                return false;
            }
        }
        true
    }
}
