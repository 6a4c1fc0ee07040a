//! Twenty watchers of every application behind the slow link, through a reset and a rollout, at three sizes.

use std::{
    cell::Cell,
    io::{Read, Write},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use argotether_sim::{daemon::Daemon, estate};
use futures_util::future::join_all;
use tokio::time::{Instant, sleep};

use crate::{lab, rounds::milliseconds, table::Table, wire::Connection};

const SIZES: [usize; 3] = [500, 2000, 5000];
/// Half watch as the UI does. The others use gRPC, and begin with a snapshot.
const WATCHERS: usize = 20;
const CHANGES: usize = 10;
const RESETS: usize = 3;
/// The beginning of a label's value, which is in each event once.
const MARK: &str = "changed-in-gap";
const DEADLINE: Duration = Duration::from_secs(300);

/// How many events of each kind one watcher has had.
#[derive(Default)]
struct Heard {
    added: Cell<usize>,
    marked: Cell<usize>,
}

#[derive(Clone, Copy, Default)]
struct Cost {
    seconds: f64,
    megabytes: f64,
}

#[derive(Default)]
struct Figures {
    direct_snapshot: f64,
    opening: Cost,
    reset: Cost,
    rollout: Cost,
    slowest_health_check: f64,
    cpu: f64,
    peak: f64,
    list: f64,
}

/// Its name, its unit, its value, and the limit on that at 2,000 applications.
type Row = (&'static str, &'static str, fn(&Figures) -> f64, Option<f64>);

const ROWS: [Row; 8] = [
    ("From a reset until all are current", "s", |run| run.reset.seconds, Some(3.0)),
    ("Bytes for that", "MB", |run| run.reset.megabytes, None),
    ("From the switch to a new pod until all are current", "s", |run| run.rollout.seconds, Some(3.0)),
    ("Bytes for that", "MB", |run| run.rollout.megabytes, None),
    ("The slowest `/healthz`", "ms", |run| run.slowest_health_check, Some(100.0)),
    ("argotether's CPU time", "s", |run| run.cpu, None),
    ("argotether's peak memory", "MiB", |run| run.peak, Some(128.0)),
    ("A REST list", "s", |run| run.list, None),
];

pub async fn run(table: &mut Table) {
    let (mut runs, mut applications) = (Vec::new(), 0);
    for size in SIZES {
        lab::add_estate(std::mem::replace(&mut applications, size)..size).await;
        runs.push(Box::pin(measure(size)).await);
    }
    report(table, &runs);
    lab::remove_applications("estate").await;
}

fn report(table: &mut Table, runs: &[Figures]) {
    Table::head(&["Applications", "500", "2,000", "5,000"]);
    let cells = |name: &str, unit: &str, value: fn(&Figures) -> f64| -> Vec<_> {
        [name.to_owned()].into_iter().chain(runs.iter().map(|run| format!("{:.2} {unit}", value(run)))).collect()
    };
    table.row(&cells("The server's floor: one snapshot with no tunnel", "s", |run| run.direct_snapshot), "none", true);
    let on_the_link = |run: &Figures| run.opening.megabytes * 8e3 / lab::SLOW_LINK_KILOBITS;
    table.row(
        &cells("Bytes for the snapshots of the ten gRPC watchers", "MB", |run| run.opening.megabytes),
        "none",
        true,
    );
    table.row(&cells("The link's floor for those", "s", on_the_link), "none", true);
    let is_at_floor = runs.iter().all(|run| run.opening.seconds < 1.2 * on_the_link(run));
    table.row(&cells("Until they have them", "s", |run| run.opening.seconds), "1.2 times that floor", is_at_floor);
    for (name, unit, value, limit) in ROWS {
        let must_scale = matches!(unit, "s" | "MiB");
        let goals = [limit.map(|limit| format!("{limit} {unit} at 2,000")), must_scale.then(|| "10 times".into())];
        let goal = goals.into_iter().flatten().collect::<Vec<_>>().join("; ");
        let is_met = limit.is_none_or(|limit| value(&runs[1]) < limit)
            && (!must_scale || value(&runs[2]) <= 10.0 * value(&runs[0]));
        table.row(&cells(name, unit, value), if goal.is_empty() { "none" } else { &goal }, is_met);
    }
}

async fn measure(size: usize) -> Figures {
    // The marks of an earlier run would be in the snapshots.
    lab::admin(&format!("kubectl label applications estate-{{0..{}}} mark-", CHANGES - 1)).await;
    let (direct, began) = (Heard::default(), Instant::now());
    tokio::select! {
        () = watch(lab::SERVICE, None, &direct) => {}
        () = until(|| direct.added.get() >= size) => {}
    }
    let direct_snapshot = began.elapsed().as_secs_f64();

    let admin = lab::free_address();
    let daemon = lab::user_behind_slow_link().await.start(&["--admin", &admin]).await;
    let is_over = Arc::new(AtomicBool::new(false));
    let prober = std::thread::spawn({
        let is_over = is_over.clone();
        move || slowest_health_check(&admin, &is_over)
    });
    let (heard, ui_path) = ([(); WATCHERS].map(|()| Heard::default()), estate::ui_watch(&lab::list_version().await));
    let watchers = heard.iter().zip([None, Some(&*ui_path)].into_iter().cycle());
    let figures = tokio::select! {
        _ = join_all(watchers.map(|(heard, path)| watch(&daemon.address, path, heard))) => unreachable!("they never end"),
        figures = conduct(&daemon, size, &heard) => figures,
    };
    is_over.store(true, Relaxed);
    let (cpu, peak) = (lab::cpu_time(daemon.id()).as_secs_f64(), lab::memory(daemon.id(), "VmHWM"));
    let mut connection = Connection::open(&daemon.address, false).await.unwrap();
    let list = milliseconds(connection.list("bench=estate", &lab::token())).await / 1e3;
    Figures { direct_snapshot, slowest_health_check: prober.join().unwrap(), cpu, peak, list, ..figures }
}

async fn conduct(daemon: &Daemon, size: usize, heard: &[Heard]) -> Figures {
    let all_have = |gaps: usize| until(move || heard.iter().all(|heard| heard.marked.get() >= gaps * CHANGES));
    let change = async |gap: usize| {
        let names = format!("estate-{{0..{}}}", CHANGES - 1);
        lab::admin(&format!("kubectl label --overwrite applications {names} mark={MARK}-{gap}")).await;
        assert!(heard.iter().all(|heard| heard.marked.get() == gap * CHANGES), "a change fell outside its gap");
    };
    let opening = cost(until(|| heard.iter().step_by(2).all(|heard| heard.added.get() >= size))).await;
    let mut resets = Vec::new();
    for gap in 0..RESETS {
        // A server that is still busy with one catch-up would slow the next.
        sleep(Duration::from_secs(3)).await;
        lab::link("freeze").await;
        change(gap).await;
        resets.push(cost(async { tokio::join!(lab::link("cut"), all_have(gap + 1)) }).await);
    }
    resets.sort_by(|one, other| one.seconds.total_cmp(&other.seconds));

    // The old pod is stopped, so that it cannot tell of the changes. The clock starts when another pod serves.
    let old_pod = daemon.status().await["pod"].as_str().unwrap().to_owned();
    let id = "jsonpath={.status.containerStatuses[0].containerID}";
    let process = lab::admin(&format!("kubectl get pod {old_pod} -o '{id}' | grep -oE '[1-9][0-9]*'")).await;
    sleep(Duration::from_secs(3)).await;
    lab::admin(&format!("kill -s STOP {process}")).await;
    change(RESETS).await;
    let switches = daemon.log().matches("serving again").count();
    lab::admin("kubectl rollout restart deployment/argocd-server").await;
    until(|| daemon.log().matches("serving again").count() > switches).await;
    let rollout = cost(all_have(RESETS + 1)).await;
    lab::admin(&format!("kill -s CONT {} || true; kubectl rollout status deployment/argocd-server", process.trim()))
        .await;
    Figures { opening, reset: resets[RESETS / 2], rollout, ..Figures::default() }
}

async fn cost<T>(work: impl Future<Output = T>) -> Cost {
    let (before, time) = tokio::join!(lab::bytes_received(), milliseconds(work));
    Cost { seconds: time / 1e3, megabytes: (lab::bytes_received().await - before) as f64 / 1e6 }
}

async fn until(holds: impl Fn() -> bool) {
    let began = Instant::now();
    while !holds() {
        assert!(began.elapsed() < DEADLINE, "the watchers did not get there");
        sleep(Duration::from_millis(5)).await;
    }
}

/// Over gRPC unless there is a path. It only counts words, so that decoding takes no time from what is measured.
async fn watch(address: &str, path: Option<&str>, heard: &Heard) {
    let mut connection = Connection::open(address, path.is_none()).await.unwrap();
    let mut events = connection.watch(path.unwrap_or_default(), &lab::token()).await;
    let (mut window, mut searched) = (Vec::new(), 0);
    loop {
        let frame = http_body_util::BodyExt::frame(&mut events).await.expect("a watch ended").unwrap();
        window.extend_from_slice(frame.data_ref().unwrap_or_else(|| panic!("a watch ended: {frame:?}")));
        for (word, count) in [("ADDED", &heard.added), (MARK, &heard.marked)] {
            let found = memchr::memmem::find_iter(&window, word).filter(|at| at + word.len() > searched).count();
            count.update(|count| count + found);
        }
        window.drain(..window.len().saturating_sub(MARK.len()));
        searched = window.len();
    }
}

/// In milliseconds, on a new connection each time as the kubelet does. It has a thread of its own.
fn slowest_health_check(address: &str, is_over: &AtomicBool) -> f64 {
    let mut slowest = Duration::ZERO;
    while !is_over.load(Relaxed) {
        let (began, mut answer) = (Instant::now(), String::new());
        let mut stream = std::net::TcpStream::connect(address).unwrap();
        stream.write_all(b"GET /healthz HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n").unwrap();
        stream.read_to_string(&mut answer).unwrap();
        assert!(answer.starts_with("HTTP/1.1 200"), "{answer}");
        slowest = slowest.max(began.elapsed());
        std::thread::sleep(Duration::from_millis(20));
    }
    slowest.as_secs_f64() * 1e3
}
