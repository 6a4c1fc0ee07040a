//! Carries out the pod selector's decisions. It is the only owner of a target's links.

use std::{collections::HashMap, future::poll_fn, sync::Arc, task::Poll, time::Duration};

use futures_util::FutureExt;
use tokio::{
    sync::{Notify, watch},
    time::{Instant, interval},
};
use tracing::{Instrument, debug};

use super::{
    Connector,
    link::PodLink,
    selector::{PodAction, PodSelector},
};
use crate::{
    backend::{Connection, pool::PoolControl},
    base::{self, Fault, Kind, Task, clock, limits},
    kube::{Found, Pod, pods::Phase},
};

/// However many calls are waiting, a failing pod is dialled no more often than this.
const LONGEST_PAUSE_FOR_A_CALL: Duration = Duration::from_millis(500);

/// A link that has been made, or why there is none or no longer one.
type News = Result<Arc<PodLink>, Fault>;

/// A pod that is being dialled or has a link.
struct Contact {
    link: Option<Arc<PodLink>>,
    news: Task<News>,
}

struct Supervisor<'a> {
    control: &'a mut PoolControl,
    connector: Arc<Connector>,
    selector: PodSelector,
    contacts: HashMap<String, Contact>,
    serving: Option<String>,
}

/// Runs `discover`, which publishes the servers and is notified when a call is waiting. Returns only if that ends.
pub async fn supervise<F: Future>(
    control: &mut PoolControl,
    connector: Arc<Connector>,
    discover: impl FnOnce(watch::Sender<Found>, Arc<Notify>) -> F,
) -> Fault {
    let (publish, mut found) = watch::channel(Found::default());
    let retry_discovery = Arc::new(Notify::new());
    let mut discovery = Box::pin(discover(publish, retry_discovery.clone()));
    let mut this =
        Supervisor { control, connector, selector: PodSelector::default(), contacts: HashMap::new(), serving: None };
    let mut readings = interval(limits::PING);
    readings.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
    loop {
        let wake = this.act();
        tokio::select! {
            _ = &mut discovery => return Fault::task_died("following argocd-server"),
            Ok(()) = found.changed() => {
                let found = found.borrow_and_update().clone();
                this.selector.observe(&found.pods, Instant::now());
                this.act();
                if let Some(fault) = found.fault.filter(|_| this.serving.is_none()) {
                    this.control.fail(fault);
                }
            }
            (uid, news) = next_news(&mut this.contacts) => this.hear(&uid, news),
            () = this.control.retry_requested() => {
                this.selector.retry_now(Instant::now(), LONGEST_PAUSE_FOR_A_CALL);
                retry_discovery.notify_one();
                // The watch is live, so there is nothing fresher to try: the answer stands.
                let standing = found.borrow().fault.clone().filter(|fault| fault.kind == Kind::NoPod);
                if let Some(fault) = standing.filter(|_| this.serving.is_none()) {
                    this.control.fail(fault);
                }
            }
            _ = readings.tick() => this.control.report_readings(),
            () = clock::until(wake) => {}
        }
    }
}

/// Cancel safe. The contact has to get a new task, or be removed.
async fn next_news(contacts: &mut HashMap<String, Contact>) -> (String, News) {
    poll_fn(|cx| {
        for (uid, contact) in &mut *contacts {
            if let Poll::Ready(ended) = contact.news.poll_unpin(cx) {
                return Poll::Ready((uid.clone(), ended.unwrap_or_else(|_| Err(Fault::task_died("dialling a pod")))));
            }
        }
        Poll::Pending
    })
    .await
}

impl Supervisor<'_> {
    fn act(&mut self) -> Option<Instant> {
        let (steps, wake) = self.selector.plan(Instant::now());
        for step in steps {
            match step {
                PodAction::Dial(pod) => self.dial(pod),
                PodAction::Leave(pod) => self.leave(&pod),
                PodAction::Promote(pod) => {
                    if let Some(link) = self.contacts.get(&pod.uid).and_then(|contact| contact.link.clone()) {
                        self.control.serve(&link.about, link.clone());
                        self.serving = Some(pod.uid);
                    }
                }
            }
        }
        wake
    }

    fn dial(&mut self, pod: Pod) {
        let connector = self.connector.clone();
        let uid = pod.uid.clone();
        let news = base::spawn(async move { connector.establish(&pod).await.map(Arc::new) }.in_current_span());
        self.contacts.insert(uid, Contact { link: None, news });
    }

    /// Calls in flight keep the link open until they finish.
    fn leave(&mut self, pod: &Pod) {
        let state = match pod.phase {
            Phase::Terminating => "is terminating",
            Phase::NotRunning => "has stopped",
            Phase::Starting | Phase::Ready => "is not ready",
        };
        let fault = Fault::new(Kind::NoPod, format!("pod {} {state}", pod.name), "wait for a pod to be ready");
        if let Some(link) = self.contacts.remove(&pod.uid).and_then(|contact| contact.link) {
            if pod.phase == Phase::NotRunning {
                link.lifecycle().kill(fault.clone());
            } else {
                link.lifecycle().drain(fault.clone());
            }
        }
        if self.serving.take_if(|uid| *uid == pod.uid).is_some() {
            self.control.fail(fault);
        }
    }

    fn hear(&mut self, uid: &str, news: News) {
        let fault = match news {
            Ok(link) => {
                let watched = link.clone();
                let news = base::spawn(async move { Err(watched.lifecycle().retired().await) });
                self.contacts.insert(uid.to_owned(), Contact { link: Some(link), news });
                return self.selector.answered(uid);
            }
            Err(fault) => fault,
        };
        debug!("{fault}");
        let was_serving = self.serving.take_if(|serving| *serving == uid).is_some();
        // When the serving tunnel breaks, whatever else crosses the network is suspect, the pod watch included.
        let is_network = was_serving && fault.kind == Kind::Tunnel;
        let failed: Vec<_> = self.contacts.extract_if(|other, _| is_network || other == uid).collect();
        for (uid, _) in failed {
            self.selector.failed(&uid, Instant::now(), clock::retry_cap(self.control.outage()));
        }
        let is_list_stale = fault.kind == Kind::NoPod && self.contacts.is_empty();
        if is_network || is_list_stale {
            self.connector.dialer.cluster().distrust_session();
        }
        if was_serving || (self.serving.is_none() && self.selector.has_ready_pod()) {
            self.control.fail(fault);
        }
    }
}
