//! The calls that change a load balancer's own security group.

use aws_sdk_ec2::types::{ResourceType, TagSpecification};
use cloud_api::Result;

use super::Step;
use crate::api::{Tolerate, ec2_tags};
use crate::balancers::apply::Run;
use crate::balancers::groups;

pub(in crate::balancers) async fn apply(run: &Run<'_>, step: Step) -> Result<()> {
    let (apis, site) = (&run.observer.account.apis, &run.observer.account.site);
    match step {
        Step::Create { name, description, tags } => {
            let call = apis.ec2.call("CreateSecurityGroup", |c| {
                let tags = TagSpecification::builder()
                    .resource_type(ResourceType::SecurityGroup)
                    .set_tags(Some(ec2_tags(&tags)));
                let request = c.create_security_group().group_name(&name).description(&description);
                request.vpc_id(&site.vpc).tag_specifications(tags.build()).send()
            });
            run.made(&name, call.await?.group_id())
        }
        Step::Tag(id, tags) => {
            let call = apis.ec2.call("CreateTags", |c| {
                c.create_tags().resources(&id).set_tags(Some(ec2_tags(&tags))).send()
            });
            call.await.map(drop)
        }
        Step::Authorize(group, rules) => groups::authorize(apis, &run.id(&group), &rules).await,
        Step::Revoke(id, rules) => groups::revoke(apis, &id, &rules).await,
        Step::Delete(id) => {
            let call = apis
                .ec2
                .call("DeleteSecurityGroup", |c| c.delete_security_group().group_id(&id).send());
            call.await.tolerate("InvalidGroup.NotFound").map(drop)
        }
    }
}
