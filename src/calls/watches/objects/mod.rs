//! Resumes watches of applications and application sets.
//!
//! Their `resourceVersion` is a floor, not a cursor: nothing that happened in a gap is replayed. So we remember what
//! the client has been told, and after a gap compare that with a new snapshot and a List.

#[cfg(test)]
mod tests;

use std::collections::{HashMap, HashSet, VecDeque};

use super::{Absence, ResumeState};
use crate::{
    argo::{
        Doc, Key,
        event::{ADDED, APPLICATION, APPLICATION_SET, DELETED, MODIFIED, ObjectName, TYPE, name_of},
        keys::{
            self, ITEMS, METADATA, SPEC,
            app::{HEALTH, PROJECT, RESOURCES, STATUS},
            meta, query,
        },
    },
    base::push_within,
    calls::{
        Call,
        read_request::{AppRef, ReadRequest},
    },
};

/// A replica that lags may still show what was deleted, so this many deletions are remembered.
const TOMBSTONE_LIMIT: usize = 256;

struct Known {
    uid: String,
    version: u64,
    source: KnownFrom,
    /// The present upstream stream has shown it.
    is_confirmed: bool,
    /// It was learned while a List was on its way, which may lack it and still claim a later version.
    is_newer_than_list: bool,
}

impl Known {
    fn is_older_than_list(&self, list_version: u64) -> bool {
        self.version <= list_version && !self.is_newer_than_list
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum KnownFrom {
    /// A stream, or a List that showed as much as a stream would.
    Stream,
    /// Argo CD 3 adds each resource's health in a Watch, but not in a List (`inferResourcesStatusHealth` in
    /// server/application/application.go), so the same version may still come in a fuller form.
    ListWithoutHealth,
    /// The client has it from a List of its own, not from us.
    Baseline,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Owed {
    Nothing,
    /// With no snapshot, the client knows objects that we have never seen, and whose deletion we could not notice.
    Baseline,
    /// Lists still to compare with.
    Comparisons(u8),
}

/// Only a message shows that the present stream has begun. A List from before that may be older than its snapshot.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Leg {
    First,
    Silent,
    /// It has spoken, but no List has been asked for since.
    Heard,
    Listed,
}

pub struct Objects {
    object_key: Key,
    version_key: Key,
    list: ReadRequest,
    /// The one object that a named watch is about. An empty namespace is Argo CD's own.
    only: Option<ObjectName>,
    /// What is older than this, the client got elsewhere.
    floor: u64,
    known: HashMap<ObjectName, Known>,
    tombstones: VecDeque<String>,
    /// For a named watch: a deletion is confirmed by its project, and carries the whole object as the server's does.
    last_object: Option<Doc>,
    leg: Leg,
    owed: Owed,
}

fn copied(argument: &Doc, from: Key, to: Key) -> impl Iterator<Item = (Key, String)> {
    argument.texts(from).into_iter().map(move |value| (to, value))
}

impl Objects {
    pub fn applications(argument: &Doc) -> Self {
        // An unnamed Watch ignores `appNamespace`, so the List must too.
        let filters = [query::NAME, query::PROJECTS, query::SELECTOR, query::PROJECT];
        let arguments = filters.into_iter().flat_map(|key| copied(argument, key, key)).collect();
        let list = ReadRequest::list_applications(arguments);
        Self::new(argument, APPLICATION, query::VERSION, query::NAMESPACE, list)
    }

    pub fn application_sets(argument: &Doc) -> Self {
        let projects = copied(argument, Key(2, "projects"), Key(1, "projects"));
        let arguments = projects.chain(copied(argument, Key(3, "selector"), Key(2, "selector"))).collect();
        let list = ReadRequest::list_application_sets(arguments);
        Self::new(argument, APPLICATION_SET, Key(5, "resourceVersion"), Key(4, "appSetNamespace"), list)
    }

    fn new(argument: &Doc, object_key: Key, version_key: Key, namespace_key: Key, list: ReadRequest) -> Self {
        let name = argument.text(query::NAME);
        let only = (!name.is_empty()).then(|| (argument.text(namespace_key), name));
        let version = argument.text(version_key);
        let has_snapshot = version.is_empty() && (only.is_some() || object_key == APPLICATION);
        // A named watch is sent the object that is at its floor; any other client has it from its List.
        let floor = version.parse::<u64>().map_or(0, |version| version.saturating_add(u64::from(only.is_none())));
        Self {
            object_key,
            version_key,
            list,
            only,
            floor,
            known: HashMap::new(),
            tombstones: VecDeque::new(),
            last_object: None,
            leg: Leg::First,
            owed: if has_snapshot { Owed::Nothing } else { Owed::Baseline },
        }
    }

    fn event(&self, kind: &str, object: &Doc) -> Doc {
        Doc::empty(object.encoding).with_text(TYPE, kind).with(self.object_key, object)
    }

    fn deletion(&self, (namespace, name): &ObjectName, known: &Known, like: &Doc) -> Doc {
        let bare = || {
            let fields = [
                (meta::NAME, name),
                (meta::NAMESPACE, namespace),
                (meta::UID, &known.uid),
                (meta::VERSION, &known.version.to_string()),
            ];
            let empty = Doc::empty(like.encoding);
            empty.with(
                METADATA,
                &fields.iter().fold(empty.clone(), |metadata, (key, value)| metadata.with_text(*key, value)),
            )
        };
        let whole = self.last_object.clone().filter(|last| last.at(&[METADATA]).text(meta::UID) == known.uid);
        self.event(DELETED, &whole.unwrap_or_else(bare))
    }

    /// Takes in that an object exists. Returns the event type that tells the client so, if it does not know yet,
    /// after the deletion of an earlier object of that name.
    fn learn(&mut self, object: &Doc, is_from_stream: bool) -> (Option<Doc>, Option<&'static str>) {
        let metadata = object.at(&[METADATA]);
        let (name, uid) = (name_of(&metadata), metadata.text(meta::UID));
        let version = metadata.text(meta::VERSION).parse().unwrap_or(0);
        if self.tombstones.contains(&uid) {
            return (None, None);
        }
        let is_application = self.object_key == APPLICATION;
        let has_health = || is_application && object.at(&[STATUS]).all(RESOURCES).iter().any(|it| it.has(HEALTH));
        let is_fuller = |known: &Known| is_from_stream && known.source == KnownFrom::ListWithoutHealth && has_health();
        let is_stale = |known: &Known| known.version > version || (known.version == version && !is_fuller(known));
        if let Some(known) = self.known.get_mut(&name).filter(|known| is_stale(known)) {
            known.is_confirmed |= is_from_stream && known.uid == uid;
            return (None, None);
        }
        let source = if is_from_stream || has_health() { KnownFrom::Stream } else { KnownFrom::ListWithoutHealth };
        let before = self.known.insert(
            name.clone(),
            Known { uid: uid.clone(), version, source, is_confirmed: is_from_stream, is_newer_than_list: true },
        );
        // The client has something newer from elsewhere, so a replica that lags must not take it back there.
        if version < self.floor {
            return (None, None);
        }
        let told = match before {
            Some(before) if before.uid == uid => (None, Some(MODIFIED)),
            Some(before) => (Some(self.deletion(&name, &before, object)), Some(ADDED)),
            None => (None, Some(ADDED)),
        };
        if self.only.is_some() {
            self.last_object = Some(object.detached());
        }
        told
    }

    /// Returns the deletion of what the client knows by that name, unless that is newer.
    fn forget(&mut self, object: &Doc) -> Option<Known> {
        let metadata = object.at(&[METADATA]);
        let (name, uid) = (name_of(&metadata), metadata.text(meta::UID));
        let is_covered =
            self.known.get(&name).is_some_and(|known| known.uid == uid || known.version <= keys::version(object));
        push_within(&mut self.tombstones, uid, TOMBSTONE_LIMIT);
        is_covered.then(|| self.known.remove(&name)).flatten()
    }

    fn is_watched(&self, (namespace, name): &ObjectName, home: &str) -> bool {
        self.only
            .as_ref()
            .is_none_or(|only| only.1 == *name && namespace == if only.0.is_empty() { home } else { &only.0 })
    }

    fn is_one_application(&self) -> bool {
        self.only.is_some() && self.object_key == APPLICATION
    }

    fn seed(&mut self, items: &[(ObjectName, Doc)]) {
        for (name, object) in items {
            let uid = object.at(&[METADATA]).text(meta::UID);
            // What changed between the client's List and its Watch counts as not yet told.
            let version = keys::version(object).min(self.floor.wrapping_sub(1));
            if !self.tombstones.contains(&uid) {
                if self.only.is_some() && self.last_object.is_none() {
                    self.last_object = Some(object.detached());
                }
                self.known.entry(name.clone()).or_insert(Known {
                    uid,
                    version,
                    source: KnownFrom::Baseline,
                    is_confirmed: true,
                    is_newer_than_list: false,
                });
            }
        }
    }
}

impl ResumeState for Objects {
    fn needed_fields(&self) -> Vec<String> {
        let keys = [meta::NAME, meta::NAMESPACE, meta::UID, meta::VERSION];
        keys.iter()
            .map(|key| format!("result.{}.metadata.{}", self.object_key.1, key.1))
            .chain(["result.type".into()])
            .chain(self.is_one_application().then(|| "result.application.spec.project".into()))
            .collect()
    }

    fn reopen(&mut self, request: &mut Call) {
        request.set_argument(self.version_key, None);
        self.known.values_mut().for_each(|known| known.is_confirmed = false);
        // A stream with nothing to show stays silent, so it is compared twice in case the first List was too early.
        (self.leg, self.owed) = (Leg::Silent, Owed::Comparisons(2));
    }

    fn filter(&mut self, event: &Doc) -> Option<Vec<Doc>> {
        let (kind, object) = (event.text(TYPE), event.get(self.object_key)?);
        if self.leg == Leg::Silent {
            (self.leg, self.owed) = (Leg::Heard, Owed::Comparisons(1));
        } else if self.owed == Owed::Baseline && self.only.is_some() {
            self.owed = Owed::Nothing;
        }
        let is_resumed = self.leg != Leg::First;
        if kind == DELETED {
            let was_known = self.forget(&object).is_some();
            return (is_resumed && !was_known).then(Vec::new);
        }
        // The snapshot is read from a cache that can be ahead of the events that follow it.
        let is_newer = |known: &Known| known.source != KnownFrom::Baseline && known.version > keys::version(&object);
        let goes_back = self.known.get(&name_of(&object.at(&[METADATA]))).is_some_and(is_newer);
        let (deletion, told) = self.learn(&object, true);
        if (!is_resumed && !goes_back) || (deletion.is_none() && told == Some(&kind)) {
            return None;
        }
        Some(deletion.into_iter().chain(told.map(|kind| self.event(kind, &object))).collect())
    }

    fn awaits_snapshot(&self) -> bool {
        self.object_key == APPLICATION
            && match self.leg {
                Leg::First => self.owed == Owed::Nothing && self.floor == 0 && self.known.is_empty(),
                Leg::Silent => true,
                Leg::Heard => self.only.is_none(),
                Leg::Listed => false,
            }
    }

    fn needed_read(&mut self) -> Option<ReadRequest> {
        self.known.values_mut().for_each(|known| known.is_newer_than_list = false);
        if self.leg == Leg::Heard {
            self.leg = Leg::Listed;
        }
        (self.owed != Owed::Nothing).then(|| self.list.clone())
    }

    fn absence_in(&self, list: &Doc, _: &str) -> Option<Absence> {
        let Owed::Comparisons(_) = self.owed else { return None };
        let listed: HashSet<_> = list.all(ITEMS).iter().map(|object| name_of(&object.at(&[METADATA]))).collect();
        let version = keys::list_version(list);
        let ((namespace, name), _) =
            self.known.iter().find(|(name, known)| !listed.contains(name) && known.is_older_than_list(version))?;
        // Only a Get that names the project tells absence from a refusal (`getAppEnforceRBAC` in
        // server/application/application.go).
        let project = self.last_object.as_ref().map(|last| last.at(&[SPEC]).text(PROJECT)).filter(|it| !it.is_empty());
        let application =
            AppRef { name: name.clone(), namespace: namespace.clone(), project: project.unwrap_or("default".into()) };
        Some(Absence { proof: self.is_one_application().then(|| application.get()) })
    }

    fn catch_up(&mut self, list: &Doc, home: &str) -> Vec<Doc> {
        let items = list.all(ITEMS).into_iter().map(|object| (name_of(&object.at(&[METADATA])), object));
        let items: Vec<_> = items.filter(|(name, _)| self.is_watched(name, home)).collect();
        let Owed::Comparisons(left) = self.owed else {
            self.seed(&items);
            self.owed = Owed::Nothing;
            return Vec::new();
        };
        let mut events = Vec::new();
        for (_, object) in &items {
            let (deletion, told) = self.learn(object, false);
            events.extend(deletion.into_iter().chain(told.map(|kind| self.event(kind, object))));
        }
        // An object is gone only if a List that has caught up with it lacks it. Otherwise the replica lags.
        let (listed, version): (HashSet<_>, _) =
            (items.iter().map(|(name, _)| name).collect(), keys::list_version(list));
        let gone: Vec<_> =
            self.known.extract_if(|name, known| !listed.contains(name) && known.is_older_than_list(version)).collect();
        events.extend(gone.iter().map(|(name, known)| self.deletion(name, known, list)));
        let lags = self.known.iter().any(|(name, known)| !listed.contains(name) && !known.is_confirmed);
        self.owed = if left > 1 || lags || self.leg == Leg::Heard { Owed::Comparisons(1) } else { Owed::Nothing };
        events
    }
}
