//! Does what the phase of a resumed stream calls for, and tells the state machine what came of it.

use std::sync::{Arc, Mutex};

use bytes::Bytes;
use futures_util::future::{BoxFuture, OptionFuture};
use tokio::{
    sync::OwnedSemaphorePermit,
    time::{Instant, timeout},
};
use tracing::debug;

use super::{
    Absence, Watches,
    encoder::{Encoded, StreamEncoder},
    phase::{StreamInput, StreamMachine, StreamPhase},
    sink::Sink,
};
use crate::{
    argo::{Code, Doc, Status, framing::Splitter},
    backend::PROBE_AFTER,
    base::{self, clock, lock},
    calls::{
        Call,
        client::{ArgoClient, HoldDeadline, ReadError, ServerStream, StreamEnd, StreamEvent},
        pacer,
    },
};

pub struct StreamRelay {
    watches: Watches,
    call: Call,
    /// Shared only so that a large message can be read on another thread.
    encoder: Arc<Mutex<StreamEncoder>>,
    machine: StreamMachine,
    /// What the client is told if we give up now.
    last_failure: Status,
}

/// One upstream stream, and all that ends with it.
struct UpstreamLeg {
    stream: ServerStream,
    splitter: Splitter,
    read: Option<BoxFuture<'static, Result<Doc, ReadError>>>,
    /// The pacer's permit, and when it has to be given back.
    permit: Option<(OwnedSemaphorePermit, Instant)>,
    probe_at: Option<Instant>,
}

impl StreamRelay {
    pub fn new(watches: Watches, call: Call, encoder: StreamEncoder) -> Self {
        let (encoder, machine) = (Arc::new(Mutex::new(encoder)), StreamMachine::new());
        Self { watches, call, encoder, machine, last_failure: Status::OK }
    }

    pub async fn run(&mut self, sink: &Sink) -> StreamEnd {
        loop {
            if let Err(end) = Box::pin(self.relay_one_upstream(sink)).await {
                return end;
            }
        }
    }

    fn on(&mut self, input: StreamInput) {
        self.machine.on(input, Instant::now());
    }

    /// From `Connecting` until it is `Connecting` again.
    async fn relay_one_upstream(&mut self, sink: &Sink) -> Result<(), StreamEnd> {
        let mut leg = self.connect().await?;
        loop {
            match self.machine.phase {
                StreamPhase::Connecting => return Ok(()),
                StreamPhase::GivenUp => return Err(self.last_failure.clone().into()),
                StreamPhase::BackingOff(pause) => {
                    let connection = leg.stream.connection.clone();
                    drop(leg);
                    connection.request_probe();
                    let _ = timeout(pause, connection.lifecycle().retired()).await;
                    self.on(StreamInput::PauseOver);
                    return Ok(());
                }
                _ => self.step(&mut leg, sink).await?,
            }
        }
    }

    async fn connect(&mut self) -> Result<UpstreamLeg, StreamEnd> {
        let (mut request, is_resumed) = (self.call.clone(), self.machine.is_resumed);
        loop {
            let connection = self.watches.client.connect(&mut HoldDeadline::of(&self.call)).await;
            let connection = connection.map_err(|fault| self.call.undelivered(&fault))?;
            let awaits_snapshot = {
                let state = &mut lock(&self.encoder).state;
                if is_resumed {
                    request.clone_from(&self.call);
                    state.reopen(&mut request);
                }
                state.awaits_snapshot()
            };
            let permit = tokio::select! {
                biased;
                permit = self.watches.pacer.open(awaits_snapshot, is_resumed) => permit,
                _ = connection.lifecycle().retired() => continue,
            };
            let now = Instant::now();
            self.on(StreamInput::Opened { round_trip: connection.round_trip(), awaits_snapshot });
            return Ok(UpstreamLeg {
                stream: self.watches.client.open(connection, Arc::new(request)),
                splitter: Splitter::new(self.call.framing()),
                read: None,
                permit: permit.map(|permit| (permit, now + pacer::PERMIT_LIMIT)),
                probe_at: Some(now + PROBE_AFTER),
            });
        }
    }

    /// Handles the next thing that happens while there is an upstream stream.
    async fn step(&mut self, leg: &mut UpstreamLeg, sink: &Sink) -> Result<(), StreamEnd> {
        leg.permit.take_if(|_| !lock(&self.encoder).state.awaits_snapshot());
        tokio::select! {
            biased;
            Some(answer) = OptionFuture::from(leg.read.as_mut()) => {
                (leg.read, leg.permit) = (None, None);
                self.catch_up(answer, sink).await?;
            }
            () = clock::until(self.machine.read_at()) => leg.read = self.start_read(),
            () = clock::until(leg.permit.as_ref().map(|(_, until)| *until)) => leg.permit = None,
            () = clock::until(leg.probe_at.filter(|_| self.machine.is_silent())) => {
                leg.probe_at = None;
                leg.stream.connection.request_probe();
            }
            event = leg.stream.next() => self.on_event(event, leg, sink).await?,
        }
        Ok(())
    }

    async fn on_event(&mut self, event: StreamEvent, leg: &mut UpstreamLeg, sink: &Sink) -> Result<(), StreamEnd> {
        let failure = match event {
            StreamEvent::Head(head) => {
                sink.offer_head(head);
                return Ok(());
            }
            StreamEvent::Data(bytes) => match self.pass_on(&bytes, &mut leg.splitter, sink).await? {
                Some(end) => self.unless_final(end)?,
                None => return Ok(()),
            },
            StreamEvent::End(end) => self.unless_final(end)?,
            StreamEvent::Lost(fault) => Status::undelivered(&fault),
        };
        if lock(&self.encoder).state.is_finished() {
            return Err(Status::OK.into());
        }
        debug!("resuming {}: {}", self.call.describe(), failure.message);
        self.watches.status_store.update(|status| status.streams_resumed += 1);
        self.last_failure = failure;
        self.on(StreamInput::Broken { is_connection_lost: !leg.stream.connection.lifecycle().is_ready() });
        Ok(())
    }

    fn start_read(&mut self) -> Option<BoxFuture<'static, Result<Doc, ReadError>>> {
        let request = lock(&self.encoder).state.needed_read();
        self.last_failure = cannot_catch_up(Code::Unavailable, "argocd-server's list stays behind");
        self.on(StreamInput::ReadDue { is_needed: request.is_some() });
        let request = request.filter(|_| matches!(self.machine.phase, StreamPhase::CatchingUp(_)))?;
        let (Watches { client, pacer, .. }, call, encoder) =
            (self.watches.clone(), self.call.clone(), self.encoder.clone());
        Some(Box::pin(async move {
            let _permit = pacer.catch_up().await;
            let answer = client.read(&call, &request).await?;
            let (copy, home) = (answer.clone(), client.home_namespace());
            if let Some(absence) =
                base::offload(copy.bytes.len(), move || lock(&encoder).state.absence_in(&copy, &home)).await
            {
                confirm(&client, &call, absence).await?;
            }
            Ok(answer)
        }))
    }

    async fn catch_up(&mut self, answer: Result<Doc, ReadError>, sink: &Sink) -> Result<(), StreamEnd> {
        self.on(StreamInput::ReadAnswered { is_ok: answer.is_ok() });
        match answer {
            Ok(answer) => {
                let (encoder, home) = (self.encoder.clone(), self.watches.client.home_namespace());
                sink.send(base::offload(answer.bytes.len(), move || lock(&encoder).catch_up(&answer, &home)).await)
                    .await?;
                debug!("caught up with {}", self.call.describe());
            }
            Err(ReadError::Refused(status)) if status.code == Code::Unauthenticated && self.machine.is_resumed => {
                return Err(cannot_catch_up(status.code, &status.message).into());
            }
            Err(ReadError::Refused(status)) => self.last_failure = cannot_catch_up(Code::Unavailable, &status.message),
            Err(ReadError::Undelivered(fault)) => self.last_failure = cannot_catch_up(Code::Unavailable, &fault.cause),
        }
        Ok(())
    }

    /// Returns the end of the upstream stream, if that is among these bytes.
    async fn pass_on(
        &mut self,
        bytes: &Bytes,
        splitter: &mut Splitter,
        sink: &Sink,
    ) -> Result<Option<StreamEnd>, StreamEnd> {
        splitter.push(bytes);
        while let Some(raw) = splitter.next_raw().map_err(|error| Status::ours(Code::Internal, error))? {
            let encoder = self.encoder.clone();
            match base::offload(raw.len(), move || lock(&encoder).encode(raw)).await {
                Encoded::End(end) => return Ok(Some(end)),
                Encoded::Other(raw) => sink.send(vec![raw]).await?,
                Encoded::Message(pieces) => {
                    self.on(StreamInput::Message);
                    sink.send(pieces).await?;
                }
            }
        }
        Ok(None)
    }

    /// Tells the server's verdict on the call, which ends the client's stream too, from the noise of a server that
    /// is leaving or has only just arrived. For that it returns the error that the client gets if we give up.
    fn unless_final(&self, end: StreamEnd) -> Result<Status, StreamEnd> {
        match end.status.code {
            Code::Ok if lock(&self.encoder).state.may_end() => Err(end),
            Code::Ok => {
                Ok(Status::ours(Code::Unavailable, "argocd-server keeps ending this stream early; read its log"))
            }
            Code::Unavailable | Code::Cancelled => Ok(end.status),
            Code::Unauthenticated | Code::DeadlineExceeded => Err(end),
            _ if self.machine.is_resumed && self.machine.is_silent() => Ok(end.status),
            _ => Err(end),
        }
    }
}

async fn confirm(client: &ArgoClient, call: &Call, absence: Absence) -> Result<(), ReadError> {
    client.confirm_login(call).await?;
    let Some(proof) = absence.proof else { return Ok(()) };
    match client.read(call, &proof).await {
        Err(ReadError::Refused(status)) if status.code == Code::NotFound => Ok(()),
        Err(error) => Err(error),
        Ok(_) => Err(ReadError::Refused(Status::ours(Code::Unavailable, "the application exists, but is not listed"))),
    }
}

fn cannot_catch_up(code: Code, cause: &str) -> Status {
    let cause = cause.trim_start_matches("argotether: ");
    Status::ours(code, format!("cannot learn what this stream missed during a fault ({cause}); start it again"))
}
