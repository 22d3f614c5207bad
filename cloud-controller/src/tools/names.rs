//! The forms of names that the API server accepts.

const LONGEST_LABEL: usize = 63;
const LONGEST_SUBDOMAIN: usize = 253;
const LONGEST_PORT_NAME: usize = 15;

/// Letters and digits at both ends, and only `inner` characters besides them in between.
fn is_word(text: &str, inner: &str) -> bool {
    let is_end = |c: char| c.is_ascii_alphanumeric();
    text.starts_with(is_end)
        && text.ends_with(is_end)
        && text.chars().all(|c| is_end(c) || inner.contains(c))
}

fn is_lower_word(text: &str) -> bool {
    is_word(text, "-") && !text.contains(|c: char| c.is_ascii_uppercase())
}

pub(crate) fn is_dns_label(text: &str) -> bool {
    text.len() <= LONGEST_LABEL && is_lower_word(text)
}

pub(super) fn is_dns_subdomain(text: &str) -> bool {
    text.len() <= LONGEST_SUBDOMAIN && text.split('.').all(is_lower_word)
}

pub(super) fn is_label_value(text: &str) -> bool {
    text.is_empty() || (text.len() <= LONGEST_LABEL && is_word(text, "-_."))
}

/// The form of a label's key: a name, with an optional DNS subdomain and a slash before it.
pub(super) fn is_qualified_name(text: &str) -> bool {
    let (prefix, name) = text.split_once('/').map_or((None, text), |(a, b)| (Some(a), b));
    prefix.is_none_or(is_dns_subdomain) && !name.is_empty() && is_label_value(name)
}

/// The name of a container's port.
pub(super) fn is_port_name(text: &str) -> bool {
    text.len() <= LONGEST_PORT_NAME
        && is_lower_word(text)
        && !text.contains("--")
        && text.contains(|c: char| c.is_ascii_lowercase())
}
