//! Random faults under reads, watches and uniquely named writes.

use std::{collections::HashMap, sync::Arc, time::Duration};

use tokio::{task::JoinSet, time::Instant};
use tokio_util::sync::CancellationToken;

use super::{Client, Failure, Fault, Protocol, Setup, World, traffic::Traffic};

type Outcomes = Vec<(String, Result<(), Failure>)>;

/// Goes on while `more` says so, given the number of faults so far.
pub async fn run(seed: u64, faults: &[Fault], more: impl Fn(usize) -> bool) {
    run_in(Setup { replicas: 2, ..Setup::default() }, seed, faults, more).await;
}

pub async fn run_in(setup: Setup, seed: u64, faults: &[Fault], more: impl Fn(usize) -> bool) {
    let mut random = fastrand::Rng::with_seed(seed);
    let world = World::with(setup).await;
    let daemon = world.user.start(&[]).await;
    let mut traffic = Traffic::start(&world, &daemon).await;
    let (stop, mut writers) = (CancellationToken::new(), JoinSet::new());
    for protocol in [Protocol::Grpc, Protocol::GrpcWeb, Protocol::Rest] {
        writers.spawn(write(world.clone(), world.client(&daemon, protocol).await, stop.clone()));
    }
    let began = Instant::now();
    for count in (0..).take_while(|count| more(*count)) {
        let fault = faults[random.usize(..faults.len())];
        let since = Instant::now();
        let mended = world.inflict(fault, &daemon).await;
        traffic.recovered(since, mended).await;
        if cfg!(target_os = "linux") {
            let (memory, tasks) =
                (argotether_sim::daemon::resource(daemon.id(), "VmRSS") / 1024, daemon.status().await["tasks"].clone());
            println!(
                "{:>5} s  fault {count:<3} {memory} MiB, {tasks} tasks, {} descriptors, after {fault:?}",
                began.elapsed().as_secs(),
                daemon.descriptors()
            );
        }
    }
    stop.cancel();
    let outcomes = writers.join_all().await.concat();
    let reads = traffic.finish().await;

    let mut executions: HashMap<_, usize> = HashMap::new();
    for write in world.writes().await {
        *executions.entry(write).or_default() += 1;
    }
    let (mut unknown, mut refused) = (0, 0);
    for (write, outcome) in &outcomes {
        let count = executions.get(write).copied().unwrap_or(0);
        match outcome {
            Ok(()) => assert_eq!(count, 1, "{write} was reported as done"),
            Err(failure) if failure.message.starts_with("argotether:") => {
                assert!(failure.code == Failure::UNKNOWN && count <= 1, "{write} ran {count} times: {failure:?}");
                unknown += 1;
            }
            // argocd-server's own answer, such as when its API server is down.
            Err(failure) => {
                assert!(
                    failure.code > 0 && failure.code != Failure::UNAVAILABLE && count <= 1,
                    "{write} ran {count} times: {failure:?}"
                );
                refused += 1;
            }
        }
    }
    let settled = daemon.log().matches("reading back shows").count();
    println!(
        "seed {seed}: {reads} reads; {} writes, of which {settled} read back, {unknown} unknown, {refused} refused by the server",
        outcomes.len()
    );
    assert!(outcomes.len() > 2 * (unknown + refused), "most writes should succeed");
}

async fn write(world: Arc<World>, mut client: Client, stop: CancellationToken) -> Outcomes {
    let mut outcomes = Outcomes::new();
    for number in (0..).take_while(|_| !stop.is_cancelled()) {
        let name = format!("chaos-{}-{:?}-{number}", world.suffix, client.protocol).to_lowercase();
        let created = client.create(world.app(&name)).await.map(|app| assert_eq!(app.metadata.name, name));
        let exists = created.is_ok();
        outcomes.push((format!("Create {name}"), created));
        if exists {
            outcomes.push((
                format!("Sync {name}"),
                client.sync(&name, "chaos").await.map(|app| assert_eq!(app.metadata.name, name)),
            ));
            outcomes.push((format!("Delete {name}"), client.delete(&name).await.map(drop)));
        }
        tokio::time::sleep(Duration::from_millis(if world.is_lab() { 1500 } else { 20 })).await;
    }
    outcomes
}
