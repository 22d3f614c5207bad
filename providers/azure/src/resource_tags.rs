//! The configured tags on network resources. Azure matches tag keys in any case.

use cloud_api::{Change, Tags};
use serde_json::{Value, json};

use crate::arm::Json;

/// The keys that say who owns a resource, which `systemTags` never removes.
const OWNERSHIP: [&str; 4] =
    ["k8s-azure-", "service", "kubernetes-cluster-name", "kubernetes-dns-label-service"];

#[derive(Clone, Debug, Default)]
pub(crate) struct TagPolicy {
    pub tags: Tags,
    /// The lower-cased key prefixes that stay when other tags are removed. `None` removes none.
    pub kept: Option<Vec<String>>,
}

impl TagPolicy {
    /// Brings the resource's tags in line, and notes each difference in `change`.
    pub(crate) fn apply(&self, resource: &mut Value, mut change: Change) -> Change {
        for key in read(resource).into_keys().filter(|key| !self.keeps(key)) {
            change = write(resource, &key, None, change);
        }
        self.tags.iter().fold(change, |change, (k, v)| write(resource, k, Some(v), change))
    }

    fn keeps(&self, key: &str) -> bool {
        let Some(kept) = &self.kept else { return true };
        let key = key.to_lowercase();
        find(&self.tags, &key).is_some()
            || kept.iter().any(|prefix| key.starts_with(prefix))
            || key.starts_with(OWNERSHIP[0])
            || OWNERSHIP.contains(&key.as_str())
    }
}

/// Reads `a=b,c=d`. The entries of another form are given back.
pub(crate) fn parse(text: &str) -> (Tags, Vec<&str>) {
    let (mut tags, mut malformed) = (Tags::new(), Vec::new());
    for entry in text.split(',').map(str::trim).filter(|entry| !entry.is_empty()) {
        match entry.split_once('=') {
            Some((key, value)) if !key.trim().is_empty() && !value.contains('=') => {
                overlay(&mut tags, &Tags::from([(key.trim().into(), value.trim().into())]));
            }
            _ => malformed.push(entry),
        }
    }
    (tags, malformed)
}

/// Adds `more`, which wins.
pub(crate) fn overlay(tags: &mut Tags, more: &Tags) {
    tags.retain(|key, _| find(more, key).is_none());
    tags.extend(more.clone());
}

pub(crate) fn find<'a>(tags: &'a Tags, key: &str) -> Option<&'a str> {
    tags.iter().find(|(name, _)| name.eq_ignore_ascii_case(key)).map(|(_, value)| value.as_str())
}

pub(crate) fn read(resource: &Value) -> Tags {
    let tags = resource.at("tags").as_object().into_iter().flatten();
    tags.map(|(key, value)| (key.clone(), value.as_str().unwrap_or_default().to_owned())).collect()
}

pub(crate) fn get<'a>(resource: &'a Value, key: &str) -> Option<&'a str> {
    let mut tags = resource.at("tags").as_object()?.iter();
    tags.find(|(name, _)| name.eq_ignore_ascii_case(key))?.1.as_str()
}

/// Sets or removes one tag, and notes a difference in `change`.
pub(crate) fn write(resource: &mut Value, key: &str, new: Option<&str>, change: Change) -> Change {
    let old = get(resource, key);
    if old == new {
        return change;
    }
    let change = note(change, key, old, new);
    let mut tags = read(resource);
    tags.retain(|name, _| !name.eq_ignore_ascii_case(key));
    tags.extend(new.map(|value| (key.to_owned(), value.to_owned())));
    resource.set("tags", json!(tags));
    change
}

/// Notes a changed tag. An empty value differs from no tag.
pub(crate) fn note(change: Change, key: &str, old: Option<&str>, new: Option<&str>) -> Change {
    let show = |value| match value {
        Some("") => "\"\"",
        other => other.unwrap_or_default(),
    };
    change.field(&format!("tag {key}"), show(old), show(new))
}

#[cfg(test)]
mod tests {
    use cloud_api::Action;

    use super::*;

    fn applied(policy: &TagPolicy, tags: Value) -> (Value, usize) {
        let mut resource = json!({ "tags": tags });
        let change = policy.apply(&mut resource, Change::new(Action::Update, "", ""));
        (resource["tags"].clone(), change.fields.len())
    }

    #[test]
    fn other_tags_stay_and_keys_match_in_any_case() {
        let policy = TagPolicy { tags: parse(" Team = web ,").0, kept: None };
        let tags = json!({ "team": "web", "theirs": "1" });
        assert_eq!(applied(&policy, tags.clone()), (tags, 0));
    }

    #[test]
    fn system_tags_remove_the_rest_but_never_ownership() {
        let policy = TagPolicy { tags: Tags::new(), kept: Some(vec!["aks-".into()]) };
        let tags = json!({ "AKS-x": "1", "old": "", "k8s-azure-service": "a/b" });
        assert_eq!(
            applied(&policy, tags),
            (json!({ "AKS-x": "1", "k8s-azure-service": "a/b" }), 1)
        );
    }
}
