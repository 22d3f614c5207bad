//! Filters and tags in EC2's form.

use aws_sdk_ec2::types::{Filter, Tag};
use cloud_api::Tags;

/// The most values that the filters of one request may have.
pub(crate) const FILTER_VALUES: usize = 200;

/// A filter that matches any of `values` literally: EC2's wildcards are escaped.
pub(crate) fn filter(name: &str, values: &[impl AsRef<str>]) -> Filter {
    let literal = |value: &str| value.replace('\\', r"\\").replace('*', r"\*").replace('?', r"\?");
    let values = values.iter().map(|value| literal(value.as_ref()));
    Filter::builder().name(name).set_values(Some(values.collect())).build()
}

/// A field that AWS always sends, though its model calls it optional.
pub(crate) fn text(field: Option<&str>) -> String {
    field.unwrap_or_default().to_owned()
}

pub(crate) fn ec2_tags(tags: &Tags) -> Vec<Tag> {
    tags.iter().map(|(key, value)| Tag::builder().key(key).value(value).build()).collect()
}

pub(crate) fn from_ec2_tags(tags: &[Tag]) -> Tags {
    tags.iter().map(|tag| (text(tag.key()), text(tag.value()))).collect()
}
