//! Turns a planned write into a call.

use cloud_api::Result;

use super::Balancers;
use super::call::Write;
use super::observe::is_listed;
use crate::arm::is_missing;
use crate::resource::id::scale_set_of;

impl Balancers {
    pub(super) async fn apply(&self, write: &Write) -> Result<()> {
        let arm = &self.cloud.arm;
        let remember = || self.overlay.begin(write.id.clone(), write.new.clone());
        let pending = is_listed(&write.id).then(remember);
        match &write.body {
            None => arm.delete(&write.path, &write.condition).await?,
            Some(body) => match arm.put(&write.path, &write.condition, body.to_body()).await {
                // An instance that is being deleted from its VMSS needs no backend pool.
                Err(error) if is_missing(&error) && scale_set_of(&write.id).is_some() => {}
                outcome => outcome?,
            },
        }
        if let Some(pending) = pending {
            pending.stored(write.new.clone());
        }
        Ok(())
    }
}
