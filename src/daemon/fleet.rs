//! All the targets of one process. One that is broken never affects the others.

use std::sync::Arc;

use futures_util::future::join_all;
use tokio::task::JoinSet;
use tracing::{Instrument, Span, error, error_span, info};

use super::{
    Tether,
    tether::{BoundSocket, Reconfiguration},
};
use crate::{
    admin::{Hub, control_socket},
    base::{self, Fault, Task, lock, platform::LocalListener},
    config::{DEFAULT_TARGET, Settings},
    control,
    kube::Cluster,
    listen::Listener,
    telemetry::{Program, StatusStore},
};

/// Who the daemon is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    /// Whoever finds it.
    Shared,
    /// One command, under `exec`.
    Private,
}

pub struct Fleet {
    members: Vec<FleetMember>,
    hub: Arc<Hub>,
    purpose: Purpose,
    /// Targets that were removed or replaced, finishing their calls.
    leaving: JoinSet<()>,
    /// A control socket for the time in which no target has started, and so none has one.
    standby: Option<Task>,
}

struct FleetMember {
    settings: Settings,
    status_store: Arc<StatusStore>,
    span: Span,
    /// What an earlier start of this target pinned, where its settings name no context.
    context: Option<String>,
    /// Absent while something local, such as a taken port, keeps it from starting.
    tether: Option<Tether>,
    /// The socket of the target that it replaces, until its first start.
    inherited: Option<BoundSocket>,
    /// Why it could not start, as that was last logged.
    reported: Option<Fault>,
}

impl Fleet {
    /// Fails only if no target at all can start. With `is_patient`, one whose kubeconfig is broken starts all the
    /// same, and reports that until it is mended; and a port that is taken is waited for.
    pub fn start(targets: Vec<Settings>, hub: Arc<Hub>, purpose: Purpose, is_patient: bool) -> Result<Self, Fault> {
        let mut fleet = Self { members: Vec::new(), hub, purpose, leaving: JoinSet::new(), standby: None };
        let is_alone = targets.len() == 1;
        let mut last_fault = None;
        let mut may_start_later = false;
        for settings in targets {
            let mut member = FleetMember::new(settings, !is_alone);
            last_fault = member.start(&fleet.hub, purpose, is_patient || !is_alone).err();
            let waits_for_port = is_patient && last_fault.is_some() && Listener::is_taken(&member.settings.listen);
            if !is_alone || waits_for_port {
                member.report(last_fault.as_ref());
            }
            may_start_later |= waits_for_port;
            fleet.members.push(member);
        }
        fleet.publish();
        match last_fault {
            Some(fault) if fleet.tethers().next().is_none() && !may_start_later => Err(fault),
            _ => Ok(fleet),
        }
    }

    pub fn tethers(&self) -> impl Iterator<Item = &Tether> {
        self.members.iter().filter_map(|member| member.tether.as_ref())
    }

    pub fn len(&self) -> usize {
        self.members.len()
    }

    pub fn retry_broken(&mut self) {
        for member in self.members.iter_mut().filter(|member| member.tether.is_none()) {
            let fault = member.start(&self.hub, self.purpose, true).err();
            member.report(fault.as_ref());
        }
        while self.leaving.try_join_next().is_some() {}
        self.publish();
    }

    /// A target that still leads from the same address to the same Argo CD is changed in place. On an error, no
    /// target is touched.
    pub async fn apply(&mut self, targets: Vec<Settings>) -> Result<String, Fault> {
        // An editor's half-saved file reads as one nameless target, on whichever context is current.
        if matches!(targets.as_slice(), [only] if only.name == DEFAULT_TARGET)
            && self.members.iter().all(|member| member.settings.name != DEFAULT_TARGET)
        {
            return Err(Fault::config(
                "the config file no longer has any target",
                "restore it, or use `argotether stop`",
            ));
        }
        let mut changes = Vec::new();
        let mut leaving = Vec::new();
        for member in self.members.iter().filter(|member| !targets.contains(&member.settings)) {
            let name = &member.settings.name;
            // A target that works is not given up for settings that cannot.
            let is_sound = member.tether.as_ref().is_some_and(Tether::is_sound);
            match (&member.tether, targets.iter().find(|new| new.name == *name)) {
                (Some(tether), Some(new)) if tether.can_become(&member.with_context(new)) => {
                    changes.push((new.clone(), Reconfiguration::check(&member.with_context(new), !is_sound)?));
                    continue;
                }
                // Its callers would read their result from whatever has the address next.
                (Some(tether), _) if tether.target.calls.has_sync_callers() => {
                    return Err(Fault::config(
                        format!("the change would stop the target {name}, which has a sync queued or being waited for"),
                        "reload again when those commands have ended",
                    ));
                }
                (_, Some(new)) if is_sound && !new.is_lazy => {
                    if new.gateway.is_none() {
                        Cluster::pin(&new.cluster, Arc::default())?;
                    }
                    Reconfiguration::check(new, false)?;
                }
                _ => {}
            }
            leaving.push(name.clone());
        }
        // A target that restarts for another setting must not move to whichever context is current by now.
        let pinned: Vec<_> =
            self.members.iter().map(|member| (member.settings.clone(), member.pinned_context())).collect();
        let changed = changes.len();
        for (settings, change) in changes {
            if let Some(member) = self.members.iter_mut().find(|member| member.settings.name == settings.name)
                && let Some(tether) = &mut member.tether
            {
                tether.reconfigure(change).instrument(member.span.clone()).await;
                member.settings = settings;
            }
        }
        let mut sockets = self.remove(|settings| leaving.contains(&settings.name)).await;
        let kept = self.members.len();
        let is_named = targets.len() > 1;
        for settings in targets {
            if self.members.iter().all(|member| member.settings != settings) {
                let same = pinned.iter().find(|(old, _)| old.name == settings.name && old.cluster == settings.cluster);
                let context = same.and_then(|(_, context)| context.clone());
                let inherited =
                    sockets.extract_if(.., |(old, _)| old.has_same_address(&settings)).next().map(|(_, socket)| socket);
                self.members.push(FleetMember { context, inherited, ..FleetMember::new(settings, is_named) });
            }
        }
        drop(sockets);
        self.retry_broken();
        let unchanged = kept - changed;
        let stopped = leaving.len();
        let started = self.members.len() - kept;
        let summary = format!(
            "reloaded: {unchanged} targets unchanged, {stopped} stopped, {started} started, {changed} changed in place"
        );
        info!("{summary}");
        Ok(summary)
    }

    /// Their calls finish in the background. Returns their sockets, but for those that a sync's caller still needs.
    pub async fn remove(&mut self, should: impl Fn(&Settings) -> bool) -> Vec<(Settings, BoundSocket)> {
        let removed: Vec<_> = self.members.extract_if(.., |member| should(&member.settings)).collect();
        let mut sockets = Vec::new();
        for FleetMember { settings, span, tether, .. } in removed {
            let Some(mut tether) = tether else { continue };
            tether.target.calls.drain();
            if !tether.target.calls.has_sync_callers() {
                sockets.extend(tether.release_addresses().await.map(|socket| (settings, socket)));
            }
            self.leaving.spawn(async move { tether.drain().await }.instrument(span));
        }
        self.publish();
        sockets
    }

    pub async fn drain(&mut self) {
        let members = self
            .members
            .iter_mut()
            .filter_map(|member| Some(member.tether.as_mut()?.drain().instrument(member.span.clone())));
        tokio::join!(join_all(members), std::mem::take(&mut self.leaving).join_all());
    }

    fn publish(&mut self) {
        if self.tethers().next().is_some() || self.purpose == Purpose::Private {
            self.standby = None;
        } else if self.standby.is_none() {
            let listener = control::standby_path().ok().and_then(|path| LocalListener::bind(&path).ok());
            self.standby =
                listener.map(|listener| base::spawn(control_socket::serve(listener, self.hub.clone(), None)));
        }
        let store = |member: &FleetMember| member.status_store.clone();
        *lock(&self.hub.status_stores) = self.members.iter().map(store).collect();
        *lock(&self.hub.unstarted) = self.members.iter().filter(|member| member.tether.is_none()).map(store).collect();
    }
}

impl FleetMember {
    fn new(settings: Settings, is_named: bool) -> Self {
        let status_store = Arc::new(StatusStore::default());
        status_store.update(|status| {
            status.name.clone_from(&settings.name);
            status.listen = settings.listen.to_string();
            status.is_default = settings.is_default_target;
            status.program = Program::own().clone();
            // A lazy target pins its context only at the first call, but is bound to the one that it names.
            status.context =
                settings.cluster.context.clone().filter(|_| settings.gateway.is_none()).unwrap_or_default();
        });
        let span = if is_named { error_span!("target", target = %settings.name) } else { Span::none() };
        Self { settings, status_store, span, context: None, tether: None, inherited: None, reported: None }
    }

    fn pinned_context(&self) -> Option<String> {
        let cluster = self.tether.as_ref().and_then(|tether| tether.target.pool.search.cluster());
        let pinned = cluster.map(|cluster| &cluster.pinned).filter(|pinned| !pinned.is_in_cluster());
        pinned.map(|pinned| pinned.context.clone()).or(self.context.clone())
    }

    /// With the context that was pinned, as long as the choice of cluster is written the same.
    fn with_context(&self, settings: &Settings) -> Settings {
        let mut settings = settings.clone();
        if settings.cluster == self.settings.cluster {
            settings.cluster.context = settings.cluster.context.or(self.context.clone());
        }
        settings
    }

    fn start(&mut self, hub: &Arc<Hub>, purpose: Purpose, is_patient: bool) -> Result<(), Fault> {
        let _entered = self.span.enter();
        self.tether = Some(Tether::start(
            &self.with_context(&self.settings),
            self.inherited.take(),
            self.status_store.clone(),
            hub.clone(),
            purpose,
            is_patient,
        )?);
        Ok(())
    }

    fn report(&mut self, fault: Option<&Fault>) {
        let Some(fault) = fault.filter(|fault| self.reported.as_ref() != Some(fault)) else { return };
        self.reported = Some(fault.clone());
        self.span.in_scope(|| error!("{fault}"));
        self.status_store.update(|status| status.fault = Some(fault.clone()));
    }
}
