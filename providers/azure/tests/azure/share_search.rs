//! The crash points of each file share operation, and of the storage account that the first
//! creates.

use std::collections::BTreeSet;

use cloud_api::{DiskRequest, DriverOptions, Result, Size};
use cloud_conformance::search::{LAG, Trial, Violation, crash_points};
use cloud_mocks::cloud::MockCloud;
use cloud_mocks::tap::Tap;
use serde_json::Value;

use crate::Rig;
use crate::disks::rig;

#[derive(Clone, Copy, PartialEq)]
enum Verb {
    CreateTheFirst,
    Create,
    Grow,
    Delete,
}

/// The rig, and the ID of the share that is there already.
struct World(Rig, String);

async fn perform(World(rig, id): &World, verb: Verb, name: &str) -> Result<String> {
    let shares = rig.driver("file").disks(&rig.setup, &DriverOptions::default()).await?;
    let mut request = DiskRequest::new(name);
    (request.size, request.shared) = (Size::at_least(5), true);
    match verb {
        Verb::CreateTheFirst | Verb::Create => return Ok(shares.create(&request).await?.id),
        Verb::Grow => drop(shares.grow(id, Size::at_least(9)).await?),
        Verb::Delete => shares.delete(id).await?,
    }
    Ok(id.clone())
}

impl Trial for Verb {
    type World = World;

    async fn prepare(&self) -> World {
        let mut world = World(rig().await, String::new());
        world.0.cloud.set_list_lag(LAG);
        for name in ["pvc-other", "pvc-subject"].iter().filter(|_| *self != Verb::CreateTheFirst) {
            world.1 = perform(&world, Verb::Create, name).await.unwrap();
            tokio::time::sleep(LAG).await;
        }
        world
    }

    fn tap(&self, world: &World) -> Tap {
        world.0.cloud.tap().clone()
    }

    async fn attempt(&self, world: &mut World) -> Result<(), String> {
        perform(world, *self, "pvc-new").await.map(drop).map_err(|error| error.to_string())
    }

    /// Each attempt connects anew.
    async fn restart(&self, _: &mut World) {}

    fn state(&self, World(rig, _): &World) -> Result<BTreeSet<String>, Violation> {
        let account = |it: &Value| format!("{} {} {}", it["name"], it["kind"], it["sku"]);
        let share = |it: &Value| format!("{} {}", it["id"], it["properties"]["shareQuota"]);
        let (accounts, shares) = (rig.cloud.accounts(), rig.cloud.shares());
        Ok(accounts.iter().map(account).chain(shares.iter().map(share)).collect())
    }
}

#[test]
fn no_crash_or_failure_in_any_verb_leaks_or_harms_a_share() {
    for verb in [Verb::CreateTheFirst, Verb::Create, Verb::Grow, Verb::Delete] {
        crash_points(&verb);
    }
}
