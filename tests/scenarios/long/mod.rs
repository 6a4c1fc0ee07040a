//! Full matrices and soaks. Each is run by name: `tests/lab/test long::NAME`.

use std::time::Duration;

use tokio::time::Instant;

use crate::{
    both::faults::survives,
    simulated::tunnel::stays_up_while_idle,
    support::{Fault, Setup, World, chaos},
};

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| text.parse().unwrap())
}

#[tokio::test]
#[ignore = "takes minutes"]
async fn fault_matrix() {
    for replicas in [1, 2] {
        survives(&Fault::ALL, Setup { replicas, ..Setup::default() }, &[]).await;
    }
}

#[tokio::test]
#[ignore = "takes 20 minutes"]
async fn chaos_soak() {
    let end = Instant::now() + Duration::from_secs(60 * setting("CHAOS_MINUTES", 20));
    chaos::run(setting("CHAOS_SEED", 1), &Fault::ALL, |_| Instant::now() < end).await;
}

#[tokio::test]
#[ignore = "takes 5 minutes"]
async fn five_quiet_minutes() {
    stays_up_while_idle(&*World::start().await, Duration::from_secs(20), Duration::from_secs(300)).await;
}
