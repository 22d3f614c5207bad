//! `azure.json` as JSON or YAML, with keys in any case and errors that name the line.

use std::collections::BTreeMap;

use cloud_api::{Error, Result, Setting, Setup};
use serde_json::Value;
use serde_saphyr::{DuplicateKeyPolicy, Spanned, UserMessageFormatter};

use super::keys;
use crate::resource::id::is_name;

const MAX_BYTES: usize = 1 << 20;
const MAX_DEPTH: usize = 32;
/// Limits alias expansion: with YAML aliases, a small file can expand to millions of values.
const MAX_VALUES: usize = 10_000;

/// The keys of a config, by their lower-cased names.
pub(crate) struct Document {
    origin: String,
    values: BTreeMap<String, Spanned<Value>>,
}

impl Document {
    pub(crate) fn parse(setup: &Setup) -> Result<Self> {
        let file = setup.config.as_ref().ok_or_else(|| {
            Error::invalid("Azure needs a cloud config: pass --cloud-config=azure.json")
        })?;
        let origin = file.origin.clone();
        if file.text.len() > MAX_BYTES {
            return Err(Error::invalid(format!("{origin}: is larger than 1 MiB")));
        }
        // YAML has `#` comments; people also write `//` in JSON.
        let uncommented = |line| if str::trim_start(line).starts_with("//") { "" } else { line };
        let text = file.text.lines().map(uncommented).collect::<Vec<_>>().join("\n");
        let mut values: Vec<_> = read_keys(&text)
            .map_err(|problem| Error::invalid(format!("{origin}: {problem}")))?
            .into_iter()
            .collect();
        values.sort_by_key(|(_, value)| (value.referenced.line(), value.referenced.column()));
        let values = values.into_iter().map(|(key, value)| (key.to_lowercase(), value)).collect();
        Ok(Self { origin, values })
    }

    /// The config without the load balancer keys, so that an invalid one cannot stop a storage
    /// driver.
    pub(crate) fn for_storage(setup: &Setup) -> Result<Self> {
        let mut document = Self::parse(setup)?;
        for key in [
            keys::SKU,
            keys::MULTIPLE_BALANCERS,
            keys::LEGACY_MULTIPLE_BALANCERS,
            keys::SERVICE_GATEWAY,
            keys::MIGRATION_API,
            keys::POOL_TYPE,
            keys::PRECONFIGURED,
            keys::PROBE_MODE,
            keys::CONFIG_TYPE,
        ] {
            document.values.remove(&key.name.to_lowercase());
        }
        Ok(document)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.values.is_empty()
    }

    /// Logs the keys that are set and have no effect.
    pub(super) fn log_ignored(&self) {
        let honoured = |key: &String| {
            let row = keys::ALL.iter().find(|setting| setting.name.eq_ignore_ascii_case(key));
            row.is_some_and(|setting| !setting.meaning.starts_with("No effect"))
        };
        let ignored: Vec<_> = self.values.keys().filter(|key| !honoured(key)).collect();
        if !ignored.is_empty() {
            tracing::info!(origin = self.origin, keys = ?ignored, "ignoring config keys");
        }
    }

    /// The value, unless it is absent, null or blank.
    pub(super) fn value(&self, key: &Setting) -> Option<&Value> {
        let value = &self.values.get(&key.name.to_lowercase())?.value;
        let blank = value.is_null() || value.as_str().is_some_and(|text| text.trim().is_empty());
        (!blank).then_some(value)
    }

    /// Whether the key holds anything but false or an empty list or map.
    pub(crate) fn is_set(&self, key: &Setting) -> bool {
        self.value(key).is_some_and(|value| match value {
            Value::Bool(set) => *set,
            Value::Array(items) => !items.is_empty(),
            Value::Object(items) => !items.is_empty(),
            _ => true,
        })
    }

    /// An error that names the file, the line and the key.
    pub(crate) fn error(&self, key: &Setting, problem: impl std::fmt::Display) -> Error {
        let line = self.values.get(&key.name.to_lowercase()).map(|value| value.referenced.line());
        let place = line.map(|line| format!(" line {line}:")).unwrap_or_default();
        Error::invalid(format!("{}:{place} {}: {problem}", self.origin, key.name))
    }

    /// The value as text. Its errors never show the value, so it is safe for secrets.
    pub(crate) fn text(&self, key: &Setting) -> Result<Option<String>> {
        let wrong = || self.error(key, format!("is not {}", key.values));
        self.value(key).map(|value| scalar(value).ok_or_else(wrong)).transpose()
    }

    /// The trimmed text, parsed by `parse`.
    pub(crate) fn read<T>(
        &self,
        key: &Setting,
        parse: impl FnOnce(&str) -> Option<T>,
    ) -> Result<Option<T>> {
        let Some(text) = self.text(key)? else { return Ok(None) };
        let wrong = || self.error(key, format!("{text:?} is not {}", key.values));
        parse(text.trim()).map(Some).ok_or_else(wrong)
    }

    pub(crate) fn switch(&self, key: &Setting) -> Result<Option<bool>> {
        self.read(key, |text| text.to_lowercase().parse().ok())
    }

    /// A value that is safe as one segment of a resource ID.
    pub(crate) fn name(&self, key: &Setting) -> Result<Option<String>> {
        self.read(key, |text| is_name(text).then(|| text.to_owned()))
    }

    /// The lower-cased value, which must be one of `choices`.
    pub(super) fn choice(&self, key: &Setting, choices: &[&'static str]) -> Result<&'static str> {
        let find = |text: &str| choices.iter().find(|c| c.eq_ignore_ascii_case(text)).copied();
        Ok(self.read(key, find)?.unwrap_or_default())
    }

    pub(crate) fn required<T>(&self, key: &Setting, value: Option<T>) -> Result<T> {
        value.ok_or_else(|| self.error(key, format!("is missing; set it to {}", key.values)))
    }
}

/// As in Go, the last of two equal keys wins. No error quotes the file, which holds secrets.
fn read_keys(text: &str) -> Result<BTreeMap<String, Spanned<Value>>, String> {
    let options = serde_saphyr::options! {
        budget: serde_saphyr::budget! { max_depth: MAX_DEPTH, max_nodes: MAX_VALUES },
        duplicate_keys: DuplicateKeyPolicy::LastWins,
    };
    let mut documents: Vec<BTreeMap<String, Spanned<Value>>> =
        serde_saphyr::from_str_multiple_with_options(text, options).map_err(|error| {
            error.without_snippet().render_with_formatter(&UserMessageFormatter)
        })?;
    documents.retain(|keys| !keys.is_empty());
    if documents.len() > 1 {
        return Err("it has keys on both sides of a `---`; remove that line".into());
    }
    let keys = documents.pop().unwrap_or_default();
    let is_damaged = |(key, value): &(&String, &Spanned<Value>)| {
        let mut inner = value.value.as_object().into_iter().flat_map(|map| map.keys());
        swallows_a_key(key) || inner.any(|key| swallows_a_key(key))
    };
    match keys.iter().find(is_damaged) {
        None => Ok(keys),
        Some((_, value)) => Err(format!(
            "near line {}: a comment hides the key that follows it; give a `//` comment a line of \
             its own, or start it with `#`",
            value.referenced.line()
        )),
    }
}

/// YAML has no `//` or `/* */`, so it parses such a comment and the next key as one long key.
fn swallows_a_key(key: &str) -> bool {
    let starts_as_comment = key.starts_with("//") || key.starts_with("/*");
    let ends_in = |setting: &Setting| key.ends_with(&format!(" {}", setting.name));
    key.ends_with(['"', '\'']) || (starts_as_comment && keys::ALL.iter().any(ends_in))
}

/// A key of a nested map, in any case, unless it is null.
pub(super) fn field<'a>(map: &'a Value, key: &str) -> Option<&'a Value> {
    let (_, value) = map.as_object()?.iter().find(|(name, _)| name.eq_ignore_ascii_case(key))?;
    Some(value).filter(|value| !value.is_null())
}

pub(super) fn scalar(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.clone()),
        Value::Bool(_) | Value::Number(_) => Some(value.to_string()),
        _ => None,
    }
}
