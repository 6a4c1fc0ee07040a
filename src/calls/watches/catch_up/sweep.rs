//! Reads a watch's snapshot to its end. A snapshot has no end marker, so a List of names tells what it should hold.

use std::{collections::HashSet, sync::Arc, time::Duration};

use futures_util::future::{BoxFuture, OptionFuture};
use tokio::time::Instant;

use super::{Listing, Observed, ReadResult, shared::Subscribers};
use crate::{
    argo::{
        Code, Content, Doc, ObjectName, Splitter, Status,
        event::{ADDED, APPLICATION, TYPE},
    },
    base::{self, Kind, clock, limits},
    calls::{ReadFailure, ServerStream, StreamEvent},
};

/// The List may name a few that came or went while the snapshot was taken. They are waited for only briefly.
const FEW: usize = 16;

pub struct Sweep {
    stream: ServerStream,
    splitter: Splitter,
    observe: fn(&Doc) -> Observed,
    seen: HashSet<ObjectName>,
    /// What the List has and the snapshot has not shown, once there is a List.
    unseen: Option<HashSet<ObjectName>>,
    progress_at: Instant,
    is_past_snapshot: bool,
}

impl Sweep {
    pub fn new(stream: ServerStream, has_whole_objects: bool) -> Self {
        Self {
            splitter: Splitter::new(stream.framing),
            stream,
            observe: if has_whole_objects { Observed::whole } else { Observed::partial },
            seen: HashSet::new(),
            unseen: None,
            progress_at: Instant::now(),
            is_past_snapshot: false,
        }
    }

    /// Tells of every listed application. One that the snapshot did not show is told with no version.
    pub async fn run(
        mut self,
        names: BoxFuture<'_, Result<Arc<Listing>, ReadFailure>>,
        subscribers: &Subscribers,
    ) -> Result<Arc<Listing>, ReadFailure> {
        let mut names = Some(names);
        let mut listing = None;
        let listing = loop {
            let gives_up_at = self.gives_up_at();
            if let Some(listing) = listing.take_if(|_| gives_up_at.is_some_and(|at| at <= Instant::now())) {
                break listing;
            }
            tokio::select! {
                biased;
                Some(answer) = OptionFuture::from(names.as_mut()) => {
                    names = None;
                    let listed: &Arc<Listing> = listing.insert(answer?);
                    self.unseen = Some(listed.names.difference(&self.seen).cloned().collect());
                }
                event = self.stream.next(), if !self.is_past_snapshot => self.on_event(event, subscribers).await?,
                () = clock::until(gives_up_at) => {}
            }
        };
        drop(self.stream);
        for name in self.unseen.unwrap_or_default() {
            let unknown = Observed { name, ..Observed::default() };
            subscribers.tell(ReadResult::Object(Arc::new(unknown))).await;
        }
        Ok(listing)
    }

    fn gives_up_at(&self) -> Option<Instant> {
        let patience = match self.unseen.as_ref()?.len() {
            count if count == 0 || self.is_past_snapshot => Duration::ZERO,
            ..=FEW if !self.stream.has_window() => limits::POLL + self.stream.connection.round_trip() * 4,
            _ => limits::HOLD,
        };
        Some(self.progress_at + patience)
    }

    async fn on_event(&mut self, event: StreamEvent, subscribers: &Subscribers) -> Result<(), ReadFailure> {
        match event {
            StreamEvent::Head(_) => return Ok(()),
            StreamEvent::Data(bytes) => self.splitter.push(&bytes),
            StreamEvent::End(end) => return Err(ended(end.status)),
            // Whatever it has not shown in time is then fetched in another way.
            StreamEvent::Lost(fault) if fault.kind == Kind::Timeout => self.is_past_snapshot = true,
            StreamEvent::Lost(fault) => return Err(ReadFailure::Undelivered(fault)),
        }
        let framing = self.stream.framing;
        let observe = self.observe;
        while !self.is_past_snapshot
            && let Some(raw) = self.splitter.next_raw().map_err(|error| ReadFailure::Refused(error.into()))?
        {
            let read = move |raw| match framing.read(raw).content {
                Content::Message(event) => Ok(Some((event.text(TYPE) == ADDED, observe(&event.at(&[APPLICATION]))))),
                Content::End(status) => Err(status),
                Content::Other => Ok(None),
            };
            match base::offload(raw.len(), move || read(raw)).await {
                Ok(Some((true, object))) => {
                    self.progress_at = Instant::now();
                    match &mut self.unseen {
                        Some(unseen) => unseen.remove(&object.name),
                        None => self.seen.insert(object.name.clone()),
                    };
                    subscribers.tell(ReadResult::Object(Arc::new(object))).await;
                }
                Err(status) if self.stream.expiry(&status).is_none() => return Err(ended(status)),
                Ok(Some((false, _))) | Err(_) => self.is_past_snapshot = true,
                Ok(None) => {}
            }
        }
        Ok(())
    }
}

fn ended(status: Status) -> ReadFailure {
    let early = || Status::ours(Code::Unavailable, "argocd-server ended a snapshot early");
    ReadFailure::Refused(if status.is_ok() { early() } else { status })
}
