//! Makes one read for all the streams that need it at the same time, with the same credentials.
//!
//! A stream can join a read only before that has begun, and it begins only when every member's upstream stream has
//! been sent. So no answer is older than the question, and nothing is kept once it has been handed out.

use std::{
    collections::HashMap,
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

use super::{CatchUp, Finding, SweepForm, read::CatchUpReader};
use crate::{
    argo::Encoding,
    backend::{Connection, Dispatched},
    base::{Fault, lock},
    calls::{
        Call,
        client::{ArgoClient, ReadError},
        pacer::Pacer,
    },
};

/// A read begins when no stream has joined it for this long, or at the limit.
const GATHER: Duration = Duration::from_millis(20);
const GATHER_LIMIT: Duration = Duration::from_secs(1);
/// Findings that one member may be behind. Members wait only for the disk, never for their clients.
const BACKLOG_LIMIT: usize = 16;

/// It ends without an error only if the read was complete.
pub type Findings = BoxStream<'static, Result<Finding, ReadError>>;

/// `Ok(None)` says that the read is complete.
type Progress = Result<Option<Finding>, ReadError>;

#[derive(Clone, PartialEq, Eq, Hash)]
struct ReadKey {
    /// Its address. Another replica's cache may be at another version.
    connection: usize,
    credentials: Vec<(HeaderName, HeaderValue)>,
    /// `None` where the read is the same in whichever protocol its members speak.
    encoding: Option<Encoding>,
    read: CatchUp,
}

#[derive(Clone)]
struct Member {
    findings: mpsc::Sender<Progress>,
    stream: Dispatched,
}

pub struct Members(Vec<Member>);

impl Members {
    pub async fn tell(&self, finding: Finding) {
        self.send(Ok(Some(finding))).await;
    }

    async fn send(&self, item: Progress) {
        for member in &self.0 {
            let _ = member.findings.send(item.clone()).await;
        }
    }

    async fn have_opened(&self) {
        for member in &self.0 {
            member.stream.0.run_until_cancelled(member.findings.closed()).await;
        }
    }

    async fn have_left(&self) {
        join_all(self.0.iter().map(|member| member.findings.closed())).await;
    }
}

pub struct SharedReads {
    client: ArgoClient,
    pacer: Arc<Pacer>,
    gathering: Mutex<HashMap<ReadKey, Vec<Member>>>,
}

impl SharedReads {
    pub fn new(client: ArgoClient, pacer: Arc<Pacer>) -> Arc<Self> {
        Arc::new(Self { client, pacer, gathering: Mutex::default() })
    }

    /// `stream` is the caller's upstream stream on `connection`. The read stops when its last member is dropped.
    pub fn join(
        self: &Arc<Self>,
        caller: &Call,
        connection: &Arc<dyn Connection>,
        stream: &Dispatched,
        read: CatchUp,
    ) -> Findings {
        let reader = CatchUpReader::new(self.client.clone(), connection.clone(), caller);
        let is_alike = matches!(read, CatchUp::Names(_) | CatchUp::Sweep(_, SweepForm::Versions | SweepForm::Protobuf));
        let key = ReadKey {
            connection: Arc::as_ptr(connection).cast::<()>().addr(),
            credentials: reader.caller.headers.iter().map(|(name, value)| (name.clone(), value.clone())).collect(),
            encoding: (!(is_alike && reader.speaks_any_protocol)).then(|| caller.protocol.encoding()),
            read,
        };
        let (findings, receiver) = mpsc::channel(BACKLOG_LIMIT);
        let begin = || {
            tokio::spawn(self.clone().run(key.clone(), reader).in_current_span());
            Vec::new()
        };
        lock(&self.gathering)
            .entry(key.clone())
            .or_insert_with(begin)
            .push(Member { findings, stream: stream.clone() });
        let next = |mut receiver: mpsc::Receiver<Progress>| async move {
            let died = || Err(ReadError::Undelivered(Fault::task_died("catching up")));
            Ok(receiver.recv().await.unwrap_or_else(died)?.map(|finding| (finding, receiver)))
        };
        stream::try_unfold(receiver, next).boxed()
    }

    async fn run(self: Arc<Self>, key: ReadKey, reader: CatchUpReader) {
        let (began, mut count) = (Instant::now(), 0);
        loop {
            let so_far = Members(lock(&self.gathering).get(&key).cloned().unwrap_or_default());
            if so_far.0.len() == count || began.elapsed() >= GATHER_LIMIT {
                break;
            }
            count = so_far.0.len();
            tokio::join!(biased; so_far.have_opened(), sleep(GATHER));
        }
        let _permit = self.pacer.catch_up(matches!(key.read, CatchUp::Get(_))).await;
        let members = Members(lock(&self.gathering).remove(&key).unwrap_or_default());
        members.have_opened().await;
        tokio::select! {
            biased;
            () = members.have_left() => {}
            outcome = Box::pin(reader.run(key.read, &members)) => members.send(outcome.map(|()| None)).await,
        }
    }
}
