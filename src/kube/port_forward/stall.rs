//! Tells a congested link from a node that still sends but no longer listens.
//!
//! On a busy tunnel the two look alike: data arrives, and pings go unanswered. A new tunnel has no backlog, so it tells.

use std::{sync::Arc, time::Duration};

use tokio::time::sleep;

use super::Dialer;
use crate::{base::Fault, config::Transport, kube::Pod};

const LOOK_EVERY: Duration = Duration::from_secs(1);
/// After a new tunnel has shown that the node listens.
const PAUSE: Duration = Duration::from_secs(15);

impl Dialer {
    pub async fn until_node_stalls(self: &Arc<Self>, pod: &Pod) -> Fault {
        // A direct path crosses no node and has no pings, so it would always look stalled.
        if self.wanted == Transport::Direct {
            return std::future::pending().await;
        }
        let network = self.cluster.network();
        loop {
            sleep(LOOK_EVERY).await;
            if network.readings().congested_at.is_none_or(|at| at.elapsed() > LOOK_EVERY) {
                continue;
            }
            if self.is_node_stalled(pod).await {
                return super::broken("the node still sends, but no longer listens");
            }
            sleep(PAUSE).await;
        }
    }

    /// The second upgrade crosses every queue that the first tunnel's answer would have to. So if both upgrades get
    /// through and no ping does, the network is not to blame.
    async fn is_node_stalled(self: &Arc<Self>, pod: &Pod) -> bool {
        let (tunnel_health, mut paths) = (self.new_tunnel_health(), Vec::new());
        for _ in 0..2 {
            let Ok(path) = self.open(pod, &tunnel_health).await else { return false };
            paths.push(path);
            sleep(LOOK_EVERY + tunnel_health.network.readings().round_trip * 2).await;
            if tunnel_health.round_trip().is_some() || tunnel_health.failure().is_some() {
                return false;
            }
        }
        true
    }
}
