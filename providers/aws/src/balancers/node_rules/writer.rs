//! The one writer of the Nodes' security groups.

use std::collections::BTreeMap;
use std::time::Duration;

use cloud_api::{Change, ErrorKind, Result};
use futures::future::join_all;
use tokio::time::Instant;

use super::edits::Edits;
use super::{Phase, Request, Uses};
use crate::account::Account;
use crate::api::READ_LAG;
use crate::balancers::groups::{self, Groups};
use crate::balancers::observe::Observer;
use crate::sharing::{Serve, Turns};

/// How long a load balancer's own word on what it uses beats the listings.
const WORD: Duration = Duration::from_secs(60);

type Answer = Result<Vec<Change>>;
type Claims = BTreeMap<String, (Instant, Uses)>;

#[derive(Default)]
pub(in crate::balancers) struct Writer(Turns<Request, Answer, Claims>);

impl Writer {
    /// Decides anew on a fresh read, together with all other waiting requests.
    pub async fn submit(&self, observer: &Observer, request: Request) -> Answer {
        self.0.ask(request, observer).await
    }
}

impl Serve<Request, Answer, Claims> for Observer {
    async fn serve(
        &self,
        requests: Vec<Request>,
        claims: &mut Claims,
        rest: &mut Option<Instant>,
    ) -> Vec<Answer> {
        let now = Instant::now();
        claims.retain(|_, (made, _)| made.elapsed() < WORD);
        claims.extend(requests.iter().map(|r| (r.balancer.clone(), (now, r.after.clone()))));
        let closing = requests.iter().any(|request| request.phase == Phase::Close);
        let listed = async { if closing { self.uses(now).await } else { Ok(BTreeMap::new()) } };
        let (groups, mut uses) = match futures::try_join!(self.groups(now), listed) {
            Ok(read) => read,
            Err(error) => return vec![Err(error); requests.len()],
        };
        uses.extend(claims.iter().map(|(name, (_, uses))| (name.clone(), uses.clone())));

        let mut turn = Turn { account: &self.account, groups: (*groups).clone(), uses, rest };
        let mut answers = vec![Ok(Vec::new()); requests.len()];
        for phase in [Phase::Open, Phase::Close] {
            let (slots, due): (Vec<_>, Vec<_>) =
                answers.iter_mut().zip(&requests).filter(|(_, r)| r.phase == phase).unzip();
            for (slot, answer) in slots.into_iter().zip(turn.settle(phase, &due).await) {
                *slot = answer;
            }
        }
        answers
    }
}

struct Turn<'a> {
    account: &'a Account,
    /// As read, with the writes that have succeeded since.
    groups: Groups,
    uses: BTreeMap<String, Uses>,
    rest: &'a mut Option<Instant>,
}

impl Turn<'_> {
    async fn settle(&mut self, phase: Phase, requests: &[&Request]) -> Vec<Answer> {
        match self.write(phase, requests).await {
            Ok(changes) => changes.into_iter().map(Ok).collect(),
            // One request can spoil the call, as by passing the quota of rules.
            Err(error) if requests.len() > 1 && error.kind() != ErrorKind::Busy => {
                let mut answers = Vec::new();
                for request in requests {
                    answers.push(self.write(phase, &[request]).await.map(|all| all.concat()));
                }
                answers
            }
            Err(error) => vec![Err(error); requests.len()],
        }
    }

    /// Makes one call for each group.
    async fn write(&mut self, phase: Phase, requests: &[&Request]) -> Result<Vec<Vec<Change>>> {
        let (mut foreseen, mut merged) = (self.groups.clone(), Edits::new());
        let mut changes = Vec::new();
        for request in requests {
            let others = Uses::of_others(&self.uses, &request.balancer);
            let edits = request.edits(&self.account.site.cluster, &foreseen, &others);
            changes.push(request.describe(&edits));
            for (id, rules) in edits {
                match foreseen.get_mut(&id) {
                    Some(group) if phase == Phase::Open => group.rules.extend(rules.clone()),
                    Some(group) => group.rules.retain(|rule, _| !rules.contains_key(rule)),
                    None => {}
                }
                merged.entry(id).or_default().extend(rules);
            }
        }
        let apis = &self.account.apis;
        let mut calls = Vec::new();
        for (id, rules) in &merged {
            // Set early as well, since this turn may be dropped while the call is under way.
            *self.rest = Some(Instant::now() + READ_LAG);
            calls.push(async move {
                match phase {
                    Phase::Open => groups::authorize(apis, id, rules).await,
                    Phase::Close => groups::revoke(apis, id, rules).await,
                }
            });
        }
        let mut outcome = Ok(changes);
        for (id, result) in merged.keys().zip(join_all(calls).await) {
            *self.rest = Some(Instant::now() + READ_LAG);
            match result {
                Ok(()) => self.groups.extend(foreseen.remove_entry(id)),
                Err(error) => outcome = Err(error),
            }
        }
        outcome
    }
}

impl Uses {
    /// What all load balancers but `name` use.
    pub fn of_others(all: &BTreeMap<String, Self>, name: &str) -> Self {
        let mut sum = Self::default();
        for (_, uses) in all.iter().filter(|(other, _)| *other != name) {
            sum.groups.extend(uses.groups.iter().cloned());
            sum.probe_ports.extend(&uses.probe_ports);
        }
        sum
    }
}
