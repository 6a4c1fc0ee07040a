//! The history checker on the paused clock. `HISTORY_SEEDS=A..B` plays other seeds, and a breach prints its history.

use std::{
    collections::BTreeMap,
    ops::Range,
    sync::{Arc, Mutex},
    time::Duration,
};

use argotether_sim::{
    argocd::TOKEN,
    client::Client,
    history::{self, Breach, Caller, Command, Exit, History, Interference, Size, Stage, Tally, commands},
    messages::{Info, Operation},
};
use tokio::time::{sleep, timeout};

use super::rig::{APP, CallPath, HOLD, QUEUE, Rig, seconds, until};
use crate::{base::lock, config::QueueSettings};

const SEEDS: Range<u64> = 0..2000;

struct MemoryStage {
    rig: Rig,
    paths: Vec<CallPath>,
    queue: QueueSettings,
    history: Arc<History>,
}

impl Stage for MemoryStage {
    fn history(&self) -> &History {
        &self.history
    }

    async fn connect(&self, caller: Caller) -> Client {
        self.paths[caller.daemon].client_with(caller.protocol, &format!("{TOKEN}-{}", caller.token))
    }

    async fn run(&self, caller: Caller, command: &Command) -> Exit {
        commands::run(self, caller, command).await
    }

    async fn interfere(&self, interference: Interference) {
        let (store, path) = (&self.rig.store, &self.paths[fastrand::usize(..self.paths.len())]);
        match interference {
            Interference::AutoSync => {
                let mut operation = Operation::by("");
                operation.initiated_by.automated = true;
                let _ = store.request(APP, operation);
            }
            Interference::Outsider => drop(store.sync(APP, Info::note(["pass", "fail"][fastrand::usize(..2)]))),
            Interference::Patch { is_bare: true } => store.patch_operation(APP, Operation::by("")),
            Interference::Patch { is_bare: false } => store.patch_operation(APP, Operation::by("ops").applying()),
            Interference::RemoveOperation => store.edit(APP, |app| app.operation = None),
            Interference::RefuseGets(lasting) => {
                store.set_refuses_gets(true);
                sleep(lasting).await;
                store.set_refuses_gets(false);
            }
            Interference::Reload => path.calls.reconfigure(HOLD + seconds(fastrand::u64(..9)), self.queue),
            Interference::LinkCut => path.link.cut(),
            Interference::LinkFreeze => path.link.freeze(),
            Interference::LinkDown(lasting) => {
                path.link.go_down(lasting);
                sleep(lasting).await;
            }
        }
    }

    async fn come_to_rest(&self) -> bool {
        let is_at_rest = || self.paths.iter().all(CallPath::is_idle) && self.rig.app().operation.is_none();
        timeout(seconds(200), until("all is at rest", is_at_rest)).await.is_ok()
    }
}

fn play(seed: u64) -> (Tally, Vec<Breach>, Arc<History>) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    runtime.block_on(async {
        let (rig, history) = (Rig::new(seed), Arc::new(History::new(APP)));
        let pick = |choices: &[u64]| choices[fastrand::usize(..choices.len())];
        rig.store.randomize(seed);
        rig.store.set_cache_lag(Duration::from_millis(pick(&[0, 0, 5, 300])));
        history.stored(&rig.app());
        let observer = history.clone();
        rig.store.observe(move |app| observer.stored(app));

        let daemons = if fastrand::u8(..4) == 0 { 2 } else { 1 };
        let (queue, mut paths) = (QueueSettings { uses_lease: daemons > 1 && fastrand::bool(), ..QUEUE }, Vec::new());
        for _ in 0..daemons {
            paths.push(rig.path(queue, Duration::from_millis(pick(&[2, 20, 150, 400])), None).await);
        }
        let size = Size { daemons, pipelines: 3, commands: 3, calm: seconds(pick(&[6, 15, 60])) };
        // With every kind in every history, one fault would nearly always excuse or undo what another does.
        let mut kinds = Interference::kinds();
        fastrand::shuffle(&mut kinds);
        kinds.truncate(fastrand::usize(1..=kinds.len()));
        let (tally, breaches) =
            history::play(&MemoryStage { rig, paths, queue, history: history.clone() }, seed, size, &kinds).await;
        (tally, breaches, history)
    })
}

/// On every core, since each history has a clock of its own.
fn play_all(seeds: Range<u64>) -> Vec<(u64, Tally, Vec<Breach>)> {
    let (seeds, played) = (Mutex::new(seeds), Mutex::new(Vec::new()));
    let next = || lock(&seeds).next();
    std::thread::scope(|scope| {
        for _ in 0..std::thread::available_parallelism().unwrap().get() {
            scope.spawn(|| {
                while let Some(seed) = next() {
                    let (tally, breaches, _) = play(seed);
                    lock(&played).push((seed, tally, breaches));
                }
            });
        }
    });
    let mut played = played.into_inner().unwrap();
    played.sort_by_key(|(seed, ..)| *seed);
    played
}

#[test]
fn random_histories_breach_no_promise() {
    let chosen = std::env::var("HISTORY_SEEDS").ok().map(|text| {
        let (first, end) = text.split_once("..").expect("HISTORY_SEEDS is a range, such as 7..8");
        first.parse().unwrap()..end.parse().unwrap()
    });
    let (mut total, mut broken, mut first) = (Tally::default(), BTreeMap::<_, Vec<u64>>::new(), None);
    for (seed, tally, breaches) in play_all(chosen.clone().unwrap_or(SEEDS)) {
        total += tally;
        for breach in &breaches {
            broken.entry(breach.rule).or_default().push(seed);
        }
        if first.is_none() && !breaches.is_empty() {
            first =
                Some(format!("{}seed {seed}: {:#?}", play(seed).2.transcript(), &breaches[..breaches.len().min(3)]));
        }
    }
    println!("{total:#?}");
    for (rule, seeds) in &mut broken {
        seeds.dedup();
        println!("breached {rule:?} in {} histories, such as {:?}", seeds.len(), &seeds[..seeds.len().min(12)]);
    }
    assert!(first.is_none(), "{}", first.unwrap_or_default());
    for what in ["states with a caller's own ending", "syncs that exited 0", "syncs reported as failed", "sets"] {
        assert!(chosen.is_some() || total.0.get(what) > Some(&500), "too few {what} to show anything");
    }
}

#[test]
fn a_seed_replays_its_history() {
    for seed in 0..10 {
        assert_eq!(play(seed).2.transcript(), play(seed).2.transcript());
    }
}
