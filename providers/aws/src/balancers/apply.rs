//! Carries out a plan, stage by stage.

use std::collections::BTreeMap;

use cloud_api::{Change, Error, Result};
use futures::future::join_all;
use parking_lot::Mutex;

use super::observe::Observer;
use super::steps::{Plan, Step};
use super::{classic, network, node_rules, own_group};
use crate::api::is_stale;

/// The state of one plan in progress.
pub(super) struct Run<'a> {
    pub observer: &'a Observer,
    pub writer: &'a node_rules::Writer,
    /// The load balancer's name.
    pub name: String,
    /// IDs and ARNs by the name of their resource.
    pub ids: Mutex<BTreeMap<String, String>>,
    pub hostname: Mutex<Option<String>>,
}

impl Run<'_> {
    /// The ID of the resource that is called `name`. An ID stands for itself.
    pub fn id(&self, name: &str) -> String {
        self.ids.lock().get(name).map_or(name, String::as_str).to_owned()
    }

    pub fn ids(&self, names: &[String]) -> Option<Vec<String>> {
        (!names.is_empty()).then(|| names.iter().map(|name| self.id(name)).collect())
    }

    /// Records the ID that AWS gave a new resource.
    pub fn made(&self, name: &str, id: Option<&str>) -> Result<()> {
        let id = id.ok_or_else(|| Error::transient(format!("AWS gave {name} no ID")))?;
        self.ids.lock().insert(name.into(), id.into());
        Ok(())
    }

    /// Stops after the first stage with a failure. `done` gets the changes that were made.
    pub async fn all(&self, plan: Plan, done: &mut Vec<Change>) -> Result<()> {
        for steps in plan.stages.into_values() {
            let work: Vec<_> = steps.into_iter().map(|(step, said)| self.one(step, said)).collect();
            let mut errors = Vec::new();
            for result in join_all(work).await {
                match result {
                    Ok(changes) => done.extend(changes),
                    Err(error) => errors.push(error),
                }
            }
            if let Some(gravest) = errors.into_iter().min_by_key(is_stale) {
                return Err(gravest);
            }
        }
        Ok(())
    }

    async fn one(&self, step: Step, changes: Vec<Change>) -> Result<Vec<Change>> {
        match step {
            Step::Group(step) => Box::pin(own_group::apply(self, step)).await?,
            Step::Classic(step) => Box::pin(classic::apply(self, step)).await?,
            Step::Network(step) => Box::pin(network::apply(self, step)).await?,
            Step::NodeRules(request) => {
                let request = request.resolved(|name| self.id(name));
                return Box::pin(self.writer.submit(self.observer, request)).await;
            }
        }
        Ok(changes)
    }
}
