//! The one loop that connects a target, whatever leads to its Argo CD.

use std::{convert::Infallible, sync::Arc, time::Duration};

use tokio::time::{sleep, timeout};

use super::{Pool, pool::PoolControl};
use crate::base::{Fault, clock, limits};

/// However many calls are waiting, what has just failed is not tried again sooner.
const SHORTEST_PAUSE: Duration = Duration::from_millis(200);

/// One way to reach Argo CD.
pub trait Driver {
    /// Finds Argo CD, and keeps the pool filled for as long as it can.
    async fn run(&mut self, control: &mut PoolControl) -> Result<Infallible, Fault>;
}

/// Never returns. A lazy target does not read its kubeconfig unless a call is waiting.
pub async fn keep_connected(mut driver: impl Driver, pool: &Arc<Pool>, is_lazy: bool) {
    let mut control = pool.control();
    if is_lazy && pool.search.cluster().is_none() && !pool.search.is_found() {
        control.await_first_call().await;
    }
    let mut failures = 0;
    loop {
        let Err(fault) = Box::pin(driver.run(&mut control)).await;
        let served_for = control.served_for();
        control.fail(fault);
        // A link that was lost at once counts too, or a gateway that wavers would be dialled without a pause.
        failures = if served_for >= Some(limits::PING) { 1 } else { failures + 1 };
        if is_lazy && pool.search.has_yet_to_pin() {
            control.retry_requested().await;
        } else if served_for.is_none() || failures > 1 {
            let pause = clock::backoff(failures + 2, clock::retry_cap(control.outage()));
            let _ = tokio::join!(sleep(SHORTEST_PAUSE), timeout(pause, control.retry_requested()));
        }
    }
}
