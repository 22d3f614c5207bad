//! The tags that tie instances, subnets, security groups and route tables to a cluster.

use cloud_api::{Error, Result, Tags};

const PREFIX: &str = "kubernetes.io/cluster/";
const LEGACY: &str = "KubernetesCluster";
const OWNED: &str = "owned";

/// How a resource relates to our cluster, from the closest tie to none.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Membership {
    /// It lives and dies with the cluster.
    Owned,
    /// The cluster may use it.
    Shared,
    /// No cluster has claimed it with a `kubernetes.io/cluster/` tag.
    Unclaimed,
    /// Only other clusters have.
    Foreign,
}

/// Our cluster's ID.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct ClusterTag {
    pub id: String,
    /// Whether new resources also get the `KubernetesCluster` tag.
    pub legacy: bool,
}

impl ClusterTag {
    /// The ID that a new-style and a legacy value agree on, if either is given.
    pub fn from_ids(new: Option<&str>, legacy: Option<&str>) -> Result<Option<Self>> {
        match (new, legacy) {
            (Some(new), Some(legacy)) if new != legacy => Err(Error::invalid(format!(
                "the cluster ID {new:?} and the legacy cluster tag {legacy:?} differ"
            ))),
            _ => Ok(new.or(legacy).map(|id| Self { id: id.into(), legacy: legacy.is_some() })),
        }
    }

    /// The ID that the tags of the controller's own instance give.
    pub fn from_tags(tags: &Tags) -> Result<Option<Self>> {
        let ids: Vec<_> = tags.keys().filter_map(|key| key.strip_prefix(PREFIX)).collect();
        if ids.len() > 1 {
            return Err(Error::invalid(format!("it is tagged for several clusters: {ids:?}")));
        }
        Self::from_ids(ids.first().copied(), tags.get(LEGACY).map(String::as_str))
    }

    /// The new-style key.
    pub fn key(&self) -> String {
        format!("{PREFIX}{}", self.id)
    }

    /// Either tag is enough: what two clusters share may carry the other one's legacy tag beside
    /// our new-style one.
    pub fn membership(&self, tags: &Tags) -> Membership {
        match tags.get(&self.key()) {
            _ if tags.get(LEGACY) == Some(&self.id) => Membership::Owned,
            Some(value) if value == OWNED => Membership::Owned,
            Some(_) => Membership::Shared,
            None if tags.keys().any(|key| key.starts_with(PREFIX)) => Membership::Foreign,
            None => Membership::Unclaimed,
        }
    }

    /// Whether the resource is owned or shared.
    pub fn marks(&self, tags: &Tags) -> bool {
        self.membership(tags) <= Membership::Shared
    }

    /// The other cluster that the legacy tag of one of our resources names.
    pub fn rival<'a>(&self, tags: &'a Tags) -> Option<&'a String> {
        tags.get(LEGACY).filter(|&other| *other != self.id && self.marks(tags))
    }

    /// The tags of a resource that we create: ours win over `others`.
    pub fn stamp(&self, mut others: Tags) -> Tags {
        others.insert(self.key(), OWNED.into());
        if self.legacy {
            others.insert(LEGACY.into(), self.id.clone());
        }
        others
    }
}

#[cfg(test)]
mod tests {
    use super::Membership::*;
    use super::*;

    fn tags(pairs: &[(&str, &str)]) -> Tags {
        pairs.iter().map(|&(key, value)| (key.into(), value.into())).collect()
    }

    #[test]
    fn either_tag_is_enough_and_owned_differs_from_shared() {
        let prod = ClusterTag { id: "prod".into(), legacy: false };
        for (pairs, expected) in [
            (&[("kubernetes.io/cluster/prod", "owned"), (LEGACY, "other")][..], Owned),
            (&[(LEGACY, "other"), ("kubernetes.io/cluster/prod", "shared")], Shared),
            (&[("kubernetes.io/cluster/prod", "")], Shared),
            (&[("kubernetes.io/cluster/other", "owned"), (LEGACY, "prod")], Owned),
            (&[("kubernetes.io/cluster/production", "owned")], Foreign),
            (&[(LEGACY, "other")], Unclaimed),
        ] {
            assert_eq!(prod.membership(&tags(pairs)), expected, "{pairs:?}");
        }
    }

    #[test]
    fn an_instance_that_names_two_clusters_gives_no_id() {
        for other in [("kubernetes.io/cluster/b", "owned"), (LEGACY, "b")] {
            let tags = tags(&[("kubernetes.io/cluster/a", "owned"), other]);
            assert!(ClusterTag::from_tags(&tags).is_err());
        }
    }
}
