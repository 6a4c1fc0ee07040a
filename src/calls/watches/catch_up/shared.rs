//! Makes one read for all the streams that need it at the same time, with the same credentials.
//!
//! A stream can join a read only before that has begun, and it begins only when every subscriber's upstream stream has
//! been sent. So no answer is older than the question, and nothing is kept once it has been handed out.

use std::{
    collections::{HashMap, hash_map::Entry},
    sync::{Arc, Mutex},
    time::Duration,
};

use futures_util::{
    StreamExt,
    future::join_all,
    stream::{self, BoxStream},
};
use http::{HeaderName, HeaderValue};
use tokio::{
    sync::mpsc,
    time::{Instant, sleep},
};
use tracing::Instrument;

use super::{CatchUp, ReadResult, SweepForm, read::CatchUpReader};
use crate::{
    argo::Encoding,
    backend::{Connection, Dispatched},
    base::{Fault, limits, lock},
    calls::{ArgoClient, Call, Pacer, ReadFailure},
};

/// A read begins when no stream has joined it for this long, or at the limit.
const GATHER: Duration = Duration::from_millis(20);
const GATHER_LIMIT: Duration = limits::POLL;
/// Results that one subscriber may be behind. Subscribers wait only for the disk, never for their clients.
const BACKLOG_LIMIT: usize = 16;

/// The stream ends without an error only if the read was complete.
pub type ReadResults = BoxStream<'static, Result<ReadResult, ReadFailure>>;

/// `Ok(None)` says that the read is complete.
pub type ReadProgress = Result<Option<ReadResult>, ReadFailure>;

#[derive(Clone, PartialEq, Eq, Hash)]
struct ReadKey {
    /// The connection's address. Another replica's cache may be at another version.
    connection: usize,
    credentials: Vec<(HeaderName, HeaderValue)>,
    /// `None` where the read is the same in whichever protocol its subscribers speak.
    encoding: Option<Encoding>,
    read: CatchUp,
}

#[derive(Clone)]
struct Subscriber {
    results: mpsc::Sender<ReadProgress>,
    stream: Dispatched,
}

pub struct Subscribers(Vec<Subscriber>);

impl Subscribers {
    pub async fn tell(&self, result: ReadResult) {
        self.send(Ok(Some(result))).await;
    }

    async fn send(&self, item: ReadProgress) {
        for subscriber in &self.0 {
            let _ = subscriber.results.send(item.clone()).await;
        }
    }

    async fn have_opened(&self) {
        for subscriber in &self.0 {
            subscriber.stream.0.run_until_cancelled(subscriber.results.closed()).await;
        }
    }

    async fn have_left(&self) {
        join_all(self.0.iter().map(|subscriber| subscriber.results.closed())).await;
    }
}

pub struct SharedReads {
    client: ArgoClient,
    pacer: Arc<Pacer>,
    gathering: Mutex<HashMap<ReadKey, Vec<Subscriber>>>,
}

impl SharedReads {
    pub fn new(client: ArgoClient, pacer: Arc<Pacer>) -> Arc<Self> {
        Arc::new(Self { client, pacer, gathering: Mutex::default() })
    }

    /// `stream` is the caller's upstream stream on `connection`. The read stops when its last subscriber is dropped.
    pub fn join(
        self: &Arc<Self>,
        caller: &Call,
        connection: &Arc<dyn Connection>,
        stream: &Dispatched,
        read: CatchUp,
    ) -> ReadResults {
        let reader = CatchUpReader::new(self.client.clone(), connection.clone(), caller);
        let is_alike = matches!(read, CatchUp::Names(_) | CatchUp::Sweep(_, SweepForm::Versions | SweepForm::Protobuf));
        let key = ReadKey {
            connection: Arc::as_ptr(connection).cast::<()>().addr(),
            credentials: reader.caller.headers.iter().map(|(name, value)| (name.clone(), value.clone())).collect(),
            encoding: (!(is_alike && reader.speaks_any_protocol)).then(|| caller.protocol.encoding()),
            read,
        };
        let (results, receiver) = mpsc::channel(BACKLOG_LIMIT);
        let subscriber = Subscriber { results, stream: stream.clone() };
        match lock(&self.gathering).entry(key.clone()) {
            Entry::Occupied(others) => others.into_mut().push(subscriber),
            Entry::Vacant(first) => {
                first.insert(vec![subscriber]);
                tokio::spawn(self.clone().run(key, reader).in_current_span());
            }
        }
        let next = |mut receiver: mpsc::Receiver<ReadProgress>| async move {
            let died = || Err(ReadFailure::Undelivered(Fault::task_died("catching up")));
            Ok(receiver.recv().await.unwrap_or_else(died)?.map(|result| (result, receiver)))
        };
        stream::try_unfold(receiver, next).boxed()
    }

    async fn run(self: Arc<Self>, key: ReadKey, reader: CatchUpReader) {
        let began = Instant::now();
        let mut count = 0;
        loop {
            let so_far = Subscribers(lock(&self.gathering).get(&key).cloned().unwrap_or_default());
            if so_far.0.len() == count || began.elapsed() >= GATHER_LIMIT {
                break;
            }
            count = so_far.0.len();
            tokio::join!(biased; so_far.have_opened(), sleep(GATHER));
        }
        let _permit = self.pacer.catch_up(matches!(key.read, CatchUp::Get(_))).await;
        let subscribers = Subscribers(lock(&self.gathering).remove(&key).unwrap_or_default());
        subscribers.have_opened().await;
        tokio::select! {
            biased;
            () = subscribers.have_left() => {}
            outcome = Box::pin(reader.run(key.read, &subscribers)) => subscribers.send(outcome.map(|()| None)).await,
        }
    }
}
