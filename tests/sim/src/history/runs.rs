//! Tells the operations apart, from every version that Kubernetes stored. argotether never has that much to go on.

use std::time::Duration;

use crate::messages::{App, Operation, OperationState};

/// One operation, from its request to its end.
pub struct Run {
    /// As it came through the API. One that `kubectl patch` started has none.
    pub request: Option<Operation>,
    /// `kubectl patch` changed the request before the controller began it.
    pub is_amended: bool,
    /// The longest time for which its request had been removed by hand, before another let it go on.
    pub removed_for: Duration,
    pub first_version: u64,
    pub requested_at: Duration,
    /// The first version that shows its end. It has none if it was removed or replaced.
    pub ending: Option<(u64, OperationState)>,
}

impl Run {
    pub fn note(&self) -> Option<&str> {
        self.request.as_ref()?.note()
    }

    pub fn has_succeeded(&self) -> bool {
        self.ending.as_ref().is_some_and(|(_, state)| state.has_succeeded())
    }
}

pub fn runs(versions: &[(Duration, App)]) -> Vec<Run> {
    let (mut runs, mut before) = (Vec::<Run>::new(), &App::default());
    // A request that the controller has not begun, and the operation that it has.
    let (mut waiting, mut running) = (None, None);
    let mut last_requested = Duration::ZERO;
    for (at, app) in versions {
        let new = |request| Run {
            request,
            is_amended: false,
            removed_for: Duration::ZERO,
            first_version: app.version(),
            requested_at: *at,
            ending: None,
        };
        let (state, state_before) = (&app.status.operation_state, &before.status.operation_state);
        match state {
            None if app.operation.is_some() && before.operation.is_none() => {
                waiting = Some(runs.len());
                runs.push(new(app.operation.clone()));
            }
            Some(state) if state_before.as_ref().is_none_or(|it| it.has_ended() && !state.has_ended()) => {
                let is_from = |run: usize| runs[run].request.as_ref().is_some_and(|it| it.info == state.operation.info);
                // A controller that was in the middle of a step writes its record again after it has been cleared.
                let is_written_again = running.is_some_and(is_from);
                if let Some(run) = waiting.take_if(|run| is_from(*run)) {
                    runs[run].is_amended = runs[run].request.as_ref() != Some(&state.operation);
                    running = Some(run);
                } else if !is_written_again {
                    running = Some(runs.len());
                    runs.push(new(None));
                }
            }
            _ => {}
        }
        if before.operation.is_some() {
            last_requested = *at;
        } else if let Some(run) = running.or(waiting).filter(|run| runs[*run].first_version < app.version()) {
            runs[run].removed_for = runs[run].removed_for.max(at.saturating_sub(last_requested));
        }
        if let Some(state) = state.as_ref().filter(|state| state.has_ended())
            && let Some(run) = running.take()
        {
            (runs[run].ending, waiting) = (Some((app.version(), state.clone())), None);
        }
        before = app;
    }
    runs
}
