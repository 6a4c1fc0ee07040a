//! Tells the operations apart, from every version that Kubernetes stored. argotether never has that much to go on.

use crate::messages::{App, Operation, OperationState};

/// One operation, from its request to its end.
pub struct Run {
    /// As it came through the API. One that `kubectl patch` started has none.
    pub request: Option<Operation>,
    pub first_version: u64,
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

pub fn runs<'a>(versions: impl Iterator<Item = &'a App>) -> Vec<Run> {
    let (mut runs, mut before) = (Vec::<Run>::new(), &App::default());
    // A request that the controller has not begun, and the operation that it has.
    let (mut waiting, mut running) = (None, None);
    for app in versions {
        let mut add = |request| {
            runs.push(Run { request, first_version: app.version(), ending: None });
            runs.len() - 1
        };
        let (state, state_before) = (&app.status.operation_state, &before.status.operation_state);
        match state {
            None if app.operation.is_some() && before.operation.is_none() => {
                waiting = app.operation.clone().map(|request| (add(Some(request.clone())), request));
            }
            Some(state) if state_before.as_ref().is_none_or(|it| it.has_ended() && !state.has_ended()) => {
                // A controller that was in the middle of a step writes its record again after it has been cleared.
                let is_old = |run: &usize| runs[*run].request.as_ref().is_some_and(|it| it.info == state.operation.info);
                if let Some((run, _)) = waiting.take_if(|(_, request)| *request == state.operation) {
                    running = Some(run);
                } else if running.as_ref().is_none_or(|run| !is_old(run)) {
                    runs.push(Run { request: None, first_version: app.version(), ending: None });
                    running = Some(runs.len() - 1);
                }
            }
            _ => {}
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
