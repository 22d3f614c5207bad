//! The most IOPS that a volume type can have in a zone.

use aws_sdk_ec2::types::{ResourceType, TagSpecification};

use super::{Ebs, class};
use crate::api::ec2_tags;

impl Ebs {
    /// Caps `iops` at the type's maximum. Above what every zone allows, the zone's maximum is
    /// parsed from the error of a CreateVolume dry run.
    pub(super) async fn allowed_iops(
        &self,
        kind: &str,
        iops: Option<u32>,
        zone: Option<&str>,
    ) -> Option<u32> {
        let Some(limits) = class::iops_limits(kind) else { return iops };
        let iops = iops?;
        if iops <= limits.everywhere {
            return Some(iops);
        }
        let tags = ec2_tags(&[("ebs.csi.aws.com/cluster".into(), "true".into())].into());
        let tags = TagSpecification::builder()
            .resource_type(ResourceType::Volume)
            .set_tags(Some(tags))
            .build();
        let probe = self.ec2.call("CreateVolume", |c| {
            let volume =
                c.create_volume().dry_run(true).volume_type(kind.into()).size(4).iops(i32::MAX);
            volume
                .set_availability_zone(zone.map(Into::into))
                .tag_specifications(tags.clone())
                .send()
        });
        let refusal = probe.await.err().map(|error| error.to_string()).unwrap_or_default();
        let named = refusal
            .split_once("maximum is ")
            .and_then(|(_, rest)| rest.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok());
        let most = named.unwrap_or(limits.most);
        if iops > most {
            tracing::warn!("{iops} IOPS are lowered to {most}, the most for {kind}");
        }
        Some(iops.min(most))
    }
}
