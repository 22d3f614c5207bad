//! The VolumeSnapshotClass options that need further calls: fast snapshot restore and a lock.

use aws_sdk_ec2::primitives::{DateTime, DateTimeFormat};
use cloud_api::{Error, Parameters, Result};

use super::parameters::{FAST_RESTORE, LOCK_COOL_OFF, LOCK_DAYS, LOCK_END, LOCK_MODE, OUTPOST_ARN};
use super::{Ebs, signed};
use crate::api::text;

pub(super) struct SnapshotClass {
    pub outpost: Option<String>,
    fast_zones: Vec<String>,
    lock_mode: Option<&'static str>,
    lock_days: Option<i32>,
    lock_end: Option<DateTime>,
    cool_off: Option<i32>,
}

impl SnapshotClass {
    pub fn read(parameters: &Parameters) -> Result<Self> {
        let zones = parameters.text(&FAST_RESTORE).unwrap_or_default().split(',').map(str::trim);
        let time = |text| DateTime::from_str(text, DateTimeFormat::DateTimeWithOffset).ok();
        let class = Self {
            outpost: parameters
                .parse(&OUTPOST_ARN, |arn| arn.starts_with("arn:").then(|| arn.into()))?,
            fast_zones: zones.filter(|zone| !zone.is_empty()).map(Into::into).collect(),
            lock_mode: parameters.choice(&LOCK_MODE, &["governance", "compliance"])?,
            lock_days: signed(parameters.number(&LOCK_DAYS)?),
            lock_end: parameters.parse(&LOCK_END, time)?,
            cool_off: signed(parameters.number(&LOCK_COOL_OFF)?),
        };
        let ends = usize::from(class.lock_days.is_some()) + usize::from(class.lock_end.is_some());
        if ends != usize::from(class.lock_mode.is_some()) {
            return Err(Error::invalid(
                "a lock needs lockMode, and one of lockDuration and lockExpirationDate",
            ));
        }
        if class.cool_off.is_some() && class.lock_mode != Some("compliance") {
            return Err(Error::invalid("lockCoolOffPeriod needs lockMode: compliance"));
        }
        Ok(class)
    }

    pub fn has_work(&self) -> bool {
        !self.fast_zones.is_empty() || self.lock_mode.is_some()
    }

    /// Enables fast snapshot restore and locks the snapshot. Both calls are idempotent.
    pub async fn apply(&self, ebs: &Ebs, id: &str) -> Result<()> {
        if !self.fast_zones.is_empty() {
            let sent = ebs.ec2.call("EnableFastSnapshotRestores", |c| {
                let enable = c.enable_fast_snapshot_restores().source_snapshot_ids(id);
                enable.set_availability_zones(Some(self.fast_zones.clone())).send()
            });
            let reply = sent.await?;
            let items = reply.unsuccessful().iter();
            if let Some(failure) =
                items.flat_map(|it| it.fast_snapshot_restore_state_errors()).next()
            {
                let why = text(failure.error().and_then(|error| error.message()));
                let zone = text(failure.availability_zone());
                return Err(Error::unready(format!("{}: {zone}: {why}", FAST_RESTORE.name)));
            }
        }
        if let Some(mode) = self.lock_mode {
            let sent = ebs.ec2.call("LockSnapshot", |c| {
                c.lock_snapshot()
                    .snapshot_id(id)
                    .lock_mode(mode.into())
                    .set_lock_duration(self.lock_days)
                    .set_expiration_date(self.lock_end)
                    .set_cool_off_period(self.cool_off)
                    .send()
            });
            sent.await?;
        }
        Ok(())
    }
}
