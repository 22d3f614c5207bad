//! The writes of a load balancer's own security group, except its rules.

use std::sync::Arc;

use aws_sdk_ec2::types::{ResourceType, TagSpecification};
use cloud_api::{Result, Tags};

use crate::account::Account;
use crate::api::{Tolerate, ec2_tags};
use crate::load_balancers::apply::given;
use crate::load_balancers::groups::{Group, Groups};

#[derive(Clone, Debug)]
pub(in crate::load_balancers) enum Write {
    /// The group's name is a placeholder for its ID until it is created.
    Create {
        group: Arc<Group>,
        description: String,
    },
    Tag {
        id: String,
        tags: Tags,
    },
    Delete {
        id: String,
        name: String,
    },
}

impl Write {
    pub fn resource(&self) -> &str {
        match self {
            Self::Create { group, .. } => &group.name,
            Self::Tag { id, .. } | Self::Delete { id, .. } => id,
        }
    }

    pub fn fold(&self, groups: &mut Groups) {
        match self {
            Self::Create { group, .. } => {
                groups.retain(|id, other| other.name != group.name || *id == group.id);
                let listed = groups.entry(group.id.clone()).or_insert_with(|| group.clone());
                Arc::make_mut(listed).tags.extend(group.tags.clone());
            }
            Self::Tag { id, tags } => {
                groups.entry(id.clone()).and_modify(|g| Arc::make_mut(g).tags.extend(tags.clone()));
            }
            Self::Delete { id, .. } => drop(groups.remove(id)),
        }
    }
}

pub(in crate::load_balancers) async fn apply(account: &Account, write: &mut Write) -> Result<()> {
    let ec2 = &account.apis.ec2;
    match write {
        Write::Create { group, description } => {
            let call = ec2.call("CreateSecurityGroup", |c| {
                let tags = TagSpecification::builder()
                    .resource_type(ResourceType::SecurityGroup)
                    .set_tags(Some(ec2_tags(&group.tags)));
                let request =
                    c.create_security_group().group_name(&group.name).description(&*description);
                request.vpc_id(&account.site.vpc).tag_specifications(tags.build()).send()
            });
            let id = given(call.await?.group_id())?;
            Arc::make_mut(group).id = id;
        }
        Write::Tag { id, tags } => {
            let tags = ec2_tags(tags);
            ec2.call("CreateTags", |c| {
                c.create_tags().resources(&*id).set_tags(Some(tags.clone())).send()
            })
            .await?;
        }
        Write::Delete { id, .. } => {
            let call = ec2
                .call("DeleteSecurityGroup", |c| c.delete_security_group().group_id(&*id).send());
            call.await.tolerate("InvalidGroup.NotFound")?;
        }
    }
    Ok(())
}
