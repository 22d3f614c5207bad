//! Resource IDs, which are also request paths.

/// Whether `text` is valid as one segment of an ID, so that it cannot alter a request path.
pub(crate) fn is_name(text: &str) -> bool {
    let allowed = |c: char| c.is_alphanumeric() || "-_.()".contains(c);
    !text.is_empty() && text.len() <= 260 && !text.ends_with('.') && text.chars().all(allowed)
}

/// `kind` is a provider and a type, such as `Microsoft.Network/loadBalancers`.
pub(crate) fn resource_id(subscription: &str, group: &str, kind: &str, name: &str) -> String {
    format!("/subscriptions/{subscription}/resourceGroups/{group}/providers/{kind}/{name}")
}

/// The last segment.
pub(crate) fn name_of(id: &str) -> &str {
    id.rsplit('/').next().unwrap_or(id)
}

/// The segment after the first one that is `kind`, or nothing.
pub(crate) fn segment<'a>(id: &'a str, kind: &str) -> &'a str {
    let mut parts = id.split('/').skip(1);
    while let Some((key, value)) = parts.next().zip(parts.next()) {
        if key.eq_ignore_ascii_case(kind) {
            return value;
        }
    }
    ""
}

/// The ID of the resource `levels` above.
pub(crate) fn ancestor(id: &str, levels: usize) -> &str {
    id.rsplitn(2 * levels + 1, '/').last().unwrap_or(id)
}

/// The ID of the uniform scale set that the resource is, or lies in.
pub(crate) fn scale_set_of(id: &str) -> Option<String> {
    let name = Some(segment(id, "virtualMachineScaleSets")).filter(|name| !name.is_empty())?;
    let subscription = segment(id, "subscriptions");
    let group = segment(id, "resourceGroups");
    Some(resource_id(subscription, group, "Microsoft.Compute/virtualMachineScaleSets", name))
}

/// The type of the resource or collection, such as `backendAddressPools`.
pub(crate) fn kind_of(path: &str) -> &str {
    path.split('/').skip(1).step_by(2).last().unwrap_or_default()
}

/// The collection whose listing holds the resource.
pub(crate) fn collection_of(id: &str) -> String {
    match scale_set_of(id).filter(|set| set.len() < id.len()) {
        Some(set) => format!("{set}/{}", kind_of(id)),
        None => id.rsplit_once('/').map_or(id, |(collection, _)| collection).to_owned(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_that_could_change_a_path_is_no_name() {
        for text in ["", ".", "..", "a/b", "a?b", "a#b", "a%2Fb", "*", "a b", "a\\b"] {
            assert!(!is_name(text), "{text:?}");
        }
        assert!(is_name("MC_rg(1).é-x"));
    }

    #[test]
    fn a_resource_named_like_a_type_does_not_confuse_its_id() {
        let id = resource_id("s", "providers", "Microsoft.Network/loadBalancers", "lb");
        assert_eq!(segment(&id, "providers"), "Microsoft.Network");
        assert_eq!(ancestor(&format!("{id}/probes/p"), 1), id);
    }
}
