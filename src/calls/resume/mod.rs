//! Keeps a client's stream going across any number of upstream ones.

mod logs;
pub mod objects;
mod pacer;
mod sink;
mod tree;
mod upstream;

use std::{sync::Arc, time::Duration};

use futures_util::future::{BoxFuture, OptionFuture};
use http::{Response, header::ACCEPT_ENCODING};
use tokio::{
    sync::SemaphorePermit,
    time::{Instant, sleep_until},
};
use tracing::{Instrument, debug};

pub use self::pacer::Pacer;
use self::{
    sink::{Ending, Sink},
    upstream::{Event, Upstream},
};
use super::{Call, Calls, Patience, call::Question};
use crate::{
    argo::{
        Code, Doc, Status,
        framing::{Content, Framing, Splitter},
        methods::Stream,
    },
    base::{Body, clock},
    pool::{Link, PROBE_AFTER},
};

/// A snapshot has no end marker, so a stream that has been quiet this long is taken to have sent its own.
const QUIET: Duration = Duration::from_millis(250);
/// A busy server is given this much longer to begin one, before it is given a List to answer as well.
const SLOW_SNAPSHOT: Duration = Duration::from_secs(1);
const CATCH_UP_AT_LATEST: Duration = Duration::from_secs(5);
/// Failures in a row on a healthy link, after which the failure is the answer.
const FAILURE_LIMIT: u32 = 6;

/// What one kind of stream has to remember to carry on where it left off.
pub trait Memory: Send + Sync {
    /// The JSON paths that it reads, in case the client's `fields` would leave them out.
    fn needed_fields(&self) -> Vec<String>;

    /// Notes that the stream broke, and adjusts the request that will continue it.
    fn reopen(&mut self, request: &mut Call);

    /// What to send in place of a message. `None` lets it pass as it is.
    fn filter(&mut self, message: &Doc, home_namespace: &str) -> Option<Vec<Doc>>;

    /// Whether the server is still at work on the snapshot that the present stream begins with.
    fn awaits_snapshot(&self) -> bool {
        false
    }

    /// A read that is still needed to know the true state.
    fn question(&mut self) -> Option<Question> {
        None
    }

    /// The messages that its answer calls for.
    fn absorb(&mut self, _answer: &Doc, _home_namespace: &str) -> Vec<Doc> {
        Vec::new()
    }

    /// Whether an orderly end is the real one. Watches never end by themselves.
    fn may_end(&self) -> bool {
        false
    }

    /// Whether the last message has passed.
    fn is_finished(&self) -> bool {
        false
    }
}

/// `None` for a request that we cannot read, or a reply that will not be made of messages.
pub fn memory_for(call: &Call, stream: Stream) -> Option<Box<dyn Memory>> {
    let argument = call.argument()?;
    Some(match stream {
        Stream::Applications => Box::new(objects::Objects::applications(&argument)),
        Stream::ApplicationSets => Box::new(objects::Objects::application_sets(&argument)),
        Stream::ResourceTree => Box::new(tree::Tree::new(&argument)),
        Stream::Logs if call.parameter("download").is_some_and(|value| value == "true") => return None,
        Stream::Logs => Box::new(logs::Logs::new(&argument)),
    })
}

/// Like argocd-server, returns only once there is a first message or an error.
pub async fn serve(calls: Arc<Calls>, mut call: Call, memory: Box<dyn Memory>) -> Response<Body> {
    let protocol = call.protocol;
    call.headers.remove(ACCEPT_ENCODING);
    let (sink, response) = Sink::new(&mut call, &memory.needed_fields());
    let mut relay = Relay { calls, call, memory, is_resumed: false, has_heard: false };
    let run = async move {
        let draining = relay.calls.draining.clone();
        let ending = tokio::select! {
            ending = relay.run(&sink) => ending,
            () = draining.cancelled() => Ending::ours(Status::ours(Code::Unavailable, "it is shutting down; start it again")),
            () = sink.abandoned() => return,
        };
        drop(relay);
        sink.end(ending).await;
    };
    tokio::spawn(run.in_current_span());
    response.await.unwrap_or_else(|_| {
        Status::ours(Code::Unavailable, "the stream was lost; start it again").to_response(protocol)
    })
}

struct Relay {
    calls: Arc<Calls>,
    call: Call,
    memory: Box<dyn Memory>,
    is_resumed: bool,
    /// The current upstream stream has delivered a message.
    has_heard: bool,
}

enum Outcome {
    /// The upstream stream is gone, and another may continue it.
    Broken(Ending),
    Over(Ending),
}

impl Relay {
    async fn run(&mut self, sink: &Sink) -> Ending {
        let (calls, mut patience, mut failures) = (self.calls.clone(), Patience::default(), 0);
        loop {
            let link = match self.calls.link(&mut patience, self.call.deadline).await {
                Ok(link) => link,
                Err(fault) => return Ending::ours(super::undelivered(&self.call, &fault)),
            };
            let mut request = self.call.clone();
            if self.is_resumed {
                self.memory.reopen(&mut request);
            }
            let turn = tokio::select! {
                biased;
                turn = calls.pacer.open(self.memory.awaits_snapshot(), self.is_resumed) => turn,
                _ = link.retired() => {
                    patience = Patience::default();
                    continue;
                }
            };
            let opened = Instant::now();
            let ending = match Box::pin(self.leg(&link, &request, sink, turn)).await {
                Outcome::Over(ending) => return ending,
                Outcome::Broken(_) if self.memory.is_finished() => return Ending::ours(Status::OK),
                Outcome::Broken(ending) => ending,
            };
            debug!("resuming {}: {}", self.call.uri.path(), ending.status.message);
            self.is_resumed = true;
            self.calls.status_store.update(|status| status.streams_resumed += 1);
            if link.is_retired() || opened.elapsed() > CATCH_UP_AT_LATEST * 2 {
                (patience, failures) = (Patience::default(), 0);
                continue;
            }
            failures += 1;
            if failures >= FAILURE_LIMIT {
                return ending;
            }
            link.request_probe();
            let _ = tokio::time::timeout(clock::backoff(failures + 1, Duration::from_secs(2)), link.retired()).await;
        }
    }

    /// Relays one upstream stream. It is left the moment that its link is: argocd-server does not listen again
    /// while any stream is open.
    async fn leg(
        &mut self,
        link: &Link,
        request: &Call,
        sink: &Sink,
        mut turn: Option<SemaphorePermit<'_>>,
    ) -> Outcome {
        let calls = self.calls.clone();
        let mut upstream = Upstream::open(&calls, link, request);
        let mut splitter = Splitter::new(Framing::of(request.protocol, &request.headers));
        let opened = Instant::now();
        let quiet = QUIET + link.round_trip().unwrap_or_default() * 2;
        let first_pause = if self.memory.awaits_snapshot() { quiet + SLOW_SNAPSHOT } else { quiet };
        let mut answer: Option<BoxFuture<'_, Result<Doc, Status>>> = None;
        let (mut ask_at, mut asked, mut is_doubted) = (Some(opened + first_pause), 0, false);
        // Set from the first message until the read that follows the snapshot.
        let mut snapshot_until = None;
        self.has_heard = false;
        loop {
            turn.take_if(|_| !self.memory.awaits_snapshot());
            tokio::select! {
                biased;
                fault = link.retired() => return Outcome::Broken(Ending::ours(Status::undelivered(&fault))),
                Some(answered) = OptionFuture::from(answer.as_mut()) => {
                    (answer, turn) = (None, None);
                    match answered {
                        Ok(doc) => match sink.send_own(&self.memory.absorb(&doc, &calls.home_namespace())) {
                            Ok(()) => debug!("caught up with {}", request.uri.path()),
                            Err(ending) => return Outcome::Over(ending),
                        },
                        // Before any fault the read is only a precaution, and no reason to end a sound stream.
                        Err(status) if self.is_resumed && asked >= FAILURE_LIMIT => return Outcome::Over(Ending::ours(cannot_catch_up(&status))),
                        Err(_) => {}
                    }
                    let again = Instant::now() + clock::backoff(asked + 4, CATCH_UP_AT_LATEST);
                    ask_at = ask_at.or((asked < FAILURE_LIMIT * 3).then_some(again));
                }
                () = sleep_until(ask_at.unwrap_or(opened)), if ask_at.is_some() && answer.is_none() => {
                    (ask_at, snapshot_until) = (None, None);
                    if let Some(question) = self.memory.question() {
                        asked += 1;
                        let calls = &calls;
                        answer = Some(Box::pin(async move {
                            let _turn = calls.pacer.catch_up().await;
                            calls.ask(request, &question).await
                        }));
                    }
                }
                () = sleep_until(opened + pacer::TURN_LIMIT), if turn.is_some() => turn = None,
                () = sleep_until(opened + PROBE_AFTER), if !self.has_heard && !is_doubted => {
                    is_doubted = true;
                    link.request_probe();
                }
                event = upstream.next() => {
                    let had_heard = self.has_heard;
                    if let Some(outcome) = self.relay(event, &mut splitter, sink) {
                        return outcome;
                    }
                    if self.has_heard && !had_heard {
                        snapshot_until = Some(Instant::now() + CATCH_UP_AT_LATEST);
                    }
                    ask_at = snapshot_until.map(|latest| latest.min(Instant::now() + quiet)).or(ask_at);
                }
            }
        }
    }

    fn relay(&mut self, event: Event, splitter: &mut Splitter, sink: &Sink) -> Option<Outcome> {
        let bytes = match event {
            Event::Head(head) => {
                sink.offer_head(head);
                return None;
            }
            Event::Data(bytes) => bytes,
            Event::End(ending) => return Some(self.judge(ending)),
            Event::Lost(status) => return Some(Outcome::Broken(Ending::ours(status))),
        };
        splitter.push(&bytes);
        let home = self.calls.home_namespace();
        loop {
            let piece = match splitter.next() {
                Ok(piece) => piece?,
                Err(error) => return Some(Outcome::Over(Ending::ours(Status::ours(Code::Internal, error)))),
            };
            let sent = match piece.content {
                Content::End(status) => {
                    return Some(self.judge(Ending { last_piece: Some(piece.raw), ..Ending::ours(status) }));
                }
                Content::Other => sink.send_raw(piece.raw),
                Content::Message(message) => {
                    self.has_heard = true;
                    match self.memory.filter(&message, &home) {
                        None => sink.send(&message, Some(piece.raw)),
                        Some(instead) => sink.send_own(&instead),
                    }
                }
            };
            if let Err(ending) = sent {
                return Some(Outcome::Over(ending));
            }
        }
    }

    /// Tells the server's verdict on the call from the noise of a server that is leaving or has only just arrived.
    fn judge(&self, ending: Ending) -> Outcome {
        let is_final = match ending.status.code {
            Code::Ok => self.memory.may_end(),
            Code::Unavailable | Code::Cancelled => false,
            Code::Unauthenticated | Code::DeadlineExceeded => true,
            _ => !self.is_resumed || self.has_heard,
        };
        if is_final { Outcome::Over(ending) } else { Outcome::Broken(ending) }
    }
}

fn cannot_catch_up(status: &Status) -> Status {
    let code = if status.code == Code::Unauthenticated { status.code } else { Code::Unavailable };
    Status::ours(
        code,
        format!("cannot learn what this stream missed during a fault ({}); start it again", status.message),
    )
}
