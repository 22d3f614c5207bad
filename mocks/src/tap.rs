//! Records the calls to a fake, slows them down and makes them fail.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::wire::Request;

/// One request to a fake.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Call {
    /// The API: `ec2`, `elb`, `elbv2`, `sts`, `imds`, `arm`, `login`.
    pub api: &'static str,
    /// What is asked: `CreateTargetGroup`, `PUT loadBalancers`.
    pub operation: String,
    /// The resource that it is about, if it names one.
    pub target: String,
    /// Whether it asks for a change, whether or not it succeeded.
    pub write: bool,
    /// The status of the answer; 0 until there is one.
    pub status: u16,
}

/// An error that a fake returns in its cloud's format, without doing the work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// Too many requests.
    Throttled,
    /// A 5xx.
    Internal,
    /// A permission is missing.
    Denied,
    /// A quota is used up.
    Quota,
    /// The resource is busy with something else.
    Conflict,
    /// The resource changed since it was read.
    Stale,
    /// The write is accepted, and its long-running operation fails.
    OperationFails,
}

/// What goes wrong with one call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// It is refused and has no effect.
    Refuse(Refusal),
    /// It is throttled, with a `Retry-After` of this many seconds.
    RetryAfter(u32),
    /// It takes effect, and the caller sees a 5xx.
    LoseReply,
    /// It takes effect, and the answer comes this much later.
    Slow(Duration),
    /// It has no effect and is never answered.
    Hang,
}

type Rule = Box<dyn FnMut(&Call) -> Option<Fault> + Send>;
type Observer = Arc<dyn Fn(&Call) + Send + Sync>;
type Listener = Box<dyn Fn(&Request) + Send>;

#[derive(Default)]
struct State {
    calls: Vec<Call>,
    /// When each of the calls came.
    times: Vec<Instant>,
    /// Each note, with the number of calls before it.
    notes: Vec<(usize, Instant, String)>,
    surprises: Vec<String>,
    latency: Duration,
    rules: Vec<Rule>,
    observers: Vec<Observer>,
    listeners: Vec<Listener>,
}

/// Records the calls to one fake, and injects faults. Clones share their state.
#[derive(Clone, Default)]
pub struct Tap(Arc<Mutex<State>>);

impl Tap {
    /// The calls since the last [`Tap::forget`].
    pub fn calls(&self) -> Vec<Call> {
        self.0.lock().calls.clone()
    }

    /// Those of the calls that asked for a change.
    pub fn writes(&self) -> Vec<Call> {
        self.0.lock().calls.iter().filter(|call| call.write).cloned().collect()
    }

    /// How many of the calls were `operation`.
    pub fn count(&self, operation: &str) -> usize {
        self.0.lock().calls.iter().filter(|call| call.operation == operation).count()
    }

    /// Empties the record of calls.
    pub fn forget(&self) {
        let mut state = self.0.lock();
        state.calls.clear();
        state.times.clear();
        state.notes.clear();
    }

    /// The calls since the last [`Tap::forget`], each with the time at which it came.
    pub fn timed_calls(&self) -> Vec<(Instant, Call)> {
        let state = self.0.lock();
        state.times.iter().copied().zip(state.calls.iter().cloned()).collect()
    }

    /// Adds a line to the [timeline](Tap::timeline).
    pub fn note(&self, text: String) {
        let mut state = self.0.lock();
        let note = (state.calls.len(), Instant::now(), text);
        state.notes.push(note);
    }

    /// The notes and the `shown` calls in order, each after its seconds since the first.
    pub fn timeline(&self, shown: impl Fn(&Call) -> bool) -> Vec<String> {
        let mut lines = self.0.lock().notes.clone();
        for (number, (at, call)) in self.timed_calls().into_iter().enumerate() {
            if shown(&call) {
                lines.push((
                    number,
                    at,
                    format!("{} {} {}", call.status, call.operation, call.target),
                ));
            }
        }
        lines.sort_by_key(|(number, ..)| *number);
        let first = lines.first().map_or_else(Instant::now, |(_, at, _)| *at);
        let line =
            |(_, at, text): (_, Instant, _)| format!("{:8.2} {text}", (at - first).as_secs_f64());
        lines.into_iter().map(line).collect()
    }

    /// The requests that the fake did not recognise. Any such request fails the test.
    pub fn surprises(&self) -> Vec<String> {
        self.0.lock().surprises.clone()
    }

    /// Delays every answer.
    pub fn set_latency(&self, latency: Duration) {
        self.0.lock().latency = latency;
    }

    /// Asks `rule` about each later call. The first rule with a fault wins. A rule must not use
    /// the tap or the fake.
    pub fn inject(&self, rule: impl FnMut(&Call) -> Option<Fault> + Send + 'static) {
        self.0.lock().rules.push(Box::new(rule));
    }

    /// Injects the fault into the next `times` calls of `operation`.
    pub fn fail(&self, operation: &str, mut times: usize, fault: Fault) {
        let operation = operation.to_owned();
        self.inject(move |call| {
            (call.operation == operation && times > 0).then(|| {
                times -= 1;
                fault
            })
        });
    }

    /// Removes all faults.
    pub fn heal(&self) {
        self.0.lock().rules.clear();
    }

    /// Runs `observer` after each call has had its effect. It may look at the fake.
    pub fn observe(&self, observer: impl Fn(&Call) + Send + Sync + 'static) {
        self.0.lock().observers.push(Arc::new(observer));
    }

    /// Passes each later raw request to `listener`, which must not use the tap or the fake.
    pub fn overhear(&self, listener: impl Fn(&Request) + Send + 'static) {
        self.0.lock().listeners.push(Box::new(listener));
    }

    pub(crate) fn fate(&self, call: &Call, request: &Request) -> (Option<Fault>, Duration) {
        let mut state = self.0.lock();
        state.listeners.iter().for_each(|listener| listener(request));
        (state.rules.iter_mut().find_map(|rule| rule(call)), state.latency)
    }

    pub(crate) fn record(&self, call: Call) {
        let observers = {
            let mut state = self.0.lock();
            state.calls.push(call.clone());
            state.times.push(Instant::now());
            state.observers.clone()
        };
        observers.iter().for_each(|observer| observer(&call));
    }

    pub(crate) fn surprise(&self, what: String) {
        eprintln!("the fake cloud does not know this request: {what}");
        self.0.lock().surprises.push(what);
    }
}
