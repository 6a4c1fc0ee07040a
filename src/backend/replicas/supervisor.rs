//! Carries out the pod selector's decisions. It is the only owner of a target's links.

use std::{collections::HashMap, sync::Arc, time::Duration};

use tokio::{
    sync::{Notify, mpsc, watch},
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

/// A pod that is being dialled or has a link. Its task reports under `serial`, so that stale reports can be told.
struct Contact {
    serial: u64,
    link: Option<Arc<PodLink>>,
    _task: Task,
}

struct DialResult {
    uid: String,
    serial: u64,
    news: Result<Arc<PodLink>, Fault>,
}

struct Supervisor<'a> {
    control: &'a mut PoolControl,
    connector: Arc<Connector>,
    selector: PodSelector,
    contacts: HashMap<String, Contact>,
    serving: Option<String>,
    serial: u64,
    reports: mpsc::Sender<DialResult>,
}

/// Runs until `found` is closed. `retry_discovery` is notified when a call is waiting.
pub async fn supervise(
    control: &mut PoolControl,
    connector: Arc<Connector>,
    mut found: watch::Receiver<Found>,
    retry_discovery: Arc<Notify>,
) {
    let (reports, mut inbox) = mpsc::channel(16);
    let mut this = Supervisor {
        control,
        connector,
        selector: PodSelector::default(),
        contacts: HashMap::new(),
        serving: None,
        serial: 0,
        reports,
    };
    let mut readings = interval(limits::PING);
    readings.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
    loop {
        let wake = this.act();
        tokio::select! {
            changed = found.changed() => {
                if changed.is_err() {
                    return;
                }
                let found = found.borrow_and_update().clone();
                this.selector.observe(&found.pods, Instant::now());
                this.act();
                if let Some(fault) = found.fault.filter(|_| this.serving.is_none()) {
                    this.control.fail(fault);
                }
            }
            Some(report) = inbox.recv() => this.hear(report),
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
        self.serial += 1;
        let serial = self.serial;
        let connector = self.connector.clone();
        let reports = self.reports.clone();
        let uid = pod.uid.clone();
        let task = async move {
            let report = |news| reports.send(DialResult { uid: pod.uid.clone(), serial, news });
            let established = base::survive(Box::pin(connector.establish(&pod))).await;
            let fault = match established.unwrap_or_else(|| Err(Fault::task_died("dialling a pod"))).map(Arc::new) {
                Ok(link) => {
                    let _ = report(Ok(link.clone())).await;
                    link.lifecycle().retired().await
                }
                Err(fault) => fault,
            };
            let _ = report(Err(fault)).await;
        };
        self.contacts.insert(uid, Contact { serial, link: None, _task: base::spawn(task.in_current_span()) });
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

    fn hear(&mut self, DialResult { uid, serial, news }: DialResult) {
        let Some(contact) = self.contacts.get_mut(&uid).filter(|contact| contact.serial == serial) else { return };
        let fault = match news {
            Ok(link) => {
                contact.link = Some(link);
                return self.selector.answered(&uid);
            }
            Err(fault) => fault,
        };
        debug!("{fault}");
        let was_serving = self.serving.take_if(|serving| *serving == uid).is_some();
        // When the serving tunnel breaks, whatever else crosses the network is suspect, the pod watch included.
        let is_network = was_serving && fault.kind == Kind::Tunnel;
        let failed: Vec<_> = self.contacts.extract_if(|other, _| is_network || *other == uid).collect();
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
