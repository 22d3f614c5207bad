//! Tags, whose keys Azure matches in any case, and the config's policy for them.

use std::collections::BTreeMap;

use cloud_api::{Change, Tags};
use serde::Deserializer;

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
    /// Applies the policy to the tags. As in Go, a value that differs only in case stays.
    pub(crate) fn apply(&self, old: &Tags) -> Tags {
        let mut tags = old.clone();
        tags.retain(|key, _| self.keeps(key));
        for (key, value) in &self.tags {
            if !find(&tags, key).is_some_and(|old| old.eq_ignore_ascii_case(value)) {
                set(&mut tags, key, Some(value));
            }
        }
        tags
    }

    /// The same for a load balancer, an NSG or a route table. Without configured tags, Go leaves
    /// those alone whatever `systemTags` says.
    pub(crate) fn apply_to_shared(&self, old: &Tags) -> Tags {
        if self.tags.is_empty() { old.clone() } else { self.apply(old) }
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

/// Parses `a=b,c=d`. Also returns the malformed entries.
pub(crate) fn parse(text: &str) -> (Tags, Vec<&str>) {
    let mut tags = Tags::new();
    let mut malformed = Vec::new();
    for entry in text.split(',').filter(|entry| !entry.trim().is_empty()) {
        match entry.split_once('=') {
            Some((key, value)) if !key.trim().is_empty() && !value.contains('=') => {
                set(&mut tags, key.trim(), Some(trim(value)));
            }
            _ => malformed.push(entry.trim()),
        }
    }
    (tags, malformed)
}

/// Azure reserves the bare word `null`, so that value keeps its spaces.
pub(crate) fn trim(value: &str) -> &str {
    if value.trim().eq_ignore_ascii_case("null") { value } else { value.trim() }
}

/// Adds `more`, which wins.
pub(crate) fn overlay(tags: &mut Tags, more: &Tags) {
    more.iter().for_each(|(key, value)| set(tags, key, Some(value)));
}

pub(crate) fn find<'a>(tags: &'a Tags, key: &str) -> Option<&'a str> {
    tags.iter().find(|(name, _)| name.eq_ignore_ascii_case(key)).map(|(_, value)| value.as_str())
}

/// Sets or removes one tag.
pub(crate) fn set(tags: &mut Tags, key: &str, value: Option<&str>) {
    if find(tags, key) != value {
        tags.retain(|name, _| !name.eq_ignore_ascii_case(key));
        tags.extend(value.map(|value| (key.to_owned(), value.to_owned())));
    }
}

/// Notes each tag that differs. An empty value differs from no tag.
pub(crate) fn describe(change: Change, old: &Tags, new: &Tags) -> Change {
    let show = |tags, key| match find(tags, key) {
        Some("") => "\"\"",
        other => other.unwrap_or_default(),
    };
    let keys = old.keys().filter(|key| find(new, key).is_none()).chain(new.keys());
    keys.fold(change, |change, key| {
        change.field(&format!("tag {key}"), show(old, key), show(new, key))
    })
}

pub(super) fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Tags, D::Error> {
    let tags: BTreeMap<String, Option<String>> = super::or_default(deserializer)?;
    Ok(tags.into_iter().map(|(key, value)| (key, value.unwrap_or_default())).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn other_tags_stay_and_keys_and_values_match_in_any_case() {
        let policy = TagPolicy { tags: parse(" Team = web ,").0, kept: None };
        let tags = parse("team=Web,theirs=1").0;
        assert_eq!(policy.apply(&tags), tags);
    }

    #[test]
    fn system_tags_remove_the_rest_but_never_ownership() {
        let policy = TagPolicy { tags: Tags::new(), kept: Some(vec!["aks-".into()]) };
        let tags = parse("AKS-x=1,old=,k8s-azure-service=a/b").0;
        assert_eq!(policy.apply(&tags), parse("AKS-x=1,k8s-azure-service=a/b").0);
        assert_eq!(policy.apply_to_shared(&tags), tags);
    }

    #[test]
    fn the_value_null_keeps_its_spaces() {
        assert!(parse("a= null ,b= c ").0.values().eq([" null ", "c"]));
    }
}
