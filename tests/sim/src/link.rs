//! The network between argotether and an API server, real or simulated.

use std::{
    net::SocketAddr,
    sync::{Arc, Mutex},
    time::Duration,
};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream, tcp},
    sync::{mpsc, watch},
    time::{Instant, sleep_until},
};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

#[derive(Clone, Default)]
pub struct Conditions {
    pub round_trip: Duration,
    /// Shared by all connections on the way back, with one queue before it.
    pub bytes_per_second: Option<u32>,
    /// How long that queue may be. Senders wait while it is full, as TCP makes them.
    pub queue_limit: Option<Duration>,
    /// A connection on which nothing passes for this long is silently lost.
    pub idle_limit: Option<Duration>,
    pub refuses: bool,
    /// New connections are accepted and silently lost.
    pub is_down: bool,
    pub server: Option<SocketAddr>,
}

#[derive(Default)]
struct State {
    conditions: Conditions,
    opened: u64,
    delivered: usize,
    frozen_up_to: u64,
    cut: CancellationToken,
    busy_until: Option<Instant>,
    replies_held_from: watch::Sender<Option<Instant>>,
}

pub struct Link {
    pub address: SocketAddr,
    state: Arc<Mutex<State>>,
    _accepting: AbortOnDropHandle<()>,
}

impl Link {
    pub async fn to(server: SocketAddr) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let state = Arc::new(Mutex::new(State::default()));
        state.lock().unwrap().conditions.server = Some(server);
        let (address, shared) = (listener.local_addr().unwrap(), state.clone());
        let accepting = tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(carry(client, shared.clone()));
            }
        });
        Self { address, state, _accepting: AbortOnDropHandle::new(accepting) }
    }

    pub fn set(&self, change: impl FnOnce(&mut Conditions)) {
        change(&mut self.state.lock().unwrap().conditions);
    }

    /// Resets every open connection.
    pub fn cut(&self) {
        std::mem::take(&mut self.state.lock().unwrap().cut).cancel();
    }

    /// Open connections go silent and new ones work, as when a laptop wakes.
    pub fn freeze(&self) {
        let mut state = self.state.lock().unwrap();
        state.frozen_up_to = state.opened;
    }

    /// Keeps back what the server has sent since that moment, until a later moment or `None` is named.
    pub fn hold_replies_from(&self, moment: Option<Instant>) {
        self.state.lock().unwrap().replies_held_from.send_replace(moment);
    }

    pub fn bytes_delivered(&self) -> usize {
        self.state.lock().unwrap().delivered
    }

    pub fn connections_opened(&self) -> u64 {
        self.state.lock().unwrap().opened
    }
}

async fn carry(mut client: TcpStream, state: Arc<Mutex<State>>) -> std::io::Result<()> {
    let (number, conditions, cut) = {
        let mut state = state.lock().unwrap();
        state.opened += 1;
        if state.conditions.is_down {
            state.frozen_up_to = state.opened;
        }
        (state.opened, state.conditions.clone(), state.cut.clone())
    };
    client.set_nodelay(true)?;
    client.set_zero_linger()?;
    if conditions.refuses {
        return Ok(());
    }
    sleep_until(Instant::now() + conditions.round_trip).await;
    let mut server = TcpStream::connect(conditions.server.unwrap()).await?;
    server.set_nodelay(true)?;
    let connection = Connection { state, number, last_traffic: Mutex::new(Instant::now()) };
    let ((from_client, to_client), (from_server, to_server)) = (client.split(), server.split());
    let replies = async {
        connection.pump(from_server, to_client, true).await;
        // The client's side ends it: at once on an orderly close, and never if the close was lost.
        std::future::pending::<()>().await;
    };
    tokio::select! {
        biased;
        () = cut.cancelled() => {}
        () = connection.pump(from_client, to_server, false) => {}
        () = replies => {}
    }
    Ok(())
}

struct Connection {
    state: Arc<Mutex<State>>,
    number: u64,
    last_traffic: Mutex<Instant>,
}

impl Connection {
    async fn pump(&self, mut from: tcp::ReadHalf<'_>, mut to: tcp::WriteHalf<'_>, is_reply: bool) {
        let (packets, mut in_flight) = mpsc::channel(128);
        let read = async move {
            let mut buffer = vec![0; 32 << 10];
            while let Ok(length @ 1..) = from.read(&mut buffer).await {
                let due = self.arrival(length, is_reply);
                let _ = packets.send((Instant::now(), due, buffer[..length].to_vec())).await;
                let Conditions { queue_limit, round_trip, .. } = self.state.lock().unwrap().conditions;
                if let Some(limit) = queue_limit {
                    sleep_until(due - round_trip / 2 - limit).await;
                }
            }
        };
        let write = async {
            let mut held_from = self.state.lock().unwrap().replies_held_from.subscribe();
            while let Some((sent, due, bytes)) = in_flight.recv().await {
                if due > Instant::now() {
                    sleep_until(due).await;
                }
                if is_reply {
                    let _ = held_from.wait_for(|moment| moment.is_none_or(|moment| sent < moment)).await;
                }
                if self.passes() {
                    let _ = to.write_all(&bytes).await;
                    self.state.lock().unwrap().delivered += bytes.len();
                }
            }
            if self.passes() {
                let _ = to.shutdown().await;
            }
        };
        tokio::join!(read, write);
    }

    fn arrival(&self, length: usize, is_reply: bool) -> Instant {
        let state = &mut *self.state.lock().unwrap();
        let mut sent = Instant::now();
        if let Some(rate) = state.conditions.bytes_per_second.filter(|_| is_reply) {
            let duration = Duration::from_secs(length as u64) / rate;
            sent = *state.busy_until.insert(state.busy_until.map_or(sent, |busy| busy.max(sent)) + duration);
        }
        sent + state.conditions.round_trip / 2
    }

    fn passes(&self) -> bool {
        let (state, mut last) = (self.state.lock().unwrap(), self.last_traffic.lock().unwrap());
        if state.conditions.idle_limit.is_some_and(|limit| last.elapsed() > limit) {
            return false;
        }
        *last = Instant::now();
        self.number > state.frozen_up_to
    }
}
