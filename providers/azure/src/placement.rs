//! The class parameters that disks, snapshots and shares have in common: location and tags.

use cloud_api::{Error, Parameters, Result, Setting, Tags};

use crate::config::{Config, region};
use crate::resource::id::is_name;

pub(crate) const LOCATION: Setting =
    Setting::new("location", "a region", "the cluster's", "The region to create it in");
pub(crate) const GROUP: Setting = Setting::new(
    "resourceGroup",
    "the name of a resource group",
    "the cluster's; for a snapshot, its disk's",
    "The resource group to create it in",
);
pub(crate) const SUBSCRIPTION: Setting =
    Setting::new("subscriptionID", "a subscription ID", "the cluster's", "Needs `resourceGroup`");
pub(crate) const TAGS: Setting = Setting::new(
    "tags",
    "a list of `key=value`",
    "",
    "Tags, in which the fields of `${pvc.metadata.name}` and the like are filled in",
);
pub(crate) const DELIMITER: Setting =
    Setting::new("tagValueDelimiter", "any", ",", "What separates the items of `tags`");

pub(crate) struct Placement {
    pub subscription: String,
    pub group: String,
    pub location: String,
}

impl Placement {
    pub(crate) fn read(parameters: &Parameters, config: &Config) -> Result<Self> {
        let name = |key| parameters.parse(key, |text| is_name(text).then(|| text.to_owned()));
        let subscription = name(&SUBSCRIPTION)?;
        let group = name(&GROUP)?;
        if group.is_none()
            && subscription
                .as_ref()
                .is_some_and(|other| !other.eq_ignore_ascii_case(&config.subscription))
        {
            return Err(Error::invalid(format!("{} needs {}", SUBSCRIPTION.name, GROUP.name)));
        }
        Ok(Self {
            subscription: subscription.unwrap_or_else(|| config.subscription.clone()),
            group: group.unwrap_or_else(|| config.group.clone()),
            location: parameters.text(&LOCATION).map_or_else(|| config.location.clone(), region),
        })
    }
}

/// Expands `${pvc.metadata.name}` and the like in a template.
pub(crate) fn fill(template: &str, parameters: &Parameters) -> String {
    let fields = [
        ("pvc.metadata.name", "pvc/name"),
        ("pvc.metadata.namespace", "pvc/namespace"),
        ("pv.metadata.name", "pv/name"),
    ];
    let known =
        fields.into_iter().filter_map(|(field, key)| Some((field, parameters.metadata(key)?)));
    known.fold(template.to_owned(), |text, (field, value)| {
        text.replace(&format!("${{{field}}}"), value)
    })
}

/// `extra` with the tags of the class.
pub(crate) fn user_tags(parameters: &Parameters, extra: &Tags) -> Result<Tags> {
    let mut tags = extra.clone();
    let delimiter = parameters.text(&DELIMITER).unwrap_or(",");
    let list = parameters.text(&TAGS).unwrap_or_default();
    for item in list.split(delimiter).filter(|item| !item.trim().is_empty()) {
        let pair = item.split_once('=').filter(|(key, _)| !key.trim().is_empty());
        let (key, value) = pair.ok_or_else(|| TAGS.refuse(list))?;
        // Azure allows no slash in a key.
        tags.insert(key.trim().replace('/', "-"), fill(value.trim(), parameters));
    }
    Ok(tags)
}

/// All tags of a disk or a snapshot.
pub(crate) fn tags(parameters: &Parameters, extra: &Tags) -> Result<Tags> {
    let mut tags = user_tags(parameters, extra)?;
    tags.insert("k8s-azure-created-by".into(), "kubernetes-azure-dd".into());
    for field in
        ["pvc/name", "pvc/namespace", "pv/name", "volumesnapshot/name", "volumesnapshot/namespace"]
    {
        let key = format!(
            "kubernetes.io-created-for-{}",
            field.trim_start_matches("volume").replace('/', "-")
        );
        tags.extend(parameters.metadata(field).map(|value| (key, value.to_owned())));
    }
    Ok(tags)
}
