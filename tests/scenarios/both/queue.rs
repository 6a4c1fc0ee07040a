//! Syncs of one application take turns.

use futures_util::future::join_all;

use crate::support::{Protocol, World};

#[tokio::test]
async fn parallel_syncs_from_every_kind_of_script_all_succeed_also_across_a_fault() {
    let world = World::start().await;
    let name = format!("busy-{}", world.suffix);
    world.put_app(&name, "").await;
    let daemon = world.user.clone().with("ARGOTETHER_TIME_SCALE", "0.1").start(&[]).await;
    world.pause_operations().await;
    let syncs = [Protocol::Grpc, Protocol::GrpcWeb, Protocol::Rest].into_iter().cycle().take(12).enumerate().map(
        async |(number, protocol)| {
            let started = world.client(&daemon, protocol).await.sync(&name, &number.to_string()).await.unwrap();
            let operation = started.operation.or(started.status.operation_state.map(|state| state.operation));
            assert_eq!(operation.unwrap().info[0].value, number.to_string());
        },
    );
    let disturb = async {
        daemon.until("a queue has formed", |status| status["queues"][0]["waiting"].as_u64() > Some(1)).await;
        world.roll_out_and_resume_operations(&daemon).await;
    };
    tokio::join!(join_all(syncs), disturb);
    daemon.until("the queue is gone", |status| status["queues"] == serde_json::json!([])).await;
}
