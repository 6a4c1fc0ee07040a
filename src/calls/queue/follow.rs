//! Follows one application with a caller's credentials, across any fault.

use std::{sync::Arc, time::Duration};

use http_body_util::BodyExt;
use tokio::{sync::mpsc, time::sleep};

use super::Request;
use crate::{
    argo::{
        Code, Doc,
        framing::{Content, Framing, Splitter},
        methods::Stream,
    },
    base::{self, Task},
    calls::{Calls, call::Question, resume::objects},
};

/// A watch can lose an event between its snapshot and its subscription, so it is backed by a Get this often.
const POLL: Duration = Duration::from_secs(3);
const REFUSAL_LIMIT: u32 = 3;

pub struct Follower {
    states: mpsc::Receiver<Doc>,
    _task: Task,
}

impl Follower {
    pub fn start(calls: &Arc<Calls>, request: &Request) -> Self {
        let ((sender, states), calls, request) = (mpsc::channel(16), calls.clone(), request.clone());
        let task = base::spawn(async move {
            tokio::select! {
                () = watch(&calls, &request, &sender) => {}
                () = poll(&calls, &request, &sender) => {}
            }
        });
        Self { states, _task: task }
    }

    /// States may come out of order. `None` once the application is gone or may no longer be read. Cancel safe.
    pub async fn next(&mut self) -> Option<Doc> {
        self.states.recv().await
    }
}

async fn watch(calls: &Arc<Calls>, Request { call, application }: &Request, states: &mpsc::Sender<Doc>) {
    let question =
        Question { grpc: "/application.ApplicationService/Watch", rest: "stream/applications", ..application.clone() };
    loop {
        let watch = call.asking(&question);
        let mut splitter = Splitter::new(Framing::of(watch.protocol, &watch.headers));
        let mut body = calls.stream(watch, Stream::Applications).await.into_body();
        while let Some(Ok(frame)) = body.frame().await {
            splitter.push(&frame.into_data().unwrap_or_default());
            while let Ok(Some(piece)) = splitter.next() {
                let Content::Message(event) = piece.content else { continue };
                if objects::is_deletion(&event) || states.send(event.at(&[objects::APPLICATION])).await.is_err() {
                    return;
                }
            }
        }
        sleep(POLL).await;
    }
}

async fn poll(calls: &Calls, Request { call, application }: &Request, states: &mpsc::Sender<Doc>) {
    let mut refusals = 0;
    while refusals < REFUSAL_LIMIT {
        sleep(POLL).await;
        match calls.ask(call, application).await {
            Ok(state) => {
                refusals = 0;
                let _ = states.send(state).await;
            }
            Err(status) => refusals += u32::from(!status.is_ours() && status.code != Code::Unavailable),
        }
    }
}
