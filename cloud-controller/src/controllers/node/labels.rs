//! The labels that a Node gets from its instance.

use std::collections::BTreeMap;

use cloud_api::{Instance, Labels};

type Patch = BTreeMap<String, String>;

/// The stable and the beta label for the type, the zone and the region.
const STABLE_AND_BETA: [(&str, &str); 3] = [
    ("node.kubernetes.io/instance-type", "beta.kubernetes.io/instance-type"),
    ("topology.kubernetes.io/zone", "failure-domain.beta.kubernetes.io/zone"),
    ("topology.kubernetes.io/region", "failure-domain.beta.kubernetes.io/region"),
];

/// The labels to set on a new Node that has `present`.
pub(super) fn initial(present: &Labels, instance: &Instance, with_beta: bool) -> Patch {
    let new =
        instance.labels.iter().filter(|(key, _)| !present.contains_key(key) && !is_reserved(key));
    let mut labels: Patch = new.map(|(key, value)| (key.into(), value.into())).collect();
    let values = [&instance.instance_type, &instance.zone, &instance.region];
    for ((stable, beta), value) in STABLE_AND_BETA.into_iter().zip(values) {
        let Some(value) = value.as_ref().filter(|value| !value.is_empty()) else { continue };
        labels.insert(stable.into(), value.clone());
        if with_beta {
            labels.insert(beta.into(), value.clone());
        }
    }
    labels
}

/// The stable labels that differ from their beta labels, with the beta labels' values.
pub(super) fn stable_from_beta(labels: &Labels) -> Patch {
    let lagging = |(stable, beta): (&str, &str)| {
        let value = labels.get(beta).filter(|&value| labels.get(stable) != Some(value))?;
        Some((stable.to_owned(), value.to_owned()))
    };
    STABLE_AND_BETA.into_iter().filter_map(lagging).collect()
}

fn is_reserved(key: &str) -> bool {
    let domain = format!(".{}", key.split_once('/').map_or("", |(domain, _)| domain));
    domain.ends_with(".kubernetes.io") || domain.ends_with(".k8s.io")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn labels<T: FromIterator<(String, String)>>(pairs: &[(&str, &str)]) -> T {
        pairs.iter().map(|&(key, value)| (key.into(), value.into())).collect()
    }

    #[test]
    fn a_providers_labels_neither_overwrite_nor_enter_kubernetes_domains() {
        let mut instance = Instance::new("id");
        instance.labels = labels(&[
            ("topology.k8s.aws/zone-id", "new"),
            ("node-role.kubernetes.io/control-plane", ""),
            ("k8s.io/x", "y"),
            ("notk8s.io/x", "y"),
        ]);
        let present = labels(&[("topology.k8s.aws/zone-id", "old")]);
        assert_eq!(initial(&present, &instance, true), labels(&[("notk8s.io/x", "y")]));
    }

    #[test]
    fn a_beta_label_overwrites_its_stable_twin() {
        let present = labels(&[
            (STABLE_AND_BETA[1].0, "a"),
            (STABLE_AND_BETA[1].1, "b"),
            (STABLE_AND_BETA[2].0, "r"),
        ]);
        assert_eq!(stable_from_beta(&present), labels(&[(STABLE_AND_BETA[1].0, "b")]));
    }
}
